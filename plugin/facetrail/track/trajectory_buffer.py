"""The storage of a window's trajectories: three record arrays that always have the same shape."""

import numpy as np

from facetrail.track.trajectories import TRACK_STATE, assign_detections


def _resize_records(records: np.ndarray, row_count: int, column_count: int) -> np.ndarray:
    """Return a copy of the 2D record array `records`, truncated or padded with zeros to [row_count, column_count]."""
    # NumPy copies bytes far faster than it copies records field by field.
    old_bytes = records.view(np.uint8)
    new_bytes = np.zeros((row_count, column_count * records.itemsize), np.uint8)
    new_bytes[: len(old_bytes), : old_bytes.shape[1]] = old_bytes[:row_count, : new_bytes.shape[1]]
    return new_bytes.view(records.dtype)


class TrajectoryBuffer:
    """The states, predictions and alignments [T, C] of T trajectories. Column 0 is the frame before the window.

    Every method replaces the three arrays, so references to them become stale.
    """

    def __init__(self, prediction_dtype: np.dtype, alignment_dtype: np.dtype) -> None:
        self.states = np.zeros((0, 1), TRACK_STATE)
        self.predictions = np.zeros((0, 1), prediction_dtype)  # of the tracking network
        self.alignments = np.zeros((0, 1), alignment_dtype)  # of the landmark network, or corrected predictions

    def clear(self) -> None:
        """Remove all trajectories."""
        self._resize(0, 1)

    def start_window(self, frame_count: int) -> None:
        """Append `frame_count` empty columns to column 0 of each trajectory."""
        self._resize(len(self.states), 1 + frame_count)

    def add_faces(self, frame_indices: np.ndarray, alignments: np.ndarray, is_low_quality: np.ndarray) -> np.ndarray:
        """Insert `alignments` [N] as keyframes at the window's `frame_indices` [N], adding trajectories as needed.

        Return their trajectory indices [N], with -1 for a face that a trajectory already has.
        """
        trajectory_count, column_count = self.states.shape
        columns = frame_indices + 1
        states = _resize_records(self.states, trajectory_count + len(alignments), column_count)
        rois = np.ascontiguousarray(alignments["roi"])
        trajectory_indices = assign_detections(states, columns, rois, is_low_quality, trajectory_count)
        self.states = states
        self._resize(max(trajectory_count, trajectory_indices.max(initial=-1) + 1), column_count)
        is_inserted = trajectory_indices >= 0
        self.alignments[trajectory_indices[is_inserted], columns[is_inserted]] = alignments[is_inserted]
        return trajectory_indices

    def keep_last_column(self, trajectory_indices: list[int]) -> None:
        """Keep only the trajectories at `trajectory_indices`, and only their last column, which becomes column 0."""
        flat_indices = (np.array(trajectory_indices, int)[:, None] + 1) * self.states.shape[1] - 1
        self.states = self.states.take(flat_indices)
        self.predictions = self.predictions.take(flat_indices)
        self.alignments = self.alignments.take(flat_indices)

    def _resize(self, trajectory_count: int, column_count: int) -> None:
        """Truncate all three arrays, or pad them with zeros, to [trajectory_count, column_count]."""
        self.states = _resize_records(self.states, trajectory_count, column_count)
        self.predictions = _resize_records(self.predictions, trajectory_count, column_count)
        self.alignments = _resize_records(self.alignments, trajectory_count, column_count)
