from typing import final

from pyfmrt._batch import Batch
from pyfmrt._engine import Engine
from pyfmrt.recommender._catalog import Catalog

@final
class Learner:
    def __init__(self, engine: Engine, catalog: Catalog, negatives: int, deviation: float) -> None: ...
    def learn(self, query: Batch, key: int, seen: set[int]) -> None: ...
