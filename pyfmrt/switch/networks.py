"""A DeepFM's network through a switch.

Its first layer is linear in each field's summed vectors, and those sums are what the map recovers. So an arriving field
takes over the first-layer weights of the field that it stands for, and the later layers stay as they are.
"""

from collections.abc import Sequence

import numpy as np

from pyfmrt.data.blocks import Floats
from pyfmrt.storage.modelfile import ModelParts
from pyfmrt.switch import ridge, tables
from pyfmrt.switch.sample import Sample
from pyfmrt.switch.spaces import Group, Spaces
from pyfmrt.table.network_blocks import Blocks

_RIDGE = 1e-3  # of an input's mean sum of squares


def _inputs(sample: Sample, model: ModelParts, field: int) -> Floats:
    return sample.summed(model, field)[:, : model.settings.k]


def _projected(sample: Sample, model: ModelParts, blocks: Blocks, fields: Sequence[int]) -> Floats:
    """What these fields add to the first layer, in each row."""
    total = np.zeros((sample.height, blocks.fields.shape[2]))
    for field in fields:
        total += np.einsum("ij,jk->ik", _inputs(sample, model, field), blocks.fields[field, : model.settings.k])
    return total


def _fit(sample: Sample, model: ModelParts, blocks: Blocks, fields: list[int], targets: Floats) -> None:
    """Brings `_projected` closer to the targets by ridge regression, on as many fields at a time as is cheap."""
    k = model.settings.k
    step = max(ridge.MAX_DENSE_FEATURES // (4 * k), 1)
    missing = targets - _projected(sample, model, blocks, fields)
    for some in (fields[first : first + step] for first in range(0, len(fields), step)):
        inputs = np.hstack([_inputs(sample, model, field) for field in some])
        gram = np.einsum("ij,ik->jk", inputs, inputs)
        gram += (_RIDGE * gram.trace() / len(gram) + 1e-30) * np.eye(len(gram))
        changes = np.linalg.solve(gram, np.einsum("ij,ik->jk", inputs, missing))
        missing -= np.einsum("ij,jk->ik", inputs, changes)
        changed = blocks.fields[some, :k].astype(float) + changes.reshape(len(some), k, -1)
        blocks.fields[some, :k] = tables.bounded(changed)


def recover(spaces: Spaces, groups: list[Group], old: ModelParts, recovered: ModelParts, sample: Sample) -> None:
    """Gives `recovered` its network, once it has its features. The sample is numbered as `spaces.both`."""
    before = Blocks.of(old.table.totals["network"]).taken(range(len(spaces.old)))
    if not len(before.fields):
        return
    sources = tables.sources(spaces.old, spaces.new)
    for group in groups:
        sources[spaces.new_numbers[group.arriving]] = group.retiring[0]
    after, renumbered = before.taken(sources.tolist()), sample.renumbered(spaces.new_numbers)
    for group in groups:
        if len(group.retiring) > 1:  # their vectors are summed, where each had weights of its own
            arriving = spaces.new_numbers[group.arriving].tolist()
            after.fields[arriving] = before.fields[group.retiring].mean(axis=0, dtype=float)
            _fit(renumbered, recovered, after, arriving, _projected(sample, old, before, group.retiring))
    recovered.table.totals = {"network": after.joined()}


def join(model: ModelParts, sides: Sequence[ModelParts], weights: Sequence[float], by_field: Sequence[Floats]) -> None:
    """Gives `model` a weighted sum of two networks. `by_field` has each side's weight for each field's own block."""
    first, second = (Blocks.of(side.table.totals["network"]).taken(range(len(model.schema))) for side in sides)
    if len(first.fields) and len(second.fields):
        shared = weights[0] * first.shared + weights[1] * second.shared
        fields = by_field[0][:, None, None] * first.fields + by_field[1][:, None, None] * second.fields
        model.table.totals = {"network": first._replace(shared=shared, fields=tables.bounded(fields)).joined()}
