"""What a delta of one row costs to publish and to apply, on a small and on a large model."""

import contextlib
import time
from collections.abc import Callable

import numpy as np

import pyfmrt
from benchmarks.report import Report

_ROUNDS = 25


def _cpu_seconds(job: Callable[..., object], *arguments: object) -> float:
    start = time.thread_time()
    job(*arguments)
    return time.thread_time() - start


def _model(ids: int) -> pyfmrt.Model:
    model = pyfmrt.FM({"user": "id"}, k=4)
    for first in range(0, ids, 100_000):
        rows = np.arange(first, min(first + 100_000, ids)).reshape(-1, 100).tolist()
        model.learn_many([{"user": users} for users in rows], np.arange(len(rows)) % 2)
    return model


def run(report: Report) -> None:
    sizes = report.size(100_000, 1000), report.size(10_000_000, 10_000)
    with contextlib.ExitStack() as stack:
        feeds = []
        for ids in sizes:
            runtime = stack.enter_context(pyfmrt.Runtime(report.folder / f"state {ids}", _model(ids)))
            runtime.publish(feed := report.folder / f"feed {ids}")
            for first in range(0, ids // 10, 100):  # so that a replica holds much beside the snapshot
                runtime.learn({"user": list(range(first, first + 100))}, 1)
            runtime.publish(feed)
            feeds.append((runtime, feed, stack.enter_context(pyfmrt.Replica(feed, refresh_every=None))))
        times = np.zeros((_ROUNDS, len(sizes), 2))
        for number in range(_ROUNDS):
            for place, (runtime, feed, replica) in enumerate(feeds):
                runtime.learn({"user": number}, 1)
                times[number, place] = _cpu_seconds(runtime.publish, feed), _cpu_seconds(replica.refresh)
                assert replica.version == number + 3 and replica.stats()["overlay_features"] == sizes[place] // 10
    small, large = np.median(times, axis=0) * 1e3
    report.table(
        "A delta of one row, in ms of CPU time, after a tenth of the ids have changed since the snapshot",
        ["", *(f"{ids:,} ids" for ids in sizes), "ratio (target: at most 3)"],
        [
            [name, f"{a:.2f}", f"{b:.2f}", f"{b / a:.2f}"]
            for name, a, b in zip(("publish", "apply"), small, large, strict=True)
        ],
    )
