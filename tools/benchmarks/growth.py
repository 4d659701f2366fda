"""The cost of each `learn` while a model grows to ten million ids."""

import gc
import time

import numpy as np

import pyfmrt
from benchmarks.report import Report
from benchmarks.timing import call_micros

_FIELDS, _STAGES = 10, 5


def run(report: Report) -> None:
    names = [f"f{number}" for number in range(_FIELDS)]
    model, count, table = pyfmrt.FM(names, k=8), report.size(10_000_000, 10_000) // _FIELDS // _STAGES, []
    gc.disable()  # its pauses belong to the host program
    for stage in range(_STAGES):
        rows = (dict.fromkeys(names, number) for number in range(stage * count, (stage + 1) * count))
        times = call_micros(model.learn, rows, [0, 1] * (count // 2), clock=time.thread_time_ns)
        table.append(
            [f"{model.n_features:,}", *(f"{value:.1f}" for value in np.percentile(times, [50, 99, 99.99, 100]))]
        )
    gc.enable()
    report.table(
        f"`learn` in µs of CPU time, while an FM with k = 8 grows by {_FIELDS} ids a row",
        ["up to this many ids", "p50", "p99", "p99.99", "slowest"],
        table,
    )
