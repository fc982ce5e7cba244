"""Detects byte ranges of a file that are overwritten or missing, and that the demuxer skips without an error.

A unit is one element, tag, page, packet or box of the container format, whose length determines where the next starts.
A gap in the timestamps does not prove corruption, since variable-rate video has those. Only the container's structure
does.
"""

import io
from typing import Any, BinaryIO

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from facetrail.video.container import get_format_name
from facetrail.video.framing import (
    DETECTION_BYTES,
    NEEDS_MORE_DATA,
    UNIT_HEADER_BYTES,
    EndOfFramingError,
    Framing,
    InvalidFramingError,
    MatroskaFraming,
    detect_framing,
)

# The size of the read at each unverified offset: many small units at once, but little of a large frame's payload.
READ_BLOCK_BYTES = 1 << 14
# Invalid data after the last packet counts as corruption from this size. Tags and the padding of a sector are smaller.
MIN_TRAILING_CORRUPT_BYTES = 4096
# The maximum size of a NUT syncpoint and a frame header between two packets.
NUT_OVERHEAD_BYTES = 64
AVI_CHUNK_HEADER_BYTES = 8


class _ObservedPipe(io.RawIOBase):
    """A wrapper of `pipe` that passes all data that is read to `monitor`."""

    def __init__(self, pipe: BinaryIO, monitor: FramingMonitor) -> None:
        self._pipe = pipe
        self._monitor = monitor

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        """Read up to `size` bytes from the pipe, pass them to the monitor, and return them."""
        data = self._pipe.read(size)
        self._monitor.feed_data(data)
        return data


class FramingMonitor:
    """Verifies the framing of `file`, its sequence of container units, as far as it is demuxed.

    `framing` is the parser for the detected format, and `invalid_offset` the byte offset of the first invalid unit.
    Each is None until there is one.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._is_seekable = file.seekable()
        self._is_active = True
        self._unit_offset = 0  # of the next unit to verify
        self._buffer = b""  # the data from that offset
        self._feed_offset = 0  # of the next byte that `feed_data` gets
        self.framing: Framing | None = None
        self.invalid_offset: int | None = None

    def wrap_file(self) -> Any:
        """Return the file for the demuxer to read. A pipe is verified as it is read, since it can't be read twice."""
        return self._file if self._is_seekable else _ObservedPipe(self._file, self)

    def feed_data(self, data: bytes) -> None:
        """Verify the units in `data`, which follows the data of the previous call.

        The first DETECTION_BYTES set `framing`. An invalid unit sets `invalid_offset` and stops verification.
        """
        skipped_bytes = max(0, self._unit_offset - self._feed_offset)
        self._feed_offset += len(data)
        if not self._is_active:
            return
        self._buffer += data[skipped_bytes:]
        if self.framing is None:
            if len(self._buffer) < DETECTION_BYTES:
                return
            self.framing = detect_framing(self._buffer)
            if self.framing is None:
                self.stop_verification()
                return
            self._unit_offset = self.framing.start_offset
            self._buffer = self._buffer[self._unit_offset :]
        self._verify_buffer(self.framing)

    def _verify_buffer(self, framing: Framing) -> None:
        """Parse the buffered container units with `framing`, and remove them from the buffer.

        Verification stops at an invalid unit, which sets `invalid_offset`, and on EndOfFramingError.
        """
        data = memoryview(self._buffer)
        try:
            while len(data) >= UNIT_HEADER_BYTES:
                unit_bytes = framing.parse_unit_size(data, self._unit_offset)
                if unit_bytes == NEEDS_MORE_DATA:
                    break
                self._unit_offset += unit_bytes
                data = data[unit_bytes:]
            self._buffer = bytes(data)
        except InvalidFramingError:
            self.invalid_offset = self._unit_offset
            self.stop_verification()
        except EndOfFramingError:
            self.stop_verification()

    def verify_until(self, offset: int) -> None:
        """Read and verify a seekable file's units that start before `offset`, and restore the file's position."""
        if not (self._is_seekable and self._is_active and self._unit_offset < offset):
            return
        position = self._file.tell()
        while self._is_active and self._unit_offset < offset:
            self._feed_offset = self._file.seek(self._unit_offset + len(self._buffer))
            data = self._file.read(READ_BLOCK_BYTES)
            if not data:
                break
            self.feed_data(data)
        self._file.seek(position)

    def resume_verification(self, offset: int) -> None:
        """Restart verification at byte `offset` of a seekable file, and clear `invalid_offset` and the buffer.

        `offset` must be the start of a container unit, such as a Matroska cluster.
        """
        self._is_active = True
        self._unit_offset = offset
        self._buffer = b""
        self.invalid_offset = None

    def stop_verification(self) -> None:
        """Ignore all further data, and free the buffer."""
        self._is_active = False
        self._buffer = b""

    def get_piped_byte_count(self) -> int:
        """Return the number of bytes read so far from a pipe, or 0 for a seekable file."""
        return 0 if self._is_seekable else self._feed_offset


class CorruptRangeDetector:
    """Checks each packet of `container`. `corrupt_offset` is the byte offset of the first corrupt range so far."""

    def __init__(self, container: InputContainer, stream: VideoStream, monitor: FramingMonitor) -> None:
        self._container = container
        self._stream = stream
        self._monitor = monitor
        self._format_name = get_format_name(container)
        self._has_seeked = False
        self._nut_header_bytes: int | None = None
        self._nut_end_offset = 0
        self.corrupt_offset: int | None = None
        monitor.verify_until(offset=1)  # reads the first block, which detects the format

    @property
    def has_shifted_timestamps(self) -> bool:
        """Whether timestamps differ from those after a seek. AVI's are a packet count, which lost packets shift."""
        return self._format_name == "avi" and self.corrupt_offset is not None

    def record_seek(self) -> None:
        """Record that the demuxer has seeked, so that the skipped bytes do not count as corrupt."""
        self._has_seeked = True

    def check_packet(self, packet: av.Packet, offset: int | None) -> None:
        """Set `corrupt_offset` if a corrupt range precedes `packet`, which is at byte `offset`."""
        if self.corrupt_offset is not None:
            return
        if self._format_name == "nut":
            self._check_nut_gap(packet, offset)
        elif offset is None:
            return
        elif self._format_name == "avi":
            self._compare_with_avi_index(packet, offset)
        elif not self._has_seeked or self._resume_after_seek(packet):
            self._monitor.verify_until(offset)
            invalid_offset = self._monitor.invalid_offset
            if invalid_offset is not None and invalid_offset < offset and self._is_framing_consistent():
                self.corrupt_offset = invalid_offset

    def check_end_of_file(self) -> None:
        """Set `corrupt_offset` if a corrupt range follows the last packet. Call it when demuxing has ended."""
        if self.corrupt_offset is not None or self._has_seeked:
            return
        size_bytes = self._monitor.get_piped_byte_count() or self._container.size or 0
        self._monitor.verify_until(size_bytes)
        invalid_offset = self._monitor.invalid_offset
        if invalid_offset is None or not self._is_framing_consistent():
            return
        if size_bytes - invalid_offset >= MIN_TRAILING_CORRUPT_BYTES:
            self.corrupt_offset = invalid_offset

    def _is_framing_consistent(self) -> bool:
        """Return whether the detected framing is the demuxer's. Raw pixels can resemble a transport stream."""
        framing = self._monitor.framing
        return framing is not None and framing.format_name == self._format_name

    def _resume_after_seek(self, packet: av.Packet) -> bool:
        """Return whether `packet` is a video packet with a timestamp, which ends the pending seek.

        If so, clear `_has_seeked`, and for Matroska restart verification at the indexed cluster at or before `packet`.
        """
        if packet.stream_index != self._stream.index or packet.pts is None:
            return False
        self._has_seeked = False
        if isinstance(self._monitor.framing, MatroskaFraming):
            entry_index = self._stream.index_entries.search_timestamp(packet.pts)
            if entry_index >= 0:
                self._monitor.resume_verification(self._stream.index_entries[entry_index].pos)
        return True

    def _compare_with_avi_index(self, packet: av.Packet, offset: int) -> None:
        """Set `corrupt_offset` if `packet` is at a higher `offset` than the index entry with its timestamp."""
        if packet.stream_index != self._stream.index or packet.dts is None:
            return
        entry_index = self._stream.index_entries.search_timestamp(packet.dts, any_frame=True)
        if entry_index < 0:
            return
        entry = self._stream.index_entries[entry_index]
        if entry.timestamp == packet.dts and offset > entry.pos + AVI_CHUNK_HEADER_BYTES:
            self.corrupt_offset = entry.pos

    def _check_nut_gap(self, packet: av.Packet, offset: int | None) -> None:
        """Set `corrupt_offset` if the gap before `packet` is larger than a repetition of the file's headers.

        `offset` is the byte offset of `packet`. Also records its end offset, and the first offset as the header size.
        """
        if offset is not None and not self._has_seeked:
            if self._nut_header_bytes is None:
                self._nut_header_bytes = offset
            elif offset - self._nut_end_offset > self._nut_header_bytes + NUT_OVERHEAD_BYTES:
                self.corrupt_offset = self._nut_end_offset
        self._nut_end_offset = max(self._nut_end_offset, offset or 0) + packet.size
