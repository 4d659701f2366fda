"""libffm and libsvm files."""

import re
from collections.abc import Iterator
from typing import Any

from pyfmrt import limits
from pyfmrt.data._numbered import NumberedParser, may_have_field_above
from pyfmrt.data.blocks import Block, Labels
from pyfmrt.data.columns import check_covers
from pyfmrt.data.options import Options
from pyfmrt.data.origins import Origin
from pyfmrt.data.readers import Reader, parsed
from pyfmrt.errors import InputError
from pyfmrt.rows.kinds import is_id
from pyfmrt.schema import FieldKind, Schema

_LINE_START = re.compile(rb"^[ \t]*([-+.\d]{1,30})(?::(\S{1,30}))?(?:[ \t]+(\d{1,20}):)?", re.MULTILINE)


class LibffmReader(Reader):
    has_header = False
    _weighted = True  # whether a line's first word, if it has one colon, is label:weight

    def __init__(self, origin: Origin, options: Options) -> None:
        super().__init__(origin, options)
        self._field_count: int | None = None
        for option, name in [*options.named(), ("by", options.by)]:
            if name is not None and name not in options.may_lack and (option, name) != ("weight", "weight"):
                raise InputError(f"{origin.name}: the option {option} names columns, and this format has none")

    def _highest_field(self) -> int:
        """Most files show all their fields at the start, and a quick scan of the rest confirms it."""
        highs = (int(max(block.batch.unknown, default=-1)) for block in self.blocks(Schema([]), Labels.UNUSED))
        highest = next((high for high in highs if high >= 0), -1)
        if any(may_have_field_above(chunk.text, highest) for chunk in self.chunks()):
            highest = max([highest, *highs])
        if highest >= limits.MAX_FIELDS:
            raise InputError(
                f"{self.origin.name}: it has a field number {highest}; they must be below {limits.MAX_FIELDS:,}"
            )
        return highest

    def numbered_kinds(self) -> dict[str, FieldKind]:
        if self._field_count is None:
            self._field_count = self._highest_field() + 1 if self.has_fields else 1
        return {str(number): "id" for number in range(self._field_count)}

    def check_serves(self, schema: Schema, need: Labels) -> None:
        try:
            schema.codec.check_numbered(not self.has_fields)
        except InputError as error:
            raise InputError(f"{self.origin.name}: {error}") from None

    def check_covers(self, schema: Schema, learning: bool) -> None:
        numbered = [name for name, kind in schema.fields if name and is_id(kind)]
        check_covers(self.origin.name, [], numbered, schema, learning)

    def blocks(self, schema: Schema, need: Labels, kept: list[Any] | None = None) -> Iterator[Block]:
        parser = NumberedParser(self.has_fields, self._weighted)
        for block in parsed(self, parser, schema.codec, need, kept):
            yield block if parser.has_weights and need else block._replace(weights=None)


def _starts_with_weights(text: bytes) -> bool:
    """Whether `1:0.5 7:1` is a label with its weight, where it might be a row without a label."""
    starts = [found.groups(b"") for found, _ in zip(_LINE_START.finditer(text), range(2000), strict=False)]
    if any(not value or not first.isdigit() for first, value, _ in starts):  # a plain label, a sign or a fraction
        return True
    if not {first for first, _, _ in starts} <= {b"0", b"1"}:
        return False
    varies = len({first for first, _, _ in starts}) > 1 and any(value not in (b"1", b"1.0") for _, value, _ in starts)
    return varies or any(second and int(second) <= int(first) for first, _, second in starts)


class LibsvmReader(LibffmReader):
    has_fields, has_header = False, True

    def __init__(self, origin: Origin, options: Options) -> None:
        super().__init__(origin, options)
        self._weighted = options.weight == "weight" or (
            not options.private and _starts_with_weights(self.first_chunk())
        )
