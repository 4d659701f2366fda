"""Impressions and outcomes, from the workers to the learners."""

from collections.abc import Callable

from pyfmrt.runtime import system
from pyfmrt.runtime.events.folder_sink import FolderSink
from pyfmrt.runtime.events.folder_source import FolderSource
from pyfmrt.runtime.events.redis.sink import RedisSink
from pyfmrt.runtime.events.redis.source import RedisSource
from pyfmrt.runtime.events.redis.url import url_of
from pyfmrt.runtime.events.transport import Sink, Source
from pyfmrt.runtime.fault_log import FaultLog
from pyfmrt.runtime.state.state import State
from pyfmrt.util import files


def address_of(events: files.PathArgument) -> str:
    """As a state folder remembers it, and as messages show it: without a password."""
    url = url_of(events)
    return system.real_path(events) if url is None else str(url)


def open_sink(events: files.PathArgument, max_bytes: int, faults: FaultLog) -> Sink:
    if url := url_of(events):
        return RedisSink(url, max_bytes, faults)
    return FolderSink(system.made_folder(events, private=True), max_bytes, faults)


def open_source(
    events: files.PathArgument, consumer: str, state: State, clock: Callable[[], float], faults: FaultLog
) -> Source:
    if url := url_of(events):
        return RedisSource(url, consumer, state, clock, faults)
    return FolderSource(system.made_folder(address_of(events), private=True), consumer, clock, faults)
