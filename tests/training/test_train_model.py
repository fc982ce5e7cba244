"""End-to-end training of recipes on the tiny dataset."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from facetrail.core.errors import UsageError
from facetrail.core.schemes import load_scheme
from facetrail.engine.pipeline import Pipeline
from facetrail.engine.scheduler import Scheduler
from facetrail.model.bundle import CropConfig, find_model
from facetrail.model.landmark_network import build_landmark_network
from facetrail_kernels.device import CPU
from facetrail_train.cli import train
from facetrail_train.dataset import TrainingDataset
from facetrail_train.device import copy_to_device, get_training_device, seed_generators
from facetrail_train.networks.landmarks import compute_heatmap_means_px, compute_landmark_losses
from facetrail_train.recipe import list_bundled_recipes, load_recipe
from facetrail_train.settings import NetworkSettings, Schedule
from facetrail_train.train_model import train_model
from support.astronaut import compute_pipeline_rows, render_astronaut
from support.training import DEFAULT_MODEL, load_reduced_recipe


def compute_training_error_px(recipe, data_directory, model_directory):
    """Return the model's mean landmark error on the one training face, from a slightly offset ROI."""
    dataset = TrainingDataset(recipe, data_directory)
    aligner = Pipeline(find_model(str(model_directory)), "cpu").aligner
    task = aligner.align_once(dataset.get_frames([0]), dataset.faces.rois + np.array([4, -3, 0, 0.1]))
    [alignment] = Scheduler(aligner.backend).run_task(task)
    return np.linalg.norm(alignment["points_px"] - dataset.faces.points_px[0], axis=1).mean()


def test_training_produces_a_complete_model_that_fits_its_one_image(data_directory, tmp_path):
    recipe = load_recipe(str(data_directory / "tiny.toml"))
    train_model(recipe, data_directory, tmp_path / "model", tmp_path / "checkpoints")
    assert compute_training_error_px(recipe, data_directory, tmp_path / "model") < 2
    pipeline = Pipeline(find_model(str(tmp_path / "model")), "cpu")
    dataset = TrainingDataset(recipe, data_directory)
    scheduler = Scheduler(pipeline.backend)
    [alignment] = scheduler.run_task(pipeline.aligner.align_once(dataset.get_frames([0]), dataset.faces.rois))
    assert alignment["visibility"][17:].min() > 0.9  # although the dataset has no visibility labels
    [prediction] = scheduler.run_task(
        pipeline.networks.tracking_network.predict_landmarks(dataset.get_frames([0]), dataset.faces.rois)
    )
    assert np.linalg.norm(prediction["points_px"] - alignment["points_px"], axis=1).mean() < 4
    with pytest.raises(UsageError, match="already exists"):
        train(data_directory, tmp_path / "model")
    with pytest.raises(UsageError, match="other settings"):
        train_model(replace(recipe, seed=4), data_directory, tmp_path / "other", tmp_path / "checkpoints")


@pytest.mark.parametrize(
    "recipe_name", [recipe_name for recipe_name in list_bundled_recipes() if recipe_name.startswith("ablation")]
)
def test_each_ablation_trains_trees_that_improve_on_the_initial_shape(data_directory, tmp_path, recipe_name):
    recipe = load_reduced_recipe(recipe_name, faces=96, starts=3, trees_per_part=20, shrinkage=0.4)
    trees = replace(
        recipe.trees, pattern_radii=recipe.trees.pattern_radii[::5], grey_radii=recipe.trees.grey_radii[::5]
    )
    recipe = replace(recipe, trees=trees)
    train_model(recipe, data_directory, tmp_path / "model", tmp_path / "checkpoints")
    model = find_model(str(tmp_path / "model"))
    pipeline = Pipeline(model, "cpu")
    cascade = pipeline.aligner.cascade
    assert (cascade.mean_shape is not None) == ("mean" in recipe_name)
    assert (len(cascade.subsets) == 0) == ("dcfe" in recipe_name)
    assert bool(cascade.grey_stages) == ("grey" in recipe_name)
    assert bool(cascade.map_stages) == ("grey" not in recipe_name)
    has_per_part_stage = any(len(stage.part_start) > 2 for stage in cascade.map_stages + cascade.grey_stages)
    assert has_per_part_stage == ("parts" in recipe_name or "dcfe" in recipe_name)
    for filename in ("network.onnx", "follower.onnx"):
        assert (model.path / filename).read_bytes() == (DEFAULT_MODEL.path / filename).read_bytes()
    seed_generators(0)
    samples = TrainingDataset(recipe, data_directory).sampler.sample_host_batch(
        np.zeros(16, int), model.crop_config, trees.augmentation
    )
    heatmaps, visibility, _ = pipeline.backend.landmark_network(samples.crops)
    true_points = (samples.points_px + 0.5) / model.crop_config.crop_px
    initial_error, final_error = (
        np.abs(
            tested_cascade.predict_shapes(CPU, samples.crops, heatmaps, visibility)[0][:, :68, :2] - true_points
        ).mean()
        for tested_cascade in (replace(cascade, map_stages=[], grey_stages=[]), cascade)
    )
    assert final_error < initial_error


def test_the_paper_network_overfits_four_crops(data_directory):
    """The network has its full depth and width, on the smallest crop that has its odd-sized 5 x 5 level."""
    recipe = load_reduced_recipe("3dde-paper")
    assert build_landmark_network(68, **recipe.network.shape).sides_px == [160, 80, 40, 20, 10, 5, 2, 1]
    torch.manual_seed(0)
    network = build_landmark_network(68, **recipe.network.shape | {"crop_px": 20})
    sampler = TrainingDataset(load_reduced_recipe("labelled"), data_directory).sampler
    samples = sampler.sample_batch(copy_to_device([0] * 4), CropConfig(20, recipe.network.margin), recipe.augmentation)
    optimizer = torch.optim.Adam(network.to(get_training_device()).parameters(), 3e-3)
    for _ in range(150):
        optimizer.zero_grad()
        features = network.extract_features(samples.crops)
        sum(compute_landmark_losses(network, features, samples, copy_to_device([], torch.float32)).values()).backward()
        optimizer.step()
    predicted_px = compute_heatmap_means_px(network(samples.crops)[0], 20)
    true_px = samples.points_px
    assert (predicted_px - true_px).abs().mean() < 0.1 * (true_px - true_px.mean(0)).abs().mean()


def test_the_paper_recipe_produces_a_model_that_runs(data_directory, tmp_path):
    recipe = load_reduced_recipe("3dde-paper", faces=4, starts=3, pattern_radii=[0.1], trees_per_part=2)
    schedule = replace(recipe.network.schedule, steps=1, batch=2, plateau=None)
    network = replace(recipe.network, shape=recipe.network.shape | {"channels": 4}, schedule=schedule)
    recipe = replace(recipe, start_from="default", detector=None, network=network)
    train_model(recipe, data_directory, tmp_path / "model", tmp_path / "checkpoints")
    model = find_model(str(tmp_path / "model"))
    assert model.crop_config == CropConfig(160, 1.3)
    assert len(Pipeline(model, "cpu").aligner.cascade.subsets) == 25
    assert np.isfinite(compute_training_error_px(recipe, data_directory, tmp_path / "model"))


def test_fine_tuning_to_another_scheme_is_reproducible_and_runs(data_directory, tmp_path):
    coco = json.loads((data_directory / "faces.json").read_text())
    ibug_keypoints = np.reshape(coco["annotations"][0]["keypoints"], (68, 3))
    aflw_keypoints = ibug_keypoints[[17, 19, 21, 22, 24, 26, 36, 37, 39, 42, 43, 45, 2, 31, 30, 35, 14, 48, 62, 54, 8]]
    coco["annotations"][0]["keypoints"] = aflw_keypoints.ravel().tolist()
    (data_directory / "aflw.json").write_text(json.dumps(coco))
    recipe = load_reduced_recipe("wflw98", faces=40, trees_per_part=4)
    recipe = replace(
        recipe,
        scheme="aflw21",
        network=NetworkSettings(recipe.network.shape, Schedule(3, 4, 1e-5), int8=False),
        follower=replace(recipe.follower, schedule=Schedule(3, 4, 1e-5)),
        data=replace(recipe.data, faces={"aflw.json": 1, "faces.json": 1}),
    )
    for output_name in ("first", "second"):
        train_model(recipe, data_directory, tmp_path / output_name, tmp_path / f"{output_name}.checkpoints")
    model = find_model(str(tmp_path / "first"))
    assert model.hash == find_model(str(tmp_path / "second")).hash
    rows = compute_pipeline_rows(Pipeline(model, "cpu"), [render_astronaut()[0]] * 3)
    assert rows.points_px.shape == (3, len(load_scheme("aflw21")), 2)
    assert np.linalg.norm(rows.points_px - aflw_keypoints[:, :2], axis=2).mean() < 2.5
