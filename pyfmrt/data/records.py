"""Formats in which each row names its own columns: JSON Lines and Vowpal Wabbit's text."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from pyfmrt.data import vw
from pyfmrt.data._json import JsonParser
from pyfmrt.data._records import RecordParser, Use
from pyfmrt.data.blocks import Block, Labels, Skip
from pyfmrt.data.columns import Names, Roles, absent_fields, is_feature, plain, starts_of
from pyfmrt.data.jsonline import json_record
from pyfmrt.data.nesting import Columns, look_like_records
from pyfmrt.data.options import Options
from pyfmrt.data.origins import Origin
from pyfmrt.data.readers import EmptyFile, Reader
from pyfmrt.errors import InputError
from pyfmrt.schema import Schema

_PIECE_BYTES = 1 << 18
_SAMPLE_PIECES = 64


class Records(NamedTuple):
    """Each is a dict, the InputError that reading it gave, or a line of JSON."""

    records: list[Any]
    places: Sequence[int]  # the numbers of their lines or rows
    progress: float


class RecordReader(Reader):
    roles: Roles
    _unit = "line"
    _parser_class = RecordParser

    def is_record(self, name: str, objects: Sequence[Any]) -> bool:
        """An object that an option declares is tokens with weights, and one that an option reaches into is not."""
        named = [(option, plain(column)) for option, column in self.options.named() if option != "ignore"]
        if any(column == plain(name) for _, column in named):
            return False
        return any(column.startswith(plain(name) + ".") for _, column in named) or look_like_records(objects)

    def _parser(self, schema: Schema, need: Labels) -> RecordParser:
        roles = self.roles
        matched = roles.match(schema)
        label, weight = (None if name in matched or not need else name for name in (roles.label, roles.weight))
        # Without a header, which keys other rows have must not decide what a key means under privacy.
        by_itself = schema.private and not self.has_header
        fields = Names(schema.numbers.keys() - (() if by_itself else matched.values()), roles.where)
        objects = {plain(start) for name in (*schema.numbers, *matched) for start in starts_of(name)}
        around = {start for name in (label, weight, roles.by) for start in starts_of(name or "")}
        ignored, known = set(map(plain, self.options.ignore)), set(roles.header)
        holders = {start for name in roles.header for start in starts_of(name)}

        def use_of(column: str) -> Use:
            is_group = column == roles.by
            if column in (label, weight):
                return Use(column, is_label=column == label, is_weight=column == weight, is_group=is_group)
            if column in matched and not by_itself:
                name = matched[column]
            elif column not in matched and (column in known or plain(column) in ignored or not is_feature(column)):
                return Use(column, is_group=is_group, is_record=column in around)
            else:
                name = column if column in schema.numbers else fields.find(column) or column
            if name in schema.numbers:
                return Use(name, schema.numbers[name], is_group=is_group)
            is_record = plain(column) in objects or column in holders
            return Use(column if is_record else name, is_group=is_group, is_unknown=True, is_record=is_record)

        return self._parser_class(roles.codec(schema), use_of, need, label is not None, weight is not None)

    def _block(self, parser: RecordParser, piece: Records, kept: list[Any] | None) -> Block:
        roles, skips = self.roles, self.options.skip_bad_rows
        groups = None if roles.by is None else list[Any]()
        constants = {name: self.origin.partitions[name] for name in self.added}
        batch, labels, weights, faults = parser.parse(piece.records, constants, skips, groups, kept)
        skipped = [Skip(row, f"{self.origin.name}, {self._unit} {piece.places[at]}: {why}") for row, at, why in faults]
        if skipped and not skips:
            raise InputError(skipped[0].reason)
        return Block(batch, labels, weights, skipped, piece.progress, groups)


def _or_error(parse: Callable[[str], dict[str, Any]], line: str) -> dict[str, Any] | InputError:
    """The caller may go on to the next line."""
    try:
        return parse(line)
    except InputError as error:
        return error.with_traceback(None)


def _use_in(columns: Columns, name: str) -> Use:
    is_record = columns.settled.get(name)
    return Use(name, is_unknown=is_record is None, is_record=bool(is_record))


class _LineReader(RecordReader):
    """Any line may bring a new column. The file is passed over to find them only when they are asked for."""

    has_header = False

    def __init__(self, origin: Origin, options: Options) -> None:
        super().__init__(origin, options)
        self._is_complete = False
        first = list(self._columns(itertools.islice(self._pieces(), 1)))
        try:
            self.roles = self.roles_of(first)
        except InputError:  # an option may name a column that comes later
            self.find_all_columns()

    def _parsed(self, text: bytes, first: int) -> tuple[list[Any], Sequence[int]]:
        raise NotImplementedError

    def _pieces(self) -> Iterator[Records]:
        line = 1
        for text, progress in self.chunks():
            start = 0
            while start < len(text):
                stop = text.find(b"\n", start + _PIECE_BYTES) + 1 or len(text)
                yield Records(*self._parsed(text[start:stop], line), progress)
                line, start = line + text.count(b"\n", start, stop), stop

    def _dicts(self, records: list[Any]) -> list[Any]:
        return records

    def _has_nothing_new(self, columns: Columns) -> Callable[[list[Any]], bool]:
        """A quick test of records, which spares most of them from becoming dicts."""
        parser = self._parser_class(Schema([]).codec, lambda name: _use_in(columns, name), Labels.UNUSED, False, False)

        def test(records: list[Any]) -> bool:
            batch, _, _, faults = parser.parse(records, {}, False, None, None)
            return not (faults or batch.unknown)

        return test

    def _columns(self, pieces: Iterator[Records], kept: list[Any] | None = None) -> Columns:
        columns, is_empty = Columns(self.is_record), True
        is_old = None
        for records, places, _ in pieces:
            if kept is None and is_old is not None and is_old(records):
                continue
            records = self._dicts(records)
            good = [record for record in records if type(record) is dict]
            if len(good) < len(records) and not self.options.skip_bad_rows:
                place, error = next(pair for pair in zip(places, records, strict=True) if type(pair[1]) is not dict)
                raise InputError(f"{self.origin.name}, line {place}: {error}")
            try:
                columns.add(good)
            except InputError as error:
                raise InputError(f"{self.origin.name}, by line {places[-1]}: {error}") from None
            is_empty, is_old = is_empty and not records, self._has_nothing_new(columns)
            if kept is not None:
                kept += good
        if is_empty and not any(piece.records for piece in self._pieces()):
            raise EmptyFile(f"{self.origin.name}: the file is empty")
        return columns

    def find_all_columns(self) -> None:
        if not self._is_complete:
            self.roles, self._is_complete = self.roles_of(list(self._columns(self._pieces()))), True

    def check_labels(self, need: Labels) -> None:
        if need >= Labels.REAL and self.roles.label is None:
            self.find_all_columns()
        super().check_labels(need)

    def check_covers(self, schema: Schema, learning: bool) -> None:
        if absent_fields(self.roles.match(schema).values(), schema):
            self.find_all_columns()
        super().check_covers(schema, learning)

    def sample(self, rows: int) -> dict[str, list[Any]]:
        kept: list[Any] = []
        pieces = itertools.islice(itertools.takewhile(lambda _: len(kept) < rows, self._pieces()), _SAMPLE_PIECES)
        with contextlib.suppress(InputError):
            return self._columns(pieces, kept).split(kept[:rows])
        return {}

    def blocks(self, schema: Schema, need: Labels, kept: list[Any] | None = None) -> Iterator[Block]:
        parser = self._parser(schema, need)
        return (self._block(parser, piece, kept) for piece in self._pieces())


class JsonlReader(_LineReader):
    _parser_class = JsonParser

    def _parsed(self, text: bytes, first: int) -> tuple[list[Any], Sequence[int]]:
        lines = text.split(b"\n")[:-1]
        if min(lines)[:1] == b"{":  # so none is blank or a comment
            return lines, range(first, first + len(lines))
        filled = {at: line for at, line in enumerate(lines, first) if line.lstrip()[:1] not in (b"", b"#")}
        return list(filled.values()), list(filled)

    def _dicts(self, records: list[Any]) -> list[Any]:
        return [_or_error(json_record, line.decode()) for line in records]


class VwReader(_LineReader):
    """A namespace is a field of tokens with weights."""

    def __init__(self, origin: Origin, options: Options) -> None:
        super().__init__(origin, dataclasses.replace(options, label=vw.LABEL, weight=vw.WEIGHT))

    def _parsed(self, text: bytes, first: int) -> tuple[list[Any], Sequence[int]]:
        lines = {at: line for at, line in enumerate(text.decode().split("\n"), first) if line.strip()}
        return [_or_error(vw.record, line) for line in lines.values()], list(lines)

    def is_record(self, name: str, objects: Sequence[Any]) -> bool:
        return False

    def roles_of(self, header: Sequence[str], kinds: Any = None) -> Roles:
        return super().roles_of(header, dict.fromkeys(header, "categorical"))
