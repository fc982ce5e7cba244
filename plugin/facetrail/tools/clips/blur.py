"""`blur`: a copy of a video or an image with every face masked."""

import os
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from facetrail.core.errors import InputError, UsageError
from facetrail.core.extensions import IMAGE_EXTENSIONS
from facetrail.core.options import Options, validate_bool
from facetrail.core.output import is_directory_path
from facetrail.core.roi_geometry import (
    SAME_FACE_MAX_DISTANCE,
    compute_enclosing_rois,
    compute_image_roll_rad,
    compute_roi_distances,
)
from facetrail.core.rotations import convert_euler_angles_to_matrices
from facetrail.core.types import NO_FACE, Rows
from facetrail.detect.detector import Detector
from facetrail.model.bundle import BUNDLED_MODELS_DIRECTORY, find_model
from facetrail.model.loading import load_backend
from facetrail.tools.clips import MaskStyle
from facetrail.tools.clips.batch import VideoBatch
from facetrail.tools.clips.head_search import HeadSearch, has_independent_frames
from facetrail.tools.clips.mask_timeline import FrameHeads, iter_frame_masks
from facetrail.tools.clips.masks import apply_masks, center_on_heads
from facetrail.tools.export.pairing import zip_frames_with_rows
from facetrail.tools.export.run import issue_damage_warning
from facetrail.tools.export.selection import FilteredTable, Selection
from facetrail.tools.visualization import render
from facetrail.video.encode import ENCODER_PRESETS
from facetrail.video.reader import open_video

MIN_FACE_PX = 16.0


class BlurResult(NamedTuple):
    """The result of `blur`."""

    paths: list[Path]
    frames: int  # the number of frames written
    faces: int  # the number of masked detections, summed over all frames
    is_complete: bool  # whether no input was corrupt or failed


@dataclass
class _FileResult:
    """The output path of one input, and the counts so far."""

    path: Path
    frame_count: int = 0
    face_count: int = 0


def blur(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    keep: Sequence[int] = (),
    table: str | os.PathLike[str] | None = None,
    style: str = MaskStyle.BLUR,
    min_face_px: float = MIN_FACE_PX,
    model: str | os.PathLike[str] = "default",
    device: str = "cpu",
    sequence_fps: float | None = None,
    overwrite: bool = False,
    on_warning: Callable[[str], None] = issue_damage_warning,
    on_progress: Callable[[float], None] = lambda fraction: None,
) -> BlurResult:
    """Write a copy of `source` with its faces masked to `output`, as `facetrail blur` does.

    `source` is a video, an image or a directory. The face ids in `keep` are not masked. They are those of `table` or,
    without one, of a run with default options. `on_warning` is called with each warning or error message, and
    `on_progress` with the completed fraction of a single video. Returns the output paths and the counts. Raises
    UsageError for invalid arguments, and InputError if a single input can't be read.
    """
    options = Options(min_face_px=min_face_px, sequence_fps=sequence_fps)
    batch = VideoBatch(Path(source), Path(table) if table else None, model, device, options.sequence_fps, on_warning)
    if style not in list(MaskStyle):
        raise UsageError(f"--style {style!r}: use {' or '.join(MaskStyle)}")
    if (keep and not batch.is_single_video) or (table and not keep):
        raise UsageError("--keep: needs a single input, since ids are per video, and --table needs --keep")
    if not batch.is_single_video and Path(output).resolve().is_relative_to(batch.source.resolve()):
        raise UsageError(f"-o {output}: lies within {source}, where masked and original files would be mixed")
    job = _BlurJob(batch, options, Selection(faces=keep), MaskStyle(style), validate_bool("overwrite", overwrite))

    def blur_input(input_path: Path, relative_path: Path) -> _FileResult:
        """Blur the input at `input_path`, whose path relative to `source` is `relative_path`."""
        if batch.is_single_video and not is_directory_path(os.fspath(output)):
            output_path = Path(output)
        else:
            output_path = _get_output_path(Path(output), relative_path)
        return job.blur_file(
            input_path, relative_path, output_path, on_progress if batch.is_single_video else batch.raise_if_stopped
        )

    results = batch.map_videos(blur_input)
    if batch.skipped_files_message:
        on_warning(batch.skipped_files_message)
    return BlurResult(
        paths=[result.path for result in results],
        frames=sum(result.frame_count for result in results),
        faces=sum(result.face_count for result in results),
        is_complete=batch.is_complete,
    )


def _get_output_path(output_directory: Path, relative_path: Path) -> Path:
    """Return `relative_path` in `output_directory`, with .png or .mp4 appended if its format can't be written."""
    suffix = relative_path.suffix.lower()
    if suffix in (*ENCODER_PRESETS, *render.OUTPUT_IMAGE_EXTENSIONS):
        return output_directory / relative_path
    return output_directory / relative_path.with_name(
        relative_path.name + (".png" if suffix in IMAGE_EXTENSIONS else ".mp4")
    )


class _BlurJob:
    """The settings and models that all files of one `blur` call use. `blur_file` is thread-safe."""

    def __init__(
        self, batch: VideoBatch, options: Options, exempt_selection: Selection, style: MaskStyle, overwrite: bool
    ) -> None:
        self._batch = batch
        self._options = options
        self._exempt_selection = exempt_selection
        self._style = style
        self._overwrite = overwrite
        self._tracer = batch.tracer

    @cached_property
    def _still_detector(self) -> Detector:
        """The detector for still images: the "accurate" model's (higher recall) replaces the default model's."""
        if self._tracer.model.path != BUNDLED_MODELS_DIRECTORY / "default":
            return self._tracer.pipeline.networks.detector
        return Detector(load_backend(find_model("accurate"), self._tracer.device))

    def blur_file(
        self, input_path: Path, relative_path: Path, output_path: Path, on_progress: Callable[[float], None]
    ) -> _FileResult:
        """Write the masked copy of `input_path` to `output_path`, and return that path with the counts.

        `relative_path` identifies the input's table in a run's output directory. Corruption is reported to the batch.
        Raises InputError if the input changes while it is read.
        """
        result = _FileResult(output_path)
        corruption_messages: list[str] = []
        with (
            render.open_transcoder(
                input_path,
                output_path,
                self._overwrite,
                self._options.sequence_fps,
                on_progress,
                corruption_messages,
                on_notice=self._batch.on_warning,
            ) as (video, write_frame),
            closing(self._iter_heads(input_path, relative_path, result)) as frame_heads,
        ):
            masks_by_frame = iter_frame_masks(frame_heads)
            for frame in video:
                masks = next(masks_by_frame, None)
                if masks is None:
                    raise InputError(f"{input_path}: changed while it was read")
                image = apply_masks(frame.image, *masks, video.info.pixel_aspect, self._style)
                write_frame(frame._replace(image=image), None)  # None encodes the frame's own pixels
                result.frame_count += 1
        if corruption_messages:
            self._batch.report_error(f"{input_path}: damaged ({'; '.join(corruption_messages)})")
        return result

    def _iter_heads(self, input_path: Path, relative_path: Path, result: _FileResult) -> Generator[FrameHeads]:
        """Yield each frame's heads except the exempt ones, and add their number to `result.face_count`.

        It opens a second decoder for `input_path`, since it runs seconds ahead of the frames that are written.
        """
        batch = self._batch
        pipeline = self._tracer.pipeline
        with ExitStack() as stack:
            video = stack.enter_context(
                open_video(
                    input_path,
                    on_progress=batch.raise_if_stopped,
                    threads=batch.thread_count,
                    sequence_fps=batch.sequence_fps,
                )
            )
            exempt_rows = stack.enter_context(closing(self._iter_exempt_rows(input_path, relative_path)))
            detector = self._still_detector if has_independent_frames(video.info) else pipeline.networks.detector
            search = HeadSearch(pipeline, detector, video.info, self._options.min_face_px)
            for frame_heads in stack.enter_context(closing(search.iter_heads(video, batch.thread_count))):
                rows = next(exempt_rows, None)
                if rows is not None:
                    frame_heads = _remove_exempt_heads(frame_heads, rows, video.info.pixel_aspect)
                result.face_count += len(frame_heads.heads)
                yield frame_heads

    def _iter_exempt_rows(self, input_path: Path, relative_path: Path) -> Generator[Rows | None]:
        """Yield the rows of the exempt ids for each frame, or nothing if there are no such ids."""
        if not self._exempt_selection.faces:
            return
        batch = self._batch
        with (
            batch.open_table(input_path, relative_path) as table,
            open_video(input_path, sequence_fps=batch.sequence_fps) as video,
        ):
            exempt_table = FilteredTable(table, self._exempt_selection)
            exempt_table.require_faces("--keep")
            for _, rows in zip_frames_with_rows(input_path, video, exempt_table, is_trusted=not batch.table_source):
                yield rows


def _remove_exempt_heads(frame_heads: FrameHeads, rows: Rows, pixel_aspect: float) -> FrameHeads:
    """Return `frame_heads` without the heads that match `rows`, and with the ROIs of `rows` as its `exempt_rois`.

    `rows` are the table rows of the exempt ids in that frame.
    """
    rows = rows.take((rows.face_id != NO_FACE) & np.isfinite(rows.points_px).all((1, 2)))
    rotations = np.nan_to_num(convert_euler_angles_to_matrices(rows.angles_deg))
    face_rois = compute_enclosing_rois(
        (rows.points_px + 0.5) * [pixel_aspect, 1] - 0.5, compute_image_roll_rad(rotations)
    )
    head_rois = center_on_heads(face_rois, rotations)
    heads = [
        head
        for head in frame_heads.heads
        if not (compute_roi_distances(head.roi, head_rois) < SAME_FACE_MAX_DISTANCE).any()
    ]
    return frame_heads._replace(heads=heads, exempt_rois=list(face_rois))
