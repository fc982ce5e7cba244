"""Shot detection, on synthetic thumbnails."""

import cv2
import numpy as np
import pytest

from facetrail.track.shots import HISTORY_FRAMES, MAX_FLASH_FRAMES, SHOT_GRID_SIZE, ShotDetector, has_different_content

HEIGHT = 2 * SHOT_GRID_SIZE
WIDTH = 4 * SHOT_GRID_SIZE


def make_texture(seed, width=WIDTH):
    """Return a smooth random image [HEIGHT, width] with a mean of about 128 and a standard deviation of 40."""
    noise = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=(HEIGHT, width)), (0, 0), 1.5)
    return 128 + 40 * noise / noise.std()


FIRST_SCENE = make_texture(0)
SECOND_SCENE = make_texture(1)
BLACK_IMAGE = np.zeros((HEIGHT, WIDTH))
WHITE_IMAGE = np.full((HEIGHT, WIDTH), 255.0)


def detect_boundaries(images, batch_size=32, rate_hz=25, times_s=None):
    """Pass `images` to a ShotDetector, `batch_size` new ones at a time. Return the indices that start a new shot."""
    thumbnails = np.clip(images, 0, 255).astype(np.uint8)
    if times_s is None:
        times_s = [frame_index / rate_hz for frame_index in range(len(images))]
    detector = ShotDetector()
    shots = []
    end_index = 0
    while len(shots) < len(images):
        end_index += batch_size
        batch = slice(len(shots), end_index)
        shots += detector.assign_shots(thumbnails[batch], times_s[batch], end_index >= len(images))
    assert shots[0] == 0
    assert set(np.diff(shots)) <= {0, 1}
    return (1 + np.flatnonzero(np.diff(shots))).tolist()


def make_dissolve(old_image, new_image, frame_count):
    """Return `frame_count` images that blend linearly from `old_image` to `new_image`."""
    return [old_image + weight * (new_image - old_image) for weight in np.linspace(0, 1, frame_count)]


def make_wipe(old_image, new_image, frame_count):
    """Return `frame_count` images in which `new_image` replaces `old_image` from the left."""
    return [
        np.where(np.arange(WIDTH) < edge_x_px, new_image, old_image) for edge_x_px in np.linspace(0, WIDTH, frame_count)
    ]


@pytest.mark.parametrize("batch_size", [7, 32])
@pytest.mark.parametrize("cut_index", [10, 31, 32, 33, HISTORY_FRAMES + 20])
def test_a_cut_is_found_at_its_exact_frame_at_any_offset_in_a_batch(cut_index, batch_size):
    assert detect_boundaries([FIRST_SCENE] * cut_index + [SECOND_SCENE] * 10, batch_size) == [cut_index]


def test_a_cut_in_the_last_frame_is_found():
    assert detect_boundaries([FIRST_SCENE] * 10 + [SECOND_SCENE]) == [10]


def test_a_cut_between_black_bars_is_found():
    is_bar = np.abs(np.arange(WIDTH) - (WIDTH - 1) / 2) > WIDTH / 4
    old_image, new_image = (np.where(is_bar, 0, 128 + 3 * (scene - 128)) for scene in (FIRST_SCENE, SECOND_SCENE))
    assert detect_boundaries([old_image] * 10 + [new_image] * 10) == [10]


@pytest.mark.parametrize("flash_length", range(1, MAX_FLASH_FRAMES + 1))
@pytest.mark.parametrize("flash_index", [10, 30, 31, 32])
def test_a_flash_is_no_boundary_even_across_two_batches(flash_index, flash_length):
    assert detect_boundaries([FIRST_SCENE] * flash_index + [WHITE_IMAGE] * flash_length + [FIRST_SCENE] * 10) == []


def test_an_insert_that_is_longer_than_a_flash_is_a_shot():
    insert_length = MAX_FLASH_FRAMES + 1
    images = [FIRST_SCENE] * 10 + [SECOND_SCENE] * insert_length + [FIRST_SCENE] * 10
    assert detect_boundaries(images) == [10, 10 + insert_length]


def test_a_possible_flash_at_the_end_of_a_batch_stays_undecided():
    thumbnails = np.clip([FIRST_SCENE] * 5 + [WHITE_IMAGE], 0, 255).astype(np.uint8)
    assert ShotDetector().assign_shots(thumbnails, [frame_index / 25 for frame_index in range(6)], False) == [0] * 5


def test_a_change_of_lighting_is_no_boundary():
    assert detect_boundaries([FIRST_SCENE] * 10 + [0.5 * FIRST_SCENE] * 10) == []


def test_a_change_in_a_third_of_the_image_is_no_boundary():
    changed_scene = np.where(np.arange(WIDTH) < WIDTH // 3, 255 - FIRST_SCENE, FIRST_SCENE)
    assert detect_boundaries([FIRST_SCENE] * 10 + [changed_scene] * 10) == []


def test_fast_continuous_motion_is_no_boundary():
    panorama = make_texture(2, 4 * WIDTH)
    assert detect_boundaries([panorama[:, left_px : left_px + WIDTH] for left_px in range(0, 3 * WIDTH, 8)]) == []


@pytest.mark.parametrize(("shift_cells", "rate_hz", "expected"), [(3, 1, []), (-3, 1, []), (6, 1, [5]), (3, 25, [5])])
def test_a_small_shift_is_a_pan_only_between_sparse_frames(shift_cells, rate_hz, expected):
    shifted_scene = np.roll(FIRST_SCENE, shift_cells * WIDTH // SHOT_GRID_SIZE, axis=1)
    assert detect_boundaries([FIRST_SCENE] * 5 + [shifted_scene] * 5, rate_hz=rate_hz) == expected


@pytest.mark.parametrize("make_transition", [make_dissolve, make_wipe])
@pytest.mark.parametrize("batch_size", [7, 32])
def test_a_gradual_transition_is_one_boundary(make_transition, batch_size):
    images = [FIRST_SCENE] * 20 + make_transition(FIRST_SCENE, SECOND_SCENE, 20) + [SECOND_SCENE] * 30
    [boundary] = detect_boundaries(images, batch_size)
    assert 20 < boundary < 40


def test_a_fade_through_black_is_one_boundary_where_the_second_shot_appears():
    fade_out = make_dissolve(FIRST_SCENE, BLACK_IMAGE, 10)
    fade_in = make_dissolve(BLACK_IMAGE, SECOND_SCENE, 10)
    assert detect_boundaries([FIRST_SCENE] * 10 + fade_out + fade_in + [SECOND_SCENE] * 10) == [21]


@pytest.mark.parametrize(("backward_step_s", "expected"), [(0.1, []), (1, [3])])
def test_only_a_large_backward_step_of_the_timestamps_is_a_boundary(backward_step_s, expected):
    times_s = [5.0, 5.04, 5.08] + [5.08 - backward_step_s + 0.04 * frame_index for frame_index in range(3)]
    assert detect_boundaries([FIRST_SCENE] * 6, times_s=times_s) == expected


@pytest.mark.parametrize(
    ("image", "expected"),
    [(FIRST_SCENE, False), (0.2 * FIRST_SCENE, False), (0.2 * SECOND_SCENE, True), (BLACK_IMAGE, True)],
    ids=["identical", "dimmed", "another dimmed scene", "blank"],
)
def test_grids_are_compared_by_content_and_not_by_brightness(image, expected):
    old_image, new_image = (
        cv2.resize(source, (SHOT_GRID_SIZE, SHOT_GRID_SIZE), interpolation=cv2.INTER_AREA).astype(np.float32).ravel()
        for source in (FIRST_SCENE, image)
    )
    assert has_different_content(old_image, new_image) == expected
    assert has_different_content(new_image, old_image) == expected
