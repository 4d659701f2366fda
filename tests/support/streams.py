"""A real Redis server for one test."""

import contextlib
import sys
import tempfile
from pathlib import Path

from benchmarks.redis_server import RedisServer


@contextlib.contextmanager
def running_redis(*options, password=None):
    """Its files are in memory, or waiting for a busy disk would look like an outage."""
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm" if sys.platform == "linux" else None) as folder,
        RedisServer(Path(folder), *options, password=password) as server,
    ):
        yield server
