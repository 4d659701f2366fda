"""A batch's rows as plain arrays, and back."""

from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy

from pyfmrt.kernels._types cimport Entry
from pyfmrt.rows._batch cimport Batch

import numpy as np


def arrays_of(Batch batch not None, const int64_t[::1] rows) -> tuple:
    """The entries of these rows as bytes, and each row's length."""
    cdef int64_t[::1] lengths = np.empty(rows.shape[0], np.int64)
    cdef int64_t i, size = 0
    for i in range(rows.shape[0]):
        if not 0 <= rows[i] < batch.rows:
            raise IndexError(rows[i])
        lengths[i] = batch.starts[rows[i] + 1] - batch.starts[rows[i]]
        size += lengths[i]
    cdef uint8_t[::1] entries = np.empty(size * sizeof(Entry) + 1, np.uint8)
    cdef Entry* target = <Entry*>&entries[0]
    with nogil:
        for i in range(rows.shape[0]):
            memcpy(target, batch.entries + batch.starts[rows[i]], lengths[i] * sizeof(Entry))
            target += lengths[i]
    return np.asarray(entries)[:size * sizeof(Entry)], np.asarray(lengths)


def batch_of(const uint8_t[::1] entries, const int64_t[::1] lengths) -> Batch:
    """The caller answers for the entries' field numbers."""
    cdef Batch batch = Batch()
    cdef int64_t row
    if np.sum(lengths) * sizeof(Entry) != entries.shape[0] or np.min(lengths, initial=0) < 0:
        raise ValueError("these lengths do not fit these entries")
    batch.reserve(entries.shape[0] // sizeof(Entry) + 1)
    if entries.shape[0]:
        memcpy(batch.entries, &entries[0], entries.shape[0])
    for row in range(lengths.shape[0]):
        batch.size += lengths[row]
        batch.end_row()
    return batch
