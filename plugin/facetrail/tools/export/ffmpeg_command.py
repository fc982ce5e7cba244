"""Builds the shell command with which ffmpeg crops a video as a sendcmd file directs."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from facetrail.core.errors import InputError
from facetrail.core.output import STDIO_PATH
from facetrail.tables.readers import TableReader
from facetrail.tools.export.sendcmd import CropTrajectory
from facetrail.video.container import open_stream

# The time base of the cropped video; by default ffmpeg rounds variable timestamps to the nominal rate. It is exact
# for milliseconds and most frame rates, and within MPEG-4's limit of 1/65535.
TIME_BASE = "1/60000"


def build_ffmpeg_command(table: TableReader, trajectory: CropTrajectory, sendcmd_path: Path) -> str:
    """Return the command, quoted for this platform's shell, that crops the video of `table` with `sendcmd_path`.

    With -n it overwrites no file, and with -nostdin it does not consume a script that is piped to the shell.
    """
    video_path = Path("VIDEO") if table.source == STDIO_PATH else table.source
    width, height = trajectory.size_px
    center_x, center_y = trajectory.centers_px[0]
    is_frame_size_known = table.metadata.width is not None
    crop_size = f"{width}:{height}" if is_frame_size_known else f"min({width}\\,iw):min({height}\\,ih)"
    filter_graph = (
        f"sendcmd=f={_escape_filter_path(sendcmd_path)},crop@face={crop_size}:{center_x}-ow/2:{center_y}-oh/2:exact=1"
    )
    output_path = _choose_output_path(sendcmd_path, trajectory.face_id, video_path)
    arguments = [
        *("ffmpeg", "-nostdin", "-n"),
        *_get_full_frame_options(),
        *("-i", _format_path_argument(video_path)),
        *_get_stream_mapping_options(video_path),
        *("-vf", filter_graph, "-fps_mode", "passthrough", "-enc_time_base:v", TIME_BASE),
        _format_path_argument(output_path),
    ]
    if sys.platform == "win32":
        return subprocess.list2cmdline(arguments)
    return shlex.join(arguments)


def _escape_filter_path(path: Path) -> str:
    """Return `path`, escaped first as the value of a filter's option, and then for the filter graph."""
    option_value = re.sub(r"([\\':=\s])", r"\\\1", path.as_posix())
    return re.sub(r"([\\'\[\],;])", r"\\\1", option_value)


def _choose_output_path(sendcmd_path: Path, face_id: int, video_path: Path) -> Path:
    """Return the path of the cropped video: NAME.faceID.mp4 in the directory of `sendcmd_path`.

    If that is the file name of `video_path`, it is NAME.faceID.cropped.mp4.
    """
    face_suffix = f".face{face_id}"
    stem = sendcmd_path.name.removesuffix(".cmd").removesuffix(face_suffix) + face_suffix
    if f"{stem}.mp4" == video_path.name:
        stem += ".cropped"
    return sendcmd_path.with_name(f"{stem}.mp4")


@cache
def _get_full_frame_options() -> list[str]:
    """Return the options that stop the installed ffmpeg from cropping frames to their container's clean aperture.

    It does that from version 7.1 on. Older versions reject the option, so they get none. The version is detected by
    running `ffmpeg -h long` once.
    """
    with suppress(OSError):
        help_text = subprocess.run(["ffmpeg", "-h", "long"], stdin=subprocess.DEVNULL, capture_output=True).stdout
        if b"-apply_cropping" in help_text:
            return ["-apply_cropping", "codec"]
    return []


def _get_stream_mapping_options(video_path: Path) -> list[str]:
    """Return the -map options that select the analyzed video stream and the audio, if there are several video streams.

    Without them ffmpeg may select another stream, such as the still images in a phone's recording.
    """
    if os.path.isfile(video_path):
        with suppress(InputError), open_stream(video_path) as (container, stream):
            if len(container.streams.video) > 1:
                return ["-map", f"0:{stream.index}", "-map", "0:a?"]
    return []


def _format_path_argument(path: Path) -> str:
    """Return `path`, with ./ in front if ffmpeg could parse it as an option (-a.mp4) or as a URL (a:b.mp4)."""
    return os.fspath(path) if re.match(r"/|\w[^:]*$", os.fspath(path)) else os.path.join(".", path)
