"""Finds the tables below a directory."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from facetrail.tables import Format


def is_hidden(name: str) -> bool:
    """Return whether pandas and pyarrow skip a file or directory of this name when they read a directory."""
    return name.startswith(("_", "."))


def iter_visible_files(directory: Path, on_error: Callable[[OSError], None] | None = None) -> Iterator[Path]:
    """Yield the files below `directory` that are neither hidden nor in a hidden subdirectory.

    `on_error` is called with the OSError of each directory that cannot be listed.
    """
    for parent, directory_names, filenames in os.walk(directory, onerror=on_error):
        directory_names[:] = [name for name in directory_names if not is_hidden(name)]
        yield from (Path(parent, name) for name in filenames if not is_hidden(name))


def find_tables(directory: Path, on_error: Callable[[OSError], None] | None = None) -> list[Path]:
    """Return each video's table below `directory`: of several formats, the one that preserves most information.

    A file whose `stat` fails is included, so that opening it reports the error. `on_error` is called with the OSError
    of each directory that cannot be listed.
    """
    extensions = [table_format.extension for table_format in Format]
    paths = [path for path in iter_visible_files(directory, on_error) if path.suffix in extensions]
    paths_by_video: dict[Path, Path] = {}
    for path in sorted(paths, key=lambda path: extensions.index(path.suffix)):
        is_special_file = os.path.exists(path) and not os.path.isfile(path)  # opening a named pipe would block
        if not is_special_file:
            paths_by_video.setdefault(path.with_suffix(""), path)
    return sorted(paths_by_video.values())
