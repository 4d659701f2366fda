"""A model on its way from one file to another. It is read a piece at a time, and is never in memory whole."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from pyfmrt.errors import InputError
from pyfmrt.rows.kinds import is_id
from pyfmrt.schema import Field
from pyfmrt.storage.header import Header
from pyfmrt.table import layout
from pyfmrt.table.layout import Records, piece_rows

Features = tuple[NDArray[np.uint64], NDArray[np.uint16]]


def slices(rows: int, row_bytes: int) -> Iterator[slice]:
    step = piece_rows(max(row_bytes, 1))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def weight_record(header: Header) -> np.dtype[np.void]:
    return layout.weight_record(header.settings.columns(header.schema), header.settings.padded_k, header.dtype)


def state_record(header: Header) -> np.dtype[np.void]:
    settings = header.settings
    return layout.state_record(settings.columns(header.schema), settings.padded_k, settings.update_rule)


@dataclass(frozen=True)
class Contents:
    """Each callable gives a slice of the rows, which are in rising order of key."""

    header: Header
    features: Callable[[slice], Features]  # the keys, and their fields
    weights: Callable[[slice], Records]
    state: Callable[[slice], Records]  # only if the header has state
    origin: str  # the kind of file, in words
    assumed: tuple[str, ...] = ()
    sightings: NDArray[np.uint32] | None = None  # the counters behind min_count, which are part of the state

    def pieces(self) -> Iterator[slice]:
        return slices(self.header.features, state_record(self.header).itemsize + weight_record(self.header).itemsize)

    def frozen(self, dtype: str) -> "Contents":
        counted = dtype == "int8" and self.header.has_state and not self.header.settings.private

        def weights(piece: slice) -> Records:
            tiers = layout.tiers_for(self.state(piece)["uses"]) if counted else None
            return layout.stored_as(self.weights(piece), dtype, tiers)

        return replace(self, header=self.header._replace(dtype=dtype, has_state=False), weights=weights, sightings=None)

    def named(self, names: list[Field]) -> "Contents":
        """With new names for the id fields. No key changes, because an id is its own key."""
        settings, fields = self.header.settings, list(self.header.schema.fields)
        numbers = [number for number, field in enumerate(fields) if is_id(field.kind) and field.name is not None]
        if not numbers:
            raise InputError("--fields names numbered fields, and this model has none")
        # An FM's file does not say how many fields its rows had, and its weights do not depend on that.
        if len(names) < len(numbers) or (len(names) > len(numbers) and settings.field_aware):
            raise InputError(f"the model has {len(numbers):,} numbered fields, and --fields names {len(names):,}")
        for number, name in zip(numbers, names, strict=False):
            fields[number] = name
        return replace(self, header=self.header._replace(schema=settings.new_schema(fields + names[len(numbers) :])))


def new_state(header: Header, count: int) -> Records:
    settings = header.settings
    return layout.new_state(count, settings.columns(header.schema), settings.padded_k, settings.update_rule)
