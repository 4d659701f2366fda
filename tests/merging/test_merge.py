"""`pyfmrt.merge`, against the formulas worked out by key."""

import copy
import dataclasses

import numpy as np
import pytest

import pyfmrt
from pyfmrt.scorer import describe
from support.helpers import bytes_of
from support.models import branch, by_key
from support.samples import FIELDS, mixed_rows, trained


def knows(model, row):
    return not model.explain(row)["unseen"]


@pytest.mark.parametrize("optimizer", [pyfmrt.AdaGrad(), pyfmrt.AdaGrad(per_weight=True), pyfmrt.SGD()])
def test_weights_are_means_by_use_and_sums_count_the_start_once(make, optimizer):
    base = make(optimizer=optimizer)
    base.learn_many(*mixed_rows(12))
    models = [branch(base, *mixed_rows(count, seed)) for seed, count in ((1, 10), (2, 25), (3, 60))]
    before = [bytes_of(model) for model in (base, *models)]
    merged = pyfmrt.merge(models, base)
    start, parts, result = by_key(base), [by_key(model) for model in models], by_key(merged)
    assert set(result) == set().union(*parts) > set(start)
    for key, (weights, state) in result.items():
        first = start[key][1] if key in start else {"uses": 0, "linear_sum": 1, "factor_sum": 1, "vector_sums": 1}
        holders = [part[key] for part in parts if key in part]
        uses = [int(theirs["uses"]) - int(first["uses"]) for _, theirs in holders]
        assert state["uses"] == first["uses"] + sum(uses)
        votes = uses if any(uses) else [1] * len(uses)
        for name in ("vectors", "linear"):
            expected = np.average([theirs[name] for theirs, _ in holders], axis=0, weights=votes)
            np.testing.assert_allclose(weights[name], expected, atol=1e-6)
        for name in ("linear_sum", "factor_sum", *["vector_sums"] * getattr(optimizer, "per_weight", False)):
            expected = first[name] + sum(theirs[name] - first[name] for _, theirs in holders)
            np.testing.assert_allclose(state[name], expected, rtol=1e-5)
    totals, start_sum = [describe(model).table.totals for model in models], describe(base).table.totals["bias_sum"]
    assert describe(merged).table.totals["bias"] == pytest.approx(
        np.average([t["bias"] for t in totals], weights=[10, 25, 60])
    )
    assert describe(merged).table.totals["bias_sum"] == pytest.approx(
        sum(t["bias_sum"] for t in totals) - 2 * start_sum
    )
    assert merged.stats()["rows"] == 12 + 10 + 25 + 60
    assert [bytes_of(model) for model in (base, *models)] == before


def test_rounds_in_which_nothing_is_learned_change_nothing(make):
    model = trained(make, min_count=2)
    model.metadata["owner"] = "ads"
    expected = bytes_of(model)
    for _ in range(3):
        model = pyfmrt.merge([copy.deepcopy(model) for _ in range(4)], model)
    assert bytes_of(model) == expected


def test_one_model_comes_back_as_it_was(make):
    base = trained(make)
    model = branch(base, *mixed_rows(50, 1))
    assert bytes_of(pyfmrt.merge([model])) == bytes_of(pyfmrt.merge(iter([model]), base)) == bytes_of(model)
    assert bytes_of(pyfmrt.merge([make(), model, make()], make())) == bytes_of(model)


@pytest.mark.parametrize("kind", [pyfmrt.FM, pyfmrt.FFM])
def test_models_that_began_empty_need_no_base(kind):
    models = [branch(kind(FIELDS), *mixed_rows(100, seed)) for seed in (1, 2)]
    assert bytes_of(pyfmrt.merge(models)) == bytes_of(pyfmrt.merge(models, kind(FIELDS)))


@pytest.mark.parametrize("kind", [pyfmrt.FM, pyfmrt.FFM])
def test_fields_are_matched_by_name_and_pair_terms_keep_their_scale(kind):
    first = branch(kind(), [{"site": "a", "ad": "x"}] * 30, [1] * 30)
    second = branch(kind(), [{"city": "c", "ad": "y", "site": "b", "hour": 3}] * 30, [0] * 30)
    assert describe(first).table.totals["pair_scale"] != describe(second).table.totals["pair_scale"]
    merged = pyfmrt.merge([first, second])
    assert set(merged.fields) == {"site", "ad", "city", "hour"}
    for model, row in ((first, {"site": "a", "ad": "x"}), (second, {"site": "b", "ad": "y", "city": "c"})):
        ours, theirs = (
            {frozenset(pair): value for pair, value in one.explain(row)["pairs"].items()} for one in (merged, model)
        )
        assert ours == pytest.approx(theirs, rel=1e-5)
        assert all(theirs.values())


def test_a_model_without_a_field_has_no_say_in_the_vectors_for_it():
    base = branch(pyfmrt.FFM(["site"]), [{"site": "a"}], [1])
    wider, row = copy.deepcopy(base), {"site": "a", "topic": "golf"}
    wider.add_field("topic")
    wider.learn_many([row] * 20, [1] * 20)
    merged = pyfmrt.merge([branch(base, [{"site": "a"}] * 500, [0] * 500), wider], base)
    assert merged.explain(row)["pairs"] == pytest.approx(wider.explain(row)["pairs"])


def test_what_one_model_erased_stays_erased(make):
    base = trained(make)
    erasing, learning = copy.deepcopy(base), branch(base, *mixed_rows(200, 1))
    erasing.forget("site", "s1")
    erasing.remove_field("ad")
    erasing.add_field("ad")
    erasing.learn({"ad": "new"}, 1)
    for models in ([erasing, learning], [learning, erasing]):
        merged = copy.deepcopy(pyfmrt.merge(models, base))  # through the file's checks
        assert set(by_key(merged)) == set(by_key(erasing))
        assert knows(merged, {"site": "s2", "ad": "new"})
        assert not knows(merged, {"site": "s1"})
        assert not knows(merged, {"ad": "a1"})


def test_the_cap_holds_and_frequent_ids_stay():
    def rows(name):
        return [{"user": f"{name}-{number if number % 3 else 'often'}"} for number in range(300)]

    merged = pyfmrt.merge([branch(pyfmrt.FM(["user"], max_features=50), rows(name), [0] * 300) for name in "abc"])
    assert merged.n_features == 50
    assert all(knows(merged, {"user": f"{name}-often"}) for name in "abc")


def test_sightings_add_up():
    base = branch(pyfmrt.FM(["user"], min_count=5), [{"user": "u"}], [1])
    merged = pyfmrt.merge([branch(base, [{"user": "u"}], [1]) for _ in range(2)], base)
    merged.learn({"user": "u"}, 1)
    assert merged.n_features == 0
    merged.learn({"user": "u"}, 1)
    assert merged.n_features == 1


def test_numbered_rows_keep_their_meaning():
    narrow = branch(pyfmrt.FFM(), [[(0, 1, 1.0), (1, 2, 1.0)]], [1])
    wide = branch(pyfmrt.FFM(), [[(0, 3, 1.0), (1, 4, 1.0), (2, 5, 1.0)]], [1])
    wide.remove_field("1")
    row = [(0, 3, 1.0), (2, 5, 1.0)]
    for models in ([wide], [narrow, wide]):
        assert pyfmrt.merge(models).explain(row)["pairs"] == pytest.approx(wide.explain(row)["pairs"], rel=1e-5)


@dataclasses.dataclass(frozen=True)
class Noised(pyfmrt.AdaGrad):
    """An optimiser that `merge` has not been told of."""


@pytest.mark.parametrize(
    ("models", "base", "message"),
    [
        ([], None, "one or more"),
        (pyfmrt.FM(), None, "a list"),
        ("ctr.fmrt", None, "a list"),
        ([pyfmrt.FM(), "ctr.fmrt"], None, r"models\[1\] is 'ctr.fmrt'"),
        ([pyfmrt.FM()], "ctr.fmrt", "base is"),
        ([pyfmrt.FM(), pyfmrt.FFM()], None, "kind is fm"),
        ([pyfmrt.FM(), pyfmrt.FM(seed=1)], None, "seed is 0"),
        ([pyfmrt.FM()], pyfmrt.FM(k=2), "k is 8"),
        ([pyfmrt.FM(optimizer=pyfmrt.SGD(adaptive_l2=True))], None, "adaptive_l2"),
        ([pyfmrt.Recommender()], None, "an FM, an FFM or a DeepFM"),
        ([pyfmrt.SpaceSwitch(pyfmrt.FM(["a"]), ["a"], ["b"])], None, "finish or abandon the switch first"),
        ([pyfmrt.FM().freeze()], None, "frozen"),
        ([pyfmrt.FM(optimizer=Noised())], None, "has Noised"),
        ([pyfmrt.FM({"a": "numeric"}), pyfmrt.FM({"a": "binned"})], None, "'a' is numeric and also binned"),
        ([pyfmrt.FFM({"a": "id", "b": "id"}), pyfmrt.FFM({"b": "id", "a": "id"})], None, "id field"),
        ([pyfmrt.FM(["a"])], pyfmrt.FM(["b"]), "did not start from"),
        ([pyfmrt.FM(["a"])], branch(pyfmrt.FM(["a"]), [{"a": 1}], [1]), "more rows"),
    ],
)
def test_refusals_name_the_cause(models, base, message):
    with pytest.raises(pyfmrt.InputError, match=message):
        pyfmrt.merge(models, base)


def test_a_missing_or_wrong_base_is_refused():
    def taught(model, users, label=1):
        model = copy.deepcopy(model)
        model.learn_many([{"user": user} for user in users], [label] * len(users))
        return model

    empty = pyfmrt.FM(["user"])
    base = taught(empty, range(50))
    models = [taught(base, range(20)), taught(base, range(60, 80))]
    with pytest.raises(pyfmrt.InputError, match="give it as base"):
        pyfmrt.merge(models)
    with pytest.raises(pyfmrt.InputError, match="did not start from this base"):
        pyfmrt.merge(models, taught(empty, range(50), label=0))
    assert pyfmrt.merge(models, base).stats()["rows"] == 90


def test_a_token_that_a_capped_model_forgot_stays_erased():
    base = pyfmrt.FM(["user"], max_features=100)
    base.learn({"user": "alice"}, 1)
    models = [copy.deepcopy(base) for _ in range(2)]
    models[0].forget("user", "alice"), models[1].learn({"user": "alice"}, 1)
    assert pyfmrt.merge(models, base).n_features == 0
