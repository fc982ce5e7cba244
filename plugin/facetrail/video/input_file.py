"""Opens an input as a binary file, from a path or from standard input."""

import io
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, BinaryIO

from facetrail.core.errors import InputError
from facetrail.core.output import STDIO_PATH, get_url_error_message

BOX_HEADER_BYTES = 8  # an MP4 box starts with its size and its type, 4 bytes each
LEADING_BOX_TYPES = b"ftyp", b"free", b"wide", b"skip", b"uuid"  # these may precede an MP4's index or media data
MAX_LEADING_BOX_BYTES = 1 << 20  # limits the size of such a box that is buffered from a pipe
TIFF_SIGNATURES = b"II*\0", b"MM\0*"


class _PrefixedPipe(io.RawIOBase):
    """A reader that returns `prefix`, the bytes already consumed from `pipe`, and then the remainder of `pipe`."""

    def __init__(self, prefix: bytes, pipe: BinaryIO) -> None:
        self._prefix = io.BytesIO(prefix)
        self._pipe = pipe

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        """Return up to `size` bytes of the prefix, or of the pipe once the prefix is consumed."""
        return self._prefix.read(size) or self._pipe.read(size)


def _read_exactly(pipe: BinaryIO, size_bytes: int) -> bytes:
    """Read `size_bytes` bytes from `pipe`. The result is shorter only at the end of the pipe."""
    data = b""
    while len(data) < size_bytes:
        chunk = pipe.read(size_bytes - len(data))
        if not chunk:
            break
        data += chunk
    return data


def _probe_pipe(pipe: BinaryIO) -> tuple[bytes, bool]:
    """Read the start of `pipe`, and return the consumed bytes and whether the format needs seeking.

    TIFF, WebP and HEIF need it, and so does an MP4 or MOV whose index follows its media data.
    """
    prefix = _read_exactly(pipe, BOX_HEADER_BYTES)
    box_header = prefix
    while box_header[4:] in LEADING_BOX_TYPES:
        box_bytes = int.from_bytes(box_header[:4])
        if not BOX_HEADER_BYTES <= box_bytes < MAX_LEADING_BOX_BYTES:
            break
        prefix += _read_exactly(pipe, box_bytes)  # the payload, and the next box's header
        next_header = prefix[-BOX_HEADER_BYTES:]
        box_header = b"" if next_header == box_header else next_header  # it is unchanged at the end of the pipe
    if prefix.startswith(b"RIFF"):
        prefix += _read_exactly(pipe, 4)
    needs_seeking = box_header[4:] in (b"mdat", b"meta") or prefix[8:12] == b"WEBP" or prefix[:4] in TIFF_SIGNATURES
    return prefix, needs_seeking


@contextmanager
def open_input(path: Path) -> Iterator[BinaryIO]:
    """Yield `path` (`-` is standard input) as an unbuffered binary file. Raises InputError.

    A pipe whose format needs seeking is first copied to a temporary file.
    """
    with ExitStack() as stack:
        try:
            file: Any = stack.enter_context(
                open(0 if path == STDIO_PATH else path, "rb", buffering=0, closefd=path != STDIO_PATH)
            )
            if path == STDIO_PATH and file.isatty():
                raise InputError("-: standard input is a terminal; pipe a video into it")
            if path != STDIO_PATH and path.is_file() and path.stat().st_size == 0:
                raise InputError(f"{path}: the file is empty")
            if not file.seekable():
                prefix, needs_seeking = _probe_pipe(file)
                file = _PrefixedPipe(prefix, file)
                if needs_seeking:
                    temporary_file = stack.enter_context(TemporaryFile())
                    shutil.copyfileobj(file, temporary_file)
                    file = temporary_file
                    file.seek(0)
        except OSError as error:
            raise InputError(get_url_error_message(path) or f"{path}: {error.strerror}") from error
        yield file
