"""Matching and duplicate suppression of ROIs."""

from typing import Any

import numpy as np

from facetrail.core.roi_geometry import ROI_ROLL, SAME_FACE_MAX_DISTANCE, compute_normalized_distance
from facetrail_kernels.compilation import jit_cached, jit_internal

_compute_normalized_distance_compiled: Any = jit_internal(compute_normalized_distance)


@jit_cached
def compute_roi_pair_distance(first_roi: np.ndarray, second_roi: np.ndarray) -> float:
    """Return the distance between two ROIs [4], divided by the larger side. Compiled code can call this."""
    return _compute_normalized_distance_compiled(first_roi, second_roi, 0.0)  # epsilon_px is 0


def match_greedily(costs: np.ndarray, cost_threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """Match the rows of `costs` [N, M] one-to-one with its columns, in ascending order of cost.

    Only pairs that cost less than `cost_threshold` are matched. Returns their row indices and their column indices.
    """
    row_indices, column_indices = np.nonzero(costs < cost_threshold)
    column_by_row: dict[int, int] = {}
    for pair_index in np.argsort(costs[row_indices, column_indices], kind="stable"):
        if row_indices[pair_index] not in column_by_row and column_indices[pair_index] not in column_by_row.values():
            column_by_row[row_indices[pair_index]] = column_indices[pair_index]
    return np.array(list(column_by_row), int), np.array(list(column_by_row.values()), int)


@jit_internal
def compute_roll_difference_rad(first_roi: np.ndarray, second_roi: np.ndarray) -> float:
    """Return the roll of `second_roi` minus that of `first_roi`, in radians, wrapped to [-pi, pi)."""
    return (second_roi[ROI_ROLL] - first_roi[ROI_ROLL] + np.pi) % (2 * np.pi) - np.pi


@jit_internal
def are_same_face(first_roi: np.ndarray, second_roi: np.ndarray) -> bool:
    """Return whether two ROIs [4] are within the normalized distance SAME_FACE_MAX_DISTANCE.

    The threshold is doubled if their rolls differ by over 90 degrees. An upside-down alignment finds the same eyes
    but puts the mouth on the forehead, which displaces its ROI.
    """
    distance = compute_roi_pair_distance(first_roi, second_roi)
    if distance <= SAME_FACE_MAX_DISTANCE:
        return True
    return (
        distance <= 2 * SAME_FACE_MAX_DISTANCE and abs(compute_roll_difference_rad(first_roi, second_roi)) > np.pi / 2
    )


@jit_cached
def _compute_keep_mask(rois: np.ndarray, frame_indices: np.ndarray) -> np.ndarray:
    """Return a mask [N] that is False for each ROI that duplicates an earlier, retained ROI of its frame.

    `rois` [N, 4] and `frame_indices` [N] must be sorted by frame, and then by descending score.
    """
    keep_mask = np.ones(len(rois), np.bool_)
    frame_start_index = 0
    for roi_index in range(len(rois)):
        if frame_indices[roi_index] != frame_indices[frame_start_index]:
            frame_start_index = roi_index
        for earlier_index in range(frame_start_index, roi_index):
            if keep_mask[earlier_index] and are_same_face(rois[roi_index], rois[earlier_index]):
                keep_mask[roi_index] = False
    return keep_mask


def suppress_non_maxima(rois: np.ndarray, scores: np.ndarray, frame_indices: np.ndarray) -> np.ndarray:
    """Return the indices of the `rois` [N, 4] that have the highest score of all ROIs of their face in their frame.

    `scores` and `frame_indices` are [N]. The result is sorted by frame, and then by descending score.
    """
    sorted_indices = np.lexsort((-scores, frame_indices))
    return sorted_indices[_compute_keep_mask(rois[sorted_indices], frame_indices[sorted_indices])]
