from typing import Any, final

from pyfmrt.engine._engine import Engine
from pyfmrt.recommender._catalog import Catalog
from pyfmrt.rows._batch import Batch

@final
class Ranker:
    def __new__(cls, engine: Engine, catalog: Catalog, by_closeness: bool) -> Ranker: ...
    def top(
        self, query: Batch, n: int, excluded: set[int], candidates: list[int | None] | None
    ) -> list[tuple[Any, float]]: ...
    def standing(self, query: Batch, key: int, excluded: set[int]) -> tuple[int, int, int]: ...
