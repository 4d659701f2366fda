"""Where the supervisor's children begin."""

import json
import logging
import os
import signal
import socket
import sys
import threading
import warnings

from pyfmrt.errors import Error
from pyfmrt.server.board import Board
from pyfmrt.server.config import VARIABLE, Config


def _stop_with_supervisor() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    stored, number, descriptor = json.loads(os.environ[VARIABLE])
    config, listener = Config(**stored), socket.socket(fileno=descriptor)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches all of them, and the supervisor sets the order
    threading.Thread(target=_stop_with_supervisor, daemon=True).start()
    logging.basicConfig(format="%(asctime)s %(message)s")
    warnings.simplefilter("default", UserWarning)
    warnings.showwarning = lambda message, *_, **__: logging.getLogger("pyfmrt").warning("%s", message)
    board = Board(config.folder, config.workers)
    try:
        if number == config.workers:
            from pyfmrt.server import learner

            learner.run(config, board, listener)
        else:
            from pyfmrt.server import routes, worker

            worker.run(routes.application(worker.Worker(config, board, number)), listener)
    except Error as error:
        board.slots[number]["stats"] = json.dumps({"error": str(error)[:600]}).encode()  # for the supervisor to tell
        sys.exit(1)
