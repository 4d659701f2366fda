"""The options of `train` for differential privacy, and what a private model asks of its data."""

import argparse
import hashlib
import os

from pyfmrt.cli import reading
from pyfmrt.cli.terminal import note
from pyfmrt.data.dataset import Dataset
from pyfmrt.errors import InputError, PrivacyBudgetError
from pyfmrt.model import Model
from pyfmrt.optimizers import PUBLIC_INPUTS, Private
from pyfmrt.scorer import describe

OPTIONS = ["epsilon", "delta", "online_share", "public"]
BUCKETS = 2**15
_FILES_KEY = "pyfmrt.learned_files"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("a new private model")
    group.add_argument("--epsilon", type=float, metavar="E", help="train with differential privacy for each row")
    group.add_argument("--delta", type=float, metavar="D", help="well below one over the number of rows")
    group.add_argument("--online-share", type=float, metavar="S", help="the share of the budget kept for later rows")
    group.add_argument(
        "--public",
        type=reading.names,
        action="extend",
        metavar="INPUTS",
        help=f"inputs that need no protection: {', '.join(PUBLIC_INPUTS)}",
    )


def budget_text(epsilon: float, delta: float) -> str:
    return f"epsilon {epsilon:g}, delta {delta:g}"


def is_asked_for(options: argparse.Namespace) -> bool:
    return any(getattr(options, name) is not None for name in OPTIONS)


def check_fields_declared(data: Dataset) -> None:
    """The fields are saved as they are, so no row may decide them."""
    for reader in data._readers:
        if not reader.has_header:
            raise InputError(
                f"{reader.origin.name}: in this format the rows decide which fields there are, and a private model "
                "would show that: use CSV or Parquet, or save an empty model with the fields and --resume it"
            )


def check_valid(options: argparse.Namespace, optimizer: Private) -> None:
    if options.valid is not None and "valid" not in optimizer.public:
        raise InputError(
            "stopping early would show something of the rows of --valid in the model: "
            "leave it out, or give a new model --public valid if they need no protection"
        )


def _note_files(model: Model, data: Dataset) -> None:
    """By name and time, since a mark of their contents would show something of the rows in the model."""
    learned, marks = model.metadata.setdefault(_FILES_KEY, []), []
    for origin in (reader.origin for reader in data._readers if reader.origin.is_on_disk):
        identity = os.path.basename(origin.path), origin.member, os.stat(origin.path).st_mtime_ns
        if (mark := hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]) in learned:
            raise PrivacyBudgetError(
                f"{origin.name}: this private model has learned it already, and takes each row once"
            )
        marks.append(mark)
    learned += marks


def learn_online(options: argparse.Namespace, model: Model, optimizer: Private, data: Dataset) -> None:
    """All that the ledger allows once a model has learned anything."""
    describe(model).table.ledger.share_online(optimizer)
    if options.valid is not None or options.epochs not in (None, 1):
        raise InputError(
            "this private model has learned before, so it takes each new row once: leave out --epochs and --valid"
        )
    _note_files(model, data)
    rows = len(model.learn_many(data, threads=options.threads))
    if rows < optimizer.batch_size:
        raise InputError(f"this private model learns in batches of {optimizer.batch_size:,} rows, and got {rows:,}")
    waiting = rows % optimizer.batch_size
    note(f"learned {rows - waiting:,} rows online" + f", and dropped the last {waiting:,}" * bool(waiting))
