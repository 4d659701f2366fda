# The size of a row of weights, in a table and in a file.

cdef enum:
    CACHE_LINE = 64


cdef int64_t _padded(int64_t size) noexcept nogil:
    """Rows are padded to whole cache lines where that costs at most an eighth."""
    cdef int64_t whole = (size + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE
    return whole if whole - size <= size // 8 else size


cpdef int64_t weight_stride(int64_t floats, int storage) noexcept nogil:
    return _padded(vector_bytes(floats, storage) + tail_bytes(storage))


cdef void copy_weights(const Store* store, const char* source, int had, char* target, int columns) noexcept nogil:
    """Copies a row into one of another width. Columns that the source lacks are zero."""
    cdef int64_t old = vector_bytes(had * store.k, store.storage), new = vector_bytes(columns * store.k, store.storage)
    memcpy(target, source, min(old, new))
    if new > old:
        memset(target + old, 0, new - old)
    memcpy(target + new, source + old, tail_bytes(store.storage))
