"""Which models can be mixed. What is not listed here is refused, so a new kind is safe until someone adds it."""

from pyfmrt.errors import InputError, shown
from pyfmrt.model import Model
from pyfmrt.optimizers import SGD, AdaGrad, Adam
from pyfmrt.switch import SpaceSwitch


def check_known(model: object, name: str, job: str) -> None:
    if isinstance(model, SpaceSwitch):
        raise InputError(f"{job} takes plain models, and {name} is a SpaceSwitch: finish or abandon the switch first")
    if not isinstance(model, Model) or model._settings.kind not in ("fm", "ffm", "deepfm"):
        raise InputError(f"{job} takes an FM, an FFM or a DeepFM, and {name} is {shown(model)}")


def check_mixable(model: Model, name: str, job: str) -> None:
    check_known(model, name, job)
    if model._settings.private:
        raise InputError(
            f"{job} cannot use {name}, which is private: no ledger shows whether a row went into several models, "
            "so none could say what the result has spent"
        )
    if (optimizer := type(model._settings.optimizer)) not in (AdaGrad, SGD, Adam):
        raise InputError(f"{job} takes models trained by AdaGrad, SGD or Adam, and {name} has {optimizer.__name__}")
    if model._settings.adaptive_l2:
        raise InputError(f"{job} cannot use {name}: the state of adaptive_l2 follows one sequence of rows")
    try:
        model._check_writable()
    except InputError as error:
        raise InputError(f"{job} cannot use {name}: {error}") from None
