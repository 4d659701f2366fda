"""A private step against NumPy and the formulas in privacy/steps.py, with known noise, on every instruction set."""

import copy
import math
from functools import partial

import numpy as np
import pytest

import pyfmrt
from pyfmrt.kernels._dispatch import available
from pyfmrt.privacy import randomness
from pyfmrt.privacy._gradient import UNITS, Gradient
from pyfmrt.privacy._ids import fill_buckets
from pyfmrt.privacy.accounting import noise_for_one_release
from pyfmrt.scorer import describe, engine_of
from support.helpers import run
from support.models import deep, imported, rows_of
from support.reference import Reference

NAMES = list("abcde")
RATES = {"learning_rate": 0.2, "factor_rate": 0.3, "network_rate": 0.1, "l2": 0.05, "factor_l2": 0.1, "shrinkage": 0.3}
GAINS = {"vectors": 3, "linear": 1, "bias": 1, "network": 1}
SHAPES = [(pyfmrt.FM, k) for k in (0, 3, 8, 20)] + [(pyfmrt.FFM, k) for k in (2, 4, 12)]
SHAPES += [(deep, 8), (deep, 3), (imported, 8), (partial(deep, hidden=(64, 32, 5)), 20)]
DRAW = 0.7  # stands for every draw of the noise, in deviations


@pytest.fixture
def sums(monkeypatch):
    """Makes the noise known, and lists the sum of each step."""
    seen = []

    def noised(sums, deviation):
        seen.append(sums.copy())
        return (sums + DRAW * deviation).astype(np.float32)

    monkeypatch.setattr(randomness, "noised", noised)
    return seen


def by_bucket(reference):
    held = reference.buckets[reference.buckets["mark"] > 0]
    return held["mark"][np.argsort(held["key"])].astype(int) - 1


def weights_of(reference):
    order = by_bucket(reference)
    blocks = reference.blocks(reference.weights).values() if reference.network else []
    return {
        "vectors": reference.vectors[order],
        "linear": reference.linear[order],
        "bias": np.array([reference.totals["bias"]]),
        "network": np.concatenate([[], *(block.ravel() for block in blocks)]),
    }


def slopes_of(reference, row):
    """The raw score's gradient, in the form of the weights."""
    (terms, norm), (by_term, by_block) = reference.terms(row), reference.gradient(row)
    slopes = copy.copy(reference)
    slopes.vectors, slopes.linear = np.zeros_like(reference.vectors), np.zeros_like(reference.linear)
    slopes.totals = {**reference.totals, "bias": 1.0}
    for (_, at, x), partners in zip(terms, by_term, strict=True):
        slopes.vectors[at] += x * partners
        slopes.linear[at] += x * reference.scales(norm)[0]
    if reference.network:
        slopes.weights = np.zeros_like(reference.weights)
        for number, block in by_block.items():
            slopes.blocks(slopes.weights)[number][:] = block
    return {name: GAINS[name] * part for name, part in weights_of(slopes).items()}


def clipped_sum(reference, rows, labels, weights, clip):
    """The bias has three coordinates: its gradient, its information, and the count of large errors."""
    total = {name: np.zeros_like(part) for name, part in weights_of(reference).items()} | {"bias": np.zeros(3)}
    for row, label, weight in zip(rows, labels, weights, strict=True):
        slopes = slopes_of(reference, row)
        squares = sum(np.sum(part**2) for part in slopes.values())
        if reference.settings["rules"]["link"] == "logistic":
            score = reference.score(row)
            error, largest, extra = score - label, max(score, 1 - score), [min(score, 1 - score), 0]
        else:
            error = reference.raw(row) - label
            error, largest, extra = np.clip(error, -0.9, 0.9), 0.9, [0.25, 0.25 * (abs(error) > 0.9)]
        share = weight * min(1, 0.999 * clip / math.sqrt(largest**2 * squares + extra[0] ** 2))
        share = min(share, 0.999 * clip / math.sqrt(error**2 * squares + np.dot(extra, extra)))
        for name in total:
            total[name] += share * (np.array([error, *extra]) if name == "bias" else error * slopes[name])
    return total


def newtons_step(before, sums, deviation):
    gradient, information, _ = sums + DRAW * deviation
    earlier = (before.totals["running"]["information"] - 1) / 2 + 4 * deviation
    if before.settings["rules"]["link"] != "logistic":
        return -gradient / (4 * information + earlier)
    side = 1 if before.totals["bias"] <= 0 else -1
    return side * math.log(1 - side * gradient / (information + earlier))


def assert_same_steps(model, steps):
    optimizer = describe(model).settings.optimizer
    noise, size = noise_for_one_release(optimizer.epsilon, optimizer.delta), optimizer.batch_size
    clip = optimizer.clip or 0.8 * math.sqrt(len(NAMES) + 1)
    adam, scale = isinstance(optimizer, pyfmrt.DPAdam), 1 / size / max(noise, 1)
    first = {name: np.zeros_like(part) for name, part in weights_of(Reference(model)).items()}
    means, squares = dict(first), dict(first)
    for step in range(1, steps + 1):
        before, rows = Reference(model), rows_of(NAMES, size, step)
        labels, weights = np.arange(size) % 2, np.resize([1, 0.2, 0, 30, 1], size)
        total = clipped_sum(before, rows, labels, weights, clip)
        model.learn_many(rows, labels, weights)
        after = weights_of(Reference(model))
        bias = before.totals["bias"] + newtons_step(before, total["bias"], noise * clip)
        assert after["bias"][0] == pytest.approx(bias, abs=1e-5)
        for name, weight in weights_of(before).items():
            if name == "bias":
                continue
            deviation = noise * clip * scale / GAINS[name]
            gradient, divisor = total[name] * scale / GAINS[name] + DRAW * deviation, 1
            if adam:
                means[name] = 0.9 * means[name] + 0.1 * gradient
                squares[name] = 0.999 * squares[name] + 0.001 * gradient**2
                gradient, square = means[name] / (1 - 0.9**step), squares[name] / (1 - 0.999**step)
                corrected = np.maximum(square - deviation**2, 0.8 * deviation**2)
                divisor = np.sqrt(corrected if optimizer.correct_noise else square)
            rate, l2 = {
                "vectors": (optimizer.factor_rate * step / 10, optimizer.factor_l2),
                "linear": (optimizer.learning_rate * step / 10, optimizer.l2),
                "network": (optimizer.network_rate * step / 10, optimizer.factor_l2),
            }[name]
            expected = weight * (1 - rate * l2 * min(noise, 1)) - rate * gradient / divisor
            if name == "linear":
                pull = rate * optimizer.shrinkage * deviation / divisor
                expected = np.sign(expected) * np.maximum(np.abs(expected) - pull, 0)
            np.testing.assert_allclose(after[name], expected, rtol=1e-5, atol=rate * (2e-3 if adam else 2e-5))


def unstepped(kind, k, optimizer, **options):
    """With all its weights, and no step taken. Its few buckets make ids collide within a row."""
    model = kind(NAMES, k=k, buckets=7, optimizer=optimizer, **options)
    fill_buckets(engine_of(model))
    Gradient(1).begin(engine_of(model))
    return model


@pytest.mark.parametrize(("kind", "k"), SHAPES)
@pytest.mark.parametrize("clip", [None, 0.3, 40])
def test_sgd_follows_the_clipped_sum(sums, kind, k, clip):
    assert_same_steps(unstepped(kind, k, pyfmrt.DPSGD(8, 1e-6, **RATES, clip=clip, batch_size=9)), 2)


@pytest.mark.parametrize("kind", [pyfmrt.FM, pyfmrt.FFM, deep])
@pytest.mark.parametrize("options", [{"normalize": True}, {"task": "regression"}])
def test_other_scoring_rules(sums, kind, options):
    steps = 1 if "task" in options else 2  # after the first, a regression is in units of its noised scale
    assert_same_steps(unstepped(kind, 4, pyfmrt.DPSGD(1, 1e-6, **RATES, batch_size=9), **options), steps)


@pytest.mark.parametrize(("kind", "k"), [(pyfmrt.FM, 0), (pyfmrt.FM, 20), (pyfmrt.FFM, 3), (deep, 8)])
@pytest.mark.parametrize("correct_noise", [False, True])
def test_adam(sums, kind, k, correct_noise):
    optimizer = pyfmrt.DPAdam(3, 1e-6, **RATES, batch_size=9, correct_noise=correct_noise)
    assert_same_steps(unstepped(kind, k, optimizer), 3)


@pytest.mark.parametrize(("kind", "k"), SHAPES)
@pytest.mark.parametrize("task", ["binary", "regression"])
def test_no_row_moves_the_sum_by_more_than_the_clip(sums, kind, k, task):
    still = dict.fromkeys(RATES, 0)
    model = unstepped(kind, k, pyfmrt.DPSGD(1, 1e-6, **still, batch_size=1), task=task)
    for size in (1e-30, 1e-3, 1, 1e3, 1e6, 1e9):
        for tokens in (1, 2, 150):
            row = {name: {f"t{token}": size for token in range(tokens)} for name in NAMES}
            for label in (0, 1):
                model.learn(row, label, 1e9)
    norms = np.linalg.norm(np.array(sums, float), axis=1) / UNITS
    assert norms.max() <= 1
    assert np.mean(norms > 0.99) > 0.3


def test_many_equal_rows_do_not_overflow_the_sum(sums):
    model = unstepped(pyfmrt.FM, 0, pyfmrt.DPSGD(1, 1e-6, batch_size=20_000))
    model.learn_many([{}] * 20_000, [0] * 20_000, [100] * 20_000)
    assert sums[0].max() == 20_000 * int(0.999 * UNITS / math.sqrt(2))  # the bias's gradient and information


@pytest.mark.parametrize("name", [name for name in available() if name != pyfmrt.simd()])
@pytest.mark.slow
def test_the_other_instruction_sets(name):
    options = ["-q", "-x", "-p", "no:cacheprovider", "-k", "not instruction_set"]
    result = run("-m", "pytest", __file__, *options, env={"PYFMRT_SIMD": name}, timeout=600)
    assert result.returncode == 0, result.stdout
