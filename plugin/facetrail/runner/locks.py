"""Locks on the files of the state directory, which several runs may share."""

import errno
import sys
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile

from filelock import BaseFileLock, FileLock, Timeout


class NullLock(ExitStack):
    """A lock that does nothing, for file systems without locks.

    A marker file is no alternative: it would outlive a killed run, and block all later runs.
    """

    release = ExitStack.close

    def acquire(self, blocking: bool) -> NullLock:
        """Return this lock at once, regardless of `blocking`."""
        return self


type StateLock = BaseFileLock | NullLock


@cache
def has_file_locks(directory: Path) -> bool:
    """Return whether the file system of `directory` supports locks, which those of many clusters do not."""
    if sys.platform != "win32":
        import fcntl

        try:
            with TemporaryFile(dir=directory) as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
    return True


def make_lock(path: Path) -> StateLock:
    """Return the unacquired lock that guards `path` and all files whose names are the same up to the first dot.

    The operating system releases the locks of a process that dies.
    """
    if not has_file_locks(path.parent):
        return NullLock()
    name_prefix = path.name.partition(".")[0]
    return FileLock(path.with_name(f"{name_prefix}.lock"))


def remove_stale_files(state_directory: Path) -> None:
    """Delete the .partial and .draft files in `state_directory`, except those that a running process has locked."""
    for path in [*state_directory.glob("*.partial"), *state_directory.glob("*.draft")]:
        with suppress(Timeout, OSError), make_lock(path).acquire(blocking=False):
            path.unlink()
