"""Which models and fields a switch can begin with."""

from collections.abc import Iterable

from pyfmrt.errors import InputError, short_repr
from pyfmrt.optimizers import Private
from pyfmrt.settings import Settings
from pyfmrt.storage.modelfile import ModelParts


def check_settings(settings: Settings) -> None:
    if settings.adaptive_l2:
        raise InputError(
            "a model with SGD(adaptive_l2=True) cannot be switched: its L2 is tuned on one row after another, "
            "and a switch rewrites and merges weights between rows"
        )
    if isinstance(settings.optimizer, Private) and "overlap" not in settings.optimizer.public:
        raise InputError(
            "a switch keeps the overlap's rows and fits its map to them without noise: a private model needs the "
            'optimiser\'s public=["overlap"]. Without it, add_field and remove_field replace a field, '
            "and keep the ledger"
        )


def check_model(model: ModelParts, retiring: Iterable[str]) -> None:
    settings = model.settings
    check_settings(settings)
    if isinstance(settings.optimizer, Private):
        model.table.ledger.share_online(settings.optimizer)  # raises if it could not learn the overlap
    for name in retiring:
        if settings.network is not None and model.schema.numbers[name] in settings.network.unpaired:
            raise InputError(
                f"the field {short_repr(name)} feeds only the network, and one that arrives would also make pairs: "
                "replace it with add_field and remove_field"
            )
