"""Whole programs, ours and the peers', timed from start to exit."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

# A child's peak memory starts at its parent's, so each is started by a small process of its own.
_LAUNCH = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
output = subprocess.run(sys.argv[1:], check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(json.dumps([time.perf_counter() - start, peak, output]))
"""
_XLEARN_PACKAGE = """
import sys, xlearn
kind, k, epochs, data, output = sys.argv[1:]
model = getattr(xlearn, "create_" + kind)()
model.setTrain(data)
model.fit({"task": "binary", "k": int(k), "epoch": int(epochs), "nthread": 1}, output)
"""


class Run(NamedTuple):
    seconds: float
    peak_bytes: int
    output: str

    @property
    def last_epoch_seconds(self) -> float:
        """From a peer's own table of epochs, whose lines end in the epoch's number, its loss and a time."""
        plain = re.sub(r"\x1b\[\d*m", "", self.output)
        times = [float(time) for time in re.findall(r"\d+ +\d\.\d+ +(\d+\.\d+) *$", plain, re.MULTILINE)]
        return times[-1] - times[-2] if "tr_time" in plain else times[-1]  # libffm prints running totals


def launch(command: list[str]) -> Run:
    environment = {"USER": "bench", **os.environ}  # xLearn crashes without it
    printed = subprocess.check_output([sys.executable, "-c", _LAUNCH, *command], env=environment)
    return Run(*json.loads(printed))


def peer_commands(kind: str, k: int, epochs: int, data: Path, output: Path) -> dict[str, list[str]]:
    """How each peer that is installed trains on one thread, with its default settings."""
    commands = {}
    if shutil.which("xlearn_train"):
        task = {"fm": 1, "ffm": 2}[kind]
        options = ["-s", task, "-k", k, "-e", epochs, "-nthread", 1, "-m", output, "-l", output.with_suffix(".log")]
        commands["xLearn, from source"] = ["xlearn_train", data, *options]
    if importlib.util.find_spec("xlearn"):
        commands["xLearn, from PyPI"] = [sys.executable, "-c", _XLEARN_PACKAGE, kind, k, epochs, data, output]
    if kind == "ffm" and shutil.which("ffm-train"):
        commands["libffm"] = ["ffm-train", "-k", k, "-t", epochs, "-s", 1, data, output]
    return {name: list(map(str, command)) for name, command in commands.items()}


def launch_peer(command: list[str], data: Path) -> Run:
    """Peers cache the parsed file beside it, or in the current folder. Each starts without that cache."""
    before = os.getcwd()
    os.chdir(data.parent)
    try:
        return launch(command)
    finally:
        os.chdir(before)
        data.with_name(data.name + ".bin").unlink(missing_ok=True)
