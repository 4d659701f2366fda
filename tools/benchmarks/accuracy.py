"""Test log loss on the real data, with default settings. It does not depend on the machine's speed."""

from typing import Any

import pyfmrt
from benchmarks.report import Report

_READING: dict[str, dict[str, Any]] = {"criteo": {"format": "criteo"}, "avazu": {"ignore": ["id"]}, "phishing": {}}


def run(report: Report) -> None:
    if report.data is None or report.quick:
        report.note("Skipped: this needs the real data and a full run.")
        return
    table = []
    for name, options in _READING.items():
        paths = (report.data / name / f"{split}.*" for split in ("train", "valid", "test"))
        train, valid, test = (pyfmrt.read(path, **options).load() for path in paths)
        for title, kind, k in (("FFM", pyfmrt.FFM, None), ("FM", pyfmrt.FM, None), ("linear", pyfmrt.FM, 0)):
            one_pass, stopped = kind(train.fields, k=k), kind(train.fields, k=k)
            one_pass.learn_many(train)
            stopped.fit(train, valid=valid)
            results = (pyfmrt.evaluate(model, test) for model in (one_pass, stopped))
            table.append([name, title, *(f"{result['logloss']:.4f} / {result['auc']:.4f}" for result in results)])
    report.table("Test log loss / AUC", ["data", "model", "one pass", "stopped early on valid"], table)
