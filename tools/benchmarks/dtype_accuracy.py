"""What int8 and int16 cost in log loss on the real data, and what they save in memory."""

import pyfmrt
from benchmarks.accuracy import READING, splits
from benchmarks.report import Report


def run(report: Report) -> None:
    if report.data is None or report.quick:
        report.note("Skipped: this needs the real data and a full run.")
        return
    table = []
    for name in READING:
        train, valid, test = splits(report.data, name)
        full, narrow = (pyfmrt.FFM(train.fields, dtype=dtype) for dtype in ("float32", "int16"))
        for model in (full, narrow):
            model.fit(train, valid=valid)
        loss, *others = (pyfmrt.evaluate(model, test)["logloss"] for model in (full, full.freeze("int8"), narrow))
        memory = narrow.stats()["bytes"] / full.stats()["bytes"]
        costs = (f"{other - loss:+.5f}" for other in others)
        table.append([name, len(train.fields), f"{loss:.5f}", *costs, f"{memory:.0%}"])
    report.table(
        "Test log loss of an FFM that is stopped early on valid",
        ["data", "fields", "float32", "frozen to int8", "learned in int16", "int16's share of the memory"],
        table,
    )
