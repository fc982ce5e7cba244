"""Finding the options with which a new run would drop frames or faces that an existing table has."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from facetrail.core.errors import InputError
from facetrail.core.options import NUMERIC_OPTIONS
from facetrail.tables.manifest import JobResult, Manifest

OPTION_NAMES = {field: option for field, option, *_ in NUMERIC_OPTIONS} | {"boxes": "--boxes"}


@dataclass(frozen=True, kw_only=True)
class RefusedRerun(JobResult):
    """The failure of a rerun whose options would drop rows from the still valid table of an unchanged input."""

    table_outcome: JobResult  # of the run that wrote the existing table


def find_narrowing_options(
    table_path: Path, old_manifest: Manifest, settings: dict[str, Any], box_count: int
) -> list[str]:
    """Return the command-line names of the options in `settings` that would drop frames or faces of the table.

    `old_manifest` is the manifest of the table at `table_path`, and `box_count` the new run's number of boxes.
    """
    fields = _find_frame_dropping_fields(table_path, old_manifest.settings, settings)
    fields += _find_face_dropping_fields(old_manifest, settings, box_count)
    return [OPTION_NAMES[field] for field in fields]


def _find_frame_dropping_fields(table_path: Path, old_settings: dict[str, Any], settings: dict[str, Any]) -> list[str]:
    """Return the keys among start_s, end_s and every whose values in `settings` exclude rows of the existing table.

    If the table at `table_path` is unreadable, return every key that is stricter than in `old_settings`.
    """
    start_s = settings["start_s"] or 0
    end_s = settings["end_s"] or math.inf
    is_stricter_by_field = {
        "start_s": start_s > (old_settings.get("start_s") or 0),
        "end_s": end_s < (old_settings.get("end_s") or math.inf),
        "every": old_settings.get("every", 1) % settings["every"] != 0,
    }
    stricter_fields = [field for field, is_field_stricter in is_stricter_by_field.items() if is_field_stricter]
    if not stricter_fields:
        return []
    # A stricter limit may still select every row, as an --end after the last frame does, so the table is read.
    from facetrail.tables.readers import TableReader  # most runs never need pyarrow in this process

    drops_rows = dict.fromkeys(is_stricter_by_field, False)
    try:
        for rows in TableReader(table_path).iter_rows():
            drops_rows["start_s"] |= bool((rows.time_s < start_s).any())
            drops_rows["end_s"] |= bool((rows.time_s >= end_s).any())
            drops_rows["every"] |= bool((rows.frame % settings["every"]).any())
            if all(drops_rows[field] for field in stricter_fields):
                break
    except InputError:
        return stricter_fields
    return [field for field in stricter_fields if drops_rows[field]]


def _find_face_dropping_fields(old_manifest: Manifest, settings: dict[str, Any], box_count: int) -> list[str]:
    """Return the keys among max_faces, min_face_px and boxes whose values in `settings` may drop the table's faces."""
    old_settings = old_manifest.settings
    face_count = old_manifest.outcome.faces if old_manifest.outcome else None
    if face_count == 0:
        return []
    if settings["boxes"] is None or settings["boxes"] == old_settings.get("boxes"):
        has_fewer_boxes = False
    elif old_settings.get("boxes") is None or face_count is None:
        has_fewer_boxes = True  # the detector searched full frames
    else:
        has_fewer_boxes = box_count < face_count
    is_stricter_by_field = {
        "max_faces": (settings["max_faces"] or math.inf) < (old_settings.get("max_faces") or math.inf),
        "min_face_px": settings["min_face_px"] > old_settings.get("min_face_px", math.inf),
        "boxes": has_fewer_boxes,
    }
    return [field for field, is_field_stricter in is_stricter_by_field.items() if is_field_stricter]
