"""`blur` masks faces that can be recovered from a file, though they are hard or impossible to see in it."""

import av
import cv2
import numpy as np
import pytest
from skimage import data

from facetrail import blur
from facetrail.tools.clips.masks import FILL_LEVEL
from facetrail.track.tracker import Tracker
from support.astronaut import render_astronaut
from support.clips import write_clip
from support.synthetic_scenes import clip_images_to_uint8, load_background, render_scene

LOSSLESS = {"qp": "0"}


def blur_image(directory, rgb):
    """Run `blur` in the "fill" style on `rgb` [H, W, 3] in `directory`, and return the output as BGR [H, W, 3]."""
    cv2.imwrite(str(directory / "a.png"), rgb[..., ::-1])
    blur(directory / "a.png", directory / "b.png", style="fill")
    return cv2.imread(str(directory / "b.png"))


def blur_video(directory, images, **options):
    """Run `blur` in the "fill" style with `options` on a lossless clip of `images`, and return its RGB frames."""
    source = write_clip(directory / "a.mkv", clip_images_to_uint8(images), codec_options=LOSSLESS)
    blur(source, directory / "b.nut", style="fill", **options)
    with av.open(directory / "b.nut") as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def is_filled(image, x_px, y_px, size_px):
    """Return whether the square of the eyes, nose and mouth of a face at that position is plain gray."""
    radius_px = round(0.35 * size_px)
    face = image[y_px - radius_px : y_px + radius_px, x_px - radius_px : x_px + radius_px]
    return np.abs(face.astype(int) - FILL_LEVEL).max() < 6


@pytest.mark.parametrize(("background_level", "contrast"), [(0, 1 / 25), (255, 1 / 20), (128, 1 / 20)])
@pytest.mark.parametrize("has_logo", [False, True])
def test_a_face_in_an_image_of_low_contrast_is_masked(tmp_path, background_level, contrast, has_logo):
    image = background_level + (render_astronaut()[0] - float(background_level)) * contrast
    if has_logo:
        image[-20:, :30] = 255
        image[-20:, 30:60] = 0
    assert is_filled(blur_image(tmp_path, image.round().astype(np.uint8)), 160, 120, 100)


def test_a_face_in_a_deep_shadow_of_a_bright_image_is_masked(tmp_path):
    image = np.hstack([render_astronaut()[0] // 25, render_astronaut()[0]])
    output_bgr = blur_image(tmp_path, image)
    assert is_filled(output_bgr, 160, 120, 100)
    assert is_filled(output_bgr, 480, 120, 100)


@pytest.mark.parametrize("background_level", [0, 255])
@pytest.mark.parametrize("direction", [1, -1])
def test_every_frame_of_a_fade_is_masked(tmp_path, background_level, direction):
    portrait = render_astronaut()[0] - float(background_level)
    images = [background_level + portrait * frame_index / 50 for frame_index in range(20)]
    assert all(is_filled(frame, 160, 120, 100) for frame in blur_video(tmp_path, images[::direction]))


@pytest.mark.parametrize("roll_deg", [90, 135, 180, 270])
def test_every_face_of_a_rotated_group_is_masked(tmp_path, roll_deg):
    faces = [(0, 70, 70, 30, roll_deg), (1, 170, 190, 55, roll_deg), (2, 350, 135, 130, roll_deg)]
    [image] = clip_images_to_uint8([render_scene(load_background(0), *faces)])
    output_bgr = blur_image(tmp_path, image)
    assert [is_filled(output_bgr, *face[1:4]) for face in faces] == [True] * 3


def test_an_upside_down_face_that_enters_a_video_is_masked(tmp_path):
    upright_face = (0, 110, 135, 80, 0)
    images = [render_scene(load_background(0), upright_face)] * 14 + [
        render_scene(load_background(0), upright_face, (1, 350, 135, 40, 180))
    ] * 8
    assert all(is_filled(frame, 350, 135, 40) for frame in blur_video(tmp_path, images)[14:])


def test_both_fields_of_interlaced_motion_are_masked(tmp_path):
    """The clip is not flagged as interlaced."""
    field_positions_px = [(120 + 8 * frame_index, 260 + 8 * frame_index) for frame_index in range(4)]
    images = []
    for top_x_px, bottom_x_px in field_positions_px:
        image = render_scene(load_background(1), (0, top_x_px, 135, 50, 0))
        image[1::2] = render_scene(load_background(1), (0, bottom_x_px, 135, 50, 0))[1::2]
        images.append(image)
    for frame, positions_px in zip(blur_video(tmp_path, images), field_positions_px, strict=True):
        assert [is_filled(frame, x_px, 135, 50) for x_px in positions_px] == [True, True]


def test_a_face_that_is_drawn_in_the_alpha_is_masked(tmp_path):
    alpha = 255 - cv2.cvtColor(render_astronaut()[0], cv2.COLOR_RGB2GRAY)
    cv2.imwrite(str(tmp_path / "a.png"), np.dstack([np.zeros((240, 320, 3), np.uint8), alpha]))
    blur(tmp_path / "a.png", tmp_path / "b.png")
    face_alpha = cv2.imread(str(tmp_path / "b.png"), cv2.IMREAD_UNCHANGED)[85:155, 125:195, 3]
    assert np.abs(np.diff(face_alpha.astype(int))).max() <= 3


def test_a_large_face_that_is_half_out_of_the_image_is_masked(tmp_path):
    image = render_astronaut((300, 150), scale=2.2, image_size_px=(320, 300))[0]
    assert is_filled(blur_image(tmp_path, image), 270, 150, 120)


def test_images_without_a_face_keep_nearly_all_of_their_area(tmp_path):
    masked_fractions = []
    for image_index, image in enumerate([data.coffee(), data.rocket(), data.immunohistochemistry()]):
        (directory := tmp_path / str(image_index)).mkdir()
        masked_fractions.append((blur_image(directory, image) == FILL_LEVEL).all(2).mean())
    assert max(masked_fractions) < 0.02


def test_a_face_that_the_tracker_finds_but_gives_no_id_is_masked(tmp_path, monkeypatch):
    track_window = Tracker.track_window

    def track_without_assigning_ids(tracker, window, extra_search):
        columns = yield from track_window(tracker, window, extra_search)
        return tuple(column[:0] for column in columns)

    monkeypatch.setattr(Tracker, "track_window", track_without_assigning_ids)
    frames = blur_video(tmp_path, [render_astronaut()[0]] * 4)
    assert [is_filled(frame, 160, 120, 100) for frame in frames] == [True] * 4
