"""The thumbnail kernel for the CPU. It adds complete scanlines, which vectorizes, and splits their sum into cells."""

import numpy as np

from facetrail_kernels.compilation import jit_cached
from facetrail_kernels.frames import get_plane, get_row_stride

# The number of equally spaced scanlines that are sampled in each cell.
SCANLINES_PER_CELL = 4


@jit_cached
def downsample_luma(descriptors: np.ndarray, cell_px: int, thumbnails: np.ndarray) -> None:
    """Fill `thumbnails`, uint8 [N, rows, columns], with the rounded mean luma of each square cell of N frames.

    `descriptors` has the N frame descriptors, and `cell_px` is a cell's side. The mean is over SCANLINES_PER_CELL
    equally spaced scanlines of the cell.
    """
    frame_count, row_count, column_count = thumbnails.shape
    column_sums = np.empty(column_count * cell_px, np.uint16)
    sample_count = SCANLINES_PER_CELL * cell_px
    for n in range(frame_count):
        luma = get_plane(descriptors[n], 0)
        row_stride = get_row_stride(descriptors[n], 0)
        for row in range(row_count):
            column_sums[:] = 0
            for scanline in range(SCANLINES_PER_CELL):
                y = row * cell_px + (2 * scanline + 1) * cell_px // (2 * SCANLINES_PER_CELL)
                pixels = luma[y * row_stride :]
                for x in range(len(column_sums)):
                    column_sums[x] += pixels[x]
            for column in range(column_count):
                cell_sum = np.uint32(sample_count // 2)  # makes the division round to nearest
                for x in range(cell_px):
                    cell_sum = np.uint32(cell_sum + column_sums[np.uint64(column * cell_px + x)])
                thumbnails[n, row, column] = cell_sum // np.uint32(sample_count)
