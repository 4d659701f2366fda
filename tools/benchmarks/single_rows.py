"""One row at a time from Python, beside Vowpal Wabbit's linear model."""

from functools import partial

import numpy as np

from benchmarks.report import Report
from benchmarks.timing import Calls, call_micros, fastest, stream
from benchmarks.workloads import Workload, criteo


def vowpal_wabbit(workload: Workload) -> dict[str, Calls]:
    from vowpalwabbit import Workspace

    space = Workspace("--loss_function logistic --link logistic -b 22 --quiet")
    lines = ["| " + " ".join(token for _, token in row) for row in workload.tokens]
    labelled = [f"{2 * label - 1} {line}" for label, line in zip(workload.labels, lines, strict=True)]
    stream(space.learn, labelled)
    return {"score": (space.predict, lines), "learn": (space.learn, labelled)}


def run(report: Report) -> None:
    workload = criteo(report)
    model, peer = workload.trained(), vowpal_wabbit(workload) if report.has("Vowpal Wabbit", "vowpalwabbit") else {}
    ours: dict[str, Calls] = {
        "score": (model.score, workload.rows),
        "learn": (model.learn, workload.rows, workload.labels),
    }
    table = []
    for job in ours:
        systems = {"pyfmrt FFM": ours[job], **({"Vowpal Wabbit, linear": peer[job]} if peer else {})}
        seconds = fastest({name: partial(stream, *calls) for name, calls in systems.items()}, 15)
        for name, calls in systems.items():
            median, tail = np.percentile(call_micros(*calls), [50, 99])
            mean, ratio = seconds[name] / len(workload.rows) * 1e6, seconds[name] / seconds["pyfmrt FFM"]
            table.append([job, name, f"{mean:.2f}", f"{median:.2f}", f"{tail:.2f}", f"{ratio:.1f}"])
    title = f"One row from Python, in µs: {len(workload.rows):,} {workload.title}, {model.n_features:,} ids"
    report.table(title, ["call", "system", "mean", "p50", "p99", "times ours"], table)
