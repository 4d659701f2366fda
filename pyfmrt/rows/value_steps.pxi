# Steps from a row's values to its entries, beyond those of _tokens.pyx. _codec.pyx and the C library share them.

cdef struct Split:  # text for a field with a splitter
    Items items
    const char* text  # of the latest item, as are the next two
    Py_ssize_t size
    TokenStatus status
    bint any_given  # without any, the value is missing, and its entries are dropped


cdef inline Split split_of(const Field* field, const char* text, Py_ssize_t size) noexcept nogil:
    cdef Split split
    split.items, split.text, split.size = items_of(field, text, size), NULL, 0
    split.status, split.any_given = MISSING, False
    return split


cdef inline int next_entry(Split* split, const Field* field, char mark, Entry* entry) noexcept nogil:
    """The entries written, 0 or 1. It is -1 at the end, where the size is negative, and for an item that is refused."""
    split.size = next_item(&split.items, &split.text)
    if split.size < 0:
        return -1
    if field.kind == CATEGORICAL:
        split.status = from_text(field, split.text, split.size, entry)
    else:
        split.status = from_numeric_text(field, split.text, split.size, mark, entry)
    if split.status != TOKEN and split.status != MISSING:
        return -1
    split.any_given |= split.status == TOKEN
    return as_item(field, split.status, entry) == TOKEN


cdef inline float compressed(float value) noexcept nogil:
    """The rule `compress_values`."""
    return value if fabs(value) <= 1 else copysign(1 + log(fabs(value)) / 4, value)


cdef inline bint numbered_entry(
    const uint16_t* id_fields, int id_count, int64_t position, uint64_t key, float value, bint compresses, Entry* entry
) noexcept nogil:
    """Whether it counts. `id_fields` has NO_FIELD for one that was removed. An id beyond them has no field."""
    entry.key, entry.value, entry.flags = key, compressed(value) if compresses else value, RAW_ID
    entry.field = id_fields[position] if position < id_count else NO_FIELD
    return value != 0 and (position >= id_count or entry.field != NO_FIELD)
