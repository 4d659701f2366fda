"""Imports point down the picture in docs/architecture.md, and never in a circle."""

import graphlib
import re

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
    picture = (ROOT / "docs" / "architecture.md").read_text().split("```")[1]
    layers = [[line.split()[0] for line in layer.strip().splitlines()] for layer in re.split(r"-{9,}.*", picture)[1:]]
    return {re.match(r"\w+", name)[0]: depth for depth, names in enumerate(layers) for name in names}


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


def test_the_top_folders_stay_small():
    for folder, limit in (("pyfmrt", 20), ("tests", 12)):
        assert len([path for path in (ROOT / folder).iterdir() if path.is_file() and path.suffix != ".so"]) <= limit


def test_services_use_a_model_through_the_scorer_interface():
    private = re.compile(r"(?<!self)\._(engine|snapshot|check_writable|open_parts)\b(?! c?import)")
    allowed = (ROOT / "pyfmrt" / "model.py", ROOT / "pyfmrt" / "scorer.py")
    assert [path.name for path in SOURCES if path not in allowed and private.search(path.read_text())] == []
