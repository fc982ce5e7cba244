"""Opens the output of a command: standard output, or a file that is written atomically."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

from facetrail.core.atomic import open_atomic
from facetrail.core.errors import FacetrailError, OutputClosedError, UsageError

STDIO_PATH = Path("-")  # stands for standard input or standard output
STDIN_DESCRIPTOR = 0


def get_url_error_message(path: Path) -> str | None:
    """Return an error message if `path` is a URL, else None.

    Path parses s3://bucket as the directories s3: and bucket. A single letter and a colon is a Windows drive.
    """
    match = re.fullmatch(r"([a-zA-Z][a-zA-Z0-9+.-]+:)/(.*)", path.as_posix())
    if match is None:
        return None
    return f"{match[1]}//{match[2]}: is a URL, and facetrail uses only local files; mount the store, and give a path"


def is_directory_path(path_text: str) -> bool:
    """Return whether `path_text` ends in a path separator or is an existing directory."""
    return path_text.endswith(("/", os.sep)) or os.path.isdir(path_text)


def _is_same_file(output_path: Path, input_path: Path) -> bool:
    """Return whether both paths refer to one file. If `input_path` is -, standard input's file is compared."""
    with suppress(OSError):
        input_stat = os.fstat(STDIN_DESCRIPTOR) if input_path == STDIO_PATH else input_path.stat()
        return os.path.samestat(output_path.stat(), input_stat)
    return False


@contextmanager
def open_output(
    path: Path, overwrite: bool, input_paths: Iterable[Path] = (), is_text: bool = False
) -> Iterator[BinaryIO]:
    """Yield a binary file that atomically becomes `path` on success, or standard output if `path` is -.

    Raises UsageError if `path` is not a regular file, is one of `input_paths`, or exists and `overwrite` is False; and
    if standard output is a terminal and `is_text` is False. Missing parent directories are created. A broken pipe is
    raised as OutputClosedError, and any other OSError as FacetrailError.
    """
    if path == STDIO_PATH:
        if sys.stdout.isatty() and not is_text:
            raise UsageError("-o -: the output is binary, and standard output is a terminal; pipe it, or name a file")
        with _translate_write_errors(path):
            yield sys.stdout.buffer
            sys.stdout.buffer.flush()
        return
    if os.path.lexists(path) and not os.path.isfile(path):
        raise UsageError(f"{path}: is not a file; give a file name, or - for standard output")
    if os.path.exists(path) and any(_is_same_file(path, input_path) for input_path in input_paths):
        raise UsageError(f"{path}: is the input; give another -o")
    if os.path.lexists(path) and not overwrite:
        raise UsageError(f"{path}: exists; use another -o, or --overwrite")
    with _translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with open_atomic(path, path.with_name(f".facetrail-{uuid4().hex}.partial")) as file:
            yield file


@contextmanager
def _translate_write_errors(path: Path) -> Iterator[None]:
    """Raise a broken pipe in the block as OutputClosedError, and any other OSError as a FacetrailError about `path`."""
    try:
        yield
    except BrokenPipeError as error:
        raise OutputClosedError from error
    except OSError as error:
        raise FacetrailError(f"{path}: can't write there ({error.strerror or error})") from error
