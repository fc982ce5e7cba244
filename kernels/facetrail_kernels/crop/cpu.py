"""The crop kernel for the CPU. It works row by row, so that everything except the pixel reads vectorizes."""

import numpy as np
from numpy import float32 as f32
from numpy import uint32 as u32

from facetrail_kernels.compilation import jit_cached, jit_internal
from facetrail_kernels.frames import (
    COLOR_MATRIX_SIZE,
    FIRST_FLOAT_COLUMN,
    HEIGHT_COLUMN,
    WIDTH_COLUMN,
    get_plane,
    get_row_stride,
)

# Limits the bilinear samples (taps) along each axis of an output pixel.
MAX_TAPS = 4
# The largest spacing of taps, in source pixels. A bilinear sample covers about this many without visible aliasing.
PX_PER_TAP = 1.7
# The same for luma crops. It is coarser because the tracking network runs on every frame, and its errors are corrected.
LUMA_PX_PER_TAP = 2.8
CACHE_LINE_BYTES = 64


@jit_internal
def _count_taps(step_px: float, channel_count: int) -> int:
    """Return the number of samples along each axis of an output pixel that spans `step_px` source pixels."""
    px_per_tap = LUMA_PX_PER_TAP if channel_count == 1 else PX_PER_TAP
    return min(MAX_TAPS, max(1, int(np.ceil(step_px / px_per_tap))))


@jit_internal
def _read_pixel_pair(plane: np.ndarray, offset: int) -> np.uint16:
    """Return `plane[offset]` in the low byte and the next pixel in the high byte. This compiles to a single load."""
    return np.uint16(plane[np.uint64(offset)] | np.uint16(plane[np.uint64(offset) + np.uint64(1)]) << np.uint16(8))


@jit_internal
def _accumulate_line_samples(
    plane: np.ndarray,
    row_stride: int,
    width: int,
    height: int,
    sample_line: tuple,
    offsets: np.ndarray,
    fractions: np.ndarray,
    packed_corners: np.ndarray,
    sample_sums: np.ndarray,
) -> None:
    """Add W equally spaced bilinear samples of `plane` to `sample_sums`, float32 [W]. Edge pixels are replicated.

    Args:
        plane: Flat uint8, of `width` x `height` pixels with `row_stride` bytes between rows.
        sample_line: The first sample's x and y, and the steps in x and y between samples.
        offsets: uint32 [W], scratch for the offset of each sample's top left pixel.
        fractions: float32 [2, W], scratch for the interpolation weights in x and y.
        packed_corners: uint32 [W], scratch for each sample's four pixels, one per byte. From the lowest byte, they are
            top left, top right, bottom left and bottom right.
    """
    start_x, start_y = f32(sample_line[0]), f32(sample_line[1])
    step_x, step_y = f32(sample_line[2]), f32(sample_line[3])
    max_x, max_y = f32(width - 1), f32(height - 1)
    max_left_column, max_top_row = f32(max(width - 2, 0)), f32(max(height - 2, 0))
    next_row_offset = row_stride if height > 1 else 0
    fraction_x, fraction_y = fractions[0], fractions[1]
    for i in range(len(sample_sums)):
        x = min(max(start_x + step_x * f32(np.int32(i)), f32(0)), max_x)
        y = min(max(start_y + step_y * f32(np.int32(i)), f32(0)), max_y)
        left_column, top_row = min(np.floor(x), max_left_column), min(np.floor(y), max_top_row)
        fraction_x[i], fraction_y[i] = x - left_column, y - top_row
        offsets[i] = np.int32(top_row) * np.int32(row_stride) + np.int32(left_column)

    next_row_plane = plane[next_row_offset:]
    if width > 1:
        for i in range(len(sample_sums)):
            top_pair = u32(_read_pixel_pair(plane, offsets[i]))
            bottom_pair = u32(_read_pixel_pair(next_row_plane, offsets[i]))
            packed_corners[i] = top_pair | bottom_pair << u32(16)
    else:
        for i in range(len(sample_sums)):
            packed_corners[i] = u32(plane[offsets[i]]) | u32(next_row_plane[offsets[i]]) << u32(16)

    for i in range(len(sample_sums)):
        corner_bytes = packed_corners[i]
        top_left, top_right = f32(np.int32(corner_bytes & 255)), f32(np.int32(corner_bytes >> 8 & 255))
        bottom_left, bottom_right = f32(np.int32(corner_bytes >> 16 & 255)), f32(np.int32(corner_bytes >> 24))
        top_value = top_left + (top_right - top_left) * fraction_x[i]
        bottom_value = bottom_left + (bottom_right - bottom_left) * fraction_x[i]
        sample_sums[i] += top_value + (bottom_value - top_value) * fraction_y[i]


@jit_internal
def _prefetch_box(plane: np.ndarray, row_stride: int, width: int, height: int, box: tuple) -> int:
    """Load `box` (min x, max x, min y, max y) of `plane` into the cache, by reading one byte of each cache line.

    The processor overlaps these reads, whereas the cache misses of the samples would be sequential. The result is the
    sum of the bytes, which the caller must store so that the compiler keeps the reads.
    """
    first_column, last_column = max(0, int(box[0])), min(width - 1, int(box[1]) + 1)
    if first_column > last_column:
        return 0
    byte_sum = 0
    for y in range(max(0, int(box[2])), min(height, int(box[3]) + 2)):
        for x in range(first_column, last_column + CACHE_LINE_BYTES, CACHE_LINE_BYTES):
            byte_sum += plane[u32(y * row_stride + min(x, last_column))]
    return byte_sum


@jit_internal
def _compute_source_box(affine: np.ndarray, row_count: int, column_count: int) -> tuple[float, float, float, float]:
    """Return the box (min x, max x, min y, max y) that bounds a crop in its frame.

    The crop has `row_count` x `column_count` pixels, and `affine` [2, 3] maps its (x, y, 1) to the frame's (x, y).
    """
    center_x = affine[0, 2] + (affine[0, 0] * column_count + affine[0, 1] * row_count) / 2
    center_y = affine[1, 2] + (affine[1, 0] * column_count + affine[1, 1] * row_count) / 2
    half_width = (abs(affine[0, 0]) * column_count + abs(affine[0, 1]) * row_count) / 2
    half_height = (abs(affine[1, 0]) * column_count + abs(affine[1, 1]) * row_count) / 2
    return center_x - half_width, center_x + half_width, center_y - half_height, center_y + half_height


@jit_internal
def _crop_frame(
    planes: tuple, row_strides: tuple, width: int, height: int, to_rgb: np.ndarray, affine: np.ndarray, crop: np.ndarray
) -> None:
    """Fill `crop`, uint8 [rows, columns, channels], from one frame: with RGB for 3 channels, and with luma for 1.

    Args:
        planes: Y, U and V, each flat uint8. Y has `width` x `height` pixels, and the others half of each.
        row_strides: The bytes between the rows of each plane.
        to_rgb: float32 [3, 4]. Maps (Y, U, V, 1) to RGB.
        affine: float32 [2, 3]. Maps the crop's (x, y, 1) to the frame's (x, y).
    """
    row_count, column_count, channel_count = crop.shape
    yuv = np.empty((3, column_count), f32)
    fractions = np.empty((2, column_count), f32)
    offsets = np.empty(column_count, u32)
    packed_corners = np.empty(column_count, u32)
    inside_mask = np.empty(column_count, f32)
    rgb = np.empty((3, column_count), np.uint8)
    step_px = max(np.hypot(affine[0, 0], affine[1, 0]), np.hypot(affine[0, 1], affine[1, 1]))
    source_box = _compute_source_box(affine, row_count, column_count)
    packed_corners[0] = _prefetch_box(planes[0], row_strides[0], width, height, source_box)

    for row in range(row_count):
        # Average the taps of each plane.
        yuv[:] = 0
        for channel in range(channel_count):
            if channel == 0:
                plane_scale = 1.0
                plane_width, plane_height = width, height
            else:
                plane_scale = 0.5
                plane_width, plane_height = (width + 1) // 2, (height + 1) // 2
            taps_per_axis = _count_taps(step_px * plane_scale, channel_count)
            for tap_index in range(taps_per_axis * taps_per_axis):
                crop_x = (tap_index % taps_per_axis + 0.5) / taps_per_axis - 0.5
                crop_y = row + (tap_index // taps_per_axis + 0.5) / taps_per_axis - 0.5
                plane_x = (affine[0, 0] * crop_x + affine[0, 1] * crop_y + affine[0, 2] + 0.5) * plane_scale - 0.5
                plane_y = (affine[1, 0] * crop_x + affine[1, 1] * crop_y + affine[1, 2] + 0.5) * plane_scale - 0.5
                sample_line = (plane_x, plane_y, affine[0, 0] * plane_scale, affine[1, 0] * plane_scale)
                _accumulate_line_samples(
                    planes[channel],
                    row_strides[channel],
                    plane_width,
                    plane_height,
                    sample_line,
                    offsets,
                    fractions,
                    packed_corners,
                    yuv[channel],
                )
            if taps_per_axis > 1:
                tap_weight = f32(1 / (taps_per_axis * taps_per_axis))
                for i in range(column_count):
                    yuv[channel, i] *= tap_weight

        # Mark the pixels whose centers lie inside the frame. `&` vectorizes, whereas `and` would branch.
        start_x, start_y = f32(affine[0, 1] * row + affine[0, 2]), f32(affine[1, 1] * row + affine[1, 2])
        step_x, step_y = affine[0, 0], affine[1, 0]
        right_edge, bottom_edge = f32(width - 0.5), f32(height - 0.5)
        for i in range(column_count):
            x, y = start_x + step_x * f32(np.int32(i)), start_y + step_y * f32(np.int32(i))
            is_inside = (x >= f32(-0.5)) & (x < right_edge) & (y >= f32(-0.5)) & (y < bottom_edge)
            inside_mask[i] = f32(1) if is_inside else f32(0)

        # Convert the colors, and round.
        if channel_count == 1:
            for i in range(column_count):
                crop[row, i, 0] = np.int32(yuv[0, i] * inside_mask[i] + f32(0.5))
            continue
        for channel in range(3):
            y_weight, u_weight, v_weight, bias = to_rgb[channel]
            for i in range(column_count):
                value = (y_weight * yuv[0, i] + u_weight * yuv[1, i] + v_weight * yuv[2, i] + bias) * inside_mask[i]
                rgb[channel, i] = np.int32(min(max(value, f32(0)), f32(255)) + f32(0.5))
        for i in range(column_count):
            for channel in range(3):
                crop[row, i, channel] = rgb[channel, i]


@jit_cached
def crop_frames(descriptors: np.ndarray, crop_to_frame: np.ndarray, crops: np.ndarray) -> None:
    """Fill `crops` [N, height, width, channels] from N frame descriptors, by the affine `crop_to_frame` [N, 2, 3].

    The batch is one call, because acquiring the GIL after each crop would stall other threads.
    """
    for n in range(len(descriptors)):
        descriptor = descriptors[n]
        planes = get_plane(descriptor, 0), get_plane(descriptor, 1), get_plane(descriptor, 2)
        row_strides = get_row_stride(descriptor, 0), get_row_stride(descriptor, 1), get_row_stride(descriptor, 2)
        width, height = descriptor[WIDTH_COLUMN], descriptor[HEIGHT_COLUMN]
        to_rgb = descriptor[FIRST_FLOAT_COLUMN:].view(f32)[:COLOR_MATRIX_SIZE].reshape(3, 4)
        _crop_frame(planes, row_strides, width, height, to_rgb, crop_to_frame[n], crops[n])
