"""The scikit-learn estimators, under its own checks and in its own tools."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, parametrize_with_checks

import pyfmrt
from pyfmrt.integrations.sklearn import (
    DeepFMClassifier,
    DeepFMRegressor,
    FFMClassifier,
    FFMRegressor,
    FMClassifier,
    FMRegressor,
)
from support.helpers import bytes_of

KINDS = [FMClassifier, FFMClassifier, FMRegressor, FFMRegressor, DeepFMClassifier, DeepFMRegressor]
ONE_STEP = "a row of weight 2 is one step of twice the gradient, and the row repeated is two steps"
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": ONE_STEP,
    "check_sample_weight_equivalence_on_sparse_data": ONE_STEP,
}
CHECKS = parametrize_with_checks([kind() for kind in KINDS], expected_failed_checks=lambda _: EXPECTED_FAILURES)


# As a list: scikit-learn 1.7 gives a generator, which pytest warns of.
@pytest.mark.parametrize(CHECKS.args[0], list(CHECKS.args[1]), **CHECKS.kwargs)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kind", KINDS)
def test_names_of_columns_are_checked(kind):
    check_dataframe_column_names_consistency(kind.__name__, kind())


def pairs(count=3000):
    """Generated rows whose label depends on a pair of columns, and on neither alone."""
    site, ad = np.random.default_rng(0).integers(4, size=(2, count))
    return pd.DataFrame({"site": [f"s{number}" for number in site], "ad": ad}), np.where((site + ad) % 2, "yes", "no")


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame])
def test_a_frame_gives_the_model_that_pyfmrt_would(table):
    columns = {"site": ["a", "b", None] * 20, "ad": [1, 2, 3] * 20, "bid": [0.1, np.nan, 2.0] * 20, "age": [5, 50] * 30}
    labels, weights = [0, 1, 1, 0] * 15, np.arange(60) / 30
    estimator = FFMClassifier({"age": "binned"}, epochs=2, random_state=7).fit(table(columns), labels, weights)
    model = pyfmrt.FFM({"site": "categorical", "ad": "categorical", "bid": "numeric", "age": "binned"}, seed=7)
    model.fit(table(columns), labels, weights, epochs=2)
    assert bytes_of(estimator.model_) == bytes_of(model)
    row = {name: column[0] for name, column in columns.items()}
    assert estimator.predict_proba(table(columns))[0, 1] == pytest.approx(model.score(row))
    assert estimator.decision_function(table(columns))[0] == pytest.approx(model.score(row, raw=True))


def test_a_matrix_gives_an_ffm_its_columns_by_field():
    matrix = scipy.sparse.csr_matrix(np.array([[1, 0, 2.0], [0, 3, 1], [0, 0, 0]] * 10))
    estimator = FFMRegressor(["ad", "ad", "site"]).partial_fit(matrix, [1, 2, 0] * 10)
    rows = [[(0, 0, 1), (1, 2, 2)], [(0, 1, 3), (1, 2, 1)], []] * 10
    model = pyfmrt.FFM({"0": "id", "1": "id"}, task="regression")
    model.learn_many(rows, [1, 2, 0] * 10)
    assert bytes_of(estimator.model_) == bytes_of(model)
    assert estimator.predict(matrix.toarray()).tolist() == model.score_many(rows).tolist()
    stored_twice = scipy.sparse.csr_matrix(([0.5, 0.5, 2.0], [0, 0, 2], [0, 3]), shape=(1, 3))
    assert estimator.predict(stored_twice)[0] == model.score(rows[0])
    assert stored_twice.nnz == 3


def test_a_deepfm_takes_its_settings_and_a_matrix_by_field():
    options = {"hidden": (4, 2), "buckets": 16, "optimizer": pyfmrt.Adam()}
    estimator = clone(DeepFMClassifier(["ad", "ad", "site"], **options))
    estimator.partial_fit(np.array([[1, 0, 2.0], [0, 3, 1]] * 10), [1, 0] * 10)
    model = pyfmrt.DeepFM({"0": "id", "1": "id"}, **options)
    model.learn_many([[(0, 0, 1), (1, 2, 2)], [(0, 1, 3), (1, 2, 1)]] * 10, [1, 0] * 10)
    assert bytes_of(estimator.model_) == bytes_of(model)


@pytest.mark.parametrize("call", ["fit", "partial_fit"])
def test_a_private_optimizer_is_refused(call):
    estimator = DeepFMClassifier(buckets=16, optimizer=pyfmrt.DPAdam(3, 1e-6))
    with pytest.raises(pyfmrt.InputError, match="would spend the budget again"):
        getattr(estimator, call)(*pairs(50))
    assert not hasattr(estimator, "classes_")


@pytest.mark.parametrize("estimator", [FMClassifier(), FFMClassifier([0] * 4 + [1] * 4)])
def test_a_grid_search_over_a_pipeline_finds_that_pairs_matter(estimator):
    name = type(estimator).__name__.lower()
    search = GridSearchCV(make_pipeline(OneHotEncoder(), estimator), {f"{name}__k": [0, 4]}, scoring="roc_auc", cv=2)
    linear, paired = search.fit(*pairs()).cv_results_["mean_test_score"]
    assert linear < 0.6 and paired > 0.99
    assert search.predict(pairs()[0]).tolist() == pairs()[1].tolist()


def test_several_classes_work_through_one_vs_rest():
    frame, _ = pairs(400)
    with pytest.warns(UserWarning, match="'site' gives the label away"):
        assert OneVsRestClassifier(FMClassifier()).fit(frame, frame["site"]).score(frame, frame["site"]) == 1


def test_floats_that_are_ids_counts_or_times_are_no_magnitudes():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "user": random.integers(1000, 1300, 2000),
            "seen": random.lognormal(3, 2, 2000).round(),
            "floor": random.integers(200, size=2000),
            "bid": random.random(2000),
        }
    ).mask(random.random((2000, 4)) < 0.1)
    frame["ad_id"], frame["ts"] = random.integers(50, size=2000) * 1.0, 1.7e9 + np.arange(2000) * 9.5
    kinds = FMClassifier(epochs=1).fit(frame, random.random(2000) < 0.3).model_.fields
    assert list(kinds.values()) == ["categorical", "binned", "numeric", "numeric", "categorical", "time"]


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame])
def test_fit_stops_early_on_noise_and_goes_on_while_it_gains(table):
    random = np.random.default_rng(0)
    user, ad = random.integers(30, size=(2, 1500))
    frame = table({"user": user, "ad": ad})
    noise, signal = (FMClassifier().fit(frame, y) for y in (random.random(1500) < 0.3, (user + ad) % 2))
    assert noise.n_iter_ < 3 < signal.n_iter_
    assert signal.model_.stats()["rows"] == 1500 * signal.n_iter_


def test_partial_fit_goes_on_where_it_stopped():
    frame, labels = pairs(200)
    whole, parts = FMClassifier().partial_fit(frame, labels), FMClassifier()
    parts.partial_fit(frame[:1], labels[:1], classes=["yes", "no"])
    parts = pickle.loads(pickle.dumps(parts)).partial_fit(frame[1:], labels[1:])
    assert bytes_of(parts.model_) == bytes_of(whole.model_)


def test_an_array_can_stand_for_the_frame():
    frame, labels = pairs(200)
    estimator = FMClassifier().fit(frame, labels)
    with pytest.warns(UserWarning, match="feature names"):
        assert estimator.predict_proba(frame.to_numpy()).tolist() == estimator.predict_proba(frame).tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fitted, X, y: fitted.partial_fit(X, ["maybe", *y[1:]]), "'maybe' is not one of"),
        (lambda fitted, X, y: fitted.partial_fit(X, y, classes=["a", "b"]), "at first"),
        (lambda fitted, X, y: fitted.partial_fit(X, y, sample_weight=-np.ones(len(y))), "a weight must"),
        (lambda fitted, X, y: fitted.fit(X.assign(bid=np.inf), y), "row 0"),
        (lambda fitted, X, y: fitted.fit(X[["ad"]], y[1:]), "50 rows but 49 labels"),
        (lambda fitted, X, y: fitted.fit(X, X["site"]), "4 classes"),
    ],
)
def test_a_refused_call_changes_nothing(call, message):
    frame, labels = pairs(50)
    fitted = FMClassifier().fit(frame, labels)
    before = pickle.dumps(fitted)
    with pytest.raises(pyfmrt.InputError, match=message):
        call(fitted, frame, labels)
    assert pickle.dumps(fitted) == before


@pytest.mark.parametrize(
    ("fields", "rows", "message"),
    [
        ({"bid": "numeric"}, pd.DataFrame({"ad": [1, 2]}), "no column 'bid'"),
        (["ad"], pd.DataFrame({"ad": [1, 2]}), "maps names"),
        ([0], np.eye(2), "each of its 2 columns"),
        ([0, [1]], np.eye(2), "each of its 2 columns"),
        ({"ad": "numeric"}, np.eye(2), "each of its 2 columns"),
        (None, scipy.sparse.eye(2, 2000), "group the columns"),
    ],
)
def test_fields_must_fit_the_columns(fields, rows, message):
    with pytest.raises(pyfmrt.InputError, match=message):
        FFMClassifier(fields).fit(rows, [0, 1])
