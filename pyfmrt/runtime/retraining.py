"""What a retrained model goes through before it serves: the rows that it has missed, and a check."""

import contextlib
import warnings
from typing import Any

import numpy as np

from pyfmrt.data.blocks import Floats
from pyfmrt.errors import GuardError, InputError
from pyfmrt.passes import metrics
from pyfmrt.runtime._live import Downsampler, MetricsWindow
from pyfmrt.runtime.state.outcome_log import LogReader
from pyfmrt.scorer import Scorer, describe

MIN_ROWS = 500  # fewer cannot tell two models apart
_FAR_WORSE = 1.25  # times the present model's loss
_MIN_EVIDENCE = 20  # rows' worth of that loss, by which the totals must differ


class CatchUp:
    """Teaches a model the outcome log from a time on. Each `run` goes on where the last one ended."""

    def __init__(self, model: Scorer, folder: str, since: float, downsample: bool) -> None:
        self._model, self._reader, self._downsampler = model, LogReader(folder, since), Downsampler()
        self._downsampler.window, self._downsampler.downsamples = MetricsWindow(1), downsample
        self._downsampler.use(model)

    def run(self) -> int:
        """Returns how many rows it read."""
        count = 0
        for rows, labels, weights in self._reader.batches():
            kept = self._downsampler.thinned(labels, weights)
            for row, label, weight in zip(rows, labels.tolist(), kept.tolist(), strict=True):
                with contextlib.suppress(InputError):  # as with a waiting row that no longer fits the fields
                    self._model.learn(row, label, weight)
            count += len(rows)
        return count


def _scores(model: Scorer, rows: list[Any]) -> Floats:
    """NaN for a row that it refuses."""
    scores = np.full(len(rows), np.nan)
    for at, row in enumerate(rows):
        with contextlib.suppress(InputError):
            scores[at] = model.score(row)
    return scores


def check_quality(new: Scorer, present: Scorer, rows: list[Any], labels: Floats, weights: Floats) -> None:
    """Far worse is a loss a quarter above the present model's, and no better than a constant's."""
    binary = describe(present).settings.binary
    if len(rows) < MIN_ROWS or describe(new).settings.binary != binary:
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of fields that only one of them has
        own, rival = _scores(present, rows), _scores(new, rows)
    if (refused := int((np.isnan(rival) & ~np.isnan(own)).sum())) > len(rows) // 2:
        raise GuardError(f"the new model refuses {refused:,} of the latest {len(rows):,} rows: force=True takes it")
    both = ~np.isnan(own + rival) & (weights > 0)
    if both.sum() < MIN_ROWS:
        return
    labels, weights, loss = labels[both], weights[both], metrics.log_losses if binary else metrics.squared_errors
    constant = np.full(len(labels), np.average(labels, weights=weights))
    before, after, baseline = (np.average(loss(s, labels), weights=weights) for s in (own[both], rival[both], constant))
    evidence = (after - before) * len(labels) / (1 if binary else max(before, 1e-300))
    if after > _FAR_WORSE * before and after > 0.98 * baseline and evidence > _MIN_EVIDENCE:
        raise GuardError(
            f"on the latest {len(labels):,} rows the new model has a {'log loss' if binary else 'squared error'} of "
            f"{after:.4g}, and the present one {before:.4g}: force=True takes it all the same"
        )
