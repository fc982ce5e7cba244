"""Conversions between representations of head rotation.

X points right, Y down and Z away from the camera. A rotation matrix is R = Rx(pitch) Ry(yaw) Rz(roll).
"""

import numpy as np

from facetrail.core.types import Rows

# Row i is the flattened skew-symmetric matrix of the cross product with axis i.
CROSS_PRODUCT_MATRICES = np.cross(np.eye(3), np.eye(3)[:, None]).reshape(3, 9)
# Perspective magnifies the outer side of an off-axis face, so that it appears rotated as if it were this much farther
# from the camera. Without this correction, the line of sight to a near face is overestimated by a tenth.
KEYSTONE_MM = 50.0


def convert_rotation_vectors_to_matrices(vectors_rad: np.ndarray) -> np.ndarray:
    """Return the rotation matrices [N, 3, 3] of the rotation vectors `vectors_rad` [N, 3], by Rodrigues' formula.

    SciPy has this conversion too, but importing it would add half a second to every start.
    """
    angle_rad = np.sqrt(np.square(vectors_rad).sum(1) + 1e-20)[:, None, None]
    cross_matrices = (vectors_rad @ CROSS_PRODUCT_MATRICES).reshape(-1, 3, 3) / angle_rad
    return np.eye(3) + np.sin(angle_rad) * cross_matrices + (1 - np.cos(angle_rad)) * cross_matrices @ cross_matrices


def compute_euler_angles_deg(rotations: np.ndarray) -> np.ndarray:
    """Return the pitch, yaw and roll [N, 3], in degrees, of the rotation matrices `rotations` [N, 3, 3]."""
    pitch_rad = np.arctan2(-rotations[:, 1, 2], rotations[:, 2, 2])
    yaw_rad = np.arcsin(rotations[:, 0, 2].clip(-1, 1))
    roll_rad = np.arctan2(-rotations[:, 0, 1], rotations[:, 0, 0])
    return np.degrees(np.column_stack([pitch_rad, yaw_rad, roll_rad]))


def compute_line_of_sight_rotations(directions: np.ndarray) -> np.ndarray:
    """Return the minimal rotations [N, 3, 3] from the optical axis to `directions` [N, 3] in front of the camera."""
    rotation_axes = np.cross([0, 0, 1], directions)
    off_axis_distances = np.linalg.norm(rotation_axes, axis=1, keepdims=True)
    angle_rad = np.arctan2(off_axis_distances, directions[:, 2:])
    return convert_rotation_vectors_to_matrices(rotation_axes * angle_rad / np.maximum(off_axis_distances, 1e-9))


def convert_euler_angles_to_matrices(pitch_yaw_roll_deg: np.ndarray) -> np.ndarray:
    """Return the rotation matrices [N, 3, 3] of the Euler angles `pitch_yaw_roll_deg` [N, 3]."""
    angles_rad = np.radians(pitch_yaw_roll_deg, dtype=float)
    pitch_rotations, yaw_rotations, roll_rotations = (
        convert_rotation_vectors_to_matrices(angles_rad * axis) for axis in np.eye(3)
    )
    return pitch_rotations @ yaw_rotations @ roll_rotations


def compute_yxz_angles_deg(rotations: np.ndarray) -> np.ndarray:
    """Return the Euler angles [N, 3], in degrees, of `rotations` [N, 3, 3] in the order R = Ry(yaw) Rx(pitch) Rz(roll).

    The columns are yaw, pitch and roll, which exports name `turn_deg`, `nod_deg` and `tilt_deg`. This order has no
    gimbal lock in profile.
    """
    yaw_rad = np.arctan2(rotations[:, 0, 2], rotations[:, 2, 2])
    pitch_rad = np.arcsin(-rotations[:, 1, 2].clip(-1, 1))
    roll_rad = np.arctan2(rotations[:, 1, 0], rotations[:, 1, 1])
    return np.degrees(np.column_stack([yaw_rad, pitch_rad, roll_rad]))


def convert_pose_reference(rows: Rows, to_lens: bool, keystone_mm: float = KEYSTONE_MM) -> Rows:
    """Return `rows` with the reference of their angles converted from the optical axis to the line to the lens.

    If `to_lens` is False, convert in the opposite direction. `keystone_mm` is the perspective correction of the table
    that the rows are from.
    """
    # `place_mm` is the head's translation in camera coordinates.
    line_of_sight_rotations = compute_line_of_sight_rotations(rows.place_mm + np.array([0, 0, keystone_mm]))
    reference_rotations = line_of_sight_rotations.mT if to_lens else line_of_sight_rotations
    rotations = reference_rotations @ convert_euler_angles_to_matrices(rows.angles_deg)
    return rows._replace(angles_deg=compute_euler_angles_deg(rotations).astype(np.float32))
