"""What a command checks before it does work whose result replaces a file."""

import contextlib
import os
from collections.abc import Iterable

from pyfmrt.convert import formats
from pyfmrt.errors import InputError
from pyfmrt.util import files

_MODEL_SUFFIXES = (".fmrt", ".model", ".bin")  # so that a damaged model can be replaced
_MIN_LOG_BYTES = 12  # less holds no header and row, as after `touch`


def check_apart(output: str, inputs: Iterable[str]) -> None:
    """Refuses an output that is one of the inputs under any name. "-" is standard input."""
    files.check_replaceable(output)
    for path in inputs:
        with contextlib.suppress(OSError):
            status = os.fstat(0) if path == "-" else os.stat(files.path_text(path))
            if os.path.samestat(status, os.stat(output)):
                raise InputError(f"{files.printable(output)}: the output would overwrite the input")


def check_holds_model(output: str) -> None:
    """A model replaces only a model. If its name is left out before a glob, a log takes that place."""
    if (
        output.lower().endswith(_MODEL_SUFFIXES)
        or not os.path.exists(output)
        or os.path.getsize(output) < _MIN_LOG_BYTES
    ):
        return
    if not formats.holds_model(output):
        raise InputError(f"{files.printable(output)}: this file is no model, and would be overwritten: remove it first")
