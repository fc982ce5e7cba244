"""Validates and sorts user-provided boxes, whether they come from a file or as an array."""

from collections.abc import Callable

import numpy as np

from facetrail.core.errors import UsageError
from facetrail.core.text_tables import MAX_ID
from facetrail.core.types import BOX_DTYPE, NO_FACE

MIN_SIDE_PX = 2  # a smaller box holds no face, and is probably given in fractions of the frame
# BOX_DTYPE before validation, in which a frame or an id may be any number.
UNCHECKED_BOX = np.dtype([("frame", "f8"), ("face_id", "f8"), ("box_px", "f8", 4)])


def validate_boxes(boxes: object, locate_record: Callable[[int], str] = "boxes[{}]".format) -> np.ndarray:
    """Return `boxes`, a structured array [N] with the fields of BOX_DTYPE, as a copy sorted by frame and id.

    The copy has the type BOX_DTYPE. Raises UsageError if `boxes` is not such an array or has an invalid record. In the
    latter case, the message starts with `locate_record` of the record's index.
    """
    records = _convert_records(boxes)
    frame_numbers = records["frame"]
    face_ids = records["face_id"]
    boxes_px = records["box_px"]
    checks = [
        (_is_integer_in_range(frame_numbers, 0), "frame is {frame:g}, not an integer from 0"),
        (_is_integer_in_range(face_ids, NO_FACE), "the id is {face_id:g}, not an integer from 0, or -1 for none"),
        ((np.abs(boxes_px) <= MAX_ID).all(axis=1), "the box is {box}, not four numbers of pixels"),
        (
            (boxes_px[:, 2:] >= MIN_SIDE_PX).all(axis=1),
            "the box is {box[2]:g} x {box[3]:g}; boxes are in pixels, and at least {min_side} x {min_side}",
        ),
        (~_find_repeated_ids(frame_numbers, face_ids), "frame {frame:.0f} has two boxes with the id {face_id:.0f}"),
    ]
    for is_valid, message_template in checks:
        if not is_valid.all():
            invalid_index = int(is_valid.argmin())
            reason = message_template.format(
                frame=frame_numbers[invalid_index],
                face_id=face_ids[invalid_index],
                box=boxes_px[invalid_index].tolist(),
                min_side=MIN_SIDE_PX,
            )
            raise UsageError(f"{locate_record(invalid_index)}: {reason}")
    return np.sort(records.astype(BOX_DTYPE), order=["frame", "face_id"])


def _convert_records(boxes: object) -> np.ndarray:
    """Return `boxes` as UNCHECKED_BOX records. Fields are taken by name, where `astype` would take them by position.

    Raises UsageError unless `boxes` is a structured array [N] with those fields, numeric and of the same shapes.
    """
    usage_hint = "give a structured array [N] with the numeric fields frame, face_id and box_px [4]"
    if not isinstance(boxes, np.ndarray):
        raise UsageError(f"boxes is of type {type(boxes).__name__}: {usage_hint}")
    records = np.empty(boxes.size, UNCHECKED_BOX)
    for field_name in UNCHECKED_BOX.names or ():
        has_field = field_name in (boxes.dtype.names or ())
        if (
            not has_field
            or boxes[field_name].shape != records[field_name].shape
            or boxes[field_name].dtype.kind not in "iuf"
        ):
            raise UsageError(f"boxes is {boxes.dtype} {list(boxes.shape)}: {usage_hint}")
        records[field_name] = boxes[field_name]
    return records


def _is_integer_in_range(values: np.ndarray, minimum: int) -> np.ndarray:
    """Return a mask [N] of the `values` [N] that are integers from `minimum` to MAX_ID."""
    return (values == np.floor(values)) & (values >= minimum) & (values <= MAX_ID)


def _find_repeated_ids(frame_numbers: np.ndarray, face_ids: np.ndarray) -> np.ndarray:
    """Return a mask [N] of the records whose pair of `frame_numbers` [N] and `face_ids` [N] occurs earlier too.

    A record with the id NO_FACE is never marked, since a frame may have several boxes without an id.
    """
    sort_indices = np.lexsort((face_ids, frame_numbers))
    previous_indices = sort_indices[:-1]
    current_indices = sort_indices[1:]
    is_repeated = np.zeros(len(sort_indices), bool)
    is_repeated[current_indices] = (frame_numbers[current_indices] == frame_numbers[previous_indices]) & (
        face_ids[current_indices] == face_ids[previous_indices]
    )
    return is_repeated & (face_ids != NO_FACE)
