"""Decides which of the detector's candidates get a mask.

A false positive hides an area that grows with its size, and a large face is easy to classify, so the acceptance
threshold rises with a candidate's size.

The constants were chosen on a third of the WIDER FACE training scenes and on 350 training images with no face,
which were also flipped vertically to make them new to the detector.
"""

from typing import NamedTuple

import numpy as np

from facetrail.align.aligner import Aligner
from facetrail.core.requests import Task
from facetrail.core.roi_geometry import (
    ROI_COLUMN_COUNT,
    ROI_ROLL,
    ROI_SIDE,
    SAME_FACE_MAX_DISTANCE,
    compute_roi_distances,
)
from facetrail.core.rotations import convert_rotation_vectors_to_matrices
from facetrail.detect.detector import Detections, Detector
from facetrail.detect.verification import compute_logit
from facetrail_kernels.frames import FrameBatch

# A candidate's evidence is its combined score: the sum of the detector's logits in the frame and in two rescoring
# crops, of the landmark network's face logit (clipped to FACE_LOGIT_RANGE) times FACE_LOGIT_WEIGHT, and of the
# alignment's quality times QUALITY_WEIGHT.
FACE_LOGIT_WEIGHT = 0.5
FACE_LOGIT_RANGE = (-3, 9)
QUALITY_WEIGHT = 10
# An ROI up to SMALL_SIDE_PX needs the caller's `min_evidence`. Each doubling of its side adds EVIDENCE_PER_OCTAVE, up
# to MAX_REQUIRED_EVIDENCE.
SMALL_SIDE_PX = 24
EVIDENCE_PER_OCTAVE = 2.5
MAX_REQUIRED_EVIDENCE = 7
# A candidate whose detector evidence is more than MAX_ALIGNMENT_EVIDENCE below its threshold is rejected without
# alignment, which saves most of the time, unless that evidence exceeds ALWAYS_ALIGN_EVIDENCE, as it does for a large
# face that is half outside the frame.
MAX_ALIGNMENT_EVIDENCE = 5
ALWAYS_ALIGN_EVIDENCE = -2
# From this face score on, the landmarks locate a head better than the detector's ROI does.
MIN_LANDMARK_FACE_SCORE = 0.8
# A face is confirmed by this score alone, which also accepts it at any evidence, or by MIN_LANDMARK_FACE_SCORE and
# MIN_ALIGNMENT_QUALITY together.
CONFIRMING_FACE_SCORE = 0.999
MIN_ALIGNMENT_QUALITY = 0.1
# A candidate's peer is an accepted face in the same image that is confirmed or exceeds MIN_PEER_EVIDENCE, and whose ROI
# side differs from the candidate's by less than MAX_PEER_OCTAVES.
MIN_PEER_EVIDENCE = 3
MAX_PEER_OCTAVES = 1
# One more pass if the first crop was far off-center: a mask does not need exact landmarks.
RECENTERING_TOLERANCES = (3.0,)
# An ROI whose roll differs from another's by less than this has the same orientation.
MAX_ROLL_DIFFERENCE_RAD = np.pi / 3


class Sensitivity(NamedTuple):
    """The thresholds that a candidate must pass to be masked."""

    min_detector_score: float
    min_evidence: float  # for the smallest candidates
    # Subtracted from the required evidence of a candidate that has a peer (see MIN_PEER_EVIDENCE), as in a crowd.
    peer_threshold_reduction: float = 0


class KnownFaces(NamedTuple):
    """Faces of a batch of frames that need not be verified again."""

    frame_indices: np.ndarray  # [N]
    rois: np.ndarray  # [N, 4]
    is_well_aligned: np.ndarray  # [N]: whether the landmarks, and therefore the ROI's roll, are reliable

    @staticmethod
    def from_alignments(frame_indices: np.ndarray, alignments: np.ndarray) -> KnownFaces:
        """Return the faces of the alignment records `alignments` [N], which are in the frames `frame_indices` [N]."""
        return KnownFaces(frame_indices, alignments["roi"], _are_well_aligned(alignments))

    def concatenate_faces(self, other: KnownFaces) -> KnownFaces:
        """Return these faces followed by those of `other`."""
        return KnownFaces(*map(np.concatenate, zip(self, other, strict=True)))

    def are_new_rois(self, frame_indices: np.ndarray, rois: np.ndarray) -> np.ndarray:
        """Return bool [M]: whether each of `rois` [M, 4] matches no known face in its frame, `frame_indices` [M]."""
        is_new = np.ones(len(rois), bool)
        for frame_index in np.unique(frame_indices):
            known_rois = self.rois[self.frame_indices == frame_index]
            frame_rois = rois[frame_indices == frame_index, None]
            has_same_roll = np.cos(frame_rois[..., ROI_ROLL] - known_rois[:, ROI_ROLL]) > np.cos(
                MAX_ROLL_DIFFERENCE_RAD
            )
            # An upside-down detection of a face shares its eyes, so its center is further away. If the known face is
            # not well aligned, the upside-down detection may be the correct one, and counts as new.
            flipped_tolerances = np.where(
                self.is_well_aligned[self.frame_indices == frame_index], 2 * SAME_FACE_MAX_DISTANCE, 0
            )
            tolerances = np.where(has_same_roll, SAME_FACE_MAX_DISTANCE, flipped_tolerances)
            is_new[frame_indices == frame_index] = ~(compute_roi_distances(frame_rois, known_rois) < tolerances).any(1)
        return is_new


def are_confirmed(alignments: np.ndarray) -> np.ndarray:
    """Return bool [N]: whether each of `alignments` [N] is well aligned or reaches CONFIRMING_FACE_SCORE."""
    return _are_well_aligned(alignments) | (alignments["score"] >= CONFIRMING_FACE_SCORE)


def _are_well_aligned(alignments: np.ndarray) -> np.ndarray:
    """Return bool [N]: whether each of `alignments` [N] reaches MIN_LANDMARK_FACE_SCORE and MIN_ALIGNMENT_QUALITY."""
    return (alignments["score"] >= MIN_LANDMARK_FACE_SCORE) & (alignments["quality"] >= MIN_ALIGNMENT_QUALITY)


def verify_candidates(
    aligner: Aligner, detector: Detector, frames: FrameBatch, candidates: Detections, sensitivity: Sensitivity
) -> Task[tuple[np.ndarray, np.ndarray]]:
    """Rescore and align `candidates` in `frames`, and return the accepted ones' frame indices [N] and alignments [N].

    Candidates with too little detector evidence are rejected before alignment. An aligned candidate is accepted if its
    evidence exceeds the threshold for its size, if its face score reaches CONFIRMING_FACE_SCORE, or if it has a peer
    (see MIN_PEER_EVIDENCE) and misses the threshold by less than `sensitivity.peer_threshold_reduction`. An alignment
    whose face score is below MIN_LANDMARK_FACE_SCORE gets the detector's ROI, and a rotation with only that ROI's roll.
    """
    # [2, candidate, 5]: an ROI's four columns and then the detector's logit, for each of two crops. One crop is
    # mirrored horizontally. `include_rotated_180` would add a third, upside-down crop.
    rescored_rois = yield from detector.rescore_crops(
        frames[candidates.frame_index], candidates.rois, include_rotated_180=False
    )
    evidence = compute_logit(candidates.scores) + rescored_rois[..., ROI_COLUMN_COUNT].sum(0)
    mean_rois = np.mean([candidates.rois, *rescored_rois[..., :ROI_COLUMN_COUNT]], axis=0)
    mean_rois[:, ROI_ROLL] = candidates.rois[:, ROI_ROLL]  # the horizontally mirrored crop's roll is not comparable
    candidates = candidates._replace(rois=mean_rois)
    required_evidence = _compute_required_evidence(candidates.rois, sensitivity.min_evidence)
    needs_alignment = evidence > np.minimum(required_evidence - MAX_ALIGNMENT_EVIDENCE, ALWAYS_ALIGN_EVIDENCE)
    candidates = candidates.take(needs_alignment)
    alignments = yield from aligner.align_faces(frames[candidates.frame_index], candidates.rois, RECENTERING_TOLERANCES)
    evidence = (
        evidence[needs_alignment]
        + FACE_LOGIT_WEIGHT * compute_logit(alignments["score"]).clip(*FACE_LOGIT_RANGE)
        + QUALITY_WEIGHT * np.nan_to_num(alignments["quality"])
    )
    has_low_face_score = alignments["score"] < MIN_LANDMARK_FACE_SCORE
    detector_rois = candidates.rois[has_low_face_score]
    alignments["roi"][has_low_face_score] = detector_rois
    alignments["rotation"][has_low_face_score] = convert_rotation_vectors_to_matrices(
        np.outer(detector_rois[:, ROI_ROLL], [0, 0, 1])
    )
    evidence_margin = evidence - _compute_required_evidence(alignments["roi"], sensitivity.min_evidence)
    is_accepted = (evidence_margin > 0) | (alignments["score"] >= CONFIRMING_FACE_SCORE)
    is_peer = is_accepted & (are_confirmed(alignments) | (evidence > MIN_PEER_EVIDENCE))
    log_sides = np.log2(alignments["roi"][:, ROI_SIDE])
    for candidate_index in np.flatnonzero(~is_accepted & (evidence_margin + sensitivity.peer_threshold_reduction > 0)):
        peer_log_sides = log_sides[is_peer & (candidates.frame_index == candidates.frame_index[candidate_index])]
        is_accepted[candidate_index] = (np.abs(peer_log_sides - log_sides[candidate_index]) < MAX_PEER_OCTAVES).any()
    return candidates.frame_index[is_accepted], alignments[is_accepted]


def _compute_required_evidence(rois: np.ndarray, min_evidence: float) -> np.ndarray:
    """Return the evidence [N] that candidates need for the size of their `rois` [N, 4]."""
    octaves = np.log2(np.maximum(rois[:, ROI_SIDE], SMALL_SIDE_PX) / SMALL_SIDE_PX)
    return np.minimum(min_evidence + EVIDENCE_PER_OCTAVE * octaves, MAX_REQUIRED_EVIDENCE)
