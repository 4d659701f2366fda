"""Finds the examples of the manual, and runs a page's as its reader would: in order, in one folder."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from support.helpers import ROOT
from support.servers import Server

DOCS = ROOT / "docs"
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# These install or compile the package. Their targets and extras are checked, but they are not run again.
BUILDING = re.compile(r"^(?:make|pip) .*$", re.MULTILINE)
ADDRESS = "localhost:8080"
_SHELL = f"""
set -euo pipefail
python() {{ {shlex.quote(sys.executable)} "$@"; }}
pyfmrt() {{ python -m pyfmrt "$@"; }}
curl() {{ command curl --silent --show-error --fail-with-body --noproxy '*' "$@"; }}
"""


class Block(NamedTuple):
    language: str
    code: str
    line: int


def blocks_of(page, *languages):
    text = page.read_text()
    found = (Block(block[1], block[2], text.count("\n", 0, block.start(2))) for block in _BLOCK.finditer(text))
    return [block for block in found if not languages or block.language in languages]


def shell(code, **options):
    """Returns what the commands printed."""
    result = subprocess.run(["bash", "-c", _SHELL + code], capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{code}\n{result.stdout}\n{result.stderr}"
    return result.stdout


class Reader(contextlib.ExitStack):
    """It works in the current folder. A server takes a free port, which then stands for the manual's."""

    def __init__(self):
        super().__init__()
        self.server, self.names = None, {}

    def follow(self, page):
        for block in blocks_of(page, "python", "sh"):
            if block.language == "python":
                self._run_python(page, block)
            elif block.code.startswith("pyfmrt serve "):
                self.server = self.enter_context(Server(Path.cwd(), *shlex.split(block.code)[2:]))
            else:
                self._run_shell(BUILDING.sub("", block.code))

    def _run_python(self, page, block):
        """A learner's endless loop goes round twice. The traceback has the page's name and line."""
        code = "\n" * block.line + block.code.replace("while True:", "for _ in range(2):")
        exec(compile(code, os.fspath(page), "exec"), self.names)

    def _run_shell(self, code):
        if ADDRESS in code:
            assert self.server, "this example needs a server, and none was started"
            code = code.replace(ADDRESS, f"127.0.0.1:{self.server.port}")
        print(shell(code))


def shorten_sleep():
    sleep = time.sleep
    time.sleep = lambda seconds: sleep(min(seconds, 0.1))
