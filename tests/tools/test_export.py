"""Exporting the tables of a finished run: conversion, smoothing, tracks, and the reporting of bad tables."""

import csv
import io
import shutil

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest

from facetrail import NO_FACE, Options, Rows, Tracer, read_rows
from facetrail.tables.schema import convert_to_batch
from support.commands import run_facetrail
from support.table_files import assert_same_rows, make_three_rows, read_raw_table, write_table_file

EXPECTED_ROW_COUNTS = {"clip.mp4": 50, "more/_two.mp4": 60, "more/cut.mp4": 20, "more/faceless.mkv": 4}


@pytest.mark.parametrize("library", ["pandas", "polars", "duckdb"])
def test_run_directory_is_read_as_one_dataset(finished_run_directory, tmp_path, library):
    run_directory = shutil.copytree(finished_run_directory / "out", tmp_path / "out")
    run_facetrail("report", run_directory)
    read_dataset = {
        "pandas": lambda: pd.read_parquet(run_directory),
        "polars": lambda: pl.scan_parquet(f"{run_directory}/**/*.parquet").collect(),
        "duckdb": lambda: duckdb.sql(f"SELECT * FROM '{run_directory}/**/*.parquet'").to_arrow_table(),
    }[library]
    dataset = read_dataset()
    videos = np.array(dataset["video"], str)
    assert dict(zip(*np.unique(videos, return_counts=True), strict=True)) == EXPECTED_ROW_COUNTS
    rows = read_rows(dataset)
    assert set(rows.face_id[videos == "more/faceless.mkv"]) == {NO_FACE}
    assert_same_rows(rows.take(videos == "clip.mp4"), read_rows(run_directory / "clip.mp4.parquet"), tolerance=0)


@pytest.mark.parametrize(("table_format", "extension"), [("json", "json"), ("jsonl", "jsonl"), ("openface", "csv")])
def test_export_equals_the_output_of_a_run_and_round_trips(finished_run_directory, tmp_path, table_format, extension):
    run_arguments = (
        finished_run_directory / "videos/clip.mp4",
        "-o",
        tmp_path / "out",
        "--pose-from",
        "axis",
        "--device",
        "cpu",
    )
    for run_format in ("parquet", table_format):
        run_facetrail("run", *run_arguments, "--format", run_format)
    original_path = tmp_path / "out/clip.mp4.parquet"
    run_facetrail("export", "out/clip.mp4.parquet", "--to", table_format, cwd=tmp_path)
    filename = f"clip.mp4.{extension}"
    assert (tmp_path / filename).read_text().splitlines() == (tmp_path / "out" / filename).read_text().splitlines()

    run_facetrail("export", f"out/{filename}", "--to", "parquet", "-o", "round_trip.parquet", cwd=tmp_path)
    round_trip_path = tmp_path / "round_trip.parquet"
    _, round_trip_metadata = read_raw_table(round_trip_path)
    _, original_metadata = read_raw_table(original_path)
    assert round_trip_metadata == original_metadata
    ignored_fields = ["visibility"] if table_format == "openface" else []
    assert_same_rows(read_rows(round_trip_path), read_rows(original_path), ignored_fields)


def test_smoothing_in_an_export_equals_smoothing_in_a_run(finished_run_directory, tmp_path):
    original_path = finished_run_directory / "out/more/%5Ftwo.mp4.parquet"
    smoothed_path = tmp_path / "smoothed.parquet"
    run_facetrail("export", original_path, "--to", "parquet", "--smooth", "-o", smoothed_path)
    smoothed_rows = read_rows(smoothed_path)
    expected_batches = Tracer(device="cpu").video(finished_run_directory / "videos/more/_two.mp4", Options(smooth=True))
    assert_same_rows(smoothed_rows, Rows.join(map(read_rows, expected_batches)))
    assert np.abs(smoothed_rows.points_px - read_rows(original_path).points_px).max() > 0.05
    _, metadata = read_raw_table(smoothed_path)
    assert metadata["options"]["smooth"]


def test_directory_export_continues_after_an_invalid_table_and_overwrites_nothing(finished_run_directory, tmp_path):
    run_directory = shutil.copytree(finished_run_directory / "out", tmp_path / "out")
    (run_directory / "bad.parquet").write_text("text")
    (tmp_path / "csv").mkdir()
    (tmp_path / "csv/clip.mp4.csv").write_text("existing content")
    stderr = run_facetrail(
        "export", "out", "--to", "openface", "-o", "csv", cwd=tmp_path, expected_status=1
    ).stderr.decode()
    assert "out/bad.parquet: not a facetrail table" in stderr
    assert "csv/clip.mp4.csv: exists" in stderr
    assert (tmp_path / "csv/clip.mp4.csv").read_text() == "existing content"
    assert len(list(tmp_path.glob("csv/more/*.csv"))) == 3
    in_place_arguments = run_directory / "clip.mp4.parquet", "--to", "parquet", "--smooth", "-o", run_directory
    assert b"is the input" in run_facetrail("export", *in_place_arguments, "--overwrite", expected_status=2).stderr


def test_tracks_have_a_row_for_each_id(finished_run_directory, tmp_path):
    run_facetrail(
        "export", finished_run_directory / "out", "--to", "tracks", "-o", tmp_path / "tracks.parquet", expected_status=1
    )
    tracks = pd.read_parquet(tmp_path / "tracks.parquet").set_index(["video", "face_id"])
    rows_by_track = pd.read_parquet(finished_run_directory / "out").dropna().groupby(["video", "face_id"])
    assert len(tracks) == 5
    expected_columns = {
        "frames": rows_by_track.size(),
        "start_frame": rows_by_track.frame.min(),
        "end_s": rows_by_track.time_s.max(),
        "box_x": rows_by_track.box_x.median(),
        "box_h": rows_by_track.box_h.median(),
    }
    for column_name, expected in expected_columns.items():
        np.testing.assert_allclose(tracks[column_name].sort_index(), expected, atol=0.01)


def test_video_name_that_looks_like_a_formula_is_escaped_in_csv(tmp_path):
    table = write_table_file(tmp_path / "table.parquet", [convert_to_batch('=cmd|"a",b.mp4', make_three_rows())])
    stdout = run_facetrail("export", table, "--to", "tracks", "-o", "-").stdout.decode()
    assert [row["video"] for row in csv.DictReader(io.StringIO(stdout))] == ['\'=cmd|"a",b.mp4'] * 2


@pytest.mark.parametrize("target_arguments", [("tracks",), ("sendcmd",), ("json", "--smooth")])
def test_untracked_table_is_rejected_where_tracks_are_required(tmp_path, target_arguments):
    table = write_table_file(
        tmp_path / "table.parquet", [convert_to_batch("v", make_three_rows())], lambda: {"options": {"track": False}}
    )
    assert (
        b"--no-track"
        in run_facetrail("export", table, "--to", *target_arguments, cwd=tmp_path, expected_status=1).stderr
    )
    assert list(tmp_path.iterdir()) == [table]


@pytest.mark.parametrize("target", ["json", "tracks"])
def test_damaged_and_failed_inputs_of_a_run_are_reported(finished_run_directory, tmp_path, target):
    process = run_facetrail(
        "export", "out", "--to", target, "-o", tmp_path, cwd=finished_run_directory, expected_status=1
    )
    lines = process.stderr.decode().splitlines()
    assert lines[0] == "out: the run has no result for more/empty.mp4 (videos/more/empty.mp4: the file is empty)"
    assert lines[1].startswith("out/more/cut.mp4.parquet: is incomplete, since videos/more/cut.mp4 was damaged (cut")
    assert lines[2].startswith("Wrote")


@pytest.mark.parametrize("target_arguments", [("jsonl",), ("tracks",), ("sendcmd", "--face", 0)])
def test_single_damaged_table_is_exported_and_reported(finished_run_directory, tmp_path, target_arguments):
    table = finished_run_directory / "out/more/cut.mp4.parquet"
    assert (
        b"is incomplete"
        in run_facetrail("export", table, "--to", *target_arguments, cwd=tmp_path, expected_status=1).stderr
    )
    assert len(list(tmp_path.iterdir())) == 1
