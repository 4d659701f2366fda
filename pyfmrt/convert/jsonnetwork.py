"""A DeepFM's network in the JSON form: a line for each of its arrays, without the padding."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from pyfmrt.convert.jsonarrays import assign_named, shortest
from pyfmrt.errors import InputError, short_repr
from pyfmrt.table.network import Matrix, Plan, Weights
from pyfmrt.util import checks


def _arrays(plan: Plan, numbers: Matrix, state: Matrix) -> dict[str, Matrix]:
    """Views, by name."""
    planes = {"": numbers}
    if plan.has_moments and len(state):
        planes["means of "], planes["squares of "] = np.split(state, 2)
    arrays: dict[str, Matrix] = {}
    for prefix, plane in planes.items():
        layers = plan.views(plane)
        arrays |= {f"{prefix}field {number}": matrix for number, matrix in enumerate(layers.fields)}
        arrays |= {f"{prefix}matrix {number}": matrix for number, matrix in enumerate(layers.matrices, 1)}
        arrays |= {f"{prefix}biases {number}": biases for number, biases in enumerate(layers.biases)}
        arrays[f"{prefix}output"] = layers.output
    return arrays | ({"sums": state} if len(state) and not plan.has_moments else {})


def outline(stored: dict[str, Any]) -> dict[str, Any]:
    """What stands in the header, in place of a file's map of the network."""
    return {"fields": stored["fields"], "has_state": bool(stored["state"])}


def lines(network: Weights, with_state: bool) -> Iterator[str]:
    numbers, state = (np.frombuffer(data, np.float32) for data in (network.numbers, network.state * with_state))
    for name, array in _arrays(network.plan, numbers, state).items():
        yield json.dumps({"name": name, "numbers": shortest(array)})


class Filling:
    """A network that is read a line at a time."""

    def __init__(self, plan: Plan, outlined: Any) -> None:
        self._fields = checks.whole_number("its network's fields", outlined["fields"], 0, plan.max_fields)
        has_state = checks.flag("its network's has_state", outlined["has_state"])
        self._numbers = np.zeros(plan.size(self._fields), np.float32)
        self._state = np.zeros(plan.state_size(self._fields) * has_state, np.float32)
        self._unread = _arrays(plan, self._numbers, self._state)

    def take(self, item: Any) -> None:
        if not isinstance(item, dict) or item.keys() != {"name", "numbers"} or not isinstance(item["name"], str):
            raise InputError(f"an array of the network has a name and numbers, unlike {short_repr(item)}")
        if item["name"] not in self._unread:
            raise InputError(f"its network has no place for {short_repr(item['name'])}, or has it twice")
        assign_named(f"the network's {item['name']}", self._unread.pop(item["name"]), item["numbers"])

    def stored(self) -> dict[str, Any]:
        """As in a file's header."""
        if self._unread:
            raise InputError(f"its network lacks {short_repr(next(iter(self._unread)))}")
        return {"fields": self._fields, "weights": self._numbers.tobytes(), "state": self._state.tobytes()}
