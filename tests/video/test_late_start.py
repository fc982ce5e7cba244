"""A late start gives the same frames, indices and times as decoding everything, but decodes fewer frames."""

import zlib
from unittest import mock

import numpy as np
import pytest

from facetrail import Options, Rows, Tracer, read_rows
from facetrail.core.types import BOX_DTYPE
from facetrail.video.decode import VideoDecoder
from facetrail.video.reader import open_video
from support.clips import read_packet_spans
from support.commands import DEMO_VIDEO, run_ffmpeg

H264_OPTIONS = "-c:v libx264 -preset veryfast -bf 3"
SKIPPABLE_ENCODINGS = {
    "b_frames.mp4": H264_OPTIONS,
    "open_gop.mp4": f"{H264_OPTIONS} -x264-params open-gop=1:b-adapt=0",
    "open_gop.mkv": f"{H264_OPTIONS} -x264-params open-gop=1:b-adapt=0",
    "hevc.mp4": "-c:v libx265 -preset ultrafast -x265-params log-level=none",
    "variable_rate.mkv": rf"{H264_OPTIONS} -vf select=gt(mod(n\,7)\,1) -fps_mode passthrough",
    "offset.ts": f"{H264_OPTIONS} -output_ts_offset 100",
    "mpeg2.ts": "-c:v mpeg2video -bf 2",
    "vp9.webm": "-c:v libvpx-vp9 -deadline realtime",
    "mpeg4.avi": "-c:v mpeg4",
    "mjpeg.mov": "-c:v mjpeg",
}
OTHER_ENCODINGS = {
    "b_frames.avi": "-c:v mpeg4 -bf 2",
    "h264.avi": H264_OPTIONS,
    "intra_refresh.mp4": "-c:v libx264 -preset veryfast -x264-params intra-refresh=1",
    "no_timestamps.h264": H264_OPTIONS,
}


def encode_video(path, options):
    """Encode 12 s of a test pattern with ffmpeg's `options`, and return `path`."""
    run_ffmpeg("-f", "lavfi", "-i", "testsrc2=s=96x64:d=12", "-g", 24, *options.split(), path)
    return path


def read_frames(path, start_s=None, threads=1):
    """Return the index, time and checksum of each frame, and the number of frames that were decoded."""
    decode_packets = VideoDecoder._decode_packets
    decoded_count = 0

    def count_frames(decoder, packets):
        """Yield the frames that `decoder` gives for `packets`, and count them in `decoded_count`."""
        nonlocal decoded_count
        for frame in decode_packets(decoder, packets):
            decoded_count += 1
            yield frame

    with (
        mock.patch.object(VideoDecoder, "_decode_packets", count_frames),
        open_video(path, start_s, threads=threads) as video,
    ):
        frames = [(frame.frame_index, frame.time_s, zlib.crc32(frame.image.planes[0].tobytes())) for frame in video]
    return frames, decoded_count


def assert_same_frames(path, expects_skipping):
    """Assert that late starts give a full decode's frames, and with `expects_skipping` that few are decoded."""
    all_frames, _ = read_frames(path)
    for start_index in range(-75, -45, 2):  # every position within a GOP
        start_s = all_frames[start_index][1]
        frames, decoded_count = read_frames(path, start_s, threads=1 + start_index % 3)
        assert frames == all_frames[start_index:]
        if expects_skipping:
            assert decoded_count < len(frames) + 35


@pytest.mark.parametrize("filename", SKIPPABLE_ENCODINGS | OTHER_ENCODINGS)
def test_frame_indices_are_preserved(tmp_path, filename):
    path = encode_video(tmp_path / filename, (SKIPPABLE_ENCODINGS | OTHER_ENCODINGS)[filename])
    assert_same_frames(path, filename in SKIPPABLE_ENCODINGS)


@pytest.mark.parametrize("filename", ["b_frames.mp4", "open_gop.mp4"])
def test_frames_discarded_by_an_edit_list_are_not_counted(tmp_path, filename):
    run_ffmpeg(
        "-ss",
        1.5,
        "-i",
        encode_video(tmp_path / filename, SKIPPABLE_ENCODINGS[filename]),
        "-c",
        "copy",
        tmp_path / "a.mp4",
    )
    assert_same_frames(tmp_path / "a.mp4", expects_skipping=True)


def test_invisible_vp8_frames_are_not_counted(tmp_path):
    options = f"-c:v libvpx -auto-alt-ref 1 -lag-in-frames 16 -passlogfile {tmp_path}/log -pass"
    encode_video(tmp_path / "first.webm", f"{options} 1")
    assert_same_frames(encode_video(tmp_path / "a.webm", f"{options} 2"), expects_skipping=False)


@pytest.mark.parametrize("filename", ["b_frames.mp4", "open_gop.mkv", "vp9.webm", "mpeg4.avi", "mjpeg.mov"])
def test_undecodable_frames_are_not_counted(tmp_path, filename):
    path = encode_video(tmp_path / filename, SKIPPABLE_ENCODINGS[filename])
    spans = read_packet_spans(path)
    with path.open("r+b") as file:
        file.seek(spans[60][0])
        file.write(bytes(spans[70][0] - spans[60][0]))
    assert_same_frames(path, expects_skipping=False)


def test_every_and_boxes_use_indices_from_the_first_frame(tmp_path):
    path = tmp_path / "a.mp4"
    run_ffmpeg("-stream_loop", 3, "-i", DEMO_VIDEO, "-an", "-c", "copy", path)
    boxes = np.array([(154, 7, (145, 98, 148, 145))], BOX_DTYPE)
    video = Tracer(device="cpu").video(path, Options(start_s=6, end_s=6.8, every=7), boxes=boxes)
    rows = Rows.join(map(read_rows, video))
    assert (rows.frame.tolist(), rows.face_id.tolist()) == ([154, 161, 168], [7, -1, -1])
