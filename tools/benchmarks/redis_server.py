"""A real Redis or Valkey server on a free loopback port, for the tests and the benchmark."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any
from urllib.parse import quote

_LINKS = [Path(sys.executable).parent, Path(__file__).parents[2] / ".venv" / "bin"]  # of tools/install-redis
_PATH = os.pathsep.join([*map(str, _LINKS), *os.get_exec_path()])
PROGRAM = shutil.which("redis-server", path=_PATH) or shutil.which("valkey-server")
KEEPS_ALL = ("--appendonly", "yes", "--appendfsync", "always")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class RedisServer:
    """It keeps nothing on disk unless `options` say so."""

    def __init__(self, folder: Path, *options: str, password: str | None = None) -> None:
        import redis

        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.port = folder, free_port()
        self._options = [*options, *(["--requirepass", password] if password else [])]
        login = f":{quote(password, safe='')}@" if password else ""
        self.url = f"redis://{login}127.0.0.1:{self.port}/0?stream=ads"
        pool = redis.ConnectionPool(host="127.0.0.1", port=self.port, password=password, protocol=2)
        self.client: Any = redis.Redis(connection_pool=pool)
        self.start()

    def start(self) -> None:
        import redis

        assert PROGRAM, "no redis-server or valkey-server was found: `make test` installs one"
        place = ["--bind", "127.0.0.1", "--port", str(self.port), "--dir", str(self.folder), "--logfile", "log"]
        self.process = subprocess.Popen([PROGRAM, *place, "--save", "", *self._options])
        deadline = time.monotonic() + 30
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(redis.ConnectionError):
                if self.client.info("server")["process_id"] == self.process.pid and self.client.ping():
                    return
            time.sleep(0.005)
        self.kill()
        raise RuntimeError((self.folder / "log").read_text())

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self.client.connection_pool.disconnect()

    def __enter__(self) -> "RedisServer":
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
