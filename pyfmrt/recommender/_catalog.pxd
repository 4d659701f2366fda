cimport cython
from libc.stdint cimport int32_t, int64_t, uint64_t

from pyfmrt.kernels._types cimport Entry, Part
from pyfmrt.recommender._item_vectors cimport Buffer, VectorCache
from pyfmrt.rows._batch cimport Batch
from pyfmrt.table._table cimport Store, Table


cdef enum:  # field numbers, as in fields.py
    USER
    ITEM


@cython.final
cdef class Profiles:
    cdef int64_t count
    cdef int64_t in_use  # by at least one item
    cdef VectorCache features
    cdef dict _numbers
    cdef Buffer _starts
    cdef Buffer _parts
    cdef Buffer _holders

    cdef const Part* parts(self, int64_t number) noexcept nogil
    cdef int64_t size(self, int64_t number) noexcept nogil
    cdef int32_t admit(self, const Store* store, const Entry* entries, int64_t count) except -1
    cdef void count_holders(self, int64_t number, int change) noexcept
    cdef int append_entries(self, int64_t number, Batch batch) except -1


@cython.final
cdef class Catalog:
    cdef Table table
    cdef VectorCache ids  # an item's row here is its place
    cdef Profiles profiles
    cdef readonly list names  # by place
    cdef int64_t changes
    cdef Buffer _profile_of

    cdef int32_t* profile_of(self) noexcept nogil
    cdef int _put(self, uint64_t key, object name, const Entry* entries, int64_t count) except -1
    cdef int _drop_unused_profiles(self) except -1
    cdef int64_t entry_count(self, int64_t place) noexcept
    cdef int append_entries(self, int64_t place, Batch batch) except -1
    cdef void refresh(self, int64_t place) noexcept
