"""The peak kernel for the CPU. Heatmaps are smoothed by [1, 2, 1] / 4 along each axis, with zero padding."""

import numpy as np
from numpy import float32 as f32
from numpy import uint32 as u32

from facetrail_kernels.compilation import jit_cached, jit_internal

# Limits the peaks that are returned for each heatmap.
PEAK_COUNT = 3
# A local maximum of a smoothed heatmap is a peak only if it exceeds this probability.
MIN_PEAK_HEIGHT = 1e-3
# The column of the height in a peak (x, y, height).
PEAK_HEIGHT = 2


@jit_cached
def find_peaks(heatmaps: np.ndarray, side: int, peaks: np.ndarray, centroids: np.ndarray) -> None:
    """Write the peaks and centroids of K flattened `heatmaps`, float32 [K, side * side], in normalized coordinates.

    `peaks` [K, PEAK_COUNT, 3] must be zeroed, and receives x, y and height, highest first. `centroids` is [K, 2].
    """
    cell_count = side * side
    cell_x, cell_y = (np.arange(cell_count) % side).astype(f32), (np.arange(cell_count) // side).astype(f32)
    left_mask, right_mask = (cell_x > 0).astype(f32), (cell_x < side - 1).astype(f32)
    # Shifted views of zero-padded buffers give each cell's neighbors at the cell's own index, so the loops vectorize.
    left_values = np.zeros(cell_count + 2, f32)
    center_values, right_values = left_values[1:], left_values[2:]
    upper_row_sums = np.zeros(cell_count + 2 * side, f32)
    row_sums, lower_row_sums = upper_row_sums[side:], upper_row_sums[2 * side :]
    smoothed = np.empty(cell_count, f32)

    for n in range(len(heatmaps)):
        heatmap = heatmaps[n]
        sum_x, sum_y = f32(0), f32(0)
        for i in range(cell_count):
            center_values[i] = heatmap[i]
            sum_x += heatmap[i] * cell_x[i]
            sum_y += heatmap[i] * cell_y[i]
        first_candidate_index, last_candidate_index = np.int32(cell_count), np.int32(-1)
        for i in range(cell_count):
            exceeds_min_height = heatmap[i] > f32(MIN_PEAK_HEIGHT)
            first_candidate_index = np.int32(
                min(first_candidate_index, np.int32(i) if exceeds_min_height else np.int32(cell_count))
            )
            last_candidate_index = np.int32(
                max(last_candidate_index, np.int32(i) if exceeds_min_height else np.int32(-1))
            )
        centroids[n, 0], centroids[n, 1] = (sum_x + 0.5) / side, (sum_y + 0.5) / side

        # A peak lies within one row of a candidate, a cell above MIN_PEAK_HEIGHT. Its neighbors need one more row,
        # and their smoothing another.
        start_row, end_row = int(first_candidate_index // side), int(last_candidate_index // side + 1)
        for i in range(u32(max(start_row - 3, 0) * side), u32(min(end_row + 3, side) * side)):
            row_sums[i] = left_values[i] * left_mask[i] + f32(2) * heatmap[i] + right_values[i] * right_mask[i]
        for i in range(u32(max(start_row - 2, 0) * side), u32(min(end_row + 2, side) * side)):
            smoothed[i] = (upper_row_sums[i] + f32(2) * row_sums[i] + lower_row_sums[i]) * f32(1 / 16)

        # Most cells are rejected by their horizontal neighbors, or by the lowest peak so far.
        for y in range(max(start_row - 1, 0), min(end_row + 1, side)):
            for x in range(side):
                cell_index = u32(y * side + x)
                value = smoothed[cell_index]
                if value <= f32(MIN_PEAK_HEIGHT) or (x > 0 and value <= smoothed[cell_index - u32(1)]):
                    continue
                if value > peaks[n, PEAK_COUNT - 1, PEAK_HEIGHT] and (
                    x == side - 1 or value >= smoothed[cell_index + u32(1)]
                ):
                    _insert_peak_if_maximum(smoothed, side, x, y, peaks[n])


@jit_internal
def _insert_peak_if_maximum(smoothed: np.ndarray, side: int, x: int, y: int, peaks: np.ndarray) -> None:
    """Insert cell (x, y) of `smoothed` [side * side] into the sorted `peaks` [PEAK_COUNT, 3] if it is a local maximum.

    Of equal neighbors, the first in row-major order is the maximum. The peak's position is the centroid of its 3 x 3
    neighborhood. The lowest of `peaks` is dropped, so the cell must be higher than that.
    """
    cell_index = y * side + x
    peak_height = smoothed[cell_index]
    total_weight, sum_x, sum_y = 0.0, 0.0, 0.0
    for neighbor_y in range(max(y - 1, 0), min(y + 2, side)):
        for neighbor_x in range(max(x - 1, 0), min(x + 2, side)):
            neighbor_index = neighbor_y * side + neighbor_x
            value = smoothed[neighbor_index]
            if value > peak_height or (value == peak_height and neighbor_index < cell_index):
                return
            total_weight += value
            sum_x += value * neighbor_x
            sum_y += value * neighbor_y
    rank = PEAK_COUNT - 1
    while rank > 0 and peaks[rank - 1, PEAK_HEIGHT] < peak_height:
        for k in range(3):
            peaks[rank, k] = peaks[rank - 1, k]
        rank -= 1
    peaks[rank, 0], peaks[rank, 1] = (sum_x / total_weight + 0.5) / side, (sum_y / total_weight + 0.5) / side
    peaks[rank, PEAK_HEIGHT] = peak_height
