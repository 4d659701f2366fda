"""Cut-over: the old model on recovered features, written out as a plain model of the new fields.

A model is linear in each field's summed weights, and the map is linear in the arriving features. So
each arriving feature can be given the weights that the map sends it to, and no map is needed to score.
"""

from typing import NamedTuple

import numpy as np

from pyfmrt.data.blocks import Floats
from pyfmrt.image import Parts
from pyfmrt.optimizers import AdaGrad
from pyfmrt.switch import imitation, ridge, tables
from pyfmrt.switch.linking import group_targets
from pyfmrt.switch.sample import Sample, flattened, stored
from pyfmrt.switch.spaces import Group, Links, Numbers, Spaces, renumbering
from pyfmrt.switch.tables import Fields, Keys

MOST_DENSE_NUMBERS = 1 << 16  # each is touched twice for every row that is learned


class Recovery(NamedTuple):
    """What cut-over works from. `sample` is the window, and `running` the running map."""

    spaces: Spaces
    links: Links
    old: Parts
    new: Parts
    running: Parts
    sample: Sample
    overlap_rows: int  # that the new model has learned

    def model(self) -> Parts:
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
        most = spaces.settings.max_features
        if most is not None and len(carried_keys) + len(keys) > most:
            arriving_uses = np.where(kept, tables.uses(self.new, keys) * self._history(), -1)
            room = tables.most_used(np.concatenate([tables.uses(self.old, carried_keys), arriving_uses]), most)
            has_room, kept = room[: len(carried_keys)], kept & room[len(carried_keys) :]
            carried_keys, carried_fields = carried_keys[has_room], carried_fields[has_room]
        tables.carry_over(self.old, carried_keys, carried_fields, recovered, origins)
        keys, fields, firsts, scales = keys[kept], fields[kept], firsts[kept], self._squared_scales(groups)
        for piece in tables.pieces(recovered, len(keys)):
            numbers, is_fitted = flattened(stored(self.running, keys[piece]).weights), firsts[piece] < len(fitted)
            numbers[is_fitted] = fitted[firsts[piece][is_fitted]]
            self._add_arriving(recovered, groups, scales, keys[piece], fields[piece], numbers)
        scores = self.sample.renumbered(renumbering(spaces.both, spaces.old)).raw_scores(self.old)
        arriving = spaces.new_numbers[spaces.arriving].tolist()
        imitation.imitate(recovered, self.sample.renumbered(spaces.new_numbers), scores, arriving)
        return recovered

    def _fit(self, groups: list[Group], origins: Numbers) -> tuple[Keys, Fields, Floats]:
        """The map's rows for the features in the window, fitted to the old weights as they are now."""
        spaces = self.spaces
        ridges = np.ones(len(spaces.both))
        keys, fields = [np.empty(0, np.uint64)], [np.empty(0, np.int32)]
        rows = [flattened(stored(self.running, keys[0]).weights)]
        for group in groups:
            design = self.sample.design(group.arriving)
            targets = group_targets(spaces, self.old, self.sample, group, origins)
            if spaces.all_numeric(group.arriving) and len(design.keys) <= ridge.MOST_DENSE_FEATURES:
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
        return float(max(self.old.table.totals["rows"] / max(self.overlap_rows, 1), 1))

    def _squared_scales(self, groups: list[Group]) -> Floats:
        """How much larger each new field's values are than those it stands for: AdaGrad's steps must make up for it."""
        scales = np.ones(len(self.spaces.new))
        if not isinstance(self.spaces.settings.optimizer, AdaGrad):
            return scales
        entries = self.sample.entries
        squares = np.bincount(entries["field"], entries["value"].astype(float) ** 2, len(self.spaces.both))
        for group in groups:
            if self.spaces.all_numeric(group.arriving) and all(squares[side].sum() for side in group):
                ratio = squares[group.arriving].sum() / squares[group.retiring].sum()
                scales[self.spaces.new_numbers[group.arriving]] = np.clip(ratio, 1, 1e15)
        return scales

    def _add_arriving(
        self, recovered: Parts, groups: list[Group], scales: Floats, keys: Keys, fields: Fields, rows: Floats
    ) -> None:
        weights, state, admitted = stored(self.new, keys)
        kept = admitted | rows.any(axis=1)
        weights["vectors"] = tables.bounded(rows[:, :-1]).reshape(weights["vectors"].shape)
        weights["linear"] = tables.bounded(rows[:, -1])
        for group in groups if self.spaces.settings.field_aware else ():
            members = self.spaces.new_numbers[group.arriving]
            for member in members:  # fields that stand for the same one make no pair
                weights["vectors"][np.ix_(fields == member, members[members != member])] = 0
        # The weights sum up the old model's whole life, so they get the small steps of one that has lived it.
        # A feature that was seen once may be very rare, and counts no more than that.
        seen = np.maximum(state["uses"], 1)
        longer = 1 + (self._history() - 1) * (seen - 1) / seen
        for name, shape in (("linear_sum", (-1,)), ("factor_sum", (-1,)), ("vector_sums", (-1, 1, 1))):
            scale = scales[fields].reshape(shape)
            state[name] = np.clip(scale * (scale + (state[name] - 1) * longer.reshape(shape)), 1, 1e30)
        state["uses"] = np.minimum(seen * longer, 2**62)
        places = np.flatnonzero(kept)
        tables.add_rows(recovered, keys[kept], fields[kept], weights.take(places), state.take(places))

    def dense_map(self) -> Floats | None:
        """The numbers of a DenseMap, if both spaces are numeric and small."""
        spaces = self.spaces
        if not (
            spaces.all_numeric(spaces.retiring + spaces.arriving)
            and len(spaces.retiring) * len(spaces.arriving) <= MOST_DENSE_NUMBERS
            and len(spaces.arriving) <= ridge.MOST_DENSE_FEATURES
            and spaces.settings.rules.linear_terms
        ):
            return None
        retiring, arriving = self.sample.design(spaces.retiring), self.sample.design(spaces.arriving)
        if not len(retiring.keys) or not len(arriving.keys):
            return None
        numbers = np.zeros((len(spaces.arriving) + 2, len(retiring.keys)))
        matrix = ridge.least_norm(arriving, retiring.times(np.eye(len(retiring.keys))))
        weights, state, _ = stored(self.old, retiring.keys)
        numbers[arriving.fields - len(spaces.old)] = tables.bounded(matrix)
        numbers[-2], numbers[-1] = weights["linear"], state["linear_sum"]
        return numbers
