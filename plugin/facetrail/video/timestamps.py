"""Makes timestamps monotonic where recordings were concatenated or a camera's clock was reset."""

import math
from dataclasses import dataclass

import av

DISCONTINUOUS_FORMATS = {"mpegts", "mpeg", "dhav"}  # their timestamps may also jump forward
MAX_FORWARD_STEP_S = 10.0  # in those formats, a longer step is a discontinuity; this is ffmpeg's threshold
MAX_BACKWARD_STEP_S = 1.0  # in other formats, a longer step back is a discontinuity; some muxers misorder frames
SYNC_TOLERANCE_S = 1.0  # limits the time between two streams' jumps that count as the same discontinuity
# Limits the timestamp difference of adjacent audio and video packets. MPEG's buffers allow 1 s in each direction.
MAX_INTERLEAVE_S = 2.0


@dataclass
class _StreamTiming:
    """The timestamp state of one stream."""

    last_time_s: float  # the last packet's time, shifted
    step_s: float = 0.0  # from the packet before it
    shift_s: float = 0.0  # added to the stream's timestamps
    unshifted_jump_s: float = -math.inf  # the time of the last jump that was treated as an audio gap or overlap


class TimestampCorrector:
    """Shifts packet timestamps across discontinuities, by one amount for audio and video if they stay in sync.

    A jump in an audio stream that leaves it in sync with the video is a gap or an overlap, and is not shifted.
    """

    def __init__(self, format_name: str) -> None:
        is_discontinuous = format_name in DISCONTINUOUS_FORMATS
        self._min_step_s = 0.0 if is_discontinuous else -MAX_BACKWARD_STEP_S
        self._max_step_s = MAX_FORWARD_STEP_S if is_discontinuous else math.inf
        self._timings: dict[int, _StreamTiming] = {}  # by stream index
        self._video_timing: _StreamTiming | None = None
        self._latest_shift_s = 0.0

    def correct_packet(self, packet: av.Packet, time_base_s: float) -> None:
        """Shift the timestamps of `packet`, whose time base is `time_base_s`, in place."""
        # Packets that an edit list discards overlap the previous edit's timestamps, and give no frames.
        if packet.dts is None or not time_base_s or packet.is_discard:
            return
        time_s = packet.dts * time_base_s
        timing = self._timings.get(packet.stream_index)
        if timing is None:
            timing = _StreamTiming(time_s)
            self._timings[packet.stream_index] = timing
            if self._video_timing is None and packet.stream and packet.stream.type == "video":
                self._video_timing = timing
        if not self._min_step_s <= time_s + timing.shift_s - timing.last_time_s <= self._max_step_s:
            self._update_shift(timing, packet, time_s, time_base_s)
        timing.step_s = time_s + timing.shift_s - timing.last_time_s
        timing.last_time_s = time_s + timing.shift_s
        shift_ticks = round(timing.shift_s / time_base_s)
        if shift_ticks:
            packet.dts += shift_ticks
            if packet.pts is not None:
                packet.pts += shift_ticks

    def _update_shift(self, timing: _StreamTiming, packet: av.Packet, time_s: float, time_base_s: float) -> None:
        """Update `timing.shift_s` for `packet`, whose unshifted `time_s` does not follow the previous packet's.

        Audio within MAX_INTERLEAVE_S of the video gets the video's shift. Any other packet gets `_latest_shift_s`,
        which is first recomputed unless it already continues the stream within SYNC_TOLERANCE_S.
        """
        video_timing = self._video_timing
        is_audio = packet.stream is not None and packet.stream.type == "audio"
        if (
            is_audio
            and video_timing
            and abs(time_s + video_timing.shift_s - video_timing.last_time_s) < MAX_INTERLEAVE_S
        ):
            timing.shift_s = video_timing.shift_s
            timing.unshifted_jump_s = time_s + video_timing.shift_s
            return
        if not 0 < time_s + self._latest_shift_s - timing.last_time_s < SYNC_TOLERANCE_S:
            duration_s = max((packet.duration or 0) * time_base_s or timing.step_s, time_base_s)
            self._latest_shift_s = timing.last_time_s + duration_s - time_s
        if timing is video_timing:
            self._shift_leading_audio(video_timing, time_s)
        timing.shift_s = self._latest_shift_s

    def _shift_leading_audio(self, video_timing: _StreamTiming, time_s: float) -> None:
        """Assign `_latest_shift_s` to the audio streams that reached a discontinuity before the video did.

        Those treated it as a gap or an overlap. `time_s` is the video's unshifted time after the discontinuity.
        """
        for timing in self._timings.values():
            if abs(timing.unshifted_jump_s - (time_s + video_timing.shift_s)) < SYNC_TOLERANCE_S:
                timing.shift_s = self._latest_shift_s
