"""A table as it stood at one instant, readable while learning goes on.

Nothing is copied up front. While a snapshot is open, a learner moves a feature to a new slot before
it first changes it, and the snapshot, being a reader, keeps the old slot from reuse.
"""

cimport cython
from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t

from pyfmrt.table._index cimport NO_SLOT, Bucket, buckets_of, link_of, place
from pyfmrt.table._table cimport (
    CHUNK_BITS, DIRTY_MARKS, GROUP_BITS, SlotInfo, Store, Table, Totals, chunk_of, copy_state, copy_weights,
    feature_state_in, info_of, is_slot, patched_slot, recycle, state_of, state_stride, weight_stride, weights_of,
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


cdef inline bint _was_in_use(const SlotInfo* info, uint32_t generation) noexcept nogil:
    cdef uint32_t vacated = load_u32(&info.vacated)
    cdef uint32_t born = load_u32(&info.born)
    return 0 < born <= generation and not 0 < vacated <= generation


cdef void _find_owned(const Store* store, int chunks, uint32_t generation, Found* found) noexcept nogil:
    cdef SlotInfo* info
    cdef uint32_t chunk, position
    for chunk in range(<uint32_t>chunks):
        for position in range(store.chunks[chunk].capacity):
            info = &store.chunks[chunk].infos[position]
            if _was_in_use(info, generation):
                _note(found, info.key, info.field, (chunk << CHUNK_BITS) + position)


cdef void _find_changed(
    const Store* store, int chunks, uint32_t generation, uint32_t earlier, uint64_t earlier_rows, Found* found
) noexcept nogil:
    cdef const uint32_t* marks
    cdef uint32_t chunk, group, slot, first, end, capacity
    for chunk in range(<uint32_t>chunks):
        marks, capacity = store.dirty + (chunk << (CHUNK_BITS - GROUP_BITS)) % DIRTY_MARKS, store.chunks[chunk].capacity
        for group in range(((capacity - 1) >> GROUP_BITS) + 1):
            if marks[group] <= earlier:
                continue
            first, end = group << GROUP_BITS, min((group + 1) << GROUP_BITS, capacity)
            for slot in range((chunk << CHUNK_BITS) + first, (chunk << CHUNK_BITS) + end):
                if (
                    feature_state_in(store, state_of(store, slot), store.chunks[chunk].columns).stamp > earlier_rows
                    and _was_in_use(info_of(store, slot), generation)
                ):
                    _note(found, info_of(store, slot).key, info_of(store, slot).field, slot)


cdef void _find_indexed(const Store* store, bint in_patch, Found* found) noexcept nogil:
    cdef Bucket* buckets = buckets_of(link_of(&store.patch if in_patch else &store.index, 0))
    cdef uint32_t slot
    cdef uint64_t i
    for i in range(store.patch.capacity if in_patch else store.index.capacity):
        if load_u32(&buckets[i].mark):
            slot = patched_slot(store, buckets[i].key, NO_SLOT if in_patch else buckets[i].mark - 1)
            if is_slot(store, slot) and (in_patch or slot == buckets[i].mark - 1):
                _note(found, buckets[i].key, buckets[i].field, slot)


@cython.final
@cython.no_gc_clear
@cython.auto_pickle(False)
cdef class TableSnapshot:
    cdef readonly Table table
    cdef Pin _pin
    cdef readonly dict totals
    cdef readonly tuple position  # in the table's history, for a later snapshot's `features` and `erased_since`
    cdef uint32_t _generation
    cdef readonly int64_t count
    cdef int _chunks
    cdef bint _open

    def __cinit__(self, Table table not None):
        cdef Store* store = &table.store
        self.table = table
        self._pin = pin(&store.readers, True)
        lock(True)
        self._generation, self.count, self._chunks = store.generation, store.count, store.chunk_count
        cdef Totals totals = store.totals
        cdef int64_t events = store.event_count
        store.generation += 1
        add_ordered(&store.readers.snapshots, 1)
        unlock()
        self._open = True
        self.totals, self.position = table.totals_with(&totals), (store.serial, self._generation, totals.rows, events)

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

    def features(self, tuple since=None) -> tuple:
        """The keys, fields and slots, in no order: all, or those that changed since an earlier snapshot's position."""
        cdef Store* store = &self.table.store
        cdef uint32_t earlier = 0
        cdef uint64_t earlier_rows = 0
        if since is not None:
            if store.dirty == NULL or since[0] != store.serial:
                raise ValueError("the changes since that position were not tracked")
            earlier, earlier_rows = since[1:3]
        keys, fields, slots = (np.empty(self.count, dtype) for dtype in (np.uint64, np.uint16, np.uint32))
        cdef Found found = Found(
            keys=<uint64_t*>_address(keys), fields=<uint16_t*>_address(fields), slots=<uint32_t*>_address(slots),
            count=0, most=self.count,
        )
        with nogil:
            if store.read_only:
                _find_indexed(store, False, &found)
                if store.patched:
                    _find_indexed(store, True, &found)
            elif earlier:
                _find_changed(store, self._chunks, self._generation, earlier, earlier_rows, &found)
            else:
                _find_owned(store, self._chunks, self._generation, &found)
        return keys[:found.count], fields[:found.count], slots[:found.count]

    def erased_since(self, tuple since):
        """The keys, rising, that the table had at that position and has lost. None if it cannot tell."""
        cdef Store* store = &self.table.store
        ring = self.table._events
        if ring is None or since[0] != store.serial or store.event_count - since[3] >= len(ring):
            return None
        keys, added = ring[np.arange(since[3], self.position[3]) % len(ring)].T
        if store.event_count - since[3] >= len(ring):  # learning has overwritten them meanwhile
            return None
        unique, firsts, counts = np.unique(keys, return_index=True, return_counts=True)
        return unique[(added[firsts] == 0) & (counts % 2 == 1)]  # a key's additions and erasures alternate

    def uses(self, const uint32_t[::1] slots):
        """How many rows each of those slots' features has been learned from."""
        cdef Store* store = &self.table.store
        cdef uint64_t[::1] uses = np.zeros(slots.shape[0], np.uint64)
        cdef int64_t i
        if store.read_only:
            raise ValueError("a read-only table has no state")
        with nogil:
            for i in range(slots.shape[0]):
                if is_slot(store, slots[i]):
                    uses[i] = feature_state_in(store, state_of(store, slots[i]), chunk_of(store, slots[i]).columns).uses
        return np.asarray(uses)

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
