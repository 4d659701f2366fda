"""What a Runtime and a Replica add to a model's own calls, and how large a delta is."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import pyfmrt
from benchmarks.report import Report
from benchmarks.timing import medians
from pyfmrt.data.generated import FIELDS, AdLog

Rows = list[dict[str, Any]]
WIDE_FIELDS = [f"C{number}" for number in range(39)]


def wide_rows(count: int) -> Rows:
    """Generated, with as many fields as Criteo's, and skewed tokens of eight characters."""
    ranks = (5000 ** np.random.default_rng(0).random((count, len(WIDE_FIELDS)))).astype(int).tolist()
    return [dict(zip(WIDE_FIELDS, (f"{rank:08x}" for rank in row), strict=True)) for row in ranks]


def _score_all(scorer: Any, rows: Rows) -> None:
    for row in rows:
        scorer.score(row)


def _learn_all(learner: Any, rows: Rows, clicks: list[int]) -> None:
    for row, click in zip(rows, clicks, strict=True):
        learner.learn(row, click)


def _overheads(report: Report, name: str, initial: pyfmrt.Model, rows: Rows, clicks: list[int]) -> list[str]:
    folder = report.folder / name
    with pyfmrt.Runtime(folder / "state", initial, checkpoint_bytes=2**40) as runtime:
        runtime.learn(rows[0], 0)
        _learn_all(runtime, rows, clicks)
        runtime.publish(folder / "feed")
        _learn_all(runtime, rows[:20], clicks[:20])
        runtime.publish(folder / "feed")
        replica = pyfmrt.Replica(folder / "feed")
        scorers = {"model": runtime.model, "runtime": runtime, "replica": replica}
        score = medians({key: partial(_score_all, scorer, rows) for key, scorer in scorers.items()}, 21)

        def learn_and_flush() -> None:
            _learn_all(runtime, rows, clicks)
            runtime.flush()

        jobs: dict[str, Callable[[], None]] = {"model": partial(_learn_all, initial, rows, clicks), "runtime": learn_and_flush}
        learn = medians(jobs, 11)
    return [
        name,
        f"{score['model'] / len(rows) * 1e6:.2f}",
        *(f"{score[key] / score['model']:.2f}" for key in ("runtime", "replica")),
        f"{learn['model'] / len(rows) * 1e6:.2f}",
        f"{learn['runtime'] / learn['model']:.2f}",
    ]


def _delta(report: Report, model: pyfmrt.Model, dtype: str) -> list[str]:
    folder, ids = report.folder / f"{type(model).__name__} {dtype}", model.n_features
    rows = [{name: number for name in FIELDS} for number in range(0, ids // len(FIELDS), 50)]
    with pyfmrt.Runtime(folder / "state", model) as runtime:
        runtime.publish(folder / "feed", dtype)
        replica = pyfmrt.Replica(folder / "feed")
        _learn_all(runtime, rows[::2], [1] * len(rows[::2]))
        runtime.publish(folder / "feed", dtype)
        replica.refresh()
        error = np.abs(replica.score_many(rows) - runtime.score_many(rows)).max()
    delta, snapshot = map(os.path.getsize, sorted((folder / "feed").iterdir()))
    return [f"{type(model).__name__}, {dtype}", f"{snapshot / 1e6:.1f}", f"{delta / snapshot:.2%}", f"{error:.1g}"]


def run(report: Report) -> None:
    rows, clicks = AdLog().rows(report.size(10_000, 200))
    shapes = [(FIELDS, rows), (WIDE_FIELDS, wide_rows(len(rows)))]
    report.table(
        f"Calls, as multiples of the model's own (the journal is flushed every {len(rows):,} rows)",
        ["model", "`Model.score`, µs", "`Runtime.score`", "`Replica.score`", "`Model.learn`, µs", "`Runtime.learn`"],
        [
            _overheads(report, f"{kind.__name__}, {len(fields)} fields", kind(fields), given, clicks)
            for fields, given in shapes
            for kind in (pyfmrt.FM, pyfmrt.FFM)
        ],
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
