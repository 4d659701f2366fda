"""The latest rows of a switch, in bounded memory. The switch's lock guards it."""

cimport cython
from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from pyfmrt.kernels._types cimport Entry

import numpy as np

from pyfmrt.table.layout import ENTRY

MAX_ROWS, MAX_ENTRIES = WINDOW_ROWS, WINDOW_ENTRIES


@cython.final
@cython.auto_pickle(False)
cdef class Window:
    def __dealloc__(self):
        cdef int64_t row
        for row in range(WINDOW_ROWS):
            free(self._rows[row].entries)

    cdef void push(self, const Entry* entries, int64_t count) noexcept nogil:
        """A row that finds no memory is only counted: the window is a sample."""
        cdef WindowRow oldest
        self.seen += 1
        cdef Entry* copy = <Entry*>malloc(count * sizeof(Entry)) if 0 < count <= WINDOW_ENTRIES else NULL
        if copy == NULL:
            return
        memcpy(copy, entries, count * sizeof(Entry))
        while self.rows and (self.rows == WINDOW_ROWS or self.size + count > WINDOW_ENTRIES):
            oldest = self._rows[self._first]
            self._rows[self._first] = WindowRow(entries=NULL, count=0)
            self._first, self.rows, self.size = (self._first + 1) % WINDOW_ROWS, self.rows - 1, self.size - oldest.count
            free(oldest.entries)
        self._rows[(self._first + self.rows) % WINDOW_ROWS] = WindowRow(entries=copy, count=count)
        self.rows, self.size = self.rows + 1, self.size + count

    def extend(self, const unsigned char[::1] entries, const int64_t[::1] lengths) -> None:
        """Adds rows, given as the bytes of their ENTRY records and the length of each."""
        cdef int64_t row, at = 0
        for row in range(lengths.shape[0]):
            if not 0 < lengths[row] <= (entries.shape[0] - at) // <int64_t>sizeof(Entry):
                raise ValueError("these lengths do not fit these entries")
            self.push(<const Entry*>&entries[at], lengths[row])
            at += lengths[row] * sizeof(Entry)

    def contents(self) -> tuple:
        """A copy of the entries, oldest first, and each row's length."""
        cdef WindowRow* kept
        cdef int64_t row, at = 0
        cdef int64_t[::1] lengths = np.zeros(self.rows, np.int64)
        for row in range(self.rows):
            lengths[row] = self._rows[(self._first + row) % WINDOW_ROWS].count
        entries = np.empty(np.sum(lengths), ENTRY)
        cdef unsigned char[::1] out = entries.view(np.uint8)
        for row in range(self.rows):
            kept = &self._rows[(self._first + row) % WINDOW_ROWS]
            if kept.count:  # 0 only after a fork that came in the middle of `push`
                memcpy(&out[at], kept.entries, kept.count * sizeof(Entry))
                at += kept.count * sizeof(Entry)
        return entries, np.asarray(lengths)
