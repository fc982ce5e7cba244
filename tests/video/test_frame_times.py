"""Frames have the right order, indices and times, also within a time range."""

import gc
from unittest import mock

import av
import numpy as np
import pytest

from facetrail.video.convert import FrameConverter
from facetrail.video.reader import open_video
from support.clips import (
    FRAME_RATE_HZ,
    create_flat_image,
    create_noise_images,
    create_quadrant_image,
    read_packet_spans,
    write_clip,
)
from support.decoding import assert_frame_matches, compute_mean_levels, read_all_frames
from support.transport_streams import create_transport_stream, write_concatenation


@pytest.mark.parametrize(
    "filename, codec",
    [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.ts", "libx264"), ("a.avi", "mpeg4"), ("a.wmv", "wmv2")],
)
def test_frames_are_in_order_and_outlive_the_reader(tmp_path, filename, codec):
    gray_levels = np.arange(20, 220, 5)
    video, frames = read_all_frames(
        write_clip(tmp_path / filename, [create_flat_image(gray_level) for gray_level in gray_levels], codec=codec)
    )
    gc.collect()
    assert [frame.frame_index for frame in frames] == list(range(40))
    assert [frame.time_s for frame in frames] == pytest.approx(np.arange(40) / FRAME_RATE_HZ)
    assert compute_mean_levels(frames) == pytest.approx(gray_levels.tolist(), abs=4)
    assert video.damage is None
    assert not video.info.timestamps_from_rate


def test_frame_times_are_timestamps_relative_to_the_container_start(tmp_path):
    _, frames = read_all_frames(
        write_clip(tmp_path / "a.mkv", create_noise_images(4), times_ms=[5000, 5040, 5300, 6001])
    )
    assert [frame.time_s for frame in frames] == pytest.approx([0, 0.04, 0.3, 1.001])


def test_video_that_starts_after_its_audio_keeps_the_offset(tmp_path):
    _, frames = read_all_frames(
        write_clip(tmp_path / "a.mkv", create_noise_images(2), times_ms=[1000, 1040], audio_duration_s=2)
    )
    assert 1 <= frames[0].time_s < 1.2  # the audio encoder adds priming samples


def test_b_frames_in_avi_have_increasing_times(tmp_path):
    video, frames = read_all_frames(
        write_clip(tmp_path / "a.avi", [np.roll(create_quadrant_image(), shift, axis=1) for shift in range(20)])
    )
    assert np.diff([frame.time_s for frame in frames]) == pytest.approx([1 / FRAME_RATE_HZ] * 19)
    assert video.damage is None


def test_elementary_stream_is_timed_by_its_frame_rate(tmp_path):
    video, frames = read_all_frames(write_clip(tmp_path / "a.h264", create_noise_images(5)))
    assert video.info.timestamps_from_rate
    assert [frame.time_s for frame in frames] == pytest.approx(np.arange(5) / FRAME_RATE_HZ)


def test_edit_list_discards_the_frames_before_its_start(tmp_path):
    gray_levels = list(range(20, 220, 10))
    times_ms = [40 * (frame_index - 5) for frame_index in range(len(gray_levels))]
    path = write_clip(
        tmp_path / "a.mp4", [create_flat_image(gray_level) for gray_level in gray_levels], times_ms=times_ms
    )
    assert b"elst" in path.read_bytes()
    assert len(read_packet_spans(path)) == 20
    video, frames = read_all_frames(path)
    assert [(frame.frame_index, frame.time_s) for frame in frames] == [
        (frame_index, frame_index / 25) for frame_index in range(15)
    ]
    assert compute_mean_levels(frames) == pytest.approx(gray_levels[5:], abs=4)
    assert video.damage is None


@pytest.mark.parametrize(
    ("filename", "codec", "pix_fmt"),
    [("a.ts", "mpeg2video", "yuv420p"), ("a.mov", "libx264", "yuv422p"), ("a.h264", "libx264", "yuv420p")],
)
def test_interlaced_frame_is_one_frame(tmp_path, filename, codec, pix_fmt):
    options = {"flags": "+ildct+ilme", "qmax": "4"}
    path = write_clip(
        tmp_path / filename, [create_quadrant_image(128, 96)] * 6, codec=codec, pix_fmt=pix_fmt, codec_options=options
    )
    with av.open(str(path)) as container:
        assert next(container.decode(video=0)).interlaced_frame
    video, frames = read_all_frames(path)
    assert [frame.time_s for frame in frames] == pytest.approx(np.arange(6) / FRAME_RATE_HZ)
    assert_frame_matches(frames[-1], create_quadrant_image(128, 96))
    assert video.damage is None


@pytest.mark.parametrize("offsets_s", [(5000, 0), (0, 5000), (0, 0)])
def test_times_increase_across_concatenated_streams(tmp_path, offsets_s):
    path = write_concatenation(
        tmp_path / "a.ts", *(create_transport_stream(tmp_path, offset_s) for offset_s in offsets_s)
    )
    times_s = np.array([frame.time_s for frame in read_all_frames(path)[1]])
    assert (len(times_s), np.diff(times_s).min(), times_s.max() < 1.2) == (20, pytest.approx(0.04), True)
    assert [frame.frame_index for frame in read_all_frames(path, times_s[12] - 0.01, times_s[15] - 0.01)[1]] == [
        12,
        13,
        14,
    ]


@pytest.mark.parametrize("filename", ["a.mp4", "a.h264"])
def test_time_range_preserves_indices_and_converts_only_its_frames(tmp_path, filename):
    path = write_clip(tmp_path / filename, create_noise_images(60))
    progress_fractions = []
    with (
        mock.patch.object(
            FrameConverter, "convert_frame", autospec=True, side_effect=FrameConverter.convert_frame
        ) as convert_mock,
        open_video(path, 0.4, 0.6, progress_fractions.append) as video,
    ):
        assert [frame.frame_index for frame in video] == [10, 11, 12, 13, 14]
    assert (convert_mock.call_count, video.damage) == (5, None)
    assert sorted(set(progress_fractions)) == pytest.approx(np.arange(16) / 15)  # also reported before the start
    assert len(progress_fractions) < 60
