"""A score taken apart, by field, and one feature's weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pyfmrt.engine import requests
from pyfmrt.engine._engine import Engine
from pyfmrt.errors import InputError, short_repr
from pyfmrt.rows._batch import Batch
from pyfmrt.table import layout

_RAW_ID = 1  # as in _types.pxd
_HELPER_KINDS = ("length", "continued")  # they serve another field
_STRAY = "?"  # stands for a field number that the model lacks


def explain(engine: Engine, row: Any) -> dict[str, Any]:
    settings, schema, table, rules = engine.settings, engine.schema, engine.table, engine.settings.rules
    batch = Batch()
    schema.codec.encode([row], batch)
    if batch.unknown:
        requests.check_rows(engine, [row])
    engine.apply_unknown_policy(batch.unknown, 0, False)
    columns = settings.columns(schema)
    record = layout.weight_record(columns, settings.padded_k, layout.DTYPES[table.storage])

    linear: dict[int, float] = {}
    sums: dict[int, Any] = {}  # each field's values times vectors
    inside: dict[int, float] = {}  # the pairs within a field of several tokens
    present, unseen, squares = set(), set(), 0.0
    for field, key, value, flags in batch.row(0):
        stored = engine.weights_of(key, columns)
        present.add(field)
        squares += value * value if stored is not None or flags & _RAW_ID else 0
        stray = field == layout.NO_FIELD
        if stored is None or (stray and not rules.keep_strays):
            unseen.add(field)
            continue
        weights = stored.view(record)
        linear[field] = linear.get(field, 0) + value * float(weights["linear"][0])
        if settings.k and not (stray and settings.field_aware):
            vectors = value * layout.vectors_of(weights)[0].astype(np.float64)
            own = field if settings.field_aware else 0
            if field in sums:
                inside[field] = inside.get(field, 0) + float(sums[field][own] @ vectors[own])
            sums[field] = sums.get(field, 0) + vectors

    pooled, unpaired = (settings.network.pooled, settings.network.unpaired) if settings.network else (False, ())
    pairs = {(field, field): total for field, total in inside.items() if not pooled}
    fields = sorted(sums.keys() - set(unpaired))
    for place, second in enumerate(fields):
        for first in fields[:place]:
            first_column, second_column = (first, second) if settings.field_aware else (0, 0)
            pairs[first, second] = float(sums[first][second_column] @ sums[second][first_column])

    def name(field: int) -> str:
        return _STRAY if field == layout.NO_FIELD else str(schema.fields[field].name)

    norm, totals = squares or 1.0, table.scalars
    linear_scale = norm**-0.5 if rules.normalize_linear else 1.0
    pair_scale = totals["pair_scale"] / norm**rules.pair_norm_power
    bias = totals["bias"] + settings.offset
    features = {name(field): total * linear_scale for field, total in linear.items()}
    named_pairs = {(name(first), name(second)): total * pair_scale for (first, second), total in sorted(pairs.items())}
    inputs = {field: linear_scale * total[0] for field, total in sums.items()}
    layers = table.network
    network = 0.0 if layers is None else layers.output(inputs)
    return {
        "raw": bias + sum(features.values()) + sum(named_pairs.values()) + network,
        "bias": bias,
        "features": features,
        "pairs": named_pairs,
        "network": network,
        "unseen": [name(field) for field in sorted(unseen - {layout.NO_FIELD})],
        "missing": [
            field
            for field, number in schema.numbers.items()
            if number not in present and schema.fields[number].kind not in _HELPER_KINDS
        ],
        "ignored": list(batch.unknown) if isinstance(row, Mapping) else _stray_numbers(row, schema.id_count),
    }


def feature(engine: Engine, field: str, token: Any) -> dict[str, Any] | None:
    settings, schema, table = engine.settings, engine.schema, engine.table
    keys, columns = schema.keys_of(field, token), settings.columns(schema)
    if len(keys) > 1:
        raise InputError(
            f"{short_repr(token)} is {len(keys)} features of {short_repr(field)}: give one token, or use explain"
        )
    if not keys or (stored := engine.weights_of(keys[0], columns)) is None:
        return None
    weights = stored.view(layout.weight_record(columns, settings.padded_k, layout.DTYPES[table.storage]))
    vectors = layout.vectors_of(weights)[0, :, : settings.k].astype(np.float64) * table.scalars["pair_scale"] ** 0.5
    if settings.kind == "ffm":
        shown = {name: vectors[number if settings.k else 0].tolist() for name, number in schema.numbers.items()}
    else:
        shown = vectors[0].tolist()
    uses = None if settings.private else engine.uses_of(keys[0])
    return {"linear": float(weights["linear"][0]), "vectors": shown} | ({} if uses is None else {"uses": uses})


def _stray_numbers(row: Any, id_count: int) -> list[int]:
    numbers = {int(float(item[0])) if len(item) == 3 else 0 for item in row}
    return sorted(number for number in numbers if number >= id_count)
