"""Mixes the networks of DeepFMs that went on from one start, in which each unit therefore has one meaning."""

from typing import Any

import numpy as np

from pyfmrt.merging.features import Places, blended
from pyfmrt.table.network import Matrix, Weights
from pyfmrt.table.network_blocks import Blocks

Part = tuple[Matrix, Matrix]  # weights and their optimiser state
_SHARED = -1  # in place of a field's number


def _parts(blocks: Blocks) -> dict[int, Part]:
    by_field = dict(enumerate(zip(blocks.fields, blocks.field_state, strict=True)))
    return {_SHARED: (blocks.shared, blocks.shared_state), **by_field}


class NetworkMixture:
    """Each field's weights, and the others together, are the mean by rows over the models that changed them."""

    def __init__(self, start: Weights) -> None:
        self._widest = Blocks.of(start)
        self._start, self._mixed = _parts(self._widest), _parts(self._widest)
        self._votes: dict[int, int] = {}

    def add(self, network: Weights, numbers: Places | None, rows: int, stretch: float) -> None:
        """`numbers` has our number for each of its fields, or -1. Its vectors have been multiplied by `stretch`."""
        blocks = Blocks.of(network)
        self._widest = max(self._widest, blocks, key=lambda one: len(one.fields))
        for own, (weights, state) in _parts(blocks._replace(fields=blocks.fields / stretch)).items():
            if own == _SHARED:
                self._add_part(own, weights, state, rows)
            elif numbers is None or numbers[own] >= 0:
                self._add_part(own if numbers is None else int(numbers[own]), weights, state, rows)

    def _add_part(self, number: int, weights: Matrix, state: Matrix, rows: int) -> None:
        start: Any = self._start.get(number, (None, np.float32(1)))
        if np.array_equal(weights, start[0]) and np.array_equal(state, start[1]):
            return
        self._votes[number] = self._votes.get(number, 0) + max(rows, 1)
        share, ours = max(rows, 1) / self._votes[number], self._mixed.get(number, (weights, start[1]))
        if self._widest.plan.has_moments:
            state = blended(ours[1], state, share)
        else:
            state = ours[1] + np.maximum(state.astype(np.float64) - start[1], 0)
        self._mixed[number] = blended(ours[0], weights, share), state

    def result(self) -> Weights:
        blocks = self._widest.taken([-1] * (max(self._mixed) + 1))
        for number in self._mixed.keys() - {_SHARED}:
            blocks.fields[number], blocks.field_state[number] = self._mixed[number]
        shared, shared_state = self._mixed[_SHARED]
        return blocks._replace(shared=shared, shared_state=shared_state).joined()
