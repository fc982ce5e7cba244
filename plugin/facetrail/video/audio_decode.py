"""Decodes an audio stream to samples at one rate and layout, positioned by the stream's timestamps."""

from collections import deque
from typing import NamedTuple

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import InputContainer

from facetrail.video.container import get_start_time_s

SAMPLE_RATE_HZ = 48000
# The largest difference between the timestamps and the sample count that is left uncorrected. It is above the
# rounding of Matroska and FLV (1 ms) and below one lost AAC packet (21 ms).
DRIFT_TOLERANCE_S = 0.01
# The number of consecutive frames that must show a drift. Capture devices timestamp single frames tens of milliseconds
# late, and correcting those would insert clicks.
DRIFT_WINDOW_FRAMES = 8
MAX_JITTER_S = 0.05  # the tolerance for a stream's last frames, which have no full window after them
# The newest samples are buffered, so that an edit can still trim them. It exceeds one ALAC packet at 44.1 kHz.
BUFFERED_SAMPLE_COUNT = SAMPLE_RATE_HZ // 10


class TimedAudioFrame(NamedTuple):
    """A decoded audio frame, with its start time if it is the first or follows a gap or an overlap."""

    frame: av.AudioFrame
    start_s: float | None  # from the stream's timestamps; None if the frame directly follows the previous one


class _QueuedFrame(NamedTuple):
    """A decoded audio frame in the lookahead window for drift detection."""

    frame: av.AudioFrame
    drift_s: float | None  # its timestamp minus the duration of all earlier frames; None without a timestamp
    elapsed_s: float  # the duration of all earlier frames
    follows_edit: bool  # whether an edit list discards the packet before it


class SampleBlock(NamedTuple):
    """Consecutive audio samples and their position in time."""

    start_index: int  # in samples at SAMPLE_RATE_HZ, from the container's start
    samples: np.ndarray  # float32 [channels, N]

    @property
    def end_index(self) -> int:
        """The index of the sample after the last one."""
        return self.start_index + self.samples.shape[1]


def list_decodable_streams(container: InputContainer) -> list[AudioStream]:
    """Return the audio streams of `container` that FFmpeg has a decoder for."""
    return [stream for stream in container.streams.audio if stream.codec_context is not None]


def describe_undecodable_streams(container: InputContainer) -> list[str]:
    """Return a notice for each audio stream that FFmpeg has no decoder for."""
    return [
        f"audio stream {stream.index} is omitted, since FFmpeg has no decoder for it"
        for stream in container.streams.audio
        if stream.codec_context is None
    ]


def has_edit_lists(container: InputContainer) -> bool:
    """Return whether `container` is an MP4 or MOV, the formats that can have edit lists."""
    return "mov" in container.format.name.split(",")


def get_frame_parameters(frame: av.AudioFrame) -> tuple[str, str, int]:
    """Return the sample format, channel layout and sample rate, any of which may change within a stream."""
    return frame.format.name, frame.layout.name, frame.sample_rate


class AudioFrameDecoder:
    """Decodes one stream's packets, and marks the frames at which its timestamps have a gap or an overlap."""

    def __init__(self, stream: AudioStream) -> None:
        self._stream = stream
        self._time_base_s = float(stream.time_base or 0)
        self._has_sparse_timestamps = stream.container.format.name in ("mpegts", "mpeg")
        self._queue: deque[_QueuedFrame] = deque()
        self._elapsed_s = 0.0
        self._applied_drift_s: float | None = None
        self._follows_edit = False
        self._has_leading_error = False
        self._has_later_error = False

    @property
    def is_corrupt(self) -> bool:
        """Whether audio was lost. A capture may start inside a packet, so errors before the first frame lose none."""
        return self._has_later_error or (self._has_leading_error and self._elapsed_s == 0)

    def decode(self, packet: av.Packet | None) -> list[TimedAudioFrame]:
        """Decode `packet`, and return the frames that leave the lookahead window of DRIFT_WINDOW_FRAMES.

        `packet` is None at the end of the stream, which returns all queued frames. A decoding error is recorded for
        `is_corrupt`, and not raised.
        """
        if packet is not None and packet.is_discard:
            self._follows_edit = True
        # MPEG timestamps only the first packet of a PES. FFmpeg interpolates the others, wrongly after a rate change.
        is_interpolated = self._has_sparse_timestamps and self._elapsed_s > 0 and (packet is None or packet.pos is None)
        for frame in self._decode_packet(packet):
            drift_s = None if frame.pts is None or is_interpolated else frame.pts * self._time_base_s - self._elapsed_s
            self._queue.append(_QueuedFrame(frame, drift_s, self._elapsed_s, self._follows_edit))
            self._elapsed_s += frame.samples / frame.sample_rate
            self._follows_edit = False
        lookahead_count = 0 if packet is None else DRIFT_WINDOW_FRAMES - 1
        return [self._pop_frame() for _ in range(len(self._queue) - lookahead_count)]

    def _decode_packet(self, packet: av.Packet | None) -> list[av.AudioFrame]:
        """Return the frames of `packet`. If it fails to decode, record the error and return an empty list."""
        try:
            return self._stream.decode(packet)
        except MemoryError:  # av.MemoryError is also an FFmpegError
            raise
        except av.FFmpegError:
            if self._elapsed_s:
                self._has_later_error = True
            else:
                self._has_leading_error = True
            return []

    def _pop_frame(self) -> TimedAudioFrame:
        """Remove the oldest queued frame, and return it with its start time if it follows a gap or an overlap."""
        drift_s = self._find_new_drift()
        queued_frame = self._queue.popleft()
        if drift_s is None:
            return TimedAudioFrame(queued_frame.frame, None)
        self._applied_drift_s = drift_s
        return TimedAudioFrame(queued_frame.frame, queued_frame.elapsed_s + drift_s)

    def _find_new_drift(self) -> float | None:
        """Return the drift that applies from the oldest queued frame on, or None if the current one still applies.

        A drift is a frame's timestamp minus the total duration of the earlier frames, in seconds.
        """
        oldest_frame = self._queue[0]
        if self._applied_drift_s is None:
            return oldest_frame.drift_s or 0.0
        if oldest_frame.drift_s is None or oldest_frame.follows_edit:
            return oldest_frame.drift_s
        tolerance_s = DRIFT_TOLERANCE_S if len(self._queue) >= DRIFT_WINDOW_FRAMES else MAX_JITTER_S
        if abs(oldest_frame.drift_s - self._applied_drift_s) <= tolerance_s:
            return None
        drifts_s = [queued_frame.drift_s for queued_frame in self._queue if queued_frame.drift_s is not None]
        if min(drifts_s) > self._applied_drift_s + tolerance_s:
            return min(drifts_s)
        if max(drifts_s) < self._applied_drift_s - tolerance_s:
            return max(drifts_s)
        return None


class SampleDecoder:
    """Decodes one stream's packets to SampleBlocks in the channel layout `layout`.

    The blocks are in order, start at or after index 0, and never overlap. A gap in the stream is a gap between blocks.
    """

    def __init__(self, container: InputContainer, stream: AudioStream, layout: str) -> None:
        self._frame_decoder = AudioFrameDecoder(stream)
        self._layout = layout
        self._container_start_s = get_start_time_s(container)
        # The decoder of a compressed codec trims its last packet at the edit's end. PCM needs the packet's duration.
        self._must_trim_last_packet = has_edit_lists(container) and stream.codec_context.name.startswith("pcm_")
        self._last_packet_end_s: float | None = None
        self._resampler: av.AudioResampler | None = None
        self._frame_parameters: tuple[str, str, int] | None = None
        self._buffer = SampleBlock(0, np.zeros((av.AudioLayout(layout).nb_channels, 0), np.float32))
        self._next_sample_index = 0  # of the resampler's next sample

    @property
    def is_corrupt(self) -> bool:
        """Whether audio was lost to a decoding error."""
        return self._frame_decoder.is_corrupt

    def decode(self, packet: av.Packet | None) -> list[SampleBlock]:
        """Decode and resample `packet`, and return the blocks that no later timestamp can trim.

        `packet` is None at the end of the stream, which returns all buffered samples.
        """
        if self._must_trim_last_packet and packet is not None and packet.pts is not None and packet.duration:
            self._last_packet_end_s = (packet.pts + packet.duration) * float(packet.time_base)
        blocks = []
        for frame, start_s in self._frame_decoder.decode(packet):
            if start_s is not None:
                blocks.append(self._jump_to_time(start_s))
            self._resample_frame(frame)
        if packet is None:
            self._flush_resampler()
            if self._last_packet_end_s is not None:
                blocks.append(self._jump_to_time(self._last_packet_end_s))
            blocks.append(self._pop_samples(retained_count=0))
        elif self._buffer.samples.shape[1] > 2 * BUFFERED_SAMPLE_COUNT:
            blocks.append(self._pop_samples(BUFFERED_SAMPLE_COUNT))
        return [block for block in blocks if block.samples.size]

    def _jump_to_time(self, time_s: float) -> SampleBlock:
        """Set the next sample index to the timestamp `time_s`, after flushing the resampler.

        Empties the buffer: its samples before `time_s` are returned, and the others are discarded.
        """
        self._flush_resampler()
        self._next_sample_index = round((time_s - self._container_start_s) * SAMPLE_RATE_HZ)
        start_index, samples = self._buffer
        self._buffer = SampleBlock(max(start_index, self._next_sample_index), samples[:, :0])
        return SampleBlock(start_index, samples[:, : max(0, self._next_sample_index - start_index)])

    def _pop_samples(self, retained_count: int) -> SampleBlock:
        """Remove the buffered samples except the last `retained_count`, and return them."""
        start_index, samples = self._buffer
        popped_count = samples.shape[1] - retained_count
        self._buffer = SampleBlock(start_index + popped_count, samples[:, popped_count:])
        return SampleBlock(start_index, samples[:, :popped_count])

    def _resample_frame(self, frame: av.AudioFrame) -> None:
        """Resample `frame` into the buffer. The resampler is replaced if the frame's parameters have changed."""
        parameters = get_frame_parameters(frame)
        if self._resampler is None or parameters != self._frame_parameters:
            self._flush_resampler()
            self._resampler = av.AudioResampler("fltp", self._layout, SAMPLE_RATE_HZ)
            self._frame_parameters = parameters
        self._append_samples(self._resampler.resample(frame))

    def _flush_resampler(self) -> None:
        """Append the resampler's delayed samples to the buffer, and discard the resampler."""
        if self._resampler is not None:
            self._append_samples(self._resampler.resample(None))
            self._resampler = None

    def _append_samples(self, frames: list[av.AudioFrame]) -> None:
        """Append the resampled `frames` to the buffer, except for samples that overlap earlier ones."""
        for frame in frames:
            overlap_count = self._buffer.end_index - self._next_sample_index
            samples = np.hstack([self._buffer.samples, frame.to_ndarray()[:, overlap_count:]])
            self._buffer = SampleBlock(self._buffer.start_index, samples)
            self._next_sample_index += frame.samples
