"""Numbers, labels and weights in any unit, and rows that are far from the others."""

import copy
import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest

import pyfmrt
from support.samples import KINDS

FIELDS = {"site": "categorical", "ad": "categorical", "price": "numeric"}
OPTIMIZERS = {"adagrad": pyfmrt.AdaGrad(), "per_weight": pyfmrt.AdaGrad(per_weight=True), "sgd": pyfmrt.SGD()}
OPTIMIZERS["adam"] = pyfmrt.Adam()
every_optimizer = pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)


@pytest.fixture(params=[*KINDS, "int16"])
def make(request):
    return KINDS.get(request.param, partial(pyfmrt.FFM, dtype="int16"))


def log(count, seed=0):
    """Rows, their logits, and clicks."""
    random = np.random.default_rng(seed)
    rows = pd.DataFrame({"site": random.integers(10, size=count), "ad": random.integers(10, size=count)})
    rows["price"] = random.lognormal(0, 0.6, count)
    logits = np.asarray(rows["site"] % 2 - 0.7 * rows["price"] - 0.5)
    return rows, logits, random.random(count) < 1 / (1 + np.exp(-logits))


ROWS, LOGITS, CLICKS = log(12_000)
TEST_ROWS, TEST_LOGITS, TEST_CLICKS = log(4000, seed=1)


def loss(model, unit=1):
    return pyfmrt.evaluate(model, in_unit(TEST_ROWS, unit), TEST_CLICKS)["logloss"]


def in_unit(rows, unit):
    return rows.assign(price=rows["price"] * unit)


def learned(model, rows=ROWS, labels=CLICKS, weights=None):
    model.learn_many(rows, labels, weights)
    return model


@every_optimizer
def test_the_unit_of_a_number_does_not_matter(make, optimizer):
    losses = [loss(learned(make(FIELDS, optimizer=optimizer), in_unit(ROWS, unit)), unit) for unit in (1, 1e-6, 1e9)]
    without = learned(make(["site", "ad"], optimizer=optimizer, on_unknown_field="ignore"))
    assert max(losses) < min(losses) + 0.002
    assert max(losses) < loss(without) - 0.01


def test_the_values_of_numbered_rows_need_no_scaling():
    def loss_in(unit):
        rows = [[(site, 1), (10, price * unit)] for site, price in zip(ROWS["site"], ROWS["price"], strict=True)]
        return -np.log(np.abs(1 - CLICKS - pyfmrt.FM().learn_many(rows, CLICKS)))[2000:].mean()

    assert loss_in(1e6) == pytest.approx(loss_in(1), abs=0.002)


def test_a_model_follows_a_change_of_unit(make):
    model = learned(make(FIELDS))
    assert loss(learned(copy.deepcopy(model), in_unit(ROWS, 1e6)), 1e6) < loss(learned(model)) + 0.005


def test_frozen_copies_deltas_and_files_score_as_the_learner_does(make, tmp_path):
    rows, test_rows = in_unit(ROWS, 1e6).to_dict("records"), in_unit(TEST_ROWS, 1e6)[:50]
    with pyfmrt.Runtime(tmp_path / "state", make(FIELDS)) as runtime:
        for start, stop in ((0, 1), (1, 10), (10, 500)):
            for row, click in zip(rows[start:stop], CLICKS[start:stop], strict=True):
                runtime.learn(row, click)
            runtime.publish(tmp_path / "feed", dtype=runtime.model.dtype)
        model, expected = pickle.loads(pickle.dumps(runtime.model)), runtime.score_many(test_rows)
    pyfmrt.convert.export_model(model, tmp_path / "form.json")
    with pyfmrt.Replica(tmp_path / "feed") as replica:
        for other in (replica, model.freeze(model.dtype), pyfmrt.convert.import_model(tmp_path / "form.json")):
            assert other.score_many(test_rows).tolist() == expected.tolist()
    assert model.freeze("int8").score_many(test_rows) == pytest.approx(expected, abs=0.005)


@every_optimizer
@pytest.mark.parametrize(("mean", "unit"), [(1e5, 3e3), (0, 1e-4), (60, 1)])
def test_the_unit_and_the_mean_of_regression_labels_do_not_matter(make, optimizer, mean, unit):
    model = learned(make(FIELDS, task="regression", optimizer=optimizer), labels=mean + unit * LOGITS)
    assert pyfmrt.evaluate(model, TEST_ROWS, mean + unit * TEST_LOGITS)["rmse"] < 0.25 * unit * LOGITS.std()


@every_optimizer
@pytest.mark.slow
def test_rare_large_labels_are_learned_to_their_mean(make, optimizer):
    rows, random = log(200_000)[0], np.random.default_rng(2)
    revenue = (random.random(len(rows)) < 0.003) * random.exponential(5000, len(rows))
    scores = make(FIELDS, task="regression", optimizer=optimizer).learn_many(rows, revenue)
    assert scores[50_000:].mean() == pytest.approx(revenue[50_000:].mean(), rel=0.15)
    assert scores[50_000:].std() < revenue.std() / 3


STRANGE = {
    "a repeated token": ({"site": [3] * 1000}, 1),
    "many tokens": ({"site": list(range(1000))}, 1),
    "a huge value": ({"price": 1e15}, 1),
    "a huge token weight": ({"ad": {3: -1e12}}, 1),
    "a huge weight": ({}, 1e15),
}


@every_optimizer
@pytest.mark.parametrize("strange", STRANGE)
def test_one_strange_row_does_no_lasting_damage(make, optimizer, strange):
    cells, weight = STRANGE[strange]
    for before in (20, 6000):
        clean = learned(make(FIELDS, optimizer=optimizer), ROWS[:before], CLICKS[:before])
        harmed = copy.deepcopy(clean)
        for label in (0, 1):
            harmed.learn({"site": 3, "ad": 3, "price": 1, **cells}, label, weight)
        losses = [loss(learned(model, ROWS[before:], CLICKS[before:])) for model in (clean, harmed)]
        assert losses[1] < losses[0] + 0.003


@every_optimizer
def test_one_extreme_regression_label_does_no_lasting_damage(make, optimizer):
    model = learned(make(FIELDS, task="regression", optimizer=optimizer), ROWS[:6000], LOGITS[:6000])
    model.learn({"site": 3, "ad": 3, "price": 1}, 1e15)
    assert pyfmrt.evaluate(learned(model, labels=LOGITS), TEST_ROWS, TEST_LOGITS)["rmse"] < 0.25 * LOGITS.std()


@pytest.mark.parametrize("kind", ["ffm", "deepfm"])
@pytest.mark.parametrize("keys_a_row", [1000, 1])
def test_junk_keys_do_not_become_fields(kind, keys_a_row):
    model = learned(KINDS[kind](None), ROWS[["site", "ad"]][:10], CLICKS[:10])
    for first in range(0, 1000, keys_a_row):
        model.learn({"site": 1, **{f"utm_{number}": 1 for number in range(first, first + keys_a_row)}}, 0)
    assert len(model.fields) == (2 if keys_a_row > 1 else 32)
    wide = {f"new {number}": "token" for number in range(40)}
    model.learn(wide, 1)
    model = pickle.loads(pickle.dumps(model))
    model.learn(wide, 1)
    assert model.fields.keys() >= wide.keys()
    model.learn_many([{f"batch {number}": 1 for number in range(40)}] * 2 + [{"once": 1}], [0, 1, 0])
    assert "batch 39" in model.fields and "once" not in model.fields


@every_optimizer
@pytest.mark.parametrize("unit", [1e3, 1e9])
def test_large_online_weights_teach_as_weights_of_one(make, optimizer, unit):
    heavy = learned(make(FIELDS, optimizer=optimizer), weights=np.full(len(ROWS), unit))
    assert loss(heavy) < loss(learned(make(FIELDS, optimizer=optimizer))) + 0.004
