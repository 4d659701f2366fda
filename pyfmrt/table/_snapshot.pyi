from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from pyfmrt.table._table import Table

@final
class TableSnapshot:
    def __new__(cls, table: Table) -> TableSnapshot: ...
    def close(self) -> None: ...
    @property
    def totals(self) -> dict[str, Any]: ...
    @property
    def count(self) -> int: ...
    @property
    def position(self) -> tuple[int, ...]: ...
    def features(
        self, since: tuple[int, ...] | None = None
    ) -> tuple[NDArray[np.uint64], NDArray[np.uint16], NDArray[np.uint32]]: ...
    def erased_since(self, since: tuple[int, ...]) -> NDArray[np.uint64] | None: ...
    def rows(self, slots: NDArray[np.uint32], columns: int, state: bool) -> NDArray[np.uint8]: ...

def fill_index(
    keys: NDArray[np.uint64], fields: NDArray[np.uint16], index: NDArray[np.uint8], first: int = 0
) -> None: ...
def extend_patch(
    keys: NDArray[np.uint64],
    fields: NDArray[np.uint16],
    erased: bool,
    index: NDArray[np.uint8],
    superseded: NDArray[np.uint32],
    first: int,
) -> int: ...
