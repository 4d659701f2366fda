"""The chart of `eval --plot`. matplotlib is imported only to draw it."""

import dataclasses
import importlib.util
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from pyfmrt.cli import outputs
from pyfmrt.cli.terminal import one_line
from pyfmrt.data.blocks import Block, Floats
from pyfmrt.data.dataset import Dataset
from pyfmrt.data.sources import open_source
from pyfmrt.errors import Error, InputError
from pyfmrt.model import Model, from_parts
from pyfmrt.passes import metrics
from pyfmrt.passes.scoring import scored_blocks
from pyfmrt.passes.training import Trainer, label_need
from pyfmrt.scorer import describe, engine_of
from pyfmrt.storage.modelfile import ModelParts
from pyfmrt.switch import SpaceSwitch
from pyfmrt.util import files
from pyfmrt.util.extras import missing

_FORMATS = ("png", "svg", "pdf")
_MAX_BINS, _ROWS_A_BIN = 20, 200
_MAX_GROUPS = 20
_POINTS, _RUNS = 200, 4096
_NOISY_START = 0.02  # the share of the rows over which a running mean says little


def _format_of(path: str) -> str:
    return os.path.splitext(path)[1][1:].lower()


def check_possible(path: str, inputs: list[str]) -> None:
    """Before the rows are scored, which may take long."""
    if _format_of(path) not in _FORMATS:
        raise InputError(f"{files.printable(path)}: a plot's name ends in .png, .svg or .pdf")
    outputs.check_apart(path, inputs)
    if importlib.util.find_spec("matplotlib") is None:
        raise Error(missing("plot", "--plot"))


def _learner_like(model: Model | SpaceSwitch) -> Model | None:
    """An empty model of the same settings, for rows that were not down-sampled. None for a switch or a private one."""
    if not isinstance(model, Model) or describe(model).settings.private:
        return None
    settings = dataclasses.replace(describe(model).settings, negative_rate=1.0, on_unknown_field="ignore")
    return from_parts(
        ModelParts(settings, settings.new_schema(describe(model).schema.fields), settings.new_table(), {})
    )


class _Calibration:
    """Sums over runs of rows that are next to each other in score. Neighbours merge, so its size is bounded."""

    def __init__(self) -> None:
        self._sums = np.empty((7, 0))
        self._order = np.empty(0)  # each run's middle score
        self._centre: float | None = None  # near the labels, so that their variance keeps its digits

    def add(self, scores: Floats, labels: Floats, weights: Floats) -> None:
        scores, labels, weights = (column[weights > 0] for column in (scores, labels, weights))
        if not len(scores):
            return
        self._centre = float(np.median(labels)) if self._centre is None else self._centre
        labels, squares = labels - self._centre, np.square(weights)
        terms = [weights > 0, weights, weights * scores, weights * labels, *(squares * labels**n for n in range(3))]
        self._order, self._sums = np.concatenate([self._order, scores]), np.hstack([self._sums, terms])
        self._order, self._sums = self._merged(_RUNS)

    def _merged(self, count: int) -> tuple[Floats, Floats]:
        """Into at most that many runs, of about equal size. Ties share a run."""
        scores, places = np.unique(self._order, return_inverse=True)
        rows = np.bincount(places, self._sums[0])
        shares = (np.cumsum(rows) - rows / 2) / rows.sum()
        _, starts, runs = np.unique((shares * count).astype(np.intp), return_index=True, return_inverse=True)
        middles = (starts + np.append(starts[1:], len(scores)) - 1) // 2
        return scores[middles], np.stack([np.bincount(runs[places], sums) for sums in self._sums])

    def bins(self) -> tuple[Floats, Floats, Floats]:
        """Each one's mean score, mean label and its standard error."""
        if self._centre is None:
            raise InputError("there are no rows to plot")
        count = min(max(int(self._sums[0].sum()) // _ROWS_A_BIN, 2), _MAX_BINS)
        _, weight, score, label, *squares = self._merged(count)[1]
        mean = label / weight
        spread = np.sqrt(np.maximum(squares[2] - 2 * mean * squares[1] + mean**2 * squares[0], 0))
        return score / weight, mean + self._centre, spread / weight


class _RunningLoss:
    """The loss so far at evenly spaced rows, whose spacing doubles as they become too many."""

    def __init__(self, binary: bool) -> None:
        self._binary, self._spacing = binary, 1
        self._points, self._last = np.empty((3, 0)), np.zeros((3, 1))  # rows, weight and loss so far

    @property
    def rows(self) -> int:
        return int(self._last[0, 0])

    def add(self, scores: Floats, labels: Floats, weights: Floats) -> None:
        losses = (metrics.log_losses if self._binary else metrics.squared_errors)(scores, labels)
        totals = self._last + np.cumsum([np.ones(len(scores)), weights, weights * losses], axis=1)
        self._last = totals[:, -1:].copy() if len(scores) else self._last
        while self.rows > 2 * _POINTS * self._spacing:
            self._spacing *= 2
        points = np.hstack([self._points, totals])
        self._points = points[:, points[0] % self._spacing == 0]

    def curve(self) -> tuple[Floats, Floats]:
        points = np.hstack([self._points[:, self._points[0] < self.rows], self._last])
        rows, weight, loss = points[:, (points[0] > _NOISY_START * self.rows) & (points[1] > 0)]
        return rows, loss / weight if self._binary else np.sqrt(loss / weight)


def _feed(blocks: Iterable[tuple[Block, Floats]], binary: bool, *summaries: _Calibration | _RunningLoss) -> None:
    for block, scores in blocks:
        assert block.labels is not None
        labels = np.maximum(block.labels, 0) if binary else block.labels
        for summary in summaries:
            summary.add(scores, labels, np.ones(len(scores)) if block.weights is None else block.weights)


def group_name(value: object) -> str:
    return "(missing)" if value is None else str(value)


def _draw_groups(axes: Any, by: str, groups: dict[Any, dict[str, Any]], binary: bool) -> None:
    """The largest groups. The bars take the rows to have equal weights."""
    shown = [(value, one) for value, one in groups.items() if one["mean_label"] is not None][:_MAX_GROUPS]
    rows, scores, labels, spreads = (
        np.array([one[metric] for _, one in shown], float)
        for metric in ("rows", "mean_score", "mean_label", "baseline")
    )
    errors = (np.sqrt(scores * (1 - scores)) if binary else spreads) / np.sqrt(rows)
    places = np.arange(len(shown))
    observed = f"{'click rate' if binary else 'mean label'}, ± 2 standard errors"
    bars = np.minimum(2 * errors, np.maximum([labels, 1 - labels], 0)) if binary else 2 * errors
    axes.errorbar(labels, places, xerr=bars, fmt="o", markersize=4, label=observed)
    axes.plot(scores, places, "|", markersize=11, markeredgewidth=2, label="mean score")
    names = [f"{one_line(group_name(value)[:24])} ({one['rows']:,})" for value, one in shown]
    axes.set_yticks(places, names, parse_math=False, usetex=False)
    axes.invert_yaxis()
    largest = f", the largest {len(shown)} of {len(groups):,}" * (len(shown) < len(groups))
    axes.set_title(f"Calibration by {one_line(by[:24])}{largest}", parse_math=False, usetex=False)


def chart(name: str, model: Model | SpaceSwitch, data: Dataset, by: str = "", groups: Any = None) -> Any:
    """`groups` is as `evaluate` gives it."""
    from matplotlib.figure import Figure

    binary, need = describe(model).settings.binary, label_need(describe(model).settings)
    calibration, saved = _Calibration(), _RunningLoss(binary)
    _feed(scored_blocks(engine_of(model), open_source(data, need=need), 1, need), binary, calibration, saved)
    predicted, observed, errors = calibration.bins()
    figure = Figure(figsize=(16 if groups else 11, 4.6), layout="constrained")
    figure.suptitle(f"{one_line(os.path.basename(name))} on {saved.rows:,} rows", parse_math=False, usetex=False)
    left, right, *more = figure.subplots(1, 3 if groups else 2)
    if groups:
        _draw_groups(more[0], by, groups, binary)

    left.errorbar(predicted, observed, 2 * errors, fmt="o-", markersize=4, label="bins of rows, ± 2 standard errors")
    left.axline((predicted[0], predicted[0]), slope=1, color="gray", linestyle="--", label="calibrated")
    left.set(title="Calibration", xlabel="mean score", ylabel="click rate" if binary else "mean label")

    right.plot(*saved.curve(), label="this model, as saved")
    if (learner := _learner_like(model)) is not None:
        progressive, source = _RunningLoss(binary), open_source(data, need=need, learning=True)
        _feed(Trainer(engine_of(learner), 1).learned_blocks(source), binary, progressive)
        right.plot(*progressive.curve(), label="a new one, scoring each row and then learning it")
    right.set(title="Learning curve", xlabel="rows", ylabel=f"{'log loss' if binary else 'RMSE'} so far")
    for axes in (left, right, *more):
        axes.legend()
        axes.grid(alpha=0.3)
    return figure


def save(path: str, figure: Any) -> None:
    with files.replacing(path) as file:
        figure.savefig(file, format=_format_of(path), dpi=110)
