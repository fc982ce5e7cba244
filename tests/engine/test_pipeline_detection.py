"""Which faces get rows, depending on the model, the options and the user's boxes."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from facetrail.core.types import BOX_DTYPE, NO_FACE
from facetrail.engine.pipeline import Pipeline
from facetrail.model.bundle import find_model
from facetrail.model.thresholds import Thresholds
from support.astronaut import PHOTO, PUPILS_PX, compute_pipeline_rows, render_astronaut
from support.default_model import DEFAULT_MODEL, compute_eye_centers


@pytest.fixture(scope="module")
def pipeline():
    return Pipeline(DEFAULT_MODEL, "cpu")


def test_the_accurate_model_detects_a_face_that_is_visible_for_three_frames():
    empty_image = np.full((360, 640, 3), 120, np.uint8)
    face_image = empty_image.copy()
    face_image[100:280, 200:360] = PHOTO[30:210, 144:304]  # too small a change to be a cut
    images = [empty_image] * 3 + [face_image] * 3 + [empty_image] * 3
    rows = compute_pipeline_rows(Pipeline(find_model("accurate"), "cpu"), images)
    assert rows.face_id.tolist() == [NO_FACE] * 3 + [0] * 3 + [NO_FACE] * 3


def test_detection_uses_the_thresholds_of_the_model(pipeline):
    strict_model = replace(DEFAULT_MODEL, thresholds=replace(DEFAULT_MODEL.thresholds, least_evidence=99))
    rows = compute_pipeline_rows(Pipeline(strict_model, pipeline.backend), [render_astronaut()[0]], track=False)
    assert rows.face_id.tolist() == [NO_FACE]
    assert DEFAULT_MODEL.thresholds != Thresholds()
    assert DEFAULT_MODEL.thresholds != find_model("accurate").thresholds


def test_a_small_face_is_detected_in_4k_unless_min_face_px_excludes_it(pipeline):
    small_image = cv2.resize(PHOTO, None, fx=0.34, fy=0.34, interpolation=cv2.INTER_AREA)  # a face of 32 px
    side_px = len(small_image)
    padded_image = cv2.copyMakeBorder(small_image, 1500, 660 - side_px, 3000, 840 - side_px, cv2.BORDER_CONSTANT)
    [points_px] = compute_pipeline_rows(pipeline, [padded_image]).points_px
    expected_pupils_px = (PUPILS_PX + 0.5) * 0.34 - 0.5 + [3000, 1500]
    assert np.abs(compute_eye_centers(points_px) - expected_pupils_px).max() < 1.5
    for min_face_px in range(60, 121, 4):  # at several of these scales, the head with its collar is a candidate
        assert compute_pipeline_rows(
            pipeline, [small_image], min_face_px=min_face_px, track=False
        ).face_id.tolist() == [NO_FACE]


@pytest.mark.parametrize("track", [False, True])
def test_max_faces_keeps_the_largest_face(pipeline, track):
    two_face_image = np.hstack([render_astronaut(scale=0.7)[0], render_astronaut()[0]])
    rows = compute_pipeline_rows(pipeline, [two_face_image] * 3, max_faces=1, track=track)
    assert rows.face_id.tolist() == [0] * 3
    assert rows.points_px[..., 0].min() > 320


@pytest.mark.parametrize(("box_id", "expected_id"), [(7, 7), (NO_FACE, 0)])
def test_boxes_replace_the_detector_and_give_rows_only_for_faces(pipeline, box_id, expected_id):
    two_face_image = cv2.resize(
        np.hstack([render_astronaut()[0], render_astronaut()[0]]), (320, 240), interpolation=cv2.INTER_AREA
    )
    face_box = 217, 60, 46, 110
    background_box = 140, 20, 30, 70
    boxes = np.array(
        [(0, box_id, face_box), (1, box_id, background_box), (3, box_id, face_box), (99, box_id, face_box)], BOX_DTYPE
    )
    rows = compute_pipeline_rows(pipeline, [two_face_image] * 4, pixel_aspect=2, boxes=boxes)
    assert rows.face_id.tolist() == [expected_id, NO_FACE, NO_FACE, expected_id]
    assert rows.points_px[3, 30] == pytest.approx([240, 120], abs=6)


def test_boxes_that_contain_no_face_give_only_blank_rows(pipeline):
    boxes = np.array([(0, NO_FACE, (10, 10, 60, 70))], BOX_DTYPE)
    rows = compute_pipeline_rows(pipeline, [np.full((240, 320, 3), 120, np.uint8)] * 2, boxes=boxes)
    assert rows.face_id.tolist() == [NO_FACE] * 2
