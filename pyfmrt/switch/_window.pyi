from typing import final

import numpy as np
from numpy.typing import NDArray

MAX_ROWS: int
MAX_ENTRIES: int

@final
class Window:
    rows: int
    size: int
    seen: int
    def extend(self, entries: NDArray[np.uint8], lengths: NDArray[np.int64]) -> None: ...
    def contents(self) -> tuple[NDArray[np.void], NDArray[np.int64]]: ...
