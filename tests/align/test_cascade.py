"""A cascade's initial shapes, gray images and storage."""

from dataclasses import replace

import numpy as np
import pytest

from facetrail.align.cascade import Cascade, compute_gray_levels
from facetrail_kernels.device import CPU
from facetrail_kernels.trees import Stage

LANDMARK_COUNT = 5


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def cascade(rng):
    """Return a cascade without RANSAC, a blend or trees."""
    face_mm = rng.normal(0, 40, (LANDMARK_COUNT, 3)).astype(np.float32)
    return Cascade(face_mm, np.empty((0, 4), np.int32), rng.random((2 * LANDMARK_COUNT + 10, 3), np.float32))


def make_constant_stage(increment):
    """Return a stage of one tree that adds `increment` to the x, y and visibility of every landmark."""
    return Stage(
        pattern=np.zeros((1, 2), np.float32),
        compared=np.zeros((1, 1, 2), np.int32),
        threshold=np.zeros((1, 1), np.float32),
        part_start=np.array([0, 1], np.int32),
        part_of=np.array([[0, i] for i in range(LANDMARK_COUNT)], np.int32),
        leaves=np.full((1, 2, LANDMARK_COUNT, 3), increment, np.float32),
    )


def test_the_initial_shape_is_the_mean_shape_or_the_blend_or_the_rigid_projection(cascade, rng):
    centroids, rigid_points = rng.random((2, 3, LANDMARK_COUNT, 2), np.float32)
    visibility = rng.random((3, LANDMARK_COUNT), np.float32)

    def assert_initial_points(expected_points):
        shapes = cascade.initialize_shapes(CPU, centroids, rigid_points, visibility)
        np.testing.assert_allclose(shapes, np.dstack([expected_points, visibility]), atol=1e-6)

    assert_initial_points(rigid_points)
    # This blend selects the features that move each landmark towards the rigid face in proportion to its occlusion.
    cascade.blend = np.eye(4 * LANDMARK_COUNT + 1, 2 * LANDMARK_COUNT, -2 * LANDMARK_COUNT, np.float32)
    assert_initial_points(visibility[..., None] * centroids + (1 - visibility[..., None]) * rigid_points)
    cascade.mean_shape = rng.random((LANDMARK_COUNT, 2), np.float32)
    assert_initial_points(np.tile(cascade.mean_shape, (3, 1, 1)))


def test_all_stages_are_applied_and_the_centroid_baseline_has_none(cascade):
    cells = np.arange(LANDMARK_COUNT) + 1
    heatmaps = np.zeros((1, LANDMARK_COUNT, 8, 8), np.float32)
    heatmaps[0, np.arange(LANDMARK_COUNT), 2, cells] = 1
    inputs = np.zeros((1, 16, 16, 3), np.uint8), heatmaps, np.full((1, LANDMARK_COUNT), 0.5, np.float32)
    cascade.mean_shape = np.full((LANDMARK_COUNT, 2), 0.5, np.float32)
    cascade.map_stages = [make_constant_stage(0.01), make_constant_stage(0.02)]
    cascade.grey_stages = [make_constant_stage(0.04)]

    shapes, peak_heights = cascade.predict_shapes(CPU, *inputs)
    np.testing.assert_allclose(shapes, 0.57, atol=1e-6)
    np.testing.assert_allclose(peak_heights, 0.25)
    baseline_shapes, _ = cascade.make_centroid_baseline().predict_shapes(CPU, *inputs)
    np.testing.assert_allclose(baseline_shapes[0], [[(cell + 0.5) / 8, 2.5 / 8, 0.5] for cell in cells])


def test_gray_levels_are_the_green_channel_relative_to_the_crops_center(rng):
    crops = rng.integers(0, 256, (1, 8, 8, 3), np.uint8)
    crops[0, 2:6, 2:6, 1] = 195
    np.testing.assert_allclose(compute_gray_levels(CPU, crops), crops[:, None, ..., 1] / 200, rtol=1e-6)


def test_a_saved_cascade_loads_with_its_stages_in_order_and_in_half_precision(cascade, tmp_path):
    increments = np.linspace(0.01, 0.2, 12)
    original_cascade = replace(cascade, grey_stages=[make_constant_stage(increment) for increment in increments])
    original_cascade.save(tmp_path / "cascade.safetensors")
    loaded_cascade = Cascade.load(tmp_path / "cascade.safetensors", CPU)
    np.testing.assert_array_equal(loaded_cascade.face_mm, original_cascade.face_mm, strict=True)
    np.testing.assert_array_equal(loaded_cascade.pose_correction, original_cascade.pose_correction, strict=True)
    assert loaded_cascade.blend is None
    assert loaded_cascade.map_stages == []
    loaded_increments = np.array([stage.leaves.max() for stage in loaded_cascade.grey_stages])
    np.testing.assert_array_equal(loaded_increments, increments.astype(np.float16).astype(np.float32), strict=True)
