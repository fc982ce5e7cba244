"""Less common kinds of input: camera extensions, image sequences, concatenated streams, pipes and file lists."""

import shutil
import subprocess

import cv2
import pyarrow.parquet as pq
import pytest

from facetrail import read_rows
from support.astronaut import render_astronaut
from support.commands import DEMO_VIDEO, FACETRAIL_COMMAND, run_facetrail, run_ffmpeg, run_shell
from support.playback import decode_rgb_frames
from support.transport_streams import create_transport_stream, write_concatenation


def test_camera_extensions_are_processed_and_other_files_are_counted(tmp_path):
    content_by_name = {
        "a.JFIF": cv2.imencode(".jpg", render_astronaut()[0])[1].tobytes(),
        "b.m2t": create_transport_stream(tmp_path, 0),
        "c.xml": b"",
        "d.XML": b"",
        "e": b"",
    }
    (tmp_path / "in").mkdir()
    for filename, content in content_by_name.items():
        (tmp_path / "in" / filename).write_bytes(content)
    stderr_lines = run_facetrail("run", "in", "-o", "out", cwd=tmp_path).stderr.decode().splitlines()
    assert stderr_lines[-2].endswith("3 files that are not videos or images: 2 .xml, 1 with no extension")
    assert stderr_lines[-1].startswith("2 done")


def test_every_command_accepts_an_image_sequence(tmp_path):
    sequence_directory = tmp_path / "in/take"
    sequence_directory.mkdir(parents=True)
    for frame_index in range(8, 12):
        cv2.imwrite(
            str(sequence_directory / f"{frame_index}.jpg"), render_astronaut((100 + 5 * frame_index, 120))[0][..., ::-1]
        )
    for expected_summary in (b"1 done", b"1 skipped"):
        assert expected_summary in run_facetrail("run", "in", "-o", "out", "--sequence", 10, cwd=tmp_path).stderr
    rows = read_rows(tmp_path / "out/take.parquet")
    assert rows.time_s.tolist() == [0, 0.1, 0.2, 0.3]
    assert rows.face_id.tolist() == [0] * 4
    assert rows.box_px[:, 0] - rows.box_px[0, 0] == pytest.approx([0, 5, 10, 15], abs=1.5)
    run_facetrail(
        "render", sequence_directory, "--table", "out/take.parquet", "--sequence", 10, "-o", "a.mp4", cwd=tmp_path
    )
    run_facetrail("blur", sequence_directory, "--sequence", 10, "-o", "b.mp4", cwd=tmp_path)
    run_facetrail("crop", "in", "--table", "out", "--sequence", 10, "-o", "clips", cwd=tmp_path)
    for relative_path in ("a.mp4", "b.mp4", "clips/take/face0.mp4"):
        assert decode_rgb_frames(tmp_path / relative_path)[0] == pytest.approx(rows.time_s)
    shutil.copy(sequence_directory / "8.jpg", sequence_directory / "7.jpg")
    assert b"1 done" in run_facetrail("run", "in", "-o", "out", "--sequence", 10, cwd=tmp_path).stderr


def test_concatenated_transport_streams_are_rendered(tmp_path):
    write_concatenation(
        tmp_path / "a.ts", create_transport_stream(tmp_path, 5000), create_transport_stream(tmp_path, 0)
    )
    subprocess.run([*FACETRAIL_COMMAND, "render", "a.ts", "-o", "b.mp4"], cwd=tmp_path, capture_output=True)
    times_s = decode_rgb_frames(tmp_path / "b.mp4")[0]
    assert len(times_s) == 20
    assert max(times_s) < 1.2


def test_mp4_with_trailing_moov_box_is_read_from_a_pipe(tmp_path):
    run_ffmpeg("-stream_loop", 3, "-i", DEMO_VIDEO, "-c", "copy", tmp_path / "a.mp4")
    content = (tmp_path / "a.mp4").read_bytes()
    assert content.index(b"moov") > content.index(b"mdat") + 50_000
    assert len(run_facetrail("run", "-", "-o", "-", "--format", "jsonl", input=content).stdout.splitlines()) == 200


def test_listed_name_with_a_newline_in_a_directory_named_like_a_partition(tmp_path):
    (tmp_path / "in/video=01").mkdir(parents=True)
    cv2.imwrite(str(tmp_path / "in/video=01/a\nb.png"), render_astronaut()[0])
    run_shell("find in -type f -print0 | facetrail run --files-from - --root in -o out", cwd=tmp_path)
    assert pq.read_table(tmp_path / "out")["video"].to_pylist() == ["video=01/a\nb.png"]
