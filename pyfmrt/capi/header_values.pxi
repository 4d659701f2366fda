# A header's values, checked.

cdef inline int shown(Value value) noexcept nogil:
    """How much of a text a message quotes."""
    return <int>min(value.count, 60) if value.type == TEXT else 0


cdef int wrong(Fault* fault, const char* what) noexcept nogil:
    return fail(fault, PYFMRT_BAD_FILE, "its header has no valid \"%s\"", what)


cdef uint64_t as_whole(Value value, uint64_t low, uint64_t high, const char* what, Fault* fault) noexcept nogil:
    """Here and below, the result is within the bounds even after a fault."""
    if value.type == WHOLE and low <= value.count <= high:
        return value.count
    wrong(fault, what)
    return low


cdef double as_number(Value value, double low, double high, const char* what, Fault* fault) noexcept nogil:
    if (value.type == WHOLE or value.type == REAL) and low <= value.number <= high:
        return value.number
    wrong(fault, what)
    return low


cdef uint64_t whole_in(Value parent, const char* name, uint64_t low, uint64_t high, Fault* fault) noexcept nogil:
    return as_whole(member(parent, name), low, high, name, fault)


cdef double number_in(Value parent, const char* name, double low, double high, Fault* fault) noexcept nogil:
    return as_number(member(parent, name), low, high, name, fault)


cdef Value typed_in(Value parent, const char* name, ValueType kind, Fault* fault) noexcept nogil:
    cdef Value value = member(parent, name)
    if value.type == kind:
        return value
    wrong(fault, name)
    return value_at(parent.end, parent.end)
