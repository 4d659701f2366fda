"""What `tune` gains over the defaults on the real data, and the CPU time that it takes."""

import time

import pyfmrt
from benchmarks.accuracy import loss_and_auc, splits
from benchmarks.report import Report


def run(report: Report) -> None:
    if report.data is None or report.quick:
        report.note("Skipped: this needs the real data and a full run.")
        return
    if not report.has("Tuning", "optuna"):
        return
    table = []
    for name in ("criteo", "avazu", "ml-1m", "kuairand"):
        train, valid, test = splits(report.data, name)
        start = time.process_time()
        model = pyfmrt.tune(train, valid=valid)
        table.append([name, loss_and_auc(pyfmrt.evaluate(model, test)), f"{time.process_time() - start:.0f}"])
    report.table("`tune` with its 30 trials and seed 0", ["data", "test log loss / AUC", "seconds of CPU"], table)
