"""Media files with tone bursts at known times, and measurements of where the bursts are."""

import struct

import av
import numpy as np

ANALYSIS_RATE_HZ = 8000
VIDEO_INPUT = "-f", "lavfi", "-i", "testsrc=size=64x48:rate=25"


def create_burst_input(*start_times_s, sample_rate_hz=48000):
    """Return ffmpeg's arguments for an input that is silent except for a tone of 0.1 s at each of `start_times_s`."""
    envelope = "+".join(f"between(t,{start_s},{start_s + 0.1})" for start_s in start_times_s)
    return "-f", "lavfi", "-i", f"aevalsrc='0.7*sin(2*PI*1000*t)*({envelope})':s={sample_rate_hz}"


def find_bursts_s(path, ignore_edit_list=False):
    """Return the start time of each burst for a player that plays the samples end to end from the first timestamp."""
    with av.open(path, options={"ignore_editlist": "1"} if ignore_edit_list else {}) as container:
        frames = list(container.decode(audio=0))
        offset_s = frames[0].time - container.start_time / av.time_base
    resampler = av.AudioResampler("flt", "mono", ANALYSIS_RATE_HZ)
    samples = np.hstack([output.to_ndarray()[0] for frame in frames for output in resampler.resample(frame)])
    loud_times_s = np.flatnonzero(np.abs(samples) > 0.05) / ANALYSIS_RATE_HZ
    return (offset_s + loud_times_s[np.diff(loud_times_s, prepend=-1) > 0.05]).tolist()


def read_audio_packets(path):
    """Return the bytes of each packet of the first audio stream in `path`."""
    with av.open(path) as container:
        return [bytes(packet) for packet in container.demux(audio=0) if packet.size]


def set_edit_lists(path, edits_s):
    """Make each track of an MP4 or MOV, whose index comes last, play the (start, end) intervals in `edits_s`."""
    file_bytes = bytearray(path.read_bytes())
    movie_offset = file_bytes.rindex(b"moov") - 4
    [movie_timescale] = struct.unpack_from(">I", file_bytes, file_bytes.index(b"mvhd", movie_offset) + 16)
    total_ticks = round(sum(end_s - start_s for start_s, end_s in edits_s) * movie_timescale)
    struct.pack_into(">I", file_bytes, file_bytes.index(b"mvhd", movie_offset) + 20, total_ticks)
    track_offset = movie_offset
    while (track_offset := file_bytes.find(b"trak", track_offset + 8) - 4) > 0:
        struct.pack_into(">I", file_bytes, file_bytes.index(b"tkhd", track_offset) + 24, total_ticks)
        [timescale] = struct.unpack_from(">I", file_bytes, file_bytes.index(b"mdhd", track_offset) + 16)
        list_offset = file_bytes.index(b"elst", track_offset) - 4
        old_size, priming_ticks = struct.unpack_from(">I16xi", file_bytes, list_offset)
        box = struct.pack(">I4sII", 16 + 12 * len(edits_s), b"elst", 0, len(edits_s))
        for start_s, end_s in edits_s:
            media_ticks = priming_ticks + round(start_s * timescale)
            box += struct.pack(">IiI", round((end_s - start_s) * movie_timescale), media_ticks, 1 << 16)
        file_bytes[list_offset : list_offset + old_size] = box
        for parent_offset in (movie_offset, track_offset, list_offset - 8):
            [parent_size] = struct.unpack_from(">I", file_bytes, parent_offset)
            struct.pack_into(">I", file_bytes, parent_offset, parent_size + len(box) - old_size)
    path.write_bytes(file_bytes)
