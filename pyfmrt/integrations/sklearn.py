"""FM, FFM and DeepFM as scikit-learn estimators."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from numbers import Integral
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import NDArray

from pyfmrt import limits
from pyfmrt.data.blocks import Floats
from pyfmrt.data.inference import sample_rows
from pyfmrt.data.magnitudes import kind_of_numbers
from pyfmrt.data.sources import open_source, table_kinds
from pyfmrt.data.tables import Frame, library_of
from pyfmrt.data.targets import checked_weights
from pyfmrt.errors import InputError, short_repr
from pyfmrt.model import FFM, FM, DeepFM, Model
from pyfmrt.optimizers import Optimizer, Private
from pyfmrt.passes.scoring import scored_blocks
from pyfmrt.schema import FieldKind
from pyfmrt.scorer import describe, engine_of
from pyfmrt.util import checks
from pyfmrt.util.extras import missing
from pyfmrt.util.parallel import checked_threads

try:
    from scipy.sparse import csr_array
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import check_random_state
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data
except ImportError as error:
    raise ImportError(missing("sklearn", __name__)) from error

__all__ = ["DeepFMClassifier", "DeepFMRegressor", "FFMClassifier", "FFMRegressor", "FMClassifier", "FMRegressor"]

_Self = TypeVar("_Self", bound="_Estimator")
_MATRIX: dict[str, Any] = {"accept_sparse": "csr", "ensure_all_finite": "allow-nan"}
_HELD_OUT = 10  # one row in so many
_FEWEST_HELD_OUT, _EPOCHS_OF_FEW_ROWS = 30, 3


class _MatrixRow(Sequence[Any]):
    """A row of a CSR matrix as (field, id, value). Made when read: tuples take ten times the matrix's memory."""

    __slots__ = ("_cells", "_fields", "_matrix")

    def __init__(self, matrix: Any, fields: NDArray[np.intp], cells: slice) -> None:
        self._matrix, self._fields, self._cells = matrix, fields, cells

    def __len__(self) -> int:
        return int(self._cells.stop - self._cells.start)

    def __getitem__(self, place: Any) -> Any:
        return list(self)[place]

    def __iter__(self) -> Iterator[tuple[int, int, float]]:
        ids = self._matrix.indices[self._cells]
        return zip(self._fields[ids].tolist(), ids.tolist(), self._matrix.data[self._cells].tolist(), strict=True)


def _is_bare_matrix(table: Any) -> bool:
    """scikit-learn takes a pandas frame of numbers, with no text for a column's name, to be the array that it wraps."""
    return library_of(table) == "pandas" and all(
        not isinstance(name, str) and dtype.kind in "biuf" for name, dtype in table.dtypes.items()
    )


def _taken(rows: Any, places: NDArray[np.intp]) -> Any:
    if isinstance(rows, list):
        return [rows[place] for place in places]
    return rows.take(places) if hasattr(rows, "take") else rows[places]


def _table_kinds(table: Any, declared: Any, labels: Any, binary: bool) -> dict[str, FieldKind]:
    frame = Frame(table)
    if not isinstance(declared, Mapping | None):
        raise InputError(f"for a data frame, fields maps names of columns to kinds, and is not {short_repr(declared)}")
    if not frame.names:
        raise InputError("the data frame has no columns")
    given = {str(name): kind for name, kind in (declared or {}).items()}
    for name in given:
        frame.series(name)  # which refuses a name that is no column
    kinds = dict.fromkeys(frame.names, "categorical") | table_kinds(table, given)
    rows = sample_rows(len(frame.names))
    for name in frame.names:
        column = frame.column(name)
        if name not in given and column.values.dtype.kind == "f" and column.codes is None and column.list_ends is None:
            has_gaps = bool(np.isnan(column.values).any())  # which make pandas turn integers into floats
            kinds[name] = kind_of_numbers(name, column.values[:rows].tolist(), labels[:rows], binary, has_gaps)
    return kinds


def _column_fields(declared: Any, columns: int) -> NDArray[np.intp]:
    """The number of each column's field."""
    if declared is None:
        return np.arange(columns)
    names = list(declared) if isinstance(declared, Iterable) and not isinstance(declared, str | Mapping | Set) else []
    if len(names) != columns or not all(isinstance(name, str | Integral) for name in names):
        raise InputError(
            f"for a matrix, fields has a name or a number for each of its {columns:,} columns, "
            f"not {short_repr(declared)}"
        )
    return np.unique(names, return_inverse=True)[1]


class _Estimator(BaseEstimator):  # type: ignore[misc]
    _kind: ClassVar[type[Model]]
    _task: ClassVar[str]
    model_: Model
    _column_fields: NDArray[np.intp] | None  # None if it was fitted on a data frame

    def __init__(
        self,
        fields: Any = None,
        *,
        k: int | None = None,
        hidden: Sequence[int] | None = None,
        epochs: int | None = None,
        optimizer: Optimizer | None = None,
        normalize: bool = False,
        max_features: int | None = None,
        min_count: int = 1,
        buckets: int | None = None,
        threads: int = 1,
        random_state: Any = 0,
    ) -> None:
        self.fields, self.k, self.epochs, self.optimizer, self.normalize = fields, k, epochs, optimizer, normalize
        self.hidden, self.max_features, self.min_count, self.buckets = hidden, max_features, min_count, buckets
        self.threads, self.random_state = threads, random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags

    def _start(self, X: Any, labels: Any, weights: Any) -> Any:
        """Makes `model_` for these columns, and returns the rows."""
        if isinstance(self.optimizer, Private):
            raise InputError(
                "a scikit-learn estimator cannot be private: each clone and refit would spend the budget again, "
                f"and the classes and the columns' kinds are read from the rows. Use pyfmrt.{self._kind.__name__}"
            )
        is_table = library_of(X) is not None and (isinstance(self.fields, Mapping) or not _is_bare_matrix(X))
        X = validate_data(self, X, skip_check_array=is_table, **_MATRIX)
        for name, given in {"labels": labels, "weights": labels if weights is None else weights}.items():
            if len(given) != X.shape[0]:
                raise InputError(f"there are {X.shape[0]:,} rows but {len(given):,} {name}")
        self._column_fields = None if is_table else _column_fields(self.fields, X.shape[1])
        if self._column_fields is None:
            fields = _table_kinds(X, self.fields, labels, self._task == "binary")
        else:
            count = self._column_fields.max() + 1 if self._kind is not FM else 1
            if count > limits.MAX_WEIGHTED_FIELDS:
                raise InputError(
                    f"this model can have {limits.MAX_WEIGHTED_FIELDS:,} fields: group the columns with fields"
                )
            fields = {str(number): "id" for number in range(count)}
        seed = self.random_state
        self.model_ = self._kind(
            fields,
            k=self.k,
            task=self._task,
            optimizer=self.optimizer,
            normalize=self.normalize,
            seed=int(seed if isinstance(seed, Integral) else check_random_state(seed).randint(2**31)),
            max_features=self.max_features,
            min_count=self.min_count,
            buckets=self.buckets,
            hidden=self.hidden,
        )
        return X if is_table else self._numbered(X)

    def _numbered(self, matrix: Any) -> Any:
        assert self._column_fields is not None
        matrix = csr_array(matrix, dtype=np.float64)
        if not matrix.has_canonical_format:  # a cell that is stored twice means the sum, and is no pair
            matrix = matrix.copy()
            matrix.sum_duplicates()
        if not (describe(self.model_).settings.field_aware or self._kind is DeepFM):
            return matrix
        return [
            _MatrixRow(matrix, self._column_fields, slice(*ends)) for ends in itertools.pairwise(matrix.indptr.tolist())
        ]

    def _rows(self, X: Any) -> Any:
        check_is_fitted(self)
        if self._column_fields is not None:
            return self._numbered(validate_data(self, X, reset=False, **_MATRIX))
        if library_of(X) is not None:
            return validate_data(self, X, reset=False, skip_check_array=True)
        cells = validate_data(self, X, reset=False, dtype=object, ensure_all_finite=False)
        names = list(self.model_.fields)
        return [dict(zip(names, row, strict=False)) for row in cells.tolist()]

    def _labels(self, y: Any, classes: Any, first: bool) -> Any:
        raise NotImplementedError

    def _fit_model(self, rows: Any, labels: Any, weights: Any) -> None:
        """Without `epochs`, a copy stops early on held-out rows, and then all the rows are learned for that long."""
        epochs = self.epochs
        if epochs is None:
            epochs = self._best_epochs(rows, labels, np.ones(len(labels)) if weights is None else weights)
        self.n_iter_ = checks.whole_number("epochs", epochs, 1, 10**9)
        self.model_.fit(rows, labels, weights, epochs=self.n_iter_, threads=self.threads)

    def _best_epochs(self, rows: Any, labels: Any, weights: Floats) -> int:
        order = np.random.default_rng(describe(self.model_).settings.seed).permutation(np.flatnonzero(weights))
        order = order[np.argsort(labels[order], kind="stable")]  # so that the held-out rows have their share of clicks
        is_held = np.arange(len(order)) % _HELD_OUT == _HELD_OUT // 2
        if is_held.sum() < _FEWEST_HELD_OUT:
            return _EPOCHS_OF_FEW_ROWS
        train, valid = (
            (_taken(rows, places), labels[places], weights[places])
            for places in (np.sort(order[~is_held]), np.sort(order[is_held]))
        )
        history = copy.deepcopy(self.model_).fit(*train, valid=valid, threads=self.threads)
        return next(int(epoch["epoch"]) for epoch in history if epoch["kept"])

    def _learn(self: _Self, X: Any, y: Any, weights: Any, classes: Any, whole: bool) -> _Self:
        """On a draft, so that a refused call leaves the estimator as it was."""
        if y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        draft, first = copy.copy(self), whole or not hasattr(self, "model_")
        labels = draft._labels(check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=None), classes, first)
        if weights is not None:
            weights = checked_weights(np.full(len(labels), weights) if np.isscalar(weights) else np.asarray(weights))
        rows = draft._start(X, labels, weights) if first else draft._rows(X)
        if whole:
            if weights is not None and not weights.any():
                raise InputError("every sample weight is zero, so there is nothing to learn")
            draft._fit_model(rows, labels, weights)
        else:
            draft.model_.learn_many(rows, labels, weights, self.threads)
        self.__dict__ = draft.__dict__
        return self

    def fit(self: _Self, X: Any, y: Any, sample_weight: Any = None) -> _Self:
        """Trains a new model."""
        return self._learn(X, y, sample_weight, None, whole=True)

    def _scores(self, X: Any, raw: bool = False) -> Floats:
        source = open_source(self._rows(X))
        blocks = scored_blocks(engine_of(self.model_), source, checked_threads(self.threads), raw=raw)
        return np.concatenate([np.empty(0), *(scores for _, scores in blocks)])


class _Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    _task = "binary"
    classes_: NDArray[Any]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def _labels(self, y: Any, classes: Any, first: bool) -> Any:
        check_classification_targets(y)
        if first:
            self.classes_ = np.unique(y if classes is None else classes)
            if (count := len(self.classes_)) != 2:
                found = "one class" if count == 1 else f"{count:,} classes: use OneVsRestClassifier"
                raise InputError(f"Only binary classification is supported. This target has {found}")
        elif classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise InputError(f"classes is {short_repr(classes)}, but was {short_repr(self.classes_.tolist())} at first")
        if len(strays := y[~np.isin(y, self.classes_)]):
            raise InputError(
                f"the label {short_repr(strays.tolist()[0])} is not one of {short_repr(self.classes_.tolist())}"
            )
        return y == self.classes_[1]

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> "_Classifier":
        """Learns the rows once, in order. The first call needs `classes`, unless `y` has both."""
        return self._learn(X, y, sample_weight, classes, whole=False)

    def decision_function(self, X: Any) -> Floats:
        """The logit of `classes_[1]`."""
        return self._scores(X, raw=True)

    def predict_proba(self, X: Any) -> Floats:
        """A column for each of `classes_`."""
        scores = self._scores(X)
        return np.column_stack([1 - scores, scores])

    def predict(self, X: Any) -> NDArray[Any]:
        """The likelier class."""
        positive = self.decision_function(X) > 0
        return np.asarray(self.classes_[positive.astype(np.intp)])


class _Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    _task = "regression"

    def _labels(self, y: Any, classes: Any, first: bool) -> Any:
        return y

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> "_Regressor":
        """Learns the rows once, in order."""
        return self._learn(X, y, sample_weight, None, whole=False)

    def predict(self, X: Any) -> Floats:
        """The value for each row."""
        return self._scores(X)


class FMClassifier(_Classifier):
    """An FM for two classes. Once fitted, `model_` is the pyfmrt model.

    A table's columns get the kinds that their values show, unless `fields` maps a name to another kind. In a matrix,
    each column is a number that multiplies one feature. Without `epochs`, a copy stops early on a tenth of the rows,
    and all rows are then learned for that many epochs, `n_iter_`. `random_state` is the `seed`, and the other
    parameters are those of `Model` and `fit`.

    The estimators pass scikit-learn's checks, except that a weight of 2 is one step and a repeated row is two.
    """

    _kind = FM


class FFMClassifier(_Classifier):
    """An FFM. For a matrix, `fields` gives each column's field, and by default each has its own."""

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
