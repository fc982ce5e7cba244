"""Computes a crop that follows one face, and formats it as commands for ffmpeg's sendcmd and crop filters."""

import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

import cv2
import numpy as np

from facetrail.core.errors import InputError, UsageError
from facetrail.core.types import NO_FACE
from facetrail.tables.metadata import TableMetadata
from facetrail.tools.export.selection import FilteredTable, build_missing_face_error, require_tracks

# A face's size is the longer side of its landmarks' box, in square pixels.
CROP_SCALE = 2.0  # the crop's side in face sizes, which includes the hair and chin
CENTER_OFFSET = 0.15  # the upward offset from the box's center to the head's, which the crop follows, in face sizes
MAX_LAG = 0.25  # the maximum displacement of the crop's center by smoothing, in face sizes
SMOOTHING_SIGMA_S = 0.3  # of the Gaussian filter on the crop's center
FACE_SIZE_PERCENTILE = 95  # of a track's face sizes, which sets the constant size of its crop
MAX_TIMESTAMP_DECREASE_S = 1  # between two frames; a table with a larger one is rejected
MIN_FRAME_PERIOD_S = 1e-3  # limits the filter's length if timestamps repeat
MAX_ASPECT_RATIO = 20  # of --aspect, in either orientation


class CropTrajectory(NamedTuple):
    """A crop of constant size that follows one face through N frames. It is in stored pixels, not square ones."""

    face_id: int
    size_px: tuple[int, int]  # width and height
    start_times_s: np.ndarray  # [N]: the time from which each center applies
    centers_px: np.ndarray  # int [N, 2]: x and y


def parse_aspect_ratio(text: str) -> float:
    """Return the width divided by the height, for a `text` such as 9:16, 16/9 or 1.5. Raises UsageError."""
    match = re.fullmatch(r"\s*([0-9]*\.?[0-9]+)\s*(?:[:/x]\s*([0-9]*\.?[0-9]+))?\s*", text)
    if match:
        width, height = map(float, match.groups(default="1"))
        if height < MAX_ASPECT_RATIO * width and width < MAX_ASPECT_RATIO * height:
            return width / height
    raise UsageError(
        f"--aspect {text}: expected a ratio between 1:{MAX_ASPECT_RATIO} and {MAX_ASPECT_RATIO}:1, such as 9:16"
    )


def compute_crop_trajectory(
    filtered_table: FilteredTable, face_id: int | None, aspect_ratio: float | None
) -> CropTrajectory:
    """Return the crop that follows `face_id` or, if that is None, the table's only face. Raises InputError.

    With an `aspect_ratio`, the crop is the largest of that shape in the frame. Otherwise it is a square on the head.
    """
    table = filtered_table.table
    require_tracks(table)
    batches = ((rows.face_id, rows.frame, rows.time_s, rows.shot, rows.box_px) for rows in filtered_table.iter_rows())
    row_face_ids, row_frames, row_times_s, row_shots, row_boxes_px = map(np.concatenate, zip(*batches, strict=True))
    available_ids = sorted(set(row_face_ids.tolist()) - {NO_FACE})
    if face_id is None and len(available_ids) == 1:
        face_id = available_ids[0]
    if face_id is None or face_id not in available_ids:
        raise build_missing_face_error(table, available_ids)
    if aspect_ratio and table.metadata.width is None:
        raise InputError(f"{table.path}: has no metadata with the frame width and height, which --aspect requires")

    # A frame's rank is its index among the table's frames, which need not be all frames of the video.
    _, first_row_indices, row_ranks = np.unique(row_frames, return_index=True, return_inverse=True)
    frame_times_s = row_times_s[first_row_indices]
    frame_shots = row_shots[first_row_indices]
    if (np.diff(frame_times_s) < -MAX_TIMESTAMP_DECREASE_S).any():
        raise InputError(
            f"{table.path}: its timestamps decrease, so commands can't be timed; re-encode the video first"
        )
    frame_ranks = row_ranks[row_face_ids == face_id]
    boxes_px = row_boxes_px[row_face_ids == face_id].astype(float)

    pixel_scale = np.array([table.metadata.pixel_aspect, 1])  # from stored to square pixels
    face_sizes_px = (boxes_px[:, 2:] * pixel_scale).max(axis=1)
    face_size_px = np.percentile(face_sizes_px, FACE_SIZE_PERCENTILE)
    centers_px = boxes_px[:, :2] + boxes_px[:, 2:] / 2 + 0.5 - [0, CENTER_OFFSET] * face_sizes_px[:, None]
    is_after_cut = np.diff(frame_shots[frame_ranks], prepend=frame_shots[frame_ranks[0]]) != 0
    is_after_gap = np.diff(frame_ranks, prepend=frame_ranks[0]) > 1
    smoothed_centers_px = _smooth_centers(centers_px, is_after_cut | is_after_gap, frame_times_s)
    max_lag_px = MAX_LAG * face_size_px / pixel_scale
    centers_px += (smoothed_centers_px - centers_px).clip(-max_lag_px, max_lag_px)

    # The crop moves at the first frame of a shot, even if the face appears later.
    frame_ranks[is_after_cut] = np.searchsorted(frame_shots, frame_shots[frame_ranks[is_after_cut]])
    # Each command starts midway between two frames, so that no rounding of a timestamp shifts it to another frame.
    midpoints_s = (frame_times_s[frame_ranks] + frame_times_s[(frame_ranks - 1).clip(0)]) / 2
    start_times_s = np.maximum.accumulate(midpoints_s).clip(0)
    start_times_s[0] = 0
    crop_size_px = _compute_crop_size(face_size_px, aspect_ratio, table.metadata)
    return CropTrajectory(face_id, crop_size_px, start_times_s, centers_px.round().astype(int))


def _smooth_centers(centers_px: np.ndarray, is_segment_start: np.ndarray, frame_times_s: np.ndarray) -> np.ndarray:
    """Return `centers_px` [N, 2] with a Gaussian filter over time, which restarts where `is_segment_start` [N].

    `frame_times_s` are the timestamps of all frames, from which the frame period is estimated.
    """
    period_s = max(float(np.median(np.diff(frame_times_s))), MIN_FRAME_PERIOD_S) if len(frame_times_s) > 1 else 1
    sigma_frames = SMOOTHING_SIGMA_S / period_s
    return np.concatenate(
        [
            cv2.GaussianBlur(segment, ksize=(1, 0), sigmaX=1, sigmaY=sigma_frames, borderType=cv2.BORDER_REPLICATE)
            for segment in np.split(centers_px, np.flatnonzero(is_segment_start))
        ]
    )


def _compute_crop_size(face_size_px: float, aspect_ratio: float | None, metadata: TableMetadata) -> tuple[int, int]:
    """Return the crop's even width and height in stored pixels. It fits in the frame, if `metadata` has its size."""
    pixel_scale = np.array([metadata.pixel_aspect, 1])
    frame_size_px = np.array([metadata.width or np.inf, metadata.height or np.inf])
    unit_size = np.array([aspect_ratio or 1, 1])  # of a crop of height 1
    requested_height_px = np.inf if aspect_ratio else CROP_SCALE * face_size_px
    height_px = min(requested_height_px, *(frame_size_px * pixel_scale / unit_size))
    width, height = 2 * ((height_px * unit_size / pixel_scale + 1e-6) // 2).clip(1).astype(int)
    return int(width), int(height)


def iter_sendcmd_lines(trajectory: CropTrajectory) -> Iterator[str]:
    """Yield a sendcmd line for the first center of `trajectory`, and for each change of the center.

    In frames without the face, the crop keeps its last position. ffmpeg clamps the crop to the frame.
    """
    has_moved = np.append(True, np.diff(trajectory.centers_px, axis=0).any(axis=1))
    start_times_s = trajectory.start_times_s[has_moved]
    for start_s, end_s, (center_x, center_y) in zip_longest(
        start_times_s, start_times_s[1:], trajectory.centers_px[has_moved]
    ):
        # Each interval ends as the next starts, since ffmpeg processes every open interval in every frame.
        interval = f"{start_s:.4f}" if end_s is None else f"{start_s:.4f}-{end_s:.4f}"
        yield f"{interval} crop@face x {center_x}-ow/2, crop@face y {center_y}-oh/2;\n"
