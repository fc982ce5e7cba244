"""Threads, NVDEC and seeking give the same frames and damage as sequential decoding on one thread."""

import os
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

from facetrail import Tracer
from facetrail.core.devices import configure_context_for_nvdec
from facetrail.video import decode
from facetrail.video.random_access import read_selected_frames
from facetrail.video.reader import VideoReader, open_video
from facetrail.video.yuv import convert_rgb_to_yuv, convert_rgb_with_array_ops
from support.astronaut import render_astronaut
from support.clips import FASTSTART_OPTIONS, convert_to_float_rgb, create_quadrant_image, read_packet_spans, write_clip


class DecodeResult(NamedTuple):
    indices_and_times: list[tuple[int, float]]
    pixels: np.ndarray  # float RGB [N, H / 4, W / 4, 3]: every fourth row and column
    video: VideoReader


def create_moving_face_images(frame_count):
    """Return RGB images of a face that moves right by one pixel in each."""
    return [render_astronaut((100 + frame_index, 120))[0] for frame_index in range(frame_count)]


def decode_file(path, **options):
    """Decode all of `path` with the `options` of `open_video`, and return a DecodeResult."""
    with open_video(path, **options) as video:
        frames = list(video)
    pixels = np.array([convert_to_float_rgb(frame.image)[::4, ::4] for frame in frames])
    return DecodeResult([frame[:2] for frame in frames], pixels, video)


@pytest.mark.parametrize("corruption", ["none", "truncated", 10, -3, -2, -1])  # an integer is a packet's index
def test_threads_give_the_same_frames_and_damage_as_one_thread(tmp_path, corruption):
    path = write_clip(tmp_path / "a.mp4", create_moving_face_images(30), muxer_options=FASTSTART_OPTIONS)
    spans = read_packet_spans(path)
    if corruption == "truncated":
        os.truncate(path, spans[20][0] + spans[20][1] // 2)
    elif corruption != "none":
        with path.open("r+b") as file:
            file.seek(spans[corruption][0])
            file.write(b"\xff" * 8)
    expected = decode_file(path)
    actual = decode_file(path, threads=6)
    assert (expected.video.damage is None) == (corruption == "none")
    assert actual.indices_and_times == expected.indices_and_times
    assert actual.video.damage == expected.video.damage
    np.testing.assert_array_equal(actual.pixels, expected.pixels)


def test_nv12_is_read_like_planar_yuv(tmp_path):
    [nv12_pixels], [planar_pixels] = (
        decode_file(
            write_clip(tmp_path / f"{pix_fmt}.nut", [create_quadrant_image()], codec="rawvideo", pix_fmt=pix_fmt)
        ).pixels
        for pix_fmt in ("nv12", "yuv420p")
    )
    np.testing.assert_allclose(nv12_pixels, planar_pixels, atol=3)


def test_cpu_decodes_if_nvdec_fails_to_start(tmp_path):
    path = write_clip(tmp_path / "a.mp4", create_moving_face_images(5))
    actual = decode_file(path, gpu=99)
    assert actual.indices_and_times == decode_file(path).indices_and_times
    assert (actual.video.decoder_name, actual.video.damage) == ("cpu", None)


def test_fallback_decoder_continues_at_the_failed_frame(tmp_path):
    path = write_clip(tmp_path / "a.mp4", create_moving_face_images(20))
    with mock.patch.object(decode.VideoDecoder, "needs_fallback", new_callable=mock.PropertyMock) as needs_fallback:
        needs_fallback.side_effect = [False] * 7 + [True] * 2 + [False] * 21
        actual = decode_file(path, threads=2)
    assert needs_fallback.call_count == 30
    expected = decode_file(path)
    assert actual.indices_and_times == expected.indices_and_times
    np.testing.assert_array_equal(actual.pixels, expected.pixels)


def test_nvdec_gives_the_same_frames_as_the_cpu(tmp_path, gpu):
    path = write_clip(tmp_path / "a.mp4", create_moving_face_images(30), display_rotation=(90, False))
    expected = decode_file(path)
    actual = decode_file(path, gpu=0)
    assert actual.indices_and_times == expected.indices_and_times
    assert actual.video.decoder_name == "nvdec"
    np.testing.assert_allclose(actual.pixels, expected.pixels, atol=1)


@pytest.mark.parametrize("filename", ["a.mp4", "a.mkv", "a.ts", "a.avi"])
def test_seeking_gives_the_same_frames_as_sequential_decoding(tmp_path, filename):
    path = write_clip(
        tmp_path / filename, create_moving_face_images(200), codec_options={"g": "30", "preset": "veryfast"}
    )
    expected = decode_file(path)
    frame_indices = [0, 3, 100, 179, 199]
    images = dict(
        read_selected_frames(
            path, dict(expected.indices_and_times[frame_index] for frame_index in frame_indices), can_seek=True
        )
    )
    assert sorted(images) == frame_indices
    for frame_index, image in images.items():
        np.testing.assert_array_equal(convert_to_float_rgb(image)[::4, ::4], expected.pixels[frame_index])


@pytest.mark.parametrize("image_shape", [(48, 64), (5, 7)])
def test_array_conversion_to_yuv_matches_opencv(image_shape):
    rgb = np.random.default_rng(0).integers(0, 256, (*image_shape, 3), np.uint8)
    for actual_plane, expected_plane in zip(
        convert_rgb_with_array_ops(rgb).planes, convert_rgb_to_yuv(rgb).planes, strict=True
    ):
        np.testing.assert_allclose(actual_plane, expected_plane.astype(int), atol=1)


def test_nvdec_frames_and_tensors_stay_on_the_gpu(tmp_path, gpu):
    import torch

    configure_context_for_nvdec(0)
    path = write_clip(tmp_path / "a.mp4", create_moving_face_images(30), display_rotation=(90, False))
    with open_video(path, gpu=0, device=gpu) as video:
        luma_planes = [frame.image.planes[0] for frame in video]
    with open_video(path) as host_video:
        np.testing.assert_array_equal(
            list(map(gpu.to_host, luma_planes)), [frame.image.planes[0] for frame in host_video]
        )
    assert video.decoder_name == "nvdec"
    tracer = Tracer(device="cuda:0")
    frames = np.array(create_moving_face_images(5))
    tensor_rows = tracer.frames(torch.from_numpy(frames).cuda(), fps=25)
    array_rows = tracer.frames(frames, fps=25)
    assert np.abs(tensor_rows.points_px - array_rows.points_px).mean() < 0.2
