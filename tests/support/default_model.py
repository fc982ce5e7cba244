"""The bundled default model, and measurements in its landmark scheme."""

import numpy as np

from facetrail.model.bundle import find_model

DEFAULT_MODEL = find_model("default")


def compute_eye_centers(points_px):
    """Return the centroids [..., 2, 2] of the right and the left eye's landmarks among `points_px` [..., L, 2]."""
    eyes = DEFAULT_MODEL.scheme.right_eye, DEFAULT_MODEL.scheme.left_eye
    return np.stack([points_px[..., eye, :].mean(-2) for eye in eyes], -2)
