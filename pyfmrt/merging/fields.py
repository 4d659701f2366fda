"""One schema for models whose fields have gone apart."""

from collections.abc import Sequence

import numpy as np

from pyfmrt.errors import InputError, short_repr
from pyfmrt.merging.features import Places
from pyfmrt.rows.kinds import described
from pyfmrt.schema import Schema


def _id_positions(schema: Schema) -> dict[str | None, int]:
    ids = [name for name, kind in schema.fields if kind == "id"]
    return {name: position for position, name in enumerate(ids) if name is not None}


def joined_schema(start: Schema, schemas: Sequence[Schema]) -> tuple[Schema, list[Places]]:
    """The start's fields, less those that any removed, then the added ones. Also each schema's new numbers, or -1."""
    joined = start
    for schema in schemas:
        for number, field in enumerate(start.fields):
            if number >= len(schema) or (schema.fields[number].name is not None and schema.fields[number] != field):
                raise InputError(f"the models did not start from this base: its fields are {short_repr(start.kinds())}")
            if schema.fields[number].name is None and joined.fields[number].name is not None:
                joined = joined.without(number)
    renumbered = []
    for schema in schemas:
        # A removed id field keeps its place, since numbered rows count it.
        places = joined.id_count - sum(kind == "id" for _, kind in schema.fields[: len(start)])
        added, kinds = [], dict(joined.fields)
        for field in schema.fields[len(start) :]:
            places -= field.kind == "id"
            if field.name is None:
                added += [field] * (field.kind == "id" and places < 0)
            elif field.name not in kinds:
                added.append(field)
            elif kinds[field.name] != field.kind:
                one, other = described(kinds[field.name]), described(field.kind)
                cause = f"{one} and also {other}" if one != other else "tokenised as in 0.1.0 in one model only"
                raise InputError(f"the field {short_repr(field.name)} is {cause}")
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
