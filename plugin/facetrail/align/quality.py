"""An alignment's quality: the estimated probability that its landmark error is small."""

import numpy as np

from facetrail.core.schemes import Scheme

# The mean landmark error, as a fraction of the error scale, up to which an alignment counts as good.
MAX_GOOD_ERROR = 0.05
# The lower bound of the error scale, as a fraction of the longer side of the landmarks' box. It is about the distance
# of the outer eye corners in a frontal face, a distance that vanishes in profile.
MIN_ERROR_SCALE_FRACTION = 0.55
# The number of statistics of the heatmaps' widths, which are the first quality features.
HEATMAP_WIDTH_FEATURE_COUNT = 3
QUALITY_FEATURE_COUNT = 10


def compute_error_scale(points: np.ndarray, scheme: Scheme) -> np.ndarray:
    """Return the length [N] that normalizes the landmark error of each face in `points` [N, L, 2].

    It is the distance of the outer eye corners, but at least MIN_ERROR_SCALE_FRACTION of the longer side of the
    landmarks' box. Points that are NaN are ignored.
    """
    right_corner_index, left_corner_index = scheme.outer_eye_corners
    coordinates = np.ascontiguousarray(points.mT)  # NumPy reduces slowly along any axis but the last
    box_side = (np.fmax.reduce(coordinates, 2) - np.fmin.reduce(coordinates, 2)).max(1)
    interocular_distance = np.hypot(*(points[:, right_corner_index] - points[:, left_corner_index]).T)
    return np.fmax(interocular_distance, MIN_ERROR_SCALE_FRACTION * box_side)


def predict_quality(features: np.ndarray, weights: np.ndarray | None) -> np.ndarray | float:
    """Return the probabilities [N] of the logistic regression with `weights` [F] on `features` [N, F].

    Return NaN if `weights` is None, as it is in a model without a quality estimator.
    """
    if weights is None:
        return np.nan
    return 0.5 + 0.5 * np.tanh(features @ weights / 2)  # the logistic function, in a form that cannot overflow
