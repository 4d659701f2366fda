"""Locks that a fork waits for, so that a child never inherits a half-made change."""

import os
import threading
import weakref

_registry_lock = threading.RLock()
_locks: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()
_held: "list[threading.RLock]" = []


def new_lock() -> "threading.RLock":
    lock = threading.RLock()
    with _registry_lock:
        _locks.add(lock)
    return lock


def _before_fork() -> None:
    _registry_lock.acquire()
    for lock in list(_locks):
        lock.acquire()
        _held.append(lock)


def _after_fork() -> None:
    while _held:
        _held.pop().release()
    _registry_lock.release()


def _in_child() -> None:
    # A release would leave a lock to a thread that was waiting for it, and that the child does not have.
    for lock in (*_held, _registry_lock):
        lock._at_fork_reinit()  # type: ignore[attr-defined]
    _held.clear()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
