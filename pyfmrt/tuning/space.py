"""Which settings are searched, over what ranges, and from which starts.

A choice holds settings under the names of `train`'s options. A point is the same for the sampler, which gets every
coordinate every time, so that what it learns of one kind of model also serves the others.
"""

import contextlib
import math
from collections.abc import Callable, Collection
from typing import Any

from pyfmrt.errors import InputError
from pyfmrt.model import Model
from pyfmrt.optimizers import MAX_SETTING
from pyfmrt.scorer import describe
from pyfmrt.settings import KINDS

Choice = dict[str, Any]
Point = dict[str, Any]

_RATES = {"learning_rate": (0.15, 15), "factor_rate": (0.07, 8), "network_rate": (0.1, 4)}  # times the default
_PENALTIES = {"l2": (1e-6, 0.03), "factor_l2": (1e-6, 0.05)}  # the low end stands for 0
SEARCHED = ("model", "k", *_RATES, *_PENALTIES)
_DOUBLINGS = 2, 7  # k is from 4 to 128
_MAX_K = {"fm": 128, "ffm": 32, "deepfm": 32}
_MAX_VECTOR_BYTES = 512 << 20  # unless the defaults take over half of that
# The kind, k, the multiples of learning_rate and factor_rate, and factor_l2.
_STARTS = (
    ("fm", 32, 1, 3, 1.5e-3),
    ("ffm", 4, 1, 1, 1e-3),
    ("fm", 8, 1, 1, 3e-5),
    ("ffm", 8, 3, 1, 4e-3),
    ("fm", 64, 3, 1.5, 7e-4),
    ("linear", 4, 3, 1, 3e-5),
    ("ffm", 8, 2, 0.3, 3e-4),
    ("deepfm", 16, 1, 1, 3e-4),
)


def choice_of(model: Model) -> Choice:
    """The settings that bear on this kind of model."""
    kind = describe(model).settings.kind
    names = [
        "learning_rate",
        "l2",
        *["factor_rate", "factor_l2"] * (model.k > 0),
        *["network_rate"] * (kind == "deepfm"),
    ]
    return {"model": kind, "k": model.k, **{name: getattr(model.optimizer, name) for name in names}}


class Space:
    """Around `default`, a model that has been fitted. `build` makes a model from a choice, or refuses it."""

    def __init__(self, default: Model, build: Callable[[Choice], Model], fixed: Collection[str]) -> None:
        self._fixed, self._default = fixed, choice_of(default)
        self._features, self._fields = default.n_features, len(default.fields)
        self._most_bytes = max(_MAX_VECTOR_BYTES, 2 * self._bytes(self._default["model"], default.k))
        self._optimizer, usual = default.optimizer, type(default.optimizer)
        self._units = {name: getattr(self._optimizer, name) or getattr(usual, name) for name in _RATES}
        rates = {name: tuple(min(end * self._units[name], MAX_SETTING) for end in _RATES[name]) for name in _RATES}
        self.ranges = {name: ends for name, ends in (rates | _PENALTIES).items() if name not in fixed}
        self.doublings = None if "k" in fixed else _DOUBLINGS
        self.kinds = []
        for kind in [self._default["model"]] if "model" in fixed else KINDS:
            with contextlib.suppress(InputError):
                build({"model": kind})
                self.kinds.append(kind)
        if "k" not in fixed and (self.kinds != ["deepfm"]):
            with contextlib.suppress(InputError):
                build(self.choice({"model": "linear"}))
                self.kinds.append("linear")

    def _bytes(self, kind: str, k: int) -> int:
        return 4 * self._features * k * (self._fields if kind == "ffm" else 1)

    def _point(self, kind: str, k: int, values: dict[str, float]) -> Point:
        point: Point = {"model": kind}
        if self.doublings:
            point["doublings"] = min(max(round(math.log2(max(k, 1))), _DOUBLINGS[0]), _DOUBLINGS[1])
        for name, (low, high) in self.ranges.items():
            point[name] = min(max(values.get(name, getattr(self._optimizer, name)), low), high)
        return point

    def default(self) -> Point:
        return self._point(self._default["model"], self._default["k"], {})

    def starts(self) -> list[Point]:
        """Settings that have won on public data, each on the nearest kind of model that is allowed."""
        points, seen = [], [self.choice(self.default())]
        for kind, k, linear, factor, factor_l2 in _STARTS:
            rates = {"learning_rate": linear, "factor_rate": factor}
            values = {name: times * self._units[name] for name, times in rates.items()} | {"factor_l2": factor_l2}
            point = self._point(kind if kind in self.kinds else self._default["model"], k, values)
            if self.choice(point) not in seen:
                points.append(point)
                seen.append(self.choice(point))
        return points

    def choice(self, point: Point) -> Choice:
        """Without what is fixed. Numbers have two digits, for the command that people will copy."""
        kind = point["model"]
        if kind == "linear":
            kind, k = self._default["model"] if "model" in self._fixed else "fm", 0
        elif self.doublings:
            k = min(2 ** point["doublings"], _MAX_K[kind])
            while k > 4 and self._bytes(kind, k) > self._most_bytes:
                k //= 2
        else:
            k = self._default["k"]
        choice = {"model": kind, "k": k}
        for name in self.ranges.keys() & point.keys():
            if (k or not name.startswith("factor")) and (kind == "deepfm" or name != "network_rate"):
                is_zero = name in _PENALTIES and point[name] <= _PENALTIES[name][0]
                choice[name] = 0.0 if is_zero else float(f"{point[name]:.2g}")
        return {name: choice[name] for name in SEARCHED if name in choice and name not in self._fixed}
