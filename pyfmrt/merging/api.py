"""`merge`."""

import contextlib
from collections.abc import Iterable

import numpy as np

from pyfmrt.errors import InputError, short_repr
from pyfmrt.merging.eligibility import check_mixable
from pyfmrt.merging.features import Features, Places, find
from pyfmrt.merging.fields import joined_schema
from pyfmrt.merging.mixture import Mixture
from pyfmrt.merging.sightings import joined_sightings
from pyfmrt.model import Model, from_parts
from pyfmrt.scorer import describe, model_snapshot
from pyfmrt.storage.header import plain_metadata
from pyfmrt.storage.modelfile import ModelParts
from pyfmrt.storage.snapshot import ModelSnapshot
from pyfmrt.table import layout

_SHARED_ROWS = 8


def _check_alike(named: dict[str, Model]) -> None:
    for name, model in named.items():
        check_mixable(model, name, "merge")
    first = describe(named["models[0]"]).settings
    for name, model in named.items():
        for option, value in vars(describe(model).settings).items():
            if value != getattr(first, option):
                both = f"{getattr(first, option)} in models[0] and {value} in {name}"
                raise InputError(f"merge needs one start, but {option} is {both}")


def _check_networks(snapshots: list[ModelSnapshot], base: ModelSnapshot | None) -> None:
    """Units can be averaged only if they began as the same ones. A field's starting weights follow its number."""
    if base is None and len(snapshots) > 1:
        raise InputError(
            "merge needs the base that DeepFMs went on from, even an empty one: "
            "networks from different starts have no units in common to average"
        )
    numbers: dict[str, int] = {}
    for snapshot in snapshots:
        for name, number in snapshot.schema.numbers.items():
            if number >= len(base.schema if base else ()) and numbers.setdefault(name, number) != number:
                raise InputError(
                    f"the DeepFMs met the field {short_repr(name)} in different places, "
                    "so its weights had different starts: declare it in the base"
                )


def _check_start(snapshots: list[ModelSnapshot], base: ModelSnapshot | None) -> None:
    """A feature that a model has not changed since its start shows what that start was."""
    first = Features.of(base or snapshots[0])
    for number, snapshot in list(enumerate(snapshots))[base is None :]:
        features = Features.of(snapshot)
        ours, theirs = features.among(first.keys), first.among(features.keys)
        same = ours.weights["linear"] == theirs.weights["linear"]
        for name in ("uses", "stamp"):
            same &= ours.state[name] == theirs.state[name]
        if base is None:
            # Models that began empty may have begun with the same rows, or be copies of each other.
            if (same & (ours.state["stamp"] > _SHARED_ROWS)).any() and not same.all():
                raise InputError(f"models[0] and models[{number}] went on from one trained model: give it as base")
        elif snapshot.totals["rows"] < base.totals["rows"]:
            raise InputError(f"models[{number}] did not start from this base, which has learned more rows than it")
        elif (~same & (ours.state["stamp"] <= base.totals["rows"])).any():
            raise InputError(
                f"models[{number}] did not start from this base, whose weights differ from its earlier ones"
            )


def _renumbered(features: Features, numbers: Places) -> Features:
    """With the joined schema's field numbers, and without the features of removed fields."""
    lookup = np.full(layout.NO_FIELD + 1, layout.NO_FIELD)
    lookup[: len(numbers)] = numbers
    fields = lookup[features.fields]
    return features._replace(fields=fields.astype(np.uint16)).where(fields >= 0)


def _merged(snapshots: list[ModelSnapshot], base: ModelSnapshot | None) -> ModelParts:
    settings, origin = snapshots[0].settings, base or snapshots[0]
    if settings.network:
        _check_networks(snapshots, base)
    _check_start(snapshots, base)
    start_schema = settings.new_schema([]) if base is None else base.schema
    schema, (start_numbers, *numbers) = joined_schema(start_schema, [start_schema, *(one.schema for one in snapshots)])
    start = Features.blank(np.empty(0, np.uint64), settings, 1)
    if base is not None:
        start = _renumbered(Features.of(base), start_numbers)
    keys = np.unique(np.concatenate([start.keys, *(snapshot.keys for snapshot in snapshots)]))
    mixture, erased = Mixture(start, keys, settings, settings.columns(schema)), np.zeros(len(start.keys), bool)
    forgotten = erased.copy()
    for snapshot, targets in zip(snapshots, numbers, strict=True):
        changes = _renumbered(Features.of(snapshot).changed_since(start), targets)
        mixture.add(changes, targets)
        lacking = ~find(start.keys, snapshot.keys)[1]
        erased |= lacking
        forgotten |= lacking & (snapshot.totals["evictions"] == start.totals["evictions"])
    table = mixture.result(start.keys[erased], start.keys[forgotten]).table(settings)
    if table.sightings is not None:
        counters = [snapshot.sightings for snapshot in snapshots if snapshot.sightings is not None]
        table.sightings[:] = joined_sightings(None if base is None else base.sightings, counters)
    return ModelParts(settings, schema, table, plain_metadata(origin.metadata))


def merge(models: Iterable[Model], base: Model | None = None) -> Model:
    """Returns a model that joins `models`, which were trained apart with the same settings.

    `base` is the model that they all started from. FMs and FFMs that began empty need none.
    """
    if not isinstance(models, Iterable) or isinstance(models, str | bytes) or not (models := list(models)):
        raise InputError(f"merge takes a list of one or more models, not {short_repr(models)}")
    named = {f"models[{number}]": model for number, model in enumerate(models)}
    _check_alike(named if base is None else {**named, "base": base})
    with contextlib.ExitStack() as stack:
        snapshots = [stack.enter_context(model_snapshot(model)) for model in models]
        return from_parts(_merged(snapshots, None if base is None else stack.enter_context(model_snapshot(base))))
