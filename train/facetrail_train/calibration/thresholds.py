"""Calibrates a model's thresholds on validation scenes and faces."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator
from scipy.special import expit

from facetrail.align.aligner import Aligner
from facetrail.align.landmark_predictor import LandmarkPredictor
from facetrail.core.options import Options
from facetrail.core.roi_geometry import ROI_ROLL, ROI_SIDE
from facetrail.detect.detector import Detector, build_pyramid
from facetrail.detect.verification import compute_logit, select_best_alignments, verify_detections
from facetrail.engine.scheduler import Scheduler
from facetrail.model.thresholds import Thresholds
from facetrail.track.keyframes import LandmarkGroups, normalize_shapes
from facetrail_train.calibration.logistic import fit_logistic
from facetrail_train.dataset import TrainingDataset
from facetrail_train.progress import log_message, show_progress

MIN_DETECTOR_SCORE = 0.15  # Detections below this are excluded from the calibration.
MIN_SAMPLES_PER_CLASS = 50  # The calibration needs this many true positives, and as many false positives.
# The target precision of each minimum logit sum: `least_evidence` in a single frame, `track_evidence` to start a track.
TARGET_PRECISIONS = {"least_evidence": 0.97, "track_evidence": 0.99}
# The probability of a face at each minimum face score: in a user-provided box (`given_score`), to keep a track
# (`keep_score`), to start one (`followed_score`), and to restart a lost one (`return_score`).
FACE_SCORE_PROBABILITIES = {"given_score": 0.1, "keep_score": 0.2, "followed_score": 0.3, "return_score": 0.6}
# The probability of a face at `plain_score`, the detector score above which a candidate is not rescored in crops.
SKIP_RESCORE_PROBABILITY = 0.995
MAX_MISSED_FRACTION = 0.005  # The fraction of verifiable faces that `candidate_score` may exclude.
MAX_TRACK_MISSED_FRACTION = 0.02  # The same for `track_candidate_score`: higher, as a track can start in many frames.
JITTER_FACE_COUNT = 500  # The number of faces on which the tracking network's jitter is measured.
# The standard deviation of an ROI between consecutive frames: x, y and side as fractions of the side, roll in radians.
JITTER_ROI_SIGMAS = 0.015, 0.015, 0.02, 0.03
JITTER_MARGIN = 1.25  # The ratio of a jitter threshold to the median jitter.


def _match_true_boxes(points_px: np.ndarray, boxes_px: np.ndarray) -> np.ndarray:
    """Return a mask [N] of the faces `points_px` [N, L, 2] whose centroid is in a box of a similar size.

    The columns of `boxes_px` [K, 4] are left, top, width and height.
    """
    offset_px = points_px.mean(1)[:, None] - boxes_px[:, :2]
    size_ratio = np.ptp(points_px, axis=1).max(1)[:, None] / (boxes_px[:, 2:].max(1) + 1e-9)
    is_inside = ((offset_px >= 0) & (offset_px <= boxes_px[:, 2:])).all(2)
    return (is_inside & (size_ratio > 0.4) & (size_ratio < 2)).any(1)


def _score_validation_detections(dataset: TrainingDataset, aligner: Aligner) -> np.ndarray:
    """Detect faces in the validation scenes.

    Returns [4, N]: each detection's detector score, face score, logit sum, and 1 if it is a face or else 0.
    """
    scheduler = Scheduler(aligner.backend)
    detector = Detector(aligner.backend)
    frames = dataset.images.frames
    min_face_px = Options.min_face_px
    scene_results = [np.zeros((4, 0))]
    for scene_index in show_progress("thresholds", np.flatnonzero(dataset.is_validation_scene).tolist()):
        scene = dataset.scenes[scene_index]
        detector_inputs = build_pyramid(scene_index, scene.rgb.shape[1::-1], min_face_px)
        detections = scheduler.run_task(detector.detect_faces(frames, detector_inputs, min_face_px, MIN_DETECTOR_SCORE))
        detection_indices, alignments, logit_sums = scheduler.run_task(
            verify_detections(aligner, detector, frames, detections, Thresholds.least_evidence)
        )
        keep_indices = select_best_alignments(
            alignments, logit_sums, detections.frame_index[detection_indices], min_face_px
        )
        is_face = _match_true_boxes(alignments["points_px"][keep_indices], scene.boxes_px)
        detector_scores = detections.scores[detection_indices[keep_indices]]
        face_scores = alignments["score"][keep_indices]
        scene_results.append(np.array([detector_scores, face_scores, logit_sums[keep_indices], is_face]))
    return np.hstack(scene_results)


def _fit_platt_scaling(logits: np.ndarray, is_face: np.ndarray) -> np.ndarray:
    """Return the slope and offset that map `logits` [N] to the logit of the probability of a face.

    Thresholds from this curve vary less than those from counting the few false positives.
    """
    return fit_logistic(np.column_stack([logits, np.ones_like(logits)]), is_face)


def _find_precision_thresholds(logit_sums: np.ndarray, is_face: np.ndarray) -> dict[str, float]:
    """Return, by threshold name, the lowest of `logit_sums` [N] that reaches each of `TARGET_PRECISIONS`.

    The precision is estimated by Platt scaling on `is_face` [N]. Unreachable targets are omitted.
    """
    slope, offset = _fit_platt_scaling(logit_sums, is_face)
    descending_sums = np.sort(logit_sums)[::-1]
    expected_precisions = expit(slope * descending_sums + offset).cumsum() / np.arange(1, len(descending_sums) + 1)
    qualifying_sums = {
        threshold_name: descending_sums[expected_precisions >= target_precision]
        for threshold_name, target_precision in TARGET_PRECISIONS.items()
    }
    return {threshold_name: float(sums.min()) for threshold_name, sums in qualifying_sums.items() if len(sums)}


def _find_score_thresholds(
    scores: np.ndarray, is_face: np.ndarray, probabilities: dict[str, float]
) -> dict[str, float]:
    """Return, by threshold name, the score that Platt scaling maps to each of `probabilities`.

    Returns {} if the probability of `is_face` [N] does not increase with `scores` [N].
    """
    slope, offset = _fit_platt_scaling(compute_logit(scores), is_face)
    if slope <= 0:
        return {}
    return {
        threshold_name: float(expit((compute_logit(np.array(probability)) - offset) / slope))
        for threshold_name, probability in probabilities.items()
    }


def calibrate_detection_thresholds(dataset: TrainingDataset, aligner: Aligner) -> Thresholds:
    """Return `aligner.thresholds` with all but the jitter thresholds calibrated on the validation scenes.

    They are unchanged if there are fewer than `MIN_SAMPLES_PER_CLASS` true or false positives. The outcome is logged.
    `least_evidence` and `track_evidence` are the minimum logit sums in a single frame and to start a track.
    """
    detector_scores, face_scores, logit_sums, is_face = _score_validation_detections(dataset, aligner)
    face_count = int(is_face.sum())
    non_face_count = len(is_face) - face_count
    if min(face_count, non_face_count) < MIN_SAMPLES_PER_CLASS:
        log_message(
            f"thresholds: not calibrated, since the validation scenes gave {face_count} faces and "
            f"{non_face_count} false positives, and {MIN_SAMPLES_PER_CLASS} of each are needed"
        )
        return aligner.thresholds
    thresholds = replace(
        aligner.thresholds,
        **_find_precision_thresholds(logit_sums, is_face),
        **_find_score_thresholds(face_scores, is_face, FACE_SCORE_PROBABILITIES),
        **_find_score_thresholds(detector_scores, is_face, {"plain_score": SKIP_RESCORE_PROBABILITY}),
    )
    for threshold_name, min_logit_sum, missed_fraction in (
        ("candidate_score", thresholds.least_evidence, MAX_MISSED_FRACTION),
        ("track_candidate_score", thresholds.track_evidence, MAX_TRACK_MISSED_FRACTION),
    ):
        is_verified_face = (logit_sums >= min_logit_sum) & (is_face == 1)
        if is_verified_face.any():
            min_score = float(np.quantile(detector_scores[is_verified_face], missed_fraction))
            thresholds = replace(thresholds, **{threshold_name: min_score})
    is_accepted = (logit_sums >= thresholds.least_evidence) & (detector_scores >= thresholds.candidate_score)
    log_message(
        f"thresholds: {is_face[is_accepted].sum():.0f} of {face_count} faces accepted, "
        f"with {(1 - is_face[is_accepted]).sum():.0f} false positives"
    )
    return thresholds


def calibrate_jitter_thresholds(
    dataset: TrainingDataset, aligner: Aligner, tracking_network: LandmarkPredictor, rng: Generator
) -> Thresholds:
    """Return `aligner.thresholds` with `rigid_jitter`, `part_jitter` and `eye_jitter` calibrated.

    Jitter is the difference between the predictions of `tracking_network` on two randomly perturbed ROIs of one
    validation face, normalized by the ROI's side. `rigid_jitter` is from the RMS displacement by the similarity
    transform, `part_jitter` from the remaining RMS displacement of each part, and `eye_jitter` from the change in eye
    openness. Each is `JITTER_MARGIN` times the median.
    """
    face_indices = dataset.sample_face_indices(JITTER_FACE_COUNT, rng, use_validation=True).repeat(2)
    landmark_groups = LandmarkGroups.from_scheme(dataset.scheme)
    rois = dataset.faces.rois[face_indices]
    is_length_column = np.arange(rois.shape[1]) != ROI_ROLL
    rois += rng.normal(0, JITTER_ROI_SIGMAS, rois.shape) * np.where(is_length_column, rois[:, ROI_SIDE, None], 1)
    predictions = Scheduler(aligner.backend).run_task(
        tracking_network.predict_landmarks(dataset.get_frames(face_indices), rois)
    )
    rigid_squared_errors, part_squared_errors, eye_errors = [], [], []
    for prediction_pair in predictions.reshape(-1, 2):
        # Points are complex numbers x + iy. `axes_px` [2] is scale * exp(i * roll), so that the image position of
        # `normalized_points[n]` [L] is centroids_px[n] + axes_px[n] * normalized_points[n].
        centroids_px, axes_px, normalized_points, _, eye_openness = normalize_shapes(prediction_pair, landmark_groups)
        rigid_displacement = (
            centroids_px[1] - centroids_px[0] + (axes_px[1] - axes_px[0]) * normalized_points[0]
        ) / axes_px[0]
        rigid_squared_errors.append(np.square(np.abs(rigid_displacement)).mean())
        part_squared_errors.append(
            np.bincount(
                landmark_groups.group_indices,
                np.square(np.abs(normalized_points[1] - normalized_points[0])) * landmark_groups.landmark_weights,
            )
        )
        eye_errors.append(abs(eye_openness[1] - eye_openness[0]))
    return replace(
        aligner.thresholds,
        rigid_jitter=JITTER_MARGIN * float(np.median(rigid_squared_errors) ** 0.5),
        part_jitter=JITTER_MARGIN * float(np.median(part_squared_errors) ** 0.5),
        eye_jitter=JITTER_MARGIN * float(np.median(eye_errors)),
    )
