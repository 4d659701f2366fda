"""How a CSV file was saved: its separator, whether and where it has a header, and its decimal mark."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

from pyfmrt import limits
from pyfmrt.data.columns import LABEL_NAMES, plain
from pyfmrt.data.options import Options
from pyfmrt.errors import InputError

_SEPARATORS = ("\x01", "\t", ";", ",", "|", "::")  # in order of preference where the evidence is equal
_RARE_SEPARATOR = re.compile(r"[\x02-\x08\x1c-\x1f!#$%&*:@^`~¦§þ]+")
_ESCAPE = re.compile(r"\\([^\w\x80-\U0010ffff])")
_MASK = 0xF0000  # in a private-use plane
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
    titles: bytes = b""  # all that stands above the header
    header_line: bytes = b""
    padded_width: int = 0  # of the usual row, with the empty cells that separators at its end make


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
    titles: list[_Record]


def _records(text: str, separator: str) -> Iterator[_Record]:
    """A forgiving reading. The csv module has a process-wide limit on cells that is not ours to set."""
    gap, mark = ("" if separator == " " else " *"), re.escape(separator)
    # Each repetition of a group takes memory, hence the bound.
    bare = rf"[^{mark}\n]*" if len(separator) == 1 else ".*?"
    cell = re.compile(rf'(?:{gap}"([^"]*(?:""[^"]*){{0,10000}})"{gap}|({bare}))((?:{mark}|\n)\n*)')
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
    return (
        [place for place, cell in enumerate(cells) if len(cell) < 999 and plain(cell) in labels]
        if sum(map(bool, cells)) > 1
        else []
    )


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
    return _Reading(names_label, agreeing * (width > 1), separator, records[at], rows[at + 1 :], records[:at])


def _best_reading(text: str, options: Options, labels: set[str]) -> _Reading | None:
    if options.separator is not None:
        return _reading(text, options.separator, labels)
    candidates = [separator for separator in _SEPARATORS if separator in text or separator == "\t"]
    readings = filter(None, (_reading(text, separator, labels) for separator in candidates))
    best = max(readings, key=lambda reading: reading[:2], default=None)
    if best is None or best.names_label:
        return best
    # These stand inside cells and titles too, so they separate only where every line agrees.
    rare = Counter(_RARE_SEPARATOR.findall(text.lstrip().partition("\n")[0][:10_000])).most_common(1)
    for other in filter(None, (_reading(text, separator, labels) for separator in (*dict(rare), " "))):
        if other.agreeing == len(other.rows) + 1 and (other.names_label or (other.rows and not best.agreeing)):
            return other
    return best


def _counts_columns(names: Sequence[str]) -> bool:
    """As pandas does, perhaps without the label's."""
    if not all(name.isdecimal() and len(name) < 6 for name in names):
        return False
    numbers = list(map(int, names))
    return numbers[-1] <= len(numbers) and all(left < right for left, right in pairwise(numbers))


def _is_data(header: list[str], rows: list[list[str]], labels: set[str]) -> bool:
    """Whether the would-be header is like the rows below it."""
    names = [name for name in header if name]
    if all(map(_NUMBER.fullmatch, names)):
        return not _counts_columns(names)
    if _label_places(header, {label for label in labels if not _LABEL.fullmatch(label)}):
        return False
    rows = [row for row in rows if len(row) == len(header)]
    others = [row for row in rows if row != header]  # files that were joined repeat their header
    alike = 0
    for place, name in enumerate(header[:1000]):
        below = [row[place] for row in others if row[place]]
        is_number = bool(_NUMBER.fullmatch(name)) and bool(below) and all(map(_NUMBER.fullmatch, below))
        if is_number and (name in below or not name.isdecimal()):
            return True
        alike += is_number or name in below
    return 2 * alike >= len(names) > 1


def _without_header(text: str, columns: Sequence[str], separator: str | None) -> Layout | None:
    """None unless the rows have that many cells. A first line with these very names is passed over."""
    for candidate in [separator] if separator else (*_SEPARATORS, " "):
        records = list(islice(_records(text, candidate), 20))
        fitting = sum(len(_unpadded(cells)) <= len(columns) <= len(cells) for cells, _, _ in records)
        if records and (2 * fitting > len(records) or separator):
            cells, start, end = records[0]
            if list(map(plain, _unpadded(cells))) != list(map(plain, columns)):
                start = end = 0
            return Layout(columns, candidate, text[:start].encode(), text[start:end].encode(), len(cells))
    return None


def has_bare_escapes(text: str, separator: str) -> bool:
    """Whether a cell without quotes has \\" in it, as Python's csv module writes. No other quoting gives that."""
    mark = re.escape(separator[-1])
    return separator > " " and '\\"' in text and bool(re.search(rf'[\n{mark}][^\n"{mark}]*\\"[^\n"{mark}]', text))


def sniff(text: str, options: Options) -> Layout | None:
    """None if there is nothing but blank lines. Under privacy the first line alone decides, as it is the header."""
    if options.quoting != "backslash":
        return _sniff(text, options)
    # What a backslash escapes is masked, so that it separates nothing.
    layout = _sniff(_ESCAPE.sub(lambda found: chr(_MASK + ord(found[1])), text), options)
    plain, escaped = ({_MASK + code: start + chr(code) for code in range(128)} for start in ("", "\\"))
    return layout and layout._replace(
        names=[name.translate(plain) for name in layout.names],
        titles=layout.titles.decode().translate(escaped).encode(),
        header_line=layout.header_line.decode().translate(escaped).encode(),
    )


def _sniff(text: str, options: Options) -> Layout | None:
    if (first := re.search(r"^(?!#)[^\S\n]*\S.*\n" if options.private else r"\S.*\n", text, re.MULTILINE)) is None:
        return None
    start = text[: first.end()] if options.private else text
    if options.columns is not None:
        if layout := _without_header(start, options.columns, options.separator):
            return layout
        raise InputError(
            f"line 1: columns has {len(options.columns):,} names, and no usual separator gives the rows as many "
            "cells: check the names, or give the separator (--separator)"
        )
    labels = {plain(name) for name in ([options.label] if options.label else LABEL_NAMES)}
    if (best := _best_reading(start, options, labels)) is None:
        return None
    is_data = _is_data(best.header.cells, first_rows(text, best.separator, best.header.end), labels)
    if best.titles and not best.names_label and not options.separator:
        named = {plain(name) for _, name in options.named()}
        title = best.titles[-1].cells
        if len(title) == 1 and (is_data or plain(title[0]) in named):  # one column, whose cells are lists
            best, is_data = best._replace(separator="\x01", header=best.titles[-1], rows=[], titles=[]), False
    if options.usual_columns and not {*map(plain, options.usual_columns)} & {*map(plain, best.header.cells)}:
        unlabelled = [name for name in options.usual_columns if plain(name) not in labels]
        for columns in (options.usual_columns, unlabelled):
            if layout := _without_header(start, columns, options.separator):
                return layout
    if options.private:  # the names are saved, so a first row that is labelled y must not pass for a header
        cells, below = best.header.cells, first_rows(text, best.separator, best.header.end)[:1]
        pairs = (pair for row in below for pair in zip(cells, row, strict=False))
        is_data |= any(plain(name) == "y" and plain(cell) in ("y", "n") for name, cell in pairs)
    _check_header(text, best, is_data, labels)
    cells, begin, end = best.header
    names, widths = _unpadded(cells), list(map(len, best.rows))
    padded_width = len(cells) if len(names) in widths or not widths else _commonest(widths)[0]
    return Layout(names, best.separator, text[:begin].encode(), text[begin:end].encode(), padded_width)


def _check_header(text: str, reading: _Reading, is_data: bool, labels: set[str]) -> None:
    """No row may be lost by being taken for the header or for a title."""
    header = reading.header
    for cells, start, _ in reading.titles:
        if len(cells) == len(header.cells) and any(
            _LABEL.fullmatch(cells[at]) for at in _label_places(header.cells, labels)
        ):
            line = text.count("\n", 0, start) + 1
            raise InputError(f"line {line}: this row stands above the header: move the header to the top")
    if reading.separator == " " and not all(_unpadded(header.cells)[1:]):
        line = text.count("\n", 0, header.start) + 1
        raise InputError(f"line {line}: the columns are lined up with spaces: save the file with one separator")
    if is_data:
        line = text.count("\n", 0, header.start) + 1
        what = "holds only numbers" if all(map(_NUMBER.fullmatch, filter(None, header.cells))) else "is a row of data"
        raise InputError(
            f"line {line}: this {what}, where a header should name the columns: give their names with the "
            "option columns (--columns)" + "; if the header is above it, give the separator (--separator)" * (line > 1)
        )


def first_rows(text: str, separator: str, start: int = 0) -> list[list[str]]:
    return [record.cells for record in islice(_records(text[start:], separator), _SAMPLE_RECORDS)]


def decimal_marks(rows: list[list[str]], places: set[int]) -> set[str]:
    """The marks in those of the columns' cells that can only be decimal numbers."""
    cells = (cell for row in rows for at, cell in enumerate(row) if at in places)
    return {found[1] for cell in cells if (found := _DECIMAL.fullmatch(cell)) and not _MAYBE_THOUSANDS.fullmatch(cell)}
