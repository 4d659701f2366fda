from collections.abc import Iterable, Sequence
from typing import Any, final

from pyfmrt.rows._batch import Batch
from pyfmrt.rows.kinds import Parts

@final
class Codec:
    numbers: dict[str, int]
    records: dict[str, dict[str, str]]
    def __new__(
        cls,
        fields: list[tuple[str | None, Parts]],
        listings: Sequence[tuple[str, int, int, int]],
        takes_numbered: bool,
        takes_pairs: bool,
        grows: bool,
        compresses: bool,
        base: Codec | None = None,
    ) -> Codec: ...
    def check_numbered(self, pairs: bool) -> int: ...
    def encode(self, rows: Iterable[Any], batch: Batch) -> None: ...
