"""Skips to a late start without decoding: packets are read and counted up to the last keyframe before it.

A count of packets is a frame index only if each packet gives exactly one frame. Any packet that may violate that
raises UnreliableCountError, and the caller then decodes from the first frame.
"""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

import av
from av.video.stream import VideoStream

# Limits the packets that are buffered since the last keyframe: 10 s at 200 Mbit/s. Above it, nothing is skipped.
MAX_GOP_BYTES = 256 << 20
START_CODE = b"\0\0\1"
# An MPEG-4 packet of at most this size may be a placeholder that gives no frame. FFmpeg has the same bound.
MAX_PLACEHOLDER_BYTES = 19
FIELD_PACKET_CODECS = {"h264", "mpeg2video"}  # in these an interlaced frame may be two packets


class UnreliableCountError(Exception):
    """The number of packets may differ from the number of frames that decoding them gives."""


class ResumePoint(NamedTuple):
    """The keyframe at which decoding resumes."""

    frame_index: int
    timestamp: int  # in the stream's time base
    packets: Iterator[av.Packet | None]  # from the keyframe to the end of the stream


def _is_displayed_vp9_frame(data: memoryview) -> bool:
    """Return whether the VP9 packet `data` gives a displayed frame. Profile 3 is not parsed, and gives False."""
    is_superframe = data[-1] & 0xE0 == 0xC0  # hidden frames, and one that is shown
    show_existing_or_show_frame = 0b1010  # profile 3, whose flags are shifted by one bit, has both profile bits set
    is_profile_3 = data[0] & 0x30 == 0x30
    return data[0] >> 6 == 2 and not is_profile_3 and bool(is_superframe or data[0] & show_existing_or_show_frame)


def _has_start_code(data: memoryview) -> bool:
    """Return whether `data` starts with an MPEG start code of 3 or 4 bytes."""
    return data[:3] == START_CODE or data[:4] == b"\0" + START_CODE


# For each codec, whether a packet starts like one that contains a displayed frame. An overwritten packet does not.
FRAME_PREDICATES: dict[str, Callable[[memoryview], bool]] = {
    "h264": _has_start_code,
    "hevc": _has_start_code,
    "mpeg1video": _has_start_code,
    "mpeg2video": _has_start_code,
    "mpeg4": lambda data: _has_start_code(data) and len(data) > MAX_PLACEHOLDER_BYTES,
    "vp8": lambda data: bool(data[0] & 0x10),  # show_frame
    "vp9": _is_displayed_vp9_frame,
    "av1": lambda data: data[0] & 0x83 == 0x02 and data[0] >> 3 != 0,  # an OBU header with a type and a size field
    "mjpeg": lambda data: data[:2] == b"\xff\xd8",
    "prores": lambda data: data[4:8] == b"icpf",
    "dnxhd": lambda data: data[:2] == b"\0\0" and data[2] != 0,
    "rawvideo": lambda data: True,
}


class _NalSyntax(NamedTuple):
    """The position and the values of the type field in the first byte of an H.264 or HEVC NAL unit."""

    type_shift: int
    type_mask: int
    slice_types: range
    parameter_set_types: range
    splice_types: tuple[int, ...]  # after these, leading frames are dropped
    length_size_offset: int  # of the extradata byte that stores the size of a NAL unit's length prefix


NAL_SYNTAXES = {
    "h264": _NalSyntax(0, 0x1F, range(1, 6), range(7, 9), (), 4),
    "hevc": _NalSyntax(1, 0x3F, range(22), range(32, 35), (16, 17, 18, 36), 21),
}


class _PacketInspector:
    """Checks the packets of `stream` without decoding. A codec not in FRAME_PREDICATES raises UnreliableCountError."""

    def __init__(self, stream: VideoStream) -> None:
        codec_name = stream.codec_context.codec.canonical_name
        if codec_name not in FRAME_PREDICATES:
            raise UnreliableCountError
        self._contains_frame = FRAME_PREDICATES[codec_name]
        self._nal_syntax = None
        self._length_prefix_bytes = 0
        extradata = stream.codec_context.extradata or b""
        syntax = NAL_SYNTAXES.get(codec_name)
        if syntax and len(extradata) > syntax.length_size_offset and extradata[0] == 1:
            self._nal_syntax = syntax
            self._length_prefix_bytes = (extradata[syntax.length_size_offset] & 3) + 1

    def inspect_packet(self, packet: av.Packet) -> bool:
        """Return whether `packet` carries parameter sets. Raises UnreliableCountError if it may not give one frame."""
        if packet.is_corrupt or (packet.is_keyframe and packet.has_sidedata("new_extradata")):
            raise UnreliableCountError
        data = memoryview(packet)
        syntax = self._nal_syntax
        if syntax is None:
            if not self._contains_frame(data):
                raise UnreliableCountError
            return False
        has_slice = False
        has_parameter_sets = False
        offset = 0
        while (header_offset := offset + self._length_prefix_bytes) < len(data):
            unit_bytes = int.from_bytes(data[offset:header_offset])
            unit_type = data[header_offset] >> syntax.type_shift & syntax.type_mask
            if not unit_bytes or unit_type in syntax.splice_types:
                raise UnreliableCountError
            has_slice |= unit_type in syntax.slice_types
            has_parameter_sets |= unit_type in syntax.parameter_set_types
            offset = header_offset + unit_bytes
        if offset != len(data) or not has_slice:
            raise UnreliableCountError
        return has_parameter_sets


def find_resume_point(
    stream: VideoStream,
    packets: Iterator[av.Packet | None],
    first_frame: av.VideoFrame,
    start_timestamp: float,
    uses_dts: bool,
) -> ResumePoint:
    """Consume `packets` up to `start_timestamp`, and return the last keyframe before it. Raises UnreliableCountError.

    packets          all packets of `stream`, from the first, and then None
    first_frame      the frame with index 0
    start_timestamp  the start of the requested range, in the time base of `stream`
    uses_dts         whether the container stores only decoding timestamps
    """
    context = stream.codec_context
    inspector = _PacketInspector(stream)
    first_timestamp = first_frame.dts if uses_dts else first_frame.pts
    may_have_field_packets = first_frame.interlaced_frame and context.name in FIELD_PACKET_CODECS
    if first_timestamp is None or may_have_field_packets or (uses_dts and context.has_b_frames):
        raise UnreliableCountError
    gop_packets: list[av.Packet | None] = []  # the packets since the keyframe
    gop_bytes = 0
    keyframe_index = 0
    keyframe_timestamp: int | None = None
    frame_count = 0
    max_timestamp = first_timestamp - 1
    needs_parameter_sets = False
    for packet_index, packet in enumerate(packets):
        if packet is None:
            gop_packets.append(packet)
            break
        timestamp = packet.dts if uses_dts else packet.pts
        is_keyframe = packet.is_keyframe
        is_displayed = not packet.is_discard  # an edit list discards the others
        starts_without_keyframe = packet_index == 0 and not is_keyframe
        if timestamp is None or (is_displayed and timestamp < first_timestamp) or starts_without_keyframe:
            raise UnreliableCountError
        if (is_displayed and timestamp >= start_timestamp) or gop_bytes > MAX_GOP_BYTES:
            gop_packets.append(packet)
            break
        has_parameter_sets = inspector.inspect_packet(packet)
        # Once parameter sets have changed in a skipped packet, decoding can resume only where they are repeated.
        needs_parameter_sets |= has_parameter_sets and packet_index > 0
        is_self_contained = is_keyframe and (has_parameter_sets or not needs_parameter_sets)
        if is_self_contained and is_displayed and timestamp > max_timestamp:
            gop_packets.clear()
            gop_bytes = 0
            keyframe_index = frame_count
            keyframe_timestamp = timestamp
        gop_packets.append(packet)
        gop_bytes += packet.size
        if is_displayed:
            frame_count += 1
            max_timestamp = max(max_timestamp, timestamp)
            if keyframe_timestamp is not None and timestamp < keyframe_timestamp:
                keyframe_index += 1  # a leading frame of an open GOP: decoded after the keyframe, but shown before it
    if keyframe_timestamp is None or gop_bytes > MAX_GOP_BYTES:
        raise UnreliableCountError
    return ResumePoint(keyframe_index, keyframe_timestamp, chain(gop_packets, packets))
