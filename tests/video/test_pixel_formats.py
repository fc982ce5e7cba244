"""Colors are preserved in every pixel format, matrix, range and bit depth, and HDR is tone mapped."""

import cv2
import numpy as np
import pytest
from av.video.reformatter import Colorspace, ColorTrc
from PIL import Image

from support.clips import (
    convert_to_float_rgb,
    create_flat_image,
    create_quadrant_image,
    write_clip,
)
from support.commands import run_ffmpeg
from support.decoding import assert_frame_matches, compute_mean_levels, read_all_frames


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize("matrix", [None, Colorspace.ITU709, Colorspace.BT2020])
@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv444p", "yuv420p10le"])
def test_colors_follow_the_tagged_matrix_and_range(tmp_path, pix_fmt, matrix, full_range):
    path = write_clip(
        tmp_path / "a.mkv", [create_quadrant_image()], pix_fmt=pix_fmt, matrix=matrix, full_range=full_range
    )
    assert_frame_matches(read_all_frames(path)[1][0], create_quadrant_image())


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv444p"])
def test_ycgco_is_converted(tmp_path, pix_fmt):
    red, green, blue = create_quadrant_image().transpose(2, 0, 1) / 4
    step = 2 if pix_fmt == "yuv420p" else 1
    chroma = ((128 + plane)[::step, ::step] for plane in (2 * green - red - blue, 2 * red - 2 * blue))
    yuv_bytes = b"".join(plane.astype(np.uint8).tobytes() for plane in (red + 2 * green + blue, *chroma))
    tags = "-bsf:v", "h264_metadata=matrix_coefficients=8:video_full_range_flag=1"
    run_ffmpeg(
        "-f",
        "rawvideo",
        "-pix_fmt",
        pix_fmt,
        "-s",
        "64x48",
        "-i",
        "-",
        "-qp",
        0,
        *tags,
        tmp_path / "a.mp4",
        input=yuv_bytes,
    )
    assert_frame_matches(*read_all_frames(tmp_path / "a.mp4")[1], create_quadrant_image())


@pytest.mark.parametrize("pix_fmt", ["gray", "gray16le"])
def test_gray_levels_are_preserved(tmp_path, pix_fmt):
    path = write_clip(
        tmp_path / "a.mkv",
        [create_flat_image(20), create_flat_image(230)],
        codec="ffv1",
        pix_fmt=pix_fmt,
        full_range=True,
    )
    for frame, expected_level in zip(read_all_frames(path)[1], (20, 230), strict=True):
        assert_frame_matches(frame, create_flat_image(expected_level))


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("bit_depth", [8, 10, 12, 16])
@pytest.mark.parametrize("is_gray", [False, True])
def test_bit_depth_within_16_bit_samples_is_inferred(tmp_path, suffix, bit_depth, is_gray):
    rgb = create_quadrant_image()[..., [0, 0, 0]] if is_gray else create_quadrant_image()
    rgb_16_bit = (rgb / 255 * (2**bit_depth - 1)).astype(np.uint16)
    cv2.imwrite(str(tmp_path / f"a{suffix}"), rgb_16_bit[..., 0] if is_gray else rgb_16_bit[..., ::-1])
    assert_frame_matches(*read_all_frames(tmp_path / f"a{suffix}")[1], rgb)


def test_dark_frame_of_a_16_bit_video_is_not_brightened(tmp_path):
    path = write_clip(
        tmp_path / "a.mkv",
        [create_flat_image(200), create_flat_image(10)],
        codec="ffv1",
        pix_fmt="gray16le",
        full_range=True,
    )
    assert compute_mean_levels(read_all_frames(path)[1]) == pytest.approx([200, 10], abs=2)


def test_avif_with_alpha_preserves_its_colors(tmp_path):
    Image.fromarray(np.dstack([create_quadrant_image(), create_flat_image(254)[..., 0]])).save(
        tmp_path / "a.avif", quality=95
    )
    assert_frame_matches(*read_all_frames(tmp_path / "a.avif")[1], create_quadrant_image())


# Luminance in cd/m2 and its signal value, from the transfer functions of ITU-R BT.2100.
@pytest.mark.parametrize(
    ("transfer", "signals"),
    [
        (ColorTrc.SMPTE2084, {26: 0.380, 100: 0.508, 1000: 0.752}),
        (ColorTrc.ARIB_STD_B67, {26: 0.379, 100: 0.630, 1000: 1}),
    ],
)
def test_hdr_is_tone_mapped_to_standard_range(tmp_path, transfer, signals):
    images = [create_flat_image(round(255 * signal)) for signal in signals.values()]
    path = write_clip(tmp_path / "a.mkv", images, pix_fmt="yuv420p10le", matrix=Colorspace.BT2020, transfer=transfer)
    dim_rgb, bright_rgb, highlight_rgb = (
        convert_to_float_rgb(frame.image).mean((0, 1)) for frame in read_all_frames(path)[1]
    )
    np.testing.assert_allclose(
        [dim_rgb, bright_rgb], [[255 * (nits / 203) ** (1 / 2.4)] * 3 for nits in (26, 100)], atol=6
    )
    assert highlight_rgb.min() > 240


def test_tone_mapping_preserves_skin_color(tmp_path):
    skin_rgb = np.array([180, 135, 115])
    bt709_to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    powered_luminance = (bt709_to_bt2020 @ (skin_rgb / 255) ** 2.4 * 203 / 10_000) ** 0.1593
    pq_image = create_flat_image(
        np.round(255 * ((0.8359 + 18.8516 * powered_luminance) / (1 + 18.6875 * powered_luminance)) ** 78.84)
    )[:47, :63]
    tags = {"matrix": Colorspace.BT2020, "transfer": ColorTrc.SMPTE2084}
    path = write_clip(tmp_path / "a.mkv", [pq_image], codec="ffv1", pix_fmt="yuv420p10le", **tags)
    assert_frame_matches(read_all_frames(path)[1][0], create_flat_image(skin_rgb)[:47, :63])
