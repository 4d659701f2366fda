"""A worker's process: uvicorn on the supervisor's socket, and the thread that follows the feed."""

import asyncio
import contextlib
import logging
import os
import socket
import threading
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvicorn
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from pyfmrt.runtime.events import open_sink
from pyfmrt.runtime.fault_log import FaultLog
from pyfmrt.runtime.replica import Replica
from pyfmrt.runtime.wire.records import Record
from pyfmrt.scorer import Scorer
from pyfmrt.server.board import Board, Slot
from pyfmrt.server.config import DRAIN_SECONDS, Config

_WATCH_SECONDS = 0.05
_REFRESH_SECONDS = 1.0  # also while the folder's time stands still, as it does when a file is copied in place
_MAX_EVENT_BYTES = 256 << 20


class Worker:
    """It refreshes the replica itself, so that an answer names the version that gave its scores."""

    def __init__(self, config: Config, board: Board, number: int) -> None:
        self.config, self.board, self.slot, self._number = config, board, Slot(board, number), number
        self._faults = FaultLog("write_errors")
        self._sink = None if config.events is None else open_sink(config.events, _MAX_EVENT_BYTES, self._faults)
        self._sender, self._stopping = ThreadPoolExecutor(1), threading.Event()
        self._replica = Replica(config.feed, refresh_every=None)
        self._current: tuple[Scorer, int] | None = None
        self._note_version()

    def _note_version(self) -> None:
        if (version := self._replica.version) is not None:
            self._current = self._replica.model, version
        self.slot.record["version"] = version or 0

    def _follow(self) -> None:
        refreshed, changed = 0.0, 0
        while not self._stopping.wait(_WATCH_SECONDS):
            try:
                latest = os.stat(self.config.feed).st_mtime_ns if os.path.isdir(self.config.feed) else 0
                if (is_due := time.monotonic() > refreshed + _REFRESH_SECONDS) or latest != changed:
                    changed = latest
                    self._replica.refresh()
                    self._note_version()
                if is_due:
                    refreshed = time.monotonic()
                    self.slot.post(self.stats())
            except Exception as error:  # out of memory, say: the next round may fare better
                logging.getLogger("pyfmrt").warning("the feed could not be followed: %r", error)

    @property
    def current(self) -> tuple[Scorer, int]:
        """The model and its version."""
        if (current := self._current) is None:
            raise HTTPException(503, "no version has been read from the feed yet")
        return current

    def stats(self) -> dict[str, Any]:
        stats, faults = self._replica.stats(), self._faults.stats()
        stats["write_errors"] += faults["write_errors"]
        stats["last_error"] = faults["last_error"] or stats["last_error"]
        return {**stats, **({} if self._sink is None else self._sink.stats()), "worker": self._number}

    def _deliver(self, events: list[tuple[Record, bool]]) -> bool:
        assert self._sink is not None
        dropped = self._sink.stats()["dropped_events"]
        for event in events:
            self._sink.send(*event)
        return self._sink.drain() and self._sink.stats()["dropped_events"] == dropped

    async def deliver(self, events: list[tuple[Record, bool]]) -> bool:
        """Whether they have all left this process. Each comes with whether the clock dated it."""
        return await asyncio.get_running_loop().run_in_executor(self._sender, self._deliver, events)

    async def _beat(self) -> None:
        while True:
            self.slot.record["heartbeat"] = time.monotonic()
            await asyncio.sleep(1)

    @contextlib.asynccontextmanager
    async def lifespan(self, _: object) -> AsyncIterator[None]:
        """uvicorn raises SIGTERM again once it has stopped, so closing cannot wait for the exit."""
        follower, beating = threading.Thread(target=self._follow, daemon=True), asyncio.create_task(self._beat())
        follower.start()
        yield
        beating.cancel()
        self._stopping.set()
        if self._sink is not None:
            self._sink.close()


def run(app: ASGIApp, listener: socket.socket) -> None:
    settings = uvicorn.Config(
        app,
        lifespan="on",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,  # longer than a proxy's, which would otherwise send on a connection as it closes
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    uvicorn.Server(settings).run([listener])
