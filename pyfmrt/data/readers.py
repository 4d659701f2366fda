"""What a reader of one file offers, and the part that the compiled parsers' readers share."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pyfmrt import limits
from pyfmrt.data._text import Parser
from pyfmrt.data.blocks import Block, Labels, Skip
from pyfmrt.data.columns import Roles, check_covers
from pyfmrt.data.options import Options
from pyfmrt.data.origins import Origin
from pyfmrt.data.streams import TextChunk, chunks, first_chunk
from pyfmrt.errors import InputError
from pyfmrt.rows._codec import Codec
from pyfmrt.schema import FieldKind, Schema


class EmptyFile(InputError):
    """Passed over where there are other files."""


class Reader:
    """One file. Making a reader looks at the file's start, so that most mistakes show at once."""

    roles: Roles | None = None  # None where rows are numbered
    added: Sequence[str] = ()  # the columns that come from the folders' names
    has_fields = True
    has_header = True  # or else the rows decide which columns there are

    def __init__(self, origin: Origin, options: Options) -> None:
        self.origin, self.options = origin, options

    def chunks(self) -> Iterator[TextChunk]:
        return chunks(self.origin, self.options.encoding, self.options.skip_bad_rows)

    def first_chunk(self) -> bytes:
        return first_chunk(self.origin, self.options.encoding, self.options.skip_bad_rows)

    def roles_of(self, header: Sequence[str], kinds: Mapping[str, FieldKind] | None = None) -> Roles:
        """The folders' columns come after the file's own."""
        self.added = [name for name in self.origin.partitions if name not in header]
        return Roles([*header, *self.added], self.options, self.origin.name, kinds)

    def for_similar(self, origin: Origin) -> "Reader | None":
        """A reader for a file that starts as this one does, if that is quicker to make than a new one."""
        return None

    def find_all_columns(self) -> None:
        """Completes the roles, where the start of the file may not show every column."""

    def numbered_kinds(self) -> dict[str, FieldKind]:
        return {}

    def sample(self, rows: int) -> Mapping[str, Sequence[Any]]:
        """Up to that many first values of each column. Bad rows are left for the pass to report."""
        return {}

    def check_labels(self, need: Labels) -> None:
        if self.roles is not None and need >= Labels.REAL:
            self.roles.require_label()

    def check_serves(self, schema: Schema, need: Labels) -> None:
        """Raises if this file does not suit a model."""
        assert self.roles is not None
        self.check_labels(need)
        if need >= Labels.REAL:
            self.roles.check_label_apart(schema)

    def check_covers(self, schema: Schema, learning: bool) -> None:
        assert self.roles is not None
        check_covers(self.roles.where, self.roles.columns, self.roles.match(schema).values(), schema, learning)

    def blocks(self, schema: Schema, need: Labels, kept: list[Any] | None = None) -> Iterator[Block]:
        """If `kept` is a list, each block's rows are appended to it as Python objects before the block is given."""
        raise NotImplementedError


def _after(preamble: bytes, reader: Reader) -> Iterator[TextChunk]:
    """The file is read anew on each pass, and under another header its cells would go to the wrong fields."""
    for text, progress in reader.chunks():
        if not text.startswith(preamble[: len(text)]):
            break
        yield TextChunk(text[len(preamble) :], progress)
        preamble = preamble[len(text) :]
    if preamble:
        raise InputError(f"{reader.origin.name}: its header has changed since `read` saw it: call `read` again")


def parsed(
    reader: Reader, parser: Parser, codec: Codec, need: Labels, kept: Any, preamble: bytes = b""
) -> Iterator[Block]:
    """The file through a compiled parser, from after the lines `preamble`."""
    parser.start(codec, need, reader.origin.name, preamble.count(b"\n") + 1, reader.options.skip_bad_rows)
    rest = b""

    def parse(progress: float, last: bool) -> Iterator[Block]:
        nonlocal rest
        while rest:
            batch, labels, weights, skipped, rest = parser.parse(rest, last, kept)
            yield Block(batch, labels, weights, [Skip(*skip) for skip in skipped], progress)
            if not parser.full:
                break

    for text, progress in _after(preamble, reader):
        rest += text
        yield from parse(progress, False)
        if len(rest) > limits.MAX_LINE_BYTES:  # a quote that is still open counts as never closed
            yield from parse(progress, True)
    yield from parse(1.0, True)
