"""The optimisers' settings. Their steps are in _learning.pyx, kernels/ and privacy/."""

from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass, field, fields

from pyfmrt import limits
from pyfmrt.errors import InputError, shown
from pyfmrt.util import checks

LARGEST_SETTING = 1000.0  # with gradients clipped, no weight can then leave float32's range
PUBLIC_INPUTS = ("ids", "overlap", "valid")


@dataclass(frozen=True)
class Optimizer:
    learning_rate: float
    factor_rate: float
    l2: float
    factor_l2: float
    network_rate: float = field(kw_only=True)

    def __post_init__(self) -> None:
        names = [setting.name for setting in fields(Optimizer)]
        checks.keep(self, **{name: checks.number(name, getattr(self, name), 0, LARGEST_SETTING) for name in names})


@dataclass(frozen=True)
class AdaGrad(Optimizer):
    """Steps that shrink, for each feature, as its gradients add up. The default.

    `learning_rate` and `l2` are for the bias and the linear weights; `factor_rate` and `factor_l2` are for the
    vectors, and `network_rate` is for a DeepFM's layers. L2 applies to the weights that a row uses, but not the bias.

    A feature's vectors share one sum of squared gradients. With `per_weight`, each weight has its own, as in
    libffm and xLearn, which doubles the memory and slows learning.
    """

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
    """Steps of a fixed rate, which never stop adapting to drift. The rates and L2 are as for AdaGrad.

    With `adaptive_l2`, an FM tunes its L2 on each row before it learns the row, starting from `l2` and `factor_l2`:
    one strength for the bias, one for the linear weights, and one for each factor. This doubles the memory.
    """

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
    """Adam on the weights that a row uses. The rates and L2 are as for AdaGrad. Its moments triple the memory."""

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
            raise InputError(f'public must be a list of inputs, such as ["valid"], not {shown(self.public)}')
        share = checks.number("online_share", self.online_share, 0, 0.99)
        checks.keep(
            self,
            epsilon=checks.number("epsilon", self.epsilon, 0.01, 1e6),
            delta=checks.number("delta", self.delta, 1e-12, 0.1),
            clip=None if self.clip is None else checks.number("clip", self.clip, 1e-6, 1e6),
            shrinkage=checks.number("shrinkage", self.shrinkage, 0, LARGEST_SETTING),
            sampling_rate=checks.number("sampling_rate", self.sampling_rate, 1e-6, 1),
            batch_size=checks.whole_number("batch_size", self.batch_size, 1, limits.MAX_BATCH_SIZE),
            online_share=share and checks.number("online_share, unless it is 0,", share, 0.01, 0.99),
            public=tuple(sorted({checks.choice("a public input", name, PUBLIC_INPUTS) for name in self.public})),
        )


@dataclass(frozen=True)
class DPAdam(Private):
    """Adam under (`epsilon`, `delta`) differential privacy for each row. docs/privacy.md states the guarantee.

    Each row's gradient is clipped to the norm `clip`, which by default follows from the number of fields. A step of
    `fit` takes each row with the chance `sampling_rate`. Online, a step takes `batch_size` rows, and `online_share`
    of the budget is kept from `fit` for that. `public` declares inputs that need no protection: "valid", "ids" or
    "overlap". `correct_noise` takes the noise's variance out of the second moment.

    The rates are as for AdaGrad. L2 decays every weight at every step, and `factor_l2` is also the network's.
    `shrinkage` holds near zero the linear weights whose gradients are below about that share of the noise.
    """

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
    """Plain steps on the noised gradient over `batch_size`. The settings are as for DPAdam."""

    _: KW_ONLY
    learning_rate: float = 5.0
    factor_rate: float = 20.0
    l2: float = 0.0
    factor_l2: float = 3e-4
    network_rate: float = 0.2


OPTIMIZERS: dict[str, type[Optimizer]] = {
    "adagrad": AdaGrad,
    "sgd": SGD,
    "adam": Adam,
    "dp-adam": DPAdam,
    "dp-sgd": DPSGD,
}


def name_of(optimizer: Optimizer) -> str:
    return next(name for name, kind in OPTIMIZERS.items() if isinstance(optimizer, kind))
