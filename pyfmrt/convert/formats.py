"""The formats by name, and telling which one a file is in."""

import contextlib
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple, Protocol

from pyfmrt.convert import deepctr, jsonform, libffm, libfm, native, xlearn
from pyfmrt.convert.contents import Contents
from pyfmrt.convert.options import Options
from pyfmrt.convert.source import Source
from pyfmrt.errors import InputError
from pyfmrt.table import layout
from pyfmrt.util import checks, files


class Reader(Protocol):
    """What each format's module has."""

    def recognises(self, source: Source) -> bool: ...

    def read(self, source: Source, options: Options) -> Contents: ...


READERS: dict[str, Reader] = {
    "pyfmrt": native,
    "json": jsonform,
    "deepctr-torch": deepctr,
    "xlearn": xlearn,
    "libfm": libfm,
    "libffm": libffm,
}
# Each returns what the file cannot record and its user must know.
WRITERS: dict[str, Callable[[BinaryIO, Contents], list[str]]] = {
    "pyfmrt": native.write,
    "json": jsonform.write,
    "xlearn": xlearn.write,
    "libfm": libfm.write,
    "libffm": libffm.write,
}
_ARCHIVES = (b"\x1f\x8b\x08", b"PK\x03\x04", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")


def _format_of(source: Source, given: str | None) -> str:
    detected = next((name for name, format in READERS.items() if format.recognises(source)), None)
    if detected is not None:
        if given not in (None, detected):
            raise source.refusal(f"its format is {detected}, not {given}")
        return detected
    if source.size == 0:
        raise source.refusal("it is empty")
    if source.start.startswith(_ARCHIVES):
        raise source.refusal("it is compressed or an archive: unpack it first")
    if given is not None:  # whose reader says what is wrong
        return given
    if libffm.resembles(source):
        return "libffm"
    raise source.refusal(
        "this is not a model of libffm, xLearn, libFM, DeepCTR-Torch or pyfmrt, or its start is damaged"
    )


def holds_model(path: str) -> bool:
    """Whether the file starts as a model does in a format that can be written."""
    with Source(path) as source:
        return any(READERS[name].recognises(source) for name in WRITERS)


@contextlib.contextmanager
def opened(path: files.PathArgument, format: str | None, options: Options) -> Iterator[Contents]:
    given = None if format is None else checks.choice("format", format, READERS)
    with Source(path) as source:
        name = _format_of(source, given)
        if options.config is not None and READERS[name] is not deepctr:
            raise InputError(f"config is for DeepCTR-Torch, and this model's format is {name}: leave the option out")
        contents = READERS[name].read(source, options)
        yield contents if options.fields is None else contents.named(options.id_fields())


class Target(NamedTuple):
    format: str
    dtype: str | None

    def write(self, file: BinaryIO, contents: Contents) -> list[str]:
        return WRITERS[self.format](file, contents if self.dtype is None else contents.frozen(self.dtype))


def target(path: str, format: str | None, dtype: str | None) -> Target:
    if format is None:
        format = "json" if path.lower().endswith(".json") else "pyfmrt"
    checks.choice("format", format, WRITERS)
    if dtype is not None:
        checks.choice("dtype", dtype, layout.STORAGE_TYPES)
        if format not in ("pyfmrt", "json"):
            raise InputError(f"dtype is for pyfmrt and json files: {format} has no choice of it")
    return Target(format, dtype)
