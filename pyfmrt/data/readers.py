"""What a reader of one file offers, and the part that the compiled parsers' readers share."""

from collections.abc import Iterator
from typing import Any

from pyfmrt import limits
from pyfmrt.data._text import Parser
from pyfmrt.data.blocks import Block, Labels, Skip
from pyfmrt.data.columns import Options, Roles
from pyfmrt.data.streams import Origin, chunks
from pyfmrt.errors import InputError
from pyfmrt.schema import Kind, Schema


class Reader:
    """One file. Making a reader looks at the file's start, so that most mistakes show at once."""

    roles: Roles | None = None  # None where rows are numbered
    has_fields = True

    def __init__(self, origin: Origin, options: Options) -> None:
        self.origin, self.options = origin, options

    def kinds(self) -> dict[str, Kind]:
        assert self.roles is not None
        return self.roles.kinds

    def check_labels(self, need: Labels) -> None:
        if self.roles is not None and need >= Labels.REAL:
            self.roles.require_label()

    def check_serves(self, schema: Schema, need: Labels, learning: bool) -> None:
        """Raises or warns if this file does not suit a model."""
        assert self.roles is not None
        self.check_labels(need)
        self.roles.check_covers(schema, learning)

    def blocks(self, schema: Schema, need: Labels, kept: list[Any] | None = None) -> Iterator[Block]:
        """If `kept` is a list, each block's rows are appended to it as Python objects before the block is given."""
        raise NotImplementedError


def parsed(
    reader: Reader, parser: Parser, schema: Schema, need: Labels, kept: Any, skip_lines: int = 0
) -> Iterator[Block]:
    """The file through a compiled parser, from after its first `skip_lines` lines, which the first chunks hold."""
    where = reader.origin.name
    parser.start(schema.codec, need, where, skip_lines + 1, reader.options.skip_bad_rows)

    def parse(text: bytes, progress: float, last: bool) -> tuple[Block, bytes]:
        batch, labels, weights, skipped, rest = parser.parse(text, last, kept)
        return Block(batch, labels, weights, [Skip(*skip) for skip in skipped], progress), rest

    rest = b""
    for text, progress in chunks(reader.origin):
        if skip_lines:
            *dropped, text = text.split(b"\n", skip_lines)
            skip_lines -= len(dropped)
        block, rest = parse(rest + text, progress, False)
        yield block
        if len(rest) > limits.MAX_LINE_BYTES:
            raise InputError(
                f"{where}, line {parser.line}: a quote is still open after {limits.MAX_LINE_BYTES >> 20} MiB"
            )
    if rest:
        yield parse(rest, 1.0, True)[0]
