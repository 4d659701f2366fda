"""A data file as chunks of whole lines in UTF-8."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import NamedTuple

from pyfmrt import limits
from pyfmrt.data.origins import Origin
from pyfmrt.errors import InputError

NOT_TEXT = b"\0"
_ADVICE = "name its encoding with the option encoding (--encoding), or save it as UTF-8"
NOT_TEXT_REASON = f"there is a zero byte, so the file is damaged or not text; if it is text, {_ADVICE}"
_CHUNK_BYTES, _SAMPLE_BYTES = 1 << 20, 1 << 19
_MARKS = {
    "utf-8": (codecs.BOM_UTF8,),
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_NOT_READ = {
    rb"\xd0\xcf\x11\xe0": "a spreadsheet: save it as CSV",
    rb"(?s).{257}ustar(\x00|  \x00)": "a tar archive: unpack it, and give the folder",
    rb"7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18|\x82SNAPPY": "packed in a way that is not read: unpack it",
    rb"[\x80-\x8f]\xa6format\xa6pyfmrt": "a model, and not a text file of rows",
    rb"Obj\x01|ORC[\x00-\x1f]|ARROW1\x00": "Avro, ORC or Arrow: save it as Parquet",
    rb"PAR1\x15": "Parquet, which is read only as the format parquet, and not from inside gzip or its like",
}


class TextChunk(NamedTuple):
    text: bytes  # whole lines, each ending in \n alone
    progress: float


class _BadText(Exception):
    """Holds the reason, and the text between the last whole chunk and the fault."""


def encoding_of(start: bytes, encoding: str | None = None) -> str:
    """A byte-order mark decides."""
    return next((name for name, mark in _MARKS.items() if start.startswith(mark)), encoding or "utf-8")


def _decoded(origin: Origin, encoding: str | None) -> Iterator[TextChunk]:
    size = max(origin.size(), 1)
    with origin.unpacked() as (file, stored):
        data = file.read(_CHUNK_BYTES)
        for magic, advice in _NOT_READ.items():
            if re.match(magic, data):
                raise InputError(f"{origin.name}: this is {advice}")
        encoding = encoding_of(data, encoding)
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
        try:
            while data:
                is_ready = (
                    encoding == "utf-8" and data.isascii() and b"\r" not in data and decoder.getstate() == (b"", 0)
                )
                yield TextChunk(data if is_ready else decoder.decode(data).encode(), min(stored.tell() / size, 1))
                data = file.read(_CHUNK_BYTES)
            yield TextChunk(decoder.decode(b"", final=True).encode(), 1.0)
        except UnicodeError as error:
            before = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
            raise _BadText(f"the text is not {encoding.upper()}: {_ADVICE}", before) from None


def _whole_lines(origin: Origin, encoding: str | None) -> Iterator[TextChunk]:
    rest = b""
    for data, progress in _decoded(origin, encoding):
        first, last = data.find(b"\n"), data.rfind(b"\n")
        if len(rest) + (first if first >= 0 else len(data)) > limits.MAX_LINE_BYTES:
            raise _BadText(f"the line is longer than {limits.MAX_LINE_BYTES >> 20} MiB", b"")
        if last < 0:
            rest += data
        else:
            yield TextChunk(b"".join([rest, memoryview(data)[: last + 1]]), progress)
            rest = data[last + 1 :]
    if rest:
        yield TextChunk(rest + b"\n", 1.0)


def chunks(origin: Origin, encoding: str | None = None, marks_bad: bool = False) -> Iterator[TextChunk]:
    """With `marks_bad`, a line with a zero byte becomes NOT_TEXT, where it would be an error."""
    done = 0
    try:
        for text, progress in _whole_lines(origin, encoding):
            if b"\0" in text:
                if not marks_bad:
                    raise _BadText(NOT_TEXT_REASON, text[: text.index(b"\0")])
                text = b"\n".join(NOT_TEXT if b"\0" in line else line for line in text.split(b"\n"))
            if b"\xef" in text:  # a byte-order mark also starts each of several files that were joined
                text = text.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
            yield TextChunk(text, progress)
            done += 1
    except _BadText as fault:
        reason, before = fault.args
        # Read again, so that clean files are spared the counting.
        earlier = zip(range(done), _whole_lines(origin, encoding), strict=False)
        line = sum(chunk.text.count(b"\n") for _, chunk in earlier) + before.count(b"\n") + 1
        raise InputError(f"{origin.name}, line {line}: {reason}") from None


def first_chunk(origin: Origin, encoding: str | None, marks_bad: bool) -> bytes:
    """Enough of the file to tell its layout from."""
    sample = b""
    for chunk in chunks(origin, encoding, marks_bad):
        sample += chunk.text
        if len(sample) >= _SAMPLE_BYTES:
            break
    return sample
