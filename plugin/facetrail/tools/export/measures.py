"""The openness of the eyes and the mouth, and head angles that have no gimbal lock in profile."""

from typing import NamedTuple

import numpy as np

from facetrail.core.rotations import compute_yxz_angles_deg, convert_euler_angles_to_matrices
from facetrail.core.types import Rows

# For each landmark count, the first and last index of the contours of the right eye, the left eye and the inner lips.
CONTOUR_INDEX_RANGES = {68: ((36, 41), (42, 47), (60, 67)), 98: ((60, 67), (68, 75), (88, 95))}
MIN_VISIBILITY = 0.35  # the mean visibility of a contour below which it is occluded; glasses leave it higher
MIN_QUALITY = 0.25  # below this quality the landmarks' noise exceeds the motion of the lids and lips
MAX_FAR_EYE_YAW_DEG = 40  # the yaw up to which the eye that is farther from the camera is measured
MAX_NEAR_EYE_YAW_DEG = 70  # the yaw up to which the nearer eye is measured
MAX_EYE_PITCH_DEG = 45  # the pitch, up or down, up to which the eyes are measured


class Measures(NamedTuple):
    """The measures of R rows. An openness is NaN where it can't be measured."""

    eye_openness: np.ndarray  # [R, 2]: the right, then the left
    mouth_openness: np.ndarray  # [R]
    angles_deg: np.ndarray  # [R, 3]: yaw, pitch and roll, which are exported as turn_deg, nod_deg and tilt_deg


def _compute_openness(rows: Rows, first_index: int, last_index: int, pixel_aspect: float) -> np.ndarray:
    """Return the mean distance between a contour's upper and lower points, divided by its width, as [R].

    The contour is the landmarks from `first_index` to `last_index`. It gives NaN if it is occluded or of low quality.
    """
    contour_slice = slice(first_index, last_index + 1)
    # complex64 [R, contour points]: each point is x + iy in square pixels, so np.abs of a difference is a distance.
    complex_points = rows.points_px[:, contour_slice] @ np.array([pixel_aspect, 1j], np.complex64)
    corner_index = complex_points.shape[1] // 2  # of the corner opposite to point 0
    heights_px = np.abs(complex_points[:, 1:corner_index] - complex_points[:, :corner_index:-1]).mean(axis=1)
    widths_px = np.abs(complex_points[:, 0] - complex_points[:, corner_index])
    is_occluded = rows.visibility[:, contour_slice].mean(axis=1) < MIN_VISIBILITY
    return np.where(is_occluded | (rows.quality < MIN_QUALITY), np.nan, heights_px / (widths_px + 1e-6))


def compute_measures(rows: Rows, pixel_aspect: float) -> Measures:
    """Return the measures of `rows`. Every openness is NaN for a landmark scheme whose contours are unknown."""
    angles_deg = compute_yxz_angles_deg(convert_euler_angles_to_matrices(rows.angles_deg))
    row_count, landmark_count = rows.points_px.shape[:2]
    if landmark_count not in CONTOUR_INDEX_RANGES:
        return Measures(np.full((row_count, 2), np.nan), np.full(row_count, np.nan), angles_deg)
    right_eye_openness, left_eye_openness, mouth_openness = (
        _compute_openness(rows, *index_range, pixel_aspect) for index_range in CONTOUR_INDEX_RANGES[landmark_count]
    )
    # For each eye, the yaw away from the camera. A positive yaw moves the nose to the image's left, and so the person's
    # right eye away.
    eye_yaws_deg = angles_deg[:, :1] * [1, -1]
    pitch_deg = angles_deg[:, 1:2]
    is_facing_away = (
        (eye_yaws_deg > MAX_FAR_EYE_YAW_DEG)
        | (eye_yaws_deg < -MAX_NEAR_EYE_YAW_DEG)
        | (np.abs(pitch_deg) > MAX_EYE_PITCH_DEG)
    )
    return Measures(
        np.where(is_facing_away, np.nan, np.column_stack([right_eye_openness, left_eye_openness])),
        mouth_openness,
        angles_deg,
    )
