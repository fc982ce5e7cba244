"""Which frames and areas the detector gets, for synthetic thumbnails."""

import numpy as np
import pytest

from facetrail.detect.detector import build_pyramid
from facetrail.track.detection_schedule import TILE_SIDE_PX, DetectionScheduler
from facetrail.track.windows import Window
from facetrail.video.yuv import convert_rgb_to_yuv, make_frame_batch
from support.trajectories import add_detection, make_roi, make_states

FRAME_SIZE_PX = 1280, 720
MIN_FACE_PX = 32
FRAME_COUNT = 25  # one second
THUMBNAIL_SHAPE = 45, 80  # in cells of 16 px
PATCH_CELLS = np.s_[20:22, 30:32]
PATCH_CENTER_PX = 496, 336


def make_window(window_index=0):
    """Return one second of a static, uniform shot, starting at `window_index` seconds."""
    frame_numbers = list(range(FRAME_COUNT * window_index, FRAME_COUNT * (window_index + 1)))
    times_s = [frame_number / FRAME_COUNT for frame_number in frame_numbers]
    frames = make_frame_batch([convert_rgb_to_yuv(np.zeros((*FRAME_SIZE_PX[::-1], 3), np.uint8))] * FRAME_COUNT)
    thumbnails = np.full((FRAME_COUNT, *THUMBNAIL_SHAPE), 100, np.uint8)
    return Window(0, frame_numbers, times_s, frames, thumbnails, 16 + 16j)


def schedule_window(scheduler, window, states=None):
    """Return the full-frame inputs and the change inputs of `window`. By default no face is known."""
    if states is None:
        states = make_states(0, 1 + FRAME_COUNT)
    times_s = [window.times_s[0] - 1 / FRAME_COUNT, *window.times_s]
    return scheduler.schedule_detection_frames(window, times_s, states)


def list_frame_indices(inputs):
    """Return the distinct frame indices of the detector's `inputs`, sorted."""
    return sorted({detector_input.frame_index for detector_input in inputs})


@pytest.fixture
def window():
    return make_window()


@pytest.fixture
def scheduler():
    return DetectionScheduler(make_window(), MIN_FACE_PX, is_exhaustive=False)


def test_a_static_shot_gets_no_tiles_and_a_full_frame_every_two_seconds(scheduler):
    full_frame_numbers = []
    for window_index in range(5):
        window = make_window(window_index)
        full_frame_inputs, change_inputs = schedule_window(scheduler, window)
        assert change_inputs == []
        full_frame_numbers += [
            window.frame_numbers[frame_index] for frame_index in list_frame_indices(full_frame_inputs)
        ]
    assert full_frame_numbers == [24, 74, 124]


def test_an_exhaustive_schedule_searches_every_frame_after_the_first(window):
    full_frame_inputs, _ = schedule_window(DetectionScheduler(window, MIN_FACE_PX, is_exhaustive=True), window)
    expected_inputs = [
        pyramid_level
        for frame_index in range(1, FRAME_COUNT)
        for pyramid_level in build_pyramid(frame_index, FRAME_SIZE_PX, MIN_FACE_PX)
    ]
    assert full_frame_inputs == expected_inputs


def test_a_small_change_gets_one_centered_tile_in_the_next_detection_frame_only(scheduler, window):
    window.thumbnails[7:, *PATCH_CELLS] = 200
    _, [tile] = schedule_window(scheduler, window)
    assert (tile.frame_index, tile.height, tile.width) == (10, TILE_SIDE_PX, TILE_SIDE_PX)
    tile_center_px = np.reshape(tile.input_to_image, (2, 3)) @ [TILE_SIDE_PX / 2, TILE_SIDE_PX / 2, 1]
    assert tile_center_px == pytest.approx(PATCH_CENTER_PX)


def test_a_large_change_adds_the_coarser_pyramid_levels(scheduler, window):
    window.thumbnails[7:, 20:28, 30:38] = 200
    _, [tile, *pyramid_levels] = schedule_window(scheduler, window)
    assert tile.width == TILE_SIDE_PX
    assert pyramid_levels == build_pyramid(10, FRAME_SIZE_PX, MIN_FACE_PX)[1:]


def test_a_change_of_the_entire_frame_gets_the_pyramid_instead_of_tiles(scheduler, window):
    window.thumbnails[7:] = 200
    _, change_inputs = schedule_window(scheduler, window)
    assert change_inputs == build_pyramid(10, FRAME_SIZE_PX, MIN_FACE_PX)


@pytest.mark.parametrize(("is_low_quality", "expected_frame_indices"), [(False, []), (True, [10])])
def test_only_a_well_aligned_face_explains_a_change(scheduler, window, is_low_quality, expected_frame_indices):
    window.thumbnails[8:13, *PATCH_CELLS] = 200
    states = make_states(1, 1 + FRAME_COUNT)
    add_detection(states, 1 + 10, make_roi(*PATCH_CENTER_PX), is_low_quality=is_low_quality)
    _, change_inputs = schedule_window(scheduler, window, states)
    assert list_frame_indices(change_inputs) == expected_frame_indices


def test_skipped_frames_are_searched_only_in_the_interval_where_a_face_appears(scheduler, window):
    window.thumbnails[2:, *PATCH_CELLS] = 200
    states = make_states(2, 1 + FRAME_COUNT)
    schedule_window(scheduler, window, states)
    assert scheduler.schedule_skipped_frames(window, states) == []
    for frame_index in range(8, FRAME_COUNT):
        add_detection(states, 1 + frame_index, make_roi(1000, 200), trajectory_count=1)
    assert list_frame_indices(scheduler.schedule_skipped_frames(window, states)) == [6, 7, 8, 9]
