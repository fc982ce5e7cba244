"""Trains a network that predicts landmark heatmaps: the landmark network, the tracking network or the teacher."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from facetrail.model.bundle import CropConfig
from facetrail.model.landmark_network import LandmarkNetwork
from facetrail_train.augment.faces import FaceSamples
from facetrail_train.augment.sampling import WeightedSampler, sample_indices
from facetrail_train.dataset import TrainingDataset
from facetrail_train.device import copy_to_device, use_mixed_precision
from facetrail_train.networks.candidates import Candidates
from facetrail_train.networks.training_loop import Losses, Validation, run_training_loop
from facetrail_train.settings import NO_AUGMENTATION, Augmentation, NetworkSettings

TARGET_SIGMA_CELLS = 0.7  # The standard deviation of a target heatmap.
DISTANCE_LOSS_WEIGHT = 128  # The loss of an error of one crop side, relative to the heatmaps' cross-entropy.
CANDIDATE_FRACTION = 0.1  # The fraction of a batch that is detector candidates, which train only the face score.
CANDIDATE_AUGMENTATION = Augmentation(rough_share=0, shift=(0.03, 0), scale=(0.08, 0), turn_deg=(6, 0), stretch=0)
VALIDATION_BATCH_SIZE = 32


def _compute_cell_centers_px(heatmaps: Tensor, crop_px: int) -> Tensor:
    """Return the crop coordinate [M] of the center of each row or column of `heatmaps` [..., M, M]."""
    cell_count = heatmaps.shape[-1]
    return (torch.arange(cell_count, device=heatmaps.device) + 0.5) * crop_px / cell_count - 0.5


def compute_heatmap_means_px(heatmaps: Tensor, crop_px: int) -> Tensor:
    """Return the expected position [N, L, 2], in crop coordinates, of each of `heatmaps` [N, L, M, M]."""
    centers_px = _compute_cell_centers_px(heatmaps, crop_px)
    return torch.stack([heatmaps.sum(2) @ centers_px, heatmaps.sum(3) @ centers_px], 2)


def compute_landmark_losses(
    network: LandmarkNetwork, features: tuple[Tensor, Tensor], samples: FaceSamples, face_targets: Tensor
) -> Losses:
    """Return the losses of heatmaps, distance, visibility and face score, given the `features` of `samples.crops`.

    `features` is the heatmap logits [N, L + 1, M, M] and the pooled features [N, C]. The last K crops have no
    landmarks, and only `face_targets` [K]: 1 for a face, and otherwise 0. Points outside the crop have no position
    loss.
    """
    crops, points_px, weights, true_visibility = samples
    heatmap_logits, pooled_features = (feature.float() for feature in features)
    face_count = len(points_px)
    crop_px = crops.shape[1]
    heatmap_logits = heatmap_logits.contiguous()
    heatmaps, visibility_logits, score_logits = network.apply_heads(heatmap_logits, pooled_features)
    heatmaps = heatmaps[:face_count]
    heatmap_logits = heatmap_logits[:face_count, :-1]

    weights = weights * ((points_px > 0) & (points_px < crop_px - 1)).all(2)
    weights = weights / weights.sum().clamp(min=1)
    # The Gaussian target is separable, so its cross-entropy needs no 2D target heatmaps.
    offset_cells = (_compute_cell_centers_px(heatmaps, crop_px) - points_px[..., None]) * heatmaps.shape[-1] / crop_px
    target_x, target_y = (-0.5 * (offset_cells / TARGET_SIGMA_CELLS) ** 2).clamp(min=-30).softmax(3).unbind(2)
    expected_logits = ((heatmap_logits * target_x[:, :, None]).sum(3) * target_y).sum(2)
    cross_entropy = heatmap_logits.flatten(2).logsumexp(2) - expected_logits
    error_px = ((compute_heatmap_means_px(heatmaps, crop_px) - points_px).square().sum(2) + 0.01).sqrt()

    has_visibility = true_visibility.isfinite()
    visibility_loss = binary_cross_entropy_with_logits(
        visibility_logits[:face_count], true_visibility.nan_to_num(), reduction="none"
    )
    score_targets = torch.cat([score_logits.new_ones(face_count), face_targets])
    return {
        "heatmaps": (weights * cross_entropy).sum(),
        "distance": (weights * error_px).sum() * DISTANCE_LOSS_WEIGHT / crop_px,
        "visibility": 2 * (visibility_loss * has_visibility).sum() / has_visibility.sum().clamp(min=1),
        "score": binary_cross_entropy_with_logits(score_logits, score_targets),
    }


def train_landmarks(
    network_name: str,
    network: LandmarkNetwork,
    dataset: TrainingDataset,
    candidates: Candidates,
    settings: NetworkSettings,
    seed: int,
    checkpoint_path: Path,
    protocol_indices: np.ndarray | None = None,
    learning_rate_scales: Mapping[Tensor, float] | None = None,
) -> float:
    """Train `network` in place, resuming from `checkpoint_path` if it exists, and return the samples per second.

    `protocol_indices` [N] is each face's annotation protocol, for a network with a head for each protocol.
    `learning_rate_scales` multiplies the learning rate of individual parameters.
    """
    crop_config = CropConfig(settings.shape["crop_px"], settings.margin)
    batch_size = settings.schedule.batch
    candidate_count = max(1, round(batch_size * CANDIDATE_FRACTION))
    face_index_sampler = WeightedSampler(dataset.compute_sampling_probabilities(oversample_rare=settings.favour_rare))
    all_targets = candidates.compute_face_targets(dataset)
    has_target = np.isfinite(all_targets)
    candidate_scene_indices = copy_to_device(candidates.scene_indices[has_target])
    candidate_rois = copy_to_device(candidates.rois[has_target], torch.float32)
    face_targets = copy_to_device(all_targets[has_target], torch.float32)
    face_protocols = None if protocol_indices is None else copy_to_device(protocol_indices)

    def compute_features(crops: Tensor, face_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the network's features. The crops that follow those of `face_indices` use the first protocol."""
        inputs = [crops]
        if face_protocols is not None:
            candidate_protocols = face_indices.new_zeros(len(crops) - len(face_indices))
            inputs.append(torch.cat([face_protocols[face_indices], candidate_protocols]))
        with use_mixed_precision():
            return network.extract_features(*inputs)

    def compute_batch_losses() -> Losses:
        """Sample a batch of faces and candidates, and return its losses."""
        face_indices = face_index_sampler.sample_indices(batch_size - candidate_count)
        candidate_indices = sample_indices(len(candidate_scene_indices), candidate_count)
        candidate_crops, _, _ = dataset.sampler.sample_crops(
            candidate_scene_indices[candidate_indices],
            candidate_rois[candidate_indices],
            crop_config,
            CANDIDATE_AUGMENTATION,
            network.input_channel_count,
        )
        samples = dataset.sampler.sample_batch(
            face_indices,
            crop_config,
            settings.augmentation,
            network.input_channel_count,
            blink_fraction=settings.blink_share,
            pinch_fraction=settings.pinch_share,
            extra_crops=candidate_crops,
        )
        features = compute_features(samples.crops, face_indices)
        return compute_landmark_losses(network, features, samples, face_targets[candidate_indices])

    @torch.no_grad()
    def compute_normalized_errors(face_indices: Tensor) -> Tensor:
        """Return each face's mean error [N] on its labeled points, divided by the crop's side."""
        samples = dataset.sampler.sample_batch(face_indices, crop_config, NO_AUGMENTATION, network.input_channel_count)
        heatmaps = network.apply_heads(*(feature.float() for feature in compute_features(samples.crops, face_indices)))[
            0
        ]
        errors_px = (compute_heatmap_means_px(heatmaps, crop_config.crop_px) - samples.points_px).norm(dim=2)
        is_labeled = samples.weights == 1
        return (errors_px * is_labeled).sum(1) / is_labeled.sum(1) / crop_config.crop_px

    def compute_validation_error() -> tuple[float, str]:
        """Return the mean validation error in percent of face size, and a log suffix with the error per source."""
        face_indices = np.flatnonzero(dataset.is_validation_face)
        batches = copy_to_device(face_indices).split(VALIDATION_BATCH_SIZE)
        normalized_errors = torch.cat([compute_normalized_errors(batch) for batch in batches]).cpu().numpy()
        errors_percent = 100 * crop_config.margin * normalized_errors
        source_indices = dataset.source_indices[face_indices]
        source_error_text = " ".join(
            f"{errors_percent[source_indices == i].mean():.2f}" for i in np.unique(source_indices)
        )
        return errors_percent.mean(), f"; validation error by label file, % of the face's size: {source_error_text}"

    validation = None
    if dataset.is_validation_face.any():
        validation = Validation(compute_validation_error, dataset.count_epoch_steps(batch_size))
    return run_training_loop(
        network_name,
        network,
        compute_batch_losses,
        settings.schedule,
        seed,
        checkpoint_path,
        validation,
        learning_rate_scales,
    )
