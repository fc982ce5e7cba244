"""Atomic file writes: a file appears under its final name only once it is complete."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def open_atomic(path: Path, temp_path: Path) -> Iterator[BinaryIO]:
    """Yield `temp_path` opened for writing. On success, sync it to disk and rename it to `path`; else delete it."""
    try:
        with temp_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temp_path.replace(path)
    finally:
        with suppress(OSError):
            temp_path.unlink()


def write_atomic(path: Path, text: str) -> None:
    """Replace `path` atomically with `text` in UTF-8.

    The temporary file is `path` with the suffix .draft. That name is fixed, so the caller must hold the file's lock.
    """
    with open_atomic(path, path.with_suffix(".draft")) as file:
        file.write(text.encode())
