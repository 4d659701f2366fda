"""Entries to a score: key, slot, kernel. Callers are readers of the table while they are in here."""

cimport cython
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset

from pyfmrt.kernels._types cimport (
    BLOCK, FIELD_BLOCKS, NO_FIELD, RAW_ID, Entry, Network, NetworkBuffers, PrefetchQueue, PresentField, Shape, Term,
    Update, WeightBlock, partner_stride, prefetch_next, tail_of, vector_bytes, with_linear_terms,
)
from pyfmrt.rows._batch cimport Batch, no_memory
from pyfmrt.table._index cimport NO_SLOT, Bucket, Index, Probe, mix64, probe_in, search, start_of
from pyfmrt.table._table cimport MAX_CHUNKS, Chunk, Store, is_slot, patched_slot
from pyfmrt.util._platform cimport likely, load_u32, load_u64, prefetch


cdef enum:
    TINY_ROW = 64  # bytes
    NARROW_ROW = 192  # a row of such features is fetched in one go

# Each case of these two gets a look-up loop of its own.
cdef enum:  # the table
    ANY
    ONE_CHUNK
    SEARCHED  # it has a patch or buckets, and the slots have been found already

cdef enum:  # how the weights are prefetched
    TINY
    NARROW
    WIDE
    BY_KERNELS


@cython.final
@cython.auto_pickle(False)
cdef class Workspace:
    """Memory for one call at a time on one model."""

    def __cinit__(self):
        self.batch = Batch()

    def __dealloc__(self):
        free(self.work.area)
        free(self.work.auction_area)


cdef inline void* _carve(char** at, int64_t size) noexcept nogil:
    cdef char* start = <char*>((<uint64_t>at[0] + 63) & ~<uint64_t>63)
    at[0] = start + size
    return start


cdef void _lay_out_network(NetworkBuffers* buffers, char** at, const Shape* shape, int64_t terms) noexcept nogil:
    cdef int64_t present = min(terms, shape.inputs + 1), layers = shape.units * sizeof(float)
    buffers.places = <int32_t*>_carve(at, (shape.inputs + 1) * sizeof(int32_t))
    buffers.place_of = <int32_t*>_carve(at, terms * sizeof(int32_t))
    buffers.blocks = <WeightBlock*>_carve(at, (present + FIELD_BLOCKS) * sizeof(WeightBlock))
    buffers.sums = <float*>_carve(at, present * shape.k * sizeof(float))
    buffers.field_grads = <float*>_carve(at, present * shape.k * sizeof(float))
    buffers.projection = <float*>_carve(at, layers)
    buffers.activations = <float*>_carve(at, layers)
    buffers.gates = <float*>_carve(at, layers)
    buffers.grads = <float*>_carve(at, layers)
    buffers.scaled_grads = <float*>_carve(at, layers)


cdef int64_t _lay_out(RowBuffers* work, char* area) noexcept nogil:
    cdef char* at = area
    cdef int64_t k = work.shape.k, columns = work.shape.columns
    cdef int64_t row = partner_stride(&work.shape) * sizeof(float), field_rows = min(work.capacity, columns) * row
    work.probes = <FirstBucket*>_carve(&at, work.capacity * sizeof(FirstBucket))
    work.slots = <uint32_t*>_carve(&at, work.capacity * sizeof(uint32_t))
    work.terms = <Term*>_carve(&at, work.capacity * sizeof(Term))
    work.units = <float*>_carve(&at, work.capacity * sizeof(float))
    work.next_row.slots = <uint32_t*>_carve(&at, work.capacity * sizeof(uint32_t))
    work.next_row.terms = <Term*>_carve(&at, work.capacity * sizeof(Term))
    work.scratch.upcoming.count = 0
    work.scratch.rows = <const float**>_carve(&at, (columns + BLOCK) * sizeof(float*))
    work.scratch.present = <int32_t*>_carve(&at, columns * sizeof(int32_t))
    work.scratch.earlier = <PresentField*>_carve(&at, columns * sizeof(PresentField))
    work.scratch.updates = <Update*>_carve(&at, work.capacity * sizeof(Update))
    work.scratch.zeros = <float*>_carve(&at, max(row, 64))
    work.scratch.totals = <float*>_carve(&at, field_rows)
    work.scratch.partners = <float*>_carve(&at, max(field_rows, 64 * (columns + BLOCK)))  # or int16's ByField
    work.scratch.peers = <float*>_carve(&at, work.capacity * k * sizeof(float))
    if work.shape.units:
        _lay_out_network(&work.scratch.network, &at, &work.shape, work.capacity)
    return at - area


cdef int64_t make_room(RowBuffers* work, const Shape* shape, int64_t count) noexcept nogil:
    """Makes room for a row of this many entries. Returns 0, or the bytes that it was refused."""
    cdef const Shape* had = &work.shape
    cdef bint fits = shape.columns <= had.columns and shape.inputs <= had.inputs and shape.units <= had.units
    if fits and count <= work.capacity:
        return 0
    cdef RowBuffers grown
    grown.auction_area, grown.auction_bytes = work.auction_area, work.auction_bytes
    grown.capacity = max(count + count // 2, work.capacity, 64)
    grown.shape = Shape(
        k=shape.k, columns=max(shape.columns, had.columns), storage=0, inputs=max(shape.inputs, had.inputs),
        units=max(shape.units, had.units),
    )
    cdef int64_t size = _lay_out(&grown, NULL) + 64
    grown.area = calloc(size, 1)
    if grown.area == NULL:
        return size
    _lay_out(&grown, <char*>grown.area)
    free(work.area)
    work[0] = grown
    return 0


cdef int reserve(RowBuffers* work, const Shape* shape, int64_t count) except -1 nogil:
    cdef int64_t refused = make_room(work, shape, count)
    return no_memory("this row", refused) if refused else 0


cdef inline void _probe(
    const Index* index, uint64_t buckets, bint flat, const Entry* entries, int count, FirstBucket* probes
) noexcept nogil:
    cdef uint64_t capacity = index.capacity, directory = load_u64(&index.directory), key
    cdef Probe probe = probe_in(directory, capacity, 0)
    cdef int64_t i
    for i in range(count):
        key = bucket_key(entries[i].key, buckets)
        if flat:  # a file's index has one segment
            probe.at = start_of(mix64(key), 0, capacity)
        else:
            probe = probe_in(directory, capacity, key)
        prefetch(probe.buckets + probe.at)
        prefetch(probe.buckets + probe.at + 2)  # a search may run on into the next line
        probes[i] = FirstBucket(bucket=probe.buckets + probe.at, at=probe.at)


cdef void start_look_up(const ModelView* view, const Entry* entries, int count, FirstBucket* probes) noexcept nogil:
    """Every bucket is asked for before any is read, so the cache misses overlap."""
    cdef const Store* store = view.store
    if store.patched:
        _probe(&store.patch, view.rules.buckets, True, entries, count, probes)
    if view.rules.buckets:  # spelled out so that each case gets a loop of its own
        _probe(&store.index, view.rules.buckets, False, entries, count, probes)
    elif store.read_only:
        _probe(&store.index, 0, True, entries, count, probes)
    else:
        _probe(&store.index, 0, False, entries, count, probes)


cdef inline uint32_t _slot_at(const FirstBucket* first, const Index* index, bint erases, uint64_t key) noexcept nogil:
    """Most keys are in the first bucket, so that case has no loop."""
    cdef uint32_t slot = load_u32(&first.bucket.mark) - 1
    if not likely(first.bucket.key == key and (not erases or slot < NO_SLOT - 1)):
        search(Probe(buckets=<Bucket*>first.bucket - first.at, at=first.at), index.capacity, key, &slot)
    return slot


cdef void _end_search(
    const ModelView* view, const Entry* entries, int count, const FirstBucket* probes, uint32_t* slots
) noexcept nogil:
    cdef const Store* store = view.store
    cdef uint64_t buckets = view.rules.buckets
    cdef int64_t i
    for i in range(count):
        slots[i] = _slot_at(probes + i, &store.index, True, bucket_key(entries[i].key, buckets))
    if store.patched:
        for i in range(count):
            slots[i] = patched_slot(store, bucket_key(entries[i].key, buckets), slots[i])


cdef void look_up(const ModelView* view, const Entry* entries, int count, RowBuffers* work) noexcept nogil:
    """Fills work.slots."""
    start_look_up(view, entries, count, work.probes)
    _end_search(view, entries, count, work.probes, work.slots)


cdef inline void _join(
    const ModelView* view, const Entry* entries, int count, RowBuffers* work, int table, int fetching, bint learning
) noexcept nogil:
    """Entries to terms. The loop works on local copies: its stores could otherwise be to any of them."""
    cdef NextRow* row = &work.next_row
    cdef const Chunk* chunks = view.store.chunks
    cdef Chunk only = chunks[0]
    cdef const Chunk* chunk = &only
    cdef const FirstBucket* probes = work.probes
    cdef uint32_t* slots = row.slots
    cdef Term* term = row.terms
    cdef int bits = view.store.chunk_bits
    cdef uint32_t position, position_mask = (<uint32_t>1 << bits) - 1
    cdef uint64_t word, word_mask = <uint64_t>column_mask(view) << 32 | 0xFFFFFFFFULL
    cdef int64_t i
    cdef char* weights
    cdef char* state
    for i in range(count):
        if table != SEARCHED:
            slots[i] = _slot_at(probes + i, &view.store.index, table == ANY, entries[i].key)
        position = slots[i]
        if table != ONE_CHUNK:
            chunk, position = &chunks[min(position >> bits, <uint32_t>MAX_CHUNKS)], position & position_mask
        if not likely(position < chunk.capacity):
            continue
        term.weights = weights = chunk.weights + position * chunk.weight_stride
        if fetching == WIDE:
            fetch(weights, chunk.weight_stride)
        else:
            prefetch(weights)  # side by side, the walks of the page table overlap
        if fetching == NARROW:
            prefetch(weights + 64)
            prefetch(weights + chunk.weight_stride - 65)
        if fetching == NARROW or fetching == TINY:
            prefetch(weights + chunk.weight_stride - 1)
        if learning:
            term.state = state = chunk.state + position * chunk.state_stride
            prefetch(state)
            prefetch(state + chunk.state_stride - 1)
        memcpy(&word, &entries[i].value, 8)  # value, field and flags become value, column and columns
        word = word & word_mask | <uint64_t>chunk.columns << 48
        memcpy(&term.value, &word, 8)
        if not likely(entries[i].field != NO_FIELD):
            if not view.rules.keep_strays:
                continue
            if view.field_aware:
                row.sums.linear += <double>term.value * tail_of(&view.shape, term)[0]
                continue
        term += 1
    row.term_count = term - row.terms


cdef inline void _join_in(
    const ModelView* view, const Entry* entries, int count, RowBuffers* work, bint learning, int fetching
) noexcept nogil:
    if view.store.patched or view.rules.buckets:
        _end_search(view, entries, count, work.probes, work.next_row.slots)
        _join(view, entries, count, work, SEARCHED, fetching, learning)
    elif learning:
        _join(view, entries, count, work, ANY, fetching, True)
    elif view.store.read_only and view.store.chunk_count == 1:
        _join(view, entries, count, work, ONE_CHUNK, fetching, False)
    else:
        _join(view, entries, count, work, ANY, fetching, False)


cdef void end_look_up(
    const ModelView* view, const Entry* entries, int count, RowBuffers* work, bint learning, bint early
) noexcept nogil:
    """The rest of `look_up_next`, after `start_look_up` into work.probes. This thread has added no key in between."""
    cdef NextRow* row = &work.next_row
    cdef int64_t i, row_bytes = vector_bytes(view.shape.columns * view.shape.k, view.shape.storage) + 8
    row.sums = Sums(linear=0, pairs=0, squares=0, network=0)
    if row_bytes <= TINY_ROW:
        _join_in(view, entries, count, work, learning, TINY)
    elif row_bytes <= NARROW_ROW:
        _join_in(view, entries, count, work, learning, NARROW)
    elif early:
        _join_in(view, entries, count, work, learning, BY_KERNELS)
        work.scratch.upcoming = PrefetchQueue(terms=row.terms, count=row.term_count, row_bytes=row_bytes)
    else:
        _join_in(view, entries, count, work, learning, WIDE)
    if view.rules.normalize_linear or view.rules.pair_norm_power:
        for i in range(count):
            if entries[i].flags & RAW_ID or is_slot(view.store, row.slots[i]):
                row.sums.squares += <double>entries[i].value * entries[i].value


cdef void look_up_next(
    const ModelView* view, const Entry* entries, int count, RowBuffers* work, bint learning, bint early
) noexcept nogil:
    """Looks a row up, into work.next_row. If `early`, the kernels prefetch wide weights as they work on another."""
    start_look_up(view, entries, count, work.probes)
    end_look_up(view, entries, count, work, learning, early)


cdef Sums advance_row(RowBuffers* work) noexcept nogil:
    """The gathered row's slots and terms become those of `work`. Returns its sums, so far without the terms."""
    prefetch_next(&work.scratch.upcoming, work.scratch.upcoming.count)
    work.slots, work.next_row.slots = work.next_row.slots, work.slots
    work.terms, work.next_row.terms = work.next_row.terms, work.terms
    work.term_count = work.next_row.term_count
    return work.next_row.sums


cdef double run_network(const ModelView* view, RowBuffers* work, double squares) noexcept nogil:
    """The network's output for work.terms. Leaves what a step needs in work.scratch.network."""
    cdef const Network* network = view.store.network
    cdef NetworkBuffers* buffers = &work.scratch.network
    memset(buffers.projection, 0, network.layers[0].width * sizeof(float))
    view.kernels.project(&view.shape, network, work.terms, work.term_count, buffers)
    return view.kernels.run_layers(network, linear_scale(view, squares), buffers)


cdef Sums with_terms(const ModelView* view, RowBuffers* work, Sums sums) noexcept nogil:
    cdef const Network* network = view.store.network
    if view.shape.units:
        sums.network = run_network(view, work, sums.squares)
    if view.shape.units and network.pooled:
        memset(work.scratch.totals, 0, view.shape.k * sizeof(float))
        sums.pairs = view.kernels.pair_fields(view.shape.k, network, &work.scratch.network, work.scratch.totals)
        sums.linear = with_linear_terms(&view.shape, work.terms, work.term_count, sums.linear)
    else:
        sums.pairs = view.kernels.pair_sum(&view.shape, work.terms, work.term_count, &work.scratch, &sums.linear)
    return sums


cdef Sums sums_of(const ModelView* view, const Entry* entries, int count, RowBuffers* work) noexcept nogil:
    """The sums that a score is made of. Leaves the slots and the terms in `work`."""
    look_up_next(view, entries, count, work, False, False)
    return with_terms(view, work, advance_row(work))


cdef int score_rows(
    const ModelView* view, Batch batch, int64_t start, int64_t stop, bint raw, double* out, RowBuffers* work
) except -1 nogil:
    cdef const Entry* entries = batch.entries
    cdef const int64_t* starts = batch.starts
    cdef int64_t row
    cdef Sums sums = Sums(linear=0, pairs=0, squares=0, network=0)
    reserve(work, &view.shape, batch.longest)
    for row in range(start - 2, stop):  # each step has its memory asked for a turn earlier
        if row >= start:
            sums = advance_row(work)
        if start <= row + 1 < stop:
            end_look_up(view, entries + starts[row + 1], starts[row + 2] - starts[row + 1], work, False, row >= start)
        if row + 2 < stop:
            start_look_up(view, entries + starts[row + 2], starts[row + 3] - starts[row + 2], work.probes)
        if row + 4 < stop:
            fetch(<const char*>(entries + starts[row + 4]), (starts[row + 5] - starts[row + 4]) * sizeof(Entry))
        if row >= start:
            out[row] = output(view.rules, raw_score(view, with_terms(view, work, sums)), raw)
    return 0
