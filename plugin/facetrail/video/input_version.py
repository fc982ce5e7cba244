"""Detecting that an input was replaced or rewritten while it is read, or between two passes over it."""

import os
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from facetrail.core.errors import InputChangedError
from facetrail.core.filenames import list_sequence_images
from facetrail.core.output import STDIO_PATH

# Evenly spaced samples of the content reveal a rewrite that restores the size and the modification time.
SAMPLE_COUNT = 16  # limits the number of reads in a check, whatever the file's size
SAMPLE_BYTES = 1024  # limits the size of each read


class FileStatus(NamedTuple):
    """The fields of `os.stat` that change with the content. `st_ctime` also changes with chmod and links."""

    size_bytes: int
    modified_ns: int
    inode: int


def _read_file_status(path: Path) -> FileStatus:
    """Return the size, modification time and inode of `path`. Raises OSError."""
    status = os.stat(path)
    return FileStatus(status.st_size, status.st_mtime_ns, status.st_ino)


def _read_checksums(path: Path, size_bytes: int) -> tuple[int, ...]:
    """Return the CRC-32 of SAMPLE_COUNT evenly spaced byte ranges in the first `size_bytes` bytes of `path`.

    The last range ends at `size_bytes`. Raises OSError.
    """
    sample_bytes = min(SAMPLE_BYTES, size_bytes)
    checksums = []
    with path.open("rb", buffering=0) as file:
        for sample_index in range(SAMPLE_COUNT):
            file.seek((size_bytes - sample_bytes) * sample_index // (SAMPLE_COUNT - 1))
            checksums.append(zlib.crc32(file.read(sample_bytes)))
    return tuple(checksums)


class InputVersion:
    """A snapshot of the state of an input. This base class is for pipes and devices, and detects no change."""

    def check_for_appended_data(self) -> bool:
        """Check that the input still starts with the data of this version, and return True if data was appended.

        Returns False if the input is unchanged, or if reading it raises OSError: after a move or a deletion, its open
        descriptor still gives the same data. Raises InputChangedError if the earlier data was replaced. This base class
        always returns False.
        """
        return False

    def verify_status(self) -> None:
        """Raise InputChangedError if the input was replaced, but read nothing while its FileStatus is unchanged.

        It is fast enough to call for each frame. Only the version of a regular file checks anything.
        """

    def make_portable(self) -> InputVersion | None:
        """Return a version that ignores the inode number, for another machine, or None if this is not a file."""
        return None


@dataclass(frozen=True)
class _FileVersion(InputVersion):
    """The status and sampled checksums of a regular file."""

    path: Path
    status: FileStatus
    checksums: tuple[int, ...]
    compares_inode: bool = True

    def check_for_appended_data(self) -> bool:
        """Return True if data was appended to the file, and False if it is unchanged or reading raises OSError.

        Raises InputChangedError for any other change of its status or sampled checksums.
        """
        try:
            status = self._read_comparable_status()
            checksums = _read_checksums(self.path, self.status.size_bytes)
        except OSError:
            return False
        if status == self.status and checksums == self.checksums:
            return False
        # A recorder updates the header while it appends, so only the former end of the file has to match.
        is_longer = status.inode == self.status.inode and status.size_bytes > self.status.size_bytes
        if is_longer and checksums[-1] == self.checksums[-1]:
            return True
        raise InputChangedError(self.path)

    def verify_status(self) -> None:
        """Compare the content if the FileStatus has changed, which may raise InputChangedError. Ignore OSError."""
        try:
            is_unchanged = self._read_comparable_status() == self.status
        except OSError:
            return
        if not is_unchanged:
            self.check_for_appended_data()

    def make_portable(self) -> InputVersion:
        """Return a copy that ignores the inode number."""
        return replace(self, compares_inode=False)

    def _read_comparable_status(self) -> FileStatus:
        """Return the file's current status, with the recorded inode number unless `compares_inode` is set."""
        status = _read_file_status(self.path)
        return status if self.compares_inode else status._replace(inode=self.status.inode)


@dataclass(frozen=True)
class _SequenceVersion(InputVersion):
    """The names and statuses of the images in a directory, in numeric order."""

    path: Path
    image_statuses: list[tuple[str, FileStatus]]

    def check_for_appended_data(self) -> bool:
        """Return True if images were appended, and False if the list is unchanged or listing raises OSError.

        Raises InputChangedError if the recorded `image_statuses` are not a prefix of the current ones.
        """
        try:
            current_statuses = _list_image_statuses(self.path)
        except OSError:
            return False
        if current_statuses[: len(self.image_statuses)] != self.image_statuses:
            raise InputChangedError(self.path)
        return len(current_statuses) > len(self.image_statuses)


def _list_image_statuses(directory: Path) -> list[tuple[str, FileStatus]]:
    """Return the name and status of each existing image in `directory`, in numeric order. Raises OSError."""
    return [(path.name, _read_file_status(path)) for path in list_sequence_images(directory) if os.path.exists(path)]


_pinned_input = ContextVar[tuple[Path, InputVersion] | None]("pinned_input", default=None)


def get_input_version(path: Path) -> InputVersion:
    """Return the version that `pin_input` has recorded for `path` in this thread, or else its current version.

    For a pipe, a device, or a path that raises OSError, it is a base InputVersion, which detects no change.
    """
    pinned_input = _pinned_input.get()
    if pinned_input and pinned_input[0] == path:
        return pinned_input[1]
    if path == STDIO_PATH:
        return InputVersion()
    try:
        mode = os.stat(path).st_mode
        if stat.S_ISDIR(mode):
            return _SequenceVersion(path, _list_image_statuses(path))
        if stat.S_ISREG(mode):
            status = _read_file_status(path)
            return _FileVersion(path, status, _read_checksums(path, status.size_bytes))
    except OSError:
        pass  # opening the input reports the cause
    return InputVersion()


@contextmanager
def pin_input(path: Path) -> Iterator[None]:
    """Record the version of `path`, which `get_input_version` then returns in this thread until the block exits."""
    token = _pinned_input.set((path, get_input_version(path)))
    try:
        yield
    finally:
        _pinned_input.reset(token)
