"""Timing on a machine whose speed drifts."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray


def seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def stream(call: Callable[..., object], *arguments: Iterable[Any]) -> None:
    """One call for each row of the parallel `arguments`."""
    for _ in map(call, *arguments):
        pass


def medians(jobs: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each job's median seconds. The jobs take turns, so drift falls on all alike. A first round warms up."""
    times = [{name: seconds(job) for name, job in jobs.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(turn[name] for turn in times[1:]) for name in jobs}


def call_micros(
    call: Callable[..., object], *arguments: Iterable[Any], clock: Callable[[], int] = time.perf_counter_ns
) -> NDArray[np.float64]:
    """The time of each single call, which includes one reading of the clock."""
    times = []
    for given in zip(*arguments, strict=True):
        start = clock()
        call(*given)
        times.append(clock() - start)
    return np.array([time / 1000 for time in times])
