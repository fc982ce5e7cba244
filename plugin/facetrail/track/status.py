"""The state machine of one trajectory in one frame.

A `state` is one `TRACK_STATE` record. Only this module writes its status and its boolean fields.

    transition        from                            to
    apply_prediction  EMPTY, OFF_CENTER               PREDICTED, OFF_CENTER, or EMPTY if there is no face
                      KEYFRAME                        PREDICTED_KEYFRAME if centered, else KEYFRAME
    mark_verified     PREDICTED                       VERIFIED
    apply_alignment   PREDICTED, VERIFIED             PREDICTED_KEYFRAME, or KEYFRAME if the two networks disagree
                      EMPTY, OFF_CENTER               KEYFRAME
    apply_detection   EMPTY, REJECTED                 KEYFRAME
    reject_face       any status with a face          REJECTED
    reset_state       any status                      EMPTY

The flags `is_confirmed` and `is_low_quality` describe the last alignment that was attempted in the frame, even one that
was not accepted, so they are independent of the status.
"""

from typing import Any

import numpy as np

from facetrail_kernels.compilation import jit_internal

# Statuses without a face.
EMPTY = 0  # no face is known yet. A zeroed record has this status
REJECTED = 1  # a face was removed. Neither network runs here again, but a detection may still be assigned
# Statuses with a face, from OFF_CENTER up.
OFF_CENTER = 2  # the tracking network found a face, too far from the center of its crop to use the landmarks
KEYFRAME = 3  # the landmark network aligned the face, and there is no usable prediction
# Statuses with a usable prediction of the tracking network, from PREDICTED_KEYFRAME up.
PREDICTED_KEYFRAME = 4  # the landmark network aligned the face too, so the prediction's error is known
PREDICTED = 5  # the prediction has not yet passed the comparison with the keyframes on both sides
VERIFIED = 6  # the prediction is similar enough to those keyframes to be corrected from them


@jit_internal
def _set_status(state: Any, status: int) -> None:
    """Set the status of `state`, and the presence field that is derived from it for use as a NumPy mask."""
    state.status = status
    state.is_present = status >= OFF_CENTER


@jit_internal
def has_face(state: Any) -> bool:
    """Return whether the trajectory has a face in this frame."""
    return state.is_present


@jit_internal
def has_prediction(state: Any) -> bool:
    """Return whether the tracking network has predicted usable landmarks in this frame."""
    return state.status >= PREDICTED_KEYFRAME


@jit_internal
def is_keyframe(state: Any) -> bool:
    """Return whether the landmark network has aligned the face in this frame."""
    return (state.status == KEYFRAME) | (state.status == PREDICTED_KEYFRAME)


@jit_internal
def is_well_aligned(state: Any) -> bool:
    """Return whether this frame has a face that is not marked as low quality."""
    return has_face(state) and not state.is_low_quality


def get_face_mask(states: np.ndarray) -> np.ndarray:
    """Return `has_face` for each of `states`, as a boolean view of the same shape. Copy it before modifying it."""
    return states["is_present"]


def compute_well_aligned_mask(states: np.ndarray) -> np.ndarray:
    """Return `is_well_aligned` for each of `states`, as a boolean array of the same shape."""
    return get_face_mask(states) & ~states["is_low_quality"]


@jit_internal
def apply_prediction(state: Any, is_accepted: bool, is_centered: bool) -> None:
    """Update `state` with a result of the tracking network. A keyframe keeps its face whatever the result."""
    if is_keyframe(state):
        _set_status(state, PREDICTED_KEYFRAME if is_accepted and is_centered else KEYFRAME)
    elif is_accepted:
        _set_status(state, PREDICTED if is_centered else OFF_CENTER)
    else:
        _set_status(state, EMPTY)


@jit_internal
def mark_verified(state: Any) -> None:
    """Record that the prediction of `state` needs no keyframe of its own."""
    _set_status(state, VERIFIED)


@jit_internal
def apply_alignment(state: Any, is_near_prediction: bool) -> None:
    """Make `state` a keyframe after an accepted alignment. A prediction stays usable only if `is_near_prediction`."""
    _set_status(state, PREDICTED_KEYFRAME if has_prediction(state) and is_near_prediction else KEYFRAME)


@jit_internal
def apply_detection(state: Any, is_low_quality: bool) -> None:
    """Make `state` a confirmed keyframe, for a face that was detected and aligned."""
    _set_status(state, KEYFRAME)
    state.is_confirmed = True
    state.is_low_quality = is_low_quality


@jit_internal
def reject_face(state: Any) -> None:
    """Remove the face of `state`. A state without a face is left unchanged."""
    if has_face(state):
        _set_status(state, REJECTED)


def reset_state(states: np.ndarray, state_index: tuple[int, int], last_roi: np.ndarray) -> None:
    """Clear `states[state_index]` for a lost trajectory, keeping only `last_roi` [4], the ROI of its last face."""
    states[state_index] = 0
    states["roi"][state_index] = last_roi


def set_alignment_flags(
    states: np.ndarray, flat_indices: np.ndarray, has_high_score: np.ndarray, is_low_quality: np.ndarray
) -> None:
    """Set `is_low_quality` and `is_confirmed` in the contiguous `states` at `flat_indices` [N].

    The masks [N] describe the new alignments. A state is confirmed if `has_high_score` and not `is_low_quality`.
    """
    flat_states = states.reshape(-1)
    flat_states["is_low_quality"][flat_indices] = is_low_quality
    flat_states["is_confirmed"][flat_indices] = has_high_score & ~is_low_quality


def confirm_last_frame(states: np.ndarray, is_tracked: np.ndarray) -> None:
    """Mark the last column of `states` [T, C] as confirmed in exactly the trajectories where `is_tracked` [T]."""
    states["is_confirmed"][:, -1] = is_tracked
