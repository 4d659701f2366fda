from collections.abc import Callable
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from pyfmrt.data.blocks import Floats
from pyfmrt.rows._batch import Batch
from pyfmrt.rows._codec import Codec

@final
class Rows:
    events: bytes | bytearray
    places: NDArray[np.int64]
    weights: Floats
    scores: Floats
    times: Floats
    values: Floats
    def __init__(self, events: bytes | bytearray, places: NDArray[np.int64]) -> None: ...
    @staticmethod
    def of(events: list[bytes]) -> Rows: ...
    def __len__(self) -> int: ...
    def event(self, i: int) -> bytes: ...
    def encode(
        self,
        start: int,
        codec: Codec,
        number_of: Callable[[bytes], int],
        sieve: bytearray | None,
        erased: dict[int, Any],
        batch: Batch,
    ) -> int: ...
