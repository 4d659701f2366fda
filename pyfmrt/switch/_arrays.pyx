"""What fitting the map needs and NumPy lacks: a table's rows by key, and a sparse product."""

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from pyfmrt.engine._forward cimport bucket_key
from pyfmrt.table._index cimport find
from pyfmrt.table._table cimport (
    Store, Table, chunk_of, copy_state, copy_weights, is_slot, note_change, state_of, state_stride, weight_stride,
    weights_of,
)
from pyfmrt.util._sync cimport Pin, pin, unpin

import numpy as np


def table_keys(list keys, uint64_t buckets) -> list:
    """The keys that a table with this many buckets, or with 0 for none, knows these tokens by."""
    return [bucket_key(key, buckets) for key in keys]


def rows_by_key(Table table not None, const uint64_t[::1] keys, int columns) -> tuple:
    """Weights and state as rows of bytes, and which keys are held. The others get zeros and a fresh state."""
    cdef Store* store = &table.store
    if store.read_only:
        raise ValueError("a read-only table has no state")
    cdef int64_t i, count = keys.shape[0], floats = columns * store.k
    cdef uint8_t[:, ::1] weights = np.zeros((count, weight_stride(floats, store.storage)), np.uint8)
    cdef uint8_t[:, ::1] state = np.zeros((count, state_stride(floats, store.rule.state_per_weight)), np.uint8)
    cdef uint8_t[::1] held = np.zeros(count, np.uint8)
    cdef uint32_t slot
    cdef int had
    cdef Pin pinned
    with nogil:
        pinned = pin(&store.readers, False)
        for i in range(count):
            slot = find(&store.index, keys[i])
            held[i] = is_slot(store, slot)
            had = chunk_of(store, slot).columns if held[i] else 0
            if held[i]:
                copy_weights(store, weights_of(store, slot), had, <char*>&weights[i, 0], columns)
            copy_state(store, state_of(store, slot) if held[i] else NULL, had, <char*>&state[i, 0], columns)
        unpin(&store.readers, pinned)
    return np.asarray(weights), np.asarray(state), np.asarray(held).view(bool)


def set_weights(Table table not None, const uint64_t[::1] keys, int columns, const uint8_t[:, ::1] weights) -> None:
    """Overwrites the weights of those keys that are held, in a new table that nobody else has yet."""
    cdef Store* store = &table.store
    cdef uint32_t slot
    cdef int64_t i
    cdef int64_t stride = weight_stride(columns * store.k, store.storage)
    if store.read_only or (len(weights), weights.shape[1]) != (len(keys), stride):
        raise ValueError("these rows do not fit this table")
    for i in range(keys.shape[0]):
        slot = find(&store.index, keys[i])
        if is_slot(store, slot):
            copy_weights(store, <char*>&weights[i, 0], columns, weights_of(store, slot), chunk_of(store, slot).columns)
    note_change(store)


def sparse_product(
    const int64_t[::1] rows, const int64_t[::1] columns, const double[::1] values, int64_t height,
    const double[:, ::1] dense,
):
    """The matrix with these entries and `height` rows, times `dense`."""
    cdef int64_t i, j, width = dense.shape[1]
    cdef double[:, ::1] out = np.zeros((height, width))
    cdef double* target
    cdef const double* source
    cdef double value
    cdef bint fits = rows.shape[0] == columns.shape[0] == values.shape[0]
    with nogil:
        for i in range(values.shape[0] if fits and width else 0):
            if not (0 <= rows[i] < height and 0 <= columns[i] < dense.shape[0]):
                fits = False
                break
            target, source, value = &out[rows[i], 0], &dense[columns[i], 0], values[i]
            for j in range(width):
                target[j] += value * source[j]
    if not fits:
        raise ValueError("these matrices do not fit each other")
    return np.asarray(out)
