from typing import final

from pyfmrt._batch import Batch
from pyfmrt._engine import Engine
from pyfmrt.recommender._catalog import Catalog

@final
class Learner:
    def __new__(cls, engine: Engine, catalog: Catalog, negatives: int, deviation: float) -> Learner: ...
    def learn(self, query: Batch, key: int, seen: set[int]) -> None: ...
