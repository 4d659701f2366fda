"""Finishing: one plain model in place of the weighted pair.

The sum of two factorization machines needs twice the k, so the weights are averaged instead. That is
exact for linear terms, and close for vectors that began alike. The vectors for the arriving fields
did not, so several ways to join those are tried on the latest rows. A DeepFM's networks began alike too,
but for the arriving fields' weights, which are joined as their vectors are.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pyfmrt.storage.modelfile import ModelParts
from pyfmrt.switch import distillation, networks, tables
from pyfmrt.switch.sample import Sample, stored
from pyfmrt.switch.tables import Fields, Keys

_NEGLIGIBLE = 1e-3  # a weight that moves a logit by about as much


class _Pair(NamedTuple):
    major: ModelParts
    minor: ModelParts
    weights: tuple[float, float]
    arriving: Sequence[int]

    def features(self) -> tuple[Keys, Fields]:
        listed = tables.features(self.major), tables.features(self.minor)
        keys, firsts = np.unique(np.concatenate([keys for keys, _ in listed]), return_index=True)
        fields = np.concatenate([fields for _, fields in listed])[firsts]
        most = self.major.settings.max_features
        if most is None or len(keys) <= most:
            return keys, fields
        kept = tables.most_used(np.maximum(tables.uses(self.major, keys), tables.uses(self.minor, keys)), most)
        return keys[kept], fields[kept]

    def joined(self, keys: Keys, fields: Fields, factors: tuple[float, float]) -> ModelParts:
        """`factors` take the place of the weights for the vectors that an arriving field has or meets."""
        model = tables.emptied(self.major, self.major.schema)
        totals = self.major.table.totals, self.minor.table.totals
        model.table.totals = {"bias": self.weights[0] * totals[0]["bias"] + self.weights[1] * totals[1]["bias"]}
        scales = [side["pair_scale"] for side in totals]
        rescales = 1.0, (scales[1] / scales[0]) ** 0.5 if all(scales) else 1.0
        columns = np.arange(model.settings.columns(model.schema))
        meets_arriving = np.isin(columns, self.arriving) & model.settings.field_aware
        if model.settings.network:
            arrives = np.isin(np.arange(len(model.schema)), self.arriving)
            by_field = [
                np.where(arrives, *side) / rescale
                for *side, rescale in zip(factors, self.weights, rescales, strict=True)
            ]
            networks.join(model, (self.major, self.minor), self.weights, by_field)
        for piece in tables.pieces(model, len(keys)):
            sides = stored(self.major, keys[piece]), stored(self.minor, keys[piece])
            differs = np.isin(fields[piece], self.arriving)[:, None, None] | meets_arriving[:, None]
            linear, vectors = np.zeros(1), np.zeros(1)
            for side, weight, factor, rescale in zip(sides, self.weights, factors, rescales, strict=True):
                linear = linear + weight * side.weights["linear"]
                vectors = vectors + np.where(differs, factor, weight) * rescale * side.weights["vectors"]
            weights, state, held = sides[0]
            weights["linear"], weights["vectors"] = tables.bounded(linear), tables.bounded(vectors)
            state[~held] = sides[1].state[~held]
            tables.add_rows(model, keys[piece], fields[piece], weights, state)
        return model


def merged(old: ModelParts, new: ModelParts, old_weight: float, arriving: Sequence[int], sample: Sample) -> ModelParts:
    """A model that scores as the pair does. `sample` holds the latest rows."""
    weights = max(old_weight, 1 - old_weight), min(old_weight, 1 - old_weight)
    pair = _Pair(old, new, weights, arriving) if old_weight >= 0.5 else _Pair(new, old, weights, arriving)
    if weights[1] < _NEGLIGIBLE:
        return pair.major
    keys, fields = pair.features()
    if not old.settings.k or not sample.height:
        return pair.joined(keys, fields, weights)
    scores = old_weight * sample.raw_scores(old) + (1 - old_weight) * sample.raw_scores(new)
    used, (major, minor) = np.isin(keys, sample.entries["key"]), np.sqrt(weights).tolist()
    factors = min(
        [weights, (major, 0.0), (0.0, minor), (major, minor)],
        key=lambda tried: float((sample.raw_scores(pair.joined(keys[used], fields[used], tried)) - scores).var()),
    )
    model = pair.joined(keys, fields, factors)
    distillation.distill(model, sample, scores, list(model.schema.numbers.values()))
    return model
