"""pandas, Polars and Arrow tables as flat arrays. None of those libraries is imported unless it made the table."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyfmrt.data._columns import encode_columns
from pyfmrt.data.nesting import Columns
from pyfmrt.errors import InputError, short_repr
from pyfmrt.rows._batch import Batch
from pyfmrt.rows.values import is_nested
from pyfmrt.schema import Schema

Integers = NDArray[np.int64]
_WIDEST = {"f": np.float64, "i": np.int64, "u": np.uint64, "b": np.bool_}


class Column(NamedTuple):
    """A row's cells are list_ends[row] to list_ends[row + 1], or just `row`. `codes` maps a cell to its value."""

    values: NDArray[Any]  # 64-bit numbers, booleans, objects, or the UTF-8 bytes of all the texts
    text_ends: Integers | None = None
    missing: NDArray[np.bool_] | None = None
    codes: Integers | None = None  # negative where missing
    list_ends: Integers | None = None

    def copy(self) -> "Column":
        return Column._make(None if array is None else array.copy() for array in self)


def _integers(array: Any) -> Integers:
    return np.ascontiguousarray(array, np.int64)


def _ends(lengths: Any) -> Integers:
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(lengths, dtype=np.int64)])


def _plain(values: NDArray[Any], missing: Any = None) -> Column:
    widened = np.require(values, _WIDEST.get(values.dtype.kind, object), ["C", "A"])
    return Column(widened, missing=None if missing is None else np.ascontiguousarray(missing, bool))


def _objects(values: list[Any]) -> Column:
    return Column(np.fromiter(values, object, len(values)))


def _coded(categories: Column, codes: Any) -> Column:
    """The libraries can be told not to check their codes, and the compiled loop follows them blindly."""
    count = len(categories.values) if categories.text_ends is None else len(categories.text_ends) - 1
    checked = _integers(codes)
    if checked.max(initial=-1) >= count:
        raise InputError(f"a categorical column is malformed: it has {count:,} categories and the code {checked.max()}")
    return categories._replace(codes=checked)


def _as_written(array: Any) -> Any:
    """Dates, times, decimals and pandas' intervals as their text in a file, without a Python object for each."""
    import pyarrow as pa

    kind = array.type
    if pa.types.is_timestamp(kind):
        return array.cast(pa.timestamp(kind.unit)).cast(pa.string())  # the zone only says how to show it
    if pa.types.is_date(kind) or pa.types.is_decimal(kind):
        return array.cast(pa.string())
    if getattr(kind, "extension_name", "") in ("pandas.interval", "pandas.period"):
        values = kind.to_pandas_dtype().__from_arrow__(array)
        return pa.array(
            [None if absent else str(value) for value, absent in zip(values, values.isna(), strict=True)], pa.string()
        )
    return array


def _arrow_values(array: Any) -> list[Any]:
    array = _as_written(array)
    values: list[Any] = array.to_pylist()
    return [_with_dicts(value, array.type) for value in values] if "map<" in str(array.type) else values


def _with_dicts(value: Any, kind: Any) -> Any:
    """pyarrow gives a map as a list of pairs."""
    if value is None:
        return None
    if hasattr(kind, "item_type"):
        return {key: _with_dicts(item, kind.item_type) for key, item in value}
    if isinstance(value, dict):
        return {field.name: _with_dicts(value[field.name], field.type) for field in kind}
    return [_with_dicts(item, kind.value_type) for item in value] if isinstance(value, list) else value


def _from_arrow(array: Any) -> Column:
    import pyarrow as pa

    array, types = _as_written(array), pa.types
    if types.is_dictionary(array.type):  # the chunks' categories together may be too many for their codes
        array = array.cast(pa.dictionary(pa.int32(), array.type.value_type))
    if types.is_string(array.type) or types.is_binary(array.type) or str(array.type) in ("string_view", "binary_view"):
        array = array.cast(pa.large_binary())  # before combining, which could overflow 32-bit offsets
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    kind = array.type
    missing = array.is_null().to_numpy(zero_copy_only=False) if array.null_count else None
    if len(array) == 0:
        return _objects([])
    if types.is_large_string(kind) or types.is_large_binary(kind):
        _, offsets, text = array.buffers()
        ends = np.frombuffer(offsets, np.int64, len(array) + 1, array.offset * 8)
        return Column(np.frombuffer(text or b"", np.uint8), np.require(ends, requirements="A"), missing)
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        if missing is not None and not types.is_floating(kind):
            array = array.fill_null(pa.scalar(0).cast(kind))
        return _plain(array.to_numpy(zero_copy_only=False), missing)
    if types.is_dictionary(kind) and not types.is_nested(kind.value_type):
        return _coded(_from_arrow(array.dictionary), array.indices.cast(pa.int64()).fill_null(-1))
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    if is_list and not types.is_nested(kind.value_type):
        return _from_arrow(array.flatten())._replace(list_ends=_ends(array.value_lengths().fill_null(0).to_numpy()))
    return _objects(_arrow_values(array))


def _from_polars(series: Any) -> Column:
    kind = series.dtype.base_type().__name__
    if kind in ("String", "Categorical", "Enum", "Date", "Datetime"):
        texts = series.cast(str).fill_null("")
        joined = texts.str.join("").item().encode() if len(texts) else b""
        return Column(np.frombuffer(joined, np.uint8), _ends(texts.str.len_bytes().to_numpy()))
    if kind == "Boolean" or ((series.dtype.is_integer() or series.dtype.is_float()) and "128" not in kind):
        missing = series.is_null().to_numpy() if series.null_count() else None
        return _plain(series.fill_null(False if kind == "Boolean" else 0).to_numpy(), missing)
    if kind == "List" and not series.dtype.inner.is_nested():
        lengths = series.list.len().fill_null(0)
        return _from_polars(series.filter(lengths > 0).explode())._replace(list_ends=_ends(lengths.to_numpy()))
    return _objects(series.to_list())


def _from_pandas(series: Any) -> Column:
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind not in "mM":
        return _plain(series.to_numpy())
    if dtype.kind == "M" and not hasattr(dtype, "pyarrow_dtype"):  # as text of one width, in UTC
        texts = series.to_numpy("M8[us]").astype("S26")
        return Column(texts.view(np.uint8), np.arange(len(texts) + 1, dtype=np.int64) * 26, np.array(series.isna()))
    if dtype.name == "category":
        return _coded(_from_pandas(dtype.categories.to_series()), series.cat.codes)
    if str(getattr(dtype, "storage", "")).startswith("pyarrow"):
        return _from_arrow(series.array.__arrow_array__())
    if getattr(dtype, "numpy_dtype", None) is not None:  # Int64, Float64, boolean and the like
        return _plain(series.to_numpy(dtype.numpy_dtype, na_value=0), series.isna())
    return _plain(series.to_numpy(object))


def library_of(rows: object) -> str | None:
    """Which library's table this is, if any."""
    for base in type(rows).__mro__:
        library = base.__module__.partition(".")[0]
        if library in ("pandas", "polars", "pyarrow") and base.__name__ in ("DataFrame", "Table", "RecordBatch"):
            return library
    return None


def _values(series: Any) -> list[Any]:
    if isinstance(series, list):
        return series
    library = type(series).__module__.partition(".")[0]
    if library == "pandas" and hasattr(series.dtype, "pyarrow_dtype"):
        return _arrow_values(series.array.__arrow_array__())
    values: list[Any] = _arrow_values(series) if library == "pyarrow" else series.to_list()
    return values


def _column(series: Any) -> Column:
    if isinstance(series, list):
        return _objects(series)
    library = type(series).__module__.partition(".")[0]
    return {"polars": _from_polars, "pyarrow": _from_arrow}.get(library, _from_pandas)(series)


def _nested(series: Any) -> Any:
    """An Arrow struct as it is, other objects as a list, and None for a column without any."""
    if hasattr(getattr(series, "dtype", None), "pyarrow_dtype"):
        series = series.array.__arrow_array__()
    kind = str(series.type if type(series).__module__.startswith("pyarrow") else series.dtype)
    if kind.startswith("struct<"):
        return series
    if kind == "object":
        first = next((value for value in series if not isinstance(value, float | None) and _is_filled(value)), None)
        return _values(series) if is_nested(first) else None
    return _values(series) if any(word in kind for word in ("struct<", "map<", "Struct(")) else None


def _is_filled(value: Any) -> bool:
    return not isinstance(value, list | tuple | np.ndarray) or getattr(value, "ndim", 1) == 0 or len(value) > 0


class Frame:
    """A table whose columns become flat arrays when first needed."""

    def __init__(self, table: Any) -> None:
        self._table, self._library = table, library_of(table)
        self.rows = len(table)
        given = table.schema.names if self._library == "pyarrow" else list(table.columns)
        self._places: dict[str, int] = {}
        for place, name in enumerate(given):
            if self._places.setdefault(str(name), place) != place:
                raise InputError(f"the table has two columns named {short_repr(str(name))}")
        self._columns: dict[str, Column] = {}
        self._nested: dict[str, Any] = {}
        self._members: dict[str, Any] = {}  # the columns that `flatten` has found in nested ones

    def __contains__(self, name: str) -> bool:
        return name in self._places

    @property
    def names(self) -> list[str]:
        return list(self._places)

    @property
    def index(self) -> Any:
        """pandas' names of the rows, or None."""
        return self._table.index if self._library == "pandas" else None

    def head(self, rows: int) -> "Frame":
        return Frame(self._table.iloc[:rows] if self._library == "pandas" else self._table[:rows])

    def flatten(self, is_record: Callable[[str, Sequence[Any] | None], bool]) -> list[str]:
        """The names, with a record's members in its place. `is_record` is given None for the objects of a struct."""
        for name in self._places.keys() - self._nested.keys():
            self._nested[name] = _nested(self.series(name))
        return [member for name in self._places for member in self._flattened(name, self._nested[name], is_record)]

    def _flattened(self, name: str, nested: Any, is_record: Callable[[str, Sequence[Any] | None], bool]) -> list[str]:
        if nested is None:
            return [name]
        if isinstance(nested, list):
            records, columns = [{name: value} for value in nested], Columns(is_record)
            columns.add(records)
            members = columns.split(records)
            self._members |= members
            return list(members) or [name]
        if not is_record(name, None):
            return [name]
        names = []
        for field, member in zip(nested.type, nested.flatten(), strict=True):
            self._members[f"{name}.{field.name}"] = member
            names += self._flattened(f"{name}.{field.name}", _nested(member), is_record)
        return names

    def series(self, name: str) -> Any:
        if name not in self._places:
            if name in self._members:
                return self._members[name]
            raise InputError(f"the table has no column {short_repr(name)}; it has {short_repr(self.names)}")
        place = self._places[name]
        if self._library == "pandas":
            return self._table.iloc[:, place]
        return self._table.to_series(place) if self._library == "polars" else self._table.column(place)

    def column(self, name: str) -> Column:
        if name not in self._columns:
            self._columns[name] = _column(self.series(name))
        return self._columns[name]

    def values(self, name: str) -> list[Any]:
        """As Python objects."""
        return _values(self.series(name))

    def dicts(self) -> list[dict[str, Any]]:
        columns = map(self.values, self.names)
        return [dict(zip(self.names, values, strict=True)) for values in zip(*columns, strict=True)]

    def detach(self) -> None:
        """Copies every column, so that later changes to the table do not show."""
        self.flatten(lambda name, objects: False)
        self._columns = {name: self.column(name).copy() for name in self.names}
        self._nested = {
            name: copy.deepcopy(one) if isinstance(one, list) else one for name, one in self._nested.items()
        }
        self._table = None

    def encode(self, schema: Schema, fields: Iterable[tuple[str, str]], start: int, stop: int, batch: Batch) -> None:
        """Appends rows. `fields` pairs each column that is a feature with the field that it is for."""
        columns = {}
        for column, field in fields:
            if field in schema.numbers:
                columns[schema.numbers[field]] = self.column(column)
            else:
                batch.unknown.setdefault(field, batch.rows)
                batch.unknown_count += stop - start
        encode_columns(schema.codec, sorted(columns.items()), start, stop, batch)
