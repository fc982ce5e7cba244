"""Readers and writers take memory that does not depend on a table's length."""

import io
import json
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from facetrail import InputError, read_rows
from facetrail.detect.box_file import read_boxes
from facetrail.tables import json_stream, npz
from facetrail.tables.readers import TableReader
from facetrail.tables.schema import convert_to_batch
from support.synthetic_tables import make_face_track, save_synthetic_table


def measure_peak_bytes(function):
    """Call `function`, and return the peak of the memory that Python allocated meanwhile."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("row_group_size", [4096, 100_000])
def test_parquet_is_not_read_ahead(tmp_path, row_group_size):
    path = tmp_path / "table.parquet"
    pq.write_table(
        pa.table(convert_to_batch("a", make_face_track(60_000, jitter_px=1))), path, row_group_size=row_group_size
    )
    baseline_bytes = pa.total_allocated_bytes()
    arrow_bytes = []
    python_bytes = measure_peak_bytes(
        lambda: arrow_bytes.extend(pa.total_allocated_bytes() for _ in TableReader(path).iter_rows())
    )
    assert max(arrow_bytes) - baseline_bytes + python_bytes < path.stat().st_size / 2


def test_json_is_read_in_batches(tmp_path):
    def measure_read_peak_bytes(row_count):
        path = save_synthetic_table(tmp_path / "table.json", make_face_track(row_count))
        return measure_peak_bytes(lambda: sum(1 for _ in TableReader(path).iter_rows()))

    assert measure_read_peak_bytes(2400) < 1.2 * measure_read_peak_bytes(800)


@pytest.mark.parametrize("read_chars", [1, 2, 3, 7])
def test_json_values_may_span_reads(monkeypatch, read_chars):
    monkeypatch.setattr(json_stream, "MIN_READ_CHARS", read_chars)
    json_values = [1.5e-30, 123456, 'a"],', {"b": [None, True]}, [], -0.25]
    for indent in (None, 2):
        stream = json_stream.JsonStream(io.StringIO(json.dumps({"a": json_values, "b": []}, indent=indent)))
        assert {key: list(stream.iter_items()) for key in stream.iter_keys()} == {"a": json_values, "b": []}


@pytest.mark.parametrize("remaining_fraction", [0.5, 0.999])
def test_truncated_json_is_rejected(tmp_path, remaining_fraction):
    path = save_synthetic_table(tmp_path / "table.json", make_face_track(5))
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * remaining_fraction)])
    with pytest.raises(InputError, match="invalid JSON"):
        read_rows(path)


def test_npz_writer_has_a_small_buffer_for_each_array():
    arrays = {str(array_index): np.zeros(100) for array_index in range(10)}

    def append_arrays():
        with npz.NpzWriter() as archive:
            for _ in range(500):
                archive.append(arrays)

    assert measure_peak_bytes(append_arrays) < 100_000


def test_unused_columns_of_a_boxes_csv_are_not_retained(tmp_path):
    path = tmp_path / "boxes.csv"
    path.write_text("frame,x,y,w,h,note\n" + "".join(f"{frame},1,2,3,4,{'a' * 2000}\n" for frame in range(3000)))
    assert measure_peak_bytes(lambda: read_boxes(path, ["a.mp4"])) < path.stat().st_size / 4
