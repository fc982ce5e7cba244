"""The properties of an input that are known once its first frame is decoded."""

from dataclasses import dataclass
from pathlib import Path

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from facetrail.core.output import STDIO_PATH
from facetrail.video.container import get_frame_period_s, get_seekable_duration_s, get_start_time_s, is_still_image
from facetrail.video.convert import Orientation


@dataclass(frozen=True)
class VideoInfo:
    """The displayed geometry and the timing of a video, image or image sequence."""

    width: int  # in pixels, after the rotation
    height: int
    rotation_deg: int  # clockwise, applied before the flip
    mirrored: bool  # whether frames are flipped horizontally
    pixel_aspect: float  # a displayed pixel's width divided by its height
    timestamps_from_rate: bool  # whether the stream has no timestamps, so that they are computed from the frame rate
    is_image: bool  # whether the input is a still image, or a file of several unrelated pages
    period_s: float  # the nominal interval between frames
    seekable_duration_s: float | None  # the duration; None if the input is not seekable by time
    start_time_s: float = 0.0  # the source's own timestamp at `time_s` 0


def build_stream_info(
    path: Path, container: InputContainer, stream: VideoStream, first_frame: av.VideoFrame, orientation: Orientation
) -> VideoInfo:
    """Return the VideoInfo of `stream`, whose frames are displayed in `orientation`."""
    are_axes_swapped = orientation.rotation_deg % 180 != 0
    stored_pixel_aspect = float(stream.sample_aspect_ratio or 1)
    return VideoInfo(
        width=first_frame.height if are_axes_swapped else first_frame.width,
        height=first_frame.width if are_axes_swapped else first_frame.height,
        rotation_deg=orientation.rotation_deg,
        mirrored=orientation.is_flipped,
        pixel_aspect=1 / stored_pixel_aspect if are_axes_swapped else stored_pixel_aspect,
        timestamps_from_rate=first_frame.pts is None and first_frame.dts is None,
        is_image=is_still_image(path, container, stream),
        period_s=get_frame_period_s(stream),
        seekable_duration_s=None if path == STDIO_PATH else get_seekable_duration_s(container, stream),
        start_time_s=get_start_time_s(container),
    )
