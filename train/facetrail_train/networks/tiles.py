"""Samples the detector's training tiles: crops of scenes, with labeled faces pasted in.

Each face of a tile is a row of five values: the four columns of an ROI, and the kind of its label. A row with a side
of 0 is padding.
"""

import math

import numpy as np
import torch
from torch import Tensor

from facetrail.core.roi_geometry import ROI_CENTER, ROI_COLUMN_COUNT, ROI_ROLL, ROI_SIDE, convert_boxes_to_rois
from facetrail.detect.detector import SIDE_RANGE_PX
from facetrail_train.augment.degrade import degrade_images
from facetrail_train.augment.sampling import (
    RandomSubset,
    WeightedSampler,
    sample_bernoulli,
    sample_indices,
    sample_normal,
    sample_signs,
    sample_uniform,
)
from facetrail_train.augment.transforms import (
    apply_inverse_affine,
    convert_to_uint8,
    flip_matrices,
    make_crop_to_image,
    make_pixel_grid,
    make_rotation_matrices,
)
from facetrail_train.dataset import TrainingDataset
from facetrail_train.device import copy_to_device

LABEL_KIND_COLUMN = ROI_COLUMN_COUNT
FACE_COLUMN_COUNT = ROI_COLUMN_COUNT + 1
# The kinds of label.
LABEL_IGNORED = 0
LABEL_FROM_BOX = 1
LABEL_FROM_LANDMARKS = 2

TILE_PX = 128  # The side of a tile.
MAX_SCENE_FACES_PER_TILE = 32  # Only this many faces of a scene, the nearest to the tile's center, are labeled.
MAX_ROLL_RAD = math.radians(100)  # The bound of the uniform roll that a few tiles and patches get.
FACE_TILE_FRACTION = 0.7  # The fraction of tiles that are positioned on a labeled face.
PASTE_FRACTIONS = 0.7, 0.5  # The fraction of tiles that get a patch, in each of two passes.
BACKGROUND_ROI_COUNT = 2048  # The number of ROIs that patches without a face are taken from.


def _sample_sides_px(sample_count: int) -> Tensor:
    """Return `sample_count` ROI sides, log-uniform over the detector's range."""
    min_side_px, max_side_px = SIDE_RANGE_PX
    return min_side_px * (max_side_px / min_side_px) ** sample_uniform(0, 1, sample_count)


def _sample_rolls_rad(sample_count: int, sigma_rad: float) -> Tensor:
    """Return `sample_count` roll angles: 92% are normal with `sigma_rad`, and 8% uniform up to `MAX_ROLL_RAD`."""
    is_large = sample_bernoulli(0.08, sample_count)
    return torch.where(
        is_large, sample_uniform(-MAX_ROLL_RAD, MAX_ROLL_RAD, sample_count), sample_normal(sigma_rad, sample_count)
    )


class TileSampler:
    """Holds the scenes' labels on the training device, and makes augmented tiles from them."""

    def __init__(self, dataset: TrainingDataset) -> None:
        self._images = dataset.images
        self._occluders = dataset.occluders
        scenes = dataset.scenes
        max_face_count = max(1, *(len(scene.boxes_px) for scene in scenes))
        faces = np.zeros((len(scenes), max_face_count, FACE_COLUMN_COUNT), np.float32)
        for scene_faces, scene in zip(faces, scenes, strict=True):
            label_kinds = np.where(scene.is_ignored, LABEL_IGNORED, LABEL_FROM_BOX)
            scene_faces[: len(label_kinds)] = np.column_stack([convert_boxes_to_rois(scene.boxes_px), label_kinds])
        is_training_scene = ~dataset.is_validation_scene
        is_target = (faces[..., LABEL_KIND_COLUMN] != LABEL_IGNORED) & (faces[..., ROI_SIDE] > 8)
        is_target &= is_training_scene[:, None]
        # A scene's total weight grows only with the square root of its number of faces.
        target_weights = is_target / np.sqrt(is_target.sum(1, keepdims=True).clip(1))
        self._face_tile_fraction = FACE_TILE_FRACTION if is_target.any() else 0.0
        self._target_sampler = WeightedSampler(target_weights.ravel() + 1e-12)
        self._scene_sampler = WeightedSampler(np.where(faces[:, 0, ROI_SIDE] > 0, 1.0, 3.0) * is_training_scene)
        self._scene_faces = copy_to_device(faces)
        self._scene_sizes_px = copy_to_device(dataset.images.frames[: len(scenes)].size_px, torch.float32)
        # The sources of patches are the background ROIs, followed by the labeled faces.
        background_scene_indices, background_rois = dataset.sample_background_rois(
            BACKGROUND_ROI_COUNT, np.random.default_rng(0)
        )
        self._patch_face_sampler = WeightedSampler(dataset.compute_sampling_probabilities())
        self._patch_image_indices = copy_to_device(
            np.concatenate([background_scene_indices, dataset.faces.image_indices])
        )
        self._patch_rois = copy_to_device(np.concatenate([background_rois, dataset.faces.rois]), torch.float32)

    def sample_tiles(self, tile_count: int) -> tuple[Tensor, Tensor]:
        """Return `tile_count` augmented tiles, uint8 [N, TILE_PX, TILE_PX, 3], and their faces [N, K, 5]."""
        tiles, faces = self._crop_scenes(tile_count)
        blank_subset = RandomSubset(0.04, tile_count)
        gray_levels = sample_uniform(-255, 255, blank_subset.size, 1, 1, 1).clamp(0)
        blank_subset.scatter(tiles, gray_levels.repeat(1, *tiles.shape[1:]))
        blank_subset.scatter(faces, 0 * blank_subset.gather(faces))
        for paste_fraction in PASTE_FRACTIONS:
            subset = RandomSubset(paste_fraction, tile_count)
            patched_tiles, patch_faces = self._paste_patches(subset.gather(tiles), subset.gather(faces))
            subset.scatter(tiles, patched_tiles)
            new_faces = torch.zeros_like(faces[:, :1])
            subset.scatter(new_faces, patch_faces[:, None])
            faces = torch.cat([faces, new_faces], 1)
        return convert_to_uint8(degrade_images(tiles, min_scale=0.6)), faces

    def _crop_scenes(self, tile_count: int) -> tuple[Tensor, Tensor]:
        """Return `tile_count` random float crops [N, 3, S, S] of scenes, and their faces [N, K, 5] in crop coordinates.

        `FACE_TILE_FRACTION` of them are positioned on a labeled face, and scaled so that its side is in the detector's
        range as far as a limit on upsampling allows.
        """
        faces_per_scene = self._scene_faces.shape[1]
        has_target = sample_bernoulli(self._face_tile_fraction, tile_count)
        target_indices = self._target_sampler.sample_indices(tile_count)
        random_scene_indices = self._scene_sampler.sample_indices(tile_count)
        scene_indices = torch.where(has_target, target_indices // faces_per_scene, random_scene_indices)
        target_faces = self._scene_faces.flatten(0, 1)[target_indices]
        scene_sizes_px = self._scene_sizes_px[scene_indices]
        roll_rad = _sample_rolls_rad(tile_count, sigma_rad=0.15)
        flip_signs = sample_signs(tile_count)
        pixel_spacing_px = torch.where(
            has_target,
            torch.maximum(
                target_faces[:, ROI_SIDE] / _sample_sides_px(tile_count), sample_uniform(0.55, 1, tile_count)
            ),
            scene_sizes_px.amin(1) * sample_uniform(-1.4, 0.1, tile_count).exp() / TILE_PX,
        )
        random_points_px = sample_uniform(0.3, 0.7, tile_count, 2) * scene_sizes_px
        scene_points_px = torch.where(has_target[:, None], target_faces[:, ROI_CENTER], random_points_px)
        linear_matrices = flip_matrices(make_rotation_matrices(roll_rad), flip_signs) * pixel_spacing_px[:, None, None]
        tile_to_scene = make_crop_to_image(
            scene_points_px, linear_matrices, TILE_PX * sample_uniform(0.08, 0.92, tile_count, 2)
        )

        scene_faces = self._scene_faces[scene_indices]
        centers_px = apply_inverse_affine(tile_to_scene, scene_faces[..., ROI_CENTER])
        sides_px = scene_faces[..., ROI_SIDE] / pixel_spacing_px[:, None]
        face_rolls_rad = (scene_faces[..., ROI_ROLL] - roll_rad[:, None]) * flip_signs[:, None]
        faces = torch.cat(
            [centers_px, torch.stack([sides_px, face_rolls_rad, scene_faces[..., LABEL_KIND_COLUMN]], 2)], 2
        )
        distances_px = (centers_px - TILE_PX / 2).abs().amax(2)
        distances_px = torch.where(sides_px == 0, distances_px + 1e9, distances_px)  # Padding sorts last.
        nearest_indices = distances_px.argsort(1)[:, :MAX_SCENE_FACES_PER_TILE, None].expand(-1, -1, FACE_COLUMN_COUNT)
        return self._images.extract_crops(scene_indices, tile_to_scene, TILE_PX), faces.gather(1, nearest_indices)

    def _paste_patches(self, tiles: Tensor, faces: Tensor) -> tuple[Tensor, Tensor]:
        """Blend a circular patch into each of `tiles` in place, unless it would overlap one of its `faces` [N, K, 5].

        A patch is a crop of a labeled face or of background. Returns `tiles` [N, 3, S, S] and each patch's face [N, 5],
        which is zero if no face was pasted.
        """
        tile_count = len(tiles)
        sides_px = _sample_sides_px(tile_count)
        sides_px = torch.where(sample_bernoulli(0.04, tile_count), 3 * sides_px, sides_px)
        centers_px = TILE_PX * sample_uniform(0.1, 0.9, tile_count, 2)
        distances_px = (faces[..., ROI_CENTER] - centers_px[:, None]).abs().amax(2)
        is_overlapping = distances_px < 0.75 * sides_px[:, None] + 0.4 * faces[..., ROI_SIDE]
        is_pasted = ~(is_overlapping & (faces[..., ROI_SIDE] > 0)).any(1)
        # Some patches are background, so that the edge of a patch does not indicate a face.
        is_face = sample_bernoulli(0.85, tile_count)
        face_indices = BACKGROUND_ROI_COUNT + self._patch_face_sampler.sample_indices(tile_count)
        patch_indices = torch.where(is_face, face_indices, sample_indices(BACKGROUND_ROI_COUNT, tile_count))
        rois = self._patch_rois[patch_indices]
        roll_rad = _sample_rolls_rad(tile_count, sigma_rad=0.25)
        flip_signs = sample_signs(tile_count)
        rotation_matrices = make_rotation_matrices(rois[:, ROI_ROLL] - flip_signs * roll_rad)
        linear_matrices = flip_matrices(rotation_matrices, flip_signs) * (rois[:, ROI_SIDE] / sides_px)[:, None, None]
        tile_to_image = make_crop_to_image(rois[:, ROI_CENTER], linear_matrices, centers_px)
        patches = self._images.extract_crops(self._patch_image_indices[patch_indices], tile_to_image, TILE_PX)

        radius_px = (sides_px * sample_uniform(0.6, 0.85, tile_count))[:, None, None]
        x, y = make_pixel_grid(TILE_PX)
        x_normalized = (x - centers_px[:, :1, None]) / radius_px
        y_normalized = (y - centers_px[:, 1:, None]) / radius_px
        is_inside_image = patches[:, 1] > 0  # A crop is black outside its image.
        alpha = (x_normalized**2 + y_normalized**2).mul_(-2.5).add_(2.75).clamp_(0, 1)
        alpha = alpha * is_inside_image * is_pasted[:, None, None]

        occluded_subset = RandomSubset(0.2, tile_count)
        subset_sides_px = occluded_subset.gather(sides_px)
        occluder_centers_px = (
            occluded_subset.gather(centers_px) + sample_normal(0.25, occluded_subset.size, 2) * subset_sides_px[:, None]
        )
        occluded_patches, _ = self._occluders.paste_occluders(
            occluded_subset.gather(patches), occluder_centers_px, subset_sides_px
        )
        occluded_subset.scatter(patches, occluded_patches)
        patch_faces = torch.column_stack(
            [centers_px, sides_px, roll_rad, torch.full_like(sides_px, LABEL_FROM_LANDMARKS)]
        )
        return tiles.lerp_(patches, alpha[:, None]), patch_faces * (is_pasted & is_face)[:, None]
