"""Copies of some features' weights, side by side, so that ranking reads memory in order.

In the table an item lies among users and contexts, in a row that is not aligned.
"""

cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memset

from pyfmrt.kernels._types cimport Entry, FeatureRows
from pyfmrt.table._index cimport find
from pyfmrt.table._table cimport Store, is_slot, weights_of
from pyfmrt.util._platform cimport map_pages, unmap_pages, use_huge_pages

from pyfmrt.errors import CapacityError


cdef enum:
    HUGE_PAGE = 1 << 21


cdef void _release(void* area, int64_t size) noexcept:
    if size >= HUGE_PAGE:
        unmap_pages(area, size)
    else:
        free(area)


@cython.final
@cython.auto_pickle(False)
cdef class Buffer:
    """Memory that starts on a cache line, and keeps its contents as it grows."""

    def __dealloc__(self):
        _release(self._area, self._size)

    cdef int reserve(self, int64_t size) except -1:
        if size <= self._size:
            return 0
        size = max(size, self._size * 2)
        cdef void* area = map_pages(size) if size >= HUGE_PAGE else malloc(size + 64)
        if area == NULL:
            raise CapacityError(f"out of memory: the recommender needs {size:,} bytes more")
        cdef void* data = <void*>((<uint64_t>area + 63) & ~<uint64_t>63)
        if size >= HUGE_PAGE:
            use_huge_pages(area, size, True)
        if self._size:
            memcpy(data, self.data, self._size)
        _release(self._area, self._size)
        self._area, self.data, self._size = area, data, size
        return 0


@cython.final
@cython.auto_pickle(False)
cdef class VectorCache:
    def __cinit__(self, int64_t k):
        self.k, self.row_of = k, {}
        self._features, self._vectors, self._linear = Buffer(), Buffer(), Buffer()

    cdef FeatureRows rows(self) noexcept nogil:
        return FeatureRows(vectors=<const float*>self._vectors.data, linear=<const float*>self._linear.data)

    cdef Entry* feature(self, int64_t row) noexcept nogil:
        return <Entry*>self._features.data + row

    cdef int64_t admit(self, const Store* store, Entry feature) except -1:
        """The feature's row, which is added if need be."""
        known = self.row_of.get(feature.key)
        if known is not None:
            return known
        cdef int64_t row = self.count
        self._features.reserve((row + 1) * sizeof(Entry))
        self._vectors.reserve((row + 1) * self.k * sizeof(float))
        self._linear.reserve((row + 1) * sizeof(float))
        self.row_of[feature.key] = row
        self.feature(row)[0] = feature
        self.refresh(store, row)
        self.count += 1
        return row

    cdef int drop(self, int64_t row) except -1:
        """The last row takes its place."""
        cdef int64_t last = self.count - 1
        cdef float* vectors = <float*>self._vectors.data
        self.row_of[self.feature(last).key] = row
        del self.row_of[self.feature(row).key]
        if row != last:
            self.feature(row)[0] = self.feature(last)[0]
            (<float*>self._linear.data)[row] = (<float*>self._linear.data)[last]
            memcpy(vectors + row * self.k, vectors + last * self.k, self.k * sizeof(float))
        self.count = last
        return 0

    cdef void refresh(self, const Store* store, int64_t row) noexcept nogil:
        """A feature that was never learned is all zeros."""
        cdef uint32_t slot = find(&store.index, self.feature(row).key)
        cdef float* vector = <float*>self._vectors.data + row * self.k
        cdef float* linear = <float*>self._linear.data + row
        if is_slot(store, slot):
            memcpy(vector, weights_of(store, slot), self.k * sizeof(float))
            linear[0] = (<const float*>weights_of(store, slot))[self.k]
        else:
            memset(vector, 0, self.k * sizeof(float))
            linear[0] = 0
