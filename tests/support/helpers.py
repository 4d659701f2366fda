"""Helpers that several test modules use."""

import contextlib
import os
import pickle
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SANITIZED = os.environ.get("PYFMRT_CHECKED") == "1"
_SLOWDOWN = 5 if SANITIZED else 1


def bytes_of(model):
    """The model's file, without the disk."""
    return pickle.dumps(model)


def file_of(model):
    """Exactly what `save` would write."""
    return model.__reduce__()[1][0]


@contextlib.contextmanager
def repeating(*jobs):
    """Repeats each job on a thread of its own, at least once, until the block ends. Their errors are raised."""
    stop = threading.Event()

    def repeat(job):
        while True:
            for _ in range(10):
                job()
                if stop.is_set():
                    return
            time.sleep(0.001)  # or each file operation of the main thread would wait its turn for the GIL

    with ThreadPoolExecutor(len(jobs)) as pool:
        futures = [pool.submit(repeat, job) for job in jobs]
        try:
            yield
        finally:
            stop.set()
    for future in futures:
        future.result()


def run(*arguments, stdin=None, env=None, timeout=120):
    """A new Python process that imports this checkout's pyfmrt and test helpers."""
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT, *(ROOT / "tests" / folder for folder in ("", "fuzz", "table"))])),
        **(env or {}),
    }
    command = [sys.executable, *map(str, arguments)]
    timeout *= _SLOWDOWN
    return subprocess.run(command, input=stdin, capture_output=True, text=True, env=environment, timeout=timeout)


def run_python(code, *arguments, **options):
    """Runs the code in a new process, and returns what it printed."""
    result = run("-c", textwrap.dedent(code), *arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def run_cli(*arguments, **options):
    return run("-m", "pyfmrt", *arguments, **options)


def cap_memory(extra_bytes):
    """For use inside run_python: from here on the process may map only this much more. Linux only."""
    import ctypes
    import resource

    ctypes.CDLL(None).mallopt(-8, 1)  # M_ARENA_MAX: each thread's own arena would map 64 MiB that it does not use
    with open("/proc/self/statm") as file:
        size = int(file.read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    resource.setrlimit(resource.RLIMIT_AS, (size + extra_bytes, size + extra_bytes))
