"""Vectors of numbers, times, and the padded lists of indices that imported networks take.

What an item means depends on its place and on other values of its row. So it is first read like any token, an index
as an id, and the whole row is then rewritten here. Models without such fields never come this way.
"""

cimport cython
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free

from pyfmrt.kernels._types cimport ABSENT, Entry
from pyfmrt.rows._batch cimport Batch
from pyfmrt.rows._hash cimport xxh64
from pyfmrt.rows._tokens cimport Field, integer_key, split_time

import numpy as np

from pyfmrt.errors import InputError, short_repr
from pyfmrt.rows.kinds import VectorLength

include "listed_items.pxi"

ROLES = ("plain", "sum", "mean", "length", "vector", "continued", "time")


def index_keys(str name not None, uint64_t first, int64_t count):
    """The keys of a field's indices, or of a vector's places, from `first` on."""
    cdef bytes encoded = name.encode()
    cdef Field field
    cdef int64_t i
    cdef uint64_t[::1] keys = np.empty(count, np.uint64)
    field.seed = xxh64(encoded, len(encoded), 0)
    with nogil:
        for i in range(count):
            keys[i] = integer_key(&field, first + i)
    return np.asarray(keys)


cdef int _refuse_count(Lists lists, int number, int64_t count) except -1 with gil:
    size = lists.listings[number].size
    if size < 0:
        raise VectorLength(lists._names[number], count)
    raise InputError(
        f"field {short_repr(lists._names[number])}: it takes {size:,} number{'s' * (size > 1)}, not {count:,}"
    )


cdef int _refuse_apart(Lists lists, int number) except -1 with gil:
    name, length = lists._names[number], lists._names[lists.listings[number].length_field]
    raise InputError(
        f"field {short_repr(name)}: the list and its one length, {short_repr(length)}, must be given together"
    )


cdef int _refuse_continued(Lists lists, int number) except -1 with gil:
    raise InputError(f"field {short_repr(lists._names[number])}: it continues the vector before it, and takes no value")


@cython.final
@cython.auto_pickle(False)
cdef class Lists:
    """`listings` holds each field's (role, length field, size, width), which the schema has checked."""

    def __cinit__(self, tuple names not None, list listings not None):
        self._names, self.listings = names, <Listing*>calloc(len(listings) + 1, sizeof(Listing))
        if self.listings == NULL:
            raise MemoryError
        for role, length_field, size, width in listings:
            self.listings[self._count] = Listing(<Role><int>ROLES.index(role), length_field, size, width)
            self._count += 1

    def __dealloc__(self):
        free(self.listings)

    cdef int resolve(self, const Field* fields, Batch batch, int64_t first) except -1 nogil:
        """Rewrites the row that starts at `first`, in which each field's items still lie together and in order."""
        cdef ListedRow row
        row.fields, row.listings, row.field_count = fields, self.listings, self._count
        row.marks_absent, row.entries, row.size = batch.marks_absent, batch.entries + first, batch.size - first
        batch.reserve(added_entries(&row))
        row.entries = batch.entries + first
        cdef ListStatus status = rewrite_items(&row)
        if status == WRONG_COUNT:
            return _refuse_count(self, row.refused_field, row.refused_count)
        if status == LENGTH_APART:
            return _refuse_apart(self, row.refused_field)
        if status == CONTINUATION_GIVEN:
            return _refuse_continued(self, row.refused_field)
        batch.size = first + row.size
        return 0
