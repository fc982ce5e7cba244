"""Trajectories: where the faces are in each frame of a window, and which ROIs the two networks must process next.

A trajectory holds the faces that lie near each other from frame to frame. Whether those are one person is decided
later, by the `TrackAssociator`. `states` [T, C] has a row for each of T trajectories. Column 0 is the frame before the
window, and column c is the window's frame c - 1. A flat index is an index into `states.ravel()`. Positions and
displacements are complex numbers, x + yj, and distances are in ROI sides unless their names end in `_px`.
"""

from typing import Any

import numpy as np

from facetrail.align.alignment_records import is_off_center
from facetrail.core.matching import are_same_face, compute_roi_pair_distance, compute_roll_difference_rad
from facetrail.core.roi_geometry import ROI_COLUMN_COUNT, ROI_ROLL, ROI_SIDE, ROI_X, ROI_Y
from facetrail.track.motion import estimate_displacement
from facetrail.track.status import (
    KEYFRAME,
    REJECTED,
    apply_alignment,
    apply_detection,
    apply_prediction,
    has_face,
    has_prediction,
    is_keyframe,
    reject_face,
)
from facetrail_kernels.compilation import jit_cached, jit_internal

# Indices into the per-network fields of a state.
TRACKING_NETWORK = 0
LANDMARK_NETWORK = 1

# The tracking network first processes the columns at this stride, which centers the crops of the columns between.
COARSE_STRIDE = 4
# The maximum number of times that one network processes one state.
MAX_ATTEMPTS = 4
# The maximum distance that a face may move from one frame to the next.
MAX_STEP_DISTANCE = 0.6
# The maximum change of roll from one frame to the next.
MAX_ROLL_STEP_RAD = 0.7
# The maximum ratio of a face's sizes in two consecutive frames.
MAX_SIZE_RATIO = 1.4
# Two ROIs within this distance count as the same: an attempt is not repeated, and an alignment matches a prediction.
SAME_ROI_DISTANCE = 0.12
# A displacement that was estimated further than this from the face is estimated again.
STALE_DISPLACEMENT_DISTANCE = 0.25
# The maximum distance between a detection and a trajectory that it is assigned to.
MAX_ASSIGNMENT_DISTANCE = 1.5
# The centering tolerance of a first prediction, in multiples of the limits of an off-center face. It is strict because
# the tracking network's errors depend on a face's position in its crop, which would show as drift.
CENTERING_TOLERANCE = 1.0
# The maximum of that tolerance, which grows with each further prediction and for small faces.
MAX_CENTERING_TOLERANCE = 3.0
# The same tolerance in the coarse pass. A face that is further off-center would misplace its neighbors' crops.
COARSE_CENTERING_TOLERANCE = 2 * MAX_CENTERING_TOLERANCE
# Below this ROI side, tolerances widen in inverse proportion to it, since the networks' relative jitter does.
SMALL_ROI_SIDE_PX = 110

# One trajectory in one frame. `status.py` defines the last four fields, and alone changes them.
TRACK_STATE = np.dtype(
    [
        ("roi", "f8", ROI_COLUMN_COUNT),  # the face's ROI. In column 0 of a lost trajectory, its last ROI
        ("displacement_px", "c16"),  # from the previous frame, estimated in the thumbnails
        ("displacement_origin_px", "c16"),  # the position for which that was estimated
        ("attempted_rois", "f8", (2, ROI_COLUMN_COUNT)),  # the last ROI that each network processed
        ("attempt_counts", "i1", 2),  # for each network
        ("prediction_count", "i1"),  # the tracking network's attempts that were accepted
        ("status", "i1"),
        ("is_present", "?"),  # whether the status is one with a face
        ("is_confirmed", "?"),  # confident enough that its run of connected faces is not rejected
        ("is_low_quality", "?"),  # the alignment's quality is below LOW_QUALITY_THRESHOLD
    ],
    align=True,
)


@jit_internal
def _copy_roi(source_roi: np.ndarray, target_roi: np.ndarray) -> None:
    """Copy `source_roi` [4] into `target_roi` [4]. A loop compiles and runs faster than a slice assignment."""
    for i in range(ROI_COLUMN_COUNT):
        target_roi[i] = source_roi[i]


@jit_internal
def _is_plausible_motion(roi: np.ndarray, other_roi: np.ndarray) -> bool:
    """Return whether two ROIs [4] are close enough in roll, size and position to be one face in consecutive frames."""
    larger_side_px = max(roi[ROI_SIDE], other_roi[ROI_SIDE])
    smaller_side_px = min(roi[ROI_SIDE], other_roi[ROI_SIDE])
    return (
        abs(compute_roll_difference_rad(roi, other_roi)) < MAX_ROLL_STEP_RAD
        and larger_side_px < MAX_SIZE_RATIO * smaller_side_px
        and compute_roi_pair_distance(roi, other_roi) < MAX_STEP_DISTANCE
    )


@jit_internal
def is_connected_to_previous(trajectory: np.ndarray, column: int) -> bool:
    """Return whether `column` and `column - 1` of `trajectory` [C] both have faces, with a plausible motion between."""
    if column <= 0 or column >= len(trajectory):
        return False
    state, previous_state = trajectory[column], trajectory[column - 1]
    return has_face(state) and has_face(previous_state) and _is_plausible_motion(state.roi, previous_state.roi)


@jit_internal
def _find_nearest_face_column(trajectory: np.ndarray, column: int, direction: int) -> int:
    """Return the nearest column with a face after `column` (`direction` 1) or before it (-1), or -1 if none has one."""
    column += direction
    while 0 <= column < len(trajectory) and not has_face(trajectory[column]):
        column += direction
    return column if column < len(trajectory) else -1


@jit_internal
def _update_displacements(
    trajectory: np.ndarray, thumbnails: np.ndarray, cell_size_px: complex, scratch_roi: np.ndarray
) -> None:
    """Estimate the missing or stale displacements of `trajectory` [C] in `thumbnails` [C, rows, columns].

    It iterates forward from each face through the columns without one, and backward from the first face. `cell_size_px`
    is the width (real) and height (imaginary) of a thumbnail cell. `scratch_roi` [4] is overwritten.
    """
    first_face_column = _find_nearest_face_column(trajectory, -1, 1)
    if first_face_column < 0:
        return
    for direction in (1, -1):
        motion_px = 0j  # from one column to the next in `direction`
        last_column = len(trajectory) - 1 if direction > 0 else 0
        for column in range(first_face_column, last_column, direction):
            state = trajectory[column]
            next_column = column + direction
            later_state = trajectory[max(column, next_column)]  # it stores the displacement between the two
            if has_face(state):
                _copy_roi(state.roi, scratch_roi)
                if column == 0:
                    motion_px = state.displacement_px
            center_px = complex(scratch_roi[ROI_X], scratch_roi[ROI_Y])
            is_needed = not (has_face(state) and has_face(trajectory[next_column]))
            stale_distance_px = STALE_DISPLACEMENT_DISTANCE * scratch_roi[ROI_SIDE]
            if is_needed and abs(center_px - later_state.displacement_origin_px) > stale_distance_px:
                later_state.displacement_origin_px = center_px
                later_state.displacement_px = direction * estimate_displacement(
                    thumbnails[column], thumbnails[next_column], cell_size_px, scratch_roi, motion_px
                )
            motion_px = direction * later_state.displacement_px
            scratch_roi[ROI_X] += motion_px.real
            scratch_roi[ROI_Y] += motion_px.imag


@jit_internal
def _sum_displacements(trajectory: np.ndarray, source_column: int, target_column: int) -> complex:
    """Return the displacement in pixels, as x + yj, from `source_column` to `target_column`, in either order."""
    total_px = 0j
    for column in range(min(source_column, target_column), max(source_column, target_column)):
        total_px += trajectory[column + 1].displacement_px
    return total_px if target_column > source_column else -total_px


@jit_internal
def _predict_roi(trajectory: np.ndarray, column: int, output_roi: np.ndarray) -> int:
    """Write the expected ROI of `column` to `output_roi` [4]. Return the nearest other column with a face, or -1.

    The ROI is that nearest face's, moved by the estimated displacements. Within a short gap it is also interpolated
    toward the face on the other side. If no column has a face, it is the ROI that column 0 stores.
    """
    previous_column = _find_nearest_face_column(trajectory, column, -1)
    next_column = _find_nearest_face_column(trajectory, column, 1)
    if next_column < 0 or (previous_column >= 0 and column - previous_column <= next_column - column):
        source_column, opposite_column = previous_column, next_column
    else:
        source_column, opposite_column = next_column, previous_column
    source_roi = trajectory[max(0, source_column)].roi
    shift_px = _sum_displacements(trajectory, source_column, column) if source_column >= 0 else 0j
    _copy_roi(source_roi, output_roi)
    gap_length = next_column - previous_column
    if opposite_column >= 0 and gap_length <= 2 * COARSE_STRIDE:
        opposite_roi = trajectory[opposite_column].roi
        gap_fraction = abs(column - source_column) / gap_length
        # The motion that the displacements leave unexplained is distributed evenly over the gap.
        motion_px = complex(opposite_roi[ROI_X] - source_roi[ROI_X], opposite_roi[ROI_Y] - source_roi[ROI_Y])
        residual_px = motion_px - _sum_displacements(trajectory, source_column, opposite_column)
        shift_px += gap_fraction * residual_px
        output_roi[ROI_SIDE] = source_roi[ROI_SIDE] + gap_fraction * (opposite_roi[ROI_SIDE] - source_roi[ROI_SIDE])
        output_roi[ROI_ROLL] = source_roi[ROI_ROLL] + gap_fraction * compute_roll_difference_rad(
            source_roi, opposite_roi
        )
    output_roi[ROI_X] = source_roi[ROI_X] + shift_px.real
    output_roi[ROI_Y] = source_roi[ROI_Y] + shift_px.imag
    return source_column


@jit_internal
def _is_attempt_allowed(state: Any, network_index: int, roi: np.ndarray) -> bool:
    """Return whether the network at `network_index` may process `roi` [4] for `state`.

    It must have made fewer than MAX_ATTEMPTS attempts, and `roi` must be further than SAME_ROI_DISTANCE from the ROI of
    the last one, if any.
    """
    attempt_count = state.attempt_counts[network_index]
    if attempt_count == 0:
        return True
    return (
        attempt_count < MAX_ATTEMPTS
        and compute_roi_pair_distance(state.attempted_rois[network_index], roi) > SAME_ROI_DISTANCE
    )


@jit_internal
def _is_prediction_needed(state: Any, is_coarse_pass: bool) -> bool:
    """Return whether the tracking network must process the face of `state`, for the first time or in a better crop."""
    if has_prediction(state) or state.prediction_count >= MAX_ATTEMPTS:
        return False
    if state.attempt_counts[TRACKING_NETWORK] == 0:
        return not is_coarse_pass
    tolerance = COARSE_CENTERING_TOLERANCE if is_coarse_pass else CENTERING_TOLERANCE
    return is_off_center(state.roi, state.attempted_rois[TRACKING_NETWORK], tolerance)


@jit_cached
def select_for_prediction(
    states: np.ndarray, thumbnails: np.ndarray, cell_size_px: complex
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the flat indices [N], frame indices [N] and ROIs [N, 4] that the tracking network must process next.

    A trajectory gets the coarse pass, over every `COARSE_STRIDE`-th column and the last, until that selects nothing,
    and then the columns between. The displacements of `states` [T, C] are updated from `thumbnails` [C, rows, columns].
    `cell_size_px` is the width (real) and height (imaginary) of a thumbnail cell.
    """
    flat_and_frame_indices = np.empty((2, states.size), np.int64)
    rois = np.empty((states.size + 1, ROI_COLUMN_COUNT))  # the first unused row is scratch space
    selected_count = 0
    for trajectory_index in range(len(states)):
        trajectory = states[trajectory_index]
        initial_count = selected_count
        _update_displacements(trajectory, thumbnails, cell_size_px, rois[selected_count])
        for is_coarse_pass in (True, False):
            if selected_count > initial_count:
                break
            for column in range(1, len(trajectory)):
                state = trajectory[column]
                roi = rois[selected_count]
                is_coarse_column = column % COARSE_STRIDE == 0 or column == len(trajectory) - 1
                if has_face(state):
                    _copy_roi(state.roi, roi)
                    needs_prediction = _is_prediction_needed(state, is_coarse_pass)
                elif state.status == REJECTED or is_coarse_column != is_coarse_pass:
                    continue
                else:
                    source_column = _predict_roi(trajectory, column, roi)
                    is_near_face = source_column >= 0 and abs(column - source_column) <= COARSE_STRIDE
                    is_first_attempt = is_coarse_pass and state.attempt_counts[TRACKING_NETWORK] == 0
                    needs_prediction = (is_near_face or is_first_attempt) and _is_attempt_allowed(
                        state, TRACKING_NETWORK, roi
                    )
                if needs_prediction and roi[ROI_SIDE] > 0:
                    flat_and_frame_indices[0, selected_count] = trajectory_index * len(trajectory) + column
                    flat_and_frame_indices[1, selected_count] = column - 1
                    selected_count += 1
    return flat_and_frame_indices[0, :selected_count], flat_and_frame_indices[1, :selected_count], rois[:selected_count]


@jit_internal
def _count_consecutive_states(trajectory: np.ndarray, column: int, direction: int, status: int) -> int:
    """Return the number of consecutive states that have `status`, from `column` on in `direction` (1 or -1)."""
    state_count = 0
    while 0 <= column < len(trajectory) and trajectory[column].status == status:
        column += direction
        state_count += 1
    return state_count


@jit_internal
def _is_inside_predicted_run(trajectory: np.ndarray, column: int) -> bool:
    """Return whether `column` and both of its neighbors have predictions, and are connected to each other."""
    return (
        has_prediction(trajectory[column])
        and is_connected_to_previous(trajectory, column)
        and is_connected_to_previous(trajectory, column + 1)
        and has_prediction(trajectory[column - 1])
        and has_prediction(trajectory[column + 1])
    )


@jit_cached
def select_for_alignment(states: np.ndarray, is_exact: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask [T, C] of the `states` that the landmark network must process next, and their ROIs [T, C, 4].

    These are the ends of each run of predictions (with `is_exact`, every face) and the empty columns next to a face.
    Where the two networks keep disagreeing, the number of columns selected at once grows geometrically. The ROIs are
    valid wherever the mask is set or a column other than 0 has a face.
    """
    is_selected = np.zeros(states.shape, np.bool_)
    rois = np.empty((*states.shape, ROI_COLUMN_COUNT))
    for trajectory_index in range(len(states)):
        trajectory = states[trajectory_index]
        for column in range(1, len(trajectory)):
            state = trajectory[column]
            roi = rois[trajectory_index, column]
            if has_face(state):
                _copy_roi(state.roi, roi)
                if not is_keyframe(state):
                    is_selected[trajectory_index, column] = is_exact or not _is_inside_predicted_run(trajectory, column)
            elif state.status != REJECTED:
                source_column = _predict_roi(trajectory, column, roi)
                if source_column < 0:
                    continue
                # The range grows with the run of faces that only the landmark network found.
                direction = 1 if source_column > column else -1
                keyframe_count = _count_consecutive_states(trajectory, source_column, direction, KEYFRAME)
                if abs(column - source_column) <= 1 + 2 * keyframe_count:
                    is_selected[trajectory_index, column] = _is_attempt_allowed(state, LANDMARK_NETWORK, roi)
        # Next to a run of rejected faces, twice as many columns as the run has are selected.
        for column in range(1, len(trajectory)):
            for direction in (-1, 1):
                rejected_count = _count_consecutive_states(trajectory, column, -direction, REJECTED)
                for offset in range(1, 1 + 2 * rejected_count):
                    neighbor_column = column + direction * offset
                    if neighbor_column <= 0 or neighbor_column >= len(trajectory):
                        break
                    if has_face(trajectory[neighbor_column]) and not is_keyframe(trajectory[neighbor_column]):
                        is_selected[trajectory_index, neighbor_column] = True
    return is_selected, rois


@jit_internal
def _find_duplicate(states: np.ndarray, column: int, roi: np.ndarray, excluded_index: int) -> int:
    """Return the first trajectory other than `excluded_index` that has the face of `roi` [4] in `column`, or -1."""
    for trajectory_index in range(len(states)):
        state = states[trajectory_index, column]
        if trajectory_index != excluded_index and has_face(state) and are_same_face(state.roi, roi):
            return trajectory_index
    return -1


@jit_internal
def _pop_min_cost_index(costs: np.ndarray) -> int:
    """Return the index of the first minimum of `costs` [N], and replace that cost by infinity."""
    min_index = 0
    min_cost = costs[0]
    for index in range(len(costs)):
        if costs[index] < min_cost:
            min_index = index
            min_cost = costs[index]
    costs[min_index] = np.inf
    return min_index


@jit_cached
def apply_network_results(
    states: np.ndarray,
    network_index: int,
    flat_indices: np.ndarray,
    input_rois: np.ndarray,
    face_rois: np.ndarray,
    is_face: np.ndarray,
) -> None:
    """Update `states` [T, C] at `flat_indices` [N] with one network's results in the crops `input_rois` [N, 4].

    A result is accepted if `is_face` [N] is set, its ROI in `face_rois` [N, 4] is near the crop, and no other
    trajectory has that face. Where one face passes behind another, the visible one therefore goes to the trajectory
    that predicted it best, and trajectories that had a face before the window take precedence. `network_index` is
    TRACKING_NETWORK or LANDMARK_NETWORK.
    """
    column_count = states.shape[1]
    costs = np.empty(len(flat_indices))
    for n in range(len(flat_indices)):
        costs[n] = compute_roi_pair_distance(input_rois[n], face_rois[n])
        if not has_face(states[flat_indices[n] // column_count, 0]):
            costs[n] += 1
    for _ in range(len(flat_indices)):
        n = _pop_min_cost_index(costs)
        trajectory_index, column = divmod(flat_indices[n], column_count)
        state = states[trajectory_index, column]
        input_roi, face_roi = input_rois[n], face_rois[n]
        is_accepted = (
            is_face[n]
            and _is_plausible_motion(input_roi, face_roi)
            and _find_duplicate(states, column, face_roi, trajectory_index) < 0
        )
        state.attempt_counts[network_index] += 1
        _copy_roi(input_roi, state.attempted_rois[network_index])
        if network_index == TRACKING_NETWORK:
            is_centered = False
            if is_accepted:
                state.prediction_count += 1
                size_factor = max(1.0, SMALL_ROI_SIDE_PX / input_roi[ROI_SIDE])
                tolerance = min(MAX_CENTERING_TOLERANCE, CENTERING_TOLERANCE * state.prediction_count * size_factor)
                is_centered = not is_off_center(face_roi, input_roi, tolerance)
                _copy_roi(face_roi, state.roi)
            apply_prediction(state, is_accepted, is_centered)
        elif is_accepted:
            apply_alignment(state, compute_roi_pair_distance(state.roi, face_roi) < SAME_ROI_DISTANCE)
            if not has_prediction(state):
                _copy_roi(face_roi, state.roi)
        else:
            reject_face(state)


@jit_cached
def reject_unconfirmed_runs(states: np.ndarray) -> None:
    """Reject every run of connected faces in `states` [T, C] that contains no confirmed state."""
    for trajectory in states:
        run_start = 0
        is_run_confirmed = False
        for column in range(len(trajectory) + 1):
            if not is_connected_to_previous(trajectory, column):
                if not is_run_confirmed:
                    for run_column in range(run_start, column):
                        reject_face(trajectory[run_column])
                run_start = column
                is_run_confirmed = False
            if column < len(trajectory) and trajectory[column].is_confirmed:
                is_run_confirmed = True


@jit_cached
def assign_detections(
    states: np.ndarray, columns: np.ndarray, rois: np.ndarray, is_low_quality: np.ndarray, trajectory_count: int
) -> np.ndarray:
    """Insert detected faces into the nearest trajectories, or into new ones. Return their trajectory indices [N].

    The faces have `columns` [N], `rois` [N, 4] and `is_low_quality` [N]. The first `trajectory_count` rows of `states`
    are in use, and N zeroed rows must follow. A face that a trajectory already has gets the index -1, unless the known
    face is of low quality and the new one is not, which then replaces it.
    """
    trajectory_indices = np.full(len(columns), -1)
    predicted_roi = np.empty(ROI_COLUMN_COUNT)
    for n in range(len(columns)):
        column = columns[n]
        roi = rois[n]
        duplicate_index = _find_duplicate(states, column, roi, -1)
        while duplicate_index >= 0 and states[duplicate_index, column].is_low_quality and not is_low_quality[n]:
            reject_face(states[duplicate_index, column])
            duplicate_index = _find_duplicate(states, column, roi, -1)
        if duplicate_index >= 0:
            continue
        nearest_index = trajectory_count
        min_distance = MAX_ASSIGNMENT_DISTANCE
        for trajectory_index in range(trajectory_count):
            if has_face(states[trajectory_index, column]):
                continue
            source_column = _predict_roi(states[trajectory_index], column, predicted_roi)
            source_roi = states[trajectory_index, max(0, source_column)].roi
            distance = min(compute_roi_pair_distance(predicted_roi, roi), compute_roi_pair_distance(source_roi, roi))
            if distance < min_distance:
                nearest_index = trajectory_index
                min_distance = distance
        trajectory_indices[n] = nearest_index
        trajectory_count = max(trajectory_count, nearest_index + 1)
        state = states[nearest_index, column]
        apply_detection(state, is_low_quality[n])
        state.attempt_counts[TRACKING_NETWORK] = 0
        _copy_roi(roi, state.roi)
    return trajectory_indices
