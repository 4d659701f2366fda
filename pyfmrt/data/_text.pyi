from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import disjoint_base

from pyfmrt.rows._batch import Batch
from pyfmrt.rows._codec import Codec

@disjoint_base
class Parser:
    line: int
    full: bool
    def start(self, codec: Codec, need: int, where: str, line: int, skips: bool) -> None: ...
    def parse(
        self, chunk: bytes, last_chunk: bool, kept: list[Any] | None
    ) -> tuple[Batch, NDArray[np.float64], NDArray[np.float64], list[tuple[int, str]], bytes]: ...

def label_in(text: str) -> float | str | None: ...
