"""Tells the `initial` that a restart passes again from a model that the caller expects to be served."""

from typing import Any

from pyfmrt.errors import InputError
from pyfmrt.scorer import Scorer, describe

MAX_ORIGINS = 100
_TRAINED_ROWS = 100  # a model with fewer has learned nothing that would be missed


def origin_of(model: Scorer) -> list[Any]:
    """Its structure, its fields, and what marks its weights."""
    settings, schema, table, _ = describe(model)
    totals = table.totals
    weights = [totals["rows"], table.count, round(totals["bias"], 5)]
    return [f"{settings.kind} {settings.k} {settings.task}", sorted(schema.numbers), weights]


def check_initial(initial: Scorer, current: Scorer, origins: list[Any], complete: bool) -> None:
    """`origins` are of the models that the folder was given. They are not `complete` in a folder of version 1."""
    structure, fields, weights = origin_of(initial)
    for known_structure, known_fields, known_weights in [*origins, origin_of(current)]:
        shared = len(set(fields) & set(known_fields))
        related = shared == min(len(fields), len(known_fields)) or 2 * shared > max(len(fields), len(known_fields))
        if (
            structure == known_structure
            and related
            and (weights[0] < _TRAINED_ROWS or not complete or weights == list(known_weights))
        ):
            return
    raise InputError(
        f"this state folder holds {current!r}, which does not come from the `initial` that was given, {initial!r}: "
        "leave `initial` out to go on, and call replace_model() to change the model; or use a new folder"
    )
