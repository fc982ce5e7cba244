"""A writer for each table format.

Each takes a binary file, the record batches, and a function that returns the metadata as a JSON object. The formats
that store the metadata call it after the last batch, since only then is it known whether the input was complete.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from facetrail.tables import Format, flat_csv, npz, openface
from facetrail.tables.conventions import build_convention_columns
from facetrail.tables.metadata import PARQUET_METADATA_KEY, JsonObject, TableMetadata
from facetrail.tables.schema import SCHEMA, convert_to_rows

ROW_GROUP_SIZE = 4096  # the number of buffered rows at which a Parquet row group is written
JSON_DECIMALS = 4  # of all floats except times

type MetadataGetter = Callable[[], JsonObject]


def write_parquet(
    file: BinaryIO, batches: Iterable[pa.RecordBatch], get_metadata: MetadataGetter, schema: pa.Schema = SCHEMA
) -> None:
    """Write `batches` of `schema` as Parquet, with the metadata in the footer."""
    # A stored Arrow schema would hide the metadata that is added at the end from pyarrow's readers.
    with pq.ParquetWriter(file, schema, store_schema=False, compression="zstd", use_dictionary=["video"]) as writer:
        row_group: list[pa.RecordBatch] = []
        buffered_row_count = 0
        for batch in batches:
            row_group.append(batch)
            buffered_row_count += len(batch)
            if buffered_row_count >= ROW_GROUP_SIZE:
                writer.write_table(pa.Table.from_batches(row_group))
                row_group = []
                buffered_row_count = 0
        if row_group:
            writer.write_table(pa.Table.from_batches(row_group))
        writer.add_key_value_metadata({PARQUET_METADATA_KEY: json.dumps(get_metadata())})


def write_json(file: BinaryIO, batches: Iterable[pa.RecordBatch], get_metadata: MetadataGetter) -> None:
    """Write one JSON object with the keys rows and metadata."""
    file.write(b'{"rows":')
    write_json_array(file, batches)
    file.write(f',"metadata":{json.dumps(get_metadata())}}}\n'.encode())


def write_json_array(file: BinaryIO, batches: Iterable[pa.RecordBatch]) -> None:
    """Write the rows of `batches` as a JSON array, with one object on each line."""
    separator = b"\n"
    file.write(b"[")
    for batch in batches:
        for line in _encode_json_rows(batch, trailing_columns={}):
            file.write(separator + line)
            separator = b",\n"
    file.write(b"\n]")


def write_jsonl(file: BinaryIO, batches: Iterable[pa.RecordBatch], get_metadata: MetadataGetter) -> None:
    """Write JSON Lines, with the convention columns in every row. The file is flushed after each batch."""
    for batch, metadata in _zip_with_metadata(batches, get_metadata):
        file.writelines(line + b"\n" for line in _encode_json_rows(batch, build_convention_columns(metadata)))
        file.flush()


def write_openface(
    file: BinaryIO,
    batches: Iterable[pa.RecordBatch],
    get_metadata: MetadataGetter,
    write_from_lens: bool = False,
    read_from_axis: bool | None = None,
) -> None:
    """Write OpenFace's CSV, with angles from the axis or, with `write_from_lens`, from the lens.

    `read_from_axis` adds a marker column with which `TableReader` returns angles relative to the optical axis. None
    means True if the angles of `batches` have that reference. `file` is flushed after each batch.
    """
    for batch_index, (batch, metadata) in enumerate(_zip_with_metadata(batches, get_metadata)):
        if read_from_axis is None:
            read_from_axis = not metadata.are_angles_from_lens
        trailing_columns = openface.build_trailing_columns(metadata, write_from_lens, read_from_axis)
        if batch_index == 0:
            header = [*openface.list_column_names(metadata.landmark_count), *trailing_columns]
            file.write(f"{','.join(header)}\n".encode())
        rows = convert_to_rows(batch, metadata.landmark_count)
        openface.write_rows(file, rows, metadata, write_from_lens, trailing_columns.values())
        file.flush()


def write_flat_csv(file: BinaryIO, batches: Iterable[pa.RecordBatch], get_metadata: MetadataGetter) -> None:
    """Write `batches` to `file` as CSV with one header line, and flush `file` after each batch.

    Each list column is expanded to one column per item (x_0, x_1, ...). The convention columns, from the result of
    `get_metadata`, end every row. Nothing is written if `batches` is empty.
    """
    for batch_index, (batch, metadata) in enumerate(_zip_with_metadata(batches, get_metadata)):
        flat_batch = flat_csv.flatten_batch(batch, metadata.landmark_count)
        for name, value in build_convention_columns(metadata).items():
            flat_batch = flat_batch.append_column(name, pa.repeat(value, len(batch)))
        flat_csv.write_batch(file, flat_batch, include_header=batch_index == 0)
        file.flush()


def write_npz(file: BinaryIO, batches: Iterable[pa.RecordBatch], get_metadata: MetadataGetter) -> None:
    """Write a NumPy archive with the fields of `Rows`, the video's name and the metadata.

    `batches` must not be empty.
    """
    with npz.NpzWriter() as archive:
        for batch, metadata in _zip_with_metadata(batches, get_metadata):
            npz.append_rows(archive, convert_to_rows(batch, metadata.landmark_count))
        archive.save(file, video=np.array(batch["video"][0].as_py()), metadata=np.array(json.dumps(get_metadata())))


def _zip_with_metadata(
    batches: Iterable[pa.RecordBatch], get_metadata: MetadataGetter
) -> Iterator[tuple[pa.RecordBatch, TableMetadata]]:
    """Yield each batch with the parsed metadata, which is available from the first batch on.

    `get_metadata` is called only once, since it hashes all boxes that the user provided.
    """
    metadata = None
    for batch in batches:
        if metadata is None:
            metadata = TableMetadata.from_json(get_metadata())
        yield batch, metadata


def _encode_json_rows(batch: pa.RecordBatch, trailing_columns: dict[str, Any]) -> Iterator[bytes]:
    """Yield each row as a JSON object that ends with `trailing_columns`. Floats other than times are rounded."""
    for row in batch.to_pylist():
        rounded_row = {name: value if name.endswith("_s") else _round_floats(value) for name, value in row.items()}
        yield json.dumps(rounded_row | trailing_columns, separators=(",", ":")).encode()


def _round_floats(value: Any) -> Any:
    """Round a float, or those in a list, since a float32 would print with 17 digits. NaN and infinity become None."""
    if isinstance(value, float):
        return round(value, JSON_DECIMALS) if math.isfinite(value) else None
    if isinstance(value, list):
        return [_round_floats(item) for item in value]
    return value


WRITERS: dict[Format, Callable[[BinaryIO, Iterable[pa.RecordBatch], MetadataGetter], None]] = {
    Format.PARQUET: write_parquet,
    Format.JSON: write_json,
    Format.JSONL: write_jsonl,
    Format.NPZ: write_npz,
    Format.OPENFACE: write_openface,
    Format.CSV: write_flat_csv,
}
