"""Decides which audio streams can be stream-copied to an output, and which must be re-encoded."""

from pathlib import Path

import av
from av.audio.stream import AudioStream
from av.container import InputContainer
from av.stream import Discard

from facetrail.core.output import STDIO_PATH
from facetrail.video.audio_decode import AudioFrameDecoder, get_frame_parameters, has_edit_lists, list_decodable_streams
from facetrail.video.container import get_format_name, open_stream

# By output format. A format allows more codecs than its players support, so only these are copied.
COPYABLE_CODECS = {"mp4": {"aac", "mp3", "ac3", "eac3", "alac"}, "webm": {"opus", "vorbis"}}
COPYABLE_CODECS["mov"] = COPYABLE_CODECS["mp4"] | {"pcm_s16le", "pcm_s16be", "pcm_s24le", "pcm_s24be"}
COPYABLE_CODECS["matroska"] = (
    COPYABLE_CODECS["mp4"] | COPYABLE_CODECS["webm"] | {"flac", "mp2", "pcm_s16le", "pcm_s24le"}
)
COPYABLE_CODECS["nut"] = COPYABLE_CODECS["matroska"]
# Input formats that declare a stream's parameters once and discard no packets, so that a pipe can be copied unscanned.
FIXED_PARAMETER_FORMATS = {"matroska", "nut", "avi", "ogg"}
LOSSLESS_CODECS = "pcm_", "alac", "flac"  # prefixes; these have no priming
# Limits the discarded samples at the start that count as encoder priming. It is LAME's delay, which exceeds that of
# FFmpeg's encoders.
MAX_PRIMING_SAMPLES = 1105
LONG_PRIMING_SAMPLES = 2048, 2112, 2624  # also priming: the AAC delays of Fraunhofer's, Apple's and Nero's encoders
MAX_PADDING_PACKETS = 2  # limits the packets that a lossy encoder appends, and an untrimmed file's edit list excludes


def find_copyable_streams(source: Path, container: InputContainer, output_format: str) -> set[int]:
    """Return the indices of the audio streams in `container`, opened from `source`, that `output_format` can copy.

    A stream copy is invalid if an edit list discards audio, timestamps have a gap or overlap, or parameters change.
    The output's header is written first, so a regular file's audio is decoded once beforehand to detect these.
    """
    stream_indices = {
        stream.index
        for stream in list_decodable_streams(container)
        if stream.codec_context.codec.canonical_name in COPYABLE_CODECS[output_format]
    }
    if not stream_indices:
        return stream_indices
    if source != STDIO_PATH and source.is_file():
        return _scan_streams(source, stream_indices)
    if get_format_name(container) in FIXED_PARAMETER_FORMATS:
        return stream_indices
    return set()


def _scan_streams(source: Path, stream_indices: set[int]) -> set[int]:
    """Decode the audio streams of `source` that have `stream_indices`, and return the indices of the copyable ones.

    Those have continuous timestamps and constant parameters, and no edit list trims them. After a read error, the
    result is empty.
    """
    with open_stream(source) as (container, _):
        scans = {
            stream.index: _StreamScan(stream) for stream in container.streams.audio if stream.index in stream_indices
        }
        for stream in container.streams:
            if stream.index not in scans:
                stream.discard = Discard.all
        try:
            for packet in container.demux():
                if packet.size and packet.stream_index in scans:
                    scans[packet.stream_index].add_packet(packet)
                    if not any(scan.is_uniform for scan in scans.values()):
                        return set()
        except av.FFmpegError, OSError:  # the main pass gets the same error, and reports it
            return set()
        for scan in scans.values():
            scan.add_packet(None)
        return {
            stream_index
            for stream_index, scan in scans.items()
            if scan.is_uniform and not (has_edit_lists(container) and scan.is_trimmed())
        }


class _StreamScan:
    """Decodes one audio stream to determine whether it `is_uniform` and whether an edit list trims it."""

    def __init__(self, stream: AudioStream) -> None:
        self._stream = stream
        self._decoder = AudioFrameDecoder(stream)
        self._first_packet_ticks: int | None = None
        self._first_frame_ticks: int | None = None
        self._frame_parameters: tuple[str, str, int] | None = None
        self._packet_count = 0
        self._sample_count = 0
        self.is_uniform = True  # whether the timestamps are continuous and the parameters constant

    def add_packet(self, packet: av.Packet | None) -> None:
        """Decode `packet`, and update `is_uniform` and the counts. `packet` is None after the last one."""
        if not self.is_uniform:
            return
        if packet is not None:
            if self._packet_count == 0:
                self._first_packet_ticks = packet.pts
            elif packet.has_sidedata("new_extradata"):
                self.is_uniform = False
            self._packet_count += 1
        for frame, start_s in self._decoder.decode(packet):
            self._sample_count += frame.samples
            if self._frame_parameters is None:
                self._frame_parameters = get_frame_parameters(frame)
                self._first_frame_ticks = frame.pts
            elif start_s is not None or get_frame_parameters(frame) != self._frame_parameters:
                self.is_uniform = False

    def is_trimmed(self) -> bool:
        """Return whether an MP4's or MOV's edit list discards more than the encoder's priming and padding."""
        context = self._stream.codec_context
        start_ticks = self._stream.start_time if self._first_frame_ticks is None else self._first_frame_ticks
        discarded_ticks = (start_ticks or 0) - (self._first_packet_ticks or 0)
        discarded_sample_count = round(discarded_ticks * float(self._stream.time_base) * context.sample_rate)
        # The header counts samples for PCM, and packets for other codecs.
        read_count = self._sample_count if context.name.startswith("pcm_") else self._packet_count
        unread_count = self._stream.frames - read_count
        if context.name.startswith(LOSSLESS_CODECS):
            return discarded_sample_count > 0 or unread_count > 0
        is_priming = discarded_sample_count <= MAX_PRIMING_SAMPLES or discarded_sample_count in LONG_PRIMING_SAMPLES
        return not is_priming or unread_count > MAX_PADDING_PACKETS
