"""The tree kernel agrees with a plain Python traversal of the trees."""

import math

import numpy as np
import pytest
from scipy import ndimage

from facetrail_kernels import MAX_LANDMARKS
from facetrail_kernels.trees import Stage, apply_stage

PATTERN_SIZE = 43


def run_stage(device, feature_maps, shapes, stage):
    """Return the shapes [N, L, 3] that `apply_stage` computes on `device`, on the host."""
    device_stage = Stage(*map(device.to_device, stage))
    return device.to_host(apply_stage(device, device.to_device(feature_maps), device.to_device(shapes), device_stage))


def make_random_inputs(rng, face_count, landmark_count, side, tree_depth, tree_counts, channel_count=None):
    """Return random feature maps, shapes and a stage that has `tree_counts[p]` trees for part p.

    The parts interleave the landmarks, and some samples lie outside the maps. By default each landmark has its own map.
    """
    tree_count = sum(tree_counts)
    split_count = 2**tree_depth - 1
    part_count = len(tree_counts)
    max_part_size = math.ceil(landmark_count / part_count)
    permutation = rng.permutation(landmark_count)
    stage = Stage(
        pattern=rng.normal(0, 0.2, (PATTERN_SIZE, 2)).astype(np.float32),
        compared=rng.integers(0, landmark_count * PATTERN_SIZE, (tree_count, split_count, 2), np.int32),
        threshold=rng.normal(0, 0.2, (tree_count, split_count)).astype(np.float32),
        part_start=np.cumsum([0, *tree_counts], dtype=np.int32),
        part_of=np.stack([permutation % part_count, permutation // part_count], 1).astype(np.int32),
        leaves=rng.normal(0, 0.01, (tree_count, split_count + 1, max_part_size, 3)).astype(np.float32),
    )
    feature_maps = rng.random((face_count, channel_count or landmark_count, side, side), np.float32)
    shapes = rng.random((face_count, landmark_count, 3), np.float32)
    return feature_maps, shapes, stage


def sample_pattern_with_scipy(feature_maps, shape, pattern):
    """Return the reference samples [L, P] of one face's `feature_maps` [L or 1, M, M] around `shape` [L, 3]."""
    feature_maps = np.broadcast_to(feature_maps, (len(shape), *feature_maps.shape[1:]))
    positions = (shape[:, None, :2] + pattern) * feature_maps.shape[-1] - 0.5
    samples = [
        ndimage.map_coordinates(feature_map, landmark_positions.T[::-1], order=1, mode="nearest")
        for feature_map, landmark_positions in zip(feature_maps, positions, strict=True)
    ]
    return np.sqrt(samples)


def apply_stage_in_python(feature_maps, shapes, stage):
    """Return the reference shapes [N, L, 3], and a mask [N, L] of the landmarks whose result is stable.

    A landmark is unstable if one of its trees compared a difference that is within rounding error of the threshold.
    """
    updated_shapes = shapes.astype(float)
    is_stable = np.ones(shapes.shape[:2], bool)
    split_count = stage.threshold.shape[1]
    for n, shape in enumerate(shapes):
        samples = sample_pattern_with_scipy(feature_maps[n], shape, stage.pattern)
        for part_index in range(len(stage.part_start) - 1):
            is_in_part = stage.part_of[:, 0] == part_index
            for tree in range(stage.part_start[part_index], stage.part_start[part_index + 1]):
                node = 0
                while node < split_count:
                    first_sample, second_sample = samples.flat[stage.compared[tree, node]]
                    margin = first_sample - second_sample - stage.threshold[tree, node]
                    is_stable[n, is_in_part] &= abs(margin) > 1e-5
                    node = 2 * node + (2 if margin > 0 else 1)
                updated_shapes[n, is_in_part] += stage.leaves[tree, node - split_count, stage.part_of[is_in_part, 1]]
    return updated_shapes, is_stable


@pytest.mark.parametrize(
    ("landmark_count", "side", "tree_depth", "tree_counts"),
    [(1, 2, 1, [1]), (68, 32, 4, [40]), (29, 17, 3, [100, 0, 170, 30]), (MAX_LANDMARKS, 8, 2, [5, 6, 7])],
)
@pytest.mark.parametrize("channel_count", [None, 1], ids=["heatmaps", "gray"])
def test_shapes_match_a_python_traversal(device, rng, landmark_count, side, tree_depth, tree_counts, channel_count):
    inputs = make_random_inputs(rng, 3, landmark_count, side, tree_depth, tree_counts, channel_count)
    expected, is_stable = apply_stage_in_python(*inputs)
    assert is_stable.mean() > 0.6
    np.testing.assert_allclose(run_stage(device, *inputs)[is_stable], expected[is_stable], atol=1e-5)


def test_a_difference_equal_to_the_threshold_selects_the_left_child(device, rng):
    feature_maps, shapes, stage = make_random_inputs(rng, 1, 1, 4, 2, [1])
    updated_shapes = run_stage(device, feature_maps * 0, shapes, stage._replace(threshold=stage.threshold * 0))
    np.testing.assert_allclose(updated_shapes[0], shapes[0] + stage.leaves[0, 0], atol=1e-6)


def test_an_empty_batch_gives_no_shapes(device, rng):
    assert run_stage(device, *make_random_inputs(rng, 0, 5, 8, 2, [3])).shape == (0, 5, 3)


def test_too_many_landmarks_are_rejected(device, rng):
    with pytest.raises(ValueError, match=f"{MAX_LANDMARKS + 1} landmarks"):
        run_stage(device, *make_random_inputs(rng, 1, MAX_LANDMARKS + 1, 2, 1, [1]))


def test_cuda_matches_the_cpu(cuda_device, cpu, rng):
    inputs = make_random_inputs(rng, 4, 98, 24, 4, [30] * 10)
    _, is_stable = apply_stage_in_python(*inputs)
    assert is_stable.mean() > 0.6
    actual, expected = run_stage(cuda_device, *inputs), run_stage(cpu, *inputs)
    np.testing.assert_allclose(actual[is_stable], expected[is_stable], atol=1e-6)
