"""Reads inputs with `open_video`, and makes assertions about the result."""

import numpy as np
import pytest

from facetrail.core.errors import InputError
from facetrail.video.reader import open_video
from support.clips import convert_to_float_rgb


def read_all_frames(path, start_s=None, end_s=None):
    """Return the reader of `path`, and the list of its frames from `start_s` to `end_s`."""
    with open_video(path, start_s, end_s) as video:
        return video, list(video)


def read_first_image(path):
    """Return the YUV image of the first frame of `path`."""
    with open_video(path) as video:
        return next(iter(video)).image


def compute_mean_levels(frames):
    """Return the mean RGB value of each frame."""
    return [convert_to_float_rgb(frame.image).mean() for frame in frames]


def assert_frame_matches(frame, expected_rgb):
    """Assert that `frame` equals `expected_rgb` [H, W, 3] at each quadrant's center, away from blurred edges."""
    actual_rgb = convert_to_float_rgb(frame.image)
    assert actual_rgb.shape == expected_rgb.shape
    height, width = expected_rgb.shape[:2]
    centers = np.s_[height // 4 :: height // 2, width // 4 :: width // 2]
    np.testing.assert_allclose(actual_rgb[centers], expected_rgb[centers], atol=6)


def assert_input_rejected(path, pattern):
    """Assert that reading `path` raises an InputError of one line that starts with `path` and matches `pattern`."""
    with pytest.raises(InputError, match=pattern) as error_info:
        read_all_frames(path)
    assert str(error_info.value).startswith(f"{path}: ")
    assert "\n" not in str(error_info.value)
