"""libffm and libsvm files."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from pyfmrt import limits
from pyfmrt.data._numbered import NumberedParser
from pyfmrt.data.blocks import Block, Labels
from pyfmrt.data.columns import Options
from pyfmrt.data.readers import Reader, parsed
from pyfmrt.data.streams import Origin
from pyfmrt.errors import InputError
from pyfmrt.schema import Kind, Schema


class LibffmReader(Reader):
    def __init__(self, origin: Origin, options: Options) -> None:
        super().__init__(origin, options)
        for option in ("label", "weight", "ignore", "numeric", "binned", "multi"):
            given = getattr(options, option)
            if given and not options.may_lack.issuperset([given] if isinstance(given, str) else given):
                raise InputError(f"{origin.name}: the option {option} names columns, and this format has none")

    @cached_property
    def _field_count(self) -> int:
        if not self.has_fields:
            return 1
        highest = max(
            (max(block.batch.unknown, default=-1) for block in self.blocks(Schema([]), Labels.UNUSED)), default=-1
        )
        if int(highest) >= limits.MAX_FIELDS:
            raise InputError(
                f"{self.origin.name}: it has a field number {highest}; they must be below {limits.MAX_FIELDS:,}"
            )
        return int(highest) + 1

    def kinds(self) -> dict[str, Kind]:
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
