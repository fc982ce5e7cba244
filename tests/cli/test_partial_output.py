"""A command that fails or is terminated while it writes leaves no partial file."""

import resource
import signal
import subprocess
import time

import pytest

from support.commands import FACETRAIL_COMMAND


@pytest.mark.parametrize(
    "command",
    [
        "export {table} --to sendcmd",
        "export {table} --to npz",
        "export {table} --to measures",
        "export {table} --to coco --videos {videos}",
        "render {videos}/clip.mp4 --table {table} -o b.mp4",
        "crop {videos}/clip.mp4 --table {table} -o .",
    ],
)
def test_full_disk_prints_one_line_and_leaves_no_file(finished_run_directory, tmp_path, command):
    arguments = command.format(
        table=finished_run_directory / "out/clip.mp4.parquet", videos=finished_run_directory / "videos"
    ).split()
    process = subprocess.run(
        [*FACETRAIL_COMMAND, *arguments],
        cwd=tmp_path,
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500)),
    )
    [error_line] = process.stderr.decode().splitlines()
    assert process.returncode > 0
    assert "File too large" in error_line
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_sighup_leaves_no_partial_file(tmp_path):
    with subprocess.Popen(
        [*FACETRAIL_COMMAND, "render", "-", "-o", "b.mkv"], cwd=tmp_path, stdin=subprocess.PIPE
    ) as process:
        while not list(tmp_path.iterdir()):
            time.sleep(0.02)
        process.send_signal(signal.SIGHUP)
        assert process.wait() == 128 + signal.SIGHUP
    assert not list(tmp_path.iterdir())
