from typing import final

import numpy as np
from numpy.typing import NDArray

from pyfmrt.schema import Schema
from pyfmrt.settings import Settings
from pyfmrt.switch._hedge import Hedge
from pyfmrt.switch._stage import Stage
from pyfmrt.switch._window import Window
from pyfmrt.table._table import Table

@final
class DenseMap:
    def __new__(
        cls,
        numbers: NDArray[np.float64],
        keys: NDArray[np.uint64],
        fields: NDArray[np.uint16],
        field_count: int,
        is_adagrad: bool,
    ) -> DenseMap: ...

@final
class Pair(Stage):
    def __init__(
        self,
        settings: Settings,
        schema: Schema,
        seen_fields: int,
        old: Table,
        new: Table,
        hedge: Hedge,
        window: Window,
        dense: DenseMap | None,
    ) -> None: ...
