"""Whatever callers pass as `rows`, `labels` and `weights`, behind one interface."""

import functools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pyfmrt import limits
from pyfmrt.data import inference
from pyfmrt.data._columns import encode_sparse
from pyfmrt.data.blocks import Block, Labels, Source, forget_unknown
from pyfmrt.data.columns import Roles, check_covers, starts_of
from pyfmrt.data.dataset import Dataset, DatasetSource
from pyfmrt.data.nesting import Columns, look_like_records, value_at
from pyfmrt.data.options import Options
from pyfmrt.data.parsed import ParsedOnce
from pyfmrt.data.tables import Frame, library_of
from pyfmrt.data.targets import checked_labels, checked_weights
from pyfmrt.errors import InputError, short_repr
from pyfmrt.rows._batch import Batch
from pyfmrt.schema import FieldKind, FieldsArgument, Schema, parse_fields

_BLOCK_ROWS = 4096


def _inferred(sample: Mapping[str, Sequence[Any]], schema: Schema) -> dict[str, FieldKind]:
    kinds = inference.kinds_of(sample, schema.kinds())
    for doubt in inference.doubts(sample, kinds, schema.numbers).values():
        warnings.warn(doubt, stacklevel=1)
    return kinds


class InMemory:
    """Rows that are already Python objects or arrays."""

    lazy = learning = False
    infers = True
    rows: int
    left_out: frozenset[str] = frozenset()  # columns that a model without such a field need not hear of

    def values(self, name: str) -> Any:
        """A column's values."""
        raise InputError(f"these rows have no named columns, so there is no column {short_repr(name)}")

    def take_column(self, name: str) -> Any:
        """The column's values. It is then no feature."""
        return self.values(name)

    def check_order(self, name: str, values: Any) -> None:
        """Raises if an array that was given beside the rows is known to be in another order."""

    def sample(self, schema: Schema) -> Mapping[str, Sequence[Any]]:
        """The first values of each feature column, under its field's name."""
        return {}

    def adapt(self, schema: Schema) -> Schema:
        if schema.private or not self.infers or not schema.grows:
            return schema
        sample = self.sample(schema)
        kinds = _inferred(sample, schema)
        self.left_out |= sample.keys() - kinds.keys()
        return inference.adapted(schema, kinds, {})

    def detach(self) -> None:
        """Copies what the caller might change later."""
        raise NotImplementedError

    def _append(self, schema: Schema, start: int, stop: int, batch: Batch) -> None:
        raise NotImplementedError

    def encode(self, schema: Schema, start: int, stop: int, marks_absent: bool = False) -> Batch:
        batch = Batch(marks_absent)
        try:
            self._append(schema, start, stop, batch)
        except InputError as error:
            raise InputError(f"row {start + batch.rows}: {error}") from None
        forget_unknown(batch, self.left_out)
        return batch

    def blocks(self, schema: Schema, labels: Labels) -> Iterator[Block]:
        for start in range(0, self.rows, _BLOCK_ROWS):
            stop = min(start + _BLOCK_ROWS, self.rows)
            yield Block(self.encode(schema, start, stop), progress=stop / self.rows)


def _is_record(schema: Schema, taken: Iterable[str], name: str, objects: Sequence[Any] | None) -> bool:
    if name in schema.numbers:
        return False
    if objects is None or name in schema.codec.records or any(name in starts_of(column) for column in taken):
        return True
    return schema.grows and not schema.private and look_like_records(objects)


def _detached(value: Any, depth: int = limits.MAX_NESTING) -> Any:
    """A copy of a row's containers. Whatever else it holds is a scalar, or is ignored or refused."""
    if isinstance(value, str | bytes) or depth == 0:
        return value
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, np.ndarray | np.void):
        return value.copy()
    if isinstance(value, Mapping):
        return {name: _detached(item, depth - 1) for name, item in value.items()}
    if isinstance(value, set):
        return frozenset(value)
    return [_detached(item, depth - 1) for item in value] if isinstance(value, Sequence) else value


def _without(row: Mapping[str, Any], name: str) -> dict[str, Any]:
    start, _, rest = name.partition(".")
    return (
        {key: value for key, value in row.items() if key != name}
        if name in row
        else {**row, start: _without(row[start], rest)}
    )


class _Listed(InMemory):
    def __init__(self, rows: Iterable[Any]) -> None:
        self._rows = list(rows)
        self.rows = len(self._rows)

    def values(self, name: str) -> Any:
        values = [value_at(row, name) for row in self._rows]
        if self.rows and all(value is None for value in values):
            raise InputError(f"no row has {short_repr(name)}")
        return values

    def take_column(self, name: str) -> Any:
        values = []
        for number, row in enumerate(self._rows):
            if (value := value_at(row, name)) is None:
                raise InputError(f"row {number}: it has no {short_repr(name)}")
            self._rows[number] = _without(row, name)
            values.append(value)
        return values

    def sample(self, schema: Schema) -> Mapping[str, Sequence[Any]]:
        is_named = bool(self._rows) and isinstance(self._rows[0], Mapping)
        first = self._rows[: inference.sample_rows(len(self._rows[0]))] if is_named else []
        records = [row for row in first if isinstance(row, Mapping) and all(isinstance(key, str) for key in row)]
        (columns := Columns(functools.partial(_is_record, schema, ()))).add(records)
        return columns.split(records)

    def detach(self) -> None:
        self._rows = list(map(_detached, self._rows))

    def _append(self, schema: Schema, start: int, stop: int, batch: Batch) -> None:
        schema.codec.encode(self._rows[start:stop], batch)


class _Tabled(InMemory):
    def __init__(self, table: Any) -> None:
        self._frame = Frame(table)
        self._taken: list[str] = []
        self._matches: tuple[Schema, dict[str, str]] | None = None
        self._is_checked = False
        self.rows = self._frame.rows

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_matches": None}

    def _find(self, name: str) -> None:
        if name not in self._frame:
            self._frame.flatten(lambda start, _: start in starts_of(name))

    def values(self, name: str) -> Any:
        self._find(name)
        return self._frame.values(name)

    def take_column(self, name: str) -> Any:
        self._find(name)
        self._taken.append(name)
        return self._frame.series(name)

    def check_order(self, name: str, values: Any) -> None:
        ours, theirs = self._frame.index, values.index if hasattr(values, "iloc") else None
        if ours is None or theirs is None or len(ours) != len(theirs) or ours.equals(theirs):
            return
        if ours.isin(theirs).all() and theirs.isin(ours).all():
            raise InputError(
                f"the {name} have the table's index in another order: give {name}.loc[table.index] to pair them "
                f"by index, or {name}.to_numpy() to pair them by position"
            )

    def _matched(self, schema: Schema) -> dict[str, str]:
        """Each feature column's field."""
        matches = self._matches
        if matches is None or matches[0] is not schema:
            names = self._frame.flatten(functools.partial(_is_record, schema, self._taken))
            features = [name for name in names if name not in self._taken]
            matches = self._matches = schema, Roles(features, Options(), "the table", finds_label=False).match(schema)
        return matches[1]

    def sample(self, schema: Schema) -> Mapping[str, Sequence[Any]]:
        matched = self._matched(schema)
        head = self._frame.head(rows := inference.sample_rows(len(matched)))
        return {
            name: [] if name in schema.numbers else (head if column in head else self._frame).values(column)[:rows]
            for column, name in matched.items()
        }

    def detach(self) -> None:
        self._frame.detach()

    def _append(self, schema: Schema, start: int, stop: int, batch: Batch) -> None:
        self._frame.encode(schema, self._matched(schema).items(), start, stop, batch)

    def blocks(self, schema: Schema, labels: Labels) -> Iterator[Block]:
        if self.rows and not self._is_checked:
            matched, self._is_checked = self._matched(schema), True
            check_covers("the table", list(matched), matched.values(), schema, self.learning)
        return super().blocks(schema, labels)


def table_kinds(table: Any, declared: FieldsArgument = None, private: bool = False) -> dict[str, FieldKind]:
    """The fields for a pandas, Polars or Arrow table, as `Dataset.fields` gives them for a file.

    A `declared` kind stands. With `private`, nothing is inferred from the rows, so the rest are categorical.
    """
    schema, source = Schema(parse_fields(declared), grows=True, private=private), _Tabled(table)
    if private:
        return {name: schema.kinds().get(name, "categorical") for name in source._matched(schema).values()}
    return _inferred(source.sample(schema), schema)


class _Sparse(InMemory):
    def __init__(self, matrix: Any) -> None:
        if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
            raise InputError(f"a sparse matrix must be two-dimensional and real, not {matrix.shape} of {matrix.dtype}")
        matrix = matrix.tocsr()
        self.rows = matrix.shape[0]
        bounds = np.concatenate([[0], matrix.indptr, [min(len(matrix.indices), len(matrix.data))]])
        if len(matrix.indptr) != self.rows + 1 or (np.diff(bounds) < 0).any() or (matrix.indices < 0).any():
            raise InputError("the sparse matrix is malformed: its indptr or its indices are out of range")
        if not matrix.has_canonical_format:  # a cell that is stored twice holds the sum
            matrix = matrix.astype(bool if matrix.dtype == bool else np.float64, copy=True)
            matrix.sum_duplicates()
        self._ends, self._ids = np.array(matrix.indptr, np.int64), np.array(matrix.indices, np.int64)
        self._values = np.array(matrix.data, np.float64)

    def detach(self) -> None:
        """The arrays are copies already."""

    def _append(self, schema: Schema, start: int, stop: int, batch: Batch) -> None:
        encode_sparse(schema.codec, self._ends[start : stop + 1], self._ids, self._values, batch)


def in_memory(rows: Any) -> InMemory:
    if isinstance(rows, Dataset):
        return _Listed(row for row, _ in rows)
    if library_of(rows):
        return _Tabled(rows)
    if hasattr(rows, "tocsr"):
        return _Sparse(rows)
    if isinstance(rows, str | bytes | Mapping) or not isinstance(rows, Iterable) or getattr(rows, "ndim", 1) == 0:
        raise InputError(
            f"rows must be a list of rows, a table, a sparse matrix or what pyfmrt.read gives, not {short_repr(rows)}"
        )
    return _Listed(rows)


class _Labelled:
    """A source, with labels, weights or groups that were given beside it."""

    def __init__(self, source: Source, labels: Any, weights: Any, groups: Any, need: Labels) -> None:
        self._source, self.lazy, self.adapt = source, source.lazy, source.adapt
        self._given: dict[str, Any] = {} if labels is None else {"labels": checked_labels(labels, need)}
        if weights is not None:
            self._given["weights"] = checked_weights(weights)
        if groups is not None:
            if isinstance(groups, bytes | Mapping | set) or not isinstance(groups, Iterable):
                raise InputError(f"by must be an array or a column's name, not {short_repr(groups)}")
            self._given["groups"] = next(
                (getattr(groups, way)() for way in ("to_pylist", "tolist") if hasattr(groups, way)), None
            ) or list(groups)

    def blocks(self, schema: Schema, labels: Labels) -> Iterator[Block]:
        rows = 0
        for block in self._source.blocks(schema, Labels.UNUSED if "labels" in self._given else labels):
            if block.skipped:
                raise InputError(f"a row was skipped, so the arrays no longer line up: {block.skipped[0].reason}")
            start, rows = rows, rows + block.batch.rows
            if all(rows <= len(array) for array in self._given.values()):
                part: dict[str, Any] = {name: array[start:rows] for name, array in self._given.items()}
                yield block._replace(**part)
        for name, array in self._given.items():
            if len(array) != rows:
                raise InputError(f"there are {rows:,} rows but {len(array):,} {name}")


def open_source(
    rows: Any,
    labels: Any = None,
    weights: Any = None,
    need: Labels = Labels.UNUSED,
    learning: bool = False,
    by: Any = None,
    in_order: bool = True,
) -> Source:
    """Each of `labels`, `weights` and `by` is an array or a column's name. `in_order` is false for `fit`."""
    source: Source
    if isinstance(rows, ParsedOnce):  # it has its labels and weights
        return rows
    if isinstance(rows, Dataset):
        label, weight, group = (name if isinstance(name, str) else None for name in (labels, weights, by))
        source = DatasetSource(rows, label, weight, group, learning)
        labels, weights, by = (None if isinstance(given, str) else given for given in (labels, weights, by))
    else:
        source = held = in_memory(rows)
        held.learning = learning
        if isinstance(held, _Listed):  # in order, rows add their fields one by one, as they do in `learn`
            held.infers = not in_order
        if labels is None and need != Labels.UNUSED:
            raise InputError("labels are needed: give an array, or the name of a column")
        for name, given in (("labels", labels), ("weights", weights), ("groups", by)):
            held.check_order(name, given)
        if isinstance(by, str):
            held.left_out, by = frozenset([by]), held.values(by)
        labels, weights = (held.take_column(given) if isinstance(given, str) else given for given in (labels, weights))
    return source if labels is None and weights is None and by is None else _Labelled(source, labels, weights, by, need)
