"""One schema for models whose fields have gone apart."""

from collections.abc import Sequence

import numpy as np

from pyfmrt.errors import InputError, short_repr
from pyfmrt.merging.features import Places
from pyfmrt.rows.kinds import described, follows_from, is_id
from pyfmrt.schema import Field, Schema


def _id_positions(schema: Schema) -> dict[str | None, int]:
    ids = [name for name, kind in schema.fields if is_id(kind)]
    return {name: position for position, name in enumerate(ids) if name is not None}


def _settled(joined: Schema, field: Field) -> Schema:
    """With the vector's length or the splitter that one model has learned, and another has not."""
    kind = joined.fields[joined.number_of(field.name)].kind
    if follows_from(kind, field.kind):
        return joined
    if follows_from(field.kind, kind):
        return joined.with_kinds({str(field.name): field.kind})
    one, other = described(kind), described(field.kind)
    cause = f"{one} and also {other}" if one != other else "tokenised as in 0.1.0 in one model only"
    raise InputError(f"the field {short_repr(field.name)} is {cause}")


def joined_schema(start: Schema, schemas: Sequence[Schema]) -> tuple[Schema, list[Places]]:
    """The start's fields, less those that any removed, then the added ones. Also each schema's new numbers, or -1."""
    joined = start
    for schema in schemas:
        for number, (name, kind) in enumerate(start.fields):
            own = schema.fields[number] if number < len(schema) else None
            if own is None or (own.name is not None and (own.name != name or not follows_from(own.kind, kind))):
                raise InputError(f"the models did not start from this base: its fields are {short_repr(start.kinds())}")
            if joined.fields[number].name is not None:
                joined = joined.without(number) if own.name is None else _settled(joined, own)
    renumbered = []
    for schema in schemas:
        # A removed id field keeps its place, since numbered rows count it.
        places = joined.id_count - sum(is_id(kind) for _, kind in schema.fields[: len(start)])
        added = []
        for field in schema.fields[len(start) :]:
            places -= is_id(field.kind)
            if field.name is None:
                added += [field] * (is_id(field.kind) and places < 0)
            elif field.name not in joined.numbers:
                added.append(field)
            else:
                joined = _settled(joined, field)
        joined = joined.plus(added)
        numbers = [-1 if name is None else number for number, (name, _) in enumerate(joined.fields[: len(start)])]
        numbers += [-1 if name is None else joined.numbers[name] for name, _ in schema.fields[len(start) :]]
        renumbered.append(np.array(numbers, np.intp))
    positions = _id_positions(joined)
    for schema in schemas:
        for name, position in _id_positions(schema).items():
            if positions.get(name, position) != position:
                raise InputError(f"numbered rows call the id field {short_repr(name)} {position} in one model only")
    return joined, renumbered
