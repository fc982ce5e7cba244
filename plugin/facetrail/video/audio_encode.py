"""Encodes SampleBlocks to an output's audio stream, with silence in the gaps between them."""

from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.container import OutputContainer

from facetrail.video.audio_decode import SAMPLE_RATE_HZ, SampleBlock

# Gaps up to this length are filled, since many players ignore audio timestamps. Longer ones remain gaps in the
# timestamps, so that the cost does not depend on their length. ffmpeg's threshold for a discontinuity is also 10 s.
MAX_FILLED_GAP_SAMPLES = 10 * SAMPLE_RATE_HZ
# The silence on each side of an unfilled gap. It exceeds any codec's frame and delay, so no audio crosses the gap.
GAP_MARGIN_SAMPLES = SAMPLE_RATE_HZ // 4
# MP4 stores a packet's duration in 31 bits, which is 12 hours at SAMPLE_RATE_HZ. A longer gap is divided into steps
# by short silences.
MAX_GAP_STEP_SAMPLES = 2_000_000_000
MAX_GAP_STEPS = 64  # limits the cost of one gap; these steps cover a month


class AudioEncoder:
    """Adds a stream of `codec` and channel `layout` to `output`. Its methods return packets for the caller to mux."""

    def __init__(self, output: OutputContainer, codec: str, layout: str) -> None:
        self._stream: Any = output.add_stream(codec, SAMPLE_RATE_HZ, layout=layout)
        self._stream.codec_context.open()  # now, since two threads could race to open it later
        self._layout = layout
        self._next_sample_index = 0

    def encode(self, block: SampleBlock) -> list[av.Packet]:
        """Encode silence up to `block` and then its samples, and return the packets.

        `block` must start at or after the end of the previous block.
        """
        return self.pad_to_index(block.start_index) + self._encode_samples(block.samples)

    def pad_to_index(self, end_index: int) -> list[av.Packet]:
        """Encode silence up to the sample `end_index`, and return the packets.

        A gap over MAX_FILLED_GAP_SAMPLES gets only GAP_MARGIN_SAMPLES of silence at each end and at each step.
        """
        packets = []
        if end_index - self._next_sample_index > MAX_FILLED_GAP_SAMPLES:
            resume_index = end_index - GAP_MARGIN_SAMPLES
            step_indices = range(self._next_sample_index, resume_index - GAP_MARGIN_SAMPLES, MAX_GAP_STEP_SAMPLES)
            for step_index in step_indices[:MAX_GAP_STEPS]:
                self._next_sample_index = step_index
                packets += self._encode_silence(GAP_MARGIN_SAMPLES)
            self._next_sample_index = resume_index
        if end_index > self._next_sample_index:
            packets += self._encode_silence(end_index - self._next_sample_index)
        return packets

    def flush(self) -> list[av.Packet]:
        """Return the encoder's delayed packets. Nothing can be encoded afterwards."""
        return self._stream.encode()

    def _encode_silence(self, sample_count: int) -> list[av.Packet]:
        """Encode `sample_count` zero samples, and return the packets."""
        return self._encode_samples(np.zeros((self._stream.codec_context.channels, sample_count), np.float32))

    def _encode_samples(self, samples: np.ndarray) -> list[av.Packet]:
        """Encode `samples` (float32 [channels, N]) at the next sample index, advance it, and return the packets."""
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), "fltp", self._layout)
        frame.sample_rate = SAMPLE_RATE_HZ
        frame.time_base = Fraction(1, SAMPLE_RATE_HZ)
        frame.pts = self._next_sample_index
        self._next_sample_index += frame.samples
        return self._stream.encode(frame)
