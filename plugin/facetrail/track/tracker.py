"""Detects, tracks and aligns every face of a video, one window at a time and in few device round trips.

Arrays of the shape [T, C] have a row for each trajectory. Column 0 is the frame before the window, and column c is the
window's frame c - 1.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from facetrail.align.aligner import TRACKING_TOLERANCES, Aligner
from facetrail.align.landmark_predictor import LandmarkPredictor, make_prediction_dtype
from facetrail.core.matching import suppress_non_maxima
from facetrail.core.options import Options
from facetrail.core.requests import Task, gather_tasks
from facetrail.core.roi_geometry import SAME_FACE_MAX_DISTANCE, compute_roi_distances, is_nested_roi
from facetrail.core.types import NO_FACE
from facetrail.detect.detector import Detections, Detector, DetectorInput
from facetrail.detect.external_detections import ExternalDetections
from facetrail.detect.verification import align_user_boxes, select_best_alignments, verify_detections
from facetrail.track.appearance import TEMPLATE_SIZE_PX, AppearanceExtractor
from facetrail.track.association import MAX_MOTION_MATCH_AGE_S, TrackAssociator, WindowObservations
from facetrail.track.detection_schedule import DetectionScheduler
from facetrail.track.keyframes import LandmarkGroups, correct_predictions, select_keyframes
from facetrail.track.status import (
    compute_well_aligned_mask,
    confirm_last_frame,
    get_face_mask,
    reset_state,
    set_alignment_flags,
)
from facetrail.track.trajectories import (
    LANDMARK_NETWORK,
    MAX_STEP_DISTANCE,
    SAME_ROI_DISTANCE,
    TRACKING_NETWORK,
    apply_network_results,
    reject_unconfirmed_runs,
    select_for_alignment,
    select_for_prediction,
)
from facetrail.track.trajectory_buffer import TrajectoryBuffer
from facetrail.track.windows import Window

# An alignment of lower quality is treated as failed: it confirms no trajectory, and a detection may replace it.
LOW_QUALITY_THRESHOLD = 0.05
# The minimum interval between two frames' times. Tracking needs increasing times, which timestamps do not guarantee.
MIN_FRAME_INTERVAL_S = 1e-4

# A callback that searches a window. It takes the known faces as frame indices [N], ROIs [N, 4] and whether each is well
# aligned [N], and returns the frame indices [M] and alignments [M] of further faces to track.
type ExtraSearch = Callable[[np.ndarray, np.ndarray, np.ndarray], Task[tuple[np.ndarray, np.ndarray]]]


class TrackerComponents(NamedTuple):
    """The components of one model, which the trackers of all videos use."""

    aligner: Aligner
    detector: Detector
    tracking_network: LandmarkPredictor | None  # without it, every frame is a keyframe
    appearance_extractor: AppearanceExtractor
    landmark_groups: LandmarkGroups


class LastObservation(NamedTuple):
    """The state of one trajectory that is carried into the next window, in addition to its column 0."""

    face_id: int  # NO_FACE if the trajectory is lost
    appearance: np.ndarray  # [D], in the window's last frame
    time_s: float  # of its last face that had an id


class Tracker:
    """Tracks the faces of one video. If the user provides `boxes`, they replace detection and propagation."""

    def __init__(
        self, components: TrackerComponents, options: Options, boxes: ExternalDetections | None = None
    ) -> None:
        self._aligner = components.aligner
        self._detector = components.detector
        self._tracking_network = components.tracking_network
        self._appearance_extractor = components.appearance_extractor
        self._landmark_groups = components.landmark_groups
        self._thresholds = components.aligner.thresholds
        self._options = options
        self._user_boxes = boxes
        self._associator = TrackAssociator(options.max_faces, boxes.first_free_id if boxes else 0)
        self._buffer = TrajectoryBuffer(make_prediction_dtype(len(self._aligner.scheme)), self._aligner.alignment_dtype)

        # The current shot.
        self._shot_index = -1
        self._detection_scheduler: DetectionScheduler | None = None
        self._frame_size_px = np.zeros(2)
        self._last_observations: list[LastObservation] = []  # of the trajectories that continue from the last window

        # The current window.
        self._times_s = np.zeros(0)  # [C], strictly increasing
        self._thumbnails = np.zeros((0, 0, 0), np.uint8)  # [C, rows, columns]
        # With `exact`: the frame indices and alignments of verified faces that do not qualify to start a track.
        self._low_confidence_detections: list[tuple[np.ndarray, np.ndarray]] = []
        self._low_confidence_trajectory_indices = np.zeros(0, int)  # with such a face in the last frame

    def track_window(
        self, window: Window, extra_search: ExtraSearch | None = None
    ) -> Task[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Track through `window`. Return the faces' frame indices in it [N], their ids [N] and their alignments [N]."""
        is_new_shot = window.shot != self._shot_index
        if is_new_shot:
            self._start_shot(window)
        self._start_window(window)
        if self._user_boxes is None:
            yield from self._detect_and_track(window, is_new_shot)
            if extra_search:
                yield from self._run_extra_search(window, extra_search)
            observations = yield from self._build_observations(window)
        else:
            observations = yield from self._observe_boxes(window, self._user_boxes)
        self._associator.update_tracks(self._times_s, observations)
        trajectory_indices, frame_indices = (observations.track_ids[:, 1:] != NO_FACE).nonzero()
        flat_indices = trajectory_indices * len(self._times_s) + frame_indices + 1
        face_ids = observations.track_ids.take(flat_indices)
        alignments = self._buffer.alignments.take(flat_indices)
        self._finish_window(observations)
        return frame_indices, face_ids, alignments

    def _start_shot(self, window: Window) -> None:
        """End all trajectories, and reset the state of the shot that starts with `window`."""
        # A model with flip augmentation favors accuracy over speed.
        is_exhaustive = self._options.exact or self._aligner.crop_config.mirrored
        self._shot_index = window.shot
        self._detection_scheduler = DetectionScheduler(window, self._options.min_face_px, is_exhaustive)
        self._frame_size_px = window.frames.size_px[0]
        self._last_observations = []
        # Placeholders for the frame before the shot.
        self._times_s = np.array([window.times_s[0] - 1])
        self._thumbnails = window.thumbnails[:1]
        self._associator.reset_tracks()
        self._buffer.clear()

    def _start_window(self, window: Window) -> None:
        """Set the times, thumbnails and buffer columns to those of the previous frame followed by `window`."""
        times_s = [float(self._times_s[-1])]
        for time_s in window.times_s:
            times_s.append(max(time_s, times_s[-1] + MIN_FRAME_INTERVAL_S))
        self._times_s = np.array(times_s)
        self._thumbnails = np.concatenate([self._thumbnails[-1:], window.thumbnails])
        self._low_confidence_detections = []
        self._low_confidence_trajectory_indices = np.zeros(0, int)
        self._buffer.start_window(len(window.times_s))

    def _observe_boxes(self, window: Window, user_boxes: ExternalDetections) -> Task[WindowObservations]:
        """Align the faces in `user_boxes` for `window`, and return their observations with the user's ids."""
        frame_indices, alignments, face_ids = yield from align_user_boxes(
            self._aligner, window.frames, window.frame_numbers, user_boxes
        )
        trajectory_indices = self._add_faces(frame_indices, alignments)
        observations = yield from self._build_observations(window)
        observations.track_ids[trajectory_indices, frame_indices + 1] = face_ids
        return observations

    def _detect_and_track(self, window: Window, is_new_shot: bool) -> Task[None]:
        """Propagate the known faces through `window`, then detect new ones unless every frame has `max_faces`.

        If `is_new_shot`, trajectories are first started from a detection in the first frame.
        """
        scheduler = self._detection_scheduler
        assert scheduler is not None
        if is_new_shot:
            yield from self._start_trajectories(window, scheduler.schedule_first_frame(0), change_inputs=[])
            if self._options.exact or not compute_well_aligned_mask(self._buffer.states[:, 1]).any():
                # The camera may be rotated by 90, 180 or 270 degrees.
                yield from self._start_trajectories(window, scheduler.schedule_first_frame(1, 2, 3), change_inputs=[])
        yield from self._propagate_trajectories(window)
        max_faces = self._options.max_faces
        if not max_faces or get_face_mask(self._buffer.states).sum(axis=0).min() < max_faces:
            yield from self._detect_new_faces(window, scheduler)

    def _add_faces(self, frame_indices: np.ndarray, alignments: np.ndarray) -> np.ndarray:
        """Insert `alignments` [N] at `frame_indices` [N]. Return their trajectory indices [N]; -1 for a known face."""
        return self._buffer.add_faces(frame_indices, alignments, alignments["quality"] < LOW_QUALITY_THRESHOLD)

    def _propagate_trajectories(self, window: Window) -> Task[None]:
        """Extend every trajectory forward and backward through `window`, as far as its face is found.

        The tracking network and the landmark network alternate until neither has a frame left to process. Runs of faces
        without a confirmed state are then rejected.
        """
        states, predictions, alignments = self._buffer.states, self._buffer.predictions, self._buffer.alignments
        while True:
            while True:
                flat_indices, frame_indices, rois = select_for_prediction(states, self._thumbnails, window.cell_size_px)
                if not len(flat_indices) or self._tracking_network is None:
                    break
                new_predictions = yield from self._tracking_network.predict_landmarks(
                    window.frames[frame_indices], rois
                )
                self._apply_results(TRACKING_NETWORK, flat_indices, rois, new_predictions)
                predictions.put(flat_indices, new_predictions)

            is_selected, rois = select_for_alignment(states, self._options.exact)
            eye_jitter = self._thresholds.eye_jitter
            select_keyframes(states, predictions, alignments, self._landmark_groups, eye_jitter, is_selected)
            flat_indices = is_selected.ravel().nonzero()[0]
            if not len(flat_indices):
                break
            rois = rois[is_selected]
            frame_indices = flat_indices % states.shape[1] - 1
            new_alignments = yield from self._aligner.align_faces(
                window.frames[frame_indices], rois, TRACKING_TOLERANCES
            )
            self._apply_results(LANDMARK_NETWORK, flat_indices, rois, new_alignments)
            alignments.put(flat_indices, new_alignments)
            # `return_score` is the face score from which an alignment confirms its trajectory without a detection.
            set_alignment_flags(
                states,
                flat_indices,
                has_high_score=new_alignments["score"] >= self._thresholds.return_score,
                is_low_quality=new_alignments["quality"] < LOW_QUALITY_THRESHOLD,
            )
        reject_unconfirmed_runs(states)

    def _apply_results(
        self, network_index: int, flat_indices: np.ndarray, rois: np.ndarray, results: np.ndarray
    ) -> None:
        """Update the states at `flat_indices` [N] with one network's `results` [N] for the crops `rois` [N, 4].

        `network_index` is TRACKING_NETWORK for prediction records, or LANDMARK_NETWORK for alignment records. A result
        counts as a face if its face score is at least the threshold `keep_score`.
        """
        is_face = results["score"] >= self._thresholds.keep_score
        apply_network_results(self._buffer.states, network_index, flat_indices, rois, results["roi"].copy(), is_face)

    def _detect_new_faces(self, window: Window, scheduler: DetectionScheduler) -> Task[None]:
        """Search the detection frames of `window`, then the skipped frames where a face appears or disappears."""
        full_frame_inputs, change_inputs = scheduler.schedule_detection_frames(
            window, self._times_s.tolist(), self._buffer.states
        )
        yield from self._start_trajectories(window, full_frame_inputs, change_inputs)
        yield from self._start_trajectories(
            window, full_frame_inputs=[], change_inputs=scheduler.schedule_skipped_frames(window, self._buffer.states)
        )
        # Low-confidence faces are output as they would be without tracking, and are not propagated.
        if self._low_confidence_detections:
            frame_indices, alignments = map(np.concatenate, zip(*self._low_confidence_detections, strict=True))
            trajectory_indices = self._add_faces(frame_indices, alignments)
            is_in_last_frame = frame_indices == len(window.frame_numbers) - 1
            self._low_confidence_trajectory_indices = trajectory_indices[is_in_last_frame & (trajectory_indices >= 0)]

    def _run_extra_search(self, window: Window, extra_search: ExtraSearch) -> Task[None]:
        """Pass the known faces of `window` to `extra_search`, and track the faces that it returns."""
        window_states = self._buffer.states[:, 1:]
        face_mask = get_face_mask(window_states)
        face_states = window_states[face_mask]
        frame_indices, alignments = yield from extra_search(
            face_mask.nonzero()[1], face_states["roi"], ~face_states["is_low_quality"]
        )
        if len(alignments):
            self._add_faces(frame_indices, alignments)
            yield from self._propagate_trajectories(window)

    def _start_trajectories(
        self, window: Window, full_frame_inputs: list[DetectorInput], change_inputs: list[DetectorInput]
    ) -> Task[None]:
        """Detect and verify new faces in `window`, and start and propagate trajectories for the high-confidence ones.

        `full_frame_inputs` cover entire frames, and `change_inputs` the changed areas of other frames. A face is
        verified if its logit sum reaches the threshold `least_evidence`. It has high confidence if that sum reaches
        `track_evidence`, its face score reaches `followed_score`, and it is not nested in a larger face. With `exact`,
        the other verified faces are appended to `_low_confidence_detections`.

        The threshold `plain_score` is the detector score from which a detection is not rescored in crops.
        """
        inputs = full_frame_inputs + change_inputs
        if not inputs:
            return
        thresholds = self._thresholds
        min_face_px = self._options.min_face_px
        detections = yield from self._detector.detect_faces(
            window.frames, inputs, min_face_px, thresholds.candidate_score
        )
        if not len(detections.scores):
            return

        # A full-frame search uses the lower thresholds of untracked frames: `candidate_score` and `least_evidence`.
        is_full_frame = np.zeros(len(window.frame_numbers), bool)
        is_full_frame[[detector_input.frame_index for detector_input in full_frame_inputs]] = True
        is_candidate = is_full_frame[detections.frame_index] | (detections.scores >= thresholds.track_candidate_score)
        detections = detections.take(is_candidate & ~self._compute_known_mask(detections))
        if not len(detections.scores):
            return
        min_logit_sums = np.where(
            is_full_frame[detections.frame_index], thresholds.least_evidence, thresholds.track_evidence
        )
        detection_indices, alignments, logit_sums = yield from verify_detections(
            self._aligner,
            self._detector,
            window.frames,
            detections,
            min_logit_sums,
            skip_rescore_threshold=thresholds.plain_score,
        )
        if not (logit_sums >= thresholds.least_evidence).any():
            return

        frame_indices = detections.frame_index[detection_indices]
        keep_indices = select_best_alignments(
            alignments, logit_sums, frame_indices, min_face_px, thresholds.least_evidence
        )
        frame_indices = frame_indices[keep_indices]
        alignments = alignments[keep_indices]
        is_high_confidence = logit_sums[keep_indices] >= thresholds.track_evidence
        is_high_confidence &= alignments["score"] >= thresholds.followed_score
        if is_high_confidence.any():
            is_high_confidence = self._exclude_nested_faces(frame_indices, alignments["roi"], is_high_confidence)
            self._add_faces(frame_indices[is_high_confidence], alignments[is_high_confidence])
            yield from self._propagate_trajectories(window)
        if self._options.exact:
            self._low_confidence_detections.append(
                (frame_indices[~is_high_confidence], alignments[~is_high_confidence])
            )

    def _compute_known_mask(self, detections: Detections) -> np.ndarray:
        """Return a mask [N] of the `detections` whose face a trajectory already has in the same frame.

        A low-quality face masks only detections with almost its own ROI, so it is aligned again from any other.
        """
        states = self._buffer.states.take(detections.frame_index + 1, axis=1)
        max_distances = np.where(states["is_low_quality"], SAME_ROI_DISTANCE, SAME_FACE_MAX_DISTANCE)
        is_near = compute_roi_distances(detections.rois, states["roi"]) < max_distances
        return (is_near & get_face_mask(states)).any(axis=0)

    def _exclude_nested_faces(
        self, frame_indices: np.ndarray, rois: np.ndarray, is_high_confidence: np.ndarray
    ) -> np.ndarray:
        """Return a copy of the mask `is_high_confidence` [N] that is False for the `rois` [N, 4] of nested faces.

        A face is nested if it lies within a much larger face in its frame, given by `frame_indices` [N]. The larger
        face is a well-aligned one of a trajectory, or another high-confidence one of `rois`.
        """
        states = self._buffer.states[:, frame_indices + 1]
        is_in_known_face = (is_nested_roi(rois, states["roi"]) & compute_well_aligned_mask(states)).any(axis=0)
        is_high_confidence = is_high_confidence & ~is_in_known_face
        is_same_frame = frame_indices[:, None] == frame_indices
        is_in_new_face = (is_nested_roi(rois[:, None], rois) & is_high_confidence & is_same_frame).any(axis=1)
        return is_high_confidence & ~is_in_new_face

    def _build_observations(self, window: Window) -> Task[WindowObservations]:
        """Complete the alignments between keyframes, and return all faces of `window` with their appearances."""
        states, alignments = self._buffer.states, self._buffer.alignments
        is_corrected, roi_shapes = correct_predictions(
            states,
            self._buffer.predictions,
            alignments,
            self._times_s,
            self._landmark_groups,
            self._thresholds.rigid_jitter,
            self._thresholds.part_jitter,
        )
        face_mask = get_face_mask(states).copy()
        trajectory_indices, frame_indices = face_mask[:, 1:].nonzero()
        columns = frame_indices + 1
        appearances = np.zeros((*states.shape, TEMPLATE_SIZE_PX**2), np.float32)
        completed_alignments, appearances[trajectory_indices, columns] = yield from gather_tasks(
            self._aligner.estimate_pose_and_quality(
                states["roi"][is_corrected],
                alignments["score"][is_corrected],
                alignments["log_heatmap_width"][is_corrected],
                roi_shapes,
            ),
            self._appearance_extractor.extract_appearances(
                window.frames[frame_indices], alignments["points_px"][trajectory_indices, columns]
            ),
        )
        alignments.put(is_corrected.ravel().nonzero()[0], completed_alignments)
        if len(states) > 1:  # the correction may have moved two trajectories onto one face
            keep_indices = suppress_non_maxima(
                alignments["roi"][trajectory_indices, columns],
                alignments["quality"][trajectory_indices, columns],
                frame_indices,
            )
            face_mask[:, 1:] = False
            face_mask[trajectory_indices[keep_indices], columns[keep_indices]] = True
        face_ids = np.full(states.shape, NO_FACE, np.int32)
        for trajectory_index, last_observation in enumerate(self._last_observations):
            face_ids[trajectory_index, 0] = last_observation.face_id
            appearances[trajectory_index, 0] = last_observation.appearance
        return WindowObservations(
            face_mask,
            states["is_confirmed"],
            alignments["roi"].copy(),
            appearances,
            self._appearance_extractor.are_reliable(alignments, self._frame_size_px) & face_mask,
            face_ids,
            self._thumbnails,
            window.cell_size_px,
        )

    def _find_last_identified_face(self, trajectory_index: int, face_ids: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the time and ROI [4] of a lost trajectory's last face with an id, from its `face_ids` [C].

        The last column is ignored. The time is -inf if the trajectory has never had an id.
        """
        rois = self._buffer.states["roi"][trajectory_index]
        identified_columns = np.flatnonzero(face_ids[:-1] != NO_FACE)
        if len(identified_columns):
            return self._times_s[identified_columns[-1]], rois[identified_columns[-1]].copy()
        if trajectory_index < len(self._last_observations):
            return self._last_observations[trajectory_index].time_s, rois[0].copy()
        return -np.inf, rois[0].copy()

    def _finish_window(self, observations: WindowObservations) -> None:
        """Reduce the buffer to the last frame of the trajectories that continue into the next window.

        A lost trajectory continues with its last ROI, until its age exceeds MAX_MOTION_MATCH_AGE_S or a tracked face is
        within MAX_STEP_DISTANCE of that ROI. `_last_observations` is rebuilt from `observations`.
        """
        states = self._buffer.states
        end_time_s = self._times_s[-1]
        is_tracked = observations.track_ids[:, -1] != NO_FACE
        is_tracked[self._low_confidence_trajectory_indices] = False
        continuing_indices = []
        last_observations = []
        for trajectory_index, face_ids in enumerate(observations.track_ids):
            appearance = observations.appearances[trajectory_index, -1]
            if is_tracked[trajectory_index]:
                last_observations.append(LastObservation(face_ids[-1], appearance, end_time_s))
            else:
                last_time_s, last_roi = self._find_last_identified_face(trajectory_index, face_ids)
                if end_time_s - last_time_s > MAX_MOTION_MATCH_AGE_S:
                    continue
                if (compute_roi_distances(last_roi, states["roi"][is_tracked, -1]) < MAX_STEP_DISTANCE).any():
                    continue
                reset_state(states, (trajectory_index, -1), last_roi)
                last_observations.append(LastObservation(NO_FACE, appearance, last_time_s))
            continuing_indices.append(trajectory_index)
        confirm_last_frame(states, is_tracked)
        self._last_observations = last_observations
        self._buffer.keep_last_column(continuing_indices)
