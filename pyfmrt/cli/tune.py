"""Search for the best settings, save that model, and print the train command that makes it.

A setting that is given is not searched. With --resume, only the rates and L2 are. Ctrl-C saves the best model so far.
Private models and --ray are refused.
"""

import argparse
import os
import shlex

from pyfmrt.cli import distributed, private, reading, settings, train
from pyfmrt.cli.terminal import note
from pyfmrt.errors import InputError
from pyfmrt.loading import load_model
from pyfmrt.model import Model
from pyfmrt.optimizers import OPTIMIZERS, Private
from pyfmrt.passes.epochs import checked_epochs
from pyfmrt.tuning.search import METADATA_KEY, PRIVATE, Search
from pyfmrt.tuning.space import SEARCHED, Choice, choice_of

_OWN_FLAGS = ("--trials", "--threads")  # a trial runs on one thread


def add_arguments(parser: argparse.ArgumentParser) -> None:
    train.add_arguments(parser, tuning=True)
    parser.add_argument("--trials", type=int, default=30, metavar="N", help="how many settings to try (default 30)")


def _train_command(arguments: list[str], searched: Choice) -> str:
    """The command line as it was typed, with the settings that were found."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    words, kept = iter(arguments[1:end]), []
    for word in words:
        if word in _OWN_FLAGS:
            next(words)
        elif word.partition("=")[0] not in _OWN_FLAGS:
            kept.append(word)
    for name, value in searched.items():
        kept += ["-k" if name == "k" else f"--{name.replace('_', '-')}", str(value)]
    return shlex.join(["pyfmrt", "train", *kept, *arguments[end:]])


def run(options: argparse.Namespace) -> None:
    if private.is_asked_for(options) or issubclass(OPTIMIZERS[options.optimizer or "adagrad"], Private):
        raise InputError(PRIVATE)
    if distributed.wanted(options):
        raise InputError("tune runs on one machine: tune on a sample, and add --ray to the command that it prints")
    checked_epochs(options.epochs, True)
    resumed, data, valid = train.open_inputs(options)
    fixed = {name for name in SEARCHED if getattr(options, name) is not None}
    if resumed is not None:
        fixed |= {"model", "k"}

    def build(choice: Choice) -> Model:
        chosen = argparse.Namespace(**{**vars(options), **choice})
        if options.resume is None:
            return settings.new_model(chosen, data)
        return settings.resumed_model(chosen, load_model(options.resume), data)

    search = Search(build, fixed if data._readers[0].has_fields else fixed | {"model"}, options.trials, options.threads)
    opening = reading.kind_lines(data, build({})) if resumed is None else []

    def report(line: str) -> None:
        while opening:  # once a trial has ended, so that a refusal stays one line
            note(opening.pop(0))
        note(line)

    model = search.run(data, None, None, valid, options.epochs, report)
    reading.store_options(data, model)
    searched = {name: value for name, value in choice_of(model).items() if name not in fixed}
    model.save(options.output)
    (best,) = (trial["trial"] for trial in model.metadata[METADATA_KEY] if trial["best"])
    note(f"wrote {options.output}: trial {best}, {model.n_features:,} ids, {os.path.getsize(options.output):,} bytes")
    print(_train_command(options.arguments, searched), flush=True)
    if search.interrupted:
        raise KeyboardInterrupt
