"""Produces every file of a model, in order. A network that is complete in the checkpoint directory is reused."""

import shutil
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from facetrail.align.aligner import Aligner
from facetrail.align.alignment_records import make_alignment_dtype
from facetrail.align.cascade import Cascade
from facetrail.align.landmark_predictor import LandmarkPredictor
from facetrail.core.errors import UsageError
from facetrail.core.schemes import load_scheme
from facetrail.model.backend import Backend, InferenceFunction, load_onnx_network
from facetrail.model.bundle import CropConfig, ModelBundle, find_model, list_weight_files
from facetrail.model.detector_network import DetectorNetwork
from facetrail.model.landmark_network import LandmarkNetwork, TrackingNetwork, build_landmark_network
from facetrail.model.thresholds import Thresholds
from facetrail.model.torch_backend import wrap_torch_module
from facetrail_kernels.device import CPU
from facetrail_train.calibration.appearance import compute_mean_appearance
from facetrail_train.calibration.pose import train_pose_correction
from facetrail_train.calibration.quality import train_quality
from facetrail_train.calibration.thresholds import calibrate_detection_thresholds, calibrate_jitter_thresholds
from facetrail_train.checkpoints import (
    STAGING_DIRECTORY_NAME,
    get_checkpoint_path,
    get_pseudo_label_paths,
    prepare_checkpoint_directory,
)
from facetrail_train.dataset import TrainingDataset
from facetrail_train.device import seed_generators
from facetrail_train.export.bundle import export_network, write_model_description
from facetrail_train.networks.candidates import Candidates, find_candidates
from facetrail_train.networks.detector import train_detector
from facetrail_train.networks.face_score import train_face_score
from facetrail_train.networks.fine_tune import load_parent_detector, load_parent_landmark_network
from facetrail_train.networks.landmarks import train_landmarks
from facetrail_train.networks.tiles import TileSampler
from facetrail_train.recipe import Recipe, TeacherSettings
from facetrail_train.settings import NetworkSettings
from facetrail_train.trees.cascade import train_trees
from facetrail_train.trees.initialization import make_ransac_subsets, make_smoothing_matrix

CALIBRATION_IMAGE_COUNT = 128  # The number of images that set a network's int8 activation ranges.


@torch.no_grad()
def _validate_networks(recipe: Recipe, parent_model: ModelBundle | None) -> None:
    """Raise UsageError if a network of `recipe` can't be built or reused, before any training starts.

    A landmark network that is copied from `parent_model` must have the landmarks of `recipe.scheme`. Each section's
    `shape` must be valid constructor arguments: the detector is constructed, and the landmark network (`network`) and
    the tracking network (`follower`) are also run on one zero crop.
    """
    scheme = load_scheme(recipe.scheme)
    if (
        parent_model
        and not recipe.network
        and parent_model.scheme.points[: parent_model.scheme.landmark_count] != scheme.points
    ):
        raise UsageError(
            f"{recipe.start_from}: its landmarks differ from those of the scheme {scheme.name}, "
            "so the recipe needs a [network] section"
        )
    section_name = "detector"
    try:
        if recipe.detector:
            DetectorNetwork(**recipe.detector.shape)
        for section_name, settings, channel_count in (("network", recipe.network, 3), ("follower", recipe.follower, 1)):
            if settings:
                crop_px = settings.shape["crop_px"]
                crops = torch.zeros((1, crop_px, crop_px, channel_count), dtype=torch.uint8)
                _create_heatmap_network(section_name, len(scheme), settings).eval()(crops)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"{recipe.name}: {section_name}.shape is not a valid network configuration ({error})"
        ) from error


def _create_heatmap_network(network_name: str, point_count: int, settings: NetworkSettings) -> LandmarkNetwork:
    """Return a tracking network if `network_name` is "follower", or else a landmark network, with random weights."""
    if network_name == "follower":
        return TrackingNetwork(point_count, **settings.shape)
    return build_landmark_network(point_count, **settings.shape)


class _ModelTrainer:
    """The steps of training. Each writes its files to the staging directory, which `publish_model` copies."""

    def __init__(
        self, recipe: Recipe, dataset: TrainingDataset, parent: ModelBundle | None, checkpoint_directory: Path
    ) -> None:
        self._recipe = recipe
        self._dataset = dataset
        self._parent = parent
        self._checkpoint_directory = checkpoint_directory
        self._staging_directory = checkpoint_directory / STAGING_DIRECTORY_NAME
        self._network_configs: dict[str, dict[str, Any]] = {}
        # The parent's thresholds are valid only for its own networks.
        self._thresholds = parent.thresholds if parent and not (recipe.detector or recipe.network) else Thresholds()

    def _reset_generators(self) -> np.random.Generator:
        """Reseed torch and return a new generator. Every step calls this, so a skipped step affects no other."""
        return seed_generators(self._recipe.seed)

    def _load_exported_network(self, network_name: str) -> InferenceFunction:
        """Return the staged ONNX graph `network_name` as a function on arrays."""
        return load_onnx_network(self._staging_directory / f"{network_name}.onnx", torch.get_num_threads())

    def _create_empty_cascade(
        self, network: InferenceFunction, crop_config: CropConfig, subset_count: int = 1, peak_sigma_px: float = 0
    ) -> Cascade:
        """Return a cascade without stages for the heatmaps of `network`. It reseeds torch.

        `subset_count` is the maximum number of RANSAC subsets; 0 selects POSIT without RANSAC. `peak_sigma_px` is the
        standard deviation of the heatmaps' smoothing, in crop pixels.
        """
        scheme = self._dataset.scheme
        crop_px = crop_config.crop_px
        cell_count = network(np.zeros((1, crop_px, crop_px, 3), np.uint8))[0].shape[-1]
        zero_correction = np.zeros((*make_alignment_dtype(len(scheme))["pose_features"].shape, 3), np.float32)
        smoothing = make_smoothing_matrix(cell_count, peak_sigma_px * cell_count / crop_px)
        subsets = make_ransac_subsets(scheme, max(1, subset_count), self._reset_generators())[:subset_count]
        return Cascade(self._dataset.face_mm, subsets, zero_correction, smoothing=smoothing)

    @cached_property
    def _candidates(self) -> Candidates:
        """The staged detector's candidates in the training scenes."""
        detector = self._load_exported_network("detector")
        return find_candidates(
            self._dataset, Backend(CPU, detector, detector), np.random.default_rng(self._recipe.seed)
        )

    def stage_network(self, network_name: str, settings: NetworkSettings | None) -> None:
        """Train `network_name` and export it to the staging directory, unless its .done marker exists.

        It is "detector", "network" (the landmark network) or "follower" (the tracking network, which is exported on
        every run). If `settings` is None, the parent model's network is copied instead.
        """
        if not settings:
            self._copy_parent_network(network_name)
            return
        self._network_configs[network_name] = settings.shape
        checkpoint_path = get_checkpoint_path(self._checkpoint_directory, network_name, self._recipe)
        done_marker = checkpoint_path.with_suffix(".done")
        # The tracking network is always exported again, since the staged one may have had other settings.
        if done_marker.exists() and network_name != "follower":
            return
        if network_name == "detector":
            self._train_detector(settings, checkpoint_path)
        else:
            self._train_heatmap_network(network_name, settings, checkpoint_path)
        done_marker.touch()

    def _copy_parent_network(self, network_name: str) -> None:
        """Stage the parent's network, if it has one. Its tracking network is copied only with its landmark network."""
        parent = self._parent
        if (
            not parent
            or network_name not in parent.network_configs
            or (network_name == "follower" and self._recipe.network)
        ):
            return
        for filename in (f"{network_name}.safetensors", f"{network_name}.onnx"):
            shutil.copyfile(parent.path / filename, self._staging_directory / filename)
        self._network_configs[network_name] = parent.network_configs[network_name]

    def _train_detector(self, settings: NetworkSettings, checkpoint_path: Path) -> None:
        """Train the detector and export it to the staging directory."""
        self._reset_generators()
        network = DetectorNetwork(**settings.shape)
        tile_sampler = TileSampler(self._dataset)
        if self._parent:
            load_parent_detector(network, self._parent)
        train_detector(network, tile_sampler, settings.schedule, self._recipe.seed, checkpoint_path)
        self._reset_generators()
        calibration_images = tile_sampler.sample_tiles(CALIBRATION_IMAGE_COUNT)[0].cpu().numpy()
        export_network(
            network,
            self._staging_directory / "detector",
            dynamic_axes=[0, 1, 2],
            calibration_images=calibration_images,
            int8=settings.int8,
        )

    def _train_heatmap_network(self, network_name: str, settings: NetworkSettings, checkpoint_path: Path) -> None:
        """Train the landmark network with its face score, or the tracking network, and export it."""
        dataset = self._dataset
        crop_config = CropConfig(settings.shape["crop_px"], settings.margin)
        self._reset_generators()
        network = _create_heatmap_network(network_name, len(dataset.scheme), settings)
        if self._parent and network_name in self._parent.network_configs:
            filename = f"{network_name}.safetensors"
            load_parent_landmark_network(network, self._parent, filename, dataset.scheme, dataset.face_mm)
        train_landmarks(network_name, network, dataset, self._candidates, settings, self._recipe.seed, checkpoint_path)
        if network_name == "network":
            backend = Backend(CPU, self._load_exported_network("detector"), wrap_torch_module(network, CPU))
            cascade = self._create_empty_cascade(backend.landmark_network, crop_config).make_centroid_baseline()
            aligner = Aligner(backend, cascade, dataset.scheme, crop_config, self._thresholds)
            train_face_score(network, self._recipe, dataset, self._candidates, aligner)
        face_indices = dataset.sample_face_indices(CALIBRATION_IMAGE_COUNT, self._reset_generators())
        samples = dataset.sampler.sample_host_batch(
            face_indices, crop_config, settings.augmentation, network.input_channel_count
        )
        export_network(
            network,
            self._staging_directory / network_name,
            dynamic_axes=[0],
            calibration_images=samples.crops,
            int8=settings.int8,
        )

    def write_pseudo_labels(self, settings: TeacherSettings, label_paths: dict[str, Path]) -> None:
        """Train the teacher, and write its labels for each image directory that is a key of `label_paths`.

        The values are the output paths. Validation images are excluded. `settings.ways` lists the label files of each
        annotation protocol.
        """
        from facetrail_train.teacher.network import TeacherNetwork
        from facetrail_train.teacher.pseudo_labels import PseudoLabeler, wrap_teacher

        dataset = self._dataset
        protocols = list(settings.ways.values()) if settings.ways else [list(dataset.source_weights)]
        source_protocols = {
            name: protocol_index for protocol_index, source_names in enumerate(protocols) for name in source_names
        }
        protocol_indices = np.array([source_protocols[name] for name in dataset.source_weights])[dataset.source_indices]
        has_label = np.isfinite(dataset.labels.points_px[..., 0])
        is_labeled = np.array(
            [has_label[protocol_indices == protocol_index].any(0) for protocol_index in range(len(protocols))]
        )
        self._reset_generators()
        teacher = TeacherNetwork(settings, is_labeled)
        train_landmarks(
            "teacher",
            teacher,
            dataset,
            self._candidates,
            NetworkSettings({"crop_px": settings.crop_px}, settings.schedule, augmentation=settings.augmentation),
            self._recipe.seed,
            get_checkpoint_path(self._checkpoint_directory, "teacher", self._recipe),
            protocol_indices,
            learning_rate_scales=dict.fromkeys(teacher.backbone.parameters(), settings.backbone_rate_share),
        )
        cascade = self._create_empty_cascade(
            wrap_teacher(teacher, protocol_index=0), CropConfig(settings.crop_px)
        ).make_centroid_baseline()
        labeler = PseudoLabeler(teacher, settings, self._load_exported_network("detector"), cascade, dataset.scheme)
        validation_paths = dataset.validation_paths
        for name, label_path in label_paths.items():
            image_paths = [path for path in dataset.unlabeled_paths[name] if path.resolve() not in validation_paths]
            labeler.write_labels(name, image_paths, label_path)

    def stage_cascade(self, crop_config: CropConfig) -> Aligner:
        """Train, calibrate and stage the cascade, and return an aligner with the staged files.

        The trees are fitted on the ONNX network's heatmaps, since those are their input in inference on a CPU.
        """
        dataset = self._dataset
        settings = self._recipe.trees
        backend = Backend(CPU, self._load_exported_network("detector"), self._load_exported_network("network"))
        subset_count = 0 if settings.start == "posit" else settings.subsets
        cascade = self._create_empty_cascade(
            backend.landmark_network, crop_config, subset_count, settings.peak_sigma_px
        )
        aligner = Aligner(backend, cascade, dataset.scheme, crop_config, self._thresholds)
        train_trees(self._recipe, dataset, aligner)
        cascade.pose_correction = train_pose_correction(dataset, aligner)
        cascade.quality_weights = train_quality(self._recipe, dataset, aligner)
        cascade.mean_look = compute_mean_appearance(dataset, aligner, self._reset_generators())
        cascade_path = self._staging_directory / "cascade.safetensors"
        cascade.save(cascade_path)
        aligner.cascade = Cascade.load(cascade_path, CPU)  # rounded to half precision, as at inference
        return aligner

    def calibrate_thresholds(self, aligner: Aligner) -> None:
        """Calibrate the thresholds of detection and, if there is a tracking network, those of its jitter."""
        self._thresholds = calibrate_detection_thresholds(self._dataset, aligner)
        aligner.thresholds = self._thresholds
        if "follower" in self._network_configs:
            crop_px = self._network_configs["follower"]["crop_px"]
            tracking_network = LandmarkPredictor(aligner, self._load_exported_network("follower"), crop_px)
            rng = self._reset_generators()
            self._thresholds = calibrate_jitter_thresholds(self._dataset, aligner, tracking_network, rng)

    def publish_model(self, output_directory: Path, crop_config: CropConfig) -> None:
        """Copy the staged files to `output_directory`, and write the model's description there."""
        output_directory.mkdir(parents=True, exist_ok=True)
        for filename in list_weight_files(self._network_configs):
            shutil.copyfile(self._staging_directory / filename, output_directory / filename)
        write_model_description(
            output_directory,
            self._recipe.name,
            self._network_configs,
            crop_config,
            self._dataset.scheme,
            self._thresholds,
        )


def train_model(recipe: Recipe, data_directory: Path, output_directory: Path, checkpoint_directory: Path) -> None:
    """Train the model of `recipe` and write it to `output_directory`, resuming from `checkpoint_directory`.

    The data paths of `recipe` are relative to `data_directory`. Raises UsageError if a network's settings or the data
    are invalid, or if the checkpoints are from different settings or labels.
    """
    parent = find_model(recipe.start_from) if recipe.start_from else None
    _validate_networks(recipe, parent)
    if recipe.network:
        frozen_scheme = None
        crop_config = CropConfig(recipe.network.shape["crop_px"], recipe.network.margin)
    else:
        assert parent, "a recipe without [network] has start_from"
        frozen_scheme = parent.scheme
        crop_config = parent.crop_config
    crop_config = replace(crop_config, mirrored=recipe.mirrored)
    dataset = TrainingDataset(recipe, data_directory, frozen_scheme)
    label_paths = get_pseudo_label_paths(checkpoint_directory, dataset.unlabeled_paths)
    missing_label_paths = {name: path for name, path in label_paths.items() if not path.exists()}
    if recipe.teacher and missing_label_paths:
        from facetrail_train.teacher.network import load_backbone

        load_backbone(recipe.teacher)  # Validates the backbone before the detector is trained.
    parent_hash = parent.hash if parent else None
    prepare_checkpoint_directory(checkpoint_directory, recipe, parent_hash, dataset.compute_label_hash())

    trainer = _ModelTrainer(recipe, dataset, parent, checkpoint_directory)
    trainer.stage_network("detector", recipe.detector)
    if recipe.teacher:
        if missing_label_paths:
            trainer.write_pseudo_labels(recipe.teacher, missing_label_paths)
        dataset.add_pseudo_labels(label_paths, recipe.teacher.unlabelled, recipe.teacher.labelled_share)
    trainer.stage_network("network", recipe.network)
    trainer.stage_network("follower", recipe.follower)
    trainer.calibrate_thresholds(trainer.stage_cascade(crop_config))
    trainer.publish_model(output_directory, crop_config)
