"""Impressions and clicks on their way from the workers to the learner."""

import multiprocessing
import os
import shutil
import threading

import pytest

import pyfmrt
from pyfmrt import Replica, Runtime
from pyfmrt.runtime.events import folder_sink, queued_sink
from pyfmrt.runtime.wire import frames, records
from support.helpers import bytes_of, run_python
from support.runtimes import (
    ROWS,
    crashed_copy,
    flip_byte,
    full_disk,
    new_model,
    start_child,
    state_of,
    status_of,
    wait_until,
)


@pytest.fixture
def events(tmp_path):
    return tmp_path / "events"


@pytest.fixture
def runtime(tmp_path, events):
    with Runtime(tmp_path / "state", new_model(), click_window=10, events=events) as opened:
        opened.publish(tmp_path / "feed")
        yield opened


@pytest.fixture
def worker(runtime, tmp_path, events):
    opened = []

    def open_replica(**options):
        opened.append(Replica(tmp_path / "feed", events=events, clock=lambda: 0, **options))
        return opened[-1]

    yield open_replica
    for replica in opened:
        replica.close()


def show(replica, numbers):
    for number in numbers:
        replica.impression(number, ROWS[number % len(ROWS)], time=number / 10_000)


def files_in(events):
    return list(events.rglob("*.log"))


def size_of(events):
    return sum(folder_sink.event_files(events).values())


def test_a_click_may_go_through_another_process_than_its_impression(runtime, worker, events):
    replica = worker()

    def serve(share):
        show(replica, range(share, 600, 3))
        for number in range((share + 1) % 3, 600, 12):
            replica.click(str(number), time=5)
        replica.close()

    show(replica, [600])  # the parent's to send, whatever the children inherit
    assert [status_of(child) for child in [start_child(serve, share) for share in range(3)]] == [0, 0, 0]
    replica.close()
    assert runtime.poll(time=20) == 601
    expected = new_model()
    expected.learn_many(ROWS[:601], [number % 12 < 3 and number < 600 for number in range(601)])
    assert bytes_of(runtime.model) == bytes_of(expected)
    assert (runtime.stats()["events"], files_in(events)) == (751, [])


def test_events_arrive_by_themselves_and_outlast_a_process_that_just_ends(runtime, worker, tmp_path, events):
    code = """
        import sys, pyfmrt
        replica = pyfmrt.Replica(sys.argv[1], events=sys.argv[2])
        for number in range(1000):
            replica.impression(number, {"ad": number})
    """
    run_python(code, tmp_path / "feed", events)
    child = multiprocessing.get_context("fork").Process(target=show, args=(worker(), range(1000, 1500)))
    child.start(), child.join()
    assert (runtime.poll(time=0), runtime.stats()["impressions"]) == (0, 1500)


@pytest.mark.parametrize("flushed", [False, True])
def test_across_a_crash_each_event_is_taken_once(runtime, worker, tmp_path, events, flushed):
    runtime.flush(position=0)
    show(finished := worker(), range(50))
    finished.close()
    show(busy := worker(), range(50, 100))
    runtime.poll(time=0)
    surviving = crashed_copy(events, "surviving")  # even if the kill comes between the commit and the cleaning up
    if flushed:
        runtime.flush(position=1)
    show(busy, range(100, 150))
    runtime.poll(time=20)
    shutil.copytree(events, surviving, dirs_exist_ok=True)
    with Runtime(crashed_copy(tmp_path / "state"), click_window=10, events=surviving) as again:
        assert again.poll(time=20) == 150 and state_of(again) == state_of(runtime)


def test_nothing_is_left_of_a_worker_that_has_gone(runtime, worker, events):
    for number in range(5):
        with worker() as replica:
            show(replica, [number])
        runtime.poll(time=0)
    runtime.poll(time=0)
    assert (files_in(events), runtime._state.cursors, runtime.stats()["waiting"]) == ([], {}, 5)


def test_a_running_workers_file_is_closed_and_removed_in_time(runtime, worker, events, monkeypatch):
    monkeypatch.setattr(folder_sink, "_FILE_SECONDS", 0.05)
    show(worker(), range(10))
    wait_until(lambda: not runtime.poll(time=0) and not files_in(events))
    assert runtime.stats()["waiting"] == 10


def test_a_backlog_larger_than_the_waiting_set_keeps_its_clicks(runtime, worker, tmp_path, events):
    showing, clicking = worker(), worker()
    for number in range(300):
        showing.impression(number, ROWS[number], time=number)
        clicking.click(number, time=number + 9)
        if number % 5 == 4:
            queued_sink.write_queued(str(events))
    runtime.close()
    with Runtime(tmp_path / "state", click_window=10, max_waiting=25, events=events) as learner:
        assert (learner.poll(time=1000), learner.stats()["mean_label"]) == (300, 1)


def test_without_a_learner_the_folder_is_bounded_and_clicks_come_first(runtime, worker, events):
    replica = worker(max_event_bytes=50_000)
    show(replica, range(2000))
    replica.click(0)
    queued_sink.write_queued(str(events))
    stats = replica.stats()
    assert 30_000 < size_of(events) <= 50_000 and "is the learner polling" in stats["last_error"]
    assert stats["events"] + stats["dropped_events"] == 2001 and stats["dropped_events"] > 1000
    runtime.poll(time=0)
    assert runtime.stats()["clicks"] == 1

    def gets_through():
        replica.impression("later", ROWS[0])
        runtime.poll(time=0)
        return runtime.stats()["impressions"] >= stats["events"]

    wait_until(gets_through)
    assert runtime.stats()["dropped_events"] == replica.stats()["dropped_events"]


def test_a_disk_that_hangs_holds_up_no_request(runtime, worker, monkeypatch):
    hanging, recovered, write = threading.Event(), threading.Event(), os.pwrite

    def hang(*arguments):
        hanging.set()
        assert recovered.wait(60), "a request waited for the disk"
        return write(*arguments)

    monkeypatch.setattr(os, "pwrite", hang)
    monkeypatch.setattr(queued_sink, "MAX_QUEUED_BYTES", 100_000)
    show(replica := worker(), [0])
    assert hanging.wait(60)
    show(replica, range(1, 2000))
    replica.click(0)
    stats = replica.stats()
    recovered.set()
    assert stats["queued_events"] < 500 and stats["queued_events"] + stats["dropped_events"] == 2000
    runtime.poll(time=0)
    assert (runtime.stats()["clicks"], runtime.stats()["dropped_events"]) == (1, stats["dropped_events"])


def test_events_that_a_full_disk_refuses_are_counted(runtime, worker):
    replica = worker()
    with full_disk():
        show(replica, range(10))
        wait_until(lambda: replica.stats()["dropped_events"] == 10)
    show(replica, range(10, 15))
    runtime.poll(time=0)
    assert "No space left" in replica.stats()["last_error"]
    assert (runtime.stats()["waiting"], runtime.stats()["dropped_events"]) == (5, 10)


@pytest.mark.parametrize(
    "harm", [lambda path: flip_byte(path, -3), lambda path: os.truncate(path, path.stat().st_size - 3)]
)
def test_a_damaged_file_gives_its_whole_blocks_and_is_reported(runtime, worker, events, harm):
    with worker() as replica:
        for number in range(3):
            show(replica, [number])
            queued_sink.write_queued(str(events))
    harm(max(files_in(events)))
    assert (runtime.poll(time=20), runtime.stats()["event_errors"], files_in(events)) == (2, 1, [])


@pytest.mark.parametrize(
    "event",
    [[13], [12, b"a", 0.0], [2, "text", 0.0], [2, b"a", float("nan")], [1, b"a", 0.0, b"\xc1"], [1, b"a", 0.0], 7],
)
def test_a_block_that_holds_no_events_changes_nothing(runtime, events, event):
    before = state_of(runtime)
    (events / folder_sink.new_name()).write_bytes(frames.framed(records.pack([0, [event]]), 0))
    assert (runtime.poll(), runtime.stats()["event_errors"], state_of(runtime)) == (0, 1, before)


def test_the_folder_may_be_deleted_under_both_ends(runtime, worker, events):
    show(replica := worker(), [0])
    runtime.poll(time=0)
    shutil.rmtree(events)
    runtime.poll(time=0)
    show(replica, [1])
    assert runtime.poll(time=20) == 2


def test_a_bad_event_is_refused_in_the_worker(runtime, worker, tmp_path):
    with pytest.raises(pyfmrt.InputError, match="'bid'"):
        worker().impression(1, {"bid": "high"})
    with pytest.raises(pyfmrt.InputError, match="`events`"):
        Replica(tmp_path / "feed").click(1)
    (closed := worker()).close()
    with pytest.raises(pyfmrt.Error, match="closed"):
        closed.click(1)
    assert (runtime.poll(), runtime.stats()["events"]) == (0, 0)
