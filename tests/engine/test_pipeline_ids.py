"""The face ids, shot numbers and frame numbers of the pipeline's rows."""

import cv2
import numpy as np
import pytest

from facetrail.core.options import Options
from facetrail.core.roi_geometry import transform_points
from facetrail.core.types import NO_FACE, Frame, Rows
from facetrail.engine.pipeline import Pipeline
from facetrail.video.yuv import convert_rgb_to_yuv
from support.astronaut import PHOTO, PUPILS_PX, compute_pipeline_rows, render_astronaut
from support.default_model import DEFAULT_MODEL, compute_eye_centers


@pytest.fixture(scope="module")
def pipeline():
    return Pipeline(DEFAULT_MODEL, "cpu")


def test_a_moving_face_keeps_its_id_and_has_a_row_in_every_frame(pipeline):
    images, affines = zip(*(render_astronaut((160 + 80 * np.sin(i / 6), 120)) for i in range(30)), strict=True)
    rows = compute_pipeline_rows(pipeline, images)
    assert rows.frame.tolist() == list(range(30))
    assert set(rows.face_id) == {0}
    expected_pupils_px = [transform_points(affine, PUPILS_PX) for affine in affines]
    assert np.abs(compute_eye_centers(rows.points_px) - expected_pupils_px).max() < 3


def test_a_cut_ends_a_track_and_an_empty_frame_has_a_blank_row(pipeline):
    face_image = render_astronaut()[0]
    rows = compute_pipeline_rows(pipeline, [face_image] * 3 + [np.zeros_like(face_image)] * 5 + [face_image] * 3)
    assert rows.face_id.tolist() == [0] * 3 + [NO_FACE] * 5 + [1] * 3
    assert rows.shot.tolist() == [0] * 3 + [1] * 5 + [2] * 3
    assert np.isnan(rows.points_px[3:8]).all()


def test_without_tracking_ids_start_at_zero_in_each_frame(pipeline):
    two_face_image = np.hstack([render_astronaut()[0], render_astronaut(scale=0.7)[0]])
    assert compute_pipeline_rows(pipeline, [two_face_image] * 2, track=False).face_id.tolist() == [0, 1, 0, 1]


def test_a_blurred_and_then_occluded_face_keeps_its_id_and_has_no_row_while_occluded(pipeline):
    sharp_image = render_astronaut()[0]
    blurred_image = cv2.blur(sharp_image, (13, 3))
    occluded_image = sharp_image.copy()
    occluded_image[65:170, 110:210] = cv2.blur(sharp_image, (151, 151))[65:170, 110:210]
    rows = compute_pipeline_rows(
        pipeline, [sharp_image] * 3 + [blurred_image] * 3 + [occluded_image] * 24 + [sharp_image] * 5
    )
    assert rows.face_id.tolist() == [0] * 6 + [NO_FACE] * 24 + [0] * 5


def test_a_decreasing_timestamp_is_a_cut_and_a_repeated_one_is_not(pipeline):
    times_s = [5, 5, 5, 0, 0.04]
    frames = [
        Frame(frame_index, time_s, convert_rgb_to_yuv(render_astronaut()[0]))
        for frame_index, time_s in enumerate(times_s)
    ]
    assert Rows.join(pipeline.iter_rows(frames, 1, Options())).face_id.tolist() == [0, 0, 0, 1, 1]


def test_every_preserves_frame_numbers_and_detects_a_cut_in_skipped_frames(pipeline):
    face_image = render_astronaut()[0]
    rows = compute_pipeline_rows(
        pipeline, [face_image] * 6 + [np.zeros_like(face_image)] * 4 + [face_image] * 6, every=5
    )
    assert rows.frame.tolist() == [0, 5, 10, 15]
    assert rows.face_id.tolist() == [0, 0, 1, 1]


def test_faces_that_swap_sides_within_a_window_keep_their_ids(pipeline):
    def render_frame(progress):
        """Return an image of two faces that have moved by the fraction `progress` of their opposite paths."""
        image = np.full((400, 480, 3), 120, np.uint8)
        for left_px, top_px in ((40 + 240 * progress, 20), (280 - 240 * progress, 200)):
            image[top_px : top_px + 180, round(left_px) : round(left_px) + 160] = PHOTO[30:210, 144:304]
        return image

    rows = compute_pipeline_rows(pipeline, [render_frame(0.5 - 0.5 * np.cos(np.pi * i / 15)) for i in range(16)])
    assert len(rows.frame) == 32
    for face_id in (0, 1):
        assert np.ptp(rows.points_px[rows.face_id == face_id, 30, 1]) < 5
