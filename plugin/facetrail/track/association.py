"""Associates faces with tracks and assigns their ids, by position, size, velocity and appearance. It runs no network.

A track's age is the time from its last observation to the frame before a candidate's first, so 0 if no frame is missed.
A normalized distance is in ROI sides.
"""

from dataclasses import dataclass
from itertools import count, groupby
from typing import NamedTuple

import numpy as np

from facetrail.core.matching import compute_roi_pair_distance, match_greedily
from facetrail.core.roi_geometry import ROI_CENTER, ROI_COLUMN_COUNT, ROI_SIDE
from facetrail.core.types import NO_FACE
from facetrail.track.appearance import compute_appearance_similarity
from facetrail.track.trajectories import MAX_STEP_DISTANCE
from facetrail.track.transitions import find_dissolve
from facetrail_kernels.compilation import jit_cached

# Motion.
MAX_CONTINUOUS_INTERVAL_S = 0.06  # a longer interval between two observations is a gap
GAP_GATE_NORMALIZED = 0.9  # the maximum distance from the predicted trajectory after a gap
MAX_EXTRAPOLATION_S = 0.6  # the maximum time for which a velocity is extrapolated
MAX_SPEEDUP_FACTOR = 2.5  # the factor by which the displacement in a gap may exceed what the velocity predicts
GATE_GROWTH_PER_S = 3.0  # the relative growth of the gate with the interval between frames, up to 1 s, for time-lapse
VELOCITY_FRAMES = 4  # the number of frame intervals over which a velocity is estimated
MAX_SIZE_RATIO = 1.8  # the maximum ratio between the ROI sides of a track and its match

# Appearance. The thresholds are similarities.
SPLIT_SIMILARITY = 0.76  # below this from one frame to the next, a new tracklet starts and is associated again
MATCH_SIMILARITY = 0.76  # from this up, a track and a candidate match by appearance
APPEARANCE_GATE_FACTOR = 3.0  # the factor by which such a match widens the gate
REJECT_SIMILARITY = 0.4  # below this, a candidate after a gap is another person
ABRUPT_REJECT_SIMILARITY = 0.72  # below this, a candidate in the next frame is another person if the change is abrupt
SPARSE_REJECT_SIMILARITY = 0.2  # below this, a candidate is another person where frames are far apart
OUTLIER_SIMILARITY = 0.18  # below this, an unconfirmed or transient candidate is not on the track's face
MIN_ABRUPTNESS_RATIO = 2.5  # the minimum ratio of an abrupt change to the changes between the adjacent frames
ADJACENT_FRAME_COUNT = 4  # the number of those frames on each side
MAX_TRANSIENT_FRAMES = 3  # a tracklet that ends after so few frames is transient: too short to show another person
MAX_TRANSIENT_AGE_S = 0.2  # the maximum age of a track whose transient candidates get that tolerance

# Age.
MAX_MOTION_MATCH_AGE_S = 1.1  # the maximum age of a track that matches by motion alone
MAX_AGE_S = 2.0  # the maximum age of a track that matches by appearance, after which it is deleted
DISSIMILARITY_PENALTY_PER_S = 4.2  # narrows the gate with age, in proportion to the shortfall from MATCH_SIMILARITY
AGE_COST_PER_S = 0.1  # makes the more recently observed of two otherwise equal tracks win

MAX_HISTORY_FRAMES = 256  # the maximum number of past frames that are stored
MAX_HISTORY_S = 3.0  # the maximum duration that they span
# New ids are assigned in the order of x plus y times this weight, at which no two faces of a regular grid tie.
ID_ORDER_Y_WEIGHT = 0.382


def _find_history_start(times_s: np.ndarray, current_time_s: float) -> int:
    """Return the index of the first of the sorted `times_s` [N] that stays in the history at `current_time_s`."""
    return max(len(times_s) - MAX_HISTORY_FRAMES, int(times_s.searchsorted(current_time_s - MAX_HISTORY_S)))


class Tracklet(NamedTuple):
    """N observations of one face: those of consecutive frames or, for a track, its recent history."""

    times_s: np.ndarray  # [N]
    rois: np.ndarray  # [N, 4]
    appearances: np.ndarray  # [N, D]
    is_appearance_reliable: np.ndarray  # [N]

    def concatenate_history(self, continuation: Tracklet) -> Tracklet:
        """Return this tracklet's observations within the history limits, followed by those of `continuation`."""
        history_start = _find_history_start(self.times_s, continuation.times_s[0])
        return Tracklet(
            *(
                np.concatenate([old_rows[history_start:], new_rows])
                for old_rows, new_rows in zip(self, continuation, strict=True)
            )
        )

    def estimate_velocity(self, frame_slice: slice) -> np.ndarray:
        """Return the mean velocity [2] of the ROI's center over `frame_slice`, in pixels per second."""
        times_s = self.times_s[frame_slice]
        centers_px = self.rois[frame_slice, ROI_CENTER]
        return (centers_px[-1] - centers_px[0]) / (times_s[-1] - times_s[0] + 0.02)


def _compute_motion_cost(track: Tracklet, candidate: Tracklet) -> float:
    """Return the distance of `candidate` from the predicted position of `track`, divided by the gate.

    Below 1 is a match. Across a gap, the prediction is the nearest point of the extrapolated trajectory, so the face
    may also have stopped. The cost is infinite if the ratio of the ROI sides exceeds MAX_SIZE_RATIO.
    """
    last_roi = track.rois[-1]
    candidate_roi = candidate.rois[0]
    if max(candidate_roi[ROI_SIDE] / last_roi[ROI_SIDE], last_roi[ROI_SIDE] / candidate_roi[ROI_SIDE]) > MAX_SIZE_RATIO:
        return np.inf
    elapsed_s = candidate.times_s[0] - track.times_s[-1]
    if elapsed_s <= MAX_CONTINUOUS_INTERVAL_S:
        return compute_roi_pair_distance(last_roi, candidate_roi) / MAX_STEP_DISTANCE

    displacement_px = candidate_roi[ROI_CENTER] - last_roi[ROI_CENTER]
    track_velocity_px_s = track.estimate_velocity(slice(-VELOCITY_FRAMES - 1, None))
    candidate_velocity_px_s = candidate.estimate_velocity(slice(VELOCITY_FRAMES + 1))
    if track_velocity_px_s @ candidate_velocity_px_s >= 0:
        velocity_px_s = max(
            track_velocity_px_s, candidate_velocity_px_s, key=lambda velocity: velocity @ displacement_px
        )
    else:
        velocity_px_s = np.zeros(2)
    extrapolation_px = velocity_px_s * min(MAX_SPEEDUP_FACTOR * elapsed_s, MAX_EXTRAPOLATION_S)
    extrapolation_fraction = np.clip(
        displacement_px @ extrapolation_px / (extrapolation_px @ extrapolation_px + 1e-9), 0, 1
    )
    predicted_roi = last_roi.copy()
    predicted_roi[ROI_CENTER] += extrapolation_px * extrapolation_fraction
    return compute_roi_pair_distance(predicted_roi, candidate_roi) / GAP_GATE_NORMALIZED


def _is_abrupt_change(appearances_before: np.ndarray, appearances_after: np.ndarray) -> bool:
    """Return whether `appearances_before` [N, D] and `appearances_after` [M, D] a frame boundary are of two people.

    Their highest similarity must be below REJECT_SIMILARITY, or below ABRUPT_REJECT_SIMILARITY with a change across the
    boundary of more than MIN_ABRUPTNESS_RATIO times any change within either side, which excludes blur.
    """
    similarity_within = min(
        np.vecdot(appearances[1:], appearances[:-1]).min(initial=1)
        for appearances in (appearances_before, appearances_after)
    )
    similarity_across = (appearances_before @ appearances_after.T).max()
    if similarity_across < REJECT_SIMILARITY:
        return True
    is_abrupt = 1 - similarity_across > MIN_ABRUPTNESS_RATIO * (1 - similarity_within)
    return bool(is_abrupt and similarity_across < ABRUPT_REJECT_SIMILARITY)


def _is_replaced(track: Tracklet, candidates: list[Tracklet]) -> bool:
    """Return whether one of `candidates` starts where `track` ends, with a reliable appearance on both sides."""
    return track.is_appearance_reliable[-1] and any(
        candidate.is_appearance_reliable[0] and _compute_motion_cost(track, candidate) < 1 for candidate in candidates
    )


def _compute_match_cost(
    track: Tracklet, candidate: Tracklet, age_s: float, is_confirmed: bool, is_transient: bool
) -> float:
    """Return the cost of continuing `track`, of age `age_s`, with `candidate`. Below 1 is a match.

    `is_confirmed` and `is_transient` describe the candidate. Unreliable appearances can establish a match, but only
    reliable ones can reject a confirmed candidate as another person.
    """
    # How much longer the interval before the candidate's first frame is than in continuous video.
    excess_interval_s = np.clip(candidate.times_s[0] - track.times_s[-1] - age_s - MAX_CONTINUOUS_INTERVAL_S, 0, 1)
    cost = _compute_motion_cost(track, candidate) / (1 + GATE_GROWTH_PER_S * excess_interval_s)
    if cost >= APPEARANCE_GATE_FACTOR:
        return np.inf
    similarity = float((track.appearances @ candidate.appearances.T).max())
    if similarity >= MATCH_SIMILARITY:
        return cost / APPEARANCE_GATE_FACTOR - similarity + AGE_COST_PER_S * age_s
    if age_s > MAX_MOTION_MATCH_AGE_S or (similarity < OUTLIER_SIMILARITY and not is_confirmed):
        return np.inf
    if track.is_appearance_reliable.any() and candidate.is_appearance_reliable.any():
        last_reliable_s = track.times_s[track.is_appearance_reliable][-1]
        next_reliable_s = candidate.times_s[candidate.is_appearance_reliable][0]
        if is_transient and age_s < MAX_TRANSIENT_AGE_S:
            is_other_person = similarity < OUTLIER_SIMILARITY
        elif next_reliable_s - last_reliable_s <= MAX_CONTINUOUS_INTERVAL_S:
            is_other_person = _is_abrupt_change(
                track.appearances[-ADJACENT_FRAME_COUNT:], candidate.appearances[:ADJACENT_FRAME_COUNT]
            )
        elif excess_interval_s > 0:
            is_other_person = similarity < SPARSE_REJECT_SIMILARITY
        else:
            is_other_person = similarity < REJECT_SIMILARITY
        if is_other_person:
            return np.inf
        if age_s == 0:  # the gate widens with the similarity
            cost /= 1 + max(0, similarity - REJECT_SIMILARITY) / (MATCH_SIMILARITY - REJECT_SIMILARITY)
        cost *= 1 + DISSIMILARITY_PENALTY_PER_S * age_s * (MATCH_SIMILARITY - similarity)
    return cost + AGE_COST_PER_S * age_s


def _select_largest_rois(rois: np.ndarray, max_count: float) -> list[int]:
    """Return the indices of up to `max_count` of the largest `rois` [N, 4], ordered from the left and top."""
    largest_indices = np.argsort(-rois[:, ROI_SIDE], kind="stable")[: int(np.clip(max_count, 0, len(rois)))]
    return largest_indices[np.argsort(rois[largest_indices, ROI_CENTER] @ [1, ID_ORDER_Y_WEIGHT])].tolist()


def assign_untracked_ids(
    frame_indices: np.ndarray, rois: np.ndarray, user_ids: np.ndarray, max_faces: int | None, first_free_id: int
) -> np.ndarray:
    """Return ids [N] for the untracked faces `rois` [N, 4], which are sorted by `frame_indices` [N].

    A face keeps its id in `user_ids` [N] unless that is NO_FACE. The others count from `first_free_id` in each frame.
    All but the `max_faces` largest faces of a frame get NO_FACE.
    """
    face_ids = np.full(len(rois), NO_FACE)
    for indices_in_frame in np.split(np.arange(len(rois)), 1 + np.flatnonzero(np.diff(frame_indices))):
        free_ids = count(first_free_id)
        for face_index in indices_in_frame[_select_largest_rois(rois[indices_in_frame], max_faces or np.inf)]:
            face_ids[face_index] = next(free_ids) if user_ids[face_index] == NO_FACE else user_ids[face_index]
    return face_ids


@jit_cached
def _find_tracklet_spans(
    is_present: np.ndarray,
    rois: np.ndarray,
    appearances: np.ndarray,
    is_appearance_reliable: np.ndarray,
    track_ids: np.ndarray,
    first_free_id: int,
) -> np.ndarray:
    """Split trajectories where a face jumps, changes appearance, becomes reliable or has a user-provided id.

    The arrays are the fields [P, C, ...] of `WindowObservations`. Returns [N, 3], sorted: each tracklet's first column,
    its trajectory and its exclusive end column.
    """
    spans = np.empty((is_present.size, 3), np.int64)
    span_count = 0
    open_span_indices = np.zeros(len(is_present), np.int64)
    for column in range(is_present.shape[1]):
        previous_column = max(0, column - 1)
        for trajectory_index in range(len(is_present)):
            if not is_present[trajectory_index, column]:
                continue
            similarity = compute_appearance_similarity(
                appearances[trajectory_index, column], appearances[trajectory_index, previous_column]
            )
            has_user_id = (
                0 <= track_ids[trajectory_index, column] < first_free_id
                or 0 <= track_ids[trajectory_index, previous_column] < first_free_id
            )
            becomes_reliable = (
                is_appearance_reliable[trajectory_index, column]
                and not is_appearance_reliable[trajectory_index, previous_column]
            )
            is_continuation = (
                column > 0
                and is_present[trajectory_index, previous_column]
                and not becomes_reliable
                and not has_user_id
                and similarity >= SPLIT_SIMILARITY
                and compute_roi_pair_distance(rois[trajectory_index, column], rois[trajectory_index, previous_column])
                < MAX_STEP_DISTANCE
            )
            if not is_continuation:
                spans[span_count, 0] = column
                spans[span_count, 1] = trajectory_index
                open_span_indices[trajectory_index] = span_count
                span_count += 1
            spans[open_span_indices[trajectory_index], 2] = column + 1
    return spans[:span_count]


@dataclass
class WindowObservations:
    """A window's faces, with a row for each of P trajectories and C columns: the previous frame, then its frames."""

    is_present: np.ndarray  # bool [P, C]: whether the trajectory has a face in the frame
    is_confirmed: np.ndarray  # bool [P, C]: whether the face has enough confidence to start a track
    rois: np.ndarray  # [P, C, 4]
    appearances: np.ndarray  # float32 [P, C, D]
    is_appearance_reliable: np.ndarray  # bool [P, C]: whether the appearance is reliable
    track_ids: np.ndarray  # [P, C]: on input, NO_FACE except in the first column and where the user provides an id
    thumbnails: np.ndarray  # uint8 [C, rows, columns], of the frames
    cell_size_px: complex  # the width (real) and height (imaginary) of a thumbnail's cell


class TrackAssociator:
    """Assigns track ids to the faces of one video, a window at a time.

    At most `max_faces` tracks are active at once. Ids below `first_free_id` are reserved for the user's boxes.
    """

    def __init__(self, max_faces: int | None = None, first_free_id: int = 0) -> None:
        self._max_faces = max_faces or np.inf
        self._first_free_id = first_free_id
        self._free_ids = count(first_free_id)
        self._tracks: dict[int, Tracklet] = {}
        # Tracks that another face has replaced. They are not occluded, so only an appearance match resumes one.
        self._replaced_ids: set[int] = set()
        # The history of the frames, for detecting dissolves.
        self._times_s = np.zeros(0)
        self._thumbnails = np.zeros(0)

    def reset_tracks(self) -> None:
        """Delete all tracks and the history, at a shot boundary. Their ids are not reused."""
        self._tracks.clear()
        self._replaced_ids.clear()
        self._times_s = np.zeros(0)
        self._thumbnails = np.zeros(0)

    def update_tracks(self, times_s: np.ndarray, observations: WindowObservations) -> None:
        """Update the tracks with a window's `observations` at the increasing `times_s` [C].

        The ids are written to `observations.track_ids`. A face stays NO_FACE if it exceeds `max_faces`, or if it is
        unconfirmed and matches no track. Tracks older than MAX_AGE_S are deleted.
        """
        history_slice = slice(_find_history_start(self._times_s, times_s[0]), -1)  # the window repeats the last frame
        if len(self._times_s):
            self._thumbnails = np.concatenate([self._thumbnails[history_slice], observations.thumbnails])
        else:
            self._thumbnails = observations.thumbnails
        self._times_s = np.concatenate([self._times_s[history_slice], times_s])

        rois = observations.rois
        appearances = observations.appearances
        is_reliable = observations.is_appearance_reliable
        id_grid = observations.track_ids
        spans = _find_tracklet_spans(
            observations.is_present, rois, appearances, is_reliable, id_grid, self._first_free_id
        )
        for start_column, span_group in groupby(spans.tolist(), lambda span: span[0]):
            # A grid index selects a tracklet in the arrays [P, C, ...], without column 0, which the tracks contain.
            grid_indices = [
                (trajectory_index, slice(max(1, start_column), end_column))
                for _, trajectory_index, end_column in span_group
                if end_column > 1
            ]
            tracklets = [
                Tracklet(times_s[grid_index[1]], rois[grid_index], appearances[grid_index], is_reliable[grid_index])
                for grid_index in grid_indices
            ]
            track_ids = [int(id_grid[trajectory_index, start_column]) for trajectory_index, _ in grid_indices]
            if start_column > 0:
                is_confirmed = [
                    (observations.is_confirmed[grid_index] | is_reliable[grid_index]).any()
                    for grid_index in grid_indices
                ]
                track_ids = self._assign_ids(tracklets, track_ids, is_confirmed, times_s[start_column - 1], times_s[-1])
            for grid_index, tracklet, track_id in zip(grid_indices, tracklets, track_ids, strict=True):
                id_grid[grid_index] = track_id
                if track_id == NO_FACE:
                    continue
                dissolve = self._extend_track(track_id, tracklet, observations.cell_size_px)
                if dissolve is not None:
                    new_id, new_start_s = dissolve
                    id_grid[grid_index][tracklet.times_s >= new_start_s] = new_id
        self._tracks = {
            track_id: track for track_id, track in self._tracks.items() if times_s[-1] - track.times_s[-1] <= MAX_AGE_S
        }

    def _assign_ids(
        self,
        tracklets: list[Tracklet],
        user_ids: list[int],
        is_confirmed: list[bool],
        previous_time_s: float,
        window_end_s: float,
    ) -> list[int]:
        """Return a track id, or NO_FACE, for each of `tracklets`, which all start in the frame after `previous_time_s`.

        Those whose entry in `user_ids` is NO_FACE are matched to the existing tracks. The unmatched ones that are
        confirmed get new ids, the largest first, up to `max_faces`. A transient tracklet that matches only by motion is
        replaced in `tracklets` by a copy without appearances. `_replaced_ids` is updated. `window_end_s` is the time of
        the window's last frame.
        """
        # The age of a track that continues through this frame is negative.
        ages_s = {track_id: previous_time_s - track.times_s[-1] for track_id, track in self._tracks.items()}
        self._replaced_ids &= ages_s.keys()
        for track_id in self._replaced_ids:
            if ages_s[track_id] >= 0:
                ages_s[track_id] = max(ages_s[track_id], MAX_AGE_S)
        lost_ids = [
            track_id
            for track_id, age_s in ages_s.items()
            if track_id >= self._first_free_id and 0 <= age_s <= MAX_AGE_S
        ]

        # Match the lost tracks to the tracklets without an id.
        candidate_indices = [tracklet_index for tracklet_index, user_id in enumerate(user_ids) if user_id == NO_FACE]
        is_transient = [
            len(tracklet.times_s) <= MAX_TRANSIENT_FRAMES and tracklet.times_s[-1] < window_end_s
            for tracklet in tracklets
        ]
        costs = np.empty((len(lost_ids), len(candidate_indices)))
        for row, track_id in enumerate(lost_ids):
            for column, tracklet_index in enumerate(candidate_indices):
                costs[row, column] = _compute_match_cost(
                    self._tracks[track_id],
                    tracklets[tracklet_index],
                    ages_s[track_id],
                    is_confirmed[tracklet_index],
                    is_transient[tracklet_index],
                )
        matched_ids = list(user_ids)
        for row, column in zip(*match_greedily(costs, 1), strict=True):
            tracklet_index = candidate_indices[column]
            matched_ids[tracklet_index] = lost_ids[row]
            if is_transient[tracklet_index] and costs[row, column] > 0:  # in a wipe, it may partly show another person
                tracklets[tracklet_index] = tracklets[tracklet_index]._replace(
                    appearances=np.zeros_like(tracklets[tracklet_index].appearances),
                    is_appearance_reliable=np.zeros_like(tracklets[tracklet_index].is_appearance_reliable),
                )

        # Mark the tracks that have just ended where another face starts.
        successors = [
            tracklets[tracklet_index]
            for tracklet_index in candidate_indices
            if matched_ids[tracklet_index] in (NO_FACE, *self._replaced_ids) and not is_transient[tracklet_index]
        ]
        for track_id in lost_ids:
            has_just_ended = ages_s[track_id] == 0 and track_id not in matched_ids
            if has_just_ended and _is_replaced(self._tracks[track_id], successors):
                self._replaced_ids.add(track_id)

        # Fill the free slots. An occluded face still counts toward `max_faces`.
        active_ids = {
            track_id for track_id, age_s in ages_s.items() if age_s <= MAX_MOTION_MATCH_AGE_S
        } - self._replaced_ids
        pending_indices = [
            tracklet_index
            for tracklet_index, track_id in enumerate(matched_ids)
            if track_id not in active_ids and (is_confirmed[tracklet_index] or track_id != NO_FACE)
        ]
        pending_rois = np.reshape(
            [tracklets[tracklet_index].rois[0] for tracklet_index in pending_indices], (-1, ROI_COLUMN_COUNT)
        )
        assigned_ids = [track_id if track_id in active_ids else NO_FACE for track_id in matched_ids]
        for pending_position in _select_largest_rois(pending_rois, self._max_faces - len(active_ids)):
            tracklet_index = pending_indices[pending_position]
            assigned_ids[tracklet_index] = (
                next(self._free_ids) if matched_ids[tracklet_index] == NO_FACE else matched_ids[tracklet_index]
            )
        self._replaced_ids -= set(assigned_ids)
        return assigned_ids

    def _extend_track(self, track_id: int, tracklet: Tracklet, cell_size_px: complex) -> tuple[int, float] | None:
        """Append `tracklet` to the track `track_id`, which is created if needed, and split the track at a dissolve.

        Returns the id and start time of the face that the track dissolves into, or None if there is no dissolve.
        `cell_size_px` is the width (real) and height (imaginary) of a thumbnail cell.
        """
        track = self._tracks[track_id].concatenate_history(tracklet) if track_id in self._tracks else tracklet
        self._tracks[track_id] = track
        if track_id < self._first_free_id:
            return None
        reliable_indices = track.is_appearance_reliable.nonzero()[0]
        first_new_index = len(track.times_s) - len(tracklet.times_s)
        thumbnail_indices = self._times_s.searchsorted(track.times_s, "right") - 1
        dissolve = find_dissolve(
            track.times_s,
            track.rois,
            track.appearances,
            reliable_indices,
            first_new_index,
            thumbnail_indices,
            self._thumbnails,
            cell_size_px,
        )
        if dissolve is None:
            return None
        middle_index, end_index = dissolve
        self._tracks[track_id] = Tracklet(*(field_values[:middle_index] for field_values in track))
        self._replaced_ids.add(track_id)
        new_id = next(self._free_ids)
        self._tracks[new_id] = Tracklet(*(field_values[end_index:] for field_values in track))
        return new_id, track.times_s[middle_index]
