"""examples/ad_server, under uvicorn and over HTTP."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import sys

import pytest

import pyfmrt
from support.helpers import ROOT, run
from support.runtimes import wait_until

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples" / "ad_server"


def ask(connection, method, path, status=200):
    connection.request(method, path)
    response = connection.getresponse()
    answer = json.load(response)
    assert response.status == status, answer
    return answer


@pytest.fixture
def server(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, EXAMPLE, tmp_path, "--port", str(port), "--click-window", "3"]
    with subprocess.Popen(command, env={**os.environ, "PYTHONPATH": str(ROOT)}, start_new_session=True) as process:
        try:
            yield process, port
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


@contextlib.contextmanager
def one_connection_to_each_worker(process, port):
    found = {}

    def reached_both():
        assert process.poll() is None
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        with contextlib.suppress(ConnectionError):
            if found.setdefault(ask(connection, "GET", "/stats")["worker"], connection) is connection:
                return len(found) == 2
        connection.close()
        for kept in found.values():
            ask(kept, "GET", "/stats")  # the server closes a connection that lies idle
        return False

    try:
        wait_until(reached_both)
        yield list(found.values())
    finally:
        for connection in found.values():
            connection.close()


def test_the_scores_move_toward_clicks_that_reach_another_worker(server, tmp_path):
    process, port = server
    with one_connection_to_each_worker(process, port) as workers:
        assert set(ask(workers[0], "GET", "/scores?site=liked")["scores"].values()) == {0.5}
        shown = {"liked": [], "ignored": []}
        for number in range(80):
            site = ("liked", "ignored")[number // 2 % 2]
            bid = ask(workers[number % 2], "POST", f"/bid?site={site}")
            shown[site].append(bid["ad"])
            if site == "liked":
                assert ask(workers[1 - number % 2], "POST", f"/click?id={bid['id']}")["worker"] != bid["worker"]
        assert "no field 'colour'" in ask(workers[0], "POST", "/bid?colour=red", status=400)["error"]
        assert "impression's id" in ask(workers[0], "POST", "/click", status=400)["error"]
        wait_until(lambda: [ask(worker, "GET", "/stats")["rows"] for worker in workers] == [80, 80])
        for worker in workers:
            liked, ignored = (ask(worker, "GET", f"/scores?site={site}")["scores"] for site in shown)
            assert liked[max(liked, key=shown["liked"].count)] > 0.6
            assert ignored[max(ignored, key=shown["ignored"].count)] < 0.4

    visitors = run(EXAMPLE / "visitors.py", "--port", port, "--rounds", 1)
    assert "clicked; on sports: boots" in visitors.stdout, visitors.stderr
    process.terminate()
    assert process.wait(60) == 0
    with pyfmrt.Runtime(tmp_path / "state", events=tmp_path / "events") as runtime:
        runtime.poll()
        assert (runtime.stats()["impressions"], runtime.stats()["dropped_events"]) == (380, 0)
