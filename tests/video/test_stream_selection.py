"""The main video stream is selected from a container with several streams."""

import av
import pytest
from av.stream import Disposition

from support.clips import (
    FRAME_RATE_HZ,
    add_silent_audio,
    create_quadrant_image,
)
from support.decoding import assert_input_rejected, read_all_frames


@pytest.mark.parametrize(
    ("filename", "widths_and_dispositions", "expected_width"),
    [
        ("a.ts", [(32, 0), (64, 0)], 64),
        ("a.mkv", [(64, 0), (32, Disposition.default)], 32),
        ("a.mp4", [(128, Disposition.attached_pic), (64, 0)], 64),
    ],
)
def test_main_stream_is_selected(tmp_path, filename, widths_and_dispositions, expected_width):
    with av.open(str(tmp_path / filename), "w") as container:
        for width, disposition in widths_and_dispositions:
            codec, pix_fmt = ("png", "rgb24") if disposition == Disposition.attached_pic else ("libx264", "yuv420p")
            container.add_stream(
                codec, FRAME_RATE_HZ, width=width, height=48, pix_fmt=pix_fmt
            ).disposition = disposition
        for stream in container.streams.video:
            for _ in range(1 if stream.codec_context.codec.name == "png" else 3):
                container.mux(
                    stream.encode(
                        av.VideoFrame.from_ndarray(create_quadrant_image(stream.codec_context.width), format="rgb24")
                    )
                )
            container.mux(stream.encode())
    video, frames = read_all_frames(tmp_path / filename)
    assert (video.info.width, len(frames), video.damage) == (expected_width, 3, None)


def test_stream_of_a_few_large_images_is_not_selected(tmp_path):
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        streams = [container.add_stream("libx264", FRAME_RATE_HZ, width=width, height=48) for width in (64, 128)]
        for stream in streams:
            stream.disposition = Disposition.default
        for stream, frame_count in zip(streams, (20, 2), strict=True):
            for _ in range(frame_count):
                container.mux(
                    stream.encode(
                        av.VideoFrame.from_ndarray(create_quadrant_image(stream.codec_context.width), format="rgb24")
                    )
                )
            container.mux(stream.encode())
    assert len(read_all_frames(tmp_path / "a.mp4")[1]) == 20


def test_cover_art_is_not_a_video_stream(tmp_path):
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        cover_stream = container.add_stream("png", width=64, height=48, pix_fmt="rgb24")
        cover_stream.disposition = Disposition.attached_pic
        add_silent_audio(container, 1)
        container.mux(
            cover_stream.encode(av.VideoFrame.from_ndarray(create_quadrant_image(), format="rgb24"))
            + cover_stream.encode()
        )
    assert_input_rejected(tmp_path / "a.mp4", "no video stream")
