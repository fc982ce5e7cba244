"""Geometry of regions of interest (ROIs): the rotated squares around faces that are cropped for the networks.

An ROI is [center x, center y, side, roll in radians], in square pixels of the frame as it is displayed. An array of
ROIs is [N, 4]. A normalized length is one that is divided by an ROI's side. This module must not import Numba, which
is slow to load.
"""

import numpy as np

# The columns of an ROI.
ROI_X = 0
ROI_Y = 1
ROI_SIDE = 2
ROI_ROLL = 3
ROI_CENTER = slice(ROI_X, ROI_Y + 1)
ROI_COLUMN_COUNT = 4

# The ratio of an ROI's side to the longer side of the landmarks' bounding box.
ROI_MARGIN_FACTOR = 1.25
# The largest normalized distance at which two ROIs count as the same face.
SAME_FACE_MAX_DISTANCE = 0.33
# The normalized offset from a face's ROI to that of an upside-down face with the same eyes.
UPSIDE_DOWN_OFFSET_NORMALIZED = 0.18
# The weight of a difference in side, relative to a difference in position, in the distance between ROIs.
SIDE_DIFFERENCE_WEIGHT = 0.35
# Added to the divisor of a normalized distance, so that ROIs with a side of 0 cause no division by zero.
SIDE_EPSILON_PX = 1e-9
# The fraction of the height of a detector's box that the landmarks span. The remainder is the forehead.
BOX_LANDMARK_HEIGHT_FRACTION = 0.8
# How far an ROI's center lies below that of a detector's box, as a fraction of the height that the landmarks lack.
BOX_CENTER_SHIFT_FRACTION = 0.4
# The ratio of sides below which an ROI can be nested in another.
NESTED_MAX_SIDE_RATIO = 0.6
# The offset along either axis below which an ROI can be nested in another, as a fraction of the outer face's size.
NESTED_MAX_OFFSET_FRACTION = 0.45
# Each entry of a 2D rotation matrix is the cosine of the angle plus this phase.
ROTATION_MATRIX_PHASES_RAD = np.array([[0, 1], [-1, 0]]) * np.pi / 2


def compute_roi_axes(roll_rad: np.ndarray) -> np.ndarray:
    """Return rotation matrices [N, 2, 2] whose columns are the x and y axes of ROIs with the rolls `roll_rad` [N]."""
    return np.cos(roll_rad[:, None, None] + ROTATION_MATRIX_PHASES_RAD)


def compute_image_roll_rad(rotations: np.ndarray) -> np.ndarray:
    """Return the roll [N] in the image plane of heads with the rotation matrices `rotations` [N, 3, 3].

    It is the angle of the head's projected downward axis, which is well defined in profile too.
    """
    return np.arctan2(-rotations[:, 0, 1], rotations[:, 1, 1])


def compute_enclosing_rois(points_px: np.ndarray, roll_rad: np.ndarray) -> np.ndarray:
    """Return the ROIs [N, 4] with the rolls `roll_rad` [N] that enclose `points_px` [N, L, 2] with a margin."""
    axes = compute_roi_axes(roll_rad)
    upright_points_px = axes.mT @ points_px.mT
    min_px = upright_points_px.min(2)
    max_px = upright_points_px.max(2)
    center_px = (axes @ ((min_px + max_px) / 2)[..., None])[..., 0]
    return np.column_stack([center_px, ROI_MARGIN_FACTOR * (max_px - min_px).max(1), roll_rad])


def compute_crop_to_image(rois: np.ndarray, crop_size_px: int) -> np.ndarray:
    """Return the affine matrices [N, 2, 3] from the pixels of square crops of `rois` [N, 4] to image pixels."""
    # A matrix column (x, y) is the complex number x + iy, so that one product both rotates and scales it.
    # The three columns are the crop's x axis, its y axis, and the offset of its pixel (0, 0) from the ROI's center.
    complex_x_axis = np.exp(1j * rois[:, ROI_ROLL, None]) * rois[:, ROI_SIDE, None] / crop_size_px
    complex_columns = complex_x_axis * [1, 1j, (1 + 1j) * (1 - crop_size_px) / 2]
    matrices = complex_columns.view(complex_columns.real.dtype).reshape(-1, 3, 2).mT.copy()
    matrices[..., 2] += rois[:, ROI_CENTER]
    return matrices


def flip_crop_matrices(crop_to_image: np.ndarray, crop_size_px: int) -> np.ndarray:
    """Return the matrices [N, 2, 3] of the horizontally flipped crops of `crop_to_image` [N, 2, 3].

    Each maps the pixels of a square crop with a side of `crop_size_px` to image pixels.
    """
    return crop_to_image @ [[-1, 0, crop_size_px - 1], [0, 1, 0], [0, 0, 1]]


def transform_points(affine: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return `points` [..., L, 2] transformed by the matrices `affine` [..., 2, 3]."""
    return points @ affine[..., :2].mT + affine[..., None, :, 2]


def invert_affine(affine: np.ndarray) -> np.ndarray:
    """Return the inverses [..., 2, 3] of the matrices `affine` [..., 2, 3]."""
    inverse_linear_part = np.linalg.inv(affine[..., :2])
    return np.concatenate([inverse_linear_part, -inverse_linear_part @ affine[..., 2:]], -1)


def convert_boxes_to_rois(boxes_px: np.ndarray) -> np.ndarray:
    """Return upright ROIs [N, 4] for detector boxes [N, 4] (left, top, width, height), which include the forehead."""
    left_px, top_px, width_px, height_px = boxes_px.T
    side_px = ROI_MARGIN_FACTOR * np.maximum(width_px, BOX_LANDMARK_HEIGHT_FRACTION * height_px)
    center_x_px = left_px + 0.5 * width_px
    center_y_px = top_px + 0.5 * height_px + BOX_CENTER_SHIFT_FRACTION * (height_px - side_px / ROI_MARGIN_FACTOR)
    return np.column_stack([center_x_px, center_y_px, side_px, 0 * side_px])


def rotate_rois_180(rois: np.ndarray) -> np.ndarray:
    """Return `rois` [N, 4] rotated by 180 degrees about the eyes, so that mouth and forehead are swapped."""
    downward_axes = compute_roi_axes(rois[:, ROI_ROLL])[..., 1]
    offset_px = UPSIDE_DOWN_OFFSET_NORMALIZED * rois[:, ROI_SIDE, None] * downward_axes
    roll_rad = rois[:, ROI_ROLL] % (2 * np.pi) - np.pi
    return np.column_stack([rois[:, ROI_CENTER] - offset_px, rois[:, ROI_SIDE], roll_rad])


def compute_normalized_distance(first_roi: np.ndarray, second_roi: np.ndarray, epsilon_px: float) -> np.ndarray:
    """Return the Euclidean distance of ROIs in (x, y, weighted side), divided by the larger side plus `epsilon_px`.

    NumPy broadcasts this over ROIs [..., 4], and `core.matching` compiles it for two ROIs [4]. It must therefore use
    only operations that Numba supports.
    """
    x_difference = first_roi[..., ROI_X] - second_roi[..., ROI_X]
    y_difference = first_roi[..., ROI_Y] - second_roi[..., ROI_Y]
    side_difference = SIDE_DIFFERENCE_WEIGHT * (first_roi[..., ROI_SIDE] - second_roi[..., ROI_SIDE])
    distance_px = np.sqrt(np.square(x_difference) + np.square(y_difference) + np.square(side_difference))
    return distance_px / (np.maximum(first_roi[..., ROI_SIDE], second_roi[..., ROI_SIDE]) + epsilon_px)


def compute_roi_distances(first_rois: np.ndarray, second_rois: np.ndarray) -> np.ndarray:
    """Return the normalized distances [...] between two arrays of ROIs [..., 4], which are broadcast together."""
    return compute_normalized_distance(first_rois, second_rois, SIDE_EPSILON_PX)


def is_nested_roi(inner_rois: np.ndarray, outer_rois: np.ndarray) -> np.ndarray:
    """Return a mask [...] of the `inner_rois` [..., 4] that are nested in `outer_rois` [..., 4], with broadcasting.

    An ROI is nested if the ratio of the sides is below NESTED_MAX_SIDE_RATIO, and the offset of the centers is below
    NESTED_MAX_OFFSET_FRACTION of the outer face's size. It is usually a false detection, for example of an eye beside a
    finger.
    """
    offset_px = np.abs(inner_rois[..., ROI_CENTER] - outer_rois[..., ROI_CENTER]).max(-1)
    is_smaller = inner_rois[..., ROI_SIDE] < NESTED_MAX_SIDE_RATIO * outer_rois[..., ROI_SIDE]
    is_centered = offset_px < NESTED_MAX_OFFSET_FRACTION * outer_rois[..., ROI_SIDE] / ROI_MARGIN_FACTOR
    return is_smaller & is_centered
