"""Impressions and clicks, from the workers to the learner."""

from pyfmrt.runtime import system
from pyfmrt.runtime.events.folder_sink import FolderSink
from pyfmrt.runtime.events.folder_source import FolderSource
from pyfmrt.runtime.events.transport import Sink, Source
from pyfmrt.runtime.fault_log import FaultLog
from pyfmrt.util import files


def open_sink(address: files.PathArgument, max_bytes: int, faults: FaultLog) -> Sink:
    return FolderSink(system.made_folder(address), max_bytes, faults)


def open_source(address: files.PathArgument, faults: FaultLog) -> Source:
    return FolderSource(system.made_folder(address), faults)
