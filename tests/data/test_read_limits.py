"""Files are read in bounded memory, and past a limit comes a refusal. Each case runs under a memory cap."""

import gzip
import sys

import pytest

import pyfmrt
from pyfmrt import limits
from support import logs
from support.helpers import run_python

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")]
save = logs.save
CAPPED = """
    import sys, warnings
    import pyfmrt
    from support.helpers import cap_memory
    warnings.showwarning = lambda message, *_: print(message)
    cap_memory(160 << 20)
    try:
        data = pyfmrt.read(sys.argv[1], {options})
        print(pyfmrt.FM(data.fields, k=0).fit(data)[0]["rows"], "rows")
    except pyfmrt.InputError as error:
        print(error)
"""
MIB = 1 << 20
PAST = {
    "line": (b"y,a\n1,x\n1,", b"x", 400 * MIB, b"", "line 3: the line is longer than 16 MiB"),
    "open quote": (b'y,a\n1,x\n1,"', b"1,xxxxx\n", 400 * MIB, b"", "line 3: a quote is never closed"),
    "quotes": (b'y,a\n1,x\n1,"', b'""', 15 * MIB, b"\n", "line 3: a quote is never closed"),
    "cells": (b"y,a\n1,x\n", b"x,", 15 * MIB, b"\n", "line 3: the row has 7,864,321 cells"),
    "tokens": (b"1 1:1\n1", b" 1:1", 15 * MIB, b"\n", "line 2: the row has more than 1,000,000 tokens"),
    "tokens in a cell": (b"y,a\n1,", b"x|", 15 * MIB, b"\n", "line 2: the row has more than 1,000,000 tokens"),
    "tokens in JSON": (b'{"a":[', b"[],", 15 * MIB, b"1]}\n", "line 1: the row has more than 1,000,000 tokens"),
    "nesting": (b'{"a":', b"[", 15 * MIB, b"\n", "line 1: the JSON is nested more than 32 deep"),
    "columns": (b"Title\n", b"a,", 15 * MIB, b"y\n", "there are more than 32,768 columns"),
    "field number": (b"1 4000000000:1:1\n", b"\n", MIB, b"", "they must be below 32,768"),
}


def repeated(start, part, size, end):
    """As gzip members, so that a large file takes no room."""
    return gzip.compress(start) + gzip.compress(part * (MIB // len(part))) * (size // MIB) + gzip.compress(end)


@pytest.mark.parametrize("case", PAST)
def test_past_a_limit(save, case):
    *content, cause = PAST[case]
    options = "multi=['a']" if case == "tokens in a cell" else ""
    assert cause in run_python(CAPPED.format(options=options), save(repeated(*content)))


def test_too_many_keys_in_json(save):
    text = "".join(f'{{"k{number}":1}}\n' for number in range(limits.MAX_FIELDS + 1))
    assert "by line 32769: there are more than 32,768 different keys" in run_python(
        CAPPED.format(options=""), save(text)
    )


def test_brackets_and_commas_inside_json_text_do_not_count(save):
    ((row, _),) = pyfmrt.read(save('{"a": "\\\\\\"' + "[," * limits.MAX_TOKENS + '"}'))
    assert len(row["a"]) == 2 + 2 * limits.MAX_TOKENS


def test_the_widest_file_is_read(save):
    names = [f"c{number}" for number in range(limits.MAX_FIELDS - 1)]
    path = save("y," + ",".join(names) + "\n" + ("1" + ",x" * len(names) + "\n") * 2)
    assert run_python(CAPPED.format(options=""), path) == "2 rows"


@pytest.mark.parametrize(
    ("header", "line"),
    [(b"y,a,b\n", b"1,%s,z\n" % (b"x" * 251)), (b"", b"1 0:1:1 1:2:1 #%s\n" % (b"x" * 240))],
    ids=["csv", "libffm"],
)
def test_a_file_larger_than_the_memory_is_learned(save, header, line):
    path = save(repeated(header, line, 192 * MIB, b""))
    assert run_python(CAPPED.format(options=""), path) == f"{192 * MIB // 256} rows"


def test_skipping_goes_on_after_a_quote_that_is_open_for_too_long(save):
    path = save(repeated(b'y,a\n1,"x\n', b"1,%s\n" % (b"x" * 61), 20 * MIB, b""))
    said = run_python(CAPPED.format(options="skip_bad_rows=True"), path)
    assert said.startswith("skipped 1 bad row of 327,681")


def test_the_reasons_for_skipping_do_not_pile_up(save):
    path = save(repeated(b"y,a\n1,x\n", b"7,xxxxxxxxxxxxx\n", 10 * MIB, b""), "a-long-name" * 15)
    assert "skipped 655,360 bad rows" in run_python(CAPPED.format(options="skip_bad_rows=True"), path)
