"""kill -9. PYFMRT_KILLS=200 makes the long run."""

import collections
import itertools
import os
import random
import shutil
import signal
import time

import pytest

from pyfmrt import FM, Replica, Runtime
from pyfmrt.runtime.state import checkpointer, join, late
from support.runtimes import (
    CLICKS,
    ROWS,
    checkpoint_at,
    crashed_copy,
    die_at_call,
    logged,
    new_model,
    scores,
    start_child,
    state_of,
    status_of,
    teach,
)

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("PYFMRT_KILLS", "20"))
OPTIONS = {"click_window": 20, "max_waiting": 18, "attribution_window": 60, "clock": lambda: 0}


def initial():
    return new_model(max_features=300, min_count=2, negative_rate=0.5, on_unknown_field="ignore")


def forget_if_due(runtime, step):
    """A kill never undoes it, so it comes between two flushes, and is repeated before two states are compared."""
    if step % 160 == 50:
        runtime.flush(position=step)
        runtime.forget("site", ROWS[step % len(ROWS)]["site"])
        runtime.flush(position=step)


def take_step(runtime, step):
    """Every kind of change, as a function of the step's number alone."""
    row, click = {**ROWS[step % len(ROWS)], "extra": step % 3}, CLICKS[step % len(ROWS)]
    row["domain"] = f"www.{row['site']}"
    runtime.learn(row, click)
    runtime.impression(step, row, time=step, weight=1 + step % 2, score=runtime.score(row))
    if step % 7 == 0:
        runtime.click(step - 50, time=step)
    if step % 3 == 0:
        runtime.click(step - step % 29 + 3, time=step)
    runtime.poll(time=step)
    rare = {
        3: lambda: runtime.begin_switch(["country"], ["domain"], "select"),
        10: lambda: runtime.add_field("extra"),
        25: runtime.abandon_switch,
        30: runtime.pause,
        35: lambda: runtime.begin_switch(["site"], ["domain"]),
        40: runtime.resume,
        75: runtime.cut_over,
        90: lambda: runtime.remove_field("extra"),
        110: runtime.finish_switch,
        120: lambda: runtime.reconfigure(negative_rate=0.8, max_features=200),
        140: lambda: runtime.replace_model(teach(initial(), 0, 50), since=step - 40, force=True),
    }
    if step % 160 in rare:
        rare[step % 160]()


class UnbrokenRun:
    def __init__(self, folder):
        self.log = folder.with_name("unbroken log")
        self.runtime, self.steps = Runtime(folder, initial(), outcomes=self.log, **OPTIONS), 0

    def state_after(self, steps):
        assert steps >= self.steps, "a restart went back further than the one before"
        for step in range(self.steps, steps):
            take_step(self.runtime, step)
            forget_if_due(self.runtime, step + 1)
        self.steps = steps
        self.runtime.flush(position=steps)
        return state_of(self.runtime)


def was_checkpointing(folder):
    """A journal file is begun just before its checkpoint, whose second file comes last."""
    newest = max(folder.glob("journal-*"))
    return not (folder / newest.name.replace("journal", "checkpoint")).with_suffix(".state").exists()


def test_kills_at_random_instants_lose_nothing_flushed_and_learn_nothing_twice(tmp_path, monkeypatch):
    monkeypatch.setattr(join, "MEMORY_BYTES", 0)
    monkeypatch.setattr(late, "MEMORY_BYTES", 5000)

    def work(pipe):
        checkpointer.max_journal_bytes = lambda _: 30_000
        runtime = Runtime(tmp_path / "state", initial(), outcomes=tmp_path / "log", **OPTIONS)
        first = runtime.position or 0
        for step in itertools.count(first):
            if step == first or step % 13 == 0:
                runtime.flush(position=step)
                os.write(pipe, b"%d " % step)
            take_step(runtime, step)
            forget_if_due(runtime, step + 1)

    dice, unbroken, in_checkpoints = random.Random(1), UnbrokenRun(tmp_path / "unbroken"), 0
    phases = collections.Counter()
    for kill in range(KILLS):
        reading, writing = os.pipe()
        child = start_child(work, writing)
        os.close(writing)
        with open(reading, "rb", buffering=0) as pipe:
            told = pipe.read(100) if kill % 5 != 4 else b""  # else it may die while it is still recovering
            time.sleep(dice.uniform(0, 0.04))
            while kill % 5 == 3 and not was_checkpointing(tmp_path / "state"):
                assert os.waitpid(child, os.WNOHANG) == (0, 0)
            os.kill(child, signal.SIGKILL)
            assert status_of(child) == -signal.SIGKILL
            flushed = max(map(int, (told + pipe.read()).split()), default=0)
        in_checkpoints += was_checkpointing(tmp_path / "state")
        with Runtime(tmp_path / "state", **OPTIONS) as runtime:
            assert runtime.position >= flushed
            forget_if_due(runtime, runtime.position)
            assert state_of(runtime) == unbroken.state_after(runtime.position)
            runtime.flush()  # which takes what was forgotten out of the log
            for row, expected in zip(logged(tmp_path / "log"), logged(unbroken.log), strict=True):
                # A late outcome reaches the log just before its commit, so its row may have it one flush early.
                is_open = row["_id"] is not None and row["_time"] + 80 >= runtime.position
                assert row == expected or (is_open and row == {**expected, "label": 1})
            assert runtime.stats()["damaged_checkpoints"] == runtime.stats()["event_errors"] == 0
            phases[runtime.stats()["switch_phase"]] += 1
    print(f"{KILLS} kills over {unbroken.steps:,} steps: {in_checkpoints} in a checkpoint; by phase {dict(phases)}")
    assert unbroken.steps < 200 or unbroken.runtime.stats()["late_outcomes"] > 0
    assert in_checkpoints > 0 and unbroken.steps > 20
    with Runtime(tmp_path / "state", **OPTIONS) as runtime:  # on a busy machine, few of the child's ever finish
        runtime.checkpoint()
        runtime.checkpoint()
    left = collections.Counter(path.suffix for path in (tmp_path / "state").iterdir())
    assert left.pop(".rows", 0) < 40 and left == {".fmrt": 2, ".state": 2, ".log": 1}


@pytest.mark.parametrize("checkpointed", range(35, 200, 11))
def test_a_replay_from_any_checkpoint_gives_the_same_model_and_outcome_log(tmp_path, no_syncing, checkpointed):
    """A checkpoint cleans the waiting rows early, which must not change what is learned or logged of them."""
    unbroken, end = UnbrokenRun(tmp_path / "unbroken"), checkpointed + 25
    with Runtime(tmp_path / "state", initial(), outcomes=tmp_path / "log", **OPTIONS) as runtime:
        for step in range(end):
            if step == checkpointed:
                runtime.checkpoint()
            take_step(runtime, step)
            forget_if_due(runtime, step + 1)
        runtime.flush(position=end)
    with Runtime(tmp_path / "state", **OPTIONS) as runtime, unbroken.runtime:
        assert state_of(runtime) == unbroken.state_after(end)
    assert logged(tmp_path / "log") == logged(unbroken.log)


def test_the_first_checkpoint_after_a_crash_deletes_no_rows_that_came_meanwhile(tmp_path, monkeypatch):
    """Their files have the names of those that the crash left."""
    monkeypatch.setattr(join, "MEMORY_BYTES", 0)
    monkeypatch.setattr(late, "MEMORY_BYTES", 500)

    def show(runtime):
        for number in range(50):
            runtime.impression(number, ROWS[number], time=number)
            runtime.poll(time=number)

    with Runtime(tmp_path / "state", new_model(), click_window=20, attribution_window=60) as runtime:
        runtime.flush(position=0)
        show(runtime)  # which closing undoes, as a crash would
    with Runtime(tmp_path / "state") as runtime:
        monkeypatch.setattr(checkpointer.Checkpoint, "start", lambda _: None)  # it runs when it is waited for
        slow = runtime._checkpointer.start_checkpoint()
        show(runtime)
        slow.finish()
        for number in range(50):
            runtime.click(number, time=49)
        runtime.poll(time=100)
        stats = runtime.stats()
    assert (stats["window_rows"], stats["mean_label"], stats["event_errors"]) == (50, 1, 0)


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("policy", ["add", "ignore"])
def test_an_erasure_holds_for_waiting_rows_under_a_model_that_lacks_its_field(tmp_path, policy, checkpointed):
    with Runtime(tmp_path / "state", FM(["site", "user"]), outcomes=tmp_path / "log", click_window=10) as runtime:
        for number, user in enumerate(["leaving", "staying"]):
            runtime.impression(number, {"site": "a", "user": user}, time=1)
        runtime.forget("user", "leaving")
        if checkpointed:
            runtime.checkpoint()
        runtime.replace_model(FM(["site"], on_unknown_field=policy))
        runtime.poll(time=20)
    with Runtime(tmp_path / "state") as runtime:
        assert runtime.model.n_features == (2 if policy == "add" else 1)
    assert [row["user"] for row in logged(tmp_path / "log")] == [None, "staying"]


def test_a_kill_at_every_file_operation_from_the_first_start_on(tmp_path, no_syncing):
    def work(folder, number, pipe):
        die_at_call(number)
        for first in (0, 20):
            with Runtime(folder / "state", new_model()) as runtime:
                teach(runtime, first, first + 10).flush(position=first + 10)
                os.write(pipe, bytes([first + 10]))
                runtime.publish(folder / "feed", keep=1)
                runtime.replace_model(runtime.model)
                checkpoint_at(teach(runtime, first + 10, first + 20), first + 20)
                os.write(pipe, bytes([first + 20]))
                runtime.publish(folder / "feed")

    expected = {rows: scores(teach(new_model(), 0, rows)) for rows in range(0, 50, 10)}
    reached = set()
    for number in itertools.count():
        folder, (reading, writing) = tmp_path / str(number), os.pipe()
        status = status_of(start_child(work, folder, number, writing))
        os.close(writing)
        with open(reading, "rb") as pipe, Runtime(folder / "state", new_model()) as runtime:
            rows = runtime.position or 0
            assert rows >= max(pipe.read(), default=0)
            assert (runtime.stats()["rows"], scores(runtime)) == (rows, expected[rows])
            replica = Replica(folder / "feed")
            assert replica.stats()["feed_errors"] == 0
            assert replica.version is None or scores(replica) in expected.values()
            runtime.publish(folder / "feed")
            assert replica.refresh() and scores(replica) == expected[rows]
        assert not list(folder.glob("*/.*")), "an unfinished file was left"
        reached.add(rows)
        if status == 0:
            break
        assert status == -signal.SIGKILL
    assert reached == set(expected)


def test_a_kill_at_every_file_operation_of_a_switch(tmp_path, no_syncing):
    calls = [lambda runtime: runtime.begin_switch(["site"], ["domain"]), Runtime.cut_over, Runtime.finish_switch]
    rows = [{**row, "domain": f"www.{row['site']}"} for row in ROWS[:40]]

    def take_phase(runtime, phase):
        calls[phase](runtime)
        for row, click in list(zip(rows, CLICKS, strict=False))[phase::3]:
            runtime.learn(row, click)

    def work(folder, number, pipe):
        with Runtime(folder / "state") as runtime:
            die_at_call(number)
            for phase in range(len(calls)):
                take_phase(runtime, phase)
                runtime.flush(position=phase + 1)
                os.write(pipe, bytes([phase + 1]))
                runtime.publish(folder / "feed")
                runtime.checkpoint()

    with Runtime(tmp_path / "unbroken", teach(new_model(on_unknown_field="ignore"), 0, 20)) as unbroken:
        checkpoint_at(unbroken, 0)
        start = crashed_copy(tmp_path / "unbroken", "start")
        states, served, reached = [state_of(unbroken)], [], set()
        for phase in range(len(calls)):
            take_phase(unbroken, phase)
            unbroken.flush(position=phase + 1)
            states.append(state_of(unbroken))
            served.append(scores(unbroken, rows))
    for number in itertools.count():
        folder, (reading, writing) = tmp_path / str(number), os.pipe()
        shutil.copytree(start, folder / "state")
        status = status_of(start_child(work, folder, number, writing))
        os.close(writing)
        with open(reading, "rb") as pipe, Runtime(folder / "state") as runtime:
            assert runtime.position >= max(pipe.read(), default=0)
            assert state_of(runtime) == states[runtime.position]
            reached.add(runtime.position)
            for phase in range(runtime.position, len(calls)):
                take_phase(runtime, phase)
            runtime.flush(position=len(calls))
            assert state_of(runtime) == states[-1]
        replica = Replica(folder / "feed")
        assert replica.version is None or scores(replica, rows) == served[replica.version - 1]
        assert replica.stats()["feed_errors"] == 0
        if status == 0:
            break
        assert status == -signal.SIGKILL
    assert reached == {0, 1, 2, 3}


def test_a_kill_at_every_file_operation_of_several_learners_on_one_source(tmp_path, no_syncing):
    def opened(folder, name):
        options = {"events": folder / "events", "outcomes": folder / f"{name} log", "click_window": 10}
        return Runtime(folder / name, new_model(), label=name, **options)

    def send(folder, numbers):
        with Replica(tmp_path / "feed", events=folder / "events", refresh_every=None) as replica:
            for number in numbers:
                replica.impression(number, ROWS[number], number)
                replica.outcome(number, "sale" if number % 3 else "click", time=number)

    def work(folder, number):
        with opened(folder, "click") as clicks, opened(folder, "sale") as sales:
            die_at_call(number)
            for runtime in (clicks, sales):
                runtime.poll(12)

    with Runtime(tmp_path / "publisher", new_model()) as runtime:
        runtime.publish(tmp_path / "feed")
    for number in itertools.count():
        folder, names = tmp_path / str(number), ["click", "sale"][:: -1 if number % 2 else 1]
        for name in names:
            opened(folder, name).close()
        send(folder, range(4)), send(folder, range(4, 8))
        status = status_of(start_child(work, folder, number))
        send(folder, range(8, 12))
        for name in names:
            with opened(folder, name) as runtime:
                runtime.poll(100)
                stats = runtime.stats()
            expected = [(str(shown), (shown % 3 == 0) == (name == "click")) for shown in range(12)]
            assert [(row["_id"], row["label"]) for row in logged(folder / f"{name} log")] == expected
            assert (stats["rows"], stats["events"], stats["event_errors"]) == (12, 24, 0)
        assert not list(folder.glob("events/**/*.log"))
        if status == 0:
            break
        assert status == -signal.SIGKILL
    assert number > 15
