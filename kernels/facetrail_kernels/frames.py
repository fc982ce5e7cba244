"""Batches of frames as kernels read them: YUV 4:2:0 planes, described by address and strides rather than copied."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numba import carray, types
from numba.extending import intrinsic

from facetrail_kernels.compilation import jit_internal
from facetrail_kernels.device import CPU, Array, Device

# A frame descriptor is a row of int64 with the layout of `Frame` in frames.cuh.
# Each of the planes Y, U and V has three columns: its address, row stride and pixel stride, in bytes.
COLUMNS_PER_PLANE = 3
ADDRESS_OFFSET = 0
ROW_STRIDE_OFFSET = 1
WIDTH_COLUMN = 9
HEIGHT_COLUMN = 10
# The remaining columns hold 14 float32: the 3 x 4 color matrix, the pixel aspect ratio, and padding.
FIRST_FLOAT_COLUMN = 11
DESCRIPTOR_COLUMN_COUNT = 18
COLOR_MATRIX_SIZE = 12
PIXEL_ASPECT_INDEX = 12

# A plane layout is a tuple of the three addresses, the (row, pixel) strides of each plane, and the height and width.
_LAYOUT_COLUMNS = np.array([0, 3, 6, 1, 2, 4, 5, 7, 8, HEIGHT_COLUMN, WIDTH_COLUMN])  # its items' descriptor columns
_LUMA_ROW_STRIDE_INDEX = 3
_PIXEL_STRIDES_SLICE = slice(4, 9, 2)


@dataclass(slots=True)
class FrameBatch:
    """A batch of N frames, which can be indexed like an array without copying pixels."""

    descriptors: np.ndarray  # int64 [N, DESCRIPTOR_COLUMN_COUNT], on the host: the frame descriptors
    memory_owner: object  # keeps the planes that the descriptors point to alive

    @staticmethod
    def from_planes(
        frames: Sequence[Sequence[Array]], to_rgb: np.ndarray, pixel_aspect: float = 1.0, device: Device = CPU
    ) -> FrameBatch:
        """Return a batch of `frames`, each a sequence of its uint8 planes Y, U and V on `device`.

        `to_rgb` [N, 3, 4] has each frame's color matrix, which maps (Y, U, V, 1) to RGB. On the CPU the planes are
        copied if they are flipped or their pixels are not adjacent, because its kernels read two pixels at once.
        `pixel_aspect` is the pixel width divided by the pixel height, for all frames.
        """
        layouts = [
            (*device.get_plane_addresses(y, u, v), *y.strides, *u.strides, *v.strides, *y.shape) for y, u, v in frames
        ]
        if not device.is_cuda and any(
            layout[_PIXEL_STRIDES_SLICE] != (1, 1, 1) or layout[_LUMA_ROW_STRIDE_INDEX] < 0 for layout in layouts
        ):
            contiguous_frames = [[plane.copy() for plane in planes] for planes in frames]
            return FrameBatch.from_planes(contiguous_frames, to_rgb, pixel_aspect)
        descriptors = np.zeros((len(frames), DESCRIPTOR_COLUMN_COUNT), np.int64)
        layout_values = np.fromiter(chain(*layouts), np.int64, len(_LAYOUT_COLUMNS) * len(layouts))
        descriptors[:, _LAYOUT_COLUMNS] = layout_values.reshape(-1, len(_LAYOUT_COLUMNS))
        float_fields = descriptors[:, FIRST_FLOAT_COLUMN:].view(np.float32)
        float_fields[:, :COLOR_MATRIX_SIZE] = np.reshape(to_rgb, (-1, COLOR_MATRIX_SIZE))
        float_fields[:, PIXEL_ASPECT_INDEX] = pixel_aspect
        return FrameBatch(descriptors, frames)

    @staticmethod
    def concatenate(batches: Sequence[FrameBatch]) -> FrameBatch:
        """Return one batch with the frames of all `batches`, in order."""
        return FrameBatch(np.concatenate([batch.descriptors for batch in batches]), batches)

    def __len__(self) -> int:
        return len(self.descriptors)

    def __getitem__(self, frame_indices: np.ndarray | slice) -> FrameBatch:
        """Return the frames that `frame_indices` selects, as a batch that references the same planes."""
        return FrameBatch(self.descriptors[frame_indices], self.memory_owner)

    @property
    def pixel_aspect(self) -> np.ndarray:
        """Each frame's pixel width divided by its pixel height, as float32 [N]."""
        return self.descriptors[:, FIRST_FLOAT_COLUMN:].view(np.float32)[:, PIXEL_ASPECT_INDEX]

    @property
    def size_px(self) -> np.ndarray:
        """Each frame's width and height in square pixels, as [N, 2]."""
        return np.column_stack(
            [self.descriptors[:, WIDTH_COLUMN] * self.pixel_aspect, self.descriptors[:, HEIGHT_COLUMN]]
        )


@intrinsic
def _cast_to_byte_pointer(_typing_context: Any, address: Any) -> Any:
    """In compiled code, return the integer `address` as a pointer to uint8."""
    pointer_type = types.CPointer(types.uint8)

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        """Emit the LLVM instruction that converts the integer argument to a pointer."""
        return builder.inttoptr(arguments[0], context.get_value_type(pointer_type))

    return pointer_type(address), generate_code


@jit_internal
def get_row_stride(descriptor: np.ndarray, channel: int) -> int:
    """Return the bytes from one row to the next in a frame's plane. `channel` is 0 for Y, 1 for U and 2 for V."""
    return descriptor[COLUMNS_PER_PLANE * channel + ROW_STRIDE_OFFSET]


@jit_internal
def get_plane(descriptor: np.ndarray, channel: int) -> np.ndarray:
    """Return a flat uint8 view of a frame's plane in host memory. `channel` is 0 for Y, 1 for U and 2 for V."""
    height = descriptor[HEIGHT_COLUMN] if channel == 0 else (descriptor[HEIGHT_COLUMN] + 1) // 2
    address = descriptor[COLUMNS_PER_PLANE * channel + ADDRESS_OFFSET]
    byte_count = height * get_row_stride(descriptor, channel)
    return carray(_cast_to_byte_pointer(address), byte_count)  # type: ignore[call-arg]
