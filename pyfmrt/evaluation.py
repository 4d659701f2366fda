"""A model's metrics on labelled rows."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyfmrt import limits
from pyfmrt.data.sources import open_source
from pyfmrt.data.stored import as_trained
from pyfmrt.errors import InputError, short_repr
from pyfmrt.model import Model
from pyfmrt.passes.metrics import Metrics
from pyfmrt.passes.scoring import scored_blocks
from pyfmrt.passes.training import label_need
from pyfmrt.rows.values import as_text
from pyfmrt.scorer import describe, engine_of
from pyfmrt.switch import SpaceSwitch


class _Groups:
    """Numbers the values of `by` in order of appearance. All missing values are the group None."""

    def __init__(self) -> None:
        self.numbers: dict[Any, int] = {}

    def numbered(self, values: Iterable[Any]) -> NDArray[np.intp]:
        values = list(values)
        try:
            distinct = dict.fromkeys(values)
        except TypeError:
            raise InputError("by needs one plain value in each row, and not a list or an object") from None
        for value in distinct:
            is_missing = as_text(value) == "" or value != value or value == ""
            distinct[value] = self.numbers.setdefault(None if is_missing else value, len(self.numbers))
        if len(self.numbers) > limits.MAX_GROUPS:
            raise InputError(f"by has more than {limits.MAX_GROUPS:,} different values: give a coarser column")
        return np.fromiter(map(distinct.__getitem__, values), np.intp, len(values))


def measure(
    model: Model | SpaceSwitch, rows: Any, labels: Any, weights: Any, by: Any, progress: Callable[[float, int], None]
) -> dict[str, Any]:
    settings = describe(model).settings
    need, metrics, groups, done = label_need(settings), Metrics(settings.binary), _Groups(), 0
    source = open_source(as_trained(rows, model.metadata), labels, weights, need, by=by)
    for block, scores in scored_blocks(engine_of(model), source, 1, need):
        assert block.labels is not None
        metrics.add(
            scores, block.labels, block.weights, None if block.groups is None else groups.numbered(block.groups)
        )
        done += len(scores)
        progress(block.progress, done)
    if by is None:
        return metrics.overall()
    named = zip(groups.numbers, metrics.by_group(), strict=False)
    return {**metrics.overall(), "groups": dict(sorted(named, key=lambda group: -group[1]["rows"]))}


def evaluate(model: Any, rows: Any, labels: Any = None, weights: Any = None, by: Any = None) -> dict[str, Any]:
    """Measures a model, a switch, a Runtime or a Replica on labelled rows.

    The result has "rows", "logloss", "baseline" (the loss of the best constant), "auc", "calibration" (the mean score
    over the mean label), "mean_score" and "mean_label". A regression has "rmse" for log loss, AUC and calibration. An
    undefined metric is None. Memory does not grow with the rows, so beyond 131,072 different scores the AUC counts the
    closest as ties.

    `labels`, `weights` and `by` are arrays, or name a column. With `by`, "groups" has the metrics for each of its
    values.
    """
    served = model if isinstance(model, Model | SpaceSwitch) else getattr(model, "model", None)
    if not isinstance(served, Model | SpaceSwitch):
        raise InputError(f"evaluate takes a model, a switch, a Runtime or a Replica first, not {short_repr(model)}")
    return measure(served, rows, labels, weights, by, lambda share, rows: None)
