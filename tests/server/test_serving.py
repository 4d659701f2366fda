"""A server that only scores: its answers, its limits, and who may ask."""

import json
import random
import socket

import pytest

import pyfmrt
from pyfmrt.server import bodies
from support.commands import refusal
from support.runtimes import ROWS, new_model, scores, teach, wait_until
from support.servers import Server

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("serving")]
MODEL = teach(new_model(), 0, 500)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    MODEL.save(folder / "model.fmrt")
    with Server(folder, "model.fmrt") as running:
        (folder / "model.fmrt").write_bytes(b"")
        yield running


def test_it_answers_as_the_model_does(server):
    assert server.ok("/v1/score", {"rows": ROWS[:50]}) == {"scores": list(MODEL.score_many(ROWS[:50])), "version": 1}
    ads = [{"ad": row["ad"]} for row in ROWS[:100]]
    answer = server.ok("/v1/auction", {"context": ROWS[0], "candidates": ads})
    assert answer["scores"] == pytest.approx(scores(MODEL, [ROWS[0] | ad for ad in ads]), abs=1e-6)
    parts = MODEL.explain(ROWS[0])
    parts["pairs"] = {",".join(names): value for names, value in parts["pairs"].items()}
    assert server.ok("/v1/explain", {"row": ROWS[0]}) == parts
    assert server.ok("/v1/score", b'\xef\xbb\xbf{"rows": []}')["scores"] == []
    assert server.ok("/healthz") == {"status": "ok", "version": 1, "workers": 1, "workers_up": 1}


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/v1/score", b"", 400, "not JSON"),
        ("/v1/score", b'{"rows": ["\xff"]}', 400, "not JSON"),
        ("/v1/score", b'{"rows": [{"ad": %s}]}' % (b"9" * 5000), 400, "not JSON"),
        ("/v1/score", b"[" * 100_000, 400, "nested"),
        ("/v1/score", b'{"rows": [{"x": %s}]}' % (b"[" * 30 + b"]" * 30), 400, "nested"),
        ("/v1/score", [], 400, "must be a JSON object"),
        ("/v1/score", {"row": {}}, 400, 'lacks "rows"'),
        ("/v1/score", {"rows": [], "raw": True}, 400, "takes only rows"),
        ("/v1/score", {"rows": "log.csv"}, 400, "must be a list"),
        ("/v1/score", {"rows": [ROWS[0], 7]}, 400, "row 1"),
        ("/v1/score", {"rows": [{"ad": "\ud800"}]}, 400, "UTF-8"),
        ("/v1/score", {"rows": [{"publisher": 1}]}, 400, "no field 'publisher'"),
        ("/v1/score", {"rows": [{}] * (bodies.MAX_ITEMS + 1)}, 413, "the limit is"),
        ("/v1/events", {"events": []}, 400, "--state or --events"),
        ("/v1/forget", {"field": "ad", "token": 1}, 400, "no learner"),
        ("/v1/score", None, 405, "Not Allowed"),
        ("/v1/score/", {}, 404, "Not Found"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_bad_input_gets_its_cause(server, path, body, status, cause):
    got, answer = server.request(path, body)
    assert got == status and cause in answer["error"]


def test_brackets_in_text_are_not_nesting(server):
    assert server.ok("/v1/score", {"rows": [{"ad": '\\"' + "[{" * 100, "site": "\\", "user": "[" * 50}]})["scores"]


def test_a_large_body_is_refused_before_it_is_read(server):
    start = b"POST /v1/score HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    size = bodies.MAX_BODY_BYTES + 1
    for rest in (
        b"Content-Length: %d\r\n\r\n" % size,
        b"Transfer-Encoding: chunked\r\n\r\n%x\r\n" % size + bytes(size),
    ):
        with socket.create_connection(("127.0.0.1", server.port), timeout=20) as client:
            client.sendall(start + rest)
            assert client.recv(12) == b"HTTP/1.1 413"
    with socket.create_connection(("127.0.0.1", server.port)) as client:  # and one that gives up is no fault
        client.sendall(start + b"Content-Length: 99\r\n\r\n{")


def test_no_body_gives_a_500(server):
    dice = random.Random(1)
    atoms = [None, True, 0, -1, 2**64, 10**400, 1e308, 0.5, float("nan"), float("inf"), "", "a", "\0", "\udc00", [], {}]

    def value(depth):
        if depth == 0 or dice.random() < 0.3:
            return dice.choice(atoms)
        if dice.random() < 0.4:
            return [value(depth - 1) for _ in range(dice.randrange(4))]
        return {dice.choice([*ROWS[0], "", "x.y", "\ud800"]): value(depth - 1) for _ in range(dice.randrange(4))}

    statuses = set()
    for _ in range(200):
        statuses.add(server.request("/v1/score", {"rows": [value(3)]})[0])
        statuses.add(server.request("/v1/auction", {"context": value(3), "candidates": [value(3)]})[0])
        statuses.add(server.request("/v1/explain", {"row": value(3)})[0])
    assert statuses == {200, 400}


def test_without_a_token_it_refuses_what_a_web_page_could_send(server):
    for host in ("localhost", "LOCALHOST:80", "127.0.0.2:1", "[::1]:8080"):
        server.ok("/v1/stats", Host=host)
    for host in ("shop.example", "localhost.shop.example", "127.0.0.1.shop.example:80", "0.0.0.0", ""):
        assert server.request("/v1/stats", Host=host)[0] == 403
    for declared in ("text/plain", "application/x-www-form-urlencoded", "text/plain; application/json", ""):
        assert server.request("/v1/score", {"rows": []}, Content_Type=declared)[0] == 415
    server.ok("/v1/score", {"rows": []}, Content_Type="Application/JSON; charset=utf-8")


def test_with_a_token_every_route_but_one_needs_it_and_a_feed_is_followed(tmp_path):
    (tmp_path / "feed").mkdir()
    right = {"Authorization": "Bearer s3cret", "Host": "bidder.example"}
    with Server(tmp_path, "feed", token="s3cret") as server, pyfmrt.Runtime(tmp_path / "state", MODEL) as runtime:
        for wrong in ("", "Bearer", "Bearer s3cre", "Basic s3cret", "Bearer s3crét"):
            for path in ("/metrics", "/v1/stats", "/v1/score", "/other"):
                assert server.request(path, Authorization=wrong)[0] == 401
        assert server.request("/healthz")[0] == server.request("/v1/score", {"rows": []}, **right)[0] == 503
        assert "pyfmrt_workers_up 1" in server.ok("/metrics", **right)
        for version in (1, 2):
            teach(runtime, 0, 20).publish(tmp_path / "feed")
            wait_until(lambda: server.request("/healthz")[1].get("version") == runtime.stats()["version"])
            answer = server.ok("/v1/score", {"rows": ROWS[:5]}, **right)
            assert answer == {"scores": list(runtime.score_many(ROWS[:5])), "version": version}
        assert "s3cret" not in server.log.read_text() + json.dumps(server.ok("/v1/stats", **right))


def test_a_server_that_cannot_start_says_why(server, tmp_path, monkeypatch):
    monkeypatch.delenv("PYFMRT_TOKEN", raising=False)
    MODEL.save(model := tmp_path / "model.fmrt")
    MODEL.freeze().save(frozen := tmp_path / "frozen.fmrt")
    pyfmrt.Runtime(tmp_path / "used", MODEL).close()
    for arguments, cause in (
        ([tmp_path / "used"], "is a state folder"),
        ([model, "--state", tmp_path / "state", "--max-shift", 0.5], "--max-shift"),
        ([model, "--host", "0.0.0.0"], "set the variable PYFMRT_TOKEN"),
        ([model, "--port", server.port], "in use"),
        ([tmp_path / "none"], "No such file"),
        ([__file__], "not a pyfmrt model"),
        ([model, "--workers", 0], "--workers"),
        ([model, "--click-window", 5], "needs --state"),
        ([tmp_path, "--state", tmp_path / "state"], "starts from a model file"),
        ([frozen, "--state", tmp_path / "state"], "only scores"),
    ):
        assert cause in refusal("serve", "--port", 0, *arguments)
