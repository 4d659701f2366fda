"""What the workers see of each other while the supervisor changes it."""

import subprocess
import time
from types import SimpleNamespace

import numpy as np

from pyfmrt.server import supervisor
from pyfmrt.server.board import Board


def test_a_worker_that_is_reaped_just_after_it_was_counted_does_not_seem_to_lack_a_version(tmp_path):
    class ReapedWhenSelected(np.ndarray):
        def __getitem__(self, key):
            if isinstance(key, np.ndarray) and child.process:
                child.reap()
            return np.asarray(self)[key]

    board = Board(str(tmp_path), 2)
    board.workers["pid"], board.workers["heartbeat"], board.workers["version"] = 1, time.monotonic(), 7
    child = supervisor._Child(SimpleNamespace(workers=2), 0, board.slots[0], None)
    child.process = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    board.workers = board.workers.view(ReapedWhenSelected)
    assert board.up()["version"].tolist() == [7, 7]
    assert len(board.up()) == 1
