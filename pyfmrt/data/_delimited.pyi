from typing import final

from pyfmrt.data._text import Parser
from pyfmrt.data.dialect import Layout

@final
class DelimitedParser(Parser):
    first_empty_line: int
    def __new__(
        cls, layout: Layout, uses: list[tuple[int, int, int]], label: int, weight: int, decimal_mark: str
    ) -> DelimitedParser: ...
