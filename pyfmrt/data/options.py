"""The arguments of `read`, checked."""

import codecs
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pyfmrt.errors import InputError, short_repr
from pyfmrt.util import checks

SPLITTER = "|"
KIND_OPTIONS = ("numeric", "binned", "categorical", "time", "vector")
QUOTINGS = ("none", "double", "backslash")  # in the order of the enum in _delimited.pyx


@dataclass(frozen=True)
class Options:
    label: str | None = None
    weight: str | None = None
    ignore: tuple[str, ...] = ()
    kinds: tuple[tuple[str, str], ...] = ()  # each a kind and a column
    multi: Mapping[str, str] = field(default_factory=dict)
    columns: tuple[str, ...] | None = None
    separator: str | None = None
    quoting: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    skip_bad_rows: bool = False
    by: str | None = None  # the column that `evaluate` groups by
    private: bool = False  # then no row may decide how another is read
    may_lack: frozenset[str] = frozenset()  # names that came with a model, and that this file need not have
    usual_columns: tuple[str, ...] = ()  # came with a model too, for a file that turns out to have no header

    def named(self) -> list[tuple[str, str]]:
        """Each option that names a column, with that name."""
        single = [(option, name) for option in ("label", "weight") if (name := getattr(self, option))]
        return [
            *single,
            *(("ignore", name) for name in self.ignore),
            *self.kinds,
            *(("multi", name) for name in self.multi),
        ]


def _names(option: str, names: Any) -> tuple[str, ...]:
    given = (names,) if isinstance(names, str) or not isinstance(names, Iterable) else tuple(names)
    if not all(isinstance(name, str) for name in given):
        raise InputError(f"{option} takes the names of columns, not {short_repr(names)}")
    return given


def _splitters(multi: Any) -> dict[str, str]:
    splitters = dict(multi) if isinstance(multi, Mapping) else dict.fromkeys(_names("multi", multi), SPLITTER)
    for splitter in splitters.values():
        if not (isinstance(splitter, str) and len(splitter) == 1 and "\0" < splitter <= "~" and splitter != "\n"):
            raise InputError(
                f"the tokens of a multi-valued cell are split at one ASCII character, not {short_repr(splitter)}"
            )
    return {name: splitters[name] for name in _names("multi", splitters)}


def _separator(text: Any) -> str:
    if not isinstance(text, str) or not text or any(c in '\0\r\n"' or "\ud800" <= c <= "\udfff" for c in text):
        raise InputError(f"separator must be text without a quote or a line break, not {short_repr(text)}")
    return text


def _encoding(name: Any) -> str:
    try:
        "a".encode(name)
    except (LookupError, TypeError, ValueError):
        raise InputError(f"encoding must name a text encoding, such as cp1252, not {short_repr(name)}") from None
    return codecs.lookup(name).name


def _columns(names: Any) -> tuple[str, ...]:
    if isinstance(names, set | frozenset) or not (columns := _names("columns", names)):
        raise InputError(f"columns takes the names of all the columns, in order, not {short_repr(names)}")
    return columns


def checked_options(**given: Any) -> Options:
    """None stands for the default."""
    checkers: dict[str, Callable[[Any], Any]] = {
        "label": lambda name: _names("label", [name])[0],
        "weight": lambda name: _names("weight", [name])[0],
        "ignore": lambda names: _names("ignore", names),
        "multi": _splitters,
        "columns": _columns,
        "separator": _separator,
        "quoting": lambda name: checks.choice("quoting", name, QUOTINGS),
        "decimal": lambda mark: checks.choice("decimal", mark, (".", ",")),
        "encoding": _encoding,
        "skip_bad_rows": lambda flag: checks.flag("skip_bad_rows", flag),
    }
    given = {option: value for option, value in given.items() if value is not None}
    kinds = tuple((kind, name) for kind in KIND_OPTIONS for name in _names(kind, given.pop(kind, ())))
    checked: dict[str, Any] = {option: checkers[option](value) for option, value in given.items()}
    return Options(kinds=kinds, **checked)
