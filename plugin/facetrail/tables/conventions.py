"""What a table's numbers mean: the reference of its angles, whether its ids are tracks, and its frames' geometry.

Parquet, JSON and NPZ state this in their metadata. The other formats repeat it in every row, as trailing columns.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from facetrail.core.options import PoseFrom
from facetrail.core.rotations import KEYSTONE_MM
from facetrail.core.types import NO_FACE, Rows
from facetrail.tables.metadata import JsonObject, TableMetadata


def _parse_pose_from(value: Any) -> str:
    """Parse "lens" or "axis", ignoring case and surrounding whitespace. Raises ValueError."""
    return PoseFrom(str(value).strip().lower()).value


def _parse_boolean(value: Any) -> bool:
    """Parse a boolean as spreadsheets and data frames write it: TRUE, True, 1 or 1.0. Raises ValueError."""
    text = str(value).strip().lower().removesuffix(".0")
    if text not in ("true", "false", "1", "0"):
        raise ValueError
    return text in ("true", "1")


def _parse_non_negative(value: Any) -> float:
    """Parse a finite number that is not negative. Raises ValueError."""
    if not 0 <= float(value) < math.inf:
        raise ValueError
    return float(value)


def _parse_positive(value: Any) -> float:
    """Parse a finite number above 0. Raises ValueError."""
    if _parse_non_negative(value) == 0:
        raise ValueError
    return float(value)


def _parse_size_px(value: Any) -> int:
    """Parse a positive frame width or height, and round it to an integer. Raises ValueError."""
    return round(_parse_positive(value))


# The parser of each trailing column. Its name is its key in the metadata's options, or else in the metadata itself.
OPTION_COLUMNS: dict[str, Callable[[Any], Any]] = {
    "pose_from": _parse_pose_from,
    "track": _parse_boolean,
    "smooth": _parse_boolean,
}
GEOMETRY_COLUMNS: dict[str, Callable[[Any], Any]] = {
    "keystone_mm": _parse_non_negative,
    "pixel_aspect": _parse_positive,
    "focal_px": _parse_positive,
    "width": _parse_size_px,
    "height": _parse_size_px,
}
CONVENTION_COLUMNS = OPTION_COLUMNS | GEOMETRY_COLUMNS


def build_convention_columns(metadata: TableMetadata) -> dict[str, Any]:
    """Return the value of each trailing column. A value that `metadata` does not state gets no column."""
    if not metadata.stored:
        return {}
    options = metadata.options
    values_by_column: dict[str, Any] = {
        "pose_from": options.pose_from,
        "track": options.is_tracked,
        "smooth": options.is_smoothed,
    }
    values_by_column |= {name: metadata.stored.get(name) for name in GEOMETRY_COLUMNS}
    values_by_column["keystone_mm"] = metadata.keystone_mm
    return {name: CONVENTION_COLUMNS[name](value) for name, value in values_by_column.items() if value is not None}


def merge_convention_columns(metadata: TableMetadata, first_row: Mapping[str, Any]) -> TableMetadata:
    """Return a copy of `metadata` with its missing keys filled in from the trailing columns of `first_row`.

    Raises ValueError if one of those columns has an invalid value.
    """
    values_by_column: JsonObject = {}
    for column_name, parse_value in CONVENTION_COLUMNS.items():
        if first_row.get(column_name) in (None, ""):
            continue
        try:
            values_by_column[column_name] = parse_value(first_row[column_name])
        except TypeError, ValueError:
            raise ValueError(f"its column {column_name} has the invalid value {first_row[column_name]!r}") from None
    options = {
        column_name: values_by_column.pop(column_name)
        for column_name in OPTION_COLUMNS
        if column_name in values_by_column
    }
    merged_json = values_by_column | metadata.stored
    if options:
        merged_json["options"] = options | metadata.options.stored
    return TableMetadata.from_json(merged_json)


def find_keystone_mm(metadata: TableMetadata, batches: Iterable[Rows]) -> float:
    """Return the perspective correction for converting a stored table's angles between lens and axis reference.

    It is 0 for a table of format 1 or from OpenFace. `batches` is read only if `metadata` does not determine it.
    """
    if metadata.has_key("keystone_mm") or metadata.has_key("facetrail_version"):
        return float(metadata.keystone_mm)
    # Older exports of format 1 were marked as format 2, so format 2 is recognized by an option that format 1 lacked.
    if "sequence_fps" in metadata.options.stored:
        return KEYSTONE_MM
    if metadata.format_version == 1:
        return 0.0
    for rows in batches:
        if (rows.shot >= 0).any() or np.isfinite(rows.quality).any() or np.isfinite(rows.pupils_px).any():
            return KEYSTONE_MM  # only format 2 has values in these columns
        if (rows.face_id != NO_FACE).any():
            break
    return 0.0


def are_ids_continuous(batches: Iterable[Rows]) -> bool:
    """Return whether every id stays in one shot, and moves at most its box's size between consecutive rows of it.

    Ids that restart from 0 in each frame violate this as soon as one is assigned to another face.
    """
    last_observations: dict[int, tuple[int, list[float], float]] = {}
    for rows in batches:
        faces = rows.take(rows.face_id != NO_FACE)
        boxes_px = faces.box_px
        centers_px = (boxes_px[:, :2] + boxes_px[:, 2:] / 2).tolist()
        sizes_px = boxes_px[:, 2:].max(axis=1).tolist()
        for face_id, shot, center_px, size_px in zip(faces.face_id, faces.shot, centers_px, sizes_px, strict=True):
            observation = shot, center_px, size_px
            last_shot, last_center_px, last_size_px = last_observations.get(face_id, observation)
            if shot != last_shot or math.dist(center_px, last_center_px) > min(size_px, last_size_px):
                return False
            last_observations[face_id] = observation
    return True
