"""Test log loss on the real data, with default settings. It does not depend on the machine's speed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyfmrt
from benchmarks import private_models
from benchmarks.report import Report

READING: dict[str, dict[str, Any]] = {
    "criteo": {"format": "criteo"},
    "avazu": {"ignore": ["id"]},
    "ml-1m": {},
    "kuairand": {"ignore": ["time_ms"]},
    "phishing": {},
}
_KINDS = {"DeepFM": pyfmrt.DeepFM, "FFM": pyfmrt.FFM, "FM": pyfmrt.FM}


def splits(data: Path, name: str) -> list[pyfmrt.Dataset]:
    return [pyfmrt.read(data / name / f"{split}.*", **READING[name]).load() for split in ("train", "valid", "test")]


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


def _raw_counts(report: Report, data: Path) -> None:
    import pandas as pd

    from pyfmrt.integrations.sklearn import FFMClassifier

    counts, categories = [f"I{number}" for number in range(1, 14)], [f"C{number}" for number in range(1, 27)]
    train, test = (
        pd.read_csv(data / "criteo" / f"{split}.tsv.gz", sep="\t", names=["click", *counts, *categories])
        for split in ("train", "test")
    )
    clicks, test_clicks = train.pop("click"), test.pop("click")
    raw = pyfmrt.FFM(dict.fromkeys(counts, "numeric") | dict.fromkeys(categories, "categorical"))
    raw.learn_many(train, clicks)
    models = {"FFM with numeric fields, one pass": raw, "`FFMClassifier()`": FFMClassifier().fit(train, clicks).model_}
    report.table(
        "Criteo's counts as they are",
        ["model", "test log loss / AUC"],
        [[title, loss_and_auc(pyfmrt.evaluate(model, test, test_clicks))] for title, model in models.items()],
    )


def run(report: Report) -> None:
    if report.data is None or report.quick:
        report.note("Skipped: this needs the real data and a full run.")
        return
    table = []
    for name in READING:
        train, valid, test = splits(report.data, name)
        for title, kind, k in (*((title, kind, None) for title, kind in _KINDS.items()), ("linear", pyfmrt.FM, 0)):
            one_pass, stopped = kind(train.fields, k=k), kind(train.fields, k=k)
            one_pass.learn_many(train)
            stopped.fit(train, valid=valid)
            table.append([name, title, *(loss_and_auc(pyfmrt.evaluate(model, test)) for model in (one_pass, stopped))])
    report.table("Test log loss / AUC", ["data", "model", "one pass", "stopped early on valid"], table)
    if report.has("Raw counts", "pandas", "sklearn"):
        _raw_counts(report, report.data)
    if report.has("Private training", "dp_accounting"):
        _private(report, report.data)
