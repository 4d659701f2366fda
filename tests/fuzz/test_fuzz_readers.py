"""Damaged logs give our error, or the scores of the rows that iteration finds in them.

After a failure, the file that caused it is still in the test's folder.
"""

import gzip
import io
import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pyfmrt
from support import logs
from support.mutation import ROUNDS, in_capped_process, mutated

ROWS, LABELS = logs.ROWS[:12], logs.LABELS[:12]
LISTS = [{"y": 1, "tags": ["a", "b"], "seen": {"a": 0.5}, "site": "espn"}, {"y": "no", "tags": [], "site": None}] * 3


def _jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def _texts():
    table = logs.table()[:13]
    criteo = "".join("\t".join(["1", *map(str, range(row, row + 13)), *["68fd1e64"] * 26]) + "\n" for row in range(3))
    return {
        "csv": (logs.as_csv(table).encode(), logs.KINDS),
        "semicolons": (("Title\r\n" + logs.as_csv(table, ";").replace(".", ",")).encode(), logs.KINDS),
        "utf-16": (logs.as_csv(table, "\t").encode("utf-16"), logs.KINDS),
        "multi": (
            b"y,w,tags,n\n" + b"1,2,sport|travel,1|7\n0,0.5,,3\n" * 6,
            {"multi": ["tags", "n"], "binned": "n", "weight": "w"},
        ),
        "criteo": (criteo.encode(), {}),
        "libffm": (b"1 0:1:1 1:20:0.5 2:300:1 # note\n-1 qid:3 0:2:1 2:18446744073709551615:2e-3\n" * 3, {}),
        "libsvm": (b"1 1:1 20:0.5\n0 3:1 7:-2\n" * 3, {}),
        "jsonl": (_jsonl({"click": label, **row} for row, label in zip(ROWS, LABELS, strict=True)), logs.KINDS),
        "vw": (b"1 2 't|site espn |n:2 a:0.5 b\n-1 |site cnn\n" * 3, {"weight": "weight"}),
        "jsonl nested": (_jsonl([{"y": 1, "site": {"id": 1003, "geo": [{"city": "\u00e9"}]}, "v": [0.5, 1]}] * 4), {}),
        "jsonl lists": (_jsonl(LISTS), {}),
    }


def _learned(path, **options):
    """The scores on the way through the file, which the same rows as Python objects must give too."""
    data = pyfmrt.read(path, **options)
    model, twin = (pyfmrt.FM(data.fields, k=2, normalize=True, task="regression") for _ in range(2))
    scores = model.learn_many(data)
    assert np.isfinite(scores).all()
    pairs = list(data)
    if not data.skipped and len(pairs) == len(scores) and "weight" not in options:
        np.testing.assert_array_equal(scores, twin.learn_many([row for row, _ in pairs], [y for _, y in pairs]))
        np.testing.assert_array_equal(model.score_many(data.load()), twin.score_many([row for row, _ in pairs]))
    assert options.get("skip_bad_rows") or len(pairs) == len(scores)
    return scores


def _fuzz(samples, count, path):
    counts = {}
    for name, (data, options) in samples.items():
        chance, counts[name] = random.Random(name), [0, 0]
        for _ in range(count * ROUNDS):
            path.write_bytes(mutated(data, chance))
            try:
                _learned(path, **options, skip_bad_rows=chance.random() < 0.3)
            except pyfmrt.InputError as error:
                assert "\n" not in str(error)
                counts[name][1] += 1
            else:
                counts[name][0] += 1
    return counts


def fuzz_texts(folder):
    return _fuzz(_texts(), 40, folder / "log")


def fuzz_parquet(folder):
    table = pa.Table.from_pylist([{**row, "click": 1, "tags": ["a", "b"]} for row in ROWS])
    table = table.append_column("coded", table["site"].dictionary_encode())
    samples = {}
    for compression in ("none", "snappy"):
        pq.write_table(table, file := io.BytesIO(), compression=compression, write_statistics=False)
        samples[compression] = file.getvalue(), logs.KINDS
    return _fuzz(samples, 100, folder / "log")


@pytest.mark.parametrize("fuzz", [fuzz_texts, fuzz_parquet])
@pytest.mark.slow
def test_a_damaged_log_is_refused_or_read_as_its_rows(tmp_path, fuzz):
    for name, (accepted, refused) in in_capped_process(fuzz, tmp_path).items():
        assert min(accepted, refused) >= 3, name


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["csv", "libffm", "jsonl"])
def test_damaged_gzip_is_refused_or_read_whole(tmp_path, name):
    (data, options), path, chance, refused = _texts()[name], tmp_path / "log", random.Random(name), 0
    path.write_bytes(data)
    expected, packed = _learned(path, **options), gzip.compress(data, mtime=0)
    for _ in range(100 * ROUNDS):
        path.write_bytes(packed[:2] + mutated(packed[2:], chance))
        try:
            np.testing.assert_array_equal(_learned(path, **options, skip_bad_rows=True), expected)
        except pyfmrt.InputError:
            refused += 1
    assert refused >= 50
