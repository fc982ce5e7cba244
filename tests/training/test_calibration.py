"""Calibration of the pose correction, `quality` and the thresholds."""

import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from scipy.special import expit

from facetrail.align.quality import compute_error_scale
from facetrail.core.roi_geometry import transform_points
from facetrail.engine.pipeline import Pipeline
from facetrail.engine.scheduler import Scheduler
from facetrail.model.bundle import find_model
from facetrail_train.calibration import appearance, thresholds
from facetrail_train.calibration.logistic import fit_logistic
from facetrail_train.calibration.pose import fit_pose_correction
from facetrail_train.recipe import DataSettings, load_recipe
from facetrail_train.train_model import train_model
from support.astronaut import PHOTO, align_image_rois, compute_pipeline_rows, render_astronaut
from support.training import DEFAULT_MODEL


def test_logistic_regression_recovers_the_true_weights():
    rng = np.random.default_rng(0)
    true_weights = [1.5, -1]
    features = np.column_stack([rng.normal(0, 2, 20000), np.ones(20000)])
    targets = rng.random(20000) < expit(features @ true_weights)
    assert fit_logistic(features, targets) == pytest.approx(true_weights, abs=0.1)


def test_pose_correction_removes_the_shape_dependent_error_at_any_yaw():
    aligner = Pipeline(DEFAULT_MODEL, "cpu").aligner
    rng = np.random.default_rng(0)
    face_count = 3000
    faces_mm = aligner.cascade.face_mm * rng.normal(1, [0.05, 0, 0.2], (face_count, 1, 3))
    true_rotations = Rotation.from_euler("XYZ", rng.uniform(-1, 1, (face_count, 3)) * [25, 60, 3], degrees=True)
    camera_points_mm = faces_mm @ true_rotations.as_matrix().mT + [0, 0, 600]
    points = 0.5 + 3 * camera_points_mm[..., :2] / camera_points_mm[..., 2:]
    shapes = np.dstack([points, np.ones(points.shape[:2])]).astype(np.float32)

    def estimate_poses(correction):
        """Return the alignments of `shapes` with this pose `correction`."""
        aligner.cascade.pose_correction = correction
        rois = np.tile([0.0, 0, 100, 0], (face_count, 1))
        return Scheduler(aligner.backend).run_task(
            aligner.estimate_pose_and_quality(rois, np.ones(face_count), np.zeros((face_count, 3)), shapes)
        )

    def compute_test_error_deg(alignments):
        """Return the mean rotation error of the faces that the correction is not fitted on."""
        return np.degrees(
            (Rotation.from_matrix(alignments["rotation"]).inv() * true_rotations)[2000:].magnitude().mean()
        )

    uncorrected_alignments = estimate_poses(np.zeros_like(aligner.cascade.pose_correction))
    correction = fit_pose_correction(
        uncorrected_alignments[:2000], true_rotations[:2000], np.arange(2000), DEFAULT_MODEL.scheme
    )
    assert compute_test_error_deg(uncorrected_alignments) > 2
    assert compute_test_error_deg(estimate_poses(correction)) < 0.75  # one linear map for all directions gives 1.0


def test_errors_are_normalized_by_eye_corner_distance_and_in_profile_by_face_size():
    points_px = np.zeros((2, 68, 2))
    points_px[:, 8, 1] = 100
    points_px[:, 45, 0] = 62, 5
    points_px[:, 0] = np.nan
    assert compute_error_scale(points_px, DEFAULT_MODEL.scheme) == pytest.approx([62, 55])


@pytest.mark.parametrize("offset", [0, 4])
def test_thresholds_give_their_precision_at_any_scale_of_the_logit_sum(monkeypatch, offset):
    rng = np.random.default_rng(0)
    is_face = rng.random(40000) < 0.5
    logits = rng.normal(np.where(is_face, 2, -2), 2, (3, len(is_face)))
    logit_sums = 3 * logits[2] + offset
    detections = np.array([*expit(logits[:2]), logit_sums, is_face])
    monkeypatch.setattr(thresholds, "_score_validation_detections", lambda *_: detections)
    calibrated_thresholds = thresholds.calibrate_detection_thresholds(None, Pipeline(DEFAULT_MODEL, "cpu").aligner)
    assert is_face[logit_sums >= calibrated_thresholds.least_evidence].mean() == pytest.approx(0.97, abs=0.005)
    assert is_face[logit_sums >= calibrated_thresholds.track_evidence].mean() == pytest.approx(0.99, abs=0.005)
    # These face scores are true probabilities already.
    assert (calibrated_thresholds.keep_score, calibrated_thresholds.return_score) == pytest.approx((0.2, 0.6), abs=0.02)


def test_refitting_without_pupil_labels_keeps_the_pupils_and_calibrates_quality(tmp_path, monkeypatch):
    monkeypatch.setattr(appearance, "MIN_FACE_COUNT", 20)
    default_pipeline = Pipeline(DEFAULT_MODEL, "cpu")
    points_px = compute_pipeline_rows(default_pipeline, [PHOTO[:300]]).points_px[0]
    images, annotations = [], []
    for i in range(100):
        image, affine = render_astronaut(scale=0.8 + i / 200, clockwise_deg=i / 5 - 10)
        cv2.imwrite(str(tmp_path / f"{i}.jpg"), image[..., ::-1])
        images.append({"id": i, "file_name": f"{i}.jpg"})
        keypoints = np.c_[transform_points(affine, points_px), [2] * 68].ravel().tolist()
        annotations.append({"id": i, "image_id": i, "keypoints": keypoints})
    (tmp_path / "faces.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    cv2.imwrite(str(tmp_path / "suit.png"), PHOTO[280:, :, ::-1])
    scenes = {"images": [{"id": 0, "file_name": "suit.png"}], "annotations": []}
    (tmp_path / "scenes.json").write_text(json.dumps(scenes))
    recipe = load_recipe("refit-default")
    trees = replace(recipe.trees, faces=200, grey_radii=[0.05], trees_per_part=4, candidates=10)
    recipe = replace(
        recipe, data=DataSettings({"faces.json": 1}, ["scenes.json"], 0.45), trees=trees, quality_samples=800
    )
    train_model(recipe, tmp_path, tmp_path / "model", tmp_path / "checkpoints")

    model = find_model(str(tmp_path / "model"))
    # One scene is too few to calibrate detection, but the jitter is measured again, on one easy face.
    assert model.thresholds.least_evidence == DEFAULT_MODEL.thresholds.least_evidence
    assert 0.3 < model.thresholds.part_jitter / DEFAULT_MODEL.thresholds.part_jitter < 1
    pipeline = Pipeline(model, "cpu")
    image, _ = render_astronaut()
    assert (
        np.abs(
            compute_pipeline_rows(pipeline, [image]).pupils_px
            - compute_pipeline_rows(default_pipeline, [image]).pupils_px
        ).max()
        < 0.7
    )
    assert 0.9 < np.linalg.norm(pipeline.aligner.cascade.mean_look) <= 1  # all images show one person
    rois = np.array([[160, 120, 125, 0], [160, 120, 125, 2.5]])
    upright_quality, rotated_quality = align_image_rois(pipeline.aligner, image, rois, single_pass=True)["quality"]
    assert upright_quality > 0.9
    assert rotated_quality < 0.5
