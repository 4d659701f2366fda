"""What can be done early when Python forks. After any other fork, `ForkAware` catches up at the next call."""

import os
import threading
import weakref

from pyfmrt.util._sync import ForkAware

_registered: "weakref.WeakKeyDictionary[ForkAware, threading.RLock | None]" = weakref.WeakKeyDictionary()
_held: "dict[int, list[threading.RLock]]" = {}  # by the thread that forks


def register(holder: ForkAware, lock: "threading.RLock | None" = None) -> None:
    """A child renews the holder at once. A fork waits for `lock`, so that the child inherits no half-made change."""
    _registered[holder] = lock


def _holders() -> list[ForkAware]:
    return [holder for reference in _registered.keyrefs() if (holder := reference()) is not None]


def _before_fork() -> None:
    held = _held[threading.get_ident()] = []
    for lock in filter(None, map(_registered.get, _holders())):
        lock.acquire()
        held.append(lock)


def _in_parent() -> None:
    for lock in _held.pop(threading.get_ident()):
        lock.release()


def _in_child() -> None:
    _held.clear()
    for holder in _holders():
        holder._check_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
