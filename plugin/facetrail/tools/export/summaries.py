"""The summaries (measures, blinks and tracks), each of which is one file for any number of videos."""

from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from facetrail.core.types import NO_FACE
from facetrail.core.version import __version__
from facetrail.tables import Format, flat_csv
from facetrail.tables.writers import write_json_array, write_jsonl, write_parquet
from facetrail.tools.export import DerivedOutput
from facetrail.tools.export.measures import compute_measures
from facetrail.tools.export.selection import FilteredTable, require_tracks
from facetrail.tools.export.tracks import compute_track_statistics


def _build_fields(data_type: pa.DataType, *column_names: str) -> list[pa.Field]:
    """Return an Arrow field of `data_type` for each of `column_names`."""
    return [pa.field(name, data_type) for name in column_names]


VIDEO_FIELD = pa.field("video", pa.string())
FACE_ID_FIELD = pa.field("face_id", pa.int32())
PERSON_FIELD = pa.field("person", pa.string())
TIME_RANGE_FIELDS = [
    *_build_fields(pa.int64(), "start_frame", "end_frame"),
    *_build_fields(pa.float64(), "start_s", "end_s"),
]
MEASURE_COLUMNS = "right_eye_open", "left_eye_open", "mouth_open", "turn_deg", "nod_deg", "tilt_deg"
SUMMARY_FIELDS = {
    DerivedOutput.MEASURES: [
        VIDEO_FIELD,
        pa.field("frame", pa.int64()),
        pa.field("time_s", pa.float64()),
        FACE_ID_FIELD,
        *_build_fields(pa.float32(), *MEASURE_COLUMNS),
    ],
    DerivedOutput.BLINKS: [VIDEO_FIELD, FACE_ID_FIELD, *TIME_RANGE_FIELDS, pa.field("depth", pa.float32())],
    DerivedOutput.TRACKS: [
        VIDEO_FIELD,
        FACE_ID_FIELD,
        *TIME_RANGE_FIELDS,
        pa.field("frames", pa.int64()),
        *_build_fields(pa.float64(), "box_x", "box_y", "box_w", "box_h"),
        *_build_fields(pa.int32(), "shot", "gaps"),
        *_build_fields(pa.float64(), "size_px", "quality", "hidden_share"),
        *_build_fields(pa.float64(), "turn_deg", "nod_deg", "tilt_deg", "turn_sd_deg", "nod_sd_deg", "tilt_sd_deg"),
        *_build_fields(pa.float64(), "off_lens_deg", "movement_deg_s", "blinks_a_minute"),
    ],
}


def build_summary_schema(target: DerivedOutput, include_person: bool) -> pa.Schema:
    """Return the columns of the summary `target`, followed by the column person if `include_person` is set."""
    fields = SUMMARY_FIELDS[target]
    return pa.schema([*fields, PERSON_FIELD] if include_person else fields)


def iter_summary_batches(
    filtered_table: FilteredTable, target: DerivedOutput, schema: pa.Schema
) -> Iterator[pa.RecordBatch]:
    """Yield the rows of the summary `target` for one table, as batches of `schema`.

    For blinks and tracks, raises InputError if the table's ids are not tracks.
    """
    if target == DerivedOutput.MEASURES:
        yield from _iter_measure_batches(filtered_table, schema)
        return
    require_tracks(filtered_table.table)
    for face_id, track in compute_track_statistics(
        filtered_table.iter_rows(), filtered_table.metadata.pixel_aspect
    ).items():
        records = [track.metrics] if target == DerivedOutput.TRACKS else [blink._asdict() for blink in track.blinks]
        person = filtered_table.people_by_id.get(face_id)
        key_columns = {"video": filtered_table.table.video, "face_id": face_id, "person": person}
        yield pa.RecordBatch.from_pylist([key_columns | record for record in records], schema)


def _iter_measure_batches(filtered_table: FilteredTable, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """Yield the measures of every row that has a face, as batches of `schema`. NaN becomes null."""
    for rows in filtered_table.iter_rows():
        face_rows = rows.take(rows.face_id != NO_FACE)
        measures = np.column_stack(compute_measures(face_rows, filtered_table.metadata.pixel_aspect)).astype(np.float32)
        columns = {
            "video": [filtered_table.table.video] * len(measures),
            "frame": face_rows.frame,
            "time_s": face_rows.time_s,
            "face_id": face_rows.face_id,
            **dict(zip(MEASURE_COLUMNS, measures.T, strict=True)),
            "person": [filtered_table.people_by_id.get(face_id) for face_id in face_rows.face_id.tolist()],
        }
        yield pa.record_batch([pa.array(columns[field.name], field.type, from_pandas=True) for field in schema], schema)


def write_summary(
    file: BinaryIO, batches: Iterable[pa.RecordBatch], schema: pa.Schema, file_format: Format | None
) -> None:
    """Write `batches` of `schema` as CSV, unless `file_format` is Parquet, JSON or JSON Lines."""
    if file_format == Format.PARQUET:
        write_parquet(file, batches, lambda: {"facetrail_version": __version__}, schema)
    elif file_format == Format.JSONL:
        write_jsonl(file, batches, get_metadata=dict)
    elif file_format == Format.JSON:
        write_json_array(file, batches)
        file.write(b"\n")
    else:
        flat_csv.write_batch(file, pa.RecordBatch.from_pylist([], schema), include_header=True)
        for batch in batches:
            flat_csv.write_batch(file, batch, include_header=False)
