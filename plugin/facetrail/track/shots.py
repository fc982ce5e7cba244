"""Detects shot boundaries in thumbnails: cuts, dissolves, wipes and fades. A flash or a local change is no boundary.

Frames are compared as grids of mean luma, flattened to float32 [G]. A grid's contrast is its standard deviation, and
its change is its mean absolute difference from the previous frame's grid. Both are in gray levels.
"""

from bisect import bisect_right
from itertools import product

import numpy as np

from facetrail.track.correlation import compute_correlation
from facetrail.track.transitions import find_transition
from facetrail_kernels.compilation import jit_cached

SHOT_GRID_SIZE = 20  # the number of cells along each side of a grid
BLANK_CONTRAST = 2.5  # a frame with a lower contrast is blank
MIN_REFERENCE_CONTRAST = 4 * BLANK_CONTRAST  # the lower limit of the contrast that differences are relative to
MIN_CUT_CHANGE = 0.3  # the minimum change at a cut, as a fraction of the contrast
MIN_CELL_CHANGE = 0.12  # a cell has changed if it differs by more than this fraction of the contrast
MIN_CHANGED_FRACTION = 0.55  # the minimum fraction of the cells that change at a cut, black bars excluded
MAX_BLACK_LEVEL = 20  # a constant cell that is no brighter than this belongs to a black bar
MAX_CUT_CORRELATION = 0.85  # with a higher correlation between two frames, only the lighting has changed
MIN_CUT_CHANGE_RATIO = 2.5  # the minimum ratio of a cut's change to the local median, which excludes fast motion
MEDIAN_RADIUS_FRAMES = 3  # the number of frames on each side that the local median includes
MIN_PAN_INTERVAL_S = 0.2  # between frames that are further apart, a camera pan can resemble a cut
MIN_PAN_CORRELATION = 0.7  # with a higher correlation after some shift, two such frames are a pan
MAX_PAN_ROWS = 2  # the maximum vertical shift of a pan, in cells
MAX_PAN_COLUMNS = 4  # the maximum horizontal shift of a pan, in cells
MAX_FLASH_FRAMES = 3  # the maximum frame count of a flash
MAX_FLASH_DURATION_S = 0.13  # the maximum duration of a flash
# A larger backward step of the timestamps is a cut. Some muxers give reordered frames errors of up to this size.
TIMESTAMP_REORDER_TOLERANCE_S = 0.25
HISTORY_FRAMES = 64  # the number of past frames that a transition can extend over


@jit_cached
def _compute_grids(thumbnails: np.ndarray, grids: np.ndarray, changes: np.ndarray, contrasts: np.ndarray) -> None:
    """Fill the last F rows of `grids` [N, G], `changes` [N] and `contrasts` [N] from uint8 `thumbnails` [F, H, W]."""
    thumbnail_count, height, width = thumbnails.shape
    column_sums = np.empty(width, np.int32)
    left_edges = np.empty(SHOT_GRID_SIZE + 1, np.uint32)
    for x in range(SHOT_GRID_SIZE + 1):
        left_edges[x] = x * width // SHOT_GRID_SIZE
    for frame_index in range(len(grids) - thumbnail_count, len(grids)):
        thumbnail = thumbnails[frame_index - len(grids)]
        grid = grids[frame_index]
        for y in range(SHOT_GRID_SIZE):
            top = y * height // SHOT_GRID_SIZE
            bottom = max(top + 1, (y + 1) * height // SHOT_GRID_SIZE)
            for column in range(width):
                column_sums[column] = thumbnail[top, column]
            for row in range(top + 1, bottom):
                for column in range(width):
                    column_sums[column] += thumbnail[row, column]
            for x in range(SHOT_GRID_SIZE):
                cell_sum = column_sums[left_edges[x]]
                cell_width = 1
                while left_edges[x] + cell_width < left_edges[x + 1]:
                    cell_sum += column_sums[left_edges[x] + cell_width]
                    cell_width += 1
                grid[y * SHOT_GRID_SIZE + x] = np.float32(cell_sum) / np.float32((bottom - top) * cell_width)
        previous_grid = grids[max(0, frame_index - 1)]
        level_sum = square_sum = difference_sum = np.float32(0)
        for i in range(SHOT_GRID_SIZE**2):
            level_sum += grid[i]
            square_sum += grid[i] ** 2
            difference_sum += abs(grid[i] - previous_grid[i])
        changes[frame_index] = difference_sum / SHOT_GRID_SIZE**2
        contrasts[frame_index] = np.sqrt(abs(square_sum / SHOT_GRID_SIZE**2 - (level_sum / SHOT_GRID_SIZE**2) ** 2))


def _correlate_grids(first_grid: np.ndarray, second_grid: np.ndarray) -> float:
    """Return the correlation of two grids [D], neither of them blank, in float64 and for any ratio of contrasts."""
    return compute_correlation(first_grid.astype(np.float64), second_grid.astype(np.float64), 0.0)


def has_different_content(grid_before: np.ndarray, grid_after: np.ndarray) -> bool:
    """Return whether most cells differ between `grid_before` [G] and `grid_after` [G], and not just by lighting."""
    differences = np.abs(grid_after - grid_before)
    contrasts = grid_before.std(), grid_after.std()
    reference_contrast = max(*contrasts, MIN_REFERENCE_CONTRAST)
    if differences.mean() < MIN_CUT_CHANGE * reference_contrast:
        return False
    is_content = (np.maximum(grid_before, grid_after) > MAX_BLACK_LEVEL) | (differences > 1)
    if (differences[is_content] > MIN_CELL_CHANGE * reference_contrast).mean() < MIN_CHANGED_FRACTION:
        return False
    return min(contrasts) < BLANK_CONTRAST or _correlate_grids(grid_before, grid_after) < MAX_CUT_CORRELATION


def _crop_to_overlap(grid: np.ndarray, row_shift: int, column_shift: int) -> np.ndarray:
    """Return the cells [D] of `grid` [G] that a second grid overlaps when it is shifted down and to the right."""
    rows = slice(max(0, row_shift), SHOT_GRID_SIZE + min(0, row_shift))
    columns = slice(max(0, column_shift), SHOT_GRID_SIZE + min(0, column_shift))
    return grid.reshape(SHOT_GRID_SIZE, SHOT_GRID_SIZE)[rows, columns].ravel()


def _is_pan(grid_before: np.ndarray, grid_after: np.ndarray) -> bool:
    """Return whether the grid `grid_after` [G] correlates with the grid `grid_before` [G] at some small shift."""
    row_shifts = range(-MAX_PAN_ROWS, MAX_PAN_ROWS + 1)
    column_shifts = range(-MAX_PAN_COLUMNS, MAX_PAN_COLUMNS + 1)
    for row_shift, column_shift in product(row_shifts, column_shifts):
        before_overlap = _crop_to_overlap(grid_before, row_shift, column_shift)
        after_overlap = _crop_to_overlap(grid_after, -row_shift, -column_shift)
        has_contrast = min(before_overlap.std(), after_overlap.std()) > BLANK_CONTRAST
        if has_contrast and _correlate_grids(before_overlap, after_overlap) > MIN_PAN_CORRELATION:
            return True
    return False


def _is_cut_or_flash(grids: np.ndarray, changes: list[float], times_s: list[float], frame_index: int) -> bool:
    """Return whether `grids` [N, G] at `frame_index` differs abruptly from the previous frame, and not by a pan.

    `changes` and `times_s` have an item for each frame.
    """
    local_changes = sorted(changes[max(0, frame_index - MEDIAN_RADIUS_FRAMES) : frame_index + MEDIAN_RADIUS_FRAMES + 1])
    median_change = local_changes[(len(local_changes) - 2) // 2]  # of the other frames, if this one's is the largest
    if changes[frame_index] <= MIN_CUT_CHANGE_RATIO * median_change or not has_different_content(
        grids[frame_index - 1], grids[frame_index]
    ):
        return False
    if times_s[frame_index] - times_s[frame_index - 1] > MIN_PAN_INTERVAL_S:
        return not _is_pan(grids[frame_index - 1], grids[frame_index])
    return True


def _find_cuts(
    grids: np.ndarray,
    changes: list[float],
    contrasts: list[float],
    times_s: list[float],
    first_new_index: int,
    is_end_of_video: bool,
) -> tuple[list[int], int]:
    """Find the cuts and fade-ins from `first_new_index` on. `grids` [N, G] and the lists have an item for each frame.

    Returns the indices of the frames that start a shot, and the index of the first undecided frame, or N if there is
    none. A frame is undecided if later frames, which are not in `grids` yet, may show it to be a flash. The frame at
    `first_new_index` is never undecided, so that every call makes progress, and neither is any frame if
    `is_end_of_video`: such a frame counts as a cut. A backward step of `times_s` by more than
    TIMESTAMP_REORDER_TOLERANCE_S is a cut too.
    """
    cut_indices = []
    flash_end_index = 0
    frame_count = len(grids)
    for frame_index in range(max(1, first_new_index), frame_count):
        if (
            times_s[frame_index] < times_s[frame_index - 1] - TIMESTAMP_REORDER_TOLERANCE_S
        ):  # as in concatenated recordings
            cut_indices.append(frame_index)
            continue
        if frame_index <= flash_end_index:
            continue
        was_blank = contrasts[frame_index - 1] < BLANK_CONTRAST
        if (
            was_blank and contrasts[frame_index] >= BLANK_CONTRAST
        ):  # a fade is one boundary, where the second shot appears
            cut_indices.append(frame_index)
            continue
        is_large_change = changes[frame_index] > MIN_CUT_CHANGE * max(contrasts[frame_index - 1], BLANK_CONTRAST)
        if not is_large_change or not _is_cut_or_flash(grids, changes, times_s, frame_index):
            continue

        # It is a flash if one of the next frames restores the previous image.
        next_indices = range(frame_index + 1, frame_count)
        lookahead_indices = [
            i for i in next_indices[:MAX_FLASH_FRAMES] if times_s[i] - times_s[frame_index] < MAX_FLASH_DURATION_S
        ]
        max_restored_difference = changes[frame_index] / MIN_CUT_CHANGE_RATIO
        restored_indices = [
            i for i in lookahead_indices if np.abs(grids[i] - grids[frame_index - 1]).mean() < max_restored_difference
        ]
        needs_more_frames = len(next_indices) < MAX_FLASH_FRAMES and len(lookahead_indices) == len(next_indices)
        if restored_indices:
            flash_end_index = restored_indices[0]
        elif needs_more_frames and frame_index > first_new_index and not is_end_of_video:
            return cut_indices, frame_index
        else:
            cut_indices.append(frame_index)
    return cut_indices, frame_count


def _extend_array(array: np.ndarray, row_count: int) -> np.ndarray:
    """Return a copy of `array` with `row_count` uninitialized rows appended."""
    extended = np.empty((len(array) + row_count, *array.shape[1:]), array.dtype)
    extended[: len(array)] = array
    return extended


class ShotDetector:
    """Assigns shot indices, from 0, to the frames of one video, which it receives in consecutive batches."""

    def __init__(self) -> None:
        # The history: an item for each of the last decided frames.
        self._grids = np.zeros((0, SHOT_GRID_SIZE**2), np.float32)
        self._changes = np.zeros(0)
        self._contrasts = np.zeros(0)
        self._times_s: list[float] = []
        self._min_transition_index = 0  # the index in the history before which no transition can begin
        self._shot_index = 0  # of the last decided frame

    def assign_shots(self, thumbnails: np.ndarray, new_times_s: list[float], is_end_of_video: bool) -> list[int]:
        """Return the shot indices of the leading frames of a batch, given its uint8 `thumbnails` [F, H, W] and times.

        The result is shorter than F, but never empty, if the last frames may be a flash. The caller must pass those
        again at the start of the next batch. `new_times_s` has F items, and `is_end_of_video` means that no batch
        follows, so that all F frames are decided.
        """
        first_new_index = len(self._times_s)
        times_s = self._times_s + new_times_s
        grids = _extend_array(self._grids, len(thumbnails))
        changes = _extend_array(self._changes, len(thumbnails))
        contrasts = _extend_array(self._contrasts, len(thumbnails))
        _compute_grids(thumbnails, grids, changes, contrasts)

        cut_indices, end_index = _find_cuts(
            grids, changes.tolist(), contrasts.tolist(), times_s, first_new_index, is_end_of_video
        )
        transition_indices = self._find_transitions(grids, np.array(times_s), first_new_index, cut_indices, end_index)
        boundary_indices = sorted({*cut_indices, *transition_indices})
        shot_indices = [
            self._shot_index + bisect_right(boundary_indices, frame_index)
            for frame_index in range(first_new_index, end_index)
        ]

        history_slice = slice(max(0, end_index - HISTORY_FRAMES), end_index)
        self._grids = grids[history_slice]
        self._changes = changes[history_slice]
        self._contrasts = contrasts[history_slice]
        self._times_s = times_s[history_slice]
        self._min_transition_index = max(0, self._min_transition_index - history_slice.start)
        self._shot_index = shot_indices[-1]
        return shot_indices

    def _find_transitions(
        self, grids: np.ndarray, times_s: np.ndarray, first_new_index: int, cut_indices: list[int], end_index: int
    ) -> list[int]:
        """Return the indices in `grids` [N, G] at which a dissolve or wipe starts a shot, at most one between two cuts.

        Searches up to `end_index`, and advances `_min_transition_index` past the cuts and the transitions.
        """
        transition_indices = []
        for segment_end in [*cut_indices, end_index]:
            segment_start = min(self._min_transition_index, segment_end)
            transition = find_transition(
                grids[segment_start:segment_end], times_s[segment_start:segment_end], first_new_index - segment_start
            )
            if transition is not None:
                middle_offset, end_offset = transition
                transition_indices.append(max(segment_start + middle_offset, first_new_index))
                # The transition may be only half complete when it is detected.
                self._min_transition_index = segment_start + 2 * end_offset - middle_offset
            if segment_end != end_index:
                self._min_transition_index = segment_end
        return transition_indices
