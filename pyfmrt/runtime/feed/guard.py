"""Holds a version back if it scores the same rows far higher or lower than the last hour's versions did.

Each probe is a sample of rows with the range of the mean scores that published versions gave it. Probes are in memory
only. After a start, and when the latest rows are unlike the probes', the feed's last version is read and asked.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyfmrt.errors import InputError
from pyfmrt.model import Model
from pyfmrt.rows._batch import Batch
from pyfmrt.runtime.feed.rollback import descends
from pyfmrt.schema import Schema
from pyfmrt.scorer import Scorer, describe, engine_of
from pyfmrt.switch.readiness import drawn_rows

_HISTORY_SECONDS = 3600  # back from the last version that went out, so that waiting does not end a hold
_PROBE_SECONDS = 600
_PROBE_ROWS = 500
_MIN_ROWS = 50
_MIN_LABELS, _ENOUGH_LABELS = 20, 200  # of the rarer kind, to tell whether a model is calibrated
_CALIBRATED = 1.5


def is_calibrated(window: NDArray[np.float32], binary: bool) -> bool:
    """On the latest of these rows of score, label and weight. The earlier ones may be those of a cold start."""
    scores, labels, weights = window[::-1].astype(np.float64).T
    if (labels < 0).any():  # the ratio of two means then says nothing
        return False
    rare = np.minimum((labels > 0).cumsum(), (labels < 1).cumsum() if binary else math.inf)
    if not len(rare) or rare[-1] < _MIN_LABELS:
        return False
    latest = slice(int(np.searchsorted(rare, np.clip(rare[-1] // 2, _MIN_LABELS, _ENOUGH_LABELS))) + 1)
    return _shift((scores * weights)[latest].sum(), (labels * weights)[latest].sum()) <= _CALIBRATED


def _shift(first: float, second: float) -> float:
    """The factor between two means."""
    low, high = sorted((abs(float(first)), abs(float(second))))
    return 1 if low == high else high / low if low > 0 and math.isfinite(low + high) else math.inf


class _Probe:
    def __init__(self, rows: list[Any], time: float) -> None:
        self._rows, self.time = rows[-_PROBE_ROWS:], time
        self._encoded: tuple[Schema, Batch] | None = None
        self.means: list[float] = []  # the lowest and the highest

    def mean(self, scorer: Scorer) -> float:
        """Without the warnings and the counts of a request. A row that is refused scores as an empty one."""
        engine = engine_of(scorer)
        schema = engine.schema
        if self._encoded is None or self._encoded[0].signature != schema.signature:
            self._encoded = schema, Batch()
            for row in self._rows:
                with contextlib.suppress(InputError):
                    schema.codec.encode([row], self._encoded[1])
            schema.codec.encode([{}] * (len(self._rows) - self._encoded[1].rows), self._encoded[1])
        scores = np.empty(len(self._rows))
        engine.score_slice(self._encoded[1], len(schema), scores, False, 0, len(scores))
        return float(scores.mean())


def _shift_without_rows(model: Scorer, last: Scorer) -> float:
    """On rows drawn from the model's own ids. A start from a checkpoint has no others."""
    present, earlier = describe(model), describe(last)
    if not (isinstance(model, Model) and descends(present, earlier)):
        return _shift(model.score({}), last.score({}))
    rows, means = drawn_rows(present), []
    for parts in (present, earlier._replace(schema=present.schema)):
        scores = rows.raw_scores(parts) + parts.settings.offset
        means.append(float(np.mean(np.exp(-np.logaddexp(0, -scores)) if parts.settings.binary else scores)))
    return _shift(*means)


class Guard:
    """Of one feed, from when it is armed."""

    def __init__(self) -> None:
        self.is_holding = False
        self._probes: list[_Probe] = []
        self._latest: _Probe | None = None  # of the last version's own rows

    def shift(self, model: Scorer, rows: list[Any], limit: float, last_version: Callable[[], Scorer | None]) -> float:
        """The largest factor between the model's mean score of some rows and a published version's."""
        probes = self._probes if self._latest in (None, *self._probes) else [*self._probes, self._latest]
        shifts = [
            _shift(mean, then) for probe in probes if probe for mean in [probe.mean(model)] for then in probe.means
        ]
        if max(shifts, default=1) > limit:
            return max(shifts)
        probe = _Probe(rows, 0) if len(rows) >= _MIN_ROWS else None
        is_unlike = probe and self._latest and _shift(probe.mean(model), self._latest.means[0]) > math.sqrt(limit)
        if (is_unlike or not probes) and (last := last_version()) is not None:
            shifts.append(_shift(probe.mean(model), probe.mean(last)) if probe else _shift_without_rows(model, last))
        return max(shifts, default=1)

    def note(self, model: Scorer, rows: list[Any], time: float) -> None:
        """A version has gone out."""
        self._probes = [probe for probe in self._probes if abs(time - probe.time) <= _HISTORY_SECONDS]
        self._latest = _Probe(rows, time) if len(rows) >= _MIN_ROWS else None
        if self._latest and (not self._probes or abs(time - self._probes[-1].time) >= _PROBE_SECONDS):
            self._probes.append(self._latest)
        for probe in filter(None, {*self._probes, self._latest}):
            means = [*probe.means, probe.mean(model)]
            probe.means = [min(means), max(means)]

    def rebase(self, before: Scorer, after: Scorer) -> None:
        """For what an erasure has done to the published model, which is not the learner's fault."""
        for probe in filter(None, {*self._probes, self._latest}):
            if old := probe.mean(before):
                probe.means = [mean * probe.mean(after) / old for mean in probe.means]
