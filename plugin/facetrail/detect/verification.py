"""Aligns and verifies the faces of single frames, which come from the detector or from user-provided boxes.

A candidate's logit sum adds four logits: the detector's in the frame and in two rescoring crops, and the face score's.
"""

from bisect import bisect_left, bisect_right

import numpy as np

from facetrail.align.aligner import Aligner
from facetrail.core.matching import suppress_non_maxima
from facetrail.core.requests import Task
from facetrail.core.roi_geometry import (
    ROI_ROLL,
    ROI_SIDE,
    compute_roi_distances,
    convert_boxes_to_rois,
    rotate_rois_180,
)
from facetrail.detect.detector import LOGIT_COLUMN, MIN_SIDE_FRACTION, ROI_COLUMNS, Detections, Detector, build_pyramid
from facetrail.detect.external_detections import BoxStatus, ExternalDetections
from facetrail_kernels.frames import FrameBatch

MAX_FACE_LOGIT = 4.5  # a candidate that needs more than this from the face score to reach the threshold is not aligned
AMBIGUITY_MARGIN = 3.0  # for a logit sum this near the threshold, the face logit is averaged with a flipped crop's
REJECTED_LOGIT_SUM = -99  # below every threshold
QUALITY_WEIGHT = 10.0  # the weight of the quality, against the logit sum, in choosing among alignments of one face
MAX_USER_BOX_DISTANCE_NORMALIZED = 0.5  # the maximum distance between a user's box and its face, in ROI sides

# Upside-down faces.
MIN_UPRIGHT_SCORE = 0.93  # a detection with at least this score gets no upside-down candidate from rescoring
UPSIDE_DOWN_LOGIT_TOLERANCE = 2  # how far that candidate's logit may be below the mean of the upright crops' logits
UPSIDE_DOWN_LOGIT_PENALTY = 3.0  # subtracted from its logit sum, since upside-down faces are rare
UPSIDE_DOWN_QUALITY_MARGIN = 0.3  # an upside-down alignment's minimum quality, and its margin over an upright one's
MIN_RETRY_SCORE = 0.1  # an alignment with a lower face score is unlikely to be a face in either orientation
MIN_RETRY_QUALITY = 0.01  # the minimum quality after the first pass of a 180-degree retry, for further passes


def compute_logit(probability: np.ndarray) -> np.ndarray:
    """Return the log-odds of `probability`, smoothed so that it is finite at 0 and 1."""
    return np.log((probability + 1e-6) / (1 - probability + 1e-6))


def _is_upside_down(rois: np.ndarray) -> np.ndarray:
    """Return a mask [N] of the `rois` [N, 4] whose roll is within 60 degrees of 180."""
    return np.cos(rois[:, ROI_ROLL]) < -0.5


def align_with_180_retry(aligner: Aligner, frames: FrameBatch, rois: np.ndarray) -> Task[np.ndarray]:
    """Return the alignments [N] of `rois` [N, 4] in `frames` [N], retrying the low-quality ones rotated by 180 degrees.

    Both networks can mistake an upside-down face for an upright one, whose alignment then has a low quality. A retry
    replaces the first alignment only if its quality is higher by UPSIDE_DOWN_QUALITY_MARGIN.
    """
    alignments = yield from aligner.align_faces(frames, rois)
    required_quality = alignments["quality"] + UPSIDE_DOWN_QUALITY_MARGIN
    needs_retry = (required_quality < 1) & (alignments["score"] > MIN_RETRY_SCORE) & ~_is_upside_down(rois)
    retry_indices = np.flatnonzero(needs_retry)
    first_pass_alignments = yield from aligner.align_once(
        frames[retry_indices], rotate_rois_180(alignments["roi"][retry_indices])
    )
    is_plausible = first_pass_alignments["quality"] > MIN_RETRY_QUALITY
    retry_indices = retry_indices[is_plausible]
    retry_alignments = yield from aligner.align_faces(frames[retry_indices], first_pass_alignments["roi"][is_plausible])
    is_better = (retry_alignments["quality"] > required_quality[retry_indices]) & (
        retry_alignments["score"] > MIN_RETRY_SCORE
    )
    alignments[retry_indices[is_better]] = retry_alignments[is_better]
    return alignments


def _rescore_detections(
    detector: Detector, frames: FrameBatch, detections: Detections, skip_rescore_threshold: float
) -> Task[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Rescore those `detections` [N] of `frames` [N] whose score is below `skip_rescore_threshold`.

    Returns M candidates: the detections, followed by upside-down versions of those that may be upside down. They are
    given as indices in `detections` [M], ROIs [M, 4], and sums [M] of the detector's three logits.
    """
    frame_logits = compute_logit(detections.scores)
    rescored_indices = np.flatnonzero(detections.scores < skip_rescore_threshold)
    upright_scored_rois, flipped_scored_rois, rotated_scored_rois = yield from detector.rescore_crops(
        frames[rescored_indices], detections.rois[rescored_indices]
    )
    crop_logit_sums = frame_logits.copy()  # an estimate, for the detections that are not rescored
    crop_logit_sums[rescored_indices] = flipped_scored_rois[:, LOGIT_COLUMN] + upright_scored_rois[:, LOGIT_COLUMN]

    min_rotated_logits = np.maximum(crop_logit_sums[rescored_indices] / 2 - UPSIDE_DOWN_LOGIT_TOLERANCE, 0)
    has_low_score = detections.scores[rescored_indices] < MIN_UPRIGHT_SCORE
    may_be_upside_down = (rotated_scored_rois[:, LOGIT_COLUMN] > min_rotated_logits) & has_low_score
    rotated_scored_rois = rotated_scored_rois[may_be_upside_down]
    rotated_logit_sums = 2 * rotated_scored_rois[:, LOGIT_COLUMN] - UPSIDE_DOWN_LOGIT_PENALTY

    detection_indices = np.concatenate([np.arange(len(detections.scores)), rescored_indices[may_be_upside_down]])
    rois = np.vstack([detections.rois, rotated_scored_rois[:, ROI_COLUMNS]])
    return (
        detection_indices,
        rois,
        frame_logits[detection_indices] + np.concatenate([crop_logit_sums, rotated_logit_sums]),
    )


def verify_detections(
    aligner: Aligner,
    detector: Detector,
    frames: FrameBatch,
    detections: Detections,
    min_logit_sum: float | np.ndarray,
    skip_rescore_threshold: float = 1,
) -> Task[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Rescore the `detections` [N] in `frames`, and align those that may reach `min_logit_sum` (a scalar or [N]).

    A detection that scores at least `skip_rescore_threshold` is not rescored. Returns the aligned candidates' indices
    in `detections` [M], alignments [M] and logit sums [M], to which the caller applies its threshold. An index occurs
    twice if the detection was also aligned upside down.
    """
    frames = frames[detections.frame_index]
    detection_indices, rois, logit_sums = yield from _rescore_detections(
        detector, frames, detections, skip_rescore_threshold
    )
    min_logit_sums = np.full(len(detections.scores), min_logit_sum)
    can_reach_threshold = logit_sums > min_logit_sums[detection_indices] - MAX_FACE_LOGIT
    detection_indices = detection_indices[can_reach_threshold]
    if not len(detection_indices):
        return detection_indices, np.empty(0, aligner.alignment_dtype), np.zeros(0)

    alignments = yield from align_with_180_retry(aligner, frames[detection_indices], rois[can_reach_threshold])
    logit_sums = logit_sums[can_reach_threshold] + compute_logit(alignments["score"])
    is_ambiguous = (np.abs(logit_sums - min_logit_sums[detection_indices]) < AMBIGUITY_MARGIN) & (
        alignments["score"] > 0
    )
    flipped_alignments = yield from aligner.align_once(
        frames[detection_indices[is_ambiguous]], alignments["roi"][is_ambiguous], is_flipped=True
    )
    logit_sums[is_ambiguous] += (
        compute_logit(flipped_alignments["score"]) - compute_logit(alignments["score"][is_ambiguous])
    ) / 2
    has_required_quality = alignments["quality"] >= UPSIDE_DOWN_QUALITY_MARGIN  # False for NaN
    logit_sums[_is_upside_down(alignments["roi"]) & ~has_required_quality] = REJECTED_LOGIT_SUM
    return detection_indices, alignments, logit_sums


def select_best_alignments(
    alignments: np.ndarray,
    logit_sums: np.ndarray,
    frame_indices: np.ndarray,
    min_face_px: float,
    min_logit_sum: float = -np.inf,
) -> np.ndarray:
    """Return the indices of each face's best alignment among `alignments` [N], sorted by `frame_indices` [N].

    Alignments are ranked by `logit_sums` [N] and quality. Those below `min_logit_sum`, or much smaller than
    `min_face_px`, are excluded.
    """
    is_large_enough = alignments["roi"][:, ROI_SIDE] >= MIN_SIDE_FRACTION * min_face_px
    eligible_indices = np.flatnonzero(is_large_enough & (logit_sums >= min_logit_sum))
    ranking_scores = logit_sums[eligible_indices] + QUALITY_WEIGHT * np.fmax(alignments["quality"][eligible_indices], 0)
    return eligible_indices[
        suppress_non_maxima(alignments["roi"][eligible_indices], ranking_scores, frame_indices[eligible_indices])
    ]


def find_faces(
    aligner: Aligner, detector: Detector, frames: FrameBatch, min_face_px: float
) -> Task[tuple[np.ndarray, np.ndarray]]:
    """Detect and verify faces in each of `frames` alone. Return their sorted frame indices [N] and alignments [N].

    A face's logit sum must reach the threshold `least_evidence`, and it must not be much smaller than `min_face_px`.
    """
    thresholds = aligner.thresholds
    inputs = [
        level
        for frame_index, frame_size_px in enumerate(frames.size_px.tolist())
        for level in build_pyramid(frame_index, frame_size_px, min_face_px)
    ]
    detections = yield from detector.detect_faces(frames, inputs, min_face_px, thresholds.candidate_score)
    detection_indices, alignments, logit_sums = yield from verify_detections(
        aligner, detector, frames, detections, thresholds.least_evidence
    )
    frame_indices = detections.frame_index[detection_indices]
    keep_indices = select_best_alignments(alignments, logit_sums, frame_indices, min_face_px, thresholds.least_evidence)
    return frame_indices[keep_indices], alignments[keep_indices]


def align_user_boxes(
    aligner: Aligner, frames: FrameBatch, frame_numbers: list[int], user_boxes: ExternalDetections
) -> Task[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Align the `user_boxes` of `frames` [F], whose positions in the video are the ascending `frame_numbers` [F].

    Records each of those boxes' status in `user_boxes`. Returns the faces' indices in `frames` [N], their alignments
    [N] and their user-provided ids [N]. Of several boxes on one face, the nearest is used. A box has a face if the face
    score reaches the threshold `given_score` and the aligned ROI is within MAX_USER_BOX_DISTANCE_NORMALIZED of the
    box's.
    """
    box_frame_numbers = user_boxes.records["frame"]
    box_indices = np.arange(
        bisect_left(box_frame_numbers, frame_numbers[0]), bisect_right(box_frame_numbers, frame_numbers[-1])
    )
    box_indices = box_indices[np.isin(box_frame_numbers[box_indices], frame_numbers)]
    # The boxes are in stored pixels, and ROIs are in square pixels.
    pixel_aspect_ratio = frames.pixel_aspect[0]
    box_scale = [pixel_aspect_ratio, 1, pixel_aspect_ratio, 1]
    boxes_px = user_boxes.records["box_px"][box_indices] * box_scale + [(pixel_aspect_ratio - 1) / 2, 0, 0, 0]
    top_left_px = boxes_px[:, :2]
    bottom_right_px = top_left_px + boxes_px[:, 2:]
    overlaps_frame = ((top_left_px < frames.size_px[0]) & (bottom_right_px > 0)).all(1)
    user_boxes.statuses[box_indices] = np.where(overlaps_frame, BoxStatus.NO_FACE, BoxStatus.OUTSIDE_FRAME)

    box_indices = box_indices[overlaps_frame]
    rois = convert_boxes_to_rois(boxes_px[overlaps_frame])
    frame_indices = np.searchsorted(frame_numbers, box_frame_numbers[box_indices])
    alignments = yield from align_with_180_retry(aligner, frames[frame_indices], rois)
    distances = compute_roi_distances(rois, alignments["roi"])
    is_face = (alignments["score"] >= aligner.thresholds.given_score) & (distances < MAX_USER_BOX_DISTANCE_NORMALIZED)
    face_indices = np.flatnonzero(is_face)
    keep_indices = face_indices[
        suppress_non_maxima(alignments["roi"][face_indices], -distances[face_indices], frame_indices[face_indices])
    ]
    user_boxes.statuses[box_indices[face_indices]] = BoxStatus.DUPLICATE
    user_boxes.statuses[box_indices[keep_indices]] = BoxStatus.USED
    user_ids = user_boxes.records["face_id"][box_indices[keep_indices]]
    return frame_indices[keep_indices], alignments[keep_indices], user_ids
