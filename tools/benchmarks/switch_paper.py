"""The experiment of Hou, Zhang and Zhou (2017) on seven small dense sets, with an explicit map for comparison."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import pyfmrt
from pyfmrt.data.blocks import Floats
from pyfmrt.optimizers import Optimizer

OVERLAP = 10
METHODS = ("NOGD", "ROGD-u", "ROGD-f", "FESL-c", "FESL-s")
# The paper's step constant c, and then its accuracies in the order of METHODS.
PUBLISHED = {
    "australian": (1, 0.767, 0.849, 0.809, 0.849, 0.849),
    "credit-a": (1, 0.811, 0.826, 0.785, 0.827, 0.831),
    "credit-g": (1, 0.659, 0.733, 0.716, 0.733, 0.733),
    "diabetes": (10, 0.650, 0.652, 0.651, 0.652, 0.652),
    "german": (50, 0.684, 0.700, 0.700, 0.700, 0.703),
    "kr-vs-kp": (100, 0.612, 0.621, 0.538, 0.626, 0.630),
    "svmguide3": (1, 0.680, 0.779, 0.748, 0.779, 0.778),
}


class Ordering(NamedTuple):
    """The rows in one order. Cut-over comes after the first half."""

    old: Floats
    new: Floats
    labels: Floats  # -1 or +1

    @property
    def cut(self) -> int:
        return len(self.labels) // 2

    def recovered(self) -> Floats:
        """The later rows' old features, by the paper's explicit map."""
        overlap = slice(self.cut - OVERLAP, self.cut)
        return np.asarray(self.new[self.cut :] @ np.linalg.pinv(self.new[overlap], 1e-6) @ self.old[overlap])

    def accuracy(self, margins: Floats) -> float:
        return float((np.where(margins > 0, 1, -1) == self.labels[self.cut :]).mean())


def orderings(data: Path, name: str) -> Iterator[Ordering]:
    pairs = list(pyfmrt.read(data / "fesl" / f"{name}.csv.gz", label="label"))
    labels = np.array([1.0 if label == 1 else -1.0 for _, label in pairs])

    def columns(prefix: str) -> Floats:
        return np.array([[float(row[key]) for key in row if key.startswith(prefix)] for row, _ in pairs])

    old, new = columns("X1_"), columns("X2_")
    for order in columns("perm_").T.astype(int) - 1:
        yield Ordering(old[order], new[order], labels[order])


def named(prefix: str, values: Floats) -> list[dict[str, float]]:
    names = [f"{prefix}{number}" for number in range(values.shape[1])]
    return [dict(zip(names, row, strict=True)) for row in values.tolist()]


def numeric(prefix: str, count: int) -> dict[str, str]:
    return {f"{prefix}{number}": "numeric" for number in range(count)}


def at_cut_over(rows: Ordering, mode: str, optimizer: Optimizer | None) -> pyfmrt.SpaceSwitch:
    old, start, cut = named("old", rows.old), rows.cut - OVERLAP, rows.cut
    model = pyfmrt.FM(numeric("old", rows.old.shape[1]), k=0, optimizer=optimizer)
    model.learn_many(old[:start], rows.labels[:start])
    switch = pyfmrt.SpaceSwitch(model, model.fields, numeric("new", rows.new.shape[1]), mode)
    both = [first | second for first, second in zip(old[start:cut], named("new", rows.new[start:cut]), strict=True)]
    switch.learn_many(both, rows.labels[start:cut])
    switch.cut_over()
    return switch


def accuracies(rows: Ordering, optimizer: Optimizer | None) -> list[float]:
    """In the order of METHODS. The first three are plain linear models, with no switch."""
    cut, later = rows.cut, rows.labels[rows.cut :]
    new, recovered = named("new", rows.new[cut:]), named("old", rows.recovered())
    fresh = pyfmrt.FM(numeric("new", rows.new.shape[1]), k=0, optimizer=optimizer)
    old = pyfmrt.FM(numeric("old", rows.old.shape[1]), k=0, optimizer=optimizer)
    old.learn_many(named("old", rows.old[:cut]), rows.labels[:cut])
    frozen = old.score_many(recovered)
    scores = [fresh.learn_many(new, later), old.learn_many(recovered, later), frozen]
    scores += [at_cut_over(rows, mode, optimizer).learn_many(new, later) for mode in ("combine", "select")]
    return [rows.accuracy(probabilities - 0.5) for probabilities in scores]


def _descend(weights: Floats, features: Floats, labels: Floats, constant: float) -> Floats:
    margins = np.empty(len(labels))
    for step, (row, label) in enumerate(zip(features, labels, strict=True)):
        margins[step] = row @ weights
        weights += (
            label * row * (1 - np.tanh(label * margins[step] / 2)) / (2 * np.log(2) * constant * (step + 1) ** 0.5)
        )
    return margins


def accuracies_by_paper_steps(rows: Ordering, constant: float) -> list[float]:
    """NOGD and ROGD-u in NumPy, with no bias and the paper's steps of 1 / (c sqrt(t))."""
    weights, later = np.zeros(rows.old.shape[1]), rows.labels[rows.cut :]
    _descend(weights, rows.old[: rows.cut], rows.labels[: rows.cut], constant)
    fresh = _descend(np.zeros(rows.new.shape[1]), rows.new[rows.cut :], later, constant)
    return [rows.accuracy(fresh), rows.accuracy(_descend(weights, rows.recovered(), later, constant))]
