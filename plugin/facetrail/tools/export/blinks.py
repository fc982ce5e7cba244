"""Detects blinks: short dips in eye openness, relative to the person's own eyes and to the video's own noise."""

import warnings
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

# The next six thresholds were chosen on 87 labeled blinks of three people (docs/accuracy.md).
MAX_CLOSING_S = 0.25  # the eyes must be open within this time before a dip's minimum
MAX_OPENING_S = 0.4  # and within this time after it
MIN_DEPTH = 0.15  # of a dip, as a fraction of the open level around it
MIN_DEPTH_TO_NOISE_RATIO = 5.0  # of a dip; the noise is the median change of the openness between frames
MIN_RELATIVE_DEPTH = 0.35  # of a blink, as a fraction of the person's typical dip
EDGE_DEPTH_FRACTION = 0.2  # a blink starts and ends where the dip has this fraction of its depth
MIN_OPEN_LEVEL = 0.5  # of the normalized openness around a dip; below it the eyes were not open
TYPICAL_PERCENTILE = 75  # defines both an eye's typical openness and a person's typical dip
MIN_FRAME_PERIOD_S = 1 / 240  # limits the length of the search windows if timestamps repeat
CHUNK_FRAMES = 1024  # a long sequence is searched in chunks of this length, which limits memory
CONTEXT_FRAMES = 256  # the number of frames on each side of a chunk that are included in its search


class Blink(NamedTuple):
    """One blink. Its end is inclusive. The field names are columns of the export."""

    start_frame: int
    end_frame: int
    start_s: float
    end_s: float
    depth: float  # the fraction of the openness that is lost at the minimum


class _EyeSeries(NamedTuple):
    """The eyes of one face in N consecutive frames."""

    frame_indices: np.ndarray  # int64 [N]
    times_s: np.ndarray  # [N]
    eye_openness: np.ndarray  # [N, 2]: right, left; NaN for an eye that is not measurable

    @property
    def frame_count(self) -> int:
        """The number of frames, N."""
        return len(self.frame_indices)

    def take(self, indices: np.ndarray | slice) -> _EyeSeries:
        """Return a copy of the frames at `indices`, which does not keep the full arrays alive."""
        return _EyeSeries(*(column[indices].copy() for column in self))

    @staticmethod
    def concatenate(segments: Iterable[_EyeSeries]) -> _EyeSeries:
        """Return `segments` joined along the frame axis."""
        return _EyeSeries(*map(np.concatenate, zip(*segments, strict=True)))


def _compute_open_levels(openness: np.ndarray, times_s: np.ndarray) -> np.ndarray:
    """Return the open-eye baseline [N] of `openness` [N], whose timestamps are `times_s` [N].

    It is the lower of two maxima: over MAX_CLOSING_S before the frame, and over MAX_OPENING_S after it.
    """
    period_s = max(float(np.median(np.diff(times_s))), MIN_FRAME_PERIOD_S) if len(times_s) > 1 else 1
    closing_frames = max(2, round(MAX_CLOSING_S / period_s))
    opening_frames = max(2, round(MAX_OPENING_S / period_s))
    padded_openness = np.pad(openness, (closing_frames, opening_frames), constant_values=np.nan)
    windows = sliding_window_view(padded_openness, closing_frames + opening_frames + 1)
    maxima_before = np.fmax.reduce(windows[:, :closing_frames], axis=1)
    maxima_after = np.fmax.reduce(windows[:, closing_frames + 1 :], axis=1)
    return np.minimum(maxima_before, maxima_after)


def _find_dips(series: _EyeSeries, search_indices: range) -> list[Blink]:
    """Return the dips in `series` whose minimum is at one of `search_indices`, deepest first. They do not overlap."""
    with warnings.catch_warnings(action="ignore"):  # NumPy warns about slices that are all NaN
        typical_openness = np.nanpercentile(series.eye_openness, TYPICAL_PERCENTILE, axis=0)
        openness = np.nanmean(series.eye_openness / typical_openness, axis=1)
        noise_level = np.nanmedian(np.abs(np.diff(openness)))
    open_levels = _compute_open_levels(openness, series.times_s)
    min_depths = np.fmax(MIN_DEPTH * open_levels, MIN_DEPTH_TO_NOISE_RATIO * noise_level)
    is_candidate = (open_levels - openness > min_depths) & (open_levels > MIN_OPEN_LEVEL)
    is_assigned = np.zeros(len(openness), bool)  # whether a frame belongs to a deeper dip
    dips = []
    for minimum_index in sorted(np.flatnonzero(is_candidate), key=openness.__getitem__):
        if is_assigned[minimum_index]:
            continue
        edge_level = openness[minimum_index] + (1 - EDGE_DEPTH_FRACTION) * (
            open_levels[minimum_index] - openness[minimum_index]
        )
        first_index = last_index = minimum_index
        while first_index > 0 and openness[first_index - 1] < edge_level:
            first_index -= 1
        while last_index < len(openness) - 1 and openness[last_index + 1] < edge_level:
            last_index += 1
        # A dip that borders on an occlusion of the eyes may be caused by that occlusion.
        is_fully_visible = np.isfinite(openness[max(0, first_index - 1) : last_index + 2]).all()
        if is_fully_visible and minimum_index in search_indices:
            while is_assigned[first_index:minimum_index].any():
                first_index += 1
            while is_assigned[minimum_index : last_index + 1].any():
                last_index -= 1
            dips.append(
                Blink(
                    start_frame=int(series.frame_indices[first_index]),
                    end_frame=int(series.frame_indices[last_index]),
                    start_s=float(series.times_s[first_index]),
                    end_s=float(series.times_s[last_index]),
                    depth=float(1 - openness[minimum_index] / open_levels[minimum_index]),
                )
            )
        is_assigned[first_index : last_index + 1] = True
    return dips


class BlinkDetector:
    """Detects the blinks of one face, whose frames arrive in batches. It buffers a bounded number of frames."""

    def __init__(self) -> None:
        self._buffer = _EyeSeries(np.zeros(0, np.int64), np.zeros(0), np.zeros((0, 2)))
        self._searched_frame_count = 0  # the leading frames of the buffer that are only context
        self._dips: list[Blink] = []

    def add_frames(
        self, frame_indices: np.ndarray, times_s: np.ndarray, eye_openness: np.ndarray, is_continuation: np.ndarray
    ) -> None:
        """Add the next N frames of the face.

        `eye_openness` is [N, 2]. `is_continuation` [N] is whether the face is in the preceding frame too.
        """
        series = _EyeSeries(frame_indices, times_s, eye_openness)
        for indices in np.split(np.arange(series.frame_count), np.flatnonzero(~is_continuation)):
            if len(indices) > 0 and not is_continuation[indices[0]]:
                self._search_buffer(self._buffer.frame_count, context_frame_count=0)
            self._buffer = _EyeSeries.concatenate([self._buffer, series.take(indices)])
            while self._buffer.frame_count > self._searched_frame_count + CHUNK_FRAMES + CONTEXT_FRAMES:
                self._search_buffer(self._searched_frame_count + CHUNK_FRAMES, CONTEXT_FRAMES)

    def collect_blinks(self) -> list[Blink]:
        """Search and empty the buffer, and return the blinks in frame order.

        A blink is a dip with at least MIN_RELATIVE_DEPTH of the depth at TYPICAL_PERCENTILE of this face's dips.
        """
        self._search_buffer(self._buffer.frame_count, context_frame_count=0)
        typical_depth = np.percentile([dip.depth for dip in self._dips] or [0], TYPICAL_PERCENTILE)
        return sorted(dip for dip in self._dips if dip.depth >= MIN_RELATIVE_DEPTH * typical_depth)

    def _search_buffer(self, end_index: int, context_frame_count: int) -> None:
        """Record the dips whose minimum is before `end_index` in the buffer, and discard the searched frames.

        The search includes `context_frame_count` frames after `end_index`, and as many before it stay in the buffer.
        """
        series = self._buffer.take(slice(end_index + context_frame_count))
        if end_index > self._searched_frame_count:
            self._dips += _find_dips(series, range(self._searched_frame_count, end_index))
        self._buffer = self._buffer.take(slice(end_index - context_frame_count, None))
        self._searched_frame_count = context_frame_count
