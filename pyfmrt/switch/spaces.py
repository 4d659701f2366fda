"""The fields on the two sides of a switch, and how those of one side stand for those of the other."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyfmrt import limits
from pyfmrt.rows.kinds import is_id
from pyfmrt.schema import Field, Schema
from pyfmrt.settings import Settings
from pyfmrt.table import layout

Numbers = NDArray[np.int32]


class Link(NamedTuple):
    """One retiring or arriving field. The arriving fields of a group are mapped to the sum of its retiring ones."""

    group: int
    ridge: float = 1.0  # the precision that each of an arriving field's features starts with
    memory: float = 1.0  # the most precision that it can gather, so that the map follows the old model
    strengths: tuple[float, ...] = ()  # of a retiring field's pairs with each old field, where an FFM must choose


Links = Mapping[str, Link]


def successor(settings: Settings, old: Schema, retiring: Sequence[str], arriving: Iterable[Field]) -> Schema:
    """The fields after the switch. Those that are gone leave no gap, unless their numbers are counted on."""
    by_number = settings.network is not None and bool(settings.network.unpaired)
    fields = [
        Field(None, "id" if is_id(kind) else "categorical") if name in retiring else Field(name, kind)
        for name, kind in old.fields
        if by_number or is_id(kind) or (name is not None and name not in retiring)
    ]
    return settings.new_schema([*fields, *arriving])


class Reading(Schema):
    """What rows are encoded with: the fields of the serving models, and then optional ones that they lack."""

    def __init__(self, settings: Settings, served: Schema, unscored: Sequence[Field]) -> None:
        fields, compresses = [*served.fields, *unscored], settings.rules.compress_values
        super().__init__(
            fields, limits.MAX_FIELDS, settings.field_aware, served.grows, False, served.private, compresses
        )
        self.optional = frozenset(str(name) for name, _ in unscored)


def renumbering(source: Schema, target: Schema) -> Numbers:
    """Each source field's number in the target, or -1. Any field number can index it."""
    numbers = np.full(layout.NO_FIELD + 1, -1, np.int32)
    numbers[list(source.numbers.values())] = [target.numbers.get(name, -1) for name in source.numbers]
    numbers[layout.NO_FIELD] = layout.NO_FIELD
    return numbers


class Group(NamedTuple):
    """Fields, by their numbers in `Spaces.both`."""

    retiring: list[int]
    arriving: list[int]


class Spaces:
    """The schemas of an overlap. `both` is the old schema with the arriving fields at its end."""

    def __init__(
        self, settings: Settings, old: Schema, new: Schema, retiring: Sequence[str], arriving: Sequence[Field]
    ) -> None:
        self.settings, self.old, self.new = settings, old, new
        self.both = Reading(settings, old, arriving)
        self.retiring = [old.numbers[name] for name in retiring]
        self.arriving = list(range(len(old), len(self.both)))
        self.new_numbers = renumbering(self.both, new)

    def name(self, field: int) -> str:
        return str(self.both.fields[field].name)

    def all_numeric(self, fields: Iterable[int]) -> bool:
        return all(self.both.fields[field].kind == "numeric" for field in fields)

    def groups(self, links: Links) -> list[Group]:
        groups: dict[int, Group] = {}
        for field in self.retiring + self.arriving:
            if (link := links.get(self.name(field))) is not None:
                group = groups.setdefault(link.group, Group([], []))
                (group.retiring if field < len(self.old) else group.arriving).append(field)
        return [group for group in groups.values() if group.retiring and group.arriving]

    def origins(self, links: Links) -> Numbers:
        """For each old field of an FFM, the old column that each new column is taken from, or -1.

        Two fields meet in only k numbers, so a group of several retiring fields passes on its strongest
        pair with each other field. The last row is for features that have no field.
        """
        if not self.settings.field_aware:
            return np.zeros((1, len(self.new)), np.int32)
        origins = np.full((len(self.old) + 1, len(self.new)), -1, np.int32)
        carried = [field for field in self.old.numbers.values() if field not in self.retiring]
        origins[np.ix_(np.array([*carried, len(self.old)]), self.new_numbers[carried])] = np.array(carried, np.int32)
        groups = self.groups(links)
        strengths = np.zeros((len(self.old), len(self.old)))
        for field in itertools.chain.from_iterable(group.retiring for group in groups):
            known = links[self.name(field)].strengths
            strengths[field, : len(known)] = known
        strengths = np.maximum(strengths, strengths.T)
        others = [Group([field], [field]) for field in carried]
        for group in groups:
            others.append(group)
            origins[-1, self.new_numbers[group.arriving]] = max(
                group.retiring, key=lambda field: strengths[field].sum()
            )
            for other in others:
                if other is group:  # the pairs among the tokens of one field
                    first = second = max(group.retiring, key=lambda field: strengths[field, field])
                else:
                    first, second = max(itertools.product(group.retiring, other.retiring), key=strengths.__getitem__)
                origins[first, self.new_numbers[other.arriving]] = second
                origins[second, self.new_numbers[group.arriving]] = first
        return origins
