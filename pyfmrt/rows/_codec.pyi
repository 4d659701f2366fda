from collections.abc import Iterable, Sequence
from typing import Any, final

from pyfmrt.rows._batch import Batch

@final
class Codec:
    def __new__(
        cls,
        fields: list[tuple[str | None, str, tuple[float, ...]]],
        listings: Sequence[tuple[str, int, int, int]],
        takes_numbered: bool,
        takes_pairs: bool,
    ) -> Codec: ...
    def check_numbered(self, pairs: bool) -> int: ...
    def encode(self, rows: Iterable[Any], batch: Batch) -> None: ...
