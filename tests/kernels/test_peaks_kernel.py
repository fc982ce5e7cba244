"""The peak kernel agrees with SciPy, and breaks ties deterministically."""

import numpy as np
import pytest
from scipy import ndimage

from facetrail_kernels.peaks import MAX_HEATMAP_SIDE, find_peaks
from facetrail_kernels.peaks.cpu import MIN_PEAK_HEIGHT, PEAK_COUNT


def run_find_peaks(device, heatmaps):
    """Return the peaks and centroids of `heatmaps` [N, L, M, M], on the host."""
    return [device.to_host(output) for output in find_peaks(device, device.to_device(heatmaps, np.float32))]


def make_random_heatmaps(rng, face_count, landmark_count, side):
    """Return heatmaps [N, L, side, side] of log-normal noise, each of which has its own variance and sums to 1."""
    noise = rng.normal(size=(face_count, landmark_count, side, side))
    heatmaps = np.exp(noise * rng.uniform(1, 8, (face_count, landmark_count, 1, 1)))
    return heatmaps / heatmaps.sum((2, 3), keepdims=True)


def find_peaks_with_scipy(heatmap):
    """Return the reference peaks [PEAK_COUNT, 3] of one `heatmap` [M, M]."""
    side = len(heatmap)
    smoothed_heatmap = ndimage.convolve(heatmap, np.outer([1, 2, 1], [1, 2, 1]) / 16, mode="constant")
    is_maximum = smoothed_heatmap == ndimage.maximum_filter(smoothed_heatmap, 3, mode="constant")
    maxima = np.argwhere(is_maximum & (smoothed_heatmap > MIN_PEAK_HEIGHT))
    peaks = np.zeros((PEAK_COUNT, 3))
    for rank, (y, x) in enumerate(sorted(maxima, key=lambda cell: -smoothed_heatmap[tuple(cell)])[:PEAK_COUNT]):
        offset_y, offset_x = ndimage.center_of_mass(np.pad(smoothed_heatmap, 1)[y : y + 3, x : x + 3])
        peaks[rank] = (x + offset_x - 0.5) / side, (y + offset_y - 0.5) / side, smoothed_heatmap[y, x]
    return peaks


@pytest.mark.parametrize(("landmark_count", "side"), [(5, 3), (21, 17), (68, 32), (7, MAX_HEATMAP_SIDE)])
def test_peaks_and_centroids_match_scipy(device, rng, landmark_count, side):
    heatmaps = make_random_heatmaps(rng, 2, landmark_count, side)
    peaks, centroids = run_find_peaks(device, heatmaps)
    expected_peaks = [[find_peaks_with_scipy(heatmap) for heatmap in face] for face in heatmaps]
    np.testing.assert_allclose(peaks, expected_peaks, atol=1e-5)
    centroid_cells = np.array([[ndimage.center_of_mass(heatmap)[::-1] for heatmap in face] for face in heatmaps])
    np.testing.assert_allclose(centroids, (centroid_cells + 0.5) / side, atol=1e-5)


def test_equal_peaks_are_ranked_in_row_major_order(device):
    heatmaps = np.zeros((1, 1, 32, 32))
    heatmaps[0, 0, [2, 5, 8, 20], [30, 9, 1, 2]] = 0.25
    peaks, _ = run_find_peaks(device, heatmaps)
    np.testing.assert_allclose(peaks[0, 0, :, :2] * 32 - 0.5, [[30, 2], [9, 5], [1, 8]], atol=1e-5)


def test_a_plateau_is_one_peak(device):
    heatmaps = np.zeros((1, 1, 16, 16))
    heatmaps[0, 0, 7:9, 3:5] = 0.25
    peaks, _ = run_find_peaks(device, heatmaps)
    np.testing.assert_array_equal(peaks[0, 0, :, 2], [9 / 64, 0, 0])


def test_a_uniform_heatmap_has_no_peak(device):
    peaks, centroids = run_find_peaks(device, np.full((1, 1, 64, 64), 1 / 64**2))
    assert not peaks.any()
    np.testing.assert_allclose(centroids, 0.5, atol=1e-5)


def test_an_empty_batch_gives_empty_outputs(device):
    peaks, centroids = run_find_peaks(device, np.empty((0, 5, 8, 8)))
    assert peaks.shape == (0, 5, PEAK_COUNT, 3)
    assert centroids.shape == (0, 5, 2)


def test_oversized_heatmaps_are_rejected(device):
    with pytest.raises(ValueError, match=f"{MAX_HEATMAP_SIDE + 1} cells"):
        run_find_peaks(device, np.zeros((1, 1, MAX_HEATMAP_SIDE + 1, MAX_HEATMAP_SIDE + 1)))


def test_cuda_matches_the_cpu(cuda_device, cpu, rng):
    heatmaps = make_random_heatmaps(rng, 3, 29, 40)
    for actual, expected in zip(run_find_peaks(cuda_device, heatmaps), run_find_peaks(cpu, heatmaps), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
