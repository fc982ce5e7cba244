"""A table's angles and ids keep their meaning when it is moved, edited or converted, or the conversion is refused."""

import json
import shutil

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from facetrail import InputError, Rows, Selection, __version__, export, read_rows
from facetrail.tables import Format, writers
from facetrail.tables.conventions import CONVENTION_COLUMNS
from facetrail.tables.schema import convert_to_batch
from support.commands import REPOSITORY_ROOT
from support.synthetic_tables import METADATA, make_face_track

FORMAT_1_DIRECTORY = REPOSITORY_ROOT / "tests/model/released/out"
TEXT_FORMATS = [Format.JSONL, Format.CSV, Format.OPENFACE]


def write_standalone_table(directory, table_format, rows=None, pixel_aspect=1, **options):
    """Write a table without a manifest, by default of a face far from the optical axis, and return its path."""
    metadata = METADATA | {"pixel_aspect": pixel_aspect, "options": {"track": True, "pose_from": "lens"} | options}
    path = directory / f"a.mp4{table_format.extension}"
    with path.open("wb") as file:
        batch = convert_to_batch("a.mp4", make_face_track(5, center_px=(560, 100)) if rows is None else rows)
        writers.WRITERS[table_format](file, [batch], lambda: metadata)
    return path


def export_data_frame(table, target, **selection):
    """Export `table` as a CSV of `target`, and return that as a data frame."""
    output = table.with_name("result.csv")
    export(table, target, output, Selection(**selection), overwrite=True)
    return pd.read_csv(output)


def export_axis_angles(table):
    """Return the angles [R, 3] that exporting `table` in OpenFace's format gives, in radians from the axis."""
    return export_data_frame(table, "openface").filter(like="pose_R").to_numpy()


def drop_csv_columns(path, column_names):
    """Rewrite the CSV file at `path` without `column_names`. Columns that it does not have are ignored."""
    pd.read_csv(path).drop(columns=column_names, errors="ignore").to_csv(path, index=False)


@pytest.mark.parametrize("table_format", TEXT_FORMATS)
@pytest.mark.parametrize("pose_from", ["lens", "axis"])
def test_text_table_without_manifest_converts_like_parquet(tmp_path, table_format, pose_from):
    expected_table = write_standalone_table(tmp_path, Format.PARQUET, pixel_aspect=2, pose_from=pose_from)
    table = write_standalone_table(tmp_path, table_format, pixel_aspect=2, pose_from=pose_from)
    for target, selection in [("openface", {}), ("measures", {}), ("measures", {"pose_from": "lens"})]:
        actual, expected = (export_data_frame(path, target, **selection) for path in (table, expected_table))
        pd.testing.assert_frame_equal(actual, expected, atol=0.01, check_dtype=False)


@pytest.mark.parametrize("table_format", TEXT_FORMATS)
def test_text_table_states_that_it_is_untracked_or_smoothed(tmp_path, table_format):
    with pytest.raises(InputError, match="was made with --no-track"):
        export_data_frame(write_standalone_table(tmp_path, table_format, track=False), "tracks")
    table = write_standalone_table(tmp_path, table_format, make_face_track(30, jitter_px=0.5), smooth=True)
    [output] = export(table, "npz", tmp_path, Selection(smooth=True)).paths
    np.testing.assert_array_equal(read_rows(output).points_px, read_rows(table).points_px)


def test_dropping_shot_column_does_not_change_angles(tmp_path):
    table = write_standalone_table(tmp_path, Format.PARQUET)
    expected = export_axis_angles(table)
    pq.write_table(pq.read_table(table).drop_columns("shot"), table)
    np.testing.assert_array_equal(export_axis_angles(table), expected)
    openface_table = write_standalone_table(tmp_path, Format.OPENFACE)
    drop_csv_columns(openface_table, ["shot", *CONVENTION_COLUMNS])
    np.testing.assert_allclose(read_rows(openface_table).angles_deg, 0, atol=0.01)


@pytest.mark.parametrize("table_format", Format)
def test_format_1_preserves_its_convention_through_every_format(tmp_path, table_format):
    [table] = export(FORMAT_1_DIRECTORY / "clip.mp4.parquet", table_format, tmp_path).paths
    if table_format == Format.CSV:  # a shot that the user adds must not change the convention either
        pd.read_csv(table).assign(shot=0).to_csv(table, index=False)
    expected = pd.read_csv(FORMAT_1_DIRECTORY / "clip.mp4.csv").filter(like="pose_R")
    np.testing.assert_allclose(export_axis_angles(table), expected, atol=2e-5)


def test_unstated_angles_are_not_converted_until_a_column_states_them(tmp_path):
    table = write_standalone_table(tmp_path, Format.PARQUET, pose_from="axis")
    expected = export_axis_angles(table)
    pd.read_parquet(table).to_parquet(table)
    for target, selection in [("openface", {}), ("measures", {"pose_from": "lens"})]:
        with pytest.raises(InputError, match="does not state its --pose-from"):
            export_data_frame(table, target, **selection)
    assert len(export_data_frame(table, "tracks")) == 1
    pd.read_parquet(table).assign(pose_from="axis").to_parquet(table)
    np.testing.assert_array_equal(export_axis_angles(table), expected)
    pd.read_parquet(table).assign(pose_from="left").to_parquet(table)
    with pytest.raises(InputError, match="pose_from has the invalid value 'left'"):
        read_rows(table)


def test_moved_table_of_format_1_opens_and_stays_unstated_in_export(tmp_path):
    table = shutil.copy(FORMAT_1_DIRECTORY / "clip.mp4.jsonl", tmp_path)
    [exported_table] = export(table, "parquet", tmp_path).paths
    assert len(read_rows(exported_table).frame) == 3
    with pytest.raises(InputError, match="does not state its --pose-from"):
        export_axis_angles(exported_table)


@pytest.mark.parametrize("table_format", [Format.CSV, Format.OPENFACE])
def test_unstated_ids_that_switch_faces_are_not_tracks(tmp_path, table_format):
    rows = Rows.join(
        [make_face_track(5, center_px=(100, 240)), make_face_track(5, center_px=(500, 240), first_frame=5)]
    )
    table = write_standalone_table(tmp_path, table_format, rows, track=False)
    drop_csv_columns(table, list(CONVENTION_COLUMNS))
    with pytest.raises(InputError, match="does not state whether it was made with --no-track"):
        export_data_frame(table, "tracks")


def test_exports_record_the_version(tmp_path):
    for target in ("parquet", "measures"):
        [path] = export(FORMAT_1_DIRECTORY / "clip.mp4.parquet", target, tmp_path / f"{target}.parquet").paths
        assert json.loads(pq.read_metadata(path).metadata[b"facetrail"])["facetrail_version"] == __version__
