"""Starts the learner and the workers, starts them again when they die, and stops them in bounded time."""

import contextlib
import glob
import json
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

from pyfmrt.errors import Error
from pyfmrt.runtime import system
from pyfmrt.server.board import Board, stats_of
from pyfmrt.server.config import DRAIN_SECONDS, VARIABLE, Config

_TICK_SECONDS = 0.02
_CLOSE_SECONDS = 15  # for the learner's last flush. After that it is killed, and reads its events again
_HUNG_SECONDS = 30  # of a worker's silence
_MIN_DELAY, _MAX_DELAY = 0.1, 10  # seconds before a restart, which double while a child keeps dying
_PREFIX = "pyfmrt-run"
_log = logging.getLogger("pyfmrt")


@contextlib.contextmanager
def run_folder() -> Iterator[str]:
    """A private temporary folder. Those of servers that were killed are swept away."""
    for left in glob.glob(os.path.join(glob.escape(tempfile.gettempdir()), _PREFIX + "*")):
        with contextlib.suppress(OSError), system.Handle(left, os.O_RDONLY | os.O_DIRECTORY) as handle:
            if os.path.exists(os.path.join(left, "board")) and handle.try_lock():
                shutil.rmtree(left)
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as folder, system.locked_folder(folder, "it is in use"):
        yield folder


class _Child:
    def __init__(self, config: Config, number: int, slot: Any, listener: socket.socket) -> None:
        self.config, self._number, self.slot, self._listener = config, number, slot, listener
        self.name = "the learner" if number == config.workers else f"worker {number}"
        self._delay, self._due = _MIN_DELAY, 0.0
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        """A child stops when its standard input ends, as it does if the supervisor is killed."""
        descriptor = self._listener.fileno()
        # With this path, so that nothing in the working folder is imported that this process would not import.
        code = f"import sys; sys.path[:] = {sys.path!a}; from pyfmrt.server.child import main; main()"
        told = json.dumps(
            [self.config._asdict(), self._number, descriptor]
        )  # not on the command line: a URL's password
        self.process = subprocess.Popen(
            [sys.executable, "-c", code],
            stdin=subprocess.PIPE,
            pass_fds=[descriptor],
            env=os.environ | {VARIABLE: told},
        )
        self.slot["pid"] = self.process.pid

    def cause_of_death(self) -> str:
        assert self.process is not None
        told, self.slot["stats"] = stats_of(self.slot).get("error"), b""
        return told or f"{self.name} has died with status {self.process.returncode}"

    def has_died(self) -> bool:
        return self.process is not None and self.process.poll() is not None

    def reap(self) -> None:
        assert self.process is not None and self.process.stdin is not None
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()
        # Its version stays, for a worker that has just counted it as up.
        self.process, self.slot["pid"], self.slot["heartbeat"] = None, 0, 0

    def keep_alive(self) -> None:
        now, is_worker = time.monotonic(), self._number < self.config.workers
        if self.process is None:
            if now >= self._due:
                self.slot["restarts"] += 1
                self.start()
        elif self.has_died() or (is_worker and 0 < self.slot["heartbeat"] < now - _HUNG_SECONDS):
            _log.warning("%s; starting it again", self.cause_of_death() if self.has_died() else f"{self.name} hangs")
            had_started = self.slot["heartbeat"] > 0
            self._delay = _MIN_DELAY if had_started else min(2 * self._delay, _MAX_DELAY)
            self._due, self.config = now + self._delay, self.config._replace(initial=None)
            self.reap()


def _stop(children: list[_Child], seconds: float) -> None:
    running, deadline = [child for child in children if child.process is not None], time.monotonic() + seconds
    for child in running:
        assert child.process is not None
        child.process.terminate()
    while not all(child.has_died() for child in running) and time.monotonic() < deadline:
        time.sleep(_TICK_SECONDS)
    for child in running:
        child.reap()


def supervise(config: Config, listener: socket.socket, announce: Callable[[], None]) -> None:
    """Until SIGTERM, SIGINT or SIGHUP. Raises if a child cannot start the first time."""
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGTERM:  # as under nohup
            signal.signal(number, lambda received, _: signals.append(received))
    board = Board(config.folder, config.workers)
    with socket.socket(socket.AF_UNIX) as control:
        workers = [_Child(config, number, board.slots[number], listener) for number in range(config.workers)]
        learners = [] if config.state is None else [_Child(config, config.workers, board.learner, control)]
        if learners:
            control.bind(config.learner_address)
            control.listen(128)
        try:
            for group in (learners, workers):
                for child in () if signals else group:
                    child.config = config._replace(events=config.events or stats_of(board.learner).get("events"))
                    child.start()
                while not signals and not all(child.slot["heartbeat"] for child in group):
                    if dead := [child for child in group if child.has_died()]:
                        raise Error(dead[0].cause_of_death())
                    time.sleep(_TICK_SECONDS)
            if not signals:
                announce()
            while not signals:
                for child in learners + workers:
                    child.keep_alive()
                time.sleep(_TICK_SECONDS)
        finally:
            listener.close()
            _stop(workers, DRAIN_SECONDS + 2)
            _stop(learners, _CLOSE_SECONDS)
