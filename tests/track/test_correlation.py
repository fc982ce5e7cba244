"""The correlation kernel, against NumPy."""

import numpy as np
import pytest

from facetrail.track.correlation import compute_correlation

SIGNAL, NOISE = np.random.default_rng(0).normal(0, 20, (2, 400))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-3), (np.float64, 1e-10)])
@pytest.mark.parametrize("signal_weight", [-1, 0, 0.5, 2])
def test_the_correlation_equals_numpys_within_the_precision_of_the_inputs(dtype, tolerance, signal_weight):
    first_image = (128 + SIGNAL).astype(dtype)
    second_image = (100 + signal_weight * SIGNAL + NOISE).astype(dtype)
    assert compute_correlation(first_image, second_image, 0.25) == pytest.approx(
        np.corrcoef(first_image, second_image)[0, 1], abs=tolerance
    )


@pytest.mark.parametrize(
    ("contrast_ratio", "min_contrast_ratio", "expected"), [(0.3, 0.25, -1), (0.2, 0.25, 1), (0.2, 0.0, -1), (0, 0.0, 1)]
)
def test_an_inverted_image_differs_only_if_it_has_enough_contrast(contrast_ratio, min_contrast_ratio, expected):
    inverted_image = -contrast_ratio * SIGNAL
    assert compute_correlation(SIGNAL, inverted_image, min_contrast_ratio) == pytest.approx(expected)
    assert compute_correlation(inverted_image, SIGNAL, min_contrast_ratio) == pytest.approx(expected)
