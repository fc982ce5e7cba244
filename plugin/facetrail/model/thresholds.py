"""The thresholds that depend on a model's weights. Training calibrates them, and stores them in model.json."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Thresholds:
    """A model's decision thresholds. The field names are keys in model.json.

    The defaults apply to models of format 3, and to those with too little validation data for a calibration.
    docs/training.md gives the criterion by which each is calibrated.
    """

    # Thresholds on the detector's score.
    # The minimum for a candidate. One with a lower score is almost never verified.
    candidate_score: float = 0.2
    # The minimum for a candidate in tracking. One with a lower score almost never starts a track.
    track_candidate_score: float = 0.35
    # The high-confidence threshold: a candidate with a higher score starts a track without being rescored in crops.
    plain_score: float = 0.92

    # Thresholds on the sum of four logits: the detector's in the frame and in two crops, and the face score's.
    # The minimum logit sum to accept a face in a single frame.
    least_evidence: float = 0.7
    # The minimum logit sum to start a track. It is higher, because a false track persists for many frames, and a true
    # one has many frames in which to start.
    track_evidence: float = 3.0

    # Thresholds on the landmark network's face score.
    # The minimum face score in a user-provided box. It is low, because the box is itself evidence of a face.
    given_score: float = 0.1
    # The minimum face score to continue a track. Below it, the track is lost.
    keep_score: float = 0.3
    # The minimum face score to start a track.
    followed_score: float = 0.5
    # The minimum face score for a lost track to restart at its last position without a detection.
    return_score: float = 0.9

    # The largest changes that are attributed to the tracking network's jitter, normalized by the ROI's side.
    # In the position of the entire face.
    rigid_jitter: float = 0.0025
    # In one part of the face.
    part_jitter: float = 0.004
    # In the mean distance of the eye landmarks from the eyes' midlines.
    eye_jitter: float = 0.0016
