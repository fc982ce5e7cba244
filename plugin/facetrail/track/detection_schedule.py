"""Decides where the detector searches for new faces: wherever the image has changed and no known face explains it.

A detection frame is a frame that the detector searches, fully or in tiles. Changes are measured in the thumbnails,
whose pixels are called cells. Element [y, x] of a change mask covers the block of 2 x 2 cells from row y and column x.
"""

from itertools import groupby, pairwise

import numpy as np

from facetrail.core.roi_geometry import ROI_SIDE, ROI_X, ROI_Y
from facetrail.detect.detector import SCALED_MIN_FACE_PX, DetectorInput, build_pyramid
from facetrail.track.status import get_face_mask, is_well_aligned
from facetrail.track.windows import Window
from facetrail_kernels.compilation import jit_cached, jit_internal

# The maximum interval between detection frames. A face that is visible for this long appears in one of them.
MAX_DETECTION_INTERVAL_S = 0.2
# The allowance for containers that round their timestamps.
TIMESTAMP_TOLERANCE_S = 0.002
# The interval between full-frame detections, which retry a missed face even if the image does not change.
FULL_FRAME_INTERVAL_S = 2.0
# The side of a tile, in pixels of the detector's input.
TILE_SIDE_PX = 112
# The border of a tile that only provides context, in the same pixels.
TILE_MARGIN_PX = 10
# A block has changed if its mean absolute difference exceeds this fraction of the thumbnail's standard deviation.
CHANGE_CONTRAST_FRACTION = 0.28
# The lower bound of that threshold, in gray levels.
MIN_CHANGE_THRESHOLD = 3.0
# The upper bound of that threshold, in gray levels.
MAX_CHANGE_THRESHOLD = 13.0
# A known face explains the changes up to this many ROI sides from its center, which includes its hair and ears.
FACE_CHANGE_RADIUS = 0.8
# The number of blocks that must change in a frame before the coarser pyramid levels are searched for a large face.
MIN_LARGE_FACE_BLOCKS = 30


@jit_internal
def _compute_change_mask(thumbnail: np.ndarray, references: np.ndarray, change_mask: np.ndarray) -> None:
    """Set `change_mask` [rows, columns] to 1 where `thumbnail` differs from both `references` [2, rows, columns].

    Other blocks are set to 0. The last row and column of the mask are not written.
    """
    row_count, column_count = thumbnail.shape
    value_sum = np.float32(0)
    squared_sum = np.float32(0)
    for value in thumbnail.ravel():
        value_sum += np.float32(value)
        squared_sum += np.float32(value) ** 2
    contrast = np.sqrt(abs(squared_sum / thumbnail.size - (value_sum / thumbnail.size) ** 2))
    block_threshold = 4 * min(MAX_CHANGE_THRESHOLD, max(MIN_CHANGE_THRESHOLD, CHANGE_CONTRAST_FRACTION * contrast))
    column_sums = np.empty((2, column_count), np.float32)  # over two rows, for each reference
    for y in range(row_count - 1):
        for i in range(2):
            for x in range(column_count):
                top_difference = np.float32(thumbnail[y, x]) - np.float32(references[i, y, x])
                bottom_difference = np.float32(thumbnail[y + 1, x]) - np.float32(references[i, y + 1, x])
                column_sums[i, x] = abs(top_difference) + abs(bottom_difference)
        for x in range(column_count - 1):
            difference = min(column_sums[0, x] + column_sums[0, x + 1], column_sums[1, x] + column_sums[1, x + 1])
            change_mask[y, x] = difference > block_threshold


@jit_internal
def _clear_known_faces(change_mask: np.ndarray, frame_states: np.ndarray, cell_size_px: complex) -> None:
    """Clear `change_mask` [rows, columns] around each well-aligned face among one frame's states [T].

    `cell_size_px` is the width (real) and height (imaginary) of a thumbnail cell.
    """
    row_count, column_count = change_mask.shape
    for state in frame_states:
        if not is_well_aligned(state):
            continue
        x_px, y_px = state.roi[ROI_X], state.roi[ROI_Y]
        radius_px = FACE_CHANGE_RADIUS * state.roi[ROI_SIDE]
        top = max(0, int((y_px - radius_px) / cell_size_px.imag))
        bottom = min(row_count, int((y_px + radius_px) / cell_size_px.imag))
        left = max(0, int((x_px - radius_px) / cell_size_px.real))
        right = min(column_count, int((x_px + radius_px) / cell_size_px.real))
        for y in range(top, bottom):
            for x in range(left, right):
                change_mask[y, x] = 0


@jit_internal
def _find_max_coverage_tile(
    change_mask: np.ndarray, top_row: int, column: int, tile_side_cells: int
) -> tuple[int, int]:
    """Return the left column of the tile that covers the most changed blocks, and the number of those blocks.

    The candidates are the squares of side `tile_side_cells` that have [`top_row`, `column`] in their top row.
    """
    min_left_column = max(0, column - tile_side_cells + 1)
    best_left_column = column
    max_block_count = 0
    block_count = 0  # a sliding sum over the `tile_side_cells` columns that end at `right_column`
    for right_column in range(min_left_column, min(change_mask.shape[1], column + tile_side_cells)):
        for y in range(top_row, min(len(change_mask), top_row + tile_side_cells)):
            block_count += change_mask[y, right_column]
            if right_column - tile_side_cells >= min_left_column:
                block_count -= change_mask[y, right_column - tile_side_cells]
        if right_column >= column and block_count > max_block_count:
            best_left_column = max(0, right_column - tile_side_cells + 1)
            max_block_count = block_count
    return best_left_column, max_block_count


@jit_cached
def _find_changed_tiles(
    thumbnails: np.ndarray,
    frame_indices: np.ndarray,
    references: np.ndarray,
    states: np.ndarray,
    cell_size_px: complex,
    tile_side_cells: int,
    update_reference: bool,
) -> np.ndarray:
    """Return tiles that together cover the unexplained changes in `thumbnails` [F, rows, columns] at `frame_indices`.

    The result is [N, 4]: each tile's frame index, center x and y in frame pixels, and number of changed blocks. A
    tile's side is `tile_side_cells`. `cell_size_px` is the width (real) and height (imaginary) of a thumbnail cell. The
    faces of `states` [T, F + 1] explain the changes around them. With `update_reference`, the covered cells are copied
    into the first of `references` [2, rows, columns] after each frame.
    """
    _, row_count, column_count = thumbnails.shape
    change_mask = np.zeros((row_count, column_count), np.int8)
    max_tiles_per_frame = row_count * column_count // tile_side_cells + row_count
    tiles = np.empty((len(frame_indices) * max_tiles_per_frame, 4))
    tile_count = 0
    for frame_index in frame_indices:
        thumbnail = thumbnails[frame_index]
        _compute_change_mask(thumbnail, references, change_mask)
        _clear_known_faces(change_mask, states[:, frame_index + 1], cell_size_px)
        for top_row in range(row_count):
            for column in range(column_count):
                if not change_mask[top_row, column]:
                    continue
                left_column, block_count = _find_max_coverage_tile(change_mask, top_row, column, tile_side_cells)
                # The tile is centered on the bounding box of the changed blocks that it covers.
                min_x = max_x = column
                max_y = top_row
                for y in range(top_row, min(row_count, top_row + tile_side_cells)):
                    for x in range(left_column, min(column_count, left_column + tile_side_cells)):
                        if not change_mask[y, x]:
                            continue
                        change_mask[y, x] = 0
                        min_x = min(min_x, x)
                        max_x = max(max_x, x)
                        max_y = y
                        if update_reference:
                            for cell_y in range(y, y + 2):
                                for cell_x in range(x, x + 2):
                                    references[0, cell_y, cell_x] = thumbnail[cell_y, cell_x]
                tiles[tile_count, 0] = frame_index
                tiles[tile_count, 1] = ((min_x + max_x) / 2 + 1) * cell_size_px.real
                tiles[tile_count, 2] = ((top_row + max_y) / 2 + 1) * cell_size_px.imag
                tiles[tile_count, 3] = block_count
                tile_count += 1
    return tiles[:tile_count]


def _copy_inputs_to_frame(inputs: list[DetectorInput], frame_index: int) -> list[DetectorInput]:
    """Return detector inputs with the geometry of `inputs`, for the frame at `frame_index`."""
    return [DetectorInput(frame_index, *detector_input[1:]) for detector_input in inputs]


class DetectionScheduler:
    """Chooses the detector's inputs for one shot, window by window."""

    def __init__(self, first_window: Window, min_face_px: float, is_exhaustive: bool) -> None:
        """Prepare to find faces of at least `min_face_px`. With `is_exhaustive`, every frame is searched fully."""
        self._min_face_px = min_face_px
        self._is_exhaustive = is_exhaustive
        self._frame_size_px = first_window.frames.size_px[0].tolist()
        self._pyramid = build_pyramid(0, self._frame_size_px, min_face_px)
        self._tile_scale = min_face_px / SCALED_MIN_FACE_PX  # frame pixels for each pixel of a tile
        cell_size_px = first_window.cell_size_px
        covered_side_px = (TILE_SIDE_PX - 2 * TILE_MARGIN_PX) * self._tile_scale
        self._tile_side_cells = int(covered_side_px / max(cell_size_px.real, cell_size_px.imag)) + 1
        # uint8 [2, rows, columns]: each cell when it was last searched, and at the last full-frame detection.
        self._references = np.stack([first_window.thumbnails[0]] * 2)
        self._window_start_references = self._references.copy()
        self._last_detection_s = -np.inf
        self._last_full_frame_s = -np.inf
        self._detection_frame_indices: list[int] = []  # of the current window

    def schedule_first_frame(self, *quarter_turns: int) -> list[DetectorInput]:
        """Return the pyramid of the shot's first frame, once for each rotation in `quarter_turns` (0 to 3)."""
        return [
            level
            for turns in quarter_turns
            for level in build_pyramid(0, self._frame_size_px, self._min_face_px, turns)
        ]

    def schedule_detection_frames(
        self, window: Window, times_s: list[float], states: np.ndarray
    ) -> tuple[list[DetectorInput], list[DetectorInput]]:
        """Choose the detection frames of `window`. Return the inputs for full frames, and those for changed areas.

        `times_s` [C] and `states` [T, C] start with the frame before the window. The chosen frames, their times and the
        reference thumbnails are stored for later calls.
        """
        full_frame_indices = []
        tiled_frame_indices = []
        self._detection_frame_indices = []
        for frame_index, (previous_time_s, time_s) in enumerate(pairwise(times_s)):
            next_time_s = 2 * time_s - previous_time_s  # extrapolated
            is_last_frame = time_s == times_s[-1]
            if self._last_detection_s == -np.inf:
                pass  # `schedule_first_frame` covers the shot's first frame
            elif self._is_exhaustive or (
                is_last_frame and next_time_s - self._last_full_frame_s > FULL_FRAME_INTERVAL_S
            ):
                full_frame_indices.append(frame_index)
            elif next_time_s - self._last_detection_s > MAX_DETECTION_INTERVAL_S + TIMESTAMP_TOLERANCE_S:
                tiled_frame_indices.append(frame_index)
            else:
                continue
            self._last_detection_s = time_s
            self._detection_frame_indices.append(frame_index)
        self._window_start_references = self._references.copy()
        change_inputs = self._schedule_changes(
            window, tiled_frame_indices, self._references, states, update_reference=True
        )
        if full_frame_indices:
            self._references[:] = window.thumbnails[-1]
            self._last_full_frame_s = times_s[-1]
        full_frame_inputs = []
        for frame_index in full_frame_indices:
            full_frame_inputs += _copy_inputs_to_frame(self._pyramid, frame_index)
        return full_frame_inputs, change_inputs

    def schedule_skipped_frames(self, window: Window, states: np.ndarray) -> list[DetectorInput]:
        """Return inputs for the changed areas between any two detection frames where a face appears or disappears.

        Call it after `schedule_detection_frames`, once `states` [T, C] contains the faces that were detected there.
        """
        face_mask = get_face_mask(states)
        has_presence_change = (
            (face_mask[:, 1:] != face_mask[:, :-1]).any(axis=0).tolist()
        )  # for each frame of the window
        frame_indices: list[int] = []
        for previous_index, next_index in pairwise([-1, *self._detection_frame_indices, len(has_presence_change)]):
            if any(has_presence_change[previous_index + 1 : next_index + 1]):
                frame_indices += range(previous_index + 1, next_index)
        references = self._window_start_references
        return self._schedule_changes(window, frame_indices, references, states, update_reference=False)

    def _schedule_changes(
        self,
        window: Window,
        frame_indices: list[int],
        references: np.ndarray,
        states: np.ndarray,
        update_reference: bool,
    ) -> list[DetectorInput]:
        """Return inputs that cover the unexplained differences from `references` in the frames at `frame_indices`.

        A frame gets its tiles, plus the coarser pyramid levels if the change is large. It gets the full pyramid instead
        if the tiles would have at least as many pixels as the finest level. With `update_reference`, the changed cells
        are copied into the first of `references` [2, rows, columns].
        """
        if not frame_indices:
            return []
        tiles = _find_changed_tiles(
            window.thumbnails,
            np.array(frame_indices),
            references,
            states,
            window.cell_size_px,
            self._tile_side_cells,
            update_reference,
        )
        finest_level, *coarser_levels = self._pyramid
        scale = self._tile_scale
        half_side_px = scale * TILE_SIDE_PX / 2
        inputs = []
        for frame_index, tile_group in groupby(tiles.tolist(), lambda tile: int(tile[0])):
            frame_tiles = list(tile_group)
            if len(frame_tiles) * TILE_SIDE_PX**2 >= finest_level.height * finest_level.width:
                inputs += _copy_inputs_to_frame(self._pyramid, frame_index)
                continue
            changed_block_count = 0
            for _, x_px, y_px, block_count in frame_tiles:
                tile_to_image = (scale, 0, x_px - half_side_px, 0, scale, y_px - half_side_px)
                inputs.append(DetectorInput(frame_index, TILE_SIDE_PX, TILE_SIDE_PX, tile_to_image))
                changed_block_count += block_count
            if changed_block_count >= MIN_LARGE_FACE_BLOCKS:
                inputs += _copy_inputs_to_frame(coarser_levels, frame_index)
        return inputs
