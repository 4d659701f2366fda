"""Makes the manual's reference from the code: a MkDocs hook, and a Griffe extension for mkdocstrings."""

import argparse
import inspect
import logging
import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe  # type: ignore[import-not-found, unused-ignore]  # only the docs install it

import pyfmrt.cli
from pyfmrt import limits

ROOT = Path(__file__).parents[1]
PAGE_IN_DOCSTRING = re.compile(r"docs/([\w/-]+)\.md")
_log = logging.getLogger("mkdocs.hooks.reference")


class LiveDocstrings(griffe.Extension):  # type: ignore[misc, unused-ignore]
    """Stubs and descriptors have no docstring in their source, so theirs is taken from the imported object."""

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        for member in _members(pkg):
            if member.docstring is None and (_is_compiled(member) or "Setting[" in str(getattr(member, "value", ""))):
                try:
                    text = pkgutil.resolve_name(member.path).__doc__
                except AttributeError:  # an instance's attribute
                    continue
                member.docstring = griffe.Docstring(inspect.cleandoc(text), parent=member) if text else None


def _is_compiled(member: griffe.Object) -> bool:
    return (member.is_function or "property" in member.labels) and member.module.name.startswith("_")


def _members(parent: griffe.Object) -> Iterator[griffe.Object]:
    for member in parent.members.values():
        if isinstance(member, griffe.Object) and (member.is_module or not member.name.startswith("_")):
            yield member
            yield from _members(member)


def _escaped(text: str | None) -> str:
    return re.sub(r"([|\\])", r"\\\1", text or "")


def _option_row(action: argparse.Action) -> str:
    value = action.metavar or ("{" + ",".join(action.choices) + "}" if action.choices else action.dest.upper())
    words = [", ".join(action.option_strings)] * bool(action.option_strings)
    words += [] if action.nargs == 0 else [value] if isinstance(value, str) else value
    return f"| `{' '.join(words)}` | {_escaped(action.help)} |"


def commands() -> Iterator[str]:
    """Each command's help. An option that an earlier command has too is described only there."""
    (subparsers,) = (item for item in pyfmrt.cli._parser()._actions if isinstance(item, argparse._SubParsersAction))
    owners: dict[str, str] = {}
    for name, parser in subparsers.choices.items():
        usage = (word for item in parser._actions if item.required for word in (*item.option_strings[:1], item.metavar))
        yield f"\n## {name}\n\n`{' '.join(map(str, ('pyfmrt', name, *usage)))}`\n\n{parser.description}"
        shared: dict[str, list[str]] = {}
        for group in parser._action_groups:
            rows = []
            for action in (item for item in group._group_actions if not isinstance(item, argparse._HelpAction)):
                row = _option_row(action)
                if action.option_strings and owners.setdefault(row, name) != name:
                    shared.setdefault(owners[row], []).append(f"`{action.option_strings[-1]}`")
                else:
                    rows.append(row)
            if rows:
                yield from (f"\n| {group.title} | {_escaped(group.description)} |", "|---|---|", *rows)
        for owner, flags in shared.items():
            yield f"\nThese are as in [{owner}](#{owner}): {', '.join(flags)}."


def limit_rows() -> Iterator[str]:
    yield "| what | at most |\n|---|---|"
    for name, member in griffe.visit("limits", Path(limits.__file__), inspect.getsource(limits)).members.items():
        if member.docstring is None:
            _log.warning("limits.%s has no docstring", name)
            continue
        value = getattr(limits, name)
        text = f"{value >> 20} MiB" if name.endswith("_BYTES") else f"{value:{'g' if value > 1e12 else ','}}"
        yield f"| {member.docstring.value} | {text} |"


def _link(found: re.Match[str]) -> str:
    title = (ROOT / found[0]).read_text().partition("\n")[0].removeprefix("# ")
    return f'<a href="../{found[1]}.html">{title}</a>'


def on_page_markdown(markdown: str, **_: Any) -> str:
    for marker, lines in (("<!-- commands -->", commands), ("<!-- limits -->", limit_rows)):
        if marker in markdown:
            markdown = markdown.replace(marker, "\n".join(lines()))
    return markdown


def on_page_content(html: str, page: Any, **_: Any) -> str:
    """Fails a strict build if a public name is not shown, and links the pages that docstrings name."""
    if page.file.src_uri != "reference/python.md":
        return html
    for name in re.findall(r"^pyfmrt\.[\w.]+", (ROOT / "tests/surface.txt").read_text(), re.MULTILINE):
        # The estimators of one library share their methods, which are shown once.
        anchor = re.sub(r"\w+(Classifier|Regressor)(?=\.)", r"\\w+", name)
        if not re.search(f'id="{anchor}"', html):
            _log.warning("%s is missing from the reference, or has no docstring", name)
    return PAGE_IN_DOCSTRING.sub(_link, html)
