"""A corrupt byte range is reported in every container, and a gap in the timestamps of an intact file is not."""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Thread

import pytest

from facetrail.core.types import Segment
from facetrail.video.reader import open_video
from support.clips import read_packet_spans
from support.commands import run_ffmpeg

FRAME_COUNT = 200
H264_OPTIONS = "-c:v libx264 -preset veryfast"
VP8_OPTIONS = "-c:v libvpx -deadline realtime"
ENCODINGS = {
    "a.webm": VP8_OPTIONS,
    "live.webm": f"{VP8_OPTIONS} -live 1",
    "alpha.webm": f"{VP8_OPTIONS} -pix_fmt yuva420p -auto-alt-ref 0",
    "a.mkv": "-c:v mjpeg -c:a pcm_s16le",
    "a.flv": f"{H264_OPTIONS} -c:a aac",
    "a.ts": f"{H264_OPTIONS} -muxrate 600k",
    "a.m2ts": H264_OPTIONS,
    "a.wmv": "",
    "a.ogv": "",
    "a.nut": "-c:v rawvideo -pix_fmt yuv420p",
    "a.vob": H264_OPTIONS,
    "a.avi": "-c:v mjpeg",
    "a.mp4": f"{H264_OPTIONS} -movflags frag_keyframe+empty_moov",
}


def encode_video(path, options, filters="null", duration_s=FRAME_COUNT / 25):
    """Encode a test pattern and a tone with ffmpeg's `options` and video `filters`, and return `path`."""
    sources = "-f", "lavfi", "-i", f"testsrc2=s=192x144:d={duration_s}", "-f", "lavfi", "-i", f"sine=d={duration_s}"
    run_ffmpeg(*sources, "-vf", filters, "-fps_mode", "passthrough", "-g", 10, *options.split(), path)
    return path


def read_video(path, **options):
    """Read `path` with the `options` of `open_video`, and return its frame count and its damage message."""
    with open_video(path, **options) as video:
        return sum(1 for _ in video), video.damage


def read_from_pipe(path):
    """Return the result of `read_video` for the bytes of `path`, sent through a named pipe."""
    pipe_path = path.with_name("pipe")
    os.mkfifo(pipe_path)

    def write_pipe():
        with suppress(BrokenPipeError):
            pipe_path.write_bytes(path.read_bytes())

    writer = Thread(target=write_pipe)
    writer.start()
    try:
        return read_video(pipe_path)
    finally:
        writer.join()
        pipe_path.unlink()


def write_corrupt_copy(path, corruption, start_fraction=0.4, end_fraction=0.6):
    """Return the path of a copy of `path` with a byte range "zeroed", "random" or "removed", by `corruption`."""
    file_bytes = path.read_bytes()
    start_offset = int(len(file_bytes) * start_fraction)
    end_offset = int(len(file_bytes) * end_fraction) + 1001  # not a multiple of any packet size
    replacements = {
        "zeroed": bytes(end_offset - start_offset),
        "random": random.Random(0).randbytes(end_offset - start_offset),
        "removed": b"",
    }
    corrupt_path = path.with_stem(corruption)
    corrupt_path.write_bytes(file_bytes[:start_offset] + replacements[corruption] + file_bytes[end_offset:])
    return corrupt_path


@pytest.mark.parametrize("filename", ENCODINGS)
def test_corrupt_range_is_damage_in_a_file_and_in_a_pipe(tmp_path, filename):
    path = encode_video(tmp_path / filename, ENCODINGS[filename])
    for corruption in ("zeroed", "random", "removed"):
        for read_input in (read_video, read_from_pipe):
            frame_count, damage = read_input(write_corrupt_copy(path, corruption))
            assert frame_count < FRAME_COUNT and damage, (corruption, read_input.__name__)


@pytest.mark.parametrize("filename", ENCODINGS)
def test_timestamp_gap_is_not_damage(tmp_path, filename):
    path = encode_video(tmp_path / filename, ENCODINGS[filename], r"select=not(between(n\,80\,129))")
    assert read_video(path) == read_from_pipe(path) == (FRAME_COUNT - 50, None)


@pytest.mark.parametrize("filename", ["live.webm", "a.ts", "a.ogv"])
def test_zeroed_end_is_damage_without_a_header_duration(tmp_path, filename):
    path = encode_video(tmp_path / filename, ENCODINGS[filename])
    assert read_video(write_corrupt_copy(path, "zeroed", 0.8, 1))[1]


@pytest.mark.parametrize("filename", ["a.webm", "a.wmv"])
def test_data_after_the_stated_end_is_not_damage(tmp_path, filename):
    path = encode_video(tmp_path / filename, ENCODINGS[filename])
    path.write_bytes(path.read_bytes() + bytes(10_000))
    assert read_video(path) == (FRAME_COUNT, None)


def test_video_cd_padding_is_not_damage(tmp_path):
    path = encode_video(tmp_path / "a.mpg", "-f vcd -b:v 200k -muxrate 1411200 -packetsize 2324")
    assert read_video(path) == (FRAME_COUNT, None)


def test_repeated_nut_headers_are_not_damage(tmp_path):
    path = encode_video(tmp_path / "a.nut", ENCODINGS["a.nut"], duration_s=12)  # they are repeated after 8 MiB
    assert read_video(path) == (300, None)


def test_only_the_segment_with_the_corrupt_range_is_damaged(tmp_path):
    path = encode_video(tmp_path / "a.webm", VP8_OPTIONS)
    size_bytes = path.stat().st_size
    spans = read_packet_spans(path)
    corrupt_path = write_corrupt_copy(path, "zeroed", spans[95][0] / size_bytes, spans[115][0] / size_bytes)
    assert read_video(corrupt_path, end_s=2)[1] is None
    assert read_video(corrupt_path, segment=Segment(2, 6))[1]
    assert read_video(corrupt_path, segment=Segment(6.5))[1] is None


def test_concurrent_readers_report_damage_independently(tmp_path):
    path = encode_video(tmp_path / "a.webm", VP8_OPTIONS)
    with ThreadPoolExecutor(4) as pool:
        read_results = list(pool.map(read_video, [path, write_corrupt_copy(path, "zeroed")] * 4))
    assert [damage is not None for _, damage in read_results] == [False, True] * 4
