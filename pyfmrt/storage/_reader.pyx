"""The reader of model files and deltas, for Python. The included files do the work, and the C library has them too."""

cimport cython
from cpython.buffer cimport PyBUF_WRITE
from cpython.exc cimport PyErr_CheckSignals
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.float cimport FLT_MAX
from libc.math cimport INFINITY, NAN, isnan, ldexp
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memcmp, memcpy, memset, strlen

from pyfmrt.kernels._types cimport FLOAT16, FLOAT32, INT8, NO_FIELD, vector_bytes
from pyfmrt.table._index cimport (
    NO_SLOT, Bucket, Index, Probe, buckets_of, find, link_of, mix64, open_flat_index, place, search, start_of,
)
from pyfmrt.table._table cimport (
    ERASED, MAX_CHUNKS, Chunk, Patch, Store, Table, copy_weights, is_slot, patched_slot, visible_row, weight_stride,
)
from pyfmrt.util._platform cimport add_ordered, map_pages, prefetch, store_u32, use_huge_pages

import io

import numpy as np

from pyfmrt.errors import CapacityError, ModelFileError
from pyfmrt.table.layout import STORAGE_TYPES

include "faults.pxi"
include "msgpack.pxi"
include "frame.pxi"
include "arrays.pxi"
include "flat_tables.pxi"

VERSION = FORMAT_VERSION


cdef int _raise(Fault* fault) except -1:
    if fault.code:
        raise (CapacityError if fault.code == FAULT_NO_MEMORY else ModelFileError)(fault.message.decode())
    return 0


cdef inline Fault _no_fault() noexcept:
    cdef Fault fault
    fault.code = 0
    return fault


def is_container(bytes start not None) -> bool:
    return has_magic(start, len(start))


@cython.final
@cython.auto_pickle(False)
cdef class Checker:
    """Checks the arrays of the model that has this header."""

    cdef RowFormat _format
    cdef bytes _live

    def __cinit__(self, header):
        settings, self._live = header.settings, bytes([field.name is not None for field in header.schema.fields])
        self._format = RowFormat(
            k=settings.k, padded_k=settings.padded_k, columns=settings.columns(header.schema),
            storage=STORAGE_TYPES[header.dtype].number, fields=len(self._live), live=self._live,
        )

    def features(self, const unsigned char[::1] index, int64_t count) -> tuple:
        """Each row's key and field."""
        cdef Fault fault = _no_fault()
        cdef uint64_t[::1] keys = np.empty(count + 1, np.uint64)
        cdef uint16_t[::1] fields = np.empty(count + 1, np.uint16)
        if index.shape[0] != index_buckets(count) * <int64_t>sizeof(Bucket):
            raise ValueError("this is not the index of so many features")
        with nogil:
            check_index(<const Bucket*>&index[0], count, &self._format, &keys[0], &fields[0], &fault)
        _raise(&fault)
        return np.asarray(keys)[:count], np.asarray(fields)[:count]

    def weights(self, records):
        cdef const unsigned char[::1] rows = records.view(np.uint8)
        cdef Fault fault = _no_fault()
        with nogil:
            if rows.shape[0]:
                check_weights(<const char*>&rows[0], rows.shape[0] // stride_of(&self._format), &self._format, &fault)
        _raise(&fault)
        return records

    def state(self, records):
        """Refuses optimiser state that is not finite, or that a step could not divide by."""
        cdef Fault fault = _no_fault()
        cdef Part part
        for name in records.dtype.names:
            numbers = records[name]
            if numbers.dtype != np.float32 or numbers.size == 0:
                continue
            part = Part(
                first=<const char*><uint64_t>numbers.ctypes.data, rows=len(numbers), stride=numbers.strides[0],
                numbers=numbers.size // len(numbers), storage=FLOAT32,
            )
            least = 0 if name.endswith(("_square", "_squares", "_reference", "_count")) else -FLT_MAX
            shown = name.replace("_", " ").encode()
            check_numbers(part, 1e-30 if name.endswith(("_sum", "_sums")) else least, shown, &fault)
            if name == "vector_means":
                check_padding(part, &self._format, &fault)
        _raise(&fault)
        return records


cdef int _read_file(void* source, char* out, int64_t size, int64_t start, Fault* fault) noexcept nogil:
    with gil:
        try:
            PyErr_CheckSignals()
            (<FileFrame>source)._file.seek(start)
            if (<FileFrame>source)._file.readinto(PyMemoryView_FromMemory(out, size, PyBUF_WRITE)) != size:
                refuse_file(fault, "it was cut short while being read")
        except BaseException as error:
            (<FileFrame>source)._errors.append(error)
            fail(fault, FAULT_CANNOT_READ, "it cannot be read")
    return fault.code


@cython.final
@cython.auto_pickle(False)
cdef class FileFrame:
    """An open file whose header is whole. An array is the dict of an `Array`. Errors do not name the file."""

    cdef Frame _frame
    cdef object _file
    cdef list _errors  # what the file raised
    cdef readonly int version
    cdef readonly int64_t size

    def __cinit__(self, file):
        cdef Fault fault = _no_fault()
        self._file, self._errors, self.size = file, [], file.seek(0, io.SEEK_END)
        self._frame.read, self._frame.source, self._frame.size = _read_file, <void*>self, self.size
        read_frame(&self._frame, &fault)
        self._raise(&fault)
        self.version = self._frame.version

    def __dealloc__(self):
        free(self._frame.head)

    cdef int _raise(self, Fault* fault) except -1:
        if self._errors:
            raise self._errors.pop()
        return _raise(fault)

    def packed_header(self) -> bytes:
        return self._frame.head[self._frame.header_start:self._frame.header_stop]

    def find(self, str name not None, int64_t rows, int64_t row_bytes, bint is_one_chunk) -> dict:
        cdef Fault fault = _no_fault()
        cdef Array array = find_array(&self._frame, "", name.encode(), rows, row_bytes, is_one_chunk, &fault)
        self._raise(&fault)
        return array

    def check_layout(self, uint64_t arrays) -> None:
        cdef Fault fault = _no_fault()
        if member(self._frame.header, "arrays").count != arrays:
            _does_not_fit(&fault)
        check_layout(&self._frame, &fault)
        self._raise(&fault)

    def verify(self) -> None:
        cdef Fault fault = _no_fault()
        with nogil:
            verify_checksum(&self._frame, &fault)
        self._raise(&fault)

    def read_rows(self, Array array, int64_t first, unsigned char[::1] out) -> None:
        """As many as fill `out`."""
        cdef Fault fault = _no_fault()
        if out.shape[0]:
            read_rows(&self._frame, &array, first, out.shape[0] // array.row_bytes, <char*>&out[0], &fault)
        self._raise(&fault)

    def lineage(self) -> tuple:
        cdef Fault fault = _no_fault()
        cdef uint64_t lineage[2]
        read_lineage(&self._frame, lineage, &fault)
        self._raise(&fault)
        return lineage[0], lineage[1]

    def changes(self, str prefix not None, header, int64_t changed, int64_t erased):
        cdef Fault fault = _no_fault()
        cdef Checker checker = Checker(header)
        cdef DeltaRows rows = DeltaRows()
        cdef bytes encoded = prefix.encode()
        cdef const char* start = encoded
        rows._changes.changed, rows._changes.erased, rows._format = changed, erased, checker._format
        with nogil:
            read_changes(&self._frame, start, &checker._format, &rows._changes, &fault)
        self._raise(&fault)
        return rows


@cython.final
@cython.auto_pickle(False)
cdef class DeltaRows:
    """The rows that a delta changes or erases in one model."""

    cdef Changes _changes
    cdef RowFormat _format

    def __dealloc__(self):
        free(self._changes.keys)

    def laid_over(self, Table parent not None):
        """The next version of a read-only table."""
        cdef Fault fault = _no_fault()
        cdef Table table = Table(self._format.padded_k, self._format.storage)
        if not parent.store.read_only or (parent.store.k, parent.store.storage) != (table.store.k, table.store.storage):
            raise ValueError("these rows do not fit this table")
        table._buffers = parent._buffers
        with nogil:
            open_patched_store(&table.store, &parent.store, &self._changes, &fault)
        _raise(&fault)
        return table


def flat_table(
    int k, int columns, int storage, const unsigned char[::1] index, const unsigned char[::1] weights, int64_t count,
    int64_t chunk_rows, int64_t chunk_step=0,
):
    """A read-only table over a model file's arrays. Without `chunk_step`, nothing lies between the chunks."""
    cdef Fault fault = _no_fault()
    cdef Table table = Table(k, storage)
    cdef int64_t stride = weight_stride(columns * k, storage)
    cdef int64_t gap = chunk_step - chunk_rows * stride if chunk_step else 0
    cdef Array array = Array(
        rows=count, row_bytes=stride, chunk_rows=chunk_rows, start=0, chunk_step=chunk_rows * stride + gap, end=0
    )
    if index.shape[0] != index_buckets(count) * <int64_t>sizeof(Bucket) or <uint64_t>&index[0] % 64:
        raise ValueError("an index must be aligned, and of its features' size")
    if count and weights.shape[0] < (count - 1) // chunk_rows * gap + count * stride:
        raise ValueError("these are not the weights of so many features")
    table._buffers = [index, weights]
    open_flat_store(
        &table.store, <const Bucket*>&index[0], <const char*>&weights[0] if count else NULL, &array, columns, &fault
    )
    _raise(&fault)
    return table
