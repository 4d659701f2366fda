from typing import final

import numpy as np
from numpy.typing import NDArray

from pyfmrt.rows._batch import Batch
from pyfmrt.schema import Schema
from pyfmrt.settings import Settings
from pyfmrt.switch._stage import Stage
from pyfmrt.switch._window import Window
from pyfmrt.table._table import Table

ROLE: np.dtype[np.void]

@final
class Overlap(Stage):
    def __init__(
        self,
        settings: Settings,
        schema: Schema,
        seen_fields: int,
        old: Table,
        new: Table,
        running_map: Table,
        window: Window,
        due_at: int,
        roles: NDArray[np.void],
        origins: NDArray[np.int32],
    ) -> None: ...
    def teach_map(self, batch: Batch) -> None: ...
