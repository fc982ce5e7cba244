"""Interpolates and extrapolates head detections, so that a head is also masked before, after and between them."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from facetrail.core.matching import match_greedily
from facetrail.core.roi_geometry import ROI_SIDE, compute_roi_distances
from facetrail.tools.clips.masks import Mask

# How long a mask starts before a track and ends after it: longer than the interval of the sparse searches.
MARGIN_S = 0.3
# The margin near a dissolve or a wipe, in which a face can be recovered long before the networks detect it.
TRANSITION_MARGIN_S = 1.0
# The longest gap in a track that is interpolated. Also the margin of a head that appears gradually.
MAX_INTERPOLATION_GAP_S = 2.0
# A mask without a detection grows at this relative rate, for at most MARGIN_S, since the head may have moved.
GROWTH_PER_S = 0.8
# A head without a known track continues an interrupted one within this distance, in ROI sides.
MAX_MATCH_DISTANCE = 0.6
# A predicted mask is dropped if one that is at least as large lies within this distance, in ROI sides.
DUPLICATE_DISTANCE = 0.15
# Timestamps may repeat or decrease. The timeline's own clock advances by at least this much for each frame.
MIN_FRAME_STEP_S = 1e-3


class Boundary(Enum):
    """The type of shot boundary between a frame and the previous one."""

    NONE = auto()
    CUT = auto()  # an abrupt change to unrelated content
    TRANSITION = auto()  # a new shot begins, but the two shots may be blended


class Head(NamedTuple):
    """One detection."""

    roi: np.ndarray  # [4], centered on the head
    is_confirmed: bool  # whether it passed `candidates.are_confirmed`
    # Whether it may appear or disappear gradually: at the frame's edge, in profile or in a low-contrast frame.
    is_gradual: bool = False
    track_id: int | None = None  # the tracker's id, or None if the head is not tracked


class FrameHeads(NamedTuple):
    """The detections of one frame."""

    time_s: float
    boundary: Boundary
    heads: Sequence[Head]
    exempt_rois: Sequence[np.ndarray] = ()  # of the faces that are to stay visible


class FrameMasks(NamedTuple):
    """The arguments of `apply_masks` for one frame."""

    masks: list[Mask]
    exempt_rois: Sequence[np.ndarray]


class _Observation(NamedTuple):
    """A head, with its frame's index and time on the timeline's clock."""

    frame_index: int
    time_s: float
    head: Head


class _BufferedFrame(NamedTuple):
    """A frame whose masks still depend on later frames."""

    frame_index: int
    time_s: float
    exempt_rois: Sequence[np.ndarray]


@dataclass(eq=False)
class _HeadTrack:
    """The observations of one head, in order."""

    observations: deque[_Observation] = field(default_factory=deque)
    track_id: int | None = None
    is_confirmed: bool = False  # once any observation is, all of its masks are


def iter_frame_masks(frames: Iterable[FrameHeads]) -> Iterator[FrameMasks]:
    """Yield the masks of each of `frames`, with a lookahead of MAX_INTERPOLATION_GAP_S. No mask crosses a cut."""
    timeline = _ShotTimeline()
    for frame in frames:
        if frame.boundary == Boundary.CUT:
            yield from timeline.pop_frames(min_age_s=None)
            timeline = _ShotTimeline()
        timeline.add_frame(frame)
        yield from timeline.pop_frames(min_age_s=MAX_INTERPOLATION_GAP_S)
    yield from timeline.pop_frames(min_age_s=None)


class _ShotTimeline:
    """The recent frames and tracks since the last cut."""

    def __init__(self) -> None:
        self._pending_frames: deque[_BufferedFrame] = deque()
        self._tracks: list[_HeadTrack] = []
        self._transition_times_s: deque[float] = deque()
        self._frame_count = 0
        self._clock_s = 0.0
        self._last_timestamp_s: float | None = None

    def add_frame(self, frame: FrameHeads) -> None:
        """Append `frame`, and add each of its heads to a track."""
        if self._last_timestamp_s is not None:
            self._clock_s += max(frame.time_s - self._last_timestamp_s, MIN_FRAME_STEP_S)
        self._last_timestamp_s = frame.time_s
        if frame.boundary == Boundary.TRANSITION:
            self._transition_times_s.append(self._clock_s)
        for head, track in zip(frame.heads, self._associate_heads(frame.heads), strict=True):
            track.observations.append(_Observation(self._frame_count, self._clock_s, head))
            track.is_confirmed |= head.is_confirmed
            if head.track_id is not None:
                track.track_id = head.track_id
        self._pending_frames.append(_BufferedFrame(self._frame_count, self._clock_s, frame.exempt_rois))
        self._frame_count += 1

    def pop_frames(self, min_age_s: float | None) -> Iterator[FrameMasks]:
        """Remove the frames more than `min_age_s` older than the latest one (all, if None), and yield their masks."""
        while self._pending_frames:
            frame = self._pending_frames[0]
            if min_age_s is not None and self._clock_s - frame.time_s <= min_age_s:
                return
            self._pending_frames.popleft()
            yield FrameMasks(self._compute_masks(frame), frame.exempt_rois)
            self._discard_old_observations(frame)

    def _associate_heads(self, heads: Sequence[Head]) -> list[_HeadTrack]:
        """Return the track of each of `heads`: the one with its `track_id`, else the nearest unmatched one.

        A head with no such track within MAX_MATCH_DISTANCE gets a new, empty one, which is appended to `_tracks`.
        """
        tracks_by_id = {track.track_id: track for track in self._tracks if track.track_id is not None}
        track_by_head_index = {
            head_index: tracks_by_id[head.track_id]
            for head_index, head in enumerate(heads)
            if head.track_id in tracks_by_id
        }
        matched_tracks = set(track_by_head_index.values())
        unmatched_tracks = [track for track in self._tracks if track not in matched_tracks]
        unmatched_head_indices = [
            head_index for head_index in range(len(heads)) if head_index not in track_by_head_index
        ]
        if unmatched_tracks and unmatched_head_indices:
            head_rois = np.array([heads[head_index].roi for head_index in unmatched_head_indices])
            track_rois = np.array([track.observations[-1].head.roi for track in unmatched_tracks])
            pairs = match_greedily(compute_roi_distances(head_rois[:, None], track_rois), MAX_MATCH_DISTANCE)
            for row, column in zip(*pairs, strict=True):
                track_by_head_index[unmatched_head_indices[row]] = unmatched_tracks[column]
        for head_index in unmatched_head_indices:
            if head_index not in track_by_head_index:
                track_by_head_index[head_index] = _HeadTrack()
                self._tracks.append(track_by_head_index[head_index])
        return [track_by_head_index[head_index] for head_index in range(len(heads))]

    def _compute_masks(self, frame: _BufferedFrame) -> list[Mask]:
        """Return the masks of the heads in `frame`, and those predicted from other frames."""
        masks = []
        predicted_masks = []
        for track in self._tracks:
            observations = track.observations
            observation_index = bisect_left(observations, frame.frame_index, key=attrgetter("frame_index"))
            previous = observations[observation_index - 1] if observation_index > 0 else None
            following = observations[observation_index] if observation_index < len(observations) else None
            if following and following.frame_index == frame.frame_index:
                masks.append(Mask(following.head.roi, track.is_confirmed))
            else:
                rois = self._predict_rois(frame, previous, following, track.is_confirmed)
                predicted_masks += [Mask(roi, track.is_confirmed) for roi in rois]
        for mask in predicted_masks:
            if not _is_redundant(mask, masks):
                masks.append(mask)
        return masks

    def _predict_rois(
        self, frame: _BufferedFrame, previous: _Observation | None, following: _Observation | None, is_confirmed: bool
    ) -> list[np.ndarray]:
        """Return up to three ROIs [4] for a track that has no observation in `frame`.

        One is interpolated between `previous` and `following`, either of which may be None. The others are enlarged
        copies of those observations, if they are adjacent to `frame` or within their margin of it.
        """
        rois = []
        if previous and following and following.time_s - previous.time_s <= MAX_INTERPOLATION_GAP_S:
            fraction = (frame.time_s - previous.time_s) / (following.time_s - previous.time_s)
            roi = previous.head.roi + fraction * (following.head.roi - previous.head.roi)
            rois.append(_grow_roi(roi, min(frame.time_s - previous.time_s, following.time_s - frame.time_s)))
        for observation in filter(None, (previous, following)):
            elapsed_s = abs(frame.time_s - observation.time_s)
            is_adjacent = abs(frame.frame_index - observation.frame_index) == 1
            if is_adjacent or elapsed_s <= self._get_margin_s(observation, is_confirmed):
                rois.append(_grow_roi(observation.head.roi, elapsed_s))
        return rois

    def _get_margin_s(self, observation: _Observation, is_confirmed: bool) -> float:
        """Return the seconds that a mask extends before and after `observation`. `is_confirmed` is its track's flag."""
        if not is_confirmed:
            return MARGIN_S
        if observation.head.is_gradual:
            return MAX_INTERPOLATION_GAP_S
        if any(abs(time_s - observation.time_s) <= TRANSITION_MARGIN_S for time_s in self._transition_times_s):
            return TRANSITION_MARGIN_S
        return MARGIN_S

    def _discard_old_observations(self, frame: _BufferedFrame) -> None:
        """Delete the tracks, observations and transition times that can't affect any frame after `frame`."""
        self._tracks = [
            track for track in self._tracks if frame.time_s - track.observations[-1].time_s <= MAX_INTERPOLATION_GAP_S
        ]
        for track in self._tracks:
            while len(track.observations) > 1 and track.observations[1].frame_index <= frame.frame_index:
                track.observations.popleft()
        while self._transition_times_s and frame.time_s - self._transition_times_s[0] > 2 * TRANSITION_MARGIN_S:
            self._transition_times_s.popleft()


def _grow_roi(roi: np.ndarray, elapsed_s: float) -> np.ndarray:
    """Return a copy of `roi` [4] that is enlarged for a head that was seen `elapsed_s` earlier or later."""
    grown_roi = roi.copy()
    grown_roi[ROI_SIDE] *= 1 + GROWTH_PER_S * min(elapsed_s, MARGIN_S)
    return grown_roi


def _is_redundant(mask: Mask, other_masks: Sequence[Mask]) -> bool:
    """Return whether one of `other_masks` is within DUPLICATE_DISTANCE of `mask` and at least as large.

    If `mask` is confirmed, only confirmed masks count.
    """
    rois = [
        other_mask.roi
        for other_mask in other_masks
        if other_mask.roi[ROI_SIDE] >= mask.roi[ROI_SIDE] and (other_mask.is_confirmed or not mask.is_confirmed)
    ]
    return bool(rois) and bool(compute_roi_distances(np.array(rois), mask.roi).min() < DUPLICATE_DISTANCE)
