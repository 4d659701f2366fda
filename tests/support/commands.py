"""The pyfmrt command, run inside the test's process."""

import contextlib
import io
from typing import NamedTuple

import numpy as np

from pyfmrt import cli


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def scores(self):
        assert self.status == 0, self.err
        return np.array(self.out.split(), float)


def command(*arguments):
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = cli.main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
    out.seek(0)
    return Result(status, out.read(), err.getvalue())


def succeeds(*arguments):
    result = command(*arguments)
    assert result.status == 0, result.err
    return result


def refusal(*arguments):
    """The one line that a command fails with."""
    result = command(*arguments)
    assert result.status != 0
    assert result.err.count("\n") == 1, result.err
    assert result.err.startswith("pyfmrt")
    return result.err


def inspected(path):
    """The lines that `inspect` prints, without their padding."""
    return {" ".join(line.split()) for line in succeeds("inspect", path).out.splitlines()}
