"""Opens a container with FFmpeg, selects its video stream, and reads the properties in its header."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import av
from av.codec.hwaccel import HWAccel
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream

from facetrail.core.errors import InputError
from facetrail.core.extensions import IMAGE_EXTENSIONS
from facetrail.core.output import STDIO_PATH
from facetrail.video.input_file import open_input
from facetrail.video.input_version import InputVersion, get_input_version

MAX_SIDE_PX = 8192  # limits a frame's width and height
MAX_PIXELS = MAX_SIDE_PX**2
# Limits the stated pixel aspect and its inverse. The widest in H.264's table of standard ratios is 32:11. Beyond that
# the header is far more likely wrong than the pixels, and faces would be searched in a distorted frame and missed.
MAX_PIXEL_ASPECT = 3.0
DEFAULT_STREAM_BONUS_PIXELS = 5_000_000  # added to the priority of the default stream, as in ffmpeg
UNKNOWN_FRAME_COUNT = 1 << 30  # the placeholder in the header of an AVI that was written to a pipe
MIN_FRAME_COUNT_FRACTION = 0.5  # of the longest stream's frame count; a shorter stream is not the main video
PIPE_PROBE_US = 500_000  # limits the probing of a pipe; by default FFmpeg buffers the first 5 s of a transport stream
DEFAULT_FRAME_RATE_HZ = 25  # for a stream that states none; this is FFmpeg's default
# FFmpeg gives other formats a duration estimated from the file's size, which cannot reveal a truncation.
FORMATS_WITH_DURATION = {"asf", "flv", "matroska", "mov"}
INDEXED_FORMATS = {"avi", "matroska", "mov"}


@contextmanager
def open_stream(
    path: Path, gpu_index: int | None = None, keep_frames_on_gpu: bool = False, file: BinaryIO | None = None
) -> Iterator[tuple[InputContainer, VideoStream]]:
    """Yield the container at `path` and its main video stream. Raises InputError.

    The GPU `gpu_index` decodes the stream if it supports the codec, and with `keep_frames_on_gpu` the frames stay in
    its memory. `file` is the input, if the caller has opened it already. Without it, InputChangedError is raised on
    entry and on exit if the input was replaced.
    """
    with ExitStack() as stack:
        version = InputVersion() if file else get_input_version(path)  # the owner of `file` verifies it
        file = file or stack.enter_context(open_input(path))
        try:
            # With a file object and no protocols, a playlist cannot make FFmpeg open other files or URLs.
            options = {"protocol_whitelist": "none", "max_pixels": str(MAX_PIXELS)}
            if path == STDIO_PATH:
                options["analyzeduration"] = str(PIPE_PROBE_US)
            hardware_accel = None
            if gpu_index is not None:
                hardware_accel = HWAccel(
                    "cuda", str(gpu_index), allow_software_fallback=True, is_hw_owned=keep_frames_on_gpu
                )
            container = stack.enter_context(av.open(file, "r", options=options, hwaccel=hardware_accel))
        except MemoryError:  # av.MemoryError is also an FFmpegError
            raise
        except av.FFmpegError as error:
            raise InputError(
                f"{path}: not a video or image, or its header or index is missing ({error.strerror})"
            ) from error
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from error
        version.check_for_appended_data()
        yield container, _select_video_stream(path, container)
        version.check_for_appended_data()


def _select_video_stream(path: Path, container: InputContainer) -> VideoStream:
    """Return the main video stream of `container`. Raises InputError if it is absent, undecodable or too large."""
    streams = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
    if not streams or container.format.name == "tty":  # FFmpeg renders a text file as terminal output
        raise InputError(f"{path}: it has no video stream")
    # Phones add a stream of a few still images, larger than the video itself. A count of 0 means unknown.
    max_frame_count = max(stream.frames for stream in streams)
    min_frame_count = MIN_FRAME_COUNT_FRACTION * max_frame_count
    candidates = [stream for stream in streams if stream.frames == 0 or stream.frames >= min_frame_count]
    stream = max(candidates, key=_get_stream_priority)
    if stream.codec_context is None:
        raise InputError(f"{path}: FFmpeg has no decoder for its video")
    check_frame_size(path, stream.codec_context.width, stream.codec_context.height)
    stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
    return stream


def _get_stream_priority(stream: VideoStream) -> int:
    """Return the priority of `stream` as `ffmpeg -i` computes it: its pixel count, plus a bonus for the default."""
    pixel_count = stream.codec_context.width * stream.codec_context.height if stream.codec_context else 0
    if stream.disposition & Disposition.default:
        return pixel_count + DEFAULT_STREAM_BONUS_PIXELS
    return pixel_count


def check_frame_size(path: Path, width: int, height: int, pixel_aspect: float = 1.0) -> None:
    """Raise InputError, naming `path`, if `width`, `height` or `width * pixel_aspect` exceeds MAX_SIDE_PX.

    It is also raised if `pixel_aspect` or its inverse exceeds MAX_PIXEL_ASPECT.
    """
    limit_text = f"the limit of {MAX_SIDE_PX}x{MAX_SIDE_PX}"
    if max(width, height) > MAX_SIDE_PX:
        raise InputError(f"{path}: {width}x{height} is over {limit_text}")
    ratio_text = f"{pixel_aspect:.4g}:1" if pixel_aspect >= 1 else f"1:{1 / pixel_aspect:.4g}"
    displayed_width = round(width * pixel_aspect)
    if displayed_width > MAX_SIDE_PX:
        raise InputError(
            f"{path}: its pixel aspect of {ratio_text} gives a displayed size of {displayed_width}x{height}, "
            f"over {limit_text}"
        )
    if not 1 / MAX_PIXEL_ASPECT <= pixel_aspect <= MAX_PIXEL_ASPECT:
        raise InputError(
            f"{path}: its pixel aspect of {ratio_text} is outside the range from 1:{MAX_PIXEL_ASPECT:g} to "
            f"{MAX_PIXEL_ASPECT:g}:1; correct it with ffmpeg's setsar filter"
        )


def is_still_image(path: Path, container: InputContainer, stream: VideoStream) -> bool:
    """Return whether the file is an image rather than a video, by its demuxer, frame count and suffix."""
    format_name = container.format.name
    is_single_frame = format_name.endswith("_pipe") or stream.frames == 1
    return format_name == "image2" or (is_single_frame and path.suffix.lower() in IMAGE_EXTENSIONS)


def get_format_name(container: InputContainer) -> str:
    """Return the first of the demuxer's comma-separated names, such as "mov" for an MP4."""
    return container.format.name.split(",")[0]


def get_start_time_s(container: InputContainer) -> float:
    """Return the container's first timestamp in seconds, or 0 if it has none."""
    return (container.start_time or 0) / av.time_base


def get_frame_period_s(stream: VideoStream) -> float:
    """Return the nominal interval in seconds between the frames of `stream`."""
    return float(1 / (stream.guessed_rate or stream.average_rate or DEFAULT_FRAME_RATE_HZ))


def get_header_duration_s(container: InputContainer, stream: VideoStream) -> float | None:
    """Return the duration of the longest stream as the header states it, or None if it states none."""
    format_name = get_format_name(container)
    if format_name == "avi" and stream.time_base:  # FFmpeg reduces a truncated AVI's duration, but not its frame count
        return float(stream.frames * stream.time_base) if stream.frames < UNKNOWN_FRAME_COUNT else None
    if container.duration and format_name in FORMATS_WITH_DURATION:
        return container.duration / av.time_base
    return None


def get_seekable_duration_s(container: InputContainer, stream: VideoStream) -> float | None:
    """Return the header's duration if the format is indexed and has monotonic timestamps, and otherwise None."""
    return get_header_duration_s(container, stream) if get_format_name(container) in INDEXED_FORMATS else None


def estimate_frame_count(path: Path, container: InputContainer, stream: VideoStream) -> int | None:
    """Return the frame count that the header states or implies, or None if it is unknown.

    Use it only to report progress: edit lists and variable frame rates make it wrong.
    """
    if is_still_image(path, container, stream):
        return 1
    if stream.frames >= UNKNOWN_FRAME_COUNT:
        return None
    return stream.frames or round((container.duration or 0) / av.time_base / get_frame_period_s(stream)) or None
