# Rewrites a row's items as features. Each field's items lie together and in order.

cdef enum ListStatus:
    LISTED
    WRONG_COUNT
    LENGTH_APART  # a list came without its length, or a length without its list
    CONTINUATION_GIVEN

cdef struct ListedRow:
    const Field* fields
    const Listing* listings
    int field_count
    bint marks_absent
    Entry* entries  # with room for `added_entries` more
    int64_t size
    int refused_field
    int64_t refused_count


cdef int64_t _given(const Entry* entries, int64_t count, int number, uint64_t* key) noexcept nogil:
    """How many items the field has, and the last one's key."""
    cdef int64_t i, found = 0
    for i in range(count):
        if entries[i].field == number and not entries[i].flags & ABSENT:
            key[0] = entries[i].key
            found += 1
    return found


cdef void _pool(const Field* field, const Listing* listing, Entry* items, int64_t size, uint64_t length) noexcept nogil:
    """A length beyond the list, as of one that was cut short, still divides a mean."""
    cdef bint padded = listing.length_field < 0, counts
    cdef int64_t i
    if padded:
        length = 0
        for i in range(size):
            length += items[i].key != 0
    cdef float value = 1.0 / length if listing.role == MEAN and length else 1
    for i in range(size):
        counts = items[i].key != 0 if padded else <uint64_t>i < length
        items[i] = Entry(key=integer_key(field, items[i].key), value=value * counts, field=field.number, flags=0)


cdef void _spread(const Field* field, const Listing* listing, Entry* items, int64_t count) noexcept nogil:
    cdef int64_t i
    for i in range(count):
        items[i].key, items[i].field = integer_key(field, i), field.number + i // listing.width


cdef inline int _spanned(const Listing* listing) noexcept nogil:
    return 1 + max(listing.size - 1, 0) // listing.width if listing.role == NUMBERS else 1


cdef int64_t added_entries(const ListedRow* row) noexcept nogil:
    """The most that rewriting can add."""
    cdef const Listing* listing
    cdef int64_t i, added = 0
    for i in range(row.size):
        listing = &row.listings[row.entries[i].field]
        if listing.role == CLOCK:
            added += 1
        elif row.marks_absent and (i == 0 or row.entries[i].field != row.entries[i - 1].field):
            added += row.field_count if listing.role == LENGTH else _spanned(listing)
    return added


cdef inline void _mark_absent(ListedRow* row, int field) noexcept nogil:
    if row.marks_absent:
        row.entries[row.size] = Entry(key=0, value=0, field=field, flags=ABSENT)
        row.size += 1


cdef ListStatus _rewrite(ListedRow* row, const Field* field, int64_t end, int64_t start, int64_t stop) noexcept nogil:
    """One field's items lie from start to stop, in the row that came up to `end`. A value of 0 drops an item."""
    cdef const Listing* listing = &row.listings[field.number]
    cdef Entry* items = row.entries + start
    cdef int64_t at, count = 0 if items.flags & ABSENT else stop - start
    cdef uint64_t unused, length = items.key
    cdef int other
    row.refused_field, row.refused_count = field.number, count
    if listing.role == CLOCK:
        for at in range(count):
            split_time(field, &items[at], &row.entries[row.size])
            row.size += 1
        return LISTED
    if listing.role == CONTINUED:
        items.flags = 0
        return CONTINUATION_GIVEN if count else LISTED
    if listing.role == LENGTH:
        for other in range(row.field_count):
            if row.listings[other].length_field != field.number:
                continue
            if length and not _given(row.entries, end, other, &unused):
                row.refused_field = other
                return LENGTH_APART
            _mark_absent(row, other)
        return LISTED
    if listing.role == NUMBERS:
        if count == listing.size or listing.size == 0:
            _spread(field, listing, items, count)
        elif count:
            return WRONG_COUNT
    elif count:
        if listing.length_field >= 0 and _given(row.entries, end, listing.length_field, &length) != 1:
            return LENGTH_APART
        _pool(field, listing, items, count, length)
    for other in range(field.number, field.number + _spanned(listing)):
        _mark_absent(row, other)  # a candidate of zeros still hides the context's value
    return LISTED


cdef ListStatus rewrite_items(ListedRow* row) noexcept nogil:
    cdef int64_t i, start, stop = 0, kept = 0, end = row.size
    cdef ListStatus status
    cdef int number
    cdef Entry entry
    while stop < end:
        start, number = stop, row.entries[stop].field
        while stop < end and row.entries[stop].field == number:
            stop += 1
        if row.listings[number].role != PLAIN:
            status = _rewrite(row, &row.fields[number], end, start, stop)
            if status != LISTED:
                return status
    for i in range(row.size):
        entry = row.entries[i]
        row.entries[kept] = entry
        kept += (entry.value != 0 or entry.flags & ABSENT != 0) and row.listings[entry.field].role != LENGTH
    row.size = kept
    return LISTED
