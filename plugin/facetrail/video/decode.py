"""Decodes a video stream to its end, continues after corrupt packets, and records what was lost."""

import math
from collections.abc import Callable, Iterator
from itertools import chain, dropwhile, islice
from typing import cast

import av
from av.container import InputContainer
from av.video.codeccontext import VideoCodecContext
from av.video.frame import PictureType
from av.video.stream import VideoStream

from facetrail.video.container import get_frame_period_s, get_start_time_s
from facetrail.video.corrupt_ranges import FramingMonitor
from facetrail.video.demux import AudioSink, Demuxer, check_free_memory
from facetrail.video.skipping import UnreliableCountError, find_resume_point

TIME_ROUNDING_S = 1e-6  # a frame's time is rounded to this
# Limits the packets that are buffered until the first frame decodes. An edit list may discard several GOPs.
MAX_PREROLL_PACKETS = 1000
# The last frames are lost if more than this many frame periods are missing. A second field adds half a period.
MAX_MISSING_PERIODS = 0.75
# Codecs that use frame threading. Each of their last packets gives a frame, so a lost frame is detectable.
THREADED_CODECS = {"h264", "hevc", "vp9"}
NVDEC_FORMATS = {"cuda", "nv12", "p010le", "p012le", "p016le"}
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's default decoders for these codecs drop the alpha

type TimedVideoFrame = tuple[float, av.VideoFrame]  # with its time in seconds from the container's start


def _create_alpha_decoder(stream: VideoStream) -> VideoCodecContext | None:
    """Return a decoder that preserves the stream's alpha, or None if the stream's default decoder suffices."""
    default_codec_context = stream.codec_context
    has_alpha = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
    if not has_alpha or default_codec_context.name not in ALPHA_DECODERS:
        return None
    context = cast(VideoCodecContext, av.CodecContext.create(ALPHA_DECODERS[default_codec_context.name], "r"))
    context.options = dict(default_codec_context.options)
    context.thread_count = 1
    context.color_primaries = default_codec_context.color_primaries
    context.color_trc = default_codec_context.color_trc
    return context


class VideoDecoder:
    """Decodes `stream` with `thread_count` threads, and counts corrupt packets and frames.

    `on_progress` is called for each frame. `Demuxer` calls it too, and documents `audio_sink` and `monitor`.
    """

    def __init__(
        self,
        container: InputContainer,
        stream: VideoStream,
        on_progress: Callable[[], None],
        thread_count: int = 1,
        audio_sink: AudioSink | None = None,
        monitor: FramingMonitor | None = None,
    ) -> None:
        self._container = container
        self._stream = stream
        self._on_progress = on_progress
        # AVI stores only decoding timestamps. The presentation timestamps that FFmpeg generates are out of order if
        # there are B-frames.
        self._uses_dts = container.format.name == "avi"
        self._period_s = get_frame_period_s(stream)
        self._corrupt_packet_count = 0
        self._corrupt_frame_count = 0
        self._last_frame_pts = -math.inf
        context = stream.codec_context
        context.thread_count = thread_count  # by default FFmpeg starts one for each core, in every worker
        has_pts = not self._uses_dts and stream.start_time is not None
        self._uses_frame_threads = (
            thread_count > 1 and context.name in THREADED_CODECS and has_pts and not context.is_hwaccel
        )
        if self._uses_frame_threads:
            context.thread_type = "AUTO"
        self._codec_context = _create_alpha_decoder(stream) or context
        self._demuxer = Demuxer(container, stream, on_progress, audio_sink, monitor)

    def is_nvdec_frame(self, frame: av.VideoFrame) -> bool:
        """Return whether NVDEC decoded `frame`. Only its pixel format reveals FFmpeg's silent fallback to the CPU."""
        return self._stream.codec_context.is_hwaccel and frame.format.name in NVDEC_FORMATS

    @property
    def needs_fallback(self) -> bool:
        """Whether frame threads or NVDEC had a decoding error, so that single-threaded output may differ.

        Each conceals errors differently, and NVDEC's own failures are indistinguishable from corruption.
        """
        is_accelerated = self._uses_frame_threads or self._stream.codec_context.is_hwaccel
        return is_accelerated and (self._corrupt_packet_count > 0 or self._corrupt_frame_count > 0)

    @property
    def has_lost_last_frames(self) -> bool:
        """Whether the last packets gave no frames: with frame threads, PyAV drops those after a corrupt packet."""
        missing_s = (self._demuxer.max_recent_pts - self._last_frame_pts) * float(self._stream.time_base or 0)
        return self._uses_frame_threads and missing_s > MAX_MISSING_PERIODS * self._period_s

    @property
    def damage(self) -> str | None:
        """A message that describes the corruption detected so far, or None if there is none."""
        messages = self._demuxer.describe_corruption()
        if self._corrupt_packet_count:
            messages.append(f"damaged packets: {self._corrupt_packet_count}")
        if self._corrupt_frame_count:
            messages.append(f"frames decoded with errors: {self._corrupt_frame_count}")
        return "; ".join(messages) or None

    @property
    def has_shifted_timestamps(self) -> bool:
        """Whether a corrupt byte range has made later timestamps differ from those after a seek."""
        return self._demuxer.has_shifted_timestamps

    def skip_to_time(self, time_s: float) -> tuple[av.VideoFrame, int, Iterator[TimedVideoFrame]]:
        """Decode the first frame, and then skip to the last keyframe before `time_s`. Use it on a new decoder.

        Returns the first frame, the keyframe's index, and the timed frames from the keyframe on.
        Raises UnreliableCountError if that index or those frames may differ from the result of decoding everything.
        """
        packets = self._demuxer.iter_packets()
        preroll_packets: list[av.Packet | None] = []

        def record_packet(packet: av.Packet | None) -> av.Packet | None:
            """Append `packet` to `preroll_packets` and return it. Raises UnreliableCountError at the size limit."""
            if len(preroll_packets) >= MAX_PREROLL_PACKETS:
                raise UnreliableCountError
            preroll_packets.append(packet)
            return packet

        _, first_frame = next(self.iter_timed_frames(map(record_packet, packets)), (0.0, None))
        if first_frame is None or not self._stream.time_base:
            raise UnreliableCountError
        start_timestamp = (get_start_time_s(self._container) + time_s - TIME_ROUNDING_S) / float(self._stream.time_base)
        resume_point = find_resume_point(
            self._stream, chain(preroll_packets, packets), first_frame, start_timestamp, self._uses_dts
        )

        def get_timestamp(frame: av.VideoFrame) -> float:
            """Return the timestamp of `frame` in the stream's time base, or infinity if it has none."""
            timestamp = frame.dts if self._uses_dts else frame.pts
            return math.inf if timestamp is None else timestamp

        self._codec_context.flush_buffers()
        timed_frames = dropwhile(
            lambda timed_frame: get_timestamp(timed_frame[1]) < resume_point.timestamp,
            self.iter_timed_frames(resume_point.packets),
        )
        keyframe_time_s, keyframe = next(timed_frames, (0.0, None))
        if keyframe is None or self.damage:
            raise UnreliableCountError
        is_intra_keyframe = keyframe.key_frame and keyframe.pict_type == PictureType.I
        if get_timestamp(keyframe) != resume_point.timestamp or not is_intra_keyframe:
            raise UnreliableCountError
        return first_frame, resume_point.frame_index, chain([(keyframe_time_s, keyframe)], timed_frames)

    def seek_to_time(self, time_s: float) -> Iterator[TimedVideoFrame]:
        """Seek, and return the timed frames from `time_s` on. In some formats the first one is later than that.

        The counts of corrupt packets and frames are reset at that frame, since missing reference frames cause errors
        before it. Raises av.FFmpegError if seeking fails.
        """
        self._demuxer.seek(time_s)
        self._codec_context.flush_buffers()
        timed_frames = dropwhile(lambda timed_frame: timed_frame[0] < time_s, self.iter_timed_frames())
        first_frames = list(islice(timed_frames, 1))
        self._corrupt_packet_count = 0
        self._corrupt_frame_count = 0
        return chain(first_frames, timed_frames)

    def iter_timed_frames(self, packets: Iterator[av.Packet | None] | None = None) -> Iterator[TimedVideoFrame]:
        """Decode `packets`, by default all remaining ones, and yield the timed frames in presentation order.

        A frame without a timestamp gets the previous frame's time plus one frame period. `on_progress` is called for
        each frame.
        """
        start_s = get_start_time_s(self._container)
        time_base_s = float(self._stream.time_base or 0)
        last_timestamp_s = 0.0
        frames_since_timestamp = -1
        for frame in self._decode_packets(packets or self._demuxer.iter_packets()):
            timestamp = frame.dts if self._uses_dts else frame.pts
            if timestamp is None:
                frames_since_timestamp += 1
            else:
                last_timestamp_s = timestamp * time_base_s - start_s
                frames_since_timestamp = 0
            if frame.pts is not None:
                self._last_frame_pts = frame.pts
            self._on_progress()
            yield round(last_timestamp_s + frames_since_timestamp * self._period_s, 6), frame

    def _decode_packets(self, packets: Iterator[av.Packet | None]) -> Iterator[av.VideoFrame]:
        """Yield the frames of `packets`, and count corrupt packets and frames. A packet that fails is skipped.

        Raises MemoryError if the cause of a decoding error may be a failed allocation.
        """
        for packet in packets:
            try:
                frames = self._codec_context.decode(packet)
            except av.FFmpegError as error:
                check_free_memory(self._stream, error)
                self._corrupt_packet_count += 1
                continue
            corrupt_frame_count = sum(frame.is_corrupt for frame in frames)
            if corrupt_frame_count:
                check_free_memory(self._stream)
            if packet is not None and packet.is_corrupt:
                self._corrupt_packet_count += 1
            self._corrupt_frame_count += corrupt_frame_count
            yield from frames
