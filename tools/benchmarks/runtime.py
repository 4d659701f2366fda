"""What a Runtime and a Replica add to a model's own calls, and how large a delta is."""

import copy
import os
from collections.abc import Callable
from functools import partial

import numpy as np

import pyfmrt
from benchmarks.report import Report
from benchmarks.timing import medians, stream
from benchmarks.workloads import Workload, criteo
from pyfmrt.data.generated import FIELDS, AdLog


def _warm_medians(jobs: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each job runs twice and the second run counts, so that none inherits a cache that another has warmed."""
    return medians({prefix + name: job for name, job in jobs.items() for prefix in ("cold ", "")}, rounds)


def _overheads(report: Report, workload: Workload, kind: type[pyfmrt.Model], count: int) -> list[str]:
    name, model = f"{kind.__name__}, {len(workload.fields)} fields, {workload.title}", workload.trained(kind)
    rows, labels, folder = workload.rows[:count], workload.labels[:count], report.folder / name
    with pyfmrt.Runtime(folder / "state", model) as runtime:
        runtime.publish(folder / "feed")
        stream(runtime.learn, rows[:100], labels)
        runtime.publish(folder / "feed")
        scorers = {"model": runtime.model.score, "runtime": runtime.score}
        scorers["replica"] = pyfmrt.Replica(folder / "feed").score
        score = _warm_medians({key: partial(stream, call, rows) for key, call in scorers.items()}, 15)

        def learn_and_flush() -> None:
            stream(runtime.learn, rows, labels)
            runtime.flush()

        plain = copy.deepcopy(model)  # laid out in memory as the runtime's copy is
        learners = {"model": plain.learn, "runtime": runtime.learn}
        jobs = {key: partial(stream, call, rows, labels) for key, call in learners.items()}
        learn = _warm_medians({**jobs, "flushed": learn_and_flush}, 11)
    return [
        name,
        f"{score['model'] / len(rows) * 1e6:.2f}",
        *(f"{score[key] / score['model']:.2f}" for key in ("runtime", "replica")),
        f"{learn['model'] / len(rows) * 1e6:.2f}",
        *(f"{learn[key] / learn['model']:.2f}" for key in ("runtime", "flushed")),
    ]


def _delta(report: Report, model: pyfmrt.Model, dtype: str) -> list[str]:
    folder, ids = report.folder / f"{type(model).__name__} {dtype}", model.n_features
    rows = [dict.fromkeys(FIELDS, number) for number in range(0, ids // len(FIELDS), 50)]
    with pyfmrt.Runtime(folder / "state", model) as runtime:
        runtime.publish(folder / "feed", dtype)
        replica = pyfmrt.Replica(folder / "feed")
        stream(runtime.learn, rows[::2], [1] * len(rows))
        runtime.publish(folder / "feed", dtype)
        replica.refresh()
        error = np.abs(replica.score_many(rows) - runtime.score_many(rows)).max()
    delta, snapshot = map(os.path.getsize, sorted((folder / "feed").iterdir()))
    return [f"{type(model).__name__}, {dtype}", f"{snapshot / 1e6:.1f}", f"{delta / snapshot:.2%}", f"{error:.1g}"]


def run(report: Report) -> None:
    count = report.size(10_000, 200)
    workloads = [criteo(report), Workload("generated ad log", FIELDS, *AdLog().rows(count))]
    report.table(
        "Calls, as multiples of the model's own, with k = 4",
        [
            "model",
            "`Model.score`, µs",
            "`Runtime.score`",
            "`Replica.score`",
            "`Model.learn`, µs",
            "`Runtime.learn`",
            f"with a flush every {count:,} rows",
        ],
        [_overheads(report, workload, kind, count) for workload in workloads for kind in (pyfmrt.FFM, pyfmrt.FM)],
    )
    count = report.size(20_000, 1000)
    models = [kind(list(FIELDS)) for kind in (pyfmrt.FM, pyfmrt.FFM)]
    for model in models:
        model.learn_many([dict.fromkeys(FIELDS, number) for number in range(count)], np.arange(count) % 2)
    report.table(
        f"A delta after learning has touched 1% of {count * len(FIELDS):,} ids",
        ["feed", "snapshot, MB", "delta, of the snapshot", "largest difference from the learner's scores"],
        [_delta(report, model, dtype) for model in models for dtype in ("float32", "float16", "int8")],
    )
