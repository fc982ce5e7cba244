"""Reads the color description of an AVIF or HEIC file's primary image, which Pillow does not report for AVIF."""

import io
import struct
from collections.abc import Iterator
from typing import BinaryIO

FULL_BOX_HEADER_BYTES = 4  # the version and flags


def read_color_codes(file: BinaryIO) -> tuple[int, int] | None:
    """Return the H.273 codes of the primaries and the transfer function, or None if no valid `nclx` box has them.

    The position of `file` is not restored.
    """
    try:
        meta_boxes = _map_child_boxes(_read_meta_box(file)[FULL_BOX_HEADER_BYTES:])
        primary_id = int.from_bytes(meta_boxes[b"pitm"][FULL_BOX_HEADER_BYTES:])
        item_properties = _map_child_boxes(meta_boxes[b"iprp"])
        properties = _list_boxes(item_properties[b"ipco"])
        for property_index in _list_property_indices(item_properties[b"ipma"], primary_id):
            box_type, payload = properties[property_index]
            if box_type == b"colr" and payload.startswith(b"nclx"):
                primaries, transfer = struct.unpack_from(">HH", payload, 4)
                return primaries, transfer
    except LookupError, struct.error:
        return None
    return None


def _iter_boxes(file: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """Yield each box's type and payload size, with `file` positioned at its payload."""
    end_offset = file.seek(0, io.SEEK_END)
    offset = 0
    while offset + 8 <= end_offset:
        file.seek(offset)
        box_bytes, box_type = struct.unpack(">I4s", file.read(8))
        if box_bytes == 1:
            box_bytes = int.from_bytes(file.read(8))
        offset = min(end_offset, offset + box_bytes) if box_bytes >= 8 else end_offset
        yield box_type, max(0, offset - file.tell())


def _read_meta_box(file: BinaryIO) -> bytes:
    """Return the payload of the top-level `meta` box of `file`, or empty bytes if it has none."""
    return next((file.read(payload_bytes) for box_type, payload_bytes in _iter_boxes(file) if box_type == b"meta"), b"")


def _list_boxes(payload: bytes) -> list[tuple[bytes, bytes]]:
    """Return the type and payload of each child box in `payload`, in order."""
    file = io.BytesIO(payload)
    return [(box_type, file.read(payload_bytes)) for box_type, payload_bytes in _iter_boxes(file)]


def _map_child_boxes(payload: bytes) -> dict[bytes, bytes]:
    """Return the payloads of the child boxes in `payload` by their type. The last of each type is used."""
    return dict(_list_boxes(payload))


def _list_property_indices(ipma_payload: bytes, item_id: int) -> list[int]:
    """Return the zero-based indices into the `ipco` box of the properties that `ipma_payload` lists for `item_id`."""
    id_bytes = 2 if ipma_payload[0] == 0 else 4
    has_wide_indices = bool(ipma_payload[3] & 1)
    index_bytes = 2 if has_wide_indices else 1
    index_mask = 0x7FFF if has_wide_indices else 0x7F
    file = io.BytesIO(ipma_payload[FULL_BOX_HEADER_BYTES + 4 :])  # after the entry count
    while entry_id := file.read(id_bytes):
        property_count = file.read(1)[0]
        one_based_indices = [int.from_bytes(file.read(index_bytes)) & index_mask for _ in range(property_count)]
        if int.from_bytes(entry_id) == item_id:
            return [index - 1 for index in one_based_indices if index]  # 0 means no property
    return []
