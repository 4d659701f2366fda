"""FM, FFM and DeepFM as River estimators."""

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np

from pyfmrt.data.magnitudes import kind_of_numbers
from pyfmrt.engine._engine import checked_label, checked_weight
from pyfmrt.errors import InputError, short_repr
from pyfmrt.model import FFM, FM, DeepFM, Model
from pyfmrt.optimizers import Optimizer, Private
from pyfmrt.rows._batch import Batch
from pyfmrt.schema import FieldsArgument, named_field
from pyfmrt.scorer import engine_of
from pyfmrt.util.extras import missing

try:
    from river import base
except ImportError as error:
    raise ImportError(missing("river", __name__)) from error

__all__ = ["DeepFMClassifier", "DeepFMRegressor", "FFMClassifier", "FFMRegressor", "FMClassifier", "FMRegressor"]

_SAMPLE = 200  # values of a feature that settle its kind


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value) or (isinstance(value, Real) and value != value)


class _Estimator(base.Estimator):
    _kind: ClassVar[type[Model]]
    _task: ClassVar[str]
    _samples: Mapping[str, list[tuple[Any, float]]] = {}  # values and labels, of numbers whose kind is not settled

    def __init__(
        self,
        fields: FieldsArgument = None,
        *,
        k: int | None = None,
        hidden: Sequence[int] | None = None,
        optimizer: Optimizer | None = None,
        normalize: bool = False,
        max_features: int | None = None,
        min_count: int = 1,
        buckets: int | None = None,
        seed: int = 0,
    ) -> None:
        if isinstance(optimizer, Private):
            raise InputError(
                "a River estimator cannot be private: ensembles and clones learn a row more than once, "
                f"and fields are added as the rows bring them. Use pyfmrt.{self._kind.__name__}"
            )
        self.fields, self.k, self.hidden, self.optimizer, self.normalize = fields, k, hidden, optimizer, normalize
        self.max_features, self.min_count, self.buckets, self.seed = max_features, min_count, buckets, seed
        self.model = self._kind(
            fields,
            k=k,
            task=self._task,
            optimizer=optimizer,
            normalize=normalize,
            seed=seed,
            max_features=max_features,
            min_count=min_count,
            buckets=buckets,
            hidden=hidden,
            on_unknown_field="ignore",
        )

    @property
    def _raw_memory_usage(self) -> int:
        """River walks Python objects, and the weights are none."""
        return super()._raw_memory_usage + self.model.stats()["bytes"]

    def _named(self, x: Any) -> Mapping[str, Any]:
        """River's features may have any name, such as a column's number."""
        if not isinstance(x, Mapping):
            raise InputError(f"x must be a dict of features, not {short_repr(x)}")
        if x.keys() <= engine_of(self.model).schema.numbers.keys():
            return x
        row = {str(name): value for name, value in x.items()}
        if len(row) != len(x):
            raise InputError(f"two features have the same name as text, among {short_repr(list(x))}")
        return row

    def _add_fields(self, row: Mapping[str, Any], y: Any, w: float) -> None:
        """By name, so that the order of a dict's keys changes nothing, and only if the row will then be accepted."""
        schema = engine_of(self.model).schema
        added = [
            named_field(name, "numeric" if isinstance(row[name], Real | np.bool_) else "categorical")
            for name in sorted(row.keys() - schema.numbers.keys())
            if not _is_missing(row[name])
        ]
        if added:
            grown = schema.plus(added)
            grown.codec.encode([row], Batch())
            checked_label(y, self._task == "binary")
            if checked_weight(w):
                engine_of(self.model).replace_schema(schema, grown)
                self._samples = {**self._samples, **{str(name): [] for name, kind in added if kind == "numeric"}}

    def _settle_kinds(self, row: Mapping[str, Any], y: Any) -> None:
        """A field that turns out to hold ids or times starts again, as what it is."""
        engine, binary = engine_of(self.model), self._task == "binary"
        for name, sample in self._samples.items():
            if isinstance(value := row.get(name), Real | np.bool_) and not _is_missing(value):
                sample.append((value, checked_label(y, binary)))
            if len(sample) < _SAMPLE:
                continue
            self._samples = {other: kept for other, kept in self._samples.items() if other != name}
            values, labels = zip(*sample, strict=True)
            kind = kind_of_numbers(name, values, labels, binary, all(isinstance(value, Integral) for value in values))
            if kind != "numeric" and name in (schema := engine.schema).numbers:
                self.model.forget(name, 1)
                engine.replace_schema(schema, schema.with_kinds({name: named_field(name, kind).kind}))

    def learn_one(self, x: Any, y: Any, w: float = 1.0) -> None:
        """Learns one row, with the weight `w`. A feature that is new becomes a field."""
        row = self._named(x)
        if row is not x:
            self._add_fields(row, y, w)
        self.model.learn(row, y, w)
        if self._samples and w:
            self._settle_kinds(row, y)


class _Classifier(_Estimator, base.Classifier):
    _task = "binary"

    def predict_proba_one(self, x: Any, **_: Any) -> dict[Any, float]:
        """The probabilities of False and of True."""
        score = self.model.score(self._named(x))
        return {False: 1 - score, True: score}


class _Regressor(_Estimator, base.Regressor):
    _task = "regression"

    def predict_one(self, x: Any) -> float:
        """The row's value."""
        return self.model.score(self._named(x))


class FMClassifier(_Classifier):
    """An FM for the labels False and True, with the parameters of `Model`. `model` is the pyfmrt model.

    A feature that `fields` does not declare is numeric if its first value is a number, and otherwise categorical. It
    starts again if its first 200 values show ids, counts or times. Each name is a field, so do not one-hot encode.
    """

    _kind = FM


class FFMClassifier(_Classifier):
    """An FFM, used as `FMClassifier` is."""

    _kind = FFM


class DeepFMClassifier(_Classifier):
    """A DeepFM, used as `FFMClassifier` is."""

    _kind = DeepFM


class FMRegressor(_Regressor):
    """An FM for squared error."""

    _kind = FM


class FFMRegressor(_Regressor):
    """An FFM for squared error."""

    _kind = FFM


class DeepFMRegressor(_Regressor):
    """A DeepFM for squared error."""

    _kind = DeepFM
