"""One row has one score, whichever way it reaches the model."""

import datetime
import decimal
import json
import random

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import pyfmrt
from pyfmrt.runtime.wire import records
from support.helpers import file_of
from support.portable import PortableModel

COUNT = 40
START = datetime.datetime(2024, 2, 27)
ZONE = datetime.timezone(datetime.timedelta(hours=9))
WORDS = ["espn", "Łódź", "a, b", 'say "hi"', "two\r\nlines", " padded ", "007", "NA", "61e10608", "back\\slash"]


def moment(rng):
    return START + datetime.timedelta(hours=rng.randrange(200), seconds=rng.choice([0, 1, 59.25]))


def amount(rng):
    return decimal.Decimal(rng.choice(["0", "1", "0.5", "1.25", "0.00001", "-3.1"]))


def float32(rng):
    return np.float32(rng.choice([0.1, 0.7, 1e-5, 3, 123.456]))


# Each column's kind, its type in Arrow, and what makes a value.
COLUMNS = {
    "word": ("categorical", pa.string(), lambda rng: rng.choice(WORDS)),
    "coded": ("categorical", pa.dictionary(pa.int8(), pa.string()), lambda rng: rng.choice(WORDS)),
    "flag": ("categorical", pa.bool_(), lambda rng: rng.random() < 0.5),
    "flag as number": ("numeric", pa.bool_(), lambda rng: rng.random() < 0.5),
    "whole": ("categorical", pa.int64(), lambda rng: rng.choice([0, -1, 14, 10**12])),
    "double": ("categorical", pa.float64(), lambda rng: rng.choice([0.1, 1e-7, 2.0, 1234.5625, 1 / 3])),
    "single": ("categorical", pa.float32(), float32),
    "single number": ("numeric", pa.float32(), float32),
    "single binned": ("binned", pa.float32(), float32),
    "single edged": (pyfmrt.Binned([0.1, 0.7, 100]), pa.float32(), float32),
    "decimal": ("categorical", pa.decimal128(38, 18), amount),
    "decimal number": ("numeric", pa.decimal128(12, 6), amount),
    "day": ("categorical", pa.date32(), lambda rng: moment(rng).date()),
    "stamp": ("categorical", pa.timestamp("us"), moment),
    "at": ("time", pa.timestamp("ns"), moment),
    "zoned": ("time", pa.timestamp("ms", "+09:00"), lambda rng: moment(rng).replace(tzinfo=ZONE)),
    "epoch": ("time", pa.int64(), lambda rng: 1_709_000_000_000 + rng.randrange(10**9)),
}
LISTS = {
    "tags": ("categorical", pa.list_(pa.string()), lambda rng: rng.sample(["a", "b c", "14", "é"], rng.randrange(4))),
    "embedding": ("vector", pa.list_(pa.float32()), lambda rng: [float32(rng) / 200 for _ in range(3)]),
    "site": (
        None,
        pa.struct({"id": pa.int64(), "geo": pa.struct({"city": pa.string()})}),
        lambda rng: {"id": rng.choice([3, 1003, None]), "geo": rng.choice([{"city": "Oslo"}, {"city": "Rome"}, None])},
    ),
}
ALL = {**COLUMNS, **LISTS}
FIELDS = {name: kind for name, (kind, _, _) in ALL.items() if kind} | dict.fromkeys(
    ["site.id", "site.geo.city"], "categorical"
)


def flat(table):
    """As one would export it to CSV."""
    table = table.flatten().flatten()
    for name, join in (("tags", "|".join), ("embedding", lambda items: str(np.array(items, np.float32).tolist()))):
        cells = [None if items is None else join(items) for items in table[name].to_pylist()]
        table = table.drop_columns(name).append_column(name, pa.array(cells, pa.string()))
    return table.set_column(1, "coded", table["coded"].cast(pa.string()))


def written(write):
    def read(table, rows, path):
        write(table, rows, path)
        return pyfmrt.read(path)

    return read


def as_json(value):
    return value.item() if isinstance(value, np.generic) else str(value)


SOURCES = {
    "arrow": lambda table, rows, path: table,
    "arrow chunks": lambda table, rows, path: pa.concat_tables([table[:7], table[7:]]),
    "pandas": lambda table, rows, path: table.to_pandas(),
    "pandas on arrow": lambda table, rows, path: table.to_pandas(types_mapper=pd.ArrowDtype),
    "pandas of the rows": lambda table, rows, path: pd.DataFrame(rows),
    "pandas' records": lambda table, rows, path: table.to_pandas().to_dict("records"),
    "polars": lambda table, rows, path: pl.from_arrow(in_utc(table)),
    "parquet": written(lambda table, rows, path: pq.write_table(table, path, row_group_size=16)),
    "parquet's rows": lambda *given: [row for row, _ in SOURCES["parquet"](*given)],
    "arrow's csv": written(lambda table, rows, path: pyarrow.csv.write_csv(in_utc(flat(table)), path)),
    "pandas' csv": written(lambda table, rows, path: flat(table).to_pandas().to_csv(path)),
    "polars' csv": written(lambda table, rows, path: pl.from_arrow(in_utc(flat(table))).write_csv(path)),
    "a csv's rows": lambda *given: [row for row, _ in SOURCES["pandas' csv"](*given)],
    "jsonl": written(
        lambda table, rows, path: path.write_text("\n".join(json.dumps(row, default=as_json) for row in rows))
    ),
    "polars' jsonl": written(lambda table, rows, path: pl.from_arrow(in_utc(table)).write_ndjson(path)),
}


def in_utc(table):
    place = table.schema.get_field_index("zoned")
    return table.set_column(place, "zoned", table["zoned"].cast(pa.timestamp("ms", "UTC")))


@pytest.fixture(scope="module", params=range(3))
def case(request, tmp_path_factory):
    """Rows, their table, and a model that has seen every token, saved and loaded."""
    rng, folder = random.Random(request.param), tmp_path_factory.mktemp("model")
    rows = [
        {name: make(rng) if rng.random() < 0.85 else None for name, (_, _, make) in ALL.items()} for _ in range(COUNT)
    ]
    table = pa.table({name: pa.array([row[name] for row in rows], kind) for name, (_, kind, _) in ALL.items()})
    model, labels = pyfmrt.FM(FIELDS, normalize=True, on_unknown_field="error"), [rng.randrange(2) for _ in rows]
    pq.write_table(table, folder / "log")
    model.learn_many(pyfmrt.read(folder / "log", multi=["tags"]), labels)
    model.save(folder / "model")
    model = pyfmrt.load(folder / "model")
    assert not {name for row in rows for name in model.explain(row)["unseen"]}
    return model, rows, table, np.array([model.score(row) for row in rows])


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_scores_as_the_requests_do(case, source, tmp_path):
    model, rows, table, expected = case
    assert_array_equal(model.score_many(SOURCES[source](table, rows, tmp_path / "log")), expected)


def test_rows_that_travel_as_events(case):
    model, rows, table, expected = case
    for given in (rows, table.to_pandas().to_dict("records")):
        assert_array_equal([model.score(records.unpack(records.packed_row(model, row))) for row in given], expected)


def test_candidates_take_the_place_of_the_contexts_values(case):
    model, rows, table, expected = case
    for candidates in (rows, table):
        assert model.score_candidates(rows[0], model.prepare(candidates)) == pytest.approx(expected, abs=1e-6)
    some = [{"site": {"id": 3}}, {"at": None}, {"tags": "a|14"}]
    context = {**rows[0], "site": {"id": 1003, "geo": {"city": "Oslo"}}, "at": START}
    assert model.score_candidates(context, some) == pytest.approx(
        [model.score(context | one) for one in some], abs=1e-6
    )


def test_the_format_page_is_enough_to_score_them(case, tmp_path):
    model, rows, table, expected = case
    portable = PortableModel(file_of(model))
    texts = SOURCES["pandas' csv"](table, rows, tmp_path / "log")
    for (text, _), row, score in zip(texts, rows, expected, strict=True):
        cells = {**text, "embedding": row["embedding"], "epoch": row["epoch"], "flag as number": row["flag as number"]}
        assert portable.score(cells) == pytest.approx(score, abs=1e-6)


def test_intervals_durations_and_sparse_columns(tmp_path):
    frame = pd.DataFrame(
        {
            "band": pd.cut([5, 35, np.nan, 50], [0, 30, 45, 100]),
            "span": pd.arrays.IntervalArray.from_tuples([(0, 1), (1, 2.5), None, (0, 1)]),
            "wait": pd.to_timedelta([90, 86_401, None, -5], unit="s"),
            "rare": pd.arrays.SparseArray([0, 0, 7, 0]),
            "thin": pd.arrays.SparseArray([np.nan, 0.5, np.nan, 2], dtype="float32"),
        }
    )
    (model := pyfmrt.FM(list(frame))).fit(frame, [1, 0, 1, 0])
    rows = frame.to_dict("records")
    expected = [model.score(row) for row in rows]
    assert model.n_features == 12
    frame.to_csv(tmp_path / "csv")
    dense = frame.assign(
        band=frame["band"].astype("interval[float64]"), rare=list(frame["rare"]), thin=list(frame["thin"])
    )
    dense.to_parquet(tmp_path / "parquet")
    events = [records.unpack(records.packed_row(model, row)) for row in rows]
    for source in (frame, pyfmrt.read(tmp_path / "csv"), pyfmrt.read(tmp_path / "parquet"), events):
        assert_array_equal(model.score_many(source), expected)


@pytest.mark.parametrize(
    "spellings",
    [
        [datetime.timedelta(2), "2 days", "2 days 00:00:00", "2 days 00:00:00.000000"],
        [datetime.timedelta(-1), "-1 days", "-1 days +00:00:00"],
        [datetime.timedelta(seconds=1.5), "0 days 00:00:01.500000", "0 days 00:00:01.500000000"],
        [datetime.time(9, 30, 10), "09:30:10", "09:30:10.000000000"],
        [decimal.Decimal("0E-18"), "0.E-18", 0],
    ],
    ids=lambda spellings: spellings[1],
)
def test_values_whose_spelling_depends_on_the_writer(spellings):
    (model := pyfmrt.FM(["x"])).learn({"x": spellings[0]}, 1)
    portable, expected = PortableModel(file_of(model)), model.score({"x": spellings[0]})
    assert {model.score({"x": value}) for value in spellings} == {expected} != {model.score({})}
    assert [portable.score({"x": value}) for value in spellings[1:]] == pytest.approx([expected] * len(spellings[1:]))


def test_a_sparse_cell_that_is_stored_twice_is_the_sum():
    twice = scipy.sparse.csr_array((np.array([100, 100, 2], np.int8), [4, 4, 1], [0, 3]), shape=(1, 5))
    (model := pyfmrt.FM(normalize=True)).learn([(4, 1.0), (1, 1.0)], 1)
    assert model.score_many(twice)[0] == model.score([(1, 2.0), (4, 200.0)])
    assert twice.nnz == 3


def test_chunks_with_more_categories_together_than_their_codes_can_count():
    ads = [[f"ad{100 * day + number}" for number in range(100)] for day in range(2)]
    kind = pa.dictionary(pa.int8(), pa.string())
    table = pa.table({"ad": pa.chunked_array([pa.array(day, kind) for day in ads])})
    (model := pyfmrt.FM(["ad"])).learn_many(table, np.ones(200))
    assert_array_equal(model.score_many(table), model.score_many([{"ad": ad} for day in ads for ad in day]))


def test_binned_keeps_the_order_of_magnitude_of_fractions():
    model, values = pyfmrt.FM({"cost": "binned"}), [0, 1e-9, 0.0001, 0.03, 0.5, 0.9, 1, -0.03, -1, -500]
    model.learn_many([{"cost": value} for value in (*values, 0.029, -501)], [1] * 12)
    assert model.n_features == len(values)


def test_a_time_is_its_hour_and_weekday_in_utc():
    (model := pyfmrt.FM({"at": "time"})).learn({"at": "2024-03-01 09:30:00"}, 1)
    same = [
        "2024-03-08T18:59+09:00",
        "2024/03/01 09:00:00 UTC",
        "1969-12-26T09:00Z",
        20240301093000,
        "20240301093000123",
    ]
    same += [1709285400 * unit for unit in (1, 10**3, 10**6, 10**9)]
    assert {model.score({"at": value}) for value in same} == {model.score({"at": "2024-03-01 09:30:00"})}
    assert model.score({"at": "2024-03-02 10:00"}) == model.score({}) < model.score({"at": "2024-03-02 09:00"})
    for value in ("03/01/2024", "2023-02-29", "2024-03-01 25:00"):
        with pytest.raises(pyfmrt.InputError, match="is not a time"):
            model.score({"at": value})


def test_a_vector_keeps_its_places_and_its_length():
    (model := pyfmrt.FM({"v": "vector"})).fit([{"v": [0.5, 1.5, 2.0]}], [1])
    gaps = [[0.5, None, 2], np.array([0.5, np.nan, 2]), "0.5||2", "[0.5 0. 2.]", "0.5,NA,2"]
    assert {model.score({"v": value}) for value in gaps} == {model.score({"v": [0.5, 0, 2]})}
    with pytest.raises(pyfmrt.InputError, match="it takes 3 numbers, not 2"):
        model.score({"v": [1, 2]})


def test_a_model_of_the_first_release_keeps_its_tokens(request):
    old = pyfmrt.load(request.config.rootpath / "models" / "stored" / "adam.fmrt")
    assert old.fields["device"] == "categorical"
    for model, count in ((pyfmrt.FM(old.fields), 4), (pyfmrt.FM(list(old.fields)), 2)):
        model.learn({"device": [True, "true", 0.5, "0.50"]}, 1)
        assert model.n_features == count


def test_an_object_for_a_new_name_is_a_record_unless_it_could_be_weights():
    (model := pyfmrt.FM()).learn({"site": {"id": 3}, "imp": [{"w": 300}, {"w": 728}], "words": {"a": 0.5, "b": 2}}, 1)
    model.learn({"imp": [{"w": 1}], "site": None}, 0)
    assert (list(model.fields), model.n_features) == (["site.id", "imp.w", "words"], 6)
    row = {}
    row["loop"] = row
    with pytest.raises(pyfmrt.InputError, match="nested more than 32 deep"):
        model.learn(row, 1)
