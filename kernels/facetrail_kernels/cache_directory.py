"""Where compiled kernels are cached if neither the installation nor the home directory is writable."""

import os
import stat
import tempfile
from functools import cache
from pathlib import Path


@cache
def get_private_cache_directory() -> Path | None:
    """Return this user's cache directory under TMPDIR, creating it if needed, or None if it can't be trusted.

    Its name is predictable and its files are executed. So it must be a real directory, not a symlink, that this user
    owns and whose mode is 0700.
    """
    try:
        user_id = os.geteuid()
        directory = Path(tempfile.gettempdir(), f"facetrail-kernels-{user_id}")
        directory.mkdir(mode=stat.S_IRWXU, exist_ok=True)
        file_status = directory.lstat()
    except OSError, AttributeError:  # Windows has no geteuid, so ownership can't be checked there
        return None
    is_private = file_status.st_uid == user_id and file_status.st_mode & 0o777 == stat.S_IRWXU
    if stat.S_ISDIR(file_status.st_mode) and is_private:
        return directory
    return None


@cache
def _create_process_directory() -> tempfile.TemporaryDirectory[str]:
    """Return a temporary directory that is created on the first call, and removed when this process exits."""
    return tempfile.TemporaryDirectory(prefix="facetrail-kernels-")


def configure_cupy_cache() -> None:
    """Set CUPY_CACHE_DIR if it is unset and CuPy's default directory is not writable.

    Call this before `import cupy`, which creates the directory.

    The check creates the default directory if it is missing. The fallback is under TMPDIR.
    """
    if "CUPY_CACHE_DIR" in os.environ:
        return
    default_directory = Path(os.path.expanduser("~/.cupy/kernel_cache"))
    try:
        default_directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=default_directory).close()
    except OSError:
        parent_directory = get_private_cache_directory() or Path(_create_process_directory().name)
        os.environ["CUPY_CACHE_DIR"] = str(parent_directory / "cupy")
