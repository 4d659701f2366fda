"""Entries to a score: key, slot, kernel. Callers are readers of the table while they are in here."""

cimport cython
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free

from pyfmrt._batch cimport Batch
from pyfmrt._index cimport Probe, probe_for, search
from pyfmrt._platform cimport prefetch
from pyfmrt._table cimport Store, chunk_of, is_slot, patched_slot
from pyfmrt._types cimport NO_FIELD, RAW_ID, Entry, Shape, Term, tail_of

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
    cdef int64_t row = work.columns * k * sizeof(float), field_rows = min(work.capacity, work.columns) * row
    work.probes = <Probe*>_carve(&at, work.capacity * sizeof(Probe))
    work.slots = <uint32_t*>_carve(&at, work.capacity * sizeof(uint32_t))
    work.terms = <Term*>_carve(&at, work.capacity * sizeof(Term))
    work.scratch.rows = <const float**>_carve(&at, work.columns * sizeof(float*))
    work.scratch.present = <int32_t*>_carve(&at, work.columns * sizeof(int32_t))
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
    cdef uint64_t capacity = store.index.capacity
    cdef int i
    for i in range(count):
        probes[i] = probe_for(&store.index, entries[i].key)
        prefetch(probes[i].buckets + probes[i].at)
    for i in range(count):
        search(probes[i], capacity, entries[i].key, &work.slots[i])
    if store.patched:
        for i in range(count):
            work.slots[i] = patched_slot(store, entries[i].key, work.slots[i])


cdef Sums sums_of(const Core* core, const Entry* entries, int count, Work* work) noexcept nogil:
    """The three sums that a score is made of. Leaves the slots and the terms in `work`."""
    cdef const Store* store = core.store
    cdef const Entry* entry
    cdef Term* terms = work.terms
    cdef Sums sums = Sums(linear=0, pairs=0, squares=0)
    cdef int i, found = 0
    cdef bint held
    look_up(core, entries, count, work)
    for i in range(count):
        entry = &entries[i]
        held = is_slot(store, work.slots[i])
        if held or entry.flags & RAW_ID:
            sums.squares += <double>entry.value * entry.value
        if not held or entry.field == NO_FIELD and not core.rules.keep_strays:
            continue
        fill_term(core, entry, work.slots[i], &terms[found])
        if entry.field == NO_FIELD and core.field_aware:
            sums.linear += <double>entry.value * tail_of(&core.shape, &terms[found])[0]
        else:
            fetch(terms[found].weights, chunk_of(store, work.slots[i]).weight_stride)
            found += 1
    work.term_count = found
    sums.pairs = core.kernels.pair_sum(&core.shape, terms, found, &work.scratch)
    for i in range(found):
        sums.linear += <double>terms[i].value * tail_of(&core.shape, &terms[i])[0]
    return sums


cdef int score_rows(const Core* core, Batch batch, int64_t start, int64_t stop, bint raw, double* out, Work* work) except -1 nogil:
    cdef int64_t row, count
    for row in range(start, stop):
        count = batch.starts[row + 1] - batch.starts[row]
        reserve(work, &core.shape, count)
        out[row] = output(core.rules, raw_score(core, sums_of(core, batch.entries + batch.starts[row], count, work)), raw)
    return 0
