"""A model at one instant, in the canonical form that files, frozen copies and exports are made from."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from pyfmrt.storage import modelfile
from pyfmrt.storage._reader import flat_table, index_buckets
from pyfmrt.storage.container import chunk_rows
from pyfmrt.storage.header import Header, plain_metadata
from pyfmrt.storage.modelfile import ModelParts
from pyfmrt.table import layout
from pyfmrt.table._snapshot import TableSnapshot, fill_index
from pyfmrt.table._table import Table
from pyfmrt.table.layout import Bytes, Records, piece_rows
from pyfmrt.util.caching import cached_property

SOLE = ""  # the role of a plain model, where a switch has "old" and "new"


def _flat_index(keys: NDArray[np.uint64], fields: NDArray[np.uint16], buckets: int) -> Bytes:
    index = layout.page_memory(buckets * layout.BUCKET.itemsize)
    fill_index(keys, fields, index)
    return index


class ModelSnapshot:
    """Features in rising order of key, all as wide as the schema, with nothing left of removed fields.

    So the bytes depend on what the model has learned, and not on how its memory came to be laid out.
    Learning may go on while a snapshot is open; until it is closed, each feature that changes is copied.
    """

    summary = None  # a switch's snapshot has one

    def __init__(self, parts: ModelParts, scoring_only: bool = False) -> None:
        self.settings, self.schema, table, self.metadata = parts
        if scoring_only:  # as for a feed, whose next version may be a delta
            table.track_changes()
        self._snapshot = TableSnapshot(table)
        self._since: tuple[int, ...] | None = None
        self.totals, self.position = self._snapshot.totals, self._snapshot.position
        if network := self.totals.get("network"):
            self.totals["network"] = network.without(self.schema.removed())
        self.sightings = None if table.sightings is None or scoring_only else table.sightings.copy()
        self.dtype = layout.DTYPES[table.storage]
        self.has_state = not table.read_only
        self.columns = self.settings.columns(self.schema)
        self._removed_columns = self.schema.removed() if self.settings.field_aware else []

    def close(self) -> None:
        self._snapshot.close()

    def __enter__(self) -> "ModelSnapshot":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _features(self) -> tuple[NDArray[np.uint64], NDArray[np.uint16], NDArray[np.uint32]]:
        keys, fields, slots = self._snapshot.features(self._since)
        live = np.zeros(layout.NO_FIELD + 1, bool)
        live[[*self.schema.numbers.values(), layout.NO_FIELD]] = True
        order = np.argsort(keys)
        order = order[live[fields[order]]]
        return keys[order], fields[order], slots[order]

    @property
    def keys(self) -> NDArray[np.uint64]:
        return self._features[0]

    @property
    def fields(self) -> NDArray[np.uint16]:
        return self._features[1]

    def changed_since(self, position: tuple[int, ...]) -> "ModelSnapshot":
        """A view of the features that changed since an earlier snapshot of a table that tracks its changes."""
        view = copy.copy(self)
        vars(view).pop("_features", None)
        view._since = position
        return view

    def erased_since(self, position: tuple[int, ...]) -> NDArray[np.uint64] | None:
        """None if too many keys have come and gone, or the position is another table's."""
        return self._snapshot.erased_since(position)

    def weight_record(self, dtype: str) -> np.dtype[np.void]:
        return layout.weight_record(self.columns, self.settings.padded_k, dtype)

    def state_record(self) -> np.dtype[np.void]:
        return layout.state_record(self.columns, self.settings.padded_k, self.settings.update_rule)

    def pieces(self) -> Iterator[slice]:
        step = piece_rows(self.weight_record("float32").itemsize)
        return (slice(start, start + step) for start in range(0, len(self.keys), step))

    def weights(self, piece: slice | NDArray[np.intp], dtype: str = "float32") -> Records:
        rows = self._snapshot.rows(self._features[2][piece], self.columns, False)
        weights = rows.view(self.weight_record(self.dtype))[:, 0]
        weights["vectors"][:, self._removed_columns] = 0
        return layout.stored_as(weights, dtype, self._tiers(piece) if dtype == "int8" != self.dtype else None)

    def _tiers(self, piece: slice | NDArray[np.intp]) -> Bytes:
        """All 0 where the uses are not known, or are private."""
        slots = self._features[2][piece]
        if self.dtype == "int8":
            return layout.tiers_of(self.weights(piece, "int8"))
        if not self.has_state or self.settings.private:
            return np.zeros(len(slots), np.uint8)
        return layout.tiers_for(self._snapshot.uses(slots))

    def _frequent_first(self) -> NDArray[np.intp]:
        return layout.frequent_first(np.concatenate([np.empty(0, np.uint8), *map(self._tiers, self.pieces())]))

    def state(self, piece: slice) -> Records:
        state = self._snapshot.rows(self._features[2][piece], self.columns, True).view(self.state_record())[:, 0]
        for name in (rule := self.settings.update_rule).per_weight:
            state[name][:, self._removed_columns] = not rule.has_moments
        return state

    def _index(self, order: slice | NDArray[np.intp]) -> Bytes:
        return _flat_index(self.keys[order], self.fields[order], index_buckets(len(self.keys)))

    @property
    def scoring(self) -> Mapping[str, "ModelSnapshot"]:
        return {SOLE: self}

    def header(self, dtype: str | None = None) -> Header:
        """With a `dtype`, that of the snapshot frozen to it."""
        has_state, metadata = self.has_state and dtype is None, plain_metadata(self.metadata)
        count = len(self.keys) if self._since is None else self._snapshot.count
        return Header(self.settings, self.schema, self.totals, dtype or self.dtype, has_state, count, metadata)

    def arrays(self, header: Header) -> dict[str, Iterable[Bytes]]:
        """The bytes of each array of a file, made as they are asked for."""
        order = self._frequent_first() if header.dtype == "int8" and self._since is None else None
        pieces = (piece if order is None else order[piece] for piece in self.pieces())
        return {
            "index": (self._index(slice(None) if order is None else order) for _ in range(1)),
            "weights": (layout.as_bytes(self.weights(piece, header.dtype)) for piece in pieces),
            "state": (layout.as_bytes(self.state(piece)) for piece in self.pieces()),
            "sightings": (counters.view(np.uint8) for counters in [self.sightings] if counters is not None),
        }

    def write(self, file: BinaryIO, dtype: str | None = None, **extra: Any) -> None:
        """With a `dtype`, writes what freezing and then saving would, without the copy. `extra` joins the header."""
        header = self.header(dtype)
        modelfile.write_arrays(file, header, self.arrays(header), **extra)

    def live_table(self) -> Table:
        """A table of its own that can learn, with fresh optimiser state if this snapshot has none."""
        table = self.settings.new_table()
        for piece in self.pieces():
            state = layout.as_bytes(self.state(piece)) if self.has_state else None
            weights = layout.as_bytes(self.weights(piece, self.settings.dtype))
            table.adopt(self.keys[piece], self.fields[piece], self.columns, weights, state)
        if table.sightings is not None and self.sightings is not None:
            table.sightings[:] = self.sightings
        table.totals = self.totals
        return table

    def frozen_table(self, dtype: str) -> Table:
        row_bytes, order = self.weight_record(dtype).itemsize, self._frequent_first()
        rows = layout.page_memory(len(self.keys) * row_bytes).reshape(-1, row_bytes)
        for piece in self.pieces():
            rows[piece] = layout.as_bytes(self.weights(order[piece], dtype))
        storage, step, index = layout.STORAGE_TYPES[dtype].number, chunk_rows(row_bytes), self._index(order)
        table = flat_table(self.settings.padded_k, self.columns, storage, index, rows.reshape(-1), len(rows), step)
        table.totals = self.totals
        return table
