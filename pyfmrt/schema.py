"""A model's fields: their names, kinds and numbers."""

from collections.abc import Iterable, Mapping, Sized
from typing import Any, NamedTuple

from pyfmrt import limits
from pyfmrt.errors import InputError, short_repr
from pyfmrt.rows._batch import Batch
from pyfmrt.rows._codec import Codec
from pyfmrt.rows.kinds import Binned as Binned
from pyfmrt.rows.kinds import FieldKind as FieldKind
from pyfmrt.rows.kinds import Parts, is_id, parts_of, public_kind, stored_kind

FieldsArgument = Mapping[str, FieldKind] | Iterable[str] | None


class Field(NamedTuple):
    name: str | None  # None once removed: numbers are never reused, so encoded rows stay right
    kind: FieldKind  # as stored, which `Schema.kinds` turns into what users know


class _Listing(NamedTuple):
    """As in _lists.pxd."""

    role: str = "plain"
    length_field: int = -1
    size: int = 0
    width: int = 0


def named_field(name: object, kind: object) -> Field:
    if not isinstance(name, str) or not name:
        raise InputError(f"a field's name must be text and not empty, not {short_repr(name)}")
    try:
        plain_name = str.encode(name).decode()
    except UnicodeEncodeError:
        raise InputError(f"the field name {short_repr(name)} cannot be written as UTF-8") from None
    return Field(plain_name, stored_kind(kind, f"the kind of field {short_repr(name)}"))


class InferredFields(dict[str, FieldKind]):
    """Kinds that rows have shown. A private model must not show them, so it takes those that a header gives."""

    declared: dict[str, FieldKind] | None = None  # None if the rows also decided which columns there are
    as_inferred: dict[str, FieldKind]

    def without_inference(self) -> dict[str, FieldKind]:
        """What the caller has changed since is the caller's own choice."""
        if self.declared is None:
            raise InputError(
                "in this format the rows decide which fields there are, and a private model would show that: "
                "use CSV or Parquet, or declare the fields"
            )
        kept = {name: kind for name, kind in self.declared.items() if name in self or name not in self.as_inferred}
        return kept | {name: kind for name, kind in self.items() if self.as_inferred.get(name) != kind}


def parse_fields(fields: FieldsArgument, private: bool = False) -> list[Field]:
    """A model's first argument as fields."""
    if private and isinstance(fields, InferredFields):
        fields = fields.without_inference()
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
        private: bool = False,
        compresses: bool = False,
        base: "Schema | None" = None,
    ) -> None:
        """It has the fields of `base`, which are not compiled again, and then `fields`."""
        added = tuple(fields)
        self.fields: tuple[Field, ...] = added if base is None else base.fields + added
        self.grows, self.private = grows, private
        self._options = (most, field_aware, grows, has_network, private, compresses)
        self._check_count(len(self.fields))
        self.id_count: int = sum(is_id(kind) for _, kind in added)
        self.id_count += 0 if base is None else base.id_count
        # Under privacy, no row may decide how the others are read.
        self.unsized: tuple[int, ...] = tuple(  # the vectors whose length the first one learned is to settle
            number
            for number, field in enumerate(added, len(self.fields) - len(added))
            if field.kind == "vector" and not private
        )
        self.unsized += () if base is None else base.unsized
        self._name_bytes: int = sum(len((name or "").encode()) for name, _ in added)
        self._name_bytes += 0 if base is None else base._name_bytes
        takes_numbered = grows or self.id_count > 0 or not self.fields
        takes_pairs = not (field_aware or (has_network and self.id_count > 1))
        self.signature = (self.fields, takes_numbered, takes_pairs, compresses)  # equal where rows are encoded alike
        first, parts = len(self.fields) - len(added), [parts_of(kind) for _, kind in added]
        self._listings: list[_Listing] = [] if base is None else base._listings  # empty while all are plain
        if self._listings or any(part.role != "plain" for part in parts):
            listings = [self._listing(number, part) for number, part in enumerate(parts, first)]
            self._listings = (self._listings or [_Listing()] * first) + listings
        named = [(name, part) for (name, _), part in zip(added, parts, strict=True)]
        self._rules = (self._listings, takes_numbered, takes_pairs, grows, compresses)
        self.codec: Codec = Codec(named, *self._rules, None if base is None else base.codec)
        self.numbers = self.codec.numbers

    def codec_splitting(self, splitters: Mapping[str | None, str]) -> Codec:
        """A codec that splits these fields' text at these marks, whatever their kinds store."""
        if all(parts_of(self.fields[self.number_of(name)].kind).splitter == mark for name, mark in splitters.items()):
            return self.codec
        parts = ((name, parts_of(kind)) for name, kind in self.fields)
        return Codec(
            [(name, one._replace(splitter=splitters.get(name, one.splitter))) for name, one in parts], *self._rules
        )

    def _listing(self, number: int, parts: Parts) -> _Listing:
        name = self.fields[number].name
        if parts.length is not None:
            if (parts.length, "length") not in self.fields:
                raise InputError(
                    f'the field {short_repr(name)} needs the field {short_repr(parts.length)}, of the kind "length"'
                )
            return _Listing(parts.role, self.fields.index(Field(parts.length, "length")))
        more = (parts.size - 1) // parts.width if parts.size > 0 else 0
        if [field.kind for field in self.fields[number + 1 : number + 1 + more]] != ["continued"] * more:
            raise InputError(f'the field {short_repr(name)} needs the {more:,} after it, of the kind "continued"')
        return _Listing(parts.role, size=parts.size, width=parts.width)

    def _check_count(self, count: int) -> None:
        if count > self._options[0]:
            raise InputError(f"this model can have {self._options[0]:,} fields, removed ones included, not {count:,}")

    def __len__(self) -> int:
        return len(self.fields)

    def kinds(self) -> dict[str, FieldKind]:
        return {name: public_kind(kind) for name, kind in self.fields if name is not None}

    def removed(self) -> list[int]:
        return [number for number, field in enumerate(self.fields) if field.name is None]

    def number_of(self, name: object) -> int:
        if not isinstance(name, str) or name not in self.numbers:
            raise InputError(f"the model has no field {short_repr(name)}")
        return self.numbers[name]

    def keys_of(self, name: str, token: Any) -> list[int]:
        """The keys of a token, given as it would stand in a row. A field of numbers gives all its keys."""
        number, batch = self.number_of(name), Batch()
        listing = self._listings[number] if self._listings else _Listing()
        row = {name: 1 if self.fields[number].kind == "numeric" else token}
        if listing.role == "vector":
            row[name] = [1] * (listing.size or (len(token) if isinstance(token, Sized) else 1))
        if listing.length_field < 0:
            self.codec.encode([row], batch)
        else:  # without the length, every index counts, as it does in a categorical field
            Schema([Field(name, "categorical")]).codec.encode([row], batch)
        return [key for _, key, _, _ in batch.row(0)]

    def meets_unsized(self, batch: Batch) -> bool:
        """Whether the batch's one row has a vector whose length is not settled."""
        return any(field in self.unsized for field, _, _, _ in batch.row(0))

    def plus(self, fields: Iterable[Field]) -> "Schema":
        schema = Schema(fields, *self._options, base=self)
        if schema._name_bytes > limits.MAX_NAME_BYTES:  # rows must not grow it until it cannot be saved
            raise InputError(f"with these fields, the model's names would take over {limits.MAX_NAME_BYTES:,} bytes")
        return schema

    def with_kinds(self, kinds: Mapping[str, FieldKind]) -> "Schema":
        """For a change of stored kinds that keeps the fields' keys, such as a splitter."""
        fields = (Field(name, kind if name is None else kinds.get(name, kind)) for name, kind in self.fields)
        schema = Schema(fields, *self._options)
        schema.optional = self.optional
        return schema

    def without(self, number: int) -> "Schema":
        fields = list(self.fields)
        fields[number] = Field(None, "id" if is_id(fields[number].kind) else "categorical")
        return Schema(fields, *self._options)

    def grown(self, unknown: Mapping[str | int, int]) -> tuple["Schema", dict[int, int]]:
        """The schema with a batch's unknown fields added, and how many fields it has from which row on."""
        added: list[Field] = []
        counts = {0: len(self)}
        id_count = self.id_count
        for name, first_row in sorted(unknown.items(), key=lambda item: item[1]):
            if isinstance(name, str):
                added.append(named_field(name, "categorical"))
            else:
                self._check_count(len(self) + len(added) + name + 1 - id_count)
                added += [Field(str(position), "id") for position in range(id_count, name + 1)]
                id_count = max(id_count, name + 1)
            counts[first_row] = len(self) + len(added)
        return self.plus(added), counts
