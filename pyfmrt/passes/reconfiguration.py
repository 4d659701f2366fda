"""New hyperparameters for a model that has learned.

They come with a new engine, so a call that is under way sees all of the old ones or all of the new.
"""

import dataclasses
import enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyfmrt import limits
from pyfmrt.engine._engine import Engine
from pyfmrt.errors import InputError
from pyfmrt.optimizers import Optimizer, Private
from pyfmrt.settings import Settings
from pyfmrt.storage.modelfile import ModelParts
from pyfmrt.storage.snapshot import ModelSnapshot
from pyfmrt.table import layout
from pyfmrt.table._table import Table

CHANGEABLE = ("optimizer", "negative_rate", "max_features", "min_count")
_PRIVACY_TERMS = ("epsilon", "delta", "online_share", "batch_size", "public")


class Keep(enum.Enum):
    """The default of an argument for which None is a value."""

    KEEP = "KEEP"

    def __repr__(self) -> str:
        return "<unchanged>"


KEEP = Keep.KEEP


def changed_settings(old: Settings, changes: dict[str, Any]) -> Settings:
    """Raises InputError unless a model with the old settings can take these."""
    changes = {name: value for name, value in changes.items() if value is not KEEP}
    before, after = old.optimizer, changes.get("optimizer", old.optimizer)
    if isinstance(after, Optimizer) and isinstance(after, Private) != old.private:
        raise InputError(
            "reconfigure cannot turn privacy off, which would void the guarantee: give a DPAdam or a DPSGD"
            if old.private
            else "reconfigure cannot turn privacy on, as nothing can protect the rows learned: make a new model"
        )
    for name in _PRIVACY_TERMS if old.private and isinstance(after, Private) else ():
        if getattr(before, name) != getattr(after, name):
            raise InputError(
                "what a private model's privacy is accounted by is fixed for its life: "
                f"its {name} is {getattr(before, name)}, not {getattr(after, name)}"
            )
    return dataclasses.replace(old, **changes)


def _keeps_penalties(old: Settings, new: Settings) -> bool:
    """Adaptive L2 starts again from strengths that are given anew."""
    before, after = ((each.adaptive_l2, each.optimizer.l2, each.optimizer.factor_l2) for each in (old, new))
    return before == after or not (old.adaptive_l2 or new.adaptive_l2)


def _fits(table: Table, old: Settings, new: Settings) -> bool:
    """Whether the table can stay. With another `negative_rate` it cannot: calls under way need its bias as it is."""
    before, after = ((each.update_rule, each.negative_rate, each.min_count, each.sighting_count) for each in (old, new))
    return before == after and _keeps_penalties(old, new) and table.count <= (new.max_features or limits.MAX_IDS)


def _survivors(snapshot: ModelSnapshot, most: int | None) -> NDArray[np.bool_]:
    """As eviction chooses: ids used more than once, by their uses over their age. Among equals, the larger weights."""
    kept = np.ones(len(snapshot.keys), bool)
    if most is None or len(kept) <= most:
        return kept
    uses, ages, sizes = np.empty((3, len(kept)))
    for piece in snapshot.pieces():
        state, weights = snapshot.state(piece), snapshot.weights(piece)
        uses[piece], ages[piece] = state["uses"], snapshot.totals["rows"] - state["stamp"].astype(float)
        sizes[piece] = np.abs(weights["linear"]) + np.abs(weights["vectors"]).sum(axis=(1, 2), dtype=float)
    kept[np.lexsort((sizes, uses / np.maximum(ages + 1, 1), uses > 1))[:-most]] = False
    return kept


def _converted(state: layout.Records, snapshot: ModelSnapshot, new: Settings) -> layout.Records:
    """The state under the new update rule. What the old rule did not keep starts as a new feature's does."""
    converted = layout.new_state(len(state), snapshot.columns, new.padded_k, new.update_rule)
    had, has = set(state.dtype.names or ()), set(converted.dtype.names or ())
    for name in had & has:
        converted[name] = state[name]
    if "vector_sums" in has - had and "factor_sum" in had:
        converted["vector_sums"] = state["factor_sum"][:, None, None]
    if "vector_sums" in had - has and "factor_sum" in has and new.k:
        converted["factor_sum"] = state["vector_sums"][:, :, : new.k].mean(axis=(1, 2), dtype=float)
    return converted


def _totals(snapshot: ModelSnapshot, new: Settings) -> dict[str, Any]:
    old, totals = snapshot.settings, dict(snapshot.totals)
    if not _keeps_penalties(old, new):
        totals.pop("penalties", None)
    if old.update_rule.has_moments != new.update_rule.has_moments:
        totals.pop("bias_moments", None)
        if "network" in totals:
            totals["network"] = totals["network"]._replace(plan=new.network_plan, state=b"")
    if totals["rows"] or totals["bias"] or (len(snapshot.keys) and not old.private):  # else it is as a new model
        totals["bias"] = totals["bias"] + old.offset - new.offset  # the sampling has changed, and not the true rate
    return totals


def _copied(engine: Engine, new: Settings) -> Table:
    table = new.new_table()
    with ModelSnapshot(ModelParts(engine.settings, engine.schema, engine.table, {})) as snapshot:
        kept, totals = _survivors(snapshot, new.max_features), _totals(snapshot, new)
        for piece in snapshot.pieces():
            rows = snapshot.weights(piece, snapshot.dtype), _converted(snapshot.state(piece), snapshot, new)
            weights, state = (layout.as_bytes(records)[kept[piece]] for records in rows)
            keys, fields = snapshot.keys[piece][kept[piece]], snapshot.fields[piece][kept[piece]]
            table.adopt(keys, fields, snapshot.columns, weights, state)
        if (
            table.sightings is not None
            and snapshot.sightings is not None
            and len(snapshot.sightings) == new.sighting_count
        ):
            table.sightings[:] = snapshot.sightings
    table.totals = {**totals, "evictions": totals["evictions"] + int((~kept).sum())}
    return table


def reconfigured(engine: Engine, changes: dict[str, Any]) -> Engine:
    """The engine that is to take this one's place. Nothing may learn meanwhile."""
    engine.check_writable()
    old, new = engine.settings, changed_settings(engine.settings, changes)
    if new == old:
        return engine
    table = engine.table if _fits(engine.table, old, new) else _copied(engine, new)
    successor = Engine(new, engine.schema, table)
    successor.take_counts_from(engine)
    successor.batcher = engine.batcher
    if engine.batcher is not None:
        engine.batcher.reconfigure(new)
    if table is engine.table and new.max_features != old.max_features:
        table.limit(new.max_features or limits.MAX_IDS, 1, 0)
    return successor
