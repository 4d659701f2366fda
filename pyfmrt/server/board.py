"""Memory that the server's processes share, so that any worker can answer for all. It outlasts a worker's restart."""

import bisect
import json
import mmap
import os
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

ROUTES = (
    "score",
    "auction",
    "explain",
    "events",
    "forget",
    "rollback",
    "model",
    "healthz",
    "stats",
    "metrics",
    "other",
)
STATUSES = ("2xx", "4xx", "5xx")
BUCKETS = (0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.5, 2.0)  # seconds
SILENT_SECONDS = 5  # after which a worker that has not said that it lives counts as down

_STATS_BYTES = 4096
_SLOT = np.dtype(
    [
        ("pid", "i8"),  # 0 while the process is down
        ("restarts", "i8"),
        ("heartbeat", "f8"),  # 0 until the process has started up
        ("version", "i8"),  # 0 while it cannot score
        ("accepted", "i8"),
        ("requests", "i8", (len(ROUTES), len(STATUSES))),
        ("latencies", "i8", (len(ROUTES), len(BUCKETS) + 1)),
        ("seconds", "f8", len(ROUTES)),
        ("stats", f"S{_STATS_BYTES}"),  # its Replica's, as JSON
    ]
)

_UNANSWERED = np.dtype([("digest", "u8"), ("prefix", "S16"), ("worker", "i8")])  # see retries.py
_MAX_UNANSWERED = 1 << 15


def _shared(path: str, record: np.dtype[np.void], count: int) -> NDArray[np.void]:
    with open(path, "a+b") as file:
        if not file.tell():
            file.write(bytes(count * record.itemsize))
            file.flush()
        return np.frombuffer(mmap.mmap(file.fileno(), 0), record)


class Board:
    """A slot for each worker, and last the learner's. Each value in a slot has one writer at a time."""

    def __init__(self, folder: str, workers: int) -> None:
        self.slots = _shared(os.path.join(folder, "board"), _SLOT, workers + 1)
        self.unanswered = _shared(os.path.join(folder, "unanswered"), _UNANSWERED, _MAX_UNANSWERED)
        self.workers, self.learner = self.slots[:-1], self.slots[-1]

    def up(self) -> Any:
        """The slots of the workers that answer."""
        beats = self.workers["heartbeat"]
        return self.workers[(self.workers["pid"] > 0) & (beats > 0) & (time.monotonic() - beats < SILENT_SECONDS)]


class Slot:
    """One worker's part."""

    def __init__(self, board: Board, number: int) -> None:
        self.record = board.slots[number]
        # Through a memoryview an increment takes a third of NumPy's time.
        self._requests, self._latencies, self._seconds = (
            memoryview(self.record[name].reshape(-1)) for name in ("requests", "latencies", "seconds")
        )

    def count(self, route: int, status: int, seconds: float) -> None:
        self._requests[route * len(STATUSES) + (status >= 400) + (status >= 500)] += 1
        self._latencies[route * (len(BUCKETS) + 1) + bisect.bisect_left(BUCKETS, seconds)] += 1
        self._seconds[route] += seconds  # type: ignore[call-overload]

    def post(self, stats: dict[str, Any]) -> None:
        self.record["stats"] = json.dumps({**stats, "last_error": (stats["last_error"] or "")[:200] or None}).encode()


def stats_of(slot: Any) -> dict[str, Any]:
    """Empty if it is being written."""
    try:
        return dict(json.loads(slot["stats"]))
    except ValueError:
        return {}
