"""Which faces are tracked, and with which ids, when they appear, disappear, cross and are replaced.

A face is (person_id, x_px, y_px, size_px, clockwise_deg), as `render_scene` takes it.
"""

import numpy as np
import pytest

from facetrail.core.types import NO_FACE
from facetrail.engine.pipeline import Pipeline
from support.astronaut import compute_pipeline_rows, render_astronaut
from support.default_model import DEFAULT_MODEL
from support.synthetic_scenes import clip_images_to_uint8, load_background, render_scene


@pytest.fixture(scope="module")
def pipeline():
    return Pipeline(DEFAULT_MODEL, "cpu")


def make_swaying_face(person_id, frame_index, x_px=240, y_px=135, size_px=90):
    """Return a face that moves and rolls slightly around (x_px, y_px) as `frame_index` increases."""
    x_offset_px = 6 * np.sin(frame_index / 15 + person_id)
    y_offset_px = 3 * np.sin(frame_index / 11)
    return person_id, x_px + x_offset_px, y_px + y_offset_px, size_px, 4 * np.sin(frame_index / 20)


def replace_person(face, person_id):
    """Return `face` with the same geometry and another `person_id`."""
    return person_id, *face[1:]


def collect_ids_by_person(rows, faces_by_frame):
    """Return a dict from each person to the face id at their position in each of their frames, or None for no row."""
    ids_by_person = {}
    centers_px = rows.box_px[:, :2] + rows.box_px[:, 2:] / 2
    for frame_index, faces in enumerate(faces_by_frame):
        for person_id, x_px, y_px, size_px, _ in faces:
            is_near = np.linalg.norm(centers_px - [x_px, y_px], axis=1) < 0.15 * size_px
            matching_ids = rows.face_id[(rows.frame == frame_index) & is_near]
            ids_by_person.setdefault(person_id, []).append(matching_ids.item() if len(matching_ids) else None)
    return ids_by_person


def assert_one_id_per_person(rows, faces_by_frame):
    """Assert that each person has a row in all of their frames, with one id that no other person has."""
    id_sets = [set(face_ids) for face_ids in collect_ids_by_person(rows, faces_by_frame).values()]
    for id_set in id_sets:
        assert None not in id_set, id_sets
        assert len(id_set) == 1, id_sets
    assert len(set.union(*id_sets)) == len(id_sets)


def track_faces(pipeline, faces_by_frame, **options):
    """Render `faces_by_frame` over one background, and return the rows that `pipeline` gives for that video."""
    return compute_pipeline_rows(
        pipeline, clip_images_to_uint8(render_scene(load_background(0), *faces) for faces in faces_by_frame), **options
    )


def render_transition(transition, old_image, new_image, progress):
    """Return the frame at `progress` (0 to 1) of a "cut", "dim" (a dark cut), "dissolve", "fade" or "wipe"."""
    if transition == "wipe":
        width_px = old_image.shape[1]
        return np.where(np.arange(width_px)[:, None] < progress * width_px, new_image, old_image)
    if transition == "fade":
        old_weight, new_weight = np.clip([1 - 2 * progress, 2 * progress - 1], 0, 1)
    else:
        old_weight, new_weight = 1 - progress, progress
    image = old_weight * old_image + new_weight * new_image
    return 0.25 * image if transition == "dim" else image


def list_faces_outside_transition(progress_by_frame):
    """Return the faces of each frame: person 0 before a transition, person 1 after it, and none during it."""
    return [
        [replace_person(make_swaying_face(0, frame_index), int(progress))] if progress in (0, 1) else []
        for frame_index, progress in enumerate(progress_by_frame)
    ]


@pytest.mark.parametrize("first_frame", range(22, 28))
def test_a_face_that_is_visible_for_200_ms_has_a_row_in_each_of_its_frames(pipeline, first_frame):
    faces_by_frame = [[make_swaying_face(0, frame_index, 100)] for frame_index in range(40)]
    for frame_index in range(first_frame, first_frame + 5):
        faces_by_frame[frame_index].append((1, 340 + frame_index, 90, 42, 0))
    rows = track_faces(pipeline, faces_by_frame)
    assert_one_id_per_person(rows, faces_by_frame)
    assert len(rows.frame) == 45


@pytest.mark.parametrize("rate_hz", [1, 25])
def test_a_time_lapse_keeps_every_face_and_its_id(pipeline, rate_hz):
    rng = np.random.default_rng(0)
    faces_by_frame = [
        [
            (person_id, *rng.uniform([x_px - 20, 90, 55, -15], [x_px + 20, 180, 68, 15]))
            for person_id, x_px in enumerate((80, 240, 400))
        ]
        for _ in range(30)
    ]
    assert_one_id_per_person(track_faces(pipeline, faces_by_frame, rate_hz=rate_hz), faces_by_frame)


def test_at_1_fps_a_camera_pan_is_not_a_cut_and_a_new_background_is(pipeline):
    images = [render_scene(load_background(0), make_swaying_face(0, frame_index)) for frame_index in range(8)]
    images += [render_scene(load_background(1), make_swaying_face(1, frame_index)) for frame_index in range(4)]
    panned_images = [image[:, :400] for image in images[:4]] + [image[:, 70:470] for image in images[4:]]
    rows = compute_pipeline_rows(pipeline, clip_images_to_uint8(panned_images), rate_hz=1)
    assert rows.shot.tolist() == rows.face_id.tolist() == [0] * 8 + [1] * 4


def test_crossing_faces_keep_their_ids(pipeline):
    faces_by_frame = [
        [(0, 240 + offset_px, 130, 80, 0), (1, 240 - offset_px, 138, 85, 0)] for offset_px in np.linspace(-150, 150, 90)
    ]
    unoccluded_faces_by_frame = [
        [front_face] if abs(back_face[1] - front_face[1]) < 95 else [back_face, front_face]
        for back_face, front_face in faces_by_frame
    ]
    assert_one_id_per_person(track_faces(pipeline, faces_by_frame), unoccluded_faces_by_frame)


@pytest.mark.parametrize(
    ("transition", "transition_frames", "new_background", "expected_shot"),
    [("cut", 0, 0, 0), ("dim", 0, 1, 1), ("dissolve", 15, 1, 1), ("fade", 24, 2, 1), ("wipe", 12, 1, 1)],
)
def test_a_person_who_replaces_another_gets_a_new_id(
    pipeline, transition, transition_frames, new_background, expected_shot
):
    progress_by_frame = np.clip((np.arange(40 + transition_frames) - 19.5) / max(transition_frames, 0.1), 0, 1)
    images = []
    for frame_index, progress in enumerate(progress_by_frame):
        face = make_swaying_face(0, frame_index)
        new_image = render_scene(load_background(new_background), replace_person(face, 1))
        images.append(render_transition(transition, render_scene(load_background(0), face), new_image, progress))
    rows = compute_pipeline_rows(pipeline, clip_images_to_uint8(images))
    assert_one_id_per_person(rows, list_faces_outside_transition(progress_by_frame))
    assert rows.shot[rows.frame < 20].max() == 0
    assert set(rows.shot[rows.frame >= 20 + transition_frames]) == {expected_shot}


@pytest.mark.parametrize(("new_person_id", "transition_frames"), [(1, 8), (2, 15), (3, 25), (4, 35)])
def test_a_dissolve_in_an_inset_gives_a_new_id_and_no_new_shot(pipeline, new_person_id, transition_frames):
    progress_by_frame = np.clip((np.arange(70 + transition_frames) - 49.5) / transition_frames, 0, 1)
    inset = np.s_[55:215, 170:310]
    images = []
    for frame_index, progress in enumerate(progress_by_frame):
        face = make_swaying_face(0, frame_index)
        new_image = render_scene(load_background(1), replace_person(face, new_person_id))
        image = load_background(2).copy()
        image[inset] = render_transition("dissolve", render_scene(load_background(0), face), new_image, progress)[inset]
        images.append(image)
    rows = compute_pipeline_rows(pipeline, clip_images_to_uint8(images))
    assert_one_id_per_person(rows, list_faces_outside_transition(progress_by_frame))
    assert not rows.shot.any()


def test_lighting_that_moves_across_a_face_is_not_a_dissolve(pipeline):
    faces_by_frame = [[make_swaying_face(0, frame_index)] for frame_index in range(90)]
    horizontal_gradient = np.tanh((np.arange(480)[:, None] - 240) / 40)
    images = []
    for frame_index, faces in enumerate(faces_by_frame):
        gain = 0.75 + 0.4 * horizontal_gradient * np.clip((frame_index - 60) / 10, -1, 1)
        images.append(render_scene(load_background(0), *faces) * gain)
    assert_one_id_per_person(compute_pipeline_rows(pipeline, clip_images_to_uint8(images)), faces_by_frame)


@pytest.mark.parametrize("flash_start", [10, 23, 24, 25])
@pytest.mark.parametrize(("gain", "offset"), [(1, 35), (0, 255), (0, 0)], ids=["brighter", "white", "black"])
def test_a_flash_ends_neither_the_shot_nor_a_track(pipeline, gain, offset, flash_start):
    images = [render_scene(load_background(0), make_swaying_face(0, frame_index)) for frame_index in range(35)]
    flash_indices = [flash_start, flash_start + 1]
    for frame_index in flash_indices:
        images[frame_index] = gain * images[frame_index] + offset
    rows = compute_pipeline_rows(pipeline, clip_images_to_uint8(images))
    assert set(rows.shot) == {0}
    assert set(np.delete(rows.face_id, flash_indices)) == {0}


def test_a_video_call_tile_that_turns_black_or_moves_changes_no_other_id(pipeline):
    tile_centers_px = [(120, 67), (360, 67), (120, 202), (360, 202)]
    people_by_frame = [[0, 1, 2, 3]] * 15 + [[None, 1, 2, 3]] * 15 + [[4, 1, 2, 3]] * 15
    people_by_frame += [[4, 1, None, 3]] * 15
    faces_by_frame = [
        [
            make_swaying_face(person_id, frame_index, *center_px, 55)
            for person_id, center_px in zip(person_ids, tile_centers_px, strict=True)
            if person_id is not None
        ]
        for frame_index, person_ids in enumerate(people_by_frame)
    ]
    for faces in faces_by_frame[45:]:  # person 2 moves to the exact position of person 4
        faces[0] = replace_person(faces[0], 2)
    images = clip_images_to_uint8(render_scene(load_background(0), *faces) for faces in faces_by_frame)
    for image in images[15:30]:
        image[:135, :240] = 0
    rows = compute_pipeline_rows(pipeline, images)
    assert_one_id_per_person(rows.take(rows.frame < 45), faces_by_frame[:45])
    ids_by_person = collect_ids_by_person(rows, faces_by_frame)
    assert len({*ids_by_person[1], *ids_by_person[3]}) == 2
    assert ids_by_person[2][-1] not in (None, *ids_by_person[4])
    assert set(rows.shot) == {0}


def test_an_image_that_slides_over_a_uniform_background_is_not_a_wipe(pipeline):
    images = [
        render_astronaut((100 + 20 * frame_index, 100), 0.5, image_size_px=(720, 200))[0] for frame_index in range(26)
    ]
    assert set(compute_pipeline_rows(pipeline, images).shot) == {0}


def test_tracking_keeps_a_truncated_face_and_exact_finds_the_faces_of_both_other_modes(pipeline):
    faces_by_frame = [[make_swaying_face(0, frame_index, 120), (1, 478, 135, 130, 0)] for frame_index in range(12)]
    faces_by_frame[7].append((2, 300, 70, 50, 0))

    def count_faces_per_frame(**options):
        rows = track_faces(pipeline, faces_by_frame, **options)
        return np.bincount(rows.frame[rows.face_id != NO_FACE], minlength=12)

    tracked_counts = count_faces_per_frame()
    untracked_counts = count_faces_per_frame(track=False)
    assert tracked_counts.min() == 2
    assert untracked_counts[7] == 3
    assert (count_faces_per_frame(exact=True) >= np.maximum(tracked_counts, untracked_counts)).all()
