"""Initializes a network from the weights of a parent model."""

from math import isqrt

import numpy as np
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d

from facetrail.align.cascade import Cascade
from facetrail.core.schemes import Scheme
from facetrail.model.bundle import ModelBundle
from facetrail.model.landmark_network import SUMMARY_CELL_CHANNELS
from facetrail_kernels.device import CPU

SUMMARY_WEIGHT_KEY = "summary.2.weight"  # A linear layer with inputs for each cell, so its shape depends on the crop's.


def _load_matching_weights(network: nn.Module, parent_weights: dict[str, Tensor]) -> None:
    """Load those of `parent_weights` for which `network` has a tensor of the same name and shape."""
    shapes = {key: value.shape for key, value in network.state_dict().items()}
    matching_weights = {key: value for key, value in parent_weights.items() if value.shape == shapes.get(key)}
    network.load_state_dict(matching_weights, strict=False)


def find_nearest_landmarks(
    scheme: Scheme, face_mm: np.ndarray, parent_scheme: Scheme, parent_face_mm: np.ndarray
) -> np.ndarray:
    """Return for each point of `scheme` the index of the parent's point of that name, or else of the nearest one.

    Distances are measured in the frontal projections of the two 3D faces [L, 3].
    """
    common_indices = [point_index for point_index, name in enumerate(scheme.points) if name in parent_scheme.points]
    parent_indices = [parent_scheme.points.index(scheme.points[point_index]) for point_index in common_indices]
    translation_mm = (parent_face_mm[parent_indices] - face_mm[common_indices]).mean(0) if common_indices else 0
    nearest_indices = np.linalg.norm(((face_mm + translation_mm)[:, None] - parent_face_mm)[..., :2], axis=2).argmin(1)
    nearest_indices[common_indices] = parent_indices
    return nearest_indices


def load_parent_detector(network: nn.Module, parent: ModelBundle) -> None:
    """Initialize `network` from the parent's detector. Weights of another shape stay unchanged."""
    _load_matching_weights(network, load_file(parent.path / "detector.safetensors"))


def load_parent_landmark_network(
    network: nn.Module, parent: ModelBundle, filename: str, scheme: Scheme, face_mm: np.ndarray
) -> None:
    """Initialize `network` from the parent's `filename`. Weights of another shape stay unchanged.

    The outputs for each point of `scheme`, at `face_mm` [L, 3], are those of the parent's nearest landmark. The weights
    `SUMMARY_WEIGHT_KEY` are resampled to the network's grid of cells.
    """
    parent_weights = load_file(parent.path / filename)
    network_weights = network.state_dict()
    parent_face_mm = Cascade.load(parent.path / "cascade.safetensors", CPU).face_mm
    nearest_indices = find_nearest_landmarks(scheme, face_mm, parent.scheme, parent_face_mm).tolist()
    # "maps" is the heatmap layer, which has one more output after those of the points.
    for layer_name, output_indices in (("maps", [*nearest_indices, -1]), ("visibility", nearest_indices)):
        for key in (f"{layer_name}.weight", f"{layer_name}.bias"):
            parent_weights[key] = parent_weights[key][output_indices]
    if SUMMARY_WEIGHT_KEY in network_weights and SUMMARY_WEIGHT_KEY in parent_weights:
        parent_side_cells, new_side_cells = (
            isqrt(weights[SUMMARY_WEIGHT_KEY].shape[1] // SUMMARY_CELL_CHANNELS)
            for weights in (parent_weights, network_weights)
        )
        weight_grid = (
            parent_weights[SUMMARY_WEIGHT_KEY]
            .float()
            .unflatten(1, (SUMMARY_CELL_CHANNELS, parent_side_cells, parent_side_cells))
        )
        resampled_weights = adaptive_avg_pool2d(weight_grid, new_side_cells).flatten(1)
        parent_weights[SUMMARY_WEIGHT_KEY] = resampled_weights * (parent_side_cells / new_side_cells) ** 2
    _load_matching_weights(network, parent_weights)
