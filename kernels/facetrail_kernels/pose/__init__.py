"""The rigid pose of a 3D face model: RANSAC with softPOSIT on heatmap peaks, and weighted POSIT on final landmarks.

Image coordinates are normalized by the crop's side, and the optical axis passes through the crop's center. A pose is
float32 [3, 4], the rotation and the translation in mm that map the face's coordinates to the camera's.
"""

import numpy as np

from facetrail_kernels.device import Array, Device, count_blocks
from facetrail_kernels.pose import cpu

# Limits RANSAC's subsets, because the CUDA kernel runs one thread of a block for each.
MAX_SUBSETS = 64
POSIT_THREADS_PER_BLOCK = 32


def fit_pose_ransac(device: Device, peaks: Array, face_mm: Array, subsets: Array) -> tuple[Array, Array]:
    """Fit a pose to each subset of landmarks, and select the one that the peaks of all landmarks support best.

    Args:
        peaks: float32 [N, L, P, 3], the x, y and height of P peaks of each landmark's heatmap.
        face_mm: float32 [L, 3], the 3D face model.
        subsets: int32 [Z, K], landmark indices padded with -1.

    Returns:
        The poses, float32 [N, 3, 4], and the projections of `face_mm` by them, float32 [N, L, 2].

    Raises:
        ValueError: If Z exceeds MAX_SUBSETS.
    """
    face_count, landmark_count, peak_count, _ = peaks.shape
    if len(subsets) > MAX_SUBSETS:
        raise ValueError(f"{len(subsets)} subsets exceed the limit of {MAX_SUBSETS}")
    poses = device.xp.empty((face_count, 3, 4), np.float32)
    projections = device.xp.empty((face_count, landmark_count, 2), np.float32)
    if device.is_cuda:
        sizes = map(np.int32, (landmark_count, peak_count, *subsets.shape))
        arguments = (peaks, face_mm, subsets, *sizes, poses, projections)
        device.launch_kernel("pose", "fit_pose_ransac", (face_count,), MAX_SUBSETS, *arguments)
    else:
        cpu.fit_pose_ransac(peaks, face_mm, subsets, poses, projections)
    return poses, projections


def fit_pose(device: Device, points: Array, weights: Array, face_mm: Array) -> tuple[Array, Array]:
    """Fit the 3D face model `face_mm` [L, 3] to `points` [N, L, 2] by POSIT with `weights` [N, L], all float32.

    Return the poses [N, 3, 4], and the projections of `face_mm` by them [N, L, 2].
    """
    face_count, landmark_count = weights.shape
    poses = device.xp.empty((face_count, 3, 4), np.float32)
    projections = device.xp.empty_like(points)
    if device.is_cuda:
        grid = (count_blocks(face_count, POSIT_THREADS_PER_BLOCK),)
        arguments = (points, weights, face_mm, np.int32(face_count), np.int32(landmark_count), poses, projections)
        device.launch_kernel("pose", "fit_pose", grid, POSIT_THREADS_PER_BLOCK, *arguments)
    else:
        cpu.fit_pose(points, weights, face_mm, poses, projections)
    return poses, projections
