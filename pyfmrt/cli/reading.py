"""The options that say how to read DATA. `train` stores them in the model, so that they need not be repeated."""

import argparse
import contextlib
import dataclasses
from typing import Any

from pyfmrt.data import advice
from pyfmrt.data.dataset import Dataset, checked_options, open_dataset
from pyfmrt.data.formats import READERS
from pyfmrt.errors import InputError
from pyfmrt.model import Model
from pyfmrt.scorer import describe
from pyfmrt.switch import SpaceSwitch

METADATA_KEY = "pyfmrt.columns"


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def add_arguments(parser: argparse.ArgumentParser, kinds: bool = False) -> None:
    parser.add_argument("data", nargs="+", metavar="DATA", help="files or globs, gzipped or not; - is standard input")
    group = parser.add_argument_group("reading DATA (COLS is comma-separated)")
    group.add_argument("--format", choices=READERS, help="detected if not given")
    group.add_argument("--label", metavar="COL", help="by default label, click, clicked, is_click, target or y")
    group.add_argument("--weight", metavar="COL", help="each row's weight")
    columns = {"ignore": "are no features", "multi": "hold several tokens in a cell"}
    if kinds:
        columns |= {"numeric": "are numbers that multiply a feature", "binned": "are counts, to be binned"}
    for option, meaning in columns.items():
        group.add_argument(f"--{option}", metavar="COLS", type=names, action="extend", help=f"columns that {meaning}")
    group.add_argument("--multi-separator", metavar="CHAR", default="|", help="between those tokens (default |)")
    group.add_argument("--decimal", choices=(".", ","), metavar="MARK", help=". or , where the file leaves it open")
    group.add_argument("--encoding", metavar="NAME", help="by default that of a byte-order mark, or else UTF-8")
    group.add_argument("--skip-bad-rows", action="store_true", help="count and report bad rows, and go on")


def _stored(model: Model | SpaceSwitch | None) -> dict[str, Any]:
    """Metadata is the user's to edit, so anything unusable is passed over."""
    with contextlib.suppress(InputError, KeyError, TypeError):
        stored = {} if model is None else model.metadata[METADATA_KEY]
        options = checked_options(
            stored["label"], stored["weight"], stored["ignore"], (), (), stored["multi"], None, False
        )
        return {"label": options.label, "weight": options.weight, "ignore": options.ignore, "multi": options.multi}
    return {"label": None, "weight": None, "ignore": (), "multi": {}}


def columns(options: argparse.Namespace, model: Model | SpaceSwitch | None) -> dict[str, Any]:
    """What the model has stored, overridden by the command line."""
    stored = _stored(model)
    return {
        "label": options.label or stored["label"],
        "weight": options.weight or stored["weight"],
        "ignore": list(dict.fromkeys([*stored["ignore"], *(options.ignore or ())])),
        "multi": {**stored["multi"], **dict.fromkeys(options.multi or (), options.multi_separator)},
    }


def read(
    paths: list[str],
    options: argparse.Namespace,
    model: Model | SpaceSwitch | None,
    may_lack: frozenset[str] = frozenset(),
) -> Dataset:
    stored = _stored(model)
    given = {options.label, options.weight, *(options.ignore or ()), *(options.multi or ())}
    inherited = {stored["label"], stored["weight"], *stored["ignore"], *stored["multi"]} - given - {None}
    checked = checked_options(
        **columns(options, model),
        numeric=getattr(options, "numeric", None) or (),
        binned=getattr(options, "binned", None) or (),
        decimal=options.decimal,
        encoding=options.encoding,
        skip_bad_rows=options.skip_bad_rows,
    )
    return open_dataset(paths, options.format, dataclasses.replace(checked, may_lack=may_lack | inherited))


def read_to_score(options: argparse.Namespace, model: Model | SpaceSwitch) -> Dataset:
    data, fields = read(options.data, options, model), model.fields
    where, categorical, rows = data._sample(describe(model).schema, "categorical")
    categorical = [name for name in categorical if name in fields]
    advice.warn_if_unseen(where, categorical, rows, lambda name, token: not model.explain({name: token})["unseen"])
    return data
