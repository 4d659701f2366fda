# Reads msgpack where it lies. What is absent or malformed reads as NOTHING, so look-ups chain without checks.

cdef enum ValueType:
    NOTHING
    NIL
    BOOLEAN
    WHOLE  # from 0 up
    REAL  # a float, or a negative whole number
    TEXT
    BINARY
    ARRAY
    MAP

cdef struct Value:
    ValueType type
    uint64_t count  # a whole number or a boolean itself, or else the bytes, items or members
    double number
    const char* data  # where its bytes or its items start
    const char* end  # of the whole document


cdef inline uint64_t big_endian(const char* data, int size) noexcept nogil:
    cdef uint64_t number = 0
    cdef int i
    for i in range(size):
        number = number << 8 | <uint8_t>data[i]
    return number


cdef Value value_at(const char* at, const char* end) noexcept nogil:
    cdef Value value = Value(type=NOTHING, count=0, number=0, data=end, end=end)
    if at >= end:
        return value
    cdef int tag = <uint8_t>at[0], size = 0
    cdef uint64_t count = 0
    cdef ValueType kind = NOTHING
    cdef float single
    if tag < 0x80:
        kind, count = WHOLE, tag
    elif tag < 0xC0:
        kind, count = MAP if tag < 0x90 else ARRAY if tag < 0xA0 else TEXT, tag & (15 if tag < 0xA0 else 31)
    elif tag == 0xC0:
        kind = NIL
    elif tag == 0xC2 or tag == 0xC3:
        kind, count = BOOLEAN, tag & 1
    elif 0xC4 <= tag <= 0xC6:
        kind, size = BINARY, 1 << (tag - 0xC4)
    elif tag == 0xCA or tag == 0xCB:
        kind, size = REAL, 4 << (tag & 1)
    elif 0xCC <= tag <= 0xD3:
        kind, size = WHOLE if tag < 0xD0 else REAL, 1 << (tag & 3)
    elif 0xD9 <= tag <= 0xDB:
        kind, size = TEXT, 1 << (tag - 0xD9)
    elif 0xDC <= tag <= 0xDF:
        kind, size = ARRAY if tag < 0xDE else MAP, 2 << (tag & 1)
    elif tag >= 0xE0:
        kind = REAL
    if size >= end - at:
        return value
    count |= big_endian(at + 1, size)
    if kind >= TEXT and count > <uint64_t>(end - at - 1 - size):
        return value
    value.type, value.count, value.number, value.data = kind, count, count, at + 1 + size
    if tag == 0xCA:
        memcpy(&single, &count, 4)
        value.number = single
    elif tag == 0xCB:
        memcpy(&value.number, &count, 8)
    elif kind == REAL:
        value.number = <int64_t>(count << (64 - 8 * size)) >> (64 - 8 * size) if size else tag - 256
    return value


cdef const char* end_of(Value value) noexcept nogil:
    """NULL if any part of it is malformed. There is no recursion, so no nesting can overflow the stack."""
    cdef uint64_t pending = 0
    cdef const char* at
    while value.type != NOTHING:
        at = value.data + (value.count if value.type == TEXT or value.type == BINARY else 0)
        if value.type >= ARRAY:
            pending += 2 * value.count if value.type == MAP else value.count
        if pending == 0:
            return at
        value, pending = value_at(at, value.end), pending - 1
    return NULL


cdef inline Value first_in(Value container) noexcept nogil:
    return value_at(container.data if container.type >= ARRAY and container.count else container.end, container.end)


cdef Value following(Value value) noexcept nogil:
    cdef const char* at = end_of(value)
    return value_at(value.end if at == NULL else at, value.end)


cdef bint starts_with(Value value, const char* text) noexcept nogil:
    return value.type == TEXT and value.count >= strlen(text) and memcmp(value.data, text, strlen(text)) == 0


cdef bint is_text(Value value, const char* text) noexcept nogil:
    return value.count == strlen(text) and starts_with(value, text)


cdef Value member(Value parent, const char* name) noexcept nogil:
    cdef Value key = first_in(parent)
    cdef uint64_t _
    for _ in range(parent.count if parent.type == MAP else 0):
        if is_text(key, name):
            return following(key)
        key = following(following(key))
    return value_at(parent.end, parent.end)
