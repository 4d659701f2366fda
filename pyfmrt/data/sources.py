"""Whatever callers pass as `rows`, `labels` and `weights`, behind one interface."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pyfmrt.data._columns import encode_sparse
from pyfmrt.data.blocks import Block, Labels, Source
from pyfmrt.data.dataset import Dataset, DatasetSource
from pyfmrt.data.tables import Frame, library_of
from pyfmrt.data.targets import checked_labels, checked_weights
from pyfmrt.errors import InputError, short_repr
from pyfmrt.rows._batch import Batch
from pyfmrt.schema import FieldKind, Schema

_BLOCK_ROWS = 4096


class InMemory:
    """Rows that are already Python objects or arrays."""

    lazy = False
    rows: int

    def kinds(self) -> Mapping[str, FieldKind]:
        return {}

    def take_column(self, name: str) -> Any:
        """The column's values. It is then no feature."""
        raise InputError(f"these rows have no named columns, so there is no column {short_repr(name)}")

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
        return batch

    def blocks(self, schema: Schema, labels: Labels) -> Iterator[Block]:
        for start in range(0, self.rows, _BLOCK_ROWS):
            stop = min(start + _BLOCK_ROWS, self.rows)
            yield Block(self.encode(schema, start, stop), progress=stop / self.rows)


def _detached(value: Any, depth: int = 2) -> Any:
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


class _Listed(InMemory):
    def __init__(self, rows: Iterable[Any]) -> None:
        self._rows = list(rows)
        self.rows = len(self._rows)

    def take_column(self, name: str) -> Any:
        values = []
        for number, row in enumerate(self._rows):
            if not isinstance(row, Mapping) or name not in row:
                raise InputError(f"row {number}: it has no {short_repr(name)}")
            self._rows[number] = features = dict(row)
            values.append(features.pop(name))
        return values

    def detach(self) -> None:
        self._rows = list(map(_detached, self._rows))

    def _append(self, schema: Schema, start: int, stop: int, batch: Batch) -> None:
        schema.codec.encode(self._rows[start:stop], batch)


class _Tabled(InMemory):
    def __init__(self, table: Any) -> None:
        self._frame = Frame(table)
        self._features = self._frame.names
        self.rows = self._frame.rows

    def take_column(self, name: str) -> Any:
        self._features = [feature for feature in self._features if feature != name]
        return self._frame.series(name)

    def detach(self) -> None:
        self._frame.detach()

    def _append(self, schema: Schema, start: int, stop: int, batch: Batch) -> None:
        self._frame.encode(schema, zip(self._features, self._features, strict=True), start, stop, batch)


class _Sparse(InMemory):
    def __init__(self, matrix: Any) -> None:
        if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
            raise InputError(f"a sparse matrix must be two-dimensional and real, not {matrix.shape} of {matrix.dtype}")
        matrix = matrix.tocsr()
        self._ends, self._ids = np.array(matrix.indptr, np.int64), np.array(matrix.indices, np.int64)
        self._values = np.array(matrix.data, np.float64)
        self.rows = matrix.shape[0]
        bounds = np.concatenate([[0], self._ends, [min(len(self._ids), len(self._values))]])
        if len(self._ends) != self.rows + 1 or (np.diff(bounds) < 0).any() or (self._ids < 0).any():
            raise InputError("the sparse matrix is malformed: its indptr or its indices are out of range")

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
    """A source, with labels or weights that were given beside it."""

    def __init__(self, source: Source, labels: Any, weights: Any, need: Labels) -> None:
        self._source, self.lazy, self.kinds = source, source.lazy, source.kinds
        self._given = {} if labels is None else {"labels": checked_labels(labels, need)}
        if weights is not None:
            self._given["weights"] = checked_weights(weights)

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
    rows: Any, labels: Any = None, weights: Any = None, need: Labels = Labels.UNUSED, learning: bool = False
) -> Source:
    source: Source
    if isinstance(rows, Dataset):
        label, weight = (name if isinstance(name, str) else None for name in (labels, weights))
        source = DatasetSource(rows, label, weight, learning)
        labels, weights = (None if isinstance(given, str) else given for given in (labels, weights))
    else:
        source = held = in_memory(rows)
        if labels is None and need != Labels.UNUSED:
            raise InputError("labels are needed: give an array, or the name of a column")
        labels, weights = (held.take_column(given) if isinstance(given, str) else given for given in (labels, weights))
    return source if labels is None and weights is None else _Labelled(source, labels, weights, need)
