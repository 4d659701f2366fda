"""Finds which arriving fields tell most about which retiring ones, and how far each can be trusted.

Mapping every arriving field to every retiring one would multiply an FFM's memory and scoring time by the
number of retiring fields. So fields are put in groups, and the map is fitted within each group.
"""

import numpy as np
from numpy.typing import NDArray

from pyfmrt.data.blocks import Floats
from pyfmrt.storage.modelfile import ModelParts
from pyfmrt.switch import ridge
from pyfmrt.switch.ridge import Design
from pyfmrt.switch.sample import Sample
from pyfmrt.switch.spaces import Group, Link, Links, Numbers, Spaces

_SKETCH = 4  # numbers that stand for a row's vectors, or for its tokens
_REVERSE_WEIGHT = 0.25  # of how well the retiring field tells the arriving one, which breaks ties between nested fields
_STRENGTH_ROWS = 1024
_RIDGE_RANGE = (1e-3, 1e3)
_NOISY_MEMORY = 200  # rows that the map averages over, for a field that explains nothing


def group_targets(spaces: Spaces, old: ModelParts, sample: Sample, group: Group, origins: Numbers) -> Floats:
    """For each row, the summed weights of the group's retiring fields, laid out as the new model's."""
    k = spaces.settings.padded_k
    total = np.zeros((sample.height, spaces.settings.columns(spaces.new) * k + 1))
    for field in group.retiring:
        sums = sample.summed(old, field)
        if spaces.settings.field_aware:
            taken = np.append(np.repeat(origins[field] >= 0, k), True)
            total += taken * sums[:, np.append((origins[field, :, None] * k + np.arange(k)).ravel(), -1)]
        else:
            total += sums
    return total


def _signs(numbers: NDArray[np.uint64]) -> Floats:
    """A few pseudo-random signs for each number."""
    mixed = (numbers + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return np.where((mixed[:, None] >> np.arange(64 - _SKETCH, 64, dtype=np.uint64)) & np.uint64(1), 1.0, -1.0)


def _unit(columns: Floats) -> Floats:
    return np.asarray(columns / max(float(np.sqrt((columns**2).sum())), 1e-100))


def _sketch(sums: Floats) -> Floats:
    """Summed weights in a few columns, in which the vectors and the linear weight count alike."""
    vectors = np.einsum("ij,jk->ik", sums[:, :-1], _signs(np.arange(sums.shape[1] - 1, dtype=np.uint64)))
    return np.column_stack([_unit(vectors), _unit(sums[:, -1])])


def _squares(sketches: Floats) -> Floats:
    return np.asarray(np.einsum("ijk,ijk->ij", sketches, sketches))


def _explained(spaces: Spaces, designs: list[Design], sketches: Floats) -> Floats:
    """The share of each sketch's variance that each field explains. `sketches` is rows by sketches by columns.

    Only features that occur twice can show it. One imagined row, half explained, stands in where none does.
    """
    forms = {True: sketches, False: sketches - sketches.mean(axis=0)}  # a numeric field has no constant term
    squares = {numeric: _squares(form) for numeric, form in forms.items()}
    shares = []
    for design in designs:
        numeric = spaces.all_numeric(design.fields[:1])
        totals = design._replace(values=np.ones(len(design.rows))).transposed_times(squares[numeric])
        sums = design.transposed_times(forms[numeric].reshape(design.height, -1)).reshape(-1, *sketches.shape[1:])
        fitted = _squares(sums) / np.maximum(design.per_feature(design.values**2), 1e-100)[:, None]
        one_row = squares[numeric].mean(axis=0)
        left = (totals - fitted).sum(axis=0) + one_row / 2
        whole = (totals * (1 - 1 / design.per_feature())[:, None]).sum(axis=0) + one_row
        shares.append(1 - (left + 1e-30) / (whole + 1e-30))
    return np.asarray(np.clip(shares, 0, 1))


def _grouped(affinities: Floats, retiring: list[int], arriving: list[int]) -> list[Group]:
    """Pairs fields off, closest first. Each that is left over joins the field that it is closest to."""
    by_arriving: dict[int, Group] = {}
    by_retiring: dict[int, Group] = {}
    for place in np.argsort(-affinities, axis=None, kind="stable").tolist():
        a, r = divmod(place, len(retiring))
        if a not in by_arriving and r not in by_retiring:
            by_arriving[a] = by_retiring[r] = Group([retiring[r]], [arriving[a]])
    for a in sorted(set(range(len(arriving))) - set(by_arriving)):
        by_retiring[int(affinities[a].argmax())].arriving.append(arriving[a])
    for r in sorted(set(range(len(retiring))) - set(by_retiring)):
        by_arriving[int(affinities[:, r].argmax())].retiring.append(retiring[r])
    return list(by_arriving.values())


def _find_groups(
    spaces: Spaces, old: ModelParts, sample: Sample, designs: dict[int, Design]
) -> tuple[list[Group], dict[int, float]]:
    """The groups, and the share of each retiring field that an arriving one explains."""
    retiring, arriving = ([field for field in side if field in designs] for side in (spaces.retiring, spaces.arriving))
    if not retiring or not arriving:
        return [], {}
    if spaces.all_numeric(arriving) and not spaces.settings.field_aware:
        return [Group(retiring, arriving)], {}
    sketches = np.stack([_sketch(sample.summed(old, field)) for field in retiring], axis=1)
    tokens = np.stack([designs[field].times(_signs(designs[field].keys)) for field in arriving], axis=1)
    forward = _explained(spaces, [designs[field] for field in arriving], sketches)
    reverse = _explained(spaces, [designs[field] for field in retiring], tokens)
    groups = _grouped(forward + _REVERSE_WEIGHT * reverse.T, retiring, arriving)
    numeric = [group for group in groups if spaces.all_numeric(group.arriving)]
    if len(numeric) > 1 and not spaces.settings.field_aware:  # they are few features, so all can map to all
        joined = Group(*([field for group in numeric for field in group[side]] for side in (0, 1)))
        groups = [group for group in groups if group not in numeric] + [joined]
    return groups, dict(zip(retiring, forward.max(axis=0).tolist(), strict=True))


def _pair_variances(spaces: Spaces, old: ModelParts, sample: Sample, fields: list[int]) -> Floats:
    """How much each of these fields' pairs with each old field moves the score."""
    sample, count = sample.first(_STRENGTH_ROWS), len(spaces.old)

    def vectors(field: int) -> Floats:
        return sample.summed(old, field)[:, :-1].reshape(sample.height, count, -1)

    own = np.stack([vectors(field) for field in fields], axis=1)
    return np.column_stack(
        [(own[:, :, other] * vectors(other)[:, fields]).sum(axis=2).var(axis=0) for other in range(count)]
    )


def _arriving_links(
    spaces: Spaces, sample: Sample, designs: dict[int, Design], group: Group, number: int, targets: Floats
) -> dict[str, Link]:
    """A field that leaves a share u unexplained gets a ridge of u / (1 - u), as a random-effects model would give."""
    ridges, units, sketch = np.zeros(len(spaces.both)), np.zeros(len(spaces.both)), _sketch(targets)
    for field in group.arriving:
        explained = _explained(spaces, [designs[field]], sketch[:, None])[0, 0]
        ridges[field] = np.clip((1 - explained) / max(explained, 1e-9), *_RIDGE_RANGE)
        units[field] = designs[field].mean_squares().mean()
    design = sample.design(group.arriving)
    if np.bincount(design.rows).max() > 1:  # several features share the work, so each seems to explain little
        ridges *= ridge.best_factor(design, sketch, (ridges * units)[design.fields], (1, 0.1, 0.01))
    memories = np.maximum(ridges, _NOISY_MEMORY * ridges / (1 + ridges))
    return {
        spaces.name(field): Link(number, float(ridges[field] * units[field]), float(memories[field] * units[field]))
        for field in group.arriving
    }


def find_links(spaces: Spaces, old: ModelParts, sample: Sample, earlier: Links) -> Links:
    """Links for the fields in the sample, unless all of them have one. The others keep theirs where they can."""
    fields = [field for field in spaces.retiring + spaces.arriving if field in sample.places]
    if all(spaces.name(field) in earlier for field in fields):
        return earlier
    designs = {field: sample.design([field]) for field in fields}
    groups, explained = _find_groups(spaces, old, sample, designs)
    # A group is numbered by its first retiring field, so that a field that is absent now stays with that one.
    links = dict(earlier)
    links |= {spaces.name(field): Link(group.retiring[0]) for group in groups for field in [*group[0], *group[1]]}
    rivals = [field for group in groups if len(group.retiring) > 1 for field in group.retiring]
    if rivals and spaces.settings.field_aware:
        for field, variances in zip(rivals, _pair_variances(spaces, old, sample, rivals), strict=True):
            name = spaces.name(field)
            links[name] = links[name]._replace(strengths=tuple((variances * explained[field]).tolist()))
    origins = spaces.origins(links)
    for group in groups:
        targets = group_targets(spaces, old, sample, group, origins)
        links |= _arriving_links(spaces, sample, designs, group, group.retiring[0], targets)
    return links
