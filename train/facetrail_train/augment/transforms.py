"""Affine transforms between crops and images. ROIs and matrices have the layout of `facetrail.core`, as tensors."""

import math

import torch
from torch import Tensor

from facetrail.core.roi_geometry import ROI_CENTER, ROI_ROLL, ROI_SIDE
from facetrail_train.augment.sampling import sample_bernoulli, sample_normal, sample_signs, sample_uniform
from facetrail_train.device import get_training_device
from facetrail_train.settings import NO_AUGMENTATION, Augmentation


def make_rotation_matrices(angles_rad: Tensor) -> Tensor:
    """Return the matrices [N, 2, 2] that rotate by `angles_rad` [N]."""
    cos, sin = angles_rad.cos(), angles_rad.sin()
    return torch.stack([cos, -sin, sin, cos], 1).view(-1, 2, 2)


def flip_matrices(matrices: Tensor, signs: Tensor) -> Tensor:
    """Return `matrices` [N, 2, 2] with the x axis of their input reversed where `signs` [N] is -1."""
    return torch.stack([matrices[..., 0] * signs[:, None], matrices[..., 1]], 2)


def make_crop_to_image(image_points_px: Tensor, linear_matrices: Tensor, crop_points_px: Tensor | float) -> Tensor:
    """Return the affine matrices [N, 2, 3] that map `crop_points_px` [N, 2] to `image_points_px` [N, 2].

    `linear_matrices` [N, 2, 2] are their first two columns. A float `crop_points_px` is broadcast to [N, 2].
    """
    if isinstance(crop_points_px, Tensor):
        crop_points_px = crop_points_px[:, None]
    return torch.cat([linear_matrices, (image_points_px - (linear_matrices * crop_points_px).sum(2))[..., None]], 2)


def apply_inverse_affine(matrices: Tensor, points: Tensor) -> Tensor:
    """Return `points` [N, L, 2] transformed by the inverse of `matrices` [N, 2, 3].

    The inverse is in closed form, because `torch.linalg.inv` synchronizes with the device to check for singularity.
    """
    a, b, translation_x, c, d, translation_y = matrices.flatten(1)[:, None].unbind(2)
    x, y = points[..., 0] - translation_x, points[..., 1] - translation_y
    return torch.stack([d * x - b * y, a * y - c * x], 2) / (a * d - b * c)[..., None]


def sample_crop_transforms(rois: Tensor, side_px: int, augmentation: Augmentation) -> tuple[Tensor, Tensor]:
    """Return randomly perturbed crop-to-image matrices [N, 2, 3] for `rois` [N, 4], and a flip mask [N].

    `side_px` is the crops' side. `augmentation.rough_share` is the fraction of ROIs that get the coarse perturbation,
    and `augmentation.turn_deg` the magnitudes of the roll's. With `NO_AUGMENTATION`, no crop is flipped.
    """
    roi_count = len(rois)
    is_coarse = sample_bernoulli(augmentation.rough_share, roi_count, 1)

    def sample_offsets(magnitudes: tuple[float, float], column_count: int) -> Tensor:
        """Return random offsets [N, column_count], each row scaled by the fine or the coarse value of `magnitudes`."""
        if augmentation.uniform:
            unit_offsets = sample_uniform(-1, 1, roi_count, column_count)
        else:
            unit_offsets = sample_normal(1, roi_count, column_count)
        fine_magnitude, coarse_magnitude = magnitudes
        return unit_offsets * (fine_magnitude + is_coarse * (coarse_magnitude - fine_magnitude))

    centers_px = rois[:, ROI_CENTER] + sample_offsets(augmentation.shift, 2) * rois[:, ROI_SIDE, None]
    pixel_spacing_px = rois[:, ROI_SIDE, None] * sample_offsets(augmentation.scale, 1).exp() / side_px
    roll_rad = rois[:, ROI_ROLL] + sample_offsets(augmentation.turn_deg, 1)[:, 0] * (math.pi / 180)
    similarity = make_rotation_matrices(roll_rad) * pixel_spacing_px[..., None]
    identity = torch.eye(2, device=rois.device)
    flip_signs = sample_signs(roi_count)
    if augmentation == NO_AUGMENTATION:
        flip_signs = flip_signs.abs()
    stretch = sample_normal(1, roi_count, 2, 2) * augmentation.stretch * (1 + identity) / 2
    distortion = flip_matrices(identity + stretch, flip_signs)
    # This avoids matmul, which a GPU may compute in low precision.
    linear_matrices = (similarity[..., None] * distortion[:, None]).sum(2)
    return make_crop_to_image(centers_px, linear_matrices, (side_px - 1) / 2), flip_signs < 0


def make_pixel_grid(side_px: int) -> tuple[Tensor, Tensor]:
    """Return the coordinates x [1, 1, S] and y [1, S, 1] of the pixels of a square image."""
    coordinates = torch.arange(side_px, dtype=torch.float32, device=get_training_device())
    return coordinates[None, None], coordinates[None, :, None]


def convert_to_uint8(images: Tensor) -> Tensor:
    """Return float `images` [N, C, S, S] rounded to uint8 [N, S, S, C], the networks' input format."""
    return (images + 0.5).clamp_(0, 255).permute(0, 2, 3, 1).to(torch.uint8, memory_format=torch.contiguous_format)
