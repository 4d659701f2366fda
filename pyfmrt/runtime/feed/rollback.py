"""A version of a feed as a model that can learn. A feed holds no optimiser state, so that comes from elsewhere."""

import contextlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from pyfmrt.errors import InputError
from pyfmrt.model import Model, from_parts
from pyfmrt.rows.kinds import follows_from
from pyfmrt.storage.modelfile import ModelParts
from pyfmrt.storage.snapshot import ModelSnapshot
from pyfmrt.switch import tables
from pyfmrt.switch.sample import stored
from pyfmrt.table import layout

Example = tuple[Any, float, float]  # a row, its label and its weight
_MAX_EXTRAPOLATION = 100


def descends(present: ModelParts, earlier: ModelParts) -> bool:
    """Whether the present model could be the earlier one, after more learning and changes of fields."""
    shapes = [
        (own.kind, own.k, own.buckets, own.network, own.update_rule) for own in (present.settings, earlier.settings)
    ]
    pairs = zip(present.schema.fields, earlier.schema.fields, strict=False)
    return (
        shapes[0] == shapes[1]
        and present.table.rows >= earlier.table.rows
        and len(present.schema) >= len(earlier.schema)
        and all(
            now.name is None or (now.name == then.name and follows_from(now.kind, then.kind)) for now, then in pairs
        )
    )


def _rehearsed(version: ModelSnapshot, examples: Iterable[Example]) -> ModelParts:
    """A copy that has learned the latest rows, which shows how large each feature's gradients are."""
    parts = ModelParts(version.settings, version.schema, version.live_table(), {})
    model = from_parts(parts)
    for row, label, weight in examples:
        with contextlib.suppress(InputError, Warning):
            known = (
                {name: value for name, value in row.items() if name in model.fields} if isinstance(row, dict) else row
            )
            model.learn(known, label, weight)
    return parts


def _totals(own: dict[str, Any], donor: dict[str, Any]) -> dict[str, Any]:
    """The version's, with the donor's step sizes and without its momentum."""
    totals = {**own, "running": {**donor["running"], "carried_error": 0, "bias_drift": 0}}
    if "bias_moments" in donor:
        totals["bias_moments"] = [0, donor["bias_moments"][1]]
    if "network" in own and own["network"].fields == donor["network"].fields:
        totals["network"] = own["network"]._replace(state=donor["network"].state)
    return totals


def learner_of(version: ModelParts, present: ModelParts, examples: list[Example]) -> Model:
    """It has the fields that the present model has added or removed since, if that descends from it."""
    related, settings = descends(present, version), version.settings
    result = ModelParts(settings, present.schema if related else version.schema, settings.new_table(), version.metadata)
    with ModelSnapshot(version._replace(schema=result.schema)) as snapshot:
        donor = present if related else _rehearsed(snapshot, examples)
        rows = version.table.rows
        scale = 1 if related else min(max(rows / max(len(examples), 1), 1), _MAX_EXTRAPOLATION)
        for piece in snapshot.pieces():
            state = stored(donor, snapshot.keys[piece]).state
            for name in state.dtype.names or ():
                if name.endswith(("_sum", "_sums")):
                    state[name] = np.minimum(1 + (state[name].astype(float) - 1) * scale, layout.FLOAT32_MAX / 4)
                elif name.endswith(("_mean", "_means", "drift")):
                    state[name] = 0
            state["uses"], state["stamp"] = np.maximum(state["uses"] * scale, 1), np.minimum(state["stamp"], rows)
            tables.add_rows(result, snapshot.keys[piece], snapshot.fields[piece], snapshot.weights(piece), state)
        result.table.totals = _totals(snapshot.totals, donor.table.totals)
    if settings.private and settings.optimizer == present.settings.optimizer:  # what was spent stays spent
        result.table.ledger = max(present.table.ledger, result.table.ledger)
    return from_parts(result)
