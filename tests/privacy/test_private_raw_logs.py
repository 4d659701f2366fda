"""Private training at low click rates, and on numbers and labels that nobody has scaled."""

import numpy as np
import pandas as pd
import pytest

import pyfmrt

pytestmark = pytest.mark.slow
OPTIMIZERS = [pyfmrt.DPAdam(3, 1e-6), pyfmrt.DPSGD(3, 1e-6)]
RANDOM = np.random.default_rng(0)
ROWS = pd.DataFrame({"app": RANDOM.integers(20, size=150_000), "ip": RANDOM.integers(5000, size=150_000)})
LIFT = np.asarray(np.where(ROWS["app"] < 4, 3, 0.5))


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=["adam", "sgd"])
@pytest.mark.parametrize("rate", [0.002, 0.998])
def test_a_fit_is_calibrated_when_one_label_is_rare(make, optimizer, rate):
    rare = np.random.default_rng(1).random(len(ROWS)) < 0.002 * LIFT
    model = make(list(ROWS), buckets=1024, optimizer=optimizer)
    model.fit(ROWS, rare if rate < 0.5 else ~rare)
    scores = model.score_many(ROWS)
    assert (scores if rate < 0.5 else 1 - scores).mean() == pytest.approx(rare.mean(), rel=0.25)


def test_online_steps_are_calibrated_at_a_low_click_rate():
    model, random = pyfmrt.FFM(list(ROWS), buckets=1024, optimizer=OPTIMIZERS[0]), np.random.default_rng(2)
    served = [model.learn_many(ROWS, random.random(len(ROWS)) < 0.002 * LIFT).mean() for _ in range(4)]
    assert np.mean(served[1:]) == pytest.approx(0.002, rel=0.2)


@pytest.mark.parametrize(("mean", "unit"), [(1e5, 3e3), (60, 10), (0, 1)])
def test_regression_labels_need_no_scaling(make, mean, unit):
    labels = mean + unit * (LIFT + np.random.default_rng(3).normal(0, 0.3, len(ROWS)))[:40_000]
    model = make(list(ROWS), task="regression", buckets=1024, optimizer=OPTIMIZERS[0])
    model.fit(ROWS[:40_000], labels)
    assert pyfmrt.evaluate(model, ROWS[:40_000], labels)["rmse"] < 0.6 * labels.std()


def test_weights_that_the_noise_would_drown_are_refused_before_anything_is_spent():
    model = pyfmrt.FM(list(ROWS), buckets=16, optimizer=OPTIMIZERS[0])
    with pytest.raises(pyfmrt.InputError, match="public number"):
        model.fit(ROWS[:100], np.arange(100) % 2, np.full(100, 0.01))
    assert model.privacy_spent() == (0, 0)


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=["adam", "sgd"])
def test_raw_numbers_do_no_harm_and_every_copy_scores_them_alike(make, optimizer, tmp_path):
    random = np.random.default_rng(4)
    rows = ROWS[:40_000].assign(views=random.lognormal(9, 3, 40_000), balance=random.normal(0, 1e6, 40_000))
    clicks = random.random(40_000) < 0.1 * LIFT[:40_000]
    losses = []
    for numbers in ({}, {"views": "numeric", "balance": "numeric"}):
        fields = {"app": "categorical", "ip": "categorical", **numbers}
        model = make(fields, buckets=1024, optimizer=optimizer, on_unknown_field="ignore")
        model.fit(rows, clicks)
        losses.append(pyfmrt.evaluate(model, rows, clicks)["logloss"])
    assert losses[1] < losses[0] + 0.015
    model.freeze().save(tmp_path / "model.fmrt")
    rows[:50].to_csv(tmp_path / "rows.csv", index=False)
    copy, scores = pyfmrt.load(tmp_path / "model.fmrt"), model.score_many(rows[:50])
    assert [copy.score(row) for row in rows[:50].to_dict("records")] == pytest.approx(scores, rel=1e-4)
    assert copy.score_many(pyfmrt.read(tmp_path / "rows.csv").load()) == pytest.approx(scores, rel=1e-4)
    assert copy.score_candidates({}, rows[:50]) == pytest.approx(scores, rel=1e-4)
