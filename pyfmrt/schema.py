"""A model's fields: their names, kinds and numbers."""

import itertools
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from pyfmrt import limits
from pyfmrt.errors import InputError, short_repr
from pyfmrt.rows._batch import Batch
from pyfmrt.rows._codec import Codec
from pyfmrt.util import checks

KIND_NAMES = ("categorical", "numeric", "binned", "id")
# The kinds that imported networks need. docs/converting.md says what they mean.
_LIST_KIND = re.compile(
    r"(?P<pool>sum|mean)(:(?P<length>.+))?|vector:(?P<size>[1-9][0-9]{0,4})(/(?P<width>[1-9][0-9]{0,4}))?"
    r"|length|continued",
    re.DOTALL,
)


@dataclass(frozen=True, init=False)
class Binned:
    """A field kind for prices and rates. A value's token is the number of edges at or below it."""

    edges: tuple[float, ...]

    def __init__(self, edges: Iterable[float]) -> None:
        if isinstance(edges, str | bytes) or not isinstance(edges, Iterable):
            raise InputError(f"edges must be a sequence of numbers, not {short_repr(edges)}")
        largest = sys.float_info.max
        checked = tuple(checks.number("an edge", edge, -largest, largest) for edge in edges)
        if not checked or any(low >= high for low, high in itertools.pairwise(checked)):
            raise InputError(f"edges must be one or more numbers in rising order, not {short_repr(checked)}")
        object.__setattr__(self, "edges", checked)


FieldKind = str | Binned
FieldsArgument = Mapping[str, FieldKind] | Iterable[str] | None


class Field(NamedTuple):
    name: str | None  # None once removed: numbers are never reused, so encoded rows stay right
    kind: FieldKind


class _Listing(NamedTuple):
    """As in _lists.pxd."""

    role: str = "plain"
    length_field: int = -1
    size: int = 0
    width: int = 0


def _list_kind(kind: object) -> re.Match[str] | None:
    return _LIST_KIND.fullmatch(kind) if isinstance(kind, str) and kind not in KIND_NAMES else None


def takes_list(kind: FieldKind) -> bool:
    """Whether the kind is a padded list or a vector."""
    return kind not in ("length", "continued") and _list_kind(kind) is not None


def _for_codec(field: Field, listing: _Listing) -> tuple[str | None, str, tuple[float, ...]]:
    if isinstance(field.kind, Binned):
        return field.name, "edges", field.kind.edges
    return field.name, {"plain": field.kind, "vector": "vector", "continued": "vector"}.get(listing.role, "id"), ()


def named_field(name: object, kind: object) -> Field:
    if not isinstance(name, str) or not name:
        raise InputError(f"a field's name must be text and not empty, not {short_repr(name)}")
    try:
        plain_name = str.encode(name).decode()
    except UnicodeEncodeError:
        raise InputError(f"the field name {short_repr(name)} cannot be written as UTF-8") from None
    if isinstance(kind, Binned):
        return Field(plain_name, kind)
    if match := _list_kind(kind):
        return Field(plain_name, match[0])
    return Field(plain_name, checks.choice(f"the kind of field {short_repr(name)}", kind, KIND_NAMES))


def parse_fields(fields: FieldsArgument) -> list[Field]:
    """A model's first argument as fields."""
    if fields is None:
        return []
    if isinstance(fields, Mapping):
        return [named_field(name, kind) for name, kind in fields.items()]
    if isinstance(fields, str | bytes) or not isinstance(fields, Iterable):
        raise InputError(f"fields must be a mapping of name to kind, or a list of names, not {short_repr(fields)}")
    # A set's order differs from one process to the next, and the order of fields is part of a model.
    names = sorted(fields, key=str) if isinstance(fields, set | frozenset) else fields
    return [named_field(name, "categorical") for name in names]


class Schema:
    """Immutable: a change makes a new one, so that a call under way keeps the one it began with."""

    optional: frozenset[str] = frozenset()  # fields that a file may lack without a warning

    def __init__(
        self,
        fields: Iterable[Field],
        most: int = limits.MAX_FIELDS,
        field_aware: bool = False,
        grows: bool = False,
        has_network: bool = False,
    ) -> None:
        self.fields = tuple(fields)
        self.grows, self._options = grows, (most, field_aware, grows, has_network)
        self._check_count(len(self.fields))
        self.numbers: dict[str, int] = {}
        for number, (name, _) in enumerate(self.fields):
            if name is not None and self.numbers.setdefault(name, number) != number:
                raise InputError(f"there is already a field {short_repr(name)}")
        self.id_count = sum(kind == "id" for _, kind in self.fields)
        takes_numbered = grows or self.id_count > 0 or not self.fields
        takes_pairs = not (field_aware or (has_network and self.id_count > 1))
        self.signature = (self.fields, takes_numbered, takes_pairs)  # equal where rows are encoded alike
        self._listings = list(map(self._listing, range(len(self.fields))))
        self.codec = Codec(
            list(map(_for_codec, self.fields, self._listings)),
            self._listings if any(listing.role != "plain" for listing in self._listings) else (),
            takes_numbered=takes_numbered,
            takes_pairs=takes_pairs,
        )

    def _listing(self, number: int) -> _Listing:
        name, kind = self.fields[number]
        if (match := _list_kind(kind)) is None:
            return _Listing()
        if (length := match["length"]) is not None:
            if length not in self.numbers or self.fields[self.numbers[length]].kind != "length":
                raise InputError(
                    f'the field {short_repr(name)} needs the field {short_repr(length)}, of the kind "length"'
                )
            return _Listing(match["pool"], self.numbers[length])
        if match["size"] is None:
            return _Listing(match[0])
        size, width = int(match["size"]), int(match["width"] or match["size"])
        more = (size - 1) // width
        if [field.kind for field in self.fields[number + 1 : number + 1 + more]] != ["continued"] * more:
            raise InputError(f'the field {short_repr(name)} needs the {more:,} after it, of the kind "continued"')
        return _Listing("vector", size=size, width=width)

    def _check_count(self, count: int) -> None:
        if count > self._options[0]:
            raise InputError(f"this model can have {self._options[0]:,} fields, removed ones included, not {count:,}")

    def __len__(self) -> int:
        return len(self.fields)

    def kinds(self) -> dict[str, FieldKind]:
        return {name: kind for name, kind in self.fields if name is not None}

    def removed(self) -> list[int]:
        return [number for number, field in enumerate(self.fields) if field.name is None]

    def number_of(self, name: object) -> int:
        if not isinstance(name, str) or name not in self.numbers:
            raise InputError(f"the model has no field {short_repr(name)}")
        return self.numbers[name]

    def keys_of(self, name: str, token: Any) -> list[int]:
        """The keys of a token, given as it would stand in a row. A field of numbers gives all its keys."""
        number, batch = self.number_of(name), Batch()
        listing = self._listings[number]
        row = {name: 1 if self.fields[number].kind == "numeric" else token}
        if listing.role == "vector":
            row[name] = [1] * listing.size
        if listing.length_field < 0:
            self.codec.encode([row], batch)
        else:  # without the length, every index counts, as it does in a categorical field
            Schema([Field(name, "categorical")]).codec.encode([row], batch)
        return [key for _, key, _, _ in batch.row(0)]

    def plus(self, fields: Iterable[Field]) -> "Schema":
        return Schema([*self.fields, *fields], *self._options)

    def without(self, number: int) -> "Schema":
        fields = list(self.fields)
        fields[number] = Field(None, "id" if fields[number].kind == "id" else "categorical")
        return Schema(fields, *self._options)

    def grown(
        self, unknown: Mapping[str | int, int], kinds: Mapping[str, FieldKind]
    ) -> tuple["Schema", dict[int, int]]:
        """The schema with a batch's unknown fields added, and how many fields it has from which row on."""
        added: list[Field] = []
        counts = {0: len(self)}
        id_count = self.id_count
        for name, first_row in sorted(unknown.items(), key=lambda item: item[1]):
            if isinstance(name, str):
                added.append(named_field(name, kinds.get(name, "categorical")))
            else:
                self._check_count(len(self) + len(added) + name + 1 - id_count)
                added += [Field(str(position), "id") for position in range(id_count, name + 1)]
                id_count = max(id_count, name + 1)
            counts[first_row] = len(self) + len(added)
        return self.plus(added), counts
