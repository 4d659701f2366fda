"""One private step: clip and sum the rows' gradients, noise every coordinate, and move every weight.

With C the clip and sigma the noise multiplier that the budget calls for:

- s is the gradient of a row's raw score by all weights, after tokens that share a bucket are merged. Its vectors' part
    is multiplied by 3. e is the row's score less its label.
- The row adds u * e * s to the sum, and its curvature beside that, clipped together to the norm 0.999 C. u is the row's
    weight, lowered until the larger of its two possible errors would not be clipped. A gradient that is not finite adds
    nothing.
- Every coordinate gets noise of deviation sigma * C, even in a step without rows. All that follows only reads the
    noised sum.
- The sum is divided by batch_size * max(sigma, 1), and its vectors' part by 3. Call the noise's deviation in it d.
    DPSGD follows it. DPAdam follows its mean over the root of its second moment v; `correct_noise` puts max(v - d^2,
    0.8 d^2) in place of v.
- Each weight also decays by rate * L2 * min(sigma, 1) * c. Each linear weight then moves towards zero as far as a
    gradient of shrinkage * d * c would move it.

The rates are multiplied by c. For a fit of T steps, c is min(1, sqrt(100 / T)), and the rates also fall to zero over
the second half. At online step t, c is sqrt(50 / t), held between 0.2 and 1; after a fit with a smaller sigma, it is
multiplied by the ratio of the two. The rates rise evenly over a model's first 10 steps. bias.py has the steps of the
bias and of a regression's scale.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyfmrt.data.blocks import Floats
from pyfmrt.engine._engine import Engine
from pyfmrt.optimizers import DPAdam, Private
from pyfmrt.privacy import bias, randomness
from pyfmrt.privacy._gradient import UNITS, Gradient
from pyfmrt.privacy._ids import fill_buckets
from pyfmrt.rows._batch import Batch
from pyfmrt.settings import Settings

_BETAS = 0.9, 0.999  # as in _types.pxd
_MIN_SIGNAL = 0.8  # the floor of a corrected second moment, as a share of the noise's
_CLIP_SHARE = 0.8  # of the longest gradient that a linear model has for a row with one token in each field
_VECTOR_GAIN = 3.0  # their gradients are short, and would drown in noise made for the linear weights
_WARM_UP = 10
_ROWS_AT_A_TIME = 1 << 14  # between them, Python sees Ctrl-C


class LabelledRows(NamedTuple):
    batch: Batch
    labels: Floats
    weights: Floats


class Schedule(NamedTuple):
    """How one step is taken. None of it may depend on private rows."""

    noise: float  # in units of the clipping norm
    rate_scale: float  # multiplies the rates
    penalty_scale: float  # multiplies the shrinkage and L2


def _updates(optimizer: Private, clip: float, schedule: Schedule, step: int) -> tuple[list[dict[str, float]], float]:
    """For the vectors, the linear weights and the network; and the linear weights' shrinkage."""
    # Loud noise is scaled down with its gradient, so Adam's squares still hold when online steps follow a fit.
    scale, rate_scale = clip / optimizer.batch_size / max(schedule.noise, 1), schedule.rate_scale
    deviation, bias_correction, corrected = schedule.noise * scale, 1.0, False
    if isinstance(optimizer, DPAdam):
        mean_share, square_share = (1 - beta**step for beta in _BETAS)
        deviation *= math.sqrt(square_share)
        bias_correction, corrected = math.sqrt(square_share) / mean_share, optimizer.correct_noise

    def update(rate: float, l2: float, gain: float) -> dict[str, float]:
        square = corrected * (deviation / gain) ** 2
        return {
            "unit": scale / gain / UNITS,
            "rate": rate * bias_correction,
            "decay": min(rate * l2 * schedule.penalty_scale * min(schedule.noise, 1), 1),
            "noise_square": square,
            "min_square": max(_MIN_SIGNAL * square, 1e-30),
        }

    rate_scale *= min(step / _WARM_UP, 1)
    updates = [
        update(rate_scale * optimizer.factor_rate, optimizer.factor_l2, _VECTOR_GAIN),
        update(rate_scale * optimizer.learning_rate, optimizer.l2, 1),
        update(rate_scale * optimizer.network_rate, optimizer.factor_l2, 1),
    ]
    return updates, rate_scale * optimizer.learning_rate * optimizer.shrinkage * schedule.penalty_scale * deviation


class Stepper:
    """Its caller has charged the ledger for the step, and keeps other threads from changing the model."""

    def __init__(self, settings: Settings, optimizer: Private) -> None:
        self._settings, self._optimizer = settings, optimizer
        self._spare: list[Gradient] = []

    def step(
        self, engine: Engine, rows: LabelledRows, chosen: NDArray[np.int64], schedule: Schedule, count: int
    ) -> None:
        """`count` is added to the model's rows, and must not depend on private ones."""
        settings, table = self._settings, engine.table
        if settings.fixed_ids and table.count < (settings.buckets or 0):  # after `forget`
            fill_buckets(engine)
        gradient = self._spare.pop() if self._spare else Gradient(_VECTOR_GAIN)
        clip = self._optimizer.clip or _CLIP_SHARE * math.sqrt(len(engine.schema.numbers) + 1)
        label_scale = bias.label_scale(table)
        gradient.begin(engine, label_scale)
        for first in range(0, len(chosen), _ROWS_AT_A_TIME):
            gradient.add(*rows, chosen[first : first + _ROWS_AT_A_TIME], clip)
        noised = randomness.noised(gradient.sums, schedule.noise * UNITS)
        real_vectors = (np.arange(gradient.width) % max(settings.padded_k, 1) < settings.k).astype(np.float32)
        plan = settings.network_plan
        real_layers = np.empty(0, np.float32) if plan is None else plan.real(gradient.network_fields)
        table.ledger = table.ledger._replace(steps=table.ledger.steps + 1)
        slope, information, outlying = (noised[gradient.bias_at :][:3] * (clip / UNITS)).tolist()
        sums = bias.Sums(slope, information, outlying, schedule.noise * clip)
        if bias.step(table, sums, settings.binary, self._optimizer.learning_rate > 0):
            noised[:], schedule = 0, schedule._replace(rate_scale=0)
        (vectors, linear, layers), shrinkage = _updates(self._optimizer, clip, schedule, table.ledger.steps)
        linear["rate"] *= label_scale
        gradient.apply(
            noised, vectors, linear, layers, shrinkage * label_scale, real_vectors, real_layers, table.rows + count
        )
        self._spare = [gradient]
