cimport cython


@cython.final
cdef class Pending:
    cdef bytearray _buffer
    cdef tuple _names  # of the last row, if the next record may refer to them
    cdef readonly Py_ssize_t size
    cdef public Py_ssize_t limit

    cdef unsigned char* _room(self) except NULL
    cdef int add_example(self, object row, double label, double weight) except -1
    cdef void take_back(self, Py_ssize_t size) noexcept
    cpdef add(self, bytes record)
