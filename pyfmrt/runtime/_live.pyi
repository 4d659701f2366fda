from threading import RLock
from typing import Any, final

import numpy as np
from numpy.typing import NDArray
from typing_extensions import disjoint_base

from pyfmrt.runtime.wire._packing import Pending
from pyfmrt.scorer import Scorer
from pyfmrt.util._sync import ForkAware

@final
class Downsampler:
    model: Scorer
    binary: bool
    downsamples: bool
    negatives: int
    skipped: int
    past_position: int
    def use(self, model: Scorer) -> None: ...
    def watch(self, window: int, latest: NDArray[np.float32]) -> None: ...
    def outcomes(self) -> NDArray[np.float32]: ...
    def learn(self, row: Any, label: float, weight: float) -> float: ...

@disjoint_base
class ScoreForwarder(ForkAware):
    def _serve(self, model: Scorer) -> None: ...
    def _withhold(self, reason: str) -> None: ...
    @property
    def model(self) -> Scorer: ...
    def score(self, row: Any, raw: bool = False) -> float: ...

@disjoint_base
class JournalledLearner(ScoreForwarder):
    _refusal: str | None
    def _connect(self, downsampler: Downsampler, pending: Pending, lock: RLock, private: bool) -> None: ...
    def learn(self, row: Any, label: Any, weight: float = 1.0) -> float: ...
