"""Rows of built-in types to msgpack, in a third of the library's time. Anything else gives None.

No Python code runs here, so a row cannot change while it is being packed.
"""

from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.dict cimport PyDict_Next
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport PyObject
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy


cdef extern from "Python.h":
    bint PyUnicode_IS_COMPACT_ASCII(object text)
    void* PyUnicode_DATA(object text)
    Py_ssize_t PyUnicode_GET_LENGTH(object text)

cdef enum:
    ROOM = 1 << 14  # bytes, so every length fits 16 bits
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


cdef inline Cursor _value(Cursor at, Cursor end, object value, int depth) noexcept:
    """Where the value ends, or NULL if it is not plain or does not fit."""
    if at == NULL or end - at < WIDEST:
        return NULL
    if type(value) is str and PyUnicode_IS_COMPACT_ASCII(value):
        return _text(at, end, <const char*>PyUnicode_DATA(value), PyUnicode_GET_LENGTH(value))
    return _other(at, end, value, depth)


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
            at = _value(_value(at, end, <object>key, DEEPEST), end, <object>held, depth + 1)
        return at
    if type(value) is list or type(value) is tuple:
        at = _length(at, len(value), FIXARRAY, 15, ARRAY16)
        for item in value:
            at = _value(at, end, item, depth + 1)
        return at
    return NULL


cpdef bytes pack_plain(object value):
    cdef unsigned char[ROOM] room
    cdef Cursor at = _value(room, &room[0] + ROOM, value, 0)
    return None if at == NULL else PyBytes_FromStringAndSize(<char*>room, at - &room[0])


cdef bytes pack_example(int kind, object row, double label, double weight):
    """[kind, label, weight, row]."""
    cdef unsigned char[ROOM] room
    cdef Cursor at = _integer(_tagged(room, FIXARRAY | 4, 0, 0), kind)
    at = _integer(at, <int64_t>label) if label == 0 or label == 1 else _double(at, label)
    at = _integer(at, 1) if weight == 1 else _double(at, weight)
    at = _value(at, &room[0] + ROOM, row, 0)
    return None if at == NULL else PyBytes_FromStringAndSize(<char*>room, at - &room[0])
