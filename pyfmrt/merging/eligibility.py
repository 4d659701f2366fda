"""Which models can be mixed."""

from pyfmrt.errors import InputError, short_repr
from pyfmrt.model import Model
from pyfmrt.optimizers import OPTIMIZERS
from pyfmrt.scorer import check_writable, describe
from pyfmrt.switch import SpaceSwitch


def check_known(model: object, name: str, job: str) -> None:
    if isinstance(model, SpaceSwitch):
        raise InputError(f"{job} takes plain models, and {name} is a SpaceSwitch: finish or abandon the switch first")
    if not isinstance(model, Model):
        raise InputError(f"{job} takes an FM, an FFM or a DeepFM, and {name} is {short_repr(model)}")


def check_mixable(model: Model, name: str, job: str) -> None:
    check_known(model, name, job)
    if describe(model).settings.private:
        raise InputError(
            f"{job} cannot use {name}, which is private: no ledger shows whether a row went into several models, "
            "so none could say what the result has spent"
        )
    if (optimizer := type(describe(model).settings.optimizer)) not in OPTIMIZERS.values():
        raise InputError(f"{job} takes models trained by pyfmrt's optimisers, and {name} has {optimizer.__name__}")
    if describe(model).settings.adaptive_l2:
        raise InputError(f"{job} cannot use {name}: the state of adaptive_l2 follows one sequence of rows")
    try:
        check_writable(model)
    except InputError as error:
        raise InputError(f"{job} cannot use {name}: {error}") from None
