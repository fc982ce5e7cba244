"""Runs a model on labeled faces and computes the metrics of `figures.json`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from facetrail.align.aligner import Aligner
from facetrail.align.quality import MAX_GOOD_ERROR, compute_error_scale
from facetrail.core.errors import UsageError
from facetrail.core.options import Options
from facetrail.core.roi_geometry import ROI_X, compute_roi_distances
from facetrail.core.rotations import compute_euler_angles_deg
from facetrail.core.schemes import Scheme
from facetrail.detect.verification import find_faces
from facetrail.engine.pipeline import Pipeline
from facetrail.engine.scheduler import Scheduler
from facetrail_kernels.frames import FrameBatch
from facetrail_train.calibration.quality import compute_relative_errors
from facetrail_train.data.image_store import ImageStore
from facetrail_train.data.labels import LabeledFaces
from facetrail_train.data.prepared_faces import prepare_faces
from facetrail_train.progress import show_progress

FAILURE_PERCENT = 8.0  # An alignment fails above this error, as a percentage of the outer eye corners' distance.
MAX_MATCH_DISTANCE = 0.35  # A detection matches a labeled face within this distance, normalized by ROI side.
# The half-open ranges of absolute yaw for which errors are reported.
YAW_BINS_DEG = (0, 15), (15, 30), (30, 60), (60, 91)
RELIABILITY_BIN_COUNT = 10  # The number of probability bins in a reliability curve.


@dataclass
class Evaluation:
    """A model's results on N labeled faces."""

    labels: LabeledFaces  # of the N faces, which exclude those that the detector missed
    total_face_count: int  # including the missed faces
    alignments: dict[str, np.ndarray]  # [N] after each of the steps "network", "rigid", "start" and "trees"


def _match_detections(pipeline: Pipeline, frames: FrameBatch, true_rois: np.ndarray) -> np.ndarray:
    """Return the ROI of the detected face nearest to each of `true_rois` [N, 4], or NaN if none is near."""
    scheduler = Scheduler(pipeline.backend)
    matched_rois = np.full_like(true_rois, np.nan)
    for i in show_progress("detect", range(len(true_rois))):
        task = find_faces(pipeline.aligner, pipeline.networks.detector, frames[i : i + 1], Options.min_face_px)
        detected_rois = scheduler.run_task(task)[1]["roi"]
        distances = compute_roi_distances(detected_rois, true_rois[i])
        if (distances < MAX_MATCH_DISTANCE).any():
            matched_rois[i] = detected_rois[distances.argmin()]
    return matched_rois


def run_evaluation(pipeline: Pipeline, labels: LabeledFaces, scheme: Scheme, use_detector: bool) -> Evaluation:
    """Return the alignments of the labeled faces after each step of the model.

    All steps use the same crop: around the labels or, with `use_detector`, around the matching detected face. The steps
    are "network" (heatmap centroids), "rigid" (the projected 3D face), "start" (the trees' initial shape) and "trees"
    (the final shape). Undetected faces are excluded; raises UsageError if all are undetected.
    """
    aligner = pipeline.aligner
    cascade = aligner.cascade
    images = ImageStore()
    faces = prepare_faces(labels, scheme, cascade.face_mm, images)
    frames = images.frames[faces.image_indices]
    rois = faces.rois
    face_indices = np.arange(len(labels))
    if use_detector:
        rois = _match_detections(pipeline, frames, rois)
        face_indices = np.flatnonzero(np.isfinite(rois[:, ROI_X]))
        if not len(face_indices):
            raise UsageError(f"the detector found none of the {len(labels)} labelled faces")
    stageless_cascade = replace(cascade, map_stages=[], grey_stages=[])
    step_cascades = {
        "network": cascade.make_centroid_baseline(),
        "rigid": replace(stageless_cascade, mean_shape=None, blend=None),
        "start": stageless_cascade,
        "trees": cascade,
    }
    scheduler = Scheduler(pipeline.backend)
    alignments = {}
    for step, step_cascade in step_cascades.items():
        step_aligner = Aligner(pipeline.backend, step_cascade, scheme, aligner.crop_config, aligner.thresholds)
        alignments[step] = scheduler.run_task(step_aligner.align_once(frames[face_indices], rois[face_indices]))
    return Evaluation(labels.select_faces(face_indices), len(labels), alignments)


def compute_errors_percent(predicted_px: np.ndarray, true_px: np.ndarray, scheme: Scheme) -> dict[str, np.ndarray]:
    """Return each landmark's error as a percentage of each normalizer: "pupils", "corners" and "height".

    The inputs are [N, L, 2] and the results [N, landmarks], without added pupils. They are NaN where the landmark or
    the normalizer has no label.
    """
    predicted_px = predicted_px[:, : scheme.landmark_count]
    true_px = true_px[:, : scheme.landmark_count]
    right_corner, left_corner = scheme.outer_eye_corners
    normalizers_px = {
        "pupils": np.linalg.norm(true_px[:, scheme.right_eye].mean(1) - true_px[:, scheme.left_eye].mean(1), axis=1),
        "corners": np.linalg.norm(true_px[:, right_corner] - true_px[:, left_corner], axis=1),
        "height": np.nanmax(true_px[..., 1], 1) - np.nanmin(true_px[..., 1], 1),
    }
    error_px = np.linalg.norm(predicted_px - true_px, axis=2)
    return {name: 100 * error_px / length_px[:, None] for name, length_px in normalizers_px.items()}


def compute_face_means(errors: np.ndarray) -> np.ndarray:
    """Return the mean of each row of `errors` [N, L], ignoring NaN and omitting the rows without a finite value."""
    return np.nanmean(errors[np.isfinite(errors).any(1)], 1)


def _compute_rounded_mean(values: np.ndarray) -> float | None:
    """Return the mean of the finite `values` to three decimals, or None if there are none."""
    values = values[np.isfinite(values)]
    return round(float(values.mean()), 3) if len(values) else None


def _compute_recall_at_precision(visibility: np.ndarray, is_occluded: np.ndarray, min_precision: float) -> float | None:
    """Return the highest recall of `is_occluded` [N], in percent, among the thresholds on `visibility` [N].

    Only thresholds with a precision of at least `min_precision`, from 0 to 1, are included. Returns None if no point is
    occluded.
    """
    if not is_occluded.any():
        return None
    sort_indices = np.argsort(visibility)
    # A threshold can't separate equal values.
    split_indices = np.flatnonzero(np.diff(visibility[sort_indices], append=np.inf))
    true_positives = np.cumsum(is_occluded[sort_indices])[split_indices]
    max_true_positives = true_positives[true_positives >= min_precision * (split_indices + 1)].max(initial=0)
    return round(100 * float(max_true_positives / is_occluded.sum()), 3)


def _compute_reliability(probabilities: np.ndarray, frequency_key: str, outcomes: np.ndarray) -> list[dict[str, Any]]:
    """Return a reliability curve, with one entry for each non-empty bin of `probabilities` [N].

    Its keys are "given" (the mean probability), `frequency_key` (the mean of the bool `outcomes` [N]) and "count".
    """
    bin_indices = np.minimum(probabilities * RELIABILITY_BIN_COUNT, RELIABILITY_BIN_COUNT - 1).astype(int)
    bin_masks = (bin_indices == bin_index for bin_index in np.unique(bin_indices))
    return [
        {
            "given": _compute_rounded_mean(probabilities[mask]),
            frequency_key: _compute_rounded_mean(outcomes[mask]),
            "count": int(mask.sum()),
        }
        for mask in bin_masks
    ]


def _compute_occlusion_metrics(predicted_visibility: np.ndarray, true_visibility: np.ndarray) -> dict[str, Any]:
    """Return the precision, recall and reliability of predicting occlusion, where `true_visibility` is not NaN."""
    is_labeled = np.isfinite(true_visibility)
    visibility = predicted_visibility[is_labeled]
    is_occluded = true_visibility[is_labeled] == 0
    return {
        "precision_percent": _compute_rounded_mean(100 * is_occluded[visibility < 0.5]),
        "recall_percent": _compute_rounded_mean(100 * (visibility[is_occluded] < 0.5)),
        "recall_at_precision_80_percent": _compute_recall_at_precision(visibility, is_occluded, min_precision=0.8),
        "reliability": _compute_reliability(visibility, "in_view", ~is_occluded),
    }


def _compute_quality_metrics(qualities: np.ndarray, errors: np.ndarray) -> dict[str, Any] | None:
    """Return the metrics of `qualities` [N] as a predictor of the relative `errors` [N], or None if any is NaN.

    For each error threshold in percent, "faces_with_error_from_percent" counts the faces at or above it, and
    "of_those_in_lowest_tenth" those of them in the lowest decile of quality.
    """
    if np.isnan(qualities).any():
        return None
    is_lowest_decile = np.argsort(np.argsort(qualities)) < len(qualities) / 10
    failure_masks = {
        f"{100 * threshold:g}": errors >= threshold for threshold in (MAX_GOOD_ERROR, FAILURE_PERCENT / 100)
    }
    return {
        "mean": _compute_rounded_mean(qualities),
        "faces_with_error_from_percent": {key: int(mask.sum()) for key, mask in failure_masks.items()},
        "of_those_in_lowest_tenth": {key: int(mask[is_lowest_decile].sum()) for key, mask in failure_masks.items()},
        "reliability": _compute_reliability(qualities, "good", errors < MAX_GOOD_ERROR),
    }


def compute_metrics(evaluation: Evaluation, scheme: Scheme) -> dict[str, Any]:
    """Return the content of `figures.json`. A metric is None if the labels that it needs are missing.

    "found" is the number of evaluated faces. "hidden" has the occlusion metrics of all points with a visibility label,
    and "behind_an_object" those of the points that also have a position label.
    """
    labels = evaluation.labels
    final_alignments = evaluation.alignments["trees"]
    predicted_px = final_alignments["points_px"]
    step_errors = {
        step: compute_errors_percent(alignments["points_px"], labels.points_px, scheme)
        for step, alignments in evaluation.alignments.items()
    }
    pupil_error_px = np.linalg.norm(predicted_px - labels.points_px, axis=2)[:, scheme.pupil_indices]
    corner_nme = compute_face_means(step_errors["trees"]["corners"])
    height_errors = step_errors["trees"]["height"]
    predicted_pose_deg = compute_euler_angles_deg(final_alignments["rotation"])
    yaw_deg = np.abs(np.where(np.isfinite(labels.pose_deg), labels.pose_deg, predicted_pose_deg)[:, 1])
    pose_error_deg = np.abs((predicted_pose_deg - labels.pose_deg + 180) % 360 - 180)
    has_position = np.isfinite(labels.points_px[..., 0])
    relative_errors = compute_relative_errors(predicted_px, labels.points_px, scheme)
    return {
        "faces": evaluation.total_face_count,
        "found": len(labels),
        "nme_percent": {
            step: {name: _compute_rounded_mean(compute_face_means(values)) for name, values in errors.items()}
            for step, errors in step_errors.items()
        },
        "auc_percent": _compute_rounded_mean(100 * (1 - corner_nme / FAILURE_PERCENT).clip(0)),
        "failure_percent": _compute_rounded_mean(100 * (corner_nme > FAILURE_PERCENT)),
        "pose_error_deg": dict(
            zip(("pitch", "yaw", "roll"), map(_compute_rounded_mean, pose_error_deg.T), strict=True)
        ),
        "pupil_error_percent": _compute_rounded_mean(
            100 * pupil_error_px / compute_error_scale(labels.points_px, scheme)[:, None]
        ),
        "quality": _compute_quality_metrics(final_alignments["quality"], relative_errors),
        "hidden": _compute_occlusion_metrics(final_alignments["visibility"], labels.visibility),
        "behind_an_object": _compute_occlusion_metrics(
            final_alignments["visibility"][has_position], labels.visibility[has_position]
        ),
        "nme_height_by_yaw": {
            f"{low}-{min(high, 90)}": _compute_rounded_mean(
                compute_face_means(height_errors[(low <= yaw_deg) & (yaw_deg < high)])
            )
            for low, high in YAW_BINS_DEG
        },
        "nme_height_by_landmark": dict(
            zip(scheme.points[: scheme.landmark_count], map(_compute_rounded_mean, height_errors.T), strict=True)
        ),
    }
