"""Check a model file and show what it holds, or list the versions in a feed."""

import argparse
import dataclasses
import datetime
import os
from collections.abc import Iterator

import numpy as np

from pyfmrt.cli.private import budget_text
from pyfmrt.cli.terminal import print_table
from pyfmrt.errors import InputError, ModelFileError
from pyfmrt.ledger import Ledger
from pyfmrt.model import CLASSES
from pyfmrt.optimizers import Private
from pyfmrt.recommender import recommenderfile
from pyfmrt.rows.kinds import described, is_id
from pyfmrt.runtime.feed import listing
from pyfmrt.storage import container, modelfile
from pyfmrt.storage.container import Reader
from pyfmrt.storage.header import Header, holds_recommender, holds_switch
from pyfmrt.switch import switchfile
from pyfmrt.table import layout
from pyfmrt.table.network import Weights
from pyfmrt.util import files

Facts = Iterator[tuple[str, object]]
_SHOWN_APART = ("kind", "k", "rules", "optimizer", "network")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL_OR_FEED", help="a model file, or a feed's folder")


def _network_facts(network: Weights, header: Header) -> Facts:
    shape = network.plan.architecture
    count = np.count_nonzero(network.plan.real(network.fields))
    yield "network", f"hidden {', '.join(map(str, shape.hidden))}; {count:,} weights"
    if any(shape.leaks):
        yield "slopes below zero", ", ".join(f"{leak:.6g}" for leak in shape.leaks)
    if shape.pooled:
        yield "pooled", True
    if unpaired := [name for name, number in header.schema.numbers.items() if number in shape.unpaired]:
        yield "unpaired fields", ", ".join(unpaired)


def _privacy_facts(ledger: Ledger, budget: Private) -> Facts:
    yield "privacy budget", budget_text(budget.epsilon, budget.delta)
    yield "privacy spent", budget_text(*ledger.spent(budget))
    for use, share in (("by fit", ledger.fit_share), ("online", ledger.online_share)):
        if share:
            yield f"  {use}", budget_text(share * budget.epsilon, share * budget.delta)
    yield "noised steps", f"{ledger.steps:,}"
    yield "declared public", ", ".join(budget.public) or "nothing"


def _facts(header: Header, reader: Reader, id_counts: list[int]) -> Facts:
    settings = header.settings
    yield "format version", reader.version
    yield "bytes", f"{reader.size:,}"
    yield "model", f"{CLASSES[settings.kind].__name__}, k = {settings.k}, {settings.task}"
    if settings.network is not None:
        yield from _network_facts(header.totals["network"], header)
    yield "weights", header.dtype + (", with optimiser state" if header.has_state else ", frozen")
    yield "features", f"{header.features:,}"
    if not settings.private:  # or the count is nominal
        yield "rows learned", f"{header.totals['rows']:,}"
    if isinstance(settings.optimizer, Private):
        yield from _privacy_facts(header.totals["ledger"], settings.optimizer)
    yield "bias", f"{header.totals['bias']:.6g}"
    yield "pair_scale", f"{header.totals['pair_scale']:.6g}"
    yield "optimizer", settings.optimizer
    if penalties := header.totals.get("penalties"):
        yield "L2 of the bias", f"{penalties['bias']:.6g}"
        yield "L2 of the linear weights", f"{penalties['linear']:.6g}"
        yield "L2 of the factors", " ".join(f"{strength:.6g}" for strength in penalties["factors"])
    others = {name: value for name, value in settings.to_map().items() if name not in _SHOWN_APART}
    yield from {**dataclasses.asdict(settings.rules), **others}.items()
    for name, value in header.metadata.items():
        yield f"metadata {name}", value
    yield "fields", len(header.schema.numbers)
    for name, number in header.schema.numbers.items():
        kind = described(header.schema.fields[number].kind)
        uncounted = settings.buckets or (id_counts[layout.NO_FIELD] and is_id(kind))  # such features have no field
        yield f"  {name}", kind if uncounted else f"{kind}, {id_counts[number]:,} ids"


def _version_cells(entry: listing.FeedFile) -> list[str]:
    """From its header. A version of the first release has only its file's time."""
    with listing.header_of(entry) as stored:
        facts = {"time": entry.modified, **stored.get("feed", {})}
        time = datetime.datetime.fromtimestamp(0, datetime.timezone.utc) + datetime.timedelta(seconds=facts["time"])
        metrics = [f"{name} {value:.6g}" for name, value in facts.get("metrics", {}).items() if value is not None]
        rows = [f"rows {facts['rows']:,}"] if "rows" in facts else []
        return [f"{time:%Y-%m-%dT%H:%M:%SZ}", *rows, *metrics, *([str(facts["note"])] if "note" in facts else [])]


def _feed_facts(folder: str) -> Facts:
    with files.reporting(folder, ModelFileError):
        entries = listing.entries(folder)
    if not entries:
        raise InputError(f"{files.printable(folder)}: this folder is no feed, or nothing has been published to it")
    for entry in entries:
        try:
            time, *cells = _version_cells(entry)
        except ModelFileError as error:
            time, cells = "damaged".ljust(20), [str(error)]
        kind = f"{'snapshot' if entry.is_snapshot else 'delta':8}  {entry.size:>13,} bytes"
        yield f"version {entry.version}", "  ".join([time, kind, *cells])


def run(options: argparse.Namespace) -> None:
    if os.path.isdir(options.model):
        print_table(_feed_facts(options.model))
        return
    with modelfile.opened(options.model) as file:
        stored = container.Reader(file).header
        if holds_switch(stored) or holds_recommender(stored):
            print_table((switchfile if holds_switch(stored) else recommenderfile).facts(file))
            return
        reader, header = modelfile.read_header(file, verify=True)
        _, fields = modelfile.read_features(reader, header)
    print_table(_facts(header, reader, np.bincount(fields, minlength=layout.NO_FIELD + 1).tolist()))
