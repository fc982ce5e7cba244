"""Reading the list of inputs that --files-from names."""

import json
import re
import sys
from pathlib import Path

from facetrail.core.errors import UsageError


def read_input_list(path: Path) -> list[Path]:
    """Return the paths in the file at `path`, one on each line or separated by NULs. `-` is standard input.

    Whitespace and quotes around a line are removed. Raises UsageError if the file is unreadable, undecodable or empty.
    """
    try:
        raw_bytes = sys.stdin.buffer.read() if path == Path("-") else path.read_bytes()
        # surrogateescape preserves the bytes of file names that are not valid UTF-8.
        text = raw_bytes.decode(json.detect_encoding(raw_bytes), "surrogateescape")
    except OSError as error:
        raise UsageError(f"--files-from {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise UsageError(f"--files-from {path}: not text in UTF-8 or UTF-16; save it as UTF-8") from error
    if "\0" in text:  # NUL-separated: whitespace and quotes are part of the paths
        path_strings = text.removesuffix("\0\n").lstrip("\ufeff").split("\0")
    else:
        # In concatenated files, any line may start with a byte order mark.
        lines = (line.lstrip("\ufeff").strip() for line in re.split("[\r\n]", text))
        path_strings = [re.sub(r"""^(["'])(.*)\1$""", r"\2", line) for line in lines]
    if not any(path_strings):
        raise UsageError(f"--files-from {path}: the list is empty")
    return [Path(path_string) for path_string in path_strings if path_string]
