"""Which models can be mixed. What is not listed here is refused, so a new kind is safe until someone adds it."""

from pyfmrt.errors import InputError, shown
from pyfmrt.model import FFM, FM, Model
from pyfmrt.optimizers import SGD, AdaGrad


def check_known(model: object, name: str, job: str) -> None:
    if not isinstance(model, FM | FFM) or model._settings.kind not in ("fm", "ffm"):
        raise InputError(f"{job} takes an FM or an FFM, and {name} is {shown(model)}")
    if (optimizer := type(model._settings.optimizer)) not in (AdaGrad, SGD):
        raise InputError(
            f"{job} takes models trained by AdaGrad or SGD, and no private ones: {name} has {optimizer.__name__}"
        )


def check_mixable(model: Model, name: str, job: str) -> None:
    check_known(model, name, job)
    if model._settings.adaptive_l2:
        raise InputError(f"{job} cannot use {name}: the state of adaptive_l2 follows one sequence of rows")
    try:
        model._check_writable()
    except InputError as error:
        raise InputError(f"{job} cannot use {name}: {error}") from None
