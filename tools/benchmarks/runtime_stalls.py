"""How long a request waits while another thread writes a checkpoint or a snapshot of a large model."""

import itertools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import pyfmrt
from benchmarks.report import Report
from benchmarks.workloads import Row, generated

_MAX_CALLS = 20_000_000


def _large_model(fields: list[str], size: int) -> pyfmrt.Model:
    model, tokens = pyfmrt.FFM(fields), itertools.count()
    while model.stats()["bytes"] < size:
        model.learn_many([dict.fromkeys(fields, next(tokens)) for _ in range(100)], [0, 1] * 50)
    return model


def _during(job: Callable[[], object], request: Callable[..., object], rows: list[Row]) -> list[str]:
    """From the end of one request to the end of the next, so that no wait for the GIL goes unseen."""
    ends, count, clock = np.ones(_MAX_CALLS, np.int64).data, 1, time.perf_counter_ns
    with ThreadPoolExecutor(1) as pool:
        ends[0] = clock()
        future = pool.submit(job)
        while count + len(rows) < len(ends) and (count == 1 or not future.done()):
            for row in rows:
                request(row)
                ends[count] = clock()
                count += 1
        future.result()
    micros = np.diff(np.asarray(ends)[:count]) / 1000
    return [
        f"{micros.sum() / 1e6:.1f}",
        *(f"{time:.1f}" for time in np.percentile(micros, [50, 99])),
        f"{micros.max():,.0f}",
        f"{(micros > 1000).mean() * 1e6:.0f}",
    ]


def run(report: Report) -> None:
    rows, waiting = generated(1000).rows, report.size(100_000, 100)
    model = _large_model(list(rows[0]), report.size(10**9, 10**7))
    with pyfmrt.Runtime(report.folder / "state", model) as runtime:
        del model
        for number, row in zip(range(waiting), itertools.cycle(rows)):
            runtime.impression(number, row)
        for row in rows:
            runtime.learn(row, 0)
        runtime.flush()
        jobs: dict[str, Callable[[], object]] = {
            "nothing": partial(time.sleep, report.size(5, 0)),
            "a checkpoint": runtime.checkpoint,
            "a snapshot": partial(runtime.publish, report.folder / "feed"),
        }
        report.table(
            f"One thread scoring without a break: FFM of {runtime.stats()['bytes'] / 1e9:.2f} GB, {waiting:,} waiting",
            ["under way", "for seconds", "median, µs", "p99, µs", "slowest, µs", "over 1 ms, per million"],
            [[name, *_during(job, runtime.score, rows)] for name, job in jobs.items()],
        )
