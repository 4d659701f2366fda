"""Impressions and clicks in JSON straight to packed events, without a dict for each.

This reads only what is ordinary and right. Any other event is read again by json_event.py, which has the last word.
"""

from cpython.conversion cimport PyOS_string_to_double
from libc.math cimport INFINITY, fabs
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport strtoull
from libc.string cimport memcmp, memcpy, memset, strlen, strncmp

from pyfmrt.rows._tokens cimport is_digit

from pyfmrt import limits
from pyfmrt.runtime.feed.listing import MAX_VERSION
from pyfmrt.runtime.wire import records
from pyfmrt.runtime.wire.record_types import RecordType

include "../../data/json_values.pxi"


cdef enum:
    MAX_BYTES = 8192  # of an event's JSON, which packing makes at most three times as long
    MAX_NAMES = 128

cdef enum:  # the keys of an event
    TYPE, ID, TIME, ROW, WEIGHT, SCORE, VERSION, KEYS

cdef const char* NAMES[KEYS]
NAMES[:] = [b'"type"', b'"id"', b'"time"', b'"row"', b'"weight"', b'"score"', b'"version"']
cdef int IMPRESSION = RecordType.IMPRESSION, CLICK = RecordType.CLICK, MAX_ID_BYTES = records.MAX_ID_BYTES
cdef double LARGEST = limits.MAX_MAGNITUDE, LATEST = records.MAX_EVENT_SECONDS
cdef int64_t LAST_VERSION = MAX_VERSION


cdef inline char* _tagged(char* out, int tag, uint64_t bits, int width) noexcept:
    cdef int i
    out[0] = <char>tag
    for i in range(width):
        out[width - i] = <char>(bits >> 8 * i)
    return out + 1 + width


cdef inline char* _with(char* out, const char* data, Py_ssize_t size) noexcept:
    memcpy(out, data, size)
    return out + size


cdef inline char* _double(char* out, double number) noexcept:
    cdef uint64_t bits
    memcpy(&bits, &number, 8)
    return _tagged(out, 0xCB, bits, 8)


cdef inline double _number(Value value) except? -1:
    """Infinite for anything else."""
    cdef char* end
    if value.form == WHOLE:
        return value.whole
    return PyOS_string_to_double(value.start, &end, NULL) if value.form == FRACTION else INFINITY


cdef inline char* _scalar(char* out, Value value) except? NULL:
    cdef Py_ssize_t size = value.end - value.start - 2
    if value.end == NULL or value.form == OTHER:
        return NULL
    if value.form == TEXT:
        out = _tagged(out, 0xA0 | size, 0, 0) if size < 32 else _tagged(out, 0xDA, size, 2)
        return _with(out, value.start + 1, size)
    if value.form == NOTHING or value.form == BOOLEAN:
        return _tagged(out, 0xC0 if value.form == NOTHING else 0xC2 + value.whole, 0, 0)
    if value.form == FRACTION:
        return _double(out, _number(value))
    if 0 <= value.whole < 128:
        return _tagged(out, value.whole, 0, 0)
    return _tagged(out, 0xD2, value.whole, 4) if value.whole == <int>value.whole else _tagged(out, 0xD3, value.whole, 8)


cdef char* _member(char* out, const char** at) except? NULL:
    """A scalar, or a list of them. Moves `at` past it."""
    cdef Value value = _value_at(at[0], 1)
    cdef char* head = out
    cdef int count = 0
    if value.end == NULL or at[0][0] != c'[':
        at[0] = value.end
        return _scalar(out, value)
    out += 3
    while count == 0 or at[0][0] == c',':
        value = _value_at(_after_spaces(at[0] + 1), 2)
        out = _scalar(out, value)
        if out == NULL:
            return NULL
        at[0], count = _after_spaces(value.end), count + 1
    _tagged(head, 0xDC, count, 2)
    at[0] += 1
    return out if (at[0] - 1)[0] == c']' else NULL


cdef inline bint _is_same(Value first, Value second) noexcept:
    cdef Py_ssize_t size = first.end - first.start
    return size == second.end - second.start and first.start[size - 2] == second.start[size - 2] and (
        memcmp(first.start, second.start, size) == 0
    )


cdef inline bint _is(Value value, const char* text) noexcept:
    return value.end - value.start == <Py_ssize_t>strlen(text) and memcmp(value.start, text, strlen(text)) == 0


cdef inline const char* _after_key(const char* at, Value* key) noexcept:
    """From the brace or the comma before it, to its value."""
    key[0] = _value_at(_after_spaces(at + 1), 1)
    if key.end == NULL or key.form != TEXT or _after_spaces(key.end)[0] != c':':
        return NULL
    return _after_spaces(_after_spaces(key.end) + 1)


cdef char* _row(char* out, const char** at) except? NULL:
    """Moves `at` past it."""
    cdef Value[MAX_NAMES] keys
    cdef char* head = out
    cdef int i, count = 0
    out += 3
    while at[0][0] == (c',' if count else c'{') and count < MAX_NAMES:
        at[0] = _after_key(at[0], &keys[count])
        if at[0] == NULL:
            return NULL
        for i in range(count):
            if _is_same(keys[i], keys[count]):
                return NULL
        out = _member(_scalar(out, keys[count]), at)
        if out == NULL:
            return NULL
        at[0], count = _after_spaces(at[0]), count + 1
    _tagged(head, 0xDE, count, 2)
    if count == 0 or at[0][0] != c'}':
        return NULL
    at[0] += 1
    return out


cdef tuple _event(bytes text, double now, bint binary):
    cdef char[3 * MAX_BYTES] row
    cdef char[3 * MAX_BYTES + 512] packed
    cdef Value[KEYS] given
    cdef Value key
    cdef const char* start = text
    cdef const char* at = _after_spaces(start)
    cdef char* row_end = NULL
    cdef int i, seen = 0
    memset(given, 0, sizeof(given))
    for i in range(KEYS):
        given[i].form = NOTHING
    while at[0] == (c',' if seen else c'{'):
        at, i = _after_key(at, &key), 0
        while at != NULL and i < KEYS and not _is(key, NAMES[i]):
            i += 1
        if at == NULL or i == KEYS or seen >> i & 1:
            return None
        if i == ROW:
            row_end = _row(row, &at)
        else:
            given[i] = _value_at(at, 1)
            at = given[i].end
        if at == NULL or (i == ROW and row_end == NULL):
            return None
        at, seen = _after_spaces(at), seen | 1 << i
    if at[0] != c'}' or _after_spaces(at + 1) != start + len(text):
        return None

    cdef bint is_impression = _is(given[TYPE], '"impression"') and row_end != NULL
    cdef bint is_long = given[WEIGHT].form != NOTHING or given[SCORE].form != NOTHING or given[VERSION].form != NOTHING
    cdef bint is_quoted = given[ID].form == TEXT
    cdef Py_ssize_t size = given[ID].end - given[ID].start - 2 * is_quoted
    cdef double time = now if given[TIME].form == NOTHING else _number(given[TIME])
    cdef double weight = 1 if given[WEIGHT].form == NOTHING else _number(given[WEIGHT])
    cdef double score = 0 if given[SCORE].form == NOTHING else _number(given[SCORE])
    if not (
        (is_impression or _is(given[TYPE], '"click"') and seen < 1 << ROW)
        and (is_quoted or given[ID].form == WHOLE and given[ID].start[0] != c'-') and 0 < size <= MAX_ID_BYTES
        and fabs(time) < LATEST and 0 <= weight <= LARGEST and (0 <= score <= 1 if binary else fabs(score) <= LARGEST)
        and given[VERSION].form in (NOTHING, WHOLE) and 0 <= given[VERSION].whole <= LAST_VERSION
    ):
        return None
    cdef int items = 7 if is_long else 3 + is_impression
    cdef char* out = _tagged(packed, 0x90 | items, IMPRESSION if is_impression else CLICK, 1)
    out = _double(_with(_tagged(out, 0xC5, size, 2), given[ID].start + is_quoted, size), time)
    if is_impression:
        out = _with(_tagged(out, 0xC5, row_end - row, 2), row, row_end - row)
    if is_long:
        out = _double(out, weight)
        out = _tagged(out, 0xC0, 0, 0) if given[SCORE].form == NOTHING else _double(out, score)
        out = _tagged(out, 0xC0, 0, 0) if given[VERSION].form == NOTHING else _scalar(out, given[VERSION])
    return packed[:out - packed], given[TIME].form == NOTHING


def packed_events(list page not None, bytes field not None, double latest, double offset, bint binary) -> list:
    """For each entry of a stream: its event and whether the entry's time dated it, or None. No row is checked here.

    An entry is dated by its id, at most at `latest`, plus `offset`.
    """
    cdef bytes entry, text
    cdef list fields
    events = []
    for entry, fields in page:
        event = None
        if len(fields) == 2 and fields[0] == field and len(text := fields[1]) <= MAX_BYTES:
            event = _event(text, min(strtoull(entry, NULL, 10) / 1000.0, latest) + offset, binary)
        try:
            events.append(event if event is None or text.isascii() or text.decode() else None)
        except UnicodeDecodeError:
            events.append(None)
    return events
