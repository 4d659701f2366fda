from libc.stdint cimport int64_t


cdef struct Readers:  # counts the calls that may hold pointers into one table
    int64_t phase
    int64_t inside[2]
    int64_t snapshots
    int64_t forks

cdef struct Pin:
    int64_t phase
    int64_t forks

cpdef int64_t fork_count() noexcept nogil
cdef void lock(bint holds_gil) noexcept nogil
cdef void unlock() noexcept nogil
cdef Pin pin(Readers* readers, bint holds_gil) noexcept nogil
cdef bint unpin(Readers* readers, Pin pinned) noexcept nogil
cdef bint advance(Readers* readers) noexcept nogil


cdef class ForkAware:
    cdef int64_t _forks
    cdef object __weakref__

    cpdef int _check_fork(self) except -1
