"""`max_features` and `min_count`, and that nothing leaks in a long life."""

import contextlib
import copy
import itertools
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pyfmrt
from pyfmrt.runtime.state import state
from pyfmrt.scorer import model_snapshot
from support.helpers import bytes_of, run_python
from support.runtimes import ROWS, needs_linux, new_model, resident_bytes, teach

KINDS = [pyfmrt.FM, pyfmrt.FFM]


def holds(model, token, field="id"):
    return not model.explain({field: token})["unseen"]


def learn_ids(model, tokens, **options):
    rows = [{"id": token} for token in tokens]
    model.learn_many(rows, np.arange(len(rows)) % 2, **options)


def stored(model, token):
    """The weights and optimiser state of an id field's token."""
    with model_snapshot(model) as snapshot:
        at = np.flatnonzero(snapshot.keys == token)
        state = snapshot.state(at)
        return [
            snapshot.weights(at)["vectors"].tolist(),
            *(state[name].tolist() for name in sorted({"vector_sums", "uses"} & {*state.dtype.names})),
        ]


@pytest.mark.parametrize("kind", KINDS)
def test_the_cap_holds_and_a_frequent_id_keeps_what_it_learned(kind):
    model = kind(["id"], max_features=1000)
    for number in range(200_000):
        model.learn({"id": number}, 0)
        if number % 50 == 0:
            model.learn({"id": "frequent"}, 1)
            assert model.n_features <= 1000
    assert (model.n_features, model.stats()["evictions"]) == (1000, 199_001)
    assert model.explain({"id": "frequent"})["features"]["id"] > 3 and model.stats()["bytes"] < 1_000_000


@pytest.mark.parametrize("min_count", [1, 2])
@pytest.mark.parametrize(("cap", "frequent"), [(2, 1), (10, 5), (100, 50), (1000, 500), (20_000, 10_000)])
@pytest.mark.slow
def test_frequent_ids_survive_a_flood_in_which_they_never_appear(cap, frequent, min_count):
    model, tokens = pyfmrt.FM(["id"], max_features=cap, min_count=min_count), [f"f{n}" for n in range(frequent)]
    learn_ids(model, tokens * 5)
    learn_ids(model, np.repeat(np.arange(100_000), min_count).tolist())
    assert model.n_features == cap and all(holds(model, token) for token in tokens)


def test_a_frequent_id_survives_rows_with_more_new_ids_than_the_cap():
    model = pyfmrt.FM(["id"], max_features=50)
    learn_ids(model, ["frequent"] * 100)
    learn_ids(model, [list(range(first, first + 80)) for first in range(0, 8000, 80)])
    assert model.n_features == 50 and holds(model, "frequent")


def test_ids_that_become_frequent_during_a_flood_get_in():
    model, flood = pyfmrt.FM(["id"], max_features=1000), itertools.count()
    learn_ids(model, itertools.islice(flood, 5000))
    for _ in range(50):
        learn_ids(model, [token for number in range(200) for token in (f"f{number}", next(flood))])
    learn_ids(model, itertools.islice(flood, 50_000))
    assert sum(holds(model, f"f{number}") for number in range(200)) == 200


def test_stale_ids_make_room_for_those_in_use():
    model = pyfmrt.FM(["id"], max_features=1000)
    learn_ids(model, [f"old{number}" for number in range(1000)] * 20)
    learn_ids(model, [f"new{number}" for number in range(700)] * 200)
    assert sum(holds(model, f"new{number}") for number in range(700)) > 600


@pytest.mark.parametrize("kind", KINDS)
def test_a_reused_slot_starts_clean(kind):
    used, fresh = (kind({"a": "id", "b": "id"}, max_features=100) for _ in range(2))
    used.learn_many([{"a": 2 * number, "b": 2 * number + 1} for number in range(5000)], [1] * 5000, [50] * 5000)
    assert not holds(used, 0, "a") and used.score({"a": 0}) == used.score({})
    for model in (used, fresh):
        model.learn({"a": 0}, 1)  # alone in its row, so only decay moves its vectors
    assert stored(used, 0) == stored(fresh, 0)
    assert used.explain({"a": 0})["features"]["a"] < fresh.explain({"a": 0})["features"]["a"]


@pytest.mark.parametrize("min_count", [2, 3, 300])
def test_an_id_is_admitted_at_its_sighting_and_scoring_is_no_sighting(min_count):
    model = pyfmrt.FFM(["id"], min_count=min_count)
    for _ in range(min_count - 1):
        model.learn({"id": "a"}, 1)
        model.learn({"id": "a"}, 1, weight=0)
        assert model.n_features == 0 and model.score({"id": "a"}) == model.score({})
    model = copy.deepcopy(model)
    model.learn({"id": "a"}, 1)
    assert holds(model, "a")


def test_sightings_are_counted_in_fixed_memory():
    model = pyfmrt.FM(["id"], min_count=3)
    empty = len(bytes_of(model))
    for first, stop in itertools.pairwise([0, 2_000_000, 2_010_000, 2_020_000]):
        learn_ids(model, [*np.arange(first, stop).reshape(-1, 100).tolist(), "rare"])
    assert model.n_features == 1 and holds(model, "rare") and len(bytes_of(model)) < empty + 1000


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_model_admits_and_evicts_as_an_unbroken_one(kind):
    unbroken, resumed = (kind(max_features=150, min_count=2) for _ in range(2))
    for first in range(0, 4000, 500):
        resumed = copy.deepcopy(teach(resumed, first, first + 500))
    assert bytes_of(teach(unbroken, 0, 4000)) == bytes_of(resumed) and resumed.stats()["evictions"] > 100


@pytest.mark.parametrize("cap", [32_000, 36_000, 40_000, 50_000])
def test_evictions_do_not_make_the_index_grow(cap):
    model, sizes = pyfmrt.FM(["id"], max_features=cap), []
    for first in range(0, 6 * cap, 1000):
        learn_ids(model, np.arange(first, first + 1000).reshape(-1, 10).tolist())
        if model.n_features == cap:
            sizes.append(model.stats()["bytes"])
    assert max(sizes) == min(sizes)


def test_the_cap_holds_under_threads():
    model = pyfmrt.FFM(["id"], max_features=500)
    learn_ids(model, ["frequent"] * 1000)
    with ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(learn_ids, model, range(first, 100_000, 2), threads=2) for first in range(2)]
        while not all(job.done() for job in jobs):
            assert copy.deepcopy(model).n_features <= 500 and np.isfinite(model.score_many([{"id": 1}] * 99)).all()
        for job in jobs:
            job.result()
    assert 490 <= model.n_features == copy.deepcopy(model).n_features <= 500 and holds(model, "frequent")


# Each of these runs in a process of its own, and yields after each round of the same work.


def scoring_and_refusals(folder):
    model, token = teach(new_model(), 0, 100), "".join(["a", "token"])
    good, bad = {**ROWS[0], "site": token}, {"site": token, "bid": float("inf")}
    runtime = pyfmrt.Runtime(f"{folder}/state", model)
    references = [sys.getrefcount(item) for item in (good, bad, token)]
    while True:
        for _ in range(50_000):
            model.score(good), runtime.score(good)
        for _ in range(5000):
            for learner in (model, runtime):
                with contextlib.suppress(pyfmrt.InputError):
                    learner.learn(bad, 1)
        assert [sys.getrefcount(item) for item in (good, bad, token)] == references
        yield


def loading_and_swapping(folder):
    model = pyfmrt.FM(["id"], k=256)
    learn_ids(model, range(5000))
    model.save(f"{folder}/model.fmrt")
    assert os.path.getsize(f"{folder}/model.fmrt") > 5_000_000
    while True:
        for turn in range(30):
            model = pyfmrt.load(f"{folder}/model.fmrt", mmap=turn % 2 == 0)
        yield


def ever_new_ids(folder):
    model, ids = pyfmrt.FFM(["id", "other"], max_features=1000), itertools.count()
    while True:
        for number in itertools.islice(ids, 30_000):
            model.learn({"id": f"id-{number}", "other": number}, number % 2)
        yield


def a_whole_deployment(folder):
    os.fsync = lambda _: None  # only to save time
    state.METRICS_WINDOW = 5000  # so that it is full after one round, and not ten
    events, feed, ids = f"{folder}/events", f"{folder}/feed", itertools.count()
    options = {"click_window": 100, "events": events}
    runtime = pyfmrt.Runtime(f"{folder}/state", new_model(max_features=2000), **options)
    runtime.publish(feed)
    replica = pyfmrt.Replica(feed, events=events)
    while True:
        for turn in range(10):
            for number in itertools.islice(ids, 500):
                replica.impression(number, {**ROWS[number % 99], "user": number}, time=number)
                replica.click(number if number % 2 else f"stray {number}", time=number)
            runtime.poll(time=number)
            runtime.publish(feed, snapshot=turn == 0)
            assert replica.refresh()
        runtime.replace_model(runtime.model)
        runtime.checkpoint()
        yield


def growth(work, folder):
    """Of bytes, Python objects and open files, over the last five of ten rounds."""
    rounds = itertools.islice(work(folder), 10)
    sizes = np.array([(resident_bytes(), sys.getallocatedblocks(), len(os.listdir("/proc/self/fd"))) for _ in rounds])
    return sizes[-3:].min(axis=0) - sizes[2:5].max(axis=0)


@needs_linux
@pytest.mark.parametrize("work", [scoring_and_refusals, loading_and_swapping, ever_new_ids, a_whole_deployment])
@pytest.mark.slow
def test_memory_levels_off(work, tmp_path):
    code = f"import sys, test_bounded_memory as tests; print(*tests.growth(tests.{work.__name__}, sys.argv[1]))"
    size, objects, descriptors = map(int, run_python(code, tmp_path).split())
    assert size < 2_000_000 and objects < 2000 and descriptors <= 0
