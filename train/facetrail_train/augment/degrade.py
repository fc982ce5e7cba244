"""Simulates lighting, cameras and codecs. Images are float [N, C, S, S] from 0 to 255, in RGB or luma."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from facetrail.video.yuv import BT601
from facetrail_train.augment.sampling import RandomSubset, sample_bernoulli, sample_normal, sample_uniform
from facetrail_train.augment.transforms import make_pixel_grid

DCT_BLOCK_PX = 8  # The side of a compression block, as in JPEG.
LOW_RESOLUTION_COUNT = 3  # The number of scales that images are downsampled to.


def compute_luma(images: Tensor) -> Tensor:
    """Return the BT.601 luma [N, 1, S, S] of RGB images. Single-channel images are returned unchanged."""
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, 1)
    return (green * (1 - sum(BT601))).add_(red, alpha=BT601[0]).add_(blue, alpha=BT601[1])


def add_shading(images: Tensor) -> Tensor:
    """Return the images multiplied by a smooth random illumination field."""
    gains = sample_uniform(0.45, 1.25, len(images), 1, 3, 3)
    return images * functional.interpolate(gains, images.shape[2:], mode="bilinear", align_corners=True)


def jitter_colors(images: Tensor) -> Tensor:
    """Return the images with random saturation, contrast, white balance, brightness and gamma."""
    parameter_shape = len(images), 1, 1, 1
    contrast = (sample_normal(0.2, *parameter_shape) - 0.05).exp()
    gain = contrast * sample_normal(0.06, *images.shape[:2], 1, 1).exp() / 255
    offset = ((1 - contrast) * sample_uniform(0, 128, *parameter_shape) + sample_normal(10, *parameter_shape)) / 255
    saturation = sample_uniform(0.6, 1.35, *parameter_shape) * sample_bernoulli(0.88, *parameter_shape)
    intensities = torch.lerp(compute_luma(images), images, saturation)
    is_low_light = sample_bernoulli(0.05, *parameter_shape)
    white_level = 255 * torch.where(is_low_light, sample_uniform(0.1, 0.5, *parameter_shape), 1)
    gamma = sample_normal(0.22, *parameter_shape).exp()
    return intensities.mul_(gain).add_(offset).clamp_(1e-4, 1).log_().mul_(gamma).exp_().mul_(white_level)


def add_motion_blur(images: Tensor, radius_px: int) -> Tensor:
    """Return each image convolved with a line of random direction and length, within `radius_px` of its center."""
    image_count, channel_count = images.shape[:2]
    x, y = (coordinate - radius_px for coordinate in make_pixel_grid(2 * radius_px + 1))
    angle_rad = sample_uniform(0, math.pi, image_count, 1, 1)
    parallel_px = x * angle_rad.cos() + y * angle_rad.sin()
    perpendicular_px = y * angle_rad.cos() - x * angle_rad.sin()
    half_length_px = sample_uniform(1.5, radius_px + 1, image_count, 1, 1)
    kernels = (1 - perpendicular_px.abs()).clamp(0) * (half_length_px - parallel_px.abs()).clamp(0, 1)
    kernels = (kernels / kernels.sum((1, 2), keepdim=True))[:, None].expand(-1, channel_count, -1, -1).flatten(0, 1)
    padded = functional.pad(images, [radius_px] * 4, "replicate").flatten(0, 1)
    return functional.conv2d(padded, kernels[:, None], groups=len(kernels)).view(images.shape)


def add_noise(images: Tensor) -> Tensor:
    """Return the images with Gaussian noise, whose standard deviation is random for each image."""
    return torch.addcmul(images, torch.randn_like(images), sample_uniform(1, 9, len(images), 1, 1, 1))


def add_compression_artifacts(images: Tensor) -> Tensor:
    """Return the images with the DCT of their luma blocks quantized at a random quality, as codecs do."""
    side_px = images.shape[3]
    x, y = (coordinate[0] for coordinate in make_pixel_grid(DCT_BLOCK_PX))
    dct_basis = torch.cos(y * (x + 0.5) * (math.pi / DCT_BLOCK_PX)) * ((2 - (y == 0).float()) / DCT_BLOCK_PX).sqrt()
    luma = functional.pad(compute_luma(images), [0, -side_px % DCT_BLOCK_PX] * 2, "replicate")
    blocks = luma.unfold(2, DCT_BLOCK_PX, DCT_BLOCK_PX).unfold(3, DCT_BLOCK_PX, DCT_BLOCK_PX)
    quantization_steps = (10 + 7 * (x + y)) * sample_uniform(0.15, 1.3, len(images), 1, 1, 1, 1, 1)
    coefficients = dct_basis @ blocks @ dct_basis.T / quantization_steps
    quantization_error = dct_basis.T @ ((coefficients.round() - coefficients) * quantization_steps) @ dct_basis
    return images + quantization_error.transpose(3, 4).reshape(luma.shape)[..., :side_px, :side_px]


def reduce_resolution(images: Tensor, scale: float) -> Tensor:
    """Return the images downsampled by `scale` and upsampled again.

    Noise and compression artifacts are added at the low resolution, so they are enlarged as those of a small face are.
    """
    downsampled = functional.interpolate(images, round(images.shape[3] * scale), mode="bilinear", antialias=True)
    apply_to_random_subset(downsampled, 0.2, add_noise)
    apply_to_random_subset(downsampled, 0.4, add_compression_artifacts)
    return functional.interpolate(downsampled, images.shape[2:], mode="bilinear")


def apply_to_random_subset(images: Tensor, fraction: float, effect: Callable[[Tensor], Tensor]) -> None:
    """Replace a random `fraction` of the images, in place, with the result of `effect` on them."""
    if fraction:
        subset = RandomSubset(fraction, len(images))
        subset.scatter(images, effect(subset.gather(images)))


def degrade_images(images: Tensor, min_scale: float) -> Tensor:
    """Apply shading, color jitter, blur, downsampling, noise and compression to `images` in place, and return them.

    Each effect is applied to its own random subset. `min_scale` is the lowest resolution, as a fraction of the images'
    side.
    """
    apply_to_random_subset(images, 0.2, add_shading)
    apply_to_random_subset(images, 0.85, jitter_colors)
    apply_to_random_subset(images, 0.08, partial(add_motion_blur, radius_px=round(1 / min_scale)))
    for level in range(LOW_RESOLUTION_COUNT):
        scale = min_scale ** (1 - level / LOW_RESOLUTION_COUNT)
        apply_to_random_subset(images, 0.22 / LOW_RESOLUTION_COUNT, partial(reduce_resolution, scale=scale))
    apply_to_random_subset(images, 0.12, add_noise)
    apply_to_random_subset(images, 0.2, add_compression_artifacts)
    return images
