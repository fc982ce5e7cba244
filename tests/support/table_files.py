"""Writing, reading and comparing small tables."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from facetrail.core.types import NO_FACE, Rows
from facetrail.tables import Format, writers


def make_three_rows():
    """Return three frames' rows with two landmarks: a face, a frame without one, and another face."""

    def make_column(first_value, last_value):
        return np.array([first_value, np.full_like(first_value, np.nan, float), last_value], np.float32)

    return Rows(
        frame=np.arange(3),
        time_s=np.arange(3) / 30,
        face_id=np.array([0, NO_FACE, 7], np.int32),
        score=make_column(0.5, 0.75),
        points_px=make_column([[1, 2], [3, 4]], [[30, 20], [10, 60]]),
        visibility=make_column([0, 0], [1, 0.25]),
        angles_deg=make_column([0, 0, 0], [1, 2, 3]),
        place_mm=make_column([0, 0, 0], [4, 5, 6]),
        quality=make_column(0.125, 0.625),
        pupils_px=make_column([[1, 2], [3, 4]], [[11, 21], [12, 22]]),
        shot=np.array([0, 1, 1], np.int32),
    )


def make_off_axis_rows():
    """Return `make_three_rows`, with both faces at a realistic distance and off the optical axis."""
    rows = make_three_rows()
    rows.place_mm[[0, 2]] = [[100, 0, 500], [-40, 80, 600]]
    return rows


def read_raw_table(path):
    """Return the rows, as dicts, and the metadata of a JSON or Parquet table, without using facetrail's readers."""
    if path.suffix == ".json":
        document = json.loads(path.read_text(), parse_constant=pytest.fail)
        return document["rows"], document["metadata"]
    table = pq.read_table(path)
    return table.to_pylist(), json.loads(table.schema.metadata[b"facetrail"])


def write_table_file(path, batches, get_metadata=lambda: {"scheme": {"points": 2}}, table_format=None):
    """Write `batches` in `table_format`, by default that of the extension of `path`, and return `path`."""
    with path.open("wb") as file:
        writers.WRITERS[table_format or Format.from_path(path)](file, batches, get_metadata)
    return path


def assert_same_rows(actual, expected, ignored_fields=(), tolerance=2e-3):
    """Assert that two `Rows` agree within the absolute `tolerance` in every field but `ignored_fields`."""
    for field_name in set(Rows._fields) - set(ignored_fields):
        np.testing.assert_allclose(
            getattr(actual, field_name), getattr(expected, field_name), atol=tolerance, err_msg=field_name
        )
