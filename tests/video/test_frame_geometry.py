"""Frames are in display orientation, and have the size of the first frame."""

import sys
from fractions import Fraction

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps

from support.clips import (
    convert_to_float_rgb,
    create_quadrant_image,
    write_clip,
)
from support.commands import run_command
from support.decoding import assert_frame_matches, read_all_frames
from support.transport_streams import write_concatenation


@pytest.mark.parametrize("is_flipped", [False, True])
@pytest.mark.parametrize("clockwise_deg", [0, 90, 180, 270])
def test_display_matrix_is_applied(tmp_path, clockwise_deg, is_flipped):
    path = write_clip(
        tmp_path / "a.mp4",
        [create_quadrant_image()],
        display_rotation=(-clockwise_deg, is_flipped),
        pixel_aspect=Fraction(2),
    )
    video, (frame,) = read_all_frames(path)
    rotated_image = np.rot90(create_quadrant_image(), -clockwise_deg // 90)
    assert_frame_matches(frame, rotated_image[:, ::-1] if is_flipped else rotated_image)
    assert (video.info.height, video.info.width) == rotated_image.shape[:2]
    assert (video.info.rotation_deg, video.info.mirrored) == (clockwise_deg, is_flipped)
    assert video.info.pixel_aspect == (0.5 if clockwise_deg % 180 else 2)


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_image_is_one_frame_in_its_exif_orientation(tmp_path, orientation, suffix):
    path = tmp_path / f"a{suffix}"
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(create_quadrant_image()).save(path, exif=exif, quality=95)
    video, (frame,) = read_all_frames(path)
    with Image.open(path) as image:
        assert_frame_matches(frame, np.asarray(ImageOps.exif_transpose(image)))
    assert (frame.time_s, video.damage) == (0, None)


@pytest.mark.parametrize("suffix", [".heic", ".avif", ".tif", ".webp"])
@pytest.mark.parametrize(
    ("exif_code", "expected_orientation"), [(1, (0, False)), (6, (90, False)), (5, (90, True)), (4, (180, True))]
)
def test_exif_orientation_is_applied_once_and_reported(tmp_path, suffix, exif_code, expected_orientation):
    pillow_heif.register_heif_opener()
    image = Image.fromarray(create_quadrant_image(128, 96))
    image.getexif()[ExifTags.Base.Orientation] = exif_code
    path = tmp_path / f"a{suffix}"
    save_options = {} if suffix == ".tif" else {"quality": 95}
    image.save(path, exif=image.getexif().tobytes(), **save_options)
    video, [frame] = read_all_frames(path)
    assert_frame_matches(frame, np.asarray(ImageOps.exif_transpose(image)))
    assert (video.info.rotation_deg, video.info.mirrored) == expected_orientation


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".webp"])
def test_oriented_image_with_an_icc_profile_is_read_without_a_crash(tmp_path, suffix):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 2
    path = tmp_path / f"a{suffix}"
    Image.fromarray(create_quadrant_image()).save(path, icc_profile=profile, exif=exif)
    # This runs in a subprocess, since a double free may crash the process only later.
    script = "import gc, sys, pathlib, facetrail.video.reader as reader\nfor _ in range(50):\n"
    script += "    with reader.open_video(pathlib.Path(sys.argv[1])) as video: assert video.info.mirrored; gc.collect()"
    run_command([sys.executable, "-c", script, path])


def test_chroma_size_of_an_odd_sized_image_is_rounded_up(tmp_path):
    Image.fromarray(create_quadrant_image()[:47, :63]).save(tmp_path / "a.png")
    _, (frame,) = read_all_frames(tmp_path / "a.png")
    assert [plane.shape for plane in frame.image.planes] == [(47, 63), (24, 32), (24, 32)]


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv444p"])
def test_odd_sized_video_is_read(tmp_path, pix_fmt):
    video, (frame,) = read_all_frames(
        write_clip(tmp_path / "a.mkv", [create_quadrant_image()[:47, :63]], codec="ffv1", pix_fmt=pix_fmt)
    )
    assert (video.info.width, video.info.height) == (63, 47)
    assert_frame_matches(frame, create_quadrant_image()[:47, :63])


def test_resized_frame_is_scaled_to_the_first_size(tmp_path):
    chunks = [
        write_clip(tmp_path / "part.h264", [create_quadrant_image(*frame_size_px)] * 2).read_bytes()
        for frame_size_px in [(64, 48), (128, 64)]
    ]
    (tmp_path / "a.h264").write_bytes(b"".join(chunks))
    _, frames = read_all_frames(tmp_path / "a.h264")
    assert len(frames) == 4
    assert_frame_matches(frames[-1], create_quadrant_image(64, 48))


def test_change_to_portrait_size_is_letterboxed(tmp_path):
    landscape_bytes, portrait_bytes = (
        write_clip(tmp_path / "part.h264", [create_quadrant_image(*frame_size_px)]).read_bytes()
        for frame_size_px in [(128, 64), (64, 128)]
    )
    rgb = convert_to_float_rgb(
        read_all_frames(write_concatenation(tmp_path / "a.h264", landscape_bytes, portrait_bytes))[1][1].image
    )
    assert np.flatnonzero(rgb.max((0, 2)) > 100).tolist() == list(range(48, 80))
    np.testing.assert_allclose(rgb[16::32, 56:80:16], create_quadrant_image()[12::24, 16::32], atol=8)
