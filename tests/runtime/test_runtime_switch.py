"""A switch under a Runtime, and on its replicas. A bare SpaceSwitch that is given the same calls is the oracle."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest

import pyfmrt
from pyfmrt import InputError, ModelFileError, Replica, Runtime, SpaceSwitch
from pyfmrt.runtime.state import folder
from pyfmrt.storage import container
from pyfmrt.switch import finishing, recovery, tables
from support.runtimes import crashed_copy, flip_byte, full_disk, state_of, wait_until
from support.switches import ARRIVING, RETIRING, both_spaces, switch_in, trained, without

ROWS, LABELS = both_spaces(5000, seed=4, cookies=60)
OLD_ROWS, NEW_ROWS = without(ROWS, ARRIVING), without(ROWS, RETIRING)
QUIET = {"on_unknown_field": "ignore"}
CALLS = {
    "begin": lambda runtime: runtime.begin_switch(RETIRING, ARRIVING),
    "cut_over": Runtime.cut_over,
    "finish": Runtime.finish_switch,
    "abandon": Runtime.abandon_switch,
}
BEFORE = {"begin": [], "cut_over": ["begin"], "finish": ["begin", "cut_over"], "abandon": ["begin"]}

pytestmark = pytest.mark.usefixtures("no_syncing")


def teach(learner, start, stop, rows=ROWS):
    return [learner.learn(rows[number], LABELS[number]) for number in range(start, stop)]


def scores(scorer, rows=ROWS[:60]):
    return [scorer.score(row) for row in rows]


def ready_for(call, tmp_path, model=None, **options):
    """After cut-over it has learned so few rows that both models still count."""
    runtime = Runtime(tmp_path / "state", model or trained(**QUIET), **options)
    for earlier in BEFORE[call]:
        CALLS[earlier](runtime)
        teach(runtime, 0, 100 if earlier == "begin" else 3)
    return runtime


def assert_survives(runtime, tmp_path, name, **options):
    """Once by the journal and once by a checkpoint."""
    for save in (runtime.flush, runtime.checkpoint):
        save()
        wait_until(lambda: not runtime.stats()["checkpointing"])
        with Runtime(crashed_copy(tmp_path / "state", f"{name}-{save.__name__}"), **options) as again:
            assert state_of(again) == state_of(runtime)
            assert again.stats()["last_error"] is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "mode", "horizon", "end"),
    [("ffm", "combine", None, "finish"), ("fm", "select", 500, "finish"), ("linear", "combine", None, "abandon")],
)
def test_it_is_the_bare_switch_and_survives_in_every_phase(tmp_path, kind, mode, horizon, end):
    bare = SpaceSwitch(trained(kind), RETIRING, ARRIVING, mode, horizon=horizon)
    with Runtime(tmp_path / "state", trained(kind)) as runtime:

        def check(name, start, stop, rows):
            assert teach(runtime, start, stop, rows) == teach(bare, start, stop, rows)
            assert pickle.dumps(runtime.model) == pickle.dumps(bare)
            assert_survives(runtime, tmp_path, name)

        runtime.begin_switch(iter(RETIRING), ARRIVING, mode, horizon=horizon)
        check("overlap", 0, 300, ROWS)
        check("linked", 300, 4300, ROWS)
        if end == "finish":
            runtime.cut_over(), bare.cut_over()
            check("cut", 4300, 4305, ROWS)
        CALLS[end](runtime)
        bare = getattr(bare, end)()
        check("ended", 4305, 4400, NEW_ROWS if end == "finish" else OLD_ROWS)
        assert isinstance(runtime.model, pyfmrt.Model)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
@pytest.mark.parametrize(("kind", "mode"), [("ffm", "combine"), ("fm", "select")])
def test_replicas_follow_every_phase_and_go_back_to_any(tmp_path, kind, mode, dtype):
    feed, expected = tmp_path / "feed", {}
    context, candidates = {"ad": 1, "tags": [0]}, without(ROWS[:70], ["ad", "tags"])
    replica = Replica(feed)
    with Runtime(tmp_path / "state", trained(kind, max_features=60, **QUIET)) as runtime:
        prepared = runtime.prepare(candidates)

        def check(version):
            assert (replica.version, scores(replica), replica.fields, replica.explain(ROWS[0])) == expected[version]
            for scorer in (replica, runtime):
                singly = scores(scorer, [context | candidate for candidate in candidates])
                assert scorer.score_candidates(context, prepared) == pytest.approx(singly, abs=1e-5)

        def publish(suffix):
            version, frozen = runtime.publish(feed, dtype, keep=9), runtime.model.freeze(dtype)
            assert max(feed.iterdir(), key=lambda path: path.stem[-12:]).suffix == suffix
            assert dtype != "float32" or scores(frozen) == scores(runtime)
            expected[version] = version, scores(frozen), runtime.fields, frozen.explain(ROWS[0])
            assert replica.refresh()
            check(version)
            for name in ("switch_phase", "switch_rows", "switch_weight", "rows", "evictions"):
                assert replica.stats()[name] == runtime.stats()[name]

        publish(".fmrt")
        phases = [lambda: runtime.begin_switch(RETIRING, ARRIVING, mode), runtime.abandon_switch]
        for number, call in enumerate([*phases, phases[0], runtime.cut_over, runtime.finish_switch]):
            call()
            publish(".fmrt")
            teach(runtime, 100 * number, 100 * number + 4)
            publish(".delta")
            runtime.add_field(f"extra {number}")
            runtime.learn({**ROWS[0], f"extra {number}": "x"}, 1)
            runtime.forget("ad", number)
            publish(".delta")
            teach(runtime, 100 * number + 4, 100 * number + 100)
            publish(".delta")
        assert runtime.stats()["evictions"] > 0
        for version in sorted(expected, key=lambda version: version * 5 % len(expected)):
            replica.refresh(version)
            check(version)
    assert replica.stats()["last_error"] is None


@pytest.mark.parametrize("policy", ["add", "warn", "error"])
@pytest.mark.parametrize("end", ["finish", "abandon", "remove_field"])
def test_waiting_and_stale_impressions_neither_bring_a_field_back_nor_are_refused(tmp_path, end, policy):
    model, call = trained(on_unknown_field=policy), "cut_over" if end == "remove_field" else end
    gone = {"finish": RETIRING, "abandon": ARRIVING, "remove_field": ["visits"]}[end]
    with ready_for(call, tmp_path, model, events=tmp_path / "events", click_window=10) as runtime:
        runtime.publish(tmp_path / "feed")
        stale = Replica(tmp_path / "feed", events=tmp_path / "events")
        runtime.impression("waiting", ROWS[1] | dict.fromkeys(gone, 123456789), time=0)
        runtime.remove_field("visits") if end == "remove_field" else CALLS[end](runtime)
        runtime.checkpoint()
        assert msgpack.packb(123456789)[1:] not in max((tmp_path / "state").glob("*.state")).read_bytes()
        expected = pickle.loads(pickle.dumps(runtime.model))
    stale.impression("stale", ROWS[2], time=1)
    stale.click("stale", time=2)
    stale.close()
    with Runtime(tmp_path / "state", events=tmp_path / "events", click_window=10) as runtime:
        assert runtime.poll(time=20) == 2
        expected.learn_many(without(ROWS[1:3], gone), [0, 1])
        assert pickle.dumps(runtime.model) == pickle.dumps(expected)
        assert runtime.stats()["refused_impressions"] == 0


@pytest.mark.parametrize("policy", ["add", "error"])
def test_numbered_impressions_lose_the_positions_of_an_abandoned_switch(tmp_path, policy):
    model = pyfmrt.FFM({"a": "id", "b": "id"}, on_unknown_field=policy)
    with Runtime(tmp_path / "state", model) as runtime:
        runtime.begin_switch(["b"], {"c": "id"})
        runtime.impression(1, [(0, 5, 1), (1, 6, 1), (2, 7, 1)], time=0)
        runtime.abandon_switch()
        assert_survives(runtime, tmp_path, "abandoned")
        runtime.poll(time=1000)
        model.learn([(0, 5, 1), (1, 6, 1)], 0)
        assert pickle.dumps(runtime.model) == pickle.dumps(model)


def test_a_retired_field_that_is_added_again_is_learned_from_impressions(tmp_path):
    with ready_for("finish", tmp_path) as runtime:
        runtime.finish_switch()
        runtime.add_field("cookie")
        runtime.impression(1, {"cookie": "fresh"}, time=0)
        runtime.poll(time=1000)
        assert runtime.explain({"cookie": "fresh"})["unseen"] == []


def test_impressions_teach_the_map_and_outlast_the_cut_over(tmp_path):
    bare = SpaceSwitch(trained(), RETIRING, ARRIVING)
    with Runtime(tmp_path / "state", trained(), click_window=10) as runtime:
        runtime.begin_switch(RETIRING, ARRIVING)
        for number in range(60):
            runtime.impression(number, ROWS[number], time=number)
            if LABELS[number]:
                runtime.click(number, time=number)
        assert runtime.poll(time=59) == runtime.stats()["switch_rows"] == 50
        runtime.cut_over()
        assert_survives(runtime, tmp_path, "waiting", click_window=10)
        assert runtime.poll(time=100) == runtime.stats()["switch_rows"] == 10
        teach(bare, 0, 50), bare.cut_over(), teach(bare, 50, 60)
        assert pickle.dumps(runtime.model) == pickle.dumps(bare)


def test_down_sampling_stays_calibrated_through_a_switch(tmp_path):
    with Runtime(tmp_path / "state", pyfmrt.FFM(trained().fields, negative_rate=0.3, **QUIET)) as runtime:
        teach(runtime, 0, 2000)
        for number, call in enumerate(["begin", "cut_over", "finish"], 2):
            CALLS[call](runtime)
            skipped, part = runtime.stats()["skipped_negatives"], slice(1000 * number, 1000 * number + 1000)
            assert np.mean(teach(runtime, part.start, part.stop)) == pytest.approx(np.mean(LABELS[part]), abs=0.04)
            share = (runtime.stats()["skipped_negatives"] - skipped) / LABELS[part].count(0)
            assert share == pytest.approx(0.7, abs=0.07)
            assert_survives(runtime, tmp_path, call)


@pytest.mark.parametrize("call", ["cut_over", "finish"])
def test_fields_change_during_a_switch(tmp_path, call):
    with ready_for(call, tmp_path, trained(on_unknown_field="add")) as runtime:
        runtime.publish(tmp_path / "feed")
        replica, row = Replica(tmp_path / "feed"), {**ROWS[0], "met": np.int64(3), "floor": 1.5}
        for change in (
            lambda: runtime.add_field("floor", pyfmrt.Binned([1, 2])),
            lambda: runtime.forget("login", row["login"]),
            lambda: runtime.remove_field("visits"),
        ):
            change()
            runtime.learn({name: value for name, value in row.items() if name != "visits"}, 1)
            runtime.publish(tmp_path / "feed")
            assert replica.refresh() and (replica.fields, replica.score(row)) == (runtime.fields, runtime.score(row))
        assert {"met", "floor", "visits"} & replica.fields.keys() == {"met", "floor"}
        assert_survives(runtime, tmp_path, "changed")


def test_stats_tell_the_phase_and_keep_counting(tmp_path):
    def seen():
        runtime.score({"stray": 1, "ad": 1})
        return [runtime.stats()[name] for name in ("switch_phase", "switch_rows", "switch_weight", "unknown_fields")]

    with Runtime(tmp_path / "state", trained()) as runtime:
        with pytest.warns(match="stray"):
            assert seen() == [None, None, None, 1]
        names = runtime.stats().keys()
        runtime.begin_switch(RETIRING, ARRIVING)
        teach(runtime, 0, 30), teach(runtime, 30, 40, OLD_ROWS)
        assert seen() == ["overlap", 30, 1, 2]
        runtime.cut_over()
        assert seen() == ["cut_over", 0, 0.5, 3] and runtime.stats().keys() == names
        runtime.finish_switch()
        assert seen() == [None, None, None, 4]
        assert (runtime.stats()["rows"], runtime.stats()["window_rows"]) == (3040, 40)


REFUSED = [
    ("begin", Runtime.cut_over, "no switch"),
    ("begin", Runtime.finish_switch, "no switch"),
    ("begin", Runtime.abandon_switch, "no switch"),
    ("begin", lambda runtime: runtime.begin_switch("cookie", ARRIVING), "list of field names"),
    ("begin", lambda runtime: runtime.begin_switch([object()], ARRIVING), "no field"),
    ("begin", lambda runtime: runtime.begin_switch(RETIRING, ["ad"]), "already has"),
    ("begin", lambda runtime: runtime.begin_switch(RETIRING, ["twice", "twice"]), "already"),
    ("begin", lambda runtime: runtime.begin_switch(RETIRING, {"login": object()}), "kind"),
    ("begin", lambda runtime: runtime.begin_switch(RETIRING, ARRIVING, object()), "mode"),
    ("begin", lambda runtime: runtime.begin_switch(RETIRING, ARRIVING, horizon=2**70), "horizon"),
    ("cut_over", CALLS["begin"], "under way"),
    ("cut_over", Runtime.finish_switch, "cut_over"),
    ("cut_over", lambda runtime: runtime.remove_field("cookie"), "being switched"),
    ("cut_over", lambda runtime: runtime.replace_model(pyfmrt.FM()), "under way"),
    ("cut_over", lambda runtime: runtime.model.cut_over(), "Runtime's cut_over"),
    ("cut_over", lambda runtime: runtime.model.abandon(), "Runtime's abandon_switch"),
    ("finish", lambda runtime: runtime.model.finish(), "Runtime's finish_switch"),
    ("finish", Runtime.cut_over, "already"),
    ("finish", Runtime.abandon_switch, "has cut over"),
]


@pytest.mark.parametrize("call", ["begin", "cut_over", "finish"])
def test_a_refused_call_changes_nothing(tmp_path, call):
    with ready_for(call, tmp_path) as runtime:
        before = state_of(runtime)
        for _, refused, cause in (case for case in REFUSED if case[0] == call):
            with pytest.raises(InputError, match=cause):
                refused(runtime)
        assert state_of(runtime) == before and not list((tmp_path / "state").glob("model-*"))
        CALLS[call](runtime)
        assert_survives(runtime, tmp_path, "after")


HEAVY_PART = {
    "begin": (tables, "carry_over"),
    "cut_over": (recovery.Recovery, "model"),
    "finish": (finishing, "merged"),
}


@pytest.mark.parametrize("call", HEAVY_PART)
def test_running_out_of_memory_changes_nothing(tmp_path, call):
    def fail(*_):
        raise MemoryError

    with ready_for(call, tmp_path) as runtime:
        before = state_of(runtime)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(pyfmrt.Error, match="out of memory"):
            patch.setattr(*HEAVY_PART[call], fail)
            CALLS[call](runtime)
        assert state_of(runtime) == before
        CALLS[call](runtime)
        assert_survives(runtime, tmp_path, "after")


@pytest.mark.parametrize("call", CALLS)
def test_scoring_goes_on_in_the_middle_of_each_call(tmp_path, monkeypatch, call):
    def serve():
        prepared = runtime.prepare(ROWS[:3])
        many = runtime.score_many(ROWS[:3]).tolist(), runtime.score_candidates({}, prepared).tolist()
        return scores(runtime), many, runtime.explain(ROWS[0]), runtime.fields, runtime.stats()["rows"]

    def pausing(*arguments):
        meanwhile.append(pool.submit(serve).result(timeout=60))
        return work(*arguments)

    owner, name = HEAVY_PART.get(call, (SpaceSwitch, "_end"))
    with ThreadPoolExecutor(1) as pool, ready_for(call, tmp_path) as runtime:
        before, meanwhile, work = serve(), [], getattr(owner, name)
        monkeypatch.setattr(owner, name, pausing)
        CALLS[call](runtime)
        assert meanwhile == [before]


def test_no_call_on_a_replica_mixes_two_versions(tmp_path):
    rows, versions = ROWS[:8] * 40, []
    with ready_for("cut_over", tmp_path) as runtime:
        for number in range(6):
            {1: runtime.cut_over, 5: runtime.finish_switch}.get(number, runtime.flush)()
            teach(runtime, number, number + 1)
            runtime.publish(tmp_path / "feed")
            versions.append(runtime.score_many(rows).tolist())
    replica, done, seen = Replica(tmp_path / "feed"), threading.Event(), set()

    def score():
        while not done.is_set():
            seen.add(versions.index(replica.score_many(rows).tolist()))

    with ThreadPoolExecutor(1) as pool:
        scoring, turn = pool.submit(score), 0
        try:
            while (turn < 60 or len(seen) < len(versions)) and not scoring.done():
                replica.refresh(turn % len(versions) + 1)
                turn += 1
        finally:
            done.set()
        scoring.result()


def test_a_full_disk_delays_a_switch_and_loses_none_of_it(tmp_path):
    with ready_for("cut_over", tmp_path) as runtime:
        runtime.publish(tmp_path / "feed")
        with full_disk():
            runtime.cut_over()
            for call in (runtime.flush, lambda: runtime.publish(tmp_path / "feed")):
                with pytest.raises(ModelFileError, match="No space"):
                    call()
        runtime.publish(tmp_path / "feed")
        assert scores(Replica(tmp_path / "feed")) == scores(runtime)
        assert_survives(runtime, tmp_path, "after")


@pytest.mark.parametrize("name", ["snapshot-000000000002.fmrt", "delta-000000000003.delta"])
def test_a_damaged_file_of_a_switch_leaves_the_old_version_serving(tmp_path, name):
    with ready_for("cut_over", tmp_path) as runtime:
        served = {}
        for change in (runtime.flush, runtime.cut_over, lambda: teach(runtime, 0, 3)):
            change()
            served[runtime.publish(tmp_path / "feed")] = scores(runtime)
    path, last_sound = tmp_path / "feed" / name, 1 if name.startswith("snapshot") else 2
    whole = path.read_bytes()
    for damage in (lambda: flip_byte(path), lambda: path.write_bytes(whole[:-9])):
        damage()
        replica = Replica(tmp_path / "feed")
        assert scores(replica) == served[last_sound] and replica.stats()["feed_errors"] > 0
    path.write_bytes(whole)
    assert replica.refresh() and scores(replica) == served[3]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda header: header["switch"]["hedge"].update(lead=float("nan")),
        lambda header: header["switch"].update(retiring=["ad"]),
        lambda header: header["switch"].update(phase="overlap"),
        lambda header: header.update(switch=7),
        lambda header: header.update(models=7),
        lambda header: header["models"].update(new=7),
    ],
)
def test_a_delta_with_sound_checksums_and_a_senseless_switch_is_refused(tmp_path, monkeypatch, spoil):
    def write_spoiled(file, header, arrays):
        spoil(header)
        write(file, header, arrays)

    with ready_for("finish", tmp_path) as runtime:
        runtime.publish(tmp_path / "feed")
        write = container.write
        monkeypatch.setattr(container, "write", write_spoiled)
        runtime.publish(tmp_path / "feed")
    replica = Replica(tmp_path / "feed")
    assert (replica.version, replica.stats()["feed_errors"]) == (1, 1)


def test_a_runtime_goes_on_with_a_copy_of_a_saved_switch(tmp_path):
    switch = switch_in("cut_over")
    with Runtime(tmp_path / "state", switch) as runtime:
        runtime.finish_switch()
        for useless in (switch.freeze(), runtime.model.freeze()):
            with pytest.raises(InputError, match="only scores"):
                runtime.replace_model(useless)
        runtime.replace_model(switch)
        assert teach(runtime, 0, 5) == teach(switch, 0, 5)
        assert_survives(runtime, tmp_path, "replaced")
        runtime.finish_switch()
        assert pickle.dumps(runtime.model) == pickle.dumps(switch.finish())


def test_a_checkpoint_that_holds_neither_a_model_nor_a_switch_is_refused(tmp_path, monkeypatch):
    Runtime(tmp_path, pyfmrt.FM()).close()
    monkeypatch.setattr(folder, "load_scorer", lambda _: object())
    with pytest.raises(ModelFileError, match="must be a model"):
        Runtime(tmp_path)


def test_a_switch_cannot_take_the_runtimes_model_from_under_it(tmp_path):
    with Runtime(tmp_path, pyfmrt.FM(["site", "ad"])) as runtime:
        with pytest.raises(pyfmrt.InputError, match="begin_switch"):
            pyfmrt.SpaceSwitch(runtime.model, ["site"], ["domain"])
        assert runtime.learn({"site": "a"}, 1) < runtime.score({"site": "a"})


def _spent_by_fit():
    pytest.importorskip("dp_accounting")
    model = pyfmrt.FM(["site"], buckets=8, optimizer=pyfmrt.DPAdam(1, 1e-6, public=["overlap"], sampling_rate=1))
    model.fit([{"site": "a"}] * 4, [0, 1] * 2, epochs=1)
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda: pyfmrt.FM(["site"], optimizer=pyfmrt.SGD(adaptive_l2=True)),
        lambda: pyfmrt.FM(["site"], buckets=8, optimizer=pyfmrt.DPAdam(1, 1e-6)),
        lambda: pyfmrt.FM(["site"], vocabulary={"site": ["a"]}, optimizer=pyfmrt.DPAdam(1, 1e-6)),
        _spent_by_fit,
    ],
    ids=["adaptive", "private", "vocabulary", "no budget"],
)
def test_a_model_that_a_switch_refuses_is_refused_alike_with_nothing_journalled(tmp_path, make):
    model = make()
    with pytest.raises(pyfmrt.Error) as alone:
        pyfmrt.SpaceSwitch(model, ["site"], ["domain"])
    with Runtime(tmp_path, model) as runtime:
        runtime.flush()
        with pytest.raises(alone.type) as refused:
            runtime.begin_switch(["site"], ["domain"])
        assert str(refused.value) == str(alone.value) and runtime.stats()["unwritten_bytes"] == 0
        runtime.remove_field("site")
