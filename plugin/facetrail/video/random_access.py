"""Reads selected frames of a video by seeking, without decoding all of it."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import av

from facetrail.core.extensions import IMAGE_EXTENSIONS
from facetrail.core.types import YuvImage
from facetrail.video.container import open_stream
from facetrail.video.convert import FrameConverter
from facetrail.video.decode import VideoDecoder
from facetrail.video.reader import open_video

MIN_SEEK_DISTANCE_S = 2.0  # a nearer frame is reached faster by sequential decoding
TIME_TOLERANCE_S = 1e-4  # limits the difference between a requested time and the time of the matching frame


def read_selected_frames(
    path: Path, times_s: Mapping[int, float], can_seek: bool, sequence_fps: float | None = None
) -> Iterator[tuple[int, YuvImage]]:
    """Yield the index and image of each frame in `times_s`, which maps frame indices to times, in any order.

    `can_seek` requires monotonic timestamps. Frames that seeking does not find are decoded from the start of the
    video. Raises InputError.
    """
    remaining_times_s = dict(sorted(times_s.items()))
    if can_seek and path.suffix.lower() not in IMAGE_EXTENSIONS and not path.is_dir():
        for frame_index, image in _read_by_seeking(path, dict(remaining_times_s)):
            del remaining_times_s[frame_index]
            yield frame_index, image
    if remaining_times_s:  # some formats seek past the requested time
        with open_video(path, sequence_fps=sequence_fps) as reader:
            for frame in reader:
                if remaining_times_s.pop(frame.frame_index, None) is not None:
                    yield frame.frame_index, frame.image
                if not remaining_times_s:
                    break


def _read_by_seeking(path: Path, times_s: Mapping[int, float]) -> Iterator[tuple[int, YuvImage]]:
    """Yield the index and image of each frame in `times_s` (ascending) that seeking finds without corruption.

    `times_s` maps frame indices to times. An FFmpegError or the end of the stream ends the iteration without an
    exception. Raises InputError if `path` cannot be opened.
    """
    with open_stream(path) as (container, stream), suppress(av.FFmpegError, StopIteration):
        decoder = VideoDecoder(container, stream, on_progress=lambda: None)
        timed_frames = decoder.iter_timed_frames()
        time_s, frame = next(timed_frames)
        converter = FrameConverter(frame, thread_count=1)
        for frame_index, requested_time_s in times_s.items():
            if requested_time_s > time_s + MIN_SEEK_DISTANCE_S:
                timed_frames = decoder.seek_to_time(requested_time_s - TIME_TOLERANCE_S)
                time_s = -1
            while time_s < requested_time_s - TIME_TOLERANCE_S:
                time_s, frame = next(timed_frames)
            if time_s < requested_time_s + TIME_TOLERANCE_S and not frame.is_corrupt:
                yield frame_index, converter.convert_frame(frame)
