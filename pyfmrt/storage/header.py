"""All of a model but its features, as plain data: the header of a model file."""

from collections.abc import Set
from typing import Any, NamedTuple

import numpy as np

from pyfmrt import limits
from pyfmrt.errors import InputError, short_repr
from pyfmrt.ledger import Ledger
from pyfmrt.optimizers import MAX_SETTING, Private
from pyfmrt.rows.kinds import Kind, name_of, stored_bins
from pyfmrt.schema import Binned, Field, Schema, named_field
from pyfmrt.settings import KINDS, Settings
from pyfmrt.table import layout
from pyfmrt.table.layout import FLOAT32_MAX
from pyfmrt.table.network import Weights
from pyfmrt.util import checks

CAPABILITIES = frozenset({*KINDS, *layout.STORAGE_TYPES, "buckets"})
SWITCH = "switch"  # the capability that marks the file of a SpaceSwitch
RECOMMENDER = "recommender"  # and that of a Recommender
MAX_PENDING_FIELDS = 4096


def plain_metadata(metadata: object) -> dict[str, Any]:
    """A copy of the user's metadata in the types that a file can hold."""
    if not isinstance(metadata, dict):
        raise InputError(f"metadata must be a dict, not {short_repr(metadata)}")
    return dict(_plain(metadata, 0))


def _plain(value: object, depth: int) -> Any:
    if depth > limits.MAX_NESTING:
        raise InputError(f"metadata is nested more than {limits.MAX_NESTING} deep, or contains itself")
    if isinstance(value, np.generic | np.ndarray):
        return _plain(value.tolist(), depth + 1)
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {_plain(key, depth): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, str) and str.encode(value, errors="replace").decode() == value:
        return str.encode(value).decode()
    if (
        value is None
        or isinstance(value, bool | float | bytes)
        or (isinstance(value, int) and -(2**63) <= value < 2**64)
    ):
        return value
    raise InputError(
        f"metadata cannot hold {short_repr(value)}: use text, numbers, bytes, lists, and dicts with text keys"
    )


def field_to_map(field: Field) -> dict[str, Any]:
    edges = {"edges": list(field.kind.edges)} if isinstance(field.kind, Binned) else {}
    return {"name": field.name, "kind": name_of(field.kind), **edges}


def field_from_map(stored: dict[str, Any]) -> Field:
    kind = stored["kind"]
    if isinstance(kind, str):
        kind = stored_bins(kind, stored["edges"]) if kind.startswith(("edges", "bins")) else Kind(kind)
    if stored["name"] is None:
        return Field(None, checks.choice("a removed field's kind", kind, ("id", "categorical")))
    return named_field(stored["name"], kind)


def _requires(stored: object, capability: str) -> bool:
    return isinstance(stored, dict) and isinstance(stored.get("requires"), list) and capability in stored["requires"]


def holds_switch(stored: object) -> bool:
    """Whether a file's header is that of a SpaceSwitch."""
    return _requires(stored, SWITCH)


def holds_recommender(stored: object) -> bool:
    return _requires(stored, RECOMMENDER)


def check_requirements(requires: Any, known: Set[str]) -> None:
    if unknown := set(requires) - known:
        raise InputError(f"it needs {short_repr(sorted(map(str, unknown)))}, which this pyfmrt lacks: upgrade")


def _totals_to_map(totals: dict[str, Any], settings: Settings, has_state: bool) -> dict[str, Any]:
    """A table has room for the penalties of any model. A file holds those that its model uses."""
    stored = dict(totals)
    penalties = stored.pop("penalties", {})
    if settings.adaptive_l2:
        stored["penalties"] = {name: penalties[name] for name in ("previous_bias", "bias", "linear")}
        stored["penalties"]["factors"] = penalties["factors"][: settings.k]
    if "network" in stored:
        stored["network"] = stored["network"].to_map(has_state)
    if "ledger" in stored:
        stored["ledger"] = stored["ledger"]._asdict()
    if not has_state:
        stored.pop("bias_moments", None)
        stored.pop("running", None)
        stored.pop("pending_fields", None)
    return stored


def _penalties_from_map(stored: Any, k: int) -> dict[str, Any]:
    if not isinstance(stored["factors"], list) or len(stored["factors"]) != k:
        raise InputError(f"its penalties must have one strength for each of its {k} factors")
    bias, linear, *factors = (
        checks.number("an L2 strength", strength, 0, MAX_SETTING)
        for strength in (stored["bias"], stored["linear"], *stored["factors"])
    )
    previous_bias = checks.number("previous_bias", stored["previous_bias"], -FLOAT32_MAX, FLOAT32_MAX)
    return {"previous_bias": previous_bias, "bias": bias, "linear": linear, "factors": factors}


def _running_from_map(stored: Any) -> dict[str, Any]:
    bounds = {"information": (1, 1e15), "carried_error": (-1e100, 1e100), "dispersion": (1, 1e15), "variance": (0, 1e4)}
    running: dict[str, Any] = {name: checks.number(name, stored[name], *bounds[name]) for name in bounds}
    running["labels"] = {
        name: checks.number(f"the labels' {name}", stored["labels"][name], 0, 1e32)
        for name in ("mean_square", "reference", "count")
    }
    return {**running, "bias_drift": checks.number("bias_drift", stored["bias_drift"], -FLOAT32_MAX, FLOAT32_MAX)}


def _totals_from_map(stored: Any, settings: Settings, schema: Schema, has_state: bool) -> dict[str, Any]:
    totals: dict[str, Any] = {
        "bias": checks.number("bias", stored["bias"], -FLOAT32_MAX, FLOAT32_MAX),
        "bias_sum": checks.number("bias_sum", stored["bias_sum"], 1e-30, FLOAT32_MAX),
        "pair_scale": checks.number("pair_scale", stored["pair_scale"], 0, 1e30),
        "rows": checks.whole_number("rows", stored["rows"], 0, 2**62),
        "evictions": checks.whole_number("evictions", stored["evictions"], 0, 2**62),
    }
    if settings.adaptive_l2:
        totals["penalties"] = _penalties_from_map(stored["penalties"], settings.k)
    if has_state:
        totals["running"] = _running_from_map(stored["running"])
    if pending := stored.get("pending_fields"):
        keys = pending[-MAX_PENDING_FIELDS:]
        totals["pending_fields"] = tuple(checks.whole_number("a pending field", key, 0, 2**32 - 1) for key in keys)
    if has_state and settings.update_rule.has_moments:
        mean, square = stored["bias_moments"]
        totals["bias_moments"] = [
            checks.number("the bias's mean gradient", mean, -FLOAT32_MAX, FLOAT32_MAX),
            checks.number("the bias's mean square", square, 0, FLOAT32_MAX),
        ]
    if settings.network_plan is not None:
        totals["network"] = Weights.from_map(stored["network"], settings.network_plan, len(schema))
    if isinstance(settings.optimizer, Private):
        totals["ledger"] = Ledger.from_map(stored["ledger"], settings.optimizer)
    return totals


class Header(NamedTuple):
    settings: Settings
    schema: Schema
    totals: dict[str, Any]
    dtype: str
    has_state: bool
    features: int
    metadata: dict[str, Any]

    def to_map(self) -> dict[str, Any]:
        return {
            "requires": [self.settings.kind, self.dtype, *["buckets"] * bool(self.settings.buckets)],
            "settings": self.settings.to_map(),
            "fields": [field_to_map(field) for field in self.schema.fields],
            "totals": _totals_to_map(self.totals, self.settings, self.has_state),
            "dtype": self.dtype,
            "has_state": self.has_state,
            "features": self.features,
            "metadata": self.metadata,
        }

    @classmethod
    def from_map(cls, stored: Any) -> "Header":
        """Raises InputError whatever is wrong with it."""
        if holds_switch(stored):
            raise InputError("it holds a SpaceSwitch, and a plain model is needed: finish or abandon the switch first")
        if holds_recommender(stored):
            raise InputError("it holds a Recommender, and a click model is needed: open it with pyfmrt.load")
        if isinstance(stored, dict) and "delta_version" in stored:
            raise InputError("it is a delta of a feed: open the feed with a Replica, or load one of its snapshots")
        try:
            check_requirements(stored["requires"], CAPABILITIES)
            settings = Settings.from_map(stored["settings"])
            schema = settings.new_schema(map(field_from_map, stored["fields"]))
            has_state = checks.flag("has_state", stored["has_state"])
            dtype = checks.choice("dtype", stored["dtype"], layout.STORAGE_TYPES)
            if has_state and dtype != settings.dtype:
                raise InputError(f"a {dtype} model cannot have optimiser state, as it learns in {settings.dtype}")
            return cls(
                settings,
                schema,
                _totals_from_map(stored["totals"], settings, schema, has_state),
                dtype,
                has_state,
                checks.whole_number("features", stored["features"], 0, settings.max_features or limits.MAX_IDS),
                plain_metadata(stored["metadata"]),
            )
        except InputError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"its header is not a model's ({type(error).__name__}: {short_repr(str(error))})"
            ) from None
