"""`pyfmrt serve` under wrk, on loopback: auctions against a server that only parses them, and beside a busy learner."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import pyfmrt
from benchmarks.report import Report
from pyfmrt.data.generated import FIELDS, AdLog

_CANDIDATES, _CONNECTIONS, _EVENTS_A_SECOND = 100, 4, 1000
_SCRIPT = """
wrk.method, wrk.headers["Content-Type"], wrk.body = "POST", "application/json", io.open("body.json"):read("*a")
function done(summary, latency)
  local errors = summary.errors
  print(summary.requests / summary.duration * 1e6, latency:percentile(50) / 1e3, latency:percentile(99) / 1e3,
        errors.connect + errors.read + errors.write + errors.status + errors.timeout)
end
"""
# Python runs this in every process of the server.
_CONSTANT = """
import numpy, pyfmrt
pyfmrt.Model.score_candidates = lambda model, context, candidates: numpy.full(len(candidates), 0.5)
"""


@contextlib.contextmanager
def _server(folder: Path, *arguments: str, **variables: str) -> Iterator[str]:
    command = [sys.executable, "-m", "pyfmrt", "serve", "model.fmrt", "--port", "0", *arguments]
    environment = {name: value for name, value in os.environ.items() if name != "PYFMRT_TOKEN"} | variables
    with subprocess.Popen(command, cwd=folder, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr is not None
            yield next(line for line in process.stderr if line.startswith("serving on")).split()[-1]
        finally:
            process.terminate()


def _call(url: str, body: bytes | None = None) -> Any:
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as response:
        return json.load(response)


def _load(folder: Path, url: str, body: Any, seconds: int) -> list[float]:
    """Requests a second, and the p50 and p99 in ms."""
    (folder / "body.json").write_text(json.dumps(body))
    command = ["wrk", "-t1", f"-c{_CONNECTIONS}", f"-d{seconds}s", "-s", "load.lua", url]
    output = subprocess.run(
        command, cwd=folder, capture_output=True, text=True, check=True, timeout=seconds + 30
    ).stdout
    *figures, errors = map(float, output.splitlines()[-1].split())
    if errors:
        raise RuntimeError(f"{errors:.0f} requests failed")
    return figures


@contextlib.contextmanager
def _teaching(url: str, events: list[Any]) -> Iterator[None]:
    """Ten events a request, so that each version is a delta of some thousands of ids."""
    stop, bodies = (
        threading.Event(),
        [json.dumps({"events": events[at : at + 10]}).encode() for at in range(0, len(events), 10)],
    )

    def send() -> None:
        start = time.monotonic()
        for number, body in enumerate(bodies):
            if not stop.wait(start + number * 10 / _EVENTS_A_SECOND - time.monotonic()):
                _call(f"{url}/v1/events", body)

    (sender := threading.Thread(target=send)).start()
    try:
        yield
    finally:
        stop.set()
        sender.join()


def run(report: Report) -> None:
    if not report.has("The server", "starlette", "uvicorn", "prometheus_client"):
        return
    if shutil.which("wrk") is None:
        report.note("The server is left out: it needs the load generator wrk.")
        return
    folder, rounds, seconds = report.folder, report.size(3, 1), report.size(2, 1)
    rows, clicks = AdLog().rows(report.size(200_000, 2000))
    model = pyfmrt.FFM(FIELDS)
    model.learn_many(rows, clicks)
    model.save(folder / "model.fmrt")
    (folder / "load.lua").write_text(_SCRIPT)
    (folder / "constant").mkdir()
    (folder / "constant" / "sitecustomize.py").write_text(_CONSTANT)
    own = list(FIELDS)[-4:]
    context = {name: value for name, value in rows[0].items() if name not in own}
    auction = {"context": context, "candidates": [{name: row[name] for name in own} for row in rows[:_CANDIDATES]]}
    events = [
        {"type": "label", "row": row, "label": int(click)} for row, click in zip(rows, clicks[:10_000], strict=False)
    ]
    runs: dict[str, list[list[float]]] = {
        "constant scores, after parsing the body": [],
        "real scores": [],
        "the same, while it learns and publishes each second": [],
    }
    with (
        _server(folder, PYTHONPATH=str(folder / "constant")) as constant,
        _server(folder) as quiet,
        _server(folder, "--state", "state", "--publish-every", "1") as learning,
    ):
        assert set(_call(f"{constant}/v1/auction", json.dumps(auction).encode())["scores"]) == {0.5}
        for _ in range(rounds):
            for figures, url in zip(runs.values(), (constant, quiet, learning), strict=True):
                with _teaching(url, events if url == learning else []):
                    figures.append(_load(folder, f"{url}/v1/auction", auction, seconds))
        stats = _call(f"{learning}/v1/stats")
        intake = _load(folder, f"{learning}/v1/events", {"events": events[:100]}, seconds)[0] * 100
    medians = np.median(list(runs.values()), axis=1)
    report.table(
        f"Auctions of {_CANDIDATES} candidates: an FFM of {len(FIELDS)} fields, one worker, {_CONNECTIONS} connections",
        ["server", "requests a second", "p50, ms", "p99, ms"],
        [
            [name, f"{rate:,.0f}", f"{p50:.2f}", f"{p99:.2f}"]
            for name, (rate, p50, p99) in zip(runs, medians, strict=True)
        ],
    )
    report.note(
        f"Real scores come at {medians[1, 0] / medians[0, 0]:.2f} of the constant ones' rate (target: at least 0.5). "
        f"Learning makes the p99 {medians[2, 2] / medians[1, 2]:.2f} times as long (target: at most 2), over "
        f"{stats['accepted_events']:,} events and {stats['version']} versions. "
        f"In requests of 100, one worker accepts {intake:,.0f} events a second."
    )
