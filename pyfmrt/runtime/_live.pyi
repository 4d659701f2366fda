from threading import RLock
from typing import Any, final

import numpy as np
from numpy.typing import NDArray
from typing_extensions import disjoint_base

from pyfmrt.runtime.served import Served
from pyfmrt.runtime.wire._packing import Pending

@final
class Learner:
    model: Served
    binary: bool
    downsamples: bool
    negatives: int
    skipped: int
    past_position: int
    def use(self, model: Served) -> None: ...
    def watch(self, window: int, latest: NDArray[np.float32]) -> None: ...
    def outcomes(self) -> NDArray[np.float32]: ...
    def learn(self, row: Any, label: float, weight: float) -> float: ...

@disjoint_base
class Front:
    def _serve(self, model: Served) -> None: ...
    def _withhold(self, reason: str) -> None: ...
    @property
    def model(self) -> Served: ...
    def score(self, row: Any, raw: bool = False) -> float: ...

@disjoint_base
class Intake(Front):
    _refusal: str | None
    def _connect(self, learner: Learner, pending: Pending, lock: RLock, private: bool) -> None: ...
    def learn(self, row: Any, label: Any, weight: float = 1.0) -> float: ...
