"""Trains the face detector."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from facetrail.detect.detector import CELL_PX, SIDE_RANGE_PX
from facetrail.model.detector_network import DetectorNetwork
from facetrail_train.augment.transforms import make_pixel_grid
from facetrail_train.device import use_mixed_precision
from facetrail_train.networks.tiles import LABEL_FROM_LANDMARKS, LABEL_IGNORED, TILE_PX, TileSampler
from facetrail_train.networks.training_loop import Losses, run_training_loop
from facetrail_train.settings import Schedule

# Added to a face's normalized distance to exclude the face. From this distance on, a cell is entirely negative.
EXCLUSION_DISTANCE = 2


class DetectorTargets(NamedTuple):
    """The training targets of the M x M cells of N tiles."""

    positive_weights: Tensor  # [N, M, M]: above 0 near the center of a face
    negative_weights: Tensor  # [N, M, M]: the cost of a false positive, which falls from 1 to 0 near any face
    roi_targets: Tensor  # [N, 4, M, M]: the nearest face's x and y offset and log side in cells, and its roll
    roi_weights: Tensor  # [N, 4, M, M]: the loss weight of each of those


def compute_detector_targets(faces: Tensor) -> DetectorTargets:
    """Return the targets for `faces` [N, K, 5], whose columns are x, y, side in pixels, roll and label kind."""
    cell_x, cell_y = ((coordinate + 0.5) * CELL_PX - 0.5 for coordinate in make_pixel_grid(TILE_PX // CELL_PX))
    min_side_px, max_side_px = SIDE_RANGE_PX
    x, y, side_px, _, label_kind = faces[..., None, None].unbind(2)
    # [N, K, M, M], normalized so that a cell is positive up to 1.
    distances = ((x - cell_x) ** 2 + (y - cell_y) ** 2).sqrt_() / (0.14 * side_px).clamp(0.75 * CELL_PX)
    is_background = (side_px == 0) | (side_px >= 2 * max_side_px)
    negative_distances = torch.where(is_background, distances + EXCLUSION_DISTANCE, distances)
    negative_weights = negative_distances.amin(1).sub_(1).clamp_(0, 1)
    is_target = (label_kind != LABEL_IGNORED) & (side_px >= 0.9 * min_side_px) & (side_px <= 1.1 * max_side_px)
    distances = torch.where(is_target, distances, distances + EXCLUSION_DISTANCE)
    min_distances, nearest_indices = distances.flatten(2).min(1)
    positive_cell_counts = (distances <= 1).sum((2, 3))[..., None]

    # From here on, each value is that of the cell's nearest face, [N, M, M].
    nearest_faces = torch.cat([faces, positive_cell_counts], 2).gather(1, nearest_indices[..., None].expand(-1, -1, 6))
    x, y, side_px, roll_rad, label_kind, cell_counts = nearest_faces.view(*negative_weights.shape, 6).unbind(3)
    side_cells = side_px.clamp(min_side_px / 2) / CELL_PX
    has_landmarks = label_kind == LABEL_FROM_LANDMARKS
    roi_targets = torch.stack([(x - cell_x) / CELL_PX, (y - cell_y) / CELL_PX, side_cells.log(), roll_rad], 1)
    # A box has no roll, and is less accurate than an ROI from landmarks.
    roll_weights = torch.full_like(x, 0.3).masked_fill(~has_landmarks, 0)
    roi_weights = torch.stack([1 / side_cells, 1 / side_cells, torch.full_like(x, 0.6), roll_weights], 1)
    roi_weights = torch.where(has_landmarks[:, None], 2 * roi_weights, roi_weights)
    positive_weights = (min_distances.view(x.shape) <= 1) * cell_counts.clamp(1).rsqrt()
    return DetectorTargets(positive_weights, negative_weights, roi_targets, roi_weights)


def compute_detector_losses(predictions: Tensor, targets: DetectorTargets) -> Losses:
    """Return the focal loss of the face logits and the L1 loss of the ROIs in `predictions` [N, 5, M, M].

    Channel 0 is the face logit, and channels 1 to 4 have the layout of `targets.roi_targets`.
    """
    logits = predictions[:, 0]
    positive_weights = targets.positive_weights
    probabilities = torch.sigmoid(logits)
    total_weight = positive_weights.sum().clamp(min=1)
    positive_loss = -positive_weights * (1 - probabilities) * logsigmoid(logits)
    negative_loss = -targets.negative_weights * probabilities**2 * logsigmoid(-logits)
    roi_loss = (predictions[:, 1:] - targets.roi_targets).abs() * targets.roi_weights * positive_weights[:, None]
    return {"face": (positive_loss + negative_loss).sum() / total_weight, "roi": roi_loss.sum() / total_weight}


def train_detector(
    network: DetectorNetwork, tile_sampler: TileSampler, schedule: Schedule, seed: int, checkpoint_path: Path
) -> float:
    """Train `network` in place, resuming from `checkpoint_path` if it exists, and return the samples per second."""

    def compute_batch_losses() -> Losses:
        """Sample a batch of tiles, and return its losses."""
        tiles, faces = tile_sampler.sample_tiles(schedule.batch)
        with use_mixed_precision():
            predictions = network(tiles)
        return compute_detector_losses(predictions, compute_detector_targets(faces))

    return run_training_loop("detector", network, compute_batch_losses, schedule, seed, checkpoint_path)
