"""Transport streams with chosen start times, and their concatenation."""

from support.clips import create_noise_images, write_clip
from support.commands import run_ffmpeg


def write_concatenation(path, *chunks):
    """Write the concatenation of the byte strings `chunks` to `path`, and return `path`."""
    path.write_bytes(b"".join(chunks))
    return path


def create_transport_stream(directory, offset_s):
    """Return the bytes of a 10-frame transport stream that starts at `offset_s`. `directory` is scratch space."""
    clip = write_clip(directory / "clip.mp4", create_noise_images(10), audio_duration_s=0.4)
    return run_ffmpeg("-i", clip, "-c", "copy", "-output_ts_offset", offset_s, "-f", "mpegts", "-")
