from typing import Any

def packed_events(
    page: list[Any], field: bytes, latest: float, offset: float, binary: bool
) -> list[tuple[bytes, bool] | None]: ...
