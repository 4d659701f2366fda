"""Which reader a file needs."""

import os
import re
from collections import Counter

from pyfmrt.data.columns import Options
from pyfmrt.data.delimited import CRITEO_FEATURES, CriteoReader, CsvReader
from pyfmrt.data.numbered import LibffmReader, LibsvmReader
from pyfmrt.data.origins import Origin
from pyfmrt.data.readers import Reader
from pyfmrt.data.records import JsonlReader, ParquetReader
from pyfmrt.data.streams import NOT_TEXT, first_chunk

READERS: dict[str, type[Reader]] = {
    "csv": CsvReader,
    "criteo": CriteoReader,
    "libffm": LibffmReader,
    "libsvm": LibsvmReader,
    "jsonl": JsonlReader,
    "parquet": ParquetReader,
}
_SUFFIXES = {
    **dict.fromkeys((".ffm", ".libffm"), "libffm"),
    **dict.fromkeys((".svm", ".libsvm"), "libsvm"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
}
_SAMPLE_LINES = 200
_LABEL = rb"(?:[-+.\d][-+.\de]*|true|false|yes|no|y|n|na|nan|null)"
_LABEL_ALONE = re.compile(rb"\s*%s\s*(?:#.*)?" % _LABEL, re.IGNORECASE)
_NUMBERED = re.compile(rb"\s*(?:%s\s+)?(?:qid:\S+\s+)?\d+:(\d+:)?[^\s:]+(?:\s+\d+:|\s*#|\s*$)" % _LABEL, re.IGNORECASE)
_JSON = re.compile(rb'\s*(?:\{\s*(?:["}]|$)|\[\s*(?:\{|$))')
_COUNT = re.compile(rb"\s*(?:[-.\d]+|na|nan|null|\\n)?\s*", re.IGNORECASE)


def _format_of(line: bytes) -> str:
    if _JSON.match(line):
        return "jsonl"
    if found := _NUMBERED.match(line):
        return "libffm" if found[1] else "libsvm"
    cells = line.split(b"\t", 50)
    extra = cells[len(CRITEO_FEATURES) + 1 :]
    is_criteo = len(cells) >= len(CRITEO_FEATURES) and extra in ([], [b""]) and all(map(_COUNT.fullmatch, cells[1:13]))
    return "criteo" if is_criteo else "csv"


def _from_content(text: bytes) -> str:
    """Only CSV has a header, so the first line tells it from the rest. Among those, most lines decide."""
    found = [
        _format_of(line)
        for line in text.split(b"\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
        if line.strip() and not line.lstrip().startswith((b"#", NOT_TEXT)) and not _LABEL_ALONE.fullmatch(line)
    ]
    if not found or found[0] == "csv":
        return "csv"
    return Counter(name for name in found if name != "csv").most_common(1)[0][0]


def _detected(origin: Origin, options: Options) -> str:
    with origin.open() as file:
        start = file.read(5)
    if start[:4] == b"PAR1" and not start[4:].decode("latin-1").isprintable():
        return "parquet"
    suffix = os.path.splitext(origin.path.lower().removesuffix(".gz"))[1]
    found = _from_content(first_chunk(origin, options.encoding, options.skip_bad_rows))
    return _SUFFIXES.get(suffix, found) if found == "csv" else found


def open_reader(origin: Origin, format: str | None, options: Options) -> Reader:
    return READERS[format or _detected(origin, options)](origin, options)
