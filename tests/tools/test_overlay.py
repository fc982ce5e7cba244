"""The drawing of landmarks, pupils, pose axes and ids on an image."""

import numpy as np

from facetrail import Rows
from facetrail.tools.visualization.overlay import AXIS_COLORS, FACE_ID_COLORS, OCCLUDED_COLOR, PUPIL_COLOR, draw_faces

BACKGROUND_COLOR = 90, 90, 90


def make_face(yaw_deg=0.0, face_id=3):
    """Return one row with four landmarks. The bottom right one is occluded, and is the nearest to the second pupil."""
    return Rows(
        frame=np.zeros(1),
        time_s=np.zeros(1),
        face_id=np.array([face_id]),
        score=np.ones(1),
        points_px=np.array([[[50, 60], [250, 60], [50, 260], [250, 260]]], np.float32),
        visibility=np.array([[1, 1, 1, 0.1]]),
        angles_deg=np.array([[0, yaw_deg, 0]]),
        place_mm=np.array([[0.0, 0, 1]]),
        quality=np.ones(1),
        pupils_px=np.array([[[70, 90], [230, 230]]]),
        shot=np.zeros(1, np.int32),
    )


def render_overlay(rows):
    """Return an RGB image of BACKGROUND_COLOR with `rows` drawn on it."""
    rgb = np.full((320, 320, 3), BACKGROUND_COLOR, np.uint8)
    draw_faces(rgb, rows, 1)
    return rgb


def test_visible_landmarks_are_dots_and_occluded_landmarks_are_rings():
    rgb = render_overlay(make_face())
    assert tuple(rgb[60, 250]) == FACE_ID_COLORS[3]
    assert tuple(rgb[260, 253]) == OCCLUDED_COLOR
    assert tuple(rgb[260, 250]) == BACKGROUND_COLOR


def test_pupil_is_drawn_unless_its_eye_is_occluded():
    rgb = render_overlay(make_face())
    assert tuple(rgb[90, 70]) == PUPIL_COLOR
    assert tuple(rgb[230, 230]) == BACKGROUND_COLOR


def test_consecutive_ids_have_distinct_colors():
    assert len({tuple(render_overlay(make_face(face_id=face_id))[60, 250]) for face_id in range(7)}) == 7


def test_landmarks_of_a_small_face_are_single_pixels():
    face = make_face()
    small_face = face._replace(points_px=face.points_px / 10 + 100, pupils_px=np.full((1, 2, 2), np.nan))
    assert (render_overlay(small_face)[104:109, 123:128] != BACKGROUND_COLOR).any(2).sum() == 1


def test_positive_yaw_points_the_forward_axis_left():
    assert tuple(render_overlay(make_face(40))[160, 100]) == AXIS_COLORS[2]
    assert tuple(render_overlay(make_face(-40))[160, 200]) == AXIS_COLORS[2]


def test_face_id_is_drawn_at_the_top_left_corner():
    same_color_face = make_face(face_id=3 + len(FACE_ID_COLORS))
    changed_pixels = np.argwhere((render_overlay(make_face()) != render_overlay(same_color_face)).any(2))
    assert len(changed_pixels) > 0
    assert changed_pixels.max() < 100
