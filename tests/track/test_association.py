"""Track ids in synthetic scenes, where a face is a position on the x axis and an appearance is a random vector.

A position function maps a frame index to the x coordinate of one person's face, or to None while it is absent.
"""

from itertools import batched
from typing import NamedTuple

import numpy as np
import pytest

from facetrail.core.roi_geometry import ROI_COLUMN_COUNT, ROI_ROLL
from facetrail.core.types import NO_FACE
from facetrail.track import trajectories
from facetrail.track.association import TrackAssociator, WindowObservations, assign_untracked_ids

SIDE_PX = 100
APPEARANCE_SIZE = 400
# Nearly orthogonal, and nearly of unit length.
APPEARANCES = np.random.default_rng(0).normal(0, APPEARANCE_SIZE**-0.5, (999, APPEARANCE_SIZE)).astype(np.float32)


class SyntheticFace(NamedTuple):
    """One person's face in one frame."""

    frame: int
    person_index: int
    x: float


def get_distinct_appearance(person_index, frame):
    """Return the person's own appearance, with a little noise."""
    return APPEARANCES[person_index] + 0.1 * APPEARANCES[10 + frame % 900]


def get_ambiguous_appearance(person_index, frame):
    """Return an appearance whose similarity to any other, of any person, is about 0.5."""
    return APPEARANCES[-1] + APPEARANCES[(frame * 7 + person_index) % 900]


def make_observations(faces, frames, get_appearance):
    """Return the observations of `faces` in the range `frames`, and each face's (rows, columns) index in them.

    Without `get_appearance`, all appearances are ambiguous and unreliable.
    """
    rois = np.array([[face.x, 0, SIDE_PX, 0] for face in faces], float).reshape(-1, ROI_COLUMN_COUNT)
    columns = np.array([frames.index(face.frame) for face in faces], int)
    states = np.zeros((len(faces) + 1, len(frames)), trajectories.TRACK_STATE)
    rows = trajectories.assign_detections(states, columns, rois, np.zeros(len(faces), bool), 0)
    appearances = np.zeros((*states.shape, APPEARANCE_SIZE), np.float32)
    for row, column, face in zip(rows, columns, faces, strict=True):
        appearances[row, column] = (get_appearance or get_ambiguous_appearance)(face.person_index, face.frame)
        appearances[row, column] /= np.linalg.norm(appearances[row, column])
    is_present = states["is_present"].copy()
    is_reliable = is_present if get_appearance else np.zeros_like(is_present)
    track_ids = np.full(states.shape, NO_FACE, np.int32)
    thumbnails = np.zeros((len(frames), 4, 4), np.uint8)
    observations = WindowObservations(
        is_present, is_present, states["roi"].copy(), appearances, is_reliable, track_ids, thumbnails, 16 + 16j
    )
    return observations, (rows, columns)


def compute_tracks(position_functions, frame_count, window_length=10, max_faces=None, get_appearance=None, rate_hz=25):
    """Associate the faces of `position_functions` window by window. Return the tracks as {frame: x}, sorted by id."""
    associator = TrackAssociator(max_faces)
    tracks = {}
    previous_ids = {}  # of the faces in the previous window's last frame
    for window_frames in batched(range(frame_count), window_length, strict=False):
        new_faces = [
            SyntheticFace(frame, person_index, get_position_px(frame))
            for frame in window_frames
            for person_index, get_position_px in enumerate(position_functions)
            if get_position_px(frame) is not None
        ]
        frames = range(window_frames[0] - 1, window_frames[-1] + 1)
        observations, (rows, columns) = make_observations([*previous_ids, *new_faces], frames, get_appearance)
        observations.track_ids[rows[: len(previous_ids)], 0] = list(previous_ids.values())
        associator.update_tracks(np.array(frames) / rate_hz, observations)

        new_ids = observations.track_ids[rows, columns][len(previous_ids) :]
        previous_ids = {}
        for face, track_id in zip(new_faces, new_ids, strict=True):
            if track_id == NO_FACE:
                continue
            track = tracks.setdefault(track_id, {})
            assert face.frame not in track
            track[face.frame] = face.x
            if face.frame == frames[-1]:
                previous_ids[face] = track_id
    return [tracks[track_id] for track_id in sorted(tracks)]


def compute_expected_tracks(position_functions, frame_count):
    """Return the ground-truth track of each of `position_functions`, as {frame: x}."""
    return [
        {frame: get_position_px(frame) for frame in range(frame_count) if get_position_px(frame) is not None}
        for get_position_px in position_functions
    ]


@pytest.mark.parametrize(
    ("gap_frames", "get_appearance", "expected_track_count"),
    [(1, None, 1), (25, None, 1), (40, None, 2), (40, get_distinct_appearance, 1), (55, get_distinct_appearance, 2)],
)
def test_an_id_persists_through_a_gap_of_one_second_or_of_two_with_an_appearance_match(
    gap_frames, get_appearance, expected_track_count
):
    position_functions = [lambda frame: None if 13 <= frame < 13 + gap_frames else 50]
    tracks = compute_tracks(position_functions, 81, get_appearance=get_appearance)
    assert len(tracks) == expected_track_count
    assert sum(map(len, tracks)) == 81 - gap_frames


@pytest.mark.parametrize("get_appearance", [None, get_distinct_appearance])
def test_fast_faces_on_the_same_trajectory_keep_their_ids(get_appearance):
    position_functions = [lambda frame: 15.0 * frame, lambda frame: 150 + 15.0 * frame]
    assert compute_tracks(position_functions, 31, get_appearance=get_appearance) == compute_expected_tracks(
        position_functions, 31
    )


@pytest.mark.parametrize("return_frame", range(28, 34))
def test_a_face_that_moves_while_occluded_keeps_its_id(return_frame):
    position_functions = [lambda frame: None if 15 <= frame < return_frame else 12.0 * frame]
    assert compute_tracks(position_functions, 51) == compute_expected_tracks(position_functions, 51)


@pytest.mark.parametrize("get_appearance", [None, get_distinct_appearance])
def test_a_face_that_passes_behind_another_does_not_take_its_id(get_appearance):
    position_functions = [lambda frame: 8.0 * frame if abs(8.0 * frame - 200) > 35 else None, lambda frame: 200]
    assert compute_tracks(position_functions, 51, get_appearance=get_appearance) == compute_expected_tracks(
        position_functions, 51
    )


@pytest.mark.parametrize("entry_frame", range(20, 31))
@pytest.mark.parametrize("gap_frames", [0, 10])
def test_another_person_at_the_same_position_gets_a_new_id_at_any_offset_in_the_window(entry_frame, gap_frames):
    position_functions = [
        lambda frame: 50 if frame < entry_frame - gap_frames else None,
        lambda frame: 50 if frame >= entry_frame else None,
    ]
    assert compute_tracks(position_functions, 51, get_appearance=get_distinct_appearance) == compute_expected_tracks(
        position_functions, 51
    )


@pytest.mark.parametrize("max_faces", [None, 1])
def test_a_replaced_track_resumes_only_by_an_appearance_match(max_faces):
    # The third is similar enough to the first to continue its track after an occlusion, but not after a replacement.
    sequence = [APPEARANCES[0], APPEARANCES[1], APPEARANCES[0] + 1.2 * APPEARANCES[2], APPEARANCES[0]]
    tracks = compute_tracks(
        [lambda frame: 50], 48, max_faces=max_faces, get_appearance=lambda _, frame: sequence[frame // 12]
    )
    assert [list(track) for track in tracks] == [[*range(12), *range(36, 48)], [*range(12, 24)], [*range(24, 36)]]


def blend_appearances(weight):
    """Return the blend of the first two APPEARANCES in which the second has `weight`, clipped to [0, 1]."""
    return APPEARANCES[0] + np.clip(weight, 0, 1) * (APPEARANCES[1] - APPEARANCES[0])


def test_an_identical_face_that_enters_before_a_dissolve_gets_its_own_id():
    def get_appearance(person_index, frame):
        return blend_appearances((frame - 50) / 20 if person_index == 0 else 0.0)

    position_functions = [lambda frame: 50, lambda frame: 150 if frame >= 47 else None]
    tracks = compute_tracks(position_functions, 90, window_length=45, get_appearance=get_appearance)
    assert [set(track.values()) for track in tracks] == [{50}, {50}, {150}]


def test_a_dissolve_into_another_person_starts_a_new_track():
    first_track, second_track = compute_tracks(
        [lambda frame: 50], 70, get_appearance=lambda _, frame: blend_appearances((frame - 20) / 20)
    )
    assert 20 <= max(first_track) < min(second_track) <= 40


def test_a_transient_change_of_appearance_starts_no_new_track():
    def get_appearance(person_index, frame):
        return APPEARANCES[0] + 1.8 * APPEARANCES[1] if frame in (14, 15) else APPEARANCES[0]

    assert len(compute_tracks([lambda frame: 50], 40, get_appearance=get_appearance)) == 1


@pytest.mark.parametrize("rate_hz", [1, 25])
def test_faces_that_swap_positions_between_frames_are_associated_by_appearance(rate_hz):
    positions_px = np.random.default_rng(0).permuted(np.tile([0, 60, 120], (30, 1)), axis=1)
    positions_px[0] = 0, 60, 120
    position_functions = [lambda frame, i=i: positions_px[frame, i] + i for i in range(3)]
    tracks = compute_tracks(position_functions, 30, get_appearance=get_distinct_appearance, rate_hz=rate_hz)
    assert tracks == compute_expected_tracks(position_functions, 30)


def test_an_occluded_face_still_counts_toward_max_faces():
    position_functions = [lambda frame: 500 if frame >= 5 else None, lambda frame: None if 15 <= frame < 35 else 50]
    assert compute_tracks(position_functions, 61, max_faces=1) == compute_expected_tracks(position_functions[1:], 61)


def test_max_faces_admits_another_face_after_the_first_track_expires():
    tracks = compute_tracks([lambda frame: 50 if frame < 10 else None, lambda frame: 500], 71, max_faces=1)
    assert [set(track.values()) for track in tracks] == [{50}, {500}]
    assert max(tracks[0]) < min(tracks[1])


@pytest.mark.parametrize("rounding_px", [-0.4, 0.4])
def test_rounding_changes_no_id_in_a_grid_of_equal_faces(rounding_px):
    rois = np.array([[x, y, 80, 0] for x in (160, 480) for y in (90, 270)], float)
    rois[::2, :ROI_ROLL] += rounding_px
    assert assign_untracked_ids(np.zeros(4, int), rois, np.full(4, NO_FACE), None, 0).tolist() == [0, 1, 2, 3]


def make_random_person(rng, center_px, frame_count):
    """Return a person who enters, oscillates around `center_px`, has gaps of up to a second, and leaves."""
    run_start = rng.integers(frame_count // 3)
    amplitude_px = rng.uniform(0, 35)
    rad_per_frame = rng.uniform(0.02, 0.3)
    visible_frames = set()
    while (run_start < frame_count - 20 and rng.random() < 0.9) or not visible_frames:
        run_length = rng.integers(16, 40)
        visible_frames |= set(range(run_start, run_start + run_length))
        run_start += run_length + rng.integers(1, 26)
    return lambda frame: center_px + amplitude_px * np.sin(rad_per_frame * frame) if frame in visible_frames else None


def sort_by_position(tracks):
    """Return `tracks` in the order of their largest x."""
    return sorted(tracks, key=lambda track: max(track.values()))


@pytest.mark.parametrize("seed", range(40))
def test_each_separate_person_gets_one_complete_track_for_any_window_length(seed):
    rng = np.random.default_rng(seed)
    frame_count = 200
    position_functions = [make_random_person(rng, 300 * i, frame_count) for i in range(rng.integers(1, 5))]
    get_appearance = get_distinct_appearance if seed % 2 else None
    tracks = compute_tracks(position_functions, frame_count, int(rng.integers(1, 33)), get_appearance=get_appearance)
    assert sort_by_position(tracks) == sort_by_position(compute_expected_tracks(position_functions, frame_count))


@pytest.mark.parametrize("seed", range(40))
def test_crossing_random_walks_never_share_an_id_or_exceed_max_faces(seed):
    rng = np.random.default_rng(seed)
    frame_count = 120
    positions_px = rng.uniform(0, 400, (5, 1)) + rng.normal(0, 12, (5, frame_count)).cumsum(1)
    is_visible = (rng.random((5, frame_count // 4)) < 0.8).repeat(4, 1)
    for i in range(5):  # each person occludes those with a higher index
        is_visible[i + 1 :] &= ~is_visible[i] | (np.abs(positions_px[i + 1 :] - positions_px[i]) > 35)
    position_functions = [lambda frame, i=i: positions_px[i, frame] if is_visible[i, frame] else None for i in range(5)]
    max_faces = int(rng.integers(1, 7))
    tracks = compute_tracks(
        position_functions, frame_count, int(rng.integers(1, 16)), max_faces, get_distinct_appearance
    )
    assert sum(map(len, tracks)) > frame_count / 3
    assert max(sum(frame in track for track in tracks) for frame in range(frame_count)) <= max_faces
    for track in tracks:
        person_indices = {np.abs(positions_px[:, frame] - x).argmin() for frame, x in track.items()}
        assert len(person_indices) == 1
