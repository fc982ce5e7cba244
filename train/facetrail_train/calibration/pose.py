"""Fits the ridge regression that corrects the head pose from the residuals of the rigid alignment."""

import numpy as np
from scipy.spatial.transform import Rotation

from facetrail.align.aligner import Aligner
from facetrail.core.roi_geometry import ROI_ROLL, compute_crop_to_image, flip_crop_matrices
from facetrail.core.rotations import convert_euler_angles_to_matrices, convert_rotation_vectors_to_matrices
from facetrail.core.schemes import Scheme
from facetrail.engine.scheduler import Scheduler
from facetrail_kernels.crop import crop_frames
from facetrail_kernels.device import CPU
from facetrail_train.dataset import TrainingDataset
from facetrail_train.progress import log_message

FOLD_COUNT = 5  # The folds of the cross-validation.
MIN_FACE_COUNT = 10 * FOLD_COUNT  # With fewer pose labels, no correction is fitted.
RIDGE_PENALTIES = (10, 30, 100, 300)  # Cross-validation selects one of these.
MAX_LABEL_ERROR_DEG = 25  # A label that is further from the rigid pose is excluded as wrong.
FLIP_MATRIX = np.diag([-1.0, 1, 1])  # Reflects the x axis.


def _fit_ridge(features: np.ndarray, targets: np.ndarray, penalty: float) -> np.ndarray:
    """Return the ridge regression weights [K, 3] for `features` [N, K] and `targets` [N, 3]."""
    return np.linalg.solve(features.T @ features + penalty * np.eye(features.shape[1]), features.T @ targets)


def train_pose_correction(dataset: TrainingDataset, aligner: Aligner) -> np.ndarray:
    """Return `Cascade.pose_correction`, fitted on the faces with a pose label.

    The correction of `aligner` must be zero. It is returned unchanged with fewer than `MIN_FACE_COUNT` labels.
    """
    face_indices = np.flatnonzero(np.isfinite(dataset.labels.pose_deg[:, 0]))
    if len(face_indices) < MIN_FACE_COUNT:
        return aligner.cascade.pose_correction
    scheduler = Scheduler(aligner.backend)
    frames = dataset.get_frames(face_indices)
    crop_px = aligner.crop_px
    rois = aligner.crop_config.expand_rois(
        scheduler.run_task(aligner.align_faces(frames, dataset.faces.rois[face_indices]))["roi"]
    )
    image_rotations = convert_euler_angles_to_matrices(dataset.labels.pose_deg[face_indices])
    crop_rotations = convert_rotation_vectors_to_matrices(-rois[:, ROI_ROLL, None] * [0, 0, 1]) @ image_rotations
    # Pose labels are scarce, so each face is used flipped too.
    unflipped_matrices = compute_crop_to_image(rois, crop_px)
    alignments = np.concatenate(
        [
            scheduler.run_task(aligner.align_crops(crop_frames(CPU, frames, matrices, crop_px, crop_px)))
            for matrices in (unflipped_matrices, flip_crop_matrices(unflipped_matrices, crop_px))
        ]
    )
    true_rotations = Rotation.from_matrix(np.concatenate([crop_rotations, FLIP_MATRIX @ crop_rotations @ FLIP_MATRIX]))
    return fit_pose_correction(alignments, true_rotations, np.tile(face_indices, 2), dataset.scheme)


def fit_pose_correction(
    alignments: np.ndarray, true_rotations: Rotation, face_indices: np.ndarray, scheme: Scheme
) -> np.ndarray:
    """Return the `Cascade.pose_correction` that maps uncorrected `alignments` [N] to `true_rotations` [N].

    Samples with the same value in `face_indices` [N] are in the same cross-validation fold. Its columns predict a
    rotation vector in radians. The errors before and after the correction are logged.
    """
    targets = (Rotation.from_matrix(alignments["rotation"]).inv() * true_rotations).as_rotvec()
    is_inlier = np.linalg.norm(targets, axis=1) < np.radians(MAX_LABEL_ERROR_DEG)
    features = alignments["pose_features"][is_inlier].astype(float)
    targets = targets[is_inlier]
    # The pupils' features are zeroed, since gaze must not change the head pose.
    features[:, 2 * scheme.landmark_count : 2 * len(scheme)] = 0
    direction_terms = np.column_stack([np.ones(len(alignments)), alignments["rotation"][:, 2]])[is_inlier]
    features = (direction_terms[..., None] * features[:, None]).reshape(len(features), -1)
    fold_masks = [face_indices[is_inlier] % FOLD_COUNT == fold for fold in range(FOLD_COUNT)]

    def compute_validation_error_deg(penalty: float) -> float:
        """Return the cross-validated mean absolute error with this ridge `penalty`."""
        residuals = [
            targets[mask] - features[mask] @ _fit_ridge(features[~mask], targets[~mask], penalty) for mask in fold_masks
        ]
        return float(np.degrees(np.abs(np.concatenate(residuals))).mean())

    best_penalty = min(RIDGE_PENALTIES, key=compute_validation_error_deg)
    log_message(
        f"pose: rigid {np.degrees(np.abs(targets)).mean():.2f} deg, "
        f"corrected {compute_validation_error_deg(best_penalty):.2f} (cross-validated)"
    )
    return _fit_ridge(features, targets, best_penalty).astype(np.float32)
