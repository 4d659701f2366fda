"""A model's structure and hyperparameters, and their form in a file."""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from pyfmrt import limits
from pyfmrt.errors import InputError, short_repr
from pyfmrt.ledger import Ledger
from pyfmrt.optimizers import OPTIMIZERS, SGD, Optimizer, Private, UpdateRule, name_of, rule_of
from pyfmrt.schema import Field, Schema
from pyfmrt.table._table import Table
from pyfmrt.table.layout import LEARNING_DTYPES, STORAGE_TYPES
from pyfmrt.table.network import Architecture, Plan
from pyfmrt.util import checks
from pyfmrt.util.caching import cached_property

KINDS = ("fm", "ffm", "deepfm")
LINKS = ("logistic", "probit", "identity")  # in the order of the enum in _forward.pxd
POLICIES = ("warn", "ignore", "add", "error")
_INIT_DEVIATION = 0.2
_STORED_ORDER = (
    *("kind", "k", "rules", "optimizer", "seed", "on_unknown_field", "negative_rate"),
    *("max_features", "min_count", "buckets", "network", "dtype"),
)
_Part = TypeVar("_Part")


@dataclass(frozen=True)
class Rules:
    """How the sums become a score. Models from other tools differ from ours in these numbers alone.

    With n the sum of the squared values, raw = bias + linear / n^(1/2 or 0) + pair_scale * pairs / n^pair_norm_power.
    """

    link: str = "logistic"
    normalize_linear: bool = False
    pair_norm_power: int = 0
    linear_terms: bool = True  # whether the bias and the linear weights are learned
    keep_strays: bool = False  # whether a known id under an unknown field number keeps the terms that need no field
    clip: tuple[float, float] | None = None  # of a regression value
    compress_values: bool = False  # whether a value above 1 in size counts as 1 + ln(size) / 4, with its sign

    def __post_init__(self) -> None:
        checks.keep(
            self,
            link=checks.choice("link", self.link, LINKS),
            normalize_linear=checks.flag("normalize", self.normalize_linear),
            pair_norm_power=checks.whole_number("pair_norm_power", self.pair_norm_power, 0, 2),
            linear_terms=checks.flag("linear_terms", self.linear_terms),
            keep_strays=checks.flag("keep_strays", self.keep_strays),
            compress_values=checks.flag("compress_values", self.compress_values),
        )
        if self.clip is not None:
            if self.link != "identity" or not isinstance(self.clip, tuple | list) or len(self.clip) != 2:
                raise InputError(f"clip is for regression, and is a low and a high value, not {short_repr(self.clip)}")
            low = checks.number("the low end of clip", self.clip[0], -limits.MAX_MAGNITUDE, limits.MAX_MAGNITUDE)
            checks.keep(
                self, clip=(low, checks.number("the high end of clip", self.clip[1], low, limits.MAX_MAGNITUDE))
            )


def _learning_dtype(dtype: Any) -> str:
    if isinstance(dtype, str) and dtype in STORAGE_TYPES and dtype not in LEARNING_DTYPES:
        raise InputError(f'{dtype} is too coarse to learn in: learn in "float32" or "int16", then freeze("{dtype}")')
    return checks.choice("dtype", dtype, LEARNING_DTYPES)


@dataclass(frozen=True, kw_only=True)
class Structure:
    """What the weights mean. It is fixed for a model's life."""

    kind: str
    k: int
    rules: Rules
    seed: int = 0
    buckets: int | None = None
    network: Architecture | None = None
    dtype: str = "float32"  # of the vectors while they learn

    def _check_structure(self) -> None:
        checks.keep(
            self,
            kind=checks.choice("kind", self.kind, KINDS),
            k=checks.whole_number("k", self.k, int(self.kind == "deepfm"), limits.MAX_K),
            seed=checks.whole_number("seed", self.seed, 0, 2**64 - 1),
            dtype=_learning_dtype(self.dtype),
        )
        if self.dtype == "int16" and (self.kind != "ffm" or self.k == 0):
            raise InputError(
                'dtype="int16" is for an FFM with k above 0: other models keep at most one short vector for a feature, '
                "so it would save them little time or memory"
            )
        if self.buckets is not None:
            checks.keep(self, buckets=checks.whole_number("buckets", self.buckets, 1, limits.MAX_IDS))
        if (self.kind == "deepfm") != isinstance(self.network, Architecture):
            raise InputError("a DeepFM has hidden layers, and no other kind of model has")
        if self.network is not None and self.rules.keep_strays:
            raise InputError("a DeepFM needs each id's field")


@dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    """How a model learns. Other values could take their place, and what was learned would keep its meaning."""

    optimizer: Optimizer
    on_unknown_field: str = "warn"
    negative_rate: float = 1.0
    max_features: int | None = None
    min_count: int = 1

    def _check_hyperparameters(self) -> None:
        if not isinstance(self.optimizer, tuple(OPTIMIZERS.values())):
            *others, last = (kind.__name__ for kind in OPTIMIZERS.values())
            raise InputError(
                f"optimizer must be an {', '.join(others)} or {last}(...), not {short_repr(self.optimizer)}"
            )
        checks.keep(
            self,
            on_unknown_field=checks.choice("on_unknown_field", self.on_unknown_field, POLICIES),
            negative_rate=checks.number("negative_rate", self.negative_rate, 1e-12, 1),
            min_count=checks.whole_number("min_count", self.min_count, 1, limits.MAX_MIN_COUNT),
        )
        if self.max_features is not None:
            checks.keep(self, max_features=checks.whole_number("max_features", self.max_features, 1, limits.MAX_IDS))


@dataclass(frozen=True, kw_only=True)
class Settings(Structure, Hyperparameters):
    """Both parts, checked against each other, and what follows from them."""

    def __post_init__(self) -> None:
        self._check_hyperparameters()
        self._check_structure()
        if self.network_plan is not None and self.network_plan.max_fields < 1:
            raise InputError(f"a network can have {limits.MAX_NETWORK_WEIGHTS:,} weights: make hidden or k smaller")
        self._check_privacy()
        if self.negative_rate != 1 and self.rules.link != "logistic":
            raise InputError("negative_rate is for binary models with the logistic link")
        if self.adaptive_l2 and self.kind != "fm":
            raise InputError(
                "adaptive_l2 is for an FM: it tunes one strength for each factor of a feature's one vector"
            )

    def _check_privacy(self) -> None:
        if not self.private:
            return
        if self.dtype != "float32":
            raise InputError("a private model learns in float32: its noised steps on every weight have no int16 form")
        if self.on_unknown_field == "add":
            raise InputError("a private model's fields must be declared: adding them as they come would show its rows")
        if self.rules.keep_strays or not self.rules.linear_terms:
            raise InputError("a private model cannot have the scoring rules of an imported one")
        if self.fixed_ids and (self.max_features is not None or self.min_count > 1):
            raise InputError(
                "max_features and min_count go by how often ids occur, which is private: use buckets, "
                'or declare that public with the optimiser\'s public=["ids"]'
            )

    @property
    def private(self) -> bool:
        return isinstance(self.optimizer, Private)

    @property
    def fixed_ids(self) -> bool:
        """Whether learning must leave the set of features as it is."""
        return isinstance(self.optimizer, Private) and "ids" not in self.optimizer.public

    @cached_property
    def network_plan(self) -> Plan | None:
        has_moments = self.update_rule.has_moments
        return None if self.network is None else Plan(self.network, self.k, self.padded_k, self.seed, has_moments)

    @property
    def binary(self) -> bool:
        return self.rules.link != "identity"

    @property
    def task(self) -> str:
        return "binary" if self.binary else "regression"

    @property
    def field_aware(self) -> bool:
        return self.kind == "ffm" and self.k > 0

    @property
    def padded_k(self) -> int:
        return -(-self.k // 4) * 4

    @property
    def adaptive_l2(self) -> bool:
        return isinstance(self.optimizer, SGD) and self.optimizer.adaptive_l2

    @property
    def update_rule(self) -> UpdateRule:
        return rule_of(self.optimizer)

    @property
    def sighting_count(self) -> int:
        """How many ids can be on their way to `min_count` at once."""
        return 0 if self.min_count == 1 else 1 << 22 if (self.max_features or 0) > 1 << 20 else 1 << 20

    @property
    def offset(self) -> float:
        """What undoes the down-sampling of negatives, in log odds."""
        return math.log(self.negative_rate)

    def columns(self, schema: Schema) -> int:
        """How many vectors each feature has."""
        return max(len(schema), 1) if self.field_aware else 1

    def new_schema(self, fields: Iterable[Field]) -> Schema:
        most = limits.MAX_FIELDS if self.network_plan is None else self.network_plan.max_fields
        if self.field_aware:
            most = min(limits.MAX_WEIGHTED_FIELDS, limits.MAX_ROW_FLOATS // self.padded_k)
        grows, has_network = self.on_unknown_field == "add", self.network is not None
        return Schema(fields, most, self.field_aware, grows, has_network, self.private, self.rules.compress_values)

    def new_table(self) -> Table:
        table = Table(self.padded_k, STORAGE_TYPES[self.dtype].number, self.update_rule)
        table.limit(self.max_features, self.min_count, self.sighting_count)
        if self.adaptive_l2:
            linear, factors = self.optimizer.l2, [self.optimizer.factor_l2] * self.k
            table.totals = {"penalties": {"previous_bias": 0, "bias": 0, "linear": linear, "factors": factors}}
        if self.network_plan is not None:
            table.totals = {"network": self.network_plan.blank()}
        if self.private:
            table.ledger = Ledger()
        return table

    def rules_struct(self) -> dict[str, Any]:
        low, high = self.rules.clip or (-math.inf, math.inf)
        return {
            **asdict(self.rules),
            "link": LINKS.index(self.rules.link),
            "offset": self.offset,
            "low": low,
            "high": high,
            "buckets": self.buckets or 0,
        }

    def params_struct(self) -> dict[str, Any]:
        # The vectors start as long as they would with k = 4, so that k does not change the pair terms' noise much.
        reach = _INIT_DEVIATION * math.sqrt(3) * (4 / max(self.k, 4)) ** 0.25
        return {
            **asdict(self.optimizer),
            "adaptive_l2": self.adaptive_l2,
            "init_reach": reach,
            "textbook": False,
            "is_private": self.private,
            "k": self.k,
            "seed": self.seed,
        }

    def to_map(self) -> dict[str, Any]:
        values = {**asdict(self), "optimizer": {"name": name_of(self.optimizer), **asdict(self.optimizer)}}
        return {name: values[name] for name in _STORED_ORDER}

    @classmethod
    def from_map(cls, stored: dict[str, Any]) -> "Settings":
        options = dict(stored["optimizer"])
        optimizer = _whole(OPTIMIZERS[checks.choice("the optimizer", options.pop("name"), OPTIMIZERS)], options)
        network = None if stored["network"] is None else _whole(Architecture, stored["network"])
        rules = _whole(Rules, stored["rules"])
        return _whole(cls, {**stored, "rules": rules, "optimizer": optimizer, "network": network})


def _whole(kind: type[_Part], stored: dict[str, Any]) -> _Part:
    """No default of today's may stand in for a stored value: storage/migration.py supplies those that held then."""
    return kind(**{**{part.name: stored[part.name] for part in dataclasses.fields(kind)}, **stored})  # type: ignore[arg-type]
