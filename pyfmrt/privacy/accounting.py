"""How much noise a budget calls for, as a multiple of the clipping norm."""

import functools
import math
from collections.abc import Callable
from types import ModuleType

import numpy as np

from pyfmrt.errors import Error
from pyfmrt.util.extras import missing

_MIN_NOISE = 0.1  # below it the accountant's grid grows huge, and there is no privacy to speak of


def _least(is_enough: Callable[[float], bool], low: float, high: float, tolerance: float) -> float:
    """`high` is enough. The result is, too."""
    while high > low * (1 + tolerance):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return high


def _gaussian_delta(noise: float, epsilon: float) -> float:
    """Exact for one release (Balle and Wang 2018). Where the second term underflows, it errs upwards."""
    first, second = (math.erfc((epsilon * noise + shift / noise) / math.sqrt(2)) / 2 for shift in (-0.5, 0.5))
    return first - (math.exp(epsilon + math.log(second)) if second > 1e-300 else 0)


def noise_for_one_release(epsilon: float, delta: float) -> float:
    return _least(lambda noise: _gaussian_delta(noise, epsilon) <= delta, 1e-4, 1e9, 1e-9)


def accountant() -> ModuleType:
    try:
        import dp_accounting
    except ImportError:
        raise Error(missing("privacy", "A private model's fit")) from None
    module: ModuleType = dp_accounting
    return module


@functools.lru_cache(maxsize=64)
def noise_for_sampled_steps(epsilon: float, delta: float, rate: float, steps: int) -> float:
    """By privacy loss distributions, on a grid that rounds against us."""
    library = accountant()
    unsampled = noise_for_one_release(epsilon, delta) * math.sqrt(steps)
    grid = epsilon / (30 * max(10, math.sqrt(steps)))

    def is_enough(noise: float) -> bool:
        step = library.PoissonSampledDpEvent(rate, library.GaussianDpEvent(noise))
        spent = library.pld.PLDAccountant(value_discretization_interval=grid).compose(step, steps)
        with np.errstate(over="ignore"):  # a huge epsilon becomes infinite, and so is too much
            return bool(spent.get_epsilon(delta) <= epsilon)

    if rate >= 1:
        return unsampled
    high = unsampled
    while high / 2 >= _MIN_NOISE and is_enough(high / 2):  # from above, as small noise is slow to account
        high /= 2
    return _least(is_enough, max(high / 2, _MIN_NOISE), high, 2e-3)
