"""The read-only settings, `reconfigure` and `feature`."""

import copy
import dataclasses
import itertools
import pickle
import threading

import numpy as np
import pytest

import pyfmrt
from pyfmrt import DPSGD, FFM, FM, SGD, AdaGrad, Adam, DeepFM, DPAdam, InputError

FIELDS = ["user", "ad"]
RULES = [AdaGrad(), AdaGrad(per_weight=True), SGD(), Adam(), SGD(adaptive_l2=True)]


def log(count=600, seed=0):
    random = np.random.default_rng(seed)
    users, ads = random.zipf(1.5, count) % 60, random.integers(0, 8, count)
    rows = [{"user": f"u{user}", "ad": f"a{ad}"} for user, ad in zip(users, ads, strict=True)]
    return rows, (random.random(count) < 0.1 + 0.05 * ads).astype(float)


ROWS, LABELS = log()


def trained(kind=FFM, **options):
    model = kind(FIELDS, **options)
    model.learn_many(ROWS, LABELS)
    return model


def test_settings_are_read_and_not_assigned():
    given = {"k": 3, "optimizer": SGD(), "negative_rate": 0.5, "max_features": 9, "min_count": 2, "task": "binary"}
    model = FM(**given)
    for name, value in given.items():
        assert getattr(model, name) == getattr(model.freeze(), name) == value
        with pytest.raises(AttributeError, match="reconfigure"):
            setattr(model, name, value)


def test_a_pickle_whose_extras_have_those_names_loads():
    model = trained()
    vars(model).update(k="mine", optimizer="mine")  # as an assignment did before they were settings
    for loaded in (pickle.loads(pickle.dumps(model)), copy.copy(model)):
        assert (loaded.k, vars(loaded)["k"], loaded.score(ROWS[0])) == (4, "mine", model.score(ROWS[0]))


@pytest.mark.parametrize("kind", [FM, FFM, DeepFM])
def test_any_rule_follows_any_other(kind):
    for before, after in itertools.permutations(RULES if kind is FM else RULES[:-1], 2):
        model = trained(kind, optimizer=before)
        scores, uses = model.score_many(ROWS), model.feature("ad", "a1")["uses"]
        model.reconfigure(optimizer=after)
        assert (model.optimizer, model.feature("ad", "a1")["uses"]) == (after, uses)
        assert np.array_equal(model.score_many(ROWS), scores)
        loaded = copy.copy(model)
        assert np.array_equal(model.learn_many(ROWS, LABELS), loaded.learn_many(ROWS, LABELS))
        assert 0 < np.abs(model.score_many(ROWS) - scores).mean() < 0.1


def test_new_rates_apply_and_the_state_stays():
    model, twin = trained(), trained()
    model.reconfigure(optimizer=AdaGrad(0, 0))
    scores = model.score_many(ROWS)
    model.learn_many(ROWS, LABELS)
    assert np.array_equal(model.score_many(ROWS), scores)
    model = trained()
    for changes in ({"min_count": 3, "optimizer": AdaGrad(1, 1)}, {"min_count": 1, "optimizer": AdaGrad()}):
        model.reconfigure(**changes)
    assert np.array_equal(model.learn_many(ROWS, LABELS), twin.learn_many(ROWS, LABELS))


def test_a_new_negative_rate_keeps_the_scores_true():
    rows, labels = log(20_000)
    model = FFM(FIELDS)
    model.learn_many(rows, labels)
    scores = model.score_many(rows)
    model.reconfigure(negative_rate=0.1)
    assert model.score_many(rows) == pytest.approx(scores, rel=1e-9)
    kept = np.flatnonzero((labels == 1) | (np.random.default_rng(1).random(len(rows)) < 0.1))
    model.learn_many([rows[i] for i in kept], labels[kept])
    assert model.score_many(rows).mean() == pytest.approx(labels.mean(), rel=0.1)


def test_a_model_that_has_learned_nothing_is_as_a_new_one():
    model, options = FFM(FIELDS), {"optimizer": Adam(), "negative_rate": 0.2, "max_features": 30, "min_count": 2}
    model.reconfigure(**options)
    assert np.array_equal(model.learn_many(ROWS, LABELS), FFM(FIELDS, **options).learn_many(ROWS, LABELS))


def test_the_cap_falls_rises_and_lifts():
    model = trained()
    count, common = model.n_features, model.feature("user", "u1")
    model.reconfigure(max_features=15)
    assert (model.n_features, model.stats()["evictions"], model.feature("user", "u1")) == (15, count - 15, common)
    for cap, expected in ((20, 20), (None, count)):
        model.reconfigure(max_features=cap)
        model.learn_many(ROWS, LABELS)
        assert (copy.copy(model).max_features, model.n_features) == (cap, expected)


def test_sightings_count_towards_a_new_min_count():
    model = FFM(FIELDS, min_count=9)
    model.learn_many([{"ad": "a"}] * 2, [0, 1])
    model.reconfigure(min_count=3)
    model.learn({"ad": "a", "user": "u"}, 1)
    assert model.feature("ad", "a") and model.feature("user", "u") is None


@pytest.mark.parametrize(
    "bad",
    [{"min_count": 0}, {"negative_rate": 2}, {"optimizer": "sgd"}, {"optimizer": None}, {"optimizer": DPAdam(1, 1e-6)}],
)
def test_a_refusal_changes_nothing(bad):
    model = trained()
    before = pickle.dumps(model)
    with pytest.raises(InputError):
        model.reconfigure(max_features=3, **bad)
    assert pickle.dumps(model) == before


def test_a_frozen_model_is_refused():
    with pytest.raises(InputError, match="only scores"):
        trained().freeze().reconfigure(min_count=2)


def test_privacy_and_its_budget_stay():
    private = DPAdam(1, 1e-6, batch_size=256)
    model = trained(optimizer=private, buckets=64)
    for change in ({"epsilon": 2}, {"epsilon": 0.5}, {"delta": 1e-5}, {"public": ["ids"]}, {"online_share": 0.5}):
        with pytest.raises(InputError, match="fixed"):
            model.reconfigure(optimizer=dataclasses.replace(private, **change))
    with pytest.raises(InputError, match="privacy off"):
        model.reconfigure(optimizer=AdaGrad())
    model.reconfigure(optimizer=DPSGD(1, 1e-6, batch_size=256))
    for row in ROWS[: 3 * 256 - len(ROWS)]:  # fills the batch that was waiting
        model.learn(row, 0)
    assert "3 private steps" in repr(copy.copy(model)) and model.privacy_spent() == (1, 1e-6)
    assert "uses" not in model.feature("ad", "a1")


def test_an_imported_model_takes_new_settings(tmp_path):
    rows = [[(0, i % 5, 1.0), (1, 5 + i % 3, 1.0)] for i in range(60)]
    model = FFM({"0": "id", "1": "id"})
    model.learn_many(rows, LABELS[:60])
    pyfmrt.convert.export_model(model, tmp_path / "model", "xlearn")
    model = pyfmrt.convert.import_model(tmp_path / "model", normalize=False)
    scores = model.score_many(rows)
    assert "uses" not in model.feature("0", 1)
    model.reconfigure(optimizer=Adam(), negative_rate=0.5, max_features=100)
    assert model.score_many(rows) == pytest.approx(scores)
    model.learn_many(rows, LABELS[:60])
    assert copy.copy(model).optimizer == Adam() and model.score_many(rows) != pytest.approx(scores)


def test_other_threads_lose_no_row_and_see_no_wrong_score():
    model, stop, learned, scores = trained(FM, optimizer=AdaGrad(0, 0)), threading.Event(), [], set()

    def repeat(work):
        while not stop.wait(1e-4):
            work()

    works = [
        lambda: learned.append(len(model.learn_many(ROWS, LABELS))),
        lambda: learned.append(bool(model.learn(ROWS[0], 1))),
        lambda: scores.update(model.score_many([ROWS[0]] * 500).round(6)),
    ]
    threads = [threading.Thread(target=repeat, args=[work]) for work in works]
    for thread in threads:
        thread.start()
    try:
        for step in range(30):
            rule = [SGD(0, 0, adaptive_l2=True), Adam(0, 0), AdaGrad(0, 0)][step % 3]
            model.reconfigure(optimizer=rule, negative_rate=1 / (1 + step % 2))
            stop.wait(1e-3)
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert model.stats()["rows"] == len(ROWS) + sum(learned) > len(ROWS) and len(scores) == 1


def test_reconfiguring_from_inside_a_pass_is_refused():
    model = FFM(FIELDS)
    with pytest.raises(InputError, match="inside"):
        model.learn_many((model.reconfigure(min_count=2) or row for row in ROWS), LABELS)
    model.reconfigure(min_count=2)


@pytest.mark.parametrize("kind", [FM, FFM, DeepFM])
def test_features_add_up_to_the_explanation(kind):
    model = trained(kind, k=3)
    assert model.feature("ad", "a1")["uses"] == sum(row["ad"] == "a1" for row in ROWS)
    for each in (model, model.freeze("int8")):
        user, ad, parts = each.feature("user", "u1"), each.feature("ad", "a1"), each.explain({"user": "u1", "ad": "a1"})
        pair = (user["vectors"]["ad"], ad["vectors"]["user"]) if kind is FFM else (user["vectors"], ad["vectors"])
        assert len(pair[0]) == 3 and np.dot(*pair) == pytest.approx(parts["pairs"]["user", "ad"])
        assert ad["linear"] == parts["features"]["ad"] and ("uses" in ad) == (each is model)


def test_a_feature_that_is_absent_or_not_one():
    model = trained(k=0)
    assert model.feature("ad", "new") is model.feature("ad", None) is None
    assert model.feature("ad", "a1")["vectors"] == {"user": [], "ad": []}
    for field, token in (("site", "a1"), ("ad", ["a1", "a2"])):
        with pytest.raises(InputError):
            model.feature(field, token)
