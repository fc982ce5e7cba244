"""Synthetic scenes with known faces. Each person is the astronaut, multiplied by a different random texture."""

from functools import cache

import cv2
import numpy as np
from skimage import data

from support.astronaut import FACE_CENTER_PX, PHOTO

SCENE_SIZE_PX = 480, 270
PHOTO_FACE_SIZE_PX = 100


@cache
def load_background(background_index):
    """Return blurred background `background_index` (0 to 2) as float32 [H, W, 3]. It is cached: do not modify it."""
    image = (data.coffee, data.rocket, data.chelsea)[background_index]()
    image = cv2.resize(image, SCENE_SIZE_PX, interpolation=cv2.INTER_AREA)
    return cv2.GaussianBlur(image, (0, 0), 5).astype(np.float32)


@cache
def _render_portrait(person_id):
    """Return `PHOTO` as float32, multiplied by smooth noise that is seeded with `person_id`."""
    texture = cv2.GaussianBlur(np.random.default_rng(person_id).normal(0, 1, PHOTO.shape[:2]), (0, 0), 5)
    return (PHOTO * (0.85 + 0.17 * texture / texture.std())[..., None]).clip(0, 255).astype(np.float32)


def render_scene(background, *faces):
    """Return `background` with `faces` drawn over it in order, as float32 [H, W, 3].

    Each face is (person_id, x_px, y_px, size_px, clockwise_deg).
    """
    y_offsets_px, x_offsets_px = np.indices(PHOTO.shape[:2]) - FACE_CENTER_PX[::-1, None, None]
    head_mask = (10 * (1 - np.hypot(x_offsets_px / 62, (y_offsets_px + 8) / 82))).clip(0, 1).astype(np.float32)
    image = background
    for person_id, x_px, y_px, size_px, clockwise_deg in faces:
        affine = cv2.getRotationMatrix2D(FACE_CENTER_PX.tolist(), -clockwise_deg, size_px / PHOTO_FACE_SIZE_PX)
        affine[:, 2] += np.array([x_px, y_px]) - FACE_CENTER_PX
        foreground = cv2.warpAffine(_render_portrait(person_id), affine, SCENE_SIZE_PX)
        alpha = cv2.warpAffine(head_mask, affine, SCENE_SIZE_PX)
        image = cv2.blendLinear(foreground, image, alpha, 1 - alpha)
    return image


def clip_images_to_uint8(images):
    """Return a list of the float `images`, clipped and converted to uint8."""
    return [image.clip(0, 255).astype(np.uint8) for image in images]
