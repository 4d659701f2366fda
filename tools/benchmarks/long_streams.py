"""Calibration and agility on long generated streams. None of it depends on the machine's speed."""

import copy
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import pyfmrt
from benchmarks.report import Report

FIELDS = ("site", "ad", "device", "market")
_KINDS: dict[str, Callable[..., pyfmrt.Model]] = {"FFM": pyfmrt.FFM, "FM": pyfmrt.FM, "DeepFM": pyfmrt.DeepFM}
_OPTIMIZERS = (pyfmrt.AdaGrad, pyfmrt.SGD, pyfmrt.Adam)


class Stream:
    """The same rows again and again, with new clicks at a rate that no field bears on."""

    def __init__(self, rate: float, sites: int = 50, rows: int = 100_000, seed: int = 0) -> None:
        import pandas as pd

        self.rate, self._random = rate, np.random.default_rng(seed)
        sizes = zip(FIELDS, (sites, 200, 2, 1), strict=True)
        self.rows: Any = pd.DataFrame({name: self._random.integers(size, size=rows) for name, size in sizes})

    def teach(self, model: pyfmrt.Model, rows: int) -> float:
        """Returns the mean score over the truth, as served in the last tenth."""
        means = [
            model.learn_many(self.rows, self._random.random(len(self.rows)) < self.rate).mean()
            for _ in range(rows // len(self.rows))
        ]
        return float(np.mean(means[-max(len(means) // 10, 1) :]) / self.rate)

    def clicks_to_follow(self, model: pyfmrt.Model, site: int) -> int:
        """One site doubles its rate. Its clicks until it scores 1.7 times the old rate."""
        is_site = np.asarray(self.rows["site"] == site)
        clicks, step, own = 0, 2000, self.rows[is_site][:200]
        while model.score_many(own).mean() < 1.7 * self.rate and clicks < 100_000:
            at = self._random.integers(len(self.rows) - step)
            of_site = is_site[at : at + step]
            labels = self._random.random(step) < self.rate * (1 + of_site)
            model.learn_many(self.rows[at : at + step], labels)
            clicks += int(labels[of_site].sum())
        return clicks


class Calibration(NamedTuple):
    """Scores over the truth."""

    served: float
    known: float  # by the final weights
    spread: float
    new: float


def calibration(model: pyfmrt.Model, stream: Stream, rows: int) -> Calibration:
    served, scores = stream.teach(model, rows), model.score_many(stream.rows) / stream.rate
    new = model.score({"site": "new", "ad": "new", "device": 0, "market": 0}) / stream.rate
    return Calibration(served, float(scores.mean()), float(scores.std()), new)


def clicks_at_age(make: Callable[[], pyfmrt.Model], age: int, sites: int = 50) -> int:
    """The median of five changes, each to a copy of one model."""
    model, stream = make(), Stream(0.02, sites)
    stream.teach(model, age)
    return int(np.median([stream.clicks_to_follow(copy.deepcopy(model), site) for site in range(5)]))


def run(report: Report) -> None:
    if not report.has("Long streams", "pandas"):
        return
    rows = int(float(os.environ.get("PYFMRT_BENCH_ROWS", report.size(100_000_000, 100_000))))
    young = report.size(1_000_000, 100_000)
    jobs = [(name, kind, optimizer) for name, kind in _KINDS.items() for optimizer in _OPTIMIZERS]
    jobs.append(("FFM, int16", partial(pyfmrt.FFM, dtype="int16"), pyfmrt.AdaGrad))
    jobs = jobs[:1] if rows > 100_000_000 or report.quick else jobs
    report.table(
        f"Score over truth after {rows:,} generated rows at a click rate of 0.1%",
        ["model", "optimiser", "as served", "known ids", "their spread", "new ids"],
        [
            [name, optimizer.__name__]
            + [f"{value:.3f}" for value in calibration(kind(FIELDS, optimizer=optimizer()), Stream(0.001), rows)]
            for name, kind, optimizer in jobs
        ],
    )
    ages = (young, min(rows, 100_000_000))
    report.table(
        "One site of 50 doubles its click rate of 2%: its clicks until it scores 1.7 times the old rate",
        ["model", *(f"at {age:,} rows" for age in ages)],
        [
            [name, *(f"{clicks_at_age(partial(kind, FIELDS), age):,}" for age in ages)]
            for name, kind, optimizer in jobs
            if optimizer is pyfmrt.AdaGrad
        ],
    )
