"""What `fit` does about weights, rates, sorted files, down-sampling and labels that are given away."""

import tempfile
import warnings
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import pyfmrt
from pyfmrt.passes import block_cache
from support.helpers import bytes_of

FIELDS = ["site", "ad"]


def log(count, rate=0.05, seed=0):
    """Rows with their true rate, and clicks."""
    random = np.random.default_rng(seed)
    rows = pd.DataFrame({name: random.integers(20, size=count) for name in FIELDS})
    rates = rate * np.asarray(np.where(rows["site"] < 5, 3, 1) * np.where(rows["ad"] < 10, 0.5, 1.5))
    return rows, rates, (random.random(count) < rates).astype(int)


def fitted(model, *arguments, **options):
    model.fit(*arguments, **options)
    return model


def error(model, rate=0.05):
    """The root mean square of log(score / truth)."""
    rows, rates, _ = log(2000, rate, seed=1)
    return np.sqrt(np.mean(np.log(model.score_many(rows) / rates) ** 2))


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_the_unit_of_the_weights_does_not_matter(make, task):
    rows, _, clicks = log(3000)
    weights = np.random.default_rng(1).uniform(0.5, 4, len(rows))
    first, *others = (fitted(make(FIELDS, task=task), rows, clicks, weights * unit) for unit in (1, 2.0**-40, 2.0**30))
    assert {bytes_of(model) for model in others} == {bytes_of(first)}
    equal = fitted(make(FIELDS, task=task), rows, clicks, np.full(len(rows), 1 / len(rows)))
    assert bytes_of(equal) == bytes_of(fitted(make(FIELDS, task=task), rows, clicks))


@pytest.mark.parametrize(("rate", "count"), [(0.05, 20), (0.001, 1000), (0.02, 100_000)])
@pytest.mark.parametrize("call", ["fit", "learn_many"])
def test_rates_with_their_counts_teach_the_true_rates(make, call, rate, count):
    rows, rates, _ = log(6000, rate)
    random = np.random.default_rng(2)
    counts = random.integers(1, 2 * count, len(rows))
    model = make(FIELDS)
    getattr(model, call)(rows, random.binomial(counts, rates) / counts, counts)
    assert error(model, rate) < 0.35  # a constant has 0.73, and as many single rows give 0.23
    assert model.score_many(rows).mean() == pytest.approx(rates.mean(), rel=0.08)


def test_negatives_that_stand_for_many_give_a_calibrated_model(make):
    rows, rates, clicks = log(300_000, 0.005)
    kept = (clicks == 1) | (np.random.default_rng(3).random(len(rows)) < 0.02)
    model = fitted(make(FIELDS), rows[kept], clicks[kept], np.where(clicks[kept], 1, 50), epochs=2)
    assert model.score_many(rows[:5000]).mean() == pytest.approx(rates.mean(), rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("order", [["click"], ["ad", "site"], []], ids=str)
@pytest.mark.parametrize("has_learned", [False, True])
def test_a_sorted_file_of_many_blocks_gives_a_calibrated_model(tmp_path, monkeypatch, order, has_learned):
    monkeypatch.setattr(block_cache, "BUFFER_ENTRIES", 30_000)
    rows, rates, clicks = log(200_000)
    for number, start in enumerate(range(0, len(rows), 10_000)):  # small files make small blocks
        part = rows.assign(click=clicks, weight=2).sort_values(order, kind="stable")[start : start + 10_000]
        part.to_csv(tmp_path / f"{number:02}.csv", index=False)
    model, data = pyfmrt.FFM(FIELDS), pyfmrt.read(tmp_path / "*.csv", label="click", weight="weight")
    if has_learned:
        model.learn({"site": 0}, 0)
    assert [epoch["rows"] for epoch in model.fit(data, epochs=2)] == [len(rows)] * 2
    assert model.stats()["rows"] == 2 * len(rows) + has_learned
    assert model.score_many(rows).mean() == pytest.approx(rates.mean(), rel=0.03)
    assert error(model) < 0.2


@pytest.mark.parametrize("has_room", [True, False])
def test_a_short_file_that_repeats_is_shuffled_whole_if_there_is_room(tmp_path, monkeypatch, has_room):
    monkeypatch.setattr(block_cache, "BUFFER_ENTRIES", 3000)
    rows, _, clicks = log(1000)
    for number in range(3):
        rows.assign(click=clicks).to_csv(tmp_path / f"{number}.csv", index=False)
    with mock.patch("tempfile.TemporaryFile", side_effect=tempfile.TemporaryFile if has_room else OSError) as opened:
        data, model = pyfmrt.read(tmp_path / "*.csv", label="click"), pyfmrt.FFM(FIELDS)
        model.fit(data)
        assert opened.call_count == 0
        assert [epoch["rows"] for epoch in model.fit(data, epochs=3)] == [3000] * 3
    assert opened.call_count == 1


@pytest.mark.parametrize("sampled_valid", [False, True])
def test_the_validation_loss_is_that_of_evaluate_under_negative_rate(sampled_valid):
    def sampled(rows, clicks):
        kept = (clicks == 1) | (np.arange(len(rows)) % 10 == 0)
        return rows[kept], clicks[kept]

    valid, model = log(20_000, seed=1)[::2], pyfmrt.FFM(FIELDS, negative_rate=0.1)
    valid = sampled(*valid) if sampled_valid else valid
    history = model.fit(*sampled(*log(20_000)[::2]), valid=valid)
    (kept,) = (epoch for epoch in history if epoch["kept"])
    assert kept["valid_loss"] == pytest.approx(pyfmrt.evaluate(model, *valid)["logloss"], rel=1e-6)


LEAKS = {
    "the opposite": ("categorical", lambda clicks, luck: 1 - clicks),
    "a status": ("categorical", lambda clicks, luck: np.where(clicks, "sale", np.where(luck < 0.5, "seen", "lost"))),
    "a time of the click": ("categorical", lambda clicks, luck: np.where(clicks, luck.astype(str), "")),
    "seconds watched": ("numeric", lambda clicks, luck: 7 * (clicks + luck)),
}


@pytest.mark.parametrize("leak", LEAKS)
def test_a_field_that_gives_the_label_away_is_named(leak):
    (rows, _, clicks), (kind, values) = log(3000), LEAKS[leak]
    rows = rows.assign(odd=values(clicks, np.random.default_rng(4).random(len(rows))), request=range(len(rows)))
    with pytest.warns(UserWarning, match="'odd' gives the label away") as said:
        pyfmrt.FM({**dict.fromkeys(rows, "categorical"), "odd": kind}).fit(rows, clicks)
    assert len(said) == 1


def test_rows_without_a_click_are_named():
    rows, _, clicks = log(300)
    with pytest.warns(UserWarning, match="none of the 300 training rows is a click"):
        pyfmrt.FM(FIELDS).fit(rows, 0 * clicks)
    with pytest.warns(UserWarning, match="none of the 300 validation rows is a click"):
        pyfmrt.FM(FIELDS).fit(rows, clicks, valid=(rows, 0 * clicks))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        pyfmrt.FM(FIELDS).learn_many(rows, 0 * clicks)  # a stream has such stretches
