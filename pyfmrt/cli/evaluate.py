"""Measure a model on labelled rows."""

import argparse
import json

from pyfmrt.cli import reading
from pyfmrt.cli.terminal import ProgressBar, print_table
from pyfmrt.evaluation import measure
from pyfmrt.loading import load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    reading.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _text(value: float | None) -> str:
    return "undefined" if value is None else str(value) if isinstance(value, int) else f"{value:.6f}"


def run(options: argparse.Namespace) -> None:
    model, bar = load(options.model, mmap=True), ProgressBar()
    data = reading.read_to_score(options, model)
    metrics = measure(model, data, None, lambda share, rows: bar.show("scoring", share, rows))
    bar.clear()
    if options.json:
        print(json.dumps(metrics))
    else:
        print_table((name, _text(value)) for name, value in metrics.items())
