"""Train a model on a log.

The model remembers --label, --weight, --ignore, --multi and --columns, and later commands apply them. The output is
replaced only once the new model is whole, and never if it is an input or is not a model.
"""

import argparse
import os

from pyfmrt.cli import distributed, outputs, private, reading, settings
from pyfmrt.cli.terminal import ProgressBar, note
from pyfmrt.data.dataset import Dataset
from pyfmrt.loading import load_model
from pyfmrt.model import Model, trainer_for
from pyfmrt.optimizers import Private
from pyfmrt.passes.epochs import EPOCHS_WITH_VALID, Epoch, Observer
from pyfmrt.privacy.training import EPOCHS
from pyfmrt.scorer import describe, engine_of


def add_arguments(parser: argparse.ArgumentParser, tuning: bool = False) -> None:
    learners = "how many threads learn, while one more parses; with several, runs do not repeat exactly"
    threads = "how many trials run at once" if tuning else learners
    reading.add_arguments(parser, kinds=True)
    parser.add_argument("-o", "--output", metavar="MODEL", required=True, help="the model file to write")
    parser.add_argument(
        "--valid", metavar="DATA", required=tuning, help="stop early on this data, and keep the best epoch"
    )
    parser.add_argument(
        "--epochs",
        type=int,
        metavar="N",
        help=f"by default 1; at most {EPOCHS_WITH_VALID} with --valid; {EPOCHS} with --epsilon",
    )
    parser.add_argument("--threads", type=int, default=1, metavar="N", help=threads)
    parser.add_argument(
        "--resume", metavar="MODEL", help="go on from this model, with its settings but for those given"
    )
    distributed.add_arguments(parser)
    settings.add_arguments(parser)


def _check_output(path: str, datasets: list[Dataset]) -> None:
    """Before the training, whose result would otherwise be lost."""
    outputs.check_apart(path, [reader.origin.path for dataset in datasets for reader in dataset._readers])
    outputs.check_holds_model(path)


class _Report(Observer):
    def __init__(self, model: Model, opening: list[str]) -> None:
        self._bar, self._settings, self._opening = ProgressBar(), describe(model).settings, opening

    def _open(self) -> None:
        """Once training is under way, so that a refusal stays one line."""
        while self._opening:
            note(self._opening.pop(0))

    def progress(self, epoch: int, share: float, rows: int) -> None:
        self._open()
        self._bar.show(f"epoch {epoch}", share, None if self._settings.private else rows)

    def epoch_done(self, epoch: Epoch) -> None:
        self._open()
        rows = [] if epoch["rows"] is None else [f"{epoch['rows']:,} rows"]
        losses = [
            f"{split} {'log loss' if self._settings.binary else 'rmse'} {loss:.5f}"
            for split in ("train", "valid")
            if (loss := epoch.get(f"{split}_loss")) is not None
        ]
        note(f"epoch {epoch['epoch']}: " + ", ".join([*rows, *losses, f"{self._bar.seconds:.2f} s"]))
        self._bar.restart()


def _learn(options: argparse.Namespace, model: Model, data: Dataset, valid: Dataset | None) -> list[Epoch]:
    report = _Report(model, reading.kind_lines(data, model) if options.resume is None else [])
    if distributed.wanted(options):
        return distributed.fit(options, model, data, valid, report)
    if isinstance(optimizer := describe(model).settings.optimizer, Private):
        if any(model.privacy_spent()):
            private.learn_online(options, model, optimizer, data)
            return []
        private.check_valid(options, optimizer)
    return trainer_for(engine_of(model), options.threads).fit(data, None, None, valid, options.epochs, report)


def _summary(model: Model, history: list[Epoch], size: int) -> str:
    kept = [f"epoch {epoch['epoch']}" for epoch in history if epoch["kept"]]
    buckets = describe(model).settings.buckets
    held = f"{buckets:,} buckets" if buckets else f"{model.n_features:,} ids"
    spent = [f"spent {private.budget_text(*model.privacy_spent())}"] if describe(model).settings.private else []
    return ", ".join([*kept, held, f"{size:,} bytes", *spent])


def open_inputs(options: argparse.Namespace) -> tuple[Model | None, Dataset, Dataset | None]:
    """The model to resume, DATA and --valid. Also checks that the output can be written."""
    resumed = None if options.resume is None else load_model(options.resume)
    is_private = private.is_asked_for(options)
    data = reading.read(options.data, options, resumed, private=is_private)
    unneeded = frozenset(filter(None, [options.weight, *(options.ignore or ())]))
    valid = None
    if options.valid is not None:
        valid = reading.read([options.valid], options, resumed, private=is_private, may_lack=unneeded)
    _check_output(options.output, [data] if valid is None else [data, valid])
    return resumed, data, valid


def run(options: argparse.Namespace) -> None:
    resumed, data, valid = open_inputs(options)
    model = settings.new_model(options, data) if resumed is None else settings.resumed_model(options, resumed, data)
    history = _learn(options, model, data, valid)
    reading.store_options(data, model)
    model.save(options.output)
    note(f"wrote {options.output}: {_summary(model, history, os.path.getsize(options.output))}")
