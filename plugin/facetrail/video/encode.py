"""Encodes new frames with a source's timestamps and audio."""

import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import InputContainer
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from facetrail.core.output import STDIO_PATH
from facetrail.core.types import YuvImage
from facetrail.video import yuv
from facetrail.video.audio_copy import find_copyable_streams
from facetrail.video.audio_decode import SampleDecoder, describe_undecodable_streams, list_decodable_streams
from facetrail.video.audio_encode import AudioEncoder


class EncoderPreset(NamedTuple):
    """The muxer and the codecs for one kind of output file, by FFmpeg's names."""

    format_name: str
    video_codec: str
    video_options: dict[str, str]
    audio_codec: str  # for audio that cannot be copied


H264_OPTIONS = {"crf": "18", "preset": "veryfast"}
VP9_OPTIONS = {"crf": "24", "b": "0", "deadline": "realtime", "cpu-used": "6"}
# By the output's suffix.
ENCODER_PRESETS = {
    ".mp4": EncoderPreset("mp4", "libx264", H264_OPTIONS, "aac"),
    ".mov": EncoderPreset("mov", "libx264", H264_OPTIONS, "aac"),
    ".mkv": EncoderPreset("matroska", "libx264", H264_OPTIONS, "aac"),
    ".webm": EncoderPreset("webm", "libvpx-vp9", VP9_OPTIONS, "libopus"),
    ".nut": EncoderPreset("nut", "rawvideo", {}, "pcm_s16le"),
}
EDIT_LIST_FORMATS = "mp4", "mov"
DEFAULT_TIME_BASE = Fraction(1, 90000)  # for a source that has none
CORRUPT_AUDIO_MESSAGE = "corrupt audio packets were skipped"
BT709_CODE = 1  # the H.273 code of BT.709's matrix, primaries and transfer function
BT601_MATRIX_CODE = 6  # the H.273 code of BT.601's matrix


def _identify_colorspace(image: YuvImage) -> Colorspace | None:
    """Return ITU601 or ITU709 if `image` has the limited-range YUV matrix of that standard, and otherwise None."""
    for colorspace, luma_weights in ((Colorspace.ITU601, yuv.BT601), (Colorspace.ITU709, yuv.BT709)):
        if np.array_equal(image.yuv_to_rgb, yuv.get_yuv_to_rgb_matrix(luma_weights, is_full_range=False)):
            return colorspace
    return None


def _pad_to_even_size(image: np.ndarray) -> np.ndarray:
    """Return `image` [H, W, ...] with its last row or column repeated if that side is odd, as 4:2:0 needs."""
    height, width = image.shape[:2]
    if height % 2 == 0 and width % 2 == 0:
        return image
    return np.pad(image, [(0, height % 2), (0, width % 2), *[(0, 0)] * (image.ndim - 2)], "edge")


class _DeferredErrorFile:
    """Wraps `file`, and stores its first OSError until `raise_deferred_error`. Later writes and seeks do nothing.

    PyAV prints a traceback for an exception that is raised inside a callback from FFmpeg.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._error: OSError | None = None
        self.seekable = file.seekable
        self.tell = file.tell

    def write(self, data: bytes) -> int:
        """Write `data`, and return the number of bytes written, or `len(data)` after an OSError."""
        return self._call_deferring_error(self._file.write, data) or len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Seek to `offset` relative to `whence`, and return the new position, or 0 after an OSError."""
        return self._call_deferring_error(self._file.seek, offset, whence) or 0

    def _call_deferring_error(self, method: Callable[..., int], *arguments: object) -> int | None:
        """Return `method(*arguments)`, or None if it or an earlier call raised an OSError."""
        if self._error is not None:
            return None
        try:
            return method(*arguments)
        except OSError as error:
            self._error = error
            return None

    def raise_deferred_error(self) -> None:
        """Raise the stored OSError, if there is one."""
        if self._error is not None:
            raise self._error


class VideoEncoder:
    """Encodes a video to `file` in the format for `suffix`, and is the AudioSink of the input `source`.

    After `add_streams`, write the frames in order, and then call `finish`. Afterwards `is_audio_corrupt` is whether
    audio was lost, and `notices` has a message for each stream that was omitted.
    """

    def __init__(self, file: BinaryIO, suffix: str, source: Path = STDIO_PATH) -> None:
        self._preset = ENCODER_PRESETS[suffix]
        self._source_path = source
        self._file = _DeferredErrorFile(file)
        self._output = av.open(self._file, "w", self._preset.format_name)
        # `add_streams` sets these four.
        self._video_stream: Any = None
        self._source_start_s = Fraction(0)
        self._time_base = DEFAULT_TIME_BASE
        self._period_s = 0.0
        # These two are keyed by the source's stream index.
        self._copied_streams: dict[int, AudioStream] = {}
        self._transcoders: dict[int, tuple[SampleDecoder, AudioEncoder]] = {}
        self._audio_packets: deque[av.Packet] = deque()
        self._last_pts: int | None = None
        # The first frame determines the matrix. NUT cannot store one, and ffmpeg reads an untagged stream as BT.601.
        self._colorspace: Colorspace | None = Colorspace.ITU601 if self._preset.format_name == "nut" else None
        self._reformatter = VideoReformatter()
        self.is_audio_corrupt = False
        self.notices: list[str] = []

    def add_streams(self, container: InputContainer | None, time_base: Fraction | None, period_s: float) -> None:
        """Add a video stream with `time_base` and the frame period `period_s`, and the audio streams of `container`."""
        self._time_base = time_base or DEFAULT_TIME_BASE
        self._period_s = period_s
        frame_rate = Fraction(1 / period_s).limit_denominator(1001)
        self._video_stream = self._output.add_stream(
            self._preset.video_codec, frame_rate, self._preset.video_options, time_base=self._time_base
        )
        self._video_stream.codec_context.thread_type = "FRAME"  # encodes while the caller produces the next frames
        if container is not None:
            self._source_start_s = Fraction(container.start_time or 0, av.time_base)
            self._add_audio_streams(container)

    def _add_audio_streams(self, container: InputContainer) -> None:
        """Add an output stream for each decodable audio stream of `container`: copied if possible, else transcoded.

        Sets `notices` to one message for each stream that has no decoder.
        """
        self.notices = describe_undecodable_streams(container)
        copyable_indices = find_copyable_streams(self._source_path, container, self._preset.format_name)
        for stream in list_decodable_streams(container):
            if stream.index in copyable_indices:
                self._copied_streams[stream.index] = self._add_copied_stream(stream)
            else:
                layout = {1: "mono", 6: "5.1"}.get(stream.codec_context.channels, "stereo")
                encoder = AudioEncoder(self._output, self._preset.audio_codec, layout)
                self._transcoders[stream.index] = SampleDecoder(container, stream, layout), encoder

    def _add_copied_stream(self, template: AudioStream) -> AudioStream:
        """Add and return an output stream with the codec parameters of the input stream `template`."""
        stream: Any = self._output.add_stream_from_template(template, opaque=True)
        # Players skip a declared priming, which `_copy_packet` has already dropped. Opus has it in its own header.
        if self._preset.format_name not in EDIT_LIST_FORMATS and stream.codec_context.codec.canonical_name != "opus":
            stream.codec_context.initial_padding = 0
        return stream

    def write_audio(self, packet: av.Packet) -> None:
        """Copy or transcode the source's audio `packet`. The result is queued until the next video frame."""
        if not packet.size:  # `finish` drains the decoders, also where the input ends with an error
            return
        if packet.stream_index in self._copied_streams:
            self._copy_packet(packet)
        elif packet.stream_index in self._transcoders:
            self._transcode_packet(packet.stream_index, packet)

    def _copy_packet(self, packet: av.Packet) -> None:
        """Queue `packet` for its copied stream, with timestamps relative to the source's start.

        `packet` is modified in place. It is dropped if it has no `dts`, or if its `pts` becomes negative and the output
        format has no edit lists.
        """
        if packet.dts is None:
            return
        shift_ticks = round(self._source_start_s / (packet.time_base or 1))
        packet.dts -= shift_ticks
        if packet.pts is not None:
            packet.pts -= shift_ticks
        # Only an edit list can hide a copied stream's priming. Other formats would delay the video by it.
        if self._preset.format_name in EDIT_LIST_FORMATS or (packet.pts or 0) >= 0:
            packet.stream = self._copied_streams[packet.stream_index]
            self._audio_packets.append(packet)

    def _transcode_packet(self, stream_index: int, packet: av.Packet | None) -> None:
        """Decode and re-encode `packet`, and queue the result. None flushes the stream's decoder and encoder."""
        decoder, encoder = self._transcoders[stream_index]
        for block in decoder.decode(packet):
            self._audio_packets += encoder.encode(block)
        if packet is None:
            self._audio_packets += encoder.flush()
            self.is_audio_corrupt |= decoder.is_corrupt

    def can_write_planes(self, image: YuvImage) -> bool:
        """Return whether `write_planes` can store `image`: opaque, in sRGB primaries, and in the stream's matrix."""
        colorspace = _identify_colorspace(image)
        is_opaque_srgb = image.alpha is None and image.srgb_transform is None
        return is_opaque_srgb and colorspace is not None and self._colorspace in (None, colorspace)

    def write_planes(self, image: YuvImage, time_s: float, pixel_aspect: float) -> None:
        """Encode `image` at `time_s` without conversion. `can_write_planes(image)` must be true.

        A round trip through RGB would clip highlights and blur chroma. Sets the stream's colorspace. Only the first
        frame's `pixel_aspect` is used. Raises OSError if writing failed.
        """
        self._colorspace = _identify_colorspace(image)
        luma, *chroma_planes = image.planes
        luma = _pad_to_even_size(luma)
        samples = np.concatenate([plane.ravel() for plane in (luma, *chroma_planes)]).reshape(-1, luma.shape[1])
        self._encode_frame(av.VideoFrame.from_numpy_buffer(samples, format="yuv420p"), time_s, pixel_aspect)

    def write_rgb(self, rgb: np.ndarray, time_s: float, pixel_aspect: float) -> None:
        """Encode `rgb` (uint8 [H, W, 3]) as the frame at `time_s`. Only the first frame's `pixel_aspect` is used.

        The stream's colorspace becomes BT.709 unless it is set already. Raises OSError if writing failed.
        """
        self._colorspace = self._colorspace or Colorspace.ITU709
        frame = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(_pad_to_even_size(rgb)), format="rgb24")
        frame = self._reformatter.reformat(
            frame, format="yuv420p", dst_colorspace=self._colorspace, dst_color_range="MPEG"
        )
        self._encode_frame(frame, time_s, pixel_aspect)

    def _encode_frame(self, frame: av.VideoFrame, time_s: float, pixel_aspect: float) -> None:
        """Encode and mux the 4:2:0 `frame` at `time_s`, and mux the queued audio. Raises OSError if writing failed.

        The first frame configures the codec with `pixel_aspect`. A timestamp that does not increase is replaced by the
        previous one plus a frame period.
        """
        pts = round(time_s / self._time_base)
        period_ticks = max(1, round(self._period_s / self._time_base))
        if self._last_pts is None:
            self._configure_codec(frame, pixel_aspect)
        elif pts <= self._last_pts:  # every muxer requires strictly increasing timestamps
            pts = self._last_pts + period_ticks
        frame.pts = pts
        frame.time_base = self._time_base
        frame.duration = period_ticks
        self._last_pts = pts
        self._output.mux(self._video_stream.encode(frame))
        self._mux_audio_packets()
        self._file.raise_deferred_error()

    def _configure_codec(self, first_frame: av.VideoFrame, pixel_aspect: float) -> None:
        """Set the video codec's size, pixel format, pixel aspect and color tags, before it is opened."""
        context = self._video_stream.codec_context
        context.height = first_frame.height
        context.width = first_frame.width
        context.pix_fmt = "yuv420p"
        context.sample_aspect_ratio = Fraction(pixel_aspect).limit_denominator(1000)
        context.colorspace = BT709_CODE if self._colorspace == Colorspace.ITU709 else BT601_MATRIX_CODE
        context.color_primaries = BT709_CODE
        context.color_trc = BT709_CODE
        context.color_range = ColorRange.MPEG

    def finish(self) -> None:
        """Flush all encoders and complete the file. Raises OSError if writing failed."""
        for stream_index in self._transcoders:
            self._transcode_packet(stream_index, None)
        self._output.mux(self._video_stream.encode())
        self._mux_audio_packets()
        self._output.close()
        self._file.raise_deferred_error()

    def close(self) -> None:
        """Close the muxer, whether or not `finish` was called, and ignore its errors."""
        with suppress(av.FFmpegError, OSError):  # it would mask the error that prevented `finish`
            self._output.close()

    def _mux_audio_packets(self) -> None:
        """Mux the queued audio packets. One that the muxer rejects is dropped, and marks the audio as corrupt."""
        while self._audio_packets:
            try:
                self._output.mux(self._audio_packets.popleft())
            except av.ArgumentError:  # its timestamp is before the previous packet's
                self.is_audio_corrupt = True
