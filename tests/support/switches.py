"""Small models and rows for the switch's tests, and the benchmark's streams."""

import copy
import sys

import numpy as np

import pyfmrt
from support.helpers import ROOT

sys.path.insert(0, str(ROOT / "tools"))  # first, as other packages install a "benchmarks" too
from benchmarks import switch_cases as cases
from benchmarks import switch_paper as paper

__all__ = ["cases", "paper"]

OLD = {"cookie": "categorical", "price": "numeric", "ad": "categorical", "tags": "categorical", "visits": "binned"}
RETIRING = ["cookie", "price"]
ARRIVING = {"login": "categorical", "cents": "numeric"}
KINDS = {
    "linear": lambda **options: pyfmrt.FM(OLD, k=0, **options),
    "fm": lambda **options: pyfmrt.FM(OLD, k=5, **options),
    "ffm": lambda **options: pyfmrt.FFM(OLD, **options),
    "deepfm": lambda **options: pyfmrt.DeepFM(OLD, k=5, hidden=(12, 5), **options),
}


def both_spaces(count, seed=0, cookies=30):
    """Rows in which a login stands for one cookie, and cents for the price."""
    random = np.random.default_rng(seed)
    cookie, ad = random.integers(cookies, size=count), random.integers(6, size=count)
    price = random.integers(1, 9, count) / 4
    logits = np.sin(cookie * 7) + 1.5 * np.cos(cookie * 3) * np.sin(ad * 2) + price / 2 - 1
    rows = [
        {"cookie": c, "price": p, "ad": a, "tags": [c % 2, 2 + a % 3], "visits": 3 * a, "login": -c, "cents": 4 * p}
        for c, p, a in zip(cookie.tolist(), price.tolist(), ad.tolist(), strict=True)
    ]
    return rows, (random.random(count) < 1 / (1 + np.exp(-logits))).astype(int).tolist()


def without(rows, names):
    return [{name: value for name, value in row.items() if name not in names} for row in rows]


def trained(kind="ffm", **options):
    model = KINDS[kind](**options)
    rows, labels = both_spaces(3000, seed=1)
    model.learn_many(without(rows, ARRIVING), labels)
    return model


def switch_in(phase, kind="ffm", mode="combine", overlap=400, **options):
    """After cut-over it has learned so few rows that both models still count."""
    switch = pyfmrt.SpaceSwitch(trained(kind, **options), RETIRING, ARRIVING, mode)
    switch.learn_many(*both_spaces(overlap, seed=2))
    if phase == "cut_over":
        switch.cut_over()
        switch.learn_many(*both_spaces(3, seed=3))
    return switch


def one_model(switch, role):
    """A copy of the "old" or the "new" model inside a switch."""
    return pyfmrt.model.from_parts(copy.deepcopy(switch)._state.models[role])


def dense_switch():
    values = np.random.default_rng(0).normal(size=(40, 2))
    return paper.at_cut_over(paper.Ordering(values, values[:, ::-1], np.sign(values[:, 0])), "select", None)
