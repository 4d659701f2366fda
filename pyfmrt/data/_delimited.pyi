from typing import final

from pyfmrt.data._text import Parser

@final
class DelimitedParser(Parser):
    def __init__(
        self,
        uses: list[tuple[int, int, int]],
        width: int,
        label: int,
        weight: int,
        separator: int,
        decimal_mark: int,
        quotes: bool,
        header: bytes,
    ) -> None: ...
