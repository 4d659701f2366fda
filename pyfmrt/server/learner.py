"""The learner's process: polls, flushes and publishes, and carries out the workers' calls."""

import contextlib
import glob
import json
import os
import signal
import socket
import threading
import time
from typing import Any

from pyfmrt.errors import Error, GuardError, InputError, ModelFileError, PrivacyBudgetError
from pyfmrt.loading import load_scorer
from pyfmrt.runtime.fault_log import FaultLog
from pyfmrt.runtime.runtime import Runtime
from pyfmrt.server.board import Board
from pyfmrt.server.config import Config

_POLL_SECONDS = 0.1
_FLUSH_SECONDS = 1.0  # so that the events folder stays small, however rarely it publishes


class _Calls:
    """A change is flushed and published before it is answered."""

    def __init__(self, runtime: Runtime, config: Config) -> None:
        self._runtime, self._config = runtime, config

    def publish(self) -> int:
        self._runtime.flush()
        return self._runtime.publish(self._config.feed, max_shift=self._config.max_shift)

    def stats(self) -> dict[str, Any]:
        return self._runtime.stats()

    def forget(self, field: Any, token: Any) -> dict[str, Any]:
        self._runtime.forget(field, token)
        return {"version": self.publish()}

    def rollback(self, version: Any) -> dict[str, Any]:
        return {"version": self._runtime.rollback(self._config.feed, version)}

    def model(self, path: str, since: float | None, force: bool) -> dict[str, Any]:
        try:
            model = load_scorer(path)
        except ModelFileError as error:
            raise InputError(str(error).replace(path, "the body", 1)) from None
        self._runtime.replace_model(model, since=since, force=force)
        return {"version": self.publish()}

    def answer(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError, json.JSONDecodeError), connection, connection.makefile("rb") as file:
            name, arguments = json.loads(file.readline())
            try:
                status, answer = 200, getattr(self, name)(**arguments)
            except Error as error:
                is_refused = isinstance(error, InputError | PrivacyBudgetError)
                status, answer = (
                    409 if isinstance(error, GuardError) else 400 if is_refused else 503,
                    {"error": str(error)},
                )
            connection.sendall(json.dumps([status, answer]).encode())

    def listen(self, listener: socket.socket) -> None:
        while True:
            threading.Thread(target=self.answer, args=(listener.accept()[0],), daemon=True).start()


def _events_of(runtime: Runtime) -> str | None:
    return runtime._state.options.events


def _opened(config: Config, state: str) -> Runtime:
    """Events go where the command says, or else where the state remembers, or else to a folder in it."""
    initial, options = None if config.initial is None else load_scorer(config.initial), config.options or {}
    own = os.path.join(state, "events")
    if config.events is None and glob.glob(os.path.join(glob.escape(state), "checkpoint-*")):
        runtime = Runtime(state, initial, **options)
        remembered = _events_of(runtime)
        has_moved = os.path.isdir(own) and os.path.basename(remembered or "") == "events"
        if remembered == os.path.realpath(own) or (remembered is not None and not has_moved):
            return runtime
        runtime.close()
    return Runtime(state, initial, events=config.events or own, **options)


def run(config: Config, board: Board, listener: socket.socket) -> None:
    assert config.state is not None
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    with _opened(config, config.state) as runtime:
        board.learner["stats"] = json.dumps({"events": _events_of(runtime)}).encode()
        calls, faults = _Calls(runtime, config), FaultLog("errors")
        calls.publish()
        threading.Thread(target=calls.listen, args=(listener,), daemon=True).start()
        board.learner["heartbeat"] = flushed = published = time.monotonic()
        while not signals:
            time.sleep(min(_POLL_SECONDS, config.publish_every))
            try:
                runtime.poll()
            except (ModelFileError, PrivacyBudgetError) as error:
                faults.report("errors", error)
            board.learner["heartbeat"] = now = time.monotonic()
            with contextlib.suppress(ModelFileError):  # the Runtime has logged and counted it
                if now >= published + config.publish_every:
                    flushed = published = now
                    calls.publish()
                elif now >= flushed + _FLUSH_SECONDS:
                    flushed = now
                    runtime.flush()
        with contextlib.suppress(ModelFileError, PrivacyBudgetError):
            runtime.poll()
