"""CSV files, and the Criteo layout."""

import contextlib
import copy
import dataclasses
import re
import warnings
from collections.abc import Iterator
from typing import Any

from pyfmrt import limits
from pyfmrt.data import dialect
from pyfmrt.data._delimited import DelimitedParser
from pyfmrt.data.blocks import Block, Labels
from pyfmrt.data.columns import Roles, check_covers
from pyfmrt.data.dialect import Layout
from pyfmrt.data.options import QUOTINGS, Options
from pyfmrt.data.origins import Origin
from pyfmrt.data.readers import EmptyFile, Reader, parsed
from pyfmrt.errors import InputError
from pyfmrt.rows.kinds import parts_of
from pyfmrt.schema import Schema, parse_fields

CRITEO_COUNTS = [f"I{number}" for number in range(1, 14)]
CRITEO_FEATURES = CRITEO_COUNTS + [f"C{number}" for number in range(1, 27)]


class _Delimited(Reader):
    roles: Roles
    _layout: Layout
    _quoting: str | None = "none"

    def _decimal_mark(self, number_columns: set[int]) -> str:
        """Empty where the start of the file does not tell."""
        return "."

    def check_covers(self, schema: Schema, learning: bool) -> None:
        """A cell holds no object, so a column cannot stand for the fields with dotted names below it."""
        fields = schema.numbers.keys() & self.roles.match(schema).values()
        check_covers(self.roles.where, self.roles.columns, fields, schema, learning)

    def blocks(self, schema: Schema, need: Labels, kept: list[Any] | None = None) -> Iterator[Block]:
        roles, layout = self.roles, self._layout
        places = {name: place for place, name in enumerate(roles.header)}
        matched = roles.match(schema)
        unknown = [name for name in matched.values() if name not in schema.numbers]
        uses = sorted(
            (schema.numbers[name], places[column]) for column, name in matched.items() if name in schema.numbers
        )
        label, weight = (
            -1 if name is None or name in matched else places[name] for name in (roles.label, roles.weight)
        )
        numbers = {
            label,
            weight,
            *(place for at, place in uses if parts_of(schema.fields[at].kind).tokens != "categorical"),
        }
        numbers -= {places[column] for column, mark in roles.multi.items() if mark in ".,"}
        parser = DelimitedParser(
            layout,
            [self.origin.partitions[name].encode(errors="replace") for name in roles.header[len(layout.names) :]],
            -1 if self._quoting is None else QUOTINGS.index(self._quoting),
            uses,
            label,
            -1 if need == Labels.UNUSED else weight,
            -1 if roles.by is None else places[roles.by],
            self.options.decimal or ("." if self.options.private else self._decimal_mark(numbers)),
        )
        for block in parsed(self, parser, roles.codec(schema), need, kept, layout.titles + layout.header_line):
            block.batch.has_named_rows = True
            block.batch.unknown.update(dict.fromkeys(unknown, 0))
            block.batch.unknown_count += len(unknown) * block.batch.rows
            yield block._replace(
                labels=block.labels if need and label >= 0 else None,
                weights=block.weights if need and weight >= 0 else None,
                groups=None if roles.by is None else parser.take_groups(),
            )
        for note, line in parser.notes.items():
            warnings.warn(f"{roles.where}, line {line}: {note}", stacklevel=1)

    def sample(self, rows: int) -> dict[str, list[Any]]:
        plain, kept = copy.copy(self), list[Any]()
        plain.options = dataclasses.replace(self.options, skip_bad_rows=True)
        columns = list(self.roles.spellings)
        with contextlib.suppress(InputError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for _, _ in zip(range(32), plain.blocks(Schema(parse_fields(columns)), Labels.UNUSED, kept), strict=False):
                if len(kept) >= rows:
                    break
        return {name: [row.get(name) for row in kept[:rows]] for name in columns}


class CriteoReader(_Delimited):
    """Tabs and no header: the label, which the challenge's test file lacks, 13 counts and 26 categories."""

    def __init__(self, origin: Origin, options: Options) -> None:
        super().__init__(origin, options)
        widths = [line.count(b"\t") + 1 for line in self.first_chunk().split(b"\n", 100)[:100] if line.strip()]
        unlabelled = 2 * widths.count(len(CRITEO_FEATURES)) > len(widths)
        self._layout = Layout(CRITEO_FEATURES if unlabelled else ["label", *CRITEO_FEATURES], "\t")
        kinds = {name: "binned" if name in CRITEO_COUNTS else "categorical" for name in CRITEO_FEATURES}
        self.roles = self.roles_of(self._layout.names, kinds)


class CsvReader(_Delimited):
    def __init__(self, origin: Origin, options: Options) -> None:
        super().__init__(origin, options)
        text, self._quoting = self.first_chunk().decode(), options.quoting
        try:
            layout = dialect.sniff(text, options)
        except InputError as error:
            raise InputError(f"{origin.name}, {error}") from None
        if layout is None:
            raise EmptyFile(f"{origin.name}: the file is empty")
        if len(layout.names) > limits.MAX_FIELDS:
            raise InputError(f"{origin.name}: there are more than {limits.MAX_FIELDS:,} columns")
        if self._quoting is None and not options.private and dialect.has_bare_escapes(text, layout.separator):
            self._quoting = "backslash"
        self._layout, self.roles = layout, self.roles_of(layout.names)

    def for_similar(self, origin: Origin) -> "CsvReader | None":
        other, preamble = copy.copy(self), self._layout.titles + self._layout.header_line
        other.origin = origin
        if not preamble or list(origin.partitions) != list(self.origin.partitions) or origin.is_parquet():
            return None
        if not next(other.chunks(), (b"",))[0].startswith(preamble):
            return None
        other.roles = copy.copy(self.roles)
        other.roles.where = origin.name
        return other

    def _decimal_mark(self, number_columns: set[int]) -> str:
        layout, start = self._layout, self.first_chunk()
        if layout.separator == "," and not re.search(rb',\d+([eE][-+]?\d+)?"', start[: 1 << 16]):
            return "."
        rows = dialect.first_rows(
            start[len(layout.titles + layout.header_line) :].decode(errors="replace"), layout.separator
        )
        marks = dialect.decimal_marks(rows, number_columns)
        if not marks and layout.separator == ";":
            marks = dialect.decimal_marks(
                rows, {at for at, name in enumerate(layout.names) if name not in self.roles.multi}
            )
        if len(marks) == 1:
            return marks.pop()
        return "." if layout.separator == "," else ""
