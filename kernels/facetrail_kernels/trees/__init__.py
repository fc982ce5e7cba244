"""One stage of regression trees, whose features are differences of heatmap values or of gray pixels."""

from typing import NamedTuple

import numpy as np

from facetrail_kernels import MAX_LANDMARKS, check_landmark_count
from facetrail_kernels.device import Array, Device
from facetrail_kernels.trees import cpu


class Stage(NamedTuple):
    """T complete binary trees, each with B split nodes. The field names are keys in stored models.

    Node b continues at 2b + 2 if the difference of its two samples exceeds its threshold, and otherwise at 2b + 1.
    Each tree updates the landmarks of one face part, which has at most W of them. Coordinates are normalized.
    """

    pattern: Array  # float32 [P, 2]: the offsets that are sampled around every landmark
    compared: Array  # int32 [T, B, 2]: a node's two sample indices, each landmark index * P + pattern index
    threshold: Array  # float32 [T, B]
    part_start: Array  # int32 [parts + 1]: part p has the trees from part_start[p] up to part_start[p + 1]
    part_of: Array  # int32 [L, 2]: each landmark's part, and its index within that part
    leaves: Array  # float32 [T, B + 1, W, 3]: increments of x, y and visibility


def apply_stage(device: Device, feature_maps: Array, shapes: Array, stage: Stage) -> Array:
    """Return `shapes` plus the increments of all trees of `stage`, each of which samples around the input shapes.

    Args:
        feature_maps: float32 [N, L, M, M] with a heatmap for each landmark, or [N, 1, M, M] with one image for all.
        shapes: float32 [N, L, 3], the normalized x and y and the visibility of each landmark. It is not modified.

    Raises:
        ValueError: If L exceeds MAX_LANDMARKS.
    """
    face_count, landmark_count, _ = shapes.shape
    check_landmark_count(landmark_count)
    updated_shapes = device.xp.empty_like(shapes)
    if device.is_cuda:
        channel_count, side = feature_maps.shape[1:3]
        pattern_size = len(stage.pattern)
        tree_count, split_count = stage.threshold.shape
        max_part_size = stage.leaves.shape[2]
        samples = device.xp.empty((face_count, landmark_count * pattern_size), np.float32)
        leaf_indices = device.xp.empty((face_count, tree_count), np.int32)
        sizes = (landmark_count, channel_count, side, pattern_size, tree_count, split_count, max_part_size)
        arguments = (feature_maps, shapes, *stage, *map(np.int32, sizes), samples, leaf_indices, updated_shapes)
        device.launch_kernel("trees", "apply_stage", (face_count,), MAX_LANDMARKS, *arguments)
    else:
        cpu.apply_stage(feature_maps, shapes, *stage, updated_shapes)
    return updated_shapes
