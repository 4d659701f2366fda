"""Timing on a machine whose speed drifts."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Calls = tuple[Any, ...]  # a function, then a list for each of its arguments
Jobs = Mapping[str, Callable[[], object]]


def seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def stream(call: Callable[..., object], *arguments: Iterable[Any]) -> None:
    """One call for each row of the parallel `arguments`."""
    for _ in map(call, *arguments):
        pass


def _in_turns(jobs: Jobs, rounds: int, summary: Callable[[list[float]], float]) -> dict[str, float]:
    """The jobs take turns, so drift falls on all alike. A first round warms up."""
    times = [{name: seconds(job) for name, job in jobs.items()} for _ in range(rounds + 1)]
    return {name: summary([turn[name] for turn in times[1:]]) for name in jobs}


def medians(jobs: Jobs, rounds: int) -> dict[str, float]:
    return _in_turns(jobs, rounds, statistics.median)


def fastest(jobs: Jobs, rounds: int) -> dict[str, float]:
    """For long jobs: on a shared machine, the medians of two may come from spells of different speeds."""
    return _in_turns(jobs, rounds, min)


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
