from typing import final

from pyfmrt.schema import Schema
from pyfmrt.settings import Settings
from pyfmrt.switch._hedge import Hedge
from pyfmrt.switch._stage import Stage
from pyfmrt.switch._window import Window
from pyfmrt.table._table import Table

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
    ) -> None: ...
