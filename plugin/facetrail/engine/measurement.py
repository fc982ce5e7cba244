"""One video's rows as Arrow batches, and the metadata of their table."""

import warnings
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from facetrail.core.errors import DamageWarning, InputError
from facetrail.core.filenames import decode_filename
from facetrail.core.memory import translate_memory_errors
from facetrail.core.options import Options
from facetrail.core.output import STDIO_PATH
from facetrail.core.requests import Task
from facetrail.core.types import NO_FACE, Rows, Segment, estimate_focal_length_px, hash_boxes
from facetrail.core.version import __version__
from facetrail.detect.external_detections import ExternalDetections
from facetrail.engine.pipeline import Pipeline
from facetrail.engine.row_stream import SegmentSummary, SegmentWriter, read_row_batches, read_verified_summary
from facetrail.engine.scheduler import Scheduler
from facetrail.engine.segments import OVERLAP_S, SegmentMismatchError, SegmentStitcher, plan_segments
from facetrail.model.bundle import ModelBundle
from facetrail.tables import FORMAT_VERSION
from facetrail.tables.schema import convert_to_batch
from facetrail.track.smoothing import smooth_tracks
from facetrail.video.input_version import InputVersion, get_input_version
from facetrail.video.reader import INPUT_GREW_MESSAGE, INTERRUPTED_MESSAGE, SeekError, VideoReader, open_video
from facetrail.video.timeline import Timeline

type RowsCallback = Callable[[Rows], None]


class LoadedModel(NamedTuple):
    """A model that is loaded on a device, and the resources that one video may use."""

    model: ModelBundle
    device: str
    nvdec_gpu_index: int | None  # None if the CPU decodes
    pipeline: Pipeline
    thread_count: int


def _join_corruption_descriptions(descriptions: Sequence[str]) -> str | None:
    """Return one description that names the first and the last of `descriptions`, or None if there are none."""
    if not descriptions:
        return None
    if len(descriptions) == 1:
        return descriptions[0]
    return f"{descriptions[0]}; later {descriptions[-1]}"


class Measurement:
    """An iterable of one video's rows, as Arrow batches that never split a frame. `Tracer.video` creates it.

    Each iteration reads the video again, and raises InputError if it is unreadable. The methods that return a task let
    a worker run the same inference on its own scheduler. Their `input_version` identifies the state of the file that
    the result must come from, by default the current one.
    """

    def __init__(
        self,
        loaded_model: LoadedModel,
        source: Path,
        options: Options,
        video_name: str,
        boxes: np.ndarray | None,
        on_progress: Callable[[int, float], None],
    ) -> None:
        self._loaded_model = loaded_model
        self._source = source
        self._options = options
        self._video_name = video_name
        self._boxes = boxes
        self._on_progress = on_progress
        # The state of the current pass over the video:
        self.frame_count = 0  # in the Arrow batches so far
        self.face_count = 0  # in the Arrow batches so far
        self._inferred_frame_count = 0
        self._reader: VideoReader | None = None
        self._input_version = InputVersion()
        self._external_detections: ExternalDetections | None = None
        self._corruption_message: str | None = None
        self._decoder_name = "cpu"
        self._has_ended = False

    def __iter__(self) -> Generator[pa.RecordBatch]:
        scheduler = Scheduler(self._loaded_model.pipeline.backend, self._loaded_model.thread_count)
        with (
            translate_memory_errors(self._source),
            closing(scheduler.stream_results(self.process_video)) as row_batches,
        ):
            yield from self.convert_to_arrow(row_batches)

    def process_video(self, emit: RowsCallback) -> Task[None]:
        """Pass all rows of the video to `emit`. The segments of a long video are processed one after another."""
        segments = yield from self.process_or_split_video(emit)
        if segments:
            yield from self._emit_stitched_rows(emit, segments, segment_files={})

    def process_or_split_video(
        self, emit: RowsCallback, input_version: InputVersion | None = None
    ) -> Task[list[Segment]]:
        """Return the segments of a long video, and emit nothing. Pass a short video's rows to `emit`, and return [].

        Planning and inference share one method so that a short video, or a pipe, is opened only once.
        """
        self._begin_pass(input_version)
        with self._open_reader(Segment()) as reader:
            self._reader = reader
            timeline = Timeline(self._source, lambda: self._on_progress(0, 0.0))
            segments = plan_segments(reader.info.seekable_duration_s, self._options, self._boxes is not None, timeline)
            if len(segments) > 1:
                return segments
            summary = yield from self._run_inference(reader, emit)
            self._corruption_message = summary.damage
        return []

    def write_segment_file(
        self, segment: Segment, file: BinaryIO, input_version: InputVersion | None = None
    ) -> Task[None]:
        """Process `segment`, and write its rows and summary to `file`. If seeking fails, the file gets no summary."""
        self._begin_pass(input_version)
        writer = SegmentWriter(file, self._loaded_model.model.scheme.landmark_count)
        summary = yield from self._process_segment(segment, writer.write_rows)
        if summary is not None:
            writer.write_summary(summary)

    def stitch_segment_files(
        self, emit: RowsCallback, segment_files: Mapping[Segment, Path], input_version: InputVersion | None = None
    ) -> Task[None]:
        """Pass all rows of the video to `emit`, from the files that `write_segment_file` wrote.

        `segment_files` has every segment, in order. A segment whose file is missing or corrupt is processed again.
        """
        self._begin_pass(input_version)
        with self._open_reader(Segment()) as reader:  # for the metadata
            self._reader = reader
        yield from self._emit_stitched_rows(emit, list(segment_files), segment_files)

    def _begin_pass(self, input_version: InputVersion | None) -> None:
        """Reset the counters and the state for a new pass over `input_version`, by default the current version."""
        self._input_version = input_version or get_input_version(self._source)
        self.frame_count = 0
        self.face_count = 0
        self._inferred_frame_count = 0
        self._external_detections = None if self._boxes is None else ExternalDetections(self._boxes)
        self._corruption_message = None
        self._has_ended = False

    def _emit_stitched_rows(
        self, emit: RowsCallback, segments: Sequence[Segment], segment_files: Mapping[Segment, Path]
    ) -> Task[None]:
        """Pass the stitched rows of `segments` to `emit`, from `segment_files` where possible, and record corruption.

        If a segment can't be reached by seeking, or does not continue the previous one, the rest of the video is
        processed sequentially from the first frame.
        """
        stitcher = SegmentStitcher(self._options, emit)
        corruption_descriptions: list[str] = []
        can_seek = True
        for segment in segments:
            stitcher.begin_segment(segment)
            summary = None
            if can_seek:
                with suppress(SegmentMismatchError):
                    if segment in segment_files:
                        summary = self._read_segment_file(segment_files[segment], stitcher.add_rows)
                    if summary is None:
                        summary = yield from self._process_segment(segment, stitcher.add_rows)
            if summary is None or not stitcher.is_aligned:
                stitcher.begin_segment(segment, allows_mismatch=True)
                with self._open_reader(Segment()) as reader:
                    summary = yield from self._run_inference(reader, stitcher.add_rows)
                corruption_descriptions.clear()  # this summary covers the earlier segments too
            if summary.damage:
                corruption_descriptions.append(summary.damage)
            self._decoder_name = summary.decoder
            can_seek = not summary.has_shifted_timestamps
            if summary.is_last:
                break
        has_grown = self._input_version.check_for_appended_data()
        if has_grown and INPUT_GREW_MESSAGE not in corruption_descriptions:
            corruption_descriptions.append(INPUT_GREW_MESSAGE)
        self._corruption_message = _join_corruption_descriptions(corruption_descriptions)

    def _open_reader(self, segment: Segment) -> AbstractContextManager[VideoReader]:
        """Return a context manager that decodes `segment` of the video and the OVERLAP_S before it."""
        return open_video(
            self._source,
            self._options.start_s,
            self._options.end_s,
            lambda fraction: self._on_progress(self._inferred_frame_count, fraction),
            self._loaded_model.thread_count,
            self._loaded_model.nvdec_gpu_index,
            segment=Segment(segment.start_s - OVERLAP_S, segment.end_s),
            device=self._loaded_model.pipeline.backend.device,
            sequence_fps=self._options.sequence_fps,
            version=self._input_version,
        )

    def _read_segment_file(self, path: Path, emit: RowsCallback) -> SegmentSummary | None:
        """Pass the rows at `path` to `emit` and return their summary. For an invalid file, only return None."""
        landmark_count = self._loaded_model.model.scheme.landmark_count
        summary = read_verified_summary(path, landmark_count)
        if summary is None:
            return None
        with path.open("rb") as file:
            for rows in read_row_batches(file, landmark_count):
                emit(rows)
                self._on_progress(self._inferred_frame_count, 1)
        return summary

    def _process_segment(self, segment: Segment, emit: RowsCallback) -> Task[SegmentSummary | None]:
        """Pass the rows of `segment` and its overlap to `emit`. Return its summary, or None if seeking to it fails."""
        with suppress(SeekError), self._open_reader(segment) as reader:
            return (yield from self._run_inference(reader, emit))
        return None

    def _run_inference(self, reader: VideoReader, emit: RowsCallback) -> Task[SegmentSummary]:
        """Run the pipeline on all frames of `reader`, pass the rows to `emit`, and return the reader's final state."""

        def count_and_emit(rows: Rows) -> None:
            self._inferred_frame_count += rows.frame_count
            self._decoder_name = reader.decoder_name
            emit(rows)

        self._reader = reader
        pipeline = self._loaded_model.pipeline
        options = self._options.copy_without_tracking() if reader.info.is_image else self._options
        # On a GPU the task must not block on its decoder, because other videos may have frames ready.
        frames = reader.poll_frames() if pipeline.backend.device.is_cuda else reader
        is_live = self._source == STDIO_PATH
        yield from pipeline.process_frames(
            frames, reader.info.pixel_aspect, options, self._external_detections, count_and_emit, is_live
        )
        return SegmentSummary(
            damage=reader.damage,
            decoder=reader.decoder_name,
            is_last=not reader.has_more_frames,
            has_shifted_timestamps=reader.has_shifted_timestamps,
        )

    def convert_to_arrow(self, row_batches: Iterable[Rows]) -> Generator[pa.RecordBatch]:
        """Yield the `row_batches` that a pass emitted as Arrow batches, smoothed if the options request it.

        At the end, raise InputError if no frame was selected or no box was usable, and warn if the video is damaged.
        """
        if self._options.smooth:
            row_batches = smooth_tracks(row_batches)
        for rows in row_batches:
            self.frame_count += rows.frame_count
            self.face_count += int(np.count_nonzero(rows.face_id != NO_FACE))
            yield convert_to_batch(self._video_name, rows)
        if self._corruption_message != INTERRUPTED_MESSAGE:
            self._validate_result()
        self._has_ended = True
        if self._corruption_message:
            warnings.warn(f"{self._source}: damaged ({self._corruption_message})", DamageWarning, stacklevel=2)

    def _validate_result(self) -> None:
        """Raise InputError if the pass produced no frame, or if none of the user-provided boxes was usable."""
        if not self.frame_count:
            raise InputError(f"{self._source}: --every {self._options.every} leaves no frame between --start and --end")
        if self._external_detections and self._reader:
            if self._reader.has_ended:
                self._external_detections.mark_boxes_after_end(self._reader.decoded_frame_count)
            if self._external_detections.are_all_rejected:
                raise InputError(f"{self._source}: no box is usable; {self.box_warning}")

    @property
    def box_warning(self) -> str | None:
        """A message about the user-provided boxes that produced no row, or None if there are no such boxes."""
        return self._external_detections.format_warning() if self._external_detections else None

    def stop_decoding(self) -> bool:
        """Stop the reader, so that the iteration ends after the frames that are already decoded.

        The result is then marked as incomplete. Return True, or False, with no effect, if no reader has been opened
        yet.
        """
        if self._reader is None:
            return False
        self._reader.stop()
        return True

    @property
    def metadata(self) -> dict[str, Any]:
        """The metadata of the video's table. It is available from the first batch on, and `complete` after the last."""
        if self._reader is None:
            raise RuntimeError("the metadata is available only after the iteration has begun")
        video_info = self._reader.info
        model = self._loaded_model.model
        box_metadata = None
        if self._external_detections:
            box_metadata = {
                "count": len(self._external_detections.records),
                "hash": hash_boxes(self._external_detections.records),
                "unused": self._external_detections.count_unused_boxes(),
            }
        return {
            "format_version": FORMAT_VERSION,
            "facetrail_version": __version__,
            "source": decode_filename(self._source),
            "width": video_info.width,
            "height": video_info.height,
            "rotation_deg": video_info.rotation_deg,
            "mirrored": video_info.mirrored,
            "pixel_aspect": video_info.pixel_aspect,
            "timestamps_from_rate": video_info.timestamps_from_rate,
            "start_time_s": video_info.start_time_s,
            "focal_px": self._options.focal_px
            or estimate_focal_length_px(video_info.width * video_info.pixel_aspect, video_info.height),
            "scheme": {"name": model.scheme.name, "points": model.scheme.landmark_count},
            "model": {"name": model.name, "hash": model.hash},
            "options": asdict(self._options),
            "boxes": box_metadata,
            "device": self._loaded_model.device,
            "decoder": self._decoder_name,
            "frames": self.frame_count,
            "complete": self._has_ended and self._corruption_message is None,
            "damage": self._corruption_message,
        }
