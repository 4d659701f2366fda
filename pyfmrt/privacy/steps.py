"""One private step: clip and sum the rows' gradients, noise every coordinate, and move every weight."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyfmrt._batch import Batch
from pyfmrt._engine import Engine
from pyfmrt.data.blocks import Floats
from pyfmrt.optimizers import DPAdam, Private
from pyfmrt.privacy import randomness
from pyfmrt.privacy._gradient import UNITS, Gradient
from pyfmrt.privacy._ids import fill_buckets
from pyfmrt.settings import Settings

_BETAS = 0.9, 0.999  # as in _types.pxd
_BIAS_HEAD_START = 10  # the bias must find the click rate before the features absorb it
_LEAST_SIGNAL = 0.1  # the floor of a corrected second moment, as a share of the noise's
_ROWS_AT_A_TIME = 1 << 14  # between them, Python sees Ctrl-C


class Rows(NamedTuple):
    batch: Batch
    labels: Floats
    weights: Floats


def _moves(optimizer: Private, noise: float, step: int, pace: float) -> list[dict[str, float]]:
    """For the vectors, the linear weights, the bias and the network."""
    shared = {"unit": optimizer.clip / UNITS / optimizer.batch_size, "noise_square": 0.0, "least_square": 1e-30}
    unbiasing = 1.0
    if isinstance(optimizer, DPAdam):
        mean_share, square_share = (1 - beta**step for beta in _BETAS)
        unbiasing = math.sqrt(square_share) / mean_share
        if optimizer.correct_noise:
            square = square_share * (noise * optimizer.clip / optimizer.batch_size) ** 2
            shared |= {"noise_square": square, "least_square": max(_LEAST_SIGNAL * square, 1e-30)}
    groups = [
        (optimizer.factor_rate, optimizer.factor_l2),
        (optimizer.learning_rate, optimizer.l2),
        (optimizer.learning_rate * (1 + _BIAS_HEAD_START / step), 0),
        (optimizer.network_rate, 0),
    ]
    return [{**shared, "rate": pace * rate * unbiasing, "decay": min(pace * rate * l2, 1)} for rate, l2 in groups]


class Stepper:
    """Its caller has charged the ledger for the step, and keeps other threads from changing the model."""

    def __init__(self, settings: Settings, optimizer: Private) -> None:
        self._settings, self._optimizer = settings, optimizer
        self._spare: list[Gradient] = []

    def step(
        self, engine: Engine, rows: Rows, chosen: NDArray[np.int64], noise: float, pace: float, count: int
    ) -> None:
        """`pace` multiplies the rates. `count` is added to the model's rows, and must not depend on private ones."""
        settings, table = self._settings, engine._table
        if settings.fixed_ids and table.count < (settings.buckets or 0):  # after `forget`
            fill_buckets(engine)
        gradient = self._spare.pop() if self._spare else Gradient()
        gradient.begin(engine)
        for first in range(0, len(chosen), _ROWS_AT_A_TIME):
            gradient.add(*rows, chosen[first : first + _ROWS_AT_A_TIME], self._optimizer.clip)
        noised = randomness.noised(gradient.sums, noise * UNITS)
        real_vectors = (np.arange(gradient.width) % max(settings.padded_k, 1) < settings.k).astype(np.float32)
        plan = settings.network_plan
        real_layers = np.empty(0, np.float32) if plan is None else plan.real(gradient.network_fields)
        table.ledger = table.ledger._replace(steps=table.ledger.steps + 1)
        vectors, linear, bias, layers = _moves(self._optimizer, noise, table.ledger.steps, pace)
        gradient.apply(noised, vectors, linear, bias, layers, real_vectors, real_layers, table.rows + count)
        self._spare = [gradient]
