"""Train a model on a log."""

import argparse
import dataclasses
import os
from typing import Any

from pyfmrt import files
from pyfmrt.cli import distributed, reading
from pyfmrt.cli.terminal import ProgressBar, note
from pyfmrt.data.dataset import Dataset
from pyfmrt.errors import InputError, shown
from pyfmrt.loading import load_model
from pyfmrt.model import FFM, FM, Model
from pyfmrt.optimizers import OPTIMIZERS, Optimizer
from pyfmrt.training import Epoch, Observer, Trainer

_OPTIMIZER_OPTIONS = [field.name for field in dataclasses.fields(Optimizer)]
_MODEL_OPTIONS = ["k", "task", "normalize", "seed", "negative_rate", "max_features", "min_count"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reading.add_arguments(parser, kinds=True)
    parser.add_argument("-o", "--output", metavar="MODEL", required=True, help="the model file to write")
    parser.add_argument("--valid", metavar="DATA", help="stop early on this data, and keep the best epoch")
    parser.add_argument("--epochs", type=int, metavar="N", help="by default 1, or at most 50 with --valid")
    parser.add_argument(
        "--threads", type=int, default=1, metavar="N", help="with more than one, runs do not repeat exactly"
    )
    parser.add_argument("--resume", metavar="MODEL", help="go on from this model, with its settings")
    distributed.add_arguments(parser)
    group = parser.add_argument_group("a new model")
    group.add_argument(
        "--model", choices=("ffm", "fm"), help="by default ffm, or fm for libsvm data, which has no fields"
    )
    group.add_argument(
        "-k", type=int, metavar="N", help="the vectors' length: by default 4 (ffm) or 8 (fm); 0 is linear"
    )
    group.add_argument("--task", choices=("binary", "regression"))
    group.add_argument("--normalize", action="store_const", const=True, help="scale each row to unit length")
    group.add_argument("--seed", type=int, metavar="N")
    group.add_argument("--negative-rate", type=float, metavar="R", help="the share of negatives that the log kept")
    group.add_argument("--max-features", type=int, metavar="N", help="evict rare and stale ids beyond this many")
    group.add_argument("--min-count", type=int, metavar="N", help="give an id weights at its Nth sighting")
    group.add_argument("--optimizer", choices=OPTIMIZERS, help="by default adagrad")
    group.add_argument("--learning-rate", type=float, metavar="X", help="of the bias and the linear weights")
    group.add_argument("--factor-rate", type=float, metavar="X", help="of the vectors")
    group.add_argument("--l2", type=float, metavar="X", help="on the linear weights")
    group.add_argument("--factor-l2", type=float, metavar="X", help="on the vectors")


def _given(options: argparse.Namespace, names: list[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def _new_model(options: argparse.Namespace, data: Dataset) -> Model:
    kind = {"fm": FM, "ffm": FFM}[options.model or ("ffm" if data._readers[0].has_fields else "fm")]
    optimizer = OPTIMIZERS[options.optimizer or "adagrad"](**_given(options, _OPTIMIZER_OPTIONS))
    if not (fields := data.fields):
        raise InputError(f"{data._readers[0].origin.name}: there are no features to learn from")
    return kind(fields, optimizer=optimizer, **_given(options, _MODEL_OPTIONS))


def _check_resumable(options: argparse.Namespace, model: Model, data: Dataset) -> None:
    """An option that agrees with the model is harmless, so the first command can be repeated with --resume."""
    stored = model._settings.to_map()
    settings = {**stored, **stored["optimizer"], "model": stored["kind"], "optimizer": stored["optimizer"]["name"]}
    settings |= {"task": model._settings.task, "normalize": stored["rules"]["pair_norm_power"] > 0}
    for name, value in _given(options, ["model", "optimizer", *_MODEL_OPTIONS, *_OPTIMIZER_OPTIONS]).items():
        if value != settings[name]:
            raise InputError(f"--resume keeps the model's settings, and its {name} is {settings[name]}, not {value}")
    for name, kind in data.fields.items() if options.numeric or options.binned else ():
        if kind != "categorical" and model.fields.get(name, kind) != kind:
            raise InputError(
                f"--resume keeps the model's fields, and {shown(name)} is {model.fields[name]}, not {kind}"
            )


def _check_output(path: str, datasets: list[Dataset]) -> None:
    """Before the training, whose result would otherwise be lost."""
    files.check_replaceable(path)
    sources = [reader.origin.path for dataset in datasets for reader in dataset._readers]
    if os.path.realpath(path) in map(os.path.realpath, sources):
        raise InputError(f"{files.printable(path)}: the model would overwrite the data")


class _Report(Observer):
    def __init__(self, measure: str) -> None:
        self._bar, self._measure = ProgressBar(), measure

    def progress(self, epoch: int, share: float, rows: int) -> None:
        self._bar.show(f"epoch {epoch}", share, rows)

    def epoch_done(self, epoch: Epoch) -> None:
        losses = [
            f"{split} {self._measure} {loss:.5f}"
            for split in ("train", "valid")
            if (loss := epoch.get(f"{split}_loss")) is not None
        ]
        note(
            f"epoch {epoch['epoch']}: " + ", ".join([f"{epoch['rows']:,} rows", *losses, f"{self._bar.seconds:.2f} s"])
        )
        self._bar.restart()


def run(options: argparse.Namespace) -> None:
    resumed = None if options.resume is None else load_model(options.resume)
    data = reading.read(options.data, options, resumed)
    unneeded = frozenset(filter(None, [options.weight, *(options.ignore or ())]))
    valid = None if options.valid is None else reading.read([options.valid], options, resumed, unneeded)
    _check_output(options.output, [data] if valid is None else [data, valid])
    if resumed is not None:
        _check_resumable(options, resumed, data)
    model = _new_model(options, data) if resumed is None else resumed
    report = _Report("log loss" if model._settings.binary else "rmse")
    if distributed.wanted(options):
        history = distributed.fit(options, model, data, valid, report)
    else:
        history = Trainer(model, model._settings, options.threads).fit(data, None, None, valid, options.epochs, report)
    if any((columns := reading.columns(options, resumed)).values()):
        model.metadata[reading.METADATA_KEY] = columns
    model.save(options.output)
    kept = next(epoch["epoch"] for epoch in history if epoch["kept"])
    note(f"wrote {options.output}: epoch {kept}, {model.n_features:,} ids, {os.path.getsize(options.output):,} bytes")
