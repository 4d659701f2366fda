"""One trial: a fit that is given up once it cannot win."""

import math
import threading
from typing import Any, NamedTuple

import numpy as np

from pyfmrt.data.blocks import Floats, Source
from pyfmrt.model import Model, trainer_for
from pyfmrt.passes.epochs import Epoch, Observer
from pyfmrt.passes.metrics import MeanLoss, log_losses, squared_errors
from pyfmrt.passes.scoring import scored_blocks
from pyfmrt.passes.training import label_need
from pyfmrt.scorer import engine_of

_PACE_EPOCHS = 2  # over which a trial's pace is measured
_HORIZON = 6  # epochs at that pace, within which it must reach the best loss
_CHANCE = 2  # standard errors: about how far the luckiest of 30 equal models is ahead


class Data(NamedTuple):
    train: Source
    valid: Source
    epochs: int | None


class Outcome(NamedTuple):
    state: str  # "complete", "pruned" or "failed"
    valid_loss: float | None
    epochs: int
    model: Model | None = None  # of a complete one


class _PrunedError(Exception):
    pass


def _loss_of(model: Model, valid: Source) -> float | None:
    """The one that `fit` stops by."""
    engine = engine_of(model)
    loss = MeanLoss(engine.settings)
    for block, scores in scored_blocks(engine, valid, 1, label_need(engine.settings)):
        loss.add(block, scores)
    return loss.of_validation()["criterion"]


def row_losses(model: Model, valid: Source) -> tuple[Floats, Floats]:
    """Each row's part in the loss that `fit` stops by, and its weight."""
    engine = engine_of(model)
    blocks = [
        (scores, block.labels, np.ones(len(scores)) if block.weights is None else block.weights)
        for block, scores in scored_blocks(engine, valid, 1, label_need(engine.settings))
    ]
    scores, labels, weights = map(np.concatenate, zip(*blocks, strict=True))
    if not engine.settings.binary:
        return squared_errors(scores, labels), weights
    as_sampled = scores / (scores + (1 - scores) * model.negative_rate)
    return min(log_losses(scores, labels), log_losses(as_sampled, labels), key=weights.__matmul__), weights


def beats(losses: Floats, rival: Floats, weights: Floats) -> bool:
    """Whether the mean loss is below the rival's by more than chance, on the same rows."""
    shares, gains = weights / weights.sum(), rival - losses
    mean = shares @ gains
    return bool(mean > _CHANCE * np.hypot.reduce(shares * (gains - mean), initial=0))


class _Pruner(Observer):
    """Goes by a trial's pace, and not by its rank at an epoch: strong L2 starts behind, and often wins."""

    def __init__(self, model: Model, valid: Source, best: float, stop: threading.Event) -> None:
        self._model, self._valid, self._best, self._stop = model, valid, best, stop
        self.least: list[float] = []  # the validation loss so far, after each epoch

    def progress(self, epoch: int, share: float, rows: int) -> None:
        if self._stop.is_set():
            raise _PrunedError

    def epoch_done(self, epoch: Epoch) -> None:
        loss = epoch["valid_loss"] if self._model.negative_rate == 1 else _loss_of(self._model, self._valid)
        self.least.append(min([math.inf if loss is None else loss, *self.least[-1:]]))
        if len(self.least) > _PACE_EPOCHS:
            pace = (self.least[-1 - _PACE_EPOCHS] - self.least[-1]) / _PACE_EPOCHS
            if self.least[-1] - _HORIZON * pace > self._best:
                raise _PrunedError


def run_trial(model: Model, data: Data, best: float, stop: threading.Event) -> Outcome:
    """On one thread, so that it can be repeated. `best` is the loss to beat."""
    pruner = _Pruner(model, data.valid, best, stop)
    valid: Any = data.valid, None
    try:
        history = trainer_for(engine_of(model), 1).fit(data.train, None, None, valid, data.epochs, pruner)
    except _PrunedError:
        return Outcome("pruned", min(pruner.least, default=None), len(pruner.least))
    return Outcome("complete", pruner.least[-1], len(history), model)
