"""What the workers see of each other while the supervisor changes it."""

import subprocess
import time
from types import SimpleNamespace

from pyfmrt.server import board, supervisor


def test_a_worker_that_is_reaped_meanwhile_does_not_seem_to_lack_a_version(tmp_path, monkeypatch):
    shared = board.Board(str(tmp_path), 2)
    shared.workers["pid"], shared.workers["heartbeat"], shared.workers["version"] = 1, time.monotonic(), 7
    child = supervisor._Child(SimpleNamespace(workers=2), 0, shared.slots[0], None)
    child.process = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    monkeypatch.setattr(board, "time", SimpleNamespace(monotonic=lambda: child.reap() or time.monotonic()))
    assert set(shared.up()["version"].tolist()) == {7}
    monkeypatch.undo()
    assert len(shared.up()) == 1
