"""Where a data file's bytes come from, and how they are unpacked."""

import bz2
import contextlib
import copy
import gzip
import io
import lzma
import os
import re
import shutil
import stat
import sys
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from pyfmrt.errors import InputError
from pyfmrt.util import extras, files

_DAMAGE: tuple[type[Exception], ...] = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_UNPACKERS: dict[str, Any] = {"gzip": gzip, "bzip2": bz2, "xz": lzma}
if sys.version_info >= (3, 14):  # whose zip archives may hold zstd too
    with contextlib.suppress(ImportError):  # Python can be built without it
        from compression import zstd

        _UNPACKERS["zstd"], _DAMAGE = zstd, (*_DAMAGE, zstd.ZstdError)
_PACKINGS = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "zip": rb"PK(\x03\x04|\x05\x06)",
}


class _Window(io.RawIOBase):
    """The start of an open file, with a position of its own, so that threads and forked children can share the file."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._descriptor, self._size, self._at = descriptor, size, 0

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(offset + (0, self._at, self._size)[whence], 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self._descriptor, [memoryview(buffer)[: max(self._size - self._at, 0)]], self._at)
        self._at += count
        return count


def _packing(file: BinaryIO) -> str | None:
    start = file.read(16)
    file.seek(0)
    return next((name for name, magic in _PACKINGS.items() if re.match(magic, start)), None)


class Origin:
    """A file, or one member of a zip archive.

    Standard input and pipes are copied, to be read again. The copy has no name, so it cannot outlive the process.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self.name = "standard input" if path == "-" else files.printable(path)
        self.member: str | None = None
        self.partitions: dict[str, str] = {}  # the columns that its folders' names give
        self.own_partitions: frozenset[str] = frozenset()  # those from below the folder that was given
        self._held: bytes | None = None
        self._copy: BinaryIO | None = None
        self._size: int | None = None
        with files.reporting(path, InputError):
            if path == "-":
                if not hasattr(sys.stdin, "buffer"):
                    raise InputError("standard input is closed, or gives no bytes")
                self._spool(sys.stdin.buffer)
            elif not stat.S_ISREG(os.stat(path).st_mode):
                with open(path, "rb") as pipe:
                    self._spool(pipe)

    def _spool(self, source: BinaryIO) -> None:
        with tempfile.TemporaryFile() as spool:
            shutil.copyfileobj(source, spool)
            spool.flush()
            self._copy = open(descriptor := os.dup(spool.fileno()), "rb", buffering=0, closefd=False)  # noqa: SIM115
        weakref.finalize(self._copy, os.close, descriptor)

    def __copy__(self) -> "Origin":
        other = object.__new__(Origin)
        vars(other).update(vars(self))
        return other

    def __getstate__(self) -> dict[str, Any]:
        return vars(self if self._copy is None else self.held())

    @property
    def is_on_disk(self) -> bool:
        """Whether its path leads to its bytes."""
        return self._held is None and self._copy is None

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """The bytes as they are stored."""
        with files.reporting(self.path, InputError):
            if self._held is not None:
                yield io.BytesIO(self._held)
            elif self._copy is not None:
                yield io.BufferedReader(_Window(self._copy.fileno(), os.fstat(self._copy.fileno()).st_size))
            else:
                with open(self.path, "rb") as file:
                    yield file if self._size is None else self._as_pinned(file, self._size)

    def _as_pinned(self, file: BinaryIO, size: int) -> BinaryIO:
        now = os.fstat(file.fileno()).st_size
        if now < size:
            raise InputError(f"{self.name}: it was cut short or replaced while it was being read")
        if now > size and _packing(file) is None:  # its last line may have been half written
            start = max(size - (1 << 16), 0)
            size = start + os.pread(file.fileno(), size - start, start).rfind(b"\n") + 1
        return io.BufferedReader(_Window(file.fileno(), size))

    def size(self) -> int:
        with self.open() as file:
            return file.seek(0, io.SEEK_END)

    def is_parquet(self) -> bool:
        with self.unpacked() as (file, stored):
            start = file.read(5) if file is stored or self.member is not None else b""
        return start[:4] == b"PAR1" and not start[4:].decode("latin-1").isprintable()

    def held(self, known: dict[str, bytes] | None = None) -> "Origin":
        """With its bytes in memory. `known` holds them by path, so that an archive's members share them."""
        other, known = copy.copy(self), {} if known is None else known
        if self.path not in known:
            with self.open() as file:
                known[self.path] = file.read()
        other._held, other._copy = known[self.path], None
        return other

    def pinned(self) -> "Origin":
        """For another process: the same rows on every pass, even if more are appended."""
        other = copy.copy(self)
        other.path, other._size = os.path.abspath(self.path), self.size()
        return other

    def members(self) -> dict[str, "Origin"] | None:
        """The files in a zip archive. None if this is none."""
        with self.open() as file:
            if _packing(file) != "zip":
                return None
            with self._blaming("zip"), zipfile.ZipFile(file) as archive:
                found = {item.filename: copy.copy(self) for item in archive.infolist() if not item.is_dir()}
        if "[Content_Types].xml" in found or "mimetype" in found:
            raise InputError(f"{self.name}: this is a spreadsheet: save it as CSV")
        for name, origin in found.items():
            origin.member, origin.name = name, f"{self.name}/{files.printable(name)}"
        return found

    @contextlib.contextmanager
    def _blaming(self, packing: str) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            raise InputError(f"{self.name}: the {packing} data is damaged or cut short ({error})") from None

    def _unpacker(self, packing: str, file: BinaryIO) -> Any:
        if packing == "zip":
            if self.member is None:
                raise InputError(f"{self.name}: this is a zip archive: unpack it")
            try:
                return zipfile.ZipFile(file).open(self.member)
            except (KeyError, RuntimeError) as error:  # gone, encrypted, or packed by a rare method
                raise InputError(f"{self.name}: it cannot be unpacked ({error})") from None
        if packing in _UNPACKERS:
            return _UNPACKERS[packing].open(file)
        try:
            import pyarrow
        except ImportError:
            raise InputError(f"{self.name}: {extras.missing('parquet', 'zstd')}") from None
        return pyarrow.CompressedInputStream(file, "zstd")

    @contextlib.contextmanager
    def unpacked(self) -> Iterator[tuple[BinaryIO, BinaryIO]]:
        """The bytes without their compression, and the stored file, whose position shows the progress."""
        with self.open() as file, contextlib.ExitStack() as stack:
            inner = file
            if packing := _packing(file):
                stack.enter_context(self._blaming(packing))
                inner = stack.enter_context(self._unpacker(packing, file))
            if packing == "zip" and (packing := _packing(inner)):  # as in a zipped folder of gzipped parts
                inner = stack.enter_context(self._unpacker(packing, inner))
            yield inner, file
