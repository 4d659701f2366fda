"""The chart of `eval --plot`. matplotlib is imported only to draw it."""

import dataclasses
import importlib.util
import os
from typing import Any, NamedTuple

import numpy as np

from pyfmrt.cli import outputs
from pyfmrt.cli.terminal import one_line
from pyfmrt.data.blocks import Floats
from pyfmrt.data.dataset import Dataset
from pyfmrt.data.sources import open_source
from pyfmrt.errors import Error, InputError
from pyfmrt.model import Model, from_parts
from pyfmrt.passes import metrics
from pyfmrt.passes.scoring import scored_blocks
from pyfmrt.passes.training import label_need
from pyfmrt.scorer import describe, engine_of
from pyfmrt.storage.modelfile import ModelParts
from pyfmrt.switch import SpaceSwitch
from pyfmrt.util import files
from pyfmrt.util.extras import missing

_FORMATS = ("png", "svg", "pdf")
_MAX_BINS, _ROWS_A_BIN = 20, 200
_MAX_GROUPS = 20
_POINTS = 200
_NOISY_START = 0.02  # the share of the rows over which a running mean says little


class _Scored(NamedTuple):
    scores: Floats
    labels: Floats
    weights: Floats


def _format_of(path: str) -> str:
    return os.path.splitext(path)[1][1:].lower()


def check_possible(path: str, inputs: list[str]) -> None:
    """Before the rows are scored, which may take long."""
    if _format_of(path) not in _FORMATS:
        raise InputError(f"{files.printable(path)}: a plot's name ends in .png, .svg or .pdf")
    outputs.check_apart(path, inputs)
    if importlib.util.find_spec("matplotlib") is None:
        raise Error(missing("plot", "--plot"))


def _scored(model: Model | SpaceSwitch, data: Dataset) -> _Scored:
    need, parts = label_need(describe(model).settings), [np.empty((3, 0))]
    for block, scores in scored_blocks(engine_of(model), open_source(data, need=need), 1, need):
        assert block.labels is not None
        labels = np.maximum(block.labels, 0) if describe(model).settings.binary else block.labels
        parts.append(np.stack([scores, labels, np.ones(len(scores)) if block.weights is None else block.weights]))
    return _Scored(*np.concatenate(parts, axis=1))


def _learner_like(model: Model | SpaceSwitch) -> Model | None:
    """An empty model of the same settings, for rows that were not down-sampled. None for a switch or a private one."""
    if not isinstance(model, Model) or describe(model).settings.private:
        return None
    settings = dataclasses.replace(describe(model).settings, negative_rate=1.0, on_unknown_field="ignore")
    return from_parts(
        ModelParts(settings, settings.new_schema(describe(model).schema.fields), settings.new_table(), {})
    )


def _calibration(scored: _Scored) -> tuple[Floats, Floats, Floats]:
    """The mean score, the mean label and its standard error, in bins of about equal size. Ties share a bin."""
    scores, labels, weights = (column[scored.weights > 0] for column in scored)
    count = min(max(len(scores) // _ROWS_A_BIN, 2), _MAX_BINS)
    edges = np.quantile(scores, np.arange(1, count) / count)
    bins = np.unique(np.searchsorted(edges, scores), return_inverse=True)[1]
    totals = np.bincount(bins, weights)
    predicted, observed = (np.bincount(bins, weights * column) / totals for column in (scores, labels))
    return predicted, observed, np.sqrt(np.bincount(bins, np.square(weights * (labels - observed[bins])))) / totals


def _running_loss(scored: _Scored, binary: bool) -> tuple[Floats, Floats]:
    """Numbers of rows, and the loss over that many."""
    losses = (metrics.log_losses if binary else metrics.squared_errors)(scored.scores, scored.labels)
    ends = np.unique(np.linspace(_NOISY_START * len(losses), len(losses) - 1, _POINTS).astype(np.intp))
    seen = np.cumsum(scored.weights)
    ends = ends[seen[ends] > 0]
    means = np.cumsum(losses * scored.weights)[ends] / seen[ends]
    return (ends + 1).astype(np.float64), means if binary else np.sqrt(means)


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

    scored, binary = _scored(model, data), describe(model).settings.binary
    if not scored.weights.any():
        raise InputError("there are no rows to plot")
    figure = Figure(figsize=(16 if groups else 11, 4.6), layout="constrained")
    figure.suptitle(
        f"{one_line(os.path.basename(name))} on {len(scored.scores):,} rows", parse_math=False, usetex=False
    )
    left, right, *more = figure.subplots(1, 3 if groups else 2)
    if groups:
        _draw_groups(more[0], by, groups, binary)

    predicted, observed, errors = _calibration(scored)
    left.errorbar(predicted, observed, 2 * errors, fmt="o-", markersize=4, label="bins of rows, ± 2 standard errors")
    left.axline((predicted[0], predicted[0]), slope=1, color="gray", linestyle="--", label="calibrated")
    left.set(title="Calibration", xlabel="mean score", ylabel="click rate" if binary else "mean label")

    right.plot(*_running_loss(scored, binary), label="this model, as saved")
    if (learner := _learner_like(model)) is not None:
        progressive = scored._replace(scores=learner.learn_many(data))
        right.plot(*_running_loss(progressive, binary), label="a new one, scoring each row and then learning it")
    right.set(title="Learning curve", xlabel="rows", ylabel=f"{'log loss' if binary else 'RMSE'} so far")
    for axes in (left, right, *more):
        axes.legend()
        axes.grid(alpha=0.3)
    return figure


def save(path: str, figure: Any) -> None:
    with files.replacing(path) as file:
        figure.savefig(file, format=_format_of(path), dpi=110)
