"""A server with a learner: events, changes, deaths, and the files that describe it."""

import json
import os
import re
import signal
import socket
import time

import jsonschema
import promql_parser
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

import pyfmrt
from pyfmrt.runtime import system
from pyfmrt.runtime.events import json_event
from pyfmrt.server import routes
from support.helpers import ROOT, file_of
from support.runtimes import needs_linux, wait_until
from support.servers import Server

pytestmark = [pytest.mark.slow, needs_linux]
DOCS = ROOT / "docs" / "server"
ROW = {"site": "espn", "ad": "nike"}


def started(folder, *arguments):
    pyfmrt.FFM(["site", "ad"]).save(folder / "model.fmrt")
    return Server(folder, "model.fmrt", "--state", "state", "--publish-every", 0.1, *arguments)


def labels(count, every=10):
    """The ad "a0" is clicked half of the time."""
    rows = ({"site": f"s{number % 7}", "ad": f"a{number % 5}"} for number in range(count))
    return {"events": [{"type": "label", "row": row, "label": int(n % every == 0)} for n, row in enumerate(rows)]}


def score(server, row):
    return server.ok("/v1/score", {"rows": [row]})["scores"][0]


def learned(server, rows):
    """The version that has them."""
    server.await_stats(rows=rows)
    version = server.ok("/healthz")["version"] + 3
    wait_until(lambda: server.ok("/healthz")["version"] >= version)
    return version


def test_it_learns_guards_rolls_back_forgets_and_takes_a_new_model(tmp_path):
    with started(tmp_path, "--workers", 2) as server:
        bad = {"events": [*labels(3)["events"], {"type": "click"}]}
        assert server.request("/v1/events", bad) == (400, {"error": "event 3: an event of type 'click' needs 'id'"})
        assert server.ok("/v1/events", labels(5000)) == {"accepted": 5000}
        good, rare, common = (
            learned(server, 5000),
            score(server, {"site": "s1", "ad": "a1"}),
            score(server, {"site": "s1", "ad": "a0"}),
        )
        assert rare < 0.1 and common > 0.3

        server.ok("/v1/events", labels(15_000, every=1))
        server.await_stats(rows=20_000)
        wait_until(lambda: server.ok("/v1/stats")["held_versions"])
        version = server.ok("/v1/forget", {"field": "ad", "token": "a0"})["version"]
        for _ in range(10):
            answer = server.ok("/v1/score", {"rows": [{"ad": "a0"}, {"ad": "never seen"}]})
            assert answer["version"] >= version and answer["scores"][0] == answer["scores"][1]
        assert server.ok("/v1/rollback", {"version": good})["version"] > version
        assert score(server, {"site": "s1", "ad": "a1"}) == rare and score(server, {"ad": "a0"}) == score(server, {})
        assert server.request("/v1/rollback", {"version": 10**9})[0] == 400
        assert server.request("/v1/forget", {"field": ["ad"], "token": 1})[0] == 400

        server.ok("/v1/events", labels(3000))
        server.await_stats(rows=8000)
        broken = pyfmrt.FM(["site", "ad"])
        broken.learn_many([{"ad": "a1"}] * 500, [1] * 500)
        put = {"method": "PUT", "Content_Type": "application/octet-stream"}
        assert server.request("/v1/model", file_of(broken), **put)[0] == 409
        for query, body in (("", b"junk"), ("?since=soon", file_of(broken)), ("?since=nan", file_of(broken))):
            assert server.request("/v1/model" + query, body, **put)[0] == 400
        server.ok("/v1/model?force=true", file_of(broken), **put)
        assert score(server, {"ad": "a1"}) == broken.score({"ad": "a1"})
    assert server.process.returncode == 0 and not list(tmp_path.glob("state/.pyfmrt-*"))


def test_the_dead_are_started_again_and_accepted_events_outlive_them_all(tmp_path):
    with started(tmp_path, "--workers", 2) as server:
        for _ in range(20):
            score(server, ROW)
        learner, worker, _ = server.children()
        server.process.send_signal(signal.SIGSTOP)
        for victim in (learner, worker):
            os.kill(victim, signal.SIGKILL)
        wait_until(lambda: not is_running(learner) and not is_running(worker))
        with system.Handle(str(tmp_path / "state"), os.O_RDONLY) as state:
            state.lock()  # keeps the learner down
            server.process.send_signal(signal.SIGCONT)
            wait_until(lambda: not server.ok("/healthz")["learner_up"])
            assert server.ok("/healthz")["status"] == "degraded"
            server.ok("/v1/events", labels(100))
        server.await_stats(rows=100, workers_up=2, worker_restarts=1, learner_up=True)
        assert server.ok("/v1/stats")["learner_restarts"] >= 1
        assert 'pyfmrt_requests_total{route="score",status="2xx"} 20.0' in server.ok("/metrics")
        server.ok("/v1/events", labels(50))
        server.kill()
    with started(tmp_path) as server:
        server.await_stats(rows=150)
        server.ok("/v1/events", labels(7))
        children = server.children()
        server.process.kill()  # the others then stop by themselves
        wait_until(lambda: not any(is_running(child) for child in children))
    with started(tmp_path) as server:
        server.await_stats(rows=157)


def test_a_restart_keeps_to_the_events_that_the_state_remembers(tmp_path):
    for arguments, rows in ((["--events", "shared"], 5), ([], 10)):
        with started(tmp_path, *arguments) as server:
            server.ok("/v1/events", labels(5))
            server.await_stats(rows=rows)
    assert not (tmp_path / "state" / "events").exists()


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_sigterm_finishes_the_requests_under_way_and_waits_for_no_client_for_ever(tmp_path):
    body = json.dumps(labels(9)).encode()
    start = (
        b"POST /v1/events HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    )
    with (
        started(tmp_path) as server,
        socket.create_connection(address := ("127.0.0.1", server.port)) as slow,
        socket.create_connection(address) as stuck,
    ):
        for client in (slow, stuck):
            client.sendall(start % len(body) + body[:5])
        server.ok("/healthz")
        server.process.terminate()
        time.sleep(0.5)
        slow.sendall(body[5:])
        assert slow.recv(12) == b"HTTP/1.1 200" and server.process.wait(25) == 0
    with pyfmrt.Runtime(tmp_path / "state") as runtime:
        assert runtime.stats()["rows"] == 9


def test_events_that_cannot_be_kept_get_a_503(tmp_path):
    pyfmrt.FFM(["site", "ad"]).save(tmp_path / "model.fmrt")
    with Server(tmp_path, "model.fmrt", "--events", "events") as server:
        (tmp_path / "events").rmdir()
        (tmp_path / "events").touch()
        assert server.request("/v1/events", labels(1))[0] == 503
        (tmp_path / "events").unlink()
        wait_until(lambda: server.request("/v1/events", labels(1))[0] == 200)
        assert server.ok("/v1/stats")["accepted_events"] == 1


def test_the_description_the_dashboard_and_the_alerts_fit_the_server(tmp_path):
    spec = json.loads((DOCS / "openapi.json").read_text())
    operations = {(path, method.upper()): own for path, item in spec["paths"].items() for method, own in item.items()}
    assert operations.keys() == set(routes.METHODS.items())
    described = spec["components"]["schemas"]["Event"]["oneOf"]
    assert {one["properties"]["type"]["const"]: set(one["properties"]) for one in described} == json_event._KEYS

    def check(value, described):
        jsonschema.validate(
            value, {**next(iter(described["content"].values()))["schema"], "components": spec["components"]}
        )

    with started(tmp_path, "--click-window", 0.2) as server:
        shown = [{"type": "impression", "id": number, "row": ROW, "score": number / 100} for number in range(10)]
        server.ok("/v1/events", {"events": [*shown, {"type": "click", "id": 3}]})
        server.await_stats(rows=10)
        samples = [one for family in text_string_to_metric_families(server.ok("/metrics")) for one in family.samples]
        for (path, method), operation in operations.items():
            body = file_of(pyfmrt.FM(["site"])) if method == "PUT" else None
            if method == "POST":
                check(
                    body := operation["requestBody"]["content"]["application/json"]["example"], operation["requestBody"]
                )
            check(server.ok(path, body, method), operation["responses"]["200"])
            for status, answer in (server.request(path, b"{", method), server.request(path, body, method, Host="x")):
                assert str(status) in operation["responses"]
                if status != 200:
                    check(answer, spec["components"]["responses"][str(status)])

    panels = json.loads((DOCS / "dashboard.json").read_text())["panels"]
    (group,) = yaml.safe_load((DOCS / "alerts.yml").read_text())["groups"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]] + [
        rule["expr"] for rule in group["rules"]
    ]
    assert len(queries) > 30
    for query in queries:
        promql_parser.parse(query)
        for name, selector in re.findall(r"(pyfmrt_\w+)(?:\{(.*?)\})?", query):
            given = [sample.labels | {"job": "$job"} for sample in samples if sample.name == name]
            assert given, name
            for label, values in re.findall(r'(\w+)=~?"(.*?)"', selector):
                assert set(values.split("|")) <= {own.get(label) for own in given}, query
