"""A model's fields: their names, kinds and numbers."""

import itertools
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pyfmrt import checks, limits
from pyfmrt._rows import Codec
from pyfmrt.errors import InputError, shown

KIND_NAMES = ("categorical", "numeric", "binned", "id")


@dataclass(frozen=True, init=False)
class Binned:
    """A field kind for prices and rates. A value's token is the number of edges at or below it."""

    edges: tuple[float, ...]

    def __init__(self, edges: Iterable[float]) -> None:
        if isinstance(edges, str | bytes) or not isinstance(edges, Iterable):
            raise InputError(f"edges must be a sequence of numbers, not {shown(edges)}")
        largest = sys.float_info.max
        checked = tuple(checks.number("an edge", edge, -largest, largest) for edge in edges)
        if not checked or any(low >= high for low, high in itertools.pairwise(checked)):
            raise InputError(f"edges must be one or more numbers in rising order, not {shown(checked)}")
        object.__setattr__(self, "edges", checked)


Kind = str | Binned
FieldsArgument = Mapping[str, Kind] | Iterable[str] | None


class Field(NamedTuple):
    name: str | None  # None once removed: numbers are never reused, so encoded rows stay right
    kind: Kind


def named_field(name: object, kind: object) -> Field:
    if not isinstance(name, str) or not name:
        raise InputError(f"a field's name must be text and not empty, not {shown(name)}")
    try:
        plain_name = str.encode(name).decode()
    except UnicodeEncodeError:
        raise InputError(f"the field name {shown(name)} cannot be written as UTF-8") from None
    if isinstance(kind, Binned):
        return Field(plain_name, kind)
    return Field(plain_name, checks.choice(f"the kind of field {shown(name)}", kind, KIND_NAMES))


def parse_fields(fields: FieldsArgument) -> list[Field]:
    """A model's first argument as fields."""
    if fields is None:
        return []
    if isinstance(fields, Mapping):
        return [named_field(name, kind) for name, kind in fields.items()]
    if isinstance(fields, str | bytes) or not isinstance(fields, Iterable):
        raise InputError(f"fields must be a mapping of name to kind, or a list of names, not {shown(fields)}")
    # A set's order differs from one process to the next, and the order of fields is part of a model.
    names = sorted(fields, key=str) if isinstance(fields, set | frozenset) else fields
    return [named_field(name, "categorical") for name in names]


class Schema:
    """Immutable: a change makes a new one, so that a call under way keeps the one it began with."""

    optional: frozenset[str] = frozenset()  # fields that a file may lack without a warning

    def __init__(
        self, fields: Iterable[Field], most: int = limits.MAX_FIELDS, field_aware: bool = False, grows: bool = False
    ) -> None:
        self.fields = tuple(fields)
        self.grows, self._options = grows, (most, field_aware, grows)
        self._check_count(len(self.fields))
        self.numbers: dict[str, int] = {}
        for number, (name, _) in enumerate(self.fields):
            if name is not None and self.numbers.setdefault(name, number) != number:
                raise InputError(f"there is already a field {shown(name)}")
        self.id_count = sum(kind == "id" for _, kind in self.fields)
        takes_numbered = grows or self.id_count > 0 or not self.fields
        self.signature = (self.fields, takes_numbered, field_aware)  # equal where rows are encoded alike
        self.codec = Codec(
            [
                (name, "edges", kind.edges) if isinstance(kind, Binned) else (name, kind, ())
                for name, kind in self.fields
            ],
            takes_numbered=takes_numbered,
            takes_pairs=not field_aware,
        )

    def _check_count(self, count: int) -> None:
        if count > self._options[0]:
            raise InputError(f"this model can have {self._options[0]:,} fields, removed ones included, not {count:,}")

    def __len__(self) -> int:
        return len(self.fields)

    def kinds(self) -> dict[str, Kind]:
        return {name: kind for name, kind in self.fields if name is not None}

    def removed(self) -> list[int]:
        return [number for number, field in enumerate(self.fields) if field.name is None]

    def number_of(self, name: object) -> int:
        if not isinstance(name, str) or name not in self.numbers:
            raise InputError(f"the model has no field {shown(name)}")
        return self.numbers[name]

    def plus(self, fields: Iterable[Field]) -> "Schema":
        return Schema([*self.fields, *fields], *self._options)

    def without(self, number: int) -> "Schema":
        fields = list(self.fields)
        fields[number] = Field(None, "id" if fields[number].kind == "id" else "categorical")
        return Schema(fields, *self._options)

    def grown(self, unknown: Mapping[str | int, int], kinds: Mapping[str, Kind]) -> tuple["Schema", dict[int, int]]:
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
