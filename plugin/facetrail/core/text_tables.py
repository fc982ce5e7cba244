"""Reads delimited text tables that were written by hand or saved from a spreadsheet."""

import csv
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TextIO

from facetrail.core.errors import UsageError

MAX_ID = 2**31 - 1  # ids are stored as int32


class TextTable(NamedTuple):
    """An open delimited text file."""

    header: list[str]
    delimiter: str
    records: Iterator[tuple[int, list[str]]]  # the line number, from 1, and the cells of each record that is not blank


def open_text(path: Path, newline: str | None = "") -> TextIO:
    """Open `path` for reading as UTF-8 or UTF-16, with or without a byte order mark. A shell may write UTF-16."""
    with path.open("rb") as file:
        return path.open(encoding=json.detect_encoding(file.read(4)), newline=newline)


@contextmanager
def open_text_table(path: Path) -> Iterator[TextTable]:
    """Yield the table in `path`, delimited by commas, semicolons, tabs or vertical bars. Records are read lazily.

    Raises UsageError if the file can't be read or is malformed.
    """
    try:
        with open_text(path, newline=None) as file:
            yield _parse_table(path, file)
    except UnicodeError as error:
        raise UsageError(f"{path}: is not text in UTF-8 or UTF-16; save it as UTF-8") from error
    except (OSError, csv.Error) as error:
        raise UsageError(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def _parse_table(path: Path, file: TextIO) -> TextTable:
    """Return the header, the detected delimiter and a lazy record iterator of `file`.

    Blank lines and `sep=` lines before the header are skipped. `path` is used only in error messages.
    """
    header_line = ""
    header_line_number = 0
    for line in file:
        header_line_number += 1
        header_line = line.lstrip("\ufeff \n")
        if header_line and not header_line.lower().startswith("sep="):  # Excel's delimiter hint
            break
    delimiter = max(",;\t|", key=header_line.count)
    header = next(csv.reader([header_line], delimiter=delimiter, skipinitialspace=True), [])
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)

    def iter_records() -> Iterator[tuple[int, list[str]]]:
        """Yield the line number and cells of each non-blank record. Raise UsageError if one has too many cells."""
        for cells in reader:
            line_number = header_line_number + reader.line_num
            if "".join(cells[len(header) :]).strip():
                raise UsageError(f"{path}: line {line_number} has {len(cells)} cells, and the header has {len(header)}")
            if "".join(cells).strip():
                yield line_number, cells

    return TextTable(header, delimiter, iter_records())
