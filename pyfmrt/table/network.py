"""A DeepFM's network as plain data: its shape, and its weights as a file holds them."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyfmrt import limits
from pyfmrt.errors import InputError, short_repr
from pyfmrt.util import checks
from pyfmrt.util.caching import cached_property

Matrix = NDArray[np.float32]
_LINE = 16  # floats: layers are padded to whole cache lines
_FIELD_BLOCKS = 2 * limits.MAX_LAYERS  # as in _types.pxd


def _listed(name: str, values: Any) -> list[Any]:
    values = values.tolist() if isinstance(values, np.ndarray) else values
    if isinstance(values, str | bytes | dict | set) or not isinstance(values, Iterable):
        raise InputError(f"{name} must be a sequence of numbers, not {short_repr(values)}")
    return list(itertools.islice(values, limits.MAX_WEIGHTED_FIELDS + 1))


@dataclass(frozen=True)
class Architecture:
    """All but `hidden` are for imported models."""

    hidden: Sequence[int]
    leaks: Sequence[float] = ()  # each layer's slope below zero; ReLU's if not given
    pooled: bool = False  # whether the FM term pairs the fields' sums, and so no two tokens of one field
    unpaired: Sequence[int] = ()  # the numbers of the fields that the FM term leaves out

    def __post_init__(self) -> None:
        hidden = [
            checks.whole_number("a hidden layer's size", units, 1, limits.MAX_UNITS)
            for units in _listed("hidden", self.hidden)
        ]
        if not 1 <= len(hidden) <= limits.MAX_LAYERS:
            raise InputError(f"hidden must give the sizes of 1 to {limits.MAX_LAYERS} layers, not {short_repr(hidden)}")
        leaks = [checks.number("a leak", leak, -1000, 1000) for leak in _listed("leaks", self.leaks)]
        unpaired = {
            checks.whole_number("an unpaired field", field, 0, limits.MAX_WEIGHTED_FIELDS - 1)
            for field in _listed("unpaired", self.unpaired)
        }
        if len(leaks) not in (0, len(hidden)):
            raise InputError(f"there are {len(leaks)} leaks for {len(hidden)} layers")
        if not checks.flag("pooled", self.pooled) and unpaired:
            raise InputError("only a pooled network can have unpaired fields")
        checks.keep(
            self,
            hidden=tuple(hidden),
            leaks=tuple(leaks or [0.0] * len(hidden)),
            pooled=bool(self.pooled),
            unpaired=tuple(sorted(unpaired)),
        )


class Layers(NamedTuple):
    """A network's weights without padding. A matrix has a row for each input."""

    fields: Matrix  # into the first layer: fields x k x hidden[0]
    matrices: Sequence[Matrix]  # into each later layer
    biases: Sequence[Matrix]
    output: Matrix


@dataclass(frozen=True)
class Plan:
    """Where the weights lie: each layer's biases and matrix, the output's weights, and then each field's matrix."""

    architecture: Architecture
    k: int
    padded_k: int
    seed: int
    has_moments: bool

    @cached_property
    def widths(self) -> list[int]:
        return [-(-units // _LINE) * _LINE for units in self.architecture.hidden]

    @cached_property
    def starts(self) -> list[int]:
        """Of each layer, and of the output."""
        sizes = [(1 + rows) * width for rows, width in itertools.pairwise([0, *self.widths])]
        return list(itertools.accumulate(sizes, initial=0))

    @property
    def output_at(self) -> int:
        return self.starts[-1]

    def size(self, fields: int) -> int:
        return self.output_at + self.widths[-1] + fields * self.padded_k * self.widths[0]

    def state_size(self, fields: int) -> int:
        return 2 * self.size(fields) if self.has_moments else _FIELD_BLOCKS + fields

    @property
    def max_fields(self) -> int:
        room = (limits.MAX_NETWORK_WEIGHTS - self.size(0)) // (self.padded_k * self.widths[0])
        return min(limits.MAX_WEIGHTED_FIELDS, room)

    def views(self, numbers: Matrix) -> Layers:
        hidden, widths, starts = self.architecture.hidden, self.widths, self.starts
        return Layers(
            numbers[self.size(0) :].reshape(-1, self.padded_k, widths[0])[:, : self.k, : hidden[0]],
            [
                numbers[starts[i] + widths[i] : starts[i + 1]].reshape(-1, widths[i])[: hidden[i - 1], : hidden[i]]
                for i in range(1, len(hidden))
            ],
            [numbers[start : start + units] for start, units in zip(starts, hidden, strict=False)],
            numbers[self.output_at : self.output_at + hidden[-1]],
        )

    def real(self, fields: int) -> Matrix:
        """1 for each weight, and 0 for padding."""
        mask = np.zeros(self.size(fields), np.float32)
        for part in _parts(self.views(mask)):
            part[...] = 1
        return mask

    def packed(self, layers: Layers) -> "Weights":
        numbers = np.zeros(self.size(len(layers.fields)), np.float32)
        for part, given in zip(_parts(self.views(numbers)), _parts(layers), strict=True):
            if part.shape != np.shape(given):
                raise InputError(f"its network has weights of the shape {np.shape(given)} in place of {part.shape}")
            part[...] = given
        return Weights(self, len(layers.fields), numbers.tobytes(), b"")

    def blank(self) -> "Weights":
        return Weights(self, 0, bytes(4 * self.size(0)), b"")


def _parts(layers: Layers) -> list[Matrix]:
    return [layers.fields, *layers.matrices, *layers.biases, layers.output]


class Weights(NamedTuple):
    """A network at one instant. Only the first `fields` fields have been learned, and so have weights."""

    plan: Plan
    fields: int
    numbers: bytes
    state: bytes  # the optimiser's; empty if there is none

    def layers(self) -> Layers:
        return self.plan.views(np.frombuffer(self.numbers, np.float32))

    def without(self, removed: Iterable[int]) -> "Weights":
        """With nothing left of what these fields taught their own weights."""
        removed = [field for field in removed if field < self.fields]
        if not removed:
            return self
        numbers, state = (np.frombuffer(data, np.float32).copy() for data in (self.numbers, self.state))
        moments = np.split(state, 2) if self.plan.has_moments and len(state) else []
        for array in (numbers, *moments):
            self.plan.views(array).fields[removed] = 0
        if len(state) and not moments:
            state[_FIELD_BLOCKS:][removed] = 1
        return self._replace(numbers=numbers.tobytes(), state=state.tobytes())

    def to_map(self, with_state: bool) -> dict[str, Any]:
        return {"fields": self.fields, "weights": self.numbers, "state": self.state if with_state else b""}

    @classmethod
    def from_map(cls, stored: Any, plan: Plan, schema_size: int) -> "Weights":
        fields = checks.whole_number("its network's fields", stored["fields"], 0, schema_size)
        numbers, state = (np.frombuffer(stored[name], np.float32) for name in ("weights", "state"))
        if len(numbers) != plan.size(fields) or len(state) not in (0, plan.state_size(fields)):
            raise InputError("its network's weights are not of the size that its settings call for")
        divisors, least = (state[len(state) // 2 :], 0) if plan.has_moments else (state, 1e-30)
        if not (np.isfinite(numbers).all() and np.isfinite(state).all() and (divisors >= least).all()):
            raise InputError("its network holds numbers that no model can have")
        means = [state[: len(numbers)]] if plan.has_moments and len(state) else []
        if any(array[plan.real(fields) == 0].any() for array in (numbers, *means)):
            raise InputError("its network's padding is not zero")
        return cls(plan, fields, numbers.tobytes(), state.tobytes())

    def output(self, sums: dict[int, NDArray[np.float64]]) -> float:
        """In float64, given the input of each field that is present, by number."""
        layers = self.layers()
        total = np.zeros(len(layers.biases[0]))
        for field, vector in sums.items():
            if field < self.fields:
                total += vector[: self.plan.k] @ layers.fields[field]
        for number, leak in enumerate(self.plan.architecture.leaks):
            total = (total @ layers.matrices[number - 1] if number else total) + layers.biases[number]
            total = np.where(total > 0, total, leak * total)
        return float(total @ layers.output)
