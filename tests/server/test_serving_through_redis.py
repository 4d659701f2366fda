"""Two servers stand for two hosts: one learns, and the other follows its feed and sends it events through Redis."""

import signal
from pathlib import Path

import pytest
from benchmarks.redis_server import KEEPS_ALL

import pyfmrt
from pyfmrt.runtime.state.log_reader import latest_rows
from support.runtimes import wait_until
from support.servers import Server
from support.streams import running_redis

pytestmark = pytest.mark.slow
PASSWORD = "pass-w0rd"


def test_events_reach_the_learner_through_kills_and_an_outage(tmp_path):
    here, there = tmp_path / "here", tmp_path / "there"
    for folder in (here, there):
        folder.mkdir()
    pyfmrt.FM(["ad"]).save(here / "model.fmrt")
    shown = [{"type": "impression", "id": n, "row": {"ad": n}, "time": 100} for n in range(30)]
    clicks = [{"type": "click", "id": n, "time": 101} for n in range(0, 30, 3)]
    later = [{"type": "impression", "id": "later", "row": {"ad": 99}, "time": 1e4}]
    later.append({"type": "click", "id": "later", "time": 1e4})
    with running_redis(*KEEPS_ALL, password=PASSWORD) as redis:
        learning = ["model.fmrt", "--state", "state", "--feed", "feed", "--outcomes", "rows", "--events", redis.url]
        learning += ["--publish-every", 0.2]
        with Server(here, *learning) as learner, Server(there, here / "feed", "--events", redis.url) as follower:
            assert follower.ok("/v1/events", {"events": shown}) == {"accepted": 30}
            learner.await_stats(waiting=30)
            redis.kill()
            status, said = follower.request("/v1/events", {"events": clicks})
            assert status == 503 and follower.ok("/v1/score", {"rows": [{"ad": 1}]})["scores"]
            learner.await_stats(outage=True)
            said = [said, *(server.ok(route) for server in (learner, follower) for route in ("/v1/stats", "/metrics"))]
            said += [Path(f"/proc/{child}/cmdline").read_text() for child in learner.children()]
            redis.start()
            assert follower.ok("/v1/events", {"events": clicks}) == {"accepted": 10}
            assert learner.ok("/v1/events", {"events": later}) == {"accepted": 2}
            wait_until(lambda: redis.client.xlen("ads") == 0)
            said.append(learner.log.read_text())
            learner.kill()
            assert learner.process.returncode == -signal.SIGKILL
            with Server(here, *learning) as again:
                wait_until(lambda: again.ok("/v1/stats")["rows"] >= 30)
                wait_until(lambda: len(set(follower.ok("/v1/score", {"rows": [{"ad": 0}, {"ad": 1}]})["scores"])) == 2)
    rows, labels, _ = latest_rows(str(here / "rows"), 100)
    learned = sorted(zip((int(row["ad"]) for row in rows), labels, strict=True))
    assert [row for row in learned if row != (99, 1)] == [(n, n % 3 == 0) for n in range(30)]
    assert PASSWORD not in str(said)
    assert not any(PASSWORD.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
