"""Test log loss on the real data, with default settings. It does not depend on the machine's speed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyfmrt
from benchmarks import private_models
from benchmarks.report import Report

_READING: dict[str, dict[str, Any]] = {"criteo": {"format": "criteo"}, "avazu": {"ignore": ["id"]}, "phishing": {}}
_KINDS = {"DeepFM": pyfmrt.DeepFM, "FFM": pyfmrt.FFM, "FM": pyfmrt.FM}


def splits(data: Path, name: str) -> list[pyfmrt.Dataset]:
    return [pyfmrt.read(data / name / f"{split}.*", **_READING[name]).load() for split in ("train", "valid", "test")]


def loss_and_auc(result: Mapping[str, float]) -> str:
    return f"{result['logloss']:.4f} / {result['auc']:.4f}"


def _private(report: Report, data: Path) -> None:
    train, _, test = splits(data, "criteo")
    optimizer = pyfmrt.DPAdam(private_models.EPSILON, private_models.DELTA)
    report.table(
        f"With DP-Adam: ε = {optimizer.epsilon:g}, {private_models.SETTING}",
        ["data", "model", f"mean of {private_models.RUNS} runs"],
        [
            ["criteo", title, loss_and_auc(private_models.mean_result(kind, optimizer, train, test))]
            for title, kind in _KINDS.items()
        ],
    )


def run(report: Report) -> None:
    if report.data is None or report.quick:
        report.note("Skipped: this needs the real data and a full run.")
        return
    table = []
    for name in _READING:
        train, valid, test = splits(report.data, name)
        for title, kind, k in (*((title, kind, None) for title, kind in _KINDS.items()), ("linear", pyfmrt.FM, 0)):
            one_pass, stopped = kind(train.fields, k=k), kind(train.fields, k=k)
            one_pass.learn_many(train)
            stopped.fit(train, valid=valid)
            table.append([name, title, *(loss_and_auc(pyfmrt.evaluate(model, test)) for model in (one_pass, stopped))])
    report.table("Test log loss / AUC", ["data", "model", "one pass", "stopped early on valid"], table)
    if report.has("Private training", "dp_accounting"):
        _private(report, report.data)
