"""The options that say how to read DATA."""

import argparse
import csv
import dataclasses
import re
from typing import Any

from pyfmrt.data import advice, stored
from pyfmrt.data.columns import listed
from pyfmrt.data.dataset import Dataset, DatasetSource, open_dataset
from pyfmrt.data.formats import READERS
from pyfmrt.data.options import KIND_OPTIONS, QUOTINGS, checked_options
from pyfmrt.model import Model
from pyfmrt.rows.kinds import described
from pyfmrt.scorer import describe
from pyfmrt.switch import SpaceSwitch

_KINDS = {
    "numeric": "are numbers that multiply a feature",
    "binned": "are counts or prices, to be binned",
    "categorical": "are tokens, whatever they look like",
    "time": "are timestamps, for their hour and weekday",
    "vector": "are lists of numbers, of one length",
}
_PLAIN_OPTIONS = ("label", "weight", "ignore", "separator", "quoting", "decimal", "encoding", "skip_bad_rows")


def names(text: str) -> list[str]:
    """A name with a comma goes in quotes, or has a backslash before it."""
    return [name for name in _all_names(text) if name]


def _all_names(text: str) -> list[str]:
    try:
        cells = next(csv.reader([text.replace("\\,", "\x1f")], skipinitialspace=True))
    except csv.Error as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return [name.replace("\x1f", ",").strip() for name in cells]


def _unescaped(text: str) -> str:
    """Control characters are hard to type."""
    escape = r"\\(?:t|x([0-7][0-9a-fA-F])|([01][0-7]{2}))"
    return re.sub(escape, lambda found: chr(int(found[1], 16) if found[1] else int(found[2] or "11", 8)), text)


def add_arguments(parser: argparse.ArgumentParser, kinds: bool = False) -> None:
    parser.add_argument("data", nargs="+", metavar="DATA", help="files, folders or globs; - is standard input")
    group = parser.add_argument_group("reading DATA", r"COLS is comma-separated. Write a comma in a name as \,")
    group.add_argument("--format", choices=READERS, help="detected if not given")
    group.add_argument("--label", metavar="COL", help="by default label, click, clicked, is_click, target or y")
    group.add_argument("--weight", metavar="COL", help="each row's weight")
    columns = {"ignore": "are not features", "multi": "hold several tokens in a cell", **(_KINDS if kinds else {})}
    for option, meaning in columns.items():
        group.add_argument(f"--{option}", metavar="COLS", type=names, action="extend", help=f"columns that {meaning}")
    group.add_argument(
        "--multi-separator",
        metavar="CHAR",
        type=_unescaped,
        default="|",
        help="between the tokens of --multi (default |)",
    )
    group.add_argument("--columns", metavar="COLS", type=_all_names, help="the names, for a file without a header")
    group.add_argument("--separator", metavar="TEXT", type=_unescaped, help="between cells, such as ';' or '\\x01'")
    group.add_argument("--quoting", choices=QUOTINGS, help="how a quote is written inside a quoted cell")
    group.add_argument("--decimal", choices=(".", ","), metavar="MARK", help=". or , where the file leaves it open")
    group.add_argument("--encoding", metavar="NAME", help="by default that of a byte-order mark, or else UTF-8")
    group.add_argument("--skip-bad-rows", action="store_true", help="count and report bad rows, and go on")


def read(paths: list[str], options: argparse.Namespace, model: Model | SpaceSwitch | None, **more: Any) -> Dataset:
    """`more` sets further members of Options."""
    given = {name: getattr(options, name, None) for name in (*_PLAIN_OPTIONS, *KIND_OPTIONS, "columns")}
    checked = checked_options(**given, multi=dict.fromkeys(options.multi or (), options.multi_separator))
    checked = dataclasses.replace(checked, **more)
    if model is not None:
        checked = stored.with_stored(checked, model.metadata)
        checked = dataclasses.replace(checked, private=describe(model).settings.private)
    return open_dataset(paths, options.format, checked)


def store_options(data: Dataset, model: Model) -> None:
    if any((noted := stored.to_metadata(data._options)).values()):
        model.metadata[stored.METADATA_KEY] = noted


def kind_lines(data: Dataset, model: Model) -> list[str]:
    """What a new model makes of each column."""
    by_kind: dict[str, list[str]] = {}
    for name, kind in describe(model).schema.fields:
        by_kind.setdefault(described(kind), []).append(str(name))
    lines = [f"{kind}: {listed(columns, 50)}" for kind, columns in by_kind.items() if kind != "id"]
    if left_out := data._left_out():
        lines.append(f"left out, as unique in each row: {listed(left_out, 50)} (--categorical keeps a column)")
    return lines


def read_to_score(options: argparse.Namespace, model: Model | SpaceSwitch, **more: Any) -> Dataset:
    data, fields = read(options.data, options, model, **more), model.fields
    matched = DatasetSource(data, None, None, None, False).field_names(describe(model).schema)
    sample = {
        matched[name]: values
        for name, values in data._sample(advice.MAX_TRIED).items()
        if fields.get(matched[name]) == "categorical"
    }
    advice.warn_if_unseen(
        data._readers[0].origin.name, sample, lambda name, token: not model.explain({name: token})["unseen"]
    )
    return data
