"""Entries to a score: key, slot, kernel. Callers are readers of the table while they are in here."""

cimport cython
from libc.stdint cimport int32_t, int64_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free

from pyfmrt._batch cimport Batch
from pyfmrt._index cimport Probe, probe_in, search
from pyfmrt._platform cimport load_u64, prefetch
from pyfmrt._table cimport MOST_CHUNKS, Chunk, Store, is_slot, patched_slot
from pyfmrt._types cimport NO_FIELD, RAW_ID, Earlier, Entry, Move, Shape, Term, partner_stride, tail_of

from pyfmrt.errors import CapacityError


@cython.final
@cython.auto_pickle(False)
cdef class Workspace:
    """Memory for one call at a time on one model."""

    def __cinit__(self):
        self.batch = Batch()

    def __dealloc__(self):
        free(self.work.area)


cdef int _no_memory(int64_t size) except -1 with gil:
    raise CapacityError(f"out of memory: this row needs {size:,} bytes to work in")


cdef inline void* _carve(char** at, int64_t size) noexcept nogil:
    cdef char* start = <char*>((<uint64_t>at[0] + 63) & ~<uint64_t>63)
    at[0] = start + size
    return start


cdef int64_t _lay_out(Work* work, char* area, int64_t k) noexcept nogil:
    cdef char* at = area
    cdef Shape widest = Shape(k=k, columns=work.columns, storage=0)
    cdef int64_t row = partner_stride(&widest) * sizeof(float), field_rows = min(work.capacity, work.columns) * row
    work.probes = <Probe*>_carve(&at, work.capacity * sizeof(Probe))
    work.slots = <uint32_t*>_carve(&at, work.capacity * sizeof(uint32_t))
    work.terms = <Term*>_carve(&at, work.capacity * sizeof(Term))
    work.scratch.rows = <const float**>_carve(&at, work.columns * sizeof(float*))
    work.scratch.present = <int32_t*>_carve(&at, work.columns * sizeof(int32_t))
    work.scratch.earlier = <Earlier*>_carve(&at, work.columns * sizeof(Earlier))
    work.scratch.moves = <Move*>_carve(&at, work.capacity * sizeof(Move))
    work.scratch.zeros = <float*>_carve(&at, row)
    work.scratch.totals = <float*>_carve(&at, field_rows)
    work.scratch.partners = <float*>_carve(&at, field_rows)
    work.scratch.peers = <float*>_carve(&at, work.capacity * k * sizeof(float))
    return at - area


cdef int reserve(Work* work, const Shape* shape, int64_t count) except -1 nogil:
    """Makes room for a row of this many entries."""
    if count <= work.capacity and shape.columns <= work.columns:
        return 0
    cdef Work grown
    grown.capacity, grown.columns = max(count + count // 2, work.capacity, 64), max(shape.columns, work.columns)
    cdef int64_t size = _lay_out(&grown, NULL, shape.k) + 64
    grown.area = calloc(size, 1)
    if grown.area == NULL:
        _no_memory(size)
    _lay_out(&grown, <char*>grown.area, shape.k)
    free(work.area)
    work[0] = grown
    return 0


cdef void look_up(const Core* core, const Entry* entries, int count, Work* work) noexcept nogil:
    """Fills work.slots. Every bucket is asked for before any is read, so the cache misses overlap."""
    cdef const Store* store = core.store
    cdef Probe* probes = work.probes
    cdef uint32_t* slots = work.slots
    cdef uint64_t capacity = store.index.capacity, directory = load_u64(&store.index.directory)
    cdef Probe probe
    cdef int64_t i
    for i in range(count):
        probe = probe_in(directory, capacity, entries[i].key)
        prefetch(probe.buckets + probe.at)
        probes[i] = probe
    for i in range(count):
        search(probes[i], capacity, entries[i].key, &slots[i])
    if store.patched:
        for i in range(count):
            slots[i] = patched_slot(store, entries[i].key, slots[i])


cdef inline Sums _sums_of(const Core* core, const Entry* entries, int count, Work* work, bint with_state) noexcept nogil:
    # The loop works on local copies: its stores could otherwise be to any of them.
    cdef const Chunk* chunks = core.store.chunks
    cdef const Chunk* chunk
    cdef const uint32_t* slots = work.slots
    cdef Shape shape = core.shape
    cdef Entry entry
    cdef Term* term = work.terms
    cdef Sums sums = Sums(linear=0, pairs=0, squares=0)
    cdef int bits = core.store.chunk_bits
    cdef uint32_t slot, position, position_mask = (<uint32_t>1 << bits) - 1
    cdef uint16_t column_mask = 0xFFFF if core.field_aware else 0
    cdef int64_t i, stride
    cdef char* weights
    look_up(core, entries, count, work)
    for i in range(count):
        entry, slot = entries[i], slots[i]
        chunk, position = &chunks[min(slot >> bits, <uint32_t>MOST_CHUNKS)], slot & position_mask
        if position >= chunk.capacity:
            continue
        stride = chunk.weight_stride
        weights = chunk.weights + position * stride
        fetch(weights, stride)
        term.weights, term.value, term.column, term.columns = weights, entry.value, entry.field & column_mask, chunk.columns
        if with_state:
            term.state = chunk.state + position * chunk.state_stride
            prefetch(term.state)
            prefetch(term.state + chunk.state_stride - 1)
        if entry.field == NO_FIELD:
            if not core.rules.keep_strays:
                continue
            if core.field_aware:
                sums.linear += <double>entry.value * tail_of(&shape, term)[0]
                continue
        term += 1
    work.term_count = term - work.terms
    if core.rules.normalize_linear or core.rules.pair_norm_power:
        for i in range(count):
            if entries[i].flags & RAW_ID or is_slot(core.store, slots[i]):
                sums.squares += <double>entries[i].value * entries[i].value
    sums.pairs = core.kernels.pair_sum(&core.shape, work.terms, work.term_count, &work.scratch)
    term = work.terms
    for i in range(work.term_count):
        sums.linear += <double>term[i].value * tail_of(&shape, &term[i])[0]
    return sums


cdef Sums sums_of(const Core* core, const Entry* entries, int count, Work* work) noexcept nogil:
    """The three sums that a score is made of. Leaves the slots and the terms in `work`."""
    return _sums_of(core, entries, count, work, False)


cdef Sums sums_for_learning(const Core* core, const Entry* entries, int count, Work* work) noexcept nogil:
    """The same, and the terms point at their state."""
    return _sums_of(core, entries, count, work, True)


cdef int score_rows(
    const Core* core, Batch batch, int64_t start, int64_t stop, bint raw, double* out, Work* work
) except -1 nogil:
    cdef int64_t row, count
    for row in range(start, stop):
        count = batch.starts[row + 1] - batch.starts[row]
        reserve(work, &core.shape, count)
        out[row] = output(core.rules, raw_score(core, sums_of(core, batch.entries + batch.starts[row], count, work)), raw)
    return 0
