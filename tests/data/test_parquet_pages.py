"""The largest row of a Parquet file is known before it is unpacked."""

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pyfmrt
from pyfmrt import limits
from pyfmrt.data import _pages, pages, parquet

WRITERS = {
    **{codec: {"compression": codec} for codec in ("none", "snappy", "gzip", "zstd", "lz4", "brotli")},
    "version 2": {"data_page_version": "2.0", "write_page_checksum": True},
    "small pages": {"data_page_size": 64, "write_batch_size": 16, "use_dictionary": False},
    "polars": None,
}


def lists_of(lengths):
    return pa.ListArray.from_arrays(np.cumsum([0, *lengths]).astype(np.int32), np.zeros(sum(lengths), np.int64))


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("nested", [False, True])
def test_the_longest_list_is_found(tmp_path, writer, nested):
    lengths = np.random.default_rng(0).integers(4, size=3000)
    lengths[1234] = 50_000
    column, path = lists_of(lengths), tmp_path / "log"
    table = pa.table({"x": pa.ListArray.from_arrays(range(3001), column) if nested else column})
    pl.from_arrow(table).write_parquet(path) if writer == "polars" else pq.write_table(table, path, **WRITERS[writer])
    metadata = pq.read_metadata(path)
    with open(path, "rb") as file:
        largest = pages.largest_row(file, metadata.row_group(0).column(0), metadata.schema.column(0), False)
    assert 8 * 50_000 <= largest <= 17 * 50_000


UNEVEN = {
    "lists": lambda size, count: lists_of([1] * 9000 + [size // 8] * count + [1] * 9000),
    "texts": lambda size, count: pa.array(["a"] * 9000 + [f"{n:x>{size}}" for n in range(count)] + ["b"] * 9000),
    "one text again and again": lambda size, count: pa.array(["a"] * 9000 + ["x" * size] * count + ["b"] * 9000),
}


@pytest.mark.parametrize("column", UNEVEN)
def test_uneven_rows_are_read_in_small_batches_or_refused_unread(tmp_path, monkeypatch, column):
    monkeypatch.setattr(limits, "MAX_BATCH_BYTES", 1 << 20)
    monkeypatch.setattr(parquet, "_coded_columns", lambda metadata: [])
    model, path = pyfmrt.FM(["x"], k=0), tmp_path / "log.parquet"
    pq.write_table(
        table := pa.table({"x": UNEVEN[column](4000, 1000)}),
        path,
        write_batch_size=100,
        data_page_size=9999,
        dictionary_pagesize_limit=9999,
    )
    assert len(model.score_many(pyfmrt.read(path))) == len(table)
    pq.write_table(pa.table({"x": UNEVEN[column](2 << 20, 1)}), path)
    monkeypatch.delattr(pq.ParquetFile, "iter_batches")
    with pytest.raises(pyfmrt.InputError, match="expands to more than 1 MiB"):
        model.score_many(pyfmrt.read(path))


def test_a_text_that_no_line_could_hold_is_not_repeated(tmp_path, monkeypatch):
    pq.write_table(pa.table({"x": ["x" * 5000] * 9}), tmp_path / "log")
    monkeypatch.setattr(limits, "MAX_LINE_BYTES", 4000)
    with pytest.raises(pyfmrt.InputError, match="a text is longer than"):
        list(pyfmrt.read(tmp_path / "log"))


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.binary(max_size=40), st.integers(1, 8), st.integers(0, 1 << 40))
def test_any_bytes_are_safe(page, width, count):
    rows, longest, last = _pages.row_lengths(page, width, count, 0)
    assert rows <= count and last <= longest <= count
    assert (_pages.longest_text(page) > 0) <= (len(page) >= 4)
