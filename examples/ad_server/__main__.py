"""Starts a bidder with several worker processes on loopback, and is their learner. Needs uvicorn."""

import argparse
import importlib.util
import logging
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

from learner import learn_until, open_runtime

import pyfmrt


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python examples/ad_server", description=__doc__)
    parser.add_argument("folder", type=Path, help="for the state, the feed and the events; a restart goes on from it")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--click-window", type=float, default=2, metavar="SECONDS")
    options = parser.parse_args()
    if importlib.util.find_spec("uvicorn") is None:
        parser.error("the example needs a server: pip install uvicorn")
    return options


def start_workers(options: argparse.Namespace) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-m", "uvicorn", "bidder:Bidder", "--factory", "--app-dir", str(Path(__file__).parent)]
    command += ["--host", "127.0.0.1", "--port", str(options.port), "--workers", str(options.workers)]
    command += ["--lifespan", "on", "--no-access-log"]
    return subprocess.Popen(command, env={**os.environ, "AD_SERVER_FOLDER": str(options.folder.resolve())})


def main() -> int:
    options, stop = parse_options(), threading.Event()
    logging.basicConfig(format="%(name)s: %(message)s")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    with open_runtime(options.folder, options.click_window) as runtime:
        runtime.publish(options.folder / "feed")
        workers = start_workers(options)
        try:
            learn_until(lambda: stop.is_set() or workers.poll() is not None, runtime, options.folder / "feed")
        finally:
            workers.terminate()
            workers.wait()
    return 0 if stop.is_set() else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except pyfmrt.Error as error:
        sys.exit(str(error))
