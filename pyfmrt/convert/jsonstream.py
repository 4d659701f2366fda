"""The members of a JSON object that is too large to parse at once."""

import codecs
import json
from collections.abc import Iterator
from typing import Any

from pyfmrt import limits
from pyfmrt.convert.source import Source
from pyfmrt.errors import ModelFileError

_READ_BYTES = 1 << 20
_LOOK_AHEAD = 1 << 10  # so that no number is split between two reads


class _Cursor:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._decode = codecs.getincrementaldecoder(source.encoding)().decode
        self._parse = json.JSONDecoder().raw_decode
        self._text = ""
        self._at = self._bytes_read = self._lines_before = 0

    def _refusal(self, reason: str, at: int) -> ModelFileError:
        return self._source.refusal(reason, self._lines_before + self._text.count("\n", 0, at) + 1)

    def _read_more(self) -> bool:
        if self._bytes_read >= self._source.size:
            return False
        with self._source.blamed():
            self._source.file.seek(self._bytes_read)
            data = self._source.file.read(max(_READ_BYTES, len(self._text) - self._at))
        self._bytes_read += len(data)
        self._lines_before += self._text.count("\n", 0, self._at)
        try:
            self._text, self._at = self._text[self._at :] + self._decode(data, self._bytes_read >= self._source.size), 0
        except UnicodeError as error:
            raise self._source.refusal(f"it is damaged, or not Unicode text ({error})") from None
        return bool(data)

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            while self._at < len(self._text) and self._text[self._at] in " \t\r\n":
                self._at += 1
            if len(self._text) - self._at >= _LOOK_AHEAD or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, *allowed: str) -> str:
        found = self.peek()
        if found not in allowed:
            wanted = " or ".join(repr(mark) if mark else "the end of the file" for mark in allowed)
            raise self._refusal(f"expected {wanted}, not {found!r}" if found else "it is cut short", self._at)
        self._at += len(found)
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, self._at = self._parse(self._text, self._at)
            except json.JSONDecodeError as error:
                if len(self._text) - self._at > limits.MAX_HEADER_BYTES or not self._read_more():
                    raise self._refusal(f"it is cut short or not valid JSON ({error.msg})", error.pos) from None
            except (RecursionError, ValueError):
                raise self._refusal("a value is nested too deep, or a number is too long", self._at) from None
            else:
                return value

    def items(self, opening: str, closing: str) -> Iterator[None]:
        """Stops at each item of an array or object, for the caller to take."""
        self.take(opening)
        if self.peek() == closing:
            self.take(closing)
            return
        yield
        while self.take(",", closing) == ",":
            yield


def members(source: Source, long_arrays: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """Each member's name and value. For one of `long_arrays`, its name with each item in turn."""
    cursor = _Cursor(source)
    for _ in cursor.items("{", "}"):
        name = str(cursor.value())
        cursor.take(":")
        if name in long_arrays:
            yield from ((name, cursor.value()) for _ in cursor.items("[", "]"))
        else:
            yield name, cursor.value()
    cursor.take("")
