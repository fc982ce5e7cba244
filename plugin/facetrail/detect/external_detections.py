"""Holds one video's user-provided boxes, and reports those that produced no row."""

from enum import IntEnum

import numpy as np

from facetrail.core.types import NO_FACE


class BoxStatus(IntEnum):
    """The result of aligning a user-provided box."""

    UNPROCESSED = 0  # its frame has not been processed
    USED = 1
    OUTSIDE_FRAME = 2
    NO_FACE = 3
    DUPLICATE = 4  # another box is nearer to the same face
    AFTER_LAST_FRAME = 5


# For each status of an unused box: its key in a table's metadata, and its description in the warning.
UNUSED_STATUS_LABELS = {
    BoxStatus.OUTSIDE_FRAME: ("outside", "outside the image"),
    BoxStatus.AFTER_LAST_FRAME: ("past_the_end", "past the last frame"),
    BoxStatus.NO_FACE: ("no_face", "with no face in them"),
    BoxStatus.DUPLICATE: ("same_face", "on a face that another box has"),
}


class ExternalDetections:
    """One video's `records` [N] of BOX_DTYPE, sorted by frame, and the BoxStatus of each."""

    def __init__(self, records: np.ndarray) -> None:
        self.records = records
        self.statuses = np.full(len(records), BoxStatus.UNPROCESSED, np.int8)
        self.first_free_id = int(records["face_id"].max(initial=NO_FACE)) + 1  # above every id in `records`

    def mark_boxes_after_end(self, frame_count: int) -> None:
        """Mark the boxes that lie after the last frame of a video of `frame_count` frames."""
        self.statuses[self.records["frame"] >= frame_count] = BoxStatus.AFTER_LAST_FRAME

    def count_unused_boxes(self) -> dict[str, int]:
        """Return the nonzero counts of unused boxes by metadata key. Boxes of unprocessed frames are not counted."""
        counts = np.bincount(self.statuses, minlength=len(BoxStatus))
        return {key: int(counts[status]) for status, (key, _) in UNUSED_STATUS_LABELS.items() if counts[status]}

    @property
    def are_all_rejected(self) -> bool:
        """Whether at least one box was rejected and none produced a row."""
        return bool(self.count_unused_boxes()) and BoxStatus.USED not in self.statuses

    def format_warning(self) -> str | None:
        """Return a warning if the video has no boxes or if some produced no row, and otherwise None."""
        if not len(self.records):
            return "--boxes has no box for it, so its table has no face"
        counts = self.count_unused_boxes()
        if not counts:
            return None
        descriptions = dict(UNUSED_STATUS_LABELS.values())
        reasons = ", ".join(f"{count} {descriptions[key]}" for key, count in counts.items())
        return f"{sum(counts.values())} of its {len(self.records)} boxes gave no row: {reasons}"
