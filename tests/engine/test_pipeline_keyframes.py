"""How often the pipeline runs the landmark network, and how accurate the frames between keyframes are."""

import numpy as np
import pytest

from facetrail.core.roi_geometry import transform_points
from facetrail.engine.pipeline import Pipeline
from support.astronaut import PUPILS_PX, compute_pipeline_rows, render_astronaut
from support.default_model import DEFAULT_MODEL, compute_eye_centers


@pytest.fixture(scope="module")
def pipeline():
    return Pipeline(DEFAULT_MODEL, "cpu")


def make_recording_pipeline(backend):
    """Return a pipeline on `backend`, and a list that receives every crop that its landmark network processes."""
    recorded_crops = []

    def run_network(crops):
        recorded_crops.extend(crops)
        return backend.landmark_network(crops)

    return Pipeline(DEFAULT_MODEL, backend._replace(landmark_network=run_network)), recorded_crops


def test_a_shaking_face_is_tracked_with_few_keyframes(pipeline):
    shifts_px = np.random.default_rng(0).normal(0, 0.8, (31, 2))
    images = [render_astronaut(np.array([160, 120]) + shift_px)[0] for shift_px in shifts_px]
    recording_pipeline, crops = make_recording_pipeline(pipeline.backend)
    tracked_px = compute_pipeline_rows(recording_pipeline, images).points_px - shifts_px[:, None]
    assert len(crops) < 10
    assert tracked_px.std(0).mean() < 0.3
    crops.clear()
    exact_px = compute_pipeline_rows(recording_pipeline, images, exact=True).points_px - shifts_px[:, None]
    assert np.abs(exact_px - tracked_px).mean() < 0.4
    assert len(crops) >= 31


@pytest.mark.parametrize("occluded_area", [np.s_[91:102, 128:195], np.s_[130:150, 135:185]], ids=["eyes", "mouth"])
def test_an_occlusion_in_one_frame_makes_it_a_keyframe(pipeline, occluded_area):
    images = [render_astronaut()[0] for _ in range(16)]
    recording_pipeline, crops = make_recording_pipeline(pipeline.backend)
    unoccluded_rows = compute_pipeline_rows(recording_pipeline, images)
    unoccluded_crop_count = len(crops)
    crops.clear()
    images[3][occluded_area] = images[3][115, 140]
    tracked_rows = compute_pipeline_rows(recording_pipeline, images)
    assert len(crops) == unoccluded_crop_count + 1
    exact_rows = compute_pipeline_rows(pipeline, images, exact=True)
    is_occluded = exact_rows.visibility[2] - exact_rows.visibility[3] > 0.6
    assert is_occluded.any()
    assert np.abs(tracked_rows.visibility - exact_rows.visibility)[3, is_occluded].mean() < 0.15
    # That keyframe's correction does not spread to the other frames.
    assert np.delete(np.abs(tracked_rows.visibility - unoccluded_rows.visibility), 3, 0).max() < 0.12


def test_a_fast_face_on_a_curved_path_needs_keyframes_in_under_half_of_its_frames(pipeline):
    centers_px = [(320 + 230 * np.sin(i / 12), 120 + 30 * np.cos(i / 4)) for i in range(46)]
    images, affines = zip(
        *(render_astronaut(center_px, image_size_px=(640, 240)) for center_px in centers_px), strict=True
    )
    recording_pipeline, crops = make_recording_pipeline(pipeline.backend)
    rows = compute_pipeline_rows(recording_pipeline, images)
    assert rows.face_id.tolist() == [0] * 46
    expected_pupils_px = [transform_points(affine, PUPILS_PX) for affine in affines]
    assert np.abs(compute_eye_centers(rows.points_px) - expected_pupils_px).max() < 3
    assert len(crops) < 23


def test_without_a_tracking_network_every_frame_is_a_keyframe(pipeline):
    images = [render_astronaut((150 + frame_index, 120))[0] for frame_index in range(8)]
    recording_pipeline, crops = make_recording_pipeline(pipeline.backend._replace(tracking_network=None))
    exact_px = compute_pipeline_rows(pipeline, images, exact=True).points_px
    assert np.abs(compute_pipeline_rows(recording_pipeline, images).points_px - exact_px).mean() < 0.4
    assert len(crops) >= 8
