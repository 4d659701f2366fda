"""Rows of built-in types to msgpack, straight into the journal's buffer. The library packs the rest.

No Python code runs here, so a row cannot change while it is being packed.
"""

cimport cython
from cpython.bytearray cimport PyByteArray_AS_STRING
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.dict cimport PyDict_Next
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport PyObject
from cpython.tuple cimport PyTuple_GET_ITEM
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from pyfmrt.util._platform cimport prefetch

from pyfmrt.runtime.wire.record_types import RecordType


cdef extern from "Python.h":
    bint PyUnicode_CheckExact(PyObject* value)
    bint PyUnicode_IS_COMPACT_ASCII(PyObject* text)
    int PyUnicode_Compare(object left, object right)
    void* PyUnicode_DATA(PyObject* text)
    Py_ssize_t PyUnicode_GET_LENGTH(PyObject* text)

cdef enum:
    ROOM = 1 << 14  # bytes, so every length fits 16 bits
    KEPT_BYTES = 1 << 18
    MAX_NAMES = 512
    WIDEST = 9  # a tag and a 64-bit number
    DEEPEST = 2  # a row, and the tokens of one field

cdef enum:  # msgpack's tags
    FIXMAP = 0x80
    FIXARRAY = 0x90
    FIXSTR = 0xA0
    NIL = 0xC0
    FALSE_TAG = 0xC2
    FLOAT64 = 0xCB
    INT32 = 0xD2
    INT64 = 0xD3
    STR16 = 0xDA
    ARRAY16 = 0xDC
    MAP16 = 0xDE

ctypedef unsigned char* Cursor

cdef int LEARN = RecordType.LEARN, LEARN_VALUES = RecordType.LEARN_VALUES


cdef inline Cursor _tagged(Cursor at, int tag, uint64_t bits, int width) noexcept:
    cdef int i
    at[0] = tag
    for i in range(width):
        at[width - i] = <unsigned char>(bits >> (8 * i))
    return at + 1 + width


cdef inline Cursor _length(Cursor at, Py_ssize_t length, int short_tag, int longest_short, int long_tag) noexcept:
    return _tagged(at, short_tag | length, 0, 0) if length <= longest_short else _tagged(at, long_tag, length, 2)


cdef inline Cursor _double(Cursor at, double number) noexcept:
    cdef uint64_t bits
    memcpy(&bits, &number, 8)
    return _tagged(at, FLOAT64, bits, 8)


cdef inline Cursor _integer(Cursor at, int64_t number) noexcept:
    if 0 <= number < 128:
        return _tagged(at, number, 0, 0)
    return _tagged(at, INT32, number, 4) if number == <int>number else _tagged(at, INT64, number, 8)


cdef inline Cursor _text(Cursor at, Cursor end, const char* data, Py_ssize_t size) noexcept:
    if size + WIDEST > end - at:
        return NULL
    at = _length(at, size, FIXSTR, 31, STR16)
    memcpy(at, data, size)
    return at + size


cdef inline Cursor _ascii(Cursor at, Cursor end, const char* data, Py_ssize_t size) noexcept:
    """A short token is moved as one word, read so that it ends with the text and begins in the object's header."""
    cdef uint64_t word
    if size > 8:
        return _text(at, end, data, size)
    memcpy(&word, data + size - 8, 8)
    word >>= (64 - 8 * size) & 63
    at[0] = FIXSTR | size
    memcpy(at + 1, &word, 8)
    return at + 1 + size


cdef inline Cursor _value(Cursor at, Cursor end, PyObject* value, int depth) noexcept:
    """Where the value ends, or NULL if it is not plain or does not fit."""
    if at == NULL or end - at < WIDEST:
        return NULL
    if PyUnicode_CheckExact(value) and PyUnicode_IS_COMPACT_ASCII(value):
        return _ascii(at, end, <const char*>PyUnicode_DATA(value), PyUnicode_GET_LENGTH(value))
    return _other(at, end, <object>value, depth)


cdef Cursor _other(Cursor at, Cursor end, object value, int depth) noexcept:
    cdef Py_ssize_t size = 0
    cdef const char* data
    cdef int overflow
    cdef int64_t number
    cdef PyObject* key
    cdef PyObject* held
    if type(value) is int:
        number = PyLong_AsLongLongAndOverflow(value, &overflow)
        return NULL if overflow else _integer(at, number)
    if type(value) is float:
        return _double(at, PyFloat_AS_DOUBLE(value))
    if value is None:
        return _tagged(at, NIL, 0, 0)
    if type(value) is bool:
        return _tagged(at, FALSE_TAG + (value is True), 0, 0)
    if type(value) is str:
        try:
            data = PyUnicode_AsUTF8AndSize(value, &size)
        except (UnicodeEncodeError, MemoryError):
            return NULL
        return _text(at, end, data, size)
    if depth == DEEPEST:
        return NULL
    if type(value) is dict:
        at = _length(at, len(<dict>value), FIXMAP, 15, MAP16)
        while at != NULL and PyDict_Next(value, &size, &key, &held):
            at = _value(_value(at, end, key, DEEPEST), end, held, depth + 1)
        return at
    if type(value) is list or type(value) is tuple:
        at = _length(at, len(value), FIXARRAY, 15, ARRAY16)
        for item in value:
            at = _value(at, end, <PyObject*>item, depth + 1)
        return at
    return NULL


def pack_plain(value):
    """None if the value is not plain, or is long."""
    cdef unsigned char[ROOM] room
    cdef Cursor at = _value(room, &room[0] + ROOM, <PyObject*>value, 0)
    return None if at == NULL else PyBytes_FromStringAndSize(<char*>room, at - &room[0])


cdef inline Cursor _example(Cursor at, int kind, double label, double weight) noexcept:
    """[kind, label, weight, and then comes the row."""
    at = _integer(_tagged(at, FIXARRAY | 4, 0, 0), kind)
    at = _integer(at, <int64_t>label) if label == 0 or label == 1 else _double(at, label)
    return _integer(at, 1) if weight == 1 else _double(at, weight)


cdef inline bint _is_same_name(object name, object known) noexcept:
    return type(name) is str and type(known) is str and PyUnicode_Compare(name, known) == 0


cdef inline Cursor _values(Cursor at, Cursor end, dict row, tuple names) noexcept:
    """NULL unless the row has just these names, in this order."""
    cdef PyObject* values[MAX_NAMES]
    cdef PyObject* name
    cdef Py_ssize_t i, place = 0, count = len(names)
    if len(row) != count:
        return NULL
    for i in range(count):
        PyDict_Next(row, &place, &name, &values[i])
        prefetch(values[i])
        prefetch(<char*>values[i] + 56)
        if name != PyTuple_GET_ITEM(names, i) and not _is_same_name(<object>name, names[i]):
            return NULL
    at = _length(at, count, FIXARRAY, 15, ARRAY16)
    for i in range(count):
        at = _value(at, end, values[i], 1)
    return at


@cython.final
@cython.auto_pickle(False)
cdef class Pending:
    """Journal records that are in no block yet. Once they take `limit` bytes, the owner has work to do."""

    def __cinit__(self, Py_ssize_t limit):
        self._buffer, self.limit = bytearray(), limit

    cdef unsigned char* _room(self) except NULL:
        """Where the next record goes, with ROOM bytes after it."""
        if len(self._buffer) < self.size + ROOM:
            self._buffer.extend(bytes(2 * ROOM))
        return <Cursor>PyByteArray_AS_STRING(self._buffer) + self.size

    cdef int add_example(self, object row, double label, double weight) except -1:
        """False if the row is not plain, or is long."""
        cdef Cursor start = self._room(), at = NULL
        if self._names is not None and type(row) is dict:
            at = _values(_example(start, LEARN_VALUES, label, weight), start + ROOM, <dict>row, self._names)
        if at != NULL:
            self.size += at - start
            return True
        self._names = None
        names = tuple(<dict>row) if type(row) is dict and len(<dict>row) <= MAX_NAMES else None
        start = self._room()  # again: making the tuple may have run a finaliser
        at = _value(_example(start, LEARN, label, weight), start + ROOM, <PyObject*>row, 0)
        if at != NULL:
            self._names = names
            self.size += at - start
        return at != NULL

    cdef void take_back(self, Py_ssize_t size) noexcept:
        self.size, self._names = min(size, self.size), None

    cpdef add(self, bytes record):
        """Not for an example, unless `add_example` has just declined it."""
        self._buffer[self.size:self.size + len(record)] = record
        self.size += len(record)

    def take(self) -> bytes:
        records = PyBytes_FromStringAndSize(PyByteArray_AS_STRING(self._buffer), self.size)
        del self._buffer[KEPT_BYTES:]
        self.size, self._names = 0, None
        return records
