"""Synthetic tables of the mean face, with known positions and blinks."""

import numpy as np
from safetensors.numpy import load_file

from facetrail import Rows
from facetrail.model.bundle import BUNDLED_MODELS_DIRECTORY
from facetrail.tables import Format, writers
from facetrail.tables.schema import convert_to_batch

LANDMARK_COUNT = 68
MEAN_FACE_MM = load_file(BUNDLED_MODELS_DIRECTORY / "default/cascade.safetensors")["face_mm"][:LANDMARK_COUNT]
EYE_SLICES = slice(36, 42), slice(42, 48)  # the landmarks of the right and the left eye
METADATA = {
    "width": 640,
    "height": 480,
    "pixel_aspect": 1,
    "focal_px": 500,
    "complete": True,
    "source": "a.mp4",
    "scheme": {"name": "ibug68", "points": LANDMARK_COUNT},
    "options": {"track": True},
}


def make_face_track(
    frame_count,
    rate_hz=25,
    blink_frames=(),
    eye_openness=1.0,
    face_id=0,
    center_px=(320, 240),
    first_frame=0,
    jitter_px=0.05,
):
    """Return the rows of a stationary frontal face in `frame_count` frames, from `first_frame` on.

    `eye_openness` scales the height of the open eyes; it is a number, or one per frame. A blink is centered on each
    of `blink_frames`, takes about 0.2 s, and leaves a fifth of that height. `jitter_px` is the points' Gaussian noise.
    """
    frame_indices = first_frame + np.arange(frame_count)
    closure = sum(np.exp(-(((frame_indices - blink_frame) / rate_hz / 0.07) ** 2)) for blink_frame in blink_frames)
    openness = np.reshape(eye_openness * (1 - 0.8 * closure), (-1, 1))
    points_px = np.tile(MEAN_FACE_MM[:, :2], (frame_count, 1, 1))
    for eye_slice in EYE_SLICES:
        eye_points_px = points_px[:, eye_slice]  # a view
        center_y = eye_points_px[0, :, 1].mean()
        eye_points_px[:, 4:, 0] = eye_points_px[0, [2, 1], 0]  # align the lower lid's points with the upper lid's
        eye_points_px[..., 1] = center_y + openness * (eye_points_px[..., 1] - center_y)
    points_px += np.random.default_rng(0).normal(center_px, jitter_px, points_px.shape)
    translation_mm = np.float32([center_px[0] - 319.5, center_px[1] - 239.5, 500])
    return Rows(
        frame=frame_indices,
        time_s=frame_indices / rate_hz,
        face_id=np.full(frame_count, face_id, np.int32),
        score=np.ones(frame_count, np.float32),
        points_px=points_px,
        visibility=np.ones((frame_count, LANDMARK_COUNT), np.float32),
        angles_deg=np.zeros((frame_count, 3), np.float32),
        place_mm=np.tile(translation_mm, (frame_count, 1)),
        quality=np.full(frame_count, 0.9, np.float32),
        pupils_px=np.stack([points_px[:, eye_slice].mean(axis=1) for eye_slice in EYE_SLICES], axis=1),
        shot=np.zeros(frame_count, np.int32),
    )


def save_synthetic_table(path, *tracks, video="a.mp4"):
    """Write the rows of all `tracks`, sorted, as a table with METADATA in the format of `path`, and return `path`."""
    rows = Rows.join(tracks)
    rows = rows.take(np.lexsort((rows.face_id, rows.frame)))
    with path.open("wb") as file:
        writers.WRITERS[Format.from_path(path)](file, [convert_to_batch(video, rows)], lambda: METADATA)
    return path
