"""Pairs a video's frames with their rows, which are either computed now or read from a table of that video."""

import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from facetrail.core.errors import InputError
from facetrail.core.options import Options
from facetrail.core.output import STDIO_PATH
from facetrail.core.roi_geometry import ROI_SIDE, compute_enclosing_rois, compute_image_roll_rad, compute_roi_distances
from facetrail.core.rotations import convert_euler_angles_to_matrices
from facetrail.core.types import NO_FACE, Frame, Rows
from facetrail.tables.metadata import TableMetadata
from facetrail.tools.export.selection import FilteredTable
from facetrail.video.reader import INTERRUPTED_MESSAGE, VideoReader
from facetrail.video.yuv import make_frame_batch

if TYPE_CHECKING:
    from facetrail.align.aligner import Aligner
    from facetrail.engine.tracer import Tracer

TIME_TOLERANCE_S = 0.1  # between a frame's timestamp in the video and in the table
MAX_LANDMARK_ERROR = 0.04  # the mean distance, in ROI sides, between the table's and the recomputed landmarks
MAX_ROI_DISTANCE = 0.1  # in ROI sides; replaces MAX_LANDMARK_ERROR if the table has another landmark scheme
CHECK_INTERVAL_S = 0.5  # the minimum time between two frames whose faces are verified
MIN_CHECKS_TO_ABORT = 6  # the number of verified frames from which a table is rejected before the video's end


def _split_by_frame(batches: Iterable[Rows]) -> Iterator[Rows]:
    """Yield the rows of each frame in `batches`, which consist of complete frames."""
    for rows in batches:
        frame_starts = 1 + np.flatnonzero(np.diff(rows.frame))
        yield from map(rows.take, np.split(np.arange(len(rows.frame)), frame_starts))


def iter_frames_with_inference(video: VideoReader, analyzer: Tracer, options: Options) -> Generator[tuple[Frame, Rows]]:
    """Run inference on `video`, and yield each frame with its rows."""
    pending_frames: deque[Frame] = deque()  # consumed by the pipeline, which has not yet yielded their rows

    def iter_buffered_frames() -> Iterator[Frame]:
        """Yield each frame of `video`, after appending it to `pending_frames`."""
        for frame in video:
            pending_frames.append(frame)
            yield frame

    if video.info.is_image:
        options = options.copy_without_tracking()
    batches = analyzer.pipeline.iter_rows(iter_buffered_frames(), video.info.pixel_aspect, options, analyzer.threads)
    with closing(batches):
        for rows in _split_by_frame(batches):
            yield pending_frames.popleft(), rows


class _FaceVerifier:
    """Verifies, in a sample of frames, that there is a face where the table has one.

    Unlike a hash, this accepts a re-encoded copy of the video.
    """

    def __init__(self, pixel_aspect: float) -> None:
        self._pixel_aspect = pixel_aspect
        self._last_check_time_s = -math.inf
        self.check_count = 0
        self.failure_count = 0

    @property
    def has_failed(self) -> bool:
        """Whether more than half of the checks failed."""
        return 2 * self.failure_count > self.check_count

    def check_frame(self, frame: Frame, rows: Rows) -> None:
        """Verify the tallest face of `rows` in `frame`, and update `check_count` and `failure_count`.

        A frame without a face, or within CHECK_INTERVAL_S of the last checked frame, is skipped.
        """
        if abs(frame.time_s - self._last_check_time_s) < CHECK_INTERVAL_S or rows.face_id[0] == NO_FACE:
            return
        self._last_check_time_s = frame.time_s
        self.check_count += 1
        heights_px = rows.box_px[:, 3]
        if not self._is_face_present(frame, rows.take(heights_px.argmax(axis=0, keepdims=True))):
            self.failure_count += 1

    @cached_property
    def _aligner(self) -> Aligner:
        """The default model's aligner, which is loaded only if a frame is checked."""
        from facetrail.engine.tracer import Tracer

        return Tracer(device="cpu").pipeline.aligner

    def _is_face_present(self, frame: Frame, face_row: Rows) -> bool:
        """Return whether the aligner, started at the single row `face_row`, confirms that face in `frame`.

        The score must reach `keep_score`, and the result must be within MAX_LANDMARK_ERROR or MAX_ROI_DISTANCE.
        """
        from facetrail.engine.scheduler import Scheduler

        aligner = self._aligner
        table_points_px = (face_row.points_px + 0.5) * [self._pixel_aspect, 1] - 0.5  # in square pixels
        rois = compute_enclosing_rois(
            table_points_px,
            np.nan_to_num(compute_image_roll_rad(convert_euler_angles_to_matrices(face_row.angles_deg))),
        )
        [alignment] = Scheduler(aligner.backend).run_task(
            aligner.align_faces(make_frame_batch([frame.image], self._pixel_aspect), rois)
        )
        aligned_points_px = alignment["points_px"][: aligner.scheme.landmark_count]
        if table_points_px[0].shape == aligned_points_px.shape:
            error_px = np.linalg.norm(table_points_px[0] - aligned_points_px, axis=1).mean()
            is_within_tolerance = error_px < MAX_LANDMARK_ERROR * rois[0, ROI_SIDE]
        else:
            is_within_tolerance = compute_roi_distances(alignment["roi"], rois[0]) < MAX_ROI_DISTANCE
        return bool(is_within_tolerance and alignment["score"] >= aligner.thresholds.keep_score)


def _is_frame_requested(frame: Frame, metadata: TableMetadata) -> bool:
    """Return whether --start, --end and --every in `metadata` include `frame`, by a margin of TIME_TOLERANCE_S."""
    start_s = metadata.options.start_s or -math.inf
    end_s = metadata.options.end_s or math.inf
    is_in_range = start_s + TIME_TOLERANCE_S < frame.time_s < end_s - TIME_TOLERANCE_S
    return is_in_range and frame.frame_index % metadata.options.frame_stride == 0


def zip_frames_with_rows(
    video_path: Path, video: VideoReader, filtered_table: FilteredTable, is_trusted: bool
) -> Iterator[tuple[Frame, Rows | None]]:
    """Yield each frame of `video` with its rows in `filtered_table`, or with None if the table lacks the frame.

    Raises InputError as soon as the frames' size, count, timestamps or faces show that the table is of another video.
    The faces are not verified if `is_trusted` is set, or if the table's manifest identifies `video_path` as its input.
    """
    table = filtered_table.table
    metadata = table.metadata
    verifier = _FaceVerifier(video.info.pixel_aspect)

    def build_mismatch_error(reason: str) -> InputError:
        """Return the error that the table does not match `video_path`, with `reason` as its cause."""
        return InputError(f"{table.path}: is not the table of {video_path}: {reason}")

    def build_verification_error() -> InputError:
        """Return the mismatch error that reports the verifier's failure count."""
        return build_mismatch_error(
            f"face verification failed in {verifier.failure_count} of {verifier.check_count} sampled frames: "
            "no face is at its landmarks. If the video is a copy whose faces were masked, add --trust-table"
        )

    if (metadata.width, metadata.height) not in ((video.info.width, video.info.height), (None, None)):
        raise build_mismatch_error(
            f"its frames are {metadata.width}x{metadata.height}, not {video.info.width}x{video.info.height}"
        )
    should_verify_faces = not (
        is_trusted or (table.manifest and video_path != STDIO_PATH and table.manifest.is_for_source(video_path))
    )
    # The metadata has the frame count even if the user has deleted rows.
    max_frame_count = math.inf
    if metadata.frame_count is not None and metadata.damage != INTERRUPTED_MESSAGE:
        max_frame_count = metadata.frame_count
    requested_frame_count = 0
    rows_by_frame = _split_by_frame(filtered_table.iter_rows())
    rows = next(rows_by_frame, None)
    for frame in video:
        if _is_frame_requested(frame, metadata):
            requested_frame_count += 1
        if requested_frame_count > max_frame_count:
            raise build_mismatch_error(f"it was made from {max_frame_count} frames, and the video has more")
        if rows is None or rows.frame[0] != frame.frame_index:
            yield frame, None
            continue
        if abs(rows.time_s[0] - frame.time_s) > TIME_TOLERANCE_S:
            raise build_mismatch_error(
                f"its frame {frame.frame_index} is at {rows.time_s[0]:g} s, "
                f"but the video's timestamp is {frame.time_s:g} s (tolerance: {TIME_TOLERANCE_S:g} s)"
            )
        if should_verify_faces:
            verifier.check_frame(frame, rows)
        if verifier.check_count >= MIN_CHECKS_TO_ABORT and verifier.has_failed:
            raise build_verification_error()
        yield frame, rows
        rows = next(rows_by_frame, None)
    if rows is not None and not video.damage:
        raise build_mismatch_error(f"the video has no frame {rows.frame[0]}")
    if verifier.has_failed:
        raise build_verification_error()
