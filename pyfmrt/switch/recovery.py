"""Cut-over: the old model on recovered features, written out as a plain model of the new fields.

A model is linear in each field's summed weights, and the map is linear in the arriving features. So
each arriving feature can be given the weights that the map sends it to, and no map is needed to score.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyfmrt.data.blocks import Floats
from pyfmrt.optimizers import SGD, AdaGrad
from pyfmrt.settings import Settings
from pyfmrt.storage.modelfile import ModelParts
from pyfmrt.switch import distillation, networks, ridge, tables
from pyfmrt.switch.linking import group_targets
from pyfmrt.switch.sample import Sample, flattened, stored
from pyfmrt.switch.spaces import Group, Links, Numbers, Spaces, renumbering
from pyfmrt.switch.tables import Fields, Keys
from pyfmrt.table import layout
from pyfmrt.table.layout import Records

MAX_DENSE_NUMBERS = 1 << 16  # each is touched twice for every row that is learned


def takes_dense_map(settings: Settings) -> bool:
    """A DenseMap has the steps of AdaGrad and SGD alone, and needs each field's weight to be its own."""
    return isinstance(settings.optimizer, AdaGrad | SGD) and not settings.buckets and settings.dtype == "float32"


def _blend(model: ModelParts, keys: Keys, arriving: Records, shares: Floats) -> None:
    """A bucket serves arriving ids and others at once, so it gets the mean of their weights, by use."""
    weights = stored(model, keys).weights
    for name, share in (("linear", shares), ("vectors", shares[:, None, None])):
        weights[name] = (1 - share) * weights[name] + share * arriving[name]
    tables.overwrite(model, keys, weights)


class Recovery(NamedTuple):
    """What cut-over works from. `sample` is the window, and `running` the running map. The models are `plain`."""

    spaces: Spaces
    links: Links
    old: ModelParts
    new: ModelParts
    running: ModelParts
    sample: Sample
    overlap_rows: int  # that the new model has learned

    def model(self) -> ModelParts:
        spaces = self.spaces
        recovered, origins = tables.emptied(self.old, spaces.new), spaces.origins(self.links)
        groups = spaces.groups(self.links)
        carried_keys, carried_fields = tables.carried_features(self.old, spaces.new)
        fitted_keys, fitted_fields, fitted = self._fit(groups, origins)
        running_keys, running_fields = tables.features(self.running)
        keys, firsts = np.unique(np.concatenate([fitted_keys, running_keys]), return_index=True)
        fields = np.concatenate([fitted_fields, running_fields])[firsts]
        # Raw ids are shared by all fields, so an arriving one may be a carried feature already.
        kept = ~np.isin(keys, carried_keys, assume_unique=True)
        shared = ~kept & bool(spaces.settings.buckets)
        most = spaces.settings.max_features
        if most is not None and len(carried_keys) + len(keys) > most:
            counter = self.running if spaces.settings.private else self.new
            arriving_uses = np.where(kept, tables.uses(counter, keys) * self._history(), -1)
            room = tables.most_used(np.concatenate([tables.uses(self.old, carried_keys), arriving_uses]), most)
            has_room, kept = room[: len(carried_keys)], kept & room[len(carried_keys) :]
            carried_keys, carried_fields = carried_keys[has_room], carried_fields[has_room]
        tables.carry_over(self.old, carried_keys, carried_fields, recovered, origins)
        shares = self._arriving_shares(keys)
        for piece in tables.pieces(recovered, len(keys)):
            numbers, is_fitted = flattened(stored(self.running, keys[piece]).weights), firsts[piece] < len(fitted)
            numbers[is_fitted] = fitted[firsts[piece][is_fitted]]
            weights = self._as_weights(groups, keys[piece], fields[piece], numbers)
            own, mixed = np.flatnonzero(kept[piece]), np.flatnonzero(shared[piece])
            self._add_arriving(recovered, keys[piece][own], fields[piece][own], weights.take(own))
            _blend(recovered, keys[piece][mixed], weights.take(mixed), shares[piece][mixed])
        if spaces.settings.network:
            networks.recover(spaces, groups, self.old, recovered, self.sample)
        scores = self.sample.renumbered(renumbering(spaces.both, spaces.old)).raw_scores(self.old)
        arriving = spaces.new_numbers[spaces.arriving].tolist()
        distillation.distill(recovered, self.sample.renumbered(spaces.new_numbers), scores, arriving)
        return recovered

    def dense_map(self) -> Floats | None:
        """The numbers of a DenseMap, if both spaces are numeric and small."""
        spaces = self.spaces
        if not (
            spaces.all_numeric(spaces.retiring + spaces.arriving)
            and len(spaces.retiring) * len(spaces.arriving) <= MAX_DENSE_NUMBERS
            and len(spaces.arriving) <= ridge.MAX_DENSE_FEATURES
            and spaces.settings.rules.linear_terms
            and takes_dense_map(spaces.settings)
        ):
            return None
        retiring, arriving = self.sample.design(spaces.retiring), self.sample.design(spaces.arriving)
        if not len(retiring.keys) or not len(arriving.keys):
            return None
        numbers = np.zeros((len(spaces.arriving) + 2, len(retiring.keys)))
        weights, state, _ = stored(self.old, retiring.keys)
        sizes = np.sqrt(np.where(state["value_count"] > 0, state["value_square"], 1), dtype=float)
        matrix = ridge.least_norm(arriving, retiring.times(np.diag(1 / sizes)))
        numbers[arriving.fields - len(spaces.old)] = tables.bounded(matrix)
        numbers[-2], numbers[-1] = weights["linear"] * sizes, state["linear_sum"]
        return numbers

    def _fit(self, groups: list[Group], origins: Numbers) -> tuple[Keys, Fields, Floats]:
        """The map's rows for the features in the window, fitted to the old weights as they are now."""
        spaces = self.spaces
        ridges = np.ones(len(spaces.both))
        keys, fields = [np.empty(0, np.uint64)], [np.empty(0, np.int32)]
        rows = [flattened(stored(self.running, keys[0]).weights)]
        for group in groups:
            design = self.sample.design(group.arriving)
            targets = group_targets(spaces, self.old, self.sample, group, origins)
            if spaces.all_numeric(group.arriving) and len(design.keys) <= ridge.MAX_DENSE_FEATURES:
                rows.append(ridge.least_norm(design, targets))
            else:
                weights, state, held = stored(self.running, design.keys)
                ridges[group.arriving] = [self.links[spaces.name(field)].ridge for field in group.arriving]
                start, precisions = flattened(weights), np.where(held, state["linear_sum"], ridges[design.fields])
                rows.append(start + ridge.solve(design, targets - design.times(start), precisions))
            keys.append(design.keys)
            fields.append(spaces.new_numbers[design.fields])
        return np.concatenate(keys), np.concatenate(fields).astype(np.uint16), np.concatenate(rows)

    def _history(self) -> float:
        """How many times longer than the overlap the old model has been learning."""
        return float(max(self.old.table.rows / max(self.overlap_rows, 1), 1))

    def _arriving_shares(self, keys: Keys) -> Floats:
        """Of each bucket's uses in the window, retiring fields aside. The keys rise."""
        entries, spaces = self.sample.entries, self.spaces

        def uses(of: NDArray[np.bool_]) -> Floats:
            listed = np.sort(entries["key"][of])
            return (np.searchsorted(listed, keys, "right") - np.searchsorted(listed, keys)).astype(float)

        arriving = np.maximum(uses(np.isin(entries["field"], spaces.arriving)), 0.5)  # it may have left the window
        return np.asarray(arriving / (arriving + uses(~np.isin(entries["field"], spaces.arriving + spaces.retiring))))

    def _as_weights(self, groups: list[Group], keys: Keys, fields: Fields, rows: Floats) -> Records:
        weights = stored(self.running, keys).weights
        weights["vectors"] = tables.bounded(rows[:, :-1]).reshape(weights["vectors"].shape)
        weights["linear"] = tables.bounded(rows[:, -1])
        for group in groups if self.spaces.settings.field_aware else ():
            members = self.spaces.new_numbers[group.arriving]
            for member in members:  # fields that stand for the same one make no pair
                weights["vectors"][np.ix_(fields == member, members[members != member])] = 0
        return weights

    def _add_arriving(self, recovered: ModelParts, keys: Keys, fields: Fields, weights: Records) -> None:
        settings, (_, state, admitted) = self.spaces.settings, stored(self.new, keys)
        kept = admitted | flattened(weights).any(axis=1)
        # The weights sum up the old model's whole life, so they get the small steps of one that has lived it.
        # A feature that was seen once may be very rare, and counts no more than that.
        seen = np.maximum(state["uses"], 1)
        longer = 1 + (self._history() - 1) * (seen - 1) / seen
        rule = settings.update_rule
        for name in () if rule.has_moments else (*rule.per_weight, *dict(rule.per_feature)):
            shape = (-1, 1, 1) if name in rule.per_weight else (-1,)
            state[name] = np.clip(1 + (state[name] - 1) * longer.reshape(shape), 1, 1e30)
        state["uses"] = np.minimum(seen * longer, 2**62)
        state["value_reference"] = 0  # fitted weights must not follow the first values' scale
        state["stamp"][~admitted] = self.old.table.rows
        places = np.flatnonzero(kept)
        fields = np.full_like(fields, layout.NO_FIELD) if settings.buckets else fields
        tables.add_rows(recovered, keys[kept], fields[kept], weights.take(places), state.take(places))
