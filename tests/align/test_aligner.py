"""The aligner and the landmark predictor, on synthetic network outputs whose correct results are known."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from facetrail.align.aligner import Aligner
from facetrail.align.cascade import Cascade
from facetrail.align.landmark_predictor import LandmarkPredictor
from facetrail.core.roi_geometry import ROI_CENTER, ROI_ROLL, ROI_SIDE, compute_enclosing_rois
from facetrail.engine.scheduler import Scheduler
from facetrail.model.backend import Backend
from facetrail.model.bundle import CropConfig, find_model, load_default_cascade_array
from facetrail.model.thresholds import Thresholds
from facetrail_kernels.device import CPU
from facetrail_kernels.pose.cpu import FOCAL_LENGTH_NORMALIZED
from support.yuv_planes import IDENTITY_TO_RGB, make_random_planes, upload_frames

SCHEME = find_model("default").scheme
FACE_MM = load_default_cascade_array("face_mm").astype(np.float32)
POSE_FEATURE_COUNT = 2 * len(SCHEME) + 10
CROP_ROI = np.array([300.0, 200, 120, 0.4])
DEPTH_MM = 700
HEAD_ROTATION = Rotation.from_euler("yxz", [35, -10, 15], degrees=True)
CROP_ROTATION = Rotation.from_euler("z", CROP_ROI[ROI_ROLL])


@pytest.fixture
def aligner():
    """Return an aligner without networks or a pose correction."""
    cascade = Cascade(FACE_MM, np.empty((0, 4), np.int32), np.zeros((POSE_FEATURE_COUNT, 3), np.float32))
    return Aligner(Backend(CPU, None, None), cascade, SCHEME, CropConfig(128), Thresholds())


def project_face(rotation):
    """Return the shapes, float32 [1, L, 3], of the face model with `rotation`, at DEPTH_MM on the optical axis."""
    points_mm = FACE_MM @ rotation.as_matrix().T + [0, 0, DEPTH_MM]
    points = 0.5 + FOCAL_LENGTH_NORMALIZED * points_mm[:, :2] / points_mm[:, 2:]
    return np.column_stack([points, np.ones(len(points))])[None].astype(np.float32)


def transform_to_frame(shapes):
    """Return the points of `shapes` [N, L, 3] in the crop of CROP_ROI in frame pixels, as [N, L, 2]."""
    return CROP_ROI[ROI_CENTER] + CROP_ROI[ROI_SIDE] * (shapes[..., :2] - 0.5) @ CROP_ROTATION.as_matrix()[:2, :2].T


def estimate_pose(aligner, shapes):
    """Return the alignment of `shapes` [1, L, 3] in the crop of CROP_ROI."""
    task = aligner.estimate_pose_and_quality(CROP_ROI[None], np.array([0.9]), np.zeros((1, 3)), shapes)
    [alignment] = Scheduler(aligner.backend).run_task(task)
    return alignment


def make_frames(frame_count):
    """Return a batch of `frame_count` frames of noise."""
    planes = make_random_planes(np.random.default_rng(0), 16, 16)
    return upload_frames(CPU, [planes] * frame_count, [IDENTITY_TO_RGB] * frame_count)


def test_an_alignment_has_the_points_pose_and_roi_in_frame_coordinates(aligner):
    shapes = project_face(HEAD_ROTATION)
    alignment = estimate_pose(aligner, shapes)
    expected_points_px = transform_to_frame(shapes)
    expected_rotation = (CROP_ROTATION * HEAD_ROTATION).as_matrix()
    expected_roll_rad = np.arctan2(-expected_rotation[0, 1], expected_rotation[1, 1])
    [expected_roi] = compute_enclosing_rois(expected_points_px, np.array([expected_roll_rad]))
    np.testing.assert_allclose(alignment["points_px"], expected_points_px[0], atol=1e-3)
    np.testing.assert_allclose(alignment["rotation"], expected_rotation, atol=1e-4)
    np.testing.assert_allclose(alignment["roi"], expected_roi, atol=1e-2)
    np.testing.assert_allclose(alignment["origin_px"], CROP_ROI[ROI_CENTER], atol=1e-2)
    assert alignment["px_per_mm"] == pytest.approx(CROP_ROI[ROI_SIDE] * FOCAL_LENGTH_NORMALIZED / DEPTH_MM, rel=1e-4)


def test_the_pose_correction_rotates_about_the_heads_own_axes(aligner):
    shapes = project_face(HEAD_ROTATION)
    bias_feature = estimate_pose(aligner, shapes)["pose_features"][-1]
    rotation_vector = np.array([0.1, -0.05, 0.02])
    aligner.cascade.pose_correction[-1] = rotation_vector / bias_feature
    expected_rotation = CROP_ROTATION * HEAD_ROTATION * Rotation.from_rotvec(rotation_vector)
    np.testing.assert_allclose(estimate_pose(aligner, shapes)["rotation"], expected_rotation.as_matrix(), atol=1e-4)


def test_only_off_center_faces_with_a_plausible_score_are_cropped_again(aligner):
    face_roi = np.array([100.0, 100, 100, 0])
    batch_sizes = []

    def align_once(_frames, rois):
        """Find `face_roi` in every crop, with a score of 0 in crops that are far from it."""
        yield []
        batch_sizes.append(len(rois))
        alignments = np.zeros(len(rois), aligner.alignment_dtype)
        alignments["roi"] = face_roi
        alignments["score"] = np.where(np.abs(rois - face_roi).max(1) < 50, 1, 0)
        return alignments

    aligner.align_once = align_once
    # Within the tolerance; off in x, in side and in roll; and not a face.
    offsets = np.array([[1, 1, 2, 0.02], [10, 0, 0, 0], [0, 0, 20, 0], [0, 0, 0, 0.3], [90, 0, 0, 0]])
    alignments = Scheduler(aligner.backend).run_task(aligner.align_faces(make_frames(5), face_roi + offsets))
    assert batch_sizes == [5, 3]
    assert alignments["score"].tolist() == [1, 1, 1, 1, 0]


def test_a_prediction_has_the_networks_points_and_their_roll_in_frame_coordinates(aligner):
    roll_rad = 0.2
    points = 0.5 + FACE_MM @ Rotation.from_euler("z", roll_rad).as_matrix()[:2].T / 200
    shapes = np.column_stack([points, np.linspace(0, 1, len(points))])[None].astype(np.float32)

    def run_network(crops):
        assert crops.shape == (1, 64, 64, 1)
        return shapes, np.array([0.75], np.float32)

    task = LandmarkPredictor(aligner, run_network, 64).predict_landmarks(make_frames(1), CROP_ROI[None])
    [prediction] = Scheduler(aligner.backend).run_task(task)
    expected_points_px = transform_to_frame(shapes)
    [expected_roi] = compute_enclosing_rois(expected_points_px, np.array([CROP_ROI[ROI_ROLL] + roll_rad]))
    np.testing.assert_allclose(prediction["points_px"], expected_points_px[0], atol=1e-3)
    np.testing.assert_allclose(prediction["roi"], expected_roi, atol=1e-2)
    np.testing.assert_array_equal(prediction["visibility"], shapes[0, :, 2])
    assert prediction["score"] == 0.75
