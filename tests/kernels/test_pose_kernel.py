"""The pose kernels recover synthetic poses, agree with OpenCV, and tolerate false peaks."""

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from facetrail_kernels.pose import MAX_SUBSETS, fit_pose, fit_pose_ransac
from facetrail_kernels.pose.cpu import FOCAL_LENGTH_NORMALIZED

CAMERA_MATRIX = np.array([[FOCAL_LENGTH_NORMALIZED, 0, 0.5], [0, FOCAL_LENGTH_NORMALIZED, 0.5], [0, 0, 1]])


def run_posit(device, points, weights, face_mm):
    """Return the poses and projections of `fit_pose`, on the host."""
    inputs = [device.to_device(array, np.float32) for array in (points, weights, face_mm)]
    return [device.to_host(output) for output in fit_pose(device, *inputs)]


def run_ransac(device, peaks, face_mm, subsets):
    """Return the poses and projections of `fit_pose_ransac`, on the host."""
    inputs = (
        device.to_device(peaks, np.float32),
        device.to_device(face_mm, np.float32),
        device.to_device(subsets, np.int32),
    )
    return [device.to_host(output) for output in fit_pose_ransac(device, *inputs)]


def make_random_scene(rng, face_count, landmark_count):
    """Return a 3D model [L, 3] not centered on its origin, poses [N, 3, 4], and OpenCV's projections [N, L, 2]."""
    face_mm = rng.uniform([-70, -60, -50], [70, 80, 30], (landmark_count, 3))
    rotations = Rotation.from_euler("yxz", rng.uniform(-1, 1, (face_count, 3)) * [80, 40, 40], degrees=True)
    translations_mm = rng.uniform([-20, -20, 600], [20, 20, 800], (face_count, 3))
    points = [
        cv2.projectPoints(face_mm, rotation_vector, translation_mm, CAMERA_MATRIX, None)[0][:, 0]
        for rotation_vector, translation_mm in zip(rotations.as_rotvec(), translations_mm, strict=True)
    ]
    return face_mm, np.dstack([rotations.as_matrix(), translations_mm]), np.array(points)


def compute_rotation_error_deg(poses, expected_poses):
    """Return the angles between the rotations in the first three columns of two arrays [..., 3, 3 or 4]."""
    difference = Rotation.from_matrix(poses[..., :3]).inv() * Rotation.from_matrix(expected_poses[..., :3])
    return np.degrees(difference.magnitude())


def make_single_peaks(points):
    """Return peaks [N, L, 3, 3] with one peak at each of `points` [N, L, 2]."""
    peaks = np.zeros((*points.shape[:2], 3, 3))
    peaks[:, :, 0, :2] = points
    peaks[:, :, 0, 2] = 0.1
    return peaks


def add_false_peaks(rng, peaks, landmark_indices):
    """Displace the highest of `peaks` of these landmarks in place, and add a lower peak at the true position."""
    peaks[:, landmark_indices, 1] = peaks[:, landmark_indices, 0] * [1, 1, 0.3]
    peaks[:, landmark_indices, 0, :2] += rng.uniform(0.15, 0.35, (len(peaks), len(landmark_indices), 2))


def sample_subsets(rng, subset_count, landmark_count):
    """Return random subsets [subset_count, 10] of 7 to 10 landmark indices, padded with -1."""
    subsets = np.array([rng.choice(landmark_count, 10, replace=False) for _ in range(subset_count)])
    return np.where(np.arange(10) < rng.integers(7, 11, (subset_count, 1)), subsets, -1)


@pytest.mark.parametrize(("face_count", "landmark_count"), [(1, 8), (33, 68), (3, 98)])
def test_posit_recovers_the_pose(device, rng, face_count, landmark_count):
    face_mm, expected_poses, points = make_random_scene(rng, face_count, landmark_count)
    poses, projections = run_posit(device, points, rng.uniform(0.2, 1, (face_count, landmark_count)), face_mm)
    np.testing.assert_allclose(poses[..., :3], expected_poses[..., :3], atol=1e-4)
    np.testing.assert_allclose(poses[..., 3], expected_poses[..., 3], atol=0.05)
    np.testing.assert_allclose(projections, points, atol=1e-5)


def test_posit_matches_opencv_on_noisy_points_and_ignores_zero_weights(device, rng):
    face_mm, _, points = make_random_scene(rng, 5, 51)
    points += rng.normal(0, 0.002, points.shape)
    points[:, :10] += 0.3
    poses, _ = run_posit(device, points, np.tile(np.arange(51) >= 10, (5, 1)), face_mm)
    for pose, face_points in zip(poses, points, strict=True):
        _, rotation_vector, translation_mm = cv2.solvePnP(face_mm[10:], face_points[10:], CAMERA_MATRIX, None)
        assert compute_rotation_error_deg(pose, cv2.Rodrigues(rotation_vector)[0]) < 0.5
        np.testing.assert_allclose(pose[:, 3], translation_mm[:, 0], atol=0.2, rtol=0.005)


@pytest.mark.parametrize(("landmark_count", "subset_count"), [(12, 1), (68, 25), (98, MAX_SUBSETS)])
def test_ransac_recovers_the_pose(device, rng, landmark_count, subset_count):
    face_mm, expected_poses, points = make_random_scene(rng, 4, landmark_count)
    subsets = sample_subsets(rng, subset_count, landmark_count)
    poses, projections = run_ransac(device, make_single_peaks(points), face_mm, subsets)
    assert compute_rotation_error_deg(poses, expected_poses).max() < 0.05
    np.testing.assert_allclose(projections, points, atol=2e-4)


@pytest.mark.parametrize("landmark_count", [29, 68])
def test_ransac_tolerates_false_highest_peaks(device, rng, landmark_count):
    face_mm, expected_poses, points = make_random_scene(rng, 6, landmark_count)
    peaks = make_single_peaks(points)
    add_false_peaks(rng, peaks, rng.choice(landmark_count, landmark_count // 4, replace=False))
    poses, projections = run_ransac(device, peaks, face_mm, sample_subsets(rng, 25, landmark_count))
    assert compute_rotation_error_deg(poses, expected_poses).max() < 1
    np.testing.assert_allclose(projections, points, atol=0.005)
    # POSIT on the highest peaks fails on the same input.
    _, posit_projections = run_posit(device, peaks[:, :, 0, :2], peaks[:, :, 0, 2], face_mm)
    assert np.abs(posit_projections - points).max((1, 2)).min() > 0.05


def test_no_correspondences_give_a_distant_frontal_pose(device, rng):
    face_mm, _, points = make_random_scene(rng, 2, 20)
    ransac_outputs = run_ransac(device, np.zeros((2, 20, 3, 3)), face_mm, sample_subsets(rng, 4, 20))
    posit_outputs = run_posit(device, points, np.zeros((2, 20)), face_mm)
    for poses, projections in (ransac_outputs, posit_outputs):
        np.testing.assert_array_equal(poses[..., :3], [np.eye(3)] * 2)
        np.testing.assert_allclose(projections, 0.5, atol=1e-3)


def test_an_empty_batch_gives_empty_outputs(device, rng):
    face_mm = np.ones((12, 3))
    posit_outputs = run_posit(device, np.empty((0, 12, 2)), np.empty((0, 12)), face_mm)
    ransac_outputs = run_ransac(device, np.empty((0, 12, 3, 3)), face_mm, sample_subsets(rng, 2, 12))
    for poses, projections in (posit_outputs, ransac_outputs):
        assert poses.shape == (0, 3, 4)
        assert projections.shape == (0, 12, 2)


def test_too_many_subsets_are_rejected(device, rng):
    with pytest.raises(ValueError, match=f"{MAX_SUBSETS + 1} subsets"):
        run_ransac(device, np.zeros((1, 12, 3, 3)), np.ones((12, 3)), sample_subsets(rng, MAX_SUBSETS + 1, 12))


def test_cuda_matches_the_cpu(cuda_device, cpu, rng):
    face_mm, _, points = make_random_scene(rng, 40, 45)
    points += rng.normal(0, 0.02, points.shape)
    peaks = make_single_peaks(points)
    subsets = sample_subsets(rng, 30, 45)
    weights = rng.random((40, 45))
    peaks[..., 0, 2] *= weights
    add_false_peaks(rng, peaks, np.arange(0, 45, 3))
    cuda_outputs, cpu_outputs = (
        run_ransac(device, peaks, face_mm, subsets) + run_posit(device, points, weights, face_mm)
        for device in (cuda_device, cpu)
    )
    for actual, expected in zip(cuda_outputs, cpu_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)
