"""The crop kernel agrees with OpenCV, and reads planes with any strides."""

import cv2
import numpy as np
import pytest

from facetrail_kernels.crop import crop_frames
from facetrail_kernels.frames import FrameBatch
from support.yuv_planes import BT601_TO_RGB, IDENTITY_TO_RGB, make_random_planes, upload_frames


def run_crop(device, frames, color_matrices, frame_indices, affines, height, width, is_luma_only=False):
    """Return the crops [N, height, width, channels] of `frames[frame_indices]` by `affines` [N, 2, 3], on the host."""
    batch = upload_frames(device, frames, color_matrices)[np.array(frame_indices, int)]
    return device.to_host(crop_frames(device, batch, affines, height, width, is_luma_only))


def make_similarity(step_px, angle_rad, x, y):
    """Return the affine matrix [2, 3] that scales by `step_px`, rotates by `angle_rad` and translates by (x, y)."""
    cos, sin = step_px * np.cos(angle_rad), step_px * np.sin(angle_rad)
    return np.array([[cos, -sin, x], [sin, cos, y]])


def make_resize_matrix(factor):
    """Return the matrix [3, 3] that maps an image's pixel centers to their positions after a resize by `factor`."""
    return np.array([[factor, 0, (factor - 1) / 2], [0, factor, (factor - 1) / 2], [0, 0, 1]])


def crop_with_opencv(planes, to_rgb, affine, height, width, tap_counts):
    """Return the reference crop [height, width, 3], with edge pixels replicated outside the frame.

    Each plane is warped to its item of `tap_counts` times the crop's size, and then downsampled by area.
    """
    yuv = []
    for plane, scale, tap_count in zip(planes, (1, 0.5, 0.5), tap_counts, strict=True):
        to_plane = make_resize_matrix(scale) @ np.vstack([affine, [0, 0, 1]]) @ make_resize_matrix(1 / tap_count)
        supersampled_plane = cv2.warpAffine(
            plane.astype(np.float32),
            to_plane[:2],
            (width * tap_count, height * tap_count),
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REPLICATE,
        )
        yuv.append(cv2.resize(supersampled_plane, (width, height), interpolation=cv2.INTER_AREA))
    return np.clip(np.dstack(yuv) @ to_rgb[:, :3].T + to_rgb[:, 3], 0, 255)


def compute_edge_distances_px(planes, affine, height, width):
    """Return the distance [height, width] of each crop pixel from the frame's nearest edge, negative outside it."""
    rows, columns = np.mgrid[:height, :width]
    positions = np.dstack([columns, rows, np.ones_like(rows)]) @ affine.T + 0.5
    return np.minimum(positions, np.array(planes[0].shape[::-1]) - positions).min(-1)


@pytest.mark.parametrize(
    ("step_px", "tap_counts"), [(0.4, (1, 1, 1)), (1.3, (1, 1, 1)), (2.5, (2, 1, 1)), (4, (3, 2, 2)), (7, (4, 3, 3))]
)
def test_crops_match_opencv(device, rng, step_px, tap_counts):
    # OpenCV rounds positions to 1 / 32 px, so the frames are blurred until that is negligible.
    frames = [
        [cv2.GaussianBlur(plane, (0, 0), 1.2) for plane in make_random_planes(rng, *frame_size_px)]
        for frame_size_px in ((97, 61), (40, 73))
    ]
    color_matrices = [BT601_TO_RGB, IDENTITY_TO_RGB]
    frame_indices = [1, 0, 0]
    affines = [
        make_similarity(step_px, 0.3, -3.2, -2.1),
        make_similarity(step_px, -0.5, 2.4, 20.7),
        make_similarity(step_px, 3, 99.3, 58.2),
    ]
    crops = run_crop(device, frames, color_matrices, frame_indices, affines, 19, 31)
    for actual, i, affine in zip(crops, frame_indices, affines, strict=True):
        expected = crop_with_opencv(frames[i], color_matrices[i], affine, 19, 31, tap_counts)
        edge_distances_px = compute_edge_distances_px(frames[i], affine, 19, 31)
        is_inside = edge_distances_px > 0.01
        assert is_inside.sum() > 30
        np.testing.assert_allclose(actual[is_inside], expected[is_inside], atol=1.5)
        assert not actual[edge_distances_px < -0.01].any()


@pytest.mark.parametrize(("width", "height"), [(1, 1), (1, 6), (5, 1), (2, 2), (33, 17)])
def test_an_unscaled_crop_has_the_exact_luma_and_a_black_border(device, rng, width, height):
    planes = make_random_planes(rng, width, height)
    crops = run_crop(device, [planes], [IDENTITY_TO_RGB], [0], [make_similarity(1, 0, -1, -1)], height + 2, width + 2)
    np.testing.assert_array_equal(crops[0, ..., 0], np.pad(planes[0], 1))


def test_an_empty_batch_gives_no_crops(device, rng):
    crops = run_crop(device, [make_random_planes(rng, 4, 4)], [BT601_TO_RGB], [], np.empty((0, 2, 3)), 8, 6)
    assert crops.shape == (0, 8, 6, 3)


@pytest.mark.parametrize(("step_px", "tap_count"), [(0.7, 1), (2.5, 1), (4, 2)])
def test_a_luma_crop_ignores_the_color_matrix(device, rng, step_px, tap_count):
    planes = make_random_planes(rng, 90, 80)
    affine = make_similarity(step_px, 0.2, 20, 5)
    [actual] = run_crop(device, [planes], [BT601_TO_RGB], [0], [affine], 12, 14, is_luma_only=True)
    expected = crop_with_opencv(planes, IDENTITY_TO_RGB, affine, 12, 14, (tap_count, 1, 1))[..., :1]
    np.testing.assert_allclose(actual, expected, atol=4)


def test_cuda_matches_the_cpu(cuda_device, cpu, rng):
    frames = [make_random_planes(rng, 131, 77), make_random_planes(rng, 64, 90)]
    frame_indices = rng.integers(0, 2, 12)
    affines = [
        make_similarity(step_px, rng.uniform(-1, 1), *rng.uniform(-5, 30, 2)) * [1, 0.7, 1]
        for step_px in np.geomspace(0.3, 15, 12)
    ]
    actual = run_crop(cuda_device, frames, [BT601_TO_RGB] * 2, frame_indices, affines, 24, 37)
    expected = run_crop(cpu, frames, [BT601_TO_RGB] * 2, frame_indices, affines, 24, 37)
    edge_distances_px = [
        compute_edge_distances_px(frames[i], affine, 24, 37) for i, affine in zip(frame_indices, affines, strict=True)
    ]
    differences = np.abs(actual.astype(int) - expected)[np.abs(edge_distances_px) > 1e-3]
    assert differences.max() <= 1
    assert differences.mean() < 0.01


@pytest.mark.parametrize(
    "slices", [np.s_[:, :], np.s_[::-1, ::-1], np.s_[::2, ::2]], ids=["padded", "reversed", "subsampled"]
)
def test_strided_planes_give_the_crop_of_their_contiguous_copies(device, rng, slices):
    def slice_planes(planes):
        """Return views of `planes` that form a frame of 41 x 33 pixels."""
        luma, u, v = (plane[slices] for plane in planes)
        return [luma[:33, :41], u[:17, :21], v[:17, :21]]

    full_planes = make_random_planes(rng, 90, 70)
    affines = [make_similarity(1.9, 0.4, 5, -9)]
    strided_batch = FrameBatch.from_planes(
        [slice_planes(map(device.to_device, full_planes))], [BT601_TO_RGB], device=device
    )
    expected = run_crop(device, [slice_planes(full_planes)], [BT601_TO_RGB], [0], affines, 30, 30)
    np.testing.assert_array_equal(device.to_host(crop_frames(device, strided_batch, affines, 30, 30)), expected)


def test_strides_express_nv12_and_a_rotation_by_90_degrees(device, rng):
    planes = make_random_planes(rng, 40, 30)
    affines = [make_similarity(1.2, 0.4, 5, -3)]
    luma = device.to_device(planes[0])
    interleaved_chroma = device.to_device(np.dstack(planes[1:]))
    rotated_views = [plane.T[:, ::-1] for plane in (luma, interleaved_chroma[..., 0], interleaved_chroma[..., 1])]
    strided_batch = FrameBatch.from_planes([rotated_views], [BT601_TO_RGB], device=device)
    expected = run_crop(device, [[np.rot90(plane, -1) for plane in planes]], [BT601_TO_RGB], [0], affines, 30, 30)
    np.testing.assert_array_equal(device.to_host(crop_frames(device, strided_batch, affines, 30, 30)), expected)
