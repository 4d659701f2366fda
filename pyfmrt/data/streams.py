"""A data file's bytes, as chunks of whole lines in UTF-8, however the file was compressed and saved."""

import codecs
import contextlib
import gzip
import io
import itertools
import os
import re
import shutil
import stat
import sys
import tempfile
import warnings
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

from pyfmrt import limits
from pyfmrt.errors import InputError
from pyfmrt.util import files

NOT_TEXT = b"\0"
NOT_TEXT_REASON = "the line has a zero byte, or is not in the file's encoding"
_CHUNK_BYTES = 1 << 20
_MIXED = "the file mixes UTF-8 with another encoding: save it as UTF-8"
_NOT_CP1252 = re.compile(rb"[\x81\x8d\x8f\x90\x9d]")
_OTHER_SCRIPT = re.compile(rb"[\x80-\xff]{4,}")
_MARKED_ENCODINGS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_READ = {
    b"PK\x03\x04": "a zip archive or a spreadsheet: unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "a spreadsheet: save it as CSV",
    b"BZh91AY": "compressed with bzip2: unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz: unpack it, or use gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd: unpack it, or use gzip",
}


class Origin:
    """Where a file's bytes come from. Standard input and pipes are copied to a temporary file, to be read again."""

    def __init__(self, path: str, held: bytes | None = None) -> None:
        self.path, self._held = path, held
        self.name = "standard input" if path == "-" else files.printable(path)
        self._copy: str | None = None
        if held is None:
            with files.reporting(path, InputError):
                if path == "-":
                    if not hasattr(sys.stdin, "buffer"):
                        raise InputError("standard input is closed, or gives no bytes")
                    self._spool(sys.stdin.buffer)
                elif not stat.S_ISREG(os.stat(path).st_mode):
                    with open(path, "rb") as pipe:
                        self._spool(pipe)

    def _spool(self, source: BinaryIO) -> None:
        descriptor, self._copy = tempfile.mkstemp(prefix="pyfmrt-")
        weakref.finalize(self, _remove, self._copy, os.getpid())
        with open(descriptor, "wb") as copy:
            shutil.copyfileobj(source, copy)

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with files.reporting(self.path, InputError):
            if self._held is not None:
                yield io.BytesIO(self._held)
            else:
                with open(self._copy or self.path, "rb") as file:
                    yield file

    def held(self) -> "Origin":
        with self.open() as file:
            return Origin(self.path, file.read())


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked child leaves the parent's file alone
        with contextlib.suppress(OSError):
            os.unlink(path)


class TextChunk(NamedTuple):
    text: bytes  # whole lines, each ending in \n alone
    progress: float


def _unpacked(origin: Origin) -> Iterator[TextChunk]:
    with origin.open() as file:
        size = max(file.seek(0, io.SEEK_END), 1)
        file.seek(0)
        start = file.read(8)
        file.seek(0)
        for magic, advice in _NOT_READ.items():
            if start.startswith(magic):
                raise InputError(f"{origin.name}: this is {advice}")
        source = gzip.GzipFile(fileobj=file) if start.startswith(b"\x1f\x8b") else file
        try:
            while data := source.read(_CHUNK_BYTES):
                yield TextChunk(data, file.tell() / size)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{origin.name}: the gzip data is damaged or cut short ({error})") from None


def _wide_encoding(start: bytes) -> str | None:
    for mark, encoding in _MARKED_ENCODINGS:
        if start.startswith(mark):
            return encoding
    head = start[:8]
    if len(head) == 8 and all(head[::2]) and not any(head[1::2]):
        return "utf-16-le"
    return "utf-16-be" if len(head) == 8 and all(head[1::2]) and not any(head[::2]) else None


def _narrowed(origin: Origin) -> Iterator[TextChunk]:
    """UTF-16 and UTF-32 become UTF-8."""
    decoder = None
    try:
        for number, (data, progress) in enumerate(_unpacked(origin)):
            if number == 0 and (encoding := _wide_encoding(data)):
                decoder = codecs.getincrementaldecoder(encoding)()
            yield TextChunk(data if decoder is None else decoder.decode(data).encode(), progress)
        if decoder is not None:
            decoder.decode(b"", final=True)
    except UnicodeError as error:
        raise InputError(f"{origin.name}: it starts as UTF-16 or UTF-32 but does not go on so ({error})") from None


def _is_utf8(text: bytes) -> bool:
    try:
        text.decode()
    except UnicodeDecodeError:
        return False
    return True


class _Lines:
    """Checks the chunks of one file in turn. Text that is not UTF-8 is Windows-1252, unless the file has both."""

    def __init__(self, origin: Origin, marks_bad: bool) -> None:
        self._origin, self._marks_bad = origin, marks_bad
        self._encoding: str | None = None
        self._bytes_before = 0

    def refusal(self, text: bytes, at: int, reason: str) -> InputError:
        lines, left = text.count(b"\n", 0, at), self._bytes_before
        for chunk in _whole_lines(self._origin, self) if left else ():  # clean files are spared the counting
            lines, left = lines + chunk.text.count(b"\n"), left - len(chunk.text)
            if left <= 0:
                break
        return InputError(f"{self._origin.name}, line {lines + 1}: {reason}")

    def _without(self, text: bytes, is_bad: Callable[[bytes], object], reason: str) -> bytes:
        """Refuses the first bad line, or marks them all."""
        lines = text.split(b"\n")
        if self._marks_bad:
            return b"\n".join(NOT_TEXT if is_bad(line) else line for line in lines)
        good = sum(len(line) + 1 for line in itertools.takewhile(lambda line: not is_bad(line), lines))
        raise self.refusal(text, good, reason)

    def _settle(self, text: bytes) -> str:
        if not text.decode(errors="ignore").isascii():
            return "utf-8"
        # Western words have few accents in a row. Other scripts have nothing else.
        if 2 * sum(map(len, _OTHER_SCRIPT.findall(text))) > len(text) - len(text.decode("ascii", "ignore")):
            advice = "it is read as Windows-1252, but looks like another encoding: save it as UTF-8"
            warnings.warn(f"{self._origin.name}: {advice}", stacklevel=1)
        return "cp1252"

    def _as_utf8(self, text: bytes) -> bytes:
        self._encoding = self._encoding or self._settle(text)
        if self._encoding == "utf-8":
            if not _is_utf8(text):
                text = self._without(text, lambda line: not _is_utf8(line), _MIXED)
            # A byte-order mark also starts each of several files that were joined.
            return text.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
        if _is_utf8(text):  # a whole chunk of it is no stray byte to skip
            raise self.refusal(text, next(at for at, byte in enumerate(text) if byte > 127), _MIXED)
        if _NOT_CP1252.search(text):
            reason = "the text is neither UTF-8 nor Windows-1252: save it as UTF-8"
            text = self._without(text, _NOT_CP1252.search, reason)
        return text.decode("cp1252").encode()

    def checked(self, text: bytes) -> bytes:
        size = len(text)
        if b"\0" in text:
            text = self._without(text, lambda line: b"\0" in line, "there is a zero byte, so this is not a text file")
        clean = text if text.isascii() else self._as_utf8(text)
        self._bytes_before += size
        return clean


def _whole_lines(origin: Origin, lines: _Lines) -> Iterator[TextChunk]:
    rest, held_back = b"", b""
    for data, progress in _narrowed(origin):
        if held_back or b"\r" in data:
            data = held_back + data
            held_back = b"\r" if data.endswith(b"\r") else b""  # its \n may start the next read
            data = data.removesuffix(held_back).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        first, last = data.find(b"\n"), data.rfind(b"\n")
        if len(rest) + (first if first >= 0 else len(data)) > limits.MAX_LINE_BYTES:
            raise lines.refusal(b"", 0, f"the line is longer than {limits.MAX_LINE_BYTES >> 20} MiB")
        if last < 0:
            rest += data
        else:
            yield TextChunk(b"".join([rest, memoryview(data)[: last + 1]]), progress)
            rest = data[last + 1 :]
    if rest or held_back:
        yield TextChunk(rest + b"\n", 1.0)


def chunks(origin: Origin, marks_bad: bool = False) -> Iterator[TextChunk]:
    """With `marks_bad`, a line that is not text becomes NOT_TEXT, where it would be an error."""
    lines = _Lines(origin, marks_bad)
    for text, progress in _whole_lines(origin, lines):
        yield TextChunk(lines.checked(text), progress)


def first_chunk(origin: Origin, marks_bad: bool) -> bytes:
    """Enough of the file to tell its layout from."""
    sample = b""
    for chunk in chunks(origin, marks_bad):
        sample += chunk.text
        if len(sample) >= _CHUNK_BYTES // 2:
            break
    return sample
