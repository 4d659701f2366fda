"""The rows of a table and of a model file, as NumPy record types."""

import mmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyfmrt.errors import CapacityError
from pyfmrt.optimizers import UpdateRule
from pyfmrt.table._table import state_stride, weight_stride

Records = NDArray[np.void]
Bytes = NDArray[np.uint8]

NO_FIELD = 0xFFFF  # the field of an imported id: such files do not say
BUCKET = np.dtype([("key", "<u8"), ("mark", "<u4"), ("field", "<u4")])
ENTRY = np.dtype([("key", "<u8"), ("value", "<f4"), ("field", "<u2"), ("flags", "<u2")])
_PIECE_BYTES = _HUGE_PAGE = 1 << 21
_TIER_BITS = np.uint32(15)
RUNNING_STATE = ("value_square", "value_reference", "value_count", "drift")  # ends each state row
FLOAT32_MAX = float(np.finfo(np.float32).max)


class StorageType(NamedTuple):
    """How a feature's vectors are stored. A new one also needs its size in _types.pxd, and its load in _kernels.pyx."""

    number: int  # in _types.pxd
    peak: int | None  # what a row's largest number is stored as; None where rows have no scale


STORAGE_TYPES = {
    "float32": StorageType(0, None),
    "float16": StorageType(1, 1),
    "int8": StorageType(2, 127),
    "int16": StorageType(3, 1 << 14),  # a bound: its scales are powers of two, so a trip through float32 loses nothing
}
LEARNING_DTYPES = ("float32", "int16")
DTYPES = {storage.number: name for name, storage in STORAGE_TYPES.items()}


def piece_rows(row_bytes: int) -> int:
    """How many rows to handle at a time, so that a large model is never copied whole."""
    return max(1, _PIECE_BYTES // row_bytes)


def _record(parts: list[tuple[Any, ...]], size: int) -> np.dtype[np.void]:
    packed = np.dtype(parts)
    names = packed.names or ()
    return np.dtype({"names": names, "formats": [packed[name] for name in names], "itemsize": size})


def weight_record(columns: int, padded_k: int, dtype: str = "float32") -> np.dtype[np.void]:
    parts: list[tuple[Any, ...]] = [("vectors", dtype, (columns, padded_k)), ("linear", "<f4")]
    number, peak = STORAGE_TYPES[dtype]
    return _record(parts + [("scale", "<f4")] * bool(peak), weight_stride(columns * padded_k, number))


def state_record(columns: int, padded_k: int, rule: UpdateRule) -> np.dtype[np.void]:
    parts: list[tuple[Any, ...]] = [(name, "<f4", (columns, padded_k)) for name in rule.per_weight]
    parts += [*rule.per_feature, ("uses", "<u8"), ("stamp", "<u8"), *((name, "<f4") for name in RUNNING_STATE)]
    return _record(parts, state_stride(columns * padded_k, len(rule.per_weight)))


def new_state(count: int, columns: int, padded_k: int, rule: UpdateRule) -> Records:
    """That of features which have learned nothing."""
    state = np.zeros(count, state_record(columns, padded_k, rule))
    for name in state.dtype.names or ():
        state[name] = name.endswith(("_sum", "_sums"))
    return state


def as_bytes(records: Records) -> Bytes:
    """One row of bytes for each record, without a copy."""
    return records.view(np.uint8).reshape(len(records), records.itemsize)


def vectors_of(weights: Records) -> NDArray[np.float32]:
    """The vectors as float32, however they are stored."""
    vectors: NDArray[np.float32] = weights["vectors"]
    if vectors.dtype == np.float32:
        return vectors
    with np.errstate(over="ignore"):  # a file may hold any finite scale, and a row's peak may round up
        scaled: NDArray[np.float32] = vectors.astype(np.float32) * weights["scale"][:, None, None]
    return np.clip(scaled, -FLOAT32_MAX, FLOAT32_MAX, out=scaled)


def stored_as(weights: Records, dtype: str, tiers: Bytes | None = None) -> Records:
    """The rows in another storage. Each row's largest number sets its scale. `tiers` is for int8."""
    if weights["vectors"].dtype == dtype:
        return weights
    vectors = vectors_of(weights)
    stored = np.zeros(len(weights), weight_record(vectors.shape[1], vectors.shape[2], dtype))
    stored["linear"] = weights["linear"]
    if (peak := STORAGE_TYPES[dtype].peak) is None:
        stored["vectors"] = vectors
        return stored
    stored["scale"] = np.abs(vectors).max(axis=(1, 2), initial=np.float32(1e-30)) / peak
    if dtype == "int16":
        stored["scale"] = np.ldexp(np.float32(1), np.frexp(stored["scale"])[1])
    scaled = vectors / stored["scale"][:, None, None]
    stored["vectors"] = np.rint(scaled) if np.dtype(dtype).kind == "i" else scaled
    if dtype == "int8":
        bits = stored["scale"].view(np.uint32)
        bits[:] = bits & ~_TIER_BITS | (0 if tiers is None else tiers)
    return stored


def tiers_for(uses: NDArray[np.uint64]) -> Bytes:
    """How often features were used, coarsely: the number of digits in base 4, up to 15."""
    return np.asarray(np.minimum((np.frexp(uses.astype(np.float32))[1] + 1) // 2, _TIER_BITS), np.uint8)


def tiers_of(weights: Records) -> Bytes:
    """An int8 row carries its tier in the lowest bits of its scale, so that it also does through deltas and JSON."""
    return (weights["scale"].view(np.uint32) & _TIER_BITS).astype(np.uint8)


def frequent_first(tiers: Bytes) -> NDArray[np.intp]:
    """Frequent ids then share cache lines and pages, and get the buckets where their searches start."""
    return np.argsort(~tiers, kind="stable")


def page_memory(size: int) -> Bytes:
    """Zeroed and aligned bytes, on huge pages where the system has them."""
    slack = _HUGE_PAGE if size >= _HUGE_PAGE else 0  # only an aligned stretch can be a huge page
    whole = -(-size // _HUGE_PAGE) * _HUGE_PAGE if slack else max(size, 1)
    try:
        area = mmap.mmap(-1, whole + slack, flags=mmap.MAP_PRIVATE)
    except OSError:
        raise CapacityError(f"out of memory: the model needs {size:,} bytes more") from None
    if hasattr(mmap, "MADV_HUGEPAGE"):
        try:  # noqa: SIM105
            area.madvise(mmap.MADV_HUGEPAGE)
        except OSError:  # the kernel was built without them
            pass
    memory = np.frombuffer(area, np.uint8)
    start = -memory.ctypes.data % _HUGE_PAGE if slack else 0
    return memory[start : start + size]
