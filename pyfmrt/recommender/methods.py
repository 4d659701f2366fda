"""The two ways of learning, and the FM that each starts from."""

from dataclasses import dataclass

from pyfmrt import limits
from pyfmrt.errors import InputError, short_repr
from pyfmrt.optimizers import SGD, AdaGrad, Optimizer
from pyfmrt.recommender.fields import ID_FIELDS
from pyfmrt.settings import Rules, Settings
from pyfmrt.storage.modelfile import ModelParts
from pyfmrt.util import checks

MAX_NEGATIVES = 1000
_IFM_BIAS_L2 = 2.0


@dataclass(frozen=True)
class Method:
    optimizer: Optimizer
    negatives: int
    deviation: float  # of a new feature's vector


METHODS = {
    "pairwise": Method(AdaGrad(0.2, 0.07, l2=0, factor_l2=0.15), negatives=8, deviation=0.03),
    # The paper's settings for MovieLens. Its loss is twice ours, so its rate of 0.004 is doubled.
    "ifm": Method(SGD(0.008, 0.008, l2=8, factor_l2=16, adaptive_l2=True), negatives=0, deviation=0.1),
}


def checked_negatives(method: str, negatives: object) -> int:
    if negatives is None:
        return METHODS[method].negatives
    if method == "ifm":
        raise InputError('negatives is for the method "pairwise": "ifm" learns from positive events alone')
    return checks.whole_number("negatives", negatives, 1, MAX_NEGATIVES)


def settings_for(method: str, k: int, optimizer: Optimizer | None, seed: int) -> Settings:
    if optimizer is not None and type(optimizer) not in (AdaGrad, SGD):
        raise InputError(
            f"a recommender takes only the steps of AdaGrad and SGD, and none is private: not {short_repr(optimizer)}"
        )
    settings = Settings(
        kind="fm",
        k=checks.whole_number("k", k, 1, limits.MAX_K),
        rules=Rules("identity"),
        optimizer=METHODS[method].optimizer if optimizer is None else optimizer,
        seed=seed,
        on_unknown_field="ignore",
    )
    if settings.adaptive_l2 and method != "ifm":
        raise InputError('adaptive_l2 is for the method "ifm": its step is that of one row, and not of a contrast')
    return settings


def new_model(settings: Settings) -> ModelParts:
    table = settings.new_table()
    table.totals = {"pair_scale": 1.0}
    if settings.adaptive_l2:
        table.totals = {"penalties": {**table.totals["penalties"], "bias": _IFM_BIAS_L2}}
    return ModelParts(settings, settings.new_schema(ID_FIELDS), table, {})
