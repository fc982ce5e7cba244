"""Dividing a long video into segments, which depend on the video alone, and stitching their rows together.

A segment's tracker starts `OVERLAP_S` early. Frame indices, shot indices and face ids are matched in that overlap.
"""

import math
from collections import deque
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from facetrail.core.matching import match_greedily
from facetrail.core.options import Options
from facetrail.core.types import NO_FACE, Rows, Segment
from facetrail.track.association import MAX_AGE_S
from facetrail.video.timeline import Timeline

# The nominal duration of a segment, which limits the work that a killed run loses.
SEGMENT_S = 90.0
# Exceeds the maximum age of a lost track, so both segments have seen any face that may still reappear with its id.
OVERLAP_S = MAX_AGE_S + 1
# Limits the difference between two segments' boxes of one face, as a fraction of the longer side of the box.
MAX_BOX_DISTANCE_NORMALIZED = 0.25
# Opening and seeking for a segment costs about as much as processing a few frames, so each has at least this many. The
# shortest segment, of 45 s, has them from 0.7 frames a second.
MIN_SEGMENT_FRAMES = 32
# The same where the index lists only keyframes: 45 s have this many at x264's default interval of about 10 s.
MIN_SEGMENT_KEYFRAMES = 4


class SegmentMismatchError(Exception):
    """A segment does not continue where the previous one ended."""


def plan_segments(
    indexed_duration_s: float | None, options: Options, has_boxes: bool, timeline: Timeline
) -> list[Segment]:
    """Return the video's segments: it is divided at the multiples of SEGMENT_S that have enough frames on both sides.

    No segment is shorter than half of SEGMENT_S. `options.every` and boxes refer to frame indices, which a segment
    does not know, so they give a single segment. So does a file with no `indexed_duration_s`.
    """
    if not indexed_duration_s or has_boxes or options.every > 1:
        return [Segment()]
    end_s = options.end_s or math.inf
    first_multiple = math.ceil((options.start_s or 0) / SEGMENT_S + 0.5)
    last_multiple = math.floor(min(indexed_duration_s, end_s) / SEGMENT_S - 0.5)
    if last_multiple < first_multiple:
        return [Segment()]
    times_s, are_keyframes = timeline.read_index()
    min_frame_count = MIN_SEGMENT_KEYFRAMES if are_keyframes else MIN_SEGMENT_FRAMES
    multiples = _select_boundary_multiples(times_s, options, first_multiple, last_multiple, min_frame_count)
    if len(multiples) <= last_multiple - first_multiple:  # either the video is sparse, or only its index is
        times_s = timeline.scan_packets(end_s)
        multiples = _select_boundary_multiples(times_s, options, first_multiple, last_multiple, MIN_SEGMENT_FRAMES)
    boundaries_s = [-math.inf, *(multiple * SEGMENT_S for multiple in multiples), math.inf]
    return [Segment(*bounds_s) for bounds_s in pairwise(boundaries_s)]


def _select_boundary_multiples(
    times_s: np.ndarray, options: Options, first_multiple: int, last_multiple: int, min_frame_count: int
) -> list[int]:
    """Return the integers k, from `first_multiple` to `last_multiple`, for which k * SEGMENT_S is a segment boundary.

    Each segment gets at least `min_frame_count` of the `times_s` [frames] from `options.start_s` to `options.end_s`.
    """
    times_s = times_s[(times_s >= (options.start_s or 0)) & (times_s < (options.end_s or math.inf))]
    interval_indices = np.clip(times_s // SEGMENT_S, first_multiple - 1, last_multiple)
    multiples = []
    segment_frame_count = 0
    remaining_frame_count = len(times_s)
    for interval_index, frame_count in zip(*np.unique(interval_indices, return_counts=True), strict=True):
        if min(segment_frame_count, remaining_frame_count) >= min_frame_count:
            multiples.append(int(interval_index))
            segment_frame_count = 0
        segment_frame_count += frame_count
        remaining_frame_count -= frame_count
    return multiples


def _match_rows(previous_rows: Rows, segment_rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Pair the rows that show the same face in the same frame, by the distance of their boxes.

    Return the pairs' indices [pairs] into `previous_rows` and into `segment_rows`, in frame order.
    """
    previous_boxes_px = previous_rows.box_px
    segment_boxes_px = segment_rows.box_px
    index_pairs = [np.zeros((2, 0), int)]
    for frame_index in np.intersect1d(previous_rows.frame, segment_rows.frame):
        previous_indices = np.flatnonzero(previous_rows.frame == frame_index)
        segment_indices = np.flatnonzero(segment_rows.frame == frame_index)
        distances_px = np.abs(previous_boxes_px[previous_indices, None] - segment_boxes_px[segment_indices]).max(2)
        longer_sides_px = segment_boxes_px[segment_indices, 2:].max(1)
        previous_matches, segment_matches = match_greedily(distances_px / longer_sides_px, MAX_BOX_DISTANCE_NORMALIZED)
        index_pairs.append(np.array([previous_indices[previous_matches], segment_indices[segment_matches]]))
    previous_indices, segment_indices = np.hstack(index_pairs)
    return previous_indices, segment_indices


def _count_faces_in_frame(rows: Rows, frame_index: int) -> int:
    """Return the number of `rows` that have a face in the frame `frame_index`."""
    return int(((rows.frame == frame_index) & (rows.face_id != NO_FACE)).sum())


def _append_to_overlap(batches: deque[Rows], rows: Rows) -> None:
    """Append `rows` to `batches`, and drop the leading batches that do not end within OVERLAP_S before `rows`."""
    batches.append(rows)
    while len(batches) > 1 and not 0 <= rows.time_s[0] - batches[0].time_s[-1] <= OVERLAP_S:
        batches.popleft()


class SegmentStitcher:
    """Receives each segment's rows in order, and passes them to `emit` with the video's indices and face ids."""

    def __init__(self, options: Options, emit: Callable[[Rows], None]) -> None:
        """Start before the first segment. `emit` receives the renumbered rows.

        Face ids are remapped only if `options.track`. With `options.max_faces`, consecutive segments must have selected
        the same faces in their boundary frame.
        """
        self._options = options
        self._emit = emit
        self._recent_emitted_batches = deque[Rows]()  # the last OVERLAP_S of the emitted rows
        self._next_face_id = 0
        # The state of the current segment:
        self.is_aligned = True  # whether the offsets are known, so that its rows are emitted
        self._start_s = -math.inf
        self._allows_mismatch = False
        self._overlap_batches = deque[Rows]()  # buffers the segment's rows until it is aligned
        self._frame_offset = 0
        self._shot_offset = 0
        self._global_id_by_local_id = {NO_FACE: NO_FACE}  # maps the segment's face ids to the video's

    def begin_segment(self, segment: Segment, allows_mismatch: bool = False) -> None:
        """Expect the rows of `segment` next. With `allows_mismatch`, they never raise SegmentMismatchError."""
        self.is_aligned = not self._recent_emitted_batches
        self._start_s = segment.start_s
        self._allows_mismatch = allows_mismatch
        self._overlap_batches.clear()
        self._frame_offset = 0
        self._shot_offset = 0
        self._global_id_by_local_id = {NO_FACE: NO_FACE}

    def add_rows(self, rows: Rows) -> None:
        """Renumber and emit the next `rows` of the current segment, except those in the overlap.

        Raises SegmentMismatchError, before any row of the segment is emitted, if it does not continue the emitted rows.
        """
        if not self.is_aligned:
            _append_to_overlap(self._overlap_batches, rows)
            if rows.time_s.max() < self._start_s:
                return
            rows = self._align_segment(Rows.join(self._overlap_batches))
            self.is_aligned = True
        if not len(rows.frame):
            return
        rows = rows._replace(frame=rows.frame + self._frame_offset, shot=rows.shot + np.int32(self._shot_offset))
        if self._options.track:
            rows = self._map_face_ids(rows)
        _append_to_overlap(self._recent_emitted_batches, rows)
        self._emit(rows)

    def _map_face_ids(self, rows: Rows) -> Rows:
        """Return `rows` with the video's face ids, sorted by frame and id. An unmatched face gets the next free id."""
        local_face_ids = rows.face_id.tolist()
        for local_face_id in sorted(set(local_face_ids) - self._global_id_by_local_id.keys()):
            self._global_id_by_local_id[local_face_id] = self._next_face_id
            self._next_face_id += 1
        rows = rows._replace(
            face_id=np.array([self._global_id_by_local_id[local_face_id] for local_face_id in local_face_ids], np.int32)
        )
        return rows.take(np.lexsort((rows.face_id, rows.frame)))

    def _align_segment(self, segment_rows: Rows) -> Rows:
        """Set the offsets and the id mapping from the overlap, and return the `segment_rows` after the boundary frame.

        The boundary frame is the first at or after the segment's start, and must be the last one that was emitted.
        Otherwise SegmentMismatchError is raised, unless `begin_segment` was called with `allows_mismatch`.
        """
        previous_rows = Rows.join(self._recent_emitted_batches)
        last_frame_index = previous_rows.frame[-1]
        boundary_row_index = int(np.argmax(segment_rows.time_s >= self._start_s))
        self._frame_offset = last_frame_index - segment_rows.frame[boundary_row_index]
        self._shot_offset = previous_rows.shot[-1] - segment_rows.shot[boundary_row_index]
        shifted_rows = segment_rows._replace(frame=segment_rows.frame + self._frame_offset)
        previous_indices, segment_indices = _match_rows(previous_rows, shifted_rows)
        is_continuous = segment_rows.time_s[boundary_row_index] == previous_rows.time_s[-1]
        if is_continuous and self._options.max_faces:  # both segments must also have selected the same faces
            compared_rows = previous_rows, shifted_rows, previous_rows.take(previous_indices)
            is_continuous = len({_count_faces_in_frame(rows, last_frame_index) for rows in compared_rows}) == 1
        if not (is_continuous or self._allows_mismatch):
            raise SegmentMismatchError
        # In reverse order, so that the latest match of a face takes precedence.
        global_face_ids = previous_rows.face_id[previous_indices[::-1]].tolist()
        local_face_ids = segment_rows.face_id[segment_indices[::-1]].tolist()
        for global_face_id, local_face_id in zip(global_face_ids, local_face_ids, strict=True):
            if global_face_id not in self._global_id_by_local_id.values():
                self._global_id_by_local_id.setdefault(local_face_id, global_face_id)
        return segment_rows.take(segment_rows.frame > segment_rows.frame[boundary_row_index])
