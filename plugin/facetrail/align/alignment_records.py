"""The alignment record of a face, and the compiled functions that fill it from the device's outputs."""

from typing import Any, NamedTuple

import numpy as np

from facetrail.align.quality import HEATMAP_WIDTH_FEATURE_COUNT, MIN_ERROR_SCALE_FRACTION, QUALITY_FEATURE_COUNT
from facetrail.core.roi_geometry import ROI_COLUMN_COUNT, ROI_MARGIN_FACTOR, ROI_ROLL, ROI_SIDE, ROI_X, ROI_Y
from facetrail.core.schemes import Scheme
from facetrail_kernels.compilation import jit_cached, jit_internal
from facetrail_kernels.pose.cpu import FOCAL_LENGTH_NORMALIZED

# At a tolerance of 1, the largest offset in x or y of a face from its crop's center, normalized by the crop's side.
MAX_CENTER_OFFSET_NORMALIZED = 0.025
# At a tolerance of 1, the largest absolute logarithm of the ratio of a face's ROI side to its crop's.
MAX_LOG_SIDE_RATIO = 0.06
# At a tolerance of 1, the largest difference between a face's roll and its crop's.
MAX_ROLL_DIFFERENCE_RAD = 0.1

# The scales of the pose features, on which the stored `Cascade.pose_correction` depends.
RESIDUAL_FEATURE_PER_MM = 0.1
MAX_RESIDUAL_FEATURE = 2.0
ROTATION_FEATURE_SCALE = 3
BIAS_FEATURE = 10


def make_alignment_dtype(landmark_count: int) -> np.dtype:
    """Return the record type of one face's alignment. Its lengths are in the frame's square pixels."""
    return np.dtype(
        [
            ("roi", "f8", ROI_COLUMN_COUNT),  # the ROI around the landmarks, not the one that was cropped
            ("score", "f4"),
            ("quality", "f4"),
            # Logarithms of mean heatmap widths, which increase with blur.
            ("log_heatmap_width", "f4", HEATMAP_WIDTH_FEATURE_COUNT),
            ("quality_features", "f4", QUALITY_FEATURE_COUNT),
            ("points_px", "f4", (landmark_count, 2)),
            ("visibility", "f4", landmark_count),
            ("rotation", "f4", (3, 3)),  # relative to the line of sight
            ("origin_px", "f4", 2),  # the projection of the 3D face model's origin
            ("px_per_mm", "f4"),
            # The residuals of the rigid pose, the nine elements of its rotation, and a bias.
            ("pose_features", "f4", 2 * landmark_count + 10),
        ],
        align=True,
    )


class LandmarkWeights(NamedTuple):
    """Weights [L] that each average over a group of landmarks, and the landmarks that normalize errors."""

    rigid: np.ndarray  # the landmarks that the pose is fitted to
    without_added_pupils: np.ndarray  # all landmarks except the pupils that are appended to the scheme
    # The eyes, brows and nose. Only their occlusion lowers the quality, since a beard occludes the rest of a good face.
    upper_face: np.ndarray
    outer_eye_corners: tuple[int, int]  # the landmark indices of the right and the left corner

    @staticmethod
    def from_scheme(scheme: Scheme, face_mm: np.ndarray) -> LandmarkWeights:
        """Return the weights for `scheme`, whose 3D face model is `face_mm` [L, 3]."""
        indices = np.arange(len(scheme))
        is_rigid = np.isin(indices, scheme.rigid_indices)
        is_original = indices < scheme.landmark_count
        is_upper_face = is_rigid & (face_mm[:, 1] < face_mm[is_rigid, 1].mean())
        right_corner_index, left_corner_index = scheme.outer_eye_corners
        return LandmarkWeights(
            _normalize_mask(is_rigid),
            _normalize_mask(is_original),
            _normalize_mask(is_upper_face),
            (right_corner_index, left_corner_index),
        )

    def compute_log_heatmap_widths(self, peak_heights: np.ndarray) -> np.ndarray:
        """Return logarithms [N, 3] of mean heatmap widths, from the height of each heatmap's highest peak [N, L].

        A width is the inverse square root of the height. The columns are for the mean over the rigid landmarks, the
        mean over all but added pupils, and the mean square over the latter.
        """
        widths = (peak_heights + 1e-3) ** -0.5
        means = [widths @ self.rigid, widths @ self.without_added_pupils, np.square(widths) @ self.without_added_pupils]
        return np.log(np.column_stack(means))


def _normalize_mask(mask: np.ndarray) -> np.ndarray:
    """Return float32 weights that are equal where the boolean `mask` is true, 0 elsewhere, and sum to 1."""
    return mask / np.float32(mask.sum())


@jit_internal
def is_off_center(face_roi: np.ndarray, crop_roi: np.ndarray, tolerance: float) -> bool:
    """Return whether two ROIs [4] differ in center, side or roll by more than `tolerance` times the limit for it."""
    offset_px = max(abs(face_roi[ROI_X] - crop_roi[ROI_X]), abs(face_roi[ROI_Y] - crop_roi[ROI_Y]))
    center_error = offset_px / crop_roi[ROI_SIDE] / MAX_CENTER_OFFSET_NORMALIZED
    side_error = abs(np.log(face_roi[ROI_SIDE] / crop_roi[ROI_SIDE])) / MAX_LOG_SIDE_RATIO
    roll_error = abs(face_roi[ROI_ROLL] - crop_roi[ROI_ROLL]) / MAX_ROLL_DIFFERENCE_RAD
    return max(center_error, side_error, roll_error) > tolerance


@jit_cached
def find_unconverged(alignments: np.ndarray, crop_rois: np.ndarray, tolerance: float, min_score: float) -> np.ndarray:
    """Return the indices of the `alignments` [N] that score above `min_score` and are off-center in their crops.

    `crop_rois` is [N, 4], and `tolerance` is that of `is_off_center`.
    """
    indices = np.empty(len(alignments), np.int64)
    unconverged_count = 0
    for n in range(len(alignments)):
        if alignments[n].score > min_score and is_off_center(alignments[n].roi, crop_rois[n], tolerance):
            indices[unconverged_count] = n
            unconverged_count += 1
    return indices[:unconverged_count]


@jit_internal
def _transform_to_frame(crop_roi: np.ndarray, x: float, y: float) -> complex:
    """Return the normalized position (x, y) in the crop of `crop_roi` [4] in the frame's pixels, as x + yj."""
    center_px = complex(crop_roi[ROI_X], crop_roi[ROI_Y])
    rotation = complex(np.cos(crop_roi[ROI_ROLL]), np.sin(crop_roi[ROI_ROLL]))
    return center_px + crop_roi[ROI_SIDE] * rotation * complex(x - 0.5, y - 0.5)


@jit_internal
def set_points_and_roi(record: Any, crop_roi: np.ndarray, points: np.ndarray, roll_rad: float) -> None:
    """Set the landmarks in frame pixels, and the ROI around them, in an alignment or prediction `record`.

    The first two columns of `points` [L, 2 or more] are normalized coordinates in the crop of `crop_roi` [4], and
    `roll_rad` is the face's roll relative to that crop. Points and rotations are computed as complex numbers.
    """
    corner_px = _transform_to_frame(crop_roi, 0.0, 0.0)
    x_axis_px = _transform_to_frame(crop_roi, 1.0, 0.0) - corner_px
    to_upright = complex(np.cos(roll_rad), -np.sin(roll_rad))
    min_x, min_y = np.inf, np.inf
    max_x, max_y = -np.inf, -np.inf
    for i in range(len(points)):
        point = complex(points[i, 0], points[i, 1])
        point_px = corner_px + x_axis_px * point
        upright_point = point * to_upright
        record.points_px[i, 0], record.points_px[i, 1] = point_px.real, point_px.imag
        min_x, min_y = min(min_x, upright_point.real), min(min_y, upright_point.imag)
        max_x, max_y = max(max_x, upright_point.real), max(max_y, upright_point.imag)
    center_px = corner_px + x_axis_px * complex(min_x + max_x, min_y + max_y) / 2 * to_upright.conjugate()
    record.roi[ROI_X], record.roi[ROI_Y] = center_px.real, center_px.imag
    side_px = ROI_MARGIN_FACTOR * crop_roi[ROI_SIDE] * max(max_x - min_x, max_y - min_y)
    frame_roll_rad = crop_roi[ROI_ROLL] + roll_rad
    record.roi[ROI_SIDE] = side_px
    record.roi[ROI_ROLL] = frame_roll_rad


@jit_internal
def _apply_rotation_vector(rotation: np.ndarray, x: float, y: float, z: float) -> None:
    """Rotate `rotation` [3, 3] in place by the rotation vector (x, y, z) in the head's axes, by Rodrigues' formula."""
    angle_rad = np.sqrt(x * x + y * y + z * z + 1e-20)
    x, y, z = x / angle_rad, y / angle_rad, z / angle_rad
    sin, cos = np.sin(angle_rad), np.cos(angle_rad)
    for row in rotation:
        a, b, c = row[0], row[1], row[2]
        axial_term = (a * x + b * y + c * z) * (1 - cos)
        row[0] = a * cos + (b * z - c * y) * sin + x * axial_term
        row[1] = b * cos + (c * x - a * z) * sin + y * axial_term
        row[2] = c * cos + (a * y - b * x) * sin + z * axial_term


@jit_internal
def _set_pose(
    alignment: Any, crop_roi: np.ndarray, residuals: np.ndarray, pose: np.ndarray, pose_correction: np.ndarray
) -> None:
    """Set the `origin_px`, `px_per_mm`, `pose_features` and corrected `rotation` of one `alignment`.

    `pose` [3, 4] is the rigid pose in the crop of `crop_roi` [4], and `residuals` [L, 2] are the normalized landmarks
    minus their projections by it. `pose_correction` is the regression matrix that `Cascade` describes.
    """
    normalized_per_mm = FOCAL_LENGTH_NORMALIZED / pose[2, 3]
    features = alignment.pose_features
    origin_x, origin_y = 0.5 + pose[0, 3] * normalized_per_mm, 0.5 + pose[1, 3] * normalized_per_mm
    origin_px = _transform_to_frame(crop_roi, origin_x, origin_y)
    alignment.px_per_mm = normalized_per_mm * crop_roi[ROI_SIDE]
    alignment.origin_px[0], alignment.origin_px[1] = origin_px.real, origin_px.imag

    for i in range(residuals.size):
        residual_feature = RESIDUAL_FEATURE_PER_MM * residuals[i // 2, i % 2] / normalized_per_mm
        features[i] = min(MAX_RESIDUAL_FEATURE, max(-MAX_RESIDUAL_FEATURE, residual_feature))
    for i in range(3):
        # The crop's roll rotates the x and y components of each of the head's axes into the frame.
        axis = complex(pose[0, i], pose[1, i]) * complex(np.cos(crop_roi[ROI_ROLL]), np.sin(crop_roi[ROI_ROLL]))
        alignment.rotation[0, i], alignment.rotation[1, i], alignment.rotation[2, i] = axis.real, axis.imag, pose[2, i]
        for j in range(3):
            features[residuals.size + 3 * i + j] = ROTATION_FEATURE_SCALE * pose[i, j]
    features[-1] = BIAS_FEATURE

    # The pose error that a longer nose causes depends on the viewing direction, so the later terms are scaled by it.
    x, y, z = 0.0, 0.0, 0.0
    for term_index, weights in enumerate(pose_correction.reshape(-1, len(features), 3)):
        term_scale = pose[2, term_index - 1] if term_index > 0 else 1.0
        for i in range(len(features)):
            scaled_feature = term_scale * features[i]
            x, y, z = (
                x + scaled_feature * weights[i, 0],
                y + scaled_feature * weights[i, 1],
                z + scaled_feature * weights[i, 2],
            )
    _apply_rotation_vector(alignment.rotation, x, y, z)


@jit_internal
def _set_quality_features(
    alignment: Any, points: np.ndarray, residuals: np.ndarray, landmark_weights: LandmarkWeights
) -> None:
    """Set the `quality_features` of one `alignment` whose score, heatmap widths, visibility and rotation are set.

    `points` [L, 2] are its normalized landmarks, and `residuals` [L, 2] their offsets from the rigid projection.
    """
    box_side = 0.0
    for axis in range(2):
        min_coordinate = max_coordinate = points[0, axis]
        for i in range(len(points)):
            min_coordinate, max_coordinate = min(min_coordinate, points[i, axis]), max(max_coordinate, points[i, axis])
        box_side = max(box_side, max_coordinate - min_coordinate)
    mean_residual = 0.0
    occlusion = 1.0
    for i in range(len(points)):
        mean_residual += np.sqrt(residuals[i, 0] ** 2 + residuals[i, 1] ** 2) * landmark_weights.rigid[i]
        occlusion -= alignment.visibility[i] * landmark_weights.upper_face[i]
    right_corner_index, left_corner_index = landmark_weights.outer_eye_corners
    interocular_distance = np.hypot(
        points[right_corner_index, 0] - points[left_corner_index, 0],
        points[right_corner_index, 1] - points[left_corner_index, 1],
    )
    error_scale = max(interocular_distance, MIN_ERROR_SCALE_FRACTION * box_side) + 1e-3
    features = (
        np.log(error_scale),
        np.log(mean_residual / error_scale + 1e-3),
        np.log(1.01 - alignment.score),
        occlusion,
        occlusion**2,
        np.float64(alignment.rotation[2, 0]) ** 2,  # 0 for a frontal face, and 1 in profile
        1.0,  # the bias
    )
    for i, value in enumerate(features):
        alignment.quality_features[HEATMAP_WIDTH_FEATURE_COUNT + i] = value
    for i in range(HEATMAP_WIDTH_FEATURE_COUNT):
        alignment.quality_features[i] = alignment.log_heatmap_width[i]


@jit_cached
def fill_alignments(
    alignments: np.ndarray,
    crop_rois: np.ndarray,
    points: np.ndarray,
    poses: np.ndarray,
    residuals: np.ndarray,
    pose_correction: np.ndarray,
    weights: LandmarkWeights,
) -> None:
    """Set every remaining field but `quality` in `alignments` [N], whose score, heatmap widths and visibility are set.

    Args:
        crop_rois: [N, 4], the cropped ROIs, by whose sides the other arguments are normalized.
        points: [N, L, 2], the landmarks.
        poses: [N, 3, 4], the rigid poses.
        residuals: [N, L, 2], the landmarks minus their projections by the rigid poses.
        pose_correction: The regression matrix that `Cascade` describes.
    """
    for n in range(len(alignments)):
        # The head's downward axis gives its roll in profile too.
        roll_rad = np.arctan2(np.float64(-poses[n, 0, 1]), np.float64(poses[n, 1, 1]))
        set_points_and_roi(alignments[n], crop_rois[n], points[n], roll_rad)
        _set_pose(alignments[n], crop_rois[n], residuals[n], poses[n], pose_correction)
        _set_quality_features(alignments[n], points[n], residuals[n], weights)
