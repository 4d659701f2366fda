"""A libffm file's fields are found by a quick scan, which must miss none."""

import pytest

import pyfmrt
from pyfmrt.data._numbered import may_have_field_above


@pytest.mark.parametrize("line", ["1 {}:5:1\n", "{}:5:1\n", "0 0:1:1\n{}:5:1\n", "0\t0:700:0.5\t{}:5:1\n"])
def test_the_scan_sees_exactly_the_higher_fields(line):
    for highest in (0, 3, 9, 10, 38, 99):
        for field in range(300):
            assert may_have_field_above(line.format(field).encode(), highest) == (field > highest)


@pytest.mark.parametrize("late", [1, 7, 41, 250])
def test_a_field_that_first_appears_late_in_a_file(late, tmp_path):
    (tmp_path / "rows").write_text("1 0:12345:1 1:67890:1\n" * 150_000 + f"0 {late}:3:1\n")
    assert len(pyfmrt.read(tmp_path / "rows", "libffm").fields) == late + 1
