"""Encoded rows: entries, and where each row starts."""

cimport cython
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free, qsort, realloc
from libc.string cimport memcpy

from pyfmrt.kernels._types cimport ABSENT, Entry
from pyfmrt.util._platform cimport use_huge_pages_in

from pyfmrt import limits
from pyfmrt.errors import CapacityError, InputError

include "ordering.pxi"

cdef int64_t MAX_TOKENS = limits.MAX_TOKENS


cdef int no_memory(const char* user, int64_t size) except -1 nogil:
    with gil:
        raise CapacityError(f"out of memory: {size:,} bytes are needed for {user.decode()}")


cdef int _too_long() except -1 with gil:
    raise InputError(f"the row has more than {MAX_TOKENS:,} tokens")


cdef int _note_field_number(Batch batch, int64_t field_number) except -1 with gil:
    batch.unknown[field_number] = batch.rows
    return 0


@cython.final
@cython.auto_pickle(False)
cdef class Batch:
    """`unknown` maps each name or field number that the schema lacks to the first row that has it.

    With `marks_absent`, a named field without a value leaves an ABSENT entry.
    """

    def __cinit__(self, bint marks_absent=False):
        self.marks_absent = marks_absent
        self.unknown, self.seen_once = {}, set()
        self._highest_stray = -1
        self._row_capacity = 1
        self.starts = <int64_t*>calloc(2, sizeof(int64_t))
        self.entries = <Entry*>calloc(1, sizeof(Entry))  # memcpy must not be given NULL, even for no bytes
        if self.starts == NULL or self.entries == NULL:
            raise MemoryError

    def __dealloc__(self):
        free(self.entries)
        free(self.starts)

    cpdef void clear(self):
        self.size = self.rows = self.longest = self.unknown_count = 0
        self._highest_stray = -1
        self.has_named_rows = False
        if self.unknown:
            self.unknown.clear()
            self.seen_once.clear()

    cdef int reserve(self, int64_t more) except -1 nogil:
        if self.size + more <= self.capacity:
            return 0
        if self.size - self.starts[self.rows] > MAX_TOKENS:
            _too_long()
        cdef int64_t capacity = max(self.size + more, self.capacity * 2)
        cdef void* entries = realloc(self.entries, capacity * sizeof(Entry))
        if entries == NULL:
            no_memory("these rows", capacity * sizeof(Entry))
        use_huge_pages_in(entries, capacity * sizeof(Entry))  # an epoch reads the rows in random order
        self.entries, self.capacity = <Entry*>entries, capacity
        return 0

    cdef int end_row(self) except -1 nogil:
        cdef void* starts
        if self.size - self.starts[self.rows] > MAX_TOKENS:
            _too_long()
        if self.rows == self._row_capacity:
            starts = realloc(self.starts, (2 * self.rows + 1) * sizeof(int64_t))
            if starts == NULL:
                no_memory("these rows", 2 * self.rows * sizeof(int64_t))
            self.starts, self._row_capacity = <int64_t*>starts, 2 * self.rows
        self.longest = max(self.longest, self.size - self.starts[self.rows])
        self.rows += 1
        self.starts[self.rows] = self.size
        return 0

    cdef void sort_row(self, int64_t first) noexcept nogil:
        sort_entries(self.entries + first, self.size - first)

    cdef int mark_absent(self, int field) except -1 nogil:
        self.reserve(1)
        self.entries[self.size] = Entry(key=0, value=0, field=field, flags=ABSENT)
        self.size += 1
        return 0

    cdef void drop_row(self) noexcept nogil:
        self.size = self.starts[self.rows]

    cdef int note_unknown(self, object name) except -1:
        if name not in self.unknown:
            self.unknown[name] = self.rows
            self.seen_once.add(name)
        elif self.unknown[name] != self.rows:
            self.seen_once.discard(name)
        self.unknown_count += 1
        return 0

    cdef int note_stray(self, int64_t field_number) except -1 nogil:
        """Field numbers are added in order, so only each new highest one is kept."""
        self.unknown_count += 1
        if field_number > self._highest_stray:
            self._highest_stray = field_number
            _note_field_number(self, field_number)
        return 0

    def extend(self, Batch other not None) -> None:
        cdef int64_t row, base = self.size, count = other.rows
        self.seen_once.difference_update(other.unknown)
        self.seen_once.update(other.seen_once.difference(self.unknown))
        for name, first in other.unknown.items():
            self.unknown.setdefault(name, self.rows + first)
        self.unknown_count += other.unknown_count
        self.has_named_rows |= other.has_named_rows
        self.reserve(other.size + 1)
        with nogil:
            memcpy(self.entries + base, other.entries, other.size * sizeof(Entry))
            for row in range(count):
                self.size = base + other.starts[row + 1]
                self.end_row()

    def row(self, int64_t row) -> list:
        """The row's entries as (field, key, value, flags)."""
        if not 0 <= row < self.rows:
            raise IndexError(row)
        return [
            (self.entries[i].field, self.entries[i].key, self.entries[i].value, self.entries[i].flags)
            for i in range(self.starts[row], self.starts[row + 1])
        ]
