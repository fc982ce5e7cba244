"""The data that a recipe trains on, loaded and validated before training starts."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.random import Generator

from facetrail.core.errors import UsageError
from facetrail.core.roi_geometry import ROI_MARGIN_FACTOR
from facetrail.core.schemes import Scheme, load_scheme
from facetrail_kernels.frames import FrameBatch
from facetrail_train.augment.faces import FaceSampler
from facetrail_train.augment.occluders import OccluderLibrary
from facetrail_train.data.image_store import ImageStore
from facetrail_train.data.labels import LabeledFaces, list_images, read_faces, read_scenes
from facetrail_train.data.mean_face import learn_mean_face
from facetrail_train.data.prepared_faces import PreparedFaces, compute_rarity_weights, prepare_faces
from facetrail_train.recipe import Recipe


class TrainingDataset:
    """The faces, scenes and occluders of a recipe, with their validation split.

    A source is one label file, or one directory that the teacher labeled. The scenes are the first entries of
    `images`, so a scene's index is also its image index.
    """

    def __init__(self, recipe: Recipe, data_directory: Path, frozen_scheme: Scheme | None = None) -> None:
        """Load the recipe's data from `data_directory`, and raise UsageError if it can't be trained on.

        `frozen_scheme` is the scheme of a landmark network that is reused without training. Without it, the scheme
        includes the pupils if any face has them labeled.
        """
        self._recipe = recipe
        base_scheme = load_scheme(recipe.scheme)
        unlabeled_names = recipe.teacher.unlabelled if recipe.teacher else {}
        self.unlabeled_paths = {name: list_images(data_directory / name) for name in unlabeled_names}
        sources = [read_faces(data_directory / name, base_scheme.copy_with_pupils()) for name in recipe.data.faces]
        labels = LabeledFaces.concatenate(sources)
        if frozen_scheme:
            has_pupils = frozen_scheme.pupils_added
        else:
            has_pupils = bool(np.isfinite(labels.points_px[:, len(base_scheme) :]).any())
        self.scheme = base_scheme.copy_with_pupils() if has_pupils else base_scheme
        point_count = len(self.scheme)
        self.labels = replace(
            labels, points_px=labels.points_px[:, :point_count], visibility=labels.visibility[:, :point_count]
        )
        self.source_weights = dict(recipe.data.faces)
        self.source_indices = np.repeat(np.arange(len(sources)), [len(source) for source in sources])
        self.is_validation_face = self._make_validation_mask(len(self.labels))
        if recipe.network and recipe.network.schedule.plateau and not self.is_validation_face.any():
            raise UsageError(
                f"{recipe.name}: schedule.plateau needs validation faces, and data.validation_share selects none"
            )
        self._require_labeled_points(len(base_scheme) if frozen_scheme else point_count)

        self.scenes = [scene for name in recipe.data.scenes for scene in read_scenes(data_directory / name)]
        self.is_validation_scene = self._make_validation_mask(len(self.scenes), fraction_multiplier=2)
        textures = [scene.rgb for scene in self.scenes if not len(scene.boxes_px)]
        if not textures:
            raise UsageError(f"{', '.join(recipe.data.scenes)}: at least one scene must have no face")
        self.occluders = OccluderLibrary(textures, [data_directory / name for name in recipe.data.occluders])
        self.images = ImageStore()
        self.images.add_images(scene.rgb for scene in self.scenes)

        self.face_mm = learn_mean_face(self.labels.select_faces(np.flatnonzero(~self.is_validation_face)), self.scheme)
        self.faces = prepare_faces(self.labels, self.scheme, self.face_mm, self.images)
        self.sampler = FaceSampler(self.faces, self.scheme, self.images, self.occluders)

    def _require_labeled_points(self, required_count: int) -> None:
        """Raise UsageError if one of the first `required_count` points has no training label, even when flipped."""
        has_label = np.isfinite(self.labels.points_px[~self.is_validation_face, :, 0]).any(0)
        has_label = (has_label | has_label[self.scheme.flip_indices])[:required_count]
        if not has_label.all():
            point_name = self.scheme.points[int(np.argmin(has_label))]
            file_names = ", ".join(self._recipe.data.faces)
            raise UsageError(f"{file_names}: no face has a label for {point_name} of {self.scheme.name}")

    def _make_validation_mask(self, item_count: int, fraction_multiplier: int = 1) -> np.ndarray:
        """Return a bool mask [item_count] of the validation items. A larger `item_count` extends the same mask.

        An item is selected with the probability `fraction_multiplier` times the recipe's `validation_share`.
        """
        fraction = fraction_multiplier * self._recipe.data.validation_share
        return np.random.default_rng(self._recipe.seed).random(item_count) < fraction

    def add_pseudo_labels(
        self, label_paths: Mapping[str, Path], directory_weights: Mapping[str, float], labeled_fraction: float
    ) -> None:
        """Add the teacher's label files `label_paths` as sources, load their images, and rebuild `sampler`.

        `label_paths` and the sampling weights `directory_weights` are keyed by directory name. All weights are
        normalized so that the existing sources supply `labeled_fraction` of a batch.
        """
        sources = [read_faces(path, self.scheme) for path in label_paths.values()]
        labeled_weights = self.source_weights
        source_indices = np.repeat(len(labeled_weights) + np.arange(len(sources)), [len(source) for source in sources])
        self.source_weights = {
            name: labeled_fraction * weight / sum(labeled_weights.values()) for name, weight in labeled_weights.items()
        }
        for name in label_paths:
            self.source_weights[name] = (
                (1 - labeled_fraction) * directory_weights[name] / sum(directory_weights.values())
            )
        new_faces = prepare_faces(LabeledFaces.concatenate(sources), self.scheme, self.face_mm, self.images)
        self.labels = LabeledFaces.concatenate([self.labels, *sources])
        self.source_indices = np.append(self.source_indices, source_indices)
        self.faces = PreparedFaces(*map(np.concatenate, zip(self.faces, new_faces, strict=True)))
        self.is_validation_face = self._make_validation_mask(len(self.labels))
        self.sampler = FaceSampler(self.faces, self.scheme, self.images, self.occluders)

    @property
    def validation_paths(self) -> set[Path]:
        """The resolved paths of the images of validation faces and scenes, which the teacher must not label."""
        scene_paths = [self.scenes[index].path for index in np.flatnonzero(self.is_validation_scene)]
        return {path.resolve() for path in (*self.labels.paths[self.is_validation_face], *scene_paths)}

    def compute_label_hash(self) -> str:
        """Return the hexadecimal SHA-256 of all points, visibilities and scene boxes."""
        digest = hashlib.sha256()
        for array in (self.labels.points_px, self.labels.visibility, *(scene.boxes_px for scene in self.scenes)):
            digest.update(array.tobytes())
        return digest.hexdigest()

    def count_epoch_steps(self, batch_size: int) -> int:
        """Return the number of batches that hold as many samples as there are training faces."""
        return math.ceil(int((~self.is_validation_face).sum()) / batch_size)

    def get_frames(self, face_indices: np.ndarray) -> FrameBatch:
        """Return the image of each of the faces `face_indices` [N], on the host."""
        return self.images.frames[self.faces.image_indices[face_indices]]

    def compute_sampling_probabilities(
        self,
        source_weights: Mapping[str, float] | None = None,
        use_validation: bool = False,
        oversample_rare: bool = False,
    ) -> np.ndarray:
        """Return each face's probability [N] of being sampled, given `source_weights` (by default the recipe's).

        It is nonzero only for training faces or, with `use_validation`, only for validation faces if there are any.
        With `oversample_rare`, the faces within a source are weighted by `compute_rarity_weights`.
        """
        source_weights = source_weights or self.source_weights
        face_weights = compute_rarity_weights(self.faces, self.scheme) if oversample_rare else np.ones(len(self.labels))
        source_totals = np.bincount(self.source_indices, face_weights)
        source_scales = [source_weights.get(name, 0) for name in self.source_weights] / source_totals
        probabilities = source_scales[self.source_indices] * face_weights
        if use_validation and probabilities[self.is_validation_face].any():
            probabilities[~self.is_validation_face] = 0
        else:
            probabilities[self.is_validation_face] = 0
        return probabilities / probabilities.sum()

    def sample_face_indices(
        self,
        sample_count: int,
        rng: Generator,
        use_validation: bool = False,
        source_weights: Mapping[str, float] | None = None,
    ) -> np.ndarray:
        """Return `sample_count` face indices, sampled with replacement by `compute_sampling_probabilities`."""
        probabilities = self.compute_sampling_probabilities(source_weights, use_validation)
        return rng.choice(len(self.labels), sample_count, p=probabilities)

    def sample_background_rois(self, roi_count: int, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return the scene indices [roi_count] and ROIs [roi_count, 4] of random background squares.

        A square is rejected if it contains the center of a face of a similar size.
        """
        scene_indices = []
        rois: list[list[float]] = []
        while len(rois) < roi_count:
            scene_index = rng.integers(len(self.scenes))
            scene = self.scenes[scene_index]
            size_px = np.array(scene.rgb.shape[1::-1])
            center_px = rng.uniform(0.1, 0.9, 2) * size_px
            side_px = size_px.min() * np.exp(rng.uniform(-2.3, 0))
            face_sides_px = ROI_MARGIN_FACTOR * scene.boxes_px[:, 2:].mean(1)
            distances_px = np.abs(scene.boxes_px[:, :2] + scene.boxes_px[:, 2:] / 2 - center_px).max(1)
            is_similar_size = np.abs(np.log(face_sides_px / side_px + 1e-9)) < 0.9
            if not ((distances_px < 0.5 * side_px) & is_similar_size).any():
                scene_indices.append(scene_index)
                rois.append([*center_px, side_px, rng.normal(0, 0.3)])
        return np.array(scene_indices), np.array(rois)
