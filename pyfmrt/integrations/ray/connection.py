"""Starting or joining a cluster, and Ray's errors as ours."""

import atexit
import contextlib
import functools
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants
from ray.exceptions import RayError, RayTaskError

from pyfmrt.errors import Error, InputError, short_repr


@contextlib.contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)


def _link_entries(source: Path, target: Path) -> None:
    with contextlib.suppress(OSError):  # the folder may not exist
        for entry in source.iterdir():
            if not (target / entry.name).exists():
                (target / entry.name).symlink_to(entry)


@functools.cache
def _home() -> tempfile.TemporaryDirectory[str]:
    """A home folder for Ray's processes, with links to all that the user's own holds.

    Even with its usage statistics off, Ray asks the clouds' metadata addresses where it runs, unless it finds a
    launcher's file at home. The folder lasts as long as this process, which remembers the token that Ray writes there.
    """
    folder = tempfile.TemporaryDirectory(prefix="pyfmrt-")
    atexit.register(folder.cleanup)
    own, home = Path(os.path.expanduser("~")), Path(folder.name)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (home / ".ray").mkdir(0o700)  # Ray refuses a link here
    _link_entries(own / ".ray", home / ".ray")
    _link_entries(own, home)
    return folder


def _start_local(options: dict[str, Any]) -> None:
    # Ray swaps a loopback address for the machine's own, and listens on every interface, unless told that no other
    # machine will join. This process read that setting when it imported Ray.
    others_may_join, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        with _environment(HOME=_home().name, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"):
            ray.init("local", **{"include_dashboard": False, **options})
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = others_may_join


@contextlib.contextmanager
def cluster(address: str = "local", **options: Any) -> Iterator[None]:
    """Connects to the cluster at `address` for the length of a `with` block. `options` go to `ray.init`.

    "local" starts one on this machine, on loopback, without the dashboard or usage statistics, and stops it afterwards.
    """
    if not isinstance(address, str) or not address:
        raise InputError(f'a Ray address is "local", "auto" or HOST:PORT, not {short_repr(address)}')
    if ray.is_initialized():
        raise InputError("this process is connected to a Ray cluster already")
    options = {"logging_level": logging.ERROR, **options}
    with contextlib.ExitStack() as stack:
        if address == "local":  # for the whole block: Ray's datasets read it in this process, as they run
            stack.enter_context(_environment(RAY_USAGE_STATS_ENABLED="0"))
        stack.callback(ray.shutdown)
        try:
            if address == "local":
                _start_local(options)
            else:
                ray.init(address, **options)
        except (OSError, ValueError, RuntimeError, RayError) as error:
            raise Error(f"Ray did not connect to {short_repr(address)}: {_first_line(error)}") from error
        yield


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextlib.contextmanager
def on_cluster() -> Iterator[None]:
    """Left to itself, Ray would start a cluster that listens on every interface."""
    if not ray.is_initialized():
        raise InputError("there is no Ray cluster: call ray.init, or use pyfmrt.integrations.ray.cluster")
    try:
        yield
    except RayError as error:
        cause = error.cause if isinstance(error, RayTaskError) else error
        if isinstance(cause, Error):
            raise cause from None
        raise Error(f"Ray gave up on a task: {type(cause).__name__}: {_first_line(cause)}") from error
