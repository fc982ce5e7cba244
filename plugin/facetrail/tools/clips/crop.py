"""Writes an aligned clip of each track with its audio, and a .npz file of its landmarks and transforms."""

import math
import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from facetrail.core.errors import InputChangedError, InputError, UsageError
from facetrail.core.filenames import build_table_path
from facetrail.core.options import PoseFrom, validate_number
from facetrail.core.output import open_output
from facetrail.core.roi_geometry import compute_crop_to_image, invert_affine, transform_points
from facetrail.core.types import Frame, Rows
from facetrail.tables.npz import NpzWriter
from facetrail.tools.clips import CropTarget
from facetrail.tools.clips.batch import VideoBatch
from facetrail.tools.clips.camera import ClipPlan, plan_clips
from facetrail.tools.export.measures import CONTOUR_INDEX_RANGES
from facetrail.tools.export.pairing import zip_frames_with_rows
from facetrail.tools.export.run import DEFAULT_SELECTION, issue_damage_warning
from facetrail.tools.export.selection import FilteredTable, Selection, require_tracks
from facetrail.tools.export.tracks import TrackStatistics, compute_track_statistics
from facetrail.video.clip import AudioReader, ClipEncoder, open_audio
from facetrail.video.encode import CORRUPT_AUDIO_MESSAGE
from facetrail.video.reader import VideoInfo, open_video
from facetrail.video.yuv import convert_rgb_to_yuv, flatten_image, make_frame_batch
from facetrail_kernels import crop as crop_kernel
from facetrail_kernels.device import CPU

DEFAULT_SIZES_PX = {CropTarget.FACE: 256, CropTarget.MOUTH: 96}
DURATION_TOLERANCE_S = 1e-3  # how much shorter than `min_seconds` a clip may be
# Each numeric field of Crop: its name, its command-line option, its type, its minimum and its maximum.
NUMERIC_FIELDS = (
    ("size_px", "--size", int, 16, 2048),
    ("fps", "--fps", float, 0.01, 1000),
    ("min_seconds", "--min-seconds", float, 0, math.inf),
    ("min_size_px", "--min-size", float, 0, math.inf),
    ("max_turn_deg", "--max-turn", float, 0, 180),
    ("min_quality", "--min-quality", float, 0, 1),
)


@dataclass(frozen=True)
class Crop:
    """The options of `crop`: the clips' content and format, and the filters that exclude tracks."""

    part: CropTarget = CropTarget.FACE
    size_px: int | None = None  # the clip's width and height; None selects the value in DEFAULT_SIZES_PX
    fps: float | None = None  # a constant output frame rate; None preserves the source's timestamps
    min_seconds: float = 0  # the minimum duration of a clip
    min_size_px: float = 0  # the minimum of a track's median face size
    max_turn_deg: float = 180  # the maximum of a track's 95th percentile of the head's angle from the camera
    min_quality: float = 0  # the minimum mean quality of a track

    def __post_init__(self) -> None:
        """Validate each field, and convert it to Python's own type. Raises UsageError."""
        if not isinstance(self.part, str) or self.part not in list(CropTarget):
            raise UsageError(f"--part {self.part!r}: use {' or '.join(CropTarget)}")
        object.__setattr__(self, "part", CropTarget(self.part))
        for name, option, number_type, minimum, maximum in NUMERIC_FIELDS:
            value = getattr(self, name)
            if value is None and getattr(Crop, name) is None:
                continue
            value = validate_number(option, value, number_type, minimum)
            if value > maximum:
                raise UsageError(f"{option} {value:g}: give a number from {minimum} to {maximum}")
            object.__setattr__(self, name, value)
        if self.size_px is not None and self.size_px % 2:
            raise UsageError(f"--size {self.size_px}: give an even number")

    def is_track_accepted(self, track: TrackStatistics) -> bool:
        """Return whether `track` passes the filters on size, head rotation and quality."""
        # "off_lens_deg" is the head's angle from the direction to the camera.
        size_px, turn_deg, quality = (track.metrics[name] or 0 for name in ("size_px", "off_lens_deg", "quality"))
        return size_px >= self.min_size_px and turn_deg <= self.max_turn_deg and quality >= self.min_quality


class CropResult(NamedTuple):
    """What `crop` has written."""

    clips: list[Path]
    left_out: int  # the number of tracks that the filters excluded
    is_complete: bool  # whether no video was corrupt or failed


class _PendingFrame(NamedTuple):
    """A cropped frame that is not encoded yet, since its number of repetitions depends on the next frame's time."""

    time_s: float  # from the clip's start
    rgb: np.ndarray  # uint8 [side, side, 3]
    arrays: dict[str, np.ndarray]  # one row of each array in the .npz file


class _ClipWriter(ExitStack):
    """Writes the clip of `plan` to `path`, and its arrays to a .npz file beside it.

    Both files are temporary until the context is left without an error, as `finish` does.
    """

    def __init__(
        self, plan: ClipPlan, path: Path, options: Crop, info: VideoInfo, audio: AudioReader | None, overwrite: bool
    ) -> None:
        super().__init__()
        self.path = path
        self.plan = plan
        self._options = options
        self._info = info
        self._side_px = options.size_px or DEFAULT_SIZES_PX[options.part]
        self._period_s = 1 / options.fps if options.fps else info.period_s
        self._written_frame_count = 0
        self._pending_frame: _PendingFrame | None = None
        with ExitStack() as stack:
            self._archive_file = stack.enter_context(open_output(path.with_suffix(".npz"), overwrite))
            video_file = stack.enter_context(open_output(path, overwrite))
            self._archive = stack.enter_context(NpzWriter())
            encoder = ClipEncoder(video_file, plan.times_s[0], self._period_s, audio)
            self._encoder = stack.enter_context(closing(encoder))
            self.push(stack.pop_all())

    def add_frame(self, frame: Frame, rows: Rows | None, landmark_count: int) -> None:
        """Crop the source's next `frame`, whose faces are `rows`, and encode the previous one.

        The stored landmarks are in the crop's pixels. They are NaN if the face is absent from `rows`.
        """
        pixel_aspect = self._info.pixel_aspect
        side_px = self._side_px
        crop_to_frame = compute_crop_to_image(self.plan.interpolate_roi(frame.frame_index)[None], side_px)
        [rgb] = crop_kernel.crop_frames(
            CPU, make_frame_batch([frame.image], pixel_aspect), crop_to_frame, side_px, side_px
        )
        if frame.image.srgb_transform is not None:
            rgb = frame.image.srgb_transform(rgb)
        # The stored transform maps to the frame's own pixels, not to square ones.
        crop_to_frame[:, 0] = (crop_to_frame[:, 0] + [0, 0, 0.5]) / pixel_aspect - [0, 0, 0.5]
        points_px = np.full((1, landmark_count, 2), np.nan, np.float32)
        visibility = np.full((1, landmark_count), np.nan, np.float32)
        if rows is not None:
            is_clip_face = rows.face_id == self.plan.face_id
            if is_clip_face.any():
                points_px[:] = transform_points(invert_affine(crop_to_frame), rows.points_px[is_clip_face])
                visibility[:] = rows.visibility[is_clip_face]
        arrays = {
            "frame": np.array([frame.frame_index]),
            "time_s": np.array([frame.time_s]),
            "points_px": points_px,
            "visibility": visibility,
            "to_frame": crop_to_frame,
        }
        time_s = frame.time_s - self.plan.times_s[0]
        if self._pending_frame is not None:
            self._write_frame(self._pending_frame, (time_s + self._pending_frame.time_s) / 2)
        self._pending_frame = _PendingFrame(time_s, rgb, arrays)

    def _write_frame(self, frame: _PendingFrame, end_s: float) -> None:
        """Encode `frame` with its audio and arrays.

        Without the `fps` option it is encoded once, at its own time. With it, it is repeated at each output time before
        `end_s`, which may be zero times.
        """
        if self._options.fps:
            end_index = max(1, int(np.ceil(end_s / self._period_s - 1e-6)))
            times_s = [index * self._period_s for index in range(self._written_frame_count, end_index)]
        else:
            times_s = [frame.time_s]
        for time_s in times_s:
            self._encoder.write_rgb(frame.rgb, time_s, pixel_aspect=1)
            self._encoder.write_audio_until(time_s + self._period_s)
            self._archive.append(frame.arrays)
            self._written_frame_count += 1

    def finish(self) -> None:
        """Encode the last frame, complete both files, and move them to their final paths."""
        with self:
            if self._pending_frame is not None:
                end_s = self._pending_frame.time_s + self._info.period_s - self._period_s / 2
                self._write_frame(self._pending_frame, end_s)
            self._encoder.finish()
            self._archive.save(self._archive_file)


def _write_clips(
    batch: VideoBatch,
    source: Path,
    filtered_table: FilteredTable,
    plans: dict[Path, ClipPlan],
    options: Crop,
    overwrite: bool,
) -> None:
    """Decode `source` once, and write each clip in `plans` to the path that is its key. Raises InputError."""
    pending_paths = sorted(plans, key=lambda path: -plans[path].frame_indices[0])  # the next clip to start is last
    landmark_count = filtered_table.metadata.landmark_count
    finished_paths: list[Path] = []

    def remove_clips_if_input_changed(_: object, error: BaseException | None, __: object) -> None:
        """Delete the finished clips after an InputChangedError: they may show the new file at the old one's ROIs."""
        if isinstance(error, InputChangedError):
            for path in finished_paths:
                path.unlink(missing_ok=True)
                path.with_suffix(".npz").unlink(missing_ok=True)

    with ExitStack() as stack:
        stack.push(remove_clips_if_input_changed)
        video = stack.enter_context(
            open_video(
                source, on_progress=batch.raise_if_stopped, threads=batch.thread_count, sequence_fps=batch.sequence_fps
            )
        )
        audio = stack.enter_context(open_audio(source, lambda notice: batch.on_warning(f"{source}: {notice}")))
        open_clips: list[_ClipWriter] = []
        for frame, rows in zip_frames_with_rows(source, video, filtered_table, is_trusted=not batch.table_source):
            while pending_paths and plans[pending_paths[-1]].frame_indices[0] <= frame.frame_index:
                path = pending_paths.pop()
                open_clips.append(
                    stack.enter_context(_ClipWriter(plans[path], path, options, video.info, audio, overwrite))
                )
            if open_clips and frame.image.alpha is not None:
                frame = frame._replace(image=convert_rgb_to_yuv(flatten_image(frame.image)))
            for clip in list(open_clips):
                clip.add_frame(frame, rows, landmark_count)
                if clip.plan.frame_indices[-1] <= frame.frame_index:
                    clip.finish()
                    finished_paths.append(clip.path)
                    open_clips.remove(clip)
        if open_clips or pending_paths:
            raise InputError(f"{source}: ends before its table does, since it is damaged ({video.damage})")
    if video.damage:
        batch.report_error(f"{source}: damaged ({video.damage})")
    elif audio and audio.is_corrupt:
        batch.report_error(f"{source}: damaged ({CORRUPT_AUDIO_MESSAGE})")


def _get_clip_filename(plan: ClipPlan) -> str:
    """Return a name such as face3.mp4 for a face's first clip, and face3_2.mp4 for its second."""
    if plan.clip_number == 1:
        return f"face{plan.face_id}.mp4"
    return f"face{plan.face_id}_{plan.clip_number}.mp4"


def _crop_video(
    batch: VideoBatch,
    source: Path,
    relative_path: Path,
    output: Path,
    options: Crop,
    selection: Selection,
    overwrite: bool,
) -> tuple[list[Path], int]:
    """Write the clips of `source` to a subdirectory of `output` that is named after `relative_path`.

    Returns the clips' paths, and the number of tracks that the filters in `options` excluded. Raises UsageError if a
    clip exists and `overwrite` is false, or if the table's scheme has no mouth contour for a mouth crop.
    """
    with batch.open_table(source, relative_path) as table:
        require_tracks(table)
        filtered_table = FilteredTable(table, replace(selection, pose_from=PoseFrom.LENS))
        pixel_aspect = table.metadata.pixel_aspect
        if batch.is_single_video:
            filtered_table.require_faces()
        if options.part == CropTarget.MOUTH and table.metadata.landmark_count not in CONTOUR_INDEX_RANGES:
            raise UsageError(f"--part mouth: needs a scheme of {' or '.join(map(str, CONTOUR_INDEX_RANGES))} points")
        tracks = compute_track_statistics(filtered_table.iter_rows(), pixel_aspect)
        accepted_ids = {face_id for face_id, track in tracks.items() if options.is_track_accepted(track)}
        output_directory = output / build_table_path(relative_path, "")
        plans = {
            output_directory / _get_clip_filename(plan): plan
            for plan in plan_clips(filtered_table.iter_rows(), accepted_ids, options.part, pixel_aspect)
            if plan.duration_s >= options.min_seconds - DURATION_TOLERANCE_S
        }
        for path in plans:
            if os.path.lexists(path) and not overwrite:
                raise UsageError(f"{path}: exists; use another -o, or --overwrite")
        if plans:
            _write_clips(batch, source, filtered_table, plans, options, overwrite)
        elif table.damage_warning:
            batch.report_error(f"{source}: damaged ({table.metadata.damage})")
        return list(plans), len(tracks.keys() - {plan.face_id for plan in plans.values()})


def crop(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    how: Crop = Crop(),
    selection: Selection = DEFAULT_SELECTION,
    *,
    table: str | os.PathLike[str] | None = None,
    model: str | os.PathLike[str] = "default",
    device: str = "cpu",
    sequence_fps: float | None = None,
    overwrite: bool = False,
    on_warning: Callable[[str], None] = issue_damage_warning,
) -> CropResult:
    """Write an aligned clip of each selected track in `source`, a video or a directory, as `facetrail crop` does.

    The clips go to a subdirectory of `output` for each video, with the options `how`. The landmarks are read from
    `table`, a table or a run's output directory, or else computed with `model` on `device`. `on_warning` is called
    with a message for each video that is corrupt or fails. Returns the clips' paths and the number of excluded tracks.
    """
    batch = VideoBatch(Path(source), Path(table) if table else None, model, device, sequence_fps, on_warning)
    if selection.people_file and selection.people_file.is_for_any_video and not batch.is_single_video:
        raise UsageError(f"{selection.people}: needs a video on each line, since face ids are local to a video")
    results = batch.map_videos(
        lambda path, name: _crop_video(batch, path, name, Path(output), how, selection, overwrite)
    )
    return CropResult(
        clips=[path for clip_paths, _ in results for path in clip_paths],
        left_out=sum(excluded_count for _, excluded_count in results),
        is_complete=batch.is_complete,
    )
