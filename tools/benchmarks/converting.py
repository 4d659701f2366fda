"""The time and peak memory of converting large models, and the speed of reading clean logs. All are generated."""

import gzip
import json
import struct
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import pyfmrt
from benchmarks import timing
from benchmarks.report import Report
from pyfmrt.data.blocks import Labels
from pyfmrt.data.generated import FIELDS, AdLog
from pyfmrt.data.sources import open_source
from pyfmrt.scorer import describe

_FIELDS, _K, _PIECE_IDS = 39, 4, 1000
# The system's count of a child's peak starts at the parent's, so the child reads its own.
_PEAK = "print(next(line.split()[1] for line in open('/proc/self/status') if line.startswith('VmHWM')))"
_COMMAND = "from pyfmrt import cli; assert cli.main(['convert', *sys.argv[1:]]) == 0"
_IMPORT = "import pyfmrt; pyfmrt.convert.import_model(sys.argv[1])"


def _weights(*shape: int) -> NDArray[np.float32]:
    return np.random.default_rng(0).random(shape, np.float32)


def _libffm_binary(size: int) -> Iterator[bytes]:
    piece = (_weights(_PIECE_IDS, _FIELDS, 2, _K) + np.array([[0], [1]], np.float32)).tobytes()
    yield struct.pack("<iiiB", size // len(piece) * _PIECE_IDS, _FIELDS, _K, 1)
    yield from [piece] * (size // len(piece))


def _xlearn_fm(size: int) -> Iterator[bytes]:
    """Short rows without AdaGrad's sums: the most ids for a size, so the largest index."""
    pieces = size // (_PIECE_IDS * (1 + _K) * 4)
    ids = pieces * _PIECE_IDS
    yield struct.pack("<Q2sQ13s6I", 2, b"fm", 13, b"cross-entropy", ids, 0, _K, 1, ids, ids * _K)
    yield from [_weights(_PIECE_IDS).tobytes()] * pieces + [bytes(4)] + [_weights(_PIECE_IDS, _K).tobytes()] * pieces


def _libfm_text(size: int) -> Iterator[bytes]:
    linear, vectors = (
        "".join(" ".join(f"{number:g}" for number in row) + "\n" for row in _weights(_PIECE_IDS, width)).encode()
        for width in (1, 32)
    )
    pieces = size // (len(linear) + len(vectors))
    yield from [b"#unary interactions Wj\n", *[linear] * pieces, b"#pairwise interactions Vj,f\n", *[vectors] * pieces]


def _measured(title: str, code: str, source: Path, *arguments: object) -> list[str]:
    start = time.perf_counter()
    command = [sys.executable, "-c", f"import sys; {code}; {_PEAK}", *map(str, (source, *arguments))]
    peak = 1024 * int(subprocess.run(command, capture_output=True, check=True).stdout)
    size, seconds = source.stat().st_size, time.perf_counter() - start
    return [title, f"{size / 1e6:,.0f}", f"{seconds:.1f}", f"{peak / 1e6:,.0f}", f"{peak / size:.2f}"]


def conversions(folder: Path, size: int) -> Iterator[list[str]]:
    source, ours, back = (folder / name for name in ("source", "ours", "back"))
    for name, pieces in (("libffm binary", _libffm_binary), ("libFM text", _libfm_text), ("xLearn fm", _xlearn_fm)):
        with open(source, "wb") as file:
            file.writelines(pieces(size))
        yield _measured(
            f"{name} to pyfmrt", _COMMAND, source, ours, "--link=logistic", *["--norm"] * (pieces is _xlearn_fm)
        )
        if pieces is _libffm_binary:
            yield _measured("and back to libffm", _COMMAND, ours, back, "--to=libffm")
            yield _measured("libffm binary to a live model, by `import_model`", _IMPORT, source)
        for path in (source, ours, back):
            path.unlink(missing_ok=True)


def _logs(count: int) -> dict[str, bytes]:
    rows, clicks = AdLog().rows(count)
    records = [{"click": click, **row} for click, row in zip(clicks, rows, strict=True)]
    lines = [["click", *FIELDS], *(list(map(str, record.values())) for record in records)]
    csv = "".join(",".join(line) + "\n" for line in lines)
    ids: dict[str, int] = {}
    numbered = (
        [line[0], *(f"{field}:{ids.setdefault(cell, len(ids))}:1" for field, cell in enumerate(line[1:]))]
        for line in lines[1:]
    )
    return {
        "csv": csv.encode(),
        "csv, gzipped": gzip.compress(csv.encode(), 6),
        "csv, quoted, CRLF": "".join('"' + '","'.join(line) + '"\r\n' for line in lines).encode(),
        "csv, UTF-16, semicolons, decimal commas": csv.replace(",", ";").replace(".", ",").encode("utf-16"),
        "libffm": "".join(" ".join(words) + "\n" for words in numbered).encode(),
        "jsonl": "".join(json.dumps(record) + "\n" for record in records).encode(),
    }


def _parse(data: pyfmrt.Dataset, model: pyfmrt.Model) -> None:
    for _ in open_source(data).blocks(describe(model).schema, Labels.BINARY):
        pass


def reading(folder: Path, count: int) -> Iterator[list[str]]:
    paths, jobs = {}, {}
    for number, (name, content) in enumerate(_logs(count).items()):
        paths[name] = folder / f"log{number}"
        paths[name].write_bytes(content)
        data = pyfmrt.read(paths[name])
        jobs[name] = partial(_parse, data, pyfmrt.FM(data.fields if name == "libffm" else FIELDS))
    for name, seconds in timing.medians(jobs, 3).items():
        yield [name, f"{count / seconds:,.0f}", f"{paths[name].stat().st_size / seconds / 1e6:,.0f}"]


def run(report: Report) -> None:
    count = report.size(200_000, 2000)
    title = f"Reading {count:,} rows of {len(FIELDS)} fields into hashed entries, on one thread"
    report.table(title, ["file", "rows a second", "MB a second"], reading(report.folder, count))
    if sys.platform != "linux":
        report.note("Converting is left out: its peak memory is read from Linux's /proc.")
        return
    report.table(
        "Converting, each in a process of its own",
        ["conversion", "input, MB", "seconds", "peak memory, MB", "peak over input"],
        conversions(report.folder, report.size(2 * 10**9, 10**7)),
    )
