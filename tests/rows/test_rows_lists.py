"""Padded lists of indices and vectors of numbers: the kinds of field that imported networks have."""

import json
import math
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import pyfmrt
from pyfmrt.rows._batch import Batch
from pyfmrt.scorer import describe
from support.commands import succeeds
from support.portable import key_of

FIELDS = {
    "site": "categorical",
    "seen": "mean",
    "tags": "sum",
    "recent": "mean:n",
    "dwell": "sum:n",
    "n": "length",
    "bid": "vector:1",
    "place": "vector:3/2",
    "place[2]": "continued",
}
EACH_KIND = pytest.mark.parametrize("kind", [pyfmrt.FM, pyfmrt.FFM])


def entries(row):
    batch = Batch()
    describe(pyfmrt.FM(FIELDS)).schema.codec.encode([row], batch)
    return sorted((list(FIELDS)[field], key, value) for field, key, value, _ in batch.row(0))


def generated_rows(count):
    random = np.random.default_rng(0)
    return [
        {
            "site": int(random.integers(3)),
            **{name: random.integers(3, size=3).tolist() for name in ("seen", "tags", "recent", "dwell")},
            "n": int(random.integers(5)),
            "bid": int(random.integers(3)) / 2,
            "place": (random.integers(-1, 2, 3) / 4).tolist(),
        }
        for _ in range(count)
    ]


def trained(kind):
    model = kind(FIELDS, on_unknown_field="error")
    model.learn_many(generated_rows(200), np.arange(200) % 2)
    return model


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"seen": [7, 0, 9, 0]}, [("seen", "7", 0.5), ("seen", "9", 0.5)]),
        ({"seen": np.array([7.0, 7.0, 0.0])}, [("seen", "7", 0.5), ("seen", "7", 0.5)]),
        ({"seen": [0, 0], "tags": [], "recent": None, "n": None, "place": None}, []),
        ({"tags": ("7", 0, None, 9)}, [("tags", "7", 1), ("tags", "9", 1)]),
        ({"tags": 7}, [("tags", "7", 1)]),
        (
            {"n": 2, "recent": [0, 5, 6], "dwell": [3]},
            [("recent", "0", 0.5), ("recent", "5", 0.5), ("dwell", "3", 1)],
        ),
        ({"recent": [5], "dwell": [3], "n": 4}, [("recent", "5", 0.25), ("dwell", "3", 1)]),
        ({"recent": [5, 6], "n": 0}, []),
        ({"bid": 0.5}, [("bid", "0", 0.5)]),
        ({"bid": ["0.5"]}, [("bid", "0", 0.5)]),
        ({"place": [0, -2, 0.25]}, [("place", "1", -2), ("place[2]", "2", 0.25)]),
        ({"place": np.array([3, 0, 0], np.float32)}, [("place", "0", 3)]),
    ],
)
def test_what_a_list_means(row, expected):
    assert entries(row) == sorted((name, key_of(name.removesuffix("[2]"), token), x) for name, token, x in expected)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"seen": [1, -1]}, "'seen': -1 is not an id"),
        ({"seen": "[1, 0]"}, r"'seen': '\[1, 0\]' is not an id"),
        ({"seen": {1, 2}}, "in a list, not the set"),
        ({"place": {"x": 1}}, "in a list, not the dict"),
        ({"place": [1, 2]}, "takes 3 numbers, not 2"),
        ({"place": [1, None, 2]}, "takes 3 numbers, not 2"),
        ({"place": [1, 2, 3, 4]}, "takes 3 numbers, not 4"),
        ({"place": [1, 2, math.inf]}, "infinite"),
        ({"place": [1, 2, 1e30]}, "beyond"),
        ({"place": [[1, 2, 3]]}, "cannot be a token"),
        ({"place[2]": 1}, "takes no value"),
        ({"recent": [1]}, "'recent': the list and its one length, 'n', must be given together"),
        ({"recent": [1], "n": 1}, "'dwell': the list and its one length"),
        ({"recent": [1], "dwell": [1], "n": [1, 1]}, "its one length"),
    ],
)
def test_a_bad_list_is_refused(row, reason):
    with pytest.raises(pyfmrt.InputError, match=reason):
        entries(row)


@pytest.mark.parametrize(
    "fields", [{"a": "mean:n"}, {"a": "sum:n", "n": "id"}, {"a": "vector:3/1", "b": "continued"}, {"a": "vector:0"}]
)
def test_a_field_needs_those_that_it_relies_on(fields):
    with pytest.raises(pyfmrt.InputError, match="field 'a'"):
        pyfmrt.FM(fields)


def test_a_field_is_removed_before_those_that_it_relies_on():
    model = trained(pyfmrt.FM)
    for name in ("n", "place[2]"):
        with pytest.raises(pyfmrt.InputError, match="needs the"):
            model.remove_field(name)
    assert model.fields == FIELDS
    for name in ("recent", "dwell", "n", "place", "place[2]"):
        model.remove_field(name)
    assert list(model.fields) == ["site", "seen", "tags", "bid"]


def test_the_keys_to_forget_are_those_that_rows_reach():
    schema = describe(pyfmrt.FM(FIELDS)).schema
    assert schema.keys_of("recent", 0) == [key_of("recent", "0")]
    assert schema.keys_of("seen", "7") == [key_of("seen", "7")]
    assert set(schema.keys_of("place", None)) == {key_of("place", str(place)) for place in range(3)}


@EACH_KIND
def test_tables_files_and_the_runtime_score_alike(kind, tmp_path):
    model, rows = trained(kind), generated_rows(40)
    expected = [model.score(row) for row in rows]
    assert len(set(expected)) == len(rows)
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    cells = (["|".join(map(str, np.atleast_1d(value))) for value in row.values()] for row in rows)
    (tmp_path / "a.csv").write_text("".join(",".join(line) + "\n" for line in (rows[0], *cells)))
    pl.DataFrame(rows).write_parquet(tmp_path / "a.parquet")
    paths = sorted(tmp_path.iterdir())
    tables = [pd.DataFrame(rows), pl.DataFrame(rows), pa.Table.from_pylist(rows)]
    for source in (rows, *tables, *map(pyfmrt.read, paths), *(pyfmrt.read(path).load() for path in paths)):
        assert model.score_many(source).tolist() == expected
    for source in (rows, *tables, pyfmrt.read(paths[0], multi=["seen", "tags", "recent", "dwell", "place"])):
        np.testing.assert_allclose(model.score_candidates({}, source), expected, atol=1e-6)
    assert pickle.loads(pickle.dumps(model)).score_many(rows).tolist() == expected
    model.save(tmp_path / "model")
    for path in paths:
        result = succeeds("score", tmp_path / "model", path)
        np.testing.assert_allclose(result.scores, expected, atol=1e-8)
        assert result.err == ""
    with pyfmrt.Runtime(tmp_path / "state", initial=pickle.loads(pickle.dumps(model))) as runtime:
        for row in rows:
            assert runtime.learn({name: np.array(value) for name, value in row.items()}, 1) == model.learn(row, 1)
    with pyfmrt.Runtime(tmp_path / "state") as runtime:
        assert runtime.score(rows[0]) == model.score(rows[0])


@EACH_KIND
def test_a_candidate_of_padding_or_zeros_hides_the_contexts_value(kind):
    model = trained(kind)
    context = {"seen": [1, 2], "recent": [1, 2], "dwell": [2, 1], "n": 2, "bid": 1, "place": [1, 1, 1]}
    candidates = [{}, {"seen": [0, 0]}, {"n": 0}, {"bid": 0}, {"place": [1, 0, 0]}, {"place": None}, {"place[2]": None}]
    candidates += generated_rows(5)
    expected = [model.score({**context, **candidate}) for candidate in candidates]
    np.testing.assert_allclose(model.score_candidates(context, candidates), expected, atol=1e-6)
    with pytest.raises(pyfmrt.InputError, match="given together"):
        model.score_candidates(context, [{"n": 1}])
