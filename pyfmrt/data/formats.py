"""Which reader a file needs."""

import os
import re

from pyfmrt.data.columns import Options
from pyfmrt.data.delimited import CRITEO_FEATURES, CriteoReader, CsvReader
from pyfmrt.data.numbered import LibffmReader, LibsvmReader
from pyfmrt.data.readers import Reader
from pyfmrt.data.records import JsonlReader, ParquetReader
from pyfmrt.data.streams import Origin, first_chunk

READERS: dict[str, type[Reader]] = {
    "csv": CsvReader,
    "criteo": CriteoReader,
    "libffm": LibffmReader,
    "libsvm": LibsvmReader,
    "jsonl": JsonlReader,
    "parquet": ParquetReader,
}
_SUFFIXES = {".ffm": "libffm", ".libffm": "libffm", ".svm": "libsvm", ".libsvm": "libsvm", ".jsonl": "jsonl"}
_NUMBERED = re.compile(rb"\s*(?:[^\s:,;]+\s+)?(?:qid:\S+\s+)?\d+:(\d+:)?[^\s:]+(?:\s|$)")
_LABEL_ALONE = re.compile(rb"\s*[-+.\d]+\s*")
_COUNT = re.compile(rb"[-.\d]*\s*")


def _from_content(text: bytes) -> str:
    for line in text.split(b"\n", 200)[:200]:
        if not line.strip() or line.lstrip().startswith(b"#") or _LABEL_ALONE.fullmatch(line):
            continue
        if line.lstrip().startswith(b"{"):
            return "jsonl"
        if found := _NUMBERED.match(line):
            return "libffm" if found[1] else "libsvm"
        cells = line.split(b"\t", 50)
        is_criteo = len(cells) - len(CRITEO_FEATURES) in (0, 1) and all(map(_COUNT.fullmatch, cells[:13]))
        return "criteo" if is_criteo else "csv"
    return "csv"


def _detected(origin: Origin) -> str:
    with origin.open() as file:
        start = file.read(5)
    if start[:4] == b"PAR1" and not start[4:].decode("latin-1").isprintable():
        return "parquet"
    suffix = os.path.splitext(origin.path.lower().removesuffix(".gz"))[1]
    found = _from_content(first_chunk(origin))
    return _SUFFIXES.get(suffix, found) if found == "csv" else found


def open_reader(origin: Origin, format: str | None, options: Options) -> Reader:
    return READERS[format or _detected(origin)](origin, options)
