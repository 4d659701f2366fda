"""How a CSV file was saved: its separator, where its header stands, and its decimal mark."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

from pyfmrt import limits
from pyfmrt.data.columns import LABEL_NAMES, plain

_SEPARATORS = "\t;,| "  # in order of preference where the evidence is equal
_SAMPLE_RECORDS = 200
_SAMPLE_CELLS = 200_000
_MAX_TITLES = 50
_DECIMAL = re.compile(r"[-+]?\d+([.,])\d+([eE][-+]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")
_LABEL = re.compile(rf"{_NUMBER.pattern}|true|false|yes|no", re.IGNORECASE)


class Layout(NamedTuple):
    names: Sequence[str]
    separator: str
    quotes: bool = False
    titles: bytes = b""  # all that stands above the header
    header_line: bytes = b""
    padded_width: int = 0  # of the usual row, with the empty cells that separators at its end make
    sample: Sequence[list[str]] = ()


class _Record(NamedTuple):
    cells: list[str]
    start: int
    end: int


class _Reading(NamedTuple):
    """The file's start, read with one separator."""

    names_label: bool
    agreeing: int  # records of the usual width
    separator: str
    header: _Record
    rows: list[list[str]]


def _records(text: str, separator: str) -> Iterator[_Record]:
    """A forgiving reading. The csv module has a process-wide limit on cells that is not ours to set."""
    gap, mark = ("" if separator == " " else " *"), re.escape(separator)
    # Each repetition of a group takes memory, hence the bound.
    cell = re.compile(rf'(?:{gap}"([^"]*(?:""[^"]*){{0,10000}})"{gap}|([^{mark}\n]*))([{mark}\n]\n*)')
    cells: list[str] = []
    start = 0
    for found in islice(cell.finditer(text), _SAMPLE_CELLS):
        cells.append((found[2] if found[1] is None else found[1].replace('""', '"')).strip())
        if "\n" in found[3]:
            if found[3][0] != "\n":
                cells.append("")
            if any(cells):
                yield _Record(cells, start, text.index("\n", found.start(3)) + 1)
            cells, start = [], found.end()
    if len(cells) > limits.MAX_FIELDS and any(cells):  # the caller will say that it is too wide
        yield _Record(cells, start, len(text))


def _unpadded(cells: list[str]) -> list[str]:
    return cells[: max(place for place, cell in enumerate(cells) if cell) + 1]


def _commonest(widths: Iterable[int]) -> tuple[int, int]:
    """And how many have it."""
    return max(Counter(widths).items(), key=lambda item: (item[1], item[0]), default=(0, 0))


def _label_places(cells: list[str], labels: set[str]) -> list[int]:
    return [place for place, cell in enumerate(cells) if plain(cell) in labels] if sum(map(bool, cells)) > 1 else []


def _is_title(cells: list[str], width: int) -> bool:
    """Titles and comments fill few cells, even where a spreadsheet has padded them with separators."""
    filled = sum(map(bool, cells)) + (not cells[0] and all(cells[1:]))  # pandas leaves its index column unnamed
    return len(cells) < width or 2 * filled <= width


def _header_place(rows: list[list[str]], labels: set[str]) -> int:
    """The first row that names a column of labels or, failing that, the first that is no title."""
    width, _ = _commonest(len(_unpadded(cells)) for cells in rows)
    for at, cells in enumerate(rows[:_MAX_TITLES]):
        for place in _label_places(cells, labels) if len(cells) >= width else ():
            below = [row[place] for row in rows[at + 1 : at + 6] if place < len(row)]
            if below and all(map(_LABEL.fullmatch, below)):
                return at
    return next((at for at, cells in enumerate(rows) if not _is_title(cells, width) or _label_places(cells, labels)), 0)


def _reading(text: str, separator: str, labels: set[str]) -> _Reading | None:
    records = list(islice(_records(text, separator), _SAMPLE_RECORDS))
    if not records:
        return None
    rows = [record.cells for record in records]
    at = _header_place(rows, labels)
    width, agreeing = _commonest(map(len, rows))
    names_label = bool(_label_places(rows[at], labels))
    return _Reading(names_label, agreeing * (width > 1), separator, records[at], rows[at + 1 :])


def sniff(text: str, label: str | None) -> Layout | None:
    """None if there is nothing but blank lines."""
    labels = {plain(name) for name in ([label] if label else LABEL_NAMES)}
    *readings, spaced = (_reading(text, separator, labels) for separator in _SEPARATORS)
    best = max(filter(None, readings), key=lambda reading: reading[:2], default=None)
    if best is None:
        return None
    # Spaces stand inside cells and titles too, so they separate only where nothing else does, and every line agrees.
    if not any(best[:2]) and spaced is not None and spaced.agreeing == len(spaced.rows) + 1 > 1:
        best = spaced
    cells, start, end = best.header
    names, widths = _unpadded(cells), list(map(len, best.rows))
    padded_width = len(cells) if len(names) in widths else _commonest(widths)[0]
    return Layout(names, best.separator, True, text[:start].encode(), text[start:end].encode(), padded_width, best.rows)


def looks_like_data(header: Sequence[str]) -> bool:
    """Numbers alone, unless they count the columns as pandas does, perhaps without the label's."""
    names = [name for name in header if name]
    if not all(map(_NUMBER.fullmatch, names)):
        return False
    if not all(name.isdecimal() and len(name) < 6 for name in names):
        return True
    numbers = list(map(int, names))
    return numbers[-1] > len(numbers) or any(left >= right for left, right in pairwise(numbers))


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks in those cells that can only be decimal numbers."""
    return {found[1] for cell in cells if (found := _DECIMAL.fullmatch(cell)) and not _MAYBE_THOUSANDS.fullmatch(cell)}
