"""The kinds of field: the names that users give, and the stored kinds behind them.

A stored kind never changes its tokens. So "categorical" and "binned" in a file are the first release's rules, and those
names from a user mean the stored kinds "token" and "log-bins". docs/reference/file-formats.md defines each.
"""

import itertools
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from pyfmrt.errors import InputError, short_repr
from pyfmrt.util import checks

KIND_NAMES = ("categorical", "numeric", "binned", "id", "time", "vector")
_LATEST = {"categorical": "token", "binned": "log-bins"}
_PUBLIC = {stored: name for name, stored in _LATEST.items()}
_SPLITTABLE = (*_LATEST, *_PUBLIC, "id")
_SPLIT = r"( split (?P<splitter>[\x01-\t\x0b-~]))?"
_STORED_BINS = re.compile(rf"(?P<plain>bins|edges){_SPLIT}")
_STORED = re.compile(
    rf"(?P<plain>{'|'.join(_SPLITTABLE)}){_SPLIT}|numeric|time"
    r"|vector( of (?P<count>[1-9][0-9]{0,5}))?"
    # The rest are for imported networks. docs/reference/other-models.md says what they mean.
    r"|(?P<pool>sum|mean)(:(?P<length>.+))?|vector:(?P<size>[1-9][0-9]{0,4})(/(?P<width>[1-9][0-9]{0,4}))?"
    r"|length|continued",
    re.DOTALL,
)
MEASURED_VECTOR = "vector of ?"  # never stored: encoding its first value raises VectorLength


class VectorLength(Exception):
    """Holds a field's name, and how many numbers it was given."""


@dataclass(frozen=True, init=False)
class Binned:
    """A kind of field for prices and rates. A value's token is the number of `edges` at or below it."""

    edges: tuple[float, ...]
    _stored = "bins"

    def __init__(self, edges: Iterable[float]) -> None:
        if isinstance(edges, str | bytes) or not isinstance(edges, Iterable):
            raise InputError(f"edges must be a sequence of numbers, not {short_repr(edges)}")
        largest = sys.float_info.max
        checked = tuple(checks.number("an edge", edge, -largest, largest) for edge in edges)
        if not checked or any(low >= high for low, high in itertools.pairwise(checked)):
            raise InputError(f"edges must be one or more numbers in rising order, not {short_repr(checked)}")
        object.__setattr__(self, "edges", checked)


@dataclass(frozen=True, init=False)
class _OtherBinned(Binned):
    """With a splitter, or of the stored kind "edges", under which the float32 0.7 lies below the edge 0.7."""

    _stored: str


def stored_bins(stored: str, edges: Iterable[float]) -> Binned:
    if not _STORED_BINS.fullmatch(stored):
        checks.choice("the kind of a field with edges", stored, ("bins", "edges"))
    kind = (Binned if stored == "bins" else _OtherBinned)(edges)
    object.__setattr__(kind, "_stored", stored)
    return kind


FieldKind = str | Binned


class Kind(str):
    """A kind's name that remembers its stored kind, so that `FFM(other.fields)` reads rows as `other` does."""

    stored: str

    def __new__(cls, name: str, stored: str | None = None) -> "Kind":
        kind = super().__new__(cls, name)
        kind.stored = str(name if stored is None else stored)
        return kind


class Parts(NamedTuple):
    """A stored kind, taken apart for the codec."""

    tokens: str  # one of KINDS in _codec.pyx
    canonical: bool = False  # whether all spellings of a value give one token
    splitter: str = ""
    edges: tuple[float, ...] = ()
    role: str = "plain"  # one of ROLES in _lists.pyx
    length: str | None = None
    size: int = 0
    width: int = 0


def name_of(stored: FieldKind) -> str:
    """As a file has it."""
    return stored._stored if isinstance(stored, Binned) else stored


def is_id(stored: FieldKind) -> bool:
    return isinstance(stored, str) and (stored == "id" or stored.startswith("id split "))


def parts_of(kind: FieldKind) -> Parts:
    if isinstance(kind, Binned):
        plain, _, splitter = name_of(kind).partition(" split ")
        return Parts("edges", plain == "bins", splitter, kind.edges)
    if kind == MEASURED_VECTOR:
        return parts_of("vector")._replace(size=-1)
    found = _STORED.fullmatch(kind)
    assert found is not None
    if plain := found["plain"]:
        return Parts(_PUBLIC.get(plain, plain), plain in _PUBLIC, found["splitter"] or "")
    if found["pool"]:
        return Parts("id", role=found["pool"], length=found["length"])
    if found["size"]:
        return Parts("vector", role="vector", size=int(found["size"]), width=int(found["width"] or found["size"]))
    if kind.startswith("vector"):
        return Parts("vector", True, "|", role="vector", size=int(found["count"] or 0), width=1 << 30)
    tokens = {"length": "id", "continued": "vector"}.get(kind, kind)
    return Parts(tokens, role="plain" if kind == "numeric" else kind)


def stored_kind(kind: Any, what: str) -> FieldKind:
    """For a kind as a user gives it, or one that is stored already."""
    if isinstance(kind, Binned):
        return stored_bins(name_of(kind), kind.edges)
    name = kind.stored if isinstance(kind, Kind) else _LATEST.get(kind, kind) if isinstance(kind, str) else None
    if name is None or not _STORED.fullmatch(name):
        checks.choice(what, kind, KIND_NAMES)
    return Kind(str(name)) if name in _LATEST else str(name)


def public_kind(stored: FieldKind) -> FieldKind:
    if isinstance(stored, Binned):  # it remembers, as a Kind does
        object.__setattr__(kind := Binned(stored.edges), "_stored", name_of(stored))
        return kind
    if stored in _PUBLIC:
        return _PUBLIC[stored]
    parts = parts_of(stored)
    return Kind(parts.tokens, stored) if parts.splitter or stored in _LATEST else stored


def described(stored: FieldKind) -> str:
    """For people to read."""
    parts = parts_of(stored)
    if parts.splitter and parts.tokens != "vector":
        return f"{parts.tokens} list, split at {parts.splitter!r}"
    return str(stored if parts.splitter else public_kind(stored))


def with_splitter(stored: FieldKind, splitter: str) -> FieldKind:
    """A kind that cannot store one stays as it is."""
    name = f"{name_of(stored).partition(' split ')[0]} split {splitter}"
    if isinstance(stored, Binned):
        return stored_bins(name, stored.edges)
    return name if name.partition(" ")[0] in _SPLITTABLE else stored


def follows_from(later: FieldKind, earlier: FieldKind) -> bool:
    """Whether learning can turn one into the other: it stores a vector's length, and a splitter."""
    if earlier == "vector":
        return later == earlier or name_of(later).startswith("vector of ")
    return later == earlier or (
        not parts_of(earlier).splitter and later == with_splitter(earlier, parts_of(later).splitter)
    )


def takes_list(stored: FieldKind) -> bool:
    """Whether the kind is an imported network's padded list or vector."""
    parts = parts_of(stored)
    return parts.role in ("sum", "mean", "vector") and not parts.canonical
