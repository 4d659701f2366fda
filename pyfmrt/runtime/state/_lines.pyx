"""Stored events to the outcome log's lines of JSON."""

from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_Resize
from cpython.conversion cimport PyOS_double_to_string
from cpython.mem cimport PyMem_Free
from libc.math cimport fabs, frexp, isfinite, ldexp
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcmp, memcpy, memset, strlen

from pyfmrt.runtime.wire._reading cimport (
    ARRAY, BINARY, BOOLEAN, FLOAT, MAP, NIL, SIGNED, TEXT, UNSIGNED, Bytes, Event, Item, read_event, read_item,
)

from pyfmrt import limits


cdef extern from *:
    ctypedef uint64_t uint128_t "unsigned __int128"

cdef enum:
    WIDEST = 26  # of a number
    MAX_DEPTH = 64

OWN_COLUMNS = ("label", "weight", "_time", "_id", "_score", "_version")
LABEL_WIDTH = WIDEST
cdef double LARGEST = limits.MAX_MAGNITUDE


cdef inline char* _put(char* out, const char* text) noexcept:
    memcpy(out, text, strlen(text))
    return out + strlen(text)


cdef inline char* _digits(char* out, uint64_t number, int least) noexcept:
    cdef char[48] room
    cdef int count = 0
    while number or count < least:
        count += 1
        room[24 - count] = 48 + number % 10
        number //= 10
    memcpy(out, &room[24 - count], 24)
    return out + count


cdef char* _real(char* out, double number) noexcept:
    """Text that reads back as the same number. Python's own printer would take longer than learning the row."""
    cdef int exponent, decimals = 6
    cdef double size = fabs(number)
    cdef uint64_t whole, fraction
    cdef uint128_t exact
    cdef char* text
    if not isfinite(number):
        return _put(out, "null")
    if size and not 0.01 <= size < 1e15 and not (1e-4 <= size < 1 and <uint64_t>(size * 1e6 + 0.5) / 1e6 == size):
        if 1e-4 <= size < 1:
            return _small(out, number)
        try:
            text = PyOS_double_to_string(number, c'r', 0, 0, NULL)
        except MemoryError:
            return _put(out, "null")
        out = _put(out, text)
        PyMem_Free(text)
        return out
    out[0] = c'-'
    out += number < 0
    whole = <uint64_t>size
    fraction = <uint64_t>((size - whole) * 1e6 + 0.5)
    if size >= 9e9 or fraction == 1_000_000 or (whole * 1_000_000 + fraction) / 1e6 != size:
        exact = <uint64_t>ldexp(frexp(size - whole, &exponent), 53)
        if whole < 1_000_000_000:
            fraction, decimals = (exact * <uint64_t>10_000_000_000_000_000_000ULL) >> (53 - exponent), 19
        else:
            fraction, decimals = (exact * 1_000_000_000) >> (53 - exponent), 9
    while decimals > 1 and fraction % 10 == 0:
        fraction, decimals = fraction // 10, decimals - 1
    return _digits(_put(_digits(out, whole, 1), "."), fraction, decimals)


cdef char* _small(char* out, double number) noexcept:
    """From 1e-4 to 1e-2, as most scores are."""
    cdef int exponent
    cdef uint128_t exact = <uint64_t>ldexp(frexp(fabs(number), &exponent), 53)
    exact = (exact * <uint64_t>10_000_000_000_000_000_000ULL * 100) >> (53 - exponent)
    out[0] = c'-'
    return _digits(_put(out + (number < 0), "0."), <uint64_t>exact, 21)


cdef inline char* _number(char* out, double number) noexcept:
    if number == 0 or number == 1:
        out[0] = 48 + <int>number
        return out + 1
    return _real(out, number)


cdef inline char* _text(char* out, const Item* item) noexcept:
    """NULL for bytes that may not be UTF-8."""
    cdef int64_t i, size = item.number
    cdef const char* data = item.data
    cdef unsigned char c
    out[0] = c'"'
    out += 1
    for i in range(size):
        c = data[i]
        if 32 <= c < 128 and c != c'"' and c != c'\\':
            out[0] = c
            out += 1
        elif c < 128:
            out = _put(out, "\\u00")
            out[0], out[1] = 48 + (c >> 4), (c & 15) + (48 if c & 15 < 10 else 87)
            out += 2
        elif item.type == BINARY:
            return NULL
        else:
            out[0] = c
            out += 1
    out[0] = c'"'
    return out + 1


cdef inline bint _is(const Item* name, const char* text) noexcept:
    return name.number == <int64_t>strlen(text) and memcmp(name.data, text, strlen(text)) == 0


cdef inline bint _is_own(const Item* name) noexcept:
    return (
        _is(name, "label") or _is(name, "weight") or _is(name, "_time") or _is(name, "_id") or _is(name, "_score")
        or _is(name, "_version")
    )


cdef char* _value(char* out, Bytes* at, Bytes end, int depth) noexcept:
    """NULL for what JSON cannot hold as it is."""
    cdef Item item, name
    cdef int64_t i
    at[0] = read_item(at[0], end, &item)
    if at[0] == NULL or out == NULL or depth > MAX_DEPTH:
        return NULL
    if item.type == TEXT or item.type == BINARY:
        return _text(out, &item)
    if item.type == SIGNED and item.number < 0:
        return _digits(_put(out, "-"), -<uint64_t>item.number, 1)
    if item.type == SIGNED or item.type == UNSIGNED:
        return _digits(out, item.number, 1)
    if item.type == FLOAT:
        return _real(out, item.real)
    if item.type == NIL or item.type == BOOLEAN:
        return _put(out, "null" if item.type == NIL else "true" if item.number else "false")
    out = _put(out, "[" if item.type == ARRAY else "{")
    for i in range(item.number):
        if i:
            out = _put(out, ",")
        if item.type == MAP:
            at[0] = read_item(at[0], end, &name)
            if at[0] == NULL or name.type != TEXT:
                return NULL
            out = _put(_text(out, &name), ":")
        out = _value(out, at, end, depth + 1)
        if out == NULL:
            return NULL
    return _put(out, "]" if item.type == ARRAY else "}")


cdef char* _line(char* out, const Event* event, double label, bint padded) noexcept:
    cdef Item row, name
    cdef Bytes end = <Bytes>event.row.data + event.row.number
    cdef Bytes at = read_item(<Bytes>event.row.data, end, &row)
    cdef char* start = _put(out, '{"label":')
    if row.type != MAP:
        return NULL
    out = _number(start, label)
    if padded and out < start + WIDEST:
        memset(out, c' ', start + WIDEST - out)
        out = start + WIDEST
    out = _real(_put(_number(_put(out, ',"weight":'), event.weight), ',"_time":'), event.time)
    out = _text(_put(out, ',"_id":'), &event.id) if event.id.number else _put(out, ',"_id":null')
    if out == NULL:
        return NULL
    out = _put(_real(_put(out, ',"_score":'), event.score), ',"_version":')
    out = _put(out, "null") if event.version < 0 else _digits(out, event.version, 1)
    for _ in range(row.number):
        at = read_item(at, end, &name)
        if at == NULL or name.type != TEXT or _is_own(&name):
            return NULL
        out = _value(_put(_text(_put(out, ","), &name), ":"), &at, end, 0)
        if out == NULL:
            return NULL
    return _put(out, "}\n")


def render(
    const unsigned char[::1] events, const int64_t[::1] places, const double[::1] labels, bint padded,
    Py_ssize_t start, Py_ssize_t stop, bytearray lines not None, int64_t[::1] starts,
) -> int:
    """Appends lines, noting where each starts, and returns the first row that needs Python, or else `stop`."""
    cdef Py_ssize_t i, used = len(lines), most
    cdef Event event
    cdef char* out
    for i in range(start, stop):
        event.row.data = NULL
        if read_event(&events[0] + places[i], &events[0] + places[i + 1], LARGEST, &event) == NULL:
            break
        most = used + 8 * (places[i + 1] - places[i]) + 512
        if most > len(lines):
            PyByteArray_Resize(lines, most + 2 * (places[stop] - places[i]))
        out = NULL if event.row.data == NULL else _line(PyByteArray_AS_STRING(lines) + used, &event, labels[i], padded)
        if out == NULL:
            break
        starts[i], used = used, out - PyByteArray_AS_STRING(lines)
    else:
        i = stop
    PyByteArray_Resize(lines, used)
    return i
