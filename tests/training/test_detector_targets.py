"""The detector's training tiles and their targets."""

import json
import shutil

import numpy as np
import pytest
import torch

from facetrail.detect.detector import CELL_PX
from facetrail.engine.pipeline import Pipeline
from facetrail_train.dataset import TrainingDataset
from facetrail_train.device import copy_to_device, seed_generators
from facetrail_train.networks.detector import compute_detector_targets
from facetrail_train.networks.tiles import LABEL_FROM_BOX, LABEL_FROM_LANDMARKS, LABEL_IGNORED, TileSampler
from facetrail_train.recipe import load_recipe
from support.training import DEFAULT_MODEL


def test_tile_targets_agree_with_the_bundled_detector(data_directory, tmp_path):
    copied_directory = shutil.copytree(data_directory, tmp_path / "data")
    scenes = json.loads((data_directory / "scenes.json").read_text())
    scenes["annotations"][0]["bbox"] = [112, 55, 96, 118]
    (copied_directory / "scenes.json").write_text(json.dumps(scenes))
    seed_generators(0)
    tiles, faces = TileSampler(
        TrainingDataset(load_recipe(str(data_directory / "tiny.toml")), copied_directory)
    ).sample_tiles(64)
    positive_weights, negative_weights, roi_targets, roi_weights = (
        tensor.cpu().numpy() for tensor in compute_detector_targets(faces)
    )
    [predictions] = Pipeline(DEFAULT_MODEL, "cpu").backend.detector(tiles.cpu().numpy())
    logits = predictions[:, 0]
    assert np.median(logits[positive_weights > 0]) > 0
    assert np.percentile(logits[negative_weights == 1], 99.8) < 0
    has_roll_target = (positive_weights > 0) & (roi_weights[:, 3] > 0)
    roi_errors = np.abs(predictions[:, 1:] - roi_targets).transpose(0, 2, 3, 1)[has_roll_target]
    assert (np.median(roi_errors, 0) < [0.2, 0.2, 0.1, 0.1]).all()


def test_targets_of_valid_ignored_oversized_and_padding_faces():
    faces = [
        [59.5, 43.5, 32, 0.3, LABEL_FROM_LANDMARKS],
        [19.5, 99.5, 20, 0, LABEL_IGNORED],
        [99, 99, 300, 0, LABEL_FROM_BOX],
        [0] * 5,
    ]
    [positive_weights], [negative_weights], [roi_targets], [roi_weights] = (
        tensor.cpu().numpy() for tensor in compute_detector_targets(copy_to_device([faces], torch.float32))
    )
    assert np.argwhere(positive_weights).tolist() == [[5, 7]]
    assert roi_targets[:, 5, 7] == pytest.approx([0, 0, np.log(32 / CELL_PX), 0.3])
    assert roi_weights[:, 5, 7] == pytest.approx([0.5, 0.5, 1.2, 0.6])
    assert negative_weights[[5, 5, 12, 12, 0], [7, 8, 2, 12, 0]] == pytest.approx([0, 1 / 3, 0, 1, 1])
