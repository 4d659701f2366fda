"""Long streams at low click rates. The benchmark runs the same at a hundred million rows."""

import json
from functools import partial

import numpy as np
import pandas as pd
import pytest
from benchmarks import long_streams

import pyfmrt

FIELDS = long_streams.FIELDS
KINDS = {"fm": pyfmrt.FM, "ffm": pyfmrt.FFM, "deepfm": partial(pyfmrt.DeepFM, hidden=(8,))}
KINDS["int16"] = partial(pyfmrt.FFM, dtype="int16")
OPTIMIZERS = [pyfmrt.AdaGrad(), pyfmrt.AdaGrad(per_weight=True), pyfmrt.SGD(), pyfmrt.Adam()]
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=["adagrad", "per_weight", "sgd", "adam"])
def test_scores_stay_at_the_click_rate_for_known_and_new_ids(kind, optimizer):
    model, random = KINDS[kind](FIELDS, optimizer=optimizer), np.random.default_rng(0)
    rows = long_streams.Stream(0.001).rows
    served, clicks, new = [], [], []
    for _ in range(20):
        labels = random.random(len(rows)) < 0.001
        served.append(model.learn_many(rows, labels).mean())
        clicks.append(labels.mean())
        new.append(model.score(dict.fromkeys(FIELDS, "new")))
    assert np.mean(served[5:]) == pytest.approx(np.mean(clicks[5:]), rel=0.03)
    assert np.mean(new[5:]) == pytest.approx(0.001, rel=0.15)


def test_steps_that_float32_cannot_add_are_not_lost(tmp_path):
    model, row, path = pyfmrt.FM(["site"], k=0, optimizer=pyfmrt.SGD(1e-4)), {"site": "busy"}, tmp_path / "form.json"
    model.learn(row, 0)
    pyfmrt.convert.export_model(model, path)
    form = json.loads(path.read_text())
    form["features"][0]["linear"] = form["header"]["totals"]["bias"] = -4
    form["header"]["totals"]["running"]["information"] = 1e5
    path.write_text(json.dumps(form))
    aged = pyfmrt.convert.import_model(path)
    scores = aged.learn_many(pd.DataFrame([row] * 100_000), np.zeros(100_000))
    assert 1e-4 * scores.max() < np.spacing(np.float32(4)) / 2
    assert aged.explain(row)["features"]["site"] + 4 == pytest.approx(-1e-4 * scores.sum(), rel=0.1)


@pytest.mark.parametrize("kind", KINDS)
def test_an_old_model_follows_a_change_nearly_as_fast_as_a_young_one(kind):
    """With ten sites, each has had the clicks that one of 50 has in five times the rows."""
    make = partial(KINDS[kind], FIELDS)
    young, old = (long_streams.clicks_at_age(make, age, 10) for age in (200_000, 6_000_000))
    assert old < 2 * young < 2000


@pytest.mark.parametrize("kind", ["fm", "ffm", "int16"])
def test_an_old_model_still_learns_a_pair_effect_at_a_low_click_rate(kind):
    random = np.random.default_rng(0)
    rows = pd.DataFrame(random.integers(2, size=(500_000, 2)), columns=["site", "ad"])
    model, matches = KINDS[kind](list(rows)), np.asarray(rows["site"] == rows["ad"])
    for lift in [1] * 6 + [4] * 10:
        model.learn_many(rows, random.random(len(rows)) < 0.0005 * np.where(matches, lift, 1))
    scores = model.score_many(rows[:1000])
    assert scores[matches[:1000]].min() > 2.5 * scores[~matches[:1000]].max()
