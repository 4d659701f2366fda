"""The columns in nested objects."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from pyfmrt import limits
from pyfmrt.errors import InputError
from pyfmrt.rows.values import could_be_weights, is_nested

# Given a name and its objects: whether those are records, whose members are columns, or else tokens with weights.
IsRecord = Callable[[str, Sequence[Any]], bool]


def look_like_records(objects: Sequence[Any]) -> bool:
    filled = [one for one in objects[:1000] if len(one)]
    if not all(map(could_be_weights, filled)):
        return True
    keys = set().union(*filled)
    return len(filled) > 1 and sum(map(len, filled)) > 0.8 * len(keys) * len(filled)


def _records_in(values: Iterable[Any]) -> list[Mapping[Any, Any]]:
    found: list[Any] = []
    for value in values:
        if type(value) is dict:
            found.append(value)
        elif value is not None and is_nested(value):
            found += [value] if isinstance(value, Mapping) else [one for one in value if isinstance(one, Mapping)]
    return found


class Columns:
    """The dotted names in the records that it has seen, in order of appearance."""

    def __init__(self, is_record: IsRecord, start: str = "", root: "Columns | None" = None) -> None:
        self._is_record, self._start, self._root = is_record, start, root or self
        self._members: dict[Any, Columns | None] = {}
        self._settled: set[Any] = set()  # the keys that have had a value
        self._records: dict[Any, Columns] = {}
        self._count = 0
        self.settled: dict[str, bool] = {}  # at the root: each name that has had a value, and whether it is a record

    def add(self, records: Sequence[Mapping[Any, Any]], depth: int = 0) -> None:
        if not all(map(self._settled.issuperset, records)):
            self._settle(records)
        if self._records and depth < limits.MAX_NESTING:
            inner: dict[Any, list[Any]] = {}
            for record in records:
                for key in self._records.keys() & record.keys():
                    inner.setdefault(key, []).append(record[key])
            for key, values in inner.items():
                self._records[key].add(_records_in(values), depth + 1)

    def _settle(self, records: Sequence[Mapping[Any, Any]]) -> None:
        fresh: dict[Any, list[Any]] = {}
        for record in records:
            for key, value in record.items():
                if key not in self._settled:
                    fresh.setdefault(key, []).append(value)
        self._root._count += len(fresh.keys() - self._members.keys())
        if self._root._count > limits.MAX_FIELDS:
            raise InputError(f"there are more than {limits.MAX_FIELDS:,} different keys")
        for key, values in fresh.items():
            values = [
                value for value in values if value is not None and not (type(value) in (dict, list) and not value)
            ]
            objects, name = list(filter(is_nested, values[:1000])), f"{self._start}{key}"
            if objects and self._is_record(name, objects):
                self._records[key] = Columns(self._is_record, f"{name}.", self._root)
            self._members[key] = self._records.get(key)
            if values:
                self._settled.add(key)
                self._root.settled[name] = key in self._records

    def __iter__(self) -> Iterator[str]:
        for key, inner in self._members.items():
            yield from [f"{self._start}{key}"] if inner is None else inner

    def split(self, records: Sequence[Any]) -> dict[str, list[Any]]:
        """Each column's value in each record. A list of records gives a list of values."""
        columns: dict[str, list[Any]] = {}
        for key, inner in self._members.items():
            values = [_member(record, key) for record in records]
            columns |= {f"{self._start}{key}": values} if inner is None else inner.split(values)
        return columns


def _member(record: Any, key: Any) -> Any:
    if type(record) is dict or isinstance(record, Mapping):
        return record.get(key)
    if record is None or not is_nested(record):
        return None
    values = [value for one in record if isinstance(one, Mapping) and (value := one.get(key)) is not None]
    values = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return values[0] if len(values) == 1 else values or None


def value_at(record: Any, name: str) -> Any:
    """The value under a dotted name, or None."""
    if not isinstance(record, Mapping):
        return None
    if name in record:
        return record[name]
    start, dot, rest = name.partition(".")
    return value_at(record.get(start), rest) if dot else None
