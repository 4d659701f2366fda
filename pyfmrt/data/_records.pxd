cimport cython
from libc.stdint cimport int64_t

from pyfmrt.rows._batch cimport Batch
from pyfmrt.rows._codec cimport Codec


@cython.final
cdef class Use:
    cdef str name
    cdef int field
    cdef bint is_label, is_weight, is_group, is_unknown
    cdef bint is_plain  # a field, and nothing else
    cdef dict members
    # For JsonParser: its key as written, the keys that came next and first inside it last time, and its last object.
    cdef bytes key
    cdef Use follower, leader
    cdef int64_t seen_in


cdef class RecordParser:
    cdef Codec codec
    cdef Batch batch
    cdef Use root
    cdef dict row  # None unless rows are kept
    cdef int room  # for more uses
    cdef object _use_of, _label, _weight, _group
    cdef int _need
    cdef bint _has_label, _has_weight

    cdef Use use_in(self, Use parent, object key)
    cdef int add_value(self, Use use, object value) except -1
    cdef int add_members(self, Use parent, dict record) except -1
    cdef int add_record(self, object record) except -1
    cdef double _checked_label(self) except? -2
