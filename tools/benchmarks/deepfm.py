"""DeepFM from raw strings, beside the same model in ONNX Runtime given ready-made ids."""

from functools import partial
from typing import Any

import numpy as np

import pyfmrt
from benchmarks import onnx_deepfm
from benchmarks.auction import AD_FIELDS, AUCTION
from benchmarks.report import Report
from benchmarks.timing import Calls, Jobs, call_micros, fastest, stream
from benchmarks.workloads import Workload, criteo

_OURS = "pyfmrt `score`, raw strings"


def _onnx_runtime(report: Report, model: pyfmrt.Model, workload: Workload) -> dict[str, Calls]:
    if not report.has("ONNX Runtime", "onnx", "onnxruntime"):
        return {}
    session, ids = onnx_deepfm.session_of(model), list(onnx_deepfm.ids_of(model, workload.rows))
    given, score, binding = ids[0].copy(), np.empty((1, 1), np.float32), session.io_binding()
    binding.bind_input("ids", "cpu", 0, np.int64, given.shape, given.ctypes.data)
    binding.bind_output("score", "cpu", 0, np.float32, score.shape, score.ctypes.data)

    def run_bound(row: Any) -> float:
        given[:] = row
        session.run_with_iobinding(binding)
        return score.item()

    run_plain, feeds = partial(session.run, ["score"]), [{"ids": row} for row in ids]
    theirs = [[run_plain(feed)[0].item() for feed in feeds], list(map(run_bound, ids))]
    if not (gap := np.abs(theirs - model.score_many(workload.rows)).max()) < 1e-5:
        raise AssertionError(f"the ONNX graph is not the same model: a score differs by {gap}")
    report.note(f"The ONNX graph gives the model's scores, to within {gap:.0e}.")
    return {"ONNX Runtime `run`, ids": (run_plain, feeds), "ONNX Runtime, ids in bound buffers": (run_bound, ids)}


def _single_rows(report: Report, model: pyfmrt.Model, workload: Workload) -> None:
    systems: dict[str, Calls] = {_OURS: (model.score, workload.rows), **_onnx_runtime(report, model, workload)}
    systems["pyfmrt `learn`, raw strings"] = (workload.trained(pyfmrt.DeepFM).learn, workload.rows, workload.labels)
    seconds, table = fastest({name: partial(stream, *calls) for name, calls in systems.items()}, 9), []
    for name, calls in systems.items():
        median, tail = np.percentile(call_micros(*calls), [50, 99])
        mean, ratio = seconds[name] / len(workload.rows) * 1e6, seconds[name] / seconds[_OURS]
        table.append([name, f"{mean:.2f}", f"{median:.2f}", f"{tail:.2f}", f"{ratio:.1f}"])
    title = f"DeepFM, one row from Python, in µs: {len(workload.rows):,} {workload.title}, {model.n_features:,} ids"
    report.table(title, ["call", "mean", "p50", "p99", "times our `score`"], table)


def _many_rows(report: Report, model: pyfmrt.Model, workload: Workload) -> None:
    data, names, rows = workload.loaded(report.folder), list(workload.fields), workload.rows
    contexts = [{name: row[name] for name in names[:-AD_FIELDS]} for row in rows[: len(rows) // AUCTION]]
    ads = model.prepare([{name: row[name] for name in names[-AD_FIELDS:]} for row in rows[:AUCTION]])
    jobs: Jobs = {
        "`score_many`, a loaded Dataset": partial(model.score_many, data),
        "`learn_many`, a loaded Dataset": partial(workload.trained(pyfmrt.DeepFM).learn_many, data),
        f"`score_candidates`, {AUCTION} prepared of {AD_FIELDS} fields": partial(
            stream, model.score_candidates, contexts, [ads] * len(contexts)
        ),
    }
    counts = [len(rows), len(rows), len(contexts) * AUCTION]
    times = zip(fastest(jobs, 9).items(), counts, strict=True)
    table = [[name, f"{time / count * 1e6:.2f}"] for (name, time), count in times]
    report.table("DeepFM, many rows", ["call", "µs a row or a candidate"], table)


def run(report: Report) -> None:
    workload = criteo(report)
    model = workload.trained(pyfmrt.DeepFM, k=8, hidden=(64, 32))
    _single_rows(report, model, workload)
    _many_rows(report, model, workload)
