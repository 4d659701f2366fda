"""Threads for batches. None outlives its call, so a process may fork between calls."""

import itertools
import queue
import threading
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

from pyfmrt.util import checks

Item = TypeVar("Item")
_MAX_THREADS = 1024


def checked_threads(threads: object) -> int:
    return checks.whole_number("threads", threads, 1, _MAX_THREADS)


def run_slices(work: Callable[[int, int], None], start: int, stop: int, step: int, threads: int) -> None:
    """Calls work(low, high) on slices handed out in order. Between two slices, Python sees Ctrl-C."""
    lows = itertools.count(start, step)
    failures: list[BaseException] = []

    def take_slices() -> None:
        try:
            while not failures and (low := next(lows)) < stop:
                work(low, min(low + step, stop))
        except BaseException as failure:
            failures.append(failure)

    helpers = []
    try:
        for _ in range(min(threads, -(-(stop - start) // step)) - 1):
            helpers.append(threading.Thread(target=take_slices, name="pyfmrt-batch", daemon=True))
            try:
                helpers[-1].start()
            except RuntimeError:  # the system allows no more threads; those that there are share the work
                break
        take_slices()
    except BaseException as failure:
        failures.append(failure)
    for helper in helpers:
        while helper.is_alive():
            try:
                helper.join()
            except BaseException as failure:  # it stops after its slice, and must not outlive the call
                failures.append(failure)
    if failures:
        raise failures[0]


def ahead(items: Iterable[Item], threads: int) -> Generator[Item, None, None]:
    """The same items. With more than one thread, the next is made while the caller works on this one."""
    if threads == 1:
        yield from items
        return
    source, done = iter(items), object()
    made: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    def make_next() -> None:
        try:
            made.put((next(source, done), None))
        except BaseException as failure:
            made.put((done, failure))

    make_next()
    while True:
        item, failure = made.get()
        if failure is not None:
            raise failure
        if item is done:
            return
        maker = threading.Thread(target=make_next, name="pyfmrt-reader", daemon=True)
        try:
            maker.start()
        except RuntimeError:
            yield item
            make_next()
            continue
        try:
            yield item
        finally:
            maker.join()
