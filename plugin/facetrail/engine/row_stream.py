"""Rows as an Arrow IPC stream: the format of segment files, and of the spool of a table that is being computed.

Each record batch holds one `Rows`, with a column for each field. A segment file ends with an empty batch, whose custom
metadata holds a summary as JSON and a CRC-32 of the content, since Arrow has no checksum of its own.
"""

import json
import math
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from facetrail.core.types import Rows

# The minimum size of a batch that is written to a table: the rows of one window are too few to be written quickly.
MIN_COALESCED_ROW_COUNT = 256

_get_empty_rows = cache(Rows.empty)


@dataclass(frozen=True)
class SegmentSummary:
    """The state of the video reader at the end of a segment. The field names are stored in segment files."""

    damage: str | None  # a description of the corruption in the segment
    decoder: str  # "cpu" or "nvdec"
    is_last: bool  # whether no frame follows the segment
    has_shifted_timestamps: bool  # if so, later segments cannot be reached by seeking


@cache
def _make_schema(landmark_count: int) -> pa.Schema:
    """Return the Arrow schema of `Rows`. A field with more than one axis is a list of fixed size, in C order."""
    fields = []
    for field_name, column in zip(Rows._fields, Rows.empty(landmark_count), strict=True):
        arrow_type = pa.from_numpy_dtype(column.dtype)
        if column.ndim > 1:
            arrow_type = pa.list_(arrow_type, math.prod(column.shape[1:]))
        fields.append(pa.field(field_name, arrow_type))
    return pa.schema(fields)


def _normalize_columns(rows: Rows) -> list[np.ndarray]:
    """Return each column flattened, contiguous and of its field's type."""
    templates = _get_empty_rows(rows.points_px.shape[1])
    return [
        np.ascontiguousarray(column, template.dtype).reshape(-1)
        for column, template in zip(rows, templates, strict=True)
    ]


def _update_checksum(checksum: int, rows: Rows) -> int:
    """Return the running CRC-32 `checksum`, extended by all columns of `rows`."""
    for values in _normalize_columns(rows):
        checksum = zlib.crc32(values.data, checksum)
    return checksum


def _make_batch(rows: Rows) -> pa.RecordBatch:
    """Return `rows` as an Arrow batch. The arrays are built from buffers, because `pa.array` imports pandas."""
    schema = _make_schema(rows.points_px.shape[1])
    row_count = len(rows.frame)
    arrays = []
    for column, values, arrow_type in zip(rows, _normalize_columns(rows), schema.types, strict=True):
        buffers = [None, pa.py_buffer(values)]
        if column.ndim == 1:
            arrays.append(pa.Array.from_buffers(arrow_type, row_count, buffers))
        else:
            child_array = pa.Array.from_buffers(arrow_type.value_type, len(values), buffers)
            arrays.append(pa.Array.from_buffers(arrow_type, row_count, [None], children=[child_array]))
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def write_rows(spool: BinaryIO, rows: Rows) -> None:
    """Append `rows` to the stream in `spool`, a temporary file that needs no summary and no checksum."""
    batch = _make_batch(rows)
    if not spool.tell():
        spool.write(batch.schema.serialize())
    spool.write(batch.serialize())


class SegmentWriter:
    """Writes a segment's rows, with `landmark_count` landmarks, to `file`, which it leaves open."""

    def __init__(self, file: BinaryIO, landmark_count: int) -> None:
        self._landmark_count = landmark_count
        self._writer = pa.ipc.new_stream(file, _make_schema(landmark_count))
        self._checksum = 0

    def write_rows(self, rows: Rows) -> None:
        """Append `rows` to the stream as one batch, and update the checksum."""
        self._checksum = _update_checksum(self._checksum, rows)
        self._writer.write_batch(_make_batch(rows))

    def write_summary(self, summary: SegmentSummary) -> None:
        """End the stream with `summary`, which `read_verified_summary` returns."""
        encoded_summary = json.dumps(asdict(summary)).encode()
        metadata = {"summary": encoded_summary, "crc32": str(zlib.crc32(encoded_summary, self._checksum))}
        self._writer.write_batch(_make_batch(_get_empty_rows(self._landmark_count)), custom_metadata=metadata)
        self._writer.close()


def _read_batches(file: BinaryIO, landmark_count: int) -> Iterator[tuple[Rows, pa.KeyValueMetadata | None]]:
    """Yield the rows and the custom metadata of each batch in `file`. Raise ValueError on a schema mismatch."""
    empty_rows = _get_empty_rows(landmark_count)
    reader = pa.ipc.open_stream(file)
    if reader.schema != _make_schema(landmark_count):
        raise ValueError(f"the stream's schema does not match rows with {landmark_count} landmarks")
    for batch, metadata in reader.iter_batches_with_custom_metadata():
        columns = []
        for array, template in zip(batch.columns, empty_rows, strict=True):
            shape = (batch.num_rows, *template.shape[1:])
            values = np.frombuffer(array.buffers()[-1] or b"", template.dtype, math.prod(shape))
            columns.append(values.reshape(shape))
        yield Rows(*columns), metadata


def read_row_batches(file: BinaryIO, landmark_count: int) -> Iterator[Rows]:
    """Yield the batches of rows in `file` as they were written. Their arrays may be read-only."""
    if not file.read(1):  # a spool to which nothing was written
        return
    file.seek(0)
    for rows, _ in _read_batches(file, landmark_count):
        if len(rows.frame):
            yield rows


def read_verified_summary(path: Path, landmark_count: int) -> SegmentSummary | None:
    """Read the entire stream at `path` and return its summary, or None if it is missing, truncated or corrupt."""
    checksum = 0
    summary = None
    try:
        with path.open("rb") as file:
            for rows, metadata in _read_batches(file, landmark_count):
                checksum = _update_checksum(checksum, rows)
                if metadata and int(metadata["crc32"]) == zlib.crc32(metadata["summary"], checksum):
                    summary = SegmentSummary(**json.loads(metadata["summary"]))
    except pa.ArrowException, OSError, ValueError, KeyError, TypeError, MemoryError:
        return None  # MemoryError too, because a corrupt length can request any size
    return summary


def coalesce_batches(batches: Iterable[Rows]) -> Iterator[Rows]:
    """Yield the rows of `batches`, joined so that each batch but the last has at least MIN_COALESCED_ROW_COUNT."""
    pending_batches = []
    row_count = 0
    for rows in batches:
        pending_batches.append(rows)
        row_count += len(rows.frame)
        if row_count >= MIN_COALESCED_ROW_COUNT:
            yield Rows.join(pending_batches)
            pending_batches = []
            row_count = 0
    if pending_batches:
        yield Rows.join(pending_batches)
