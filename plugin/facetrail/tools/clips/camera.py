"""Plans the clips of each track: their frames, and an upright, stabilized ROI in each frame."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import cv2
import numpy as np

from facetrail.core.roi_geometry import compute_image_roll_rad
from facetrail.core.rotations import convert_euler_angles_to_matrices
from facetrail.core.types import Rows
from facetrail.tools.clips import CropTarget
from facetrail.tools.export.measures import CONTOUR_INDEX_RANGES
from facetrail.tools.export.track_extents import group_rows_by_face

# An ROI's side, relative to the landmarks' typical height.
ROI_SIDE_FACTORS = {CropTarget.FACE: 1.7, CropTarget.MOUTH: 0.75}
EYE_OFFSET_FACTOR = 0.1  # the distance of a face ROI's center below the eyes, relative to that height
# The Gaussian smoothing of the ROI's center. It is stronger for the mouth, so that the ROI does not follow the lips.
POSITION_SIGMAS_S = {CropTarget.FACE: 0.06, CropTarget.MOUTH: 0.12}
ROLL_SIGMA_S = 0.1  # the Gaussian smoothing of the ROI's roll
SIZE_SIGMA_S = 0.5  # the Gaussian smoothing of the ROI's side
MAX_GAP_S = 2.5  # a longer absence of the face ends a clip


class ClipPlan(NamedTuple):
    """The frames and ROIs of one clip, which shows one face within one shot."""

    face_id: int
    clip_number: int  # from 1, among the clips of this face
    frame_indices: np.ndarray  # [N]: the frames in which the face is present
    times_s: np.ndarray  # [N]
    rois: np.ndarray  # [N, 4], in square pixels

    @property
    def duration_s(self) -> float:
        """The time from the first frame to the last, plus one mean frame interval."""
        frame_count = len(self.frame_indices)
        return (self.times_s[-1] - self.times_s[0]) * frame_count / max(1, frame_count - 1)

    def interpolate_roi(self, frame_index: int) -> np.ndarray:
        """Return the ROI [4] at `frame_index`, interpolated linearly if the face is absent from that frame."""
        next_index = int(self.frame_indices.searchsorted(frame_index))
        neighbors = slice(max(0, next_index - 1), next_index + 1)
        return np.array(
            [np.interp(frame_index, self.frame_indices[neighbors], column) for column in self.rois[neighbors].T]
        )


def _measure_geometry(rows: Rows, part: CropTarget, pixel_aspect: float) -> np.ndarray:
    """Return the geometry [R, 5] of each row's face, in square pixels.

    The columns are the x and y of the eyes' or the mouth's center, the landmarks' upright height, the inverse of the
    depth in millimeters, and the roll in radians. For a scheme without known contours, the center is the mean landmark.
    """
    complex_points_px = (rows.points_px + 0.5) @ [pixel_aspect, 1j] - (0.5 + 0.5j)  # [R, L], as x + iy
    rotations = convert_euler_angles_to_matrices(rows.angles_deg)
    # The head's x axis in the image [R], also as x + iy.
    x_axis = np.exp(1j * compute_image_roll_rad(rotations))
    center = complex_points_px.mean(1)
    contours = CONTOUR_INDEX_RANGES.get(complex_points_px.shape[1])
    if contours:
        right_eye, left_eye, mouth = (complex_points_px[:, first : last + 1].mean(1) for first, last in contours)
        # The line through the eyes gives the most accurate roll in a frontal face, and none in profile.
        eye_line_weight = np.square(np.square(rotations[:, 2, 2]))
        x_axis = eye_line_weight * np.exp(1j * np.angle(left_eye - right_eye)) + (1 - eye_line_weight) * x_axis
        center = mouth if part == CropTarget.MOUTH else (right_eye + left_eye) / 2
    roll_rad = np.angle(x_axis)
    height_px = np.ptp((complex_points_px * np.exp(-1j * roll_rad)[:, None]).imag, axis=1)
    # `place_mm` [R, 3] is the head's position in camera coordinates, so its last column is the depth.
    return np.column_stack([center.real, center.imag, height_px, 1 / rows.place_mm[:, 2], roll_rad])


def _compute_stable_rois(times_s: np.ndarray, geometry: np.ndarray, part: CropTarget) -> np.ndarray:
    """Return the smoothed ROIs [N, 4] of one clip, from its `times_s` [N] and `_measure_geometry`'s result [N, 5]."""
    period_s = max(float(np.median(np.diff(times_s))), 1e-3) if len(times_s) > 1 else 1

    def smooth_column(values: np.ndarray, sigma_s: float) -> np.ndarray:
        """Return `values` [N, 1] filtered over time with a Gaussian of `sigma_s`."""
        return cv2.GaussianBlur(values.copy(), (1, 0), 1, sigmaY=sigma_s / period_s, borderType=cv2.BORDER_REPLICATE)

    x, y, height_px, inverse_depth, roll_rad = geometry.T[..., None]
    # The size follows the depth, which unlike the height does not change when the mouth opens or the head nods.
    size_px = smooth_column(inverse_depth * np.median(height_px / inverse_depth), SIZE_SIGMA_S)
    roll_rad = smooth_column(np.unwrap(roll_rad, axis=0), ROLL_SIGMA_S)
    x = smooth_column(x, POSITION_SIGMAS_S[part])
    y = smooth_column(y, POSITION_SIGMAS_S[part])
    if part == CropTarget.FACE:
        offset_px = EYE_OFFSET_FACTOR * size_px
        x = x - offset_px * np.sin(roll_rad)
        y = y + offset_px * np.cos(roll_rad)
    return np.hstack([x, y, ROI_SIDE_FACTORS[part] * size_px, roll_rad])


def plan_clips(
    batches: Iterable[Rows], selected_ids: set[int], part: CropTarget, pixel_aspect: float
) -> list[ClipPlan]:
    """Return the clips of each face in `batches` whose id is in `selected_ids`.

    A face gets a new clip at each shot boundary and after each gap longer than MAX_GAP_S, as occur in merged tracks.
    """
    chunks_by_face_id = defaultdict(list)
    for rows in batches:
        for face_id, row_indices in group_rows_by_face(rows.face_id).items():
            if face_id in selected_ids:
                track_rows = rows.take(row_indices)
                geometry = _measure_geometry(track_rows, part, pixel_aspect)
                chunks_by_face_id[face_id].append((track_rows.frame, track_rows.time_s, track_rows.shot, geometry))
    plans = []
    for face_id, chunks in chunks_by_face_id.items():
        frame_indices, times_s, shots, geometry = map(np.concatenate, zip(*chunks, strict=True))
        split_indices = 1 + np.flatnonzero((np.diff(times_s) > MAX_GAP_S) | (np.diff(shots) != 0))
        for clip_number, clip_rows in enumerate(np.split(np.arange(len(frame_indices)), split_indices), 1):
            rois = _compute_stable_rois(times_s[clip_rows], geometry[clip_rows], part)
            plans.append(ClipPlan(face_id, clip_number, frame_indices[clip_rows], times_s[clip_rows], rois))
    return plans
