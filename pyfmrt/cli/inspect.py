"""Show what is in a model file."""

import argparse
import dataclasses
from collections.abc import Iterator

import numpy as np

from pyfmrt import container, layout, modelfile
from pyfmrt.cli.terminal import print_table
from pyfmrt.header import Header, holds_recommender, holds_switch
from pyfmrt.recommender import recommenderfile
from pyfmrt.switch import switchfile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")


def _facts(header: Header, size: int, id_counts: list[int]) -> Iterator[tuple[str, object]]:
    settings = header.settings
    yield "format version", container.VERSION
    yield "bytes", f"{size:,}"
    yield "model", f"{settings.kind.upper()}, k = {settings.k}, {settings.task}"
    yield "weights", header.dtype + (", with optimiser state" if header.has_state else ", frozen")
    yield "features", f"{header.features:,}"
    yield "rows learned", f"{header.totals['rows']:,}"
    yield "bias", f"{header.totals['bias']:.6g}"
    yield "pair_scale", f"{header.totals['pair_scale']:.6g}"
    yield "optimizer", settings.optimizer
    if penalties := header.totals.get("penalties"):
        yield "L2 of the bias", f"{penalties['bias']:.6g}"
        yield "L2 of the linear weights", f"{penalties['linear']:.6g}"
        yield "L2 of the factors", " ".join(f"{strength:.6g}" for strength in penalties["factors"])
    others = {
        name: value for name, value in settings.to_map().items() if name not in ("kind", "k", "rules", "optimizer")
    }
    yield from {**dataclasses.asdict(settings.rules), **others}.items()
    for name, value in header.metadata.items():
        yield f"metadata {name}", value
    yield "fields", len(header.schema.numbers)
    for name, number in header.schema.numbers.items():
        kind = header.schema.fields[number].kind
        yield f"  {name}", kind if id_counts[layout.NO_FIELD] and kind == "id" else f"{kind}, {id_counts[number]:,} ids"


def run(options: argparse.Namespace) -> None:
    with modelfile.opened(options.model) as file:
        stored = container.Reader(file).header
        if holds_switch(stored) or holds_recommender(stored):
            print_table((switchfile if holds_switch(stored) else recommenderfile).facts(file))
            return
        reader, header = modelfile.read_header(file, verify=True)
        _, fields = modelfile.read_features(reader, header)
    print_table(_facts(header, reader.size, np.bincount(fields, minlength=layout.NO_FIELD + 1).tolist()))
