"""Groups a video's frames into windows, each within one shot. The grouping does not depend on the decoder's timing."""

from collections.abc import Iterator
from functools import cache
from itertools import groupby
from typing import NamedTuple

import numpy as np

from facetrail.core.requests import BatchOperation, Task, submit_request
from facetrail.core.types import Frame
from facetrail.track.shots import ShotDetector
from facetrail.video.yuv import make_frame_batch
from facetrail_kernels.device import Array, Device
from facetrail_kernels.downsample import downsample_luma
from facetrail_kernels.frames import FrameBatch

WINDOW_DURATION_S = 1.0  # the target duration of a window, which is the latency of a pipe's rows
MAX_WINDOW_FRAMES = 32  # the maximum frame count of a window
MAX_WINDOW_PIXELS = 96 * 2**20  # limits the memory of a window: the pixel count of all of its frames but one
MIN_THUMBNAIL_CELLS = 16  # the minimum cell count along a thumbnail's shorter side
THUMBNAIL_BATCH_SIZE = 4096  # the maximum number of frames that are downsampled in one batch


class Window(NamedTuple):
    """F successive frames of one shot, which a tracker processes together."""

    shot: int  # the shot's index in the video
    frame_numbers: list[int]  # [F]: each frame's position in the video, from 0
    times_s: list[float]  # [F]
    frames: FrameBatch  # [F]
    thumbnails: np.ndarray  # uint8 [F, rows, columns]: the downsampled luma
    cell_size_px: complex  # the width (real) and height (imaginary) of a thumbnail's cell, in square pixels


@cache
def _get_thumbnail_operation(device: Device, row_count: int, column_count: int, cell_size_px: int) -> BatchOperation:
    """Return the operation that downsamples frames to thumbnails. It is cached so that videos share its batches."""

    def start_batch(frames: FrameBatch) -> list[Array]:
        """Start computing the thumbnails [N, row_count, column_count] of `frames` [N] on the device."""
        return [downsample_luma(device, frames, row_count, column_count, cell_size_px)]

    return BatchOperation("thumbnails", THUMBNAIL_BATCH_SIZE, start_batch)


class WindowReader:
    """Reads one video's frames, detects its shots, and groups the frames into windows.

    Args:
        frames: yields the frames in order, or None while the next one is not ready.
        pixel_aspect: the width of a pixel divided by its height.
        device: holds the windows' frames and computes their thumbnails.
        min_face_px: the size of the smallest face, which limits the size of a thumbnail's cell.
        frame_step: only frames whose number is a multiple of this are in windows. Shot detection sees all frames.
        duration_s: the target duration of a window; positive, and possibly infinite.
    """

    def __init__(
        self,
        frames: Iterator[Frame | None],
        pixel_aspect: float,
        device: Device,
        min_face_px: float,
        frame_step: int = 1,
        duration_s: float = WINDOW_DURATION_S,
    ) -> None:
        self._frames = frames
        self._pixel_aspect = pixel_aspect
        self._device = device
        self._min_face_px = min_face_px
        self._frame_step = frame_step
        self._duration_s = duration_s
        self._buffer: list[Frame] = []
        self._shot_detector = ShotDetector()
        self.is_exhausted = False  # whether `frames` has no more items

    def _fill_buffer(self) -> Task[None]:
        """Append frames to the buffer until it holds a full window, or the video ends, which sets `is_exhausted`.

        The task yields an empty list of requests while the next frame is not ready.
        """
        max_frame_count = None
        for frame in self._frames:
            if frame is None:
                yield []
                continue
            self._buffer.append(frame)
            frame_count = len(self._buffer)
            if max_frame_count is None:
                max_frame_count = min(MAX_WINDOW_FRAMES, 1 + MAX_WINDOW_PIXELS // frame.image.planes[0].size)
            if frame_count >= max_frame_count:
                return
            # Stop if half of a mean frame interval more would make the window longer than its target duration.
            elapsed_s = abs(frame.time_s - self._buffer[0].time_s)
            if frame_count > 1 and elapsed_s * (frame_count + 0.5) > self._duration_s * (frame_count - 1):
                return
        self.is_exhausted = True

    def read_windows(self) -> Task[list[Window]]:
        """Read a buffer of frames and return a window for each shot in it, which may be none.

        Trailing frames that may be a flash stay in the buffer for the next call.
        """
        yield from self._fill_buffer()
        buffer = self._buffer
        if not buffer:
            return []
        frames = make_frame_batch([frame.image for frame in buffer], self._pixel_aspect, self._device)
        height, width = buffer[0].image.planes[0].shape
        cell_size_px = max(1, min(round(self._min_face_px / 2), min(height, width) // MIN_THUMBNAIL_CELLS))
        operation = _get_thumbnail_operation(self._device, height // cell_size_px, width // cell_size_px, cell_size_px)
        thumbnails = yield from submit_request(operation, frames)

        frame_numbers = [frame.frame_index for frame in buffer]
        times_s = [frame.time_s for frame in buffer]
        shot_indices = self._shot_detector.assign_shots(thumbnails, times_s, self.is_exhausted)
        self._buffer = buffer[len(shot_indices) :]

        display_cell_size_px = complex(cell_size_px * self._pixel_aspect, cell_size_px)
        selected_indices = [
            buffer_index
            for buffer_index in range(len(shot_indices))
            if frame_numbers[buffer_index] % self._frame_step == 0
        ]
        windows = []
        for shot_index, index_group in groupby(selected_indices, shot_indices.__getitem__):
            buffer_indices = list(index_group)
            frame_slice = slice(buffer_indices[0], buffer_indices[-1] + 1, self._frame_step)
            windows.append(
                Window(
                    shot_index,
                    frame_numbers[frame_slice],
                    times_s[frame_slice],
                    frames[frame_slice],
                    thumbnails[frame_slice].copy(),
                    display_cell_size_px,
                )
            )
        return windows
