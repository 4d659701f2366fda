"""Which reader a file needs."""

import os
import re
from collections import Counter

from pyfmrt.data.delimited import CRITEO_FEATURES, CriteoReader, CsvReader
from pyfmrt.data.numbered import LibffmReader, LibsvmReader
from pyfmrt.data.options import Options
from pyfmrt.data.origins import Origin
from pyfmrt.data.parquet import ParquetReader
from pyfmrt.data.readers import EmptyFile, Reader
from pyfmrt.data.records import JsonlReader, VwReader
from pyfmrt.data.streams import NOT_TEXT, first_chunk

READERS: dict[str, type[Reader]] = {
    "csv": CsvReader,
    "criteo": CriteoReader,
    "libffm": LibffmReader,
    "libsvm": LibsvmReader,
    "jsonl": JsonlReader,
    "parquet": ParquetReader,
    "vw": VwReader,
}
_SUFFIXES = {
    **dict.fromkeys((".ffm", ".libffm"), "libffm"),
    **dict.fromkeys((".svm", ".libsvm"), "libsvm"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    ".vw": "vw",
}
_SAMPLE_LINES = 200
_LINE_START = 1024  # bytes, which are enough to tell a format by
_LABEL = rb"(?:[-+.\d][-+.,:\de]{0,60}|true|false|yes|no|y|n|na|nan|null)"
_LABEL_ALONE = re.compile(rb"\s*%s\s*(?:#.*)?" % _LABEL.replace(b",:", b""), re.IGNORECASE)
_NUMBERED = re.compile(
    rb"\s*(?:%s\s+)?(?:qid:\S+\s+)?-?\d+:(-?\d+:)?[^\s:]+(?:\s+-?\d+:|\s*#|\s*$)" % _LABEL, re.IGNORECASE
)
_VW = re.compile(rb"(?:(?:[-+.\d][-+.,:\de]*\s+){1,3}(?:[^\s|]+\s*)?|'[^\s|]*\s*|\s*)\|[^\s|]*\s+[^\s|]")
_JSON = re.compile(rb'\s*(?:\{\s*(?:["}]|$)|\[\s*(?:\{|$))')
_COUNT = re.compile(rb"(?:[-.\d]+|na|nan|null|\\n)?", re.IGNORECASE)


def _format_of(line: bytes) -> str:
    start = line if len(line) < _LINE_START else line[:_LINE_START].rpartition(b" ")[0] or line[:_LINE_START]
    if _JSON.match(start):
        return "jsonl"
    if _VW.match(start):
        return "vw"
    if found := _NUMBERED.match(start):
        return "libffm" if found[1] else "libsvm"
    cells = line.split(b"\t", 50)
    extra = cells[len(CRITEO_FEATURES) + 1 :]
    is_criteo = (
        len(cells) >= len(CRITEO_FEATURES)
        and extra in ([], [b""])
        and all(_COUNT.fullmatch(cell.strip()) for cell in cells[1:13])
    )
    return "criteo" if is_criteo else "csv"


def _from_content(text: bytes, first_decides: bool) -> str:
    """Only CSV has a header, so the first line tells it from the rest. Among those, most lines decide."""
    found = [
        _format_of(line)
        for line in text.split(b"\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
        if line.strip()
        and not line.lstrip().startswith((b"#", NOT_TEXT))
        and not _LABEL_ALONE.fullmatch(line[:_LINE_START])
    ][: 1 if first_decides else None]
    # A header between bars may look like a line of Vowpal Wabbit's.
    if not found or found[0] == "csv" or (found[0] == "vw" and 2 * found.count("vw") <= len(found)):
        return "csv"
    return Counter(name for name in found if name != "csv").most_common(1)[0][0]


def _reader(origin: Origin, format: str | None, options: Options) -> Reader:
    if format is None and origin.is_parquet():
        format = "parquet"
    if format == "parquet" and not origin.size():
        raise EmptyFile(f"{origin.name}: the file is empty")
    if format is None and (options.columns or options.separator):
        format = "csv"
    if format is None:
        name = re.sub(r"\.(gz|bz2|xz|zst)$", "", (origin.member or origin.path).lower())
        found = _from_content(first_chunk(origin, options.encoding, options.skip_bad_rows), options.private)
        format = _SUFFIXES.get(os.path.splitext(name)[1], found) if found == "csv" else found
    return READERS[format](origin, options)


def open_readers(origins: list[Origin], format: str | None, options: Options) -> list[Reader]:
    """A job may leave empty parts, so those are passed over, unless there is nothing else."""
    readers: list[Reader] = []
    for origin in origins:
        try:
            readers.append((readers and readers[-1].for_similar(origin)) or _reader(origin, format, options))
        except EmptyFile:
            if origin is origins[-1] and not readers:
                raise
    return readers
