"""Exit, signals and forks made by C code, also under real servers."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import textwrap
import urllib.request
from pathlib import Path

import pytest

import pyfmrt
from pyfmrt import Runtime
from pyfmrt.runtime.state import join
from support.helpers import run_python
from support.runtimes import ROWS, new_model, teach, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def runtime(tmp_path):
    with Runtime(tmp_path / "state", pyfmrt.FM(["ad"]), events=tmp_path / "events") as opened:
        opened.publish(tmp_path / "feed")
        yield opened


def test_a_process_ends_while_its_daemon_threads_send_and_refresh(runtime, tmp_path):
    script = """
        import itertools, sys, threading, time, pyfmrt
        replica = pyfmrt.Replica(sys.argv[1], events=sys.argv[2])
        def requests():
            for number in itertools.count():
                replica.impression(number, {"ad": "a"})
                replica.refresh()
        threading.Thread(target=requests, daemon=True).start()
        time.sleep(0.05)
        replica.click("last")
    """
    run_python(script, tmp_path / "feed", tmp_path / "events")
    runtime.poll()
    assert runtime.stats()["clicks"] == 1


def test_a_signal_handler_may_close_a_replica_in_the_middle_of_a_request(runtime, tmp_path):
    script = """
        import itertools, os, signal, sys, pyfmrt
        for trial in range(20):
            if not (child := os.fork()):
                replica = pyfmrt.Replica(sys.argv[1], events=sys.argv[2])
                replica.click(trial)
                signal.signal(signal.SIGALRM, lambda *_: (replica.close(), os._exit(0)))
                signal.setitimer(signal.ITIMER_REAL, 0.002 * (trial + 1))
                for number in itertools.count():
                    replica.impression(f"{trial}-{number}", {"ad": "a"})
            assert os.waitpid(child, 0)[1] == 0
    """
    run_python(script, tmp_path / "feed", tmp_path / "events")
    runtime.poll()
    assert runtime.stats()["clicks"] == 20


def test_a_signal_handler_may_close_a_runtime_in_the_middle_of_a_change(tmp_path, monkeypatch):
    def handler(_):
        for change in (lambda: runtime.learn(ROWS[0], 1), runtime.checkpoint):
            with pytest.raises(pyfmrt.Error, match="signal handler"):
                change()
        runtime.close()
        raise SystemExit

    runtime = teach(Runtime(tmp_path, new_model()), 0, 10)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(join.Join, "mark", handler)
        runtime.remove_field("site")
    with Runtime(tmp_path) as again:
        assert (again.stats()["rows"], "site" in again.fields) == (10, True)


def test_a_fork_made_by_c_code_finds_no_thread_of_ours_at_work(runtime, tmp_path):
    script = """
        import ctypes, os, signal, sys, pyfmrt
        libc, replica = ctypes.PyDLL(None), pyfmrt.Replica(sys.argv[1], events=sys.argv[2], refresh_every=0.001)
        for trial in range(10):
            replica.click(f"parent {trial}")
            libc.usleep(20_000)  # with the GIL, so that the threads are asking for it
            if not (child := libc.fork()):
                libc.alarm(20)
                replica.click(f"child {trial}")
                sys.exit(0)
            assert os.waitpid(child, 0)[1] == 0
    """
    run_python(script, tmp_path / "feed", tmp_path / "events")
    runtime.poll()
    assert runtime.stats()["clicks"] == 20


APPLICATION = """
    import os, pyfmrt
    replica = pyfmrt.Replica("feed", events="events", refresh_every=0.01)
    replica.click("before the fork")

    def application(request, respond):
        replica.impression(request["PATH_INFO"], {"ad": "a"})
        respond("200 OK", [("Content-Type", "text/plain")])
        return [f"{os.getpid()} {replica.version}".encode()]
"""
SERVERS = {
    "uwsgi": "--http-socket fd://{} --module bidder --master --processes 2 --enable-threads --die-on-term "
    f"--max-requests 5 --min-worker-lifetime 0 --virtualenv {sys.prefix}",
    "gunicorn": "--bind fd://{} --preload --workers 2 --max-requests 5 bidder",
}


def is_idle(process):
    """Whether all its threads sleep, or it has ended."""
    try:
        return all(
            stat.read_text().rpartition(")")[2].split()[0] in "SZ"
            for stat in Path(f"/proc/{process}/task").glob("*/stat")
        )
    except OSError:
        return False


@pytest.mark.parametrize("server", SERVERS)
def test_preforked_workers_follow_the_feed_deliver_every_event_and_stop(runtime, tmp_path, server):
    def served_version():
        asked.append(len(asked))
        with opener.open(f"http://127.0.0.1:{listener.getsockname()[1]}/{asked[-1]}", timeout=60) as answer:
            worker, version = map(int, answer.read().split())
        workers.add(worker)
        return version

    (tmp_path / "bidder.py").write_text(textwrap.dedent(APPLICATION))
    asked, workers, opener = [], set(), urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [Path(sys.executable).with_name(server), *SERVERS[server].format(listener.fileno()).split()]
        environment = {**os.environ, "HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}
        process = subprocess.Popen(
            command, cwd=tmp_path, env=environment, pass_fds=[listener.fileno()], start_new_session=True
        )
        try:
            assert served_version() == 1
            runtime.learn({"ad": "a"}, 1)
            runtime.publish(tmp_path / "feed")
            wait_until(lambda: served_version() == 2 and len(workers) > 2)
            wait_until(lambda: all(map(is_idle, workers)))  # uWSGI ends a worker in mid-request without Python's exit
            process.terminate()
            wait_until(lambda: not any(Path(f"/proc/{worker}").exists() for worker in workers))
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:  # both servers may fail to tell a worker that they were just starting
                os.killpg(process.pid, signal.SIGTERM)
            assert process.wait(30) == 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    runtime.poll()
    assert [runtime.stats()[name] for name in ("impressions", "clicks", "event_errors")] == [len(asked), 1, 0]
