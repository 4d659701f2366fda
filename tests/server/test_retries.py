"""Labels without an id, in a request that is sent again."""

import contextlib
import os

import pyfmrt
from pyfmrt.runtime.events import event
from pyfmrt.server.board import Board
from pyfmrt.server.retries import identified
from support.runtimes import in_child


def request(time):
    label = event.labelled_row(pyfmrt.FM(["ad"]), {"ad": "a"}, 1, 1, time)
    return [(label, True), (event.outcome("a", "click", 1, time), True), (label, True), ((*label, b"own"), True)]


def ids_of(events):
    return {record[5] for record, _ in events if len(record) == 6} - {b"own"}


def test_only_a_request_that_failed_gets_its_ids_again(tmp_path):
    board = Board(str(tmp_path), 1)
    board.workers["pid"] = os.getpid()
    with identified(request(0), board) as first, identified(request(0), board) as meanwhile:
        assert first[1::2] == request(0)[1::2]
    with contextlib.suppress(OSError), identified(request(1), board) as failed:
        raise OSError
    with identified(request(2), board) as retry:
        assert ids_of(retry) == ids_of(failed)
    with identified(request(3), board) as later:
        assert len(ids_of(first + meanwhile + failed + later)) == 8


def test_so_does_one_whose_worker_died(tmp_path):
    def die():
        with identified(request(0), board) as events:
            (tmp_path / "ids").write_bytes(b" ".join(ids_of(events)))
            os._exit(0)

    board = Board(str(tmp_path), 1)
    in_child(die)
    with identified(request(1), board) as retry:
        assert ids_of(retry) == set((tmp_path / "ids").read_bytes().split())
