"""Draws landmarks, pose axes and labels on an RGB image."""

from typing import Any, NamedTuple

import cv2
import numpy as np

from facetrail.core.rotations import convert_euler_angles_to_matrices
from facetrail.core.types import NO_FACE, VISIBILITY_THRESHOLD, Rows, estimate_pupil_visibility, get_confidence

type RgbColor = tuple[int, int, int]

# Face ids cycle through these. None is close to the color of skin, to OCCLUDED_COLOR or to PUPIL_COLOR.
FACE_ID_COLORS = (
    (60, 255, 110),
    (255, 235, 60),
    (90, 140, 255),
    (255, 255, 255),
    (255, 140, 20),
    (170, 120, 255),
    (180, 255, 0),
)
OCCLUDED_COLOR = 255, 60, 220  # an occluded landmark is also a ring, so that color is not the only cue
PUPIL_COLOR = 0, 240, 255
AXIS_COLORS = (255, 70, 50), (255, 220, 0), (70, 150, 255)  # the head's leftward, downward and forward axes
FRAME_INDEX_COLOR = 255, 255, 255
LABEL_BACKGROUND_COLOR = 0, 0, 0
SMALL_FACE_PX = 48  # below this face size a landmark is one pixel, since dots would cover the face
AXIS_LENGTH_FRACTION = 0.55  # the length of a pose axis, relative to the face size
RING_RADIUS_RATIO = 1.6  # the radius of an occluded landmark's ring, relative to a dot's
FRACTION_BITS = 4  # of OpenCV's fixed-point coordinates
MAX_COORDINATE_PX = 1e5  # coordinates are clipped to this, so that they fit OpenCV's 32-bit integers
FONT = cv2.FONT_HERSHEY_SIMPLEX


class OverlayLabels(NamedTuple):
    """The optional text labels of an overlay."""

    show_frame_index: bool = False
    show_quality: bool = False


def _convert_to_fixed_point(coordinates_px: np.ndarray) -> Any:
    """Return `coordinates_px` as nested lists of integers with FRACTION_BITS fractional bits."""
    return np.round(coordinates_px.clip(-MAX_COORDINATE_PX, MAX_COORDINATE_PX) * 2**FRACTION_BITS).astype(int).tolist()


def draw_faces(rgb: np.ndarray, rows: Rows, pixel_aspect: float, show_quality: bool = False) -> None:
    """Draw the faces of `rows` on `rgb` (uint8 [H, W, 3]) in place.

    The angles must be relative to the lens, since a head's apparent rotation is relative to the line of sight.
    """
    rows = rows.take(np.flatnonzero((rows.face_id != NO_FACE) & np.isfinite(rows.points_px).all((1, 2))))
    rotations = np.nan_to_num(convert_euler_angles_to_matrices(rows.angles_deg))
    visible_pupils_px = np.where(
        estimate_pupil_visibility(rows)[..., None] < VISIBILITY_THRESHOLD, np.nan, rows.pupils_px
    )
    boxes_px = rows.box_px
    confidences = get_confidence(rows)
    for row_index, face_id in enumerate(rows.face_id):
        face_size_px = float(boxes_px[row_index, 2:].max())
        color = FACE_ID_COLORS[face_id % len(FACE_ID_COLORS)]
        points_px = rows.points_px[row_index]
        _draw_pose_axes(rgb, points_px.mean(0), rotations[row_index], face_size_px, pixel_aspect)
        _draw_landmarks(rgb, points_px, rows.visibility[row_index] < VISIBILITY_THRESHOLD, face_size_px, color)
        _draw_pupils(rgb, visible_pupils_px[row_index], face_size_px)
        text = f"{face_id} q{confidences[row_index]:.2f}" if show_quality else str(face_id)
        font_scale = max(0.35, face_size_px / 220)
        _draw_label(rgb, text, boxes_px[row_index, :2], font_scale, _get_thickness_px(face_size_px), color)


def _get_thickness_px(face_size_px: float) -> int:
    """Return the line thickness for a face of `face_size_px`."""
    return max(1, round(face_size_px / 110))


def _get_dot_radius(face_size_px: float) -> float:
    """Return the radius of a landmark's dot for a face of `face_size_px`, in fixed-point units."""
    return max(0.5, face_size_px / 100) * 2**FRACTION_BITS


def _draw_pose_axes(
    rgb: np.ndarray, origin_px: np.ndarray, rotation: np.ndarray, face_size_px: float, pixel_aspect: float
) -> None:
    """Draw the three axes of the head rotation `rotation` [3, 3], starting at `origin_px` [2]."""
    directions = (rotation * [1, 1, -1]).T[:, :2]  # the z axis is reversed, so that it points out of the face
    endpoints_px = origin_px + AXIS_LENGTH_FRACTION * face_size_px * directions / [pixel_aspect, 1]
    origin = _convert_to_fixed_point(origin_px)
    for endpoint, color in zip(_convert_to_fixed_point(endpoints_px), AXIS_COLORS, strict=True):
        cv2.line(rgb, origin, endpoint, color, _get_thickness_px(face_size_px), cv2.LINE_AA, FRACTION_BITS)


def _draw_landmarks(
    rgb: np.ndarray, points_px: np.ndarray, occlusion_mask: np.ndarray, face_size_px: float, color: RgbColor
) -> None:
    """Draw `points_px` [L, 2] as dots of `color`, and those in `occlusion_mask` [L] as rings of OCCLUDED_COLOR."""
    dot_radius = _get_dot_radius(face_size_px)
    ring_radius = round(RING_RADIUS_RATIO * dot_radius)
    thickness_px = _get_thickness_px(face_size_px)
    for point, is_occluded in zip(_convert_to_fixed_point(points_px), occlusion_mask, strict=True):
        if face_size_px < SMALL_FACE_PX:
            cv2.circle(rgb, point, 0, OCCLUDED_COLOR if is_occluded else color, cv2.FILLED, cv2.LINE_8, FRACTION_BITS)
        elif is_occluded:
            cv2.circle(rgb, point, ring_radius, OCCLUDED_COLOR, thickness_px, cv2.LINE_AA, FRACTION_BITS)
        else:
            cv2.circle(rgb, point, round(dot_radius), color, cv2.FILLED, cv2.LINE_AA, FRACTION_BITS)


def _draw_pupils(rgb: np.ndarray, pupils_px: np.ndarray, face_size_px: float) -> None:
    """Draw a dot for each of `pupils_px` [2, 2] that is not NaN."""
    radius = round(_get_dot_radius(face_size_px))
    for point in _convert_to_fixed_point(pupils_px[np.isfinite(pupils_px).all(1)]):
        cv2.circle(rgb, point, radius, PUPIL_COLOR, cv2.FILLED, cv2.LINE_AA, FRACTION_BITS)


def draw_frame_index(rgb: np.ndarray, frame_index: int) -> None:
    """Draw `frame_index` in the top left corner of `rgb` (uint8 [H, W, 3]) in place."""
    height_px = len(rgb)
    font_scale = max(0.4, height_px / 720)
    thickness_px = max(1, round(height_px / 540))
    _draw_label(rgb, str(frame_index), np.zeros(2), font_scale, thickness_px, FRAME_INDEX_COLOR)


def _draw_label(
    rgb: np.ndarray, text: str, position_px: np.ndarray, font_scale: float, thickness_px: int, color: RgbColor
) -> None:
    """Draw `text` on a black rectangle above `position_px` [2], shifted as needed to stay inside the image."""
    image_height_px, image_width_px = rgb.shape[:2]
    text_width_px, text_height_px = cv2.getTextSize(text, FONT, font_scale, thickness_px)[0]
    padding_px = 2 * thickness_px
    left = int(max(padding_px, min(position_px[0], image_width_px - text_width_px - padding_px)))
    bottom = int(max(text_height_px + padding_px, min(position_px[1] - 4 * padding_px, image_height_px - padding_px)))
    top_left = left - padding_px, bottom - text_height_px - padding_px
    bottom_right = left + text_width_px + padding_px, bottom + padding_px
    cv2.rectangle(rgb, top_left, bottom_right, LABEL_BACKGROUND_COLOR, cv2.FILLED)
    cv2.putText(rgb, text, (left, bottom), FONT, font_scale, color, thickness_px, cv2.LINE_AA)
