cimport cython
from libc.stdint cimport int64_t, uint16_t, uint64_t

from pyfmrt.rows._batch cimport Batch
from pyfmrt.rows._lists cimport Lists
from pyfmrt.rows._tokens cimport Field


cdef struct Name:  # a place in an open-addressed table
    Py_hash_t hash  # Python's own, which a dict's keys carry
    const Field* field  # NULL where the place is empty


@cython.final
cdef class Codec:
    cdef Field* fields
    cdef readonly int count
    cdef readonly tuple names
    cdef readonly dict numbers
    cdef readonly dict records  # for each start of a dotted name: the next part, to the name that far
    cdef tuple _tables  # own what the fields point to
    cdef bint _grows
    cdef bint _compresses
    cdef Name* _by_hash
    cdef size_t _hash_mask
    cdef uint16_t* _id_fields
    cdef int _id_count
    cdef bint _takes_numbered
    cdef bint _takes_pairs
    cdef Lists _lists  # None in most models

    cdef int _index_names(self) except -1
    cdef int _add_dict(self, dict row, Batch batch) except -1
    cdef int _number_of(self, object name) except -2
    cdef int add_row(self, object row, Batch batch) except -1
    cdef int end_named_row(self, Batch batch, int64_t first) except -1 nogil
    cdef int add_value(self, int number, object value, Batch batch) except -1
    cdef int add_items(
        self, const Field* field, const char* text, Py_ssize_t size, char mark, Batch batch
    ) except -1 nogil
    cdef int _add_record(self, object name, object value, Batch batch, int depth) except -1
    cdef int _add_other(self, int number, object value, Batch batch) except -1
    cdef int _add_named(self, object name, object value, Batch batch, int depth) except -1
    cdef int _add_numbered_item(self, object item, Batch batch) except -1
    cpdef int check_numbered(self, bint pairs) except -1
    cdef int add_id(self, int64_t position, uint64_t key, float value, Batch batch) except -1 nogil
    cdef int refuse(self, int number, str reason) except -1


cdef double real_number(object value, str what) except? -1
