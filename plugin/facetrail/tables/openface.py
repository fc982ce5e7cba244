"""OpenFace's CSV format: frames count from 1, zeros mean no face, and angles are in radians from the optical axis."""

import csv
from collections.abc import Iterable, Iterator
from itertools import batched
from typing import Any, BinaryIO

import numpy as np

from facetrail.core.rotations import convert_euler_angles_to_matrices, convert_pose_reference
from facetrail.core.types import NO_FACE, NO_SHOT, Rows, get_confidence
from facetrail.model.bundle import load_default_cascade_array
from facetrail.tables.conventions import build_convention_columns
from facetrail.tables.flat_csv import require_record_length
from facetrail.tables.metadata import TableMetadata

OPENFACE_LANDMARK_COUNT = 68
LEADING_COLUMNS = ["frame", "face_id", "timestamp", "confidence", "success"]
TRANSLATION_COLUMNS = ["pose_Tx", "pose_Ty", "pose_Tz"]
ROTATION_COLUMNS = ["pose_Rx", "pose_Ry", "pose_Rz"]
POSE_COLUMNS = [*TRANSLATION_COLUMNS, *ROTATION_COLUMNS]
PUPIL_COLUMNS = ["pupil_x_0", "pupil_x_1", "pupil_y_0", "pupil_y_1"]
FACETRAIL_COLUMNS = ["score", "quality", *PUPIL_COLUMNS, "shot"]  # these follow OpenFace's columns
FROM_LENS_COLUMN = "from_lens"  # a column of ones, in a file whose angles are from the lens, unlike OpenFace's
READ_FROM_AXIS_COLUMN = "read_from_axis"  # a column of ones, in a table of a run with --pose-from axis
# The printf format of each column that does not have DEFAULT_FORMAT.
COLUMN_FORMATS = {
    **dict.fromkeys(["frame", "face_id", "success", "shot"], "%d"),
    **dict.fromkeys(["confidence", "score", "quality"], "%.4f"),
    **dict.fromkeys(ROTATION_COLUMNS, "%.5f"),
    "timestamp": "%.6f",
}
DEFAULT_FORMAT = "%.3f"


def _list_point_columns(axis_names: str, point_count: int) -> list[str]:
    """Return the column names of `point_count` points, axis by axis: x_0, x_1, ..., y_0, y_1, ... for "xy"."""
    return [f"{axis}_{point_index}" for axis in axis_names for point_index in range(point_count)]


def list_column_names(landmark_count: int) -> list[str]:
    """Return the header without its trailing columns. It has 3D point columns only if `landmark_count` is 68."""
    column_names = [*LEADING_COLUMNS, *POSE_COLUMNS, *_list_point_columns("xy", landmark_count)]
    if landmark_count == OPENFACE_LANDMARK_COUNT:
        column_names += _list_point_columns("XYZ", landmark_count)
    return [*column_names, *FACETRAIL_COLUMNS]


def build_trailing_columns(metadata: TableMetadata, write_from_lens: bool, read_from_axis: bool) -> dict[str, Any]:
    """Return the convention columns as numbers, since OpenFace scripts load the file as one numeric array.

    A marker column replaces pose_from if the angles are written from the lens, or are to be read from the axis.
    """
    columns = build_convention_columns(metadata)
    columns.pop("pose_from", None)
    if write_from_lens:
        columns = {FROM_LENS_COLUMN: 1} | columns
    elif read_from_axis:
        columns = {READ_FROM_AXIS_COLUMN: 1} | columns
    return {name: int(value) if isinstance(value, bool) else value for name, value in columns.items()}


def is_written_by_facetrail(header: Iterable[str]) -> bool:
    """Return whether `header` is facetrail's, and not OpenFace's. Format 1 had no FACETRAIL_COLUMNS."""
    non_point_names = [name for name in header if not name.startswith(("x_", "y_"))]
    has_facetrail_column = not set(FACETRAIL_COLUMNS).isdisjoint(non_point_names)
    return has_facetrail_column or non_point_names == [*LEADING_COLUMNS, *POSE_COLUMNS]


def _estimate_points_mm(rows: Rows, metadata: TableMetadata) -> np.ndarray:
    """Return the landmarks in camera coordinates as [R, 3, 68], with X, Y and Z on axis 1.

    The angles of `rows` must be relative to the optical axis. The points are the default model's mean face, rotated by
    those angles and translated by `place_mm`. If `metadata` has the focal length and the frame size, X and Y are
    replaced by the back-projection of `points_px` to each point's Z.
    """
    mean_face_mm = load_default_cascade_array("face_mm")[:OPENFACE_LANDMARK_COUNT]
    points_mm = convert_euler_angles_to_matrices(rows.angles_deg) @ mean_face_mm.T + rows.place_mm[..., None]
    if metadata.focal_px is not None and metadata.width is not None and metadata.height is not None:
        center_px = (np.array([metadata.width, metadata.height]) - 1) / 2
        ray_slopes = (rows.points_px - center_px) * [metadata.pixel_aspect, 1] / metadata.focal_px
        points_mm[:, :2] = ray_slopes.mT * points_mm[:, 2:]
    return points_mm


def write_rows(
    file: BinaryIO, rows: Rows, metadata: TableMetadata, write_from_lens: bool, trailing_values: Iterable[float]
) -> None:
    """Append a line for each of `rows`, ending in `trailing_values`.

    The angles of `rows` are as `metadata` states. They are written from the axis, unless `write_from_lens` is set. A
    row without a face has zeros except in frame, timestamp and shot.
    """
    row_count, landmark_count = rows.points_px.shape[:2]
    has_face = rows.face_id != NO_FACE
    keystone_mm = float(metadata.keystone_mm)
    axis_rows = (
        convert_pose_reference(rows, to_lens=False, keystone_mm=keystone_mm) if metadata.are_angles_from_lens else rows
    )
    output_rows = (
        convert_pose_reference(axis_rows, to_lens=True, keystone_mm=keystone_mm) if write_from_lens else axis_rows
    )
    coordinates = [rows.points_px.mT]
    if landmark_count == OPENFACE_LANDMARK_COUNT:
        coordinates.append(_estimate_points_mm(axis_rows, metadata))
    values = np.column_stack(
        [
            rows.frame + 1,
            rows.face_id,
            rows.time_s,
            get_confidence(rows),
            has_face,
            rows.place_mm,  # the head's translation
            np.radians(output_rows.angles_deg),
            np.hstack(coordinates).reshape(row_count, -1),
            rows.score,
            rows.quality,
            rows.pupils_px.mT.reshape(row_count, -1),
            rows.shot,
        ]
    )
    column_names = list_column_names(landmark_count)
    is_face_column = [name not in ("frame", "timestamp", "shot") for name in column_names]
    values[np.ix_(~has_face, is_face_column)] = 0
    column_formats = [COLUMN_FORMATS.get(name, DEFAULT_FORMAT) for name in column_names]
    column_formats[-1] += "".join(f",{value}" for value in trailing_values)
    np.savetxt(file, values, fmt=column_formats, delimiter=",")


def iter_rows(lines: Iterable[str], batch_size: int) -> Iterator[Rows]:
    """Yield `batch_size` rows at a time, with the angles as stored. Raises ValueError for a malformed file.

    Values that the file lacks, such as visibility, are NaN.
    """
    records = (record for record in csv.reader(lines, skipinitialspace=True) if any(record))
    header = [name.strip() for name in next(records, [])]
    landmark_count = sum(name.startswith("x_") for name in header)
    required_names = ["frame", "timestamp", "confidence", "success", *_list_point_columns("xy", landmark_count)]
    # OpenFace can omit either the landmarks or the pose.
    if landmark_count == 0 or any(name.startswith("pose") for name in header):
        required_names += POSE_COLUMNS
    for name in required_names:
        if name not in header:
            raise ValueError(f"it has no column {name} between commas")
    for batch in batched(records, batch_size, strict=False):
        for record in batch:
            require_record_length(record, header)
        cells_by_column = dict(zip(header, zip(*batch, strict=True), strict=True))
        yield _parse_rows(cells_by_column, landmark_count or OPENFACE_LANDMARK_COUNT)


def _parse_rows(cells_by_column: dict[str, tuple[str, ...]], landmark_count: int) -> Rows:
    """Return the `Rows` parsed from `cells_by_column`, with frame indices from 0 and angles in degrees.

    Raises ValueError for an invalid number, or for a frame or timestamp that is not finite.
    """
    row_count = len(cells_by_column["frame"])

    def parse_column(column_name: str, default: float = np.nan) -> np.ndarray:
        """Return the column `column_name` as numbers [R], or `default` in every row if the file lacks it."""
        return (
            np.array(cells_by_column[column_name], float)
            if column_name in cells_by_column
            else np.full(row_count, default)
        )

    if not np.isfinite(parse_column("frame") + parse_column("timestamp")).all():
        raise ValueError("a line's frame or timestamp is not a finite number")
    has_face = parse_column("success") != 0

    def parse_face_columns(column_names: list[str]) -> np.ndarray:
        """Return the columns `column_names` as float32 [R, len(column_names)], with NaN in the rows without a face."""
        values = np.column_stack([parse_column(name) for name in column_names])
        return np.where(has_face[:, None], values, np.nan).astype(np.float32)

    score_column = "score" if "score" in cells_by_column else "confidence"
    point_columns = _list_point_columns("xy", landmark_count)
    return Rows(
        frame=parse_column("frame").astype(np.int64) - 1,
        time_s=parse_column("timestamp"),
        face_id=np.where(has_face, parse_column("face_id", default=0), NO_FACE).astype(np.int32),
        score=parse_face_columns([score_column])[:, 0],
        points_px=parse_face_columns(point_columns).reshape(-1, 2, landmark_count).mT.copy(),
        visibility=np.full((row_count, landmark_count), np.nan, np.float32),
        angles_deg=np.degrees(parse_face_columns(ROTATION_COLUMNS)),
        place_mm=parse_face_columns(TRANSLATION_COLUMNS),
        quality=parse_face_columns(["quality"])[:, 0],
        pupils_px=parse_face_columns(PUPIL_COLUMNS).reshape(-1, 2, 2).mT.copy(),
        shot=parse_column("shot", default=NO_SHOT).astype(np.int32),
    )
