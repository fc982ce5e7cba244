"""The time range and the median box of each track, computed in memory that does not grow with the track's length."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from facetrail.core.types import NO_FACE, Rows

MAX_SAMPLE_COUNT = 2048  # of one track; a longer track is subsampled, which limits memory
SAMPLE_BOX = slice(0, 4)  # the columns of a sample with the box: left, top, width and height


def group_rows_by_face(face_ids: np.ndarray) -> dict[int, np.ndarray]:
    """Return the ascending row indices of each id in `face_ids` [R], except NO_FACE."""
    sorted_row_indices = np.argsort(face_ids, kind="stable")
    unique_ids, group_starts = np.unique(face_ids[sorted_row_indices], return_index=True)
    groups = zip(unique_ids, np.split(sorted_row_indices, group_starts[1:]), strict=True)
    return {int(face_id): row_indices for face_id, row_indices in groups if face_id != NO_FACE}


class TrackExtent:
    """Accumulates the time range of one track, and the values of evenly spaced rows of it."""

    def __init__(self, first_rows: Rows) -> None:
        """Start at the first of `first_rows`, which must then be passed to `add_samples` too."""
        self.first_frame = int(first_rows.frame[0])
        self.last_frame = self.first_frame
        self.start_s = float(first_rows.time_s[0])
        self.end_s = self.start_s
        self.shot = int(first_rows.shot[0])
        self.frame_count = 0  # the number of frames that have the track
        self._sample_stride = 1
        self._sample_batches: list[np.ndarray] = []

    def add_samples(self, rows: Rows, sample_values: np.ndarray) -> None:
        """Extend the track by its next R `rows`, and store an evenly spaced subset of `sample_values` [R, K].

        The first four columns of `sample_values` are the box (SAMPLE_BOX).
        """
        first_index = -self.frame_count % self._sample_stride
        # A view would keep all of `sample_values` in memory.
        self._sample_batches.append(sample_values[first_index :: self._sample_stride].copy())
        self.last_frame = int(rows.frame[-1])
        self.end_s = float(rows.time_s[-1])
        self.frame_count += len(sample_values)
        while self.frame_count > self._sample_stride * MAX_SAMPLE_COUNT:
            self._sample_batches = [self.samples[::2]]
            self._sample_stride *= 2

    @property
    def samples(self) -> np.ndarray:
        """The values of at most MAX_SAMPLE_COUNT evenly spaced rows, [S, K]."""
        self._sample_batches = [np.concatenate(self._sample_batches)]
        return self._sample_batches[0]

    @cached_property
    def box_px(self) -> np.ndarray:
        """The median left, top, width and height, [4]. It is cached, so read it only after all rows are added."""
        return np.median(self.samples[:, SAMPLE_BOX], axis=0)

    @property
    def center_px(self) -> np.ndarray:
        """The center of the median box, [2]."""
        return self.box_px[:2] + self.box_px[2:] / 2

    @property
    def size_px(self) -> float:
        """The longer side of the median box."""
        return float(self.box_px[2:].max())


def compute_track_extents(batches: Iterable[Rows]) -> dict[int, TrackExtent]:
    """Return the extent of each id in `batches`."""
    extents: dict[int, TrackExtent] = {}
    for rows in batches:
        for face_id, row_indices in group_rows_by_face(rows.face_id).items():
            track_rows = rows.take(row_indices)
            if face_id not in extents:
                extents[face_id] = TrackExtent(track_rows)
            extents[face_id].add_samples(track_rows, track_rows.box_px)
    return extents
