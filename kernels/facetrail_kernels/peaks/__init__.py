"""The highest peaks of each smoothed heatmap, and the heatmap's centroid."""

import numpy as np

from facetrail_kernels.device import Array, Device
from facetrail_kernels.peaks import cpu
from facetrail_kernels.peaks.cpu import PEAK_COUNT

# Limits a heatmap's side in cells, because the CUDA kernel keeps a heatmap in shared memory.
MAX_HEATMAP_SIDE = 64
THREADS_PER_BLOCK = 128  # must equal the constant in op.cu


def find_peaks(device: Device, heatmaps: Array) -> tuple[Array, Array]:
    """Return the peaks and centroids of `heatmaps`, float32 [N, L, M, M], each of which sums to 1.

    The peaks are float32 [N, L, PEAK_COUNT, 3]: x, y and height, highest first, padded with zeros. The centroids are
    float32 [N, L, 2]. Coordinates are normalized by the crop's side. Raise ValueError if M exceeds MAX_HEATMAP_SIDE.
    """
    face_count, landmark_count, heatmap_side, _ = heatmaps.shape
    if heatmap_side > MAX_HEATMAP_SIDE:
        raise ValueError(f"heatmaps with a side of {heatmap_side} cells exceed the limit of {MAX_HEATMAP_SIDE}")
    peaks = device.xp.zeros((face_count, landmark_count, PEAK_COUNT, 3), np.float32)
    centroids = device.xp.empty((face_count, landmark_count, 2), np.float32)
    if device.is_cuda:
        grid = (face_count * landmark_count,)
        device.launch_kernel(
            "peaks", "find_peaks", grid, THREADS_PER_BLOCK, heatmaps, np.int32(heatmap_side), peaks, centroids
        )
    else:
        flat_heatmaps = heatmaps.reshape(-1, heatmap_side * heatmap_side)
        cpu.find_peaks(flat_heatmaps, heatmap_side, peaks.reshape(-1, PEAK_COUNT, 3), centroids.reshape(-1, 2))
    return peaks, centroids
