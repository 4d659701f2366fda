"""The lines of a text model: a label or none, and then numbers."""

import array
import re
from collections.abc import Callable, Iterator

import numpy as np

from pyfmrt.convert.source import Rows, Source
from pyfmrt.data import streams
from pyfmrt.errors import InputError, ModelFileError, shown

_HELD_NUMBERS = 1 << 18
# The tools print six digits. With fewer, or before an exponent, more of the number may be missing.
_WHOLE_NUMBER = re.compile(rb"-?0\.0*[1-9]\d{5,}|-?\d(\.\d+)?e[-+]\d\d+")


def quoted(words: list[bytes]) -> str:
    return shown(b" ".join(words).decode(errors="replace"))


class Text:
    """A cursor that passes over blank lines. `words` is its line, and is empty at the end of the file."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.blank_lines = self._line = 0
        self.last_words = self._last_words()
        self._rest = self._lines()
        source.callback(self._rest.close)  # type: ignore[attr-defined]
        self.words = next(self._rest)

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

    def _lines(self) -> Iterator[list[bytes]]:
        try:
            for chunk in streams.chunks(self._source.origin):
                for line in chunk.text.splitlines():
                    self._line += 1
                    if words := line.split():
                        yield words
                    else:
                        self.blank_lines += 1
        except InputError as error:
            raise ModelFileError(str(error)) from None
        while True:
            yield []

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
            self.words = next(self._rest)
        return found

    def number(self, label: bytes | None) -> float:
        """Takes a line of one number."""
        try:
            if self.words[:-1] == ([label] if label else []):
                value = float(self.words[-1])
                self.words = next(self._rest)
                return value
        except (ValueError, IndexError):
            pass
        raise self.unexpected(f"{quoted([label])} and a number" if label else "one number")

    def table(
        self, width: int, belongs: Callable[[bytes], bool], labels: Iterator[bytes] | None = None, per_row: int = 1
    ) -> tuple[Rows, int]:
        """Takes lines of `width` numbers while their first word belongs, `per_row` to a row, and counts them."""
        spool = self._source.spool(np.dtype(("=f4", (width * per_row,))))
        numbers, count, words = array.array("f"), 0, self.words
        while words and belongs(words[0]):
            if labels is not None:
                label = next(labels, None)
                if words[0] != label:
                    self.words = words
                    raise self.unexpected("the end of the model" if label is None else quoted([label]))
                del words[0]
            if len(words) != width:
                raise self.refusal(f"the line has {len(words):,} numbers, where {width:,} belong")
            try:
                numbers.extend(map(float, words))
            except ValueError:
                raise self.refusal(f"{quoted([words[len(numbers) % width]])} is not a number") from None
            if len(numbers) >= _HELD_NUMBERS:
                spool.add(numbers.tobytes())
                del numbers[:]
            count += 1
            words = next(self._rest)
        spool.add(numbers.tobytes())
        self.words = words
        return spool.rows, count

    def finish(self, lines: int, expected: int) -> None:
        """Checks that the last table was whole, and that nothing follows it."""
        if self.words:
            raise self.unexpected("the end of the model")
        if lines != expected:
            fault = "cut short" if lines < expected else "too long"
            raise self._source.refusal(f"it is {fault}: it has {lines:,} lines of vectors, where {expected:,} belong")
