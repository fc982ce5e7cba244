"""The `blur` command on videos, images and directories."""

import av
import cv2
import numpy as np
import pytest

from facetrail import NO_FACE, Tracer, blur
from facetrail.tools.clips.masks import FILL_LEVEL
from support.astronaut import render_astronaut
from support.clips import write_clip
from support.commands import run_facetrail, run_ffmpeg
from support.playback import TIMES_MS, decode_rgb_frames, find_beep_time_s
from support.synthetic_scenes import clip_images_to_uint8, load_background, render_scene


def test_small_rotated_and_brief_faces_are_masked_with_their_hair(tmp_path):
    faces = [(0, 60, 60, 20, 0), (1, 180, 130, 70, 90), (2, 360, 130, 90, 0)]
    images = clip_images_to_uint8(
        [render_scene(load_background(0), *faces[: 3 if frame_index == 4 else 2]) for frame_index in range(8)]
    )
    blur_result = blur(
        write_clip(tmp_path / "a.mkv", images, codec_options={"qp": "0"}), tmp_path / "b.nut", style="fill"
    )
    assert blur_result.faces >= 17
    assert blur_result.frames == 8
    frames = np.array(decode_rgb_frames(tmp_path / "b.nut")[1], int)
    for _, x, y, size_px, roll_deg in faces:
        head = cv2.ellipse(np.zeros(frames.shape[1:3]), ((x, y), (1.24 * size_px, 1.5 * size_px), roll_deg), 1, -1)
        assert np.abs(frames[:, head > 0] - FILL_LEVEL).max() < 12
    assert np.abs(frames[:, 240:, :80] - images[0][240:, :80]).mean() < 3


def test_timestamps_and_audio_are_kept_and_one_person_can_be_exempt(tmp_path):
    silent_clip = write_clip(tmp_path / "silent.mkv", [np.hstack([render_astronaut()[0]] * 2)] * 12, times_ms=TIMES_MS)
    run_ffmpeg(
        "-copyts", "-i", silent_clip, "-f", "lavfi", "-i", "sine=d=0.4,adelay=400", "-c:v", "copy", tmp_path / "a.mp4"
    )
    stderr = run_facetrail("blur", "a.mp4", "-o", "b.mp4", "--keep", 1, cwd=tmp_path).stderr.decode()
    assert ["faces in 12 frames" in stderr, "before you share it" in stderr] == [True, True]
    times_s, frames = decode_rgb_frames(tmp_path / "b.mp4")
    np.testing.assert_allclose(times_s, decode_rgb_frames(tmp_path / "a.mp4")[0], atol=0.008)
    assert find_beep_time_s(tmp_path / "b.mp4") == pytest.approx(find_beep_time_s(tmp_path / "a.mp4"), abs=0.01)
    remaining_rows = Tracer(device="cpu").frames(frames)
    assert (remaining_rows.face_id.tolist(), (remaining_rows.box_px[:, 0] > 320).all()) == ([0] * 12, True)
    error_output = run_facetrail("blur", "a.mp4", "-o", "c.mp4", "--keep", 2, cwd=tmp_path, expected_status=1).stderr
    assert error_output.startswith(b"a.mp4: ")
    assert b"one of its ids: 0, 1" in error_output
    assert not (tmp_path / "c.mp4").exists()


def test_a_directory_keeps_its_names_and_no_file_is_copied_unmasked(tmp_path):
    (directory := tmp_path / "in/more").mkdir(parents=True)
    cv2.imwrite(str(directory / "a.jpg"), render_astronaut()[0][..., ::-1])
    write_clip(directory / "b.avi", [render_astronaut()[0]] * 2, codec="mpeg4")
    (directory / "bad.mp4").write_text("text")
    (directory / "notes.txt").touch()
    stderr = run_facetrail("blur", "in", "-o", "out", cwd=tmp_path, expected_status=1).stderr.decode()
    assert ["bad.mp4: not a video" in stderr, "1 .txt" in stderr] == [True, True]
    assert sorted(path.name for path in tmp_path.glob("out/more/*")) == ["a.jpg", "b.avi.mp4"]
    for path in tmp_path.glob("out/more/*"):
        assert set(Tracer(device="cpu").frames(decode_rgb_frames(path)[1]).face_id) == {NO_FACE}
    assert b"lies within" in run_facetrail("blur", "in", "-o", "in/out", cwd=tmp_path, expected_status=2).stderr


@pytest.mark.parametrize("matrix", [None, 1])
def test_samples_outside_the_masks_are_not_converted(tmp_path, matrix):
    """A bright, saturated color lies outside RGB's gamut, where a round trip would darken it."""
    tags = ["-colorspace", matrix] if matrix else []
    run_ffmpeg("-f", "lavfi", "-i", "nullsrc=64x48:d=0.2,geq=230:200:100,format=yuv420p", *tags, tmp_path / "a.mp4")
    blur(tmp_path / "a.mp4", tmp_path / "b.mp4")
    with av.open(tmp_path / "a.mp4") as source, av.open(tmp_path / "b.mp4") as output_container:
        expected, actual = (next(container.decode(video=0)) for container in (source, output_container))
        for pixel_format in ("yuv420p", "rgb24"):
            np.testing.assert_allclose(
                actual.to_ndarray(format=pixel_format).astype(int), expected.to_ndarray(format=pixel_format), atol=2
            )
