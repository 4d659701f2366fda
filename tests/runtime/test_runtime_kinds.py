"""Each kind of model and optimiser, through a restart and a feed."""

import functools

import numpy as np
import pytest

import pyfmrt
from pyfmrt import Replica, Runtime
from pyfmrt.data.generated import FIELDS
from support.helpers import bytes_of
from support.runtimes import ROWS, crashed_copy, scores, state_of, teach

DEEP = functools.partial(pyfmrt.DeepFM, FIELDS, k=5, hidden=(9, 4))
MODELS = {
    "DeepFM": DEEP,
    "DeepFM, Adam, capped": lambda: DEEP(optimizer=pyfmrt.Adam(), max_features=60),
    "DeepFM, buckets": lambda: DEEP(buckets=97),
    "DeepFM, growing": lambda: pyfmrt.DeepFM(k=4, hidden=(6,)),
    "FM, Adam": lambda: pyfmrt.FM(FIELDS, optimizer=pyfmrt.Adam()),
    "FFM, Adam, buckets": lambda: pyfmrt.FFM(FIELDS, optimizer=pyfmrt.Adam(), buckets=97),
}
PRICED = [{**row, "price": number % 5} for number, row in enumerate(ROWS[:40])]
CHANGES = [
    lambda learner: teach(learner, 0, 100),
    lambda learner: teach(learner, 100, 103),
    lambda learner: learner.forget("site", ROWS[0]["site"]),
    lambda learner: learner.add_field("price"),
    lambda learner: [learner.learn(row, 1) for row in PRICED[:10]],
    lambda learner: learner.remove_field("user"),
    lambda learner: learner.learn({"site": ROWS[0]["site"], "price": 1}, 0),
]
pytestmark = [pytest.mark.parametrize("kind", MODELS), pytest.mark.filterwarnings("ignore:the model has no field")]


def test_a_replay_from_any_checkpoint_gives_the_model_that_learned_alone(tmp_path, kind):
    model = MODELS[kind]()
    with Runtime(tmp_path / "state", model) as runtime:
        for number, change in enumerate(CHANGES):
            change(model), change(runtime)
            (runtime.checkpoint if number % 3 == 1 else runtime.flush)()
            with Runtime(crashed_copy(tmp_path / "state", str(number))) as again:
                assert state_of(again) == state_of(runtime) and bytes_of(again.model) == bytes_of(model)
                assert scores(again, PRICED) == scores(model, PRICED)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_a_replica_scores_as_the_frozen_learner_after_every_version(tmp_path, kind, dtype):
    feed, ads = tmp_path / "feed", [{"ad": row["ad"], "price": row["price"]} for row in PRICED]
    with Runtime(tmp_path / "state", MODELS[kind]()) as runtime:
        runtime.publish(feed, dtype)
        replica = Replica(feed)
        prepared = replica.prepare(ads)
        for change in CHANGES:
            change(runtime)
            runtime.publish(feed, dtype)
            frozen = runtime.model if dtype == "float32" else runtime.model.freeze(dtype)
            assert replica.refresh() and scores(replica, PRICED) == scores(Replica(feed), PRICED)
            assert scores(replica, PRICED) == scores(frozen, PRICED)
            assert np.array_equal(replica.score_many(PRICED), frozen.score_many(PRICED))
            assert np.array_equal(replica.score_candidates(ROWS[0], prepared), frozen.score_candidates(ROWS[0], ads))
            assert (replica.explain(PRICED[0]), replica.n_features) == (frozen.explain(PRICED[0]), frozen.n_features)
    assert len(list(feed.glob("delta-*"))) == len(CHANGES) - 1


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_switch_is_replayed_and_published_in_every_phase(tmp_path, kind, dtype):
    rows, feed = [{**row, "domain": f"www.{row['site']}"} for row in ROWS[:120]], tmp_path / "feed"
    with Runtime(tmp_path / "state", teach(MODELS[kind](), 0, 100)) as runtime:
        replica = Replica(feed)
        calls = [lambda: runtime.begin_switch(["site"], ["domain"]), runtime.cut_over, runtime.finish_switch]
        for number, call in enumerate(calls):
            call()
            for part in (rows[:60], rows[60:]):
                for at, row in enumerate(part):
                    runtime.learn(row, at % 3 == 0)
                runtime.publish(feed, dtype)
                assert replica.refresh() and scores(replica, rows) == scores(runtime.model.freeze(dtype), rows)
            runtime.flush()
            with Runtime(crashed_copy(tmp_path / "state", str(number))) as again:
                assert state_of(again) == state_of(runtime)
            runtime.checkpoint()
    assert len(list(feed.glob("delta-*"))) == len(calls)
