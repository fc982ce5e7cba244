"""Selects the keyframes of a trajectory, and corrects the tracking network's predictions between them.

A keyframe is a frame in which the landmark network aligns the face. A prediction is corrected by the tracking network's
errors at the keyframes on both sides. A frame whose prediction is unlike both, as in a blink, becomes a keyframe too.

Points are complex numbers, x + yj, so that a rotation with scaling is one multiplication. Lengths are in ROI sides
unless their names end in `_px`. A run is a sequence of N connected frames that all have predictions, and L is the
number of landmarks.
"""

from typing import Any, NamedTuple

import numpy as np

from facetrail.core.roi_geometry import ROI_ROLL, ROI_SIDE, ROI_X, ROI_Y
from facetrail.core.schemes import Scheme
from facetrail.track.status import VERIFIED, has_face, has_prediction, is_keyframe, mark_verified
from facetrail.track.trajectories import SMALL_ROI_SIDE_PX, is_connected_to_previous
from facetrail_kernels.compilation import jit_cached, jit_internal

# A frame becomes a keyframe if it differs from each of its two keyframes by one of the next five limits.
# The mean distance over all landmarks.
MAX_SHAPE_CHANGE = 0.034
# The mean distance within a group of the face's outline, relative to the group's centroid.
MAX_OUTLINE_CHANGE = 0.03
# The same within any other group.
MAX_GROUP_CHANGE = 0.015
# The change of the eye openness.
MAX_EYE_OPENNESS_CHANGE = 0.004
# The mean change of visibility within a group.
MAX_VISIBILITY_CHANGE = 0.36

# If two keyframes' prediction errors differ by this mean distance, the frame midway between them becomes a keyframe.
MAX_ERROR_DIFFERENCE = 0.025
# A prediction with this face score or less becomes a keyframe.
MIN_PREDICTION_SCORE = 0.5
# The number of frames on each side of a blink's minimum in which the open eye is looked for.
BLINK_RADIUS_FRAMES = 4
# The minimum depth of a blink, in multiples of the noise of the eye openness.
MIN_BLINK_SIGNAL_TO_NOISE = 3.0
# A frame belongs to a blink's minimum if it lies at most this fraction of its depth above the lowest openness.
BLINK_MINIMUM_TOLERANCE = 0.25
# The strength of the priors of the interpolation weights. Where a group differs by less than this between two
# keyframes, its weight follows that of the entire face, which in turn follows the time.
WEIGHT_PRIOR_DISTANCE = 0.01
# The distance that a change of visibility by 1 is equivalent to in those weights.
VISIBILITY_DISTANCE = 0.1
# A shorter run has no frame between its two ends.
MIN_RUN_LENGTH = 3


class LandmarkGroups(NamedTuple):
    """The G groups of a scheme's landmarks (eyes, brows, lips and so on), as arrays for compiled code."""

    group_indices: np.ndarray  # uint32 [L]: the group of each landmark
    sorted_landmarks: np.ndarray  # uint32 [L]: the landmark indices, sorted by group
    offsets: np.ndarray  # int [G + 1]: where each group starts in `sorted_landmarks`
    landmark_weights: np.ndarray  # [L]: the weight of each landmark in its group's mean
    max_changes: np.ndarray  # [G]: MAX_OUTLINE_CHANGE or MAX_GROUP_CHANGE
    eye_weights: np.ndarray  # [L]: the weight of each landmark in the mean over both eyes

    @staticmethod
    def from_scheme(scheme: Scheme) -> LandmarkGroups:
        """Return the groups that `scheme` defines."""
        membership = np.array([np.isin(np.arange(len(scheme)), landmarks) for landmarks in scheme.parts.values()])
        group_sizes = membership.sum(1)
        landmark_weights = (1 / group_sizes) @ membership
        is_eye = membership[:, scheme.left_eye + scheme.right_eye].any(1)
        eye_weights = landmark_weights * (is_eye @ membership) / is_eye.sum()
        is_outline = membership[:, scheme.outline].sum(1) > group_sizes / 2
        max_changes = np.where(is_outline, MAX_OUTLINE_CHANGE, MAX_GROUP_CHANGE)
        group_indices = membership.argmax(0).astype(np.uint32)
        sorted_landmarks = np.argsort(group_indices, kind="stable").astype(np.uint32)
        offsets = group_indices[sorted_landmarks].searchsorted(np.arange(len(membership) + 1))
        return LandmarkGroups(group_indices, sorted_landmarks, offsets, landmark_weights, max_changes, eye_weights)


class NormalizedShapes(NamedTuple):
    """N predictions, each decomposed into a similarity transform and a shape."""

    centroid_px: np.ndarray  # complex [N]
    axis_px: np.ndarray  # complex [N]: the face's x axis, one ROI side long
    points: np.ndarray  # complex [N, L]: the landmarks without the face's translation, scale and rotation
    local_points: np.ndarray  # complex [N, L]: `points` relative to the centroids of their groups
    eye_openness: np.ndarray  # [N]: the mean distance of the eyes' landmarks from their horizontal center lines


@jit_internal
def _compute_magnitude(z: complex) -> float:
    """Return abs(z) in single precision, which is faster."""
    return np.sqrt(np.float32(z.real**2 + z.imag**2))


@jit_internal
def _get_point_px(record: Any, landmark_index: int) -> complex:
    """Return one landmark of `record`, a prediction or an alignment, as a complex number."""
    return complex(record.points_px[landmark_index, 0], record.points_px[landmark_index, 1])


@jit_cached
def normalize_shapes(predictions: np.ndarray, groups: LandmarkGroups) -> NormalizedShapes:
    """Return the normalized shapes of `predictions` [N] of one face.

    The first is normalized by its ROI. Each other one is rotated and scaled onto the first by least squares.
    """
    frame_count = len(predictions)
    landmark_count = len(groups.landmark_weights)
    centroids_px = np.empty(frame_count, np.complex128)
    axes_px = np.empty(frame_count, np.complex128)
    points = np.empty((frame_count, landmark_count), np.complex128)
    local_points = np.empty((frame_count, landmark_count), np.complex128)
    eye_openness = np.empty(frame_count)
    for n in range(frame_count):
        prediction = predictions[n]
        sum_px = 0j
        for i in range(landmark_count):
            sum_px += _get_point_px(prediction, i)
        centroid_px = sum_px * (1 / landmark_count)
        centroids_px[n] = centroid_px
        if n == 0:
            roi = prediction.roi
            axes_px[n] = roi[ROI_SIDE] * complex(np.cos(roi[ROI_ROLL]), np.sin(roi[ROI_ROLL]))
        else:
            inner_product_px = 0j
            squared_norm = 0.0
            for i in range(landmark_count):
                inner_product_px += (_get_point_px(prediction, i) - centroid_px) * points[0, i].conjugate()
                squared_norm += points[0, i].real ** 2 + points[0, i].imag ** 2
            axes_px[n] = inner_product_px / squared_norm
        inverse_axis = 1 / axes_px[n]
        openness = 0.0
        for group_index in range(len(groups.max_changes)):
            landmark_indices = groups.sorted_landmarks[groups.offsets[group_index] : groups.offsets[group_index + 1]]
            group_centroid = 0j
            for i in landmark_indices:
                point = (_get_point_px(prediction, i) - centroid_px) * inverse_axis
                points[n, i] = point
                group_centroid += complex(
                    point.real * groups.landmark_weights[i], point.imag * groups.landmark_weights[i]
                )
            for i in landmark_indices:
                local_point = points[n, i] - group_centroid
                local_points[n, i] = local_point
                openness += abs(local_point.imag) * groups.eye_weights[i]
        eye_openness[n] = openness
    return NormalizedShapes(centroids_px, axes_px, points, local_points, eye_openness)


@jit_internal
def _find_run_end(trajectory: np.ndarray, run_start: int) -> int:
    """Return the exclusive end column of the run that begins at the column `run_start` of `trajectory` [C].

    The result is `run_start + 1` if that column has no prediction.
    """
    run_end = run_start + 1
    if has_prediction(trajectory[run_start]):
        while is_connected_to_previous(trajectory, run_end) and has_prediction(trajectory[run_end]):
            run_end += 1
    return run_end


@jit_internal
def _compute_size_weight(shapes: NormalizedShapes, frame_index: int) -> float:
    """Return the ROI side in `frame_index` divided by SMALL_ROI_SIDE_PX, at most 1. It discounts shape changes."""
    return min(1.0, _compute_magnitude(shapes.axis_px[frame_index]) / SMALL_ROI_SIDE_PX)


@jit_internal
def _compute_dissimilarity(
    predictions: np.ndarray, shapes: NormalizedShapes, groups: LandmarkGroups, frame_index: int, keyframe_index: int
) -> float:
    """Return the largest change between `frame_index` and `keyframe_index` of a run, divided by that change's limit.

    From 1 up, the keyframe is too dissimilar to correct the frame.
    """
    size_weight = _compute_size_weight(shapes, frame_index)
    visibility, keyframe_visibility = predictions[frame_index].visibility, predictions[keyframe_index].visibility
    dissimilarity = (
        abs(shapes.eye_openness[frame_index] - shapes.eye_openness[keyframe_index]) / MAX_EYE_OPENNESS_CHANGE
    )
    distance_sum = 0.0
    for group_index in range(len(groups.max_changes)):
        group_change = 0.0
        visibility_change = 0.0
        for i in groups.sorted_landmarks[groups.offsets[group_index] : groups.offsets[group_index + 1]]:
            distance_sum += _compute_magnitude(shapes.points[frame_index, i] - shapes.points[keyframe_index, i])
            local_distance = _compute_magnitude(
                shapes.local_points[frame_index, i] - shapes.local_points[keyframe_index, i]
            )
            group_change += local_distance * groups.landmark_weights[i]
            visibility_change += abs(visibility[i] - keyframe_visibility[i]) * groups.landmark_weights[i]
        dissimilarity = max(
            dissimilarity,
            size_weight * group_change / groups.max_changes[group_index],
            visibility_change / MAX_VISIBILITY_CHANGE,
        )
    return max(dissimilarity, size_weight * distance_sum / len(groups.landmark_weights) / MAX_SHAPE_CHANGE)


@jit_internal
def _estimate_eye_noise(eye_openness: np.ndarray) -> float:
    """Return the median absolute second difference of `eye_openness` [N >= 3]: larger in a small or blurred face."""
    second_differences = np.empty(len(eye_openness) - 2)
    for n in range(len(second_differences)):
        second_differences[n] = abs(eye_openness[n] - 2 * eye_openness[n + 1] + eye_openness[n + 2])
    median = np.inf  # np.median would take seconds to compile
    for candidate in second_differences:
        rank = 0
        for value in second_differences:
            if value <= candidate:
                rank += 1
        if 2 * rank >= len(second_differences):
            median = min(median, candidate)
    return median


@jit_internal
def _compute_blink_depth(eye_openness: np.ndarray, frame_index: int) -> float:
    """Return how far `eye_openness` [N] at `frame_index` lies below the lower of its maxima on both sides.

    The maxima are taken within BLINK_RADIUS_FRAMES, and the result is 0 outside a local minimum. The tracking network
    underestimates the depth of a blink, whatever its errors at the keyframes are.
    """
    max_before = max_after = min_openness = eye_openness[frame_index]
    for offset in range(1, BLINK_RADIUS_FRAMES + 1):
        earlier_openness = eye_openness[max(0, frame_index - offset)]
        later_openness = eye_openness[min(len(eye_openness) - 1, frame_index + offset)]
        max_before = max(max_before, earlier_openness)
        max_after = max(max_after, later_openness)
        min_openness = min(min_openness, earlier_openness, later_openness)
    depth = min(max_before, max_after) - eye_openness[frame_index]
    return depth if eye_openness[frame_index] - min_openness <= BLINK_MINIMUM_TOLERANCE * depth else 0.0


@jit_internal
def _compute_prediction_error(
    predictions: np.ndarray, alignments: np.ndarray, shapes: NormalizedShapes, keyframe_index: int
) -> np.ndarray:
    """Return the aligned minus the predicted landmarks at `keyframe_index` of a run, normalized, as complex [L]."""
    errors = np.empty(shapes.points.shape[1], np.complex128)
    inverse_axis = 1 / shapes.axis_px[keyframe_index]
    for i in range(len(errors)):
        errors[i] = (
            _get_point_px(alignments[keyframe_index], i) - _get_point_px(predictions[keyframe_index], i)
        ) * inverse_axis
    return errors


@jit_internal
def _find_keyframe_candidate(
    run_states: np.ndarray,
    predictions: np.ndarray,
    shapes: NormalizedShapes,
    groups: LandmarkGroups,
    min_blink_depth: float,
    start_keyframe: int,
    end_keyframe: int,
) -> int:
    """Return the index of the unverified frame that exceeds a limit by the largest factor, or -1 if none reaches one.

    The frames are those of `run_states` [N] strictly between the indices `start_keyframe` and `end_keyframe`. The
    limits are on a frame's dissimilarity from the more similar keyframe, on its blink depth (`min_blink_depth`) and on
    its face score.
    """
    candidate_index = -1
    max_priority = 1.0
    for frame_index in range(start_keyframe + 1, end_keyframe):
        if run_states[frame_index].status == VERIFIED:
            continue
        dissimilarity = _compute_dissimilarity(predictions, shapes, groups, frame_index, start_keyframe)
        if dissimilarity >= max_priority:
            dissimilarity = min(
                dissimilarity, _compute_dissimilarity(predictions, shapes, groups, frame_index, end_keyframe)
            )
        else:  # the minimum over both keyframes cannot reach `max_priority` either
            dissimilarity = 0.0
        priority = max(
            dissimilarity,
            _compute_blink_depth(shapes.eye_openness, frame_index) / min_blink_depth,
            (1 - predictions[frame_index].score) / (1 - MIN_PREDICTION_SCORE),
        )
        if priority >= max_priority:
            candidate_index = frame_index
            max_priority = priority
    return candidate_index


@jit_internal
def _are_errors_inconsistent(
    predictions: np.ndarray, alignments: np.ndarray, shapes: NormalizedShapes, start_keyframe: int, end_keyframe: int
) -> bool:
    """Return whether the prediction errors at two keyframes of a run differ by MAX_ERROR_DIFFERENCE or more.

    `start_keyframe` and `end_keyframe` are frame indices. The mean distance is discounted for a small face.
    """
    start_errors = _compute_prediction_error(predictions, alignments, shapes, start_keyframe)
    end_errors = _compute_prediction_error(predictions, alignments, shapes, end_keyframe)
    mean_distance = 0.0
    for i in range(len(start_errors)):
        mean_distance += _compute_magnitude(start_errors[i] - end_errors[i]) / len(start_errors)
    return _compute_size_weight(shapes, (start_keyframe + end_keyframe) // 2) * mean_distance >= MAX_ERROR_DIFFERENCE


@jit_internal
def _select_keyframes_in_run(
    run_states: np.ndarray,
    predictions: np.ndarray,
    alignments: np.ndarray,
    groups: LandmarkGroups,
    eye_jitter: float,
    is_selected: np.ndarray,
) -> None:
    """Set `is_selected` [N] at the new keyframes of one run, and mark the frames between keyframes as verified.

    `run_states`, `predictions` and `alignments` are the run's slices [N]. `eye_jitter` is the minimum blink depth.
    """
    shapes = normalize_shapes(predictions, groups)
    min_blink_depth = max(eye_jitter, MIN_BLINK_SIGNAL_TO_NOISE * _estimate_eye_noise(shapes.eye_openness))
    start_keyframe = 0
    while start_keyframe < len(run_states) - 2:
        end_keyframe = start_keyframe + 1
        while end_keyframe < len(run_states) - 1 and not (
            is_keyframe(run_states[end_keyframe]) or is_selected[end_keyframe]
        ):
            end_keyframe += 1
        new_keyframe = _find_keyframe_candidate(
            run_states, predictions, shapes, groups, min_blink_depth, start_keyframe, end_keyframe
        )
        if (
            new_keyframe < 0
            and end_keyframe > start_keyframe + 1
            and is_keyframe(run_states[start_keyframe])
            and is_keyframe(run_states[end_keyframe])
            and _are_errors_inconsistent(predictions, alignments, shapes, start_keyframe, end_keyframe)
        ):
            new_keyframe = (start_keyframe + end_keyframe) // 2
        if new_keyframe >= 0:
            is_selected[new_keyframe] = True
        else:
            for frame_index in range(start_keyframe + 1, end_keyframe):
                mark_verified(run_states[frame_index])
            start_keyframe = end_keyframe


@jit_cached
def select_keyframes(
    states: np.ndarray,
    predictions: np.ndarray,
    alignments: np.ndarray,
    groups: LandmarkGroups,
    eye_jitter: float,
    is_selected: np.ndarray,
) -> None:
    """Add the frames that must become keyframes to the mask `is_selected`. All four arrays are [T, C].

    Each interval between two existing or selected keyframes is split at the frame that exceeds a limit by the largest
    factor, until no frame exceeds one. The remaining frames are marked as verified in `states`. `eye_jitter` is the
    minimum blink depth.
    """
    for trajectory_index in range(len(states)):
        run_start = 0
        while run_start < states.shape[1]:
            run_end = _find_run_end(states[trajectory_index], run_start)
            if run_end - run_start >= MIN_RUN_LENGTH:
                _select_keyframes_in_run(
                    states[trajectory_index, run_start:run_end],
                    predictions[trajectory_index, run_start:run_end],
                    alignments[trajectory_index, run_start:run_end],
                    groups,
                    eye_jitter,
                    is_selected[trajectory_index, run_start:run_end],
                )
            run_start = run_end


@jit_internal
def _compute_interpolation_weights(
    predictions: np.ndarray,
    shapes: NormalizedShapes,
    groups: LandmarkGroups,
    frame_index: int,
    start_keyframe: int,
    end_keyframe: int,
    time_fraction: float,
) -> np.ndarray:
    """Return each group's interpolation weight [G] in `frame_index`: 0 at `start_keyframe`, 1 at `end_keyframe`.

    All three are frame indices in a run. The weight is the projection of the group's change since `start_keyframe` onto
    its change between the two keyframes, clipped to [0, 1], so the error at a blink is not applied to open eyes.
    `time_fraction`, the frame's relative position in time between the keyframes, is the prior.
    """
    projections = np.empty(len(groups.max_changes))
    squared_norms = np.empty(len(groups.max_changes))
    start_visibility = predictions[start_keyframe].visibility
    visibility = predictions[frame_index].visibility
    end_visibility = predictions[end_keyframe].visibility
    for group_index in range(len(projections)):
        projection = 0.0
        squared_norm = 0.0
        for i in groups.sorted_landmarks[groups.offsets[group_index] : groups.offsets[group_index + 1]]:
            start_point = shapes.points[start_keyframe, i]
            visibility_factor = VISIBILITY_DISTANCE**2 * (end_visibility[i] - start_visibility[i])
            total_change = shapes.points[end_keyframe, i] - start_point
            change = shapes.points[frame_index, i] - start_point
            projection += groups.landmark_weights[i] * (
                (change * total_change.conjugate()).real + visibility_factor * (visibility[i] - start_visibility[i])
            )
            squared_norm += groups.landmark_weights[i] * (
                (total_change * total_change.conjugate()).real
                + visibility_factor * (end_visibility[i] - start_visibility[i])
            )
        projections[group_index] = projection
        squared_norms[group_index] = squared_norm
    prior = WEIGHT_PRIOR_DISTANCE**2
    face_weight = min(1.0, max(0.0, (projections.sum() + prior * time_fraction) / (squared_norms.sum() + prior)))
    weights = projections  # overwritten in place, which saves an allocation for each frame
    for group_index in range(len(weights)):
        weights[group_index] = min(
            1.0, max(0.0, (projections[group_index] + prior * face_weight) / (squared_norms[group_index] + prior))
        )
    return weights


@jit_internal
def _correct_interval(
    predictions: np.ndarray,
    alignments: np.ndarray,
    times_s: np.ndarray,
    shapes: NormalizedShapes,
    groups: LandmarkGroups,
    rigid_jitter: float,
    group_jitter: float,
    start_keyframe: int,
    end_keyframe: int,
) -> None:
    """Write the corrected predictions between the indices `start_keyframe` and `end_keyframe` into `alignments`.

    `predictions`, `alignments` and `times_s` are a run's slices [N]. The prediction errors of the two keyframes are
    interpolated and added. A frame's deviation from the interpolated prediction is split into a rigid and a non-rigid
    residual, which are suppressed below about `rigid_jitter` and `group_jitter`, in ROI sides. The visibility, score
    and heatmap widths are derived from the keyframes too.
    """
    start_errors = _compute_prediction_error(predictions, alignments, shapes, start_keyframe)
    end_errors = _compute_prediction_error(predictions, alignments, shapes, end_keyframe)
    landmark_count = len(start_errors)
    group_suppression = np.empty(len(groups.max_changes))
    nonrigid_residuals = np.empty(landmark_count, np.complex128)
    rigid_residuals = np.empty(landmark_count, np.complex128)
    for n in range(start_keyframe + 1, end_keyframe):
        time_fraction = (times_s[n] - times_s[start_keyframe]) / (times_s[end_keyframe] - times_s[start_keyframe])
        weights = _compute_interpolation_weights(
            predictions, shapes, groups, n, start_keyframe, end_keyframe, time_fraction
        )
        axis_px = shapes.axis_px[n]
        alignment = alignments[n]

        translation = (
            shapes.centroid_px[n]
            - shapes.centroid_px[start_keyframe] * (1 - time_fraction)
            - shapes.centroid_px[end_keyframe] * time_fraction
        ) / axis_px
        axis_change = (
            1
            - (shapes.axis_px[start_keyframe] * (1 - time_fraction) + shapes.axis_px[end_keyframe] * time_fraction)
            / axis_px
        )
        rigid_energy = 0.0  # the mean squared residual, relative to the squared jitter
        group_energies = np.zeros(len(weights))  # the mean squared residual of each group
        for i in range(landmark_count):
            expected_point = shapes.points[start_keyframe, i] + weights[groups.group_indices[i]] * (
                shapes.points[end_keyframe, i] - shapes.points[start_keyframe, i]
            )
            rigid_residual = translation + axis_change * expected_point
            nonrigid_residual = shapes.points[n, i] - expected_point
            rigid_residuals[i] = rigid_residual
            nonrigid_residuals[i] = nonrigid_residual
            rigid_energy += (rigid_residual.real**2 + rigid_residual.imag**2) * (1 / (landmark_count * rigid_jitter**2))
            squared_residual = nonrigid_residual.real**2 + nonrigid_residual.imag**2
            group_energies[groups.group_indices[i]] += squared_residual * groups.landmark_weights[i]
        for group_index in range(len(weights)):
            group_suppression[group_index] = 1 / (1 + (group_energies[group_index] / group_jitter**2) ** 2)

        for i in range(landmark_count):
            weight = weights[groups.group_indices[i]]
            jitter = (
                rigid_residuals[i] * (1 / (1 + rigid_energy**2))
                + nonrigid_residuals[i] * group_suppression[groups.group_indices[i]]
            )
            correction = start_errors[i] + weight * (end_errors[i] - start_errors[i]) - jitter
            point_px = _get_point_px(predictions[n], i) + axis_px * correction
            alignment.points_px[i, 0] = point_px.real
            alignment.points_px[i, 1] = point_px.imag
            alignment.visibility[i] = (
                predictions[n].visibility[i]
                + (1 - weight) * (alignments[start_keyframe].visibility[i] - predictions[start_keyframe].visibility[i])
                + weight * (alignments[end_keyframe].visibility[i] - predictions[end_keyframe].visibility[i])
            )
        alignment.score = min(alignments[start_keyframe].score, alignments[end_keyframe].score)
        mean_weight = weights.sum() / len(weights)
        for i in range(len(alignment.log_heatmap_width)):
            alignment.log_heatmap_width[i] = (
                alignments[start_keyframe].log_heatmap_width[i] * (1 - mean_weight)
                + alignments[end_keyframe].log_heatmap_width[i] * mean_weight
            )


@jit_cached
def correct_predictions(
    states: np.ndarray,
    predictions: np.ndarray,
    alignments: np.ndarray,
    times_s: np.ndarray,
    groups: LandmarkGroups,
    rigid_jitter: float,
    group_jitter: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Fill in the landmarks, visibility, score and heatmap width of the `alignments` between keyframes.

    `states`, `predictions` and `alignments` are [T, C], and `times_s` [C] must increase. `rigid_jitter` and
    `group_jitter` are the tracking network's jitter of the entire face and of one group.

    Return a mask [T, C] of the M faces that are not keyframes, and their shapes [M, L, 3] in row-major order: x and y
    from 0 to 1 within the ROI, and the visibility.
    """
    landmark_count = len(groups.landmark_weights)
    is_corrected = np.zeros(states.shape, np.bool_)
    roi_shapes = np.empty((states.size, landmark_count, 3), np.float32)
    corrected_count = 0
    for trajectory_index in range(len(states)):
        trajectory = states[trajectory_index]
        run_start = 0
        while run_start < len(trajectory):
            run_end = _find_run_end(trajectory, run_start)
            if run_end - run_start >= MIN_RUN_LENGTH:
                run_predictions = predictions[trajectory_index, run_start:run_end]
                shapes = normalize_shapes(run_predictions, groups)
                start_keyframe = 0
                for end_keyframe in range(1, run_end - run_start):
                    if is_keyframe(trajectory[run_start + end_keyframe]):
                        _correct_interval(
                            run_predictions,
                            alignments[trajectory_index, run_start:run_end],
                            times_s[run_start:run_end],
                            shapes,
                            groups,
                            rigid_jitter,
                            group_jitter,
                            start_keyframe,
                            end_keyframe,
                        )
                        start_keyframe = end_keyframe
            run_start = run_end
        for column in range(len(trajectory)):
            state = trajectory[column]
            if is_keyframe(state) or not has_face(state):
                continue
            roi = state.roi
            alignment = alignments[trajectory_index, column]
            inverse_axis = complex(np.cos(roi[ROI_ROLL]), -np.sin(roi[ROI_ROLL])) / roi[ROI_SIDE]
            for i in range(landmark_count):
                point = (_get_point_px(alignment, i) - complex(roi[ROI_X], roi[ROI_Y])) * inverse_axis
                roi_shapes[corrected_count, i, 0] = point.real + 0.5
                roi_shapes[corrected_count, i, 1] = point.imag + 0.5
                roi_shapes[corrected_count, i, 2] = alignment.visibility[i]
            is_corrected[trajectory_index, column] = True
            corrected_count += 1
    return is_corrected, roi_shapes[:corrected_count]
