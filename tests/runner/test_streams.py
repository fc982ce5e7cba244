"""Runs from standard input and to standard output."""

import io
import signal
import subprocess

import numpy as np
import pyarrow.parquet as pq
import pytest

from support.commands import DEMO_VIDEO, FACETRAIL_COMMAND, parse_json_lines, run_facetrail, run_ffmpeg
from support.table_files import read_raw_table

MUXER_OPTIONS = {
    "nut": "-c:v rawvideo -f nut",
    "matroska": "-c copy -f matroska",
    "mpegts": "-c copy -f mpegts",
    "y4m": "-f yuv4mpegpipe",
}
PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)


def get_live_muxer_options(muxer):
    """Return FFmpeg's arguments for `muxer`, with stream copying replaced by encoding, so that filters can apply."""
    return MUXER_OPTIONS[muxer].replace("-c copy", "-c:v mpeg2video -q:v 2").split()


@pytest.mark.parametrize("muxer", MUXER_OPTIONS)
def test_a_piped_video_gives_the_same_rows_as_its_file(finished_run_directory, muxer):
    stream = run_ffmpeg("-i", DEMO_VIDEO, *MUXER_OPTIONS[muxer].split(), "-")
    rows = parse_json_lines(
        run_facetrail("run", "-", "-o", "-", "--format", "jsonl", "--device", "cpu", input=stream).stdout
    )
    expected_rows = read_raw_table(finished_run_directory / "out/clip.mp4.parquet")[0]
    assert {row["video"] for row in rows} == {"stdin"}
    for column_name in ("frame", "time_s", "x"):
        np.testing.assert_allclose(
            [row[column_name] for row in rows], [row[column_name] for row in expected_rows], atol=1e-3
        )


@pytest.mark.timeout(120)
@pytest.mark.parametrize("muxer", MUXER_OPTIONS)
def test_rows_are_written_while_the_input_is_open_and_the_output_may_be_closed_early(muxer):
    stream = run_ffmpeg(
        "-stream_loop", 1, "-i", DEMO_VIDEO, "-vf", "scale=96:96", "-g", 10, *get_live_muxer_options(muxer), "-"
    )
    command = [*FACETRAIL_COMMAND, "run", "-", "-o", "-", "--format", "jsonl", "--quiet", "--device", "cpu"]
    with subprocess.Popen(command, bufsize=0, pipesize=1 << 20, **PIPES) as process:
        process.stdin.write(stream[: len(stream) * 3 // 5])
        assert [parse_json_lines(process.stdout.readline())[0]["frame"] for _ in range(26)] == list(range(26))
        process.stdout.close()
        process.stdin.write(stream[len(stream) * 3 // 5 :])
        assert (process.wait(), process.stderr.read()) == (0, b"")


@pytest.mark.timeout(120)
def test_sigint_keeps_the_rows_of_a_live_stream_so_far(tmp_path):
    stream = run_ffmpeg("-i", DEMO_VIDEO, *MUXER_OPTIONS["y4m"].split(), "-")
    with subprocess.Popen([*FACETRAIL_COMMAND, "run", "-", "-o", tmp_path / "t.parquet"], **PIPES) as process:
        process.stdin.write(stream)  # returns when all but the pipe's buffer has been read
        process.stdin.flush()
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    rows, metadata = read_raw_table(tmp_path / "t.parquet")
    assert len(rows) == metadata["frames"] > 40
    assert (metadata["complete"], metadata["damage"]) == (False, "interrupted")


def test_a_file_goes_to_standard_output_and_a_pipe_into_a_directory(finished_run_directory, tmp_path):
    table = pq.read_table(
        io.BytesIO(run_facetrail("run", finished_run_directory / "videos/clip.mp4", "-o", "-").stdout)
    )
    assert table["video"].to_pylist() == ["clip.mp4"] * 50
    stream = run_ffmpeg("-i", DEMO_VIDEO, *MUXER_OPTIONS["matroska"].split(), "-")
    run_facetrail("run", "-", "-o", tmp_path, input=stream)
    assert b"exists" in run_facetrail("run", "-", "-o", tmp_path, input=b"", expected_status=2).stderr
    assert len(read_raw_table(tmp_path / "stdin.parquet")[0]) == 50


def test_invalid_usage_and_invalid_streams_leave_no_file(tmp_path):
    for arguments, stdin, status, expected_message in [
        ("- a.mp4 -o out", b"", 2, b"only a single video"),
        ("- -o t.json --shard 1/2", b"", 2, b"can't be distributed"),
        ("- -o t.json", b"not a video", 1, b"-: not a video"),
    ]:
        process = run_facetrail("run", *arguments.split(), input=stdin, expected_status=status, cwd=tmp_path)
        assert expected_message in process.stderr
    assert list(tmp_path.iterdir()) == []
