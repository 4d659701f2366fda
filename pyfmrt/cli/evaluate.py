"""Print the metrics of pyfmrt.evaluate for labelled rows.

The plot's learning curve compares the model with an empty one that learns the same rows in order.
"""

import argparse
import json
from typing import Any

from pyfmrt.cli import plot, reading
from pyfmrt.cli.terminal import ProgressBar, print_table
from pyfmrt.evaluation import measure
from pyfmrt.loading import load_scorer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="the model file")
    reading.add_arguments(parser)
    parser.add_argument("--by", metavar="COL", help="also give the metrics for each value of this column")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--plot", metavar="FILE", help="draw calibration and the learning curve: a .png, .svg or .pdf")


def _text(value: float | None) -> str:
    return "undefined" if value is None else str(value) if isinstance(value, int) else f"{value:.6f}"


def _print_groups(by: str, groups: dict[Any, dict[str, Any]]) -> None:
    lines = [(by, list(next(iter(groups.values()))))]
    lines += [(plot.group_name(value), list(map(_text, metrics.values()))) for value, metrics in groups.items()]
    print()
    print_table((name, "  ".join(f"{cell:>11}" for cell in cells)) for name, cells in lines)


def run(options: argparse.Namespace) -> None:
    if options.plot is not None:
        plot.check_possible(options.plot, [options.model, *options.data])
    model, bar = load_scorer(options.model, scoring_only=True), ProgressBar()
    data = reading.read_to_score(options, model, by=options.by)
    metrics = measure(model, data, None, None, options.by, lambda share, rows: bar.show("scoring", share, rows))
    bar.clear()
    groups = metrics.pop("groups", None)
    if options.json:
        named = {"" if value is None else str(value): one for value, one in (groups or {}).items()}
        print(json.dumps(metrics if groups is None else {**metrics, "groups": named}))
    else:
        print_table((name, _text(value)) for name, value in metrics.items())
        if groups:
            _print_groups(options.by, groups)
    if options.plot is not None:
        plot.save(options.plot, plot.chart(options.model, model, data, options.by, groups))
