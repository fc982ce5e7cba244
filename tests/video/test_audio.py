"""The audio of `blur`, `render` and `crop` is complete and in sync, and contains nothing that was trimmed."""

from contextlib import closing

import av
import numpy as np
import pytest

from facetrail.video.clip import ClipEncoder, open_audio
from facetrail.video.reader import open_video
from facetrail.video.yuv import convert_yuv_to_rgb
from support.audio import VIDEO_INPUT, create_burst_input, find_bursts_s, read_audio_packets, set_edit_lists
from support.commands import DEMO_VIDEO, run_facetrail, run_ffmpeg
from support.transcoding import transcode_file

SYNC_TOLERANCE_S = 0.012
OUTPUT_NAMES = ["b.mp4", "b.mkv", "b.webm", "b.nut", "clip.mp4"]


def create_video(path, burst_times_s, *options, duration_s=3, sample_rate_hz=48000):
    """Encode a test pattern with tone bursts at `burst_times_s` and ffmpeg's `options`, and return `path`."""
    audio_input = create_burst_input(*burst_times_s, sample_rate_hz=sample_rate_hz)
    run_ffmpeg(*VIDEO_INPUT, "-t", duration_s, *audio_input, "-t", duration_s, "-pix_fmt", "yuv420p", *options, path)
    return path


def write_output(source, output_name):
    """Write `source` beside itself as `output_name`: as `crop` does if that is clip.mp4, or else as `render` does."""
    output = source.with_name(output_name)
    if output_name != "clip.mp4":
        assert transcode_file(source, output) == ([], [])
        return output
    with (
        open_video(source) as video,
        open_audio(source, pytest.fail) as audio,
        output.open("wb") as file,
        closing(ClipEncoder(file, 0, 0.04, audio)) as encoder,
    ):
        for frame in video:
            encoder.write_rgb(convert_yuv_to_rgb(frame.image), frame.time_s, 1)
            encoder.write_audio_until(frame.time_s + 0.04)
        encoder.finish()
        assert not audio.is_corrupt
    return output


def get_first_frame_time_s(path):
    """Return the time of the first video frame from the start of the container at `path`."""
    with open_video(path) as video:
        return next(iter(video)).time_s


def assert_bursts(path, expected_times_s, tolerance_s=SYNC_TOLERANCE_S):
    """Assert the times of the bursts relative to the first video frame."""
    times_s = np.array(find_bursts_s(path)) - get_first_frame_time_s(path)
    assert times_s.tolist() == pytest.approx(expected_times_s, abs=tolerance_s)


def shift_audio(source, output, compute_shift_s):
    """Remux `source` with `compute_shift_s(time_s)` added to each audio packet's timestamps."""
    with av.open(source) as reader, av.open(output, "w") as writer:
        streams = [writer.add_stream_from_template(stream) for stream in reader.streams]
        for packet in reader.demux():
            if not packet.size:
                continue
            if packet.stream.type == "audio":
                packet.pts += round(compute_shift_s(float(packet.pts * packet.time_base)) / packet.time_base)
                packet.dts = packet.pts
            packet.stream = streams[packet.stream_index]
            writer.mux(packet)
    return output


@pytest.mark.parametrize("output_name", OUTPUT_NAMES)
@pytest.mark.parametrize("codec", ["aac", "pcm_s16le", "alac"])
def test_audio_trimmed_from_the_start_is_not_stored(tmp_path, codec, output_name):
    source = create_video(tmp_path / "a.mov", [0.9, 2], "-c:a", codec)
    set_edit_lists(source, [(1.2, 3)])
    output = write_output(source, output_name)
    assert_bursts(output, [0.8])
    if output_name.endswith(".mp4"):
        assert len(find_bursts_s(output, ignore_edit_list=True)) == 1


@pytest.mark.parametrize("codec", ["aac", "pcm_s16le", "alac"])
def test_audio_trimmed_from_the_end_is_not_stored(tmp_path, codec):
    source = create_video(tmp_path / "a.mov", [0.5, 1.488], "-c:a", codec)
    set_edit_lists(source, [(0, 1.48)])
    assert len(find_bursts_s(write_output(source, "b.mov"), ignore_edit_list=True)) == 1


@pytest.mark.parametrize("output_name", OUTPUT_NAMES)
def test_audio_between_two_edits_is_not_stored_and_the_video_has_no_gap(tmp_path, output_name):
    source = create_video(tmp_path / "a.mp4", [0.5, 1.05, 3.2, 4], duration_s=5)
    set_edit_lists(source, [(0, 1.04), (3.6, 4.6)])
    output = write_output(source, output_name)
    assert_bursts(output, [0.5, 1.44])
    with open_video(output) as video:
        assert np.diff([frame.time_s for frame in video]).max() < 0.1


@pytest.mark.parametrize(
    ("source_name", "codec", "output_name"),
    [
        ("a.mp4", "aac", "b.mp4"),
        ("a.mp4", "libmp3lame", "b.mp4"),
        ("a.mov", "pcm_s16le", "b.mov"),
        ("a.mov", "alac", "b.mov"),
        ("a.mkv", "aac", "b.mp4"),
        ("a.mkv", "libopus", "b.webm"),
        ("a.mkv", "libvorbis", "b.webm"),
        ("a.ts", "ac3", "b.mp4"),
        ("a.ts", "mp2", "b.mkv"),
    ],
)
def test_untrimmed_audio_is_copied_in_sync(tmp_path, source_name, codec, output_name):
    source = create_video(tmp_path / source_name, [0, 2], "-c:a", codec)
    output = write_output(source, output_name)
    assert b"".join(read_audio_packets(output)) in b"".join(read_audio_packets(source))
    expected_s = find_bursts_s(source)[-1] - get_first_frame_time_s(source)
    assert find_bursts_s(output)[-1] - get_first_frame_time_s(output) == pytest.approx(expected_s, abs=0.008)


@pytest.mark.parametrize("output_name", OUTPUT_NAMES)
def test_mp2_in_a_transport_stream_is_preserved(tmp_path, output_name):
    assert_bursts(write_output(create_video(tmp_path / "a.ts", [0.5, 2]), output_name), [0.5, 2])


@pytest.mark.parametrize("output_name", OUTPUT_NAMES)
@pytest.mark.parametrize(
    ("codec", "second_options"), [("ac3", ("-ac", 6)), ("aac", ("-ac", 6)), ("aac", ("-ar", 32000))]
)
def test_audio_whose_parameters_change_is_preserved_with_constant_parameters(
    tmp_path, codec, second_options, output_name
):
    options = "-c:a", codec, "-ac", 2, "-mpegts_flags", "initial_discontinuity"
    first_path = create_video(tmp_path / "1.ts", [0.5], *options, duration_s=1.6)
    second_path = create_video(tmp_path / "2.ts", [0.5], *options, *second_options, duration_s=1.6)
    source = tmp_path / "a.ts"
    source.write_bytes(first_path.read_bytes() + second_path.read_bytes())
    output = write_output(source, output_name)
    with open_video(output) as video:
        times_s = [frame.time_s for frame in video]
    assert_bursts(output, [0.5, times_s[40] - times_s[0] + 0.5])
    with av.open(output) as container:
        assert len({(frame.layout.name, frame.sample_rate) for frame in container.decode(audio=0)}) == 1


@pytest.mark.parametrize("output_name", OUTPUT_NAMES)
@pytest.mark.parametrize(("source_name", "codec"), [("a.mkv", "aac"), ("a.mp4", "aac"), ("a.ts", "mp2")])
@pytest.mark.parametrize("shift_s", [0.06, 0.5])
def test_audio_after_a_gap_stays_in_sync(tmp_path, source_name, codec, shift_s, output_name):
    original_path = create_video(tmp_path / "original.mp4", [0.5, 2], "-c:a", codec)
    source = shift_audio(original_path, tmp_path / source_name, lambda time_s: shift_s if time_s > 1 else 0)
    assert_bursts(write_output(source, output_name), [0.5, 2 + shift_s])


def shift_transport_stream_audio(path, start_s, shift_s):
    """Add `shift_s` to the PES timestamps of MPEG audio from `start_s` on. ffmpeg refuses to write a step back."""
    file_bytes = bytearray(path.read_bytes())
    first_ticks = None
    offset = 0
    while (offset := file_bytes.find(b"\x00\x00\x01\xc0", offset + 1)) > 0:
        field = int.from_bytes(file_bytes[offset + 9 : offset + 14])
        ticks = (field >> 17 & 0x7FFF) << 15 | field >> 1 & 0x7FFF
        first_ticks = first_ticks or ticks
        if ticks - first_ticks >= start_s * 90000:
            ticks += round(shift_s * 90000)
            file_bytes[offset + 9 : offset + 14] = (0x2100010001 | ticks >> 15 << 17 | (ticks & 0x7FFF) << 1).to_bytes(
                5
            )
    path.write_bytes(file_bytes)


@pytest.mark.parametrize("output_name", OUTPUT_NAMES)
@pytest.mark.parametrize("shift_s", [-0.06, -0.4])
def test_audio_after_an_overlap_stays_in_sync(tmp_path, shift_s, output_name):
    source = create_video(tmp_path / "a.ts", [0.3, 2])
    shift_transport_stream_audio(source, 1, shift_s)
    assert_bursts(write_output(source, output_name), [0.3, 2 + shift_s])


def test_timestamp_jitter_is_not_a_gap(tmp_path):
    original_path = create_video(tmp_path / "original.mp4", [2])
    source = shift_audio(original_path, tmp_path / "a.mkv", lambda time_s: 0.015 if time_s % 0.1 > 0.08 else 0)
    assert read_audio_packets(write_output(source, "b.mp4")) == read_audio_packets(source)


def find_timestamped_bursts_s(path):
    """Return the start time of each burst by its frame's timestamp, and the seconds of audio that are stored."""
    with av.open(path) as container:
        frames = list(container.decode(audio=0))
    times_s = np.array([frame.time for frame in frames if np.abs(frame.to_ndarray().astype(float)).max() > 0.1])
    return times_s[np.diff(times_s, prepend=-1) > 0.2].tolist(), sum(frame.samples / frame.rate for frame in frames)


@pytest.mark.parametrize("output_name", ["b.mp4", "b.mkv", "b.webm"])
@pytest.mark.parametrize("gap_s", [600, 86400])
def test_long_gap_is_preserved_but_not_filled(tmp_path, gap_s, output_name):
    original_path = create_video(tmp_path / "original.mkv", [0.5, 2], "-c:a", "flac")
    output = write_output(
        shift_audio(original_path, tmp_path / "a.mkv", lambda time_s: gap_s if time_s > 1 else 0), output_name
    )
    times_s, stored_s = find_timestamped_bursts_s(output)
    assert times_s == pytest.approx([0.5, gap_s + 2], abs=0.03)
    assert stored_s < 5


@pytest.mark.parametrize("output_name", ["b.mp4", "clip.mp4"])
def test_long_audio_dropout_in_a_transport_stream_is_not_a_discontinuity(tmp_path, output_name):
    source = create_video(tmp_path / "a.ts", [0.5, 13], "-af", "aselect='not(between(t,1,12.5))'", duration_s=14)
    assert find_timestamped_bursts_s(write_output(source, output_name))[0] == pytest.approx([0.5, 13], abs=0.04)


def test_piped_input_is_trimmed(tmp_path):
    source = create_video(tmp_path / "a.mp4", [0.9, 2])
    set_edit_lists(source, [(1.2, 3)])
    run_facetrail("render", "-", "-o", tmp_path / "b.mp4", "--device", "cpu", input=source.read_bytes())
    assert len(find_bursts_s(tmp_path / "b.mp4", ignore_edit_list=True)) == 1


def test_corrupt_audio_is_reported_as_damage(tmp_path):
    source = create_video(tmp_path / "a.mp4", [0.5, 1, 2])
    source.write_bytes(source.read_bytes().replace(read_audio_packets(source)[49][:40], b"\xff" * 8 + bytes(32)))
    damage_messages, notice_messages = transcode_file(source, tmp_path / "b.mp4")
    assert (damage_messages, notice_messages) == (["corrupt audio packets were skipped"], [])
    assert find_bursts_s(tmp_path / "b.mp4")[-1] == pytest.approx(2, abs=SYNC_TOLERANCE_S)


@pytest.mark.parametrize(
    ("command", "output", "clip_path"), [("render", "b.mov", "b.mov"), ("crop", "b", "b/a.mov/face0.mp4")]
)
def test_track_without_a_decoder_is_omitted_with_a_notice(tmp_path, command, output, clip_path):
    source = tmp_path / "a.mov"
    streams = "-map", "0:v", "-map", "1:a", "-map", "1:a"
    run_ffmpeg(
        "-i", DEMO_VIDEO, *create_burst_input(0.2), *streams, "-t", 0.6, "-c:a:0", "alac", "-c:a:1", "aac", source
    )
    source.write_bytes(source.read_bytes().replace(b"alac", b"zzzz"))
    message = run_facetrail(command, "a.mov", "-o", output, cwd=tmp_path).stderr.decode()
    assert "a.mov: audio stream 1 is omitted" in message
    assert "damaged" not in message
    assert_bursts(tmp_path / clip_path, [0.2])
