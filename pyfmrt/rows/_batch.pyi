from typing import final

@final
class Batch:
    size: int
    rows: int
    has_named_rows: bool
    unknown: dict[str | int, int]
    seen_once: set[str]
    unknown_count: int
    def __new__(cls, marks_absent: bool = False) -> Batch: ...
    def clear(self) -> None: ...
    def extend(self, other: Batch) -> None: ...
    def row(self, row: int) -> list[tuple[int, int, float, int]]: ...
