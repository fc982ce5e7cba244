"""Summarizes one table for the report, as JSON: statistics, and each track's curves and thumbnails."""

import base64
import math
import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from facetrail.core.errors import InputError
from facetrail.core.types import NO_FACE, Rows, get_confidence
from facetrail.tables.readers import TableReader
from facetrail.tools.export.measures import compute_measures
from facetrail.tools.export.track_extents import group_rows_by_face
from facetrail.tools.export.tracks import TrackStatistics, compute_occluded_fractions, compute_track_statistics
from facetrail.video.random_access import read_selected_frames
from facetrail.video.yuv import flatten_image

MAX_BIN_COUNT = 240  # limits the horizontal resolution of a video's charts
TICK_INTERVAL_COUNT = 4  # of the time axis
CURVE_COUNT = 6  # the columns of `_compute_curve_values`
THUMBNAIL_QUINTILES = 0, 2, 4  # the fifths of a track that each contribute a thumbnail: first, middle and last
THUMBNAIL_SIZE_PX = 56
THUMBNAIL_MARGIN_FACTOR = 1.6  # the side of the cropped square, relative to the longer side of the landmarks' box
THUMBNAIL_CENTER_FRACTIONS = 0.5, 0.35  # the center of that square, in fractions of the box's width and height
THUMBNAIL_JPEG_QUALITY = 70
THUMBNAIL_POSE_SCALE_DEG = 90  # the sum of absolute yaw and pitch that lowers a row's thumbnail score by 1
NAN_THUMBNAIL_SCORE = -9  # replaces a score of NaN, and is below every other score


class _ThumbnailCandidate(NamedTuple):
    """A row from which a thumbnail could be cropped."""

    score: float  # higher for a confident, frontal face
    frame_index: int
    time_s: float
    box_px: np.ndarray  # [4]: left, top, width and height


class _TrackTimeline:
    """Accumulates one track's curve values and its best thumbnail candidate in each bin of the video's timeline."""

    def __init__(self) -> None:
        self._totals_by_bin: dict[int, np.ndarray] = {}  # [2, CURVE_COUNT]: the sums, then the counts of finite values
        self._candidate_by_bin: dict[int, _ThumbnailCandidate] = {}

    @property
    def first_bin(self) -> int:
        return min(self._totals_by_bin)

    def add_rows(self, bin_index: int, rows: Rows, curve_values: np.ndarray) -> None:
        """Add `rows` and their `curve_values` [R, CURVE_COUNT] to the bin `bin_index`."""
        totals = np.array([np.nansum(curve_values, 0), np.isfinite(curve_values).sum(0)])
        self._totals_by_bin[bin_index] = self._totals_by_bin.get(bin_index, 0) + totals
        pose_penalties = np.abs(curve_values[:, :2]).sum(1) / THUMBNAIL_POSE_SCALE_DEG
        scores = np.nan_to_num(get_confidence(rows) - pose_penalties, nan=NAN_THUMBNAIL_SCORE)
        best_row = scores.argmax()
        previous_candidate = self._candidate_by_bin.get(bin_index)
        if previous_candidate is None or scores[best_row] > previous_candidate.score:
            self._candidate_by_bin[bin_index] = _ThumbnailCandidate(
                scores[best_row], int(rows.frame[best_row]), float(rows.time_s[best_row]), rows.box_px[best_row]
            )

    def compute_mean_curves(self) -> list[list[int | None]]:
        """Return each curve's rounded mean in every bin from the track's first to its last, or None without data."""
        empty_totals = np.zeros((2, CURVE_COUNT))
        bin_indices = range(self.first_bin, max(self._totals_by_bin) + 1)
        totals = np.array([self._totals_by_bin.get(bin_index, empty_totals) for bin_index in bin_indices])
        sums, counts = totals.transpose(1, 2, 0)
        means = np.where(counts > 0, sums / counts.clip(1), np.nan)
        return [[round(mean) if math.isfinite(mean) else None for mean in curve] for curve in means.tolist()]

    def select_thumbnails(self) -> list[_ThumbnailCandidate]:
        """Return the candidate with the highest score in each of THUMBNAIL_QUINTILES of the track's bins."""
        candidates = [self._candidate_by_bin[bin_index] for bin_index in sorted(self._candidate_by_bin)]
        selected_candidates = []
        for quintile in THUMBNAIL_QUINTILES:
            start_index = len(candidates) * quintile // 5
            end_index = math.ceil(len(candidates) * (quintile + 1) / 5)
            selected_candidates.append(max(candidates[start_index:end_index], key=lambda candidate: candidate.score))
        return selected_candidates


class _VideoTimeline:
    """Accumulates a table's rows in bins of equal frame count. Time is not used, since timestamps may jump."""

    def __init__(self, frame_count: int, pixel_aspect: float) -> None:
        self._frame_count = frame_count
        self._pixel_aspect = pixel_aspect
        self._added_frame_count = 0
        self.bin_count = min(MAX_BIN_COUNT, frame_count)
        self.first_frame_by_bin: dict[int, int] = {}
        self.start_time_s_by_bin: dict[int, float] = {}
        self.first_bin_by_shot: dict[int, int] = {}
        self.track_timelines = defaultdict[int, _TrackTimeline](_TrackTimeline)  # by face id
        self.face_frame_count = 0  # of frames with at least one face
        self.are_timestamps_increasing = True
        self.last_time_s = -math.inf

    def accumulate_batches(self, batches: Iterable[Rows]) -> Iterator[Rows]:
        """Add each of `batches` and yield it, so that a second consumer can use the same pass over the table."""
        for rows in batches:
            self._add_rows(rows)
            yield rows

    def _add_rows(self, rows: Rows) -> None:
        """Add the next batch of the table to the bins and the counters."""
        _, frame_start_rows, frame_offsets = np.unique(rows.frame, return_index=True, return_inverse=True)
        bin_indices = (self._added_frame_count + frame_offsets) * self.bin_count // self._frame_count
        for bin_index, row in zip(*np.unique(bin_indices, return_index=True), strict=True):
            self.first_frame_by_bin.setdefault(int(bin_index), int(rows.frame[row]))
            self.start_time_s_by_bin.setdefault(int(bin_index), float(rows.time_s[row]))
        for shot, row in zip(*np.unique(rows.shot, return_index=True), strict=True):
            self.first_bin_by_shot.setdefault(shot, int(bin_indices[row]))
        curve_values = _compute_curve_values(rows, self._pixel_aspect)
        for face_id, track_rows in group_rows_by_face(rows.face_id).items():
            bin_boundaries = 1 + np.flatnonzero(np.diff(bin_indices[track_rows]))
            for bin_rows in np.split(track_rows, bin_boundaries):
                bin_index = int(bin_indices[bin_rows[0]])
                self.track_timelines[face_id].add_rows(bin_index, rows.take(bin_rows), curve_values[bin_rows])
        if (np.diff(rows.time_s[frame_start_rows], prepend=self.last_time_s) <= 0).any():
            self.are_timestamps_increasing = False
        self.face_frame_count += int(np.count_nonzero(rows.face_id[frame_start_rows] != NO_FACE))
        self._added_frame_count += len(frame_start_rows)
        self.last_time_s = float(rows.time_s[-1])

    def compute_tick_times_s(self) -> list[float]:
        """Return the rounded times of the equally spaced ticks of the time axis, including both ends."""
        tick_bins = (self.bin_count * index // TICK_INTERVAL_COUNT for index in range(TICK_INTERVAL_COUNT))
        times_s = [*(self.start_time_s_by_bin[bin_index] for bin_index in tick_bins), self.last_time_s]
        return [round(time_s, 2) for time_s in times_s]


def _compute_curve_values(rows: Rows, pixel_aspect: float) -> np.ndarray:
    """Return the values [R, CURVE_COUNT] that the charts plot.

    The columns are yaw, pitch and roll in degrees (turn, nod and tilt) and then, in percent, the occluded fraction of
    the landmarks, the openness of the more open eye, and the openness of the mouth.
    """
    eye_openness, mouth_openness, angles_deg = compute_measures(rows, pixel_aspect)
    fractions = np.column_stack([compute_occluded_fractions(rows), np.fmax(*eye_openness.T), mouth_openness])
    return np.column_stack([angles_deg, 100 * fractions])


def summarize_video(table: TableReader, video_path: Path | None) -> dict[str, Any]:
    """Return the JSON object from which report.js draws the video of `table`.

    Thumbnails are cropped from `video_path`, or from the recorded source if it is None. If the video is missing or has
    changed, they are None and the key `note` gives the reason.
    """
    pixel_aspect = table.metadata.pixel_aspect
    frame_count = sum(len(np.unique(rows.frame)) for rows in table.iter_rows())
    timeline = _VideoTimeline(frame_count, pixel_aspect)
    tracks = compute_track_statistics(timeline.accumulate_batches(table.iter_rows()), pixel_aspect)
    track_entries = [
        _build_track_entry(face_id, track, timeline, table.is_tracked) for face_id, track in tracks.items()
    ]
    summary: dict[str, Any] = {
        "frame_count": frame_count,
        "face_percent": math.ceil(100 * timeline.face_frame_count / frame_count),
        "occluded_percent": _compute_mean_occluded_percent(track_entries),
        "bin_count": timeline.bin_count,
        "tick_times_s": timeline.compute_tick_times_s(),
        "cut_bins": list(timeline.first_bin_by_shot.values())[1:],
        "is_tracked": table.is_tracked,
        "tracks": track_entries,
    }
    if track_entries:
        try:
            _fill_thumbnails(track_entries, timeline, table, _locate_video(table, video_path), pixel_aspect)
        except InputError as error:
            summary["note"] = f"No thumbnails: {error}"
    return summary


def _build_track_entry(
    face_id: int, track: TrackStatistics, timeline: _VideoTimeline, is_tracked: bool
) -> dict[str, Any]:
    """Return the JSON object of `track`, with None for its thumbnails. It has no blinks unless `is_tracked`."""
    occluded_fraction = track.metrics["hidden_share"]  # the mean fraction of occluded landmarks
    blink_bins = []
    if is_tracked:
        bin_start_frames = list(timeline.first_frame_by_bin.values())
        for blink in track.blinks:
            middle_frame = (blink.start_frame + blink.end_frame) // 2
            blink_bins.append(bisect_right(bin_start_frames, middle_frame) - 1)
    track_timeline = timeline.track_timelines[face_id]
    return {
        "id": face_id,
        "frame_count": track.frame_count,
        "start_s": round(track.start_s, 2),
        "end_s": round(track.end_s, 2),
        "first_bin": track_timeline.first_bin,
        "curves": track_timeline.compute_mean_curves(),
        "thumbnails": [None] * len(THUMBNAIL_QUINTILES),
        "occluded_percent": None if occluded_fraction is None else round(100 * occluded_fraction),
        "blink_bins": blink_bins,
    }


def _compute_mean_occluded_percent(track_entries: list[dict[str, Any]]) -> int | None:
    """Return the mean `occluded_percent` of the tracks, weighted by frame count, or None if no track has one."""
    valid_entries = [entry for entry in track_entries if entry["occluded_percent"] is not None]
    if not valid_entries:
        return None
    weighted_sum = sum(entry["occluded_percent"] * entry["frame_count"] for entry in valid_entries)
    return round(weighted_sum / sum(entry["frame_count"] for entry in valid_entries))


def _fill_thumbnails(
    track_entries: list[dict[str, Any]],
    timeline: _VideoTimeline,
    table: TableReader,
    video_path: Path,
    pixel_aspect: float,
) -> None:
    """Decode the selected frames of `video_path`, and set the `thumbnails` of `track_entries`. Raises InputError."""
    time_s_by_frame = {}
    targets_by_frame = defaultdict(list)
    for entry in track_entries:
        for thumbnail_index, candidate in enumerate(timeline.track_timelines[entry["id"]].select_thumbnails()):
            time_s_by_frame[candidate.frame_index] = candidate.time_s
            targets_by_frame[candidate.frame_index].append((entry, thumbnail_index, candidate.box_px))
    can_seek = timeline.are_timestamps_increasing and not table.metadata.has_timestamps_from_rate
    sequence_fps = table.metadata.options.sequence_fps
    for frame_index, image in read_selected_frames(video_path, time_s_by_frame, can_seek, sequence_fps):
        rgb = flatten_image(image)
        for entry, thumbnail_index, box_px in targets_by_frame[frame_index]:
            if np.isfinite(box_px).all():
                entry["thumbnails"][thumbnail_index] = _encode_thumbnail(rgb, box_px, pixel_aspect)


def _locate_video(table: TableReader, video_path: Path | None) -> Path:
    """Return `video_path`, or the recorded source of `table` if it is None.

    Raises InputError unless that file is the table's unchanged input, since another video would show the wrong person.
    """
    if table.manifest is None:
        raise InputError("the table has no manifest that identifies its video")
    video_path = video_path or Path(table.manifest.source)
    if not os.path.exists(video_path):
        raise InputError(f"{video_path} does not exist; if the videos were moved, give --videos")
    if not table.manifest.is_for_source(video_path):
        raise InputError(f"{video_path} has changed")
    return video_path


def _encode_thumbnail(rgb: np.ndarray, box_px: np.ndarray, pixel_aspect: float) -> str:
    """Return a Base64 JPEG of the square around `box_px` (left, top, width, height) in `rgb` (uint8 [H, W, 3])."""
    side_px = max(2.0, THUMBNAIL_MARGIN_FACTOR * max(box_px[2] * pixel_aspect, box_px[3]))
    center_px = box_px[:2] + box_px[2:] * THUMBNAIL_CENTER_FRACTIONS
    crop_size_px = max(1, round(side_px / pixel_aspect)), round(side_px)
    face_crop = cv2.getRectSubPix(rgb, crop_size_px, center_px.tolist())
    thumbnail = cv2.resize(face_crop, (THUMBNAIL_SIZE_PX, THUMBNAIL_SIZE_PX), interpolation=cv2.INTER_AREA)
    parameters = [cv2.IMWRITE_JPEG_QUALITY, THUMBNAIL_JPEG_QUALITY, cv2.IMWRITE_JPEG_OPTIMIZE, 1]
    jpeg = cv2.imencode(".jpg", thumbnail[..., ::-1], parameters)[1]
    return base64.b64encode(jpeg.tobytes()).decode()
