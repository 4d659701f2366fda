"""Events a second in one process, through a folder, and through Redis: from a worker's call to the learner's flush."""

import contextlib
import json
import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import pyfmrt
from benchmarks import redis_server
from benchmarks.redis_server import RedisServer
from benchmarks.report import Report
from benchmarks.timing import seconds
from pyfmrt.data.generated import FIELDS, AdLog

_ROUND_SECONDS, _WINDOW = 1000, 1500  # on the set-ups' own clock, so each round closes the windows of an earlier one
_WARM_ROUNDS = 2


class _SetUp:
    def __init__(self, report: Report, stack: contextlib.ExitStack, name: str, events: str | None) -> None:
        folder, self._round = report.folder / name, 0
        options: dict[str, Any] = {"events": events, "clock": lambda: time.time() + _ROUND_SECONDS * self._round}
        runtime = pyfmrt.Runtime(folder / "state", pyfmrt.FFM(FIELDS), click_window=_WINDOW, **options)
        self.runtime = stack.enter_context(runtime)
        self.runtime.publish(folder / "feed")
        self._replica = partial(pyfmrt.Replica, folder / "feed", refresh_every=None, **options) if events else None

    def send(self, rows: list[Any], clicks: Any) -> None:
        self._round += 1
        with self._replica() if self._replica else contextlib.nullcontext(self.runtime) as worker:
            for number, (row, click) in enumerate(zip(rows, clicks, strict=True)):
                worker.impression(f"{self._round}-{number}", row)
                if click:
                    worker.click(f"{self._round}-{number}")

    def learn(self) -> None:
        self.runtime.poll()
        self.runtime.flush()


class _JsonSetUp(_SetUp):
    """Stands in for a writer in another language, whose own cost is not measured."""

    def __init__(self, report: Report, stack: contextlib.ExitStack, server: RedisServer) -> None:
        super().__init__(report, stack, "json", server.url + "-json")
        self._client = server.client

    def _events(self, rows: list[Any], clicks: Any) -> Iterator[dict[str, Any]]:
        for number, (row, click) in enumerate(zip(rows, clicks, strict=True)):
            yield {"type": "impression", "id": f"{self._round}-{number}", "row": row}
            if click:
                yield {"type": "click", "id": f"{self._round}-{number}"}

    def send(self, rows: list[Any], clicks: Any) -> None:
        self._round += 1
        with self._client.pipeline(transaction=False) as pipeline:
            for event in self._events(rows, clicks):
                pipeline.xadd("ads-json", {"event": json.dumps(event)})
            pipeline.execute()


def _server_seconds(server: RedisServer) -> float:
    cpu = server.client.info("cpu")
    return float(cpu["used_cpu_sys"] + cpu["used_cpu_user"])


def _round(set_up: _SetUp, server: RedisServer, rows: list[Any], clicks: Any) -> tuple[float, ...]:
    """The seconds of the worker, the learner and the server, and the server's bytes."""
    before, empty = _server_seconds(server), server.client.info("memory")["used_memory"]
    sending = seconds(partial(set_up.send, rows, clicks))
    held = server.client.info("memory")["used_memory"] - empty
    return sending, seconds(set_up.learn), _server_seconds(server) - before, held


def run(report: Report) -> None:
    if not report.has("Redis", "redis") or redis_server.PROGRAM is None:
        report.note("It also needs a redis-server or a valkey-server, which `make bench` installs.")
        return
    rows, clicks = AdLog().rows(report.size(20_000, 200))
    events, count = len(rows) + int(sum(clicks)), _WARM_ROUNDS + report.size(5, 1)
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(RedisServer(report.folder / "server", *redis_server.KEEPS_ALL))
        set_ups = {
            "one process": _SetUp(report, stack, "alone", None),
            "a folder": _SetUp(report, stack, "folder", str(report.folder / "events")),
            "Redis, from a `Replica`": _SetUp(report, stack, "redis", server.url),
            "Redis, in JSON": _JsonSetUp(report, stack, server),
        }
        rounds = [{name: _round(one, server, rows, clicks) for name, one in set_ups.items()} for _ in range(count)]
        for name, one in set_ups.items():
            stats = one.runtime.stats()
            assert stats["rows"] == (count - _WARM_ROUNDS) * len(rows), f"{name} has lost events: {stats}"
        info = server.client.info("server")

    table, folder = [], statistics.median(sum(turn["a folder"][:2]) for turn in rounds[_WARM_ROUNDS:])
    for name in set_ups:
        turns = [turn[name] for turn in rounds[_WARM_ROUNDS:]]
        sending, learning, serving, held = map(statistics.median, zip(*turns, strict=True))
        both = statistics.median(sum(turn[:2]) for turn in turns)
        cells = [f"{round(events / spent, -3):,.0f}" for spent in (sending, learning, both)] + [f"{folder / both:.2f}"]
        if "JSON" in name:
            cells = ["", cells[1], "", ""]
        in_redis = [f"{round(events / serving, -3):,.0f}", f"{held / events:.0f}"] if "Redis" in name else ["", ""]
        table.append([name, *cells, *in_redis])
    version = f"Valkey {info['valkey_version']}" if "valkey_version" in info else f"Redis {info['redis_version']}"
    report.table(
        f"Events a second: an FFM on a generated ad log of {len(FIELDS)} fields, and {version} on loopback",
        ["through", "a worker", "the learner", "both in turn", "against the folder", "the server's core", "bytes each"],
        table,
    )
