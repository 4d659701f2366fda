"""The driver's side of training: it holds the model, hands out rows of it, and mixes what comes back."""

import math
import warnings
from typing import Any

import numpy as np
import ray

from pyfmrt.data.blocks import Source
from pyfmrt.errors import InputError
from pyfmrt.integrations.ray import workers
from pyfmrt.integrations.ray.connection import on_cluster
from pyfmrt.integrations.ray.parts import Shard, shards_of
from pyfmrt.integrations.ray.tasks import running
from pyfmrt.merging.eligibility import check_mixable
from pyfmrt.merging.features import Features
from pyfmrt.merging.fields import joined_schema
from pyfmrt.merging.mixture import Mixture
from pyfmrt.model import Model, assembled
from pyfmrt.passes.scoring import scored_blocks
from pyfmrt.passes.training import EPOCHS_WITH_VALID, PATIENCE, Epoch, Observer, Trainer, label_need
from pyfmrt.storage.snapshot import Parts
from pyfmrt.util import checks

_MOST_SHARDS = 100_000


class _Rounds:
    """Surveys the shards once, which checks every row before any is learned."""

    def __init__(self, model: Model, shards: list[Shard], threads: int) -> None:
        self._settings, self._threads = model._settings, threads
        self._warned: set[str] = set()
        calls = ((self._settings, model._schema.fields, shard, threads) for shard in shards)
        with running(workers.survey_shard, calls, self._warned, threads) as results:
            surveys = list(results)
        self._shards = [(shard, survey.keys) for shard, survey in zip(shards, surveys, strict=True) if survey.rows]
        if not self._shards:
            raise InputError("there are no rows to learn from")
        self.schema = joined_schema(model._schema, [self._settings.new_schema(one.fields) for one in surveys])[0]

    def model_of(self, features: Features) -> Model:
        return assembled(Parts(self._settings, self.schema, features.table(self._settings), {}))

    def run(self, start: Features) -> tuple[Features, Epoch]:
        counts = {"bytes_sent": 0, "bytes_received": 0}

        def call(shard: Shard, keys: Any) -> tuple[Any, ...]:
            needed = start.among(keys)
            counts["bytes_sent"] += needed.bytes
            return self._settings, self.schema.fields, shard, self._threads, needed

        epochs = []
        with running(workers.learn_shard, (call(*one) for one in self._shards), self._warned, self._threads) as lessons:
            # A model that turns ids away needs room only for those that come back, which are known once all have.
            admits_all = self._settings.min_count == 1 and self._settings.max_features is None
            coming = [keys for _, keys in self._shards] if admits_all else [one.changes.keys.copy() for one in lessons]
            keys = np.unique(np.concatenate([start.keys, *coming]))
            mixture = Mixture(start, keys, self._settings, self._settings.columns(self.schema))
            for lesson in lessons:
                mixture.add(lesson.changes)
                counts["bytes_received"] += lesson.changes.bytes
                epochs += lesson.epochs
        summary = {"rows": sum(epoch["rows"] for epoch in epochs), "train_loss": self._pooled_loss(epochs)}
        return mixture.result(), {**summary, "shards": len(self._shards), **counts}

    def _pooled_loss(self, epochs: list[Epoch]) -> float | None:
        power = 1 if self._settings.binary else 2  # a regression's loss is a root mean square
        known = [epoch for epoch in epochs if epoch["train_loss"] is not None]
        total = sum(epoch["train_loss"] ** power * epoch["rows"] for epoch in known)
        return math.pow(total / sum(epoch["rows"] for epoch in known), 1 / power) if known else None


def _valid_loss(trainer: Trainer, model: Model, valid: Source, threads: int) -> float | None:
    blocks = scored_blocks(model, valid, threads, label_need(model._settings))
    totals = [trainer._loss(block, scores) for block, scores in blocks if len(scores)]
    if not totals:
        raise InputError("valid has no rows")
    return trainer._mean(np.sum(totals, axis=0))


def check_trainable(model: Model) -> None:
    check_mixable(model, "the model", "training on Ray")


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
    check_trainable(model)
    trainer = Trainer(model, model._settings, threads)
    if epochs is None:
        epochs = 1 if valid is None else EPOCHS_WITH_VALID
    epochs = checks.whole_number("epochs", epochs, 1, 10**9)
    if isinstance(valid, ray.data.Dataset):
        raise InputError("valid is scored in this process, so it is a pyfmrt Dataset or a table, and no Ray dataset")
    held_out = trainer._open_valid(valid, labels, weights)
    history: list[Epoch] = []
    with on_cluster():
        cpus = int(ray.cluster_resources().get("CPU", 0))
        if threads > (widest := max(int(node["Resources"].get("CPU", 0)) for node in ray.nodes())) > 0:
            warnings.warn(
                f"threads is {threads}, so Ray waits for a machine with more than {widest} CPUs", stacklevel=1
            )
        most = max(cpus // threads, 1) if shards is None else checks.whole_number("shards", shards, 1, _MOST_SHARDS)
        before, groups = model._schema, shards_of(rows, labels, weights, most)
        if shards is not None and 0 < len(groups) < shards:
            warnings.warn(f"shards is {shards}, but no file is split, and there are only {len(groups)}", stacklevel=1)
        rounds = _Rounds(model, groups, threads)
        with model._image() as image:
            best_features = features = Features.of(image)
        if held_out is not None:  # a bad row there should not wait for a whole round to show
            _valid_loss(trainer, rounds.model_of(features.among(features.keys[:0])), held_out, threads)
        best = 0
        while len(history) < epochs and len(history) <= best + PATIENCE:
            features, epoch = rounds.run(features)
            if held_out is not None:
                epoch["valid_loss"] = _valid_loss(trainer, rounds.model_of(features), held_out, threads)
            history.append({"epoch": len(history) + 1, **epoch})
            observer.epoch_done(history[-1])
            if (loss := epoch.get("valid_loss")) is None or len(history) == 1 or loss < history[best]["valid_loss"]:
                best, best_features = len(history) - 1, features
    table = best_features.table(model._settings)
    if table.sightings is not None and image.sightings is not None:
        table.sightings[:] = image.sightings
    if not model._replace_schema(before, rounds.schema):
        raise InputError("the model's fields were changed while it was training on Ray")
    model._replace_table(table)
    return [{**epoch, "kept": number == best} for number, epoch in enumerate(history)]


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
    """`model.fit` by iterative parameter mixing. In an epoch each shard is learned apart, and the results are merged.

    `rows` is a Dataset of files that every machine can read, or a Ray dataset. `labels` and `weights` name columns.
    `shards` is the number of tasks, each of `threads` threads; by default they fill the cluster. Each epoch's dict also
    has "shards", "bytes_sent" and "bytes_received". The model changes once, at the end, and not at all after an error.
    """
    return observed_fit(model, rows, labels, weights, valid, epochs, shards, threads, Observer())
