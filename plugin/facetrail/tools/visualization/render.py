"""Transcodes a video or an image, and renders the landmark overlay on its frames."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np

from facetrail.core.errors import UsageError
from facetrail.core.options import Options, PoseFrom
from facetrail.core.output import STDIO_PATH, open_output
from facetrail.core.types import Frame, Rows
from facetrail.tables.manifest import list_source_files
from facetrail.tables.readers import TableReader
from facetrail.tools.export.pairing import iter_frames_with_inference, zip_frames_with_rows
from facetrail.tools.export.selection import FilteredTable, Selection
from facetrail.tools.visualization.overlay import OverlayLabels, draw_faces, draw_frame_index
from facetrail.video.alpha import OPAQUE_ALPHA, composite_over_black, quantize_by_alpha
from facetrail.video.encode import CORRUPT_AUDIO_MESSAGE, ENCODER_PRESETS, VideoEncoder
from facetrail.video.reader import VideoReader, open_video
from facetrail.video.yuv import convert_yuv_to_rgb

if TYPE_CHECKING:
    from facetrail.engine.tracer import Tracer

OUTPUT_IMAGE_EXTENSIONS = ".png", ".jpg", ".jpeg"


@contextmanager
def open_transcoder(
    source: Path,
    output: Path,
    overwrite: bool,
    sequence_fps: float | None,
    on_progress: Callable[[float], None],
    corruption_messages: list[str],
    on_notice: Callable[[str], None] = lambda message: None,
) -> Iterator[tuple[VideoReader, Callable[[Frame, np.ndarray | None], None]]]:
    """Open `source` and `output`, and yield the video and a function `write_frame(frame, rgb)`.

    `write_frame` encodes `rgb` (uint8 [H, W, 3]) with the frame's timestamp and the source's audio. With None it
    encodes the frame's own pixels, without a conversion to RGB where the output allows that.
    It applies `frame.image.alpha`: a PNG keeps it, and every other format is composited over black.
    On exit, descriptions of any corruption are appended to `corruption_messages`. `on_notice` is called with a message
    that starts with `source` for each other omission, such as an audio track without a decoder.
    Raises UsageError if the suffix of `output` is not supported, or if a second frame is written to an image.
    """
    suffix = ".nut" if output == STDIO_PATH else output.suffix.lower()
    if suffix not in (*ENCODER_PRESETS, *OUTPUT_IMAGE_EXTENSIONS):
        raise UsageError(
            f"-o {output}: give a name that ends in {', '.join([*ENCODER_PRESETS, *OUTPUT_IMAGE_EXTENSIONS])}, or -"
        )

    has_written_frame = False

    def write_frame(frame: Frame, rgb: np.ndarray | None) -> None:
        """Encode `rgb` as `frame`, or the pixels of `frame` if `rgb` is None."""
        nonlocal has_written_frame
        if rgb is None and encoder and encoder.can_write_planes(frame.image):
            encoder.write_planes(frame.image, frame.time_s, video.info.pixel_aspect)
            return
        if rgb is None:
            rgb = convert_yuv_to_rgb(frame.image)
        if encoder:
            encoder.write_rgb(composite_over_black(rgb, frame.image.alpha), frame.time_s, video.info.pixel_aspect)
        elif has_written_frame:
            raise UsageError(f"-o {output}: an image can't store the multiple frames of {source}; give a video file")
        else:
            file.write(_encode_image(rgb, frame.image.alpha, suffix))
        has_written_frame = True

    input_paths = [source] if source == STDIO_PATH else list_source_files(source)
    with (
        open_output(output, overwrite, input_paths) as file,
        nullcontext() if suffix in OUTPUT_IMAGE_EXTENSIONS else closing(VideoEncoder(file, suffix, source)) as encoder,
        open_video(source, on_progress=on_progress, audio_sink=encoder, sequence_fps=sequence_fps) as video,
    ):
        yield video, write_frame
        if encoder:
            encoder.finish()
    if video.damage:
        corruption_messages.append(video.damage)
    if encoder:
        if encoder.is_audio_corrupt:
            corruption_messages.append(CORRUPT_AUDIO_MESSAGE)
        for notice in encoder.notices:
            on_notice(f"{source}: {notice}")


def _encode_image(rgb: np.ndarray, alpha: np.ndarray | None, suffix: str) -> bytes:
    """Return `rgb` [H, W, 3] as a PNG or JPEG file without metadata. Only a PNG retains `alpha` [H, W]."""
    bgr = rgb[..., ::-1]
    if alpha is not None and suffix == ".png":
        pixels = np.dstack([quantize_by_alpha(bgr, alpha), alpha])
    else:
        pixels = composite_over_black(bgr, alpha)
    return cv2.imencode(suffix, pixels)[1].tobytes()


def _draw_overlay(
    frame: Frame, rows: Rows | None, pixel_aspect: float, labels: OverlayLabels
) -> tuple[Frame, np.ndarray]:
    """Return `frame` with its alpha made opaque under the overlay, and its RGB image with `rows` drawn on it."""
    rgb = convert_yuv_to_rgb(frame.image)
    alpha = frame.image.alpha
    canvas = composite_over_black(rgb, alpha)
    if rows is not None:
        draw_faces(canvas, rows, pixel_aspect, labels.show_quality)
    if labels.show_frame_index:
        draw_frame_index(canvas, frame.frame_index)
    if alpha is None:
        return frame, canvas
    is_drawn = (canvas != composite_over_black(rgb, alpha)).any(2)
    rgb[is_drawn] = canvas[is_drawn]
    image = frame.image._replace(alpha=np.where(is_drawn, np.uint8(OPAQUE_ALPHA), alpha))
    return frame._replace(image=image), rgb


def write_overlay_video(
    source: Path,
    output: Path,
    overwrite: bool,
    landmark_source: TableReader | Tracer,
    options: Options,
    on_progress: Callable[[float], None],
    trust_table: bool,
    labels: OverlayLabels,
    on_notice: Callable[[str], None],
) -> tuple[int, list[str]]:
    """Write `source` with the overlay to `output`, and return the frame count and descriptions of any corruption.

    `landmark_source` is a table of the video, or a Tracer that computes the landmarks. `trust_table` skips the check
    that the table's faces are present in the video. `on_progress` is called with the completed fraction.
    """
    frame_count = 0
    corruption_messages: list[str] = []
    transcoder = open_transcoder(
        source, output, overwrite, options.sequence_fps, on_progress, corruption_messages, on_notice
    )
    with transcoder as (video, write_frame):
        if isinstance(landmark_source, TableReader):
            selection = Selection(smooth=options.smooth, pose_from=PoseFrom.LENS)
            frames_with_rows = zip_frames_with_rows(
                source, video, FilteredTable(landmark_source, selection), trust_table
            )
        else:
            frames_with_rows = iter_frames_with_inference(video, landmark_source, options)
        for frame, rows in frames_with_rows:
            write_frame(*_draw_overlay(frame, rows, video.info.pixel_aspect, labels))
            frame_count += 1
    return frame_count, corruption_messages
