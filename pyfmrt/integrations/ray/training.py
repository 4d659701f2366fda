"""The driver's side of training: it holds the model, hands out rows of it, and mixes what comes back."""

import contextlib
import math
import warnings
from typing import Any

import numpy as np
import ray

from pyfmrt.attributes import gated
from pyfmrt.data.blocks import Source, schema_for
from pyfmrt.data.dataset import Dataset
from pyfmrt.data.sources import open_source
from pyfmrt.engine._engine import Engine
from pyfmrt.errors import InputError
from pyfmrt.integrations.ray import workers
from pyfmrt.integrations.ray.connection import on_cluster
from pyfmrt.integrations.ray.parts import Shard, shards_of
from pyfmrt.integrations.ray.tasks import Results
from pyfmrt.merging.eligibility import check_mixable
from pyfmrt.merging.features import Features
from pyfmrt.merging.fields import joined_schema
from pyfmrt.merging.mixture import Mixture
from pyfmrt.model import Model
from pyfmrt.passes.epochs import Epoch, Observer, checked_epochs, run_epochs
from pyfmrt.passes.erasures import ErasureLog
from pyfmrt.passes.metrics import MeanLoss
from pyfmrt.passes.scoring import scored_blocks
from pyfmrt.passes.training import label_need, open_valid
from pyfmrt.schema import Schema
from pyfmrt.scorer import describe, engine_of, model_snapshot
from pyfmrt.util import checks
from pyfmrt.util.parallel import checked_threads

_MAX_SHARDS = 100_000


class _Rounds:
    """Surveys the shards once, which checks every row before any is learned."""

    def __init__(
        self, model: Model, schema: Schema, start: Features, shards: list[Shard], valid: Source | None, threads: int
    ) -> None:
        self._settings, self._valid, self._threads = describe(model).settings, valid, threads
        self.features = self._best = start
        self._warned: set[str] = set()
        while True:  # again if a shard adds a field, which another may have left out
            self.schema = schema
            calls = ((self._settings, self.schema.fields, shard, threads) for shard in shards)
            surveys = list(Results(workers.survey_shard, calls, self._warned, threads))
            schema = joined_schema(schema, [self._settings.new_schema(one.fields) for one in surveys])[0]
            if schema.fields == self.schema.fields:
                break
        self._shards = [(shard, survey.keys) for shard, survey in zip(shards, surveys, strict=True) if survey.rows]
        if not self._shards:
            raise InputError("there are no rows to learn from")
        self._validated(start.among(start.keys[:0]))  # a bad row there should not wait for a whole round to show

    def take(self) -> None:
        self._best = self.features

    def restore(self) -> None:
        self.features = self._best

    def _validated(self, features: Features) -> Epoch:
        if self._valid is None:
            return {}
        engine = Engine(self._settings, self.schema, features.table(self._settings))
        loss, rows = MeanLoss(self._settings), 0
        for block, scores in scored_blocks(engine, self._valid, self._threads, label_need(self._settings)):
            if len(scores):
                loss.add(block, scores)
            rows += len(scores)
        if not rows:
            raise InputError("valid has no rows")
        return loss.of_validation()

    def run(self, number: int) -> Epoch:
        start, counts = self.features, {"bytes_sent": 0, "bytes_received": 0}

        def call(shard: Shard, keys: Any) -> tuple[Any, ...]:
            needed = start.among(keys)
            counts["bytes_sent"] += needed.bytes
            return self._settings, self.schema.fields, shard, self._threads, needed

        epochs = []
        results = Results(workers.learn_shard, (call(*one) for one in self._shards), self._warned, self._threads)
        # A model that turns ids away needs room only for those that come back, which are known once all have.
        admits_all = self._settings.min_count == 1 and self._settings.max_features is None
        coming = [keys for _, keys in self._shards] if admits_all else [one.changes.keys.copy() for one in results]
        keys = np.unique(np.concatenate([start.keys, *coming]))
        mixture = Mixture(start, keys, self._settings, self._settings.columns(self.schema))
        for result in results:
            if not np.isin(result.changes.keys, keys).all():
                raise InputError("a file was rewritten while the model was training on it")
            mixture.add(result.changes)
            counts["bytes_received"] += result.changes.bytes
            epochs += result.epochs
        summary = {"rows": sum(epoch["rows"] for epoch in epochs), "train_loss": self._pooled_loss(epochs)}
        self.features = mixture.result()
        return {**summary, "shards": len(self._shards), **counts, **self._validated(self.features)}

    def _pooled_loss(self, epochs: list[Epoch]) -> float | None:
        power = 1 if self._settings.binary else 2  # a regression's loss is a root mean square
        known = [epoch for epoch in epochs if epoch["train_loss"] is not None]
        total = sum(epoch["train_loss"] ** power * epoch["rows"] for epoch in known)
        return math.pow(total / sum(epoch["rows"] for epoch in known), 1 / power) if known else None


def check_trainable(model: Model) -> None:
    check_mixable(model, "the model", "training on Ray")


@gated
def observed_fit(
    model: Model,
    rows: Any,
    labels: str | None,
    weights: str | None,
    valid: Any,
    epochs: int | None,
    shards: int | None,
    threads: int,
    observer: Observer,
) -> list[Epoch]:
    """For a model that `check_trainable` has passed."""
    engine, threads, epochs = engine_of(model), checked_threads(threads), checked_epochs(epochs, valid is not None)
    if isinstance(valid, ray.data.Dataset):
        raise InputError("valid is scored in this process, so it is a pyfmrt Dataset or a table, and no Ray dataset")
    held_out = open_valid(valid, labels, weights, label_need(engine.settings))
    with on_cluster(), contextlib.closing(ErasureLog(engine)) as erasures:
        cpus = int(ray.cluster_resources().get("CPU", 0))
        if threads > (widest := max(int(node["Resources"].get("CPU", 0)) for node in ray.nodes())) > 0:
            warnings.warn(
                f"threads is {threads}, so Ray waits for a machine with more than {widest} CPUs", stacklevel=1
            )
        most = max(cpus // threads, 1) if shards is None else checks.whole_number("shards", shards, 1, _MAX_SHARDS)
        before, groups = engine.schema, shards_of(rows, labels, weights, most)
        if shards is not None and 0 < len(groups) < shards:
            warnings.warn(f"shards is {shards}, but no file is split, and there are only {len(groups)}", stacklevel=1)
        # The kinds are inferred once, here, or each shard might find others.
        first = (rows, labels, weights) if isinstance(rows, Dataset) or not groups else next(groups[0].pieces())
        schema = schema_for(open_source(first[0], first[1], first[2], learning=True), before) if groups else before
        with model_snapshot(model) as snapshot:
            rounds = _Rounds(model, schema, Features.of(snapshot), groups, held_out, threads)
        history = run_epochs(rounds.run, epochs, rounds, observer)
        table = rounds.features.table(engine.settings)
        if table.sightings is not None and snapshot.sightings is not None:
            table.sightings[:] = snapshot.sightings
        if not engine.replace_schema(before, rounds.schema):
            raise InputError("the model's fields were changed while it was training on Ray")
        erasures.replace_table(table)
    return history


def fit(
    model: Model,
    rows: Any,
    labels: str | None = None,
    weights: str | None = None,
    valid: Any = None,
    epochs: int | None = None,
    *,
    shards: int | None = None,
    threads: int = 1,
) -> list[dict[str, Any]]:
    """Does what `model.fit` does, by learning shards apart and merging them after each epoch.

    `rows` is a Ray dataset, or a Dataset of files that every machine can read. `shards` is the number of tasks, each of
    `threads` threads. By default they fill the cluster. Each epoch's dict also has "shards", "bytes_sent" and
    "bytes_received".
    """
    check_trainable(model)
    return observed_fit(model, rows, labels, weights, valid, epochs, shards, threads, Observer())
