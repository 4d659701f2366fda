"""`read`'s options, the Dataset, and what is said about a file that does not suit a model."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pyfmrt
from support import logs
from support.helpers import bytes_of, run_python
from support.logs import KINDS, LABELS, ROWS, as_csv, table

save = logs.save
MODEL = logs.trained()


def test_a_dataset_is_lazy_and_a_loaded_one_needs_no_file(save):
    path = save(as_csv(table()))
    data = pyfmrt.read(path, **KINDS)
    rows, loaded = list(data), data.load()
    assert list(data) == rows
    path.write_bytes(as_csv(table()[:3]).encode())
    assert list(data) == rows[:2]
    path.unlink()
    assert list(loaded) == rows
    assert loaded.fields == logs.FIELDS
    assert loaded.labels.tolist() == LABELS
    assert_array_equal(MODEL.score_many(loaded), MODEL.score_many(ROWS))
    with pytest.raises(pyfmrt.InputError, match="log: No such file"):
        list(data)


def test_the_models_kinds_decide_how_cells_are_read(save):
    loaded = pyfmrt.read(save(as_csv(table()))).load()
    assert set(loaded.fields.values()) == {"categorical"}
    assert_array_equal(MODEL.score_many(loaded), MODEL.score_many(ROWS))


@pytest.mark.parametrize("now", ["y,b,a\n1,x,z\n", ""])
def test_a_file_that_got_another_header_is_not_read_with_the_old_one(save, now):
    data = pyfmrt.read(save("y,a,b\n1,z,x\n"))
    save(now)
    with pytest.raises(pyfmrt.InputError, match="header has changed"):
        list(data)


def test_globs_and_lists_of_files_that_differ(save, tmp_path):
    second, first = save("AD;Site;Click\n2;b;0\n", "day-2"), save("click,site,ad\n1,a,1\n", "day-1")
    save('{"clicked": true, "SITE": "c", "ad": 3}\n', "day-3")
    data = pyfmrt.read(tmp_path / "day-*")
    assert data.fields == {"site": "categorical", "ad": "categorical"}
    assert [(row["site"], label) for row, label in data] == [("a", 1), ("b", 0), ("c", 1)]
    assert pyfmrt.read([second, str(first)]).labels.tolist() == [0, 1]
    (model := pyfmrt.FM()).fit(data)
    assert (model.fields, model.n_features) == (data.fields, 6)
    assert pyfmrt.read(save("y,a\n1,x\n", "log[1]")).labels.tolist() == [1]


def test_standard_input_can_be_passed_over_twice_and_leaves_no_file(tmp_path):
    code = "import pyfmrt; data = pyfmrt.read('-'); print(data.labels.tolist(), list(data))"
    said = run_python(code, stdin="y,a\n1,x\n", env={"TMPDIR": str(tmp_path)})
    assert said == "[1.0] [({'a': 'x'}, 1.0)]"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"format": "xlsx"}, "format must be one of"),
        ({"label": "won"}, "label names 'won', but the columns are 'click', 'a'"),
        ({"ignore": ["b"]}, "ignore names 'b'"),
        ({"numeric": [1]}, "takes the names of columns"),
        ({"numeric": "a", "binned": "a"}, "both numeric and binned"),
        ({"label": "click", "weight": "click"}, "is the label"),
        ({"multi": {"a": "||"}}, "one ASCII character"),
        ({"decimal": ";"}, "decimal must be"),
        ({"skip_bad_rows": "no"}, "True or False"),
    ],
)
def test_bad_options(save, options, cause):
    with pytest.raises(pyfmrt.InputError, match=cause):
        pyfmrt.read(save("click,a\n1,x\n"), **options)


def test_bad_paths(tmp_path):
    causes = {"No such file": tmp_path / "none", "no file matches": tmp_path / "*.csv", "no data file": tmp_path}
    for cause, paths in {**causes, "paths is empty": [], "is not a path": None}.items():
        with pytest.raises(pyfmrt.InputError, match=cause):
            pyfmrt.read(paths)


def test_the_label_is_named_where_it_cannot_be_told(save):
    with pytest.raises(pyfmrt.InputError, match=r"there is no label column.*'won', 'a'"):
        pyfmrt.FM().fit(pyfmrt.read(save("won,a\n1,x\n")))
    path = save("click,y\n1,0\n")
    with pytest.raises(pyfmrt.InputError, match="the label could be 'click', 'y'"):
        pyfmrt.FM().fit(pyfmrt.read(path))
    (model := pyfmrt.FM()).fit(pyfmrt.read(path), "click")
    assert list(model.fields) == ["y"]


@pytest.mark.parametrize("text", ["x,y\n3,1\n", '{"x": 3, "y": 1}\n'], ids=["csv", "jsonl"])
def test_a_field_with_a_labels_usual_name_stays_a_feature(save, text):
    (model := pyfmrt.FM(["x", "y"])).learn({"x": 3, "y": 1}, 1)
    data = pyfmrt.read(save(text))
    assert model.score_many(data)[0] == model.score({"x": 3, "y": 1})
    with pytest.raises(pyfmrt.InputError, match="'y' is a field of the model"):
        pyfmrt.evaluate(model, data)


def test_regression_labels(save):
    data = pyfmrt.read(save("y;a\n2,5;x\n-7;z\n"))
    assert data.labels.tolist() == [2.5, -7]
    assert pyfmrt.evaluate(pyfmrt.FM(["a"], task="regression"), data)["mean_label"] == -2.25
    with pytest.raises(pyfmrt.InputError, match=r"line 2: the label '2,5' is not from 0 to 1.*regression"):
        pyfmrt.FM().fit(data.load())


@pytest.mark.parametrize(
    ("text", "multi"),
    [
        ("y,tags,w\n1,a|b| 14.0,2.5\n0,,1\n1,c|,0.5\n", ["tags"]),
        ('y,tags,w\n1,"a,b,14",2.5\n0,,1\n1,c,0.5\n', {"Tags": ","}),
        ("y;tags;w\n1;b 14  a;2,5\n0;;1\n1;c;0,5\n", {"tags": " "}),
        ('{"y":1,"tags":"a|b|14","w":2.5}\n{"y":0,"w":1}\n{"y":1,"tags":["c"],"w":"0.5"}\n', "tags"),
    ],
    ids=["bars", "commas", "spaces", "jsonl"],
)
def test_multi_valued_cells_and_a_weight_column(save, text, multi):
    data = pyfmrt.read(save(text), weight="w", multi=multi)
    from_file, from_rows = pyfmrt.FFM(["tags"]), pyfmrt.FFM(data.fields)
    from_file.learn_many(data)
    from_rows.learn_many([{"tags": ["a", "b", 14]}, {}, {"tags": "c"}], [1, 0, 1], [2.5, 1, 0.5])
    assert bytes_of(from_file) == bytes_of(from_rows)


@pytest.mark.parametrize("weight", ["", "-1", "NA", "inf", "x"])
def test_a_bad_weight(save, weight):
    with pytest.raises(pyfmrt.InputError, match="line 2: the weight"):
        pyfmrt.FM().fit(pyfmrt.read(save(f"y,a,w\n1,x,{weight}\n"), weight="w"))


def test_a_file_with_none_of_the_models_columns_is_an_error(save):
    with pytest.raises(pyfmrt.InputError, match=r"none of the model's columns \('site', .*it has 'u', 'v'"):
        MODEL.score_many(pyfmrt.read(save("u,v\n1,2\n")))


@pytest.mark.parametrize("text", ["site,ad id,bid\nespn,14,2\n", '{"site": "espn", "ad id": 14, "bid": 2}\n'])
def test_a_file_that_lacks_some_gets_a_warning_that_names_them(save, text):
    with pytest.warns(UserWarning, match="lacks the model's columns 'size', 'age'$"):
        assert MODEL.score_many(pyfmrt.read(save(text)))[0] == MODEL.score({"site": "espn", "ad id": 14, "bid": 2})


@pytest.mark.parametrize("as_json", [False, True])
def test_training_warns_about_continuous_and_unique_columns_declared_as_categories(save, as_json):
    rows = [{"y": n % 2, "request": f"r{n}", "price": n % 70 / 8, "ad": n % 90} for n in range(200)]
    path = save("\n".join(map(json.dumps, rows)) if as_json else as_csv([rows[0], *map(dict.values, rows)]))
    with pytest.warns(UserWarning) as caught:
        pyfmrt.FFM(["request", "price", "ad"]).fit(pyfmrt.read(path), epochs=2)
    unique, continuous = (str(warning.message) for warning in caught)
    assert "'request' is unique per row" in unique
    assert "'price' looks continuous" in continuous
    pyfmrt.FFM().fit(pyfmrt.read(path))  # a warning would fail the test


BAD_ROWS = {
    "csv": ("y,a,n\n", "1,é,1\n", [b"1,x\n", b"7,x,1\n", b"1,x,abc\n", b'1,"x"y,1\n', b'1,"x,1\n']),
    "libffm": ("", "1 0:1:1 # é\n", [b"1 0:5:1 0:7\n", b"x 0:5:1\n"]),
    "jsonl": ("", '{"y":1,"a":"é","n":1}\n', [b'{"y":1,"a\n', b'{"a":"x"}\n', b'{"y":1,"a":"x","n":"z"}\n', b"3\n"]),
}


@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize("format", BAD_ROWS)
def test_skipped_rows_are_counted_reported_and_leave_no_trace(save, format, loaded):
    header, good, bad = BAD_ROWS[format]
    bad = [*bad, b"\0\0\0" + good.encode()]
    options = {} if format == "libffm" else {"numeric": ["n"]}
    clean = pyfmrt.read(save(header + good * (len(bad) + 1), "clean"), **options)
    data = pyfmrt.read(save(header.encode() + good.encode().join([b"", *bad, b""])), skip_bad_rows=True, **options)
    skipping, expected = pyfmrt.FFM(clean.fields), pyfmrt.FFM(clean.fields)
    with pytest.warns(UserWarning, match="skipped") as caught:
        data = data.load() if loaded else data
        skipping.learn_many(data)
    assert f"skipped {len(bad)} bad rows of {2 * len(bad) + 1}: " in str(caught[-1].message)
    assert f"log, line {2 + bool(header)}: " in str(caught[-1].message)
    assert data.skipped == len(bad)
    expected.learn_many(clean)
    assert bytes_of(skipping) == bytes_of(expected)


def test_skipping_hides_neither_a_wholly_bad_file_nor_arrays_out_of_line(save):
    with pytest.raises(pyfmrt.InputError, match=r"every row is bad, starting with .*line 2"):
        pyfmrt.FM().fit(pyfmrt.read(save("y,a\n5,x\n6,x\n"), skip_bad_rows=True))
    with pytest.raises(pyfmrt.InputError, match="no longer line up"):
        pyfmrt.FM().fit(pyfmrt.read(save("a,b\nx,z\nx\nx,z\n"), skip_bad_rows=True), np.ones(3))
