"""What runs on a worker in training.

Each function depends on its arguments alone, and keeps nothing. So Ray can run it again after a worker dies, and the
driver, which takes one result for each call, loses no row and counts none twice.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from pyfmrt.data.blocks import Labels
from pyfmrt.data.sources import open_source
from pyfmrt.integrations.ray.parts import Shard
from pyfmrt.merging.features import Features, Keys
from pyfmrt.model import Model, from_parts
from pyfmrt.optimizers import SGD
from pyfmrt.passes.epochs import Epoch
from pyfmrt.schema import Field
from pyfmrt.scorer import describe, model_snapshot
from pyfmrt.settings import Settings
from pyfmrt.storage.modelfile import ModelParts


class Survey(NamedTuple):
    keys: Keys
    fields: tuple[Field, ...]  # with any that the shard adds
    rows: int


class ShardResult(NamedTuple):
    changes: Features
    epochs: list[Epoch]  # one for each piece of the shard


def _one_epoch(model: Model, shard: Shard, threads: int) -> Iterator[Epoch]:
    for rows, label, weight in shard.pieces():
        blocks: Iterator[Any] = open_source(rows, label, weight, learning=True).blocks(
            describe(model).schema, Labels.UNUSED
        )
        if any(block.batch.rows for block in blocks):  # an hour's file may be empty, which `fit` would refuse
            yield from model.fit(rows, label, weight, threads=threads)


def survey_shard(settings: Settings, fields: tuple[Field, ...], shard: Shard, threads: int) -> Survey:
    """Checks every row, and finds the keys. A linear model meets the same ones, at a fraction of the cost."""
    linear = dataclasses.replace(
        settings, kind="fm", k=0, dtype="float32", network=None, optimizer=SGD(), max_features=None, min_count=1
    )
    model = from_parts(ModelParts(linear, settings.new_schema(fields), linear.new_table(), {}))
    rows = sum(epoch["rows"] for epoch in _one_epoch(model, shard, threads))
    with model_snapshot(model) as snapshot:
        return Survey(snapshot.keys, snapshot.schema.fields, rows)


def learn_shard(
    settings: Settings, fields: tuple[Field, ...], shard: Shard, threads: int, start: Features
) -> ShardResult:
    """`start` has only the features that this shard's rows use."""
    model = from_parts(ModelParts(settings, settings.new_schema(fields), start.table(settings), {}))
    epochs = list(_one_epoch(model, shard, threads))
    with model_snapshot(model) as snapshot:
        return ShardResult(Features.of(snapshot).changed_since(start), epochs)
