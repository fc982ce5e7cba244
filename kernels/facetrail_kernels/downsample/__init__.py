"""Luma thumbnails, cheap enough to compute for every frame."""

from pathlib import Path

import numpy as np

from facetrail_kernels.device import Array, Device, count_blocks
from facetrail_kernels.downsample import cpu
from facetrail_kernels.frames import FrameBatch

OPERATION = Path(__file__).parent.name
THREADS_PER_BLOCK = 128


def downsample_luma(device: Device, frames: FrameBatch, row_count: int, column_count: int, cell_px: int) -> Array:
    """Return luma thumbnails of N frames, as uint8 [N, row_count, column_count] on `device`.

    Each value is the mean of four equally spaced scanlines of a square cell with a side of `cell_px`. The grid of cells
    starts at the top left corner, and must lie inside every frame.
    """
    thumbnails = device.xp.empty((len(frames), row_count, column_count), np.uint8)
    with device.profile_step("crop"):
        if device.is_cuda:
            grid = count_blocks(row_count * column_count, THREADS_PER_BLOCK), len(frames)
            sizes = map(np.int32, (row_count, column_count, cell_px))
            descriptors = device.to_device(frames.descriptors)
            device.launch_kernel(OPERATION, "downsample_luma", grid, THREADS_PER_BLOCK, descriptors, *sizes, thumbnails)
        else:
            cpu.downsample_luma(frames.descriptors, cell_px, thumbnails)
    return thumbnails
