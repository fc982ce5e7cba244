"""Alpha is read from every format that has it, and the colors under it reach no output."""

import av
import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image

from facetrail import Crop, Tracer, crop
from facetrail.video.reader import open_video
from facetrail.video.yuv import convert_yuv_to_rgb
from support.astronaut import render_astronaut
from support.clips import create_noise_images, create_quadrant_image
from support.commands import run_facetrail, run_ffmpeg
from support.decoding import read_first_image
from support.transcoding import transcode_file

ERASED_COLUMNS = 21  # odd, so that the edge lies inside a chroma block


def create_rgba(left_alpha=0, left_rgb=None):
    """Return a uint8 [48, 64, 4] image whose left columns have `left_alpha`, and `left_rgb` if it is given."""
    rgba = np.dstack([create_quadrant_image(), np.full((48, 64), 255, np.uint8)])
    rgba[:, :ERASED_COLUMNS, 3] = left_alpha
    if left_rgb is not None:
        rgba[:, :ERASED_COLUMNS, :3] = left_rgb[:, :ERASED_COLUMNS]
    return rgba


def assert_left_columns_are_erased(image):
    """Assert that the YUV `image` has the alpha of `create_rgba()`, and is black where it is transparent."""
    np.testing.assert_allclose(image.alpha, create_rgba()[..., 3], atol=3)
    rgb = convert_yuv_to_rgb(image)
    assert rgb[:, : ERASED_COLUMNS - 4][image.alpha[:, : ERASED_COLUMNS - 4] == 0].max() <= 1


@pytest.mark.parametrize(
    ("filename", "mode", "options"),
    [
        ("a.png", "RGBA", {}),
        ("a.png", "LA", {}),
        ("a.png", "P", {}),
        ("a.gif", "RGBA", {}),
        ("a.webp", "RGBA", {"exact": True}),
        ("a.tif", "RGBA", {}),
        ("a.tif", "LA", {}),
        ("a.avif", "RGBA", {"quality": 100}),
        ("a.heic", "RGBA", {"quality": -1}),
    ],
)
def test_alpha_of_an_image_is_read(tmp_path, filename, mode, options):
    pillow_heif.register_heif_opener()
    Image.fromarray(create_rgba()).convert(mode).save(tmp_path / filename, **options)
    assert_left_columns_are_erased(read_first_image(tmp_path / filename))


@pytest.mark.parametrize(
    ("filename", "codec", "pixel_format"),
    [
        ("b.png", "png", "rgba64be"),
        ("b.png", "png", "ya16be"),
        ("b.tif", "tiff", "rgba64le"),
        ("b.apng", "apng", "rgba"),
        ("b.mov", "prores_ks", "yuva444p10le"),
        ("b.mov", "qtrle", "argb"),
        ("b.mkv", "ffv1", "yuva420p"),
        ("b.mkv", "ffv1", "bgra"),
        ("b.webm", "libvpx-vp9", "yuva420p"),
    ],
)
def test_alpha_of_a_video_or_16_bit_image_is_read(tmp_path, filename, codec, pixel_format):
    Image.fromarray(create_rgba()).save(tmp_path / "a.png")
    run_ffmpeg("-i", tmp_path / "a.png", "-c:v", codec, "-pix_fmt", pixel_format, tmp_path / filename)
    assert_left_columns_are_erased(read_first_image(tmp_path / filename))


@pytest.mark.parametrize("filename", ["a.png", "a.tif"])
def test_opaque_alpha_is_discarded(tmp_path, filename):
    Image.fromarray(create_rgba(255)).save(tmp_path / filename)
    assert read_first_image(tmp_path / filename).alpha is None


def test_padding_byte_of_rgb32_video_is_not_alpha(tmp_path):
    pixels = np.dstack([create_quadrant_image()[..., ::-1], np.zeros((48, 64), np.uint8)]).tobytes()
    run_ffmpeg(
        "-f",
        "rawvideo",
        "-pix_fmt",
        "bgra",
        "-s",
        "64x48",
        "-i",
        "-",
        "-c:v",
        "huffyuv",
        tmp_path / "a.avi",
        input=pixels,
    )
    image = read_first_image(tmp_path / "a.avi")
    assert image.alpha is None
    np.testing.assert_allclose(convert_yuv_to_rgb(image)[10, 10], create_quadrant_image()[10, 10], atol=3)


@pytest.mark.parametrize("filename", ["a.png", "a.webp", "a.tif"])
def test_alpha_is_oriented_with_the_colors(tmp_path, filename):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(create_rgba()).save(tmp_path / filename, exif=exif)
    np.testing.assert_array_equal(read_first_image(tmp_path / filename).alpha, np.rot90(create_rgba()[..., 3], -1))


def test_alpha_is_resized_with_the_colors(tmp_path):
    Image.fromarray(create_rgba()).resize((128, 96)).save(tmp_path / "1.png")
    Image.fromarray(create_rgba()).save(tmp_path / "2.png")
    with open_video(tmp_path, sequence_fps=25) as video:
        alpha = list(video)[1].image.alpha
    assert (alpha.shape, alpha[:, :38].max(), alpha[:, 46:].min()) == ((96, 128), 0, 255)


@pytest.mark.parametrize("source_name", ["a.png", "a.tif"])
@pytest.mark.parametrize("output_name", ["b.png", "b.jpg", "b.nut"])
def test_output_does_not_depend_on_erased_colors(tmp_path, source_name, output_name):
    outputs = []
    for left_rgb in create_noise_images(2):
        Image.fromarray(create_rgba(0, left_rgb)).save(tmp_path / source_name)
        transcode_file(tmp_path / source_name, tmp_path / output_name)
        outputs.append((tmp_path / output_name).read_bytes())
    assert outputs[0] == outputs[1]


def test_png_preserves_alpha_and_only_the_visible_precision(tmp_path):
    rgba = create_rgba(2, create_noise_images(1)[0])
    Image.fromarray(rgba).save(tmp_path / "a.png")
    transcode_file(tmp_path / "a.png", tmp_path / "b.png")
    output_image = np.asarray(Image.open(tmp_path / "b.png"))
    np.testing.assert_array_equal(output_image[..., 3], rgba[..., 3])
    assert np.unique(output_image[:, :ERASED_COLUMNS, :3]).tolist() == [0, 128, 255]
    np.testing.assert_allclose(output_image[:20, ERASED_COLUMNS:28], rgba[:20, ERASED_COLUMNS:28], atol=4)


@pytest.mark.parametrize("filename", ["b.jpg", "b.mp4"])
def test_output_without_alpha_is_composited_over_black(tmp_path, filename):
    Image.fromarray(create_rgba(64)).save(tmp_path / "a.png")
    transcode_file(tmp_path / "a.png", tmp_path / filename)
    rgb = convert_yuv_to_rgb(read_first_image(tmp_path / filename))
    np.testing.assert_allclose(rgb[8, 8], create_quadrant_image()[8, 8] / 4, atol=4)


def test_erased_face_gets_no_rows(tmp_path):
    rgb = render_astronaut()[0]
    Image.fromarray(np.dstack([rgb, np.zeros_like(rgb[..., 0])])).save(tmp_path / "a.png")
    [batch] = Tracer(device="cpu").video(tmp_path / "a.png")
    assert batch["score"].to_pylist() == [None]


def test_overlay_is_opaque_on_transparent_pixels(tmp_path):
    Image.fromarray(create_rgba()).save(tmp_path / "a.png")
    run_facetrail("render", "a.png", "-o", "b.png", "--frame-numbers", cwd=tmp_path)
    output_image = cv2.imread(str(tmp_path / "b.png"), cv2.IMREAD_UNCHANGED)
    assert (output_image[:16, :16] > 200).all(2).any()
    assert not output_image[24:, :ERASED_COLUMNS].any()


def test_crop_is_composited_over_black(tmp_path):
    rgb = render_astronaut()[0]
    Image.fromarray(np.dstack([rgb, np.full_like(rgb[..., 0], 51)])).save(tmp_path / "a.png")
    run_ffmpeg("-loop", 1, "-i", tmp_path / "a.png", "-frames:v", 8, "-c:v", "png", tmp_path / "a.mov")
    [clip] = crop(tmp_path / "a.mov", tmp_path / "out", Crop(size_px=64)).clips
    with av.open(clip) as container:
        assert 30 < np.percentile(next(container.decode(video=0)).to_ndarray(format="rgb24"), 99) < 60
