"""Optuna, which proposes each next point from the losses so far. Nothing else imports it."""

import math
import warnings
from typing import TYPE_CHECKING, Any

from pyfmrt.errors import Error
from pyfmrt.tuning.space import Point, Space
from pyfmrt.util import extras

if TYPE_CHECKING:
    from optuna import Trial

_RANDOM_TRIALS = 4  # the starts count towards them


class MissingExtraError(Error, ImportError):
    pass


def import_optuna() -> Any:
    try:
        import optuna
    except ImportError:
        raise MissingExtraError(extras.missing("tune", "tune")) from None
    return optuna


class Sampler:
    """Proposes the space's default, then its starts, and then what TPE expects most of."""

    def __init__(self, space: Space, seed: int) -> None:
        optuna = import_optuna()
        kinds = optuna.distributions
        self._distributions = {name: kinds.FloatDistribution(*ends, log=True) for name, ends in space.ranges.items()}
        self._distributions["model"] = kinds.CategoricalDistribution(space.kinds)
        if space.doublings:
            self._distributions["doublings"] = kinds.IntDistribution(*space.doublings)
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)  # it announces a new study
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
                sampler = optuna.samplers.TPESampler(
                    n_startup_trials=_RANDOM_TRIALS, seed=seed % 2**32, multivariate=True, constant_liar=True
                )
            self._study = optuna.create_study(sampler=sampler)
        finally:
            optuna.logging.set_verbosity(verbosity)
        for point in (space.default(), *space.starts()):
            self._study.enqueue_trial(point)

    def ask(self) -> tuple["Trial", Point]:
        trial = self._study.ask(self._distributions)
        return trial, trial.params

    def tell(self, trial: "Trial", loss: float | None) -> None:
        """A pruned trial tells its loss too. Optuna would rank pruned ones by how long they ran."""
        self._study.tell(trial, math.inf if loss is None else loss)
