"""The models."""

import io
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from pyfmrt.attributes import Setting, gated, refuse_assignment
from pyfmrt.data.blocks import Floats
from pyfmrt.data.sources import open_source
from pyfmrt.data.stored import as_trained
from pyfmrt.engine._engine import Engine, ModelBase
from pyfmrt.errors import InputError
from pyfmrt.optimizers import AdaGrad, Optimizer, Private
from pyfmrt.passes import erasures, explanation, scoring
from pyfmrt.passes.epochs import Observer
from pyfmrt.passes.reconfiguration import KEEP, Keep, reconfigured
from pyfmrt.passes.scoring import Prepared
from pyfmrt.passes.training import Trainer
from pyfmrt.privacy.online import OnlineBatcher
from pyfmrt.privacy.training import PrivateTrainer
from pyfmrt.privacy.vocabulary import Vocabulary, check_new_field, start_features
from pyfmrt.rows.kinds import is_id
from pyfmrt.schema import FieldKind, FieldsArgument, named_field, parse_fields
from pyfmrt.settings import Rules, Settings
from pyfmrt.storage import modelfile
from pyfmrt.storage.header import plain_metadata
from pyfmrt.storage.modelfile import ModelParts
from pyfmrt.storage.snapshot import ModelSnapshot
from pyfmrt.table import layout
from pyfmrt.table.network import Architecture
from pyfmrt.util import checks, files
from pyfmrt.util.parallel import checked_threads


class Model(ModelBase):
    """The arguments and methods that FM, FFM and DeepFM share.

    - `fields` maps each field's name to its kind. A list of names means categorical fields. Without it, fields are
        added as `learn` meets them.
    - `k` is the length of the vectors, and `hidden` has the sizes of a DeepFM's layers.
    - `task` is "binary" or "regression", and `optimizer` is `AdaGrad()` by default.
    - `normalize` scales each row to unit length. `seed` sets the starting vectors and the shuffling.
    - `min_count` and `max_features` bound the memory. An id gets weights at its `min_count`-th sighting, and rare and
        stale ids are evicted beyond `max_features`.
    - `buckets` hashes all ids into that many sets of weights, so a token never learned scores as its bucket does. A
        private model needs buckets or a `vocabulary`, which lists each categorical field's tokens.
    - `on_unknown_field` is "warn" (once for each name), "ignore", "error" or "add". The default is "warn", or "add"
        without `fields`.
    - `negative_rate` is the share of negatives that the training log kept. Scores are corrected for it.
    - `dtype="int16"` keeps an FFM's vectors in 16 bits while it learns.

    Any number of threads may score, learn and save at once. A model can be pickled and copied, and works after a fork.
    """

    _kind: ClassVar[str]
    _default_k: ClassVar[int]
    _default_hidden: ClassVar[Sequence[int] | None] = None
    metadata: dict[str, Any]
    """Your own dict, saved with the model."""
    k = Setting[int]("The length of the vectors.")
    task = Setting[str]('"binary" or "regression".')
    optimizer = Setting[Optimizer]("The update rule, with its rates and penalties.")
    negative_rate = Setting[float]("The share of negatives that the training log keeps.")
    max_features = Setting[int | None]("The most ids that the model holds, or None.")
    min_count = Setting[int]("The sighting at which an id gets weights.")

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
        dtype: str = "float32",
    ) -> None:
        if not hasattr(self, "_kind"):
            raise TypeError("Model is the interface: make an FM, an FFM or a DeepFM")
        declared = parse_fields(fields, private=isinstance(optimizer, Private))
        binary = checks.choice("task", task, ("binary", "regression")) == "binary"
        normalize = checks.flag("normalize", normalize)
        hidden = self._default_hidden if hidden is None else hidden
        is_exportable = buckets is None and all(is_id(field.kind) for field in declared)
        compress = isinstance(optimizer, Private) and not is_exportable  # it may take no scale from the rows
        settings = Settings(
            kind=self._kind,
            k=self._default_k if k is None else k,
            rules=Rules("logistic" if binary else "identity", normalize, int(normalize), compress_values=compress),
            optimizer=AdaGrad() if optimizer is None else optimizer,
            seed=seed,
            on_unknown_field=("warn" if declared else "add") if on_unknown_field is None else on_unknown_field,
            negative_rate=negative_rate,
            max_features=max_features,
            min_count=min_count,
            buckets=buckets,
            network=None if hidden is None else Architecture(hidden),
            dtype=dtype,
        )
        self._open_parts(ModelParts(settings, settings.new_schema(declared), settings.new_table(), {}))
        start_features(self._engine, settings, vocabulary)

    def _open_parts(self, parts: ModelParts) -> None:
        self._open(new_engine(parts))
        self.metadata = parts.metadata

    def _check_writable(self) -> None:
        self._engine.check_learnable()

    @gated
    def _erase(self, field: str, keys: list[int]) -> bool:
        return field in self._engine.schema.numbers and erasures.erase(self._engine, keys)

    def _snapshot(self, scoring_only: bool = False) -> ModelSnapshot:
        engine = self._engine
        while True:
            schema = engine.schema
            with engine.between_steps():
                snapshot = ModelSnapshot(ModelParts(engine.settings, schema, engine.table, self.metadata), scoring_only)
            if engine.schema is schema:
                return snapshot
            snapshot.close()

    def score_many(self, rows: Any, threads: int = 1) -> Floats:
        """Scores a list of rows, a pandas, Polars or Arrow table, a Dataset or, for an FM, a SciPy sparse matrix."""
        blocks = scoring.scored_blocks(
            self._engine, open_source(as_trained(rows, self.metadata)), checked_threads(threads)
        )
        return np.concatenate([np.empty(0), *(scores for _, scores in blocks)])

    @gated
    def learn_many(self, rows: Any, labels: Any = None, weights: Any = None, threads: int = 1) -> Floats:
        """Learns the rows in order, and returns each one's score from before its update.

        `labels` and `weights` are arrays, or name a column, and `threads` is as for `fit`. If any row is refused, none
        is learned, so a trained model reads a Dataset twice. Ctrl-C or a lack of memory keeps the rows learned so far.
        """
        return trainer_for(self._engine, threads).learn_many(rows, labels, weights)

    @gated
    def fit(
        self,
        rows: Any,
        labels: Any = None,
        weights: Any = None,
        valid: Any = None,
        epochs: int | None = None,
        threads: int = 1,
    ) -> list[dict[str, Any]]:
        """Learns shuffled epochs, on top of what the model knows. `epochs` is 1 by default, or 5 for a private model.

        With `valid`, a Dataset or (rows, labels), it runs up to 50 epochs, stops after two that do not improve, and
        goes back to the best. That undoes what other threads learned since, but no erasure. Under `negative_rate`,
        `valid` may be down-sampled or whole. It returns a dict for each epoch, with "epoch", "rows", "train_loss",
        "valid_loss" and "kept".

        `threads` learn at once. However many they are, one more parses a file meanwhile.
        """
        return trainer_for(self._engine, threads).fit(rows, labels, weights, valid, epochs, Observer())

    def score_candidates(self, context: Any, candidates: Any, select: Any = None) -> Floats:
        """Scores `{**context, **candidate}` for each candidate, or for those at the indices `select`."""
        return scoring.score_candidates(self._engine, context, candidates, select)

    def prepare(self, candidates: Any) -> Prepared:
        """Encodes candidates once, for `score_candidates`. They stay valid for any model, however it changes."""
        return candidates if isinstance(candidates, Prepared) else Prepared(self._engine, candidates, keep=True)

    def explain(self, row: Any) -> dict[str, Any]:
        """Splits `score(row, raw=True)` into its parts.

        "bias", "features" (by field), "pairs" (by pair of fields) and "network" sum to "raw". "unseen" lists the fields
        with a token never learned, "missing" those without a value, and "ignored" the keys that are no field.
        """
        return explanation.explain(self._engine, row)

    def feature(self, field: str, token: Any) -> dict[str, Any] | None:
        """Returns what was learned of one token, or None if it has no weights.

        "linear" is its weight. "vectors" is its vector, or an FFM's vectors by field name, scaled so that a pair's term
        is the dot product of two. "uses", where it is known, counts the rows that it was learned from.
        """
        return explanation.feature(self._engine, field, token)

    def reconfigure(
        self,
        *,
        optimizer: Optimizer | Keep = KEEP,
        negative_rate: float | Keep = KEEP,
        max_features: int | Keep | None = KEEP,
        min_count: int | Keep = KEEP,
    ) -> None:
        """Changes the settings that are given, and keeps what was learned.

        No score changes, unless a lower `max_features` evicts ids. A new `negative_rate` describes the rows to come.
        Another kind of `optimizer` starts with fresh state, so its first steps are large. Privacy and its budget cannot
        be changed. Any change but new rates or a higher cap copies the table, while scoring goes on and learning waits.
        """
        changes = dict(optimizer=optimizer, negative_rate=negative_rate, max_features=max_features, min_count=min_count)  # noqa: C408
        with self._gate.exclusive():
            self._replace_engine(reconfigured(self._engine, changes))

    @gated
    def add_field(self, name: str, kind: FieldKind = "categorical") -> None:
        """Adds a field. No score changes, except that with `buckets` rows that have the field now use it."""
        engine = self._engine
        engine.check_writable()
        check_new_field(engine.settings)
        field = named_field(name, kind)
        while not engine.replace_schema(schema := engine.schema, schema.plus([field])):
            pass

    @gated
    def remove_field(self, name: str) -> None:
        """Removes a field, and erases all that was learned about it. Buckets stay, as other fields share them."""
        engine = self._engine
        engine.check_writable()
        while not engine.replace_schema(schema := engine.schema, schema.without(schema.number_of(name))):
            pass
        with engine.between_steps():
            engine.table.erase_field(schema.number_of(name))

    @gated
    def forget(self, field: str, token: Any) -> bool:
        """Erases the weights of a token, or of its whole bucket. Returns False if it had none."""
        engine = self._engine
        engine.check_writable()
        return erasures.erase(engine, engine.schema.keys_of(field, token))

    def freeze(self, dtype: str = "float32") -> "Model":
        """Returns a copy that only scores, with its vectors in "float32", "float16", "int16" or "int8"."""
        dtype = checks.choice("dtype", dtype, layout.STORAGE_TYPES)
        with self._snapshot() as snapshot:
            return from_parts(
                ModelParts(
                    self._engine.settings, snapshot.schema, snapshot.frozen_table(dtype), plain_metadata(self.metadata)
                )
            )

    def save(self, path: files.PathArgument) -> None:
        """Writes the model as it is at this instant. The path holds the old file until the new one is whole."""
        with self._snapshot() as snapshot, files.replacing(path) as file:
            snapshot.write(file)

    def privacy_spent(self) -> tuple[float, float]:
        """Returns the epsilon and delta that a private model has spent so far."""
        if not isinstance(self._engine.settings.optimizer, Private):
            raise InputError("this model is not private, so there is no bound on what it shows: train it with DPAdam")
        spent: tuple[float, float] = self._engine.table.ledger.spent(self._engine.settings.optimizer)
        return spent

    @property
    def fields(self) -> dict[str, FieldKind]:
        """Each field's kind, by name."""
        return self._engine.schema.kinds()

    @property
    def dtype(self) -> str:
        """How the vectors are stored: as the model was made, or as it was frozen."""
        return layout.DTYPES[self._engine.table.storage]

    @dtype.setter
    def dtype(self, _: str) -> None:
        refuse_assignment("dtype")

    @property
    def n_features(self) -> int:
        """How many ids the model holds."""
        return self._engine.table.count

    def stats(self) -> dict[str, int]:
        """Counts the "rows" learned, "features", "fields", "evictions", "bytes" and "unknown_fields".

        The last counts the values that this process has ignored, and is not saved.
        """
        table = self._engine.table
        return {
            "rows": table.rows,
            "features": table.count,
            "fields": len(self._engine.schema.numbers),
            "unknown_fields": self._engine.unknown_count,
            "evictions": table.scalars["evictions"],
            "bytes": table.bytes,
        }

    def __reduce__(self) -> tuple[Any, ...]:
        file = io.BytesIO()
        with self._snapshot() as snapshot:
            snapshot.write(file)
        extras = {name: value for name, value in vars(self).items() if name != "metadata"}
        return _from_bytes, (file.getvalue(), type(self)), extras or None

    def __repr__(self) -> str:
        if not hasattr(self, "metadata"):
            return super().__repr__()
        table, settings = self._engine.table, self._engine.settings
        frozen = f", read-only {layout.DTYPES[table.storage]}" if table.read_only else ""
        learned = f"{table.ledger.steps:,} private steps" if settings.private else f"{table.rows:,} rows learned"
        return (
            f"<{type(self).__name__} k={settings.k}, {settings.task}, {len(self.fields):,} fields, "
            f"{table.count:,} features, {learned}{frozen}>"
        )


class FM(Model):
    """A factorization machine: one vector for each feature. `k` is 8 by default, and 0 gives a linear model."""

    _kind, _default_k = "fm", 8


class FFM(Model):
    """A field-aware factorization machine: a feature has one vector for each field. `k` is 4 by default."""

    _kind, _default_k = "ffm", 4


class DeepFM(Model):
    """An FM whose vectors, summed by field, also feed a ReLU network. By default `k` is 8 and `hidden` (64, 32)."""

    _kind, _default_k, _default_hidden = "deepfm", 8, (64, 32)


CLASSES: dict[str, type[Model]] = {kind._kind: kind for kind in (FM, FFM, DeepFM)}


def new_engine(parts: ModelParts) -> Engine:
    engine = Engine(parts.settings, parts.schema, parts.table)
    if parts.settings.private and not parts.table.read_only:
        engine.batcher = OnlineBatcher(parts.settings)
    return engine


def trainer_for(engine: Engine, threads: int) -> Trainer:
    return (PrivateTrainer if engine.settings.private else Trainer)(engine, threads)


def from_parts(parts: ModelParts, subclass: type[Model] | None = None) -> Model:
    kind = subclass or CLASSES[parts.settings.kind]
    model = kind.__new__(kind)
    model._open_parts(parts)
    return model


def _from_bytes(data: bytes, kind: type[Model] | None = None) -> Model:  # pickles name this function
    return from_parts(modelfile.read(io.BytesIO(data)), kind)
