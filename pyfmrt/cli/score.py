"""Print one score for each row.

A skipped row prints nan, so that the scores stay in line with the rows.
"""

import argparse
import sys

import numpy as np

from pyfmrt.cli import reading
from pyfmrt.cli.terminal import ProgressBar, one_line, printable
from pyfmrt.data.sources import open_source
from pyfmrt.loading import load_scorer
from pyfmrt.passes.scoring import scored_blocks
from pyfmrt.scorer import engine_of
from pyfmrt.util.parallel import checked_threads


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="the model file")
    reading.add_arguments(parser)
    parser.add_argument("--raw", action="store_true", help="print logits, not probabilities")
    parser.add_argument("--tag", metavar="COL", help="print this column after each score; _tag is Vowpal Wabbit's tag")
    parser.add_argument("--threads", type=int, default=1, metavar="N", help="how many threads score")


def _tag_text(value: object) -> str:
    text = "" if value is None or value != value else str(value)
    return text if text.isprintable() else one_line(text)


def run(options: argparse.Namespace) -> None:
    model = load_scorer(options.model, scoring_only=True)
    source = open_source(reading.read_to_score(options, model, by=options.tag))
    bar, rows = ProgressBar(), 0
    for block, scores in scored_blocks(engine_of(model), source, checked_threads(options.threads), raw=options.raw):
        # A skipped row gets a line too, or every later score would stand beside the wrong row.
        skipped = np.array([skip.before_row for skip in block.skipped], np.intp)
        numbers = np.insert(scores, skipped, np.nan).tolist()
        if block.groups is None:
            sys.stdout.write("%.9g\n" * len(numbers) % tuple(numbers))
        else:
            tags = np.insert(np.fromiter(map(_tag_text, block.groups), object, len(scores)), skipped, "")
            sys.stdout.write(printable("".join(map("{:.9g}\t{}\n".format, numbers, tags))))
        rows += len(scores)
        if not sys.stdout.isatty():
            bar.show("scoring", block.progress, rows)
    bar.clear()
