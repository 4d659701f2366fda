# Gives a scorer its table, through storage/arrays.pxi and storage/flat_tables.pxi.

cdef RowFormat _format_of(const Scorer* scorer) noexcept nogil:
    return RowFormat(
        k=scorer.k, padded_k=scorer.store.k, columns=scorer.view.shape.columns, storage=scorer.store.storage,
        fields=scorer.schema.count, live=scorer.schema.live,
    )


cdef int read_table(Scorer* scorer, const File* file, const char* prefix, Fault* fault) noexcept nogil:
    """The file must outlast the scorer."""
    cdef RowFormat format = _format_of(scorer)
    cdef int64_t chunk, count = scorer.features
    cdef Array index = find_array(&file.frame, prefix, "index", index_buckets(count), sizeof(Bucket), True, fault)
    cdef Array weights = find_array(&file.frame, prefix, "weights", count, stride_of(&format), False, fault)
    cdef uint64_t* keys = NULL if fault.code else <uint64_t*>zeroed(count, 10, fault)
    if keys == NULL:
        return fault.code
    cdef const Bucket* buckets = <const Bucket*>(file.data + index.start)
    check_index(buckets, count, &format, keys, <uint16_t*>(keys + count), fault)
    free(keys)
    open_flat_store(&scorer.store, buckets, file.data + weights.start, &weights, format.columns, fault)
    for chunk in range(scorer.store.chunk_count):
        check_weights(scorer.store.chunks[chunk].weights, scorer.store.chunks[chunk].capacity, &format, fault)
    return fault.code


cdef int read_patch(
    Scorer* scorer, const Scorer* parent, const File* file, const char* prefix, Value stored, Fault* fault
) noexcept nogil:
    cdef RowFormat format = _format_of(scorer)
    cdef Changes changes
    changes.changed = whole_in(stored, "changed", 0, MAX_IDS, fault)
    changes.erased = whole_in(stored, "erased", 0, MAX_IDS, fault)
    if not read_changes(&file.frame, prefix, &format, &changes, fault):
        open_patched_store(&scorer.store, &parent.store, &changes, fault)
    free(changes.keys)
    return fault.code


cdef void close_scorer(Scorer* scorer) noexcept nogil:
    if scorer.network.weights != NULL:
        unmap_pages(scorer.network.weights, scorer.network.room * sizeof(float))
    release_patch(scorer.store.patch_memory)
    free(scorer.store.chunks)
    close_index(&scorer.store.index)
    close_index(&scorer.store.patch)
    close_schema(&scorer.schema)
