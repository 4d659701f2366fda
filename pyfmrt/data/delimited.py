"""CSV files, and the Criteo layout."""

import warnings
from collections.abc import Iterator
from typing import Any

from pyfmrt import limits
from pyfmrt.data import dialect
from pyfmrt.data._delimited import DelimitedParser
from pyfmrt.data.blocks import Block, Labels
from pyfmrt.data.columns import Options, Roles
from pyfmrt.data.dialect import Layout
from pyfmrt.data.origins import Origin
from pyfmrt.data.readers import Reader, parsed
from pyfmrt.data.streams import first_chunk
from pyfmrt.errors import InputError, short_repr
from pyfmrt.rows.kinds import parts_of
from pyfmrt.schema import Schema

CRITEO_COUNTS = [f"I{number}" for number in range(1, 14)]
CRITEO_FEATURES = CRITEO_COUNTS + [f"C{number}" for number in range(1, 27)]


class _Delimited(Reader):
    roles: Roles
    _layout: Layout

    def _decimal_mark(self, number_columns: set[int]) -> str:
        """Empty where the start of the file does not tell."""
        return "."

    def blocks(self, schema: Schema, need: Labels, kept: list[Any] | None = None) -> Iterator[Block]:
        roles, layout = self.roles, self._layout
        places = {name: place for place, name in enumerate(layout.names)}
        matched, splitters = roles.match(schema), roles.splitters(schema)
        unknown = [name for name in matched.values() if name not in schema.numbers]
        uses = [
            (places[column], schema.numbers[name], ord(splitters.get(column, "\0")))
            for column, name in matched.items()
            if name in schema.numbers
        ]
        for place, number, splitter in uses:
            if splitter and schema.fields[number].kind == "numeric":
                raise InputError(
                    f"{roles.where}: {short_repr(layout.names[place])} is numeric, so it cannot be multi-valued"
                )
        label, weight = (
            -1 if name is None or name in matched else places[name] for name in (roles.label, roles.weight)
        )
        numbers = {label, weight} | {
            place
            for place, number, splitter in uses
            if parts_of(schema.fields[number].kind).tokens != "categorical" and not splitter
        }
        parser = DelimitedParser(
            layout,
            sorted(uses, key=lambda use: use[1]),
            label,
            -1 if need == Labels.UNUSED else weight,
            self.options.decimal or self._decimal_mark(numbers),
        )
        for block in parsed(self, parser, schema, need, kept, layout.titles + layout.header_line):
            block.batch.has_named_rows = True
            block.batch.unknown.update(dict.fromkeys(unknown, 0))
            block.batch.unknown_count += len(unknown) * block.batch.rows
            yield block._replace(
                labels=block.labels if need and label >= 0 else None,
                weights=block.weights if need and weight >= 0 else None,
            )
        if parser.first_empty_line:
            where = f"{roles.where}, line {parser.first_empty_line}"
            warnings.warn(f"{where}: a line of separators alone is read as a row without values", stacklevel=1)


class CriteoReader(_Delimited):
    """Tabs and no header: the label, which the challenge's test file lacks, 13 counts and 26 categories."""

    def __init__(self, origin: Origin, options: Options) -> None:
        super().__init__(origin, options)
        lines = first_chunk(origin, options.encoding, options.skip_bad_rows).split(b"\n", 100)[:100]
        widths = [line.count(b"\t") + 1 for line in lines if line.strip()]
        unlabelled = 2 * widths.count(len(CRITEO_FEATURES)) > len(widths)
        self._layout = Layout(CRITEO_FEATURES if unlabelled else ["label", *CRITEO_FEATURES], "\t")
        self.roles = Roles(self._layout.names, options, origin.name, dict.fromkeys(CRITEO_COUNTS, "binned"))


class CsvReader(_Delimited):
    def __init__(self, origin: Origin, options: Options) -> None:
        super().__init__(origin, options)
        layout = dialect.sniff(first_chunk(origin, options.encoding, options.skip_bad_rows).decode(), options.label)
        if layout is None:
            raise InputError(f"{origin.name}: the file is empty")
        line = layout.titles.count(b"\n") + 1
        if len(layout.names) > limits.MAX_FIELDS:
            raise InputError(f"{origin.name}, line {line}: there are more than {limits.MAX_FIELDS:,} columns")
        if dialect.looks_like_data(layout.names):
            raise InputError(
                f"{origin.name}, line {line}: this holds only numbers, where a header should name the columns"
            )
        self._layout, self.roles = layout, Roles(layout.names, options, origin.name)

    def _marks_in(self, places: set[int]) -> set[str]:
        return dialect.decimal_marks(cell for row in self._layout.sample for at, cell in enumerate(row) if at in places)

    def _decimal_mark(self, number_columns: set[int]) -> str:
        layout, marks = self._layout, self._marks_in(number_columns)
        if not marks and layout.separator == ";":
            marks = self._marks_in({at for at, name in enumerate(layout.names) if name not in self.roles.multi})
        if len(marks) == 1:
            return marks.pop()
        return "." if layout.separator == "," else ""
