"""Logs as they lie: folders, archives, exports without a header, nested JSON and other tools' text."""

import bz2
import gzip
import io
import json
import lzma
import os
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import pyfmrt
from pyfmrt import limits
from pyfmrt.data._json import JsonParser
from pyfmrt.data._records import RecordParser, Use
from pyfmrt.data.jsonline import json_record
from pyfmrt.data.origins import Origin
from pyfmrt.data.records import _or_error
from pyfmrt.data.sources import table_kinds
from pyfmrt.schema import Schema, parse_fields
from support import logs
from support.commands import refusal, succeeds
from support.helpers import bytes_of
from support.logs import as_csv

save = logs.save
TEXT, ROWS = b"click,ad\n1,a\n0,b\n", [({"ad": "a"}, 1), ({"ad": "b"}, 0)]


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


PACKERS = {
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": lambda text: pa.compress(text, "zstd", asbytes=True),
    "zip": lambda text: zipped({"log.csv": text, "__MACOSX/._log.csv": b"\0"}),
}


@pytest.mark.parametrize("packing", PACKERS)
def test_packed_files_are_read_whole_or_refused(save, packing):
    packed = PACKERS[packing](TEXT)
    assert list(pyfmrt.read(save(packed)).load()) == ROWS
    with pytest.raises(pyfmrt.InputError, match=f"the {packing} data is damaged or cut short"):
        list(pyfmrt.read(save(packed[:-6])))


def test_a_zip_archive_is_a_folder(save):
    parts = {"out/day=2/part": gzip.compress(TEXT), "out/day=1/part": TEXT, "out/_SUCCESS": b""}
    assert [row["day"] for row, _ in pyfmrt.read(save(zipped(parts)))] == ["1", "1", "2", "2"]
    with pytest.raises(pyfmrt.InputError, match="a spreadsheet"):
        pyfmrt.read(save(zipped({"[Content_Types].xml": b""})))


WRITERS = {
    "csv": lambda path: path.write_bytes(TEXT),
    "jsonl": lambda path: path.write_text('{"click": 1, "ad": "a"}\n{"click": 0, "ad": "b"}\n'),
    "parquet": lambda path: pq.write_table(pa.table({"click": [1, 0], "ad": ["a", "b"]}), path),
}


@pytest.mark.parametrize("format", WRITERS)
def test_a_folder_with_partitions_markers_and_an_empty_part(tmp_path, format):
    root, sites = tmp_path / "run=7" / "out", {"__HIVE_DEFAULT_PARTITION__": None, "a%2Fb": "a/b", "espn": "espn"}
    for folder in (root / f"site={site}" for site in sites):
        folder.mkdir(parents=True)
        WRITERS[format](folder / "part-0")
        (folder / "part-1").touch()
        (folder / ".part-0.crc").write_bytes(b"crc\0")
    (root / "_SUCCESS").touch()
    (root / "_temporary").mkdir()
    WRITERS[format](root / "_temporary" / "part-0")
    rows = [{**row, "site": site} for site in sites.values() for row, _ in ROWS]
    for paths in (root, root / "*", root / "*" / "part-*", sorted(root.iterdir())):
        (model := pyfmrt.FM()).fit(data := pyfmrt.read(paths))
        assert model.fields == {"ad": "categorical", "site": "categorical"}
        assert_array_equal(model.score_many(data), model.score_many(rows))
    one = pyfmrt.read(root / "site=espn")
    assert list(one.fields) == ["ad"]
    assert_array_equal(model.score_many(one), model.score_many(rows[4:]))


def test_a_table_whose_files_may_hold_deleted_rows_is_refused(tmp_path):
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(pyfmrt.InputError, match="Delta"):
        pyfmrt.read(tmp_path)


@pytest.mark.parametrize("separator", [",", "\t", "\x01", "::", " ", "~|~", "§", "^", "\x1f"])
def test_any_separator_with_or_without_a_header(save, separator):
    text = TEXT.decode().replace(",", separator)
    named = {} if separator in (",", "\t", "\x01", "::", " ") else {"separator": separator}
    assert list(pyfmrt.read(save(text), **named if separator == "~|~" else {})) == ROWS
    for content in (text, text.partition("\n")[2]):
        assert list(pyfmrt.read(save(content), columns=["click", "ad"], **named)) == ROWS


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("1,s1,a1\n0,s2,a2\n1,s1,a3\n", {"label": "1"}, "line 1: this is a row of data.*--columns"),
        ("7|24|M|nurse\n8|53|F|other\n9|23|M|cook\n", {}, "line 1: this is a row of data.*--columns"),
        ("espn,nike\ncnn,nike\nespn,puma\n", {}, "--columns"),
        ("0,b\n1,a\nclick,ad\n1,c\n", {}, "line 1: this row stands above the header"),
        ("1,a\n", {"columns": ["y", "a", "b"]}, "columns has 3 names.*--separator"),
        ("click=ad\n1=a\n", {}, "the only column is 'click=ad'.*--separator"),
        ("click   a   b\n1    x  y\n", {}, "line 1: the columns are lined up with spaces"),
        ('y\tq\n1\t"red\n0\tx\n1\t27"\n', {}, "line 2: a quote .* look like rows.*--quoting none"),
        ('y\tq\n1\t"red\n0\tx\n', {}, "line 2: a quote is never closed.*--quoting none"),
        ("1,3 5:1 7:1\n", {}, "'1,3' is several labels"),
        ("1 -5:1 7:1\n", {}, "'-5:1' is not id:value"),
        ("0:1 7:1\n1:1 8:1\n", {}, "the label is missing.*--weight weight"),
        ("1 |a x\n1 |a y:z\n", {}, "line 2: in 'y:z'"),
        ("1 2 0.3 |a x\n", {}, "a base score is not read"),
        ("y,x\n" + "".join(f"1,{n / 7}\n" for n in range(600)) + "1,?\n", {}, "line 602: .*--categorical"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_no_row_is_lost_or_misread_in_silence(save, text, options, cause):
    with pytest.raises(pyfmrt.InputError, match=cause):
        pyfmrt.FM().fit(pyfmrt.read(save(text), **options))


@pytest.mark.parametrize(
    ("text", "quoting", "cells"),
    [
        ('y,q\n1,"27\\" tv"\n1,"27\\""\n1,"a""b"\n1,C:\\\n', None, ['27" tv', '27"', 'a"b', "C:\\"]),
        ('y\tq\n1\t"Big" sale\n1\t"red\n1\t"x" y\n', None, ['"Big" sale', '"red', '"x" y']),
        ('y,q\n1,"a\\\\b"\n1,a\\,b\n1,a\\\nb\n1,C:\\dir\n', "backslash", ["a\\b", "a,b", "a\nb", "C:\\dir"]),
        ('y\tq\n1\t"red\n0\t"x"\n1\t27"\n', "none", ['"red', '"x"', '27"']),
        ('y,q\n1,5\\"x\n1,"a,\\"b"\n1,C:\\\\d\n', None, ['5"x', 'a,"b', "C:\\d"]),
        ('y q\n1 "a,b c"\n1 d,e\n0 f,g\n', None, ["a,b c", "d,e", "f,g"]),
        ('y\tq\n1\t"red\n0\tx"\n', "double", ["red\n0\tx"]),
    ],
)
def test_quoting(save, text, quoting, cells):
    assert [row["q"] for row, _ in pyfmrt.read(save(text), quoting=quoting)] == cells


def test_escaped_separators_do_not_count_as_cells(save):
    rows, expected = "t,a\\,b\\,c\nf,d\\,e\n", [({"q,r": "a,b,c"}, 1), ({"q,r": "d,e"}, 0)]
    assert list(pyfmrt.read(save(rows), columns=["y", "q,r"], quoting="backslash")) == expected
    assert list(pyfmrt.read(save("y,q\\,r\n" + rows), quoting="backslash")) == expected


def test_an_object_in_a_cell_of_csv_does_not_pass_for_its_members(save):
    with pytest.warns(UserWarning, match="lacks the model's columns 'site.id'"):
        model = pyfmrt.FM(["ad", "site.id"], on_unknown_field="ignore")
        model.score_many(pyfmrt.read(save('ad,site\nx,"{""id"": 1}"\n')))


def test_a_word_of_vowpal_wabbits_may_hold_other_spaces(save):
    assert list(pyfmrt.read(save("1 |q a\u3000b c\n"))) == [({"q": {"a\u3000b": 1, "c": 1}}, 1)]


def learned_alike(data, rows, labels, weights):
    from_file, from_rows = pyfmrt.FM(data.fields), pyfmrt.FM(data.fields)
    from_file.learn_many(data)
    from_rows.learn_many(rows, labels, weights)
    return bytes_of(from_file) == bytes_of(from_rows)


def test_vowpal_wabbits_text(save):
    text = "1 2.5 'first|site espn |words:2 a b:0.25 a\n-1 second|site cnn | loose\n\n1 |label x\n"
    rows = [{"site": "espn", "words": {"a": 4, "b": 0.5}}, {"site": "cnn", "default": "loose"}, {"label": "x"}]
    data = pyfmrt.read(save(text))
    assert data.fields == dict.fromkeys(["site", "words", "default", "label"], "categorical")
    assert learned_alike(data, rows, [1, 0, 1], [2.5, 1, 1])
    assert list(pyfmrt.evaluate(pyfmrt.FM(data.fields), data, by="_tag")["groups"]) == ["first", "second", None]
    assert list(pyfmrt.read(save("|site espn\n'a |site cnn\n"))) == [
        ({"site": {site: 1}}, None) for site in ("espn", "cnn")
    ]


def test_weights_after_labels(save):
    pairs = [[(7, 1)], [(8, 1)]]
    assert learned_alike(pyfmrt.read(save("1:0.5 7:1\n0:2 8:1\n")), pairs, [1, 0], [0.5, 2])
    assert learned_alike(pyfmrt.read(save("1:3 7:1\n1:2 8:1\n"), weight="weight"), pairs, [1, 1], [3, 2])
    files = [save("1 0:7:1\n", "plain"), save("-1:2 0:8:1\n", "weighted")]
    assert learned_alike(pyfmrt.read(files), [[(0, 7, 1)], [(0, 8, 1)]], [1, 0], [1, 2])
    assert list(pyfmrt.read(save("1:0.5 2:1\n1:0.7 2:1\n"))) == [([(1, x), (2, 1)], None) for x in (0.5, 0.7)]


def test_an_outcome_log_brings_its_weights_and_keeps_its_notes_apart(save):
    notes = {"_time": 1.7e9, "_id": "a", "_score": 0.1, "_version": 4}
    lines = [
        {"label": 1, "weight": 3, **notes, "y": "p", "click": "q"},
        {"label": 0, "weight": 1, **notes, "time": "x"},
    ]
    data = pyfmrt.read(save("\n".join(map(json.dumps, lines))))
    assert list(data.fields) == ["y", "click", "time"]
    assert learned_alike(data, [{"y": "p", "click": "q"}, {"time": "x"}], [1, 0], [3, 1])
    assert pyfmrt.evaluate(pyfmrt.FM(data.fields), data, by="_version")["groups"][4]["mean_label"] == 0.75


def mixed_log(count=300):
    rng = np.random.default_rng(0)
    return [
        {
            "request": f"r{number}",
            "click": number % 2,
            "user": int(rng.integers(200)),
            "floor": float(rng.choice([0.5, 1.25])),
            "bid": float(rng.uniform(1, 3)),
            "cost": float(rng.lognormal(-6, 3)),
            "past_clicks": int(rng.integers(5000)),
            "logged": 1_709_000_000_000 + 60_000 * number,
            "when": f"2024-03-01T09:{number % 60:02}:00Z",
            "os": str(rng.choice(["4.1", "4.10", "5.0"])),
            "tags": rng.choice(list("abcdef"), 1 + number % 3, replace=False).tolist(),
            "embedding": rng.normal(size=3).round(3).tolist(),
            "segments": rng.choice(12, 1 + number % 3, replace=False).tolist(),
            "mobile": bool(number % 3),
            "os_version": f"{rng.integers(5, 18)}.{rng.integers(1, 8)}",
            "city": f"Town {rng.integers(9)}, {rng.choice(list('ABCDEFGHI'))}" + ", US" * (number % 2),
            "site": {"id": int(rng.integers(5)), "name": "x"},
        }
        for number in range(count)
    ]


INFERRED = {
    **dict.fromkeys(
        ["user", "floor", "os", "tags", "segments", "mobile", "os_version", "city", "site.id", "site.name"],
        "categorical",
    ),
    **{"bid": "numeric", "cost": "binned", "past_clicks": "binned", "logged": "time", "when": "time"},
    "embedding": "vector",
}
FORMS = {
    "rows": lambda rows, save: rows,
    "pandas": lambda rows, save: pd.DataFrame(rows),
    "polars": lambda rows, save: pl.DataFrame(rows),
    "arrow": lambda rows, save: pa.Table.from_pylist(rows),
    "jsonl": lambda rows, save: pyfmrt.read(save("\n".join(map(json.dumps, rows)))),
    "parquet": lambda rows, save: pyfmrt.read(save(pd.DataFrame(rows).to_parquet())),
    "csv": lambda rows, save: pyfmrt.read(save(pd.json_normalize(rows).to_csv())),
    "csv with bars": lambda rows, save: FORMS["csv"](
        [
            {**row, **{name: "|".join(map(str, row[name])) for name in ("tags", "segments", "embedding")}}
            for row in rows
        ],
        save,
    ),
    "csv of NumPy's arrays": lambda rows, save: pyfmrt.read(
        save(pa.Table.from_pylist(rows).flatten().to_pandas().to_csv())
    ),
    "csv with decimal commas": lambda rows, save: pyfmrt.read(
        save(pd.json_normalize(rows).to_csv(sep=";", decimal=","))
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_kinds_are_inferred_alike_everywhere(save, form):
    rows = mixed_log()
    (expected := pyfmrt.FM()).fit(rows, "click")
    (model := pyfmrt.FM()).fit(FORMS[form](rows, save), "click")
    assert model.fields == INFERRED
    assert bytes_of(model) == bytes_of(expected)
    assert model.score({"os": "4.1"}) != model.score({"os": "4.10"})


@pytest.mark.parametrize("mark", ",; ")
def test_lists_between_marks_that_also_stand_in_names(save, mark):
    rows = mixed_log()
    table = pd.DataFrame({name: [mark.join(map(str, row[name])) for row in rows] for name in ("segments", "embedding")})
    table["grouped"] = [f"{1000 ** (number % 3) * (1 + number % 7):,}" for number in range(len(rows))]
    fields = pyfmrt.read(save(table.to_csv())).fields
    assert {name: getattr(kind, "stored", kind) for name, kind in fields.items()} == {
        "segments": "categorical" if mark == " " else f"token split {mark}",
        "embedding": "vector of 3",
        "grouped": "categorical",
    }


@pytest.mark.parametrize("spelling", ["1,{:03}.25", "1.{:03},25", "1 {:03},5", "1{},25", "${}.99", "{}.5%"])
def test_numbers_with_marks_do_not_become_tokens_in_silence(save, spelling):
    path = save("click\tbid\n" + "".join(f"1\t{spelling.format(number % 30)}\n" for number in range(60)))
    with pytest.warns(UserWarning, match="'bid' is not read as numbers"):
        assert pyfmrt.read(path).fields == {"bid": "categorical"}
    if spelling == "1{},25":
        assert pyfmrt.read(path, decimal=",").fields == {"bid": "numeric"}


def test_scoring_is_quiet_about_row_ids_and_about_no_other_column(save):
    first = save("ad,request\n" + "".join(f"a,r{number}\n" for number in range(1500)), "1.csv")
    with pytest.warns(UserWarning) as caught:
        pyfmrt.FM(["ad"]).score_many(pyfmrt.read([first, save("ad,late\na,x\n", "2.csv")]))
    assert [str(one.message) for one in caught] == ["the model has no field 'late', so it is ignored"]


@pytest.mark.parametrize("gap", ["", "NULL", "\\N"])
def test_a_row_id_is_left_out_though_a_few_rows_lack_it(save, gap):
    lines = [f"{n % 2},s{n % 3},{f'r{n}' if n % 20 else gap},{gap if n % 2 else f'u{n}'}\n" for n in range(200)]
    assert list(pyfmrt.read(save("y,site,request,user\n" + "".join(lines))).fields) == ["site", "user"]


def test_declared_kinds_stand_and_iteration_keeps_every_column(save):
    rows = mixed_log()
    path = save("\n".join(map(json.dumps, rows)))
    fields = pyfmrt.read(path, categorical=["request", "bid", "site"], time=["user"], ignore=["os"]).fields
    assert [fields.get(name) for name in ("request", "bid", "site", "user", "os")] == [
        *["categorical"] * 3,
        "time",
        None,
    ]
    assert "site.id" not in pyfmrt.read(path, ignore=["site"]).fields
    assert next(iter(pyfmrt.read(path)))[0]["request"] == "r0"
    assert table_kinds(pd.DataFrame(rows), {"bid": "binned"}) == {**INFERRED, "click": "categorical", "bid": "binned"}


@pytest.mark.parametrize("form", ["jsonl", "parquet", "arrow", "pandas"])
def test_an_object_is_a_record_or_tokens_with_weights(save, form):
    rows = [
        {"out": {"won": n % 2}, "size": {"w": 3, "h": n % 3}, "imp": [{"pos": 1}, {"pos": n % 4}]} for n in range(9)
    ]
    (model := pyfmrt.FM()).fit(data := FORMS[form](rows, save), "out.won")
    assert set(model.fields) == {"size.w", "size.h", "imp.pos"}
    assert_array_equal(model.score_many(data), model.score_many(rows))
    (model := pyfmrt.FM(["size"], on_unknown_field="ignore")).fit(data, "out.won")
    assert model.n_features == 2
    assert_array_equal(model.score_many(data), model.score_many(rows))


def test_objects_whose_keys_vary_are_weights_and_a_late_key_is_found(save):
    lines = [json.dumps({"y": n % 2, "words": {f"w{n % 9}": 0.5}}) for n in range(12_000)]
    path = save("\n".join([*lines, '{"y": 1, "late": {"city": "Oslo"}}']))
    assert list(pyfmrt.read(path).fields) == ["words", "late.city"]
    (model := pyfmrt.FM(["words", "late.city"])).fit(pyfmrt.read(path))
    assert model.n_features == 10


SCALARS = st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.floats() | st.text('a1."\\é/[ ', max_size=4)
KEYS = st.sampled_from(["a", "b", "n", "é", "a.b"])
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3))
JSON_FIELDS = {"a.a": "categorical", "a.n": "numeric", "b": "categorical", "n": "binned", "é": "vector"}


@pytest.mark.slow
@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(
    st.dictionaries(KEYS, VALUES, max_size=4), st.booleans(), st.integers(0, 99), st.sampled_from(["", *'x0,"{}]-.'])
)
def test_the_quick_way_through_json_gives_what_the_json_module_gives(record, ascii, place, damage):
    line = json.dumps(record, ensure_ascii=ascii)
    schema, outcomes = Schema(parse_fields(JSON_FIELDS)), []
    if damage and all(key in ("b", "n", "é") for key in record):  # what no field takes is passed over unchecked
        line = line[: place % len(line)] + damage + line[place % len(line) + 1 :]

    def use_of(name):
        return Use(name, schema.numbers.get(name, -1), is_record=name == "a")

    for kind, given_as in ((JsonParser, line.encode()), (RecordParser, _or_error(json_record, line))):
        batch, _, _, faults = kind(schema.codec, use_of, 0, False, False).parse([given_as] * 2, {}, True, None, None)
        outcomes.append((faults, [batch.row(row) for row in range(batch.rows)]))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [('{"a": {"b" : 1, "b": 2}}', "appears twice"), ('{"c":' + "[" * 32 + "]" * 32 + "}", "nested"), ("{}{}", "Extra")],
)
def test_a_bad_line_far_into_json(save, line, cause):
    with pytest.raises(pyfmrt.InputError, match=f"line 30001: .*{cause}"):
        pyfmrt.FM(["a.b"]).score_many(pyfmrt.read(save('{"a": {"b": 1}}\n' * 30_000 + line)))


@pytest.mark.parametrize(
    "unused", ['{"x":1,{"click":0,"ad":"b"}}', "[1,2}", '{"x"}', "[1 2]", "[1,]", "{1:2}", "[tru]"]
)
def test_damage_in_a_value_that_no_field_takes_is_refused(save, unused):
    path = save('{"click":1,"ad":"a"}\n' * 20_000 + f'{{"click":1,"ad":"a","ext":{unused}}}\n')
    with pytest.raises(pyfmrt.InputError, match="line 20001: a line must be one whole JSON object"):
        pyfmrt.FM(["ad"], on_unknown_field="ignore").score_many(pyfmrt.read(path))


def test_labels_with_the_tables_index_in_another_order_are_refused():
    frame = pd.DataFrame({"ad": range(5), "click": [1, 0, 0, 1, 0]})
    shuffled = frame[["ad"]].iloc[::-1]
    with pytest.raises(pyfmrt.InputError, match=r"labels.loc\[table.index\]"):
        pyfmrt.FM().fit(shuffled, frame["click"])
    assert pyfmrt.FM().fit(shuffled, frame["click"].loc[shuffled.index])[0]["rows"] == 5


def test_a_tables_columns_are_matched_and_missed_as_a_files_are():
    (model := pyfmrt.FM(["site", "ad id"])).learn({"site": "a", "ad id": 1}, 1)
    with pytest.warns(UserWarning, match="lacks the model's columns 'site'"):
        assert model.score_many(pd.DataFrame({"Ad_ID": [1]}))[0] == model.score({"ad id": 1})
    with pytest.raises(pyfmrt.InputError, match="none of the model's columns"):
        model.score_many(pd.DataFrame({"other": [1]}))


def test_under_privacy_no_row_decides_a_kind_or_a_mark(save):
    def private(fields):
        return pyfmrt.FM(fields, k=0, buckets=16, optimizer=pyfmrt.DPAdam(epsilon=1, delta=1e-6))

    path = save("y;id;bid;age\n" + "".join(f"{n % 2};r{n};{n},5;{n}\n" for n in range(100)))
    data = pyfmrt.read(path, binned=["age"])
    assert data.fields == {"bid": "numeric", "age": "binned"}
    assert private(data.fields).fields == {"id": "categorical", "bid": "categorical", "age": "binned"}
    with pytest.raises(pyfmrt.InputError, match=r"line 2: .*the decimal mark '\.'"):
        private({"bid": "numeric"}).score_many(pyfmrt.read(path, ignore=["id", "age"]))
    with pytest.raises(pyfmrt.InputError, match="the rows decide which fields"):
        private(pyfmrt.read(save('{"y": 1, "a": 2}')).fields)


def test_train_needs_no_flags_and_its_options_travel_with_the_model(save, tmp_path):
    model, rows = tmp_path / "model", mixed_log()
    said = succeeds("train", save("\n".join(map(json.dumps, rows))), "-o", model).err
    assert (
        "numeric: 'bid'\n" in said and "vector of 3: 'embedding'\n" in said and "unique in each row: 'request'" in said
    )
    bare = save(as_csv([[number % 2, f"a{number % 3}\x02b", number / 4] for number in range(30)], "\x01"))
    assert "--columns" in refusal("train", bare, "-o", model)
    flags = ["--columns", 'won,tags,"bid, usd"', "--label", "won", "--binned", "bid\\, usd", "--multi", "tags"]
    succeeds("train", bare, "-o", model, *flags, "--multi-separator", "\\x02")
    loaded = pyfmrt.load(model)
    expected = loaded.score({"tags": ["a0", "b"], "bid, usd": 0})
    assert succeeds("score", model, bare).scores[0] == pytest.approx(expected)
    assert loaded.score({"tags": "a0\x02b", "bid, usd": 0}) == expected
    headed = pyfmrt.read(save('won,tags,"bid, usd"\n1,a0\x02b,0\n'))
    assert pyfmrt.evaluate(loaded, headed)["mean_score"] == expected


@pytest.mark.skipif(sys.platform != "linux", reason="other systems give the copy a name for an instant")
def test_standard_input_never_has_a_name_on_disk(tmp_path):
    code = "import os, pickle, sys, pyfmrt; pickle.dump((pyfmrt.read('-'), os.listdir()), sys.stdout.buffer)"
    done = subprocess.run(
        [sys.executable, "-c", code], input=TEXT, capture_output=True, cwd=tmp_path, env={**os.environ, "TMPDIR": "."}
    )
    data, names = pickle.loads(done.stdout)
    assert (list(data), names) == (ROWS, [])


def test_a_pinned_file_gives_the_same_whole_lines_as_it_grows(save):
    pinned = Origin(str(save(TEXT + b"1,ha"))).pinned()
    save(TEXT + b"1,half\n1,more\n")
    with pinned.open() as file:
        assert file.read() == TEXT


@pytest.mark.parametrize(
    "column",
    [["x" * 5000] * 300, [["x" * 5000]] * 300, [{"b": "x" * 5000}] * 300, [[0] * 200_000]],
    ids=["text", "lists", "structs", "one long list"],
)
def test_parquet_that_expands_too_far_is_refused(save, monkeypatch, column):
    pq.write_table(pa.table({"a": column}), path := save(b""))
    assert len(list(pyfmrt.read(path))) == len(column)
    monkeypatch.setattr(limits, "MAX_BATCH_BYTES", 1 << 20)
    with pytest.raises(pyfmrt.InputError, match="expands to more than 1 MiB"):
        list(pyfmrt.read(path))


def test_parquet_maps_are_weights_or_records(save):
    words = pa.array([[(f"w{row}", 0.5)] for row in range(3)], pa.map_(pa.string(), pa.float32()))
    site = pa.array([[("name", "espn")], None, []], pa.map_(pa.string(), pa.string()))
    pq.write_table(pa.table({"words": words, "site": site}), path := save(b""))
    assert next(iter(pyfmrt.read(path)))[0] == {"words": {"w0": 0.5}, "site.name": "espn"}
