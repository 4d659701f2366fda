"""Measure a model on labelled rows."""

import argparse
import json

from pyfmrt.cli import plot, reading
from pyfmrt.cli.terminal import ProgressBar, print_table
from pyfmrt.evaluation import measure
from pyfmrt.loading import load_scorer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    reading.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--plot", metavar="FILE", help="draw calibration and the learning curve: a .png, .svg or .pdf")


def _text(value: float | None) -> str:
    return "undefined" if value is None else str(value) if isinstance(value, int) else f"{value:.6f}"


def run(options: argparse.Namespace) -> None:
    if options.plot is not None:
        plot.check_possible(options.plot, [options.model, *options.data])
    model, bar = load_scorer(options.model, scoring_only=True), ProgressBar()
    data = reading.read_to_score(options, model)
    metrics = measure(model, data, None, lambda share, rows: bar.show("scoring", share, rows))
    bar.clear()
    if options.json:
        print(json.dumps(metrics))
    else:
        print_table((name, _text(value)) for name, value in metrics.items())
    if options.plot is not None:
        plot.save(options.plot, plot.chart(options.model, model, data))
