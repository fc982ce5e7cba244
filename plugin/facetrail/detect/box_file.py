"""Reads user-provided boxes from a CSV or Parquet file."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from facetrail.core.errors import UsageError
from facetrail.core.name_matching import match_video_names, normalize_video_name, unescape_formula
from facetrail.core.parquet import iter_parquet_batches
from facetrail.core.text_tables import open_text_table
from facetrail.core.types import BOX_DTYPE, NO_FACE
from facetrail.detect.box_validation import UNCHECKED_BOX, validate_boxes

# The accepted sets of box columns: a corner and a size, or two corners.
SIZE_BOX_COLUMNS = [("box_x", "box_y", "box_w", "box_h"), ("x", "y", "w", "h"), ("x", "y", "width", "height")]
CORNER_BOX_COLUMNS = [("x1", "y1", "x2", "y2")]
BOX_COLUMNS = SIZE_BOX_COLUMNS + CORNER_BOX_COLUMNS
ID_COLUMNS = ("face_id", "id", "track_id")  # in order of priority
CANONICAL_COLUMN_NAMES = {name.replace("_", ""): name for name in chain(["frame", "video"], ID_COLUMNS, *BOX_COLUMNS)}
MISSING_VALUES = {"", "nan", "na", "null", "none"}
PARQUET_BATCH_ROWS = 4096  # limits the rows that are Python objects at one time, to about 2 MB

type Row = dict[str, Any]


def _normalize_column_name(column_name: str) -> str:
    """Return the canonical form of `column_name`, such as face_id for "Face Id", or "" if it is unknown."""
    return CANONICAL_COLUMN_NAMES.get(re.sub(r"[\W_]", "", column_name.lower()), "")


def _resolve_columns(path: Path, header: list[str]) -> dict[str, str]:
    """Return a mapping from canonical column names to those in `header`, the header of the file `path`.

    Its keys are, in order: frame, the four box columns, and id and video if the file has them. Raises UsageError if a
    required column is missing or a used column is duplicated.
    """
    canonical_header = [_normalize_column_name(column_name) for column_name in header]
    header_names = dict(zip(canonical_header, header, strict=True))
    box_columns = next((column_names for column_names in BOX_COLUMNS if header_names.keys() >= set(column_names)), None)
    if "frame" not in header_names or box_columns is None:
        accepted_box_columns = "; or ".join(", ".join(column_names) for column_names in BOX_COLUMNS)
        raise UsageError(
            f"{path}: needs a header with the column frame and one set of box columns ({accepted_box_columns}), "
            f"but its columns are: {', '.join(header)[:200]}"
        )
    id_column = next((column_name for column_name in ID_COLUMNS if column_name in header_names), None)
    optional_columns = [column_name for column_name in (id_column, "video") if column_name in header_names]
    columns = {}
    for column_name in ["frame", *box_columns, *optional_columns]:
        if canonical_header.count(column_name) > 1:
            raise UsageError(f"{path}: has two columns named {column_name}")
        columns["id" if column_name == id_column else column_name] = header_names[column_name]
    return columns


def _iter_csv_rows(path: Path) -> Iterator[tuple[int, Row]]:
    """Yield each record's line number and its cells, keyed by the canonical names of `_resolve_columns`.

    If the delimiter is not a comma, decimal commas are converted to points. Raises UsageError for an invalid header, a
    record with too few cells, or a mix of decimal points and commas.
    """
    with open_text_table(path) as (header, delimiter, records):
        column_indices = {
            column_name: header.index(header_name)
            for column_name, header_name in _resolve_columns(path, header).items()
        }
        decimal_examples: dict[str, str] = {}  # a number with a point, and one with a comma
        for line_number, cells in records:
            if len(cells) <= max(column_indices.values()):
                raise UsageError(f"{path}: line {line_number} has {len(cells)} cells, but the header has {len(header)}")
            row = {column_name: cells[column_index] for column_name, column_index in column_indices.items()}
            if delimiter != ",":  # then a comma in a number is a decimal comma
                numeric_cells = {
                    column_name: cell.strip() for column_name, cell in row.items() if column_name != "video"
                }
                decimal_examples |= {
                    separator: cell for cell in numeric_cells.values() for separator in ".," if separator in cell
                }
                if len(decimal_examples) > 1:
                    examples = list(decimal_examples.values())
                    if examples[0] == examples[1]:
                        examples = ["a point", f"a comma in {examples[0]}"]
                    raise UsageError(
                        f"{path}: line {line_number}: with both {' and '.join(examples)}, "
                        "one of them may be a thousands separator; save the file without thousands separators"
                    )
                row |= {column_name: cell.replace(",", ".") for column_name, cell in numeric_cells.items()}
            yield line_number, row


def _iter_parquet_rows(path: Path) -> Iterator[tuple[int, Row]]:
    """Yield each row's number, from 1, and its values, keyed by the canonical names of `_resolve_columns`."""
    with path.open("rb") as file:
        columns = _resolve_columns(path, pq.read_schema(file).names)
        batches = iter_parquet_batches(file, PARQUET_BATCH_ROWS, list(columns.values()))
        for row_number, row in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
            yield row_number, {column_name: row[header_name] for column_name, header_name in columns.items()}


def _is_missing(value: Any) -> bool:
    """Return whether `value` is None, NaN, or a cell's text that stands for a missing value."""
    return str(value).strip().lower() in MISSING_VALUES


def _parse_number(row: Row, column_name: str) -> float:
    """Return `row[column_name]` as a float. Raises ValueError, naming the column, if it is not a number."""
    try:
        return float(row[column_name])
    except TypeError, ValueError:
        raise ValueError(f"{column_name} is {row[column_name]!r}, not a number") from None


def _parse_box(row: Row) -> tuple[float, ...] | None:
    """Return the six numbers of an UNCHECKED_BOX, or None if all of the box columns of `row` are empty.

    They are the frame, id, x, y, width and height. The keys of `row` must be in the order of `_resolve_columns`. Raises
    ValueError if a value is not a number.
    """
    box_columns = tuple(row)[1:5]
    if all(_is_missing(row[column_name]) for column_name in box_columns):
        return None
    left, top, width, height = (_parse_number(row, column_name) for column_name in box_columns)
    if box_columns in CORNER_BOX_COLUMNS:
        width -= left
        height -= top
    face_id = NO_FACE if _is_missing(row.get("id")) else _parse_number(row, "id")
    return _parse_number(row, "frame"), face_id, left, top, width, height


def _read_boxes_by_name(path: Path) -> dict[str | None, np.ndarray]:
    """Return sorted BOX_DTYPE records for each name in the video column of the CSV or Parquet file `path`.

    Without that column, the key is None. Raises UsageError if the file is unreadable or invalid.
    """
    values_by_name = defaultdict[str | None, array](lambda: array("d"))
    row_numbers_by_name = defaultdict[str | None, array](lambda: array("q"))
    try:
        with path.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1"
        location_prefix = f"{path}: row" if is_parquet else f"{path}: line"
        rows = _iter_parquet_rows(path) if is_parquet else _iter_csv_rows(path)
        for row_number, row in rows:
            video_name = str(row["video"]) if "video" in row else None
            try:
                box = _parse_box(row)
            except ValueError as error:
                raise UsageError(f"{location_prefix} {row_number}: {error}") from error
            values_by_name[video_name].extend(box or ())  # a video with no face is listed too
            if box:
                row_numbers_by_name[video_name].append(row_number)
    except (OSError, pa.ArrowException) as error:
        raise UsageError(f"{path}: {getattr(error, 'strerror', None) or error}") from error

    def validate_records(video_name: str | None) -> np.ndarray:
        """Remove the parsed values of `video_name`, and return them as validated BOX_DTYPE records."""
        records = np.frombuffer(values_by_name.pop(video_name), UNCHECKED_BOX)
        return validate_boxes(
            records, lambda record_index: f"{location_prefix} {row_numbers_by_name[video_name][record_index]}"
        )

    return {video_name: validate_records(video_name) for video_name in list(values_by_name)}


def read_boxes(path: Path, video_names: Sequence[str]) -> tuple[list[np.ndarray], list[str]]:
    """Return the BOX_DTYPE records in the file `path` for each of `video_names`, sorted by frame, and warnings.

    The warnings report names in the video column that match an input inexactly or not at all. Raises UsageError if the
    file is invalid, has no video column for several `video_names`, or lists only other videos.
    """
    boxes_by_name = _read_boxes_by_name(path)
    if None in boxes_by_name:
        if len(video_names) > 1:
            raise UsageError(f"{path}: needs a video column, because there are {len(video_names)} input videos")
        return [boxes_by_name[None] for _ in video_names], []
    unmatched_boxes = {str(listed_name): boxes for listed_name, boxes in boxes_by_name.items()}
    video_name_by_listed_name = match_video_names(unmatched_boxes, video_names, ignore_case=True)
    boxes_by_video: dict[str, np.ndarray] = {}
    warnings = []
    # Exact matches are processed first.
    for listed_name in sorted(
        video_name_by_listed_name,
        key=lambda listed_name: (unescape_formula(listed_name) != video_name_by_listed_name[listed_name], listed_name),
    ):
        video_name = video_name_by_listed_name[listed_name]
        earlier_boxes = boxes_by_video.get(video_name, np.zeros(0, BOX_DTYPE))
        if np.isin(unmatched_boxes[listed_name]["frame"], earlier_boxes["frame"]).any():
            continue  # two names with boxes for one frame are probably two videos
        boxes = unmatched_boxes.pop(listed_name)
        boxes_by_video[video_name] = validate_boxes(np.concatenate([earlier_boxes, boxes]))
        if normalize_video_name(video_name) not in map(
            normalize_video_name, [listed_name, unescape_formula(listed_name)]
        ):
            warnings.append(f"{path}: the {len(boxes)} boxes of {listed_name} are taken to be those of {video_name}")
    if video_names and unmatched_boxes and not boxes_by_video:
        raise UsageError(
            f"{path}: no row's video is {video_names[0]}; "
            f"the first name in the video column, in sorted order, is {min(unmatched_boxes)}"
        )
    unmatched_box_count = sum(map(len, unmatched_boxes.values()))
    if unmatched_box_count:
        warnings.append(
            f"{path}: {unmatched_box_count} boxes are of {len(unmatched_boxes)} videos that are not inputs, "
            f"such as {min(unmatched_boxes)}"
        )
    return [boxes_by_video.get(video_name, np.zeros(0, BOX_DTYPE)) for video_name in video_names], warnings
