"""A table as it stood at one instant, readable while learning goes on.

Nothing is copied up front. While a snapshot is open, a learner moves a feature to a new slot before
it first changes it, and the snapshot, being a reader, keeps the old slot from reuse.
"""

cimport cython
from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t

from pyfmrt.table._index cimport Bucket, Index, buckets_of, link_of, place
from pyfmrt.table._table cimport (
    CHUNK_BITS, SlotInfo, Store, Table, Totals, chunk_of, copy_state, copy_weights, feature_state_in, is_slot,
    patched_slot, recycle, state_of, state_stride, weight_stride, weights_of,
)
from pyfmrt.util._platform cimport add_ordered, load_u32
from pyfmrt.util._sync cimport Pin, lock, pin, unlock, unpin

import numpy as np


cdef struct Found:
    uint64_t* keys
    uint16_t* fields
    uint32_t* slots
    int64_t count
    int64_t most


cdef uint64_t _address(object array) except? 0:
    return array.ctypes.data


cdef inline void _note(Found* found, uint64_t key, uint16_t field, uint32_t slot) noexcept nogil:
    if found.count < found.most:
        found.keys[found.count], found.fields[found.count], found.slots[found.count] = key, field, slot
        found.count += 1


cdef void _find_owned(const Store* store, int chunks, uint32_t generation, Found* found) noexcept nogil:
    cdef SlotInfo* info
    cdef uint32_t chunk, position, born, vacated
    for chunk in range(<uint32_t>chunks):
        for position in range(store.chunks[chunk].capacity):
            info = &store.chunks[chunk].infos[position]
            vacated = load_u32(&info.vacated)
            born = load_u32(&info.born)
            if 0 < born <= generation and not 0 < vacated <= generation:
                _note(found, info.key, info.field, (chunk << CHUNK_BITS) + position)


cdef void _find_indexed(const Store* store, const Index* index, uint32_t first_slot, Found* found) noexcept nogil:
    cdef Bucket* buckets = buckets_of(link_of(index, 0))
    cdef uint32_t slot
    cdef uint64_t i
    for i in range(index.capacity):
        slot = first_slot + buckets[i].mark - 1
        if buckets[i].mark and is_slot(store, slot) and patched_slot(store, buckets[i].key, slot) == slot:
            _note(found, buckets[i].key, buckets[i].field, slot)


@cython.final
@cython.no_gc_clear
@cython.auto_pickle(False)
cdef class TableSnapshot:
    cdef readonly Table table
    cdef Pin _pin
    cdef readonly dict totals
    cdef uint32_t _generation
    cdef int64_t _count
    cdef int _chunks
    cdef bint _open

    def __cinit__(self, Table table not None):
        cdef Store* store = &table.store
        self.table = table
        self._pin = pin(&store.readers, True)
        lock(True)
        self._generation, self._count, self._chunks = store.generation, store.count, store.chunk_count
        cdef Totals totals = store.totals
        store.generation += 1
        add_ordered(&store.readers.snapshots, 1)
        unlock()
        self._open = True
        self.totals = table.totals_with(&totals)

    def __dealloc__(self):
        if self._open:  # as after an interrupt between making a snapshot and the block that would close it
            self._close()

    def close(self) -> None:
        """Lets learners change features in place again."""
        if self._open:
            self._close()

    cdef void _close(self) noexcept:
        cdef Store* store = &self.table.store
        self._open = False
        if unpin(&store.readers, self._pin):
            add_ordered(&store.readers.snapshots, -1)
            lock(True)
            recycle(store)
            recycle(store)
            unlock()

    def features(self) -> tuple:
        """The keys, fields and slots, in no order."""
        cdef Store* store = &self.table.store
        keys, fields, slots = (np.empty(self._count, dtype) for dtype in (np.uint64, np.uint16, np.uint32))
        cdef Found found = Found(
            keys=<uint64_t*>_address(keys), fields=<uint16_t*>_address(fields), slots=<uint32_t*>_address(slots),
            count=0, most=self._count,
        )
        with nogil:
            if not store.read_only:
                _find_owned(store, self._chunks, self._generation, &found)
            else:
                _find_indexed(store, &store.index, 0, &found)
                if store.patched:
                    _find_indexed(store, &store.patch, store.first_patch_slot, &found)
        return keys[:found.count], fields[:found.count], slots[:found.count]

    def stamps(self, const uint32_t[::1] slots):
        cdef Store* store = &self.table.store
        cdef uint64_t[::1] stamps = np.zeros(slots.shape[0], np.uint64)
        cdef int64_t i
        with nogil:
            for i in range(0 if store.read_only else slots.shape[0]):
                if is_slot(store, slots[i]):
                    stamps[i] = feature_state_in(
                        store, state_of(store, slots[i]), chunk_of(store, slots[i]).columns
                    ).stamp
        return np.asarray(stamps)

    def rows(self, const uint32_t[::1] slots, int columns, bint state):
        """Those slots' weights, or their state, as rows of bytes of this width."""
        cdef Store* store = &self.table.store
        cdef int64_t i, floats = columns * store.k
        cdef int64_t stride = state_stride(
            floats, store.rule.state_per_weight
        ) if state else weight_stride(floats, store.storage)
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


def fill_index(const uint64_t[::1] keys, const uint16_t[::1] fields, unsigned char[::1] index, int first=0) -> None:
    """Adds keys to a file's index, which starts as zeroed memory. Key i gets row `first` + i."""
    cdef int64_t i, capacity = index.shape[0] // sizeof(Bucket)
    if capacity <= first + keys.shape[0] or fields.shape[0] != keys.shape[0]:
        raise ValueError("the index has no room for these keys")
    with nogil:
        for i in range(keys.shape[0]):
            place(<Bucket*>&index[0], capacity, 0, keys[i], first + i, fields[i])
