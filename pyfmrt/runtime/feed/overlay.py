"""The rows that deltas have laid over a mapped snapshot.

Successive versions share one patch. A delta appends its rows to it, and a version sees only the rows up to its own, so
applying a delta costs what it holds. A full patch is compacted into one of twice the size that is needed.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyfmrt.runtime.feed.delta import Changes
from pyfmrt.storage.snapshot import chunks_of
from pyfmrt.table import layout
from pyfmrt.table._snapshot import extend_patch
from pyfmrt.table._table import Table
from pyfmrt.table.layout import Records, piece_rows

_MIN_ROWS = 256


class _Patch:
    def __init__(self, capacity: int, record: np.dtype[np.void]) -> None:
        self.used = 0
        self.keys, self.fields = np.empty(capacity, np.uint64), np.empty(capacity, np.uint16)
        self.erased, self.superseded = np.empty(capacity, bool), np.empty(capacity, np.uint32)
        self.weights: Records = layout.page_memory(capacity * record.itemsize).view(record)
        # Roomy, since every token is looked for here and most are not found.
        self.index = layout.page_memory(3 * capacity * layout.BUCKET.itemsize)

    def append(self, keys: NDArray[np.uint64], fields: NDArray[np.uint16], erased: bool) -> int:
        """Returns how many keys are new to it."""
        first = self.used
        self.used += len(keys)  # first, so that a child forked now sees that the patch has moved on
        rows = slice(first, self.used)
        self.keys[rows], self.fields[rows], self.erased[rows] = keys, fields, erased
        return extend_patch(self.keys[rows], self.fields[rows], erased, self.index, self.superseded, first)

    def copy_weights(self, source: Records, rows: NDArray[np.intp]) -> None:
        """For the keys that are appended next. A piece at a time, so that scoring threads get the GIL."""
        step, columns = piece_rows(self.weights.itemsize), source["vectors"].shape[1]
        for first in range(0, len(rows), step):
            piece = source[rows[first : first + step]]
            target = self.weights[self.used + first :][: len(piece)]
            for name in target.dtype.names or ():  # the source is narrower after `add_field`
                (target[name][:, :columns] if name == "vectors" else target[name])[:] = piece[name]


class Overlay(NamedTuple):
    """One model at one version."""

    table: Table
    ids: int = 0  # that the patch has changed, added or erased
    patch: _Patch | None = None
    rows: int = 0

    def _compacted(self, record: np.dtype[np.void], coming: int) -> _Patch:
        patch = _Patch(max(2 * (self.ids + coming), _MIN_ROWS), record)
        if (old := self.patch) is not None:
            latest = self.rows - 1 - np.unique(old.keys[: self.rows][::-1], return_index=True)[1]
            held, erased = latest[~old.erased[latest]], latest[old.erased[latest]]
            patch.copy_weights(old.weights, held)
            patch.append(old.keys[held], old.fields[held], False)
            patch.append(old.keys[erased], old.fields[erased], True)
        return patch

    def then(self, changes: Changes, base: Table, totals: dict[str, Any]) -> "Overlay":
        """The next version. This one stays as it is."""
        keys, fields, weights, erased = changes
        patch, coming = self.patch, len(keys) + len(erased)
        count = self.table.count + int((~self.table.holds(keys)).sum()) - int(self.table.holds(erased).sum())
        fits = patch is not None and patch.weights.dtype == weights.dtype and self.rows + coming <= len(patch.keys)
        if patch is None or not fits or patch.used != self.rows:
            patch = self._compacted(weights.dtype, coming)
        patch.copy_weights(weights, np.arange(len(keys)))
        added = patch.append(keys, fields, False) + patch.append(erased, np.zeros(len(erased), np.uint16), True)
        chunks, columns = chunks_of(layout.as_bytes(patch.weights), base.chunk_rows), weights["vectors"].shape[1]
        table = base.with_patch(patch.index, chunks, columns, patch.superseded, patch.used, count)
        table.totals = totals
        return Overlay(table, self.ids + added, patch, patch.used)
