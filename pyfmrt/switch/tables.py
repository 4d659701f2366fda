"""New tables for a switch, made from the rows of others."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from pyfmrt.data.blocks import Floats
from pyfmrt.schema import Schema
from pyfmrt.storage.modelfile import ModelParts
from pyfmrt.storage.snapshot import ModelSnapshot
from pyfmrt.switch._arrays import set_weights
from pyfmrt.switch._stage import WEIGHT_LIMIT
from pyfmrt.switch.sample import stored
from pyfmrt.switch.spaces import Numbers, renumbering
from pyfmrt.table import layout
from pyfmrt.table.layout import Records, piece_rows
from pyfmrt.table.network_blocks import Blocks

Keys = NDArray[np.uint64]
Fields = NDArray[np.uint16]


def bounded(weights: Floats) -> NDArray[np.float32]:
    return np.asarray(np.clip(np.nan_to_num(weights), -WEIGHT_LIMIT, WEIGHT_LIMIT), np.float32)


def features(model: ModelParts) -> tuple[Keys, Fields]:
    """In rising order of key."""
    with ModelSnapshot(model) as snapshot:
        return snapshot.keys, snapshot.fields


def pieces(model: ModelParts, count: int) -> Iterator[slice]:
    step = piece_rows(4 * model.settings.columns(model.schema) * model.settings.padded_k + 64)
    return (slice(start, start + step) for start in range(0, count, step))


def uses(model: ModelParts, keys: Keys) -> Floats:
    """How many rows each feature has learned from."""
    counts = [stored(model, keys[piece]).state["uses"].astype(float) for piece in pieces(model, len(keys))]
    return np.concatenate([np.empty(0), *counts])


def most_used(counts: Floats, most: int) -> NDArray[np.bool_]:
    kept = np.zeros(len(counts), bool)
    kept[np.argsort(-counts, kind="stable")[:most]] = True
    return kept


def sources(source: Schema, target: Schema) -> Numbers:
    """Each target field's number in the source, or -1."""
    return renumbering(target, source)[: len(target)]


def emptied(model: ModelParts, schema: Schema) -> ModelParts:
    """A model with these fields and no features, which has the bias, the counters and the network of `model`."""
    table, totals = model.settings.new_table(), model.table.totals
    if network := totals.get("network"):
        numbers = sources(model.schema, schema)
        known = np.flatnonzero((numbers >= 0) & (numbers < network.fields)).max(initial=0)
        totals["network"] = Blocks.of(network).taken(numbers[: known + 1].tolist()).joined()  # the rest start at random
    table.totals = totals
    if table.sightings is not None and model.table.sightings is not None:
        table.sightings[:] = model.table.sightings
    return ModelParts(model.settings, schema, table, {})


def add_rows(model: ModelParts, keys: Keys, fields: Fields, weights: Records, state: Records) -> None:
    columns = model.settings.columns(model.schema)
    weights = layout.stored_as(weights, model.settings.dtype)
    if not model.table.adopt(keys, fields, columns, layout.as_bytes(weights), layout.as_bytes(state)):
        raise AssertionError("a feature was added twice")


def overwrite(model: ModelParts, keys: Keys, weights: Records) -> None:
    weights = layout.stored_as(weights, model.settings.dtype)
    set_weights(model.table, keys, model.settings.columns(model.schema), layout.as_bytes(weights))


def carried_features(old: ModelParts, schema: Schema) -> tuple[Keys, Fields]:
    """The old model's features whose fields the schema has too."""
    keys, fields = features(old)
    kept = renumbering(old.schema, schema)[fields] >= 0
    return keys[kept], fields[kept]


def carry_over(old: ModelParts, keys: Keys, fields: Fields, new: ModelParts, origins: Numbers) -> None:
    """Copies features to a model with other field numbers. `origins` is as `Spaces.origins` gives it."""
    numbers = renumbering(old.schema, new.schema)
    for piece in pieces(old, len(keys)):
        weights, state, _ = stored(old, keys[piece])
        if old.settings.field_aware:
            sources = origins[np.minimum(fields[piece], len(origins) - 1)]
            places = np.nonzero(sources >= 0)
            taken = places[0], sources[places]
            moved, moved_state, _ = stored(new, keys[piece])  # blank rows
            moved["vectors"][places], moved["linear"] = weights["vectors"][taken], weights["linear"]
            for name in state.dtype.names or ():
                if state[name].ndim > 1:  # laid out as the vectors are
                    moved_state[name][places] = state[name][taken]
                else:
                    moved_state[name] = state[name]
            weights, state = moved, moved_state
        add_rows(new, keys[piece], numbers[fields[piece]].astype(np.uint16), weights, state)
