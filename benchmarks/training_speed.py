"""Measures the training throughput of each network of a recipe, on a dataset generated from the demo clip."""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np

from facetrail import export
from facetrail.core.options import Options
from facetrail.engine.tracer import Tracer
from facetrail.model.detector_network import DetectorNetwork
from facetrail.model.landmark_network import TrackingNetwork, build_landmark_network
from facetrail.tables.writers import write_parquet
from facetrail_train.dataset import TrainingDataset
from facetrail_train.device import get_training_device
from facetrail_train.networks.candidates import Candidates
from facetrail_train.networks.detector import train_detector
from facetrail_train.networks.landmarks import train_landmarks
from facetrail_train.networks.tiles import TileSampler
from facetrail_train.recipe import DataSettings, load_recipe

DEMO_PATH = Path(__file__).parents[1] / "demo/astronaut.mp4"
H100_TARGET_SAMPLES_PER_S = 30_000  # for the landmark network of the recipe `default`
BACKGROUND_ROI_COUNT = 100  # the ROIs without a face that are the landmark networks' negative samples


def write_dataset(directory: Path) -> DataSettings:
    """Write a training dataset to `directory`, and return the recipe's `[data]` section for it.

    faces.json is a COCO export of demo.parquet, the default model's table of the demo clip, and has the sampling weight
    1. negatives.json is a COCO file of noise.png, without annotations. The validation fraction is 0.
    """
    video_results = Tracer(device="cpu").video(DEMO_PATH, Options())
    with (directory / "demo.parquet").open("wb") as file:
        write_parquet(file, video_results, lambda: video_results.metadata)
    export(directory / "demo.parquet", "coco", directory / "faces.json")
    noise_image = np.random.default_rng(0).integers(0, 256, size=(300, 400, 3), dtype=np.uint8)
    cv2.imwrite(str(directory / "noise.png"), noise_image)
    negative_labels = {"images": [{"id": 0, "file_name": "noise.png"}], "annotations": []}
    (directory / "negatives.json").write_text(json.dumps(negative_labels))
    return DataSettings(faces={"faces.json": 1}, scenes=["faces.json", "negatives.json"], validation_share=0)


def main() -> None:
    """Train each network of `--recipe` for `--steps` steps on a temporary dataset, and print its samples per second.

    Networks that the recipe omits are skipped. On a GPU, the landmark network's throughput is also compared with
    H100_TARGET_SAMPLES_PER_S.
    """
    is_on_gpu = get_training_device().type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="default" if is_on_gpu else "labelled", help="The recipe's name or path.")
    parser.add_argument("--steps", type=int, default=500 if is_on_gpu else 40, help="The step count for each network.")
    arguments = parser.parse_args()
    with TemporaryDirectory() as directory:
        recipe = replace(load_recipe(arguments.recipe), data=write_dataset(Path(directory)), teacher=None)
        dataset = TrainingDataset(recipe, Path(directory))
        candidates = Candidates(*dataset.sample_background_rois(BACKGROUND_ROI_COUNT, np.random.default_rng(0)))
        # In a recipe, "network" is the landmark network and "follower" is the tracking network.
        for network_name, settings in (
            ("detector", recipe.detector),
            ("network", recipe.network),
            ("follower", recipe.follower),
        ):
            if not settings:
                continue
            checkpoint_path = Path(directory, network_name)
            settings = replace(settings, schedule=replace(settings.schedule, steps=arguments.steps, plateau=None))
            if network_name == "detector":
                network = DetectorNetwork(**settings.shape)
                samples_per_s = train_detector(
                    network, TileSampler(dataset), settings.schedule, seed=0, checkpoint_path=checkpoint_path
                )
            else:
                create_network = TrackingNetwork if network_name == "follower" else build_landmark_network
                network = create_network(len(dataset.scheme), **settings.shape)
                samples_per_s = train_landmarks(
                    network_name, network, dataset, candidates, settings, seed=0, checkpoint_path=checkpoint_path
                )
            report_line = f"{network_name}: {samples_per_s:.0f} samples/s on {get_training_device()}"
            if is_on_gpu and network_name == "network":
                target_status = "met" if samples_per_s >= H100_TARGET_SAMPLES_PER_S else "MISSED"
                report_line += f" (target: {H100_TARGET_SAMPLES_PER_S}, {target_status})"
            print(report_line)


if __name__ == "__main__":
    main()
