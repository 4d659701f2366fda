"""The file being converted: its bytes, its ends as text, and errors that name it."""

import contextlib
import io
import os
import tempfile
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyfmrt.data.origins import Origin
from pyfmrt.data.streams import encoding_of
from pyfmrt.errors import InputError, ModelFileError
from pyfmrt.util import files

_END_BYTES = 1 << 16  # more than the longest line of a text model


class FileArray(NamedTuple):
    """An array in a file. It is read and not mapped, because mapped pages would count as the process's memory."""

    name: str
    file: BinaryIO
    start: int
    row: np.dtype[Any]

    def read(self, piece: slice) -> NDArray[Any]:
        count = piece.stop - piece.start
        data = bytearray(count * self.row.itemsize)
        with files.reporting(self.name, ModelFileError):
            self.file.seek(self.start + piece.start * self.row.itemsize)
            if self.file.readinto(data) != len(data):  # type: ignore[attr-defined]
                raise ModelFileError(f"{self.name}: it was cut short while being read")
        return np.ndarray(count, self.row, data)


@contextlib.contextmanager
def scratch_file() -> Iterator[BinaryIO]:
    with files.reporting(tempfile.gettempdir(), ModelFileError):
        file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        yield file
    finally:
        with contextlib.suppress(OSError):  # on a full disk, which has been reported
            file.close()


class Spool:
    """Rows parsed from text, kept in a temporary file so that a large model needs no memory for them."""

    def __init__(self, file: BinaryIO, row: np.dtype[Any]) -> None:
        self.rows = FileArray(tempfile.gettempdir(), file, 0, row)

    def add(self, data: bytes) -> None:
        with files.reporting(self.rows.name, ModelFileError):
            self.rows.file.write(data)


class Source(contextlib.ExitStack):
    """Open until it is closed, as are its spools."""

    def __init__(self, path: files.PathArgument) -> None:
        super().__init__()
        name = files.path_text(path)
        try:
            self.origin = Origin(name)
            with self.origin.open() as file:
                self.size = file.seek(0, io.SEEK_END)
                file.seek(max(self.size - _END_BYTES, 0))
                end = file.read()
                file.seek(0)
                self.start = file.read(_END_BYTES)
                # A copy outlives this block, which would blame the input for any later error of the system.
                self.file: BinaryIO = self.enter_context(open(os.dup(file.fileno()), "rb"))  # noqa: SIM115
        except InputError as error:
            raise ModelFileError(str(error)) from None
        self.encoding = encoding_of(self.start)
        self.first_text = self.start.decode(self.encoding, "replace").removeprefix("\ufeff").lstrip()
        self.last_text = end if self.encoding == "utf-8" else end.replace(b"\0", b"")

    def refusal(self, reason: str, line: int | None = None) -> ModelFileError:
        return ModelFileError(f"{self.origin.name}{'' if line is None else f', line {line}'}: {reason}")

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """For calls whose errors are this file's fault, but do not name it."""
        try:
            yield
        except (InputError, ModelFileError) as error:
            raise self.refusal(str(error)) from None
        except OSError as error:
            raise self.refusal(error.strerror or str(error)) from None

    def check_size(self, described: int, header: str) -> None:
        if self.size != described:
            fault = "cut short" if self.size < described else "too long"
            raise self.refusal(f"it is {fault}: {self.size:,} bytes, where its {header} describes {described:,}")

    def floats(self, start: int, per_row: int) -> FileArray:
        return FileArray(self.origin.name, self.file, start, np.dtype(("<f4", (per_row,))))

    def spool(self, row: np.dtype[Any]) -> Spool:
        return Spool(self.enter_context(scratch_file()), row)
