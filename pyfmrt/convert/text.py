"""The lines of a text model: a label or none, and then numbers."""

import array
import re

import numpy as np

from pyfmrt import limits
from pyfmrt.convert._lines import take_lines
from pyfmrt.convert.source import FileArray, Source
from pyfmrt.data import streams
from pyfmrt.errors import InputError, ModelFileError, short_repr

_HELD_NUMBERS = 1 << 18
_MAX_WORDS = 4 * limits.MAX_K  # the rest of a longer line stays one word
# The tools print six digits. With fewer, or before an exponent, more of the number may be missing.
_WHOLE_NUMBER = re.compile(rb"-?0\.0*[1-9]\d{5,}|-?\d(\.\d+)?e[-+]\d\d+")


def quoted(words: list[bytes]) -> str:
    return short_repr(b" ".join(words).decode(errors="replace"))


class Text:
    """A cursor that passes over blank lines. `words` is its line, and is empty at the end of the file."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.blank_lines = self._line = 0
        self.last_words = self._last_words()
        self._chunks = streams.chunks(source.origin)
        source.callback(self._chunks.close)  # type: ignore[attr-defined]
        self._chunk, self._next_line = b"", 0
        self.words: list[bytes] = []
        self._advance()

    def _last_words(self) -> list[bytes]:
        end = self._source.last_text
        if b"\0" in end:
            raise self._source.refusal("it ends in zero bytes, so it is padded, damaged or not text")
        words = (end.rstrip().splitlines() or [b""])[-1].split()
        if words and not end[-1:].isspace() and not _WHOLE_NUMBER.fullmatch(words[-1]):
            raise self._source.refusal(
                f"it stops at {quoted(words[-1:])} without a line end, so it seems cut short; if it is whole, add one"
            )
        return words

    def _advance(self) -> None:
        self.words = []
        while not self.words:
            if self._next_line == len(self._chunk):
                try:
                    self._chunk, self._next_line = next(self._chunks).text, 0
                except StopIteration:
                    return
                except InputError as error:
                    raise ModelFileError(str(error)) from None
            start, self._next_line = self._next_line, self._chunk.index(b"\n", self._next_line) + 1
            self.words = self._chunk[start : self._next_line].split(None, _MAX_WORDS)
            self._line += 1
            self.blank_lines += not self.words

    def refusal(self, reason: str) -> ModelFileError:
        return self._source.refusal(reason, self._line)

    def unexpected(self, wanted: str) -> ModelFileError:
        if not self.words:
            return self.refusal(f"it is cut short: {wanted} should follow")
        return self.refusal(f"expected {wanted}, not {quoted(self.words)}")

    def skip(self, line: bytes) -> bool:
        """Moves on if the cursor is at this line."""
        found = self.words == line.split()
        if found:
            self._advance()
        return found

    def number(self, label: bytes | None) -> float:
        """Takes a line of one number."""
        try:
            if self.words[:-1] == ([label] if label else []):
                value = float(self.words[-1])
                self._advance()
                return value
        except (ValueError, IndexError):
            pass
        raise self.unexpected(f"{quoted([label])} and a number" if label else "one number")

    def _numbers(self, width: int, label: bytes) -> bytes:
        if label and self.words[0] != label:
            raise self.unexpected(quoted([label]))
        words, numbers = self.words[bool(label) :], array.array("f")
        if len(words) != width:
            raise self.refusal(f"the line has {len(words):,} numbers, where {width:,} belong")
        try:
            numbers.extend(map(float, words))
        except ValueError:
            raise self.refusal(f"{quoted([words[len(numbers)]])} is not a number") from None
        return numbers.tobytes()

    def table(
        self, width: int, label: bytes = b"", per_id: int = 1, until: bytes | None = None
    ) -> tuple[FileArray, int]:
        """Takes lines of `width` numbers, up to one that starts with `until`. Gives a row for each id, and the lines.

        `label` starts each line. It has a %d for the id, and may have another for the line's place among that id's.
        """
        spool = self._source.spool(np.dtype(("=f4", (width * per_id,))))
        held, count = np.empty((_HELD_NUMBERS // max(width, 1), width), np.float32), 0
        while self.words and not (until and self.words[0].startswith(until)):
            spool.add(self._numbers(width, label % divmod(count, per_id)[: label.count(b"%")]))
            taken, self._next_line = take_lines(self._chunk, self._next_line, label, count + 1, per_id, held)
            spool.add(held[:taken].tobytes())
            count, self._line = count + 1 + taken, self._line + taken
            self._advance()
        return spool.rows, count

    def check_last_width(self, words: int) -> None:
        """Finds most cuts without reading up to them."""
        if len(self.last_words) != words:
            raise self._source.refusal(f"it is cut short or padded: it ends in {quoted(self.last_words)}")

    def finish(self, lines: int, expected: int) -> None:
        """Checks that the last table was whole, and that nothing follows it."""
        if self.words:
            raise self.unexpected("the end of the model")
        if lines != expected:
            fault = "cut short" if lines < expected else "too long"
            raise self._source.refusal(f"it is {fault}: it has {lines:,} lines of vectors, where {expected:,} belong")
