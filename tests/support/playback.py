"""Decodes the frames and the audio of a written video, independently of facetrail's reader."""

import av
import numpy as np

from support.commands import run_ffmpeg

# The times of 12 frames with a late start and a variable frame rate.
TIMES_MS = [200 + 40 * frame_index + 17 * (frame_index % 3) for frame_index in range(12)]


def decode_rgb_frames(path):
    """Return the frames' times in seconds from the file's start, and the frames as uint8 [H, W, 3] RGB."""
    with av.open(path) as container:
        frames = list(container.decode(video=0))
        start_s = (container.start_time or 0) / av.time_base
    return [frame.time - start_s for frame in frames], [frame.to_ndarray(format="rgb24") for frame in frames]


def find_beep_time_s(path):
    """Return the time in seconds of the first loud audio sample."""
    pcm_bytes = run_ffmpeg("-i", path, "-af", "aresample=8000:async=1:first_pts=0", "-ac", 1, "-f", "s16le", "-")
    return np.argmax(np.abs(np.frombuffer(pcm_bytes, np.int16)) > 1000) / 8000
