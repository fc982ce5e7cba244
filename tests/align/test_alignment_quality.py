"""The error scale and the quality estimate."""

import numpy as np
import pytest
from scipy.special import expit

from facetrail.align.quality import MIN_ERROR_SCALE_FRACTION, compute_error_scale, predict_quality
from facetrail.core.schemes import load_scheme

SCHEME = load_scheme("ibug68")


def make_points(interocular_distance):
    """Return one face's points [1, L, 2] in a box of 80 x 100, with this distance between the outer eye corners."""
    points = np.full((1, len(SCHEME), 2), 40.0)
    points[0, :2] = [[0, 0], [80, 100]]
    points[0, SCHEME.outer_eye_corners, 0] = [5, 5 + interocular_distance]
    return points


def test_the_error_scale_of_a_frontal_face_is_the_interocular_distance():
    assert compute_error_scale(make_points(70), SCHEME) == pytest.approx([70])


@pytest.mark.parametrize("interocular_distance", [3, np.nan], ids=["profile", "unlabeled corner"])
def test_the_error_scale_falls_back_to_the_box(interocular_distance):
    assert compute_error_scale(make_points(interocular_distance), SCHEME) == pytest.approx(
        [100 * MIN_ERROR_SCALE_FRACTION]
    )


def test_the_quality_is_a_logistic_regression_that_does_not_overflow():
    features = np.array([[1.0, 2], [-3, 0.5], [-1e4, 0], [1e4, 0]])
    weights = np.array([0.7, -0.2])
    with np.errstate(all="raise"):
        probabilities = predict_quality(features, weights)
    assert probabilities == pytest.approx(expit(features @ weights))


def test_the_quality_is_nan_without_weights():
    assert np.isnan(predict_quality(np.ones((2, 3)), None))
