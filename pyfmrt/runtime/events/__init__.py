"""Impressions and outcomes, from the workers to the learners."""

from collections.abc import Callable

from pyfmrt.runtime import system
from pyfmrt.runtime.events.folder_sink import FolderSink
from pyfmrt.runtime.events.folder_source import FolderSource
from pyfmrt.runtime.events.transport import Sink, Source
from pyfmrt.runtime.fault_log import FaultLog
from pyfmrt.util import files


def address_of(events: files.PathArgument) -> str:
    """As a state folder remembers it."""
    return system.real_path(events)


def open_sink(address: files.PathArgument, max_bytes: int, faults: FaultLog) -> Sink:
    return FolderSink(system.made_folder(address, private=True), max_bytes, faults)


def open_source(address: str, consumer: str, clock: Callable[[], float], faults: FaultLog) -> Source:
    return FolderSource(system.made_folder(address, private=True), consumer, clock, faults)
