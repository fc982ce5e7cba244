"""Conversion of arbitrary file names to valid text, and to table paths that data frame libraries can read."""

import hashlib
import os
import re
from pathlib import Path

from facetrail.core.extensions import IMAGE_EXTENSIONS

MAX_NAME_BYTES = 255  # the limit of common file systems for one path component
NAME_HASH_LENGTH = 12  # the hexadecimal digits that keep truncated names unique
SORT_KEY_DIGIT_COUNT = 40  # numbers in names are zero-padded to this width for sorting
# pandas and pyarrow skip names that start with _ or a dot, so that character is percent-encoded.
# A name that starts with such an escape sequence is escaped too, so that two names never collide.
IGNORED_PREFIX_PATTERN = re.compile("^[_.]|^%(?=5F|2E|25)")
# They also read a directory named key=value as a partition column, which fails if the table has a column `key`.
COLUMN_NAME_PATTERN = (
    r"video|frame|time_s|shot|face_id|score|quality|box_[xywh]|(pupil_)?[xy]|visibility|\w+_deg|t[xyz]_mm"
)
PARTITION_PREFIX_PATTERN = re.compile(f"^({COLUMN_NAME_PATTERN})(=|%(?=3D|25))", re.IGNORECASE)


def decode_filename(filename: str | Path) -> str:
    """Return `filename` as valid Unicode. A byte that is not UTF-8 becomes an escape sequence such as \\xe9."""
    return os.fsencode(filename).decode(errors="backslashreplace")


def escape_control_characters(line: str) -> str:
    """Return `line` with control characters escaped, since a file name may contain newlines or terminal commands."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], decode_filename(line))


def list_sequence_images(directory: Path) -> list[Path]:
    """Return the image files in `directory`, except dotfiles, in natural sort order: f2 precedes f10."""
    image_paths = [
        path
        for path in directory.iterdir()
        if path.suffix.lower() in IMAGE_EXTENSIONS and not path.name.startswith(".")
    ]
    return sorted(image_paths, key=_get_natural_sort_key)


def _get_natural_sort_key(path: Path) -> tuple[str, str]:
    """Return the sort key of `path`: its stem with zero-padded numbers, and then its file name to break ties."""
    padded_stem = re.sub("[0-9]+", lambda digits: digits[0].zfill(SORT_KEY_DIGIT_COUNT), path.stem)
    return padded_stem, path.name


def build_table_path(video_path: Path, extension: str) -> Path:
    """Return the path of the table of `video_path`, relative to the output directory. `extension` is appended.

    Components that pandas or pyarrow would skip or read as a partition are percent-encoded, and overlong ones are
    truncated.
    """
    directory_names = [_sanitize_component(name, extension="") for name in video_path.parent.parts]
    return Path(*directory_names, _sanitize_component(video_path.name, extension))


def _sanitize_component(component: str, extension: str) -> str:
    """Return the path `component` percent-encoded where needed, plus `extension`, which is empty for a directory.

    A result over MAX_NAME_BYTES is truncated, and has a hash of `component` before `extension`.
    """
    escaped_component = IGNORED_PREFIX_PATTERN.sub(lambda match: f"%{ord(match[0]):02X}", component)
    if not extension:
        escaped_component = PARTITION_PREFIX_PATTERN.sub(
            lambda match: f"{match[1]}%{ord(match[0][-1]):02X}", escaped_component
        )
    if len(os.fsencode(escaped_component + extension)) <= MAX_NAME_BYTES:
        return escaped_component + extension
    suffix = f"~{hashlib.sha256(os.fsencode(component)).hexdigest()[:NAME_HASH_LENGTH]}{extension}"
    return os.fsencode(escaped_component)[: MAX_NAME_BYTES - len(suffix)].decode(errors="ignore") + suffix
