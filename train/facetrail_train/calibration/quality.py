"""Calibrates `quality` on clean and degraded crops of validation faces."""

from dataclasses import replace

import numpy as np

from facetrail.align.aligner import Aligner
from facetrail.align.quality import MAX_GOOD_ERROR, compute_error_scale, predict_quality
from facetrail.core.schemes import Scheme
from facetrail.engine.scheduler import Scheduler
from facetrail_train.calibration.logistic import fit_logistic
from facetrail_train.dataset import TrainingDataset
from facetrail_train.device import seed_generators
from facetrail_train.progress import log_message, show_progress
from facetrail_train.recipe import Recipe
from facetrail_train.settings import Augmentation

BATCH_SIZE = 32
MIN_FACE_COUNT = 30  # With fewer validation faces, the model has no `quality`.
MAX_SAMPLES_PER_FACE = 40  # Limits the number of crops, on average over the faces.
# Inference centers its crops, so few of these are coarse. Those supply examples of failed alignments.
DEGRADED_AUGMENTATION = Augmentation(
    rough_share=0.04,
    shift=(0.012, 0.15),
    scale=(0.03, 0.3),
    turn_deg=(3, 70),
    stretch=0,
    occluded_share=0.5,
    degraded_share=0.6,
)
CLEAN_AUGMENTATION = replace(DEGRADED_AUGMENTATION, rough_share=0, occluded_share=0, degraded_share=0)


def compute_relative_errors(predicted_px: np.ndarray, true_px: np.ndarray, scheme: Scheme) -> np.ndarray:
    """Return each face's normalized mean landmark error [N], which `quality` predicts.

    Both arrays are [N, L, 2], and `true_px` is NaN where a point has no label. Added pupils are excluded.
    """
    landmark_slice = slice(scheme.landmark_count)
    error_px = np.nanmean(np.linalg.norm(predicted_px[:, landmark_slice] - true_px[:, landmark_slice], axis=2), 1)
    return error_px / compute_error_scale(np.where(np.isnan(true_px), predicted_px, true_px), scheme)


def train_quality(recipe: Recipe, dataset: TrainingDataset, aligner: Aligner) -> np.ndarray | None:
    """Return the logistic regression weights of `quality`, fitted on alternating clean and degraded batches.

    Returns None if fewer than `MIN_FACE_COUNT` validation faces are sampled. It reseeds torch from `recipe.seed`, and
    logs the Brier score.
    """
    # Pseudo-labels are excluded by default: they are closer to a student's predictions than the ground truth is.
    source_names = list(dataset.source_weights)
    pseudo_labeled_names = {
        source_names[i] for i in np.unique(dataset.source_indices[dataset.labels.is_pseudo_labeled])
    }
    source_weights = recipe.data.quality_faces or {
        name: weight for name, weight in recipe.data.faces.items() if name not in pseudo_labeled_names
    }
    face_indices = dataset.sample_face_indices(
        recipe.quality_samples, seed_generators(recipe.seed), use_validation=True, source_weights=source_weights
    )
    face_count = len(np.unique(face_indices[dataset.is_validation_face[face_indices]]))
    if face_count < MIN_FACE_COUNT:
        log_message(f"quality: not calibrated, since it needs {MIN_FACE_COUNT} validation faces and has {face_count}")
        return None
    face_indices = face_indices[: MAX_SAMPLES_PER_FACE * face_count]
    feature_batches, error_batches = [], []
    for batch_start in show_progress("quality", range(0, len(face_indices), BATCH_SIZE)):
        augmentation = DEGRADED_AUGMENTATION if batch_start // BATCH_SIZE % 2 else CLEAN_AUGMENTATION
        samples = dataset.sampler.sample_host_batch(
            face_indices[batch_start : batch_start + BATCH_SIZE], aligner.crop_config, augmentation
        )
        alignments = Scheduler(aligner.backend).run_task(aligner.align_crops(samples.crops))
        true_px = np.where(samples.weights[..., None] == 1, samples.points_px, np.nan)
        feature_batches.append(alignments["quality_features"])
        error_batches.append(compute_relative_errors(alignments["points_px"], true_px, dataset.scheme))
    features = np.concatenate(feature_batches)
    is_accurate = np.concatenate(error_batches) < MAX_GOOD_ERROR
    logistic_weights = fit_logistic(features, is_accurate).astype(np.float32)
    brier_score = np.square(predict_quality(features, logistic_weights) - is_accurate).mean()
    log_message(
        f"quality: {is_accurate.mean():.1%} of the alignments are accurate; "
        f"Brier score {brier_score:.3f}, baseline {is_accurate.var():.3f}"
    )
    return logistic_weights
