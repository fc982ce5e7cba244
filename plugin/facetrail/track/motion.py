"""Estimates a face's displacement between two frames by block matching in their thumbnails.

The estimate only positions the crops of the tracking network. Pairs of x and y are complex numbers, x + yj. A cell is
one pixel of a thumbnail.
"""

import numpy as np

from facetrail.core.roi_geometry import ROI_SIDE, ROI_X, ROI_Y
from facetrail_kernels.compilation import jit_internal

# The number of samples along each side of the square block that is matched.
SAMPLES_PER_SIDE = 5
# The side of that block, as a fraction of the ROI's side.
BLOCK_SIDE_FRACTION = 0.9
# The length of one step of the search.
SEARCH_STEP_CELLS = 0.4
# The maximum number of steps of one search.
MAX_SEARCH_STEPS = 9
# If the best displacement leaves a larger fraction of the error, the change is not motion but a blink or an occlusion.
MAX_RESIDUAL_FRACTION = 0.8
# A block whose change has a smaller standard deviation than this, in gray levels, is static.
MIN_CHANGE_LEVELS = 1.0


@jit_internal
def _sample_bilinear(image: np.ndarray, x: float, y: float) -> float:
    """Return the value of `image` [rows, columns] interpolated at (x, y), which is clamped to the image."""
    x = min(max(x, 0.0), image.shape[1] - 1.001)
    y = min(max(y, 0.0), image.shape[0] - 1.001)
    left, top = np.uint32(x), np.uint32(y)
    right, bottom = left + np.uint32(1), top + np.uint32(1)
    x_fraction = x - left
    top_value = image[top, left] * (1 - x_fraction) + image[top, right] * x_fraction
    bottom_value = image[bottom, left] * (1 - x_fraction) + image[bottom, right] * x_fraction
    return top_value + (bottom_value - top_value) * (y - top)


@jit_internal
def _compute_block_error(
    source_thumbnail: np.ndarray,
    target_thumbnail: np.ndarray,
    center_cells: complex,
    spacing_cells: complex,
    displacement_cells: complex,
) -> float:
    """Return the sum of squared differences between a block of `source_thumbnail` and one of `target_thumbnail`.

    `center_cells`, the samples' `spacing_cells` and the blocks' relative `displacement_cells` are x + yj. Each block
    moves by half of the displacement, so that interpolation blurs both equally. The mean difference is subtracted, so a
    change of brightness is no error.
    """
    difference_sum = 0.0
    squared_sum = 0.0
    for row in range(SAMPLES_PER_SIDE):
        for column in range(SAMPLES_PER_SIDE):
            x = center_cells.real + (column - (SAMPLES_PER_SIDE - 1) / 2) * spacing_cells.real
            y = center_cells.imag + (row - (SAMPLES_PER_SIDE - 1) / 2) * spacing_cells.imag
            target_value = _sample_bilinear(
                target_thumbnail, x + displacement_cells.real / 2, y + displacement_cells.imag / 2
            )
            source_value = _sample_bilinear(
                source_thumbnail, x - displacement_cells.real / 2, y - displacement_cells.imag / 2
            )
            difference = target_value - source_value
            difference_sum += difference
            squared_sum += difference * difference
    return squared_sum - difference_sum * difference_sum / SAMPLES_PER_SIDE**2


@jit_internal
def _find_parabola_vertex(left_value: float, center_value: float, right_value: float) -> float:
    """Return the x of the vertex of the parabola that has these values at x = -1, 0 and 1."""
    return (left_value - right_value) / (2 * (left_value + right_value - 2 * center_value) + 1e-9)


@jit_internal
def estimate_displacement(
    source_thumbnail: np.ndarray,
    target_thumbnail: np.ndarray,
    cell_size_px: complex,
    roi: np.ndarray,
    initial_displacement_px: complex,
) -> complex:
    """Return the displacement of `roi` [4] from `source_thumbnail` to `target_thumbnail`, as x + yj in frame pixels.

    Both are uint8 [rows, columns]. `cell_size_px` is the width (real) and height (imaginary) of a thumbnail cell. The
    search descends from `initial_displacement_px` or from zero, whichever matches better. The result is zero if the
    block is static or motion does not explain its change.
    """
    if min(source_thumbnail.shape) < 2:
        return 0j
    displacement_cells = complex(
        initial_displacement_px.real / cell_size_px.real, initial_displacement_px.imag / cell_size_px.imag
    )
    center_cells = (
        complex(roi[ROI_X] / cell_size_px.real - 0.5, roi[ROI_Y] / cell_size_px.imag - 0.5) + displacement_cells / 2
    )
    spacing_cells = complex(1 / cell_size_px.real, 1 / cell_size_px.imag) * (
        BLOCK_SIDE_FRACTION * roi[ROI_SIDE] / SAMPLES_PER_SIDE
    )
    static_error = _compute_block_error(source_thumbnail, target_thumbnail, center_cells, spacing_cells, 0j)
    if static_error < (SAMPLES_PER_SIDE * MIN_CHANGE_LEVELS) ** 2:
        return 0j
    error = (
        _compute_block_error(source_thumbnail, target_thumbnail, center_cells, spacing_cells, displacement_cells)
        if displacement_cells
        else static_error
    )
    if static_error <= error:
        displacement_cells = 0j
        error = static_error
    for _ in range(MAX_SEARCH_STEPS):
        right_error = _compute_block_error(
            source_thumbnail, target_thumbnail, center_cells, spacing_cells, displacement_cells + SEARCH_STEP_CELLS
        )
        left_error = _compute_block_error(
            source_thumbnail, target_thumbnail, center_cells, spacing_cells, displacement_cells - SEARCH_STEP_CELLS
        )
        down_error = _compute_block_error(
            source_thumbnail, target_thumbnail, center_cells, spacing_cells, displacement_cells + 1j * SEARCH_STEP_CELLS
        )
        up_error = _compute_block_error(
            source_thumbnail, target_thumbnail, center_cells, spacing_cells, displacement_cells - 1j * SEARCH_STEP_CELLS
        )
        min_neighbor_error = min(right_error, left_error, down_error, up_error)
        if min_neighbor_error >= error:  # a local minimum, which is refined to a fraction of a step
            displacement_cells += SEARCH_STEP_CELLS * complex(
                _find_parabola_vertex(left_error, error, right_error),
                _find_parabola_vertex(up_error, error, down_error),
            )
            break
        if min_neighbor_error == right_error:
            direction = 1 + 0j
        elif min_neighbor_error == left_error:
            direction = -1 + 0j
        elif min_neighbor_error == down_error:
            direction = 1j
        else:
            direction = -1j
        displacement_cells += SEARCH_STEP_CELLS * direction
        error = min_neighbor_error
    if (
        _compute_block_error(source_thumbnail, target_thumbnail, center_cells, spacing_cells, displacement_cells)
        > MAX_RESIDUAL_FRACTION * static_error
    ):
        return 0j
    return complex(displacement_cells.real * cell_size_px.real, displacement_cells.imag * cell_size_px.imag)
