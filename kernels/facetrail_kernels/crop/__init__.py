"""Affine RGB or luma crops, sampled directly from YUV 4:2:0 frames."""

import numpy as np

from facetrail_kernels.crop import cpu
from facetrail_kernels.device import Array, Device, count_blocks
from facetrail_kernels.frames import FrameBatch

THREADS_PER_BLOCK = 256


def crop_frames(
    device: Device, frames: FrameBatch, crop_to_image: np.ndarray, height: int, width: int, luma_only: bool = False
) -> Array:
    """Return one RGB crop of each of N frames, as uint8 [N, height, width, 3] on `device`.

    Sampling is bilinear, and averages up to 4 x 4 samples where a crop downscales. Pixels outside the frame are black.

    Args:
        crop_to_image: [N, 2, 3], on the host. Maps a crop's (x, y, 1) to its frame's (x, y). Pixel centers are at
            integers, and pixels are square: x is scaled by the pixel aspect ratio about the frame's left edge.
        luma_only: Return the frames' unconverted luma instead, as [N, height, width, 1].
    """
    crop_to_frame = np.array(crop_to_image, np.float32)
    pixel_aspect = frames.pixel_aspect
    if (pixel_aspect != 1).any():
        crop_to_frame[:, 0] /= pixel_aspect[:, None]
        crop_to_frame[:, 0, 2] += 0.5 / pixel_aspect - 0.5
    channel_count = 1 if luma_only else 3
    crops = device.xp.empty((len(frames), height, width, channel_count), np.uint8)
    with device.profile_step("crop"):
        crop_frames_into(
            device, device.to_device(frames.descriptors), device.to_device(crop_to_frame), crops, crops.shape
        )
    return crops


def crop_frames_into(
    device: Device, descriptors: Array, crop_to_frame: Array, crops: Array, crops_shape: tuple[int, ...]
) -> None:
    """Run the crop kernel without allocating or copying. The arrays are on `device`; on a GPU they may be addresses.

    Args:
        descriptors: int64 [N, DESCRIPTOR_COLUMN_COUNT], the frame descriptors of a `FrameBatch`.
        crop_to_frame: float32 [N, 2, 3]. Maps a crop's (x, y, 1) to its frame's stored, possibly non-square, pixels.
        crops: uint8, the output.
        crops_shape: The shape of `crops`: (N, height, width, 3) for RGB, or (N, height, width, 1) for luma.
    """
    if device.is_cuda:
        crop_count, height, width, channel_count = crops_shape
        grid = count_blocks(height * width, THREADS_PER_BLOCK), crop_count
        sizes = map(np.int32, (height, width, channel_count))
        device.launch_kernel("crop", "crop_frames", grid, THREADS_PER_BLOCK, descriptors, crop_to_frame, *sizes, crops)
    else:
        cpu.crop_frames(descriptors, crop_to_frame, crops)
