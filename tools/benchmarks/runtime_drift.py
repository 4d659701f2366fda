"""An online model against a frozen one, on a generated log that drifts."""

from pathlib import Path

import numpy as np

import pyfmrt
from benchmarks.report import Report
from pyfmrt.data.generated import FIELDS, AdLog
from pyfmrt.passes.metrics import log_losses

_ROWS_A_SECOND = 10
_CLICK_WINDOW = 600
_STRETCHES = 20


def _draw(path: Path, rows: list[int], losses: dict[str, list[float]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    for (name, values), colour, line in zip(
        losses.items(), ("#c2410c", "#1d4ed8", "#6b7280"), ("-", "-", ":"), strict=True
    ):
        axes.plot(np.divide(rows, 1e6), values, line, color=colour, label=name)
    axes.set(xlabel="million rows since the freeze", ylabel="log loss", title="FFM on a generated ad log that drifts")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


def run(report: Report) -> None:
    log, stretch = AdLog(), report.size(50_000, 500)
    model, start = pyfmrt.FFM(FIELDS), 4 * stretch
    model.learn_many(*log.rows(start))
    losses: dict[str, list[float]] = {"frozen": [], "online": [], "true probabilities": []}
    with pyfmrt.Runtime(report.folder / "state", model, click_window=_CLICK_WINDOW) as runtime:
        for first in range(start, start + _STRETCHES * stretch, stretch):
            (rows, clicks), served = log.rows(stretch, first), []
            for number, (row, click) in enumerate(zip(rows, clicks, strict=True), first):
                now = number / _ROWS_A_SECOND
                if number % _ROWS_A_SECOND == 0:
                    runtime.poll(time=now)
                served.append(runtime.score(row))
                runtime.impression(number, row, time=now)
                if click:
                    runtime.click(number, time=now)
            truth = np.concatenate([block["probability"] for block in log.columns(stretch, first)])
            for values, scores in zip(losses.values(), (model.score_many(rows), np.array(served), truth), strict=True):
                values.append(float(log_losses(scores, np.array(clicks, float)).mean()))
    report.table(
        f"Log loss of the scores as served, after {start:,} rows of training",
        ["model", f"first {stretch:,} rows", f"last {stretch:,}", f"all {_STRETCHES * stretch:,}"],
        [
            [name, *(f"{loss:.4f}" for loss in (values[0], values[-1], np.mean(values)))]
            for name, values in losses.items()
        ],
    )
    if report.charts:
        _draw(report.charts / "drift.png", [stretch * (number + 1) for number in range(_STRETCHES)], losses)
