"""Builds the states of trajectories through the transitions that the tracker applies, without any network."""

import numpy as np

from facetrail.track.trajectories import (
    LANDMARK_NETWORK,
    TRACK_STATE,
    TRACKING_NETWORK,
    apply_network_results,
    assign_detections,
)

ROI_SIDE_PX = 120.0


def make_roi(x_px=200.0, y_px=200.0, side_px=ROI_SIDE_PX):
    """Return an upright ROI [4]."""
    return np.array([x_px, y_px, side_px, 0.0])


def make_states(trajectory_count, column_count):
    """Return empty states [trajectory_count, column_count]."""
    return np.zeros((trajectory_count, column_count), TRACK_STATE)


def add_detection(states, column, roi, trajectory_count=0, is_low_quality=False):
    """Assign one detected face to `states`, of which `trajectory_count` rows are in use. Return its row, or -1."""
    return assign_detections(states, np.array([column]), np.array([roi]), np.array([is_low_quality]), trajectory_count)[
        0
    ]


def apply_fake_network_results(states, network, flat_indices, input_roi, face_roi=None, is_face=True):
    """Apply the same result of `network` at each of `flat_indices`. By default the face fills the crop `input_roi`."""
    result_count = len(flat_indices)
    input_rois = np.tile(input_roi, (result_count, 1))
    face_rois = input_rois if face_roi is None else np.tile(face_roi, (result_count, 1))
    apply_network_results(
        states, network, np.array(flat_indices), input_rois, face_rois, np.full(result_count, is_face)
    )


def make_predicted_run(frame_count):
    """Return states [1, 1 + frame_count] of a static face: predicted in every frame, with a keyframe at each end."""
    states = make_states(1, 1 + frame_count)
    apply_fake_network_results(states, TRACKING_NETWORK, range(1, 1 + frame_count), make_roi())
    apply_fake_network_results(states, LANDMARK_NETWORK, [1, frame_count], make_roi())
    return states
