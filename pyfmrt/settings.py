"""What is fixed about a model for its whole life, and its form in a file."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from pyfmrt import checks, limits
from pyfmrt._table import Table
from pyfmrt.errors import InputError, shown
from pyfmrt.layout import WeightState
from pyfmrt.optimizers import OPTIMIZERS, SGD, AdaGrad, Optimizer, name_of
from pyfmrt.schema import Field, Schema

LINKS = ("logistic", "probit", "identity")  # in the order of the enum in _forward.pxd
POLICIES = ("warn", "ignore", "add", "error")
_INIT_DEVIATION = 0.2


def _keep(instance: object, **checked: object) -> None:
    for name, value in checked.items():
        object.__setattr__(instance, name, value)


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

    def __post_init__(self) -> None:
        _keep(
            self,
            link=checks.choice("link", self.link, LINKS),
            normalize_linear=checks.flag("normalize", self.normalize_linear),
            pair_norm_power=checks.whole_number("pair_norm_power", self.pair_norm_power, 0, 2),
            linear_terms=checks.flag("linear_terms", self.linear_terms),
            keep_strays=checks.flag("keep_strays", self.keep_strays),
        )
        if self.clip is not None:
            if self.link != "identity" or not isinstance(self.clip, tuple | list) or len(self.clip) != 2:
                raise InputError(f"clip is for regression, and is a low and a high value, not {shown(self.clip)}")
            low = checks.number("the low end of clip", self.clip[0], -limits.MAX_MAGNITUDE, limits.MAX_MAGNITUDE)
            _keep(self, clip=(low, checks.number("the high end of clip", self.clip[1], low, limits.MAX_MAGNITUDE)))


@dataclass(frozen=True)
class Settings:
    kind: str
    k: int
    rules: Rules
    optimizer: Optimizer
    seed: int = 0
    on_unknown_field: str = "warn"
    negative_rate: float = 1.0
    max_features: int | None = None
    min_count: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.optimizer, tuple(OPTIMIZERS.values())):
            raise InputError(f"optimizer must be an AdaGrad(...) or an SGD(...), not {shown(self.optimizer)}")
        _keep(
            self,
            kind=checks.choice("kind", self.kind, ("fm", "ffm")),
            k=checks.whole_number("k", self.k, 0, limits.MAX_K),
            seed=checks.whole_number("seed", self.seed, 0, 2**64 - 1),
            on_unknown_field=checks.choice("on_unknown_field", self.on_unknown_field, POLICIES),
            negative_rate=checks.number("negative_rate", self.negative_rate, 1e-12, 1),
            min_count=checks.whole_number("min_count", self.min_count, 1, limits.MAX_MIN_COUNT),
        )
        if self.max_features is not None:
            _keep(self, max_features=checks.whole_number("max_features", self.max_features, 1, limits.MAX_IDS))
        if self.negative_rate != 1 and self.rules.link != "logistic":
            raise InputError("negative_rate is for binary models with the logistic link")
        if self.adaptive_l2 and self.kind != "fm":
            raise InputError(
                "adaptive_l2 is for an FM: it tunes one strength for each factor of a feature's one vector"
            )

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
    def weight_state(self) -> WeightState:
        """What the optimiser keeps for each weight of the vectors; false if nothing."""
        if isinstance(self.optimizer, AdaGrad) and self.optimizer.per_weight:
            return WeightState.SUM
        return WeightState.PREVIOUS if self.adaptive_l2 else WeightState.NONE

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
        most = (
            min(limits.MAX_FFM_FIELDS, limits.MAX_ROW_FLOATS // self.padded_k)
            if self.field_aware
            else limits.MAX_FIELDS
        )
        return Schema(fields, most, self.field_aware, grows=self.on_unknown_field == "add")

    def new_table(self) -> Table:
        table = Table(self.padded_k, bool(self.weight_state))
        table.limit(self.max_features, self.min_count, self.sighting_count)
        if self.adaptive_l2:
            linear, factors = self.optimizer.l2, [self.optimizer.factor_l2] * self.k
            table.totals = {"penalties": {"previous_bias": 0, "bias": 0, "linear": linear, "factors": factors}}
        return table

    def rules_struct(self) -> dict[str, Any]:
        low, high = self.rules.clip or (-math.inf, math.inf)
        return {
            **asdict(self.rules),
            "link": LINKS.index(self.rules.link),
            "offset": self.offset,
            "low": low,
            "high": high,
        }

    def training_struct(self) -> dict[str, Any]:
        # The vectors start as long as they would with k = 4, so that k does not change the pair terms' noise much.
        reach = _INIT_DEVIATION * math.sqrt(3) * (4 / max(self.k, 4)) ** 0.25
        modes = {"adaptive": isinstance(self.optimizer, AdaGrad), "adaptive_l2": self.adaptive_l2}
        return {**asdict(self.optimizer), **modes, "init_reach": reach, "k": self.k, "seed": self.seed}

    def to_map(self) -> dict[str, Any]:
        optimizer = {"name": name_of(self.optimizer), **asdict(self.optimizer)}
        if not self.adaptive_l2:  # so that a reader which lacks the option opens every file that does not use it
            optimizer.pop("adaptive_l2", None)
        return {**asdict(self), "optimizer": optimizer}

    @classmethod
    def from_map(cls, stored: dict[str, Any]) -> "Settings":
        options = dict(stored["optimizer"])
        optimizer = OPTIMIZERS[checks.choice("the optimizer", options.pop("name"), OPTIMIZERS)](**options)
        return cls(**{**stored, "rules": Rules(**stored["rules"]), "optimizer": optimizer})
