"""Loaded rows: scoring beside the floor, frozen storage, and two threads."""

from functools import partial

import pyfmrt
from benchmarks.floor import floor_job
from benchmarks.report import Report
from benchmarks.timing import fastest
from benchmarks.workloads import criteo


def run(report: Report) -> None:
    workload, test = criteo(report), criteo(report, "test")
    model, data, count = workload.trained(), workload.loaded(report.folder), len(workload.rows)
    jobs = {"the floor": floor_job(workload, report.folder)}
    jobs["`score_many`"] = partial(model.score_many, data)
    for dtype in ("float32", "float16", "int8"):
        jobs[f"frozen to {dtype}"] = partial(model.freeze(dtype).score_many, data)
    seconds = fastest(jobs, 15)
    report.table(
        f"Scoring a loaded Dataset of {workload.title}",
        ["", "µs a row", "times the floor"],
        [[name, f"{time / count * 1e6:.2f}", f"{time / seconds['the floor']:.2f}"] for name, time in seconds.items()],
    )

    table = []
    for name, call in (("`score_many`", model.score_many), ("`learn_many`", model.learn_many)):
        one, two = fastest({str(n): partial(call, data, threads=n) for n in (1, 2)}, 15).values()
        table.append([name, f"{one / count * 1e6:.2f}", f"{two / count * 1e6:.2f}", f"{one / two:.2f}"])
    losses = []
    for threads in (1, 2):
        fresh = pyfmrt.FFM(workload.fields)
        fresh.learn_many(data, threads=threads)
        losses.append(pyfmrt.evaluate(fresh, test.rows, test.labels)["logloss"])
    table.append(["test log loss after one pass", f"{losses[0]:.4f}", f"{losses[1]:.4f}", ""])
    report.table("Threads, in µs a row", ["", "one", "two", "speed-up"], table)
