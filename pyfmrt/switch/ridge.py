"""Least squares on sparse rows. Sums are taken in a fixed order, so that a replay gets the same bits."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyfmrt.data.blocks import Floats
from pyfmrt.switch._arrays import sparse_product

_MAX_STEPS = 60
_TOLERANCE = 1e-4  # of the gradient, as a share of that at zero
_RANK_CUT = 1e-6  # values are float32, so a smaller singular value is rounding
_HELD_OUT = 4  # one row in this many judges a fit
MAX_DENSE_FEATURES = 1024


class Design(NamedTuple):
    """A sparse matrix with a column for each feature."""

    rows: NDArray[np.int64]
    columns: NDArray[np.int64]
    values: Floats
    height: int
    keys: NDArray[np.uint64]  # in rising order
    fields: NDArray[np.uint16]

    def times(self, weights: Floats) -> Floats:
        return sparse_product(self.rows, self.columns, self.values, self.height, np.ascontiguousarray(weights, float))

    def transposed_times(self, targets: Floats) -> Floats:
        dense = np.ascontiguousarray(targets, float)
        return sparse_product(self.columns, self.rows, self.values, len(self.keys), dense)

    def per_feature(self, amounts: Floats | None = None) -> Floats:
        """The sums of an amount for each entry, or else the numbers of entries."""
        return np.bincount(self.columns, amounts, len(self.keys)).astype(float)

    def mean_squares(self) -> Floats:
        """The unit of each feature's ridge."""
        return np.clip(self.per_feature(self.values**2) / np.maximum(self.per_feature(), 1), 1e-20, 1e30)


def least_norm(design: Design, targets: Floats) -> Floats:
    """The fit by the pseudo-inverse, for few features."""
    dense = np.zeros((design.height, len(design.keys)))
    np.add.at(dense, (design.rows, design.columns), design.values)
    return np.asarray(np.linalg.lstsq(dense, targets, rcond=_RANK_CUT)[0])


def _dots(first: Floats, second: Floats) -> Floats:
    return np.asarray(np.einsum("ij,ij->j", first, second))


def _ratio(above: Floats, below: Floats) -> Floats:
    return np.asarray(np.divide(above, below, out=np.zeros_like(above), where=below > 0))


def solve(design: Design, targets: Floats, precisions: Floats) -> Floats:
    """Minimises |targets - design w|^2 + the sum of precision * w^2, by preconditioned conjugate gradients."""
    diagonal = (design.per_feature(design.values**2) + precisions)[:, None]
    residual = design.transposed_times(targets)
    direction = residual / diagonal
    weights, size = np.zeros_like(residual), _dots(residual, direction)
    enough = size * _TOLERANCE**2
    for _ in range(_MAX_STEPS):
        if (size <= enough).all():
            break
        snapshot = design.transposed_times(design.times(direction)) + precisions[:, None] * direction
        length = _ratio(size, _dots(direction, snapshot))
        weights += length * direction
        residual -= length * snapshot
        scaled = residual / diagonal
        size, earlier = _dots(residual, scaled), size
        direction = scaled + _ratio(size, earlier) * direction
    return weights


def held_out_rows(height: int) -> NDArray[np.bool_]:
    return np.asarray(np.arange(height) % _HELD_OUT == _HELD_OUT - 1)


def best_factor(design: Design, targets: Floats, precisions: Floats, factors: tuple[float, ...]) -> float:
    """The multiple of the precisions that best predicts held-out rows. The first wins a tie."""
    held_out = held_out_rows(design.height)
    training = design._replace(values=design.values * ~held_out[design.rows])

    def error(factor: float) -> float:
        return float(((targets - design.times(solve(training, targets, precisions * factor)))[held_out] ** 2).sum())

    return min(factors, key=error)
