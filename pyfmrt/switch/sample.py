"""The rows of a switch's window as arrays, and what a model makes of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyfmrt.data.blocks import Floats
from pyfmrt.passes._batches import batch_of
from pyfmrt.rows._batch import Batch
from pyfmrt.storage.modelfile import ModelParts
from pyfmrt.switch._arrays import rows_by_key
from pyfmrt.switch._stage import Stage
from pyfmrt.switch._window import Window
from pyfmrt.switch.ridge import Design
from pyfmrt.switch.spaces import Numbers
from pyfmrt.table import layout
from pyfmrt.table.layout import Records
from pyfmrt.util.caching import cached_property

_RAW_ID = 1  # as in _types.pxd


class Stored(NamedTuple):
    """Features' rows in a model. Those that it does not hold have zeros and a fresh state."""

    weights: Records
    state: Records
    held: NDArray[np.bool_]


def stored(model: ModelParts, keys: NDArray[np.uint64]) -> Stored:
    settings = model.settings
    columns = settings.columns(model.schema)
    weights, state, held = rows_by_key(model.table, np.ascontiguousarray(keys), columns)
    record = layout.weight_record(columns, settings.padded_k, settings.dtype)
    rows = layout.stored_as(weights.view(record)[:, 0], "float32")
    if settings.field_aware:  # as in a file, so that a switch that was saved and loaded decides alike
        rows["vectors"][:, model.schema.removed()] = 0
    return Stored(rows, state.view(layout.state_record(columns, settings.padded_k, settings.update_rule))[:, 0], held)


def flattened(weights: Records) -> Floats:
    """A row of numbers for each feature: its vectors, and last its linear weight."""
    count, columns, k = weights["vectors"].shape
    return np.column_stack([weights["vectors"].reshape(count, columns * k), weights["linear"]]).astype(float)


@dataclass(frozen=True)
class Sample:
    entries: Records
    rows: NDArray[np.int64]  # of each entry
    height: int

    @classmethod
    def of(cls, window: Window) -> "Sample":
        entries, lengths = window.contents()
        return cls(entries, np.repeat(np.arange(len(lengths)), lengths), len(lengths))

    def where(self, kept: NDArray[np.bool_]) -> "Sample":
        return Sample(self.entries[kept], self.rows[kept], self.height)

    def first(self, height: int) -> "Sample":
        return replace(self.where(self.rows < height), height=min(height, self.height))

    def renumbered(self, numbers: Numbers) -> "Sample":
        sample = self.where(numbers[self.entries["field"]] >= 0)
        sample.entries["field"] = numbers[sample.entries["field"]]
        return sample

    def lengths(self) -> NDArray[np.int64]:
        return np.bincount(self.rows, minlength=self.height).astype(np.int64)

    def batch(self) -> Batch:
        return batch_of(self.entries.view(np.uint8), self.lengths())

    def window(self, seen: int) -> Window:
        window, lengths = Window(), self.lengths()
        window.extend(self.entries.view(np.uint8), lengths[lengths > 0])
        window.seen = seen
        return window

    @cached_property
    def places(self) -> dict[int, NDArray[np.intp]]:
        """Of the entries of each field that has any, zeros aside."""
        order = np.argsort(self.entries["field"], kind="stable")
        order = order[self.entries["value"][order] != 0]
        fields, firsts = np.unique(self.entries["field"][order], return_index=True)
        return dict(zip(fields.tolist(), np.split(order, firsts)[1:], strict=True))

    def design(self, fields: Sequence[int]) -> Design:
        places = np.concatenate(
            [np.empty(0, np.intp), *(self.places[field] for field in fields if field in self.places)]
        )
        entries, rows = self.entries.take(places), self.rows[places]
        keys, firsts, columns = np.unique(entries["key"], return_index=True, return_inverse=True)
        values = entries["value"].astype(float)
        return Design(rows, columns.astype(np.int64), values, self.height, keys, entries["field"][firsts])

    def summed(self, model: ModelParts, field: int) -> Floats:
        """For each row, the field's values times its flattened weights: all that the model knows of it."""
        design = self.design([field])
        return design.times(flattened(stored(model, design.keys).weights))

    def raw_scores(self, model: ModelParts) -> Floats:
        """Before the correction for `negative_rate`. The sample must be numbered as the model is."""
        scores, fields = np.zeros(self.height), len(model.schema)
        if self.height:
            Stage(model.settings, model.schema, fields, model.table).score_slice(
                self.batch(), fields, scores, True, 0, self.height
            )
        return np.clip(scores - model.settings.offset, -1e30, 1e30)

    def linear_scales(self, model: ModelParts) -> Floats:
        """What the model multiplies each row's linear terms by."""
        if not model.settings.rules.normalize_linear:
            return np.ones(self.height)
        keys, places = np.unique(self.entries["key"], return_inverse=True)
        counted = stored(model, keys).held[places] | (self.entries["flags"] & _RAW_ID > 0)
        squares = np.bincount(self.rows, counted * self.entries["value"].astype(float) ** 2, self.height)
        return np.asarray(np.where(squares > 0, squares, 1) ** -0.5)
