"""Tables and sparse matrices score as the same rows do as dicts."""

import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse

import pyfmrt
from support.helpers import bytes_of
from support.samples import FIELDS, KINDS, mixed_rows, trained

ROWS, LABELS = mixed_rows(5000, seed=1)
COLUMNS = {name: [row.get(name) for row in ROWS] for name in FIELDS}
MODEL = trained(KINDS["ffm"])
TEXTS = ("site", "ad")


def arrow_with(kind):
    return pa.table({**COLUMNS, **{name: pa.array(COLUMNS[name]).cast(kind) for name in TEXTS}})


TABLES = {
    "pandas": lambda: pd.DataFrame(COLUMNS),
    "pandas objects": lambda: pd.DataFrame(COLUMNS, dtype=object),
    "pandas nullable": lambda: pd.DataFrame(COLUMNS).convert_dtypes(),
    "pandas python strings": lambda: pd.DataFrame(COLUMNS).astype(dict.fromkeys(TEXTS, "string[python]")),
    "pandas categories": lambda: pd.DataFrame(COLUMNS).astype(dict.fromkeys([*TEXTS, "age", "item"], "category")),
    "pandas on arrow": lambda: pa.table(COLUMNS).to_pandas(types_mapper=pd.ArrowDtype),
    "pandas reversed twice": lambda: pd.DataFrame(COLUMNS)[::-1].copy().iloc[::-1, ::-1],
    "polars": lambda: pl.DataFrame(COLUMNS),
    "polars categories": lambda: pl.DataFrame(COLUMNS).with_columns(pl.col(TEXTS).cast(pl.Categorical)),
    "polars chunks": lambda: pl.concat([pl.DataFrame(COLUMNS)[:77], pl.DataFrame(COLUMNS)[77:]], rechunk=False),
    "arrow": lambda: pa.table(COLUMNS),
    "arrow batch": lambda: pa.RecordBatch.from_pydict(COLUMNS),
    "arrow chunks": lambda: pa.concat_tables([pa.table(COLUMNS)[:77], pa.table(COLUMNS)[77:]]),
    "arrow slice": lambda: pa.table({name: cells[:3] + cells for name, cells in COLUMNS.items()})[3:],
    "arrow dictionaries": lambda: arrow_with(pa.dictionary(pa.int8(), pa.string())),
    "arrow views": lambda: pytest.importorskip("pyarrow", "18") and arrow_with(pa.string_view()),
    "arrow bytes": lambda: arrow_with(pa.binary()),
}
LIBRARIES = [pd.DataFrame, pl.DataFrame, pa.table]


@pytest.mark.parametrize("form", TABLES)
def test_a_table_scores_as_its_rows(form):
    table = TABLES[form]()
    assert MODEL.score_many(table).tolist() == MODEL.score_many(ROWS).tolist()
    assert MODEL.score_many(table[:0]).shape == (0,)


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_table_teaches_what_its_rows_do(library):
    from_table, from_rows = KINDS["ffm"](), KINDS["ffm"]()
    table = library({**COLUMNS, "y": [bool(label) for label in LABELS], "w": [2.0] * len(ROWS)})
    from_table.fit(table, "y", "w")
    from_rows.fit(ROWS, LABELS, [2] * len(ROWS))
    assert bytes_of(from_table) == bytes_of(from_rows)
    assert pyfmrt.evaluate(MODEL, library(COLUMNS), table["y"]) == pyfmrt.evaluate(MODEL, ROWS, LABELS)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("dtype", ["int8", "uint64", "float32", "float64", "bool"])
def test_numbers_are_the_same_tokens_in_any_type(library, dtype):
    values = np.array([0, 1, 14, 2.5]).astype(dtype)
    model, rows = pyfmrt.FM(["a"]), [{"a": value} for value in values.tolist()]
    model.learn_many(rows, [1, 0, 1, 1])
    assert model.score_many(library({"a": values})).tolist() == model.score_many(rows).tolist()


@pytest.mark.parametrize("library", LIBRARIES)
def test_large_ids_beside_gaps_keep_their_digits(library):
    model, ids = pyfmrt.FM({"item": "id"}), [2**62 + 1, None]
    model.learn({"item": ids[0]}, 1)
    table = library({"item": pd.array(ids, "Int64") if library is pd.DataFrame else ids})
    assert model.score_many(table).tolist() == [model.score({"item": key}) for key in ids]


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_bad_cell_is_named(library):
    with pytest.raises(pyfmrt.InputError, match="row 4500: field 'bid': 'x' is not a number"):
        pyfmrt.FM({"bid": "numeric"}).score_many(library({"bid": ["1"] * 4500 + ["x"]}))
    with pytest.raises(pyfmrt.InputError, match="no column 'click'"):
        KINDS["fm"]().learn_many(library(COLUMNS), "click")


@pytest.mark.parametrize("library", LIBRARIES)
def test_no_python_object_is_made_for_a_row(library):
    count = 100_000
    table = library({"site": [f"s{number}" for number in range(count)], "bid": np.arange(count) / 7})
    (model := pyfmrt.FM({"site": "categorical", "bid": "numeric"})).score_many(table[:10])
    tracemalloc.start()
    model.score_many(table)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50 * count  # a str alone is more


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil"])
@pytest.mark.parametrize("family", [scipy.sparse.csr_matrix, scipy.sparse.csr_array])
def test_a_sparse_matrix_is_rows_of_pairs(form, family):
    random = np.random.default_rng(0)
    dense = random.normal(size=(50, 12)) * (random.random((50, 12)) < 0.2)
    rows = [[(column, row[column]) for column in np.flatnonzero(row)] for row in dense]
    from_matrix, from_rows, matrix = pyfmrt.FM(), pyfmrt.FM(), family(dense).asformat(form)
    assert from_matrix.learn_many(matrix, [0, 1] * 25).tolist() == from_rows.learn_many(rows, [0, 1] * 25).tolist()
    assert from_matrix.score_many(matrix).tolist() == from_rows.score_many(rows).tolist()


def test_a_bad_sparse_matrix_is_refused():
    matrix = scipy.sparse.csr_array(np.array([[1, 0], [0, np.inf]]))
    with pytest.raises(pyfmrt.InputError, match="row 1: column 1: inf is infinite"):
        pyfmrt.FM().score_many(matrix)
    matrix.indptr[1] = 99
    with pytest.raises(pyfmrt.InputError, match="malformed"):
        pyfmrt.FM().score_many(matrix)


def test_codes_beyond_the_categories_are_refused():
    tables = [
        pa.table({"site": pa.DictionaryArray.from_arrays([0, 10**9], ["a", "b"], safe=False)}),
        pd.DataFrame({"site": pd.Categorical.from_codes([0, 2], ["a", "b"], validate=False)}),
    ]
    for table in tables:
        with pytest.raises(pyfmrt.InputError, match="2 categories and the code"):
            pyfmrt.FM(["site"]).score_many(table)
