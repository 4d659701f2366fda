"""Users, items, contexts and side features, as rows of the FM.

Its fields are "user", "item", "context.NAME" and "item.NAME", so that both sides can have a field of one name.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from pyfmrt.errors import InputError, short_repr
from pyfmrt.recommender._catalog import keys_of
from pyfmrt.rows._batch import Batch
from pyfmrt.rows.kinds import is_id
from pyfmrt.schema import Field, FieldKind, Schema, named_field

USER, ITEM = 0, 1  # field numbers, as in _catalog.pxd
ID_FIELDS = (Field("user", "categorical"), Field("item", "categorical"))
CONTEXT_PREFIX, ITEM_PREFIX = "context.", "item."
Name = str | bytes | int | float
Features = Mapping[str, Any] | None

_PLAIN: tuple[type, ...] = (int, float, bytes)
_IDS = Schema(ID_FIELDS).codec


def checked_kinds(fields: Iterable[Field]) -> dict[str, FieldKind]:
    kinds = {str(name): kind for name, kind in fields}
    for name, kind in kinds.items():
        if is_id(kind):
            raise InputError(
                f'field {short_repr(name)}: a recommender has no "id" fields, as their keys can meet any other'
            )
    return kinds


def user_key(user: object) -> int | None:
    """None for an anonymous user."""
    return keys_of(_IDS, USER, (user,))[0]


def item_keys(items: object) -> list[int | None]:
    if isinstance(items, str | bytes) or not isinstance(items, Iterable) or getattr(items, "ndim", 1) != 1:
        raise InputError(f"candidates must be a list of items, not {short_repr(items)}")
    return keys_of(_IDS, ITEM, items.tolist() if isinstance(items, np.ndarray) else items)


def identified(item: Any) -> tuple[int, Name]:
    """The item's key, and its name in a type that a file can hold."""
    key = keys_of(_IDS, ITEM, (item,))[0]
    if key is None:
        raise InputError(f"an item needs a name, and {short_repr(item)} means missing")
    if type(item) is str:
        return key, item
    name: Any = item.item() if isinstance(item, np.generic) else item
    if isinstance(name, str):
        name = str.encode(name).decode()
    elif type(name) not in (bool, int, float, bytes):
        name = next((kind(item) for kind in _PLAIN if isinstance(item, kind)), None)
    too_long = isinstance(name, int) and not -(2**63) <= name < 2**64
    if too_long or (name is not item and keys_of(_IDS, ITEM, (name,))[0] != key):
        raise InputError(f"the item {short_repr(item)} cannot be saved as it is: give it as text")
    return key, name


def _prefixed(prefix: str, features: object, what: str) -> dict[str, Any]:
    if features is None:
        return {}
    if type(features) is not dict and not isinstance(features, Mapping):
        raise InputError(f"{what} must be a mapping of field name to value, not {short_repr(features)}")
    row = {}
    for name, value in features.items():
        if not isinstance(name, str) or not name:
            raise InputError(f"a field's name must be text and not empty, not {short_repr(name)}")
        row[prefix + name] = value
    return row


def query_row(user: object, context: Features) -> dict[str, Any]:
    row = _prefixed(CONTEXT_PREFIX, context, "context")
    row["user"] = user
    return row


def item_row(features: Features) -> dict[str, Any]:
    return _prefixed(ITEM_PREFIX, features, "an item's features")


def encoded(schema: Schema, row: dict[str, Any]) -> Batch:
    """Without the fields that the schema lacks."""
    batch = Batch()
    schema.codec.encode((row,), batch)
    return batch


def grown(schema: Schema, row: dict[str, Any], kinds: Mapping[str, FieldKind]) -> Schema:
    """The schema with the row's new fields, sorted so that the order of a dict's keys changes nothing."""
    if row.keys() <= schema.numbers.keys():
        return schema
    names = sorted(row.keys() - schema.numbers.keys())
    return schema.plus(named_field(name, kinds.get(name.partition(".")[2], "categorical")) for name in names)
