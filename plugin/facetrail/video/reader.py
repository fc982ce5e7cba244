"""Reads a video, an image or an image sequence as a stream of Frames."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

import av
from av.video.codeccontext import VideoCodecContext

from facetrail.core.errors import InputError
from facetrail.core.memory import translate_memory_errors
from facetrail.core.output import STDIO_PATH
from facetrail.core.types import Frame, Segment, YuvImage
from facetrail.video.container import MAX_SIDE_PX, check_frame_size, estimate_frame_count, open_stream
from facetrail.video.convert import UPRIGHT, FrameConverter
from facetrail.video.corrupt_ranges import FramingMonitor
from facetrail.video.decode import TimedVideoFrame, VideoDecoder
from facetrail.video.demux import AudioSink
from facetrail.video.image_sequence import ImageSequence
from facetrail.video.input_file import open_input
from facetrail.video.input_version import InputVersion, get_input_version
from facetrail.video.pillow_reader import PillowReader, is_pillow_format
from facetrail.video.prefetch import Prefetcher
from facetrail.video.skipping import UnreliableCountError
from facetrail.video.video_info import VideoInfo, build_stream_info
from facetrail.video.yuv import letterbox_image, upload_image
from facetrail_kernels.device import CPU, Device

MAX_PREFETCH_FRAMES = 32  # limits the number of decoded frames that wait for the consumer
MAX_PREFETCH_BYTES = 64 << 20  # limits their total size
# Two values of `VideoReader.damage` that callers test for.
INTERRUPTED_MESSAGE = "interrupted"
INPUT_GREW_MESSAGE = "the file changed while it was read"
# From this start time on, the packets before the start are counted and not decoded. An earlier start has too few
# keyframes before it to save time.
MIN_SKIP_S = 2.0
IMAGE_PERIOD_S = 0.04  # the nominal frame period of a file that Pillow reads
FULL_SEGMENT = Segment()

# Is called, on the consumer's or the decoder's thread, with the decoded fraction of the header's frame count.
type ProgressCallback = Callable[[float], None]


class SeekError(InputError):
    """Seeking to a segment failed. The file may still be readable from its start."""


class _DecoderConfig(NamedTuple):
    """The hardware that one decoding pass uses."""

    thread_count: int
    gpu_index: int | None  # None for software decoding


# The slowest configuration, which defines the result for a corrupt file.
REFERENCE_CONFIG = _DecoderConfig(thread_count=1, gpu_index=None)


class VideoReader:
    """An input's frames, which can be iterated once. `open_video` creates it, and documents the arguments."""

    def __init__(
        self,
        path: Path,
        start_s: float | None,
        end_s: float | None,
        on_progress: ProgressCallback,
        decoder_config: _DecoderConfig,
        audio_sink: AudioSink | None,
        segment: Segment,
        device: Device,
        sequence_fps: float | None,
        version: InputVersion,
    ) -> None:
        self._path = path
        self._input_version = version
        self._start_s = -math.inf if start_s is None else start_s
        self._end_s = math.inf if end_s is None else end_s
        self._on_progress = on_progress
        self._audio_sink = audio_sink
        self._segment = segment
        self._device = device
        self._progress_fraction = 0.0
        self._is_stopped = False
        # Set only during decoding, since it retains many frames and forms a reference cycle with this object.
        self._decoder: VideoDecoder | None = None
        self._corruption_message: str | None = None
        self._next_frame_index = 0  # frames before it have been yielded or skipped
        self._last_time_s = 0.0  # of the last decoded frame
        self.info: VideoInfo  # assigned when the first frame is decoded, which determines the orientation
        self.decoder_name = "cpu"  # or "nvdec"
        self.has_more_frames = False  # whether the segment ended before the video
        self.has_shifted_timestamps = False  # valid after the iteration; see `Demuxer.has_shifted_timestamps`
        self.decoded_frame_count = 0  # the count so far, including frames outside the time range

        frames = self._read_frames(decoder_config, sequence_fps)
        first_frame = next(frames)
        self._remaining_frames: Prefetcher[Frame] | Generator[Frame] = frames
        # On one core, a prefetch thread would only evict the consumer's data from the cache.
        if path == STDIO_PATH or decoder_config != REFERENCE_CONFIG or device.is_cuda:
            frame_bytes = sum(plane.nbytes for plane in first_frame.image.planes)
            queue_depth = max(1, min(MAX_PREFETCH_FRAMES, MAX_PREFETCH_BYTES // frame_bytes))
            self._remaining_frames = Prefetcher(frames, queue_depth)
        self._frames = chain([first_frame], self._remaining_frames)

    @property
    def damage(self) -> str | None:
        """A message that describes the corruption or interruption detected so far, or None if there was none."""
        if self._is_stopped:
            return INTERRUPTED_MESSAGE
        decoder = self._decoder  # read once, since the prefetch thread may reset it
        return decoder.damage if decoder else self._corruption_message

    @property
    def has_ended(self) -> bool:
        """Whether the iteration reached the end of the file before `end_s`. It is valid after the iteration."""
        return self._last_time_s < self._end_s

    @property
    def _needs_seek(self) -> bool:
        """Whether the segment starts later than the video."""
        return self._segment.start_s > -math.inf

    def __iter__(self) -> Iterator[Frame]:
        return self._frames

    def poll_frames(self) -> Iterator[Frame | None]:
        """Yield the frames without blocking: None is yielded whenever the prefetch thread has no frame ready."""
        for frame in self._frames:
            yield frame
            while isinstance(self._remaining_frames, Prefetcher) and not self._remaining_frames.is_ready:
                yield None

    def stop(self) -> None:
        """End the iteration early, even while a read from a pipe blocks.

        Afterwards `damage` is INTERRUPTED_MESSAGE.
        """
        self._is_stopped = True
        if isinstance(self._remaining_frames, Prefetcher):
            self._remaining_frames.stop()

    def close(self) -> None:
        """Release the decoder, the frames and the callback. The caller may retain this object for its `info`."""
        self._remaining_frames.close()
        self._frames = chain()
        self._on_progress = _ignore_progress

    def _read_frames(self, decoder_config: _DecoderConfig, sequence_fps: float | None) -> Generator[Frame]:
        """Yield the frames in the time range, from an image sequence, Pillow or FFmpeg, depending on the input.

        Sets `info` and `_corruption_message`. Raises InputError if no frame is in the range, and InputChangedError if
        the input was replaced.
        """
        self._input_version.check_for_appended_data()
        if sequence_fps and self._path.is_dir():
            yield from self._read_images(self._iter_sequence_images(sequence_fps), 1 / sequence_fps)
        else:
            with open_input(self._path) as file:
                if is_pillow_format(file):
                    pillow_reader = PillowReader(self._path, file)
                    yield from self._read_images(pillow_reader.iter_timed_images(), IMAGE_PERIOD_S, pillow_reader)
                    self._corruption_message = pillow_reader.damage
                else:
                    yield from self._decode_with_fallback(file, decoder_config)
        has_grown = self._input_version.check_for_appended_data()
        if self._next_frame_index == 0:
            raise self._create_empty_range_error()
        if self.has_ended and has_grown:
            self._corruption_message = INPUT_GREW_MESSAGE

    def _create_empty_range_error(self) -> InputError:
        """Return the error for a segment or time range that contains no frame."""
        if self._needs_seek:
            return SeekError(f"{self._path}: seeking to {self._segment.start_s:g} s gives no frame")
        nearest_frame = "last" if self.has_ended else "next"
        message = f"no frame between --start and --end: the {nearest_frame} is at {self._last_time_s:g} s"
        if self.damage:
            message += f", and the file is damaged ({self.damage})"
        return InputError(f"{self._path}: {message}")

    def _iter_sequence_images(self, fps: float) -> Iterator[tuple[float, YuvImage]]:
        """Yield the time in seconds and the image of each file in the input directory, and record progress.

        Also updates `_corruption_message`. Raises InputError if no image is readable.
        """
        sequence = ImageSequence(self._path, fps, _load_first_image)
        for timed_image in sequence.iter_timed_images():
            self._progress_fraction = sequence.progress_fraction
            self._corruption_message = sequence.damage
            yield timed_image
        self._corruption_message = sequence.damage
        if not self.decoded_frame_count and self.has_ended:
            cause = f" ({sequence.error_messages[0]})" if sequence.error_messages else ""
            raise InputError(f"{self._path}: contains no readable image{cause}")

    def _read_images(
        self, timed_images: Iterator[tuple[float, YuvImage]], period_s: float, pillow_reader: PillowReader | None = None
    ) -> Iterator[Frame]:
        """Set `info`, and yield the selected `timed_images` as Frames, letterboxed to the size of the first.

        `pillow_reader` is the source of `timed_images`, or None for an image sequence. `period_s` is the nominal frame
        period. The audio sink, if any, is initialized without audio streams.
        """
        first_time_s, first_image = next(timed_images)
        height, width = first_image.planes[0].shape
        orientation = pillow_reader.orientation if pillow_reader else UPRIGHT
        is_animation = pillow_reader is not None and pillow_reader.is_animation
        self.info = VideoInfo(
            width=width,
            height=height,
            rotation_deg=orientation.rotation_deg,
            mirrored=orientation.is_flipped,
            pixel_aspect=1.0,
            timestamps_from_rate=not is_animation,
            is_image=pillow_reader is not None and not is_animation,
            period_s=period_s,
            seekable_duration_s=None,
        )
        if self._audio_sink:
            self._audio_sink.add_streams(None, None, period_s)
        timed_images = chain([(first_time_s, first_image)], timed_images)
        yield from self._select_frames(timed_images, lambda image: letterbox_image(image, width, height))

    def _select_frames[RawFrame](
        self,
        timed_frames: Iterable[tuple[float, RawFrame]],
        convert_frame: Callable[[RawFrame], YuvImage],
        expected_frame_count: float = math.inf,
        first_frame_index: int = 0,
    ) -> Iterator[Frame]:
        """Convert and yield the frames in the time range that no earlier pass has yielded, and update the progress.

        `timed_frames` are (time in seconds, frame) pairs, whose indices count from `first_frame_index`. The iteration
        ends at the end of the range or the segment, after `stop`, and when the decoder needs a fallback. The progress
        is a fraction of `expected_frame_count`. Raises InputChangedError if the input was replaced.
        """
        for frame_index, (time_s, frame) in enumerate(timed_frames, first_frame_index):
            self._last_time_s = time_s
            if time_s >= self._end_s or self._is_stopped or (self._decoder and self._decoder.needs_fallback):
                break
            self.decoded_frame_count = max(self.decoded_frame_count, frame_index + 1)
            self._progress_fraction = max(self._progress_fraction, min(1.0, (frame_index + 1) / expected_frame_count))
            if not self._decoder:  # a decoder reports progress itself
                self._report_progress()
            if time_s >= self._start_s and frame_index >= self._next_frame_index:
                self._input_version.verify_status()  # after decoding, so that no frame of another version is yielded
                yield Frame(frame_index, time_s, upload_image(convert_frame(frame), self._device))
                self._next_frame_index = frame_index + 1
                self.has_more_frames = time_s >= self._segment.end_s
                if self.has_more_frames:
                    break

    def _report_progress(self) -> None:
        """Call `on_progress` with the decoded fraction of the input, from 0 to 1."""
        self._on_progress(self._progress_fraction)

    def _decode_with_fallback(self, file: BinaryIO, requested_config: _DecoderConfig) -> Iterator[Frame]:
        """Yield the selected frames of `file`, decoded by FFmpeg.

        If a decoder fails or detects corruption, the next slower one continues at that frame: NVDEC falls back to
        multithreaded software decoding, and that to one thread. A pipe, or any input with an audio sink, can be read
        only once, and is decoded with one thread. Raises InputError if single-threaded decoding fails.
        """
        can_restart = self._path != STDIO_PATH and self._path.is_file() and not self._audio_sink
        remaining_configs = [REFERENCE_CONFIG]
        if can_restart:
            software_config = requested_config._replace(gpu_index=None)
            remaining_configs = list(dict.fromkeys([requested_config, software_config, REFERENCE_CONFIG]))
        can_skip = can_restart and self._start_s >= MIN_SKIP_S and not self._needs_seek
        while remaining_configs:
            config = remaining_configs.pop(0)
            try:
                is_complete = yield from self._decode_pass(file, config, can_skip)
                if is_complete:
                    break
            except UnreliableCountError:
                can_skip = False
                remaining_configs.insert(0, config)
            except InputError:
                if config == REFERENCE_CONFIG:
                    raise
            finally:
                if self._decoder:
                    self.has_shifted_timestamps = self._decoder.has_shifted_timestamps
                    self._corruption_message = self._decoder.damage
                    self._decoder = None
            file.seek(0)

    def _decode_pass(self, file: BinaryIO, config: _DecoderConfig, can_skip: bool) -> Generator[Frame, None, bool]:
        """Decode `file` once with `config`, yield the frames not yet yielded, and return whether none is missing.

        With `can_skip`, the packets before the start are not decoded, and UnreliableCountError may be raised before
        the first frame is yielded. Sets `info`, `decoder_name` and `_decoder`. Raises InputError or SeekError.
        """
        path = self._path
        monitor = FramingMonitor(file)
        with open_stream(path, config.gpu_index, self._device.is_cuda, monitor.wrap_file()) as (container, stream):
            decoder = VideoDecoder(
                container, stream, self._report_progress, config.thread_count, self._audio_sink, monitor
            )
            self._decoder = decoder
            first_frame, first_frame_index, timed_frames = self._start_decoding(decoder, can_skip)
            # Some headers do not state the size, so it is checked again here.
            check_frame_size(path, first_frame.width, first_frame.height, float(stream.sample_aspect_ratio or 1))
            converter = FrameConverter(first_frame, config.thread_count)
            convert_frame = _create_convert_function(converter, path, stream.codec_context)
            self.info = build_stream_info(path, container, stream, first_frame, converter.orientation)
            self.decoder_name = "nvdec" if decoder.is_nvdec_frame(first_frame) else "cpu"
            expected_frame_count = self._estimate_pass_frame_count(estimate_frame_count(path, container, stream))
            if self.info.is_image:  # a photograph may contain a depth map or gain map as a second image
                timed_frames = islice(timed_frames, 1)
            try:
                if self._needs_seek:
                    timed_frames = decoder.seek_to_time(self._segment.start_s)
                yield from self._select_frames(timed_frames, convert_frame, expected_frame_count, first_frame_index)
            except MemoryError:  # av.MemoryError is also an FFmpegError
                raise
            except av.FFmpegError as error:
                error_type = SeekError if self._needs_seek and self._next_frame_index == 0 else InputError
                raise error_type(f"{path}: FFmpeg cannot convert its pixel format ({error.strerror})") from error
            if self.has_more_frames:
                return True
            return not (decoder.needs_fallback or (self.has_ended and decoder.has_lost_last_frames))

    def _start_decoding(
        self, decoder: VideoDecoder, can_skip: bool
    ) -> tuple[av.VideoFrame, int, Iterator[TimedVideoFrame]]:
        """Return the stream's first frame, the index at which decoding continues, and the frames from that index.

        With `can_skip`, that index is of the last keyframe before the start time, and UnreliableCountError may be
        raised. Otherwise it is 0, and InputError is raised if no frame decodes.
        """
        if can_skip:
            return decoder.skip_to_time(self._start_s)
        timed_frames = decoder.iter_timed_frames()
        time_s, first_frame = next(timed_frames, (0.0, None))
        if first_frame is None:
            raise InputError(
                f"{self._path}: no frame decodes: it is damaged, not a video, or over {MAX_SIDE_PX}x{MAX_SIDE_PX}"
            )
        return first_frame, 0, chain([(time_s, first_frame)], timed_frames)

    def _estimate_pass_frame_count(self, stream_frame_count: int | None) -> float:
        """Return the estimated frame count from the segment's start to the end of the pass, or infinity if unknown."""
        period_s = self.info.period_s
        end_frame_index = min(stream_frame_count or math.inf, min(self._end_s, self._segment.end_s) / period_s)
        return max(1, end_frame_index - max(0, self._segment.start_s) / period_s)


def _create_convert_function(
    converter: FrameConverter, path: Path, context: VideoCodecContext
) -> Callable[[av.VideoFrame], YuvImage]:
    """Return a function that converts a frame of `path` with `converter`.

    For a frame whose size differs from the first, it passes the current pixel aspect of `context` divided by the
    initial one.
    """
    first_pixel_aspect = context.sample_aspect_ratio or 1

    def convert_frame(frame: av.VideoFrame) -> YuvImage:
        """Return `frame` as a YUV image. Raises InputError if its size has changed to one over the limit."""
        if (frame.width, frame.height) == converter.size_px:
            return converter.convert_frame(frame)
        new_pixel_aspect = context.sample_aspect_ratio or 1
        check_frame_size(path, frame.width, frame.height, float(new_pixel_aspect))
        return converter.convert_frame(frame, float(new_pixel_aspect / first_pixel_aspect))

    return convert_frame


def _load_first_image(path: Path) -> tuple[YuvImage, str | None]:
    """Return the first image in the file at `path`, and its corruption message or None. Raises InputError."""
    with open_video(path) as reader:
        return next(iter(reader)).image, reader.damage


def _ignore_progress(fraction: float) -> None:
    """Do nothing. This is the default ProgressCallback."""


@contextmanager
def open_video(
    path: Path,
    start_s: float | None = None,
    end_s: float | None = None,
    on_progress: ProgressCallback = _ignore_progress,
    threads: int = 1,
    gpu: int | None = None,
    audio_sink: AudioSink | None = None,
    segment: Segment = FULL_SEGMENT,
    device: Device = CPU,
    sequence_fps: float | None = None,
    version: InputVersion | None = None,
) -> Iterator[VideoReader]:
    """Open the input at `path` (`-` is standard input), and yield a reader of its frames. Raises InputError.

    start_s       earlier frames are not yielded, but they are counted, so that later ones keep their indices
    end_s         the first frame at or after this time ends the iteration
    on_progress   is called with the decoded fraction of the input, possibly on the prefetch thread
    threads       the number of decoder threads; with more than one, a pipe or a GPU, a thread prefetches frames
    gpu           the index of the GPU that decodes, if it supports the codec
    audio_sink    receives the audio packets
    segment       the reader seeks to its start, and frame indices count from there
    device        the device that stores the frames' planes
    sequence_fps  makes a directory an image sequence with this frame rate
    version       the expected state of the input, by default that of `get_input_version`

    If the input differs from `version`, opening it, iterating or leaving the block raises InputChangedError. A failed
    allocation in the block is raised as InputMemoryError.
    """
    version = version or get_input_version(path)
    config = _DecoderConfig(threads, gpu)
    with translate_memory_errors(path):
        try:
            reader = VideoReader(
                path, start_s, end_s, on_progress, config, audio_sink, segment, device, sequence_fps, version
            )
            with closing(reader):
                yield reader
        except InputError:
            version.check_for_appended_data()  # a replaced input would be the cause, so it is reported instead
            raise
        version.check_for_appended_data()
