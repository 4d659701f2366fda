"""Show what is in a model file."""

import argparse
import dataclasses
from collections.abc import Iterator

import numpy as np

from pyfmrt.cli.private import budget_text
from pyfmrt.cli.terminal import print_table
from pyfmrt.ledger import Ledger
from pyfmrt.model import CLASSES
from pyfmrt.optimizers import Private
from pyfmrt.recommender import recommenderfile
from pyfmrt.rows.kinds import described
from pyfmrt.storage import container, modelfile
from pyfmrt.storage.container import Reader
from pyfmrt.storage.header import Header, holds_recommender, holds_switch
from pyfmrt.switch import switchfile
from pyfmrt.table import layout
from pyfmrt.table.network import Weights

Facts = Iterator[tuple[str, object]]
_SHOWN_APART = ("kind", "k", "rules", "optimizer", "network")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")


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
        uncounted = settings.buckets or (id_counts[layout.NO_FIELD] and kind == "id")  # such features have no field
        yield f"  {name}", kind if uncounted else f"{kind}, {id_counts[number]:,} ids"


def run(options: argparse.Namespace) -> None:
    with modelfile.opened(options.model) as file:
        stored = container.Reader(file).header
        if holds_switch(stored) or holds_recommender(stored):
            print_table((switchfile if holds_switch(stored) else recommenderfile).facts(file))
            return
        reader, header = modelfile.read_header(file, verify=True)
        _, fields = modelfile.read_features(reader, header)
    print_table(_facts(header, reader, np.bincount(fields, minlength=layout.NO_FIELD + 1).tolist()))
