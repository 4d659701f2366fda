"""How good a set of scores is. A metric that the rows do not define is None."""

import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyfmrt.data.blocks import Block, Floats
from pyfmrt.settings import Settings

_MIN_PROBABILITY = 1e-15
_EXACT_SCORES = 1 << 17  # different ones, up to which the AUC is exact
_SCORES_A_GROUP = 64
_ODDS_BITS = 47  # an exponent of 11, and 36 more. That leaves 17 for a group's number
_MOST_DROPPED = 31


def log_losses(probability: Floats, clicked: Floats) -> Floats:
    """Finite even where a score is exactly 0 or 1. A label may be a rate."""
    rate = np.maximum(clicked, 0)
    yes, no = (np.log(np.maximum(side, _MIN_PROBABILITY)) for side in (probability, 1 - probability))
    return np.asarray(-rate * yes - (1 - rate) * no)


def squared_errors(scores: Floats, labels: Floats) -> Floats:
    return np.square(np.clip(scores - labels, -1e100, 1e100))


class _Ranking:
    """The weights of clicks and of non-clicks at each score, by group, in bounded memory.

    A key is a group's number over the leading bits of the score's odds, so keys sort by group and then by score.
    While there are too many, the odds lose their last bit. Only scores that then tie can change the AUC.
    """

    def __init__(self) -> None:
        self._keys, self._weights = [np.empty(0, np.uint64)], [np.empty((2, 0))]
        self._waiting = self._dropped_bits = 0

    def add(self, scores: Floats, clicks: Floats, others: Floats, groups: NDArray[np.intp]) -> None:
        odds = scores / np.maximum(1 - scores, 1e-300)
        self._keys.append(
            groups.astype(np.uint64) << np.uint64(_ODDS_BITS) | odds.view(np.uint64) >> np.uint64(64 - 1 - _ODDS_BITS)
        )
        self._weights.append(np.stack([clicks, others]))
        self._waiting += len(scores)
        if self._waiting > max(len(self._keys[0]), _EXACT_SCORES):
            self._merge()

    def _merge(self) -> None:
        keys, weights = np.concatenate(self._keys), np.concatenate(self._weights, axis=1)
        order = np.argsort(keys)
        keys, most = keys[order], _EXACT_SCORES + _SCORES_A_GROUP * int(keys.max(initial=0) >> np.uint64(_ODDS_BITS))
        while True:
            keys &= ~np.uint64((1 << self._dropped_bits) - 1)
            starts = _run_starts(keys)
            if len(starts) <= most or self._dropped_bits == _MOST_DROPPED:
                break
            self._dropped_bits += 1
        self._keys, self._weights, self._waiting = [keys[starts]], [_run_sums(weights[:, order], starts)], 0

    def aucs(self, count: int, together: bool) -> list[float | None]:
        """For each group: the chance that a click outscores a non-click, with ties counted as half."""
        self._merge()
        keys, weights = self._keys[0], self._weights[0]
        if together:
            keys = keys & np.uint64((1 << _ODDS_BITS) - 1)
            order = np.argsort(keys)
            starts = _run_starts(keys[order])
            keys, weights = keys[order][starts], _run_sums(weights[:, order], starts)
        bounds = np.searchsorted(keys >> np.uint64(_ODDS_BITS), np.arange(count + 1, dtype=np.uint64))
        return [_auc(*weights[:, start:stop]) for start, stop in itertools.pairwise(bounds)]


def _run_starts(ordered: NDArray[np.uint64]) -> NDArray[np.intp]:
    return np.flatnonzero(np.concatenate([[len(ordered) > 0], ordered[1:] != ordered[:-1]]))


def _run_sums(weights: Floats, starts: NDArray[np.intp]) -> Floats:
    return np.add.reduceat(weights, starts, axis=1) if len(starts) else weights


def _auc(clicks: Floats, others: Floats) -> float | None:
    pairs = clicks.sum() * others.sum()
    return float((clicks * (np.cumsum(others) - others / 2)).sum() / pairs) if pairs > 0 else None


class Metrics:
    """Sums over blocks of rows, for each group. Its memory does not grow with the rows."""

    def __init__(self, binary: bool) -> None:
        self._binary, self._ranking = binary, _Ranking()
        self._sums = np.zeros((6, 1))
        self._centre: float | None = None  # near the labels, so that their variance keeps its digits

    def add(
        self, scores: Floats, labels: Floats, weights: Floats | None = None, groups: NDArray[np.intp] | None = None
    ) -> None:
        if not len(scores):
            return
        scores, ones = np.asarray(scores, np.float64), np.ones(len(scores))
        weights = ones if weights is None else weights
        groups = np.zeros(len(scores), np.intp) if groups is None else groups
        if self._binary:
            labels = np.maximum(labels, 0)
            self._ranking.add(scores, weights * labels, weights * (1 - labels), groups)
        if self._centre is None:
            self._centre = 0.0 if self._binary else float(np.median(labels))
        losses, centred = (log_losses if self._binary else squared_errors)(scores, labels), labels - self._centre
        terms = [ones, weights, *(weights * term for term in (losses, scores, centred, np.square(centred)))]
        sums = np.stack([np.bincount(groups, term, self._sums.shape[1]) for term in terms], dtype=np.float64)
        sums[:, : self._sums.shape[1]] += self._sums
        self._sums = sums

    def _of(self, sums: list[float], auc: float | None) -> dict[str, Any]:
        rows, weight, *totals = sums
        names = ("logloss", "baseline", "auc", "calibration") if self._binary else ("rmse", "baseline")
        if weight <= 0:
            return {"rows": int(rows), **dict.fromkeys((*names, "mean_score", "mean_label"))}
        loss, score, label, square = (total / weight for total in totals)
        values: tuple[float | None, ...]
        if self._binary:
            entropy = sum(-share * math.log(share) for share in (label, 1 - label) if 0 < share < 1)
            values = (loss, float(entropy), auc, score / label if label else None)
        else:
            values = (math.sqrt(loss), math.sqrt(max(square - label * label, 0)))
        means = {"mean_score": score, "mean_label": label + (self._centre or 0)}
        return {"rows": int(rows), **dict(zip(names, values, strict=True)), **means}

    def overall(self) -> dict[str, Any]:
        return self._of(self._sums.sum(axis=1).tolist(), self._ranking.aucs(1, together=True)[0])

    def by_group(self) -> list[dict[str, Any]]:
        return list(map(self._of, self._sums.T.tolist(), self._ranking.aucs(self._sums.shape[1], together=False)))


def summary(scores: Floats, labels: Floats, weights: Floats, binary: bool) -> dict[str, float | None]:
    (metrics := Metrics(binary)).add(scores, labels, weights)
    return {name: value for name, value in metrics.overall().items() if name != "baseline"}


class MeanLoss:
    """Log loss or RMSE over blocks."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._weight = settings, 0.0
        self._as_scored = self._as_sampled = 0.0

    def add(self, block: Block, scores: Floats) -> None:
        assert block.labels is not None
        weights, kept = np.ones(len(scores)) if block.weights is None else block.weights, self._settings.negative_rate
        loss = float(((log_losses if self._settings.binary else squared_errors)(scores, block.labels) * weights).sum())
        self._as_scored += loss
        if kept < 1:
            loss = float((log_losses(scores / (scores + (1 - scores) * kept), block.labels) * weights).sum())
        self._as_sampled += loss
        self._weight += float(weights.sum())

    def _mean(self, total: float) -> float | None:
        if self._weight == 0:
            return None
        return total / self._weight if self._settings.binary else math.sqrt(total / self._weight)

    def as_sampled(self) -> float | None:
        """For down-sampled rows: without the correction for `negative_rate`."""
        return self._mean(self._as_sampled)

    def of_validation(self) -> dict[str, float | None]:
        """The loss that `evaluate` gives, and the one to stop by, which is less if the rows are down-sampled."""
        return {
            "valid_loss": self._mean(self._as_scored),
            "criterion": self._mean(min(self._as_scored, self._as_sampled)),
        }
