# The order of a row's entries.

cdef enum:
    MAX_MOVES = 32  # for each entry, after which insertion gives way to a sort that is not quadratic


cdef inline bint _precedes(const Entry* a, const Entry* b) noexcept nogil:
    if a.field != b.field:
        return a.field < b.field
    return a.key < b.key if a.key != b.key else a.value < b.value


cdef int _compare(const void* a, const void* b) noexcept nogil:
    return _precedes(<const Entry*>b, <const Entry*>a) - _precedes(<const Entry*>a, <const Entry*>b)


cdef inline void sort_entries(Entry* entries, int64_t count) noexcept nogil:
    """Orders a row's entries, so that the order of its keys cannot change a rounding."""
    cdef Entry moving
    cdef int64_t i, j, moves = 0
    for i in range(1, count):
        if entries[i].field > entries[i - 1].field or not _precedes(&entries[i], &entries[i - 1]):
            continue
        if moves > MAX_MOVES * count:
            qsort(entries, count, sizeof(Entry), _compare)
            return
        moving, j = entries[i], i
        while j > 0 and _precedes(&moving, &entries[j - 1]):
            entries[j] = entries[j - 1]
            j -= 1
        entries[j] = moving
        moves += i - j
