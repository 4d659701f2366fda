from typing import final

from pyfmrt.engine._engine import Engine
from pyfmrt.recommender._catalog import Catalog
from pyfmrt.rows._batch import Batch

@final
class EventStepper:
    def __new__(cls, engine: Engine, catalog: Catalog, negatives: int, deviation: float) -> EventStepper: ...
    def learn(self, query: Batch, key: int, seen: set[int]) -> None: ...
