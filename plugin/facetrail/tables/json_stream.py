"""Reads a JSON document one array item at a time, so that memory does not depend on its length."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

MIN_READ_CHARS = 1 << 16  # the size of one read: about 30 rows
NON_WHITESPACE_PATTERN = re.compile(r"[^ \t\r\n]")


class JsonStream:
    """A cursor in a JSON text. Every method raises ValueError if the text is malformed."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._buffer = ""
        self._buffer_offset = 0
        self._decoder = json.JSONDecoder()

    def peek_char(self) -> str:
        """Skip whitespace, and return the next character without consuming it, or "" at the end of the file."""
        while True:
            match = NON_WHITESPACE_PATTERN.search(self._buffer, self._buffer_offset)
            if match:
                self._buffer_offset = match.start()
                return match[0]
            self._buffer_offset = len(self._buffer)
            if not self._extend_buffer():
                return ""

    def read_value(self) -> Any:
        """Consume and return the next value."""
        self.peek_char()
        while True:
            try:
                value, end_index = self._decoder.raw_decode(self._buffer, self._buffer_offset)
            except json.JSONDecodeError as error:
                if not self._extend_buffer():
                    raise ValueError(f"invalid JSON: {error.msg}") from error
                continue
            # A number that the buffer's end truncates, as in 1.5e-, is decoded up to two characters before that end.
            if len(self._buffer) - end_index > 2 or not self._extend_buffer():
                self._buffer_offset = end_index
                return value

    def iter_items(self) -> Iterator[Any]:
        """Consume an array, and yield its items."""
        for _ in self._iter_members("[", "]"):
            yield self.read_value()

    def iter_keys(self) -> Iterator[str]:
        """Consume an object, and yield its keys. The caller consumes each key's value."""
        for _ in self._iter_members("{", "}"):
            key = self.read_value()
            self._consume_char(":")
            yield key

    def skip_value(self) -> None:
        """Consume and discard the next value. An array is decoded one item at a time, which limits memory."""
        if self.peek_char() == "[":
            for _ in self.iter_items():
                pass
        else:
            self.read_value()

    def _iter_members(self, opening_bracket: str, closing_bracket: str) -> Iterator[None]:
        """Consume the brackets and commas of an array or object, and yield where the caller must consume a member."""
        self._consume_char(opening_bracket)
        if self.peek_char() != closing_bracket:
            yield
        while self.peek_char() != closing_bracket:
            self._consume_char(",")
            yield
        self._consume_char(closing_bracket)

    def _consume_char(self, expected_char: str) -> None:
        """Skip whitespace, and consume the character `expected_char`."""
        if self.peek_char() != expected_char:
            raise ValueError(
                f"invalid JSON: expected {expected_char!r}, got {self.peek_char() or 'the end of the file'!r}"
            )
        self._buffer_offset += 1

    def _extend_buffer(self) -> bool:
        """Append text from the file to the buffer, and drop the consumed text. Return False at the end of the file.

        Each read at least doubles the unconsumed text, so decoding a long value takes linear time.
        """
        text = self._file.read(max(MIN_READ_CHARS, len(self._buffer) - self._buffer_offset))
        if text:
            self._buffer = self._buffer[self._buffer_offset :] + text
            self._buffer_offset = 0
        return bool(text)
