"""Prepares labeled faces for sampling: loads their images, imputes missing labels and computes their ROIs."""

from typing import NamedTuple

import numpy as np

from facetrail.core.errors import UsageError
from facetrail.core.roi_geometry import (
    ROI_ROLL,
    ROI_SIDE,
    compute_enclosing_rois,
    compute_image_roll_rad,
    compute_roi_axes,
)
from facetrail.core.schemes import Scheme
from facetrail_train.data.image_store import ImageStore
from facetrail_train.data.labels import LabeledFaces, read_rgb
from facetrail_train.data.mean_face import impute_points, is_facing_camera

CLOSED_EYES_WEIGHT = 3.0  # Added to the sampling weight of a face with closed eyes.
OPEN_MOUTH_WEIGHT = 1.0  # Added for an open mouth.
LARGE_ANGLE_WEIGHT = 1.5  # Added for a large yaw, and again for a large pitch.
OCCLUDED_WEIGHT = 1.0  # Added for a face with many occluded points.


class PreparedFaces(NamedTuple):
    """N faces with a position for every point."""

    image_indices: np.ndarray  # [N], into the `ImageStore`
    rois: np.ndarray  # [N, 4]
    points_px: np.ndarray  # float32 [N, L, 2], including the imputed points
    weights: np.ndarray  # float32 [N, L]: the loss weight, 1 for a labeled point and less for an imputed one
    visibility: np.ndarray  # float32 [N, L]: 1, 0, or NaN if unknown
    rotations: np.ndarray  # [N, 3, 3]


def prepare_faces(labels: LabeledFaces, scheme: Scheme, face_mm: np.ndarray, images: ImageStore) -> PreparedFaces:
    """Add each image of `labels` to `images` once, and return the faces with their missing labels imputed.

    They are imputed from the 3D mean face `face_mm` [L, 3]. Raises UsageError if an image is unreadable, or if all
    points of a face are outside its image.
    """
    paths, path_indices = np.unique(labels.paths, return_inverse=True)
    image_indices = images.add_images(map(read_rgb, paths))[path_indices]
    is_inside = (labels.points_px > -1) & (labels.points_px < images.frames[image_indices].size_px[:, None])
    invalid_paths = labels.paths[~np.any(is_inside.all(2), 1)]
    if len(invalid_paths):
        raise UsageError(f"{invalid_paths[0]}: all points of a face lie outside this image")
    points_px, rotations = impute_points(face_mm, labels.points_px, scheme)
    # Imputed points have a loss weight only in profile. Near frontal, other datasets label the far jaw on the
    # silhouette instead.
    imputed_weights = np.interp(np.abs(rotations[:, 2, 0]), np.sin(np.radians([25, 50])), [0.0, 0.25])
    weights = np.where(np.isfinite(labels.points_px[..., 0]), 1, imputed_weights[:, None]).astype(np.float32)
    # A point whose visibility is never labeled gets it from the pose, and later from the pasted occluders.
    visibility = np.where(np.isnan(labels.visibility).all(0), is_facing_camera(face_mm, rotations), labels.visibility)
    rois = compute_enclosing_rois(points_px, compute_image_roll_rad(rotations))
    return PreparedFaces(image_indices, rois, points_px, weights, visibility, rotations)


def compute_rarity_weights(faces: PreparedFaces, scheme: Scheme) -> np.ndarray:
    """Return sampling weights [N] that oversample the faces that are rarer in photographs than in video.

    A weight is 1, plus a constant for each of closed eyes, an open mouth, a large yaw, a large pitch and occlusion.
    """
    y_normalized = (faces.points_px @ compute_roi_axes(faces.rois[:, ROI_ROLL]))[..., 1] / faces.rois[:, ROI_SIDE, None]
    mouth_indices = [i for name, part in scheme.parts.items() if "lip" in name or "mouth" in name for i in part] or [0]
    right_eye_height, left_eye_height, mouth_height = (
        np.ptp(y_normalized[:, part], axis=1) for part in (scheme.right_eye, scheme.left_eye, mouth_indices)
    )
    eye_height = right_eye_height + left_eye_height
    large_angle_count = (np.abs(faces.rotations[:, :2, 2]) > np.sin(np.radians([35, 23]))).sum(1)
    weights = 1 + LARGE_ANGLE_WEIGHT * large_angle_count
    weights[eye_height < 0.5 * np.median(eye_height)] += CLOSED_EYES_WEIGHT
    weights[mouth_height > 1.4 * np.median(mouth_height)] += OPEN_MOUTH_WEIGHT
    weights[(faces.visibility[:, scheme.rigid_indices] == 0).mean(1) > 0.2] += OCCLUDED_WEIGHT
    return weights
