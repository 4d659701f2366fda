"""A private model's bias and a regression's scale, from noised sums that are inside the clipped gradient.

Adam's short steps would take too long to reach a low click rate or a large mean, so the bias takes Newton's.
"""

import math
from typing import NamedTuple

from pyfmrt.table._table import Table

_MEMORY = 0.95  # of the information of earlier steps
_OUTLYING_SHARE = 0.03  # of a regression's errors, that its scale is to leave above it
_PAIRS_FOLLOW = 30  # steps. After that the pair terms have learned too much to be scaled


class Sums(NamedTuple):
    """In units of one row's weight."""

    gradient: float
    information: float
    outlying: float
    noise: float  # the deviation of each


def label_scale(table: Table) -> float:
    return max(math.sqrt(table.running["labels"]["mean_square"]), 1)


def step(table: Table, sums: Sums, binary: bool, moves: bool) -> bool:
    """Returns whether the bias or the scale is still far off, so that the other weights' gradients are of no use."""
    running, bias, scale = table.running, table.scalars["bias"], label_scale(table)
    memory, growth = running["information"] - 1, 1.0
    information = max(sums.information, 0) * (1 if binary else 4)
    total = information + memory / 2 + 4 * sums.noise
    if binary:  # in the rarer label's log odds, which is exact however far off the scores are
        side = 1 if bias <= 0 else -1
        change = side * math.log(max(1 - side * sums.gradient / total, 2 * sums.noise / total))
        information = sums.information - side * sums.gradient
    else:
        change, slack = -sums.gradient / total, 4 * sums.noise + information / 1000
        growth = ((max(sums.outlying, 0) + slack) / (_OUTLYING_SHARE * information / 4 + slack)) ** 0.35
    is_far = (abs(change) > 0.5 and abs(sums.gradient) > 4 * sums.noise) or growth > 2 or (growth < 0.7 and scale > 1)
    memory = _MEMORY * memory + max(information + sums.noise, 0) * (not is_far)
    totals = {"bias": bias + moves * change * scale}
    if not binary:
        size, labels = min(max(scale * growth, 1), 1e15), running["labels"]
        labels.update(mean_square=size**2, count=1)
        if table.ledger.steps <= _PAIRS_FOLLOW:
            totals["pair_scale"] = table.scalars["pair_scale"] * size / labels["reference"]
            labels["reference"] = size
    table.totals = {**totals, "running": {**running, "information": min(1 + memory, 1e15)}}
    return is_far
