"""Writing a table in each format, and reading it back."""

import csv
import errno
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy.spatial.transform import Rotation

from facetrail.core.errors import InputError
from facetrail.tables import Format, writers
from facetrail.tables.readers import TableReader, read_rows
from facetrail.tables.schema import SCHEMA, convert_to_batch
from support.table_files import assert_same_rows, make_off_axis_rows, make_three_rows, read_raw_table, write_table_file


@pytest.mark.parametrize("table_format", [Format.PARQUET, Format.JSON])
def test_values_nulls_and_final_metadata_are_stored(tmp_path, table_format):
    path = tmp_path / f"t.{table_format}"
    batches = iter([convert_to_batch("a/b.mp4", make_three_rows())] * 2)
    write_table_file(path, batches, lambda: {"remaining_batches": len(list(batches))})
    rows, metadata = read_raw_table(path)
    assert metadata == {"remaining_batches": 0}
    assert len(rows) == 6
    assert rows[1] == dict.fromkeys(SCHEMA.names) | {"video": "a/b.mp4", "frame": 1, "time_s": 1 / 30, "shot": 1}
    assert rows[2] == {
        **{"video": "a/b.mp4", "frame": 2, "time_s": 2 / 30, "shot": 1, "face_id": 7, "score": 0.75},
        **{"box_x": 10, "box_y": 20, "box_w": 20, "box_h": 40, "x": [30, 10], "y": [20, 60], "visibility": [1, 0.25]},
        **{"pitch_deg": 1, "yaw_deg": 2, "roll_deg": 3, "tx_mm": 4, "ty_mm": 5, "tz_mm": 6},
        **{"quality": 0.625, "pupil_x": [11, 12], "pupil_y": [21, 22]},
    }


def test_parquet_is_written_in_row_groups_and_preserves_types(tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "ROW_GROUP_SIZE", 5)
    write_table_file(tmp_path / "t.parquet", [convert_to_batch("v", make_three_rows())] * 5)
    file = pq.ParquetFile(tmp_path / "t.parquet")
    assert [file.metadata.row_group(row_group_index).num_rows for row_group_index in range(file.num_row_groups)] == [
        6,
        6,
        3,
    ]
    assert file.schema_arrow.equals(SCHEMA)


def test_json_has_null_for_nan(tmp_path):
    rows = make_three_rows()
    rows.place_mm[0, 2] = np.nan
    write_table_file(tmp_path / "t.json", [convert_to_batch("v", rows)])
    assert read_raw_table(tmp_path / "t.json")[0][0]["tz_mm"] is None


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("table_format", Format)
def test_full_disk_raises_enospc(table_format):
    with pytest.raises(OSError) as error_info:
        write_table_file(
            Path("/dev/full"), [convert_to_batch("v", make_three_rows())] * 2000, table_format=table_format
        )
    assert error_info.value.errno == errno.ENOSPC


@pytest.mark.parametrize("table_format", Format)
def test_every_format_round_trips(tmp_path, table_format):
    rows = make_off_axis_rows()
    actual = read_rows(
        write_table_file(
            tmp_path / f"t{table_format.extension}", [convert_to_batch("v", rows)], table_format=table_format
        )
    )
    assert_same_rows(actual, rows, ignored_fields=["visibility"] if table_format == Format.OPENFACE else [])
    assert np.isnan(actual.visibility).all() == (table_format == Format.OPENFACE)


@pytest.mark.parametrize("table_format", Format)
def test_model_without_pupils_or_quality_gives_nulls(tmp_path, table_format):
    rows = make_off_axis_rows()
    rows.quality[:] = rows.pupils_px[:] = np.nan
    batch = convert_to_batch("v", rows)
    assert [batch[column_name].null_count for column_name in ("quality", "pupil_x", "pupil_y", "x")] == [3, 3, 3, 1]
    path = write_table_file(tmp_path / f"t{table_format.extension}", [batch], table_format=table_format)
    assert_same_rows(read_rows(path), rows, ignored_fields=["visibility"])
    assert_same_rows(read_rows(batch.to_pandas()), rows)
    if table_format == Format.OPENFACE:
        assert [float(row["confidence"]) for row in csv.DictReader(path.open())] == [0.5, 0, 0.75]


@pytest.mark.parametrize("pose_from", ["lens", "axis"])
def test_openface_has_one_based_frames_zero_rows_and_angles_from_the_axis(tmp_path, pose_from):
    metadata = {"scheme": {"points": 2}, "options": {"pose_from": pose_from}}
    path = write_table_file(tmp_path / "t.csv", [convert_to_batch("v", make_off_axis_rows())], lambda: metadata)
    first_row, blank_row, last_row = (
        {column_name: float(text) for column_name, text in row.items()} for row in csv.DictReader(path.open())
    )
    assert list(first_row)[:5] == ["frame", "face_id", "timestamp", "confidence", "success"]
    expected_values = {"frame": 2, "timestamp": 0.033333, "shot": 1, "keystone_mm": 50}
    if pose_from == "axis":
        expected_values["read_from_axis"] = 1
    assert {column_name: value for column_name, value in blank_row.items() if value} == expected_values
    assert [last_row[column_name] for column_name in ("face_id", "success", "x_0", "x_1", "y_0", "y_1")] == [
        7,
        1,
        30,
        10,
        20,
        60,
    ]
    assert [last_row[column_name] for column_name in ("confidence", "score", "pupil_x_1", "pupil_y_0")] == [
        0.625,
        0.75,
        12,
        21,
    ]
    line_of_sight = [-40, 80, 600 + 50] if pose_from == "lens" else [0, 0, 1]
    view_rotation, _ = Rotation.align_vectors([line_of_sight], [[0, 0, 1]])
    expected = (view_rotation * Rotation.from_euler("XYZ", [1, 2, 3], degrees=True)).as_euler("XYZ")
    assert [last_row[f"pose_R{axis}"] for axis in "xyz"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("filename", ["t.json", "t.jsonl", "t.csv"])
def test_encoding_spaces_and_line_endings_do_not_change_the_rows(tmp_path, filename, encoding):
    path = write_table_file(tmp_path / filename, [convert_to_batch("v", make_off_axis_rows())])
    expected = read_rows(path)
    path.write_bytes((path.read_text().replace(",", ", ") + "\n").replace("\n", "\r\n").encode(encoding))
    assert_same_rows(read_rows(path), expected)


@pytest.mark.parametrize(
    ("filename", "content", "expected_message"),
    [
        ("t.parquet", "text", "not a facetrail table"),
        ("t.json", '{"photo": 1}', "has no 'rows'"),
        ("t.json", '{"rows": [], "metadata": {"format_version": 99}}', "has table format 99"),
        ("t.jsonl", "", "has no rows"),
        ("t.jsonl", '{"frame": 1}', "has no column video"),
        ("t.csv", "frame;face_id", "has no column frame between commas"),
        ("t.txt", "", "ends in none of"),
    ],
)
def test_invalid_file_is_rejected_with_its_name_and_the_cause(tmp_path, filename, content, expected_message):
    (tmp_path / filename).write_text(content)
    with pytest.raises(InputError, match=f"{filename}: .*{expected_message}"):
        TableReader(tmp_path / filename)


@pytest.mark.parametrize(("second_video", "expected_message"), [("w", "several videos"), ("v", "not in the order")])
def test_concatenated_tables_are_rejected(tmp_path, second_video, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_rows(
            write_table_file(
                tmp_path / "t.jsonl",
                [convert_to_batch("v", make_three_rows()), convert_to_batch(second_video, make_three_rows())],
            )
        )


@pytest.mark.parametrize("table_format", Format)
def test_writers_do_not_request_metadata_for_every_batch(tmp_path, table_format):
    get_metadata = mock.Mock(return_value={"scheme": {"points": 2}})
    write_table_file(tmp_path / "t", [convert_to_batch("v", make_three_rows())] * 5, get_metadata, table_format)
    max_call_count = 2 if table_format == Format.NPZ else 1  # NPZ needs the scheme first, and stores the metadata last
    assert get_metadata.call_count <= max_call_count
