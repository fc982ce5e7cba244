"""Parsing a table's metadata, and preserving it in exports."""

import pytest

from facetrail import Selection, export
from facetrail.tables import Format
from facetrail.tables.metadata import TableMetadata
from facetrail.tables.readers import TableReader
from facetrail.tables.schema import convert_to_batch
from support.synthetic_tables import METADATA, make_face_track
from support.table_files import write_table_file


@pytest.mark.parametrize(
    ("stored_metadata", "expected_pose_from", "expected_is_tracked"),
    [
        ({}, None, None),
        ({"source": "a.mp4"}, "lens", True),
        ({"source": "a.mp4", "options": {"pose_from": "axis", "track": False}}, "axis", False),
    ],
)
def test_only_the_metadata_of_a_run_implies_default_options(stored_metadata, expected_pose_from, expected_is_tracked):
    options = TableMetadata.from_json(stored_metadata).options
    assert (options.pose_from, options.is_tracked) == (expected_pose_from, expected_is_tracked)


@pytest.mark.parametrize("table_format", [Format.PARQUET, Format.JSON, Format.NPZ])
def test_export_preserves_unknown_keys(tmp_path, table_format):
    stored_metadata = METADATA | {"custom": {"a": [1]}, "options": {"track": True, "custom_option": 2}}
    table_path = write_table_file(
        tmp_path / "input.parquet", [convert_to_batch("a.mp4", make_face_track(3))], lambda: stored_metadata
    )
    [output_path] = export(table_path, table_format, tmp_path / "output", Selection(smooth=True)).paths
    expected = stored_metadata | {"options": stored_metadata["options"] | {"smooth": True}}
    assert TableReader(output_path).metadata.stored.items() >= expected.items()
