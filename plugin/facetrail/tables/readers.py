"""Reads finished tables of any format, in batches."""

import csv
import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any, TextIO
from zipfile import BadZipFile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from facetrail.core.errors import DamageWarning, InputError
from facetrail.core.filenames import build_table_path
from facetrail.core.options import PoseFrom
from facetrail.core.parquet import iter_parquet_batches
from facetrail.core.rotations import convert_pose_reference
from facetrail.core.text_tables import open_text
from facetrail.core.types import NO_FACE, Rows, filter_faces
from facetrail.tables import FORMAT_VERSION, Format, conventions, flat_csv, npz, openface
from facetrail.tables.json_stream import JsonStream
from facetrail.tables.manifest import Manifest, find_manifest
from facetrail.tables.metadata import PARQUET_METADATA_KEY, JsonObject, TableMetadata
from facetrail.tables.schema import OPTIONAL_COLUMNS, SCHEMA, convert_to_batch, convert_to_rows, count_landmarks

BATCH_SIZE = 256  # the number of rows per batch; for NPZ, the number of frames
MAX_HEADER_CHARS = 1 << 16  # the maximum length of a CSV's first line that is read to identify its format
IN_MEMORY_TABLE_NAME = "the table"  # in messages, instead of a path
# What the parsers raise for a file that is unreadable or malformed.
READ_ERRORS = (
    BadZipFile,
    EOFError,
    OSError,
    ValueError,
    KeyError,
    TypeError,
    AttributeError,
    csv.Error,
    pa.ArrowException,
)


class DerivedOutputError(InputError):
    """The file is not a table, but a summary or labels exported from one. Those may be in a run's directory."""


class _DerivedOutputDetected(Exception):
    """Raised where the file's name is unknown. `_translate_errors` converts it to DerivedOutputError."""


class TableReader:
    """Reads the table of one video. The constructor and everything that reads rows raise InputError for a bad file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with _translate_errors(path):
            path.stat()  # a missing file is reported before an unknown extension
            self.format = _detect_format(path)
            self.metadata = TableMetadata.from_json(self._read_stored_metadata())
            format_version = self.metadata.format_version
            if format_version > FORMAT_VERSION:
                raise InputError(f"{path}: has table format {format_version}; upgrade facetrail to read it")
            self._first_row = self._read_first_row()
            if not self.metadata.has_key("source"):  # only a run's metadata has a source, and it is complete
                self.metadata = conventions.merge_convention_columns(self.metadata, self._get_convention_values())
            first_batch = next(self._iter_batches(), None)
            if not first_batch:
                raise ValueError("it has no rows")
            self.video: str = first_batch["video"][0].as_py()  # the video's name, not a path to open
            if not self.metadata.has_key("scheme"):
                scheme = {"name": None, "points": count_landmarks(self._iter_batches()) or self.metadata.landmark_count}
                inferred_json = {"format_version": format_version, "scheme": scheme}
                self.metadata = TableMetadata.from_json(self.metadata.stored | inferred_json)

    @cached_property
    def manifest(self) -> Manifest | None:
        """The manifest that a run stored for this table, or None if the table was moved or edited."""
        return find_manifest(self.path)

    @cached_property
    def is_tracked(self) -> bool:
        """Whether each id follows one face. If the table does not state that, it is inferred from the rows."""
        if self.metadata.options.is_tracked is None:
            return conventions.are_ids_continuous(self._iter_stored_rows())
        return bool(self.metadata.options.is_tracked)

    @cached_property
    def keystone_mm(self) -> float:
        """The perspective correction with which the table's angles are converted between lens and axis."""
        return conventions.find_keystone_mm(self.metadata, self._iter_stored_rows())

    @property
    def source(self) -> Path:
        """The path that the video had when the table was made, or only its name if that path is unknown."""
        if self.manifest:
            return Path(self.manifest.source)
        return Path(self.metadata.source or self.video)

    @property
    def damage_warning(self) -> str | None:
        """The warning that the table lacks some frames of its video, or None if it is complete."""
        return _format_damage_warning(self.path, self.metadata)

    def has_sibling(self, video_name: str) -> bool:
        """Return whether this table's run directory has a separate table, in any format, for `video_name`."""
        depth = len(Path(self.video).parts)
        parents = self.path.absolute().parents
        if video_name == self.video or not Path(video_name).name or not 0 < depth <= len(parents):
            return False
        run_directory = parents[depth - 1]
        for table_format in Format:
            own_path = run_directory / build_table_path(Path(self.video), table_format.extension)
            sibling_path = run_directory / build_table_path(Path(video_name), table_format.extension)
            # On some file systems both spellings name one file.
            if os.path.exists(sibling_path) and not (os.path.exists(own_path) and sibling_path.samefile(own_path)):
                return True
        return False

    def iter_rows(self) -> Iterator[Rows]:
        """Yield all rows, in batches of complete frames, with the angles as `metadata` states."""
        for rows in self._iter_stored_rows():
            if self.format == Format.OPENFACE:
                are_stored_from_lens = openface.FROM_LENS_COLUMN in self._first_row
                if are_stored_from_lens != self.metadata.are_angles_from_lens:
                    rows = convert_pose_reference(rows, self.metadata.are_angles_from_lens, self.keystone_mm)
                # OpenFace writes a row of zeros for each lost face, even in a frame that has other faces.
                rows = filter_faces(rows, rows.face_id != NO_FACE)
            yield rows

    def _read_stored_metadata(self) -> JsonObject:
        """Return the metadata in the file or, for JSON Lines and CSV, in its manifest. It is empty if there is none.

        Raises _DerivedOutputDetected for a summary or labels, and one of READ_ERRORS for a malformed file.
        """
        if self.format == Format.PARQUET:
            with self.path.open("rb") as file:
                _require_columns(pq.read_schema(file).names)
                return _decode_arrow_metadata(pq.read_metadata(file).metadata)
        if self.format == Format.JSON:
            return _read_json_metadata(self.path)
        if self.format == Format.NPZ:
            _, metadata = npz.read_header(self.path)
            return metadata
        if self.manifest and self.manifest.outcome and self.manifest.outcome.metadata:
            return self.manifest.outcome.metadata
        return {}

    def _read_first_row(self) -> dict[str, Any]:
        """Return the first row's stored values by column: only the convention columns for Parquet, and none for NPZ."""
        if self.format == Format.NPZ:
            return {}
        if self.format == Format.PARQUET:
            with self.path.open("rb") as file:
                column_names = [name for name in pq.read_schema(file).names if name in conventions.CONVENTION_COLUMNS]
                batch = (
                    next(iter_parquet_batches(file, batch_size=1, columns=column_names), None) if column_names else None
                )
                return batch.to_pylist()[0] if batch else {}
        with open_text(self.path) as text_file:
            if self.format in (Format.JSON, Format.JSONL):
                return dict(next(self._iter_json_objects(text_file), {}))
            records = filter(any, csv.reader(text_file, skipinitialspace=True))
            header = map(str.strip, next(records, []))
            return dict(zip(header, next(records, []), strict=False))

    def _get_convention_values(self) -> dict[str, Any]:
        """Return the first row, plus the convention columns that OpenFace's format implies."""
        if self.format != Format.OPENFACE:
            return self._first_row
        # The format fixes the reference of the stored angles, so this only chooses the one that they are converted to.
        pose_from = PoseFrom.AXIS if openface.READ_FROM_AXIS_COLUMN in self._first_row else PoseFrom.LENS
        values_by_column = self._first_row | {"pose_from": pose_from}
        if not openface.is_written_by_facetrail(self._first_row):
            values_by_column.setdefault("track", True)
        return values_by_column

    def _iter_json_objects(self, text_file: TextIO) -> Iterator[JsonObject]:
        """Yield each row of a JSON or JSON Lines table."""
        if self.format == Format.JSONL:
            yield from (json.loads(line) for line in text_file if line.strip())
            return
        stream = JsonStream(text_file)
        for key in stream.iter_keys():
            if key == "rows":
                yield from stream.iter_items()
                return
            stream.skip_value()

    def _iter_stored_rows(self) -> Iterator[Rows]:
        """Yield the rows with their stored angles, in batches of complete frames.

        Raises InputError if they are malformed, belong to several videos, or are not sorted by frame.
        """
        landmark_count = self.metadata.landmark_count
        last_frame_rows = Rows.empty(landmark_count)  # buffered, since the next batch may continue that frame
        with _translate_errors(self.path):
            for batch in self._iter_batches():
                if batch["video"].unique().to_pylist() != [self.video]:
                    raise InputError(f"{self.path}: contains several videos; expected one value in the column video")
                rows = Rows.join([last_frame_rows, convert_to_rows(batch, landmark_count)])
                if (np.diff(rows.frame) < 0).any():
                    raise InputError(f"{self.path}: its rows are not in the order of their frames")
                last_frame_start = np.searchsorted(rows.frame, rows.frame[-1])
                last_frame_rows = rows.take(slice(last_frame_start, None))
                if last_frame_start > 0:
                    yield rows.take(slice(last_frame_start))
        yield last_frame_rows

    def _iter_batches(self) -> Iterator[pa.RecordBatch]:
        """Yield the file's content as non-empty record batches of SCHEMA, which may split a frame."""
        if self.format == Format.PARQUET:
            with self.path.open("rb") as file:
                yield from map(_cast_to_schema, filter(None, iter_parquet_batches(file, BATCH_SIZE)))
        elif self.format in (Format.JSON, Format.JSONL):
            with open_text(self.path) as text_file:
                yield from _batch_row_objects(self._iter_json_objects(text_file))
        elif self.format == Format.NPZ:
            video_name, _ = npz.read_header(self.path)
            for rows in npz.iter_rows(self.path, self.metadata.landmark_count, BATCH_SIZE):
                yield convert_to_batch(video_name, rows)
        elif self.format == Format.CSV:
            with open_text(self.path) as text_file:
                yield from _batch_row_objects(flat_csv.iter_row_objects(text_file))
        else:
            video_name = self.manifest.settings["video"] if self.manifest else self.path.stem
            with open_text(self.path) as text_file:
                for rows in openface.iter_rows(text_file, BATCH_SIZE):
                    yield convert_to_batch(video_name, rows)


def read_rows(table: str | os.PathLike[str] | Any) -> Rows:
    """Return the rows of `table` as NumPy arrays, in the same order.

    `table` is the path of a table of any format, or an Arrow, pandas or Polars table. One that is incomplete gives a
    DamageWarning, and an invalid one raises InputError.
    """
    if isinstance(table, str | os.PathLike):
        reader = TableReader(Path(table))
        rows = Rows.join(reader.iter_rows())
        damage_warning = reader.damage_warning
    else:
        rows, metadata = _read_in_memory_table(table)
        damage_warning = _format_damage_warning(IN_MEMORY_TABLE_NAME, metadata)
    if damage_warning:
        warnings.warn(damage_warning, DamageWarning, stacklevel=2)
    return rows


def _read_in_memory_table(table: Any) -> tuple[Rows, TableMetadata]:
    """Return the rows and the metadata of an Arrow, pandas or Polars `table`. Raises InputError if it is invalid."""
    with _translate_errors(IN_MEMORY_TABLE_NAME):
        arrow_table = pa.table(table)
        batches = [_cast_to_schema(batch) for batch in arrow_table.to_batches()]
        metadata = TableMetadata.from_json(_decode_arrow_metadata(arrow_table.schema.metadata))
        landmark_count = count_landmarks(batches) or metadata.landmark_count
        rows = Rows.join([Rows.empty(landmark_count), *(convert_to_rows(batch, landmark_count) for batch in batches)])
        return rows, metadata


def _decode_arrow_metadata(key_value_metadata: dict[bytes, bytes] | None) -> JsonObject:
    """Return facetrail's JSON object from the metadata of an Arrow table or a Parquet file, or an empty one."""
    return dict(json.loads((key_value_metadata or {}).get(PARQUET_METADATA_KEY, "{}")))


def _format_damage_warning(table_name: Path | str, metadata: TableMetadata) -> str | None:
    """Return the warning that a table is incomplete, or None if it is complete."""
    if metadata.is_complete:
        return None
    return f"{table_name}: is incomplete, since {metadata.source or 'its video'} was damaged ({metadata.damage})"


def _read_json_metadata(path: Path) -> JsonObject:
    """Return the "metadata" object of the JSON table at `path`, or {} if it has none. The entire file is parsed.

    Raises _DerivedOutputDetected for a summary or COCO labels, ValueError for invalid or truncated JSON, and KeyError
    if there is no "rows" key.
    """
    metadata = {}
    has_rows = False
    with open_text(path) as text_file:
        stream = JsonStream(text_file)
        if stream.peek_char() == "[":  # a summary
            raise _DerivedOutputDetected
        for key in stream.iter_keys():
            if key == "annotations":  # COCO labels
                raise _DerivedOutputDetected
            if key == "rows":
                has_rows = True
            if key == "metadata":
                metadata = dict(stream.read_value() or {})
            else:
                stream.skip_value()
        if stream.peek_char():
            raise ValueError("invalid JSON: trailing text after the top-level object")
    if not has_rows:
        raise KeyError("rows")
    return metadata


def _cast_to_schema(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Return `batch` with exactly the columns and types of SCHEMA, which other programs change when saving a table.

    A missing optional column is filled with nulls. Raises the exceptions of `_require_columns`.
    """
    _require_columns(batch.schema.names)
    for name in OPTIONAL_COLUMNS:
        # pandas may give a column of nulls any type.
        if name not in batch.schema.names or batch[name].null_count == len(batch):
            other_columns = batch.select([other_name for other_name in batch.schema.names if other_name != name])
            batch = other_columns.append_column(name, pa.nulls(len(batch), SCHEMA.field(name).type))
    return batch.select(SCHEMA.names).cast(SCHEMA)


def _detect_format(path: Path) -> Format:
    """Return the format of the table at `path`, from its extension and, for .csv, its header.

    Raises ValueError for an unknown extension and, for a flat CSV, the exceptions of `_require_columns`.
    """
    table_format = Format.from_path(path)
    if table_format is None:
        extensions = dict.fromkeys(known_format.extension for known_format in Format)
        raise ValueError(f"its name ends in none of {', '.join(extensions)}")
    if table_format != Format.OPENFACE:
        return table_format
    with open_text(path) as text_file:
        header = [name.strip(' "') for name in text_file.readline(MAX_HEADER_CHARS).strip().split(",")]
    if "video" not in header:
        return Format.OPENFACE
    _require_columns([re.sub(r"_\d+$", "", name) for name in header])
    return Format.CSV


def _require_columns(column_names: Iterable[str]) -> None:
    """Raise _DerivedOutputDetected if `column_names` are a summary's, and ValueError if they lack a required column."""
    present_names = set(column_names)
    if {"video", "face_id"} <= present_names and ("start_frame" in present_names or "mouth_open" in present_names):
        raise _DerivedOutputDetected
    for name in SCHEMA.names:
        if name not in present_names and name not in OPTIONAL_COLUMNS:
            raise ValueError(f"it has no column {name}")


def _batch_row_objects(row_objects: Iterable[JsonObject]) -> Iterator[pa.RecordBatch]:
    """Yield `row_objects` as record batches of SCHEMA, BATCH_SIZE at a time.

    Raises the exceptions of `_require_columns` for the first row of each batch.
    """
    for batch in batched(row_objects, BATCH_SIZE, strict=False):
        _require_columns(batch[0])
        yield pa.RecordBatch.from_pylist(list(batch), SCHEMA)


@contextmanager
def _translate_errors(table_name: Path | str) -> Iterator[None]:
    """Convert READ_ERRORS to InputError, and _DerivedOutputDetected to DerivedOutputError.

    Each message starts with `table_name`.
    """
    try:
        yield
    except _DerivedOutputDetected:
        raise DerivedOutputError(f"{table_name}: is a summary or labels, and not a table") from None
    except READ_ERRORS as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        reason = getattr(error, "strerror", None) or f"not a facetrail table ({cause})"
        raise InputError(f"{table_name}: {reason}") from error
