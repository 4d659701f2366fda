# Read-only tables: a snapshot's arrays where they lie, and on top a patch of the rows that deltas have changed.
#
# Successive versions share one patch. A delta appends its rows to it, and a version sees only the rows up to its own,
# so applying a delta costs what it holds. A full patch is compacted into one of twice the size that is needed.
#
# A store comes here with its `k`, its `storage` and an empty list of chunks.

cdef int _open_index(Index* index, const Bucket* buckets, int64_t capacity, Fault* fault) noexcept nogil:
    return fault.code if open_flat_index(index, buckets, capacity) else out_of_memory(fault, 1 << 17)


cdef int _add_chunks(
    Store* store, const char* weights, int64_t rows, int64_t chunk_step, int columns, Fault* fault
) noexcept nogil:
    cdef int64_t step = <int64_t>1 << store.chunk_bits, number, count = (rows + step - 1) // step
    cdef Chunk* chunk
    if store.chunk_count + count > MAX_CHUNKS or (store.chunk_count + count) * step >= <int64_t>NO_SLOT:
        return refuse_file(fault, "the model is too large")
    for number in range(count):
        chunk = &store.chunks[store.chunk_count + number]
        chunk.weights, chunk.capacity = <char*>weights + number * chunk_step, min(step, rows - number * step)
        chunk.weight_stride, chunk.columns = weight_stride(columns * store.k, store.storage), columns
    store.chunk_count += count
    return fault.code


cdef int open_flat_store(
    Store* store, const Bucket* buckets, const char* weights, const Array* array, int columns, Fault* fault
) noexcept nogil:
    """`array` describes the weights, which start at `weights`. The index's contents are not trusted."""
    store.read_only, store.count, store.chunk_bits = True, array.rows, 0
    store.row_bytes = array.rows * array.row_bytes + index_buckets(array.rows) * sizeof(Bucket)
    while <int64_t>1 << store.chunk_bits < array.chunk_rows:
        store.chunk_bits += 1
    _add_chunks(store, weights, array.rows, array.chunk_step, columns, fault)
    return _open_index(&store.index, buckets, index_buckets(array.rows), fault)


cdef inline int64_t _patch_buckets(int64_t capacity) noexcept nogil:
    """Roomy, since every token is looked for there and most are not found."""
    return 3 * capacity


cdef inline bint _holds(const Store* store, uint64_t key) noexcept nogil:
    return is_slot(store, patched_slot(store, key, find(&store.index, key)))


cdef void _append(Store* store, uint64_t key, uint32_t field, const char* weights, int columns) noexcept nogil:
    """While others read the patch. NULL weights erase the key."""
    cdef Patch* patch = store.patch_memory
    cdef uint32_t row = store.patch_rows, flagged = row | (ERASED if weights == NULL else 0)
    patch.used = store.patch_rows = row + 1  # first, so that a child forked now sees that the patch has moved on
    if weights != NULL:
        copy_weights(store, weights, columns, patch.weights + row * patch.stride, patch.columns)
    cdef Bucket* bucket = search_flat(patch.buckets, _patch_buckets(patch.capacity), key, &patch.superseded[row])
    if bucket == NULL:
        place(patch.buckets, _patch_buckets(patch.capacity), 0, key, flagged, field)
        store.patched_ids += 1
    else:
        bucket.field = bucket.field if weights == NULL else field
        store_u32(&bucket.mark, flagged + 1)


cdef int _compact(Store* store, const Store* parent, int64_t capacity, int columns, Fault* fault) noexcept nogil:
    """Gives the store a patch of its own, with the parent's latest row for each key."""
    cdef const Patch* old = parent.patch_memory
    cdef int64_t i, stride = weight_stride(columns * store.k, store.storage)
    cdef int64_t start = (sizeof(Patch) + 63) & -64, index_bytes = _patch_buckets(capacity) * sizeof(Bucket)
    cdef int64_t weights_start = (start + index_bytes + capacity * sizeof(uint32_t) + 63) & -64
    cdef char* memory = <char*>zeroed_pages(weights_start + capacity * stride, fault)
    cdef uint32_t row
    if memory == NULL:
        return fault.code
    store.patch_memory = <Patch*>memory
    store.patch_memory[0] = Patch(
        users=1, size=weights_start + capacity * stride, capacity=capacity, used=0, buckets=<Bucket*>(memory + start),
        superseded=<uint32_t*>(memory + start + index_bytes), weights=memory + weights_start, stride=stride,
        columns=columns,
    )
    for i in range(0 if old == NULL else _patch_buckets(old.capacity)):
        row = visible_row(parent, old.buckets[i].mark - 1)
        if row != NO_SLOT:
            _append(
                store, old.buckets[i].key, old.buckets[i].field,
                NULL if row & ERASED else old.weights + row * old.stride, old.columns,
            )
    return 0


cdef inline int64_t _patch_bytes(const Store* store) noexcept nogil:
    return store.patch.capacity * sizeof(Bucket) + store.patch_rows * store.patch_memory.stride if store.patched else 0


cdef int open_patched_store(Store* store, const Store* parent, const Changes* changes, Fault* fault) noexcept nogil:
    """The parent's next version, which shares its snapshot's memory. The parent stays as it is."""
    cdef Patch* patch = parent.patch_memory
    cdef int64_t i, coming = changes.changed + changes.erased, capacity = 2 * (parent.patched_ids + coming) + 8
    if capacity >= ERASED:
        return refuse_file(fault, "the model is too large")
    store.read_only, store.count, store.chunk_bits = True, parent.count, parent.chunk_bits
    store.chunk_count = parent.first_patch_slot >> parent.chunk_bits if parent.patched else parent.chunk_count
    store.first_patch_slot = <uint32_t>store.chunk_count << store.chunk_bits
    memcpy(store.chunks, parent.chunks, store.chunk_count * sizeof(Chunk))
    if (
        patch != NULL and patch.columns == changes.columns and patch.used == parent.patch_rows
        and patch.used + coming <= patch.capacity
    ):
        add_ordered(&patch.users, 1)
        store.patch_memory, store.patch_rows, store.patched_ids = patch, parent.patch_rows, parent.patched_ids
    elif _compact(store, parent, capacity, changes.columns, fault):
        return fault.code
    patch = store.patch_memory
    _add_chunks(store, patch.weights, patch.capacity, patch.stride << store.chunk_bits, patch.columns, fault)
    _open_index(&store.index, buckets_of(link_of(&parent.index, 0)), parent.index.capacity, fault)
    if _open_index(&store.patch, patch.buckets, _patch_buckets(patch.capacity), fault):
        return fault.code
    for i in range(changes.changed):
        store.count += not _holds(parent, changes.keys[i])
        _append(store, changes.keys[i], changes.fields[i], changes.weights + i * patch.stride, changes.columns)
    for i in range(changes.changed, coming):
        store.count -= _holds(parent, changes.keys[i])
        _append(store, changes.keys[i], 0, NULL, 0)
    store.patched, store.superseded = True, patch.superseded
    store.row_bytes = parent.row_bytes - _patch_bytes(parent) + _patch_bytes(store)
    return 0
