"""The `run` command on real clips, with a stub pipeline that finds no faces."""

import os
import signal
import subprocess
import sys
from unittest import mock

import pyarrow.parquet as pq
import pytest
from pyarrow.json import read_json

from facetrail.engine.tracer import Tracer
from support.clips import create_noise_images, read_packet_spans, write_clip
from support.commands import REPOSITORY_ROOT, prepend_python_path
from support.faceless_pipeline import INTERRUPT_MIN_FACE, SIGNAL_PARENT_MIN_FACE_BASE, FacelessPipeline
from support.models import FAKE_MODEL
from support.table_files import read_raw_table


def run_with_stub(directory, argument_text, stdin_text=""):
    """Run `facetrail run` with the stub pipeline in `directory` and a new session, and return the CompletedProcess."""
    script = "from support.faceless_pipeline import run_faceless_cli; run_faceless_cli()"
    return subprocess.run(
        [sys.executable, "-c", script, "run", *argument_text.split()],
        input=stdin_text,
        cwd=directory,
        env=prepend_python_path(REPOSITORY_ROOT / "tests"),
        capture_output=True,
        text=True,
        timeout=120,
        start_new_session=True,
    )


def test_each_bad_input_prints_one_error_and_other_inputs_succeed(tmp_path):
    write_clip(tmp_path / "good.mp4", create_noise_images(5))
    truncated_path = write_clip(tmp_path / "cut.mp4", create_noise_images(20), muxer_options={"movflags": "faststart"})
    os.truncate(truncated_path, read_packet_spans(truncated_path)[10][0])
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "text.mp4").write_text("not a video")
    (tmp_path / "bare").mkdir()
    bad_inputs = ["bare", "cut.mp4", "empty.mp4", "missing.mp4", "text.mp4"]
    process = run_with_stub(tmp_path, f"{' '.join(bad_inputs)} good.mp4 -o out --quiet --device cpu --workers 1")
    assert (process.returncode, process.stdout) == (1, "")
    assert sorted(line.split(":")[0] for line in process.stderr.splitlines()) == bad_inputs
    assert sorted(os.listdir(tmp_path / "out")) == ["_facetrail", "cut.mp4.parquet", "good.mp4.parquet"]
    rows, metadata = read_raw_table(tmp_path / "out/good.mp4.parquet")
    assert [row["frame"] for row in rows] == list(range(5))
    assert (metadata["complete"], metadata["frames"], metadata["focal_px"]) == (True, 5, 50)
    assert read_raw_table(tmp_path / "out/cut.mp4.parquet")[1]["complete"] is False


def test_output_extension_selects_the_format(tmp_path):
    write_clip(tmp_path / "a.mp4", create_noise_images(2))
    process = run_with_stub(tmp_path, "a.mp4 -o t.json --device cpu --no-track --min-face 50")
    assert process.returncode == 0
    assert process.stderr.startswith("Device: cpu\n1 done, 0 skipped, 0 damaged, 0 failed: 2 frames, 0 faces")
    assert process.stderr.endswith("; decoded 1 by CPU\n")
    assert read_raw_table(tmp_path / "t.json")[1]["options"].items() >= {"track": False, "min_face_px": 50}.items()


@pytest.mark.parametrize(
    ("min_face", "expected_status"), [(INTERRUPT_MIN_FACE, 130), (SIGNAL_PARENT_MIN_FACE_BASE + signal.SIGTERM, 143)]
)
def test_interrupt_leaves_no_partial_files(tmp_path, min_face, expected_status):
    write_clip(tmp_path / "a.mp4", create_noise_images(2))
    process = run_with_stub(tmp_path, f"a.mp4 -o out --quiet --device cpu --min-face {min_face}")
    assert (process.returncode, process.stderr.strip()) == (expected_status, "")
    assert [path.name for path in (tmp_path / "out").rglob("*") if path.suffix != ".lock"] == ["_facetrail"]


def test_worker_exits_with_killed_parent_and_next_run_removes_stale_files(tmp_path):
    write_clip(tmp_path / "a.mp4", create_noise_images(2))
    # This returns only after the worker has exited too, since it inherits the standard error pipe.
    process = run_with_stub(
        tmp_path, f"a.mp4 -o out --device cpu --min-face {SIGNAL_PARENT_MIN_FACE_BASE + signal.SIGKILL}"
    )
    assert process.returncode == -signal.SIGKILL
    [lock_path] = tmp_path.rglob("*.lock")
    lock_path.with_suffix(".0.partial").touch()  # as after a kill during a write
    assert run_with_stub(tmp_path, "a.mp4 -o out --device cpu").returncode == 0
    assert not list(tmp_path.rglob("*.partial"))


def test_input_list_root_and_time_range_combine(tmp_path):
    (tmp_path / "in/a").mkdir(parents=True)
    for relative_path, frame_count in [("a/long.mp4", 20), ("short.mp4", 3), ("between.mp4", 6)]:
        write_clip(tmp_path / "in" / relative_path, create_noise_images(frame_count))
    argument_text = "--files-from - --root in -o out --device cpu --start 0.2 --end 0:00.6 --every 3"
    process = run_with_stub(tmp_path, argument_text, stdin_text="in/a/long.mp4\nin/short.mp4\nin/between.mp4\n")
    rows, metadata = read_raw_table(tmp_path / "out/a/long.mp4.parquet")
    assert [(row["video"], row["frame"]) for row in rows] == [("a/long.mp4", frame_index) for frame_index in (6, 9, 12)]
    assert (metadata["frames"], metadata["complete"], metadata["boxes"]) == (3, True, None)
    assert process.returncode == 1
    assert "in/short.mp4: no frame between --start and --end: the last is at 0.08 s" in process.stderr
    assert "in/between.mp4: --every 3 leaves no frame" in process.stderr


def test_unusual_file_names_and_output_inside_the_input_directory(tmp_path):
    filenames = [
        "-y.mp4",
        "a b'\"#?%d*.mp4",
        "line\nbreak.mp4",
        "file:x.mp4",
        "_顔.MP4",
        "é" * 125 + ".mp4",
        "caf\udce9.mp4",
    ]
    content = write_clip(tmp_path / filenames[0], create_noise_images(1)).read_bytes()
    for filename in filenames:
        (tmp_path / filename).write_bytes(content)
    (tmp_path / "bad\n\udcff.mp4").touch()
    for expected_counts in ("7 done, 0 skipped", "0 done, 7 skipped"):
        _, error_line, *_, summary_line = run_with_stub(tmp_path, ". -o out --device cpu").stderr.splitlines()
        assert error_line == r"bad\n\xff.mp4: the file is empty"
        assert summary_line.startswith(expected_counts)
    assert set(pq.read_table(tmp_path / "out")["video"].to_pylist()) == {*filenames[:-1], r"caf\xe9.mp4"}
    assert len(read_json(tmp_path / "out/_facetrail/outcomes.ndjson")) == 8


def test_still_image_is_not_tracked(tmp_path):
    write_clip(tmp_path / "a.png", create_noise_images(1), codec="png", pix_fmt="rgb24")
    write_clip(tmp_path / "b.mp4", create_noise_images(1))
    pipeline = mock.Mock(wraps=FacelessPipeline(), backend=FacelessPipeline.backend)
    with mock.patch("facetrail.engine.tracer.Pipeline", return_value=pipeline):
        tracer = Tracer(FAKE_MODEL, "cpu")
    for filename in ("a.png", "b.mp4"):
        list(tracer.video(tmp_path / filename))
    assert [mock_call.args[2].track for mock_call in pipeline.process_frames.call_args_list] == [False, True]
