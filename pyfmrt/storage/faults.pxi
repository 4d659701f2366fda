# Errors and allocations without Python. A function that takes a Fault returns its code, or NULL.

cdef extern from "storage/_fault.h" nogil:
    enum:
        FAULT_BAD_FILE
        FAULT_CANNOT_READ
        FAULT_NO_MEMORY
    ctypedef struct Fault:
        int code
        char message[256]
    int fail(Fault* fault, int code, const char* format, ...)


cdef int refuse_file(Fault* fault, const char* cause) noexcept nogil:
    return fail(fault, FAULT_BAD_FILE, "%s", cause)


cdef const char* with_commas(int64_t number, char* room) noexcept nogil:
    """`room` has 32 bytes."""
    cdef char* at = room + 31
    at[0] = 0
    while True:
        at -= 1
        if (room + 31 - at) % 4 == 0:
            at[0] = c','
            continue
        at[0], number = c'0' + number % 10, number // 10
        if number <= 0:
            return at


cdef int out_of_memory(Fault* fault, int64_t size) noexcept nogil:
    cdef char room[32]
    return fail(fault, FAULT_NO_MEMORY, "out of memory: the model needs %s bytes more", with_commas(size, room))


cdef void* zeroed(int64_t count, int64_t size, Fault* fault) noexcept nogil:
    """With one element to spare, so that a count of 0 is no special case."""
    cdef void* memory = calloc(count + 1, size)
    if memory == NULL:
        out_of_memory(fault, (count + 1) * size)
    return memory


cdef void* zeroed_pages(int64_t size, Fault* fault) noexcept nogil:
    cdef void* memory = map_pages(size)
    if memory == NULL:
        out_of_memory(fault, size)
    else:
        use_huge_pages(memory, size, True)
    return memory
