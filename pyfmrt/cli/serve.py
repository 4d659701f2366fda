"""Score over HTTP, and with --state also learn from events."""

import argparse
import contextlib
import glob
import importlib.util
import math
import os
import shutil
import socket

from pyfmrt.cli.terminal import note
from pyfmrt.errors import Error, InputError, ModelFileError
from pyfmrt.loading import check_scorer
from pyfmrt.runtime.feed import listing
from pyfmrt.server import supervisor
from pyfmrt.server.config import Config
from pyfmrt.util import checks, files
from pyfmrt.util.extras import missing

_RUNTIME_OPTIONS = ("outcomes", "label", "given", "click_window", "attribution_window")
_MAX_WORKERS = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a model file, or a feed to follow")
    parser.add_argument("--host", default="127.0.0.1", help="any but loopback needs the variable PYFMRT_TOKEN")
    parser.add_argument("--port", type=int, default=8080, help="by default 8080; 0 takes a free one")
    parser.add_argument("--workers", type=int, default=1, metavar="N", help="processes that answer requests")
    parser.add_argument("--events", metavar="DIR_OR_URL", help="where events go; by default in the state folder")
    group = parser.add_argument_group("learning")
    group.add_argument("--state", metavar="DIR", help="run the learner on this folder, starting from SOURCE")
    group.add_argument("--feed", metavar="DIR", help="where it publishes; by default in the state folder")
    group.add_argument("--outcomes", metavar="DIR", help="where the joined rows are logged")
    group.add_argument("--label", metavar="NAME", help="the outcome to learn; by default click")
    group.add_argument("--given", metavar="NAME", help="learn only the impressions that had this outcome")
    group.add_argument("--click-window", type=float, metavar="S", help="seconds that an impression waits (600)")
    group.add_argument("--attribution-window", type=float, metavar="S", help="further seconds for a late outcome")
    group.add_argument("--publish-every", type=float, metavar="S", help="seconds between versions (10)")
    group.add_argument("--max-shift", type=float, metavar="X", help="the guard's factor (3); inf turns it off")


def _listener(host: str, port: int) -> socket.socket:
    """Bound, but the first worker makes it listen: until then a connection is refused, and does not hang."""
    from pyfmrt.server import gate

    if not gate.token() and not gate.is_loopback(host):
        raise InputError(f"other hosts could reach {files.printable(host)}: set the variable PYFMRT_TOKEN first")
    try:
        with contextlib.ExitStack() as stack:
            family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            listener = stack.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            stack.pop_all()
    except (OSError, UnicodeError) as error:
        raise Error(f"cannot listen on {files.printable(host)}, port {port}: {error}") from None
    return listener


def _as_feed(path: str, folder: str) -> str:
    """A copy, so that a worker that is started again serves the same model as the others."""
    os.mkdir(feed := os.path.join(folder, "feed"))
    check_scorer(path)
    with files.reporting(path, ModelFileError):
        shutil.copyfile(path, listing.path_of(feed, 1, is_snapshot=True))
    return feed


def _config(options: argparse.Namespace, folder: str) -> Config:
    source, workers = (
        files.path_text(options.source),
        checks.whole_number("--workers", options.workers, 1, _MAX_WORKERS),
    )
    given = {name: getattr(options, name) for name in (*_RUNTIME_OPTIONS, "feed", "publish_every", "max_shift")}
    given = {name: value for name, value in given.items() if value is not None}
    is_feed = os.path.isdir(source)
    if is_feed and glob.glob(os.path.join(glob.escape(source), "checkpoint-*")):
        raise InputError(
            f"{files.printable(source)} is a state folder: give it as --state, after a model file or its feed"
        )
    if options.state is None:
        if given:
            raise InputError(f"--{next(iter(given)).replace('_', '-')} is for the learner, which needs --state")
        if is_feed and not listing.entries(source):
            note(f"{files.printable(source)} has no version yet, so requests get 503 until one is published")
        return Config(folder, source if is_feed else _as_feed(source, folder), workers, options.events)
    if is_feed and not os.path.isdir(options.state):
        raise InputError("a feed's versions only score, so a new learner starts from a model file: give that as SOURCE")
    max_shift = given.pop("max_shift", 3.0)
    return Config(
        folder,
        feed=given.pop("feed", source if is_feed else os.path.join(options.state, "feed")),
        workers=workers,
        events=options.events,
        state=options.state,
        initial=None if is_feed else source,
        publish_every=checks.number("--publish-every", given.pop("publish_every", 10), 0.01, 1e6),
        max_shift=None if max_shift == math.inf else checks.number("--max-shift", max_shift, 1, 1e300),
        options=given,
    )


def run(options: argparse.Namespace) -> None:
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn", "prometheus_client"))):
        raise Error(missing("serve", "pyfmrt serve"))
    with _listener(options.host, checks.whole_number("--port", options.port, 0, 65535)) as listener:
        host, port = listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        with files.reporting("the folder for temporary files", Error), supervisor.run_folder() as folder:
            supervisor.supervise(_config(options, folder), listener, lambda: note(f"serving on {url}"))
