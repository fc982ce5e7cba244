"""Detecting a face's dissolve, in synthetic appearances and thumbnails."""

import numpy as np
import pytest

from facetrail.track.transitions import find_dissolve


def blend_unit_vectors(dimension, similarity, weights):
    """Return unit blends [N, dimension] of two vectors with cosine `similarity`. `weights` [N] weight the second."""
    first_vector, orthogonal_vector = np.linalg.qr(np.random.default_rng(dimension).normal(size=(dimension, 2)))[0].T
    blends = first_vector + weights[:, None] * (
        (similarity - 1) * first_vector + np.sqrt(1 - similarity**2) * orthogonal_vector
    )
    return blends / np.linalg.norm(blends, axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("appearance_similarity", "context_similarity", "is_dissolve"),
    [(0.6, 0.85, False), (0.6, 0.3, True), (0.1, 0.85, True)],
)
def test_a_small_change_of_appearance_is_a_dissolve_only_with_a_large_change_of_context(
    appearance_similarity, context_similarity, is_dissolve
):
    frame_indices = np.arange(75)
    weights = np.clip((frame_indices - 45) / 15, 0, 1)
    rois = np.tile([80.0, 80, 100, 0], (75, 1))
    thumbnails = np.uint8(128 + 300 * blend_unit_vectors(100, context_similarity, weights)).reshape(-1, 10, 10)
    appearances = blend_unit_vectors(400, appearance_similarity, weights).astype(np.float32)
    dissolve = find_dissolve(
        frame_indices / 25, rois, appearances, frame_indices, 0, frame_indices, thumbnails, 16 + 16j
    )
    assert (dissolve is not None) == is_dissolve
