"""Renders RGBA images of hands, hair and objects, so that occlusion needs no images from the user."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.random import Generator

SKIN_RGB = np.array([170.0, 130, 110])  # The color of every hand before it is tinted to match a face.


def _sample_texture(textures: Sequence[np.ndarray], side_px: int, rng: Generator) -> np.ndarray:
    """Return a random square of one of the RGB `textures`, resized to [side_px, side_px, 3]."""
    texture = textures[int(rng.integers(len(textures)))]
    crop_px = max(1, int(min(texture.shape[:2]) * rng.uniform(0.2, 1)))
    top_px, left_px = (rng.integers(extent_px - crop_px + 1) for extent_px in texture.shape[:2])
    return cv2.resize(texture[top_px : top_px + crop_px, left_px : left_px + crop_px], (side_px, side_px))


def _draw_polyline(canvas: np.ndarray, vertices_px: np.ndarray, color: Sequence[float], width_px: float) -> None:
    """Draw an open, anti-aliased line through `vertices_px` [K, 2] on `canvas`."""
    cv2.polylines(
        canvas,
        [vertices_px.round().astype(np.int32)],
        isClosed=False,
        color=color,
        thickness=max(1, round(width_px)),
        lineType=cv2.LINE_AA,
    )


def _render_hand(side_px: int, center_px: np.ndarray, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the uint8 RGB [S, S, 3] and alpha [S, S] of an arm whose fingertips are near `center_px` [2]."""
    rgb = np.full((side_px, side_px, 3), 0.7 * SKIN_RGB, np.uint8)
    alpha = np.zeros((side_px, side_px), np.uint8)
    angle_rad = rng.normal(np.pi / 2, 0.9)
    finger_width_px = side_px * rng.uniform(0.07, 0.11)
    arm_axis = np.array([np.cos(angle_rad), np.sin(angle_rad)])
    lateral_axis = np.array([-np.sin(angle_rad), np.cos(angle_rad)])
    wrist_px = center_px + arm_axis * finger_width_px * rng.uniform(2, 4)
    finger_spacing = rng.uniform(1, 1.7)
    limbs = [(np.array([wrist_px + arm_axis * finger_width_px, wrist_px + arm_axis * side_px]), 3.8 * finger_width_px)]
    for finger_offset in np.arange(4)[: rng.choice([1, 2, 4, 4, 4])] - 1.5:
        lateral_px = lateral_axis * finger_offset * finger_width_px
        retraction_px = arm_axis * finger_width_px * rng.normal(abs(finger_offset) / 2 - 1, 0.5)
        tip_px = center_px + lateral_px * finger_spacing + retraction_px
        base_px = wrist_px + lateral_px * 0.9
        joint_px = (tip_px + base_px) / 2 + rng.normal(0, 0.25 * finger_width_px, 2)
        limbs.append((np.array([tip_px, joint_px, base_px]), finger_width_px))
    for vertices_px, width_px in limbs:
        _draw_polyline(alpha, vertices_px, [255], width_px)
        # Narrower lines are brighter, which shades the limb as a cylinder.
        for width_fraction, brightness in ((1.0, rng.uniform(0.55, 0.8)), (0.75, 0.92), (0.4, 1.05)):
            _draw_polyline(rgb, vertices_px, (SKIN_RGB * brightness).tolist(), width_px * width_fraction)
    return cv2.GaussianBlur(rgb, (5, 5), 0), alpha


def _render_hair(side_px: int, center_px: np.ndarray, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the uint8 RGB [S, S, 3] and alpha [S, S] of strands that curve from the top edge to `center_px` [2]."""
    root_px = np.array([side_px * rng.uniform(0.3, 0.7), -0.1 * side_px])
    color = rng.uniform(15, 200) * rng.uniform(0.7, 1) ** np.arange(3)
    rgb = np.full((side_px, side_px, 3), color, np.uint8)
    alpha = np.zeros((side_px, side_px), np.uint8)
    t = np.linspace(0, 1, 6)[:, None]
    for _ in range(rng.integers(15, 50)):
        offset_px = rng.normal(0, side_px * 0.06, 2)
        curve = np.hstack([np.sqrt(t), t * rng.uniform(0.9, 1.3)])
        vertices_px = root_px + offset_px + (center_px - root_px + offset_px) * curve
        width_px = side_px * rng.uniform(0.005, 0.025)
        _draw_polyline(alpha, vertices_px, [255], width_px)
        _draw_polyline(rgb, vertices_px, (color * rng.uniform(0.5, 1.5)).tolist(), width_px)
    return rgb, alpha


def _render_object_alpha(side_px: int, center_px: np.ndarray, rng: Generator) -> np.ndarray:
    """Return the uint8 alpha [S, S] of a random convex polygon around `center_px` [2], sometimes with a handle."""
    alpha = np.zeros((side_px, side_px), np.uint8)
    angles_rad = np.sort(rng.uniform(0, 2 * np.pi, rng.integers(4, 16)))
    outline_px = np.column_stack([np.cos(angles_rad), np.sin(angles_rad)]) * side_px * rng.uniform(0.07, 0.36, 2)
    roll_rad = rng.uniform(0, np.pi)
    outline_px = outline_px @ [[np.cos(roll_rad), np.sin(roll_rad)], [-np.sin(roll_rad), np.cos(roll_rad)]] + center_px
    cv2.fillPoly(alpha, [outline_px.round().astype(np.int32)], [255], cv2.LINE_AA)
    if rng.random() < 0.3:
        handle_px = np.array([center_px, center_px + rng.normal([0, side_px], side_px)])
        _draw_polyline(alpha, handle_px, [255], side_px * rng.uniform(0.04, 0.15))
    return alpha


def render_occluder(side_px: int, textures: Sequence[np.ndarray], rng: Generator) -> tuple[np.ndarray, bool]:
    """Return a random hand, hair or textured object as uint8 RGBA [S, S, 4], and whether it is skin."""
    occluder_kind = rng.choice(["hand", "hair", "object"], p=[0.35, 0.15, 0.5])
    center_px = np.full(2, side_px / 2)
    if occluder_kind == "hand":
        rgb, alpha = _render_hand(side_px, center_px, rng)
    elif occluder_kind == "hair":
        rgb, alpha = _render_hair(side_px, center_px, rng)
    else:
        rgb = _sample_texture(textures, side_px, rng)
        alpha = _render_object_alpha(side_px, center_px, rng)
    return np.dstack([rgb, cv2.GaussianBlur(alpha, (5, 5), rng.uniform(0.4, 1.5))]), occluder_kind == "hand"
