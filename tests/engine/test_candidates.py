"""An auction scores as its merged rows would."""

import pickle
import threading
import types

import numpy as np
import pandas as pd
import pytest

import pyfmrt
from pyfmrt.passes.scoring import encoded_for
from pyfmrt.scorer import engine_of
from support.helpers import run
from support.samples import mixed_rows, trained

ROWS, LABELS = mixed_rows(120, seed=1)
CONTEXT = {"site": "s1", "age": 30, "bid": 0.5, "tags": ["t1", "t2"]}
ADS = [{name: row[name] for name in ("ad", "item", "price") if name in row} for row in ROWS]


def assert_as_merged(model, context, candidates, prepared=None, select=None):
    chosen = candidates if select is None else [candidates[at] for at in select]
    merged = [{**context, **row} if isinstance(row, dict) else context + row for row in chosen]
    scores = model.score_candidates(context, candidates if prepared is None else prepared, select)
    np.testing.assert_allclose(scores, model.score_many(merged), atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"normalize": True}, {"negative_rate": 0.3}, {"task": "regression"}], ids=str)
def test_candidates_as_given_prepared_and_selected(make, options):
    model = trained(make, **options)
    prepared = model.prepare(ADS)
    assert len(prepared) == len(ADS)
    assert_as_merged(model, CONTEXT, ADS)
    for context in (CONTEXT, {}, {"site": "unseen"}, CONTEXT):
        for select in (None, [5, 3, 5, 119], np.array([0], np.uint8), range(100), []):
            assert_as_merged(model, context, ADS, prepared, select)
    assert model.score_candidates(CONTEXT, []).shape == (0,)


@pytest.mark.parametrize(
    "candidates",
    [
        ROWS,
        [{"site": "s2"}, {"site": "s3"}],
        [{"site": None}, {"site": ""}, {"tags": []}, {"bid": 0}, {"site": "unseen"}, {}],
        [{}, {}],
    ],
)
def test_a_candidate_overrides_the_context(make, candidates):
    model = trained(make, normalize=True)
    assert_as_merged(model, CONTEXT, candidates)
    assert_as_merged(model, CONTEXT, candidates, model.prepare(candidates), [1, 0])


def test_numbered_rows_are_concatenated(make):
    model, random = make(dict.fromkeys("abc", "id"), normalize=True), np.random.default_rng(0)
    rows = [
        [(field, int(random.integers(30)), random.choice([1, 0.5])) for field in random.integers(4, size=4)]
        for _ in range(60)
    ]
    model.learn_many([[item for item in row if item[0] < 3] for row in rows[:10]], [0, 1] * 5)
    for context in rows[:5]:
        assert_as_merged(model, context, rows)


def test_more_candidates_than_one_round_holds(make):
    model, candidates = trained(make), ADS * 60
    prepared = model.prepare(candidates)
    for select in (None, None, range(len(candidates) - 1, 0, -1)):
        assert_as_merged(model, CONTEXT, candidates, prepared, select)


def test_prepared_candidates_stay_right_however_the_model_changes(make):
    model = trained(make, on_unknown_field="ignore", max_features=90)
    ads = [{**ad, "late": "x"} for ad in ADS] + [{"ad": "new", "item": 1}]
    prepared = model.prepare(ads)
    for change in (
        lambda: None,
        lambda: model.learn({**CONTEXT, **ads[0]}, 1, weight=50),
        lambda: model.learn_many([ads[-1]] * 20, [1] * 20),
        lambda: model.forget("ad", ads[0]["ad"]),
        lambda: model.add_field("late"),
        lambda: model.learn_many(ads, [1] * len(ads)),
        lambda: model.learn_many([{"site": number // 3} for number in range(900)], [0] * 900),
        lambda: model.fit(ads, [1] + [0] * (len(ads) - 1), valid=(ads, [1] * len(ads))),
        lambda: model.remove_field("price"),
    ):
        change()
        assert_as_merged(model, CONTEXT, ads, prepared)
    assert model.stats()["evictions"] > 0


def test_prepared_candidates_serve_other_models(make):
    models = [trained(make, seed=1), trained(make, seed=2)]
    prepared = models[0].prepare(ADS)
    for model in [*models, models[0].freeze("int8"), models[1].freeze("int8"), trained(pyfmrt.FFM, fields=None)]:
        assert_as_merged(model, CONTEXT, ADS, prepared)


def test_prepared_candidates_do_not_follow_the_callers_rows(make):
    model, ads = trained(make), [{"ad": "a1", "tags": ["t1"]}]
    prepared, expected = model.prepare(ads), model.score(ads[0])
    ads[0]["tags"].append("t2")
    model.add_field("late")  # which has them encoded again
    assert model.score_candidates({}, prepared) == pytest.approx([expected], abs=1e-6)


def test_candidates_from_a_table(make):
    model, table = trained(make), pd.DataFrame(ADS)
    assert_as_merged(model, {**CONTEXT, "ad": "a1"}, table.to_dict("records"), model.prepare(table))


@pytest.mark.parametrize("select", [[120], [-1], [2**63], [2**70], [0.5], [[0]], [True], "01", 3], ids=repr)
def test_a_bad_selection_is_refused(make, select):
    with pytest.raises(pyfmrt.InputError, match="select"):
        trained(make).score_candidates(CONTEXT, ADS, select)


def test_prepared_candidates_take_any_container_and_can_be_pickled(make):
    ads = [{"ad": memoryview(b"a1"), "tags": types.MappingProxyType({"t1": 2})}, {"tags": {"t1", "t2"}}]
    model = trained(make, on_unknown_field="ignore")
    assert_as_merged(model, CONTEXT, ads, pickle.loads(pickle.dumps(model.prepare(ads))))
    assert len(model.prepare([{"ad": "a1", "lock": threading.Lock()}])) == 1


def test_models_that_take_turns_do_not_encode_again(make):
    first, second = trained(make), trained(make, fields=None)
    prepared = first.prepare(ADS)
    encodings = [encoded_for(prepared, engine_of(model)) for model in (first, second) * 2]
    assert encodings[0] is encodings[2] is not encodings[1] is encodings[3]


def test_candidates_that_hide_different_fields_of_the_context_are_each_right(make):
    model, random = trained(make), np.random.default_rng(0)
    context = {"site": "s1", "tags": ["t1", "t2", "t3"], "bid": 0.5, "age": 30}
    own = {"site": "s2", "tags": None, "bid": -2, "age": 70}
    ads = [{"ad": f"a{n % 6}", **{name: own[name] for name in own if random.random() < 0.3}} for n in range(100)]
    prepared, select = model.prepare(ads), random.integers(100, size=40)
    expected = model.score_many([{**context, **ad} for ad in ads])
    assert model.score_candidates(context, prepared) == pytest.approx(expected, abs=1e-6)
    assert model.score_candidates(context, prepared, select) == pytest.approx(expected[select], abs=1e-6)


@pytest.mark.slow
def test_one_candidate_that_hides_a_long_field_does_not_copy_it_into_the_others():
    result = run(
        "-c",
        "import pyfmrt, resource\n"
        "model, context = pyfmrt.FFM(['tags', 'ad']), {'tags': list(range(2000))}\n"
        "ads = model.prepare([{'ad': 0, 'tags': [7]}, *({'ad': number} for number in range(20_000))])\n"
        "before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss\n"
        "model.score_candidates(context, ads)\n"
        "print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / before)",
    )
    assert float(result.stdout) < 1.2, result.stderr  # copies would take 640 MB


def test_selections_from_a_large_set_stay_right_as_the_model_learns(make):
    model, random = trained(make), np.random.default_rng(0)
    ads = [{"ad": f"a{n % 6}", "item": n % 5000, "bid": 1 + n % 2} for n in range(6000)]
    prepared, select, context = model.prepare(ads), random.integers(6000, size=50), {"site": "s1"}
    for _ in range(3):
        rows = [{**context, **ads[at]} for at in select]
        for _ in range(2):  # the second time, the candidates' own pairs are known
            assert model.score_candidates(context, prepared, select) == pytest.approx(model.score_many(rows), abs=1e-6)
        model.learn_many(rows, [1] * 50)
