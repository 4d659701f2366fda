"""Events through a real Redis or Valkey server. The outcome log shows each row that was learned, and its label."""

import contextlib
import json
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import pytest
from benchmarks.redis_server import KEEPS_ALL, free_port

import pyfmrt
from pyfmrt.runtime.events import address_of, queued_sink
from pyfmrt.runtime.events.redis import client, members, source
from pyfmrt.runtime.state.log_reader import latest_rows
from pyfmrt.runtime.wire import frames
from support.runtimes import CLICKS, ROWS, crashed_copy, in_child, new_model, start_child, status_of, wait_until
from support.streams import running_redis

WINDOW, PASSWORD = 10, "s3/cr@t-w0rd"


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(source, "_SETTLE_SECONDS", 0.1)
    monkeypatch.setattr(client, "_PAUSE_SECONDS", 0.1)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack
    queued_sink._busy.clear()  # or a worker would go on calling its server's port, and logging, in later tests


class Site:
    """A server, and learners and workers on its stream. Impression n is of the ad n, and each third is clicked."""

    def __init__(self, stack, folder, *options, password=None):
        self.server = stack.enter_context(running_redis(*options, password=password))
        self.stack, self.folder, self.redis, self.url = stack, folder, self.server.client, self.server.url
        self.runtime = self.learner("state")
        self.runtime.publish(folder / "feed")

    def learner(self, name, **options):
        options = {"events": self.url, "click_window": WINDOW, "outcomes": self.folder / f"{name}-rows"} | options
        return self.stack.enter_context(pyfmrt.Runtime(self.folder / name, pyfmrt.FM(["ad"]), **options))

    def worker(self, **options):
        return self.stack.enter_context(pyfmrt.Replica(self.folder / "feed", **{"events": self.url} | options))

    def write(self, **event):
        return self.redis.xadd("ads", {"event": json.dumps(event)})

    def show(self, numbers, at):
        return [self.write(type="impression", id=n, row={"ad": n}, time=at) for n in numbers]

    def click(self, numbers, at):
        return [self.write(type="click", id=n, time=at) for n in numbers if n % 3 == 0]

    def serve(self, numbers, at):
        self.show(numbers, at)
        self.click(numbers, at + 1)

    def restart(self):
        self.server.kill()
        self.server.start()


@pytest.fixture
def site(stack, tmp_path):
    return Site(stack, tmp_path)


def learned(runtime, at):
    """Once no window is held open."""
    wait_until(lambda: runtime.poll(at) is not None and not runtime.stats()["outage"], 20)
    runtime.flush()
    rows, labels, _ = latest_rows(runtime._state.options.outcomes, 10**6)
    return sorted((int(row["ad"]), int(label)) for row, label in zip(rows, labels, strict=True))


def right(*ranges):
    return [(n, int(n % 3 == 0)) for numbers in ranges for n in numbers]


def send(replica, numbers, at):
    for n in numbers:
        replica.impression(n, {"ad": n}, at)


def send_clicks(replica, numbers, at):
    for n in numbers:
        if n % 3 == 0:
            replica.click(n, at)


def test_a_stream_teaches_the_same_model_as_a_folder(site, tmp_path):
    models = []
    for name, events in (("a", site.url), ("b", tmp_path / "events")):
        with pyfmrt.Runtime(tmp_path / name, new_model(), events=events, click_window=WINDOW) as runtime:
            runtime.publish(tmp_path / f"{name}-feed")
            with pyfmrt.Replica(tmp_path / f"{name}-feed", events=events) as replica:
                for number, (row, click) in enumerate(zip(ROWS, CLICKS, strict=True)):
                    replica.impression(number, row, number / 1000, weight=2, score=0.1)
                    if click:
                        replica.click(number, number / 1000 + 1)
                assert runtime.poll(100) == len(ROWS)
            assert runtime.stats()["event_errors"] == 0
            models.append([runtime.score(row) for row in ROWS[:200]])
    assert models[0] == models[1]


def test_each_type_of_event_can_be_written_in_json(site):
    buyers = site.learner("buyers", label="purchase", given="click")
    site.serve(range(6), 100)
    site.write(type="outcome", id="3", name="purchase", value=19.9, time=102)
    site.write(type="label", row={"ad": 9}, label=1, time=102)
    assert learned(site.runtime, 200) == right(range(6), [9])
    assert learned(buyers, 200) == [(0, 0), (3, 1), (9, 1)]


def test_an_event_without_a_time_is_dated_by_its_entry(site):
    now = time.time()
    for seconds_ago, event in [
        (100, {"type": "impression", "id": 0, "row": {"ad": 0}}),
        (99, {"type": "impression", "id": 1, "row": {"ad": 1}}),
        (98, {"type": "click", "id": 0}),
        (50, {"type": "click", "id": 1}),
    ]:
        site.redis.xadd("ads", {"event": json.dumps(event)}, id=f"{int((now - seconds_ago) * 1000)}-0")
    late_starter = site.learner("late")
    assert learned(late_starter, None) == right(range(2))
    assert late_starter.stats()["late_clicks"] == 1


def test_junk_is_counted_and_skipped(site):
    texts = [b"", b"\xff\xfe", b"{", b"[]", b"null", b"[" * 100_000, b"9" * 5000, b'{"type": "click"}']
    texts += [b'{"type": "impression", "id": 99, "row": {"ad": {"a": NaN}}, "weight": -1}', b'{"type": {}, "id": 1}']
    texts += [b'{"type": "outcome", "id": 1, "name": "purchase", "value": "x"}', b'{"type": "outcome", "id": 1}']
    junk = [{"event": text} for text in texts] + [{"other": "x"}, {"block": "x"}, {"lost": "x", "found": "y"}]
    site.show(range(30), 100)
    for entry in junk:
        site.redis.xadd("ads", entry)
    site.redis.hset("ads:members", mapping={"worker x": "y", "learner x": "y", "z": ""})
    site.click(range(30), 101)
    assert learned(site.runtime, 200) == right(range(30))
    assert site.runtime.stats()["event_errors"] == len(junk)
    assert site.redis.xlen("ads") == 0


def test_a_click_with_a_bad_time_or_an_extra_key_is_still_a_click(site):
    site.show(range(4), now := time.time())
    site.write(type="click", id=0, time=now * 1000)
    site.write(type="click", id=3, referrer="espn")
    assert learned(site.runtime, now + 100) == right(range(4))
    assert site.runtime.stats()["event_errors"] == 2


def trim(site, clicks):
    site.redis.xtrim("ads", minid=site.show([99], 105)[0], approximate=False)


def damage(site, clicks):
    site.redis.xadd("ads", {"block": frames.framed(b"clicks", 0)[:-1]})


LOSSES = {
    "trimmed": trim,
    "emptied": lambda site, clicks: site.redis.xtrim("ads", maxlen=0, approximate=False),
    "one entry deleted": lambda site, clicks: site.redis.xdel("ads", clicks[1]),
    "deleted": lambda site, clicks: site.redis.delete("ads"),
    "flushed": lambda site, clicks: site.redis.flushall(),
    "restarted": lambda site, clicks: site.restart(),
    "a damaged block": damage,
    "a bad value": lambda site, clicks: site.write(type="outcome", id=1, name="click", value="yes"),
}


@pytest.mark.parametrize("flushes", [True, False])
@pytest.mark.parametrize("loss", LOSSES)
def test_impressions_whose_clicks_may_be_lost_are_discarded(site, loss, flushes):
    site.serve(range(10), 0)
    site.runtime.poll(50)
    site.show(range(10, 20), 100)
    site.runtime.poll(100)
    if flushes:
        site.runtime.flush()
    LOSSES[loss](site, site.click(range(10, 20), 101))
    site.runtime.poll(102)
    site.serve(range(20, 30), 200)
    assert [row for row in learned(site.runtime, 300) if row[0] != 99] == right(range(10), range(20, 30))
    stats = site.runtime.stats()
    assert stats["discarded_impressions"] >= 10 and stats["event_errors"]


@pytest.mark.parametrize("loss", ["trimmed", "emptied", "deleted", "flushed", "restarted"])
def test_a_gap_is_noticed_behind_as_many_new_entries_which_are_learned(site, loss):
    site.show(range(10), 100)
    site.runtime.poll(100)
    site.runtime.close()
    LOSSES[loss](site, site.click(range(10), 101))
    time.sleep(0.002)  # a new stream's ids begin again in each millisecond
    site.serve(range(10, 20), 200)
    assert [row for row in learned(site.learner("state"), 300) if row[0] != 99] == right(range(10, 20))


def test_trimming_what_was_read_loses_nothing(site):
    site.show(range(10), 100)
    site.runtime.poll(100)
    site.redis.xtrim("ads", maxlen=0, approximate=False)
    site.click(range(10), 101)
    assert learned(site.runtime, 200) == right(range(10))
    assert site.runtime.stats()["event_errors"] == 0


@pytest.mark.parametrize("was_read", [True, False])
def test_a_server_that_goes_back_to_a_snapshot_makes_no_wrong_or_repeated_label(site, was_read):
    site.write(type="label", row={"ad": 99}, label=1, time=100)
    site.show(range(10), 100)
    site.redis.save()
    if was_read:
        site.write(type="click", id=0, time=101)
        site.runtime.poll(101)
    site.click(range(10), 101)
    site.restart()
    assert learned(site.runtime, 150) == right([99])
    site.serve(range(10, 20), 200)
    assert learned(site.runtime, 300) == right(range(10, 20), [99])


MAY_LOSE = {
    "syncs each second": ("--appendonly", "yes"),
    "does not sync during a rewrite": (*KEEPS_ALL, "--no-appendfsync-on-rewrite", "yes"),
    "hides its settings": ("--appendonly", "yes", "--rename-command", "CONFIG", ""),
}


@pytest.mark.parametrize("kind", MAY_LOSE)
def test_a_server_that_loses_the_end_of_its_file_makes_no_wrong_label(stack, tmp_path, kind):
    site = Site(stack, tmp_path, *MAY_LOSE[kind])
    site.show(range(10), 100)
    site.runtime.poll(100)
    wait_until(lambda: not site.redis.info("persistence")["aof_buffer_length"])
    (file,) = site.server.folder.rglob("*.incr.aof")
    size = file.stat().st_size
    site.click(range(10), 101)
    site.server.kill()
    os.truncate(file, size)
    site.server.start()
    assert site.redis.xlen("ads") == 10
    assert learned(site.runtime, 150) == []
    site.serve(range(10, 20), 200)
    assert learned(site.runtime, 300) == right(range(10, 20))


@pytest.mark.slow
def test_a_failover_counts_as_a_loss(stack, tmp_path):
    site = Site(stack, tmp_path, *KEEPS_ALL, "--repl-diskless-sync-delay", "0")
    site.show(range(10), 100)
    standby = stack.enter_context(running_redis(*KEEPS_ALL))
    standby.client.replicaof("127.0.0.1", site.server.port)
    wait_until(lambda: standby.client.info("replication")["master_link_status"] == "up")
    standby.client.replicaof("NO", "ONE")
    site.click(range(10), 101)
    site.server.kill()
    standby.client.config_set("port", site.server.port)
    assert learned(site.runtime, 200) == []
    assert site.runtime.stats()["discarded_impressions"] == 10


def test_an_outage_holds_the_windows_open_until_the_held_clicks_arrive(stack, tmp_path):
    site = Site(stack, tmp_path, *KEEPS_ALL)
    worker = site.worker()
    send(worker, range(30), 100)
    site.runtime.poll(100)
    site.server.kill()
    send_clicks(worker, range(30), 101)
    send(worker, [30], 101)
    assert not worker._sink.drain()
    assert site.runtime.poll(200) == 0 and site.runtime.stats()["outage"]
    site.runtime.close()
    runtime = site.learner("state")  # it starts without the server, too
    assert runtime.poll(200) == 0
    site.server.start()
    assert learned(runtime, 200) == right(range(30))
    assert (worker.stats()["dropped_events"], runtime.stats()["dropped_events"]) == (1, 1)


@pytest.mark.slow
def test_a_frozen_server_holds_up_no_request_and_nothing_is_learned_twice(site, monkeypatch):
    monkeypatch.setattr(client, "_TIMEOUT_SECONDS", 1)
    worker = site.worker()
    send(worker, range(30), 100)
    site.runtime.poll(100)
    os.kill(site.server.process.pid, signal.SIGSTOP)
    send_clicks(worker, range(30), 101)
    poll = threading.Thread(target=site.runtime.poll, args=(200,))
    poll.start()
    send(worker, range(30, 33), 101)
    site.runtime.learn({"ad": 99}, 1)
    assert poll.is_alive()  # it waits for the server, and those calls did not wait for it
    poll.join()
    assert site.runtime.stats()["outage"] and not worker._sink.drain()
    os.kill(site.server.process.pid, signal.SIGCONT)
    worker.click(30, 102)
    assert [row for row in learned(site.runtime, 200) if row not in right(range(30, 33))] == right(range(30), [99])


def worker_in_child(site, job):
    """Shows 30 ads, and then waits for a byte before the job. Returns the child, and the function that sends it."""
    wait, go = os.pipe()

    def work():
        worker = site.worker()
        send(worker, range(30), 100)
        worker._sink.drain()
        os.read(wait, 1)
        job(worker)

    child = start_child(work)
    wait_until(lambda: site.runtime.poll(100) or site.runtime.stats()["waiting"] == 30)
    site.stack.callback(lambda: (os.close(wait), os.close(go)))
    return child, lambda: os.write(go, b"x")


@pytest.fixture
def short_grace(monkeypatch):
    monkeypatch.setattr(members, "GRACE_SECONDS", 0.4)
    monkeypatch.setattr(members, "_OVERDUE_SECONDS", 0.3)


@pytest.mark.slow
def test_a_killed_worker_costs_nothing_that_it_had_delivered(site, short_grace):
    def click_and_die(worker):
        send_clicks(worker, range(30), 101)
        worker._sink.drain()
        os.kill(os.getpid(), signal.SIGKILL)

    child, go = worker_in_child(site, click_and_die)
    go()
    assert status_of(child) == -signal.SIGKILL
    wait_until(lambda: site.runtime.poll(101) or site.redis.hlen("ads:members") == 1)
    assert learned(site.runtime, 200) == right(range(30))


@pytest.mark.slow
@pytest.mark.parametrize("returns", [True, False])
def test_windows_wait_for_a_worker_that_is_cut_off(site, short_grace, returns):
    other = site.learner("other")
    child, go = worker_in_child(site, lambda worker: (send_clicks(worker, range(30), 101), worker.close()))
    os.kill(child, signal.SIGSTOP)
    try:
        wait_until(lambda: site.runtime.poll(100) or site.runtime._source._members._cut_off)
        assert site.runtime.poll(200) == 0 and site.runtime.stats()["outage"]
    finally:
        go()
        os.kill(child, signal.SIGCONT if returns else signal.SIGKILL)
        status_of(child)
    assert learned(site.runtime, 200) == learned(other, 200) == (right(range(30)) if returns else [])


@pytest.mark.slow
def test_a_worker_that_ends_during_an_outage_makes_no_wrong_labels(stack, tmp_path, short_grace):
    site = Site(stack, tmp_path, *KEEPS_ALL)
    child, go = worker_in_child(site, lambda worker: (send_clicks(worker, range(30), 101), worker.close()))
    site.server.kill()
    go()
    assert status_of(child) == 0
    site.server.start()
    assert learned(site.runtime, 200) == []
    assert site.runtime.stats()["discarded_impressions"] == 30


def test_at_maxmemory_the_learners_still_trim_and_the_clicks_then_arrive(site):
    worker, other = site.worker(), site.learner("other")
    send(worker, range(30), 100)
    worker._sink.drain()
    site.redis.config_set("maxmemory", 1)
    send_clicks(worker, range(30), 101)
    for runtime in (site.runtime, other):
        assert runtime.poll(200) == 0
        runtime.flush()
    assert site.redis.xlen("ads") == 0 and "maxmemory" in worker.stats()["last_error"]
    site.redis.config_set("maxmemory", 0)
    assert learned(site.runtime, 200) == right(range(30))


def test_a_full_stream_drops_impressions_and_keeps_clicks(site):
    worker = site.worker(max_event_bytes=40_000)
    send(worker, range(3000), 100)
    send_clicks(worker, range(300), 101)
    worker._sink.drain()
    assert site.redis.memory_usage("ads") < 60_000 and worker.stats()["dropped_events"] > 1000
    assert learned(site.runtime, 200)[:300] == right(range(300))


def test_a_crash_learns_nothing_twice_and_loses_nothing(site):
    def label(numbers):
        for n in numbers:
            site.write(type="label", row={"ad": n}, label=n % 3 == 0, time=100)

    def poll_and_die(flushes):
        runtime = site.learner("state")
        runtime.poll(100)
        runtime._source.acknowledge = lambda: None  # so the entries stay
        if flushes:
            runtime.flush()

    site.runtime.close()
    for start, flushes in ((0, False), (100, True), (200, False)):
        label(range(start, start + 100))
        in_child(poll_and_die, flushes)
    assert site.redis.xlen("ads") == 300
    runtime = site.learner("state")
    assert learned(runtime, 200) == right(range(300))
    assert (len(runtime._state.cursors), site.redis.xlen("ads")) == (1, 0)


def test_an_entry_is_deleted_once_every_learner_has_flushed_it(site):
    other = site.learner("other")
    other.close()
    site.serve(range(30), 100)
    assert learned(site.runtime, 200) == right(range(30)) and site.redis.xlen("ads") == 40
    other = site.learner("other")
    other.poll(200)
    site.runtime.flush()
    assert site.redis.xlen("ads") == 40
    assert learned(other, 200) == right(range(30)) and site.redis.xlen("ads") == 0


def test_a_learner_that_is_gone_for_a_day_is_dropped_and_told(site):
    site.show(range(30), 100)
    site.runtime.poll(100)
    site.runtime.close()
    site.click(range(30), 101)
    tomorrow = site.learner("other", clock=lambda: time.time() + 86_401)
    learned(tomorrow, 200)
    assert site.redis.xlen("ads") == 0 and "dropped" in tomorrow.stats()["last_error"]
    back = site.learner("state")
    assert learned(back, 200) == [] and back.stats()["event_errors"]


def test_a_copy_of_a_state_folder_does_not_read_the_stream(site):
    site.serve(range(30), 100)
    with pyfmrt.Runtime(crashed_copy(site.folder / "state")) as copy:
        assert copy.poll(200) == 0
    assert learned(site.runtime, 200) == right(range(30))


def test_a_forked_worker_has_its_own_connection(site):
    worker = site.worker()
    send(worker, range(30), 100)
    worker._sink.drain()
    in_child(lambda: (send_clicks(worker, range(15), 101), worker.close()))
    send_clicks(worker, range(15, 30), 101)
    assert learned(site.runtime, 200) == right(range(30))
    worker.close()
    assert site.redis.hlen("ads:members") == 1 and worker.stats()["write_errors"] == 0


def test_a_block_of_a_later_release_is_waited_for(site, monkeypatch):
    site.show(range(3), 100)
    with monkeypatch.context() as later:
        later.setattr(frames, "VERSION", frames.VERSION + 1)
        site.redis.xadd("ads", {"block": frames.framed(b"", 0)})
    assert site.runtime.poll(200) == 0 and "upgrade" in site.runtime.stats()["last_error"]
    site.runtime.flush()
    assert site.redis.xlen("ads") >= 1


def test_a_key_of_another_type_is_left_alone(site):
    site.redis.set("ads", "mine")
    worker = site.worker()
    send(worker, [1], 100)
    site.runtime.poll(200)
    site.runtime.flush()
    assert "WRONGTYPE" in site.runtime.stats()["last_error"] and "WRONGTYPE" in worker.stats()["last_error"]
    assert site.redis.get("ads") == b"mine"


def test_the_commands_that_the_manual_lists_are_enough(stack, tmp_path, short_grace):
    manual = (Path(__file__).parents[2] / "docs/reference/http.md").read_text()
    rules = next(line for line in manual.splitlines() if line.startswith("ACL SETUSER"))
    site = Site(stack, tmp_path, *KEEPS_ALL, "--user", *rules.split()[2:])
    url = site.url.replace("//", "//pyfmrt:PASSWORD@").replace("/0?", "/1?")
    runtime, worker = site.learner("limited", events=url), site.worker(events=url)
    site.redis.execute_command(
        "EVAL", "redis.call('SELECT', 1) redis.call('HSET', 'ads:members', 'worker a', '1.0 1')", 0
    )
    runtime.poll(0)
    runtime.poll(0)
    send(worker, range(3), 100)
    send_clicks(worker, range(3), 101)
    assert learned(runtime, 200) == right(range(3))
    send(worker, range(3, 6), 300)
    send_clicks(worker, range(3, 6), 301)
    worker.close()
    refused = site.redis.acl_log()
    site.restart()
    assert learned(runtime, 400) == right(range(6))
    assert [entry for entry in refused + site.redis.acl_log() if "setinfo" not in str(entry).lower()] == []


@pytest.mark.slow
def test_tls_checks_the_servers_certificate(stack, tmp_path, monkeypatch):
    key, certificate, port = str(tmp_path / "key.pem"), str(tmp_path / "certificate.pem"), free_port()
    request = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=test -addext"
    files = ["subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(["openssl", *request.split(), *files], check=True, capture_output=True)
    tls = ["--tls-port", str(port), "--tls-key-file", key, "--tls-cert-file", certificate, "--tls-auth-clients", "no"]
    site, url = Site(stack, tmp_path, *tls), f"rediss://127.0.0.1:{port}?stream=ads"
    assert "CERTIFICATE_VERIFY_FAILED" in site.learner("wary", events=url).stats()["last_error"]
    monkeypatch.setenv("SSL_CERT_FILE", certificate)
    site.serve(range(6), 100)
    assert learned(site.learner("trusting", events=url), 200) == right(range(6))


def shows_password(text):
    return any(part in text for part in (b"s3/cr", b"s3%2Fcr", b"w0rd"))


def test_the_password_reaches_no_log_error_stats_or_file(stack, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    site = Site(stack, tmp_path, password=PASSWORD)
    worker, said = site.worker(), []
    send(worker, range(3), 100)
    send_clicks(worker, range(3), 101)
    assert learned(site.runtime, 200) == right(range(3))
    site.runtime.checkpoint()
    site.runtime.close()
    for options in ({}, {"events": site.url.replace("w0rd", "w0rd2")}):
        with pytest.raises(pyfmrt.InputError, match="password is wrong or missing") as caught:
            pyfmrt.Runtime(tmp_path / "state", **options)
        said += traceback.format_exception(caught.value)
    runtime = site.learner("state")
    with running_redis("--rename-command", "AUTH", "") as no_auth:
        said.append(site.learner("other", events=site.url.replace(str(site.server.port), str(no_auth.port))).stats())
    site.server.kill()
    send(worker, [4], 300)
    worker._sink.drain()
    runtime.poll(300)
    assert runtime.stats()["last_error"] and worker.stats()["last_error"]
    said += [caplog.text, runtime.stats(), worker.stats(), repr(runtime), repr(worker), repr(worker._sink._url)]
    assert not shows_password(pickle.dumps(said))
    assert not any(shows_password(os.fsencode(path)) for path in tmp_path.rglob("*"))
    assert not any(shows_password(path.read_bytes()) for path in tmp_path.rglob("*") if path.is_file())


def test_the_password_may_come_from_the_environment(stack, tmp_path, monkeypatch):
    site = Site(stack, tmp_path, password=PASSWORD)
    site.runtime.close()
    site.serve(range(3), 100)
    monkeypatch.setenv("PYFMRT_REDIS_PASSWORD", PASSWORD)
    with pyfmrt.Runtime(tmp_path / "state") as runtime:
        assert learned(runtime, 200) == right(range(3))


@pytest.mark.parametrize(
    "url",
    [
        "redis://:s3/cr@t-w0rd@127.0.0.1:PORT/0",
        "redis://127.0.0.1:PORT/w0rd@127.0.0.1:PORT/0",
        "redis://127.0.0.1:PORT?stream=w0rd@127.0.0.1:PORT",
        "redis://127.0.0.1:PORT#w0rd@127.0.0.1:PORT",
        "redis://:w0rd@127.0.0.1:PORT/ads",
        "redis://:w0rd@127.0.0.1:PORT/0?steam=ads",
        "redis://:w0rd@127.0.0.1:PORT/0?stream=",
        "redis://127.0.0.1:PORT/0?stream=ads&password=w0rd",
        "redis://:w0rd@127.0.0.1:99999",
        "redis://:w0rd@[::1:PORT",
        "redis://:w0rd@:PORT",
        "kafka://user:w0rd@127.0.0.1:PORT",
        Path("redis://:w0rd@127.0.0.1:PORT/0"),
    ],
    ids=lambda url: "",
)
def test_a_bad_url_is_refused_without_being_repeated(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as own:
        url = type(url)(str(url).replace("PORT", str(own.getsockname()[1])))
        for make in (lambda: pyfmrt.Runtime("state", new_model(), events=url), lambda: pyfmrt.Replica("f", events=url)):
            with pytest.raises(pyfmrt.InputError, match="stream=name") as caught:
                make()
            assert not shows_password("".join(traceback.format_exception(caught.value)).encode())
    assert os.listdir() == []


def test_one_stream_has_one_address():
    assert address_of("VALKEY://user:secret@Cache") == "redis://user:@cache:6379/0?stream=pyfmrt"
    assert address_of("rediss://secret@[::1]:7000/3?stream=a%20b:c") == "rediss://[::1]:7000/3?stream=a%20b:c"


def test_a_missing_extra_is_named(site, monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    for make in (lambda: site.learner("other"), site.worker):
        with pytest.raises(pyfmrt.InputError, match=r"pip install .*\[redis\]"):
            make()
