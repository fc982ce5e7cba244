"""Parses the framing of container formats: a sequence of units that each state their own length.

A unit is an element, tag, page, packet or box, depending on the format. After an invalid unit, FFmpeg's demuxers search
for the next valid one and raise nothing. At most they write to FFmpeg's log, which is global to the process and belongs
to the calling program. So the units are verified here.
"""

import zlib
from abc import ABC, abstractmethod

# No unit's header is longer, apart from an Ogg page's and an ASF file's.
UNIT_HEADER_BYTES = 32
NEEDS_MORE_DATA = 0


class InvalidFramingError(Exception):
    """No valid unit starts at the offset where the previous one ended."""


class EndOfFramingError(Exception):
    """The rest of the file has no framing that can be verified."""


class Framing(ABC):
    """The parser of one file's framing."""

    format_name: str  # FFmpeg's name for the demuxer
    start_offset = 0  # of the first unit

    @abstractmethod
    def parse_unit_size(self, data: memoryview, offset: int) -> int:
        """Return the distance in bytes from the unit at file `offset` to the next one, or NEEDS_MORE_DATA.

        `data` starts at `offset` and has at least UNIT_HEADER_BYTES. Raises InvalidFramingError or EndOfFramingError.
        """


class MatroskaFraming(Framing):
    """EBML elements. Segments and clusters are entered, and all other elements are skipped."""

    format_name = "matroska"
    EBML_HEADER = 0x1A45DFA3
    SEGMENT = 0x18538067
    CLUSTER = 0x1F43B675
    # SeekHead, Info, Tracks, Cues, Chapters, Attachments and Tags
    SEGMENT_CHILDREN = 0x114D9B74, 0x1549A966, 0x1654AE6B, 0x1C53BB6B, 0x1043A770, 0x1941A469, 0x1254C367
    # Timestamp, SilentTracks, Position, PrevSize, SimpleBlock, BlockGroup, EncryptedBlock, Void and CRC-32
    CLUSTER_CHILDREN = 0xE7, 0x5854, 0xA7, 0xAB, 0xA3, 0xA0, 0xAF, 0xEC, 0xBF
    ELEMENT_IDS = frozenset([EBML_HEADER, SEGMENT, CLUSTER, *SEGMENT_CHILDREN, *CLUSTER_CHILDREN])

    def __init__(self) -> None:
        self._segment_end_offset: int | None = None

    def parse_unit_size(self, data: memoryview, offset: int) -> int:
        """Return the size in bytes of the element in `data`, or only of its header for a segment or cluster.

        Raises InvalidFramingError for an unknown id or an invalid size, and EndOfFramingError after the segment's end.
        """
        # An id and a size each state their length by the leading zeros of their first byte.
        id_bytes = 9 - data[0].bit_length()
        element_id = int.from_bytes(data[:id_bytes])
        if element_id == self.EBML_HEADER:
            self._segment_end_offset = None
        elif self._segment_end_offset is not None and offset >= self._segment_end_offset:
            raise EndOfFramingError
        if element_id not in self.ELEMENT_IDS or not data[id_bytes]:
            raise InvalidFramingError
        size_field_bytes = 9 - data[id_bytes].bit_length()
        header_bytes = id_bytes + size_field_bytes
        unknown_size = (1 << 7 * size_field_bytes) - 1
        payload_bytes = int.from_bytes(data[id_bytes:header_bytes]) & unknown_size
        if element_id == self.SEGMENT and payload_bytes not in (0, unknown_size):
            self._segment_end_offset = offset + header_bytes + payload_bytes
        if element_id in (self.SEGMENT, self.CLUSTER):
            return header_bytes
        return header_bytes + payload_bytes


class FlvFraming(Framing):
    """Tags: an 11-byte header, the payload, and the tag's size in 4 bytes."""

    format_name = "flv"
    TAG_TYPES = 8, 9, 15, 18  # audio, video, AMF3 data and script data

    def parse_unit_size(self, data: memoryview, offset: int) -> int:
        """Return the size in bytes of the file header or tag in `data`, including its trailing size field.

        Raises InvalidFramingError if the type is not in TAG_TYPES.
        """
        if data[:3] == b"FLV":
            return int.from_bytes(data[5:9]) + 4
        if data[0] not in self.TAG_TYPES:
            raise InvalidFramingError
        return 11 + int.from_bytes(data[1:4]) + 4


class OggFraming(Framing):
    """Pages. FFmpeg drops one whose checksum is wrong, so that and each stream's page numbers are verified too."""

    format_name = "ogg"
    REVERSED_BITS = bytes(int(f"{value:08b}"[::-1], 2) for value in range(256))
    FIRST_PAGE_FLAG = 2

    def __init__(self) -> None:
        self._next_page_numbers: dict[bytes, int] = {}  # by the stream's serial number

    def parse_unit_size(self, data: memoryview, offset: int) -> int:
        """Return the size in bytes of the page in `data` after verifying it, or NEEDS_MORE_DATA.

        Records the stream's next page number. Raises InvalidFramingError for a wrong signature, number or checksum.
        """
        if data[:4] != b"OggS":
            raise InvalidFramingError
        header_bytes = 27 + data[26]
        page_bytes = header_bytes + sum(data[27:header_bytes])
        if len(data) < page_bytes:
            return NEEDS_MORE_DATA
        page = bytes(data[:page_bytes])
        serial_number = page[14:18]
        page_number = int.from_bytes(page[18:22], "little")
        # A recording of a live stream has the header pages, and then continues at any number.
        has_media = int.from_bytes(page[6:14], "little", signed=True) > 0
        if page[5] & self.FIRST_PAGE_FLAG:
            self._next_page_numbers.pop(serial_number, None)
        if self._next_page_numbers.get(serial_number, page_number) != page_number or not self._has_valid_checksum(page):
            raise InvalidFramingError
        if has_media or serial_number in self._next_page_numbers:
            self._next_page_numbers[serial_number] = page_number + 1
        return page_bytes

    def _has_valid_checksum(self, page: bytes) -> bool:
        """Return whether `page` matches its CRC-32, which is zlib's with reversed bits and without inversions."""
        message = (page[:22] + bytes(4) + page[26:]).translate(self.REVERSED_BITS)
        checksum = zlib.crc32(message, 0xFFFFFFFF) ^ 0xFFFFFFFF
        return checksum.to_bytes(4).translate(self.REVERSED_BITS) == page[22:26]


def _get_packet_run_size(data: memoryview, packet_bytes: int, sync_byte: bytes) -> int:
    """Return the total size in bytes of the consecutive packets at the start of `data` that begin with `sync_byte`.

    Each has `packet_bytes` bytes, and the last may extend beyond `data`. Raises InvalidFramingError if there is none.
    """
    first_bytes = bytes(data[::packet_bytes])
    packet_count = len(first_bytes) - len(first_bytes.lstrip(sync_byte))
    if not packet_count:
        raise InvalidFramingError
    return packet_count * packet_bytes


class TransportStreamFraming(Framing):
    """Packets of one size with a sync byte. FFmpeg itself flags a jump of the continuity counter."""

    format_name = "mpegts"
    PACKET_SIZES_BYTES = 188, 192, 204
    SYNC_BYTE = b"\x47"

    def __init__(self, start_offset: int, packet_bytes: int) -> None:
        self.start_offset = start_offset
        self._packet_bytes = packet_bytes

    def parse_unit_size(self, data: memoryview, offset: int) -> int:
        """Return the size in bytes of the consecutive valid packets at the start of `data`.

        Raises InvalidFramingError if `data` does not start with SYNC_BYTE.
        """
        return _get_packet_run_size(data, self._packet_bytes, self.SYNC_BYTE)


class ProgramStreamFraming(Framing):
    """Pack headers and PES packets, with zeros as padding between them."""

    format_name = "mpeg"
    END_CODE = 0xB9
    PACK_HEADER = 0xBA
    DVD_SECTOR_BYTES = 2048  # less padding than this can't have replaced a pack
    VIDEO_CD_SECTOR_BYTES = 2324  # a Video CD is padded with entire sectors of zeros
    VIDEO_CD_AUDIO_PADDING_BYTES = 20

    def __init__(self) -> None:
        self._padding_bytes = 0

    def parse_unit_size(self, data: memoryview, offset: int) -> int:
        """Return the size in bytes of the padding, end code, pack header or PES packet at the start of `data`.

        Raises InvalidFramingError for an invalid start code, or if the zeros before it are too long to be padding.
        """
        if data[:3] == b"\0\0\0":
            # The last two zeros may belong to a start code.
            zero_count = len(data) - len(bytes(data).lstrip(b"\0")) - 2
            self._padding_bytes += zero_count
            return zero_count
        is_video_cd = self._padding_bytes % self.VIDEO_CD_SECTOR_BYTES in (0, self.VIDEO_CD_AUDIO_PADDING_BYTES)
        is_padding_valid = self._padding_bytes < self.DVD_SECTOR_BYTES or is_video_cd
        self._padding_bytes = 0
        if data[:3] != b"\0\0\1" or data[3] < self.END_CODE or not is_padding_valid:
            raise InvalidFramingError
        if data[3] == self.END_CODE:
            return 4
        if data[3] == self.PACK_HEADER:
            is_mpeg2 = data[4] >> 6 == 1
            return 14 + (data[13] & 7) if is_mpeg2 else 12
        return 6 + int.from_bytes(data[4:6])


class AsfFraming(Framing):
    """The header object, and then data packets of one size that start with the same error correction flags."""

    format_name = "asf"
    FILE_PROPERTIES_GUID = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
    PACKET_SIZE_OFFSET = 92  # in the file properties object
    DATA_HEADER_BYTES = 50
    MAX_HEADER_BYTES = 1 << 22  # limits what is buffered; a header is this large only with cover art
    SYNC_BYTE = b"\x82"

    def __init__(self) -> None:
        self._packet_bytes = 0
        self._data_end_offset: int | None = None

    def parse_unit_size(self, data: memoryview, offset: int) -> int:
        """Return the size in bytes of the headers at `offset` 0, and otherwise of consecutive valid packets.

        May return NEEDS_MORE_DATA at `offset` 0. Raises InvalidFramingError for a packet without SYNC_BYTE, and
        EndOfFramingError after the data object or for an unsupported header.
        """
        if offset == 0:
            return self._parse_header(data)
        if self._data_end_offset is not None:
            if offset >= self._data_end_offset:
                raise EndOfFramingError
            data = data[: self._data_end_offset - offset]
        return _get_packet_run_size(data, self._packet_bytes, self.SYNC_BYTE)

    def _parse_header(self, data: memoryview) -> int:
        """Read the packet size and data size, and return the first packet's offset or NEEDS_MORE_DATA.

        Raises EndOfFramingError if the header exceeds MAX_HEADER_BYTES or states no packet size, or if the first packet
        lacks SYNC_BYTE.
        """
        header_bytes = int.from_bytes(data[16:24], "little")
        first_packet_offset = header_bytes + self.DATA_HEADER_BYTES
        if header_bytes > self.MAX_HEADER_BYTES:
            raise EndOfFramingError
        if len(data) <= first_packet_offset:
            return NEEDS_MORE_DATA
        _, _, properties = bytes(data[:header_bytes]).partition(self.FILE_PROPERTIES_GUID)
        size_field_offset = self.PACKET_SIZE_OFFSET - len(self.FILE_PROPERTIES_GUID)
        self._packet_bytes = int.from_bytes(properties[size_field_offset : size_field_offset + 4], "little")
        if not self._packet_bytes or data[first_packet_offset : first_packet_offset + 1] != self.SYNC_BYTE:
            raise EndOfFramingError
        data_bytes = int.from_bytes(data[header_bytes + 16 : header_bytes + 24], "little")
        if data_bytes > self.DATA_HEADER_BYTES:  # a live stream states no size
            self._data_end_offset = header_bytes + data_bytes
        return first_packet_offset


class Mp4Framing(Framing):
    """Top-level boxes. They matter only in a fragmented file: any other has one index that lists every packet."""

    format_name = "mov"

    def __init__(self) -> None:
        self._is_fragmented = False

    def parse_unit_size(self, data: memoryview, offset: int) -> int:
        """Return the size in bytes of the box at the start of `data`.

        An invalid box raises InvalidFramingError in a fragmented file, and otherwise EndOfFramingError, as does a box
        that extends to the end of the file.
        """
        box_bytes = int.from_bytes(data[:4])
        box_type = bytes(data[4:8])
        if box_bytes == 1:
            box_bytes = int.from_bytes(data[8:16])
        is_valid_type = box_type.replace(b" ", b"").isalnum()
        if is_valid_type and box_bytes == 0:  # it extends to the end of the file
            raise EndOfFramingError
        if not is_valid_type or box_bytes < 8:
            raise InvalidFramingError if self._is_fragmented else EndOfFramingError
        self._is_fragmented |= box_type == b"moof"
        return box_bytes


class MxfFraming(Framing):
    """KLV triplets: a 16-byte key, a BER length and the value."""

    format_name = "mxf"
    KEY_PREFIX = b"\x06\x0e\x2b\x34"

    def parse_unit_size(self, data: memoryview, offset: int) -> int:
        """Return the size in bytes of the KLV triplet in `data`. Raises InvalidFramingError for an invalid key."""
        if data[:4] != self.KEY_PREFIX:
            raise InvalidFramingError
        if data[16] < 0x80:
            return 17 + data[16]
        header_bytes = 17 + (data[16] & 0x7F)
        return header_bytes + int.from_bytes(data[17:header_bytes])


# The byte offset of each signature, the signature, and the parser of its format.
SIGNATURES: list[tuple[int, bytes, type[Framing]]] = [
    (0, b"\x1a\x45\xdf\xa3", MatroskaFraming),
    (0, b"FLV", FlvFraming),
    (0, b"OggS", OggFraming),
    (0, b"\0\0\1\xba", ProgramStreamFraming),
    (0, b"\x30\x26\xb2\x75", AsfFraming),
    (4, b"ftyp", Mp4Framing),
    (0, MxfFraming.KEY_PREFIX, MxfFraming),
]
SYNC_PACKET_COUNT = 8  # this many sync bytes at the packet stride identify a transport stream
DETECTION_BYTES = (SYNC_PACKET_COUNT + 1) * max(TransportStreamFraming.PACKET_SIZES_BYTES)


def detect_framing(prefix: bytes) -> Framing | None:
    """Return a parser for the file that starts with `prefix`, which has DETECTION_BYTES, or None if there is none."""
    for offset, signature, framing_type in SIGNATURES:
        if prefix.startswith(signature, offset):
            return framing_type()
    sync_bytes = TransportStreamFraming.SYNC_BYTE * SYNC_PACKET_COUNT
    for packet_bytes in TransportStreamFraming.PACKET_SIZES_BYTES:
        for offset in range(packet_bytes):  # a capture may start inside a packet
            if prefix[offset::packet_bytes].startswith(sync_bytes):
                return TransportStreamFraming(offset, packet_bytes)
    return None
