"""The rows of a table and of a model file, as NumPy record types."""

import enum
import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyfmrt.errors import CapacityError
from pyfmrt.table._table import state_stride, weight_stride

Records = NDArray[np.void]
Bytes = NDArray[np.uint8]

DTYPES = ("float32", "float16", "int8")  # in the order of the enum in _types.pxd
NO_FIELD = 0xFFFF  # the field of an imported id: such files do not say
BUCKET = np.dtype([("key", "<u8"), ("mark", "<u4"), ("field", "<u4")])
ENTRY = np.dtype([("key", "<u8"), ("value", "<f4"), ("field", "<u2"), ("flags", "<u2")])
_INT8_PEAK = 127
FLOAT32_MAX = float(np.finfo(np.float32).max)


class WeightState(enum.Enum):
    """What an optimiser keeps for each weight of the vectors."""

    NONE = enum.auto()
    SUM = enum.auto()  # AdaGrad(per_weight=True)
    PREVIOUS = enum.auto()  # SGD(adaptive_l2=True)
    MOMENTS = enum.auto()  # Adam and DPAdam

    @property
    def planes(self) -> int:
        """How many floats that is."""
        return 2 if self == WeightState.MOMENTS else int(self != WeightState.NONE)


def _record(parts: list[tuple[Any, ...]], size: int) -> np.dtype[np.void]:
    packed = np.dtype(parts)
    names = packed.names or ()
    return np.dtype({"names": names, "formats": [packed[name] for name in names], "itemsize": size})


def weight_record(columns: int, padded_k: int, dtype: str = "float32") -> np.dtype[np.void]:
    parts: list[tuple[Any, ...]] = [("vectors", dtype, (columns, padded_k)), ("linear", "<f4")]
    scale = [] if dtype == "float32" else [("scale", "<f4")]
    return _record(parts + scale, weight_stride(columns * padded_k, DTYPES.index(dtype)))


def state_record(columns: int, padded_k: int, kept: WeightState) -> np.dtype[np.void]:
    parts: list[tuple[Any, ...]] = [("vector_sums", "<f4", (columns, padded_k if kept == WeightState.SUM else 0))]
    if kept == WeightState.PREVIOUS:
        parts += [("previous_vectors", "<f4", (columns, padded_k)), ("previous_row", "<u4"), ("previous_linear", "<f4")]
    elif kept == WeightState.MOMENTS:
        parts += [(name, "<f4", (columns, padded_k)) for name in ("vector_means", "vector_squares")]
        parts += [("linear_mean", "<f4"), ("linear_square", "<f4")]
    else:
        parts += [("factor_sum", "<f4"), ("linear_sum", "<f4")]
    return _record([*parts, ("uses", "<u8"), ("stamp", "<u8")], state_stride(columns * padded_k, kept.planes))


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


def stored_as(weights: Records, dtype: str) -> Records:
    """The rows in another storage. Each row's largest number sets its scale."""
    if weights["vectors"].dtype == dtype:
        return weights
    vectors = vectors_of(weights)
    stored = np.zeros(len(weights), weight_record(vectors.shape[1], vectors.shape[2], dtype))
    stored["linear"] = weights["linear"]
    if dtype == "float32":
        stored["vectors"] = vectors
        return stored
    peak = np.abs(vectors).max(axis=(1, 2), initial=np.float32(1e-30))
    stored["scale"] = peak / _INT8_PEAK if dtype == "int8" else peak
    scaled = vectors / stored["scale"][:, None, None]
    stored["vectors"] = np.rint(scaled) if dtype == "int8" else scaled
    return stored


def page_memory(size: int) -> Bytes:
    """Zeroed and aligned bytes, on huge pages where the system has them."""
    try:
        area = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    except OSError:
        raise CapacityError(f"out of memory: the model needs {size:,} bytes more") from None
    if hasattr(mmap, "MADV_HUGEPAGE"):
        try:  # noqa: SIM105
            area.madvise(mmap.MADV_HUGEPAGE)
        except OSError:  # the kernel was built without them
            pass
    return np.frombuffer(area, np.uint8, size)
