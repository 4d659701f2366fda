"""What int8 and int16 cost in log loss on the real data, and what they save in memory."""

from typing import Any

import pyfmrt
from benchmarks.report import Report

_READING: dict[str, dict[str, Any]] = {
    "criteo": {"format": "criteo"},
    "avazu": {"ignore": ["id"]},
    "ml-1m": {},
    "kuairand": {"ignore": ["time_ms"]},
}


def run(report: Report) -> None:
    if report.data is None or report.quick:
        report.note("Skipped: this needs the real data and a full run.")
        return
    table = []
    for name, options in _READING.items():
        train, valid, test = (
            pyfmrt.read(report.data / name / f"{split}.*", **options).load() for split in ("train", "valid", "test")
        )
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
