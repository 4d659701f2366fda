from typing import final

import numpy as np
from numpy.typing import NDArray

from pyfmrt.engine._engine import Engine
from pyfmrt.rows._batch import Batch

UNITS: int

@final
class Gradient:
    def __new__(cls, gain: float) -> Gradient: ...
    @property
    def width(self) -> int: ...
    @property
    def network_fields(self) -> int: ...
    @property
    def sums(self) -> NDArray[np.int64]: ...
    @property
    def bias_at(self) -> int: ...
    def begin(self, engine: Engine, label_scale: float = 1.0) -> None: ...
    def add(
        self,
        batch: Batch,
        labels: NDArray[np.float64],
        weights: NDArray[np.float64],
        rows: NDArray[np.int64],
        clip: float,
    ) -> None: ...
    def apply(
        self,
        noised: NDArray[np.float32],
        vectors: dict[str, float],
        linear: dict[str, float],
        layers: dict[str, float],
        shrinkage: float,
        real_vectors: NDArray[np.float32],
        real_layers: NDArray[np.float32],
        rows: int,
    ) -> None: ...
