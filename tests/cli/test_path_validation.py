"""Paths that would read or write somewhere unintended are rejected."""

import shutil

import pytest

from support.commands import DEMO_VIDEO, run_facetrail, run_shell


@pytest.mark.parametrize(
    "command",
    [
        ("run", DEMO_VIDEO),
        ("render", DEMO_VIDEO),
        ("report", "."),
        ("export", ".", "--to", "json"),
        ("train", "--data", "."),
    ],
    ids=lambda command: command[0],
)
def test_url_is_rejected_as_output(tmp_path, command):
    stderr = run_facetrail(*command, "-o", "s3://bucket/out/a.mp4", cwd=tmp_path, expected_status=2).stderr.decode()
    assert stderr.startswith("s3://bucket/out/a.mp4: is a URL")
    assert "mount the store" in stderr
    assert not list(tmp_path.iterdir())


def test_url_input_fails_and_other_inputs_succeed(tmp_path):
    stderr = run_facetrail(
        "run", "gs://bucket/a.mp4", DEMO_VIDEO, "-o", "out", cwd=tmp_path, expected_status=1
    ).stderr.decode()
    assert "gs://bucket/a.mp4: is a URL" in stderr
    assert "1 done" in stderr


@pytest.mark.parametrize("output_name", ["eat.npy", "eat.TSV", "eat.mp4"])
def test_output_with_unsupported_extension_does_not_become_a_directory(finished_run_directory, tmp_path, output_name):
    table = finished_run_directory / "out/clip.mp4.parquet"
    for command in (("run", DEMO_VIDEO), ("export", table, "--to", "json"), ("export", table, "--to", "tracks")):
        assert (
            b"is not a supported table format"
            in run_facetrail(*command, "-o", output_name, cwd=tmp_path, expected_status=2).stderr
        )
    assert not list(tmp_path.iterdir())
    for output_directory in (f"{output_name}/", "run.v2"):
        run_facetrail("export", table, "--to", "json", "-o", output_directory, cwd=tmp_path)
        assert (tmp_path / output_directory / "clip.mp4.json").exists()


def test_file_behind_standard_input_is_not_overwritten(tmp_path):
    shutil.copy(DEMO_VIDEO, tmp_path / "b.mp4")
    assert (
        b"is the input"
        in run_shell("facetrail render - -o b.mp4 --overwrite < b.mp4", cwd=tmp_path, expected_status=2).stderr
    )
    assert (tmp_path / "b.mp4").read_bytes() == DEMO_VIDEO.read_bytes()
