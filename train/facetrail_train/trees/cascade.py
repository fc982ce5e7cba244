"""Trains the cascade of regression trees: first whole-face stages, then per-part stages."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator

from facetrail.align.aligner import Aligner
from facetrail.align.cascade import Cascade
from facetrail.core.schemes import Scheme
from facetrail_kernels.device import CPU
from facetrail_train.dataset import TrainingDataset
from facetrail_train.device import seed_generators
from facetrail_train.progress import log_message
from facetrail_train.recipe import Recipe, TreeSettings
from facetrail_train.trees.boosting import fit_stage
from facetrail_train.trees.initialization import fit_blend, perturb_landmarks, project_with_pose_noise
from facetrail_train.trees.samples import TreeSamples

FREAK_RADII = (0.667, 0.5, 0.361, 0.25, 0.167, 0.111, 0.083)  # The relative radii of the FREAK pattern's rings.


def make_freak_pattern(radius: float) -> np.ndarray:
    """Return the offsets, float32 [43, 2], of a center and seven rings of six points, the outermost at `radius`."""
    rings = [
        ring_radius * np.exp(1j * np.pi / 3 * (np.arange(6) + i % 2 / 2)) for i, ring_radius in enumerate(FREAK_RADII)
    ]
    offsets = np.concatenate([[0], *rings]) * radius / FREAK_RADII[0]
    return np.column_stack([offsets.real, offsets.imag]).astype(np.float32)


def _sample_initial_shapes(
    cascade: Cascade, samples: TreeSamples, settings: TreeSettings, rng: Generator
) -> np.ndarray:
    """Return K = `settings.starts` initial shapes for each of the N `samples`, as [N, K, L, 3].

    The last axis is x and y, normalized by the crop's side, and visibility. Shape 0 is the one that `cascade` computes
    at inference. The others have the same visibility. Their points are projections of the 3D face with a random
    rotation if `settings.pose_noise_deg` is set, and otherwise 2D perturbations of shape 0.
    """
    inference_shapes = cascade.initialize_shapes(CPU, samples.heatmap_means, samples.rigid_points, samples.visibility)
    initial_shapes = np.repeat(inference_shapes[:, None], settings.starts, 1)
    for shape_index in range(1, settings.starts):
        if settings.pose_noise_deg:
            initial_shapes[:, shape_index, :, :2] = project_with_pose_noise(
                cascade.face_mm, samples.poses, settings.pose_noise_deg, rng
            )
        else:
            initial_shapes[:, shape_index, :, :2] = perturb_landmarks(inference_shapes[..., :2], rng)
    return initial_shapes


def fit_cascade(
    cascade: Cascade,
    train_samples: TreeSamples,
    validation_samples: TreeSamples,
    scheme: Scheme,
    settings: TreeSettings,
    rng: Generator,
) -> None:
    """Fit the initialization of `cascade` and append its stages, in place, logging the errors after each stage.

    `settings.start` selects the initialization, and `settings.starts` is the number of initial shapes per sample.
    Training stops early after a stage that lowers the validation error by a fraction below `settings.least_gain`; with
    `whole_face_stages` "until_overfit", the first such whole-face stage switches to per-part stages instead.
    """
    if settings.start == "mean":
        cascade.mean_shape = train_samples.true_shapes[..., :2].mean(0)
    elif settings.start == "blend":
        cascade.blend = fit_blend(train_samples)
    train_shapes = _sample_initial_shapes(cascade, train_samples, settings, rng)
    validation_shapes = cascade.initialize_shapes(
        CPU, validation_samples.heatmap_means, validation_samples.rigid_points, validation_samples.visibility
    )
    validation_error = validation_samples.compute_error_percent(validation_shapes)
    log_message(
        "validation error, % of the face's size: "
        f"heatmap means {validation_samples.compute_error_percent(validation_samples.heatmap_means):.3f}, "
        f"rigid face {validation_samples.compute_error_percent(validation_samples.rigid_points):.3f}, "
        f"initial shape {validation_error:.3f}"
    )
    is_per_part = False
    for stage_index, (input_kind, radius) in enumerate(settings.stages):
        if isinstance(settings.whole_face_stages, int):
            is_per_part = stage_index >= settings.whole_face_stages
        parts = list(scheme.parts.values()) if is_per_part else [list(range(len(scheme)))]
        pattern = make_freak_pattern(radius)
        weights = np.repeat(train_samples.weights, settings.starts, 0)
        residuals = (train_samples.true_shapes[:, None] - train_shapes).reshape(weights.shape)
        if settings.robust and (settings.start == "blend" or stage_index >= len(settings.stages) // 2):
            weights[..., :2] /= np.hypot(1, np.linalg.norm(residuals[..., :2], axis=2, keepdims=True) / settings.robust)
        features = train_samples.extract_features(input_kind, train_shapes, pattern)
        stage = fit_stage(features, pattern, residuals, weights, parts, settings, rng)
        del features  # It is large, and would stay allocated while the next stage's are extracted.
        if input_kind == "heatmaps":
            cascade.map_stages.append(stage)
        else:
            cascade.grey_stages.append(stage)

        train_shapes = train_samples.true_shapes[:, None] - residuals.reshape(train_shapes.shape)
        train_error = train_samples.compute_error_percent(train_shapes[:, 0])
        previous_error = validation_error
        validation_shapes = validation_samples.refine_shapes(input_kind, validation_shapes, stage)
        validation_error = validation_samples.compute_error_percent(validation_shapes)
        log_message(
            f"stage {stage_index + 1} ({input_kind}, {len(parts)} parts): "
            f"training {train_error:.3f}, validation {validation_error:.3f}"
        )
        min_relative_improvement = settings.least_gain
        has_plateaued = (
            min_relative_improvement is not None
            and previous_error - validation_error < min_relative_improvement * previous_error
        )
        if settings.whole_face_stages == "until_overfit" and not is_per_part:
            is_per_part = train_error < validation_error or has_plateaued
        elif has_plateaued:
            break


def train_trees(recipe: Recipe, dataset: TrainingDataset, aligner: Aligner) -> None:
    """Sample training and validation crops, and fit `aligner.cascade` on them in place.

    It reseeds torch from `recipe.seed`. `recipe.trees.faces` is the number of training crops.
    """
    settings = recipe.trees
    source_weights = recipe.data.tree_faces
    rng = seed_generators(recipe.seed)
    input_kinds = {input_kind for input_kind, _ in settings.stages}
    augmentation = settings.augmentation or replace(recipe.augmentation, rough_share=0.05)
    train_indices = dataset.sample_face_indices(settings.faces, rng, source_weights=source_weights)
    train_samples = TreeSamples(dataset, aligner, train_indices, augmentation, input_kinds)
    # Validation uses the same weights and augmentation, so that the two errors are comparable.
    validation_indices = dataset.sample_face_indices(
        max(32, settings.faces // 10), rng, use_validation=True, source_weights=source_weights
    )
    validation_samples = TreeSamples(dataset, aligner, validation_indices, augmentation, input_kinds)
    fit_cascade(aligner.cascade, train_samples, validation_samples, dataset.scheme, settings, rng)
