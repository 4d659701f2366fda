"""A model's metrics on labelled rows."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pyfmrt.data.sources import open_source
from pyfmrt.errors import InputError, short_repr
from pyfmrt.model import Model
from pyfmrt.passes import metrics
from pyfmrt.passes.scoring import scored_blocks
from pyfmrt.passes.training import label_need
from pyfmrt.scorer import describe, engine_of
from pyfmrt.switch import SpaceSwitch


def measure(
    model: Model | SpaceSwitch, rows: Any, labels: Any, progress: Callable[[float, int], None]
) -> dict[str, Any]:
    need = label_need(describe(model).settings)
    parts, done = [np.empty((3, 0))], 0
    for block, scores in scored_blocks(engine_of(model), open_source(rows, labels, need=need), 1, need):
        assert block.labels is not None
        parts.append(np.stack([scores, block.labels, np.ones(len(scores)) if block.weights is None else block.weights]))
        done += len(scores)
        progress(block.progress, done)
    all_scores, all_labels, weights = np.concatenate(parts, axis=1)
    return metrics.summary(all_scores, all_labels, weights, describe(model).settings.binary)


def evaluate(model: Model | SpaceSwitch, rows: Any, labels: Any = None) -> dict[str, Any]:
    """The metrics "rows", "logloss", "auc", "calibration", "mean_score" and "mean_label"; "rmse" for regression.

    Calibration is the mean score over the click rate. A metric that these rows do not define is None.
    """
    if not isinstance(model, Model | SpaceSwitch):
        raise InputError(f"evaluate takes a model or a switch first, not {short_repr(model)}")
    return measure(model, rows, labels, lambda share, rows: None)
