"""The memory that features live in.

A feature has a slot: a row of weights, and apart from it a row of optimiser state, so that scoring
reads half the bytes. Slots lie in chunks that never move or get unmapped while the table lives, so
a stale pointer is harmless. A vacated slot is reused only after the readers that could see it left.
"""

cimport cython
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset

from pyfmrt.kernels._types cimport FLOAT32, NO_FIELD, FeatureState, Rule, tail_bytes, vector_bytes
from pyfmrt.table._index cimport (
    NO_SLOT, close_index, find, insert, open_index, reassign, recycle_segments, set_huge_pages,
)
from pyfmrt.table._network cimport NetworkMemory
from pyfmrt.util._platform cimport add_ordered, discard_pages, map_pages, store_u32, unmap_pages, use_huge_pages
from pyfmrt.util._sync cimport Pin, advance, lock, pin, unlock, unpin

import numpy as np

from pyfmrt import limits
from pyfmrt.errors import CapacityError


cdef enum:
    MIN_CHUNK_BYTES = 1 << 16
    MAX_CHUNK_BYTES = 1 << 26
    MAX_SKIPS = 64
    MIN_EVENTS = 1 << 19

cdef int64_t _tables_made = 0

include "weight_rows.pxi"


cpdef int64_t state_stride(int64_t floats, int state_per_weight) noexcept nogil:
    return _padded(4 * floats * state_per_weight + sizeof(FeatureState))


cdef void copy_state(const Store* store, const char* source, int had, char* target, int columns) noexcept nogil:
    """The same for a state row. A NULL source gives the state of a new feature."""
    cdef FeatureState* feature = feature_state_in(store, target, columns)
    cdef float* numbers
    cdef float fresh = not store.rule.has_moments
    cdef int plane, i, kept = 0 if source == NULL else min(had, columns) * store.k
    for plane in range(store.rule.state_per_weight):
        numbers = <float*>target + plane * columns * store.k
        if kept:
            memcpy(numbers, <const float*>source + plane * had * store.k, kept * sizeof(float))
        for i in range(kept, columns * store.k):
            numbers[i] = fresh
    if source == NULL:
        memset(feature, 0, sizeof(FeatureState))
        feature.factor_sum = feature.linear_sum = fresh
    else:
        memcpy(feature, feature_state_in(store, source, had), sizeof(FeatureState))


cdef void _push(Store* store, SlotList* slots, uint32_t slot) noexcept nogil:
    info_of(store, slot).next = slots.first
    if slots.first == NO_SLOT:
        slots.last = slot
    slots.first = slot


cdef void recycle(Store* store) noexcept nogil:
    """With the lock held: frees the slots and segments that no reader can still see."""
    if not advance(&store.readers):
        return
    recycle_segments(&store.index)
    if store.waiting.first != NO_SLOT:
        info_of(store, store.waiting.last).next = store.free.first
        store.free.first = store.waiting.first
    store.waiting = store.retired
    store.retired.first = NO_SLOT


cdef Status _add_chunk(Store* store, int columns) noexcept nogil:
    cdef Chunk chunk
    cdef Chunk* previous
    chunk.columns = columns
    chunk.weight_stride = weight_stride(columns * store.k, store.storage)
    chunk.state_stride = state_stride(columns * store.k, store.rule.state_per_weight)
    cdef int64_t slot_bytes = chunk.weight_stride + chunk.state_stride + sizeof(SlotInfo)
    # The first chunk of a width is small: one more field may follow, and leave the rest of it unused.
    cdef bint wider = store.chunk_count and <int>store.chunks[store.chunk_count - 1].columns < columns
    cdef int64_t wanted = min(max(0 if wider else store.row_bytes, <int64_t>MIN_CHUNK_BYTES), <int64_t>MAX_CHUNK_BYTES)
    # A multiple of 16 rows keeps the three arrays aligned. The last position is left out so that no
    # slot, plus one, is NO_SLOT.
    chunk.capacity = max(16, min(wanted // slot_bytes, (1 << CHUNK_BITS) - 1) // 16 * 16)
    chunk.size = chunk.capacity * slot_bytes
    chunk.weights = NULL if store.chunk_count == MAX_CHUNKS else <char*>map_pages(chunk.size)
    if chunk.weights == NULL:
        store.refused_bytes = chunk.size
        return NO_MEMORY
    use_huge_pages(chunk.weights, chunk.size, store.index.huge_pages)
    chunk.state = chunk.weights + chunk.capacity * chunk.weight_stride
    chunk.infos = <SlotInfo*>(chunk.state + chunk.capacity * chunk.state_stride)
    if store.chunk_count:
        previous = &store.chunks[store.chunk_count - 1]
        use_huge_pages(previous.weights, previous.size, True)
        _abandon(store, store.chunk_count - 1, previous.capacity - store.newest_used)
    store.chunks[store.chunk_count] = chunk
    store.chunk_count += 1
    store.newest_used = 0
    return DONE


cdef void _abandon(Store* store, int chunk, uint32_t slots) noexcept nogil:
    store.abandoned[chunk] += slots
    if slots and store.abandoned[chunk] == store.chunks[chunk].capacity:
        discard_pages(store.chunks[chunk].weights, store.chunks[chunk].size)


cdef Status _take_slot(Store* store, int columns, uint32_t* slot) noexcept nogil:
    cdef Chunk* newest = &store.chunks[max(store.chunk_count - 1, 0)]
    cdef int skips = 0
    if store.retired.first != NO_SLOT or store.waiting.first != NO_SLOT or store.index.retired or store.index.waiting:
        recycle(store)
    while store.free.first != NO_SLOT and skips < MAX_SKIPS:
        slot[0] = store.free.first
        store.free.first = info_of(store, slot[0]).next
        if <int>chunk_of(store, slot[0]).columns >= columns:
            return DONE
        _abandon(store, slot[0] >> CHUNK_BITS, 1)
        skips += 1
    if store.newest_used == newest.capacity or <int>newest.columns < columns:
        if _add_chunk(store, max(columns, <int>newest.columns)) != DONE:
            return NO_MEMORY
    slot[0] = (<uint32_t>(store.chunk_count - 1) << CHUNK_BITS) + store.newest_used
    store.newest_used += 1
    return DONE


cdef Status take_slot(Store* store, int columns, bint holds_gil, uint32_t* slot) noexcept nogil:
    """A slot at least this wide, for the caller to fill and then publish."""
    cdef Chunk* newest
    lock(holds_gil)
    # Batches fault in huge pages. Single rows must not stall, so theirs are merged by the system later.
    if store.index.huge_pages == holds_gil:
        newest = &store.chunks[max(store.chunk_count - 1, 0)]
        use_huge_pages(newest.weights, newest.size, not holds_gil)
        set_huge_pages(&store.index, not holds_gil)
    cdef Status status = _take_slot(store, columns, slot)
    unlock()
    return status


cdef inline int64_t _slot_bytes(const Store* store, uint32_t slot) noexcept nogil:
    return chunk_of(store, slot).weight_stride + chunk_of(store, slot).state_stride + sizeof(SlotInfo)


cdef void _vacate(Store* store, uint32_t slot) noexcept nogil:
    store_u32(&info_of(store, slot).vacated, store.generation)
    _push(store, &store.retired, slot)
    store.row_bytes -= _slot_bytes(store, slot)


cdef inline void _log_event(Store* store, uint64_t key, bint added) noexcept nogil:
    if store.events != NULL:
        store.events[store.event_count % store.event_capacity] = KeyEvent(key, added)
        store.event_count += 1


cdef Status _publish(Store* store, uint64_t key, uint16_t field, uint32_t slot, uint32_t replaced) noexcept nogil:
    if find(&store.index, key) != replaced:
        return LOST_RACE
    if store.removed[field]:
        return NOT_ADMITTED
    if replaced != NO_SLOT:
        reassign(&store.index, key, slot)
        _vacate(store, replaced)
    elif store.count >= store.max_ids:
        return TOO_MANY_IDS
    elif insert(&store.index, key, slot):
        store.count += 1
        _log_event(store, key, True)
    else:
        store.refused_bytes = 0
        return NO_MEMORY
    cdef SlotInfo* info = info_of(store, slot)
    info.key, info.field = key, field
    store_u32(&info.born, store.generation)  # before `vacated`: a snapshot reads them the other way round
    store_u32(&info.vacated, 0)
    store.row_bytes += _slot_bytes(store, slot)
    mark_dirty(store, &slot, 1)
    return DONE


cdef Status publish(
    Store* store, uint64_t key, uint16_t field, uint32_t slot, uint32_t replaced, bint holds_gil
) noexcept nogil:
    """Makes a filled slot the key's, in place of `replaced` or NO_SLOT. On failure the slot is given back."""
    lock(holds_gil)
    cdef Status status = _publish(store, key, field, slot, replaced)
    if status != DONE:
        _push(store, &store.free, slot)
    unlock()
    return status


cdef bint erase(Store* store, uint64_t key, bint holds_gil) noexcept nogil:
    lock(holds_gil)
    cdef uint32_t slot = find(&store.index, key)
    if slot != NO_SLOT:
        reassign(&store.index, key, NO_SLOT)
        _vacate(store, slot)
        store.count -= 1
        _log_event(store, key, False)
        note_change(store)
    unlock()
    return slot != NO_SLOT


cdef dict _scalars_of(const Totals* totals):
    return {
        "bias": totals.bias, "bias_sum": totals.bias_sum, "pair_scale": totals.pair_scale, "rows": totals.rows,
        "evictions": totals.evictions,
    }


@cython.final
@cython.auto_pickle(False)
cdef class Table:
    """Owns one Store. `k` is already padded. A table that learns has the update `rule` of its optimiser."""

    def __cinit__(self, int k, int storage=FLOAT32, rule=None):
        self.store.k, self.store.storage = k, storage
        if rule is not None:
            self.store.rule = Rule(rule.number, len(rule.per_weight), rule.has_moments)
        self.store.chunk_bits, self.store.generation, self.store.max_ids = CHUNK_BITS, 1, limits.MAX_IDS
        self.store.retired.first = self.store.waiting.first = self.store.free.first = NO_SLOT
        self.store.totals.bias_sum, self.store.serial = 1, add_ordered(&_tables_made, 1)
        self.pending_fields = ()
        cdef Running* running = &self.store.totals.running
        running.information = running.dispersion = running.variance = running.labels.reference = 1
        self.store.chunks = <Chunk*>calloc(MAX_CHUNKS + 1, sizeof(Chunk))  # the last stays empty, for bad slots
        self.store.abandoned = <uint32_t*>calloc(MAX_CHUNKS, sizeof(uint32_t))
        self.store.removed = <uint8_t*>calloc(NO_FIELD + 1, 1)
        if not (self.store.chunks and self.store.abandoned and self.store.removed and open_index(&self.store.index)):
            raise CapacityError("out of memory for a new model")

    def __dealloc__(self):
        cdef int i
        if not self.store.read_only:
            for i in range(self.store.chunk_count):
                unmap_pages(self.store.chunks[i].weights, self.store.chunks[i].size)
        close_index(&self.store.index)
        close_index(&self.store.patch)
        release_patch(self.store.patch_memory)
        free(self.store.chunks)
        free(self.store.abandoned)
        free(self.store.removed)

    def limit(self, max_features, uint32_t min_count, int64_t sighting_count) -> None:
        """For a new table. `max_features` may be None."""
        cdef uint32_t[::1] sightings
        if max_features is not None:
            self.store.capped, self.store.max_ids = True, max_features
        if min_count > 1:
            sightings = np.zeros(sighting_count, np.uint32)
            self.sightings = np.asarray(sightings)
            self.store.min_count = min_count
            self.store.sightings, self.store.sighting_count = &sightings[0], sighting_count

    def track_changes(self) -> None:
        """Lets a later snapshot list what changed since one that is taken after this. See `TableSnapshot.position`."""
        cdef Store* store = &self.store
        cdef uint32_t[::1] dirty
        cdef uint64_t[::1] events
        if self._dirty is None:
            dirty = np.zeros(DIRTY_MARKS, np.uint32)
            self._dirty, store.dirty = dirty, &dirty[0]
        if store.event_capacity <= store.count // 4:
            events = np.zeros(2 * max(MIN_EVENTS, store.count // 2), np.uint64)
            lock(True)
            store.events, store.event_capacity = <KeyEvent*>&events[0], events.shape[0] // 2
            store.event_count += 2 * store.event_capacity  # so that no earlier position is within the new ring
            unlock()
            self._events = np.asarray(events).reshape(-1, 2)

    def holds(self, const uint64_t[::1] keys):
        """Whether each key has a feature."""
        cdef Store* store = &self.store
        cdef unsigned char[::1] held = np.zeros(keys.shape[0], np.uint8)
        cdef int64_t i
        cdef Pin pinned = pin(&store.readers, True)
        with nogil:
            for i in range(keys.shape[0]):
                held[i] = is_slot(store, patched_slot(store, keys[i], find(&store.index, keys[i])))
        unpin(&store.readers, pinned)
        return np.asarray(held).view(bool)

    @property
    def patched_ids(self) -> int:
        return self.store.patched_ids

    cdef int raise_for(self, Status status) except -1:
        if status == TOO_MANY_IDS:
            raise CapacityError(f"the model holds {self.store.count:,} ids, which is the most that it can")
        if status == NO_MEMORY and self.store.refused_bytes:
            raise CapacityError(
                f"out of memory: the model holds {self.store.count:,} ids in {self.bytes:,} bytes, "
                f"and needs {self.store.refused_bytes:,} bytes more"
            )
        if status == NO_MEMORY:
            raise CapacityError(f"the index cannot grow past {self.store.count:,} ids: no memory, or colliding ids")
        return 0

    def adopt(
        self,
        const uint64_t[::1] keys,
        const uint16_t[::1] fields,
        int columns,
        const unsigned char[:, ::1] weights,
        const unsigned char[:, ::1] state,
    ) -> bool:
        """Adds rows laid out as in a file, with fresh state if that is None. False if a key is taken."""
        cdef Store* store = &self.store
        cdef Status status = DONE
        cdef bint has_state = state is not None
        cdef uint32_t slot
        cdef int64_t i, count = keys.shape[0]
        cdef int width
        cdef Pin pinned
        if (
            store.read_only or fields.shape[0] != count or weights.shape[0] != count
            or weights.shape[1] != weight_stride(columns * store.k, store.storage)
            or has_state and state.shape[0] != count
            or has_state and state.shape[1] != state_stride(columns * store.k, store.rule.state_per_weight)
        ):
            raise ValueError("these rows do not fit this table")
        with nogil:
            for i in range(count):
                pinned = pin(&store.readers, False)
                status = take_slot(store, columns, False, &slot)
                if status == DONE:
                    width = chunk_of(store, slot).columns
                    copy_weights(store, <const char*>&weights[i, 0], columns, weights_of(store, slot), width)
                    copy_state(
                        store, <const char*>&state[i, 0] if has_state else NULL, columns, state_of(store, slot), width
                    )
                    status = publish(store, keys[i], fields[i], slot, NO_SLOT, False)
                unpin(&store.readers, pinned)
                if status != DONE:
                    break
        note_change(store)
        self.raise_for(status)
        return status == DONE

    def erase_field(self, uint16_t field) -> None:
        """Erases the field's features, and keeps a batch that is under way from adding more."""
        cdef Store* store = &self.store
        cdef SlotInfo* info
        cdef int chunk, chunks
        cdef int64_t position
        with nogil:
            lock(False)
            store.removed[field] = True
            chunks = store.chunk_count
            unlock()
            for chunk in range(chunks):
                for position in range(store.chunks[chunk].capacity):
                    info = &store.chunks[chunk].infos[position]
                    if info.born and not info.vacated and info.field == field:
                        erase(store, info.key, False)

    @property
    def count(self) -> int:
        return self.store.count

    @property
    def bytes(self) -> int:
        index = 0 if self.store.read_only else self.store.index.mapped_bytes
        return self.store.row_bytes + index + (0 if self._network is None else self._network.bytes)

    @property
    def rows(self) -> int:
        return self.store.totals.rows

    @property
    def read_only(self) -> bool:
        return self.store.read_only

    @property
    def storage(self) -> int:
        return self.store.storage

    @property
    def scalars(self) -> dict:
        """The totals that are single numbers, without the cost of copying a network."""
        return _scalars_of(&self.store.totals)

    @property
    def running(self) -> dict:
        return self.store.totals.running

    @property
    def network(self):
        """A copy of its weights, without optimiser state; or None."""
        return None if self._network is None else self._network.read(False)

    cdef dict totals_with(self, Totals* own):
        totals = _scalars_of(own)
        totals["running"] = own.running
        if own.penalties.in_use:
            totals["penalties"] = own.penalties
        if self.store.rule.has_moments:
            totals["bias_moments"] = own.bias_moments
        if self._network is not None:
            totals["network"] = self._network.read(True)
        if self.pending_fields:
            totals["pending_fields"] = self.pending_fields
        if self.ledger is not None:
            totals["ledger"] = self.ledger
        return totals

    @property
    def totals(self) -> dict:
        """All that was learned and belongs to no feature. Setting some of them leaves the others."""
        return self.totals_with(&self.store.totals)

    @totals.setter
    def totals(self, totals: dict) -> None:
        cdef Totals* own = &self.store.totals
        if weights := totals.get("network"):
            memory = self._network or NetworkMemory(weights.plan, weights.fields if self.store.read_only else None)
            memory.write(weights)
            self._network = memory
            self.store.network = &self._network.network
        totals = {**self.scalars, **totals}
        self.pending_fields = tuple(totals.get("pending_fields", self.pending_fields))
        self.ledger = totals.get("ledger", self.ledger)
        own.bias_moments[0], own.bias_moments[1] = totals.get("bias_moments", own.bias_moments)
        own.bias, own.bias_sum, own.pair_scale = totals["bias"], totals["bias_sum"], totals["pair_scale"]
        own.rows, own.evictions = totals["rows"], totals["evictions"]
        if "running" in totals:
            own.running = totals["running"]
        if penalties := totals.get("penalties"):
            factors = [*penalties["factors"], *[0] * MAX_FACTORS][:MAX_FACTORS]
            own.penalties = {"in_use": True, **penalties, "factors": factors}
