"""A DeepFM's network taken apart by field, for those who renumber fields or mix networks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pyfmrt.table.network import Matrix, Plan, Weights


class Blocks(NamedTuple):
    """Padding included. The state is Adam's means and then its squares, or else AdaGrad's sums."""

    plan: Plan
    shared: Matrix  # the weights that belong to no field
    shared_state: Matrix
    fields: Matrix  # each field's matrix into the first layer
    field_state: Matrix  # a row for each field

    @classmethod
    def of(cls, weights: Weights) -> "Blocks":
        """A copy, with a fresh state if it has none."""
        plan, count = weights.plan, weights.fields
        numbers, state = (np.frombuffer(data, np.float32).copy() for data in (weights.numbers, weights.state))
        state = state if len(state) else np.full(plan.state_size(count), not plan.has_moments, np.float32)
        shared_state, field_state = np.split(state.reshape(1 + plan.has_moments, -1), [_shared_state(plan)], axis=1)
        by_field = field_state.reshape(len(field_state), count, _field_state(plan)).swapaxes(0, 1)
        fields = numbers[plan.size(0) :].reshape(count, plan.padded_k, plan.widths[0])
        return cls(plan, numbers[: plan.size(0)], shared_state, fields, by_field)

    def taken(self, sources: Sequence[int]) -> "Blocks":
        """Field i gets the block of `sources[i]`, or a blank one if there is none, as for -1."""
        if not len(self.fields):  # its other layers have no starting weights yet, and get them with the first field
            return self
        places = [source if 0 <= source < len(self.fields) else -1 for source in sources]
        fields = np.concatenate([self.fields, np.zeros_like(self.fields[:1])])
        state = np.concatenate([self.field_state, np.full_like(self.field_state[:1], not self.plan.has_moments)])
        return self._replace(fields=fields[places], field_state=state[places])

    def joined(self) -> Weights:
        by_plane = self.field_state.swapaxes(0, 1).reshape(len(self.shared_state), -1)
        numbers, state = np.append(self.shared, self.fields), np.hstack([self.shared_state, by_plane])
        return Weights(self.plan, len(self.fields), *(part.astype(np.float32).tobytes() for part in (numbers, state)))


def _shared_state(plan: Plan) -> int:
    return plan.state_size(0) // (1 + plan.has_moments)


def _field_state(plan: Plan) -> int:
    return plan.state_size(1) // (1 + plan.has_moments) - _shared_state(plan)
