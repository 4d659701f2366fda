"""Convert a model from or to libffm, xLearn, libFM or JSON, or from DeepCTR-Torch, or change its storage."""

import argparse
import os
import sys

from pyfmrt.cli import outputs
from pyfmrt.cli.terminal import note
from pyfmrt.convert import formats
from pyfmrt.convert.contents import Contents
from pyfmrt.convert.options import RATES, Options
from pyfmrt.errors import InputError
from pyfmrt.model import CLASSES
from pyfmrt.settings import LINKS
from pyfmrt.table import layout
from pyfmrt.util import files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", metavar="IN", help="the model to read; - is standard input")
    parser.add_argument("output", metavar="OUT", help="the file to write; - prints the JSON form")
    parser.add_argument("--from", dest="source", choices=formats.READERS, help="detected if not given")
    parser.add_argument("--to", choices=formats.WRITERS, help="by default pyfmrt, or json if OUT ends in .json")
    parser.add_argument("--fields", metavar="NAMES", help="names for the numbered fields, in order, comma-separated")
    parser.add_argument("--dtype", choices=layout.STORAGE_TYPES, help="write a frozen model, which only scores")
    group = parser.add_argument_group("what another tool's file does not record")
    group.add_argument(
        "--norm", dest="normalize", action=argparse.BooleanOptionalAction, help="whether xLearn normalised rows"
    )
    group.add_argument("--config", metavar="JSON", help="the file that describes a DeepCTR-Torch model's columns")
    group.add_argument("--link", choices=LINKS, help="probit for libFM's als, identity for regression")
    group.add_argument("--clip", nargs=2, type=float, metavar=("LOW", "HIGH"), help="libFM's range of targets")
    for name in RATES:
        group.add_argument(f"--{name.replace('_', '-')}", type=float, metavar="X", help="to go on with, as in train")


def _options(given: argparse.Namespace) -> Options:
    fields = None if given.fields is None else [name.strip() for name in given.fields.split(",")]
    rates = {name: rate for name in RATES if (rate := getattr(given, name)) is not None}
    return Options(fields, given.normalize, given.link, given.clip and tuple(given.clip), rates, config=given.config)


def _target(options: argparse.Namespace) -> formats.Target:
    """Checked before the reading, which can take long."""
    if options.output == "-":
        if options.to not in (None, "json"):
            raise InputError(f"only JSON goes to standard output: name a file for {options.to}")
        return formats.target("-", "json", options.dtype)
    outputs.check_apart(options.output, [options.input, *filter(None, [options.config])])
    outputs.check_holds_model(options.output)
    return formats.target(options.output, options.to, options.dtype)


def _summary(contents: Contents) -> str:
    header, settings = contents.header, contents.header.settings
    fields = [f"{len(header.schema.numbers):,} fields"] if settings.field_aware or settings.network else []
    link = f"{settings.rules.link} link"
    return ", ".join([CLASSES[settings.kind].__name__, f"k = {settings.k}", *fields, f"{header.features:,} ids", link])


def run(options: argparse.Namespace) -> None:
    target = _target(options)
    with formats.opened(options.input, options.source, _options(options)) as contents:
        if options.output == "-":
            notes = target.write(sys.stdout.buffer, contents)
        else:
            with files.replacing(options.output) as file:
                notes = target.write(file, contents)
    note(f"read {contents.origin}: {_summary(contents)}")
    for assumption in contents.assumed:
        note(f"assumed: {assumption}")
    if options.output != "-":
        frozen = "" if target.dtype is None else f", frozen to {target.dtype}"
        note(f"wrote {options.output}: {target.format}{frozen}, {os.path.getsize(options.output):,} bytes")
    for advice in notes:
        note(f"note: {advice}")
