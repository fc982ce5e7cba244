"""The parameters from which the trees' initial shape is computed."""

import numpy as np
import pytest

from facetrail_train.trees.initialization import make_smoothing_matrix


def test_full_resolution_heatmaps_are_smoothed_by_the_requested_gaussian():
    smoothing = make_smoothing_matrix(160, 5.3)
    impulse_response = np.convolve(smoothing[:, 70], [0.25, 0.5, 0.25], "same")
    positions = (np.arange(len(smoothing)) + 0.5) * 160 / len(smoothing)
    assert impulse_response @ positions == pytest.approx(70.5, abs=0.01)
    assert np.sqrt(impulse_response @ (positions - 70.5) ** 2) == pytest.approx(5.3, abs=0.01)
