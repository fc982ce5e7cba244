"""The status transitions of trajectories, and the frames that they select for the two networks."""

import cv2
import numpy as np
import pytest

from facetrail.core.roi_geometry import ROI_CENTER, ROI_X
from facetrail.track.status import EMPTY, KEYFRAME, OFF_CENTER, PREDICTED, PREDICTED_KEYFRAME, REJECTED, get_face_mask
from facetrail.track.trajectories import (
    LANDMARK_NETWORK,
    MAX_ATTEMPTS,
    TRACKING_NETWORK,
    apply_network_results,
    reject_unconfirmed_runs,
    select_for_alignment,
    select_for_prediction,
)
from support.trajectories import add_detection, apply_fake_network_results, make_predicted_run, make_roi, make_states

CELL_SIZE_PX = 16 + 16j


def select_in_static_video(states):
    """Return the flat indices, as a list, and the ROIs that the tracking network gets in uniform thumbnails."""
    thumbnails = np.zeros((states.shape[1], 30, 40), np.uint8)
    flat_indices, _, rois = select_for_prediction(states, thumbnails, CELL_SIZE_PX)
    return flat_indices.tolist(), rois


def list_alignment_columns(states, is_exact=False):
    """Return the columns of the first trajectory that the landmark network must process."""
    is_selected, _ = select_for_alignment(states, is_exact)
    return np.flatnonzero(is_selected[0]).tolist()


@pytest.mark.parametrize(
    ("network_results", "expected_status"),
    [
        ([(TRACKING_NETWORK, 0)], PREDICTED),
        ([(TRACKING_NETWORK, 20)], OFF_CENTER),
        ([(TRACKING_NETWORK, 100)], EMPTY),
        ([(TRACKING_NETWORK, 20), (TRACKING_NETWORK, None)], EMPTY),
        ([(TRACKING_NETWORK, 20), (LANDMARK_NETWORK, 20)], KEYFRAME),
        ([(TRACKING_NETWORK, 0), (LANDMARK_NETWORK, 0)], PREDICTED_KEYFRAME),
        ([(TRACKING_NETWORK, 0), (LANDMARK_NETWORK, 30)], KEYFRAME),
        ([(TRACKING_NETWORK, 0), (LANDMARK_NETWORK, None)], REJECTED),
        ([(LANDMARK_NETWORK, None)], EMPTY),
        ([(LANDMARK_NETWORK, 0), (TRACKING_NETWORK, None)], KEYFRAME),
        ([(LANDMARK_NETWORK, 0), (TRACKING_NETWORK, 0)], PREDICTED_KEYFRAME),
    ],
)
def test_network_results_lead_to_the_expected_status(network_results, expected_status):
    """Each result is a network and the face's offset from the crop's center in pixels, or None for no face."""
    states = make_states(1, 2)
    for network, offset_px in network_results:
        face_roi = make_roi(200 + (offset_px or 0))
        apply_fake_network_results(states, network, [1], make_roi(200), face_roi, is_face=offset_px is not None)
    assert states["status"][0, 1] == expected_status


def test_the_tracking_network_gets_every_fourth_column_and_the_last_before_the_others():
    states = make_states(1, 11)
    add_detection(states, 0, make_roi())
    for expected_columns in ([4, 8, 10], [1, 2, 3, 5, 6, 7, 9]):
        flat_indices, rois = select_in_static_video(states)
        assert flat_indices == expected_columns
        assert (rois == make_roi()).all()
        apply_fake_network_results(states, TRACKING_NETWORK, flat_indices, make_roi())
    assert select_in_static_video(states)[0] == []


def test_crops_move_with_the_motion_in_the_thumbnails():
    texture = cv2.GaussianBlur(np.random.default_rng(0).normal(0, 1, (30, 40)), (0, 0), 2)
    texture = (128 + 40 * texture / texture.std()).clip(0, 255).astype(np.uint8)
    thumbnails = np.stack([np.roll(texture, column, 1) for column in range(5)])  # one cell to the right in each frame
    states = make_states(1, 5)
    add_detection(states, 0, make_roi(200, 200))
    _, frame_indices, rois = select_for_prediction(states, thumbnails, CELL_SIZE_PX)
    assert frame_indices.tolist() == [3]
    assert rois[0, ROI_CENTER] == pytest.approx([200 + 4 * CELL_SIZE_PX.real, 200], abs=8)


def test_an_off_center_face_is_cropped_again_a_limited_number_of_times():
    states = make_states(1, 2)
    roi = make_roi(200)
    for attempt in range(1, MAX_ATTEMPTS + 1):
        face_roi = make_roi(roi[ROI_X] + 30)
        apply_fake_network_results(states, TRACKING_NETWORK, [1], roi, face_roi)
        flat_indices, rois = select_in_static_video(states)
        if attempt < MAX_ATTEMPTS:
            assert rois.tolist() == [face_roi.tolist()]
        roi = face_roi
    assert flat_indices == []


def test_a_failed_attempt_is_not_repeated_in_the_same_roi():
    states = make_states(1, 2)
    add_detection(states, 0, make_roi())
    assert select_in_static_video(states)[0] == [1]
    apply_fake_network_results(states, TRACKING_NETWORK, [1], make_roi(), is_face=False)
    assert select_in_static_video(states)[0] == []
    assert list_alignment_columns(states) == [1]
    apply_fake_network_results(states, LANDMARK_NETWORK, [1], make_roi(), is_face=False)
    assert list_alignment_columns(states) == []


def test_the_landmark_network_gets_the_ends_of_a_run_and_their_empty_neighbors():
    states = make_states(1, 11)
    apply_fake_network_results(states, TRACKING_NETWORK, range(3, 8), make_roi())
    assert list_alignment_columns(states) == [2, 3, 7, 8]
    assert list_alignment_columns(states, is_exact=True) == [2, 3, 4, 5, 6, 7, 8]


def test_twice_as_many_faces_are_checked_next_to_a_rejected_run():
    states = make_predicted_run(12)
    apply_fake_network_results(states, LANDMARK_NETWORK, [11, 12], make_roi(), is_face=False)
    assert list_alignment_columns(states) == [7, 8, 9, 10]


def test_a_face_that_two_trajectories_find_goes_to_the_one_that_predicted_it_better():
    states = make_states(2, 2)
    input_rois = np.array([make_roi(170), make_roi(198)])
    face_rois = np.array([make_roi(200), make_roi(200)])
    apply_network_results(states, TRACKING_NETWORK, np.array([1, 3]), input_rois, face_rois, np.ones(2, bool))
    assert states["status"][:, 1].tolist() == [EMPTY, PREDICTED]


def test_only_runs_that_are_connected_to_a_confirmed_face_survive():
    states = make_states(1, 7)
    add_detection(states, 1, make_roi(200))
    apply_fake_network_results(states, TRACKING_NETWORK, [2, 3], make_roi(200))
    apply_fake_network_results(states, TRACKING_NETWORK, [4, 5], make_roi(400))
    reject_unconfirmed_runs(states)
    assert states["status"][0].tolist() == [EMPTY, KEYFRAME, PREDICTED, PREDICTED, REJECTED, REJECTED, EMPTY]


@pytest.mark.parametrize(
    ("column", "x_px", "expected_index"),
    [(2, 260, 0), (2, 600, 1), (1, 205, -1), (1, 320, 1)],
    ids=["near", "far", "duplicate", "same frame"],
)
def test_a_detection_is_assigned_to_a_near_trajectory_that_has_no_face_in_its_frame(column, x_px, expected_index):
    states = make_states(2, 3)
    add_detection(states, 1, make_roi(200))
    assert add_detection(states, column, make_roi(x_px), trajectory_count=1) == expected_index


@pytest.mark.parametrize(("is_low_quality", "expected_x_px"), [(False, 205), (True, 200)])
def test_only_a_good_detection_replaces_a_low_quality_face(is_low_quality, expected_x_px):
    states = make_states(2, 2)
    add_detection(states, 1, make_roi(200), is_low_quality=True)
    add_detection(states, 1, make_roi(205), trajectory_count=1, is_low_quality=is_low_quality)
    [state] = states[get_face_mask(states)]
    assert state["roi"][ROI_X] == expected_x_px
    assert state["is_low_quality"] == is_low_quality
