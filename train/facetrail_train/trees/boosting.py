"""Fits the trees of one stage by gradient boosting.

N is the number of samples, L of landmarks, P of points in the pattern, W of landmarks in a part, and B of internal
nodes in a tree. Each landmark has three targets: x, y and visibility.
"""

import numpy as np
from numpy import float32
from numpy.random import Generator

from facetrail_kernels.compilation import jit_cached
from facetrail_kernels.trees import Stage
from facetrail_train.recipe import TreeSettings

LEAF_PRIOR_WEIGHT = 20.0  # Regularizes each leaf as if it held this many more samples with a residual of zero.


@jit_cached
def _find_best_split(features: np.ndarray, targets: np.ndarray, candidate_count: int, rng: Generator) -> tuple:
    """Return the gain, two feature indices and threshold of the best of `candidate_count` random splits.

    A split thresholds the difference of two rows of `features` [P, n]. The rows of `targets` [3, n] are the samples'
    weights, and their weighted residuals in x and y. The gain is -1 if there are no samples.
    """
    feature_count, sample_count = features.shape
    best_split = (float32(-1), 0, 0, float32(0))
    weights, residual_x, residual_y = targets[0], targets[1], targets[2]
    total_weight, total_x, total_y = weights.sum(), residual_x.sum(), residual_y.sum()
    parent_score = (total_x**2 + total_y**2) / (total_weight + LEAF_PRIOR_WEIGHT)
    for _ in range(candidate_count if sample_count else 0):
        first_index = rng.integers(0, feature_count)
        second_index = rng.integers(0, feature_count)
        pivot_index = rng.integers(0, sample_count)
        first_feature, second_feature = features[first_index], features[second_index]
        threshold = float32(first_feature[pivot_index] - second_feature[pivot_index])
        right_weight, right_x, right_y = float32(0), float32(0), float32(0)
        for i in range(sample_count):
            # A mask instead of a branch, so that the loop is vectorized.
            right_mask = float32(first_feature[i] - second_feature[i] > threshold)
            right_weight = right_weight + right_mask * weights[i]
            right_x = right_x + right_mask * residual_x[i]
            right_y = right_y + right_mask * residual_y[i]
        right_score = (right_x * right_x + right_y * right_y) / (right_weight + LEAF_PRIOR_WEIGHT)
        left_squared_norm = (total_x - right_x) ** 2 + (total_y - right_y) ** 2
        score = right_score + left_squared_norm / (total_weight - right_weight + LEAF_PRIOR_WEIGHT)
        if score - parent_score > best_split[0]:
            best_split = (float32(score - parent_score), int(first_index), int(second_index), threshold)
    return best_split


@jit_cached
def _select_splits(
    features: np.ndarray,  # float32 [L * P, N]
    pattern_size: int,  # P
    candidate_landmarks: np.ndarray,  # [K, 2]: each landmark's index in the scheme, and its index in the part
    residuals: np.ndarray,  # float32 [N, 3 W]
    weights: np.ndarray,  # float32 [N, 3 W]
    sample_indices: np.ndarray,  # [n]: the samples on which splits are scored
    depth: int,
    candidate_count: int,
    rng: Generator,
) -> tuple:
    """Return the feature pair [B, 2] and threshold [B] of each internal node of one tree, in breadth-first order.

    A split compares two features of one of `candidate_landmarks`, and is scored on that landmark's residual.
    """
    feature_pairs = np.zeros((2**depth - 1, 2), np.int32)
    thresholds = np.zeros(2**depth - 1, float32)
    sample_nodes = np.zeros(len(sample_indices), np.int64)
    for node_index in range(len(thresholds)):
        node_sample_positions = np.flatnonzero(sample_nodes == node_index)
        node_sample_indices = sample_indices[node_sample_positions]
        best_gain = -1.0
        node_features = np.empty((pattern_size, len(node_sample_positions)), float32)
        node_targets = np.empty((3, len(node_sample_positions)), float32)
        for landmark_index, index_in_part in candidate_landmarks:
            for p in range(pattern_size):
                feature_row = features[landmark_index * pattern_size + p]
                for i, sample_index in enumerate(node_sample_indices):
                    node_features[p, i] = feature_row[np.uint32(sample_index)]
            for i, sample_index in enumerate(node_sample_indices):
                weight = weights[sample_index, 3 * index_in_part]
                node_targets[0, i] = weight
                node_targets[1, i] = weight * residuals[sample_index, 3 * index_in_part]
                node_targets[2, i] = weight * residuals[sample_index, 3 * index_in_part + 1]
            gain, first_index, second_index, threshold = _find_best_split(
                node_features, node_targets, max(1, candidate_count // len(candidate_landmarks)), rng
            )
            if gain > best_gain:
                best_gain = gain
                thresholds[node_index] = threshold
                feature_pairs[node_index, 0] = landmark_index * pattern_size + first_index
                feature_pairs[node_index, 1] = landmark_index * pattern_size + second_index
        differences = (
            features[feature_pairs[node_index, 0]][node_sample_indices]
            - features[feature_pairs[node_index, 1]][node_sample_indices]
        )
        sample_nodes[node_sample_positions] = np.where(
            differences > thresholds[node_index], 2 * node_index + 2, 2 * node_index + 1
        )
    return feature_pairs, thresholds


@jit_cached
def _fit_leaves(
    features: np.ndarray,  # float32 [L * P, N]
    feature_pairs: np.ndarray,  # [B, 2]
    thresholds: np.ndarray,  # [B]
    residuals: np.ndarray,  # float32 [N, 3 W]
    weights: np.ndarray,  # float32 [N, 3 W]
    sample_indices: np.ndarray,  # [n]: the samples that the leaves are fitted on
    shrinkage: float,
) -> np.ndarray:
    """Return the leaf values [B + 1, 3 W] of one tree, and subtract them from all `residuals` in place."""
    internal_node_count = len(thresholds)
    sample_nodes = np.zeros(len(residuals), np.uint32)
    while sample_nodes[0] < internal_node_count:
        for i in range(len(sample_nodes)):
            node = sample_nodes[i]
            difference = features[np.uint32(feature_pairs[node, 0]), i] - features[np.uint32(feature_pairs[node, 1]), i]
            # The comparison is added to the index, since a branch on it would be unpredictable.
            sample_nodes[i] = 2 * node + 1 + (difference > thresholds[node])
    residual_sums = np.zeros((internal_node_count + 1, residuals.shape[1]), float32)
    weight_sums = np.zeros((internal_node_count + 1, residuals.shape[1]), float32)
    for i in sample_indices:
        leaf = np.uint32(sample_nodes[i] - internal_node_count)
        sample = np.uint32(i)
        for k in range(residuals.shape[1]):
            residual_sums[leaf, k] += weights[sample, k] * residuals[sample, k]
            weight_sums[leaf, k] += weights[sample, k]
    leaves = float32(shrinkage) * residual_sums / (weight_sums + float32(LEAF_PRIOR_WEIGHT))
    for i in range(len(sample_nodes)):
        leaf = np.uint32(sample_nodes[i] - internal_node_count)
        for k in range(residuals.shape[1]):
            residuals[i, k] -= leaves[leaf, k]
    return leaves


def fit_stage(
    features: np.ndarray,  # float32 [L * P, N]
    pattern: np.ndarray,  # float32 [P, 2]
    residuals: np.ndarray,  # float32 [N, L, 3]
    weights: np.ndarray,  # float32 [N, L, 3]
    parts: list[list[int]],
    settings: TreeSettings,
    rng: Generator,
) -> Stage:
    """Return a stage with boosted trees for each of `parts`, and subtract its predictions from `residuals` in place.

    A part is a list of landmark indices. `features` are the inputs sampled at `pattern` around each landmark, and
    `weights` the loss weights of `residuals`.
    """
    sample_count = len(residuals)
    max_part_size = max(map(len, parts))
    trees_per_landmark = settings.trees_per_landmark if len(parts) > 1 else 1
    landmark_locations = np.zeros((residuals.shape[1], 2), np.int32)  # each landmark's part, and its index in that part
    part_offsets = [0]
    trees = []
    for part_index, part in enumerate(parts):
        landmark_locations[part] = [(part_index, index_in_part) for index_in_part in range(len(part))]
        part_residuals = np.ascontiguousarray(residuals[:, part]).reshape(sample_count, -1)
        part_weights = np.ascontiguousarray(weights[:, part]).reshape(sample_count, -1)
        tree_count = settings.trees_per_part or len(part) * trees_per_landmark
        landmarks_per_tree = min(len(part), settings.landmarks_per_tree)
        landmark_order = np.concatenate([rng.permutation(len(part)) for _ in range(tree_count)])
        for indices_in_part in landmark_order[: tree_count * landmarks_per_tree].reshape(
            tree_count, landmarks_per_tree
        ):
            subsample_size = max(1, round(sample_count * settings.subsample))
            sample_indices = np.sort(rng.choice(sample_count, subsample_size, replace=False))
            split_start = rng.integers(max(0, subsample_size - settings.split_samples) + 1)
            feature_pairs, thresholds = _select_splits(
                features,
                len(pattern),
                np.column_stack([np.take(part, indices_in_part), indices_in_part]),
                part_residuals,
                part_weights,
                sample_indices[split_start : split_start + settings.split_samples],
                settings.depth,
                settings.candidates,
                rng,
            )
            leaves = _fit_leaves(
                features, feature_pairs, thresholds, part_residuals, part_weights, sample_indices, settings.shrinkage
            )
            leaves = np.pad(leaves.reshape(len(leaves), -1, 3), ((0, 0), (0, max_part_size - len(part)), (0, 0)))
            trees.append((feature_pairs, thresholds, leaves))
        residuals[:, part] = part_residuals.reshape(sample_count, -1, 3)
        part_offsets.append(len(trees))
    feature_pairs, thresholds, leaves = map(np.stack, zip(*trees, strict=True))
    return Stage(pattern, feature_pairs, thresholds, np.array(part_offsets, np.int32), landmark_locations, leaves)
