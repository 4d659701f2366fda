"""No window closes before its outcomes could have arrived, and no silence is learned."""

import os
import random
import signal
import time

import numpy as np
import pytest

import pyfmrt
from pyfmrt import InputError, Replica, Runtime
from pyfmrt.runtime import watermark
from pyfmrt.runtime.events import queued_sink
from support.runtimes import Clock, crashed_copy, flip_byte, full_disk, logged, start_child, state_of, status_of

ROW = {"ad": "a"}
pytestmark = pytest.mark.usefixtures("no_syncing")


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def learner(tmp_path, clock):
    with Runtime(tmp_path / "state", pyfmrt.FM(["ad"]), events=tmp_path / "events", clock=clock) as runtime:
        runtime.publish(tmp_path / "feed")
        yield runtime


def worker(tmp_path, clock):
    return Replica(tmp_path / "feed", events=tmp_path / "events", clock=clock, refresh_every=None)


def log(start, seconds, rate=0.2, per_second=1):
    """Events in order of time, as (time, id, whether it is a click). Every click is well inside the window."""
    dice, events = random.Random(1), []
    for number in range(seconds * per_second):
        events.append((shown := start + number / per_second, f"{start}-{number}", False))
        if dice.random() < rate:
            events.append((shown + dice.uniform(5, 300), events[-1][1], True))
    return sorted(events)


def give(target, event, dated=True):
    at, key, is_click = event
    target.click(key, at if dated else None) if is_click else target.impression(key, ROW, at if dated else None)


def live(runtime, clock, events):
    for count, event in enumerate(events):
        clock.now = event[0]
        give(runtime, event, dated=False)
        if count % 50 == 0:
            runtime.poll()


def assert_true_rate(runtime, rows, rate=0.2):
    stats = runtime.stats()
    assert stats["rows"] >= rows and stats["mean_label"] == pytest.approx(rate, rel=0.12)


@pytest.mark.parametrize("clicks_last", [False, True])
def test_a_backlog_is_joined_by_its_own_times(learner, clock, clicks_last):
    events = log(clock.now - 20_000, 3000)
    for count, event in enumerate(sorted(events, key=lambda event: event[2] and clicks_last)):
        give(learner, event)
        if count % 50 == 0:
            learner.poll()
    assert learner.stats()["lag_seconds"] > 16_000
    clock.now += 1000
    learner.poll()
    stats = learner.stats()
    assert (stats["rows"], stats["late_clicks"], stats["last_error"]) == (3000, 0, None)
    assert stats["mean_label"] == pytest.approx(stats["clicks"] / 3000)


@pytest.mark.parametrize("gives_the_backlog", [True, False])
def test_a_learner_that_was_down_closes_no_window_on_its_first_poll(tmp_path, clock, gives_the_backlog):
    events = log(clock.now, 100, rate=0.2, per_second=2)
    with Runtime(tmp_path, pyfmrt.FM(["ad"]), clock=clock) as runtime:
        live(runtime, clock, [event for event in events if not event[2]])
    clock.now += 7200
    with Runtime(tmp_path, clock=clock) as runtime:
        assert runtime.poll() == 0
        clicks = [event for event in events if event[2]]
        for event in clicks if gives_the_backlog else [(0, "new", False)]:
            give(runtime, event, dated=gives_the_backlog)
        clock.now += 700
        runtime.poll()
        outcome = [runtime.stats()[name] for name in ("rows", "discarded_impressions", "mean_label")]
        assert outcome == ([200, 0, pytest.approx(len(clicks) / 200)] if gives_the_backlog else [1, 200, 0])


def test_a_restart_keeps_the_lag_of_a_workers_dated_events(learner, tmp_path, clock):
    replica, shown = worker(tmp_path, clock), clock.now - 7200
    for number in range(100):
        replica.impression(number, ROW, shown)
    assert learner.poll() == 0
    learner.close()
    with Runtime(tmp_path / "state", events=tmp_path / "events", clock=clock) as runtime:
        assert runtime.poll() == 0
        for number in range(25):
            replica.click(number, shown + 100)
        runtime.poll()
        clock.now += 700
        assert (runtime.poll(), runtime.stats()["mean_label"]) == (100, 0.25)


@pytest.mark.parametrize("error", [-7200, 7200])
@pytest.mark.parametrize("wrong", ["showing", "clicking"])
def test_a_worker_with_a_wrong_clock_makes_no_wrong_label(learner, tmp_path, clock, wrong, error):
    workers = {"showing": worker(tmp_path, clock), "clicking": worker(tmp_path, clock)}
    workers[wrong] = worker(tmp_path, lambda: clock.now + error)
    for number in range(100):
        workers["showing"].impression(number, ROW)
    learner.poll()
    clock.now += 200
    for number in range(0, 100, 4):
        workers["clicking"].click(number)
    assert learner.poll() == 0
    clock.now += 401
    assert (learner.poll(), learner.stats()["mean_label"]) == (100, 0.25) and learner.stats()["clock_errors"]


def test_an_impression_from_behind_the_present_gets_a_whole_window(learner, clock):
    learner.impression("on time", ROW)
    learner.poll()
    learner.impression("slow", ROW, time=clock.now - 7200)
    clock.now += 500
    assert learner.poll() == 0 and "clocks" in learner.stats()["last_error"]
    learner.click("slow")
    clock.now += 101
    assert (learner.poll(), learner.stats()["mean_label"]) == (2, 0.5)


def test_a_jump_of_the_systems_clock_discards_the_windows_that_it_cuts_short(tmp_path, monkeypatch):
    offset, real = [0], time.time
    monkeypatch.setattr(watermark.system_time, "time", lambda: real() + offset[0])
    with Runtime(tmp_path, pyfmrt.FM(["ad"]), clock=time.time) as runtime:
        runtime.impression("a", ROW)
        offset[0] = 3600
        runtime.click("a")
        assert (runtime.poll(), runtime.stats()["discarded_impressions"], runtime.stats()["clock_errors"]) == (0, 1, 1)


@pytest.mark.slow
def test_a_gap_in_all_events_is_not_learned_as_the_last_impressions_silence(learner, clock):
    live(learner, clock, [event for event in log(clock.now, 1500, per_second=3) if event[0] < clock.now + 1500])
    clock.now += 3600
    learner.poll()
    assert learner.stats()["outage"]
    live(learner, clock, log(clock.now, 900, per_second=3))
    assert_true_rate(learner, 4000)
    assert 500 < learner.stats()["discarded_impressions"] < 1200


def test_milliseconds_are_refused(learner, tmp_path, clock):
    learner.impression("a", ROW)
    milliseconds = clock.now * 1000
    for call in (
        lambda: learner.impression("b", ROW, milliseconds),
        lambda: learner.click("a", milliseconds),
        lambda: learner.poll(milliseconds),
        lambda: worker(tmp_path, clock).click("a", milliseconds),
        lambda: worker(tmp_path, lambda: milliseconds).click("a"),
    ):
        with pytest.raises(InputError, match="milliseconds"):
            call()
    assert (learner.stats()["waiting"], learner.stats()["clicks"]) == (1, 0)


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "per_second", "length"), [(0.2, 2, 1500), (0.2, 5, 200), (0.01, 5, 4000)])
def test_an_outage_of_the_clicks_is_noticed_and_ends_by_itself(learner, clock, caplog, rate, per_second, length):
    start, end = clock.now + 3000, clock.now + 3000 + length
    events = [
        event for event in log(clock.now, 4500 + length, rate, per_second) if not (event[2] and start < event[0] < end)
    ]
    live(learner, clock, [event for event in events if event[0] < end])
    assert learner.stats()["outage"] == (length > 600) == ("outcomes have stopped" in caplog.text)
    live(learner, clock, [event for event in events if event[0] >= end])
    assert_true_rate(learner, 3300 * per_second, rate)
    stats = learner.stats()
    assert not stats["outage"] and "discarded" in caplog.text
    assert 0.8 * length < stats["discarded_impressions"] / per_second < 1.2 * length + 400


@pytest.mark.slow
def test_clicks_that_were_only_delayed_are_learned_also_after_a_restart(learner, tmp_path, clock):
    events, start = log(clock.now, 3000, per_second=2), clock.now + 1500
    live(learner, clock, [event for event in events if not event[2] or event[0] < start])
    learner.checkpoint()
    with Runtime(crashed_copy(tmp_path / "state"), clock=clock) as again:
        assert again.poll() == 0 and again.stats()["outage"]
        for event in events:
            if event[2] and event[0] >= start:
                give(again, event)
        again.poll(clock.now + 1000)
        assert (again.stats()["rows"], again.stats()["late_clicks"]) == (6000, 0)


@pytest.mark.slow
@pytest.mark.parametrize("rates", [(0.3, 0.3, 0.3), (0.3, 0.05, 0.3), (0.002, 0.002, 0.002), (1, 0.05, 0.05)])
def test_ordinary_traffic_is_no_outage(learner, clock, rates):
    live(learner, clock, sorted(e for at, rate in enumerate(rates) for e in log(clock.now + 2000 * at, 2000, rate, 2)))
    assert (learner.stats()["discarded_impressions"], learner.stats()["last_error"]) == (0, None)


@pytest.mark.slow
def test_a_rate_that_has_really_fallen_is_learned_in_the_end(learner, clock):
    start = clock.now
    for number in range(60_000):
        learner.impression(number, ROW, start + number)
        if number % (5 if number < 2000 else 500) == 0:
            learner.click(number, start + number)
        if number % 200 == 0:
            learner.poll(start + number)
        if number == 50_000:
            discarded = learner.stats()["discarded_impressions"]
    assert 0 < discarded == learner.stats()["discarded_impressions"]


def show_and_click(replica, learner, clock):
    for number in range(100):
        replica.impression(number, ROW)
    learner.poll()
    clock.now += 30
    return lambda: [replica.click(number) for number in range(0, 100, 4)]


def test_windows_stay_open_while_a_worker_cannot_write_its_clicks(learner, tmp_path, clock):
    click = show_and_click(worker(tmp_path, clock), learner, clock)
    with full_disk():
        click()
        learner.poll()
        clock.now += 700
        assert learner.poll() == 0 and learner.stats()["outage"]
    assert (learner.poll(), learner.stats()["mean_label"], learner.stats()["outage"]) == (100, 0.25, False)


def test_clicks_that_die_with_such_a_worker_cost_their_impressions(learner, tmp_path, clock):
    replica = worker(tmp_path, clock)
    click = show_and_click(replica, learner, clock)

    def die():
        with full_disk():
            click()
            replica.close()
            os.kill(os.getpid(), signal.SIGKILL)

    assert status_of(start_child(die)) == -signal.SIGKILL
    clock.now += 700
    assert (learner.poll(), learner.stats()["discarded_impressions"]) == (0, 100)
    assert not list(tmp_path.glob("events/held-*"))


def test_clicks_that_overflow_the_queue_cost_their_impressions(learner, tmp_path, clock, monkeypatch):
    replica = worker(tmp_path, clock)
    click = show_and_click(replica, learner, clock)
    with monkeypatch.context() as patch:
        patch.setattr(queued_sink, "MAX_QUEUED_BYTES", 0)
        click()
    clock.now += 100
    replica.impression("later", ROW)
    learner.poll()
    clock.now += 700
    assert (learner.poll(), learner.stats()["discarded_impressions"], learner.stats()["dropped_events"]) == (1, 100, 25)


def test_damage_inside_an_event_file_costs_only_the_impressions_around_it(learner, tmp_path, clock):
    with worker(tmp_path, clock) as replica:
        for step in (lambda: replica.impression("a", ROW), lambda: replica.click("a"), lambda: replica.click("x")):
            step()
            queued_sink.write_queued(str(tmp_path / "events"))
        clock.now += 100
        replica.impression("later", ROW)
    (path,) = tmp_path.glob("events/*.log")
    flip_byte(path, path.read_bytes().index(b"FMRB", 10) + 30)
    assert learner.poll(clock.now + 700) == 1
    assert [learner.stats()[name] for name in ("discarded_impressions", "event_errors", "events")] == [1, 1, 3]


@pytest.mark.slow
def test_past_its_limit_it_learns_the_same_share_of_every_minute_and_label(tmp_path, caplog):
    with Runtime(tmp_path / "state", pyfmrt.FM(["ad"]), max_waiting=1500, outcomes=tmp_path / "log") as runtime:
        for number in range(18_000):
            runtime.impression(number, ROW, number / 10)
            if number % 4 == 0:
                runtime.click(number, number / 10)
            if number % 100 == 0:
                runtime.poll(number / 10)
        runtime.flush()
        assert runtime.stats()["waiting"] <= 1500 and "random share" in caplog.text
        assert_true_rate(runtime, 2700, 0.25)
        with Runtime(crashed_copy(tmp_path / "state")) as again:
            assert state_of(again) == state_of(runtime)
    shown = [row["_time"] for row in logged(tmp_path / "log")]
    by_minute = np.bincount(np.array(shown, int) // 60)[:19]
    assert by_minute.min() > 0.7 * by_minute.mean() and by_minute.max() < 1.3 * by_minute.mean()


def test_a_silence_is_noticed_after_a_few_clicks_too(learner, clock):
    events, start = log(clock.now, 1300, per_second=2), clock.now + 60
    events = [(at if not is_click else start - at % 5, key, is_click) for at, key, is_click in events]
    clicks = [event for event in events if event[2]][:15]
    live(learner, clock, sorted([event for event in events if not event[2]] + clicks))
    assert learner.stats()["outage"] and learner.stats()["rows"] < 200


def test_a_trained_model_does_not_learn_from_clicks_that_never_match(tmp_path, clock, caplog):
    model = pyfmrt.FM(["ad"])
    model.learn_many([ROW] * 10_000, [1, 0, 0, 0, 0] * 2000)
    with Runtime(tmp_path, model, clock=clock) as runtime:
        events = log(clock.now, 700, per_second=4)
        live(runtime, clock, [(at, key + "?" * is_click, is_click) for at, key, is_click in events])
        assert runtime.score(ROW) == model.score(ROW) and "same ids" in caplog.text
        live(runtime, clock, log(clock.now + 600, 1000, per_second=4))
        assert_true_rate(runtime, 11_000)
