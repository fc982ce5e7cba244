"""Expanding a command's path arguments into input files, each with the relative name that its results get."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from facetrail.core.errors import UsageError
from facetrail.core.extensions import IMAGE_EXTENSIONS, MEDIA_EXTENSIONS
from facetrail.core.output import get_url_error_message
from facetrail.tables.manifest import STATE_DIRECTORY

# Limits the extensions that the message about skipped files lists.
MAX_LISTED_EXTENSIONS = 12


def _get_path_relative_to_root(path: Path, root: Path | None) -> Path:
    """Return `path` relative to `root`, or an empty path without a root. Raise UsageError if it is outside `root`."""
    if root is None:
        return Path()
    # Unresolved first, so that a symbolic link inside the root keeps its own name, wherever it points.
    for normalize in (os.path.abspath, os.path.realpath):
        normalized_path = Path(normalize(path))
        if normalized_path.is_relative_to(normalize(root)):
            return normalized_path.relative_to(normalize(root))
    raise UsageError(f"{path}: is outside --root {root}")


def get_input_name(path: Path, root: Path | None) -> Path:
    """Return the name of an input that is itself an argument: its path below `root`, or else its last component."""
    relative_path = _get_path_relative_to_root(path, root)
    if relative_path.name:
        return relative_path
    return Path(Path(os.path.abspath(path)).name)


class InputFiles:
    """The inputs that `paths` name: files, and the videos and images below directories.

    Names are relative to `root` if there is one. With `are_sequences`, the images of each directory are one input.
    """

    def __init__(self, paths: Sequence[Path], root: Path | None = None, are_sequences: bool = False) -> None:
        """Walk `paths`, and store the inputs, without duplicates, in `named_paths` and any messages in `errors`.

        Raises UsageError if `paths` is empty, `root` is not a directory, or a path is outside `root`.
        """
        if not paths:
            raise UsageError("no input: give videos, images or directories, or --files-from LIST")
        if root and not os.path.isdir(root):
            raise UsageError(f"--root {root}: not a directory")
        self._root = root
        self._are_sequences = are_sequences
        self._skipped_extension_counts = Counter[str]()
        self.errors: list[str] = []  # a message for each path that gave no input or can't be listed
        unique_inputs = {}
        for path in paths:
            for input_path, input_name in self._expand_path(path):
                unique_inputs[os.path.abspath(input_path), input_name] = input_path, input_name
        # Each input's path, and the relative path that names its results.
        self.named_paths = list(unique_inputs.values())

    @property
    def skipped_files_message(self) -> str | None:
        """A message that counts, by extension, the files in the directories that are not media, or None."""
        extension_counts = self._skipped_extension_counts
        if not extension_counts:
            return None
        extension_summary = ", ".join(
            f"{file_count} {extension}" for extension, file_count in extension_counts.most_common(MAX_LISTED_EXTENSIONS)
        )
        if len(extension_counts) > MAX_LISTED_EXTENSIONS:
            extension_summary += ", and others"
        return f"Ignored {extension_counts.total()} files that are not videos or images: {extension_summary}"

    def _expand_path(self, path: Path) -> Iterator[tuple[Path, Path]]:
        """Yield the path and the name of each input that the argument `path` expands to, and record its errors."""
        if not os.path.lexists(path):
            url_error = get_url_error_message(path)
            if url_error:
                self.errors.append(url_error)
                return
        if not os.path.isdir(path):
            yield path, get_input_name(path, self._root)
            return
        name_prefix = _get_path_relative_to_root(path, self._root)
        media_paths = sorted(set(self._iter_media_paths(path)))
        if not media_paths:
            self.errors.append(f"{path}: no videos or images found in this directory")
        for media_path in media_paths:
            if media_path == path:  # the directory itself is an image sequence
                yield media_path, get_input_name(path, self._root)
            else:
                yield media_path, name_prefix / media_path.relative_to(path)

    def _iter_media_paths(self, top_directory: Path) -> Iterator[Path]:
        """Yield each video and image below `top_directory`, or for an image of a sequence its directory.

        Hidden entries and state directories are excluded. Other files are counted as skipped.
        """

        def record_error(error: OSError) -> None:
            self.errors.append(f"{error.filename}: {error.strerror}")

        for directory, subdirectories, filenames in os.walk(top_directory, onerror=record_error):
            subdirectories[:] = [
                name for name in subdirectories if not name.startswith(".") and name != STATE_DIRECTORY
            ]
            for filename in filenames:
                if filename.startswith("."):
                    continue
                path = Path(directory, filename)
                extension = path.suffix.lower()
                if extension not in MEDIA_EXTENSIONS:
                    self._skipped_extension_counts[extension or "with no extension"] += 1
                elif self._are_sequences and extension in IMAGE_EXTENSIONS:
                    yield path.parent
                else:
                    yield path
