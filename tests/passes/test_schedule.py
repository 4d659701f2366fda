"""How `fit` anneals its rates, and what the validation loss does to them and to L2."""

import numpy as np
import pandas as pd
import pytest

import pyfmrt
from pyfmrt.passes import schedule
from pyfmrt.passes.schedule import Schedule
from support.helpers import bytes_of

FIELDS = ["user", "item"]


def ratings(count, seed):
    """Generated tastes of rank 2, with too few rows for each user."""
    users, items = np.random.default_rng(0).normal(size=(2, 300, 2))
    random = np.random.default_rng(seed)
    rows = pd.DataFrame({name: random.integers(300, size=count) for name in FIELDS})
    logits = (users[rows["user"]] * items[rows["item"]]).sum(axis=1)
    return rows, (random.logistic(size=count) < logits).astype(int)


def after(losses, factor_l2=3e-5):
    followed = Schedule(factor_l2)
    for train_loss, valid_loss in losses:
        followed.follow(train_loss, valid_loss)
    return followed.at(0, tokens=10)


def test_the_rates_fall_over_the_end_of_an_epoch():
    start, middle, late, end = (Schedule(3e-5).at(share, 10).rate_scale for share in (0, 0.5, 0.9, 1))
    assert start == middle > 1 > late > 0.05 > end > 0


def test_l2_rises_while_the_model_overfits_and_falls_while_it_does_not():
    first = [(0.5, 0.5)]
    assert after([]).min_factor_l2 == after([*first, (0.4, 0.41)]).min_factor_l2 == 0
    rising = [after(losses).min_factor_l2 for losses in (first, [*first, (0.4, 0.49)], [*first, (0.4, 0.52)])]
    assert 0 < rising[0] < rising[1] < rising[2]
    assert after([*first, (0.4, 0.52)], factor_l2=0).min_factor_l2 == 0


def test_the_rates_halve_only_when_overfitting_has_cost_the_best_loss():
    full, wary = after([]).rate_scale, after([(0.5, 0.5)]).rate_scale
    assert after([(0.5, 0.5), (0.4, 0.52)]).rate_scale == wary / 2
    assert after([(0.5, 0.5), (0.4, 0.49)]).rate_scale == wary < full
    assert after([(0.5, 0.5), (0.3, 0.3), (0.29, 0.31)]).rate_scale == full


def test_losses_that_say_nothing_change_nothing():
    assert after([(None, 0.5), (0.5, None), (0.0, 0.0)]) == after([])
    assert after([(0.5, 0.5), (0.5, 0.6)]) == after([(0.5, 0.5)])


@pytest.mark.parametrize("kind", [pyfmrt.FM, pyfmrt.FFM])
def test_rising_l2_lowers_the_loss_on_other_rows(kind, monkeypatch):
    def loss():
        model, valid = kind(FIELDS, k=8), ratings(5000, 2)
        (kept,) = (epoch for epoch in model.fit(*ratings(20_000, 1), valid=valid) if epoch["kept"])
        assert kept["valid_loss"] == pytest.approx(pyfmrt.evaluate(model, *valid)["logloss"])
        return pyfmrt.evaluate(model, *ratings(20_000, 3))["logloss"]

    rising = loss()
    monkeypatch.setattr(schedule, "_L2_STEP", 0)
    assert rising < loss() - 0.005


@pytest.mark.parametrize("factor_l2", [0, 0.05])
def test_an_l2_that_is_off_or_strong_is_kept(factor_l2, monkeypatch):
    def fitted():
        model = pyfmrt.FFM(FIELDS, optimizer=pyfmrt.AdaGrad(factor_l2=factor_l2))
        history = model.fit(*ratings(5000, 1), valid=ratings(500, 2), epochs=3)
        return [epoch["valid_loss"] for epoch in history]

    losses = fitted()
    monkeypatch.setattr(schedule, "_L2_STEP", 0)
    assert losses == fitted()


def test_a_fitted_model_learns_on_by_its_own_settings(make, tmp_path):
    model = make(FIELDS)
    model.fit(*ratings(3000, 1), valid=ratings(500, 2))
    model.save(tmp_path / "model.fmrt")
    loaded = pyfmrt.load(tmp_path / "model.fmrt")
    assert loaded._engine.settings == make(FIELDS)._engine.settings
    for learner in (model, loaded):
        learner.learn_many(*ratings(500, 3))
    assert bytes_of(model) == bytes_of(loaded)
