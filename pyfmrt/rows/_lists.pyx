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


cdef int64_t _given(const Entry* entries, int64_t count, int number, uint64_t* key) noexcept nogil:
    """How many items the field has, and the last one's key."""
    cdef int64_t i, found = 0
    for i in range(count):
        if entries[i].field == number and not entries[i].flags & ABSENT:
            key[0] = entries[i].key
            found += 1
    return found


cdef void _pool(const Field* field, const Listing* listing, Entry* items, int64_t size, uint64_t length) noexcept nogil:
    """A length beyond the list, as of one that was cut short, still divides a mean."""
    cdef bint padded = listing.length_field < 0, counts
    cdef int64_t i
    if padded:
        length = 0
        for i in range(size):
            length += items[i].key != 0
    cdef float value = 1.0 / length if listing.role == MEAN and length else 1
    for i in range(size):
        counts = items[i].key != 0 if padded else <uint64_t>i < length
        items[i] = Entry(key=integer_key(field, items[i].key), value=value * counts, field=field.number, flags=0)


cdef void _spread(const Field* field, const Listing* listing, Entry* items, int64_t count) noexcept nogil:
    cdef int64_t i
    for i in range(count):
        items[i].key, items[i].field = integer_key(field, i), field.number + i // listing.width


cdef int _rewrite(
    Lists lists, const Field* field, Batch batch, int64_t first, int64_t end, int64_t start, int64_t stop
) except -1 nogil:
    """One field's items lie from start to stop, in the row from first to end. An item is dropped by a value of 0."""
    cdef const Listing* listing = &lists.listings[field.number]
    cdef Entry* items = batch.entries + start
    cdef int64_t at, count = 0 if items.flags & ABSENT else stop - start
    cdef uint64_t unused, length = items.key
    cdef int other, spanned = 1
    if listing.role == CLOCK:
        batch.reserve(count)
        for at in range(start, start + count):
            split_time(field, &batch.entries[at], &batch.entries[batch.size])
            batch.size += 1
        return 0
    if listing.role == CONTINUED:
        items.flags = 0
        return _refuse_continued(lists, field.number) if count else 0
    if listing.role == LENGTH:
        for other in range(lists._count):
            if lists.listings[other].length_field != field.number:
                continue
            if length and not _given(batch.entries + first, end - first, other, &unused):
                _refuse_apart(lists, other)
            if batch.marks_absent:
                batch.mark_absent(other)
        return 0
    if listing.role == NUMBERS:
        spanned = 1 + max(listing.size - 1, 0) // listing.width
        if count == listing.size or listing.size == 0:
            _spread(field, listing, items, count)
        elif count:
            _refuse_count(lists, field.number, count)
    elif count:
        if listing.length_field >= 0 and _given(batch.entries + first, end - first, listing.length_field, &length) != 1:
            _refuse_apart(lists, field.number)
        _pool(field, listing, items, count, length)
    if batch.marks_absent:  # a candidate of zeros still hides the context's value
        for other in range(field.number, field.number + spanned):
            batch.mark_absent(other)
    return 0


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
        cdef int64_t i, start, stop = first, kept = first, end = batch.size
        cdef int number
        cdef Entry entry
        while stop < end:
            start, number = stop, batch.entries[stop].field
            while stop < end and batch.entries[stop].field == number:
                stop += 1
            if self.listings[number].role != PLAIN:
                _rewrite(self, &fields[number], batch, first, end, start, stop)
        for i in range(first, batch.size):
            entry = batch.entries[i]
            batch.entries[kept] = entry
            kept += (entry.value != 0 or entry.flags & ABSENT != 0) and self.listings[entry.field].role != LENGTH
        batch.size = kept
        return 0
