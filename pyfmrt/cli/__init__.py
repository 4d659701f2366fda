"""The pyfmrt command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import pyfmrt
from pyfmrt.cli import convert, demo, evaluate, inspect, score, serve, train, tune
from pyfmrt.cli.terminal import note

_COMMANDS = {
    "train": train,
    "tune": tune,
    "score": score,
    "eval": evaluate,
    "inspect": inspect,
    "convert": convert,
    "serve": serve,
    "demo": demo,
}
_INTERRUPTED, _BROKEN_PIPE = 130, 141  # as a shell reports those signals


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        note(f"{self.prog}: {message} (see {self.prog} --help)")
        sys.exit(2)


def _parser() -> argparse.ArgumentParser:
    # Without abbreviations, a later option cannot take a spelling that scripts rely on.
    parser = _Parser(prog="pyfmrt", description=pyfmrt.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"pyfmrt {pyfmrt.__version__} ({pyfmrt.simd()})")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=module.__doc__, allow_abbrev=False))
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    options = _parser().parse_args(arguments, argparse.Namespace(arguments=arguments))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
            _COMMANDS[options.command].run(options)
        sys.stdout.flush()
    except pyfmrt.Error as error:
        note(f"pyfmrt: {error}")
    except MemoryError:
        note("pyfmrt: out of memory")
    except KeyboardInterrupt:
        note("pyfmrt: interrupted")
        return _INTERRUPTED
    except OSError as error:  # of standard output: other files raise our own errors
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        if isinstance(error, BrokenPipeError):
            return _BROKEN_PIPE
        note(f"pyfmrt: {error}")
    else:
        return 0
    return 1
