"""Exports and reports neither contaminate a run's directory as a data set nor silently skip unreadable paths."""

import shutil

import pandas as pd
import polars as pl
import pytest

from facetrail import Selection, UsageError, export
from support.commands import FACETRAIL_COMMAND, run_command, run_facetrail
from support.permissions import restrict_command

TABLE_PATH = "out/clip.mp4.parquet"


@pytest.fixture
def run_directory(finished_run_directory, tmp_path, monkeypatch):
    """Return out, a copy of the finished run's output in the current directory."""
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(finished_run_directory / "out", tmp_path / "out")


def assert_dataset_intact(directory):
    """Assert that pandas and Polars read exactly the run's rows from `directory`."""
    assert len(pd.read_parquet(directory)) == len(pl.read_parquet(f"{directory}/**/*.parquet")) == 134


@pytest.mark.parametrize(
    ("source", "target", "output"),
    [
        ("out", "measures", "out/measures.parquet"),
        ("out", "measures", "out/_measures.parquet"),
        ("out", "tracks", "out/new/tracks.csv"),
        ("out", "openface", "out"),
        ("out", "parquet", "out/smooth/"),
        ("out", "sendcmd", "out/commands/"),
        ("out/more", "blinks", "out/blinks.csv"),
        (TABLE_PATH, "measures", "link/more/measures.parquet"),
        (TABLE_PATH, "parquet", "out/copy.parquet"),
        (TABLE_PATH, "parquet", "out/more"),
        (TABLE_PATH, "json", "out/copy.json"),
        (TABLE_PATH, "pts", "out/labels/"),
        (TABLE_PATH, "coco", "out/labels.json"),
        (TABLE_PATH, "sendcmd", "out/face.cmd"),
    ],
)
def test_output_that_would_be_read_as_a_table_is_rejected(run_directory, source, target, output):
    run_directory.with_name("link").symlink_to(run_directory)
    with pytest.raises(UsageError, match="give an -o outside"):
        export(source, target, output, on_warning=print)
    assert_dataset_intact(run_directory)


@pytest.mark.parametrize("target", ["measures", "openface", "sendcmd", "coco"])
def test_default_output_gets_a_name_that_readers_skip(run_directory, monkeypatch, target):
    monkeypatch.chdir(run_directory)
    [path] = export("clip.mp4.parquet", target, selection=Selection(faces=[0])).paths
    assert path.name.startswith("_clip.mp4")
    assert path.stat().st_size > 0
    assert_dataset_intact(run_directory)


def test_hidden_subdirectory_is_accepted_and_visible_report_is_rejected(run_directory):
    assert len(export("out", "jsonl", "out/_lines/", on_warning=print).paths) == 4
    assert b"starts with _" in run_facetrail("report", "out", "-o", "out/report.html", expected_status=2).stderr
    assert_dataset_intact(run_directory)


def test_directory_that_also_contains_videos_accepts_other_formats(run_directory):
    (run_directory / "clip.mp4").touch()
    assert export(TABLE_PATH, "blinks", "out/blinks.csv").is_complete
    with pytest.raises(UsageError, match="give an -o outside"):
        export(TABLE_PATH, "blinks", "out/blinks.parquet")


def test_table_that_the_user_named_forms_no_dataset(finished_run_directory, tmp_path):
    run_facetrail("run", finished_run_directory / "videos/more/faceless.mkv", "-o", tmp_path / "table.parquet")
    assert export(tmp_path / "table.parquet", "measures", tmp_path / "measures.parquet").is_complete


@pytest.mark.parametrize("command", [["export", "out", "--to", "tracks"], ["report", "out", "-o", "report.html"]])
@pytest.mark.parametrize(
    ("relative_path", "mode", "expected_name"),
    [
        ("other/a.parquet", 0o000, "other/a.parquet"),
        ("other", 0o000, "other"),
        ("other", 0o444, "other/a.parquet"),
        ("_facetrail", 0o000, "_facetrail/outcomes.ndjson"),
    ],
)
def test_unreadable_path_is_reported(finished_run_directory, tmp_path, command, relative_path, mode, expected_name):
    for path in (tmp_path / "out/b.parquet", tmp_path / "out/other/a.parquet"):
        path.parent.mkdir()
        shutil.copy(finished_run_directory / TABLE_PATH, path)
    (tmp_path / "out/_facetrail").mkdir()
    (tmp_path / "out" / relative_path).chmod(mode)
    stderr = run_command(
        restrict_command([*FACETRAIL_COMMAND, *command]), cwd=tmp_path, expected_status=1
    ).stderr.decode()
    (tmp_path / "out" / relative_path).chmod(0o700)
    assert f"out/{expected_name}: Permission denied" in stderr
    assert "Wrote" in stderr
