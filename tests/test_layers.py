"""Imports point down the table of docs/architecture.md, and never in a circle."""

import graphlib
import re
from pathlib import Path

from support.helpers import ROOT

SOURCES = [path for path in sorted((ROOT / "pyfmrt").rglob("*")) if path.suffix in (".py", ".pyx", ".pxd")]
STATEMENT = re.compile(r"^\s*from (pyfmrt[\w.]*) c?import (\([^)]*\)|.*)", re.MULTILINE)


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def imports():
    graph = {module_of(path): set() for path in SOURCES}
    for path in SOURCES:
        for source, names in STATEMENT.findall(path.read_text()):
            for name in re.findall(r"\w+", names.partition("#")[0]):
                graph[module_of(path)].add(f"{source}.{name}" if f"{source}.{name}" in graph else source)
    return {module: used - {module} for module, used in graph.items()}


def layer_of_each_name():
    table = Path(ROOT, "docs", "architecture.md").read_text().partition("\n## ")[0]
    cells = [line.split("|")[2] for line in table.splitlines() if line.startswith("| ")]
    return {name: depth for depth, cell in enumerate(cells) for name in re.findall(r"`(\w+)", cell)}


def test_no_import_leads_back():
    assert len(list(graphlib.TopologicalSorter(imports()).static_order())) > 100


def test_no_import_points_up():
    depths = layer_of_each_name()
    graph = {module: used for module, used in imports().items() if module not in ("pyfmrt", "pyfmrt.__main__")}
    upward = [
        (module, used)
        for module, all_used in graph.items()
        for used in all_used - {"pyfmrt"}
        if depths[used.split(".")[1]] < depths[module.split(".")[1]]
    ]
    assert upward == []
