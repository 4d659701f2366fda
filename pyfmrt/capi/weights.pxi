# Gives a scorer its table: a snapshot's arrays where they lie, and on top a patch of the rows that deltas changed.
#
# A patch that scorers can see never changes. A refresh copies it once, and applies all its deltas to the copy.

cdef enum:
    MAX_CHUNK_ROWS = 1 << 22
    ROW_PADDING = 60

cdef struct Patch:
    Bucket* buckets  # three for each row, since every token is looked for here and most are not found
    char* weights
    int64_t capacity
    int64_t rows
    int64_t stride
    int64_t size  # of the one mapping, which starts at `buckets`
    int columns

cdef struct Changes:  # one model's part of a delta
    int64_t changed
    int64_t erased
    Rows keys
    Rows weights
    Rows erased_keys


cdef inline int64_t _vector_bytes(const Scorer* scorer, int columns) noexcept nogil:
    return vector_bytes(columns * scorer.store.k, scorer.store.storage)


cdef inline Bucket* search_flat(const Bucket* buckets, int64_t capacity, uint64_t key, uint32_t* row) noexcept nogil:
    return search(Probe(buckets=<Bucket*>buckets, at=start_of(mix64(key), 0, capacity)), capacity, key, row)


cdef bint _is_sound(const Scorer* scorer, const char* row) noexcept nogil:
    """Whether its numbers are finite, and its vectors' padding is zero."""
    cdef int storage = scorer.store.storage
    cdef int64_t i, column, size = _vector_bytes(scorer, scorer.view.shape.columns), width = _vector_bytes(scorer, 1)
    cdef int64_t number_bytes = vector_bytes(1, storage), first_float = 0 if storage == FLOAT32 else size
    cdef uint32_t flaws = 0
    for i in range(size // 2 if storage == FLOAT16 else 0):
        flaws |= (((<const uint16_t*>row)[i] & 0x7C00) + 0x0400) & 0x8000
    for column in range(scorer.view.shape.columns if scorer.k < scorer.store.k else 0):
        for i in range(scorer.k * number_bytes, width):  # a float may be minus zero
            flaws |= row[column * width + i] & (0x7F if (i + 1) % number_bytes == 0 and storage <= FLOAT16 else 0xFF)
    return not flaws and are_finite(<const float*>(row + first_float), (size + tail_bytes(storage) - first_float) // 4)


cdef Rows _weight_rows(
    const Scorer* scorer, const File* file, const char* prefix, int64_t count, Fault* fault
) noexcept nogil:
    cdef int64_t _, size = _vector_bytes(scorer, scorer.view.shape.columns) + tail_bytes(scorer.store.storage)
    cdef Rows rows = rows_of(file, prefix, "weights", count, size, ROW_PADDING, fault), checked = rows
    for _ in range(0 if fault.code else count):
        if not _is_sound(scorer, next_row(&checked)):
            fail(fault, PYFMRT_BAD_FILE, "it holds weights that no model can have")
            break
    return rows


cdef int _check_index(const Bucket* buckets, int64_t capacity, int64_t features, Fault* fault) noexcept nogil:
    cdef uint8_t* seen = <uint8_t*>zeroed(features, 1, fault)
    cdef int64_t i, used = 0
    cdef uint32_t row
    if seen == NULL:
        return fault.code
    for i in range(capacity):
        if buckets[i].mark == 0:
            continue
        if search_flat(buckets, capacity, buckets[i].key, &row) != &buckets[i] or row >= features or seen[row]:
            used = -1
            break
        seen[row], used = True, used + 1
    free(seen)
    return 0 if used == features else fail(fault, PYFMRT_BAD_FILE, "its index does not give each row one key")


cdef int _open_table(Scorer* scorer, const Bucket* buckets, int64_t capacity, Fault* fault) noexcept nogil:
    scorer.store.chunks = <Chunk*>zeroed(MAX_CHUNKS, sizeof(Chunk), fault)  # the spare one is for bad slots
    if not open_flat_index(&scorer.store.index, buckets, capacity):
        out_of_memory(fault, MIN_SLAB)
    return fault.code


cdef int _add_chunk(Scorer* scorer, const char* weights, int64_t stride, int64_t rows, Fault* fault) noexcept nogil:
    cdef Store* store = &scorer.store
    if store.chunk_count == MAX_CHUNKS or (<int64_t>store.chunk_count + 1) << store.chunk_bits >= <int64_t>NO_SLOT:
        return fail(fault, PYFMRT_BAD_FILE, "the model is too large")
    cdef Chunk* chunk = &store.chunks[store.chunk_count]
    chunk.weights, chunk.weight_stride = <char*>weights, stride
    chunk.capacity, chunk.columns = rows, scorer.view.shape.columns
    store.chunk_count += 1
    return 0


cdef int read_table(Scorer* scorer, const File* file, const char* prefix, Fault* fault) noexcept nogil:
    """The file must outlast the scorer."""
    cdef int64_t capacity = scorer.features * 3 // 2 + 1, left = scorer.features
    cdef Rows index = rows_of(file, prefix, "index", capacity, sizeof(Bucket), 0, fault)
    cdef Rows weights = _weight_rows(scorer, file, prefix, scorer.features, fault)
    cdef int64_t step = weights.chunk_rows
    if index.chunk_rows != capacity or step & (step - 1) or step > MAX_CHUNK_ROWS:
        wrong(fault, "chunk_rows")
    if fault.code:
        return fault.code
    cdef const Bucket* buckets = <const Bucket*>next_row(&index)
    if _check_index(buckets, capacity, scorer.features, fault) or _open_table(scorer, buckets, capacity, fault):
        return fault.code
    while <int64_t>1 << scorer.store.chunk_bits < step:
        scorer.store.chunk_bits += 1
    while left > 0 and not fault.code:
        next_chunk(&weights)
        _add_chunk(scorer, weights.at, weights.row_bytes, min(left, step), fault)
        left -= step
    scorer.base_chunks = scorer.store.chunk_count
    return fault.code


cdef inline uint64_t next_key(Rows* keys) noexcept nogil:
    return (<const uint64_t*>next_row(keys))[0]


cdef bint _rise_apart(Changes changes) noexcept nogil:
    """Whether the changed and the erased keys, merged, rise. So each of the two lists does, and no key is in both."""
    cdef uint64_t changed = next_key(&changes.keys) if changes.changed else 0
    cdef uint64_t erased = next_key(&changes.erased_keys) if changes.erased else 0
    cdef uint64_t key, last = 0
    cdef int64_t i
    for i in range(changes.changed + changes.erased):
        if changes.erased == 0 or changes.changed and changed < erased:
            key, changes.changed = changed, changes.changed - 1
            changed = next_key(&changes.keys) if changes.changed else 0
        else:
            key, changes.erased = erased, changes.erased - 1
            erased = next_key(&changes.erased_keys) if changes.erased else 0
        if i and key <= last:
            return False
        last = key
    return True


cdef int read_changes(
    Changes* changes, const Scorer* scorer, const File* file, const char* prefix, Value stored, Fault* fault
) noexcept nogil:
    changes.changed = whole_in(stored, "changed", 0, MAX_IDS, fault)
    changes.erased = whole_in(stored, "erased", 0, MAX_IDS, fault)
    changes.keys = rows_of(file, prefix, "keys", changes.changed, 8, 0, fault)
    changes.erased_keys = rows_of(file, prefix, "erased", changes.erased, 8, 0, fault)
    changes.weights = _weight_rows(scorer, file, prefix, changes.changed, fault)
    if not fault.code and not _rise_apart(changes[0]):
        fail(fault, PYFMRT_BAD_FILE, "its keys are not in rising order, or it both changes and erases one")
    return fault.code


cdef void _put(const Scorer* scorer, Patch* patch, uint64_t key, const char* weights, int columns) noexcept nogil:
    """NULL weights erase the key. Columns that the weights lack stay zero."""
    cdef uint32_t row, flag = ERASED if weights == NULL else 0
    cdef Bucket* bucket = search_flat(patch.buckets, 3 * patch.capacity, key, &row)
    if bucket == NULL:
        row, patch.rows = patch.rows, patch.rows + 1
        place(patch.buckets, 3 * patch.capacity, 0, key, row | flag, 0)
    else:
        row &= ERASED - 1
        bucket.mark = (row | flag) + 1
    cdef char* target = patch.weights + row * patch.stride
    cdef int64_t size = _vector_bytes(scorer, columns)
    if weights != NULL:
        memcpy(target, weights, size)
        memcpy(target + _vector_bytes(scorer, patch.columns), weights + size, tail_bytes(scorer.store.storage))


cdef Patch* _copied_patch(
    const Scorer* scorer, const Patch* old, int64_t capacity, int64_t stride, Fault* fault
) noexcept nogil:
    cdef Patch* patch = <Patch*>zeroed(0, sizeof(Patch), fault)
    cdef int64_t i, index_bytes = (3 * capacity * sizeof(Bucket) + 63) & -64
    cdef const char* weights
    cdef uint32_t row
    if patch == NULL:
        return NULL
    patch.capacity, patch.stride, patch.size = capacity, stride, index_bytes + capacity * stride
    patch.columns, patch.buckets = scorer.view.shape.columns, <Bucket*>zeroed_pages(patch.size, fault)
    if patch.buckets == NULL:
        free(patch)
        return NULL
    patch.weights = <char*>patch.buckets + index_bytes
    for i in range(0 if old == NULL else 3 * old.capacity):
        row = old.buckets[i].mark - 1
        if row != NO_SLOT:
            weights = NULL if row & ERASED else old.weights + row * old.stride
            _put(scorer, patch, old.buckets[i].key, weights, old.columns)
    return patch


cdef int lay_over(
    Scorer* scorer, const Scorer* parent, const Changes* changes, bint may_take, Fault* fault
) noexcept nogil:
    """All of a delta that can fail. With `may_take`, nobody scores with the parent, so its patch can serve again."""
    cdef Store* store = &scorer.store
    cdef Patch* patch = parent.patch
    cdef int64_t needed = changes.changed + changes.erased + (0 if patch == NULL else patch.rows), chunk
    if needed >= ERASED // 2:
        return fail(fault, PYFMRT_BAD_FILE, "the model is too large")
    if _open_table(scorer, buckets_of(link_of(&parent.store.index, 0)), parent.store.index.capacity, fault):
        return fault.code
    store.chunk_bits = parent.store.chunk_bits
    store.chunk_count = scorer.base_chunks = parent.base_chunks
    memcpy(store.chunks, parent.store.chunks, parent.base_chunks * sizeof(Chunk))
    if not may_take or patch == NULL or needed > patch.capacity or patch.columns != scorer.view.shape.columns:
        patch = scorer.patch = _copied_patch(
            scorer, patch, needed + needed // 2 + 16, changes.weights.row_bytes, fault
        )
        if patch == NULL:
            return fault.code
    if not open_flat_index(&store.patch, patch.buckets, 3 * patch.capacity):
        return out_of_memory(fault, MIN_SLAB)
    store.patched, store.patch_rows = True, patch.capacity
    store.first_patch_slot = <uint32_t>scorer.base_chunks << store.chunk_bits
    cdef int64_t step = <int64_t>1 << store.chunk_bits
    for chunk in range((patch.capacity + step - 1) // step):
        if _add_chunk(
            scorer, patch.weights + chunk * step * patch.stride, patch.stride, min(step, patch.capacity - chunk * step),
            fault,
        ):
            break
    return fault.code


cdef void apply_changes(Scorer* scorer, Scorer* parent, Changes* changes) noexcept nogil:
    """Follows `lay_over`."""
    cdef int64_t _
    if scorer.patch == NULL:
        scorer.patch, parent.patch = parent.patch, NULL
    for _ in range(changes.changed):
        _put(scorer, scorer.patch, next_key(&changes.keys), next_row(&changes.weights), scorer.patch.columns)
    for _ in range(changes.erased):
        _put(scorer, scorer.patch, next_key(&changes.erased_keys), NULL, 0)


cdef void close_scorer(Scorer* scorer) noexcept nogil:
    if scorer.patch != NULL:
        unmap_pages(scorer.patch.buckets, scorer.patch.size)
    if scorer.network.weights != NULL:
        unmap_pages(scorer.network.weights, scorer.network.room * sizeof(float))
    free(scorer.patch)
    free(scorer.store.chunks)
    close_index(&scorer.store.index)
    close_index(&scorer.store.patch)
    close_schema(&scorer.schema)
