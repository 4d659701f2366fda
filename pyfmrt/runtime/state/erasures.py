"""Tokens that were forgotten and fields that were removed, so that no earlier row or model brings them back.

A token is remembered by its keys, never as text. A row is earlier than an erasure if it arrived before it, which its
chunk's number tells, or is dated before it.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from pyfmrt.errors import InputError
from pyfmrt.runtime.state.join import Piece, in_pieces
from pyfmrt.runtime.wire import records
from pyfmrt.runtime.wire.record_types import RecordType
from pyfmrt.schema import Binned, Field, Schema
from pyfmrt.scorer import Scorer, erase_keys

Name = str | int  # of a field, or its position in numbered rows
_SIEVE_BYTES = 1 << 18


def _position(item: Any) -> int | None:
    return item[0] if isinstance(item, tuple) and len(item) == 3 and isinstance(item[0], int) else None


def lacking(schema: Schema, fields: Iterable[Name]) -> set[Name]:
    return {
        field
        for field in fields
        if (field >= schema.id_count if isinstance(field, int) else field not in schema.numbers)
    }


def _holds_ids(schema: Schema, field: str) -> bool:
    """A number's weight, or a bin's, is nobody's own."""
    kind = schema.fields[schema.numbers[field]].kind
    return not isinstance(kind, Binned) and not kind.startswith(("numeric", "binned", "vector", "time"))


@functools.lru_cache(64)
def _alone(field: str) -> Schema:
    return Schema([Field(field, "categorical")])


class Erasures:
    def __init__(self, has_sieve: bool = False) -> None:
        self.keys: dict[int, tuple[str, int, float]] = {}  # the field, and the chunk and the time of the erasure
        self.sieve = bytearray(_SIEVE_BYTES) if has_sieve else None  # a bit for each key, which rules out most others
        self.removed: dict[Name, int] = {}  # the chunk at which each field left, even if it has come back since
        self._fields: dict[str, int] = {}  # the chunk of each one's latest erasure

    def add(self, schema: Schema, field: str, token: Any, chunk: int, time: float) -> None:
        if field in schema.numbers and _holds_ids(schema, field):
            keys = schema.keys_of(field, token)
            with contextlib.suppress(InputError):  # a retrained model may give the field this kind
                keys += _alone(field).keys_of(field, token)
            self.restore([(key, field, chunk, time) for key in keys])

    def restore(self, items: Iterable[tuple[int, str, int, float]]) -> None:
        for key, field, chunk, time in items:
            if self.sieve is not None:
                self.sieve[(key >> 3) % _SIEVE_BYTES] |= 1 << key % 8
            self.keys[key] = field, chunk, time
            self._fields[field] = max(chunk, self._fields.get(field, 0))

    def pieces(self) -> Iterator[Piece]:
        return in_pieces("erased", [(key, *erasure) for key, erasure in self.keys.items()])

    def apply_to(self, model: Scorer) -> None:
        """Erases every token that was ever forgotten: nothing tells when a model from elsewhere learned it."""
        for field in sorted(self._fields):
            erase_keys(model, field, [key for key, erasure in self.keys.items() if erasure[0] == field])

    def removed_since(self, chunk: int) -> set[Name]:
        return {field for field, left in self.removed.items() if chunk < left}

    def hidden_since(self, schema: Schema, chunk: int) -> set[Name]:
        """The fields whose keys do not show that a row of that chunk needs cleaning."""
        erased = (field for field, latest in self._fields.items() if chunk < latest)
        return self.removed_since(chunk) | lacking(schema, erased)

    def cleaned_event(self, schema: Schema, event: bytes, chunk: int) -> tuple[Any, bytes]:
        """Its cleaned row, or None if it has no row, and the event without what has left since it came.

        The event loses only what is gone for good. A replay then gives the same rows and lines, whether or not a
        checkpoint has cleaned it first.
        """
        try:
            record = records.unpack(event)
            at, time = (4, record[1]) if record[0] == RecordType.LABEL else (3, record[2])
            row = records.unpack(record[at])
            stored = self._without(schema, row, self.removed_since(chunk), chunk, time)
            absent = lacking(schema, self.removed)
            cleaned = self._without(schema, stored, absent, chunk, time) if absent else stored
        except records.MALFORMED:
            return None, event
        return cleaned, event if stored is row else records.pack(
            [*record[:at], records.pack(stored), *record[at + 1 :]]
        )

    def copy(self) -> "Erasures":
        copied = Erasures()
        copied.keys, copied.removed, copied._fields = dict(self.keys), dict(self.removed), dict(self._fields)
        return copied

    def cleaned(self, schema: Schema, row: Any, chunk: int, time: float) -> Any:
        """An unpacked row without what has left since, nor removed fields that a worker that is behind still sends."""
        return self._without(schema, row, self.removed_since(chunk) | lacking(schema, self.removed), chunk, time)

    def _without(self, schema: Schema, row: Any, gone: set[Name], chunk: int, time: float) -> Any:
        """A row that has neither these fields nor an erased token is returned itself."""
        if not gone and not self.keys:
            return row

        def is_erased(key: int) -> bool:
            return key in self.keys and (chunk < self.keys[key][1] or time < self.keys[key][2])

        def has_erased(field: str, token: Any) -> bool:
            try:
                return any(map(is_erased, (schema if field in schema.numbers else _alone(field)).keys_of(field, token)))
            except InputError:  # the model will refuse the row
                return False

        def kept(record: dict[Any, Any], prefix: str) -> dict[Any, Any]:
            return {name: kept_in(f"{prefix}{name}", v) for name, v in record.items() if f"{prefix}{name}" not in gone}

        def kept_in(field: str, value: Any) -> Any:
            if field not in schema.numbers and field not in self._fields:  # its members may be fields: "a.b"
                if isinstance(value, tuple):
                    return tuple(kept_in(field, item) for item in value)
                return kept(value, f"{field}.") if isinstance(value, dict) else value
            if field not in self._fields or not has_erased(field, value):
                return value
            if isinstance(value, dict):
                return {token: weight for token, weight in value.items() if not has_erased(field, token)}
            return tuple(token for token in value if not has_erased(field, token)) if isinstance(value, tuple) else None

        def is_kept(item: Any) -> bool:
            key = item[-2] if isinstance(item, tuple) and len(item) > 1 else None
            return _position(item) not in gone and not (isinstance(key, int | float) and is_erased(int(key)))

        if not isinstance(row, dict | tuple):
            return row
        cleaned = kept(row, "") if isinstance(row, dict) else tuple(filter(is_kept, row))
        return row if cleaned == row else cleaned
