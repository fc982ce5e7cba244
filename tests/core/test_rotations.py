"""Conversions of head rotations, compared with SciPy."""

import numpy as np
from scipy.spatial.transform import Rotation

from facetrail.core.rotations import (
    compute_euler_angles_deg,
    compute_line_of_sight_rotations,
    convert_rotation_vectors_to_matrices,
)


def test_rotation_vectors_and_euler_angles_match_scipy():
    expected_angles_deg = np.random.default_rng(0).uniform(-80, 80, (50, 3))
    expected_angles_deg[0] = 0
    rotations = Rotation.from_euler("XYZ", expected_angles_deg, degrees=True)
    assert np.allclose(convert_rotation_vectors_to_matrices(rotations.as_rotvec()), rotations.as_matrix())
    assert np.allclose(compute_euler_angles_deg(rotations.as_matrix()), expected_angles_deg)


def test_line_of_sight_rotation_is_minimal():
    directions = np.column_stack([np.random.default_rng(0).normal(0, 400, (50, 2)), np.full(50, 500)])
    directions[0, :2] = 0
    expected = [Rotation.align_vectors(direction, [0, 0, 1])[0].as_matrix() for direction in directions]
    assert np.allclose(compute_line_of_sight_rotations(directions), expected)
