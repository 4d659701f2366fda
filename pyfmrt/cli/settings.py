"""The options of `train` that are a model's settings: they make a new model, or change a resumed one."""

import argparse
import dataclasses
from typing import Any

from pyfmrt.cli import private, reading
from pyfmrt.data.dataset import Dataset
from pyfmrt.errors import InputError, short_repr
from pyfmrt.model import CLASSES, Model
from pyfmrt.optimizers import OPTIMIZERS, Optimizer, Private
from pyfmrt.passes.reconfiguration import CHANGEABLE
from pyfmrt.scorer import describe
from pyfmrt.table.layout import LEARNING_DTYPES

_OPTIMIZER_OPTIONS = [*(field.name for field in dataclasses.fields(Optimizer)), *private.OPTIONS]
_MODEL_OPTIONS = [
    *("k", "hidden", "dtype", "task", "normalize", "seed"),
    *("negative_rate", "max_features", "min_count", "buckets"),
]


def _sizes(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, reading.names(text)))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{short_repr(text)} is not whole numbers between commas") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the model")
    group.add_argument("--model", choices=CLASSES, help="by default ffm, or fm for libsvm data, which has no fields")
    group.add_argument(
        "-k", type=int, metavar="N", help="the vectors' length: by default 4 for ffm, else 8; 0 is linear"
    )
    group.add_argument("--hidden", type=_sizes, metavar="N,N", help="the sizes of a deepfm's layers (default 64,32)")
    group.add_argument("--dtype", choices=LEARNING_DTYPES, help="int16 makes an ffm faster and smaller")
    group.add_argument("--task", choices=("binary", "regression"), help="by default binary")
    group.add_argument("--normalize", action="store_const", const=True, help="scale each row to unit length")
    group.add_argument("--seed", type=int, metavar="N", help="for starting vectors and shuffling")
    group.add_argument("--negative-rate", type=float, metavar="R", help="the share of negatives that the log kept")
    group.add_argument("--max-features", type=int, metavar="N", help="evict rare and stale ids beyond this many")
    group.add_argument("--min-count", type=int, metavar="N", help="give an id weights at its Nth sighting")
    group.add_argument(
        "--buckets", type=int, metavar="N", help=f"all ids share N sets of weights; {private.BUCKETS} with --epsilon"
    )
    group.add_argument("--optimizer", choices=OPTIMIZERS, help="by default adagrad, or dp-adam with --epsilon")
    group.add_argument("--learning-rate", type=float, metavar="X", help="of the bias and the linear weights")
    group.add_argument("--factor-rate", type=float, metavar="X", help="of the vectors")
    group.add_argument("--network-rate", type=float, metavar="X", help="of a deepfm's layers")
    group.add_argument("--l2", type=float, metavar="X", help="on the linear weights")
    group.add_argument("--factor-l2", type=float, metavar="X", help="on the vectors")
    private.add_arguments(parser)


def _given(options: argparse.Namespace, names: list[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def _optimizer(options: argparse.Namespace) -> Optimizer:
    asked = private.is_asked_for(options)
    kind = OPTIMIZERS[options.optimizer or ("dp-adam" if asked else "adagrad")]
    if asked and not issubclass(kind, Private):
        raise InputError(f"{options.optimizer} is not private: use --optimizer dp-adam or dp-sgd")
    if issubclass(kind, Private) and None in (options.epsilon, options.delta):
        raise InputError("a private model needs both --epsilon and --delta")
    return kind(**_given(options, _OPTIMIZER_OPTIONS))


def new_model(options: argparse.Namespace, data: Dataset) -> Model:
    kind = CLASSES[options.model or ("ffm" if data._readers[0].has_fields else "fm")]
    optimizer, arguments = _optimizer(options), _given(options, _MODEL_OPTIONS)
    if options.hidden is not None and options.model != "deepfm":
        raise InputError("--hidden needs --model deepfm")
    if isinstance(optimizer, Private):
        private.check_fields_declared(data)
        if "ids" not in optimizer.public:
            arguments.setdefault("buckets", private.BUCKETS)
    if not (fields := data.fields):
        raise InputError(f"{data._readers[0].origin.name}: there are no features to learn from")
    return kind(fields, optimizer=optimizer, **arguments)


def _resumed_optimizer(options: argparse.Namespace, old: Optimizer) -> Optimizer:
    """Another update rule starts from its own rates. A private model's other settings carry over."""
    kind, given = OPTIMIZERS.get(options.optimizer, type(old)), _given(options, _OPTIMIZER_OPTIONS)
    if not isinstance(old, Private) and (private.is_asked_for(options) or issubclass(kind, Private)):
        raise InputError("--resume keeps what the model has learned, and it is not private: nothing can make it so now")
    if isinstance(old, Private) and not issubclass(kind, Private):
        raise InputError(f"{options.optimizer} is not private, and this model is: use --optimizer dp-adam or dp-sgd")
    if kind is type(old):
        return dataclasses.replace(old, **given)
    rates, privacy = ({field.name for field in dataclasses.fields(part)} for part in (Optimizer, Private))
    kept = {name: value for name, value in dataclasses.asdict(old).items() if name in privacy - rates}
    return kind(**kept | given)


def resumed_model(options: argparse.Namespace, model: Model, data: Dataset) -> Model:
    """Applies the options that `reconfigure` takes. The others must agree, so the first command can be repeated."""
    optimizer, stored = _resumed_optimizer(options, model.optimizer), describe(model).settings.to_map()
    settings = {**stored, "model": stored["kind"], "task": model.task}
    settings["normalize"] = stored["rules"]["pair_norm_power"] > 0
    settings["hidden"] = stored["network"] and stored["network"]["hidden"]
    given = _given(options, ["model", *_MODEL_OPTIONS])
    changes = {name: given.pop(name) for name in CHANGEABLE if name in given}
    for name, value in given.items():
        if value != settings[name]:
            raise InputError(f"--resume keeps the model's structure, and its {name} is {settings[name]}, not {value}")
    for name, kind in data._declared.items() if data._options.kinds else ():
        if kind is not None and model.fields.get(name, kind) != kind:
            raise InputError(
                f"--resume keeps the model's fields, and {short_repr(name)} is {model.fields[name]}, not {kind}"
            )
    model.reconfigure(optimizer=optimizer, **changes)
    return model
