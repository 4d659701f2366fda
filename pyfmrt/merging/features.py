"""Some or all of a model's features as plain arrays, which can be sent to another process."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyfmrt.settings import Settings
from pyfmrt.storage.snapshot import ModelSnapshot
from pyfmrt.table import layout
from pyfmrt.table._table import Table
from pyfmrt.table.layout import Records

Keys = NDArray[np.uint64]
Places = NDArray[np.intp]


def find(keys: Keys, rising: Keys) -> tuple[Places, NDArray[np.bool_]]:
    """Where each key is among the rising ones, and whether it is there at all."""
    places = np.searchsorted(rising, keys)
    found = places < len(rising)
    found[found] = rising[places[found]] == keys[found]
    return places, found


def blended(mean: Any, value: Any, share: Any) -> Any:
    """A running mean's next value. A share of 1 gives `value` exactly."""
    return mean * (1 - share) + value * share


class Features(NamedTuple):
    """Keys rise. `totals` are those of the whole model."""

    keys: Keys
    fields: NDArray[np.uint16]
    weights: Records
    state: Records
    totals: dict[str, Any]

    @classmethod
    def of(cls, snapshot: ModelSnapshot) -> "Features":
        whole = slice(None)
        return cls(snapshot.keys, snapshot.fields, snapshot.weights(whole), snapshot.state(whole), snapshot.totals)

    @classmethod
    def blank(cls, keys: Keys, settings: Settings, columns: int) -> "Features":
        """Zero weights, with the state and the totals of a model that has learned nothing."""
        weights = np.zeros(len(keys), layout.weight_record(columns, settings.padded_k))
        state = layout.new_state(len(keys), columns, settings.padded_k, settings.update_rule)
        return cls(keys, np.zeros(len(keys), np.uint16), weights, state, settings.new_table().totals)

    @property
    def columns(self) -> int:
        return int(self.weights["vectors"].shape[1])

    @property
    def bytes(self) -> int:
        return self.keys.nbytes + self.fields.nbytes + self.weights.nbytes + self.state.nbytes

    def where(self, chosen: Places | NDArray[np.bool_]) -> "Features":
        if chosen.dtype == bool and chosen.all():
            return self
        # NumPy copies records member by member, and rows of bytes many times faster.
        weights, state = (layout.as_bytes(rows)[chosen].view(rows.dtype)[:, 0] for rows in (self.weights, self.state))
        return Features(self.keys[chosen], self.fields[chosen], weights, state, self.totals)

    def among(self, keys: Keys) -> "Features":
        places, found = find(keys, self.keys)
        return self.where(places[found])

    def changed_since(self, start: "Features") -> "Features":
        return self.where((self.state["stamp"] > start.totals["rows"]) | ~find(self.keys, start.keys)[1])

    def table(self, settings: Settings) -> Table:
        table = settings.new_table()
        weights = layout.stored_as(self.weights, settings.dtype)
        table.adopt(self.keys, self.fields, self.columns, layout.as_bytes(weights), layout.as_bytes(self.state))
        table.totals = self.totals
        return table
