"""The River estimators, under its own checks and its own evaluation."""

import pickle

import numpy as np
import pytest
from river import checks, datasets, dummy, evaluate, metrics, preprocessing

import pyfmrt
from pyfmrt.integrations.river import (
    DeepFMClassifier,
    DeepFMRegressor,
    FFMClassifier,
    FFMRegressor,
    FMClassifier,
    FMRegressor,
)
from pyfmrt.passes.metrics import log_losses
from support.helpers import bytes_of
from support.samples import FIELDS, mixed_rows


@pytest.mark.parametrize(
    "kind", [FMClassifier, FFMClassifier, FMRegressor, FFMRegressor, DeepFMClassifier, DeepFMRegressor]
)
@pytest.mark.slow
def test_rivers_checks(kind):
    assert not kind()._unit_test_skips()
    checks.check_estimator(kind())


@pytest.mark.parametrize(
    ("adapter", "kind", "options"),
    [
        (FMClassifier, pyfmrt.FM, {}),
        (FFMClassifier, pyfmrt.FFM, {}),
        (DeepFMClassifier, pyfmrt.DeepFM, {"hidden": (4, 2), "buckets": 16, "optimizer": pyfmrt.Adam()}),
    ],
)
def test_progressive_validation_gives_the_models_own_loss(adapter, kind, options):
    rows, labels = mixed_rows(500)
    estimator, model = adapter(FIELDS, **options).clone(), kind(FIELDS, on_unknown_field="ignore", **options)
    loss = evaluate.progressive_val_score(zip(rows, map(bool, labels), strict=True), estimator, metrics.LogLoss())
    expected = log_losses(model.learn_many(rows, labels), np.array(labels)).mean()
    assert loss.get() == pytest.approx(expected)
    assert bytes_of(estimator.model) == bytes_of(model)


def test_in_a_pipeline_it_beats_the_share_of_each_class():
    ours, prior = (
        evaluate.progressive_val_score(datasets.Phishing(), model, metrics.Accuracy()).get()
        for model in (preprocessing.StandardScaler() | FFMClassifier(), dummy.PriorClassifier())
    )
    assert prior < 0.6 and ours > 0.8


def test_a_new_feature_takes_its_kind_from_its_first_value():
    estimator = FMRegressor({"user": "categorical"})
    estimator.predict_one({"unseen": 1})
    estimator.learn_one({"user": 7, "site": "a", 3: 0.5, "gap": None, "late": float("nan")}, 2.0)
    estimator.learn_one({3: 0.5, "late": "text", "tags": ["x", "y"]}, 1.0, w=2)
    kinds = dict.fromkeys(("user", "site", "late", "tags"), "categorical")
    assert estimator.model.fields == {**kinds, "3": "numeric"}
    assert estimator.predict_one({3: 0.5}) == estimator.model.score({"3": 0.5}) != estimator.predict_one({})


@pytest.mark.parametrize(
    "arguments",
    [({"new": float("inf")}, True), ({"new": 1}, "yes!"), ({"new": 1}, True, -1), ({1: 1, "1": 2}, True), ([1], True)],
)
def test_a_refused_row_adds_no_field(arguments):
    estimator = FFMClassifier()
    before = pickle.dumps(estimator)
    with pytest.raises(pyfmrt.InputError):
        estimator.learn_one(*arguments)
    assert pickle.dumps(estimator) == before


def test_a_private_optimizer_is_refused():
    with pytest.raises(pyfmrt.InputError, match="learn a row more than once"):
        FMClassifier(FIELDS, buckets=16, optimizer=pyfmrt.DPSGD(3, 1e-6))


def test_memory_usage_counts_the_weights():
    estimator = FMClassifier(k=64)
    before = estimator._raw_memory_usage
    for number in range(2000):
        estimator.learn_one({"user": str(number)}, True)
    assert estimator._raw_memory_usage - before > 2000 * 64 * 4


def test_integers_that_are_ids_or_times_are_no_magnitudes():
    random, estimator = np.random.default_rng(0), FMRegressor()
    effects, errors = random.normal(0, 100, 40), []
    for second, user, area in np.column_stack([range(4000), *random.integers([40, 200], size=(4000, 2)).T]).tolist():
        x = {"user": 7919 * user, "area": area, "ts": 1_700_000_000 + 60 * second}
        errors.append(estimator.predict_one(x) - (y := effects[user] + 3 * area))
        estimator.learn_one(x, y)
        estimator = pickle.loads(pickle.dumps(estimator)) if second == 100 else estimator
    assert estimator.model.fields == {"area": "numeric", "ts": "time", "user": "categorical"}
    assert np.std(errors[-500:]) < 0.5 * effects.std()
