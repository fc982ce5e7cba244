"""Random YUV 4:2:0 frames for the tests of the kernels that read frames."""

import numpy as np

from facetrail_kernels.frames import FrameBatch

# Color matrices, which map (Y, U, V, 1) to RGB.
BT601_TO_RGB = np.array([[1, 0, 1.402, -179.456], [1, -0.344, -0.714, 135.424], [1, 1.772, 0, -226.816]])
IDENTITY_TO_RGB = np.eye(3, 4)


def make_random_planes(rng, width, height):
    """Return the uint8 planes Y, U and V of a frame of noise."""
    chroma_shape = ((height + 1) // 2, (width + 1) // 2)
    return [rng.integers(0, 256, shape, np.uint8) for shape in ((height, width), chroma_shape, chroma_shape)]


def upload_frames(device, frames, color_matrices):
    """Return a frame batch on `device` of `frames`, each of which is three planes on the host."""
    return FrameBatch.from_planes(
        [[device.to_device(plane) for plane in planes] for planes in frames], color_matrices, device=device
    )
