"""How a CSV file was saved: its separator, where its header stands, and its decimal mark."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from pyfmrt.data.columns import LABEL_NAMES, plain

_SEPARATORS = "\t;,| "  # in order of preference where the evidence is equal
_SAMPLE_RECORDS = 200
_SAMPLE_CELLS = 200_000
_DECIMAL = re.compile(r"[-+]?\d+([.,])\d+([eE][-+]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")


class Record(NamedTuple):
    cells: list[str]
    start: int
    end: int


class Dialect(NamedTuple):
    separator: str
    header: Record
    rows: list[list[str]]  # a sample


def _records(text: str, separator: str) -> Iterator[Record]:
    """A forgiving reading of the file's start. The csv module has a process-wide limit on cells that is not ours to set."""
    gap, mark = ("" if separator == " " else " *"), re.escape(separator)
    cell = re.compile(rf'(?:{gap}"([^"]*(?:""[^"]*)*)"{gap}|([^{mark}\n]*))([{mark}\n])')
    cells: list[str] = []
    start = 0
    for found in islice(cell.finditer(text), _SAMPLE_CELLS):
        cells.append((found[2] if found[1] is None else found[1].replace('""', '"')).strip())
        if found[3] == "\n":
            if any(cells):
                yield Record(cells, start, found.end())
            cells, start = [], found.end()
    if cells and start == 0:
        yield Record(cells, start, len(text))


def _usual_width(records: list[Record]) -> tuple[int, int]:
    """The commonest number of cells, and how many records have it: none, if nothing was split."""
    width, count = max(Counter(len(record.cells) for record in records).items(), key=lambda item: (item[1], item[0]))
    return (width, count) if width > 1 else (1, 0)


def _is_title(cells: list[str], width: int, labels: set[str]) -> bool:
    """Titles and comments fill few cells, even where a spreadsheet has padded them with separators."""
    if sum(map(bool, cells)) > 1 and any(plain(cell) in labels for cell in cells):
        return False
    filled = sum(map(bool, cells)) + (not cells[0] and all(cells[1:]))  # pandas leaves its index column unnamed
    return len(cells) < width or 2 * filled <= width


def _labels(label: str | None) -> set[str]:
    return {plain(name) for name in ([label] if label else LABEL_NAMES)}


def _reading(text: str, separator: str, label: str | None) -> tuple[tuple[bool, int], Dialect | None]:
    """The file read with this separator, and how well that fits."""
    records = list(islice(_records(text, separator), _SAMPLE_RECORDS))
    if not records:
        return (False, 0), None
    width, agreeing = _usual_width(records)
    at = next((at for at, record in enumerate(records) if not _is_title(record.cells, width, _labels(label))), 0)
    header = records[at]
    names_label = len(header.cells) > 1 and any(plain(cell) in _labels(label) for cell in header.cells)
    return (names_label, agreeing), Dialect(separator, header, [record.cells for record in records[at + 1 :]])


def sniff(text: str, label: str | None) -> Dialect | None:
    """None if there is nothing but blank lines."""
    readings = [_reading(text, separator, label) for separator in _SEPARATORS]
    # Spaces stand inside cells and titles too, so they separate only where nothing else does, and every line agrees.
    (_, spaced_lines), spaced = readings.pop()
    (_, agreeing), best = max(readings, key=lambda reading: reading[0])
    if agreeing == 0 and spaced is not None and spaced_lines == len(spaced.rows) + 1 > 1:
        return spaced
    return best


def looks_like_data(header: list[str]) -> bool:
    return all(_NUMBER.fullmatch(cell) for cell in header if cell)


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks in those cells that can only be decimal numbers."""
    return {found[1] for cell in cells if (found := _DECIMAL.fullmatch(cell)) and not _MAYBE_THOUSANDS.fullmatch(cell)}
