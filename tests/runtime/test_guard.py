"""The publish guard, `rollback`, and `pyfmrt inspect` of a feed."""

import copy
import itertools
import shutil

import numpy as np
import pytest

import pyfmrt
from pyfmrt import InputError, Replica, Runtime
from support.commands import refusal, succeeds
from support.helpers import ROOT
from support.runtimes import crashed_copy, die_at_call, flip_byte, start_child, status_of

FIELDS = ["site", "ad", "user"]


def traffic(count, seed, boost=1.0):
    """Clicks at 2% to 10% by the ad, times `boost`."""
    random = np.random.default_rng(seed)
    values = random.integers([10, 5, 200], size=(count, 3))
    labels = random.random(count) < 0.02 * (1 + values[:, 1]) * boost
    return [dict(zip(FIELDS, row, strict=True)) for row in values.tolist()], labels.tolist()


PROBES = traffic(100, 0)[0]


def learn(runtime, *arguments):
    for row, label in zip(*traffic(*arguments), strict=True):
        runtime.learn(row, label)
    return runtime


def served(feed):
    with Replica(feed, refresh_every=None) as replica:
        return replica.model


def mean(scorer):
    return scorer.score_many(PROBES).mean()


@pytest.fixture
def now():
    return [1.8e9]


@pytest.fixture
def feed(tmp_path):
    return tmp_path / "feed"


@pytest.fixture
def runtime(tmp_path, feed, now):
    """Its cold start has passed the guard, and its version 3 is calibrated."""
    with Runtime(tmp_path / "state", pyfmrt.FFM(FIELDS), clock=lambda: now[0]) as opened:
        assert [learn(opened, count, count).publish(feed) for count in (0, 200, 5000)] == [1, 2, 3]
        yield opened


@pytest.mark.parametrize("boost", [50, 0], ids=["click spam", "no clicks"])
def test_a_poisoned_model_is_held_back_however_long_it_waits(runtime, feed, now, caplog, boost):
    good = mean(runtime)
    learn(runtime, 3000 if boost else 60_000, 1, boost)
    for held in (1, 2):
        assert (runtime.publish(feed), runtime.stats()["held_versions"], mean(served(feed))) == (3, held, good)
        now[0] += 7200
    assert "held back" in caplog.text
    assert runtime.publish(feed, max_shift=None) == 4 and mean(served(feed)) == mean(runtime)
    assert learn(runtime, 100, 2, boost).publish(feed) == 5


@pytest.mark.parametrize(("seconds", "is_held"), [(60, True), (3000, False)])
def test_small_steps_add_up_within_an_hour(runtime, feed, now, seconds, is_held):
    for step, boost in enumerate((1.5, 2.2, 3.2, 4.5, 6)):
        now[0] += seconds
        learn(runtime, 4000, step, boost).publish(feed)
    assert bool(runtime.stats()["held_versions"]) == is_held


def test_other_traffic_is_no_shift_but_spam_on_a_new_ad_is(runtime, feed):
    rows, labels = traffic(20_000, 1)
    for ad in (4, 0):
        for row, label in zip(rows, labels, strict=True):
            if row["ad"] == ad:
                runtime.learn(row, label)
        runtime.publish(feed)
    assert runtime.stats()["held_versions"] == 0
    for number in range(4000):
        runtime.learn({"site": "bots", "ad": "new", "user": "bot"}, number % 2)
    assert runtime.publish(feed) == 5


@pytest.mark.parametrize("boost", [1, 50])
@pytest.mark.parametrize("end", [Runtime.flush, Runtime.checkpoint])
def test_the_guard_outlasts_a_restart(runtime, feed, tmp_path, end, boost):
    end(learn(runtime, 3000, 1, boost))
    runtime.close()
    with Runtime(tmp_path / "state") as again:
        assert again.publish(feed) == (4 if boost == 1 else 3)


def test_an_erasure_goes_out_without_the_poison_and_costs_no_history(runtime, feed):
    before = served(feed)
    learn(runtime, 3000, 1, 50).forget("user", 7)
    assert (runtime.publish(feed, keep=1), runtime.publish(feed)) == (4, 4)
    after = served(feed)
    assert after.explain({"user": 7})["unseen"] == ["user"] and after.n_features == before.n_features - 1
    assert after.score({"ad": 1, "user": 8}) == before.score({"ad": 1, "user": 8})
    assert runtime.rollback(feed, 2) == 5


def test_a_replaced_model_is_published_and_may_have_a_cold_start(runtime, feed):
    runtime.replace_model(pyfmrt.FM(FIELDS), force=True)
    assert (runtime.publish(feed), learn(runtime, 3000, 1).publish(feed)) == (4, 5)


@pytest.mark.parametrize("kind", [pyfmrt.FFM, pyfmrt.DeepFM])
@pytest.mark.parametrize("fault", ["poison", "a bad model"])
def test_after_a_rollback_it_learns_as_if_nothing_had_happened(tmp_path, feed, kind, fault):
    with Runtime(tmp_path / "state", kind(FIELDS)) as runtime:
        good, unbroken = learn(runtime, 20_000, 1).publish(feed), copy.deepcopy(runtime.model)
        if fault == "poison":
            learn(runtime, 2000, 2, 50)
        else:
            runtime.replace_model(pyfmrt.FM(["site"], on_unknown_field="ignore"), force=True)
        runtime.publish(feed, max_shift=None)
        assert runtime.rollback(feed, good) == 3
        with Runtime(crashed_copy(tmp_path / "state")) as restarted:
            assert mean(restarted) == mean(runtime) == mean(served(feed)) == mean(unbroken)
        start = unbroken.score_many(PROBES)
        steps = [np.abs(learn(own, 300, 3).score_many(PROBES) - start).mean() for own in (runtime, unbroken)]
        assert 0.3 < steps[0] / steps[1] < 2
        assert learn(runtime, 5000, 4, 50).publish(feed) == 3


def test_a_rollback_brings_back_nothing_that_was_erased(runtime, feed):
    runtime.forget("user", 7), runtime.remove_field("site"), runtime.add_field("topic")
    learn_again = [{"user": 7}] * 5
    for row in learn_again:
        runtime.learn(row, 1)
    runtime.publish(feed)
    for version in (3, 2, 5):
        runtime.rollback(feed, version)
        assert list(served(feed).fields) == ["ad", "user", "topic"]
        assert served(feed).explain({"user": 7, "ad": 1})["unseen"] == ["user"]


def test_a_rollback_that_cannot_be_made_changes_nothing(runtime, feed):
    before = mean(runtime)
    runtime.begin_switch(["user"], ["login"])
    runtime.publish(feed)
    with pytest.raises(InputError, match="switch is under way"):
        runtime.rollback(feed, 3)
    runtime.abandon_switch()
    for version, cause in ((4, "middle of a switch"), (9, "not in the feed"), ("3", "version")):
        with pytest.raises(InputError, match=cause):
            runtime.rollback(feed, version)
    assert (mean(runtime), len(list(feed.iterdir()))) == (before, 4)


def test_a_private_model_rolls_back_its_weights_and_not_its_spending(tmp_path, feed):
    model = pyfmrt.FM(FIELDS, buckets=64, optimizer=pyfmrt.DPAdam(3, 1e-6, batch_size=16))
    with Runtime(tmp_path / "state", model) as runtime:
        runtime.publish(feed)
        learn(runtime, 64, 1).publish(feed)
        runtime.rollback(feed, 1)
        assert (mean(runtime), served(feed).privacy_spent()) == (mean(model), (3, 1e-6))
    assert "logloss" not in succeeds("inspect", feed).out


@pytest.mark.slow
def test_a_kill_at_any_step_of_a_hold_an_erasure_and_a_rollback_serves_no_poison(runtime, feed, tmp_path):
    good = mean(runtime)
    learn(runtime, 3000, 1, 50).close()

    def work(folder, number):
        with Runtime(folder / "state") as learner:
            die_at_call(number)
            learner.forget("user", 7)
            learner.flush()
            learner.publish(folder / "feed")
            learner.rollback(folder / "feed", 3)

    for number in itertools.count(0, 2):
        folder = tmp_path / str(number)
        for name in ("state", "feed"):
            shutil.copytree(tmp_path / name, folder / name)
        status = status_of(start_child(work, folder, number))
        with Runtime(folder / "state") as learner:
            learner.publish(folder / "feed")
            model = served(folder / "feed")
            assert mean(model) == pytest.approx(good, rel=0.02)
            assert model.explain({"user": 7})["unseen"] == learner.explain({"user": 7})["unseen"]
            if status == 0:
                assert number > 10 and mean(learner) == mean(model) and model.explain({"user": 7})["unseen"]
                return


def test_inspect_lists_the_versions(runtime, feed, tmp_path):
    runtime.rollback(feed, 3)
    flip_byte(next(feed.glob("delta-*2.delta")), 60)
    lines = succeeds("inspect", feed).out.splitlines()
    assert [line.split()[1:3] for line in lines] == [
        [str(version), "damaged" if version == 2 else "2027-01-15T08:00:00Z"] for version in range(1, 5)
    ]
    assert f"rows 5,200  logloss {runtime.stats()['logloss']:.6g}" in lines[2] and "rollback to 3" in lines[3]
    assert "delta" in succeeds("inspect", next((ROOT / "models" / "stored").rglob("delta-*")).parent).out
    assert "no feed" in refusal("inspect", tmp_path / "state")


@pytest.mark.parametrize(
    "change", [lambda own: own.remove_field("user"), lambda own: own.reconfigure(negative_rate=0.5)]
)
def test_another_change_does_not_let_a_held_model_out(runtime, feed, change):
    assert learn(runtime, 3000, 1, 50).publish(feed) == 3
    change(runtime)
    assert (runtime.publish(feed), runtime.stats()["held_versions"]) == (3, 2)
