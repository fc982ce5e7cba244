"""Feature sampling and tree traversal for the CPU. Indices are unsigned, so that Numba omits its wraparound checks."""

import numpy as np
from numpy import float32 as f32
from numpy import uint32 as u32

from facetrail_kernels.compilation import jit_cached


@jit_cached
def sample_pattern(feature_maps: np.ndarray, shape: np.ndarray, pattern: np.ndarray, samples: np.ndarray) -> None:
    """Fill `samples` [L * P] with one face's features, at the offsets `pattern` [P, 2] from each landmark.

    A sample is the square root of a bilinear interpolation, which makes narrow and broad heatmaps comparable. Edge
    values are replicated. The work is split into three loops, of which only the second does not vectorize.

    Args:
        feature_maps: float32 [L, M, M] with a heatmap for each landmark, or [1, M, M] with one image for all.
        shape: [L, 3], whose first two columns are the landmarks' normalized x and y.
    """
    side = feature_maps.shape[1]
    pattern_size = len(pattern)
    sample_count = len(samples)
    flat_maps = feature_maps.reshape(-1)
    max_coordinate = f32(side - 1)
    max_corner_coordinate = f32(side - 2)
    offset_x, offset_y = pattern[:, 0] * f32(side) - f32(0.5), pattern[:, 1] * f32(side) - f32(0.5)
    corner_indices = np.empty(sample_count, u32)
    fraction_x, fraction_y = np.empty(sample_count, f32), np.empty(sample_count, f32)
    for i in range(len(shape)):
        landmark_x, landmark_y = shape[i, 0] * f32(side), shape[i, 1] * f32(side)
        first_row = min(i, len(feature_maps) - 1) * side
        for j in range(pattern_size):
            x = min(max(landmark_x + offset_x[j], f32(0)), max_coordinate)
            y = min(max(landmark_y + offset_y[j], f32(0)), max_coordinate)
            left_column, top_row = min(np.floor(x), max_corner_coordinate), min(np.floor(y), max_corner_coordinate)
            sample_index = u32(i * pattern_size + j)
            fraction_x[sample_index], fraction_y[sample_index] = x - left_column, y - top_row
            corner_indices[sample_index] = (np.int32(first_row) + np.int32(top_row)) * np.int32(side) + np.int32(
                left_column
            )
    for k in range(sample_count):
        corner_index = corner_indices[k]
        top_left, top_right = flat_maps[corner_index], flat_maps[corner_index + u32(1)]
        bottom_left, bottom_right = flat_maps[corner_index + u32(side)], flat_maps[corner_index + u32(side + 1)]
        top_value = top_left + (top_right - top_left) * fraction_x[k]
        bottom_value = bottom_left + (bottom_right - bottom_left) * fraction_x[k]
        samples[k] = top_value + (bottom_value - top_value) * fraction_y[k]
    for k in range(sample_count):
        samples[k] = np.sqrt(max(samples[k], f32(0)))


@jit_cached
def apply_stage(
    feature_maps: np.ndarray,
    shapes: np.ndarray,
    pattern: np.ndarray,
    sample_pairs: np.ndarray,
    thresholds: np.ndarray,
    part_starts: np.ndarray,
    landmark_parts: np.ndarray,
    leaves: np.ndarray,
    updated_shapes: np.ndarray,
) -> None:
    """Write `shapes` [N, L, 3] plus the increments of one stage's trees to `updated_shapes` [N, L, 3].

    `feature_maps` is float32 [N, L or 1, M, M]. The arguments from `pattern` to `leaves` are the fields of a `Stage`.
    """
    tree_count, split_count = thresholds.shape
    part_count = len(part_starts) - 1
    flat_leaves = leaves.reshape(tree_count, split_count + 1, -1)
    increments = np.empty((part_count, flat_leaves.shape[2]), f32)
    samples = np.empty(len(landmark_parts) * len(pattern), f32)
    node_indices = np.empty(tree_count, u32)
    values_per_part = 3 * np.bincount(landmark_parts[:, 0], minlength=part_count)
    for n in range(len(feature_maps)):
        sample_pattern(feature_maps[n], shapes[n], pattern, samples)
        # All trees descend one level at a time, so that the processor overlaps the reads of different trees.
        node_indices[:] = 0
        while node_indices[0] < split_count:
            for tree_index in range(tree_count):
                node_index = node_indices[tree_index]
                difference = (
                    samples[u32(sample_pairs[tree_index, node_index, 0])]
                    - samples[u32(sample_pairs[tree_index, node_index, 1])]
                )
                child_offset = 2 if difference > thresholds[tree_index, node_index] else 1
                node_indices[tree_index] = 2 * node_index + child_offset
        increments[:] = 0
        for part_index in range(part_count):
            for tree_index in range(part_starts[part_index], part_starts[part_index + 1]):
                leaf_index = u32(node_indices[tree_index] - split_count)
                for k in range(values_per_part[part_index]):
                    increments[part_index, k] += flat_leaves[u32(tree_index), leaf_index, k]
        for landmark_index in range(len(landmark_parts)):
            for k in range(3):
                increment = increments[landmark_parts[landmark_index, 0], 3 * landmark_parts[landmark_index, 1] + k]
                updated_shapes[n, landmark_index, k] = shapes[n, landmark_index, k] + increment
