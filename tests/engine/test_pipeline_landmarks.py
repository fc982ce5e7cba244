"""The landmarks, visibility and quality that the pipeline reports for a known face."""

import cv2
import numpy as np
import pytest

from facetrail.core.roi_geometry import transform_points
from facetrail.core.types import BOX_DTYPE
from facetrail.engine.pipeline import Pipeline
from support.astronaut import PHOTO, PUPILS_PX, compute_pipeline_rows, render_astronaut
from support.default_model import DEFAULT_MODEL, compute_eye_centers


@pytest.fixture(scope="module")
def pipeline():
    return Pipeline(DEFAULT_MODEL, "cpu")


@pytest.mark.parametrize(("scale", "roll_deg"), [(0.45, 0), (1, 0), (1, 30), (1.8, -20)])
def test_eyes_are_located_and_roll_is_clockwise(pipeline, scale, roll_deg):
    image, affine = render_astronaut(scale=scale, clockwise_deg=roll_deg)
    expected_pupils_px = transform_points(affine, PUPILS_PX)
    rows = compute_pipeline_rows(pipeline, [image])
    assert rows.face_id.tolist() == [0]
    assert np.abs(compute_eye_centers(rows.points_px[0]) - expected_pupils_px).max() < 2.5 * scale
    assert np.abs(rows.pupils_px[0] - expected_pupils_px).max() < 2 * scale
    assert rows.angles_deg[0, 2] == pytest.approx(roll_deg + 3, abs=4)


def test_anamorphic_frames_give_the_same_face_in_stored_coordinates(pipeline):
    image = render_astronaut()[0]
    square_rows = compute_pipeline_rows(pipeline, [image])
    anamorphic_rows = compute_pipeline_rows(
        pipeline, [cv2.resize(image, (160, 240), interpolation=cv2.INTER_AREA)], pixel_aspect=2
    )
    assert np.abs((anamorphic_rows.points_px + 0.5) * [2, 1] - 0.5 - square_rows.points_px).mean() < 0.8
    assert np.abs(anamorphic_rows.angles_deg - square_rows.angles_deg).max() < 3


def test_occluded_and_out_of_frame_landmarks_have_low_visibility(pipeline):
    occluded_image = render_astronaut()[0]
    occluded_image[125:175, 125:200] = PHOTO[350:400, 130:205]
    rows = compute_pipeline_rows(
        pipeline, [render_astronaut()[0], occluded_image, render_astronaut((160, 205))[0]], track=False
    )
    lip_indices = DEFAULT_MODEL.scheme.parts["lower_lip"]
    assert rows.visibility[0, lip_indices].mean() > 0.8
    assert rows.visibility[1, lip_indices].mean() < 0.4
    assert rows.visibility[2, DEFAULT_MODEL.scheme.points.index("chin")] == 0


@pytest.mark.parametrize("exact", [False, True])
def test_quality_drops_in_frames_where_the_face_is_largely_occluded(pipeline, exact):
    images = [render_astronaut()[0] for _ in range(16)]
    for image in images[5:11]:
        image[70:175, 148:220] = PHOTO[300:405, 130:202]
    rows = compute_pipeline_rows(pipeline, images, exact=exact)
    assert rows.face_id.tolist() == [0] * 16
    assert np.delete(rows.quality, np.s_[5:11]).min() > 0.9
    assert rows.quality[5:11].max() < 0.8


def test_pupils_move_with_the_gaze_relative_to_the_eyelids(pipeline):
    image, affine = render_astronaut(scale=2)
    shifted_gaze_image = image.copy()
    for x, y in transform_points(affine, PUPILS_PX).round().astype(int):
        eye_slice = np.s_[y - 4 : y + 5, x - 12 : x + 13]
        shifted_gaze_image[eye_slice] = np.roll(image[eye_slice], 5, 1)
    rows = compute_pipeline_rows(pipeline, [image, shifted_gaze_image], track=False)
    pupil_shifts_px = np.diff(rows.pupils_px - compute_eye_centers(rows.points_px), axis=0)[0]
    assert pupil_shifts_px[:, 0].min() > 1.5


def test_smoothing_reduces_jitter_and_does_not_cross_a_cut(pipeline):
    noise = np.random.default_rng(0).normal(0, 6, (14, 240, 320, 3))
    first_shot = list((render_astronaut()[0] + noise).clip(0, 255).astype(np.uint8))
    inverted_background_image = 255 - render_astronaut()[0]
    inverted_background_image[55:180, 105:215] = render_astronaut((160.4, 120))[0][55:180, 105:215]
    second_shot = [inverted_background_image] * 4
    boxes = np.array([(frame_index, 0, (115, 60, 90, 110)) for frame_index in range(18)], BOX_DTYPE)
    raw_px = compute_pipeline_rows(pipeline, first_shot, boxes=boxes).points_px
    smoothed_px = compute_pipeline_rows(pipeline, first_shot, boxes=boxes, smooth=True).points_px
    assert smoothed_px.std(0).mean() < 0.7 * raw_px.std(0).mean()
    both_shots_px = compute_pipeline_rows(pipeline, first_shot + second_shot, boxes=boxes, smooth=True).points_px
    np.testing.assert_allclose(both_shots_px[:14], smoothed_px, atol=1e-3)
