"""A table as it stood at one instant, readable while learning goes on.

Nothing is copied up front. While a snapshot is open, a learner moves a feature to a new slot before
it first changes it, and the snapshot, being a reader, keeps the old slot from reuse.
"""

cimport cython
from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t

from pyfmrt._index cimport Bucket, buckets_of, link_of, place
from pyfmrt._platform cimport add_ordered, load_u32
from pyfmrt._sync cimport Ticket, enter, leave, lock, unlock
from pyfmrt._table cimport (
    CHUNK_BITS, Owner, Store, Table, Totals, chunk_of, copy_state, copy_weights, is_slot, recycle, state_of,
    state_stride, weight_stride, weights_of,
)

import numpy as np


@cython.final
@cython.auto_pickle(False)
cdef class Snapshot:
    cdef readonly Table table
    cdef Ticket _ticket
    cdef Totals _totals
    cdef uint32_t _epoch
    cdef int64_t _count
    cdef int _chunks
    cdef bint _open

    def __cinit__(self, Table table not None):
        cdef Store* store = &table.store
        self.table = table
        self._ticket = enter(&store.readers, True)
        lock(True)
        self._epoch, self._count, self._chunks, self._totals = store.epoch, store.count, store.chunk_count, store.totals
        store.epoch += 1
        add_ordered(&store.readers.snapshots, 1)
        unlock()
        self._open = True

    def close(self) -> None:
        """Lets learners change features in place again."""
        cdef Store* store = &self.table.store
        was_open, self._open = self._open, False
        if was_open and leave(&store.readers, self._ticket):
            add_ordered(&store.readers.snapshots, -1)
            lock(True)
            recycle(store)
            recycle(store)
            unlock()

    @property
    def totals(self) -> dict:
        return self._totals

    def features(self) -> tuple:
        """The keys, fields and slots, in no order."""
        cdef uint64_t[::1] keys = np.empty(self._count, np.uint64)
        cdef uint16_t[::1] fields = np.empty(self._count, np.uint16)
        cdef uint32_t[::1] slots = np.empty(self._count, np.uint32)
        cdef Store* store = &self.table.store
        cdef Bucket* buckets = buckets_of(link_of(&store.index, 0))
        cdef Owner* owner
        cdef uint32_t born, vacated
        cdef int64_t chunk, i, found = 0
        with nogil:
            if store.read_only:
                for i in range(<int64_t>store.index.capacity):
                    if is_slot(store, buckets[i].mark - 1) and found < self._count:
                        keys[found], fields[found], slots[found] = buckets[i].key, buckets[i].field, buckets[i].mark - 1
                        found += 1
            else:
                for chunk in range(self._chunks):
                    for i in range(store.chunks[chunk].capacity):
                        owner = &store.chunks[chunk].owners[i]
                        vacated = load_u32(&owner.vacated)
                        born = load_u32(&owner.born)
                        if 0 < born <= self._epoch and not 0 < vacated <= self._epoch and found < self._count:
                            keys[found], fields[found], slots[found] = owner.key, owner.field, (chunk << CHUNK_BITS) + i
                            found += 1
        return np.asarray(keys)[:found], np.asarray(fields)[:found], np.asarray(slots)[:found]

    def rows(self, const uint32_t[::1] slots, int columns, bint state):
        """Those slots' weights, or their state, as rows of bytes of this width."""
        cdef Store* store = &self.table.store
        cdef int64_t i, floats = columns * store.k
        cdef int64_t stride = state_stride(floats, store.has_sums) if state else weight_stride(floats, store.storage)
        cdef unsigned char[:, ::1] rows = np.zeros((slots.shape[0], stride), np.uint8)
        cdef int had
        if state and store.read_only:
            raise ValueError("a read-only table has no state")
        with nogil:
            for i in range(slots.shape[0]):
                if not is_slot(store, slots[i]):
                    continue
                had = chunk_of(store, slots[i]).columns
                if state:
                    copy_state(store, state_of(store, slots[i]), had, <char*>&rows[i, 0], columns)
                else:
                    copy_weights(store, weights_of(store, slots[i]), had, <char*>&rows[i, 0], columns)
        return np.asarray(rows)


def fill_index(const uint64_t[::1] keys, const uint16_t[::1] fields, unsigned char[::1] index) -> None:
    """Writes a file's index, in which key i has row i, into zeroed memory."""
    cdef int64_t i, capacity = index.shape[0] // sizeof(Bucket)
    if capacity <= keys.shape[0] or fields.shape[0] != keys.shape[0]:
        raise ValueError("the index has no room for these keys")
    with nogil:
        for i in range(keys.shape[0]):
            place(<Bucket*>&index[0], capacity, 0, keys[i], i, fields[i])
