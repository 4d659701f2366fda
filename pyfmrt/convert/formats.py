"""The formats by name, and telling which one a file is in."""

import contextlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple, Protocol

from pyfmrt import checks, files, layout
from pyfmrt.convert import jsonform, libffm, libfm, native, xlearn
from pyfmrt.convert.contents import Contents
from pyfmrt.convert.options import Options
from pyfmrt.convert.source import Source
from pyfmrt.errors import InputError


class Format(Protocol):
    """What each format's module has."""

    def recognises(self, source: Source) -> bool: ...

    def read(self, source: Source, options: Options) -> Contents: ...

    def write(self, file: BinaryIO, contents: Contents) -> list[str]:
        """Returns what the file cannot record and its user must know."""


FORMATS: dict[str, Format] = {"pyfmrt": native, "json": jsonform, "xlearn": xlearn, "libfm": libfm, "libffm": libffm}
_ARCHIVES = (b"\x1f\x8b\x08", b"PK\x03\x04", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")


def _format_of(source: Source, given: str | None) -> str:
    detected = next((name for name, format in FORMATS.items() if format.recognises(source)), None)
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
    raise source.refusal("this is not a model of libffm, xLearn, libFM or pyfmrt, or its start is damaged")


@contextlib.contextmanager
def opened(path: files.PathArgument, format: str | None, options: Options) -> Iterator[Contents]:
    given = None if format is None else checks.choice("format", format, FORMATS)
    with Source(path) as source:
        contents = FORMATS[_format_of(source, given)].read(source, options)
        yield contents if options.fields is None else contents.named(options.id_fields())


class Target(NamedTuple):
    format: str
    dtype: str | None

    def write(self, file: BinaryIO, contents: Contents) -> list[str]:
        return FORMATS[self.format].write(file, contents if self.dtype is None else contents.frozen(self.dtype))


def target(path: str, format: str | None, dtype: str | None) -> Target:
    if format is None:
        format = "json" if path.lower().endswith(".json") else "pyfmrt"
    checks.choice("format", format, FORMATS)
    if dtype is not None:
        checks.choice("dtype", dtype, layout.DTYPES)
        if format not in ("pyfmrt", "json"):
            raise InputError(f"dtype is for pyfmrt and json files: {format} has no choice of it")
    return Target(format, dtype)
