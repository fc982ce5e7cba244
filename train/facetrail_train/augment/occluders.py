"""Occludes crops with pasted objects, rectangles or the edge of the frame."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from facetrail_train.augment.degrade import compute_luma
from facetrail_train.augment.sampling import (
    WeightedSampler,
    sample_indices,
    sample_normal,
    sample_signs,
    sample_uniform,
)
from facetrail_train.augment.synthetic_occluders import SKIN_RGB, render_occluder
from facetrail_train.augment.transforms import flip_matrices, make_pixel_grid, make_rotation_matrices
from facetrail_train.data.labels import list_images, read_rgba
from facetrail_train.device import copy_to_device

OCCLUDER_SIDE_PX = 128  # The side of the square that each occluder is stored in.
SYNTHETIC_OCCLUDER_COUNT = 1024  # The number of occluders that are rendered.
USER_OCCLUDER_FILL_FRACTION = 0.8  # The longer side of a user's occluder, as a fraction of its square.
SKIN_DIRECTORY_NAME = "hands"  # Occluders in a directory of this name are tinted to match the face.


def _premultiply_alpha(rgba: np.ndarray) -> np.ndarray:
    """Return uint8 RGBA with the colors multiplied by alpha, so that resampling ignores transparent pixels."""
    return cv2.cvtColor(np.ascontiguousarray(rgba), cv2.COLOR_RGBA2mRGBA)


def _load_occluder(path: Path, is_skin: bool) -> np.ndarray:
    """Return the image at `path` as premultiplied uint8 RGBA, centered in a square of `OCCLUDER_SIDE_PX`.

    If `is_skin`, its mean color is scaled to `SKIN_RGB`. Raises UsageError if it is unreadable or has no alpha channel.
    """
    rgba = _premultiply_alpha(read_rgba(path))
    size_px = np.ceil(
        np.array(rgba.shape[1::-1]) * USER_OCCLUDER_FILL_FRACTION * OCCLUDER_SIDE_PX / max(rgba.shape[:2])
    )
    resized = cv2.resize(rgba, size_px.astype(int).tolist(), interpolation=cv2.INTER_AREA).astype(float)
    if is_skin:
        resized[..., :3] *= SKIN_RGB * resized[..., 3].sum() / (255 * resized[..., :3].sum((0, 1)) + 1)
    padding = [((OCCLUDER_SIDE_PX - side) // 2, (OCCLUDER_SIDE_PX - side + 1) // 2) for side in resized.shape[:2]]
    return np.pad(resized.clip(0, 255).astype(np.uint8), [*padding, (0, 0)])


class OccluderLibrary:
    """The occluders that are pasted over faces.

    The RGBA images in `directories`, if any, have a total probability of 0.5. The other occluders are synthetic, and
    take their surfaces from `textures`, which are RGB images without a face.
    """

    def __init__(self, textures: Sequence[np.ndarray], directories: Sequence[Path] = ()) -> None:
        paths = [path for directory in directories for path in list_images(directory)]
        self._user_occluders: list[tuple[np.ndarray, bool]] = []
        for path in paths:
            is_skin = SKIN_DIRECTORY_NAME in path.parts[-2:]
            self._user_occluders.append((_load_occluder(path, is_skin), is_skin))
        self._textures = textures
        self._skin_rgb = copy_to_device(SKIN_RGB, torch.float32).view(1, 3, 1, 1)
        user_weights = [SYNTHETIC_OCCLUDER_COUNT / len(paths) for _ in paths]
        self._sampler = WeightedSampler(np.array(user_weights + [1] * SYNTHETIC_OCCLUDER_COUNT))

    @cached_property
    def _device_occluders(self) -> tuple[Tensor, Tensor]:
        """All occluders on the training device: premultiplied uint8 RGBA [K, 4, S, S], and which are skin [K]."""
        rng = np.random.default_rng(0)
        rendered = (render_occluder(OCCLUDER_SIDE_PX, self._textures, rng) for _ in range(SYNTHETIC_OCCLUDER_COUNT))
        synthetic_occluders = [(_premultiply_alpha(rgba), is_skin) for rgba, is_skin in rendered]
        images, skin_flags = zip(*self._user_occluders, *synthetic_occluders, strict=True)
        return copy_to_device(np.stack(images)).permute(0, 3, 1, 2).contiguous(), copy_to_device(skin_flags)

    def paste_occluders(self, images: Tensor, centers_px: Tensor, sides_px: Tensor) -> tuple[Tensor, Tensor]:
        """Composite a random occluder over each of the float `images` [N, C, S, S], at `centers_px` [N, 2].

        `sides_px` [N] is the side of each occluder's square. Its rotation, flip and brightness are random, and a skin
        occluder is tinted to the mean color of the image's center. Returns the new images, and the alpha [N, 1, S, S]
        from 0 to 1. `images` is not modified.
        """
        image_count, channel_count, _, side_px = images.shape
        occluders, is_skin = self._device_occluders
        occluder_indices = self._sampler.sample_indices(image_count)
        x, y = make_pixel_grid(side_px)
        rotation_matrices = make_rotation_matrices(sample_normal(0.6, image_count))
        # [N, 2, 2]: maps a pixel's offset from `centers_px` to the occluder's coordinates, from -1 to 1.
        offset_to_grid = flip_matrices(rotation_matrices, sample_signs(image_count)) * (2 / sides_px)[:, None, None]
        offset_x_px = (x - centers_px[:, :1, None])[..., None]
        offset_y_px = (y - centers_px[:, 1:, None])[..., None]
        sampling_grid = (
            offset_to_grid[:, None, None, :, 0] * offset_x_px + offset_to_grid[:, None, None, :, 1] * offset_y_px
        )
        premultiplied_color, alpha = grid_sample(
            occluders.index_select(0, occluder_indices).float(), sampling_grid, align_corners=False
        ).split(3, 1)
        skin_color = self._skin_rgb
        if channel_count == 1:
            premultiplied_color = compute_luma(premultiplied_color)
            skin_color = compute_luma(skin_color)
        center_slice = slice(3 * side_px // 8, 5 * side_px // 8 + 1)
        skin_tint = images[..., center_slice, center_slice].mean((2, 3), keepdim=True) / skin_color
        brightness = sample_uniform(0.8, 1.2, image_count, 1, 1, 1)
        tint = torch.where(is_skin[occluder_indices].view(-1, 1, 1, 1), skin_tint, 1) * brightness
        alpha = alpha / 255
        return torch.addcmul(premultiplied_color * tint, images, 1 - alpha), alpha


def occlude_with_frame_edge(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return `images` [N, C, S, S] with a random half-plane set to black, and its bool mask [N, 1, S, S]."""
    image_count, _, _, side_px = images.shape
    x, y = (coordinate / side_px - 0.5 for coordinate in make_pixel_grid(side_px))
    angle_rad = sample_indices(4, image_count).view(-1, 1, 1) * (math.pi / 2) + sample_normal(0.15, image_count, 1, 1)
    mask = (x * angle_rad.cos() + y * angle_rad.sin() > sample_uniform(0.08, 0.4, image_count, 1, 1))[:, None]
    return images * ~mask, mask


def occlude_with_rectangle(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return `images` [N, C, S, S] with a rectangle of a random color, as in the papers, and its mask [N, 1, S, S]."""
    image_count, channel_count, _, side_px = images.shape
    x, y = (coordinate / side_px - sample_uniform(0, 0.8, image_count, 1, 1) for coordinate in make_pixel_grid(side_px))
    width_normalized = sample_uniform(0.1, 0.5, image_count, 1, 1)
    height_normalized = sample_uniform(0.1, 0.5, image_count, 1, 1)
    mask = ((x >= 0) & (x < width_normalized) & (y >= 0) & (y < height_normalized))[:, None]
    return torch.where(mask, sample_uniform(0, 255, image_count, channel_count, 1, 1), images), mask
