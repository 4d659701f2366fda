"""libffm and libsvm files."""

from collections.abc import Iterator
from typing import Any

from pyfmrt import limits
from pyfmrt.data._numbered import NumberedParser, may_have_field_above
from pyfmrt.data.blocks import Block, Labels
from pyfmrt.data.columns import Options
from pyfmrt.data.origins import Origin
from pyfmrt.data.readers import Reader, parsed
from pyfmrt.data.streams import chunks
from pyfmrt.errors import InputError
from pyfmrt.schema import FieldKind, Schema


class LibffmReader(Reader):
    def __init__(self, origin: Origin, options: Options) -> None:
        super().__init__(origin, options)
        self._field_count: int | None = None
        for option in ("label", "weight", "ignore", "numeric", "binned", "multi"):
            given = getattr(options, option)
            if given and not options.may_lack.issuperset([given] if isinstance(given, str) else given):
                raise InputError(f"{origin.name}: the option {option} names columns, and this format has none")

    def _highest_field(self) -> int:
        """Most files show all their fields at the start, and a quick scan of the rest confirms it."""
        highs = (int(max(block.batch.unknown, default=-1)) for block in self.blocks(Schema([]), Labels.UNUSED))
        highest = next((high for high in highs if high >= 0), -1)
        rest = chunks(self.origin, self.options.encoding, self.options.skip_bad_rows)
        if any(may_have_field_above(chunk.text, highest) for chunk in rest):
            highest = max([highest, *highs])
        if highest >= limits.MAX_FIELDS:
            raise InputError(
                f"{self.origin.name}: it has a field number {highest}; they must be below {limits.MAX_FIELDS:,}"
            )
        return highest

    def kinds(self) -> dict[str, FieldKind]:
        if self._field_count is None:
            self._field_count = self._highest_field() + 1 if self.has_fields else 1
        return {str(number): "id" for number in range(self._field_count)}

    def check_serves(self, schema: Schema, need: Labels, learning: bool) -> None:
        try:
            schema.codec.check_numbered(not self.has_fields)
        except InputError as error:
            raise InputError(f"{self.origin.name}: {error}") from None

    def blocks(self, schema: Schema, need: Labels, kept: list[Any] | None = None) -> Iterator[Block]:
        for block in parsed(self, NumberedParser(self.has_fields), schema, need, kept):
            yield block._replace(weights=None)


class LibsvmReader(LibffmReader):
    has_fields = False
