"""A minimal recipe and dataset for the tests of training."""

import json
from dataclasses import replace

import cv2
import numpy as np

from facetrail.core.roi_geometry import transform_points
from facetrail.engine.pipeline import Pipeline
from facetrail.model.bundle import find_model
from support.astronaut import PHOTO, compute_pipeline_rows, render_astronaut

DEFAULT_MODEL = find_model("default")
TINY_RECIPE = """
name = "tiny"
scheme = "ibug68"
seed = 3
score_samples = 80
data = { faces = { "faces.json" = 1.0 }, scenes = ["scenes.json"], validation_share = 0 }
detector = { shape = { channels = [8, 8, 16, 16] }, schedule = { steps = 30, batch = 4 } }
trees = { faces = 300, starts = 2, pattern_radii = [0.12, 0.08, 0.06], candidates = 20 }
[network]
schedule = { steps = 250, batch = 8, learning_rate = 0.01 }
blink_share = 0
pinch_share = 0
augmentation = { rough_share = 0, occluded_share = 0, degraded_share = 0 }
[network.shape]
crop_px = 64
encoder_channels = [8, 16, 32, 32]
encoder_blocks = [0, 0, 0]
decoder_channels = [32, 32]
summary_channels = 16
[follower]
schedule = { steps = 150, batch = 8, learning_rate = 0.01 }
blink_share = 0
pinch_share = 0
augmentation = { rough_share = 0, occluded_share = 0, degraded_share = 0 }
[follower.shape]
crop_px = 32
encoder_channels = [8, 16, 32]
encoder_blocks = [0, 0]
decoder_channels = [32]
summary_channels = 16
"""


def write_tiny_dataset(directory):
    """Write one face labeled by the default model, one faceless scene and `tiny.toml` to `directory`, and return it."""
    photo_points_px = compute_pipeline_rows(Pipeline(DEFAULT_MODEL, "cpu"), [PHOTO[:300]]).points_px[0]
    image, affine = render_astronaut()
    keypoints = np.c_[transform_points(affine, photo_points_px), [2] * 68].ravel().tolist()
    cv2.imwrite(str(directory / "face.png"), image[..., ::-1])
    cv2.imwrite(str(directory / "suit.png"), PHOTO[280:, :, ::-1])
    images = [{"id": 0, "file_name": "face.png"}, {"id": 1, "file_name": "suit.png"}]
    annotation = {"id": 7, "image_id": 0, "bbox": [110, 50, 100, 120], "keypoints": keypoints}
    for filename in ("faces.json", "scenes.json"):
        (directory / filename).write_text(json.dumps({"images": images, "annotations": [annotation]}))
    (directory / "tiny.toml").write_text(TINY_RECIPE)
    return directory


def load_reduced_recipe(recipe_name, **tree_settings):
    """Return the bundled recipe `recipe_name` for the tiny dataset, with few samples and `tree_settings` applied."""
    from facetrail_train.recipe import DataSettings, load_recipe

    recipe = load_recipe(recipe_name)
    trees = replace(recipe.trees, candidates=16, **tree_settings)
    return replace(recipe, data=DataSettings({"faces.json": 1}, ["scenes.json"], 0), score_samples=8, trees=trees)


def write_backbone(directory):
    """Write a two-layer DINOv2 with random weights below `directory`, and return its path."""
    import torch
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=16, num_hidden_layers=2, num_attention_heads=1, image_size=32, patch_size=8)
    Dinov2Model(config).save_pretrained(directory / "backbone")
    return directory / "backbone"
