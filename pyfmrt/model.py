"""The models."""

import contextlib
import io
import os
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from pyfmrt.data.blocks import Floats
from pyfmrt.data.sources import open_source
from pyfmrt.engine._engine import Engine
from pyfmrt.errors import InputError
from pyfmrt.optimizers import AdaGrad, Optimizer, Private
from pyfmrt.passes import explanation, scoring
from pyfmrt.passes.scoring import Prepared
from pyfmrt.passes.training import Observer, Trainer
from pyfmrt.privacy.online import Learner
from pyfmrt.privacy.steps import Rows
from pyfmrt.privacy.training import PrivateTrainer
from pyfmrt.privacy.vocabulary import Vocabulary, check_new_field, start_features
from pyfmrt.rows._batch import Batch
from pyfmrt.schema import FieldsArgument, Kind, named_field, parse_fields
from pyfmrt.settings import Rules, Settings
from pyfmrt.storage import modelfile
from pyfmrt.storage.header import plain_metadata
from pyfmrt.storage.snapshot import Image, Parts
from pyfmrt.table import layout
from pyfmrt.table.network import Architecture
from pyfmrt.util import checks, files
from pyfmrt.util.parallel import checked_threads

_NOT_EXTRAS = ("_settings", "metadata", "_learners")  # of a pickle


class Model(Engine):
    """What FM, FFM and DeepFM have in common.

    `fields` maps each field's name to its kind: "categorical", "numeric", "binned", "id" or a `Binned`.
    A list of names means categorical fields. Without it, fields are added as `learn` meets them.

    `k` is the length of the vectors. `task` is "binary" or "regression". `normalize` scales each row to
    unit length. `on_unknown_field` is "warn", "ignore", "add" or "error". `negative_rate` is the share
    of negatives that the training log kept; scores are corrected for it. An id gets weights at its
    `min_count`-th sighting, and at `max_features` ids the rare and the stale make room. With `buckets`,
    all ids share that many sets of weights. A private model needs those, or a `vocabulary`: each field's
    tokens. `hidden` gives the sizes of a DeepFM's layers.

    Any number of threads may score, learn and save at once.
    """

    _kind: ClassVar[str]
    _default_k: ClassVar[int]
    _default_hidden: ClassVar[Sequence[int] | None] = None
    metadata: dict[str, Any]
    """Your own dict, saved with the model."""

    def __init__(
        self,
        fields: FieldsArgument = None,
        *,
        k: int | None = None,
        task: str = "binary",
        optimizer: Optimizer | None = None,
        normalize: bool = False,
        seed: int = 0,
        max_features: int | None = None,
        min_count: int = 1,
        buckets: int | None = None,
        vocabulary: Vocabulary | None = None,
        on_unknown_field: str | None = None,
        negative_rate: float = 1.0,
        hidden: Sequence[int] | None = None,
    ) -> None:
        if not hasattr(self, "_kind"):
            raise TypeError("Model is the interface: make an FM, an FFM or a DeepFM")
        declared = parse_fields(fields)
        binary = checks.choice("task", task, ("binary", "regression")) == "binary"
        normalize = checks.flag("normalize", normalize)
        hidden = self._default_hidden if hidden is None else hidden
        settings = Settings(
            kind=self._kind,
            k=self._default_k if k is None else k,
            rules=Rules("logistic" if binary else "identity", normalize, pair_norm_power=int(normalize)),
            optimizer=AdaGrad() if optimizer is None else optimizer,
            seed=seed,
            on_unknown_field=("warn" if declared else "add") if on_unknown_field is None else on_unknown_field,
            negative_rate=negative_rate,
            max_features=max_features,
            min_count=min_count,
            buckets=buckets,
            network=None if hidden is None else Architecture(hidden),
        )
        self._assemble(Parts(settings, settings.new_schema(declared), settings.new_table(), {}))
        start_features(self, settings, vocabulary)

    def _assemble(self, parts: Parts) -> None:
        settings, schema, table, metadata = parts
        self._configure(
            settings.rules_struct(),
            settings.training_struct(),
            settings.field_aware,
            settings.on_unknown_field,
            schema,
            table,
        )
        self._settings, self.metadata = settings, metadata

    def _current(self) -> Engine:
        """What scores for this model. A switch has the same call, and its answer changes with its phase."""
        return self

    def _learner(self) -> Learner:
        """Of a private model, in this process."""
        learners, process = vars(self).setdefault("_learners", {}), os.getpid()
        if process not in learners:
            assert isinstance(self._settings.optimizer, Private)
            for parent in learners.keys() - {process}:
                learners.pop(parent, None)
            learners.setdefault(process, Learner(self._settings, self._settings.optimizer))
        learner: Learner = learners[process]
        return learner

    def _between_steps(self) -> contextlib.AbstractContextManager[Any]:
        """A private step works on all the features at once, so others wait for it."""
        return (
            self._learner().lock if self._settings.private and not self._table.read_only else contextlib.nullcontext()
        )

    def _learn_privately(self, batch: Batch, fields: int, label: float, weight: float) -> float:
        return float(self._learner().learn(self, Rows(batch, np.array([label]), np.array([weight])), fields)[0])

    def _trainer(self, threads: int) -> Trainer:
        if self._settings.private:
            return PrivateTrainer(self, self._settings, threads, self._learner())
        return Trainer(self, self._settings, threads)

    def _image(self) -> Image:
        while True:
            schema = self._schema
            with self._between_steps():
                image = Image(Parts(self._settings, schema, self._table, self.metadata))
            if self._schema is schema:
                return image
            image.close()

    def score_many(self, rows: Any, threads: int = 1) -> Floats:
        """`score` for each row of a list, a pandas, Polars or Arrow table, a SciPy sparse matrix or a Dataset."""
        blocks = scoring.scored_blocks(self, open_source(rows), checked_threads(threads))
        return np.concatenate([np.empty(0), *(scores for _, scores in blocks)])

    def learn_many(self, rows: Any, labels: Any = None, weights: Any = None, threads: int = 1) -> Floats:
        """`learn` on each row in order, returning the scores from before each update.

        `labels` and `weights` are arrays, or name a column. If any row is refused, none is learned.
        """
        return self._trainer(threads).learn_many(rows, labels, weights)

    def fit(
        self,
        rows: Any,
        labels: Any = None,
        weights: Any = None,
        valid: Any = None,
        epochs: int | None = None,
        threads: int = 1,
    ) -> list[dict[str, Any]]:
        """Learns shuffled epochs, on top of what the model knows, and returns a dict for each.

        With `valid`, a Dataset or (rows, labels), it stops after two epochs that do not improve on the
        best, and keeps the best. `epochs` is then at most 50 by default, and otherwise 1. A private model
        is fitted once, for 5 epochs by default.
        """
        return self._trainer(threads).fit(rows, labels, weights, valid, epochs, Observer())

    def score_candidates(self, context: Any, candidates: Any, select: Any = None) -> Floats:
        """`score({**context, **candidate})` for each candidate, or for those at the indices `select`."""
        return scoring.score_candidates(self, context, candidates, select)

    def prepare(self, candidates: Any) -> Prepared:
        """Candidates encoded once, for `score_candidates`. They stay right however the model changes."""
        return candidates if isinstance(candidates, Prepared) else Prepared(self, candidates, keep=True)

    def explain(self, row: Any) -> dict[str, Any]:
        """The parts of `score(row, raw=True)`.

        "bias", "features" (by field), "pairs" (by pair of fields) and "network" sum to "raw". "unseen" lists the
        fields with a token never learned, "missing" those without a value, and "ignored" the keys that are no field.
        """
        return explanation.explain(self, self._settings, row)

    def add_field(self, name: str, kind: Kind = "categorical") -> None:
        """Adds a field. No score changes, beyond rounding, but for rows that have it in a model with `buckets`."""
        self._check_writable()
        check_new_field(self._settings)
        field = named_field(name, kind)
        while not self._replace_schema(schema := self._schema, schema.plus([field])):
            pass

    def remove_field(self, name: str) -> None:
        """Removes a field, and erases its features and what other features had learned about it."""
        self._check_writable()
        while not self._replace_schema(schema := self._schema, schema.without(schema.number_of(name))):
            pass
        with self._between_steps():
            self._table.erase_field(schema.number_of(name))

    def forget(self, field: str, token: Any) -> bool:
        """Erases the weights of a token, given as it would stand in a row. False if it had none."""
        self._check_writable()
        keys = self._schema.keys_of(field, token)
        with self._between_steps():
            erased = [self._erase(key) for key in keys]
        return any(erased)

    def freeze(self, dtype: str = "float32") -> "Model":
        """A copy that only scores, without optimiser state, in "float32", "float16" or "int8"."""
        dtype = checks.choice("dtype", dtype, layout.DTYPES)
        with self._image() as image:
            return assembled(
                Parts(self._settings, image.schema, image.frozen_table(dtype), plain_metadata(self.metadata))
            )

    def save(self, path: files.PathArgument) -> None:
        """Writes the model as it is at this instant. The path holds the old file until the new one is whole."""
        with self._image() as image, files.replacing(path) as file:
            modelfile.write(file, image)

    def privacy_spent(self) -> tuple[float, float]:
        """The epsilon and delta that a private model has spent so far."""
        if not isinstance(self._settings.optimizer, Private):
            raise InputError("this model is not private, so there is no bound on what it shows: train it with DPAdam")
        spent: tuple[float, float] = self._table.ledger.spent(self._settings.optimizer)
        return spent

    @property
    def fields(self) -> dict[str, Kind]:
        """Each field's kind, by name."""
        return self._schema.kinds()

    @property
    def n_features(self) -> int:
        """How many ids the model holds."""
        return self._table.count

    def stats(self) -> dict[str, int]:
        """Counters. "unknown_fields" counts ignored values in this process, and is not saved."""
        table = self._table
        return {
            "rows": table.rows,
            "features": table.count,
            "fields": len(self._schema.numbers),
            "unknown_fields": self._unknown_count,
            "evictions": table.scalars["evictions"],
            "bytes": table.bytes,
        }

    def __reduce__(self) -> tuple[Any, ...]:
        file = io.BytesIO()
        with self._image() as image:
            modelfile.write(file, image)
        extras = {name: value for name, value in vars(self).items() if name not in _NOT_EXTRAS}
        return _from_bytes, (file.getvalue(), type(self)), extras or None

    def __repr__(self) -> str:
        if not hasattr(self, "_settings"):
            return super().__repr__()
        table, settings = self._table, self._settings
        frozen = f", read-only {layout.DTYPES[table.storage]}" if table.read_only else ""
        learned = f"{table.ledger.steps:,} private steps" if settings.private else f"{table.rows:,} rows learned"
        return (
            f"<{type(self).__name__} k={settings.k}, {settings.task}, {len(self.fields):,} fields, "
            f"{table.count:,} features, {learned}{frozen}>"
        )


class FM(Model):
    """A factorization machine: one vector for each feature. `k` is 8 by default, and 0 is the linear model.

    See `Model` for the arguments.
    """

    _kind, _default_k = "fm", 8


class FFM(Model):
    """A field-aware factorization machine: a feature has one vector for each field. `k` is 4 by default.

    See `Model` for the arguments.
    """

    _kind, _default_k = "ffm", 4


class DeepFM(Model):
    """An FM whose vectors, summed by field, also feed a ReLU network. `k` is 8 and `hidden` (64, 32) by default.

    See `Model` for the arguments.
    """

    _kind, _default_k, _default_hidden = "deepfm", 8, (64, 32)


CLASSES: dict[str, type[Model]] = {kind._kind: kind for kind in (FM, FFM, DeepFM)}


def assembled(parts: Parts, subclass: type[Model] | None = None) -> Model:
    kind = subclass or CLASSES[parts.settings.kind]
    model = kind.__new__(kind)
    model._assemble(parts)
    return model


def _from_bytes(data: bytes, kind: type[Model] | None = None) -> Model:  # pickles name this function
    return assembled(modelfile.read(io.BytesIO(data)), kind)
