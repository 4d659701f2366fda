"""Each optimiser's settings, stored name and state. The arithmetic is in kernels/update_rules.pxi."""

from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import ClassVar, NamedTuple

from pyfmrt import limits
from pyfmrt.errors import InputError, short_repr
from pyfmrt.util import checks

MAX_SETTING = 1000.0  # with gradients clipped, no weight can then leave float32's range
PUBLIC_INPUTS = ("ids", "overlap", "valid")


class UpdateRule(NamedTuple):
    """All that the rest of the package knows of an optimiser.

    The names of its state are those of model files. Their endings say what each may hold: `_sum` or `_sums` is above 0,
    and `_square` or `_squares` is not below it.
    """

    number: int  # in kernels/update_rules.pxi
    per_weight: tuple[str, ...] = ()  # an array for each, laid out as a feature's vectors are
    per_feature: tuple[tuple[str, str], ...] = (("factor_sum", "<f4"), ("linear_sum", "<f4"))  # 8 bytes
    has_moments: bool = False  # whether the state is running means, which start at 0, and not sums, which start at 1


_SGD, _ADAGRAD = UpdateRule(0), UpdateRule(1)
_ADAM = UpdateRule(2, ("vector_means", "vector_squares"), (("linear_mean", "<f4"), ("linear_square", "<f4")), True)
_ADAPTIVE_L2 = UpdateRule(0, ("previous_vectors",), (("previous_row", "<u4"), ("previous_linear", "<f4")))


@dataclass(frozen=True)
class Optimizer:
    _stored_name: ClassVar[str]
    _rule: ClassVar[UpdateRule]

    learning_rate: float
    factor_rate: float
    l2: float
    factor_l2: float
    network_rate: float = field(kw_only=True)

    def __post_init__(self) -> None:
        names = [setting.name for setting in fields(Optimizer)]
        checks.keep(self, **{name: checks.number(name, getattr(self, name), 0, MAX_SETTING) for name in names})


@dataclass(frozen=True)
class AdaGrad(Optimizer):
    """The default optimiser, whose steps shrink for each feature as its gradients add up.

    `learning_rate` and `l2` are for the linear weights, `factor_rate` and `factor_l2` for the vectors, and
    `network_rate` for a DeepFM's layers. A feature's vectors share one sum of squared gradients. With `per_weight`,
    each weight has its own, as in libffm and xLearn, which doubles the memory.
    """

    _stored_name, _rule = "adagrad", _ADAGRAD

    learning_rate: float = 0.035
    factor_rate: float = 0.7
    l2: float = 0.0
    factor_l2: float = 3e-5
    network_rate: float = field(default=0.05, kw_only=True)
    per_weight: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.keep(self, per_weight=checks.flag("per_weight", self.per_weight))


@dataclass(frozen=True)
class SGD(Optimizer):
    """Steps of a fixed rate, with AdaGrad's settings. Its scores never settle, especially where clicks are rare.

    With `adaptive_l2`, an FM tunes its L2 on each row, starting from `l2` and `factor_l2`. This doubles the memory.
    """

    _stored_name, _rule = "sgd", _SGD

    learning_rate: float = 0.01
    factor_rate: float = 0.2
    l2: float = 0.0
    factor_l2: float = 2e-5
    network_rate: float = field(default=0.005, kw_only=True)
    adaptive_l2: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.keep(self, adaptive_l2=checks.flag("adaptive_l2", self.adaptive_l2))


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam on the weights that a row uses, with AdaGrad's settings. Its moments triple the memory."""

    _stored_name, _rule = "adam", _ADAM

    learning_rate: float = 0.001
    factor_rate: float = 0.002
    l2: float = 0.0
    factor_l2: float = 0.0
    network_rate: float = field(default=0.0001, kw_only=True)


@dataclass(frozen=True)
class Private(Optimizer):
    """What DPAdam and DPSGD have in common."""

    epsilon: float
    delta: float
    _: KW_ONLY
    learning_rate: float
    factor_rate: float
    l2: float
    factor_l2: float
    clip: float | None = None
    sampling_rate: float = 0.05
    batch_size: int = 2048
    online_share: float = 0.0
    shrinkage: float = 0.15
    public: Collection[str] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.public, str) or not isinstance(self.public, Collection):
            raise InputError(f'public must be a list of inputs, such as ["valid"], not {short_repr(self.public)}')
        share = checks.number("online_share", self.online_share, 0, 0.99)
        checks.keep(
            self,
            epsilon=checks.number("epsilon", self.epsilon, 0.01, 1e6),
            delta=checks.number("delta", self.delta, 1e-12, 0.1),
            clip=None if self.clip is None else checks.number("clip", self.clip, 1e-6, 1e6),
            shrinkage=checks.number("shrinkage", self.shrinkage, 0, MAX_SETTING),
            sampling_rate=checks.number("sampling_rate", self.sampling_rate, 1e-6, 1),
            batch_size=checks.whole_number("batch_size", self.batch_size, 1, limits.MAX_BATCH_SIZE),
            online_share=share and checks.number("online_share, unless it is 0,", share, 0.01, 0.99),
            public=tuple(sorted({checks.choice("a public input", name, PUBLIC_INPUTS) for name in self.public})),
        )


@dataclass(frozen=True)
class DPAdam(Private):
    """Adam under (`epsilon`, `delta`) differential privacy for each row. docs/background/privacy.md has the guarantee.

    - `clip` is the longest gradient of a row. The default is 0.8 times the root of (fields + 1).
    - `sampling_rate` is each row's chance to be in a step of `fit`. With very many rows, lower it to get more steps.
    - `batch_size` is the number of rows in an online step, and `online_share` the share of the budget that `fit` leaves
        for those.
    - `public` declares inputs that need no protection: "ids", "valid" or "overlap".
    - `shrinkage` holds near zero the linear weights whose gradients are below that share of the noise.
    - `correct_noise` takes the noise's variance out of the second moment.

    The rates are as for AdaGrad. L2 decays every weight at every step, and `factor_l2` is also the network's.
    """

    _stored_name, _rule = "dp-adam", _ADAM

    _: KW_ONLY
    learning_rate: float = 0.02
    factor_rate: float = 0.07
    l2: float = 0.0
    factor_l2: float = 0.2
    network_rate: float = 0.002
    correct_noise: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.keep(self, correct_noise=checks.flag("correct_noise", self.correct_noise))


@dataclass(frozen=True)
class DPSGD(Private):
    """Plain noised steps, with DPAdam's settings. Keep `sampling_rate` near `batch_size` over the number of rows."""

    _stored_name, _rule = "dp-sgd", _SGD

    _: KW_ONLY
    learning_rate: float = 5.0
    factor_rate: float = 20.0
    l2: float = 0.0
    factor_l2: float = 3e-4
    network_rate: float = 0.2


OPTIMIZERS: dict[str, type[Optimizer]] = {kind._stored_name: kind for kind in (AdaGrad, SGD, Adam, DPAdam, DPSGD)}


def name_of(optimizer: Optimizer) -> str:
    return optimizer._stored_name


def rule_of(optimizer: Optimizer) -> UpdateRule:
    if isinstance(optimizer, AdaGrad) and optimizer.per_weight:
        return _ADAGRAD._replace(per_weight=("vector_sums",))
    return _ADAPTIVE_L2 if isinstance(optimizer, SGD) and optimizer.adaptive_l2 else optimizer._rule
