"""Keyframe selection and the correction of predictions, on a synthetic run of a static face."""

import numpy as np
import pytest

from facetrail.align.alignment_records import make_alignment_dtype
from facetrail.align.landmark_predictor import make_prediction_dtype
from facetrail.core.roi_geometry import ROI_CENTER
from facetrail.track.keyframes import LandmarkGroups, correct_predictions, normalize_shapes, select_keyframes
from facetrail.track.status import PREDICTED_KEYFRAME, VERIFIED
from support.default_model import DEFAULT_MODEL
from support.trajectories import ROI_SIDE_PX, make_predicted_run, make_roi

SCHEME = DEFAULT_MODEL.scheme
GROUPS = LandmarkGroups.from_scheme(SCHEME)
FACE_POINTS_PX = make_roi()[ROI_CENTER] + np.random.default_rng(0).uniform(-45, 45, (len(SCHEME), 2))
FRAME_COUNT = 11  # in columns 1 to 11, of which the first and the last are keyframes
EYE_JITTER = 0.0016
RIGID_JITTER = 0.0025
GROUP_JITTER = 0.004


def make_faces(dtype):
    """Return records [1, C] of `dtype` that all have the same, fully visible face."""
    faces = np.zeros((1, 1 + FRAME_COUNT), dtype)
    faces["roi"] = make_roi()
    faces["points_px"] = FACE_POINTS_PX
    faces["visibility"] = 1
    faces["score"] = 1
    return faces


@pytest.fixture
def states():
    """Return the states [1, 1 + FRAME_COUNT] of a static face with a keyframe at each end."""
    return make_predicted_run(FRAME_COUNT)


@pytest.fixture
def predictions():
    return make_faces(make_prediction_dtype(len(SCHEME)))


@pytest.fixture
def alignments():
    return make_faces(make_alignment_dtype(len(SCHEME)))


def list_new_keyframes(states, predictions, alignments):
    """Return the columns that `select_keyframes` selects."""
    is_selected = np.zeros(states.shape, bool)
    select_keyframes(states, predictions, alignments, GROUPS, EYE_JITTER, is_selected)
    return np.flatnonzero(is_selected).tolist()


def run_correction(states, predictions, alignments):
    """Return the result of `correct_predictions` for frames at 25 Hz."""
    times_s = np.arange(1 + FRAME_COUNT) / 25
    return correct_predictions(states, predictions, alignments, times_s, GROUPS, RIGID_JITTER, GROUP_JITTER)


def test_normalization_separates_a_similarity_transform_from_the_shape(predictions):
    rotation_and_scale = 1.3 * np.exp(0.4j)
    points_px = (FACE_POINTS_PX @ [1, 1j]) * rotation_and_scale + (25 - 10j)
    predictions["points_px"][0, 1] = np.column_stack([points_px.real, points_px.imag])
    shapes = normalize_shapes(predictions[0, :2], GROUPS)
    assert shapes.axis_px == pytest.approx([ROI_SIDE_PX, ROI_SIDE_PX * rotation_and_scale], abs=1e-3)
    assert shapes.centroid_px[1] == pytest.approx(points_px.mean(), abs=1e-3)
    assert shapes.points[1] == pytest.approx(shapes.points[0], abs=1e-5)


def test_rigid_motion_needs_no_keyframe_and_is_verified(states, predictions, alignments):
    predictions["points_px"][0, 4:7] += 10
    assert list_new_keyframes(states, predictions, alignments) == []
    assert states["status"][0, 1:].tolist() == [PREDICTED_KEYFRAME, *[VERIFIED] * 9, PREDICTED_KEYFRAME]


def test_a_deformation_that_lasts_several_frames_needs_one_keyframe(states, predictions, alignments):
    predictions["points_px"][0, 4:7, SCHEME.parts["lower_lip"][::2], 1] += 10
    [column] = list_new_keyframes(states, predictions, alignments)
    assert column in range(4, 7)


def test_an_occluded_group_makes_a_keyframe(states, predictions, alignments):
    predictions["visibility"][0, 3, SCHEME.parts["lower_lip"]] = 0.5
    assert list_new_keyframes(states, predictions, alignments) == [3]


def test_a_low_score_makes_a_keyframe(states, predictions, alignments):
    predictions["score"][0, [3, 8]] = 0.6, 0.4
    assert list_new_keyframes(states, predictions, alignments) == [8]


@pytest.mark.parametrize(("openness_change", "expected_columns"), [(-0.003, [5]), (0.003, [])])
def test_a_slight_change_of_the_eyes_makes_a_keyframe_only_if_they_close(
    states, predictions, alignments, openness_change, expected_columns
):
    """The change is above EYE_JITTER, and below the limit on a frame's difference from a keyframe."""
    eye_height_factor = 1 + openness_change / normalize_shapes(predictions[0], GROUPS).eye_openness[5]
    for eye in (SCHEME.parts["left_eye"], SCHEME.parts["right_eye"]):
        y_px = FACE_POINTS_PX[eye, 1]
        predictions["points_px"][0, 5, eye, 1] = y_px.mean() + eye_height_factor * (y_px - y_px.mean())
    assert list_new_keyframes(states, predictions, alignments) == expected_columns


def test_inconsistent_errors_at_two_keyframes_add_the_midpoint(states, predictions, alignments):
    alignments["points_px"][0, -1] += 5
    assert list_new_keyframes(states, predictions, alignments) == [6]


def test_the_keyframes_errors_are_interpolated_and_the_lower_score_is_used(states, predictions, alignments):
    alignments["points_px"][0, 1, :, 0] += 1
    alignments["points_px"][0, -1, :, 0] += 3
    alignments["score"][0, -1] = 0.7
    is_corrected, roi_shapes = run_correction(states, predictions, alignments)
    expected_px = FACE_POINTS_PX + np.linspace([1, 0], [3, 0], FRAME_COUNT)[:, None]
    np.testing.assert_allclose(alignments["points_px"][0, 1:], expected_px, atol=1e-3)
    assert np.flatnonzero(is_corrected).tolist() == list(range(2, FRAME_COUNT))
    assert alignments["score"][is_corrected] == pytest.approx(0.7)
    expected_roi_points = (expected_px[1:-1] - make_roi()[ROI_CENTER]) / ROI_SIDE_PX + 0.5
    np.testing.assert_allclose(roi_shapes[..., :2], expected_roi_points, atol=1e-5)


@pytest.mark.parametrize(("shift_px", "expected_shift_px"), [(0.05, 0), (5, 5)], ids=["jitter", "motion"])
def test_jitter_is_removed_and_motion_is_preserved(states, predictions, alignments, shift_px, expected_shift_px):
    predictions["points_px"][0, 5] += shift_px
    run_correction(states, predictions, alignments)
    np.testing.assert_allclose(alignments["points_px"][0, 5], FACE_POINTS_PX + expected_shift_px, atol=0.005)
