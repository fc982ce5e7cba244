"""The geometry of ROIs: crop transforms, distances and nesting."""

import numpy as np
import pytest
from scipy import ndimage

from facetrail.core.matching import compute_roi_pair_distance
from facetrail.core.roi_geometry import (
    ROI_MARGIN_FACTOR,
    compute_crop_to_image,
    compute_enclosing_rois,
    compute_roi_distances,
    invert_affine,
    is_nested_roi,
    transform_points,
)
from facetrail.video.yuv import convert_rgb_to_yuv, make_frame_batch
from facetrail_kernels.crop import crop_frames
from facetrail_kernels.device import CPU


def test_enclosing_roi_centers_its_points_in_the_crop():
    rng = np.random.default_rng(0)
    points_px = rng.normal(300, 40, (20, 9, 2))
    rois = compute_enclosing_rois(points_px, rng.uniform(-3, 3, 20))
    crop_points_px = transform_points(invert_affine(compute_crop_to_image(rois, 128)), points_px)
    assert np.allclose(crop_points_px.min(1) + crop_points_px.max(1), 127)
    assert np.allclose(np.ptp(crop_points_px, axis=1).max(1), 128 / ROI_MARGIN_FACTOR)


@pytest.mark.parametrize("seed", range(20))
def test_crop_matrix_maps_a_cropped_blob_to_its_image_position(seed):
    """For any ROI and pixel aspect ratio, the crop kernel and the matrix agree to a fraction of a pixel."""
    rng = np.random.default_rng(seed)
    pixel_aspect = rng.uniform(0.5, 2)
    blob_center_px = rng.uniform(80, 120, 2)
    y, x = np.indices((200, 200))
    gray = 250 * np.exp(-((x - blob_center_px[0]) ** 2 + (y - blob_center_px[1]) ** 2) / 18)
    frames = make_frame_batch([convert_rgb_to_yuv(np.dstack([gray.round().astype(np.uint8)] * 3))], pixel_aspect)
    expected_px = (blob_center_px + 0.5) * [pixel_aspect, 1] - 0.5  # in square pixels
    roi = [*expected_px + rng.uniform(-10, 10, 2), rng.uniform(80, 200), rng.uniform(-np.pi, np.pi)]
    matrices = compute_crop_to_image(np.array([roi]), 96)
    centroid_px = ndimage.center_of_mass(crop_frames(CPU, frames, matrices, 96, 96)[0, ..., 1])[::-1]
    assert transform_points(matrices[0], np.array([centroid_px]))[0] == pytest.approx(expected_px, abs=0.1)


def test_compiled_and_broadcast_distances_match_known_values():
    roi = np.array([100.0, 100, 100, 0])
    other_rois = np.array([[100.0, 100, 100, 3], [130, 140, 100, 0], [100, 100, 200, 0], [100, 184, 420, 0]])
    expected_distances = pytest.approx([0, 50 / 100, 35 / 200, 140 / 420])
    assert compute_roi_distances(other_rois, roi) == expected_distances
    assert [compute_roi_pair_distance(other_roi, roi) for other_roi in other_rois] == expected_distances
    assert compute_roi_distances(other_rois[:, None], np.array([roi, roi]))[:, 1] == expected_distances


def test_roi_is_nested_only_if_small_and_centered_on_the_face():
    face_roi = np.array([100.0, 100, 200, 0])
    other_rois = np.array([[150, 110, 80, 0], [200, 100, 80, 0], [110, 100, 160, 0], face_roi])
    assert is_nested_roi(other_rois, face_roi).tolist() == [True, False, False, False]
