"""Erasures that are made while a pass holds an earlier copy of a model, which must not bring them back."""

from collections.abc import Iterable

from pyfmrt.engine._engine import Engine
from pyfmrt.table._table import Table

_open: set["ErasureLog"] = set()


def erase(engine: Engine, keys: Iterable[int]) -> bool:
    """False if the model had none of the keys."""
    keys = list(keys)
    for log in _open.copy():  # first, so that a log that misses them has put its table in place already
        if log.engine is engine:
            log.keys += keys
    with engine.between_steps():
        if engine.batcher is not None:
            engine.batcher.blank(keys)
        return any([engine.erase(key) for key in keys])  # noqa: C419


class ErasureLog:
    """What is erased from now until `close`."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self._removed = engine, set(engine.schema.removed())
        self.keys: list[int] = []
        _open.add(self)

    def replace_table(self, table: Table) -> None:
        """Gives the model a table that stems from before those erasures, without them."""
        engine, done = self.engine, len(self.keys)
        copy = Engine(engine.settings, engine.schema, table)
        for key in self.keys[:done]:
            copy.erase(key)
        engine.replace_table(table)
        for key in self.keys[done:]:
            engine.erase(key)
        for number in set(engine.schema.removed()) - self._removed:
            table.erase_field(number)

    def close(self) -> None:
        _open.discard(self)
