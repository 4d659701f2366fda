"""The optimisers' settings. Their steps are in _learning.pyx and _kernels.pyx."""

from dataclasses import dataclass, fields

from pyfmrt import checks

LARGEST_SETTING = 1000.0  # with gradients clipped, no weight can then leave float32's range


@dataclass(frozen=True)
class Optimizer:
    learning_rate: float
    factor_rate: float
    l2: float
    factor_l2: float

    def __post_init__(self) -> None:
        for field in fields(Optimizer):
            object.__setattr__(
                self, field.name, checks.number(field.name, getattr(self, field.name), 0, LARGEST_SETTING)
            )


@dataclass(frozen=True)
class AdaGrad(Optimizer):
    """Steps that shrink, for each feature, as its gradients add up. The default.

    `learning_rate` and `l2` are for the bias and the linear weights; `factor_rate` and `factor_l2`
    are for the vectors of the pair terms. L2 applies to the weights that a row uses, and not to the bias.

    A feature's vectors share one sum of squared gradients. With `per_weight`, each weight has its own, as in
    libffm and xLearn, which doubles the memory and slows learning.
    """

    learning_rate: float = 0.035
    factor_rate: float = 0.7
    l2: float = 0.0
    factor_l2: float = 3e-5
    per_weight: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "per_weight", checks.flag("per_weight", self.per_weight))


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
    adaptive_l2: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "adaptive_l2", checks.flag("adaptive_l2", self.adaptive_l2))


OPTIMIZERS: dict[str, type[Optimizer]] = {"adagrad": AdaGrad, "sgd": SGD}


def name_of(optimizer: Optimizer) -> str:
    return next(name for name, kind in OPTIMIZERS.items() if isinstance(optimizer, kind))
