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
from pyfmrt.model import Model, assembled
from pyfmrt.optimizers import SGD
from pyfmrt.passes.training import Epoch
from pyfmrt.schema import Field
from pyfmrt.settings import Settings
from pyfmrt.storage.snapshot import Parts


class Survey(NamedTuple):
    keys: Keys
    fields: tuple[Field, ...]  # with any that the shard adds
    rows: int


class Lesson(NamedTuple):
    changes: Features
    epochs: list[Epoch]  # one for each piece of the shard


def _one_epoch(model: Model, shard: Shard, threads: int) -> Iterator[Epoch]:
    for rows, label, weight in shard.pieces():
        blocks: Iterator[Any] = open_source(rows, label, weight, learning=True).blocks(model._schema, Labels.UNUSED)
        if any(block.batch.rows for block in blocks):  # an hour's file may be empty, which `fit` would refuse
            yield from model.fit(rows, label, weight, threads=threads)


def survey_shard(settings: Settings, fields: tuple[Field, ...], shard: Shard, threads: int) -> Survey:
    """Checks every row, and finds the keys. A linear model meets the same ones, at a fraction of the cost."""
    linear = dataclasses.replace(
        settings, kind="fm", k=0, network=None, optimizer=SGD(), max_features=None, min_count=1
    )
    model = assembled(Parts(linear, settings.new_schema(fields), linear.new_table(), {}))
    rows = sum(epoch["rows"] for epoch in _one_epoch(model, shard, threads))
    with model._image() as image:
        return Survey(image.keys, image.schema.fields, rows)


def learn_shard(settings: Settings, fields: tuple[Field, ...], shard: Shard, threads: int, start: Features) -> Lesson:
    """`start` has only the features that this shard's rows use."""
    model = assembled(Parts(settings, settings.new_schema(fields), start.table(settings), {}))
    epochs = list(_one_epoch(model, shard, threads))
    with model._image() as image:
        return Lesson(Features.of(image).changed_since(start), epochs)
