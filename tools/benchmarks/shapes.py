"""Other instruction sets and other shapes of model, to show that none falls off a cliff."""

import json
import os
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import pyfmrt
from benchmarks.report import Report
from benchmarks.timing import call_micros, fastest
from benchmarks.workloads import Workload, criteo, generated
from pyfmrt.kernels._dispatch import available

_HEADER = ["", "ids", "`score` p50", "p99", "`learn` p50", "p99", "`score_many`", "`learn_many`"]
_ON_ONE_SET = """
import json, pickle, sys
from benchmarks import shapes
report = pickle.load(sys.stdin.buffer)
print(json.dumps(shapes.measure(report, shapes.criteo(report))))
"""


def measure(report: Report, workload: Workload, kind: type[pyfmrt.Model] = pyfmrt.FFM, **options: Any) -> list[str]:
    model, data = workload.trained(kind, **options), workload.loaded(report.folder)
    batches = fastest({"score": partial(model.score_many, data), "learn": partial(model.learn_many, data)}, 3)
    times = [
        *np.percentile(call_micros(model.score, workload.rows), [50, 99]),
        *np.percentile(call_micros(model.learn, workload.rows, workload.labels), [50, 99]),
        *(time / len(workload.rows) * 1e6 for time in batches.values()),
    ]
    return [f"{model.n_features:,}", *(f"{time:.1f}" for time in times)]


def _on_set(report: Report, name: str) -> list[str]:
    """The instruction set is chosen at import, so each needs a process."""
    paths = os.pathsep.join(map(str, [Path(__file__).parents[1], Path(pyfmrt.__file__).parents[1]]))
    environment = {**os.environ, "PYFMRT_SIMD": name, "PYTHONPATH": paths}
    printed = subprocess.check_output([sys.executable, "-c", _ON_ONE_SET], input=pickle.dumps(report), env=environment)
    return list(json.loads(printed))


def run(report: Report) -> None:
    workload, rows = criteo(report), report.size(40_000, 300)
    table = [[f"FFM, {name}", *_on_set(report, name)] for name in available()]
    table += [[f"FFM, k = {k}", *measure(report, workload, k=k)] for k in (2, 8, 16)]
    table += [["FFM, `per_weight`", *measure(report, workload, optimizer=pyfmrt.AdaGrad(per_weight=True))]]
    table += [[f"FM, k = {k}", *measure(report, workload, pyfmrt.FM, k=k)] for k in (0, 2, 8, 16)]
    report.table(f"{workload.title}, in µs a row", _HEADER, table)
    shapes: dict[str, dict[str, int]] = {
        "39 fields": {"rows": rows},
        "10 fields": {"rows": rows, "fields": 10},
        "100 fields": {"rows": rows, "fields": 100, "spread": 10_000},
        "39 fields, 10 with 5 tokens": {"rows": rows, "tokens": 5},
        "39 fields, ten times the rows": {"rows": 10 * rows, "spread": 1_000_000},
    }
    table = [[title, *measure(report, generated(**shape))] for title, shape in shapes.items()]
    report.table("An FFM on generated rows, in µs a row", _HEADER, table)
