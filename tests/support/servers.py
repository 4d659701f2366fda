"""`pyfmrt serve` on a free port of loopback."""

import contextlib
import http.client
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from support.runtimes import wait_until


class Server:
    def __init__(self, folder, *arguments, token=None):
        environment = {name: value for name, value in os.environ.items() if name != "PYFMRT_TOKEN"}
        environment |= {"PYFMRT_TOKEN": token} if token else {}
        command = [sys.executable, "-m", "pyfmrt", "serve", *map(str, arguments), "--port", "0"]
        self.log = folder / "server.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, cwd=folder, env=environment, stderr=log, start_new_session=True)

    def __enter__(self):
        try:
            wait_until(lambda: "serving on" in self.log.read_text() or self.process.poll() is not None)
            assert self.process.poll() is None, self.log.read_text()
        except BaseException:
            self.kill()
            raise
        self.port = int(self.log.read_text().partition("serving on")[2].split()[0].rpartition(":")[2])
        return self

    def __exit__(self, *_):
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        self.kill()
        assert "Traceback" not in self.log.read_text(), self.log.read_text()

    def kill(self):
        """Every process of the server."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def children(self):
        """The learner first, if there is one and it has never died."""
        return list(map(int, Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text().split()))

    def connection(self):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60))

    def request(self, path, body=None, method=None, **headers):
        """The status and the answer. A body that is not bytes is sent as JSON."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"} | {
            name.replace("_", "-"): text for name, text in headers.items()
        }
        with self.connection() as connection:
            connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
            response = connection.getresponse()
            text = response.read().decode()
        return response.status, json.loads(text) if "json" in response.headers["content-type"] else text

    def ok(self, *arguments, **keywords):
        status, answer = self.request(*arguments, **keywords)
        assert status == 200, answer
        return answer

    def await_stats(self, **expected):
        wait_until(lambda: self.ok("/v1/stats").items() >= expected.items())
