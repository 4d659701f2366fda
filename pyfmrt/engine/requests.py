"""Refuses a request whose names show that it means other fields than the model would read."""

import contextvars
import re
from collections.abc import Iterable
from typing import Any

from pyfmrt.errors import InputError, short_repr
from pyfmrt.rows._batch import Batch

_is_checked = contextvars.ContextVar("is_checked", default=True)


class unchecked:
    """A context for rows that were accepted earlier, and that nobody could be told of now."""

    def __enter__(self) -> None:
        self._token = _is_checked.set(False)

    def __exit__(self, *_: object) -> None:
        _is_checked.reset(self._token)


def _loose(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.casefold())


def check_names(engine: Any, batch: Batch, is_whole: bool = True) -> None:
    """`batch` marks the absent fields. It `is_whole` unless it is one side of an auction."""
    unknown, policy = [name for name in batch.unknown if isinstance(name, str)], engine.settings.on_unknown_field
    if not unknown or policy not in ("warn", "add") or not engine.schema.numbers or (policy == "add" and batch.size):
        return
    if not _is_checked.get():
        return
    fields = {_loose(name): name for name in engine.schema.numbers}
    misspelt = [(name, fields[_loose(name)]) for name in unknown if _loose(name) in fields]
    if policy == "add" and len(misspelt) < len(unknown):  # new names are what such a model expects
        return
    for name, field in misspelt:
        if all(entry[0] != engine.schema.numbers[field] for entry in batch.row(batch.unknown[name])):
            raise InputError(f"the model has no field {short_repr(name)}: it is spelled {short_repr(field)}")
    if is_whole and batch.size == 0:
        known = short_repr(list(engine.schema.numbers))
        raise InputError(f"the model has no field {short_repr(unknown[0])}, nor any of the others: it has {known}")


def check_rows(engine: Any, rows: Iterable[Any], is_whole: bool = True) -> None:
    batch = Batch(True)
    engine.schema.codec.encode(rows, batch)
    check_names(engine, batch, is_whole)
