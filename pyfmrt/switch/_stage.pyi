import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import disjoint_base

from pyfmrt.engine._auction import Candidates
from pyfmrt.engine._engine import Engine
from pyfmrt.rows._batch import Batch
from pyfmrt.schema import Schema
from pyfmrt.settings import Settings
from pyfmrt.switch._hedge import Hedge
from pyfmrt.table._table import Table
from pyfmrt.util._sync import ForkAware

WEIGHT_LIMIT: float

@disjoint_base
class Stage(Engine):
    private_engine: Engine | None
    def __init__(
        self,
        settings: Settings,
        schema: Schema,
        seen_fields: int,
        old: Table,
        new: Table | None = None,
        hedge: Hedge | None = None,
    ) -> None: ...
    def views_of(self, candidates: Candidates, lasting: bool) -> tuple[Candidates, Candidates]: ...
    def score_views(
        self, context: Any, for_old: Candidates, for_new: Candidates, select: NDArray[np.int64] | None
    ) -> NDArray[np.float64]: ...
    def learn_until_due(
        self,
        batch: Batch,
        labels: NDArray[np.float64],
        weights: NDArray[np.float64] | None,
        out: NDArray[np.float64],
        start: int,
        stop: int,
    ) -> int: ...

@disjoint_base
class SwitchBase(ForkAware):
    _stage: Stage
    _step_lock: threading.RLock
    _learns: bool
    @property
    def _engine(self) -> Stage: ...
    def score(self, row: Any, raw: bool = False) -> float: ...
    def learn(self, row: Any, label: Any, weight: float = 1.0) -> float: ...
