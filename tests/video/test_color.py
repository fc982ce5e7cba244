"""Outputs are in sRGB or BT.709, whatever the input's primaries, ICC profile or dynamic range."""

import io

import av
import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageCms

from facetrail import Crop, crop
from facetrail.video.reader import open_video
from facetrail.video.yuv import convert_yuv_to_rgb
from support import icc
from support.astronaut import render_astronaut
from support.clips import convert_to_float_rgb, create_quadrant_image, write_clip
from support.commands import run_ffmpeg
from support.decoding import read_first_image
from support.transcoding import transcode_file

ORANGE = 200, 110, 60
# For linear light, from ITU-R BT.2087 and SMPTE EG 432-1.
BT709_TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
BT709_TO_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])


@pytest.fixture(autouse=True)
def register_heif_plugin():
    pillow_heif.register_heif_opener()


def read_output_color(source, output_name="b.png"):
    """Transcode `source` to the file `output_name` beside it, and return the mean RGB [3] of its first frame."""
    transcode_file(source, source.with_name(output_name))
    return convert_to_float_rgb(read_first_image(source.with_name(output_name))).mean((0, 1))


def convert_to_srgb(image, profile):
    """Return the mean sRGB color [3] of the Pillow `image`, converted from the ICC `profile` by LittleCMS."""
    srgb_image = ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
    return np.asarray(srgb_image).mean((0, 1))


def convert_from_bt709(rgb, matrix):
    """Return `rgb` [..., 3] as uint8 in other primaries. `matrix` [3, 3] converts its linear light."""
    return np.round(255 * ((np.asarray(rgb) / 255) ** 2.4 @ matrix.T) ** (1 / 2.4)).astype(np.uint8)


def write_tagged_video(path, images, primaries):
    """Encode `images` losslessly as H.264 tagged with the H.273 code `primaries`, and return `path`."""
    untagged_path = write_clip(path.with_name("untagged.h264"), images, codec_options={"qp": "0"})
    run_ffmpeg("-i", untagged_path, "-c", "copy", "-bsf:v", f"h264_metadata=colour_primaries={primaries}", path)
    return path


def write_tagged_image(path, color, primaries, transfer):
    """Write a flat AVIF or HEIC whose `nclx` box has these H.273 codes."""
    image = Image.new("RGB", (64, 48), tuple(color))
    if path.suffix == ".heic":
        image.save(path, quality=95, color_primaries=primaries, transfer_characteristics=transfer)
    else:
        image.save(path, quality=95)
        file_bytes = path.read_bytes()
        offset = file_bytes.index(b"nclx") + 4
        path.write_bytes(file_bytes[:offset] + bytes([0, primaries, 0, transfer]) + file_bytes[offset + 4 :])
    return path


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".heic", ".webp", ".tif", ".avif"])
@pytest.mark.parametrize(("colorants", "output_name"), [(icc.DISPLAY_P3, "b.jpg"), (icc.ADOBE_RGB, "b.mp4")])
def test_rgb_profile_is_converted(tmp_path, suffix, colorants, output_name):
    image = Image.new("RGB", (64, 48), ORANGE)
    profile = icc.create_rgb_profile(colorants)
    image.save(tmp_path / f"a{suffix}", icc_profile=profile)
    expected = convert_to_srgb(image, profile)
    assert np.abs(expected - ORANGE).max() > 10
    np.testing.assert_allclose(read_output_color(tmp_path / f"a{suffix}", output_name), expected, atol=4)


@pytest.mark.parametrize(
    ("source_name", "mode"), [("a.jpg", "L"), ("a.png", "L"), ("a.tif", "L"), ("a.jpg", "CMYK"), ("a.tif", "CMYK")]
)
def test_gray_or_cmyk_profile_is_converted(tmp_path, source_name, mode):
    image = Image.new("RGB", (64, 48), ORANGE).convert(mode)
    profile = icc.create_gray_profile(1.4) if mode == "L" else icc.create_cmyk_profile()
    image.save(tmp_path / source_name, icc_profile=profile)
    np.testing.assert_allclose(read_output_color(tmp_path / source_name), convert_to_srgb(image, profile), atol=3)


@pytest.mark.parametrize("profile", [b"invalid" * 30, icc.create_gray_profile(1.4)], ids=["invalid", "gray"])
@pytest.mark.parametrize("source_name", ["a.jpg", "a.tif"])
def test_profile_that_does_not_match_the_image_is_ignored(tmp_path, source_name, profile):
    Image.new("RGB", (64, 48), ORANGE).save(tmp_path / source_name, icc_profile=profile)
    np.testing.assert_allclose(read_output_color(tmp_path / source_name), ORANGE, atol=3)


@pytest.mark.parametrize(("primaries", "matrix"), [(9, BT709_TO_BT2020), (12, BT709_TO_P3)])
def test_video_primaries_are_converted(tmp_path, primaries, matrix):
    image = np.full((48, 64, 3), convert_from_bt709(ORANGE, matrix))
    source = write_tagged_video(tmp_path / "a.h264", [image], primaries)
    np.testing.assert_allclose(read_output_color(source, "b.mp4"), ORANGE, atol=4)


@pytest.mark.parametrize("primaries", [1, 2, 5, 6])
def test_bt709_bt601_and_untagged_video_is_not_converted(tmp_path, primaries):
    source = write_tagged_video(tmp_path / "a.h264", [create_quadrant_image()], primaries)
    assert read_first_image(source).srgb_transform is None


def test_crop_converts_primaries(tmp_path):
    mean_colors = []
    for primaries, rgb in (1, render_astronaut()[0]), (9, convert_from_bt709(render_astronaut()[0], BT709_TO_BT2020)):
        source = write_tagged_video(tmp_path / f"{primaries}.h264", [rgb] * 8, primaries)
        [clip] = crop(source, tmp_path / "out", Crop("mouth")).clips
        mean_colors.append(convert_yuv_to_rgb(read_first_image(clip)).mean((0, 1)))
    np.testing.assert_allclose(*mean_colors, atol=3)


@pytest.mark.parametrize("suffix", [".avif", ".heic"])
def test_image_primaries_are_converted(tmp_path, suffix):
    source = write_tagged_image(tmp_path / f"a{suffix}", convert_from_bt709(ORANGE, BT709_TO_P3), 12, 1)
    np.testing.assert_allclose(read_output_color(source), ORANGE, atol=4)


# The signal of 100 cd/m2 for PQ (16) and HLG (18), by ITU-R BT.2100.
@pytest.mark.parametrize(("transfer", "signal"), [(16, 0.508), (18, 0.630)])
@pytest.mark.parametrize("suffix", [".avif", ".heic"])
def test_hdr_image_is_tone_mapped(tmp_path, suffix, transfer, signal):
    source = write_tagged_image(tmp_path / f"a{suffix}", [round(255 * signal)] * 3, 9, transfer)
    np.testing.assert_allclose(read_output_color(source), [255 * (100 / 203) ** (1 / 2.4)] * 3, atol=5)


@pytest.mark.parametrize("primary_index", [0, 1, 2])
def test_heic_yields_its_primary_image(tmp_path, primary_index):
    first_image, *other_images = (
        Image.new("RGB", (64 + 16 * page_index, 48), (50 + 70 * page_index,) * 3) for page_index in range(3)
    )
    first_image.save(tmp_path / "a.heic", save_all=True, append_images=other_images, primary_index=primary_index)
    with open_video(tmp_path / "a.heic") as video:
        [frame] = video
    assert video.info.width == 64 + 16 * primary_index
    assert convert_to_float_rgb(frame.image).mean() == pytest.approx(50 + 70 * primary_index, abs=3)


@pytest.mark.parametrize("output_name", ["b.jpg", "b.png", "b.mp4"])
@pytest.mark.parametrize("source_name", ["a.jpg", "a.png", "a.heic"])
def test_image_metadata_reaches_no_output(tmp_path, source_name, output_name):
    exif = Image.Exif()
    exif[ExifTags.Base.Artist] = "private"
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSAreaInformation] = b"private"
    profile = icc.create_rgb_profile(icc.DISPLAY_P3)
    Image.fromarray(create_quadrant_image()).save(
        tmp_path / source_name, exif=exif.tobytes(), xmp=b"<x>private</x>", icc_profile=profile
    )
    transcode_file(tmp_path / source_name, tmp_path / output_name)
    assert b"private" not in (tmp_path / output_name).read_bytes()


def test_video_metadata_reaches_no_output(tmp_path):
    source = write_clip(tmp_path / "untagged.mp4", [create_quadrant_image()] * 5, audio_duration_s=0.2)
    run_ffmpeg(
        "-i", source, "-c", "copy", "-metadata", "location=private", "-metadata:s", "title=private", tmp_path / "a.mkv"
    )
    transcode_file(tmp_path / "a.mkv", tmp_path / "b.mkv")
    with av.open(tmp_path / "b.mkv") as container:
        assert len(container.streams.audio) == 1
    assert b"private" not in (tmp_path / "b.mkv").read_bytes()
