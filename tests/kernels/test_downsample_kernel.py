"""The thumbnail kernel agrees with NumPy's means."""

import numpy as np
import pytest

from facetrail_kernels.downsample import downsample_luma
from support.yuv_planes import BT601_TO_RGB, make_random_planes, upload_frames


@pytest.mark.parametrize(("cell_px", "scanlines"), [(1, [0]), (4, [0, 1, 2, 3]), (16, [2, 6, 10, 14])])
def test_a_thumbnail_has_the_mean_of_four_scanlines_of_each_cell(device, rng, cell_px, scanlines):
    frames = [make_random_planes(rng, 70, 50), make_random_planes(rng, 64, 48)]
    batch = upload_frames(device, frames, [BT601_TO_RGB] * 2)
    thumbnails = device.to_host(downsample_luma(device, batch, 48 // cell_px, 64 // cell_px, cell_px))
    cells = np.array([planes[0][:48, :64] for planes in frames]).reshape(2, -1, cell_px, 64 // cell_px, cell_px)
    np.testing.assert_allclose(thumbnails, cells[:, :, scanlines].mean((2, 4)), atol=0.5)
