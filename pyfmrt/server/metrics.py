"""The whole server's `stats()` and Prometheus text, whichever worker is asked."""

import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric

from pyfmrt.integrations.prometheus import Collector
from pyfmrt.server.board import BUCKETS, ROUTES, STATUSES, Board, stats_of

_SUMMED = ("feed_errors", "queued_events", "unknown_fields")
_HIGHEST = ("lag_versions", "lag_seconds", "age_seconds", "overlay_features")
_RENAMED = {"version": "published_version", "lag_seconds": "learner_lag_seconds"}  # as the workers have them too
_COUNTERS = {
    "accepted_events": "Events that were answered with 200",
    "worker_restarts": "Workers that were started again",
    "learner_restarts": "Times that the learner was started again",
}


def server_stats(board: Board, own: dict[str, Any], learner: dict[str, Any] | None, learns: bool) -> dict[str, Any]:
    """The learner's `stats()` over this worker's, and the workers' together. `learner` is None while it is down."""
    up = board.up()
    workers = [own, *(stats for slot in up if (stats := stats_of(slot)).get("worker", own["worker"]) != own["worker"])]
    stats = {
        **{name: value for name, value in own.items() if name not in ("worker", "held", "events", "dropped_events")},
        **{
            name: sum(one[name] for one in workers)
            for name in ("events", "dropped_events")
            if name in own and not learns
        },
        **{_RENAMED.get(name, name): value for name, value in (learner or {}).items()},
        **{name: sum(one.get(name, 0) for one in workers) for name in _SUMMED},
        **{name: max((one[name] for one in workers if one[name] is not None), default=None) for name in _HIGHEST},
        "version": int(up["version"].min()) or None if len(up) else None,
        "workers": len(board.workers),
        "workers_up": len(up),
        "worker_restarts": int(board.workers["restarts"].sum()),
        "accepted_events": int(board.workers["accepted"].sum()),
    }
    stats["write_errors"] = sum(one.get("write_errors", 0) for one in [*workers, learner or {}])
    stats["last_error"] = next(filter(None, (one.get("last_error") for one in [learner or {}, *workers])), None)
    if learns:
        stats |= {"learner_up": learner is not None, "learner_restarts": int(board.learner["restarts"])}
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in stats.items()
    }


def _families(board: Board, stats: dict[str, Any]) -> Iterator[Metric]:
    others = {name: value for name, value in stats.items() if name not in _COUNTERS}
    yield from Collector(SimpleNamespace(stats=lambda: others)).collect()
    for name in _COUNTERS.keys() & stats.keys():
        yield CounterMetricFamily(f"pyfmrt_{name}", _COUNTERS[name], stats[name])
    requests = CounterMetricFamily("pyfmrt_requests", "Requests that were answered", labels=["route", "status"])
    latency = HistogramMetricFamily(
        "pyfmrt_request_seconds", "From a request's headers to its answer", labels=["route"]
    )
    counts, latencies, seconds = (board.workers[name].sum(axis=0) for name in ("requests", "latencies", "seconds"))
    for number, route in enumerate(ROUTES):
        for status, count in zip(STATUSES, counts[number].tolist(), strict=True):
            requests.add_metric([route, status], count)
        buckets = zip([*map(str, BUCKETS), "+Inf"], latencies[number].cumsum().tolist(), strict=True)
        latency.add_metric([route], list(buckets), float(seconds[number]))
    yield from (requests, latency)


def prometheus_text(board: Board, stats: dict[str, Any]) -> bytes:
    families: Any = SimpleNamespace(collect=lambda: _families(board, stats))
    return generate_latest(families)
