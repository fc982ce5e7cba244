"""The metrics and the blinks of each track, computed in one pass over a table."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from facetrail.core.rotations import convert_euler_angles_to_matrices
from facetrail.core.types import NO_SHOT, VISIBILITY_THRESHOLD, Rows, get_confidence
from facetrail.tools.export.blinks import Blink, BlinkDetector
from facetrail.tools.export.measures import compute_measures
from facetrail.tools.export.track_extents import TrackExtent, group_rows_by_face

ROTATION_STEP_S = 0.2  # the head's angular speed is measured over steps this long, to which jitter adds little
TIME_TOLERANCE_S = 1e-3  # the tolerance on ROTATION_STEP_S, since timestamps are rounded
OFF_LENS_PERCENTILE = 95  # of the angle between the head's direction and the lens, reported as off_lens_deg
METRIC_DECIMALS = 3
# The columns of a sample, after the four of the box.
SAMPLE_FACE_SIZE = 4  # the box's longer side, in square pixels
SAMPLE_ANGLES = slice(5, 8)  # yaw, pitch and roll


def compute_occluded_fractions(rows: Rows) -> np.ndarray:
    """Return the fraction of each row's landmarks that are occluded, [R]. It is NaN for a format without visibility."""
    return np.where(np.isnan(rows.visibility), np.nan, rows.visibility < VISIBILITY_THRESHOLD).mean(axis=1)


def _unwrap_angles(angles_deg: np.ndarray) -> np.ndarray:
    """Return `angles_deg` [N, K], shifted by full turns to within 180 degrees of each column's circular mean.

    Otherwise the roll of a face that is upside down would alternate between 180 and -180.
    """
    circular_means_deg = np.degrees(np.angle(np.exp(1j * np.radians(angles_deg)).mean(axis=0)))
    return (angles_deg - circular_means_deg + 180) % 360 - 180 + circular_means_deg


class TrackStatistics(TrackExtent):
    """Accumulates the statistics of one track. Read `blinks` and `metrics` only after all rows are added."""

    def __init__(self, first_rows: Rows) -> None:
        super().__init__(first_rows)
        self._blink_detector = BlinkDetector()
        self._last_frame_rank = -2  # not adjacent to any rank
        self._segment_count = 0  # of sequences of consecutive frames
        self._quality_sum = 0.0
        self._occluded_fraction_sum = 0.0
        self._eyes_visible_s = 0.0
        self._total_rotation_deg = 0.0  # over all completed steps
        self._total_step_duration_s = 0.0
        self._step_start: tuple[float, np.ndarray] | None = None  # the time and the rotation matrix

    def add_rows(self, rows: Rows, frame_ranks: np.ndarray, pixel_aspect: float) -> None:
        """Add the track's next R `rows`. `frame_ranks` [R] are their frames' indices among the table's frames."""
        measures = compute_measures(rows, pixel_aspect)
        is_continuation = np.diff(frame_ranks, prepend=self._last_frame_rank) == 1
        self._last_frame_rank = frame_ranks[-1]
        self._segment_count += int((~is_continuation).sum())
        frame_durations_s = np.diff(rows.time_s, prepend=self.end_s)
        has_visible_eye = np.isfinite(measures.eye_openness).any(axis=1)
        self._eyes_visible_s += frame_durations_s[is_continuation & has_visible_eye].sum()
        self._blink_detector.add_frames(rows.frame, rows.time_s, measures.eye_openness, is_continuation)
        self._quality_sum += float(get_confidence(rows).sum())
        self._occluded_fraction_sum += float(compute_occluded_fractions(rows).sum())
        self._accumulate_rotation(rows, is_continuation)
        boxes_px = rows.box_px
        sizes_px = (boxes_px[:, 2:] * [pixel_aspect, 1]).max(axis=1)
        self.add_samples(rows, np.column_stack([boxes_px, sizes_px, measures.angles_deg]))

    def _accumulate_rotation(self, rows: Rows, is_continuation: np.ndarray) -> None:
        """Add the rotation angle and the duration of each step of ROTATION_STEP_S in `rows` to the totals.

        Where `is_continuation` [R] is False, the incomplete step is discarded and a new step starts.
        """
        rotations = convert_euler_angles_to_matrices(rows.angles_deg)
        for time_s, rotation, is_adjacent in zip(rows.time_s.tolist(), rotations, is_continuation, strict=True):
            if not is_adjacent or self._step_start is None:
                self._step_start = time_s, rotation
                continue
            start_time_s, start_rotation = self._step_start
            if time_s - start_time_s >= ROTATION_STEP_S - TIME_TOLERANCE_S:
                cosine = ((start_rotation * rotation).sum() - 1) / 2  # from the trace of the relative rotation
                self._total_rotation_deg += np.degrees(np.arccos(np.clip(cosine, -1, 1)))
                self._total_step_duration_s = self._total_step_duration_s + time_s - start_time_s
                self._step_start = time_s, rotation

    @cached_property
    def blinks(self) -> list[Blink]:
        """The track's blinks, in frame order."""
        return self._blink_detector.collect_blinks()

    @cached_property
    def metrics(self) -> dict[str, float | None]:
        """The track's metrics, by their column in `export --to tracks`. One that is undefined is None."""
        samples = self.samples
        angles_deg = _unwrap_angles(samples[:, SAMPLE_ANGLES])
        yaw_and_pitch_deg = angles_deg[:, :2]
        off_lens_deg = np.degrees(np.arccos(np.cos(np.radians(yaw_and_pitch_deg)).prod(axis=1)))
        step_duration_s = self._total_step_duration_s
        float_metrics = {
            **dict(zip(("box_x", "box_y", "box_w", "box_h"), self.box_px, strict=True)),
            "size_px": np.median(samples[:, SAMPLE_FACE_SIZE]),
            "quality": self._quality_sum / self.frame_count,
            "hidden_share": self._occluded_fraction_sum / self.frame_count,  # the mean occluded fraction
            **dict(zip(("turn_deg", "nod_deg", "tilt_deg"), angles_deg.mean(axis=0), strict=True)),
            **dict(zip(("turn_sd_deg", "nod_sd_deg", "tilt_sd_deg"), angles_deg.std(axis=0), strict=True)),
            "off_lens_deg": np.percentile(off_lens_deg, OFF_LENS_PERCENTILE),
            "movement_deg_s": self._total_rotation_deg / step_duration_s if step_duration_s else np.nan,
            "blinks_a_minute": 60 * len(self.blinks) / self._eyes_visible_s if self._eyes_visible_s > 0 else np.nan,
        }
        exact_metrics = {
            "start_frame": self.first_frame,
            "end_frame": self.last_frame,
            "start_s": self.start_s,
            "end_s": self.end_s,
            "frames": self.frame_count,
            "shot": None if self.shot == NO_SHOT else self.shot,
            "gaps": self._segment_count - 1,
        }
        return exact_metrics | {
            name: round(float(value), METRIC_DECIMALS) if np.isfinite(value) else None
            for name, value in float_metrics.items()
        }


def compute_track_statistics(batches: Iterable[Rows], pixel_aspect: float) -> dict[int, TrackStatistics]:
    """Return the statistics of each id in `batches`, which consist of complete frames, in ascending order of id."""
    tracks: dict[int, TrackStatistics] = {}
    frame_count = 0
    for rows in batches:
        _, ranks_in_batch = np.unique(rows.frame, return_inverse=True)
        frame_ranks = frame_count + ranks_in_batch
        for face_id, row_indices in group_rows_by_face(rows.face_id).items():
            track_rows = rows.take(row_indices)
            if face_id not in tracks:
                tracks[face_id] = TrackStatistics(track_rows)
            tracks[face_id].add_rows(track_rows, frame_ranks[row_indices], pixel_aspect)
        frame_count = frame_ranks[-1] + 1
    return dict(sorted(tracks.items()))
