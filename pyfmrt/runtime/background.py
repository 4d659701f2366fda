"""Threads that neither hold up nor abort the end of the process.

All are daemons: Python would wait for any other, also in a child of a fork made by C code, where it no longer runs.
But Python ends a daemon wherever it stands, and inside NumPy that aborts the process. So the exit first waits for the
work that is `uninterrupted`, and lets no more begin.
"""

import atexit
import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from pyfmrt.util._sync import Sleeper, fork_count

_EXIT_SECONDS = 60  # after that, a disk that hangs no longer holds up the exit

_working: dict[object, tuple[int, int]] = {}  # the fork count and the thread of each piece of work
_exiting: int | None = None  # the thread that is ending the process
_repeaters: "weakref.WeakSet[Repeater]" = weakref.WeakSet()
_flushes: "weakref.WeakKeyDictionary[Any, Callable[[Any], object]]" = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Once the process is ending, any other thread that comes here ends quietly instead."""
    work, worker = object(), (fork_count(), threading.get_ident())
    if _exiting not in (None, worker[1]) and worker not in list(_working.values()):
        raise SystemExit
    try:
        _working[work] = worker
        yield
    finally:
        _working.pop(work, None)


class Repeater:
    """Calls `work(owner)` at an interval until it returns False, or nothing else refers to the owner."""

    def __init__(self, name: str, work: Callable[[Any], bool], owner: object, seconds: float) -> None:
        self._sleeper, self._forks = Sleeper(), fork_count()
        self._owner = weakref.ref(owner)
        self._thread = threading.Thread(target=self._run, args=(work, seconds), name=name, daemon=True)
        self._thread.start()
        _repeaters.add(self)

    def _run(self, work: Callable[[Any], bool], seconds: float) -> None:
        with self._sleeper:
            while self._sleeper.sleep(seconds) and (owner := self._owner()) is not None:
                with uninterrupted():
                    if not work(owner):
                        return
                del owner

    def stop(self, seconds: float = _EXIT_SECONDS) -> None:
        """Waits for the work under way."""
        if self._forks == fork_count():
            self._sleeper.stop()
            if self._thread.ident != threading.get_ident():
                self._thread.join(seconds)


def begin_work() -> object:
    """For work that is handed to a thread. The exit waits until that thread calls `end_work`."""
    _working[work := object()] = fork_count(), 0
    return work


def end_work(work: object) -> None:
    _working.pop(work, None)


def flush_at_exit(owner: object, flush: Callable[[Any], object]) -> None:
    _flushes[owner] = flush


def _flush_all() -> None:
    for reference in _flushes.keyrefs():
        if (owner := reference()) is not None:
            _flushes[owner](owner)


def _finish_work() -> None:
    global _exiting
    _exiting, deadline = threading.get_ident(), time.monotonic() + _EXIT_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(KeyboardInterrupt):
            if not any(forks == fork_count() and thread != _exiting for forks, thread in list(_working.values())):
                break
            time.sleep(0.002)
    for repeater in list(_repeaters):
        repeater.stop(0.1)
    _flush_all()


atexit.register(_finish_work)
# A child of `multiprocessing` runs only these hooks, as concurrent.futures relies on too.
with contextlib.suppress(RuntimeError):  # the main thread has ended already
    threading._register_atexit(_flush_all)  # type: ignore[attr-defined]
