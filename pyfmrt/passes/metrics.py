"""How good a set of scores is. A metric that the rows do not define is None."""

import math

import numpy as np

from pyfmrt.data.blocks import Block, Floats
from pyfmrt.settings import Settings

_MIN_PROBABILITY = 1e-15


def log_losses(probability: Floats, clicked: Floats) -> Floats:
    """Finite even where a score is exactly 0 or 1. A label may be a rate."""
    rate = np.maximum(clicked, 0)
    yes, no = (np.log(np.maximum(side, _MIN_PROBABILITY)) for side in (probability, 1 - probability))
    return np.asarray(-rate * yes - (1 - rate) * no)


def squared_errors(scores: Floats, labels: Floats) -> Floats:
    return np.square(np.clip(scores - labels, -1e100, 1e100))


def mean(values: Floats, weights: Floats) -> float | None:
    total = weights.sum()
    return float((values * weights).sum() / total) if total > 0 else None


def auc(scores: Floats, clicked: Floats, weights: Floats) -> float | None:
    """The chance that a click outscores a non-click, with ties counted as half."""
    _, rank = np.unique(scores, return_inverse=True)
    positive, negative = np.bincount(rank, weights * clicked), np.bincount(rank, weights * (1 - clicked))
    pairs = positive.sum() * negative.sum()
    return float((positive * (np.cumsum(negative) - negative / 2)).sum() / pairs) if pairs > 0 else None


def summary(scores: Floats, labels: Floats, weights: Floats, binary: bool) -> dict[str, float | None]:
    if binary:
        labels = np.maximum(labels, 0)
    mean_score, mean_label = mean(scores, weights), mean(labels, weights)
    metrics: dict[str, float | None] = {"rows": len(scores)}
    if binary:
        metrics["logloss"] = mean(log_losses(scores, labels), weights)
        metrics["auc"] = auc(scores, labels, weights)
        metrics["calibration"] = mean_score / mean_label if mean_score is not None and mean_label else None
    else:
        squared = mean(squared_errors(scores, labels), weights)
        metrics["rmse"] = None if squared is None else math.sqrt(squared)
    return {**metrics, "mean_score": mean_score, "mean_label": mean_label}


class MeanLoss:
    """Log loss or RMSE over blocks. Logs are down-sampled alike, so `negative_rate` is taken back out."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._loss, self._weight = settings, 0.0, 0.0

    def add(self, block: Block, scores: Floats) -> None:
        assert block.labels is not None
        if self._settings.binary:
            losses = log_losses(scores / (scores + (1 - scores) * self._settings.negative_rate), block.labels)
        else:
            losses = squared_errors(scores, block.labels)
        weights = np.ones(len(scores)) if block.weights is None else block.weights
        self._loss += float((losses * weights).sum())
        self._weight += float(weights.sum())

    def value(self) -> float | None:
        if self._weight == 0:
            return None
        return self._loss / self._weight if self._settings.binary else math.sqrt(self._loss / self._weight)
