"""The shape of a mask, and its application to a frame. An ROI is [center x, center y, side, roll] in square pixels."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from facetrail.core.roi_geometry import ROI_CENTER, ROI_ROLL, ROI_SIDE, ROI_X, ROI_Y
from facetrail.core.types import YuvImage
from facetrail.tools.clips import MaskStyle

# Half the width and half the height of an ellipse, in ROI sides: around a head with its hair and ears, and around
# the landmarks of a face alone.
HEAD_RADII = np.array([0.8, 0.92])
FACE_RADII = np.array([0.55, 0.6])
# From a face's center to its head's, in ROI sides along the head's own axes: above it, and in profile behind it.
HEAD_CENTER_OFFSET = np.array([0, -0.14, 0.22])
# The width of the soft edge outside an ellipse, relative to its radii. An unconfirmed mask is often false, so its edge
# takes less of the image.
FEATHER_FRACTION = 0.15
UNCONFIRMED_FEATHER_FRACTION = 0.02
BLUR_GRID_SIZE = 3  # a blurred head keeps at most this many mean colors in each direction
FILL_LEVEL = 110  # of red, green and blue
MIN_TRANSPARENT_WIDTH = 0.3  # in ROI sides, about that of a mouth: narrower holes in the alpha are blurred under a mask


class Mask(NamedTuple):
    """One ellipse to hide in one frame."""

    roi: np.ndarray  # [4], centered on the head
    is_confirmed: bool  # whether any detection in its track passed `candidates.are_confirmed`


def center_on_heads(face_rois: np.ndarray, rotations: np.ndarray) -> np.ndarray:
    """Return `face_rois` [N, 4] moved to the centers of the heads, whose rotation matrices are [N, 3, 3]."""
    head_rois = face_rois.copy()
    head_rois[:, ROI_CENTER] += face_rois[:, ROI_SIDE, None] * (rotations[:, :2] @ HEAD_CENTER_OFFSET)
    return head_rois


def apply_masks(
    image: YuvImage, masks: Sequence[Mask], exempt_rois: Sequence[np.ndarray], pixel_aspect: float, style: MaskStyle
) -> YuvImage:
    """Return `image` with `masks` applied to its planes and its alpha. No pixel outside them changes.

    A confirmed mask is always applied in full. An unconfirmed one excludes the faces at `exempt_rois`.
    """
    if not masks:
        return image
    fill_levels: list[int | None] = [None] * 3
    if style == MaskStyle.FILL:
        fill_levels = np.linalg.solve(image.yuv_to_rgb[:, :3], FILL_LEVEL - image.yuv_to_rgb[:, 3]).round().tolist()
    planes = [
        _mask_plane(plane, masks, exempt_rois, (subsampling * pixel_aspect, subsampling), fill_level)
        for plane, subsampling, fill_level in zip(image.planes, (1, 2, 2), fill_levels, strict=True)
    ]
    if image.alpha is None:
        return image._replace(planes=planes)
    # A face can be drawn in the alpha too. Transparent areas that are too wide to be a facial feature stay so.
    alpha = _mask_plane(image.alpha, masks, exempt_rois, (pixel_aspect, 1), fill_level=None)
    largest_side_px = min(max(mask.roi[ROI_SIDE] for mask in masks), max(alpha.shape))
    kernel_px = 2 * round(MIN_TRANSPARENT_WIDTH * largest_side_px / 2) + 1
    kernel = np.ones((kernel_px, kernel_px), np.uint8)
    alpha[cv2.morphologyEx(np.ascontiguousarray(image.alpha), cv2.MORPH_CLOSE, kernel) == 0] = 0
    return image._replace(planes=planes, alpha=alpha)


def _mask_plane(
    plane: np.ndarray,
    masks: Sequence[Mask],
    exempt_rois: Sequence[np.ndarray],
    sample_size_px: tuple[float, float],
    fill_level: int | None,
) -> np.ndarray:
    """Return a copy of `plane` (uint8 [H, W]) that has `fill_level` under `masks` or, with None, is blurred there.

    `sample_size_px` is the width and the height of one of its samples, in square pixels.
    """
    masked_plane = plane.copy()
    sample_width_px, sample_height_px = sample_size_px
    for mask in masks:
        outer_radius_px = (1 + FEATHER_FRACTION) * HEAD_RADII.max() * mask.roi[ROI_SIDE]
        left, top = ((mask.roi[ROI_CENTER] - outer_radius_px) / sample_size_px).clip(0).astype(int)
        right, bottom = ((mask.roi[ROI_CENTER] + outer_radius_px) / sample_size_px + 2).clip(0).astype(int)
        patch = masked_plane[top:bottom, left:right]
        if not patch.size:
            continue
        height, width = patch.shape
        x_px = (np.arange(left, left + width) + 0.5) * sample_width_px - 0.5
        y_px = (np.arange(top, top + height)[:, None] + 0.5) * sample_height_px - 0.5
        if mask.is_confirmed:
            opacity = _compute_opacity(x_px, y_px, mask.roi, HEAD_RADII, FEATHER_FRACTION)
        else:
            opacity = _compute_opacity(x_px, y_px, mask.roi, HEAD_RADII, UNCONFIRMED_FEATHER_FRACTION)
            for exempt_roi in exempt_rois:
                opacity *= 1 - _compute_opacity(x_px, y_px, exempt_roi, FACE_RADII, FEATHER_FRACTION)
        if fill_level is None:
            # A mask that is clipped by the frame's edge gets fewer grid cells of the same size.
            grid_size = [
                max(1, int(BLUR_GRID_SIZE * side_px / (2 * outer_radius_px) + 0.1))
                for side_px in (width * sample_width_px, height * sample_height_px)
            ]
            replacement = cv2.resize(cv2.resize(patch, grid_size, interpolation=cv2.INTER_AREA), (width, height))
        else:
            replacement = np.full_like(patch, fill_level)
        patch[:] = cv2.blendLinear(replacement, patch, opacity, 1 - opacity)
    return masked_plane


def _compute_opacity(
    x_px: np.ndarray, y_px: np.ndarray, roi: np.ndarray, radii: np.ndarray, feather_fraction: float
) -> np.ndarray:
    """Return a mask's opacity, float32 [H, W], at the columns `x_px` [W] and the rows `y_px` [H, 1].

    It is 1 inside the ellipse of `roi` [4], whose `radii` [2] are in ROI sides, and falls linearly to 0 at `1 +
    feather_fraction` times those radii.
    """
    offset_x_px = (x_px - roi[ROI_X]).astype(np.float32)
    offset_y_px = (y_px - roi[ROI_Y]).astype(np.float32)
    radius_x_px, radius_y_px = radii * roi[ROI_SIDE]
    cos_roll = np.cos(roi[ROI_ROLL])
    sin_roll = np.sin(roi[ROI_ROLL])
    normalized_x = offset_x_px * np.float32(cos_roll / radius_x_px) + offset_y_px * np.float32(sin_roll / radius_x_px)
    normalized_y = offset_x_px * np.float32(-sin_roll / radius_y_px) + offset_y_px * np.float32(cos_roll / radius_y_px)
    return ((1 + feather_fraction - cv2.magnitude(normalized_x, normalized_y)) / feather_fraction).clip(0, 1)
