"""Encodes short clips, each with its own interval of a video's audio."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import av
from av.audio.stream import AudioStream
from av.container import InputContainer

from facetrail.video.audio_decode import (
    SAMPLE_RATE_HZ,
    SampleBlock,
    SampleDecoder,
    describe_undecodable_streams,
    list_decodable_streams,
)
from facetrail.video.audio_encode import AudioEncoder
from facetrail.video.container import open_stream
from facetrail.video.encode import VideoEncoder
from facetrail.video.input_file import open_input
from facetrail.video.pillow_reader import is_pillow_format
from facetrail.video.timestamps import TimestampCorrector

# Limits how many samples a read may start before the previous one. Concurrent clips are about 1 or 2 frames apart.
RETAINED_SAMPLE_COUNT = 2 * SAMPLE_RATE_HZ


class AudioReader:
    """One audio stream in mono or stereo, decoded only as far as it is read."""

    def __init__(self, container: InputContainer, stream: AudioStream) -> None:
        self.layout = "mono" if stream.codec_context.channels == 1 else "stereo"
        self._decoder = SampleDecoder(container, stream, self.layout)
        self._unread_blocks = self._decode_blocks(container, stream)
        self._retained_blocks: deque[SampleBlock] = deque()

    @property
    def is_corrupt(self) -> bool:
        """Whether audio was lost to a decoding error so far."""
        return self._decoder.is_corrupt

    def read_blocks(self, start_index: int, end_index: int) -> list[SampleBlock]:
        """Return the blocks of samples from `start_index` up to `end_index`. Gaps in the stream are not filled.

        The indices count samples at SAMPLE_RATE_HZ from the file's start. Blocks that end more than
        RETAINED_SAMPLE_COUNT before `start_index` may be discarded, and cannot be read later.
        """
        retained_blocks = self._retained_blocks
        while not retained_blocks or retained_blocks[-1].end_index < end_index:
            block = next(self._unread_blocks, None)
            if block is None:
                break
            retained_blocks.append(block)
            while retained_blocks and retained_blocks[0].end_index < start_index - RETAINED_SAMPLE_COUNT:
                retained_blocks.popleft()
        blocks = []
        for block in retained_blocks:
            first_index = max(start_index, block.start_index)
            if first_index < min(end_index, block.end_index):
                samples = block.samples[:, first_index - block.start_index : end_index - block.start_index]
                blocks.append(SampleBlock(first_index, samples))
        return blocks

    def _decode_blocks(self, container: InputContainer, stream: AudioStream) -> Iterator[SampleBlock]:
        """Yield the decoded samples of `stream` in order, until the file ends or fails to read."""
        corrector = TimestampCorrector(container.format.name)
        with suppress(av.FFmpegError):  # the video's reader reports a file that ends early
            # The corrector gets every stream, so that it shifts timestamps exactly as the video's reader does.
            for packet in container.demux():
                corrector.correct_packet(packet, float(packet.time_base or 0))
                if packet.size and packet.stream_index == stream.index:
                    yield from self._decoder.decode(packet)
        yield from self._decoder.decode(None)


@contextmanager
def open_audio(source: Path, on_notice: Callable[[str], None]) -> Iterator[AudioReader | None]:
    """Yield a reader of the first decodable audio stream in `source`, or None if it has none.

    `on_notice` is called with a message for each stream without a decoder. Raises InputError.
    """
    with ExitStack() as stack:
        file = None if source.is_dir() else stack.enter_context(open_input(source))
        if file is None or is_pillow_format(file):
            yield None
            return
        container, _ = stack.enter_context(open_stream(source, file=file))
        for notice in describe_undecodable_streams(container):
            on_notice(notice)
        streams = list_decodable_streams(container)
        yield AudioReader(container, streams[0]) if streams else None


class ClipEncoder(VideoEncoder):
    """Encodes an MP4 to `file` whose time 0 is `start_s` of the source, with samples from `audio`."""

    def __init__(self, file: BinaryIO, start_s: float, period_s: float, audio: AudioReader | None) -> None:
        super().__init__(file, suffix=".mp4")
        self.add_streams(container=None, time_base=None, period_s=period_s)
        self._video_stream.codec_context.thread_count = 1  # many clips may be open concurrently
        self._audio_reader = audio
        self._audio_encoder = AudioEncoder(self._output, self._preset.audio_codec, audio.layout) if audio else None
        self._source_start_sample_index = round(start_s * SAMPLE_RATE_HZ)
        self._written_sample_count = 0

    def write_audio_until(self, end_s: float) -> None:
        """Encode the source's audio up to `end_s` from the clip's start, with silence where the source has none.

        The packets are queued until the next video frame or `finish`. Without an audio reader, this does nothing.
        """
        end_index = round(end_s * SAMPLE_RATE_HZ)
        if self._audio_reader is None or self._audio_encoder is None or end_index <= self._written_sample_count:
            return
        start_offset = self._source_start_sample_index
        for block in self._audio_reader.read_blocks(
            start_offset + self._written_sample_count, start_offset + end_index
        ):
            self._audio_packets += self._audio_encoder.encode(
                SampleBlock(block.start_index - start_offset, block.samples)
            )
        self._audio_packets += self._audio_encoder.pad_to_index(end_index)
        self._written_sample_count = end_index

    def finish(self) -> None:
        """Flush the audio encoder and the video encoder, and complete the file. Raises OSError if writing failed."""
        if self._audio_encoder is not None:
            self._audio_packets += self._audio_encoder.flush()
        super().finish()
