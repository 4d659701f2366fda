"""Print one score for each row."""

import argparse
import sys

import numpy as np

from pyfmrt.cli import reading
from pyfmrt.cli.terminal import ProgressBar
from pyfmrt.data.sources import open_source
from pyfmrt.loading import load_scorer
from pyfmrt.passes.scoring import scored_blocks
from pyfmrt.scorer import engine_of
from pyfmrt.util.parallel import checked_threads


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    reading.add_arguments(parser)
    parser.add_argument("--raw", action="store_true", help="print logits, not probabilities")
    parser.add_argument("--threads", type=int, default=1, metavar="N")


def run(options: argparse.Namespace) -> None:
    model = load_scorer(options.model, scoring_only=True)
    source = open_source(reading.read_to_score(options, model))
    bar, rows = ProgressBar(), 0
    for block, scores in scored_blocks(engine_of(model), source, checked_threads(options.threads), raw=options.raw):
        # A skipped row gets a line too, or every later score would stand beside the wrong row.
        lines = np.insert(scores, np.array([skip.before_row for skip in block.skipped], np.intp), np.nan)
        sys.stdout.write("%.9g\n" * len(lines) % tuple(lines.tolist()))
        rows += len(scores)
        if not sys.stdout.isatty():
            bar.show("scoring", block.progress, rows)
    bar.clear()
