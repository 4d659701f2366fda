"""A file as people save it gives the scores that its rows give as requests, or a message that names the cause."""

import csv
import gzip
import io
import json

import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import pyfmrt
from pyfmrt.data import streams
from support import logs
from support.helpers import bytes_of
from support.logs import FIELDS, KINDS, LABELS, ROWS, as_csv, table

save = logs.save
MODEL = logs.trained()
EXPECTED = [MODEL.score(row) for row in ROWS]


def cells(change, lines, *names):
    header, *rows = lines
    return [
        header,
        *([change(cell) if name in names else cell for name, cell in zip(header, row, strict=True)] for row in rows),
    ]


def commas(lines):
    return cells(lambda cell: cell if cell is None else str(float(cell)).replace(".", ","), lines, *list(FIELDS)[1:])


def frame(lines):
    return pd.DataFrame(lines[1:], columns=lines[0])


def as_jsonl(lines, **options):
    return "".join(json.dumps(dict(zip(lines[0], row, strict=True)), **options) + "\n" for row in lines[1:])


def spaced(lines):
    return "".join(" ,\t".join(as_csv([[cell, 0]])[:-3] for cell in line) + " \n" for line in lines)


FORMS = {
    "clean": as_csv,
    "crlf": lambda lines: as_csv(lines).replace("\n", "\r\n"),
    "cr": lambda lines: as_csv(lines).replace("\n", "\r"),
    "no final newline": lambda lines: as_csv(lines)[:-1],
    "gzip": lambda lines: gzip.compress(as_csv(lines).encode()),
    **{
        encoding: lambda lines, encoding=encoding: as_csv(lines, lineterminator="\r\n").encode(encoding)
        for encoding in ("utf-8-sig", "utf-16", "utf-32")
    },
    **{f"separator {mark!r}": lambda lines, mark=mark: as_csv(lines, mark) for mark in "\t;| "},
    "semicolons, decimal commas": lambda lines: as_csv(commas(lines), ";"),
    "tabs, decimal commas": lambda lines: as_csv(commas(lines), "\t").encode("utf-16"),
    "quoted decimal commas": lambda lines: as_csv(commas(lines)),
    "all quoted": lambda lines: as_csv(lines, quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "spaces around cells": spaced,
    "blank lines": lambda lines: "\n" + "".join(as_csv([line]) + "\n \t\n" for line in lines),
    "title": lambda lines: "Clicks of May\n\n" + as_csv(lines),
    "titles with separators": lambda lines: "sep=;\nExported 12:30\nClicks, May; all\n" + as_csv(commas(lines), ";"),
    "title with a time": lambda lines: "Exported 12:30:45\n" + as_csv(lines),
    "title in braces": lambda lines: "{Draft}\n" + as_csv(lines),
    "padded title": lambda lines: as_csv([["Report", *[""] * (len(lines[0]) - 1)], [""] * len(lines[0]), *lines]),
    "comments above": lambda lines: "# generated, for a test\n# 2\n" + as_csv(lines),
    "separator after each line": lambda lines: as_csv([[*line, ""] for line in lines]),
    "separator after each row": lambda lines: as_csv([lines[0], *([*line, ""] for line in lines[1:])]),
    "separator after the header": lambda lines: as_csv([[*lines[0], ""], *lines[1:]]),
    "other order": lambda lines: as_csv([line[::-1] for line in lines]),
    "other spelling": lambda lines: as_csv([[f" {name.upper().replace(' ', '_')} " for name in lines[0]], *lines[1:]]),
    "joined files": lambda lines: b"".join(
        as_csv([lines[0], *part]).encode("utf-8-sig") for part in (lines[1:9], lines[9:])
    ),
    "pandas": lambda lines: frame(lines).to_csv(),
    "pandas, twice": lambda lines: pd.read_csv(io.StringIO(frame(lines).to_csv()), dtype=str, na_filter=False).to_csv(),
    "pandas in German": lambda lines: frame(lines).to_csv(sep=";", decimal=","),
    "polars": lambda lines: pl.DataFrame(lines[1:], schema=lines[0], orient="row").write_csv(),
    **{
        f"missing as {word}": lambda lines, word=word: as_csv(
            cells(lambda cell: word if cell is None else cell, lines, "bid", "age")
        )
        for word in ("NA", "NULL", "nan", "#N/A", "None", "\\N")
    },
    **{
        f"labels {no} and {yes}": lambda lines, words=(no, yes): as_csv(cells(words.__getitem__, lines, "click"))
        for no, yes in (("false", "true"), ("FALSE", "TRUE"), ("no", "Yes"), ("n", "y"), ("-1", "+1"), ("0.0", "1.0"))
    },
    "jsonl": as_jsonl,
    "jsonl from Windows": lambda lines: as_jsonl(lines, ensure_ascii=False).replace("\n", "\r\n\r\n").encode("utf-16"),
    "jsonl of text": lambda lines: as_jsonl(cells(lambda cell: "" if cell is None else str(cell), lines, *lines[0])),
    "jsonl with words": lambda lines: "# generated\n" + as_jsonl(cells(("no", True).__getitem__, lines, "click")),
    "jsonl from pandas": lambda lines: gzip.compress(frame(lines).to_json(orient="records", lines=True).encode()),
    "parquet": lambda lines: frame(lines).to_parquet(),
    "parquet with an index": lambda lines: frame(lines).set_axis(range(600, 0, -10)).to_parquet(index=True),
    "parquet with words": lambda lines: frame(cells(("no", "yes").__getitem__, lines, "click")).to_parquet(
        row_group_size=7
    ),
}


@pytest.mark.parametrize("labelled", [True, False], ids=["labelled", "unlabelled"])
@pytest.mark.parametrize("form", FORMS)
def test_the_same_scores(save, form, labelled):
    assert_array_equal(MODEL.score_many(pyfmrt.read(save(FORMS[form](table(labelled))))), EXPECTED)


@pytest.mark.parametrize("form", FORMS)
def test_the_same_model_and_the_same_rows(save, form):
    data = pyfmrt.read(save(FORMS[form](table())), **KINDS)
    from_file, from_rows = pyfmrt.FFM(FIELDS), pyfmrt.FFM(FIELDS)
    from_file.learn_many(data)
    from_rows.learn_many(ROWS, LABELS)
    assert bytes_of(from_file) == bytes_of(from_rows)
    assert [label > 0 for _, label in data] == LABELS
    own = pyfmrt.FM(data.fields, normalize=True)
    own.learn_many(data)
    assert_array_equal(own.score_many(data.load()), [own.score(row) for row, _ in data])


@pytest.mark.parametrize("form", [form for form in FORMS if not form.startswith("parquet")])
def test_wherever_the_reads_of_the_file_end(save, form, monkeypatch):
    data = pyfmrt.read(save(FORMS[form](table())))
    monkeypatch.setattr(streams, "_CHUNK_BYTES", 13)
    assert_array_equal(MODEL.score_many(data), EXPECTED)


TOKENS = st.text(st.sampled_from('ab1 ,;|\t"\n#é\\'), max_size=6).map(lambda text: text.strip(" \t"))


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(TOKENS, st.integers(0, 1), TOKENS), min_size=1, max_size=6), st.sampled_from(",;\t|"))
def test_whatever_the_csv_module_writes(tmp_path_factory, rows, separator):
    (path := tmp_path_factory.getbasetemp() / "written").write_bytes(
        as_csv([["a", "label", "b"], *rows], separator).encode()
    )
    read = [
        (row.get("a", ""), label, row.get("b", "")) for row, label in pyfmrt.read(path, decimal=".", quoting="double")
    ]
    assert read == rows


def values(path, **options):
    return [row.get("bid") for row, _ in pyfmrt.read(path, numeric=["bid"], **options)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("y;bid\n1;1,250\n", "line 2: '1,250' may hold a decimal mark or a thousands mark"),
        ("y;bid\n1;1.250\n", "line 2: '1.250' may hold a decimal mark or a thousands mark"),
        ("y;bid\n1;0,5\n1;1.250\n", "line 3: .*'1.250' is not a number with the decimal mark ','"),
        ("y;bid\n1;1.250,5\n", "line 2: .*thousands marks are not read"),
        ('y,bid\n1,"1,250"\n', "line 2: .*thousands marks are not read"),
        ("y;bid\n1;0,5\n1;0.5\n", "line 3: .*'0.5' is not a number with the decimal mark"),
        ("y\tbid\n" + "1\t1.250\n" * 300 + "1\t0,5\n", "line 302: .*'0,5' is not a number with the decimal mark '.'"),
        ("y,bid\n1,0,5\n1,2\n1,3\n", "line 2: the row has 3 cells, where 2 are expected"),
        ("y,bid,ref\n1,2,a\n1,0,5,\n", "line 3: the row has 4 cells.*must be in quotes"),
        ("y,bid,ref\n1,2,a\n1,2\n", "line 3: the row has 2 cells"),
        ("y,bid\n1,5%\n", "line 2: field 'bid': '5%' is not a number"),
        ("y,bid\n1,inf\n", "line 2: field 'bid': 'inf' is infinite"),
        ('y,bid,ref\n1,2,"a\nb"\n1,2,"open\n1,2,c\n', "line 4: a quote is never closed"),
        ('y,bid,ref\n1,2,"5" disk\n', "line 2: text follows a closing quote"),
        ("y,bid,bid\n1,2,3\n", "two columns are named 'bid'"),
        ("y,Bid,BID\n1,2,3\n", "'bid' could mean 'Bid' or 'BID'"),
        ("1,0.5,7\n0,0.25,8\n", "line 1: this holds only numbers"),
        ("y,bid\nmaybe,1\n", "line 2: the label 'maybe'"),
        ("y,bid,ref\n1,2,é\n".encode() + "1,2,é\n".encode("cp1252"), "line 3: the text is not UTF-8.*--encoding"),
        (b"y,bid,ref\n1,2,\x81\n", "line 2: the text is not UTF-8"),
        (b"y,bid\n1,2\n\0\0\0\n", "line 3: there is a zero byte"),
        ("y,bid\n1,2\n".encode("utf-16")[:-1], "the text is not UTF-16"),
        (gzip.compress(b"y,bid\n1,2\n", mtime=0)[:-5], "gzip data is damaged or cut short"),
        (b"PK\x03\x04....", "zip"),
        ("\n\n", "the file is empty"),
        ('[{"y": 1, "bid": 2}]', "line 1: this is a JSON array"),
        ('{\n  "y": 1\n}', "line 1: a line must be one whole JSON object"),
        ('{"y": 1, "bid": 2}\n\n{"y": 1, "bid": 2, "bid": 3}\n', "line 3: the key 'bid' appears twice"),
        ('{"y": 1, "bid": 2}\n{"y": 1, "bid": "x"}\n', "line 2: field 'bid': 'x' is not a number"),
        ('{"y": 1, "bid": ' + "9" * 5000 + "}\n", "line 1: .*(digits|beyond)"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_what_is_ambiguous_or_damaged_is_refused_with_its_cause(save, text, cause):
    path = save(text)
    with pytest.raises(pyfmrt.InputError, match=cause) as refused:
        data = pyfmrt.read(path, numeric=["bid"])
        pyfmrt.FM(data.fields).learn_many(data)
    assert str(refused.value).startswith(str(path))


def test_the_decimal_mark_is_settled_by_the_option_or_by_any_number(save):
    assert values(save("y;bid\n1;1,250\n"), decimal=",") == [1.25]
    assert values(save("y;bid\n1;1.250\n"), decimal=".") == [1.25]
    assert values(save("y;bid\n1;1,250\n1;0,5\n")) == [1.25, 0.5]
    assert values(save("y;bid\n" + "1;2\n" * 300 + "1;0,5\n1;1,250\n"))[-2:] == [0.5, 1.25]


def test_a_cell_that_is_no_number_does_not_settle_the_decimal_mark(save):
    with pytest.warns(UserWarning, match="skipped 1 bad row"):
        assert values(save("y;bid\n" + "1;2\n" * 300 + "1;n.a.\n1;0,5\n"), skip_bad_rows=True)[-1] == 0.5


def test_a_token_means_the_same_on_every_line(save):
    rows = list(pyfmrt.read(save("y;bid;size\n" + "1;2;\n" * 300 + "1;2;0,5\n1;0,5;0,5\n"), numeric=["bid"]))
    assert [row["size"] for row, _ in rows[-2:]] == ["0.5", "0.5"]


def test_a_title_as_wide_as_the_header_or_with_the_labels_name(save):
    for title in ("Report,May,all", "Target,US", "Label,5"):
        assert list(pyfmrt.read(save(f"{title}\nclick,a,b\n1,x,y\n0,z,y\n"))) == [
            ({"a": "x", "b": "y"}, 1),
            ({"a": "z", "b": "y"}, 0),
        ]


def test_a_second_header_in_another_order_is_not_even_skipped(save):
    data = pyfmrt.read(save("a,b\nx,y\nb,a\ny,x\n"), skip_bad_rows=True)
    with pytest.raises(pyfmrt.InputError, match="line 3: this is a second header"):
        list(data)


def test_rows_without_values(save):
    with pytest.warns(UserWarning, match="line 4: a blank line is not read as a row"):
        assert [row for row, _ in pyfmrt.read(save('a\nx\n""\n\nz\n'))] == [{"a": "x"}, {}, {"a": "z"}]
    assert list(pyfmrt.read(save("y,a\n1,x\n,\n0,\n"))) == [({"a": "x"}, 1), ({}, 0)]
    with pytest.warns(UserWarning, match="line 3: a line of separators alone is read as a row"):
        assert len(list(pyfmrt.read(save("a,b\nx,y\n,\n")))) == 2


def test_a_header_may_count_the_columns(save):
    assert list(pyfmrt.read(save("0,1,2\n1,5,7\n"), label="0")) == [({"1": "5", "2": "7"}, 1)]
    with pytest.raises(pyfmrt.InputError, match="only numbers"):
        pyfmrt.read(save("1,5,7\n0,5,8\n"), label="1")


@pytest.mark.parametrize("encoding", ["cp1251", "koi8-r", "shift_jis", "utf-16-le", "utf-16-be"])
def test_an_encoding_without_a_mark_is_named_and_never_guessed(save, encoding):
    path = save("y,city\n1,Москва\n".encode(encoding))
    assert list(pyfmrt.read(path, encoding=encoding)) == [({"city": "Москва"}, 1)]
    with pytest.raises(pyfmrt.InputError, match="--encoding"):
        list(pyfmrt.read(path))


def test_a_byte_order_mark_outranks_the_option(save):
    assert list(pyfmrt.read(save("y,a\n1,é\n".encode("utf-8-sig")), encoding="cp1252")) == [({"a": "é"}, 1)]
