"""A truncated, corrupt or growing file is reported as damaged, and an intact one is not."""

import os

import pytest

from facetrail.core.errors import InputError
from facetrail.video.reader import open_video
from support.clips import (
    FASTSTART_OPTIONS,
    FRAME_RATE_HZ,
    create_noise_images,
    create_quadrant_image,
    read_packet_spans,
    write_clip,
)
from support.commands import run_ffmpeg
from support.decoding import read_all_frames
from support.transport_streams import write_concatenation


@pytest.mark.parametrize("filename, options", [("a.mkv", None), ("a.avi", None), ("a.mp4", FASTSTART_OPTIONS)])
@pytest.mark.parametrize("extra_bytes", [0, 100])
def test_truncated_file_yields_its_frames_and_reports_damage(tmp_path, filename, options, extra_bytes):
    path = write_clip(tmp_path / filename, create_noise_images(50), codec="mpeg4", muxer_options=options)
    os.truncate(path, read_packet_spans(path)[30][0] + extra_bytes)
    video, frames = read_all_frames(path)
    assert len(frames) in (30, 31)
    assert "of 2.00 s" in video.damage


@pytest.mark.parametrize("filename", ["a.ts", "a.m2ts"])
def test_transport_stream_truncated_inside_a_packet_is_damage(tmp_path, filename):
    path = write_clip(tmp_path / filename, create_noise_images(20))
    packet_offset = read_packet_spans(path)[10][0]
    assert read_all_frames(path)[0].damage is None
    # A capture may begin inside a packet and still be intact.
    (tmp_path / "late.ts").write_bytes(bytes(50) + path.read_bytes())
    assert read_all_frames(tmp_path / "late.ts")[0].damage is None
    os.truncate(path, packet_offset + 77)
    video, frames = read_all_frames(path)
    assert (len(frames), video.damage) == (10, "cut short inside a packet")


def test_decoding_continues_after_a_corrupt_packet(tmp_path):
    path = write_clip(tmp_path / "a.mov", create_noise_images(10), codec="png", pix_fmt="rgb24")
    offset, packet_size = read_packet_spans(path)[4]
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(packet_size))
    video, frames = read_all_frames(path)
    assert [round(frame.time_s * FRAME_RATE_HZ) for frame in frames] == [0, 1, 2, 3, 5, 6, 7, 8, 9]
    assert video.damage == "damaged packets: 1"


def test_only_damage_before_the_end_time_is_reported(tmp_path):
    path = write_clip(
        tmp_path / "a.mov", create_noise_images(30), codec="png", pix_fmt="rgb24", muxer_options=FASTSTART_OPTIONS
    )
    spans = read_packet_spans(path)
    with path.open("r+b") as file:
        file.seek(spans[4][0])
        file.write(bytes(spans[4][1]))
        file.truncate(spans[20][0])
    assert read_all_frames(path, 0, 0.1)[0].damage is None
    assert read_all_frames(path, 0.3, 0.5)[0].damage == "damaged packets: 1"
    with pytest.raises(InputError, match=r"no frame between .* the last is at 0\.76 s, .*cut short"):
        read_all_frames(path, 1.0)
    with pytest.raises(InputError, match=r"no frame between .* the next is at 0\.04 s$"):
        read_all_frames(path, 0.01, 0.02)


def test_unread_concatenated_stream_is_damage(tmp_path):
    pid_options = [{"mpegts_start_pid": pid} for pid in ("256", "300")]
    chunks = [
        write_clip(tmp_path / "part.ts", create_noise_images(5), muxer_options=options).read_bytes()
        for options in pid_options
    ]
    (tmp_path / "a.ts").write_bytes(b"".join(chunks))
    assert "were joined" in read_all_frames(tmp_path / "a.ts")[0].damage


def test_file_that_grows_is_damage(tmp_path):
    path = write_clip(tmp_path / "a.ts", create_noise_images(10))
    with open_video(path) as video, path.open("ab") as file:
        file.write(b"\x47\x1f\xff\x10".ljust(188, b"\xff"))
        file.flush()
        assert (len(list(video)), video.damage) == (10, "the file changed while it was read")


@pytest.mark.parametrize("filename", ["a.mkv", "a.mp4"])
def test_audio_longer_than_the_video_is_not_damage(tmp_path, filename):
    video, frames = read_all_frames(write_clip(tmp_path / filename, create_noise_images(5), audio_duration_s=3))
    assert (len(frames), video.damage) == (5, None)


def test_avi_written_to_a_pipe_is_not_damage(tmp_path):
    avi_bytes = run_ffmpeg(
        "-i", write_clip(tmp_path / "a.mp4", create_noise_images(25)), "-c:v", "mjpeg", "-f", "avi", "-"
    )
    video, frames = read_all_frames(write_concatenation(tmp_path / "a.avi", avi_bytes))
    assert (len(frames), video.damage) == (25, None)


def test_tags_with_invalid_utf_8_are_ignored(tmp_path):
    path = write_clip(tmp_path / "a.mkv", [create_quadrant_image()] * 2)
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"\xe9avf"))
    with open_video(path) as video:
        assert len(list(video)) == 2
