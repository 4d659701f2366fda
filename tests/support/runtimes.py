"""Helpers for the tests of Runtime and Replica."""

import contextlib
import ctypes
import errno
import itertools
import json
import os
import pickle
import shutil
import signal
import time
import traceback

import pytest

import pyfmrt
from pyfmrt.data.generated import FIELDS, AdLog

ROWS, CLICKS = AdLog(seed=5, scale=0.05).rows(4000)
_OF_THIS_PROCESS = {
    *("version", "journal_bytes", "unwritten_bytes", "checkpoints", "checkpointing", "bytes", "unknown_fields"),
    *("write_errors", "damaged_checkpoints", "torn_journals", "event_errors", "last_error"),
    *("clock_errors", "outage_polls", "overloads", "outage", "lag_seconds"),
}

needs_linux = pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="reads /proc")


class Clock:
    now = 1.7e9

    def __call__(self):
        return self.now


def logged(folder):
    """The rows of an outcome log."""
    return [json.loads(line) for path in sorted(folder.iterdir()) for line in path.read_bytes().splitlines()]


def new_model(**options):
    return pyfmrt.FFM(FIELDS, **options)


def teach(learner, start, stop):
    for number in range(start, stop):
        learner.learn(ROWS[number], CLICKS[number])
    return learner


def checkpoint_at(runtime, position):
    runtime.flush(position=position)
    runtime.checkpoint()


def scores(scorer, rows=ROWS[::20]):
    return [scorer.score(row) for row in rows]


def state_of(runtime):
    """All that a restart must keep."""
    stats = {name: value for name, value in runtime.stats().items() if name not in _OF_THIS_PROCESS}
    return pickle.dumps(runtime.model), stats


def crashed_copy(folder, name="crashed"):
    """The folder as a kill would leave it now. A checkpoint in the background may rename files under the copy."""
    copy = folder.with_name(name)
    for _ in range(100):
        names = set(os.listdir(folder))
        with contextlib.suppress(shutil.Error):
            shutil.copytree(folder, copy)
            if names == set(os.listdir(copy)) == set(os.listdir(folder)):
                return copy
        shutil.rmtree(copy)
    raise AssertionError("the folder never came to rest")


def flip_byte(path, offset=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if offset is None else offset] ^= 0x55
    path.write_bytes(content)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.005)


def start_child(job, *arguments):
    """Forks, and returns the child's id. Its status is 0 if the job returns."""
    if child := os.fork():
        return child
    status = 1
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(100)
        job(*arguments)
        status = 0
    except BaseException:
        os.write(2, traceback.format_exc().encode())
    finally:
        os._exit(status)


def status_of(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def in_child(job, *arguments):
    assert status_of(start_child(job, *arguments)) == 0


def die_at_call(number):
    """Of those that change files. A write gets half of its bytes out first."""
    calls = itertools.count()

    def counted(name, call):
        def wrapper(*arguments):
            if next(calls) == number:
                if name == "pwrite":
                    call(arguments[0], arguments[1][: len(arguments[1]) // 2], arguments[2])
                os.kill(os.getpid(), signal.SIGKILL)
            return None if name == "fsync" else call(*arguments)  # syncing is slow, and no kill can tell

        return wrapper

    for name in ("pwrite", "fsync", "replace", "link", "unlink", "ftruncate"):
        setattr(os, name, counted(name, getattr(os, name)))


def fail_with(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


@contextlib.contextmanager
def full_disk():
    """Appends get a few bytes out and then fail, and so does finishing a whole file."""
    write = os.pwrite

    def write_a_little(descriptor, data, offset):
        write(descriptor, data[:7], offset)
        fail_with(errno.ENOSPC)()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "pwrite", write_a_little)
        patch.setattr(os, "replace", fail_with(errno.ENOSPC))
        yield


def resident_bytes():
    ctypes.CDLL(None).malloc_trim(0)  # what malloc keeps after a free varies by megabytes
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
