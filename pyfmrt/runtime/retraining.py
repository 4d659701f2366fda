"""What a retrained model goes through before it serves: the rows that it has missed, and a check."""

import contextlib
import math
import warnings
from collections import deque
from typing import Any

import numpy as np

from pyfmrt.data.blocks import Floats
from pyfmrt.engine import requests
from pyfmrt.errors import GuardError, InputError
from pyfmrt.passes import metrics
from pyfmrt.runtime._live import Downsampler, MetricsWindow
from pyfmrt.runtime.state.erasures import Erasures
from pyfmrt.runtime.state.learning import Learner
from pyfmrt.runtime.state.log_reader import LogReader, Place
from pyfmrt.runtime.state.options import Options
from pyfmrt.runtime.state.outcome_log import LATE_LABEL, OutcomeLog
from pyfmrt.scorer import Scorer, describe

MIN_ROWS = 500  # fewer cannot tell two models apart
_FAR_WORSE = 1.25  # times the present model's loss
_MIN_EVIDENCE = 20  # rows' worth of that loss, by which the totals must differ


class CatchUp:
    """Teaches a model what the present one has learned from a time on: the log's rows, and the late outcomes."""

    def __init__(self, model: Scorer, log: OutcomeLog, since: float, options: Options) -> None:
        self._log, self._reader, self._since, self._downsampler = log, LogReader(log, since), since, Downsampler()
        self._downsampler.window, self._downsampler.downsamples = MetricsWindow(1), options.downsample
        self._downsampler.use(model)
        self._learner = Learner(self._downsampler, Erasures())
        self._late: list[tuple[float, int, int]] = []
        self._late_count, self._expects_late = 0, bool(options.attribution_window or log.late_labels)
        self._answered: set[Place] = set()  # rows that had their outcome when they were read

    def refresh(self) -> None:
        """With the runtime's lock held, before each `run`."""
        self._log.write()
        self._scrub, late = self._log.scrubber(), np.frombuffer(bytes(self._log.late_labels), LATE_LABEL)
        new = late[max(self._late_count - self._log.dropped_labels, 0) :]
        self._late, self._late_count = new[new["time"] >= self._since].tolist(), self._log.dropped_labels + len(late)

    def run(self) -> int:
        """Goes on where the last one ended, and returns how many rows it read."""
        self._scrub()
        count, late, unsure = 0, deque(self._late), []
        with requests.unchecked():
            for place, (row, label, weight, time) in self._reader.lines():
                while late and late[0][0] <= time:  # each at its time: together at the end they would raise every score
                    unsure += self._correct(*late.popleft()[1:], self._since)
                with contextlib.suppress(InputError):  # as with a waiting row that no longer fits the fields
                    self._downsampler.learn(row, label, weight)
                if label and self._expects_late:
                    self._answered.add(place)
                count += 1
            for hour, start in [*unsure, *(entry[1:] for entry in late)]:
                self._correct(hour, start, math.inf)
        return count

    def _correct(self, hour: int, start: int, before: float) -> list[tuple[int, int]]:
        """Gives a row back that is not from before that time, since it may yet be read with its outcome."""
        place = self._log.path_of(hour), start
        if place in self._answered or (line := self._reader.line_at(place)) is None or not line.label:
            return []
        if line.time >= before:
            return [(hour, start)]
        with contextlib.suppress(InputError):
            self._learner.correct(line.row, line.label, line.weight)
        return []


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
