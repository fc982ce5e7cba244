"""The 3D mean face, learned from 2D labels by alternating least squares. X is right, Y down, Z away from the camera."""

import math

import numpy as np
from scipy.spatial.transform import Rotation

from facetrail.core.schemes import Scheme
from facetrail_train.data.labels import LabeledFaces

PUPIL_DISTANCE_MM = 63.0  # The distance between the eyes' centers, which sets the scale of the mean face.
MAX_FACE_COUNT = 4000  # Larger datasets are subsampled to this many faces.
# The depth of the head's center behind the rigid points' center. The self-occlusion that follows from this value
# agrees with 93% of MERL-RAV's labels.
HEAD_CENTER_DEPTH_MM = 110.0


def fit_cameras(face_mm: np.ndarray, points_px: np.ndarray, scheme: Scheme) -> tuple[np.ndarray, ...]:
    """Fit scaled orthographic projections of `face_mm` [L, 3] to the labeled rigid points of `points_px` [N, L, 2].

    Returns the rotations [N, 3, 3], the scales in pixels per millimeter [N] and the translations in pixels [N, 2].
    """
    weights = np.isfinite(points_px[..., :1]) * np.isin(np.arange(len(scheme)), scheme.rigid_indices)[:, None].astype(
        float
    )
    total_weight = weights.sum(1, keepdims=True) + 1e-9
    observed_px = np.nan_to_num(points_px).astype(float)
    observed_center_px = (weights * observed_px).sum(1, keepdims=True) / total_weight
    face_center_mm = (weights * face_mm).sum(1, keepdims=True) / total_weight
    centered_px = weights * (observed_px - observed_center_px)
    centered_mm = weights * (face_mm - face_center_mm)
    covariance = centered_mm.mT @ centered_mm
    cross_covariance = centered_px.mT @ centered_mm
    u, _, vt = np.linalg.svd(cross_covariance @ np.linalg.inv(covariance + 1e-3 * np.eye(3)), full_matrices=False)
    projection = u @ vt
    for _ in range(12):
        scale_px_per_mm = (projection * cross_covariance).sum((1, 2)) / (
            (projection @ covariance * projection).sum((1, 2)) + 1e-9
        )
        # With the previous iteration's depths this is a 3D Procrustes problem, so the error never increases.
        depth_covariance = (
            scale_px_per_mm[:, None, None] * np.cross(projection[:, 0], projection[:, 1])[:, None] @ covariance
        )
        u, _, vt = np.linalg.svd(np.concatenate([cross_covariance, depth_covariance], 1))
        projection = (u @ vt)[:, :2]
    rotations = np.concatenate([projection, np.cross(projection[:, 0], projection[:, 1])[:, None]], 1)
    return (
        rotations,
        scale_px_per_mm,
        (observed_center_px - scale_px_per_mm[:, None, None] * face_center_mm @ projection.mT)[:, 0],
    )


def _normalize_face(face_points: np.ndarray, scheme: Scheme) -> np.ndarray:
    """Return `face_points` [L, 3] made symmetric, centered on its rigid points and scaled to `PUPIL_DISTANCE_MM`."""
    face_points = (face_points + face_points[scheme.flip_indices] * [-1, 1, 1]) / 2
    face_points -= face_points[scheme.rigid_indices].mean(0)
    return (
        face_points
        * PUPIL_DISTANCE_MM
        / np.linalg.norm(face_points[scheme.left_eye].mean(0) - face_points[scheme.right_eye].mean(0))
    )


def learn_mean_face(labels: LabeledFaces, scheme: Scheme) -> np.ndarray:
    """Return the mean face in millimeters, float32 [L, 3]: symmetric, and centered on its rigid points.

    If there are pose labels, its pitch is set to agree with them.
    """
    usable_indices = np.flatnonzero(np.isfinite(labels.points_px[:, scheme.rigid_indices, 0]).sum(1) >= 6)
    stride = math.ceil(len(usable_indices) / MAX_FACE_COUNT)
    points_px = labels.points_px[usable_indices[::stride]].astype(float)
    points_px[:, scheme.landmark_count :] = np.nan
    is_labeled = np.isfinite(points_px[..., 0])
    centered_px = points_px - np.nanmean(points_px, 1, keepdims=True)
    is_complete = is_labeled.sum(1) == is_labeled.sum(1).max()
    mean_shape = np.nan_to_num(centered_px / np.nanstd(centered_px, (1, 2), keepdims=True))[is_complete].mean(0)
    # A face that is reflected in depth has the same projections, so the initial face is convex towards the camera.
    face_mm = _normalize_face(np.column_stack([mean_shape, 0.5 * mean_shape[:, 0] ** 2]), scheme)
    for _ in range(25):
        rotations, scale_px_per_mm, translation_px = fit_cameras(face_mm, points_px, scheme)
        projection = rotations[:, :2]
        observed_mm = np.nan_to_num((points_px - translation_px[:, None]) / scale_px_per_mm[:, None, None])
        normal_matrices = np.einsum("nl,nij->lij", is_labeled, projection.mT @ projection) + 1e-3 * np.eye(3)
        right_hand_sides = (observed_mm @ projection).sum(0) + 1e-3 * face_mm
        face_mm = _normalize_face(np.linalg.solve(normal_matrices, right_hand_sides[..., None])[..., 0], scheme)
    if scheme.pupils_added:
        # Few faces have labeled pupils, so each pupil is set to its eye's centroid.
        face_mm[scheme.pupil_indices] = face_mm[scheme.right_eye].mean(0), face_mm[scheme.left_eye].mean(0)
    labels_with_pose = labels.select_faces(np.flatnonzero(np.isfinite(labels.pose_deg[:, 0])))
    if len(labels_with_pose):
        true_rotations = Rotation.from_euler("XYZ", labels_with_pose.pose_deg, degrees=True)
        rotation_offsets = true_rotations.inv() * Rotation.from_matrix(
            fit_cameras(face_mm, labels_with_pose.points_px, scheme)[0]
        )
        face_mm = Rotation.from_rotvec([np.median(rotation_offsets.as_rotvec()[:, 0]), 0, 0]).apply(face_mm)
    return face_mm.astype(np.float32)


def impute_points(face_mm: np.ndarray, points_px: np.ndarray, scheme: Scheme) -> tuple[np.ndarray, np.ndarray]:
    """Return `points_px` [N, L, 2] with its NaNs imputed, and the head rotations [N, 3, 3].

    An imputed point is the projection of `face_mm` [L, 3], plus the mean residual of its labeled neighbors.
    """
    rotations, scale_px_per_mm, translation_px = fit_cameras(face_mm, points_px, scheme)
    rigid_px = scale_px_per_mm[:, None, None] * face_mm @ rotations[:, :2].mT + translation_px[:, None]
    is_labeled = np.isfinite(points_px[..., :1])
    neighbor_weights = np.exp(-np.square(face_mm[:, None] - face_mm).sum(2) / (2 * 15.0**2))
    residual_px = neighbor_weights @ np.nan_to_num(points_px - rigid_px) / (neighbor_weights @ is_labeled + 0.05)
    return np.where(is_labeled, points_px, rigid_px + residual_px).astype(np.float32), rotations


def is_facing_camera(face_mm: np.ndarray, rotations: np.ndarray) -> np.ndarray:
    """Return which points [N, L] of `face_mm` face the camera at `rotations` [N, 3, 3], on a cylindrical head."""
    normals = (face_mm - [0, 0, HEAD_CENTER_DEPTH_MM]) * [1, 0, 1]
    return rotations[:, 2] @ normals.T < 0
