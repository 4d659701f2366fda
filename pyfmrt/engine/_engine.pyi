from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import disjoint_base

from pyfmrt.engine._auction import Candidates
from pyfmrt.rows._batch import Batch
from pyfmrt.schema import Schema
from pyfmrt.table._table import Table

def checked_label(label: object, binary: bool) -> float: ...
def checked_weight(weight: object) -> float: ...

@disjoint_base
class Engine:
    _schema: Schema
    _table: Table
    _unknown_count: int
    _warned: set[str | int]
    def score(self, row: Any, raw: bool = False) -> float: ...
    def learn(self, row: Any, label: Any, weight: float = 1.0) -> float: ...
    def _configure(
        self,
        rules: dict[str, Any],
        training: dict[str, Any],
        field_aware: bool,
        policy: str,
        schema: Schema,
        table: Table,
    ) -> None: ...
    def _replace_schema(self, expected: Schema, schema: Schema) -> bool: ...
    def _replace_table(self, table: Table) -> None: ...
    def _hand_over(self) -> None: ...
    def _take_back(self) -> None: ...
    def _meet_unknown(self, unknown: dict[str | int, int], count: int, learning: bool) -> int: ...
    def _check_writable(self) -> int: ...
    def _score_without(self, batch: Batch, row: int, fields: int) -> float: ...
    def _score_slice(
        self, batch: Batch, fields: int, out: NDArray[np.float64], raw: bool, start: int, stop: int
    ) -> None: ...
    def _learn_slice(
        self,
        batch: Batch,
        fields: int,
        labels: NDArray[np.float64],
        weights: NDArray[np.float64] | None,
        order: NDArray[np.int64] | None,
        out: NDArray[np.float64],
        start: int,
        stop: int,
    ) -> None: ...
    def _score_auction(
        self, context: Any, candidates: Candidates, select: NDArray[np.int64] | None
    ) -> NDArray[np.float64]: ...
    def _weights_of(self, key: int, columns: int) -> NDArray[np.uint8] | None: ...
    def _erase(self, key: int) -> bool: ...
