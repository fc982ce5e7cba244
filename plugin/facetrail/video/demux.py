"""Reads a container's packets, and detects truncation and corrupt byte ranges."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Protocol

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from facetrail.video.container import get_frame_period_s, get_header_duration_s
from facetrail.video.corrupt_ranges import CorruptRangeDetector, FramingMonitor
from facetrail.video.framing import TransportStreamFraming
from facetrail.video.timestamps import TimestampCorrector

# A file is truncated if it is shorter than its header states by more than both tolerances.
DURATION_TOLERANCE_FRAMES = 2  # some muxers omit the last packet's duration
DURATION_TOLERANCE_S = 0.15  # muxers round the duration
MAX_REORDERED_FRAMES = 17  # the number of last packets among which the highest presentation timestamp is searched
# The size of the test allocation: more than a decoder allocates at once, and frees when it fails.
MEMORY_PROBE_BYTES_PER_PIXEL = 64


class AudioSink(Protocol):
    """Receives a file's audio packets while its video is read, since a pipe can be read only once."""

    def add_streams(self, container: InputContainer | None, time_base: Fraction | None, period_s: float) -> None:
        """Prepare for the streams of `container`, whose video has `time_base` and a frame period of `period_s`.

        `container` and `time_base` are None for images.
        """

    def write_audio(self, packet: av.Packet) -> None:
        """Consume `packet`. This is called on the decoding thread. Each stream ends with an empty packet."""


def check_free_memory(stream: VideoStream, error: Exception | None = None) -> None:
    """Raise MemoryError if `error` is one, or if a test allocation in proportion to the frame size of `stream` fails.

    Decoders report a failed allocation as invalid data, so this precedes every report of corruption.
    """
    if isinstance(error, MemoryError):
        raise error
    context = stream.codec_context
    np.empty(MEMORY_PROBE_BYTES_PER_PIXEL * context.width * context.height, np.uint8)


class Demuxer:
    """Yields the packets of `stream` with corrected timestamps, and passes the audio packets to `audio_sink`.

    `on_progress` is called for each packet at a new maximum byte offset, so a demuxer in an endless loop does not call
    it. Corrupt byte ranges are detected only with a `monitor` of the file that `container` reads.
    """

    def __init__(
        self,
        container: InputContainer,
        stream: VideoStream,
        on_progress: Callable[[], None],
        audio_sink: AudioSink | None,
        monitor: FramingMonitor | None,
    ) -> None:
        self._container = container
        self._stream = stream
        self._on_progress = on_progress
        self._audio_sink = audio_sink
        self._range_detector = CorruptRangeDetector(container, stream, monitor) if monitor else None
        self._period_s = get_frame_period_s(stream)
        self._recent_pts = deque([-math.inf], MAX_REORDERED_FRAMES)
        self._truncation_message: str | None = None
        if audio_sink:
            time_base = None
            if stream.time_base:
                time_base = Fraction(stream.time_base.numerator, stream.time_base.denominator)
            audio_sink.add_streams(container, time_base, self._period_s)

    @property
    def max_recent_pts(self) -> float:
        """The highest presentation timestamp among the last video packets, or minus infinity if there is none."""
        return max(self._recent_pts)

    @property
    def has_shifted_timestamps(self) -> bool:
        """Whether a corrupt byte range has made later timestamps differ from those after a seek."""
        return self._range_detector is not None and self._range_detector.has_shifted_timestamps

    def describe_corruption(self) -> list[str]:
        """Return a message for a truncation and one for the first corrupt byte range, if they were detected."""
        messages = []
        if self._truncation_message:
            messages.append(self._truncation_message)
        if self._range_detector and self._range_detector.corrupt_offset is not None:
            messages.append(f"data is missing or invalid from byte {self._range_detector.corrupt_offset}")
        return messages

    def seek(self, time_s: float) -> None:
        """Seek to the keyframe before `time_s` from the container's start. Some formats seek to a later one.

        Raises av.FFmpegError if seeking fails.
        """
        self._container.seek((self._container.start_time or 0) + int(time_s * av.time_base))
        if self._range_detector:
            self._range_detector.record_seek()

    def iter_packets(self) -> Iterator[av.Packet | None]:
        """Yield the video stream's packets from the current position, and then None, which flushes a decoder.

        Audio packets go to `audio_sink`. A read error ends the iteration, and is recorded for `describe_corruption`, as
        are truncation and corrupt byte ranges. Raises MemoryError.
        """
        end_s = 0.0
        max_offset = 0
        corrector = TimestampCorrector(self._container.format.name)
        # These three are keyed by stream index. PyAV's properties are slow, and this loop is the entire cost of
        # skipping to a late start, so they are cached.
        time_bases_s: dict[int, float] = {}
        stream_types: dict[int, str | None] = {}
        byte_ranges: dict[int, tuple[int, int]] = {}  # the offsets of a video stream's first and last packets
        video_stream_index = self._stream.index
        try:
            # All streams are read, because the header's duration is that of the longest one.
            for packet in self._container.demux():
                stream_index = packet.stream_index
                if stream_index not in time_bases_s:
                    time_bases_s[stream_index] = float(packet.time_base or 0)
                    stream_types[stream_index] = packet.stream.type if packet.stream else None
                offset = packet.pos
                if self._range_detector:
                    self._range_detector.check_packet(packet, offset)
                corrector.correct_packet(packet, time_bases_s[stream_index])
                pts = packet.pts
                timestamp = packet.dts if pts is None else pts
                if timestamp is not None:
                    end_s = max(end_s, (timestamp + (packet.duration or 0)) * time_bases_s[stream_index])
                if offset is not None and offset > max_offset:
                    max_offset = offset
                    self._on_progress()
                if offset is not None and stream_types[stream_index] == "video":
                    first_offset, _ = byte_ranges.get(stream_index, (offset, 0))
                    byte_ranges[stream_index] = first_offset, offset
                if self._audio_sink and stream_types[stream_index] == "audio":
                    self._audio_sink.write_audio(packet)
                elif stream_index == video_stream_index and packet.size:
                    if pts is not None and not packet.is_discard:
                        self._recent_pts.append(pts)
                    yield packet
            if self._range_detector:
                self._range_detector.check_end_of_file()
        except (av.FFmpegError, OSError) as error:
            check_free_memory(self._stream, error)
            self._truncation_message = f"reading stopped at {end_s:.2f} s ({error.strerror})"
        else:
            self._detect_truncation(end_s, max_offset, byte_ranges)
        yield None

    def _detect_truncation(self, end_s: float, last_offset: int, byte_ranges: dict[int, tuple[int, int]]) -> None:
        """Set `_truncation_message` if the file is truncated, or if a concatenated video stream was not read.

        `end_s` is the end time of the packets, and `last_offset` their highest byte offset. `byte_ranges` maps the
        index of each video stream to the byte offsets of its first and last packets.
        """
        duration_s = get_header_duration_s(self._container, self._stream)
        tolerance_s = max(DURATION_TOLERANCE_S, DURATION_TOLERANCE_FRAMES * self._period_s)
        if duration_s and end_s < duration_s - tolerance_s:
            self._truncation_message = f"cut short at {end_s:.2f} s of {duration_s:.2f} s"
        elif self._has_partial_transport_packet(last_offset):
            self._truncation_message = "cut short inside a packet"
        elif self._has_concatenated_stream(byte_ranges):
            self._truncation_message = "recordings with different stream ids were joined, and only one was read"

    def _has_concatenated_stream(self, byte_ranges: dict[int, tuple[int, int]]) -> bool:
        """Return whether a transport stream has a video stream whose byte range is disjoint from the decoded one's.

        Simultaneous streams are interleaved, so a disjoint one is a continuation of the same video.
        """
        first_offset, last_offset = byte_ranges.get(self._stream.index, (0, 0))
        has_disjoint_range = any(
            end_offset < first_offset or start_offset > last_offset for start_offset, end_offset in byte_ranges.values()
        )
        return has_disjoint_range and self._container.format.name == "mpegts"

    def _has_partial_transport_packet(self, last_offset: int) -> bool:
        """Return whether a transport stream's size after `last_offset` is not a multiple of any packet size."""
        if self._container.format.name != "mpegts":
            return False
        remaining_bytes = (self._container.size or 0) - last_offset  # a pipe has no size
        return remaining_bytes > 0 and all(
            remaining_bytes % packet_bytes for packet_bytes in TransportStreamFraming.PACKET_SIZES_BYTES
        )
