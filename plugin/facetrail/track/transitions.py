"""Detects dissolves and wipes, of full frames or of one face: two dissimilar images with a blend of both in between."""

import numpy as np

from facetrail.core.matching import compute_roi_pair_distance
from facetrail.core.roi_geometry import ROI_SIDE, ROI_X, ROI_Y
from facetrail.track.appearance import compute_appearance_similarity
from facetrail.track.correlation import compute_correlation
from facetrail_kernels.compilation import jit_cached, jit_internal

MAX_TRANSITION_DURATION_S = 2.0  # the longest transition that is searched for
MIN_CONTRAST_RATIO = 0.25  # an image with less than this fraction of another's contrast counts as equal to it

# Transitions of full frames. The endpoints are the frames before and after the transition.
MAX_ENDPOINT_CORRELATION = 0.6  # the maximum correlation between the endpoints
MIN_PROGRESS = 0.3  # the minimum distance of the middle frame from each endpoint, as a fraction of their difference
MAX_OVERSHOOT = 0.035  # how far the middle frame's values may lie outside the endpoints', as such a fraction
MIN_RELATIVE_CHANGE = 0.15  # a cell has changed if the endpoints differ there by more than this fraction of the mean
MIN_CHANGED_FRACTION = 0.6  # the minimum fraction of the cells that change
MIN_DETAIL_LEVELS = 3.0  # a second difference of at most this many gray levels is noise
# If a larger fraction of the details keeps its sign, only the lighting has changed. Unrelated images give 0.5.
MIN_PRESERVED_DETAIL_FRACTION = 0.7

# Dissolves of one face. Its appearance is new if its recent frames are dissimilar to all of its older frames.
RECENT_FRAME_COUNT = 6  # the number of recent frames, and the minimum number of older frames
MIN_OLDER_AGE_S = 1.5  # the minimum age of an older frame
SEARCH_STRIDE = 3  # the step between tested frames; a new appearance stays new for several
MAX_NEW_SIMILARITY = 0.66  # the maximum similarity between the older and the recent frames of a new appearance
# A head rotation or an expression changes the appearance too, but moves the context pixels, which a dissolve blends.
CONTEXT_RADIUS_NORMALIZED = 0.75  # half the side of the square of context pixels, in ROI sides
MAX_CONTEXT_CORRELATION = 0.9  # the maximum correlation between the context before and after a dissolve
MAX_CONTEXT_RESIDUAL = 0.3  # the maximum blend residual of the context, as a fraction of 1 minus that correlation
# The maximum sum of the similarity and the context's correlation. A fading smile lowers both, but neither by much.
MAX_SIMILARITY_SUM = 1.2
# Where the context moves anyway, the appearance alone shows a dissolve if it meets all of these stricter limits.
STRICT_MAX_SIMILARITY = 0.35  # the maximum similarity between the older and the recent frames
STRICT_MAX_RESIDUAL = 0.14  # the maximum mean blend residual of the appearances
STRICT_MIN_RELIABLE_FRACTION = 0.75  # the minimum fraction of the frames with a reliable appearance
STRICT_MAX_DISTANCE_NORMALIZED = 0.4  # the maximum displacement of the face, in ROI sides


@jit_internal
def _correlate_images(first_image: np.ndarray, second_image: np.ndarray) -> float:
    """Return the correlation of two flat float32 images [D], or 1 for a contrast ratio up to MIN_CONTRAST_RATIO."""
    return compute_correlation(first_image, second_image, MIN_CONTRAST_RATIO)


@jit_internal
def _is_intermediate(start_image: np.ndarray, middle_image: np.ndarray, end_image: np.ndarray) -> bool:
    """Return whether most pixels change from `start_image` to `end_image`, and `middle_image` lies between them.

    This holds in a dissolve and in a wipe. Motion produces values that neither endpoint has at that position. The
    images are flattened, [D].
    """
    total_distance = distance_from_start = distance_to_end = np.float32(0)
    for i in range(len(middle_image)):
        total_distance += abs(end_image[i] - start_image[i])
        distance_from_start += abs(middle_image[i] - start_image[i])
        distance_to_end += abs(end_image[i] - middle_image[i])
    changed_count = 0
    for i in range(len(middle_image)):
        if abs(end_image[i] - start_image[i]) * len(middle_image) > MIN_RELATIVE_CHANGE * total_distance:
            changed_count += 1
    is_global = changed_count > MIN_CHANGED_FRACTION * len(
        middle_image
    )  # not one object moving over a plain background
    return bool(
        is_global
        and distance_from_start + distance_to_end < (1 + 2 * MAX_OVERSHOOT) * total_distance
        and min(distance_from_start, distance_to_end) > MIN_PROGRESS * total_distance
    )


@jit_internal
def _is_detail_preserved(start_image: np.ndarray, end_image: np.ndarray) -> bool:
    """Return whether most second differences have the same sign in `start_image` [D] and `end_image` [D].

    This holds if only the lighting has changed.
    """
    preserved_count = detail_count = 0
    for i in range(1, len(start_image) - 1):
        start_detail = 2 * start_image[i] - start_image[i - 1] - start_image[i + 1]
        end_detail = 2 * end_image[i] - end_image[i - 1] - end_image[i + 1]
        if max(abs(start_detail), abs(end_detail)) > MIN_DETAIL_LEVELS:
            detail_count += 1
            if start_detail * end_detail > 0:
                preserved_count += 1
    return preserved_count > MIN_PRESERVED_DETAIL_FRACTION * detail_count


@jit_cached
def find_transition(images: np.ndarray, times_s: np.ndarray, min_end_index: int) -> tuple[int, int] | None:
    """Find the earliest dissolve or wipe that ends at or after `min_end_index`.

    `images` are flattened float32 frames [N, D] at `times_s` [N]. Returns the indices of the transition's middle frame
    and last frame, or None if there is none.
    """
    for end_index in range(max(min_end_index, 2), len(images)):
        half_length = 2
        while (
            end_index >= 2 * half_length
            and times_s[end_index] - times_s[end_index - 2 * half_length] <= MAX_TRANSITION_DURATION_S
        ):
            start_image = images[end_index - 2 * half_length]
            end_image = images[end_index]
            if (
                _correlate_images(start_image, end_image) < MAX_ENDPOINT_CORRELATION
                and _is_intermediate(start_image, images[end_index - half_length], end_image)
                and not _is_detail_preserved(start_image, end_image)
            ):
                return end_index - half_length, end_index
            half_length += (half_length + 1) // 2
    return None


@jit_internal
def _compute_blend_residual(start_image: np.ndarray, middle_image: np.ndarray, end_image: np.ndarray) -> float:
    """Return the fraction of the variance of `middle_image` [D] that is unexplained by the other two images [D].

    It is 1 minus the R squared of a linear regression on `start_image` and `end_image`.
    """
    endpoint_correlation = _correlate_images(start_image, end_image)
    start_correlation = _correlate_images(start_image, middle_image)
    end_correlation = _correlate_images(middle_image, end_image)
    return 1 - (
        start_correlation**2 + end_correlation**2 - 2 * start_correlation * end_correlation * endpoint_correlation
    ) / (1 - endpoint_correlation**2 + 1e-6)


@jit_internal
def _is_context_blended(thumbnails: np.ndarray, cell_size_px: complex, roi: np.ndarray, max_correlation: float) -> bool:
    """Return whether the pixels around `roi` [4] dissolve from the first of `thumbnails` [F, H, W] to the last.

    The two must correlate less than `max_correlation` there, and every thumbnail must be a blend of them.
    `cell_size_px` is the width (real) and height (imaginary) of a thumbnail cell.
    """
    radius_px = CONTEXT_RADIUS_NORMALIZED * roi[ROI_SIDE]
    top = max(0, int((roi[ROI_Y] - radius_px) / cell_size_px.imag))
    bottom = max(0, int((roi[ROI_Y] + radius_px) / cell_size_px.imag)) + 1
    left = max(0, int((roi[ROI_X] - radius_px) / cell_size_px.real))
    right = max(0, int((roi[ROI_X] + radius_px) / cell_size_px.real)) + 1
    crops = thumbnails[:, top:bottom, left:right]
    contexts = crops.astype(np.float32).reshape(len(crops), crops[0].size)
    if contexts.size == 0:
        return False
    endpoint_correlation = _correlate_images(contexts[0], contexts[-1])
    if endpoint_correlation >= max_correlation:
        return False
    max_residual = 0.0
    for context in contexts:
        max_residual = max(max_residual, _compute_blend_residual(contexts[0], context, contexts[-1]))
    return max_residual < MAX_CONTEXT_RESIDUAL * (1 - endpoint_correlation)


@jit_internal
def _compute_max_similarity(appearances: np.ndarray, older_indices: np.ndarray, recent_indices: np.ndarray) -> float:
    """Return the highest similarity between every second older and every second recent row of `appearances` [N, D].

    Returns early with the first similarity that reaches MAX_NEW_SIMILARITY.
    """
    max_similarity = -1.0
    for older_index in older_indices[::-2]:
        for recent_index in recent_indices[::2]:
            similarity = compute_appearance_similarity(appearances[older_index], appearances[recent_index])
            max_similarity = max(max_similarity, similarity)
            if max_similarity >= MAX_NEW_SIMILARITY:
                return max_similarity
    return max_similarity


@jit_cached
def find_dissolve(
    times_s: np.ndarray,
    rois: np.ndarray,
    appearances: np.ndarray,
    reliable_indices: np.ndarray,
    min_end_index: int,
    thumbnail_indices: np.ndarray,
    thumbnails: np.ndarray,
    cell_size_px: complex,
) -> tuple[int, int] | None:
    """Find the earliest dissolve of a tracked face into another face that ends at or after `min_end_index`.

    Args:
        times_s: [N], the times of the track's observations.
        rois: [N, 4].
        appearances: float32 [N, D].
        reliable_indices: the ascending indices of the observations whose appearance is reliable.
        min_end_index: the index of the first observation that no earlier call has searched.
        thumbnail_indices: [N], the index of each observation's frame in `thumbnails`, or -1 if it is not there.
        thumbnails: uint8 [F, H, W].
        cell_size_px: the width (real) and height (imaginary) of a thumbnail's cell in the frame.

    Returns:
        The indices of the dissolve's middle observation and last observation, or None if there is none.
    """
    # A rank is a position in `reliable_indices`.
    reliable_count = len(reliable_indices)
    start_rank = 0
    for end_rank in range(RECENT_FRAME_COUNT + (reliable_count - 1) % SEARCH_STRIDE, reliable_count, SEARCH_STRIDE):
        end_index = reliable_indices[end_rank]
        while times_s[reliable_indices[start_rank + 1]] <= times_s[end_index] - MIN_OLDER_AGE_S:
            start_rank += 1
        start_index = reliable_indices[start_rank]
        recent_indices = reliable_indices[end_rank + 1 - RECENT_FRAME_COUNT : end_rank + 1]
        has_recent_gap = end_index - recent_indices[0] >= RECENT_FRAME_COUNT
        has_older_frames = start_rank >= RECENT_FRAME_COUNT - 1
        is_too_long = times_s[end_index] - times_s[start_index] > MAX_TRANSITION_DURATION_S
        if end_index < min_end_index or has_recent_gap or not has_older_frames or is_too_long:
            continue
        similarity = _compute_max_similarity(appearances, reliable_indices[: start_rank + 1], recent_indices)
        if similarity >= MAX_NEW_SIMILARITY:
            continue

        middle_index = start_index
        mean_residual = 0.0
        for observation_index in reliable_indices[start_rank : end_rank + 1]:
            appearance = appearances[observation_index]
            residual = _compute_blend_residual(appearances[start_index], appearance, appearances[end_index])
            mean_residual += residual / (end_rank + 1 - start_rank)
            if _correlate_images(appearance, appearances[start_index]) > _correlate_images(
                appearance, appearances[end_index]
            ):
                middle_index = observation_index + 1
        if (
            end_rank - start_rank > STRICT_MIN_RELIABLE_FRACTION * (end_index - start_index)
            and compute_roi_pair_distance(rois[start_index], rois[end_index]) < STRICT_MAX_DISTANCE_NORMALIZED
            and similarity < STRICT_MAX_SIMILARITY
            and mean_residual < STRICT_MAX_RESIDUAL
        ):
            return middle_index, end_index
        if thumbnail_indices[start_index] >= 0:
            dissolve_thumbnails = thumbnails[thumbnail_indices[start_index] : thumbnail_indices[end_index] + 1]
            max_correlation = min(MAX_CONTEXT_CORRELATION, MAX_SIMILARITY_SUM - similarity)
            if _is_context_blended(dissolve_thumbnails, cell_size_px, rois[end_index], max_correlation):
                return middle_index, end_index
    return None
