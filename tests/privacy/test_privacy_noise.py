"""The noise, the sampling, the accounting, and an audit of them all. Each check fails by chance under 1 in 10^7."""

import math

import numpy as np
import pytest
from scipy import stats

import pyfmrt
from pyfmrt.privacy import accounting, randomness

pytestmark = pytest.mark.real_noise
CHANCE = 1e-8


def assert_counts(counts, trials, chances):
    low, high = stats.binom.interval(1 - CHANCE / np.size(counts), trials, chances)
    assert np.all((low <= counts) & (counts <= high)), (counts, low, high)


def test_the_noise_is_normal_into_its_tails():
    tails = [3.3, 3.654, 3.8, 4, 4.3, 4.7, 5.2, 7.5]
    edges = np.array(sorted([*np.linspace(-3, 3, 61), *tails, *np.negative(tails)]))
    draws = randomness.noised(np.zeros(1 << 23, np.int64), 1e6) / 1e6
    assert_counts(np.histogram(draws, edges)[0], len(draws), np.diff(stats.norm.cdf(edges)))
    assert draws.std(dtype=float) == pytest.approx(1, abs=6 / math.sqrt(2 * len(draws)))
    for lag in (1, 1 << 14):
        assert_counts(np.sum(draws[lag:] * draws[:-lag] > 0), len(draws) - lag, 0.5)


def test_noised_sums_are_whole_numbers_around_the_sums():
    sums = np.arange(-20_000, 20_000) * 100
    noise = randomness.noised(sums, 3.0) - sums
    assert np.array_equal(noise, np.round(noise))
    assert_counts(np.sum(noise == 0), len(sums), 2 * stats.norm.cdf(0.5 / 3) - 1)
    assert np.abs(noise).max() < 25


@pytest.mark.parametrize("rate", [0.002, 0.3, 0.97])
def test_each_row_is_sampled_on_its_own(rate):
    taken = np.zeros((3000, 6), int)
    for sample in taken:
        np.add.at(sample, randomness.poisson_sample(6, rate), 1)
    assert taken.max() == 1
    assert_counts(taken.sum(axis=0), 3000, rate)
    assert_counts(np.bincount(taken.sum(axis=1), minlength=7), 3000, stats.binom.pmf(range(7), 6, rate))
    chosen = randomness.poisson_sample(10**6, rate)
    assert_counts(np.bincount(chosen // 10**5, minlength=10), 10**5, rate)


@pytest.mark.parametrize(
    ("epsilon", "delta", "noise"),
    [(0.5, 1e-6, 8.058), (1, 1e-6, 4.225), (3, 1e-6, 1.544), (8, 1e-6, 0.653), (4.3772, 1e-5, 1), (6.3121, 1e-6, 0.8)],
)
def test_the_noise_for_one_release(epsilon, delta, noise):
    assert accounting.noise_for_one_release(epsilon, delta) == pytest.approx(noise, abs=6e-4)
    assert accounting.noise_for_sampled_steps(epsilon, delta, 1, 4) == pytest.approx(2 * noise, abs=12e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rate", "noise", "steps", "delta", "epsilon"),
    [
        (0.01, 1.1, 10_000, 1e-5, 5.1926),
        (0.01, 4.0, 10_000, 1e-5, 0.9470),
        (256 / 60_000, 1.1, 14_063, 1e-5, 2.3818),
        (0.001, 0.8, 1000, 1e-6, 0.4677),
    ],
)
def test_the_noise_for_sampled_steps(rate, noise, steps, delta, epsilon):
    """The figures are dp-accounting 0.6.0's, with its default grid."""
    assert 0.9995 * noise <= accounting.noise_for_sampled_steps(epsilon, delta, rate, steps) <= 1.005 * noise


def audited_epsilon(canaries, guesses, right, delta, chance):
    """The largest epsilon that so many right guesses refute (Steinke, Nasr and Jagielski 2023)."""
    low, high, fewer = 0.0, 20.0, np.arange(1, right + 1)
    while high - low > 1e-4:
        middle = (low + high) / 2
        at_least = stats.binom.sf(right - 1 - np.arange(right + 1), guesses, 1 / (1 + math.exp(-middle)))
        p = at_least[0] + 2 * canaries * delta * np.max((at_least[1:] - at_least[0]) / fewer, initial=0)
        low, high = (middle, high) if p < chance else (low, middle)
    return low


@pytest.mark.parametrize(
    ("counts", "delta", "epsilon"), [((100, 100, 75), 0, 0.702), ((1000, 100, 75), 1e-4, 0.673), ((1000,) * 3, 0, 5.81)]
)
def test_the_audit_gives_the_published_bounds(counts, delta, epsilon):
    assert audited_epsilon(*counts, delta, 0.05) == pytest.approx(epsilon, rel=1e-3)


def audit(kind, optimizer, fitted):
    """Each canary is a row with a token of its own. One guess goes by its linear weight, and one by its size."""
    canaries, guesses, delta = 2000, 600, 1e-12
    rows, given = [{"id": token} for token in range(canaries)], np.random.default_rng().random(canaries) < 0.5
    optimizer = optimizer(1, delta, sampling_rate=0.5, batch_size=500, shrinkage=0, learning_rate=1e-3)
    model = kind(["id"], vocabulary={"id": range(canaries)}, optimizer=optimizer)
    labels = np.arange(canaries) % 2  # labels that were all alike would teach only the bias
    if fitted:
        model.fit([row for row, chosen in zip(rows, given, strict=True) if chosen], labels[given], epochs=4)
    else:
        model.learn_many(rows, labels, given.astype(float))
    assert model.privacy_spent() == (1, delta)
    linear = np.array([model.explain(row)["features"]["id"] for row in rows]) * (2 * labels - 1)
    orders = [given[np.argsort(scores)] for scores in (linear, np.abs(linear))]
    right = max(np.sum(~order[: guesses // 2]) + np.sum(order[-guesses // 2 :]) for order in orders)
    return audited_epsilon(canaries, guesses, right, delta, CHANCE)


@pytest.mark.parametrize("fitted", [False, True])
@pytest.mark.parametrize(("kind", "optimizer"), [(pyfmrt.FM, pyfmrt.DPSGD), (pyfmrt.FFM, pyfmrt.DPAdam)])
def test_the_audit_stays_under_the_claim(kind, optimizer, fitted):
    assert audit(kind, optimizer, fitted) < 1


@pytest.mark.parametrize("fitted", [False, True])
@pytest.mark.parametrize("fault", ["only what the rows touch", "far too little"])
def test_the_audit_catches_broken_noise(monkeypatch, fault, fitted):
    honest = randomness.noised
    broken = {
        "only what the rows touch": lambda sums, deviation: honest(sums, deviation) * (sums != 0),
        "far too little": lambda sums, deviation: honest(sums, deviation / 100),
    }
    monkeypatch.setattr(randomness, "noised", broken[fault])
    assert audit(pyfmrt.FM, pyfmrt.DPSGD, fitted) > 2
