"""The recommender's arithmetic against NumPy, on every instruction set, and what it learns."""

import importlib

import numpy as np
import pytest

import pyfmrt
from pyfmrt.kernels._dispatch import available
from support.helpers import ROOT, run
from support.portable import key_of
from support.reference import Reference

CONTEXT = {"day": "fri", "mood": {"calm": 0.5, "glad": -2}}


def row_of(user, item, context, features):
    sides = {"context": context, "item": features}
    named = {f"{side}.{name}": value for side, values in sides.items() for name, value in values.items()}
    return {"user": user, "item": item, **named}


def oracle(recommender):
    return Reference(recommender._state.model)


@pytest.mark.parametrize("method", ["pairwise", "ifm"])
@pytest.mark.parametrize(
    ("k", "items", "kinds"), [(1, 30, 30), (20, 200, 5), (32, 150, 150), (32, 4200, 5), (5, 4200, 4200)]
)
def test_scores_are_the_fms_however_the_catalog_is_scanned(method, k, items, kinds):
    recommender = pyfmrt.Recommender(k, method, optimizer=pyfmrt.SGD(0.05, 0.05))
    features = [{"genre": [item % kinds % 3, "any"], "tag": {"x": item % kinds / kinds}} for item in range(items)]
    for item in range(items):
        recommender.add_item(item, features[item])
    for change in (None, "learn", "features", "remove"):
        for event in range({None: 60, "learn": 1}.get(change, 0)):
            recommender.learn(event % 4, event * 7 % items, CONTEXT)
        if change == "features":
            features[0] = {"genre": 2}
            recommender.add_item(0, features[0])
        if change == "remove":
            recommender.remove_item(1)
        ranked = recommender.recommend(1, CONTEXT, n=items, exclude_seen=False)
        scores, reference, some = dict(ranked), oracle(recommender), [0, 7, 14, items // 2, items - 1]
        expected = np.array([reference.raw(row_of(1, item, CONTEXT, features[item])) for item in some])
        expected = 1 - abs(1 - expected) if method == "ifm" else expected
        np.testing.assert_allclose([scores[item] for item in some], expected, atol=1e-5)
        among = dict(recommender.recommend(1, CONTEXT, exclude_seen=False, candidates=some))
        np.testing.assert_allclose([among[item] for item in some], expected, atol=1e-5)
        assert list(scores.values()) == sorted(scores.values(), reverse=True)
        assert len(scores) == items - (change == "remove")
        assert recommender.recommend(1, CONTEXT, n=7, exclude_seen=False) == ranked[:7]


@pytest.mark.parametrize("k", [3, 32, 40])
def test_a_pairwise_step_follows_the_slope_of_its_loss(k):
    recommender = pyfmrt.Recommender(k, optimizer=pyfmrt.SGD(0.5, 0.5, 0, 0), negatives=1)
    features = {"a": {"genre": ["x", "y"]}, "b": {"genre": {"z": 2}, "brand": "q"}}
    for item in "ab":
        recommender.add_item(item, features[item])
    for user, item in ["ua", "vb", "vb", "vb"]:
        recommender.learn(user, item, CONTEXT)
    before = oracle(recommender)
    recommender.learn("u", "a", CONTEXT)
    after, (chosen, other) = oracle(recommender), (row_of("u", item, CONTEXT, features[item]) for item in "ab")
    paces = {
        before.find(key_of(*token)): pace for *token, pace in [("user", "u", 8), ("item", "a", 1), ("item", "b", 1)]
    }

    def loss():
        return np.log1p(np.exp(before.raw(other) - before.raw(chosen)))

    assert np.count_nonzero(before.vectors != after.vectors) == 10 * k
    for old, new in [(before.vectors, after.vectors), (before.linear, after.linear)]:
        for place in np.ndindex(old.shape):
            start, value = loss(), old[place]
            old[place] += 1e-6
            slope = (loss() - start) / 1e-6
            old[place] = value
            rate = 0.5 * paces.get(place[0], 0.04)
            assert value - new[place] == pytest.approx(rate * slope, rel=1e-3, abs=3e-7)


def test_ifm_takes_the_steps_of_the_paper():
    """Written from the paper's formulas, with the sign of the lambda step corrected, over a whole copy of the model."""
    recommender, eta = pyfmrt.Recommender(6, "ifm"), 0.004
    events = [(event % 3, event % 4, {"day": {"x": 1 + event % 2 * 4}}) for event in range(24)]
    for event in events[:12]:
        recommender.learn(*event)
    start = oracle(recommender)
    l2 = start.totals["penalties"]
    w0, w, v = start.totals["bias"], start.linear, start.vectors[:, 0]
    old_w0, old_w, old_v = l2["previous_bias"], start.previous_linear, start.previous_vectors[:, 0]
    lambdas = first = np.array([l2["bias"], l2["linear"], *l2["factors"]])
    assert first == pytest.approx([2, 8, *[16] * 6], abs=0.01)
    for user, item, context in events[12:]:
        recommender.learn(user, item, context)
        x = np.zeros(len(w))
        for _, at, value in start.terms(row_of(user, item, context, {}))[0]:
            x[at] = value
        s, used = x @ v, x != 0
        e = 1 - (w0 + x @ w + (s**2 - x**2 @ v**2).sum() / 2)
        slopes = np.array([old_w0, x @ old_w, *(s * (x @ old_v) - x**2 @ (v * old_v))])
        lambdas = np.maximum(0, lambdas - 4 * eta**2 * e * slopes)
        old_w0, old_w, old_v = w0, w, v
        w0 = w0 + 2 * eta * (e - lambdas[0] * w0)
        w = w + used * 2 * eta * (e * x - lambdas[1] * w)
        v = v + used[:, None] * 2 * eta * (e * x[:, None] * (s - x[:, None] * v) - lambdas[2:] * v)
    end = oracle(recommender)
    l2 = end.totals["penalties"]
    np.testing.assert_allclose([l2["bias"], l2["linear"], *l2["factors"]] - first, lambdas - first, rtol=1e-3)
    np.testing.assert_allclose(end.vectors[:, 0], v, atol=1e-6)
    np.testing.assert_allclose([end.totals["bias"], *end.linear], [w0, *w], atol=1e-6)


@pytest.mark.parametrize("name", [name for name in available() if name != pyfmrt.simd()])
@pytest.mark.slow
def test_the_other_instruction_sets(name):
    options = ["-q", "-x", "-p", "no:cacheprovider", "-k", "scanned or step"]
    result = run("-m", "pytest", __file__, *options, env={"PYFMRT_SIMD": name})
    assert result.returncode == 0, result.stdout


def test_ifm_prefers_a_score_near_one_to_a_higher_one():
    recommender = pyfmrt.Recommender(4, "ifm", fields={"size": "numeric"}, optimizer=pyfmrt.SGD(0.1, 0, 0, 0))
    recommender.add_item("usual", {"size": 1})
    for _ in range(100):
        recommender.learn("u", "usual")
    recommender.add_item("huge", {"size": 50})
    assert oracle(recommender).raw(row_of("u", "huge", {}, {"size": 50})) > 5
    assert [item for item, _ in recommender.recommend("u", exclude_seen=False)] == ["usual", "huge"]


def test_side_features_and_context_rank_an_item_with_no_events_for_a_new_user():
    recommender, random = pyfmrt.Recommender(), np.random.default_rng(0)
    for item in range(400):
        recommender.add_item(item, {"genre": item % 2})
    for user, item in enumerate(random.integers(400, size=4000).tolist()):
        recommender.learn(user, item, {"genre": item % 2})  # one name on both sides is two fields
    for genre in (0, 1):
        recommender.add_item(f"new {genre}", {"genre": genre})
    for genre in (0, 1):
        (best, high), (_, low) = recommender.recommend("new", {"genre": genre}, candidates=["new 0", "new 1"])
        assert best == f"new {genre}"
        assert high > low + 0.1


def test_the_evaluators_figures_on_a_stream_worked_by_hand():
    recommender = pyfmrt.Recommender()
    for item in "abcd":
        recommender.add_item(item)
    # Nothing is learned, so all items tie: among 4, 3 and 2 candidates, and then 2 again with the new item.
    result = recommender.evaluate([("u", item) for item in "abce"], n=1, window=2, learn=False)
    assert result["recall_curve"] == pytest.approx([1 / 4, 7 / 24, 5 / 12, 1 / 2])
    assert result["recall"] == pytest.approx(35 / 96)
    assert (result["mean_percentile_rank"], result["events"], recommender.stats()["events"]) == (50, 4, 0)
    assert recommender.evaluate([])["recall"] is None


@pytest.mark.parametrize("exclude_seen", [True, False])
def test_the_evaluator_ranks_as_recommend_does_and_only_then_learns(exclude_seen):
    evaluated, by_hand, random = pyfmrt.Recommender(), pyfmrt.Recommender(), np.random.default_rng(0)
    for item in range(30):
        evaluated.learn("first", item)
        by_hand.learn("first", item)
    events = [(f"u{number % 5}", item) for number in range(5) for item in random.permutation(30)[:12].tolist()]
    for recommender in (evaluated, by_hand):
        for number in range(5):
            recommender.learn(f"u{number}", "start")
    hits, percentiles = [], []
    for user, item in events:
        ranked = [name for name, _ in by_hand.recommend(user, n=99, exclude_seen=exclude_seen)]
        hits.append(ranked.index(item) < 10)
        percentiles.append(100 * ranked.index(item) / (len(ranked) - 1))
        by_hand.learn(user, item)
    result = evaluated.evaluate(iter(events), window=1, exclude_seen=exclude_seen)
    assert result["recall_curve"].tolist() == hits
    assert result["mean_percentile_rank"] == pytest.approx(np.mean(percentiles))


@pytest.fixture
def movielens(shared, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    protocol = importlib.import_module("benchmarks.recommender_movielens")
    return protocol, protocol.five_star_events(shared / "data" / "ml-100k")


def test_ifm_reproduces_the_paper_on_movielens(movielens):
    protocol, stream = movielens
    assert list(map(len, stream)) == [4240, 2120, 14841]
    result = protocol.tested(pyfmrt.Recommender(40, "ifm", fields=protocol.FIELDS), stream, epochs=3)
    assert 0.030 <= result["recall"] <= 0.040
    assert result["mean_percentile_rank"] == pytest.approx(32.55, abs=1)


@pytest.mark.parametrize("ids_only", [False, True])
@pytest.mark.slow
def test_the_default_is_well_above_popularity_on_movielens(movielens, ids_only):
    protocol, stream = movielens
    result = protocol.tested(pyfmrt.Recommender(fields=protocol.FIELDS), stream.ids_only() if ids_only else stream)
    assert result["recall"] >= 0.145
    assert result["mean_percentile_rank"] <= 15
    assert protocol.popularity(stream)["recall"] == pytest.approx(0.109, abs=0.001)


@pytest.mark.slow
def test_the_example_and_the_benchmark_run():
    assert "recall@10" in run(ROOT / "examples" / "recommend.py").stdout
    assert "ratio" in run(ROOT / "tools" / "bench", "recommender", "--quick").stdout
