"""Samples crops of labeled faces, augmented to resemble those seen at inference."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from facetrail.core.roi_geometry import ROI_CENTER, ROI_MARGIN_FACTOR, ROI_ROLL, ROI_SIDE
from facetrail.core.schemes import Scheme
from facetrail.model.bundle import CropConfig
from facetrail_train.augment.degrade import apply_to_random_subset, degrade_images
from facetrail_train.augment.occluders import OccluderLibrary, occlude_with_frame_edge, occlude_with_rectangle
from facetrail_train.augment.sampling import (
    RandomSubset,
    sample_bernoulli,
    sample_indices,
    sample_normal,
    sample_uniform,
)
from facetrail_train.augment.squeeze import squeeze_vertically
from facetrail_train.augment.transforms import apply_inverse_affine, convert_to_uint8, sample_crop_transforms
from facetrail_train.data.image_store import ImageStore
from facetrail_train.data.prepared_faces import PreparedFaces
from facetrail_train.device import copy_to_device
from facetrail_train.settings import Augmentation

FRAME_EDGE_FRACTION = 0.1  # The fraction of occlusions that simulate the edge of the frame.
MIN_RESOLUTION_PX = 28  # The smallest side that a crop is downsampled to.

# Takes crops [N, C, S, S] and their points [N, L, 2]. Returns the occluded crops and the occluders' alpha [N, 1, S, S].
type OcclusionFunction = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class FaceSamples(NamedTuple):
    """A batch of crops and their labels: tensors on the training device, or arrays on the host."""

    crops: Any  # uint8 [N, S, S, C]
    points_px: Any  # float32 [N, L, 2], in crop coordinates
    weights: Any  # float32 [N, L], as in `PreparedFaces`
    visibility: Any  # float32 [N, L], as in `PreparedFaces`


def _sample_position_near_landmark(points_px: Tensor, side_px: int) -> Tensor:
    """Return a position [N, 2] near a random one of each face's `points_px` [N, L, 2], in crops of `side_px`."""
    face_count, landmark_count, _ = points_px.shape
    landmark_indices = sample_indices(landmark_count, face_count).view(-1, 1, 1).expand(-1, 1, 2)
    return points_px.gather(1, landmark_indices)[:, 0] + sample_normal(0.055 * side_px, face_count, 2)


def _occlude_random_subset(
    crops: Tensor, points_px: Tensor, visibility: Tensor, fraction: float, occlude: OcclusionFunction
) -> None:
    """Occlude a random `fraction` of `crops` in place, and zero the `visibility` [N, L] of the occluded points."""
    subset = RandomSubset(fraction, len(crops))
    if not subset.size:
        return
    side_px = crops.shape[3]
    occluded_crops, alpha = occlude(subset.gather(crops), subset.gather(points_px))
    x, y = subset.gather(points_px).round().clamp(0, side_px - 1).long().unbind(2)
    subset.scatter(crops, occluded_crops)
    # NaN stays NaN; otherwise a dataset without visibility labels would supply only occluded examples.
    is_unoccluded = alpha.flatten(1).gather(1, y * side_px + x) < 0.5
    subset.scatter(visibility, subset.gather(visibility) * is_unoccluded)


class FaceSampler:
    """Holds the faces' labels on the training device, and makes augmented batches from them."""

    def __init__(self, faces: PreparedFaces, scheme: Scheme, images: ImageStore, occluders: OccluderLibrary) -> None:
        self._images = images
        self._occluders = occluders
        self._flip_indices = copy_to_device(scheme.flip_indices)
        self._image_indices = copy_to_device(faces.image_indices)
        self._rois = copy_to_device(faces.rois, torch.float32)
        self._labels = [
            copy_to_device(array, torch.float32) for array in (faces.points_px, faces.weights, faces.visibility)
        ]
        self._eye_indices = copy_to_device(scheme.right_eye), copy_to_device(scheme.left_eye)

    def sample_crops(
        self,
        image_indices: Tensor,
        rois: Tensor,
        crop_config: CropConfig,
        augmentation: Augmentation,
        channel_count: int,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Crop `rois` [N, 4] from the stored images `image_indices` [N], with geometric augmentation only.

        Returns the float crops [N, C, S, S], their crop-to-image matrices [N, 2, 3] and a flip mask [N].
        """
        sides_px = rois[:, ROI_SIDE, None] * (crop_config.margin / ROI_MARGIN_FACTOR)
        crop_rois = torch.cat([rois[:, ROI_CENTER], sides_px, rois[:, ROI_ROLL, None]], 1)
        crop_to_image, is_flipped = sample_crop_transforms(crop_rois, crop_config.crop_px, augmentation)
        crops = self._images.extract_crops(image_indices, crop_to_image, crop_config.crop_px, channel_count)
        return crops, crop_to_image, is_flipped

    def sample_batch(
        self,
        face_indices: Tensor,
        crop_config: CropConfig,
        augmentation: Augmentation,
        channel_count: int = 3,
        blink_fraction: float = 0,
        pinch_fraction: float = 0,
        extra_crops: Tensor | None = None,
    ) -> FaceSamples:
        """Return augmented crops of the faces `face_indices` [N] with their labels, on the training device.

        `blink_fraction` of the crops are warped vertically at the eyes, and `pinch_fraction` near a random landmark.
        `extra_crops` [K, C, S, S], from `sample_crops`, are augmented too and appended to the crops, without labels.
        `channel_count` is 3 for RGB or 1 for luma.
        """
        side_px = crop_config.crop_px
        crops, crop_to_image, is_flipped = self.sample_crops(
            self._image_indices[face_indices], self._rois[face_indices], crop_config, augmentation, channel_count
        )
        identity_order = self._flip_indices[self._flip_indices]
        point_order = torch.where(is_flipped[:, None], self._flip_indices, identity_order)
        points_px, weights, visibility = (labels[face_indices[:, None], point_order] for labels in self._labels)
        points_px = apply_inverse_affine(crop_to_image, points_px)
        self._squeeze_random_subset(crops, points_px, blink_fraction, is_blink=True)
        self._squeeze_random_subset(crops, points_px, pinch_fraction, is_blink=False)
        occluded_fraction = augmentation.occluded_share
        occlude_faces = partial(_occlude_random_subset, crops, points_px, visibility)
        if augmentation.occluders == "rectangles":
            occlude_faces(occluded_fraction, lambda images, _: occlude_with_rectangle(images))
        else:
            occlude_faces(occluded_fraction * (1 - FRAME_EDGE_FRACTION), self._paste_occluders)
            occlude_faces(occluded_fraction * FRAME_EDGE_FRACTION, lambda images, _: occlude_with_frame_edge(images))
        if extra_crops is not None:
            # `extra_crops` are occluded too, so that an occluder does not indicate a face.
            positions_px = sample_uniform(0, side_px, len(extra_crops), 1, 2)
            unused_visibility = positions_px[..., 0].clone()
            _occlude_random_subset(
                extra_crops, positions_px, unused_visibility, occluded_fraction / 2, self._paste_occluders
            )
            crops = torch.cat([crops, extra_crops])
        min_scale = min(0.6, MIN_RESOLUTION_PX / side_px)
        apply_to_random_subset(crops, augmentation.degraded_share, partial(degrade_images, min_scale=min_scale))
        if channel_count == 1:
            # The luma of a video has either the limited or the full range.
            crops = torch.where(sample_bernoulli(0.5, len(crops), 1, 1, 1), 16 + crops * (219 / 255), crops)
        return FaceSamples(convert_to_uint8(crops), points_px, weights, visibility)

    def sample_host_batch(
        self, face_indices: np.ndarray, crop_config: CropConfig, augmentation: Augmentation, channel_count: int = 3
    ) -> FaceSamples:
        """Return the result of `sample_batch` as NumPy arrays."""
        samples = self.sample_batch(copy_to_device(face_indices), crop_config, augmentation, channel_count)
        return FaceSamples(*(tensor.cpu().numpy() for tensor in samples))

    def _paste_occluders(self, crops: Tensor, points_px: Tensor) -> tuple[Tensor, Tensor]:
        """Return `crops` [N, C, S, S], occluded near one of `points_px` [N, L, 2], and the alpha [N, 1, S, S]."""
        side_px = crops.shape[3]
        centers_px = _sample_position_near_landmark(points_px, side_px)
        return self._occluders.paste_occluders(crops, centers_px, side_px * sample_uniform(0.7, 1.3, len(crops)))

    def _squeeze_random_subset(self, crops: Tensor, points_px: Tensor, fraction: float, is_blink: bool) -> None:
        """Vertically warp a random `fraction` of `crops` [N, C, S, S] and their `points_px` [N, L, 2], in place.

        The warp is centered on both eyes if `is_blink`, and otherwise near a random landmark.
        """
        subset = RandomSubset(fraction, len(crops))
        if not subset.size:
            return
        side_px = crops.shape[3]
        subset_points_px = subset.gather(points_px)
        if is_blink:
            centers_px = torch.stack([subset_points_px[:, eye].mean(1) for eye in self._eye_indices], 1)
            sigma_x_px = 0.25 * (centers_px[:, 0] - centers_px[:, 1]).norm(dim=1).clamp(1)
            sigma_y_px = torch.full_like(sigma_x_px, 0.035 * side_px)
            strength = sample_uniform(-0.3, 2, subset.size)
        else:
            centers_px = _sample_position_near_landmark(subset_points_px, side_px)[:, None]
            strength = sample_uniform(-0.35, 0.5, subset.size)
            sigma_x_px = side_px * sample_uniform(0.1, 0.25, subset.size)
            sigma_y_px = side_px * sample_uniform(0.05, 0.12, subset.size)
        warped_crops, warped_points_px = squeeze_vertically(
            subset.gather(crops), subset_points_px, centers_px, torch.stack([sigma_x_px, sigma_y_px], 1), strength
        )
        subset.scatter(crops, warped_crops)
        subset.scatter(points_px, warped_points_px)
