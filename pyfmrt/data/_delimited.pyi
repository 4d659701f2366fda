from typing import final

from pyfmrt.data._text import Parser
from pyfmrt.data.dialect import Layout

@final
class DelimitedParser(Parser):
    notes: dict[str, int]
    def __new__(
        cls,
        layout: Layout,
        constants: list[bytes],
        quoting: int,
        uses: list[tuple[int, int]],
        label: int,
        weight: int,
        by: int,
        decimal_mark: str,
    ) -> DelimitedParser: ...
    def take_groups(self) -> list[str | None]: ...
