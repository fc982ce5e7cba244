"""Synthetic images, small clips encoded with PyAV, and a reference conversion from YUV to RGB."""

from fractions import Fraction

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace

FRAME_RATE_HZ = 25
AUDIO_RATE_HZ = 8000
QUADRANT_COLORS = np.array([[[200, 40, 40], [40, 200, 40]], [[40, 40, 200], [220, 220, 60]]], np.uint8)
FASTSTART_OPTIONS = {"movflags": "faststart"}  # muxer options that put an MP4's index before its media data


def create_flat_image(color):
    """Return a uint8 [48, 64, 3] image of one RGB `color` or gray level."""
    return np.full((48, 64, 3), color, np.uint8)


def create_quadrant_image(width=64, height=48):
    """Return uint8 [H, W, 3] with a different color in each quadrant, which reveals every rotation and flip."""
    return QUADRANT_COLORS.repeat(height // 2, axis=0).repeat(width // 2, axis=1)


def create_noise_images(image_count, width=64, height=48):
    """Return random uint8 [H, W, 3] images. They compress poorly, so that packets make up most of a file."""
    return list(np.random.default_rng(0).integers(0, 256, (image_count, height, width, 3), np.uint8))


def write_clip(
    path,
    images,
    *,
    codec="libx264",
    pix_fmt="yuv420p",
    times_ms=None,
    display_rotation=None,
    pixel_aspect=None,
    matrix=None,
    full_range=False,
    transfer=None,
    audio_duration_s=0,
    muxer_options=None,
    codec_options=None,
):
    """Encode `images` (uint8 [H, W, 3] RGB) to `path`, and return `path`.

    `times_ms` are the frames' timestamps, by default at FRAME_RATE_HZ. `display_rotation` is (degrees counterclockwise,
    is_flipped) for the display matrix. `matrix` and `transfer` are H.273 codes. `audio_duration_s` adds a silent audio
    stream.
    """
    color_range = ColorRange.JPEG if full_range else ColorRange.MPEG
    with av.open(str(path), "w", options=muxer_options) as container:
        stream = container.add_stream(codec, FRAME_RATE_HZ, codec_options, pix_fmt=pix_fmt)
        context = stream.codec_context
        context.height, context.width = images[0].shape[:2]
        context.time_base = Fraction(1, 1000 if times_ms else FRAME_RATE_HZ)
        context.color_range = color_range
        if matrix:  # BT.709 and BT.2020 each have one code for both the matrix and the primaries
            context.colorspace = context.color_primaries = matrix
        if transfer:
            context.color_trc = transfer
        if pixel_aspect:
            context.sample_aspect_ratio = pixel_aspect
        if display_rotation:
            stream.set_display_rotation(display_rotation[0], hflip=display_rotation[1])
        if audio_duration_s:
            add_silent_audio(container, audio_duration_s)
        for frame_index, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format="rgb24").reformat(
                format=pix_fmt,
                dst_colorspace=matrix or Colorspace.ITU601,
                dst_color_range=color_range,
            )
            frame.pts = times_ms[frame_index] if times_ms else frame_index
            frame.time_base = context.time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def add_silent_audio(container, duration_s):
    """Add a mono AAC stream with `duration_s` of silence to the output `container`."""
    stream = container.add_stream("aac", AUDIO_RATE_HZ, layout="mono")
    frame = av.AudioFrame.from_ndarray(np.zeros((1, int(duration_s * AUDIO_RATE_HZ)), np.float32), "fltp", "mono")
    frame.sample_rate = AUDIO_RATE_HZ
    frame.pts = 0
    container.mux(stream.encode(frame) + stream.encode())


def read_packet_spans(path):
    """Return the (offset, size) in bytes of each video packet in `path`."""
    with av.open(str(path)) as container:
        return [(packet.pos, packet.size) for packet in container.demux(video=0) if packet.size]


def convert_to_float_rgb(image):
    """Return the YUV `image` as unclipped float RGB [H, W, 3], with nearest-neighbor chroma upsampling."""
    luma, *chroma = image.planes
    height, width = luma.shape
    u, v = (plane.repeat(2, axis=0).repeat(2, axis=1)[:height, :width] for plane in chroma)
    return np.dstack([luma, u, v, np.ones_like(luma)]) @ image.yuv_to_rgb.T
