"""Fine-tunes the landmark network's face score, on faces and on the detector's false positives."""

import numpy as np
import torch
from numpy.random import Generator
from torch.nn.functional import binary_cross_entropy_with_logits

from facetrail.align.aligner import Aligner
from facetrail.core.roi_geometry import compute_crop_to_image
from facetrail.engine.scheduler import Scheduler
from facetrail.model.landmark_network import LandmarkNetwork
from facetrail_kernels.crop import crop_frames
from facetrail_kernels.device import CPU
from facetrail_train.dataset import TrainingDataset
from facetrail_train.device import get_training_device, seed_generators
from facetrail_train.networks.candidates import Candidates
from facetrail_train.progress import log_message, show_progress
from facetrail_train.recipe import Recipe

STEP_COUNT = 2000  # The number of optimizer steps.
REALIGNED_FRACTION = 0.7  # The fraction of candidates that are cropped around their alignment, not their detection.


def _extract_candidate_crops(
    dataset: TrainingDataset, candidates: Candidates, aligner: Aligner, rng: Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the uint8 crops [N, S, S, 3] that inference would score, and whether each shows a face [N].

    Ambiguous candidates are omitted. `candidates.rois` is modified in place.
    """
    scene_indices, rois = candidates
    frames = dataset.images.frames
    is_realigned = rng.random(len(rois)) < REALIGNED_FRACTION
    task = aligner.align_once(frames[scene_indices[is_realigned]], rois[is_realigned])
    rois[is_realigned] = Scheduler(aligner.backend).run_task(task)["roi"]
    face_targets = candidates.compute_face_targets(dataset)
    has_target = np.isfinite(face_targets)
    matrices = compute_crop_to_image(aligner.crop_config.expand_rois(rois[has_target]), aligner.crop_px)
    crops = crop_frames(CPU, frames[scene_indices[has_target]], matrices, aligner.crop_px, aligner.crop_px)
    return crops, face_targets[has_target] == 1


def train_face_score(
    network: LandmarkNetwork, recipe: Recipe, dataset: TrainingDataset, candidates: Candidates, aligner: Aligner
) -> None:
    """Train the layers of `network.score` in place, on crops of `candidates` and of labeled faces.

    All other weights are unchanged. It reseeds torch from `recipe.seed`, and logs the training accuracy.
    """
    rng = seed_generators(recipe.seed)
    device = get_training_device()
    candidate_indices = rng.permutation(len(candidates.rois))[: recipe.score_samples]
    candidate_crops, is_face = _extract_candidate_crops(
        dataset, candidates.select_candidates(candidate_indices), aligner, rng
    )
    face_indices = dataset.sample_face_indices(1 + len(candidate_indices) // 5, rng)
    index_batches = np.array_split(face_indices, 1 + len(face_indices) // 256)
    face_crops = np.concatenate(
        [
            dataset.sampler.sample_host_batch(batch, aligner.crop_config, recipe.augmentation).crops
            for batch in index_batches
        ]
    )
    with torch.no_grad():
        crop_batches = torch.from_numpy(np.concatenate([candidate_crops, face_crops])).split(16)
        features = torch.cat(
            [network.extract_features(crops.to(device))[1] for crops in show_progress("score", crop_batches)]
        )
    targets = torch.tensor([*is_face.tolist(), *[True] * len(face_crops)], dtype=torch.float32, device=device)
    optimizer = torch.optim.AdamW(network.score.parameters(), lr=2e-3, weight_decay=0.1)
    learning_rate_scheduler = torch.optim.lr_scheduler.LinearLR(
        optimizer, start_factor=1, end_factor=0, total_iters=STEP_COUNT
    )
    for _ in range(STEP_COUNT):
        batch_indices = torch.from_numpy(rng.integers(len(targets), size=256))
        optimizer.zero_grad()
        binary_cross_entropy_with_logits(
            network.score(features[batch_indices])[:, 0], targets[batch_indices]
        ).backward()
        optimizer.step()
        learning_rate_scheduler.step()
    accuracy = ((network.score(features)[:, 0] > 0) == targets).float().mean()
    log_message(
        f"score: {is_face.sum()} detected faces, {(~is_face).sum()} negatives; training accuracy {accuracy:.1%}"
    )
