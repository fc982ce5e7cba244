"""Removes jitter from tracks without adding lag.

Each value gets a local quadratic fit, and then a local mean, over its past and future. The residual is removed where it
is as small as jitter, and preserved where it is as large as a blink or a syllable.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from facetrail.core.types import NO_FACE, Rows, estimate_pupil_visibility

QUADRATIC_SIGMA_S = 0.4  # the Gaussian bandwidth of the quadratic fit
FAST_QUADRATIC_SIGMA_S = 0.08  # that of a further quadratic fit, for a center or a pose that moves too fast for it
MEAN_SIGMA_S = 0.6  # that of the mean, which also removes the drift from one keyframe to the next
RADIUS_S = 2.5 * MEAN_SIGMA_S  # frames that are further apart do not affect each other
RADIUS_FRAMES = 120  # the same limit as a frame count, which bounds the memory whatever the timestamps are
# The residual of a visible landmark that counts as jitter, in sizes of the landmarks' box. Occlusion triples it.
JITTER_THRESHOLD_NORMALIZED = 0.004
MEAN_THRESHOLD_FRACTION = 0.6  # the fraction of that threshold that applies to a landmark's residual from the mean
NEIGHBOR_SIGMA_NORMALIZED = 0.05  # the distance over which landmarks' residuals are pooled, in sizes of that box
JITTER_THRESHOLD_DEG = 0.8  # the residual of the pose angles that counts as jitter
MIN_WEIGHT = 0.05  # the regression weight of a fully occluded landmark


class _TrackSmoother:
    """Smooths T of the N `rows` of one face in consecutive frames. Those not in `target_indices` [T] are context."""

    def __init__(self, rows: Rows, target_indices: np.ndarray) -> None:
        self._rows = rows
        self._target_indices = target_indices
        self._visibility = np.nan_to_num(rows.visibility, nan=1)  # a CSV table has no visibility
        self._offsets_s = rows.time_s - rows.time_s[target_indices, None]  # [T, N]
        frame_distances = np.abs(np.arange(len(rows.time_s)) - target_indices[:, None])
        self._is_within_radius = (np.abs(self._offsets_s) < RADIUS_S - 1e-6) & (frame_distances <= RADIUS_FRAMES)

    def _compute_residuals(
        self, values: np.ndarray, weights: np.ndarray, sigma_s: float, is_quadratic: bool
    ) -> np.ndarray:
        """Return the target rows of `values` [N, K, C] minus their local regression estimates, as [T, K, C].

        A row has K vectors of C components, such as K landmarks with x and y. The estimate is a quadratic in time if
        `is_quadratic`, and otherwise a mean. The regression weights are `weights` [N, K] times a Gaussian of the time
        offset with the bandwidth `sigma_s`, and 0 beyond RADIUS_S or RADIUS_FRAMES.
        """
        t = self._offsets_s / sigma_s
        kernel = np.where(self._is_within_radius, np.exp(-0.5 * t**2), 0)
        weighted_powers = kernel * t ** np.arange(5)[:, None, None]
        s0, s1, s2, s3, s4 = weighted_powers @ weights  # the moments [T, K] of the normal equations
        # A small ridge on slope and curvature makes one or two frames solvable. A large one leaves only the mean.
        ridge = (1e-6 if is_quadratic else 1e6) * s0
        s2_ridge = s2 + ridge
        s4_ridge = s4 + ridge
        # The first row of the inverse normal matrix, by cofactors, gives the fitted value at t = 0.
        inverse_row = np.stack([s2_ridge * s4_ridge - s3**2, s2 * s3 - s1 * s4_ridge, s1 * s3 - s2 * s2_ridge])
        inverse_row /= (inverse_row * [s0, s1, s2]).sum(0)
        weighted_values = (weights[..., None] * values).reshape(len(values), -1)
        value_moments = (weighted_powers[:3] @ weighted_values).reshape(*inverse_row.shape, -1)
        return values[self._target_indices] - (inverse_row[..., None] * value_moments).sum(0)

    def _estimate_vector_jitter(self, vectors: np.ndarray, threshold: np.ndarray | float) -> np.ndarray:
        """Return the jitter [T, C] of `vectors` [N, C]: the residuals shorter than about `threshold` (scalar or [T]).

        Three regressions of increasing smoothness are applied. Each one's residual replaces the previous estimate to
        the extent that it is below `threshold`.
        """
        weights = self._visibility.mean(1)[:, None] + MIN_WEIGHT
        jitter = np.zeros_like(vectors[self._target_indices])
        for sigma_s, is_quadratic in ((FAST_QUADRATIC_SIGMA_S, True), (QUADRATIC_SIGMA_S, True), (MEAN_SIGMA_S, False)):
            residuals = self._compute_residuals(vectors[:, None], weights, sigma_s, is_quadratic)[:, 0]
            jitter += (residuals - jitter) / (1 + (np.square(residuals).sum(1) / threshold**2)[:, None] ** 2)
        return jitter

    def smooth_points(self) -> np.ndarray:
        """Return the target rows' points [T, L, 2] without the jitter of their shape and that of their center."""
        points_px = self._rows.points_px.astype(float)
        centers_px = points_px.mean(1)
        target_points_px = points_px[self._target_indices]
        box_sizes_px = np.ptp(target_points_px, axis=1).max(1)
        normalized_points = (target_points_px @ [1, 1j] / box_sizes_px[:, None]).astype(np.complex64)
        distances = np.abs(normalized_points[:, None] - normalized_points[..., None])  # [T, L, L]
        neighbor_weights = np.exp(-0.5 * np.minimum(distances / NEIGHBOR_SIGMA_NORMALIZED, 6) ** 2)
        occlusion_factors = 3 - 2 * self._visibility[self._target_indices]
        base_thresholds_px = JITTER_THRESHOLD_NORMALIZED * box_sizes_px[:, None] * occlusion_factors

        shapes_px = points_px - centers_px[:, None]
        jitter_px = np.zeros_like(target_points_px)
        for sigma_s, is_quadratic, thresholds_px in (
            (QUADRATIC_SIGMA_S, True, base_thresholds_px),
            (MEAN_SIGMA_S, False, MEAN_THRESHOLD_FRACTION * base_thresholds_px),
        ):
            residuals_px = self._compute_residuals(shapes_px, self._visibility + MIN_WEIGHT, sigma_s, is_quadratic)
            energy = (neighbor_weights @ np.square(residuals_px).sum(2)[..., None])[..., 0] / neighbor_weights.sum(2)
            jitter_px += (residuals_px - jitter_px) / (1 + (energy / thresholds_px**2) ** 3)[..., None]
        jitter_px += self._estimate_vector_jitter(centers_px, JITTER_THRESHOLD_NORMALIZED / 3 * box_sizes_px)[:, None]
        return target_points_px - jitter_px

    def smooth_angles(self) -> np.ndarray:
        """Return the target rows' pose angles [T, 3] without jitter, from -180 to 180 degrees."""
        angles_deg = np.unwrap(self._rows.angles_deg.astype(float), period=360, axis=0)
        jitter_deg = self._estimate_vector_jitter(angles_deg, JITTER_THRESHOLD_DEG)
        return (angles_deg[self._target_indices] - jitter_deg + 180) % 360 - 180

    def smooth_translations(self) -> np.ndarray:
        """Return the target rows' head translations [T, 3] without jitter, whose threshold grows with the depth."""
        translations_mm = self._rows.place_mm.astype(float)  # `place_mm` is the head's translation [N, 3]
        depths_mm = translations_mm[self._target_indices, 2]
        jitter_mm = self._estimate_vector_jitter(translations_mm, 2 * JITTER_THRESHOLD_NORMALIZED * depths_mm)
        return translations_mm[self._target_indices] - jitter_mm


def _append_pupils(rows: Rows) -> Rows:
    """Return `rows` with the pupils as two more landmarks, or unchanged if any pupil is missing."""
    if not np.isfinite(rows.pupils_px).all():
        return rows
    return rows._replace(
        points_px=np.hstack([rows.points_px, rows.pupils_px]),
        visibility=np.hstack([rows.visibility, estimate_pupil_visibility(rows)]),
    )


def _smooth_row_range(rows: Rows, start_row: int, end_row: int) -> Rows:
    """Return a smoothed copy of `rows[start_row:end_row]`, for which the other rows are context.

    A track is split at gaps and at shot boundaries.
    """
    smoothed_rows = Rows(*(column[start_row:end_row].copy() for column in rows))
    landmark_count = rows.points_px.shape[1]
    # Every processed frame has a row, so a face is absent from one wherever its ranks are not consecutive.
    frame_ranks = np.unique(rows.frame, return_inverse=True)[1]
    for face_id in set(smoothed_rows.face_id.tolist()) - {NO_FACE}:
        track_indices = np.flatnonzero(rows.face_id == face_id)
        is_break = (np.diff(frame_ranks[track_indices]) > 1) | (np.diff(rows.shot[track_indices]) != 0)
        for run_indices in np.split(track_indices, 1 + np.flatnonzero(is_break)):
            target_indices = np.flatnonzero((start_row <= run_indices) & (run_indices < end_row))
            if not len(target_indices):
                continue
            smoother = _TrackSmoother(_append_pupils(rows.take(run_indices)), target_indices)
            points_px, pupils_px = np.split(smoother.smooth_points(), [landmark_count], 1)
            output_indices = run_indices[target_indices] - start_row
            smoothed_rows.points_px[output_indices] = points_px
            smoothed_rows.angles_deg[output_indices] = smoother.smooth_angles()
            smoothed_rows.place_mm[output_indices] = smoother.smooth_translations()
            if pupils_px.size:
                smoothed_rows.pupils_px[output_indices] = pupils_px
    return smoothed_rows


def smooth_tracks(batches: Iterable[Rows]) -> Iterator[Rows]:
    """Yield one video's `batches` of rows smoothed. A row is buffered until the frames within its radius arrive."""
    buffer = None
    yielded_row_count = 0  # the leading rows of the buffer that remain only as context
    for batch in batches:
        buffer = batch if buffer is None else Rows.join([buffer, batch])
        frame_start_rows = np.unique(buffer.frame, return_index=True)[1]
        times_s = np.maximum.accumulate(buffer.time_s[frame_start_rows])
        first_pending_frame = _find_context_start(times_s, times_s[-1], len(times_s))
        first_pending_row = frame_start_rows[first_pending_frame]
        if first_pending_row > yielded_row_count:
            yield _smooth_row_range(buffer, yielded_row_count, first_pending_row)
            first_context_frame = _find_context_start(times_s, times_s[first_pending_frame], first_pending_frame)
            first_context_row = frame_start_rows[first_context_frame]
            buffer = buffer.take(slice(first_context_row, None))
            yielded_row_count = first_pending_row - first_context_row
    if buffer is not None:
        yield _smooth_row_range(buffer, yielded_row_count, len(buffer.frame))


def _find_context_start(times_s: np.ndarray, time_s: float, frame_index: int) -> int:
    """Return the first index in sorted `times_s` within RADIUS_S of `time_s` and RADIUS_FRAMES of `frame_index`."""
    return max(int(np.searchsorted(times_s, time_s - RADIUS_S)), frame_index - RADIUS_FRAMES)
