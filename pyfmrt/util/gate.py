"""Lets many calls change a model at once, or one call have it alone."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator

from pyfmrt.errors import InputError
from pyfmrt.util._sync import ForkAware


class Gate(ForkAware):
    """A readers-writer lock that prefers the writer, and that a reader may enter again.

    A call that keeps the GIL from start to end need not enter: it only waits while `is_closed`.
    """

    def __init__(self) -> None:
        self._after_fork()

    def _after_fork(self) -> None:
        self._changed, self._inside = threading.Condition(), Counter[int]()
        self._is_wanted = self.is_closed = False

    def wait(self) -> None:
        self._check_fork()
        with self._changed:
            self._changed.wait_for(lambda: not self.is_closed)

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        self._check_fork()
        changed, inside, thread = self._changed, self._inside, threading.get_ident()
        depth = inside[thread]
        try:
            with changed:
                changed.wait_for(lambda: depth or not self._is_wanted)
                inside[thread] = depth + 1
            yield
        finally:
            if not depth:
                with changed:
                    del inside[thread]
                    changed.notify_all()

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        self._check_fork()
        changed, is_mine = self._changed, False
        if self._inside[threading.get_ident()]:
            raise InputError("a model cannot be reconfigured from inside its own fit or learn_many")
        try:
            with changed:
                changed.wait_for(lambda: not self._is_wanted)
                self._is_wanted = is_mine = True
                changed.wait_for(lambda: not self._inside)
                self.is_closed = True
            yield
        finally:
            if is_mine:
                with changed:
                    self._is_wanted = self.is_closed = False
                    changed.notify_all()
