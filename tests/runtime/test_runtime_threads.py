"""Runtime and Replica under threads and forks."""

import contextlib
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import pyfmrt
from pyfmrt import Replica, Runtime
from pyfmrt.storage import modelfile
from support.helpers import bytes_of, repeating
from support.runtimes import (
    CLICKS,
    ROWS,
    crashed_copy,
    in_child,
    new_model,
    scores,
    state_of,
    teach,
    wait_until,
)


@contextlib.contextmanager
def stuck_in_writing(job):
    """Runs the job in a thread, which is held in the middle of a model file until the block ends."""
    reached, released, write = threading.Event(), threading.Event(), modelfile.write_arrays

    def slow_write(file, *arguments, **extra):
        reached.set()
        assert released.wait(60), "something waited for the file"
        write(file, *arguments, **extra)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(modelfile, "write_arrays", slow_write)
        future = pool.submit(job)
        try:
            assert reached.wait(60)
            yield
        finally:
            released.set()
        future.result()


def test_scoring_and_learning_go_on_during_a_checkpoint(tmp_path):
    with Runtime(tmp_path, new_model()) as runtime:
        with stuck_in_writing(teach(runtime, 0, 100).checkpoint):
            teach(runtime, 100, 300).flush()
            assert runtime.stats()["checkpointing"] and scores(runtime) == scores(teach(new_model(), 0, 300))
        assert bytes_of(pyfmrt.load(max(tmp_path.glob("*.fmrt")))) == bytes_of(teach(new_model(), 0, 100))
    assert state_of(Runtime(tmp_path)) == state_of(runtime)


def test_what_is_learned_during_a_publish_is_in_the_next_version(tmp_path):
    with Runtime(tmp_path / "state", new_model(max_features=150)) as runtime:
        before = scores(teach(runtime, 0, 100))
        with stuck_in_writing(lambda: runtime.publish(tmp_path / "feed")):
            after = scores(teach(runtime, 100, 300))
        replica = Replica(tmp_path / "feed")
        assert scores(replica) == before
        runtime.publish(tmp_path / "feed")
        assert replica.refresh() and scores(replica) == after


@pytest.mark.slow
def test_no_score_mixes_two_versions(tmp_path):
    probes = ROWS[:70]
    with Runtime(tmp_path / "state", new_model(max_features=200)) as runtime:
        runtime.publish(tmp_path / "feed")
        replica = Replica(tmp_path / "feed")
        prepared = replica.prepare(probes)
        calls = [
            lambda scorer: scorer.score(probes[0]),
            lambda scorer: tuple(scorer.score_many(probes)),
            lambda scorer: tuple(scorer.score_candidates({}, prepared)),
            lambda scorer: scorer.explain(probes[1])["raw"],
        ]
        published, seen = {call(runtime) for call in calls}, set()
        with repeating(*(lambda call=call: seen.add(call(replica)) for call in calls)):
            for step in range(30):
                teach(runtime, 0, 30 * step).publish(tmp_path / "feed", snapshot=step % 7 == 6)
                published |= {call(runtime) for call in calls}
                replica.refresh()
                wait_until(lambda: calls[1](runtime) in seen)
    assert seen <= published


def test_no_score_mixes_two_models_while_one_replaces_the_other(tmp_path):
    models = [teach(new_model(), 0, 100), teach(pyfmrt.FM(), 0, 200)]
    answers, seen = [tuple(model.score_many(ROWS[:50])) for model in models], set()
    with (
        Runtime(tmp_path, models[0]) as runtime,
        repeating(*[lambda: seen.add(tuple(runtime.score_many(ROWS[:50])))] * 4),
    ):
        for turn in range(1, 20):
            runtime.replace_model(models[turn % 2])
        wait_until(lambda: len(seen) > 1)
    assert seen == set(answers)


def test_changes_from_many_threads_are_journalled_in_the_order_that_they_were_made(tmp_path):
    counter = itertools.count()
    with Runtime(tmp_path / "state", new_model(max_features=300), click_window=0.01) as runtime:

        def request():
            number = next(counter)
            row = {**ROWS[number % len(ROWS)], "user": number}
            assert 0 < runtime.score(row) < 1
            runtime.learn(row, CLICKS[number % len(ROWS)])
            runtime.impression(number, row)
            runtime.click(number - 5)

        with repeating(request, request, request, runtime.poll, runtime.stats):
            for _ in range(5):
                rows = runtime.stats()["rows"]
                runtime.checkpoint()
                runtime.publish(tmp_path / "feed")
                wait_until(lambda rows=rows: runtime.stats()["rows"] > rows + 500)
        runtime.flush()
        runtime.publish(tmp_path / "feed")
        assert runtime.stats()["impressions"] == next(counter)
        assert scores(Replica(tmp_path / "feed")) == scores(runtime)
        flushed = crashed_copy(tmp_path / "state")
        assert state_of(Runtime(flushed, click_window=0.01)) == state_of(runtime)


def test_a_runtime_refuses_everything_after_a_fork_and_its_files_come_to_no_harm(tmp_path):
    with Runtime(tmp_path / "state", new_model()) as runtime:

        def child():
            for call in (
                lambda: runtime.score(ROWS[0]),
                lambda: runtime.learn(ROWS[0], 1),
                lambda: runtime.impression(1, ROWS[0]),
                lambda: runtime.click(1),
                lambda: runtime.publish(tmp_path / "feed"),
                lambda: runtime.position,
                runtime.poll,
                runtime.flush,
                runtime.stats,
            ):
                with pytest.raises(pyfmrt.Error, match="after a fork"):
                    call()
            runtime.close()

        with stuck_in_writing(runtime.checkpoint), repeating(lambda: teach(runtime, 0, 10)):
            for _ in range(5):
                in_child(child)
        with pytest.raises(pyfmrt.ModelFileError, match="another Runtime"):
            Runtime(tmp_path / "state")
    assert state_of(Runtime(tmp_path / "state")) == state_of(runtime)


def test_a_replica_forked_while_busy_scores_refreshes_and_sends(tmp_path):
    feed, events, versions = tmp_path / "feed", tmp_path / "events", itertools.cycle([1, 2])
    with Runtime(tmp_path / "state", new_model(), events=events) as runtime:
        expected = []
        for snapshot in (True, True, False):
            teach(runtime, 0, 50).publish(feed, snapshot=snapshot)
            expected.append(scores(runtime))
        with Replica(feed, events=events, refresh_every=0.005) as replica:

            def child():
                assert scores(replica) in expected
                replica.refresh()
                assert scores(replica) == expected[-1]
                assert any(thread.name == "pyfmrt-refresh" for thread in threading.enumerate())
                replica.impression(os.getpid(), ROWS[0])
                replica.close()

            with repeating(lambda: replica.refresh(version=next(versions)), lambda: replica.click("unknown")):
                for _ in range(10):
                    in_child(child)
        runtime.poll()
        assert (runtime.stats()["waiting"], runtime.stats()["clicks"]) == (10, replica.stats()["events"])


@pytest.mark.parametrize("starts", [False, True])
def test_closing_finishes_a_checkpoint_whose_start_was_interrupted(tmp_path, monkeypatch, starts):
    def interrupted(thread):
        if starts:
            start(thread)
        raise KeyboardInterrupt

    start = threading.Thread.start
    with pytest.raises(KeyboardInterrupt), Runtime(tmp_path, new_model()) as runtime:
        monkeypatch.setattr(threading.Thread, "start", interrupted)
        teach(runtime, 0, 5).checkpoint()
    assert (tmp_path / "checkpoint-000000000002.state").exists()
    assert "pyfmrt-checkpoint" not in [thread.name for thread in threading.enumerate()]
