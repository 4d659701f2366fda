"""What the built library needs and exports."""

import os
import re
import subprocess

import pytest

import pyfmrt
from support.helpers import ROOT
from support.library import BUILT

LIB = BUILT / "lib"


def output(*command):
    environment = {**os.environ, "PKG_CONFIG_PATH": str(LIB / "pkgconfig"), "LD_LIBRARY_PATH": str(LIB)}
    return subprocess.check_output(command, text=True, env=environment)


def symbols(*arguments):
    return [line.split()[-2:] for line in output("nm", *arguments).splitlines() if " " in line]


def test_both_libraries_export_the_headers_functions_and_no_more():
    declared = set(re.findall(r"(pyfmrt_\w+)\(", (BUILT / "include" / "pyfmrt.h").read_text()))
    assert len(declared) == 8
    for arguments in (["--dynamic", LIB / "libpyfmrt.so"], ["--extern-only", LIB / "libpyfmrt.a"]):
        assert {name for _, name in symbols("--defined-only", *arguments)} == declared


def test_it_needs_only_the_c_runtime_and_cannot_abort_or_print():
    needed = re.findall(r"NEEDED +lib(\w+)", output("objdump", "-p", LIB / "libpyfmrt.so"))
    assert {"c"} <= set(needed) <= {"c", "m", "pthread"}
    used = [name for _, name in symbols("--undefined-only", LIB / "libpyfmrt.a")]
    assert "malloc" in used
    assert [name for name in used if re.search(r"Py|abort|exit|assert|put|write|std(err|out)|^_*f?printf", name)] == []


def test_nothing_that_module_initialisation_sets_is_reached():
    """Module-level variables and cimported functions are writable data with Cython's prefix."""
    found = symbols(f"{BUILT}-unoptimised/lib/libpyfmrt.so")
    assert any(kind == "t" and "sums_of" in name for kind, name in found)
    assert [name for kind, name in found if kind in "bBdD" and name.startswith("__pyx")] == []


@pytest.mark.parametrize(("compiler", "static"), [(["cc", "-std=c99"], False), (["c++", "-x", "c++"], True)])
def test_the_example_builds_through_pkg_config(compiler, static, tmp_path):
    flags = output("pkg-config", "--cflags", "--libs", *["--static"] * static, "pyfmrt").split() + ["-static"] * static
    warnings, path = ["-Wall", "-Wextra", "-pedantic", "-Werror"], ROOT / "models" / "ffm.fmrt"
    output(*compiler, *warnings, ROOT / "bindings" / "c" / "example.c", *flags, "-o", tmp_path / "example")
    expected = [pyfmrt.load(path).score({"site": "site-0", "bid": 0.32, "ad": ad}) for ad in ("ad-3", "ad-3", "ad-6")]
    assert list(map(float, output(tmp_path / "example", path).split())) == pytest.approx(expected, abs=1e-6)
