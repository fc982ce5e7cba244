"""The columns that all table formats share, and the conversion between `Rows` and Arrow record batches."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from facetrail.core.types import NO_FACE, NO_SHOT, Rows

BOX_COLUMNS = "box_x", "box_y", "box_w", "box_h"
ANGLE_COLUMNS = "pitch_deg", "yaw_deg", "roll_deg"
TRANSLATION_COLUMNS = "tx_mm", "ty_mm", "tz_mm"
SCHEMA = pa.schema(
    [
        ("video", pa.string()),
        ("frame", pa.int64()),
        ("time_s", pa.float64()),
        ("shot", pa.int32()),
        ("face_id", pa.int32()),
        *((name, pa.float32()) for name in ("score", "quality", *BOX_COLUMNS)),
        *((name, pa.list_(pa.float32())) for name in ("x", "y", "pupil_x", "pupil_y", "visibility")),
        *((name, pa.float32()) for name in (*ANGLE_COLUMNS, *TRANSLATION_COLUMNS)),
    ]
)
OPTIONAL_COLUMNS = "shot", "quality", "pupil_x", "pupil_y"  # absent from tables of format 1, and may be null
PUPIL_COUNT = 2
ALL_VALID = np.array([True])  # the validity mask of an array without nulls, of any length


def _build_arrow_array(data_type: pa.DataType, values: np.ndarray, is_valid: np.ndarray) -> pa.Array:
    """Return `values` [R] as an Arrow array, or `values` [R, N] as one of lists, with nulls where not `is_valid` [R].

    It is built from buffers, since `pa.array` imports pandas, which takes as long as processing a short clip.
    """
    validity_bitmap = None if is_valid.all() else pa.py_buffer(np.packbits(is_valid, bitorder="little"))
    if values.ndim == 1:
        buffers = [validity_bitmap, pa.py_buffer(np.ascontiguousarray(values))]
        return pa.Array.from_buffers(data_type, len(values), buffers)
    offsets = np.append(0, np.cumsum(is_valid) * values.shape[1]).astype(np.int32)
    items = _build_arrow_array(data_type.value_type, values[is_valid].ravel(), ALL_VALID)
    return pa.Array.from_buffers(data_type, len(values), [validity_bitmap, pa.py_buffer(offsets)], children=[items])


def _build_repeated_string(text: str, row_count: int) -> pa.Array:
    """Return an Arrow array that has `text` in each of `row_count` rows."""
    encoded_text = text.encode()
    offsets = np.arange(row_count + 1, dtype=np.int32) * len(encoded_text)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(encoded_text * row_count)]
    return pa.Array.from_buffers(pa.string(), row_count, buffers)


def convert_to_batch(video_name: str, rows: Rows) -> pa.RecordBatch:
    """Return `rows` as a record batch of SCHEMA, with `video_name` in the column video.

    A row without a face has nulls in every column except video, frame, time_s and shot.
    """
    has_face = rows.face_id != NO_FACE
    columns = {
        "video": _build_repeated_string(video_name, len(rows.frame)),
        "frame": _build_arrow_array(pa.int64(), rows.frame.astype(np.int64), ALL_VALID),
        "time_s": _build_arrow_array(pa.float64(), rows.time_s.astype(np.float64), ALL_VALID),
        "shot": _build_arrow_array(pa.int32(), rows.shot.astype(np.int32), rows.shot != NO_SHOT),
        "face_id": _build_arrow_array(pa.int32(), rows.face_id.astype(np.int32), has_face),
    }
    float_columns = {
        "score": rows.score,
        "quality": rows.quality,
        **dict(zip(BOX_COLUMNS, rows.box_px.T, strict=True)),
        "x": rows.points_px[..., 0],
        "y": rows.points_px[..., 1],
        "pupil_x": rows.pupils_px[..., 0],
        "pupil_y": rows.pupils_px[..., 1],
        "visibility": rows.visibility,
        **dict(zip(ANGLE_COLUMNS, rows.angles_deg.T, strict=True)),
        **dict(zip(TRANSLATION_COLUMNS, rows.place_mm.T, strict=True)),
    }
    for name, values in float_columns.items():
        is_valid = has_face
        if name in OPTIONAL_COLUMNS:
            is_valid = has_face & np.isfinite(values if values.ndim == 1 else values[:, 0])
        columns[name] = _build_arrow_array(SCHEMA.field(name).type, values.astype(np.float32), is_valid)
    return pa.RecordBatch.from_arrays([columns[name] for name in SCHEMA.names], schema=SCHEMA)


def convert_to_rows(batch: pa.RecordBatch, landmark_count: int) -> Rows:
    """Return `batch`, of SCHEMA, as `Rows`. Raises ValueError unless each face has `landmark_count` landmarks."""
    face_ids = batch["face_id"].fill_null(NO_FACE).to_numpy()
    has_face = face_ids != NO_FACE

    def stack_columns(*column_names: str) -> np.ndarray:
        """Return the scalar columns `column_names` as [R, len(column_names)], with NaN for null."""
        return np.column_stack([batch[name].to_numpy(zero_copy_only=False) for name in column_names])

    def convert_list_column(column_name: str, item_count: int) -> np.ndarray:
        """Return the list column `column_name` as float32 [R, item_count], with NaN in the rows that have no value."""
        has_value = has_face
        if column_name in OPTIONAL_COLUMNS:
            has_value = has_face & batch[column_name].is_valid().to_numpy(zero_copy_only=False)
        column = batch[column_name].filter(has_value)
        if (column.value_lengths().fill_null(0).to_numpy() != item_count).any():
            raise ValueError(f"column {column_name} must have {item_count} values in every row with a face")
        values = np.full((len(batch), item_count), np.nan, np.float32)
        values[has_value] = column.flatten().to_numpy(zero_copy_only=False).reshape(-1, item_count)
        return values

    return Rows(
        frame=batch["frame"].to_numpy().copy(),
        time_s=batch["time_s"].to_numpy().copy(),
        face_id=face_ids.copy(),
        score=stack_columns("score")[:, 0],
        points_px=np.stack([convert_list_column(name, landmark_count) for name in ("x", "y")], axis=2),
        visibility=convert_list_column("visibility", landmark_count),
        angles_deg=stack_columns(*ANGLE_COLUMNS),
        place_mm=stack_columns(*TRANSLATION_COLUMNS),
        quality=stack_columns("quality")[:, 0],
        pupils_px=np.stack([convert_list_column(name, PUPIL_COUNT) for name in ("pupil_x", "pupil_y")], axis=2),
        shot=batch["shot"].fill_null(NO_SHOT).to_numpy().copy(),
    )


def count_landmarks(batches: Iterable[pa.RecordBatch]) -> int | None:
    """Return the number of landmarks of the first face in `batches`, or None if they have no face."""
    for batch in batches:
        for landmark_count in batch["x"].value_lengths().to_pylist():
            if landmark_count:
                return int(landmark_count)
    return None
