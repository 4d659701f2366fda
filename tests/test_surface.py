"""The public names, signatures and flags are a promise. A line of surface.txt may be added to, but never taken away."""

import argparse
import inspect
import re
from pathlib import Path

import pytest

import pyfmrt
import pyfmrt.cli
import surface
from support.helpers import ROOT

PINNED = Path(__file__).with_name("surface.txt").read_text()
SOURCES = {".py", ".pyx", ".pxd", ".pxi", ".h", ".go", ".java", ".md"}


def test_the_public_interface_is_the_pinned_one():
    assert list(surface.lines()) == PINNED.splitlines()


def test_the_reference_lists_every_public_class_and_function():
    """`make docs` also checks that each of their members is shown."""
    listed = set(re.findall(r"^::: (\S+)", (ROOT / "docs/reference/python.md").read_text(), re.MULTILINE))
    assert listed == set(re.findall(r"^pyfmrt(?:\.[a-z]+(?=\.))*\.\w+", PINNED, re.MULTILINE))


@pytest.mark.parametrize(
    "name", ["Model", "AdaGrad", "DPAdam", "Runtime", "Replica", "SpaceSwitch", "Recommender", "read", "tune"]
)
def test_a_docstring_names_each_argument(name):
    value = getattr(pyfmrt, name)
    text = value.__doc__ + pyfmrt.AdaGrad.__doc__ * (name == "DPAdam")  # it refers there for the rates
    assert [word for word in inspect.signature(value).parameters if not re.search(f"`{word}[`=]", text)] == []


def test_the_docstrings_name_each_key_of_stats(tmp_path):
    private = pyfmrt.FM(["site"], buckets=8, optimizer=pyfmrt.DPAdam(1, 1e-6))
    with pyfmrt.Runtime(tmp_path / "state", private, events=tmp_path / "events") as runtime:
        runtime.publish(tmp_path / "feed")
        with pyfmrt.Replica(tmp_path / "feed", events=tmp_path / "events", refresh_every=None) as replica:
            for source in (private, runtime, replica, pyfmrt.Recommender()):
                text = source.stats.__doc__ + private.stats.__doc__
                unnamed = {key for key in source.stats() if f'"{key}"' not in text}
                assert unnamed <= ({"switch_phase", "switch_rows", "switch_weight"} if source is replica else set())


def test_every_option_has_help():
    (commands,) = (item for item in pyfmrt.cli._parser()._actions if isinstance(item, argparse._SubParsersAction))
    assert [action.dest for parser in commands.choices.values() for action in parser._actions if not action.help] == []


def test_the_pages_that_the_code_names_exist():
    """`make docs` checks the links inside the manual, and this those that lead into it."""
    files = [ROOT / "README.md", *ROOT.glob("Makefile"), *ROOT.glob("CHANGELOG.md")]
    for folder in ("pyfmrt", "tests", "tools", "examples", "models", "bindings"):
        files += (path for path in (ROOT / folder).rglob("*") if path.suffix in SOURCES)
    named = {page for path in files for page in re.findall(r"\bdocs/[\w/-]+\.\w+", path.read_text())}
    assert "docs/reference/file-formats.md" in named
    assert [page for page in named if not (ROOT / page).is_file()] == []
