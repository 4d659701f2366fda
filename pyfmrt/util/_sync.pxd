from libc.stdint cimport int64_t


cdef struct Readers:  # counts the calls that may hold pointers into one table
    int64_t phase
    int64_t inside[2]
    int64_t snapshots
    int64_t forks

cdef struct Ticket:
    int64_t phase
    int64_t forks

cdef void lock(bint holds_gil) noexcept nogil
cdef void unlock() noexcept nogil
cdef Ticket enter(Readers* readers, bint holds_gil) noexcept nogil
cdef bint leave(Readers* readers, Ticket ticket) noexcept nogil
cdef bint advance(Readers* readers) noexcept nogil
