"""Still images, multi-page files, animations and image sequences are read as frames."""

from pathlib import Path

import cv2
import pillow_heif
import pytest
from PIL import Image

from facetrail.core.extensions import IMAGE_EXTENSIONS
from facetrail.video.reader import open_video
from support.clips import (
    create_flat_image,
    create_quadrant_image,
    write_clip,
)
from support.decoding import assert_frame_matches, compute_mean_levels, read_all_frames


@pytest.mark.parametrize("suffix", sorted(IMAGE_EXTENSIONS))
def test_every_image_suffix_is_read_as_an_image(tmp_path, suffix):
    pillow_heif.register_heif_opener()
    path = tmp_path / f"a{suffix}"
    if suffix == ".pam":
        write_clip(path, [create_quadrant_image()], codec="pam", pix_fmt="rgb24")
    else:
        Image.fromarray(create_quadrant_image()).convert("L" if suffix == ".pgm" else "RGB").save(path)
    with open_video(path) as video:
        assert (video.info.is_image, len(list(video))) == (True, 1)


def test_filename_is_not_expanded_as_a_pattern(tmp_path):
    Image.fromarray(create_quadrant_image()).save(tmp_path / "p%d.jpg", quality=95)
    Image.fromarray(255 - create_quadrant_image()).save(tmp_path / "p1.jpg")
    _, (frame,) = read_all_frames(tmp_path / "p%d.jpg")
    assert_frame_matches(frame, create_quadrant_image())


def test_tiled_heic_is_read_as_one_image_without_its_thumbnails(tmp_path, monkeypatch):
    monkeypatch.setattr(pillow_heif.options, "GRID_TILE_SIZE", 64, raising=False)
    image = pillow_heif.from_pillow(Image.fromarray(create_quadrant_image(256, 128)))
    image.info["thumbnails"] = [64]
    image.save(tmp_path / "a.heic", quality=95)
    assert b"grid" in (tmp_path / "a.heic").read_bytes()
    video, [frame] = read_all_frames(tmp_path / "a.heic")
    assert_frame_matches(frame, create_quadrant_image(256, 128))
    assert video.info.is_image


@pytest.mark.parametrize("compression", ["jpeg", "tiff_lzw"])
def test_every_tiff_page_is_an_image(tmp_path, compression):
    first_image, *other_images = (Image.fromarray(create_flat_image(gray_level)) for gray_level in (50, 120, 200))
    first_image.save(tmp_path / "a.tif", compression=compression, save_all=True, append_images=other_images)
    video, frames = read_all_frames(tmp_path / "a.tif")
    assert (compute_mean_levels(frames), video.info.is_image) == (pytest.approx([50, 120, 200], abs=3), True)


@pytest.mark.parametrize("suffix", [".webp", ".avif", ".png", ".gif"])
def test_animation_is_a_video_with_its_frame_times(tmp_path, suffix):
    first_image, *other_images = (Image.fromarray(create_flat_image(gray_level)) for gray_level in (50, 120, 200))
    first_image.save(tmp_path / f"a{suffix}", save_all=True, append_images=other_images, duration=[100, 300, 100])
    video, frames = read_all_frames(tmp_path / f"a{suffix}")
    assert (compute_mean_levels(frames), video.info.is_image) == (pytest.approx([50, 120, 200], abs=3), False)
    assert [frame.time_s for frame in frames] == pytest.approx([0, 0.1, 0.4])


def test_sequence_is_in_numeric_order_and_an_unreadable_image_leaves_a_gap(tmp_path):
    for file_number in (1, 2, 10, 11):
        cv2.imwrite(str(tmp_path / f"f{file_number}.png"), create_flat_image(20 * file_number))
    Path(tmp_path, "f3.png").write_text("text")
    with open_video(tmp_path, sequence_fps=10) as video:
        frames = list(video)
    assert compute_mean_levels(frames) == pytest.approx([20, 40, 200, 220], abs=2)
    assert ([frame.time_s for frame in frames], "f3.png" in video.damage) == ([0, 0.1, 0.3, 0.4], True)
