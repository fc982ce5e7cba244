"""The trees' initial shapes: the parameters of the rigid alignment, the blend, and noisy shapes for training."""

import numpy as np
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from facetrail.align.cascade import compute_blend_features
from facetrail.core.schemes import Scheme
from facetrail_kernels.device import CPU
from facetrail_kernels.peaks import MAX_HEATMAP_SIDE
from facetrail_kernels.pose.cpu import FOCAL_LENGTH_NORMALIZED
from facetrail_train.trees.samples import TreeSamples

BLEND_PENALTY = 0.02  # The ridge penalty of the blend.
BLEND_ROBUST_THRESHOLD = 0.007  # The blend's loss is linear above this error, normalized by the crop's side.
PEAK_FINDER_VARIANCE_CELLS = 0.5  # The variance of the peak finder's own filter, [1, 2, 1] / 4.


def make_ransac_subsets(scheme: Scheme, max_subset_count: int, rng: Generator) -> np.ndarray:
    """Return Z <= `max_subset_count` unique subsets of the K landmark indices `scheme.distinct`, as int32 [Z, K].

    Each row is one subset, padded with -1. The first has all K indices. The next ones each omit one part of the scheme,
    which a hand may occlude. The remaining ones are random, of size max(6, K // 2) but at most K. Subsets of fewer than
    4 indices are dropped.
    """
    landmark_indices = scheme.distinct
    subsets = [landmark_indices] + [[i for i in landmark_indices if i not in part] for part in scheme.parts.values()]
    subsets += [
        sorted(rng.permutation(landmark_indices)[: max(6, len(landmark_indices) // 2)].tolist())
        for _ in range(2 * max_subset_count)
    ]
    unique_subsets = [subset for subset in dict.fromkeys(map(tuple, subsets)) if len(subset) >= 4][:max_subset_count]
    return np.array([[*subset, *[-1] * (len(landmark_indices) - len(subset))] for subset in unique_subsets], np.int32)


def make_smoothing_matrix(cell_count: int, sigma_cells: float) -> np.ndarray | None:
    """Return the matrix [M, cell_count] that smooths and downsamples one axis of a heatmap.

    M is min(`cell_count`, `MAX_HEATMAP_SIDE`). Combined with the peak finder's own filter, it is a Gaussian of
    `sigma_cells`. Returns None if `sigma_cells` is 0 and M equals `cell_count`.
    """
    if not sigma_cells and cell_count <= MAX_HEATMAP_SIDE:
        return None
    output_cell_count = min(cell_count, MAX_HEATMAP_SIDE)
    stride = cell_count / output_cell_count
    variance = max(sigma_cells**2 - PEAK_FINDER_VARIANCE_CELLS * stride**2, stride**2 / 4)
    offsets_cells = (np.arange(output_cell_count)[:, None] + 0.5) * stride - np.arange(cell_count) - 0.5
    weights = np.exp(-0.5 * offsets_cells**2 / variance)
    return np.where(weights > 1e-6, weights / weights.sum(0), 0).astype(np.float32)


def fit_blend(samples: TreeSamples) -> np.ndarray:
    """Return `Cascade.blend`, float32 [4 L + 1, 2 L]: the coefficients of a robust ridge regression.

    It maps `compute_blend_features` of `samples` to the x and y offsets from each heatmap mean to the true point.
    """
    features = compute_blend_features(CPU, samples.heatmap_means, samples.rigid_points, samples.visibility)
    residuals = samples.true_shapes[..., :2] - samples.heatmap_means
    sample_weights = samples.weights[..., 0] / np.hypot(1, np.linalg.norm(residuals, axis=2) / BLEND_ROBUST_THRESHOLD)
    penalty_matrix = BLEND_PENALTY * np.eye(features.shape[1])
    coefficient_blocks = []
    for landmark_index in range(residuals.shape[1]):
        sqrt_weights = np.sqrt(sample_weights[:, landmark_index, None])
        design_matrix = features * sqrt_weights
        coefficient_blocks.append(
            np.linalg.solve(
                design_matrix.T @ design_matrix + penalty_matrix,
                design_matrix.T @ (residuals[:, landmark_index] * sqrt_weights),
            )
        )
    return np.hstack(coefficient_blocks).astype(np.float32)


def project_with_pose_noise(
    face_mm: np.ndarray, poses: np.ndarray, noise_deg: tuple[float, ...], rng: Generator
) -> np.ndarray:
    """Return the projections [N, L, 2] of `face_mm` [L, 3] at `poses` [N, 3, 4], normalized by the crop's side.

    Each pose gets a further random rotation, uniform up to the pitch, yaw and roll of `noise_deg`. A pose is a rotation
    matrix, followed by a column with the translation in millimeters.
    """
    noise_rotations = Rotation.from_euler(
        "XYZ", rng.uniform(-1, 1, (len(poses), 3)) * noise_deg, degrees=True
    ).as_matrix()
    camera_points_mm = face_mm @ (noise_rotations @ poses[..., :3]).mT + poses[:, None, :, 3]
    return 0.5 + FOCAL_LENGTH_NORMALIZED * camera_points_mm[..., :2] / camera_points_mm[..., 2:].clip(1)


def perturb_landmarks(points: np.ndarray, rng: Generator) -> np.ndarray:
    """Return normalized `points` [N, L, 2] with a small random affine transform per face, and noise per point."""
    face_count = len(points)
    affine_offsets = (points - 0.5) @ rng.normal(0, 0.025, (face_count, 2, 2)) + rng.normal(0, 0.01, (face_count, 1, 2))
    return points + affine_offsets + rng.normal(0, 0.004, points.shape)
