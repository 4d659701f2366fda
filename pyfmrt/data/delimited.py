"""CSV files, and the Criteo layout."""

from collections.abc import Iterator
from typing import Any

from pyfmrt import limits
from pyfmrt.data import dialect
from pyfmrt.data._delimited import DelimitedParser
from pyfmrt.data.blocks import Block, Labels
from pyfmrt.data.columns import Options, Roles
from pyfmrt.data.readers import Reader, parsed
from pyfmrt.data.streams import Origin, first_chunk
from pyfmrt.errors import InputError, shown
from pyfmrt.schema import Schema

CRITEO_COUNTS = [f"I{number}" for number in range(1, 14)]
CRITEO_FEATURES = CRITEO_COUNTS + [f"C{number}" for number in range(1, 27)]


class _Delimited(Reader):
    roles: Roles
    _header: list[str]
    _separator: str
    _quotes = False
    _header_line = b""
    _skip_lines = 0

    def _decimal_mark(self, number_columns: set[int]) -> str:
        """ "\\0" where the start of the file does not tell."""
        return "."

    def blocks(self, schema: Schema, need: Labels, kept: list[Any] | None = None) -> Iterator[Block]:
        roles = self.roles
        places = {name: place for place, name in enumerate(self._header)}
        matched = roles.match(schema)
        unknown = [name for name in matched.values() if name not in schema.numbers]
        uses = [
            (places[column], schema.numbers[name], ord(roles.multi.get(column, "\0")))
            for column, name in matched.items()
            if name in schema.numbers
        ]
        for place, number, splitter in uses:
            if splitter and schema.fields[number].kind == "numeric":
                raise InputError(
                    f"{roles.where}: {shown(self._header[place])} is numeric, so it cannot be multi-valued"
                )
        label, weight = (-1 if name is None else places[name] for name in (roles.label, roles.weight))
        numbers = {label, weight} | {place for place, number, _ in uses if schema.fields[number].kind != "categorical"}
        parser = DelimitedParser(
            sorted(uses, key=lambda use: use[1]),
            len(self._header),
            label,
            -1 if need == Labels.UNUSED else weight,
            ord(self._separator),
            ord(self.options.decimal or self._decimal_mark(numbers)),
            self._quotes,
            self._header_line,
        )
        for block in parsed(self, parser, schema, need, kept, self._skip_lines):
            block.batch.has_named_rows = True
            block.batch.unknown.update(dict.fromkeys(unknown, 0))
            block.batch.unknown_count += len(unknown) * block.batch.rows
            yield block._replace(
                labels=block.labels if need and label >= 0 else None,
                weights=block.weights if need and weight >= 0 else None,
            )


class CriteoReader(_Delimited):
    """Tabs and no header: the label, which the challenge's test file lacks, 13 counts and 26 categories."""

    def __init__(self, origin: Origin, options: Options) -> None:
        super().__init__(origin, options)
        widths = [line.count(b"\t") + 1 for line in first_chunk(origin).split(b"\n", 100)[:100] if line]
        unlabelled = 2 * widths.count(len(CRITEO_FEATURES)) > len(widths)
        self._header, self._separator = CRITEO_FEATURES if unlabelled else ["label", *CRITEO_FEATURES], "\t"
        self.roles = Roles(self._header, options, origin.name, dict.fromkeys(CRITEO_COUNTS, "binned"))


class CsvReader(_Delimited):
    _quotes = True

    def __init__(self, origin: Origin, options: Options) -> None:
        super().__init__(origin, options)
        text = first_chunk(origin).decode()
        found = dialect.sniff(text, options.label)
        if found is None:
            raise InputError(f"{origin.name}: the file is empty")
        self._separator, (self._header, start, end), self._sample = found
        while not self._header[-1]:  # left by separators at the ends of the lines
            self._header.pop()
        self._header_line, self._skip_lines = text[start:end].encode(), text.count("\n", 0, end)
        where = f"{origin.name}, line {text.count(chr(10), 0, start) + 1}"
        if len(self._header) > limits.MAX_FIELDS:
            raise InputError(f"{where}: there are more than {limits.MAX_FIELDS:,} columns")
        if dialect.looks_like_data(self._header) and options.label not in self._header and not options.may_lack:
            raise InputError(f"{where}: this holds only numbers, where a header should name the columns")
        self.roles = Roles(self._header, options, origin.name)

    def _decimal_mark(self, number_columns: set[int]) -> str:
        if self._separator == ",":
            return "."
        marks = dialect.decimal_marks(
            cell for row in self._sample for at, cell in enumerate(row) if at in number_columns
        )
        if not marks and self._separator == ";":
            marks = dialect.decimal_marks(cell for row in self._sample for cell in row)
        return marks.pop() if len(marks) == 1 else "\0"
