"""The CSV format with one column for each number, which is safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from facetrail.core.name_matching import FORMULA_PATTERN, unescape_formula
from facetrail.tables.schema import PUPIL_COUNT, SCHEMA

FLOAT32_DECIMALS = 4


def write_batch(file: BinaryIO, batch: pa.RecordBatch, include_header: bool) -> None:
    """Append the rows of `batch`, which has no list columns, to `file`, after a header line if `include_header`."""
    if include_header:
        file.write(f"{','.join(batch.schema.names)}\n".encode())
    formatted_batch = pa.record_batch([_format_column(column) for column in batch], batch.schema.names)
    buffer = pa.BufferOutputStream()
    pyarrow.csv.write_csv(formatted_batch, buffer, pyarrow.csv.WriteOptions(include_header=False))
    file.write(buffer.getvalue())


def _format_column(column: pa.Array) -> pa.Array:
    """Return `column` with float32 values rounded, and a ' before each string that matches FORMULA_PATTERN."""
    if pa.types.is_string(column.type):
        return pc.replace_substring_regex(column, f"^({FORMULA_PATTERN})", r"'\1")
    if pa.types.is_float32(column.type):
        return pc.round(column.cast(pa.float64()), FLOAT32_DECIMALS)
    return column


def flatten_batch(batch: pa.RecordBatch, landmark_count: int) -> pa.RecordBatch:
    """Return `batch` with each list column, such as x, replaced by a column for each item: x_0, x_1 and so on.

    The pupil lists have PUPIL_COUNT items, and all other lists have `landmark_count` items.
    """
    columns: dict[str, pa.Array] = {}
    for field, column in zip(batch.schema, batch, strict=True):
        if pa.types.is_list(field.type):
            item_count = PUPIL_COUNT if field.name.startswith("pupil") else landmark_count
            columns |= {
                f"{field.name}_{item_index}": pc.list_element(column, item_index) for item_index in range(item_count)
            }
        else:
            columns[field.name] = column
    return pa.record_batch(columns)


def iter_row_objects(lines: Iterable[str]) -> Iterator[dict[str, Any]]:
    """Yield each row of the flat CSV `lines` as a dict by SCHEMA field, with x_0, x_1, ... joined into lists.

    Raises ValueError for an invalid number, or for a record whose length differs from the header's.
    """
    records = filter(None, csv.reader(lines))
    header = [name.strip() for name in next(records, [])]
    indices_by_field = {
        field.name: [
            column_index for column_index, name in enumerate(header) if re.fullmatch(rf"{field.name}(_\d+)?", name)
        ]
        for field in SCHEMA
    }
    present_fields = [field for field in SCHEMA if indices_by_field[field.name]]
    for record in records:
        require_record_length(record, header)
        yield {
            field.name: _parse_cells(
                [record[column_index] for column_index in indices_by_field[field.name]], field.type
            )
            for field in present_fields
        }


def require_record_length(record: list[str], header: list[str]) -> None:
    """Raise ValueError unless the CSV record has one value for each name in `header`."""
    if len(record) != len(header):
        raise ValueError(f"a line has {len(record)} values, and the header has {len(header)}")


def _parse_cells(cells: list[str], data_type: pa.DataType) -> str | list[float] | float | None:
    """Return the value of a field of `data_type` from its `cells`, of which only a list field has several.

    A numeric field whose cells are all empty is None. Raises ValueError for an invalid number.
    """
    if pa.types.is_string(data_type):
        return unescape_formula(cells[0])
    if pa.types.is_list(data_type):
        return [float(cell or "nan") for cell in cells] if any(cells) else None
    if not cells[0]:
        return None
    value = float(cells[0])
    return int(value) if pa.types.is_integer(data_type) else value
