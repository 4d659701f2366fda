# Reads msgpack in place, so that an event reaches the weights without becoming Python objects.
# Each function returns where its item ends, or NULL if the bytes are not such an item. A NULL is passed on.

from libc.math cimport NAN
from libc.stdint cimport int8_t, int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

ctypedef const unsigned char* Bytes

cdef enum ItemType:
    NIL
    BOOLEAN
    SIGNED
    UNSIGNED  # above the signed numbers
    FLOAT
    TEXT
    BINARY
    ARRAY
    MAP

cdef enum:  # as in record_types.py
    IMPRESSION = 1
    CLICK = 2
    OUTCOME = 25
    LABEL = 26
    MAX_ID_BYTES = 256

cdef struct Item:
    ItemType type
    int64_t number  # a whole number, a boolean, or a length. The contents of an array or a map follow it
    double real
    const char* data

cdef struct Event:
    int type
    Item id  # of length 0 for a label that has none
    Item row  # of an impression or a label
    Item name  # of an outcome
    double time
    double value  # of an outcome or a label
    double weight
    double score  # or NaN
    int64_t version  # or -1


cdef inline uint64_t _big_endian(Bytes at, int width) noexcept nogil:
    cdef uint64_t bits = 0
    cdef int i
    for i in range(width):
        bits = bits << 8 | at[i]
    return bits


cdef inline Bytes _contents(Bytes at, Bytes end, Item* item) noexcept nogil:
    item.data = <const char*>at
    if item.number > end - at:
        return NULL
    return at + item.number if item.type <= BINARY else at


cdef inline Bytes read_item(Bytes at, Bytes end, Item* item) noexcept nogil:
    cdef int tag, width
    cdef uint64_t bits
    cdef uint32_t half
    cdef float single
    item[0] = Item(NIL, 0, 0, NULL)
    if at == NULL or at >= end:
        return NULL
    tag = at[0]
    at += 1
    if tag >> 5 == 5:
        item.type, item.number = TEXT, tag & 31
        return _contents(at, end, item)
    if tag < 0x80 or tag >= 0xE0:
        item.type, item.number = SIGNED, <int8_t>tag
        return at
    if tag < 0xA0:
        item.type, item.number = MAP if tag < 0x90 else ARRAY, tag & 15
        return _contents(at, end, item)
    if tag == 0xC0 or tag == 0xC2 or tag == 0xC3:
        item.type, item.number = NIL if tag == 0xC0 else BOOLEAN, tag & 1
        return at
    if tag == 0xCB:
        if end - at < 8:
            return NULL
        item.type, bits = FLOAT, _big_endian(at, 8)
        memcpy(&item.real, &bits, 8)
        return at + 8
    if 0xC4 <= tag <= 0xC6:
        item.type, width = BINARY, 1 << (tag - 0xC4)
    elif 0xD9 <= tag <= 0xDB:
        item.type, width = TEXT, 1 << (tag - 0xD9)
    elif tag >= 0xDC:
        item.type, width = ARRAY if tag < 0xDE else MAP, 2 << (tag & 1)
    elif 0xCA <= tag <= 0xD3:
        item.type, width = FLOAT if tag == 0xCA else SIGNED, 1 << (tag & 3)
    else:
        return NULL
    if end - at < width:
        return NULL
    item.number = <int64_t>_big_endian(at, width)
    if item.type >= TEXT:
        return _contents(at + width, end, item)
    if tag == 0xCA:
        half = <uint32_t>item.number
        memcpy(&single, &half, 4)
        item.real = single
    elif tag == 0xCF and item.number < 0:
        item.type = UNSIGNED
    elif 0xD0 <= tag <= 0xD2:
        item.number = <int64_t>(<uint64_t>item.number << (64 - 8 * width)) >> (64 - 8 * width)
    return at + width


cdef inline Bytes _read_number(Bytes at, Bytes end, double low, double high, double* number) noexcept nogil:
    cdef Item item
    at = read_item(at, end, &item)
    if at == NULL or (item.type != FLOAT and item.type != SIGNED):
        return NULL
    number[0] = item.real if item.type == FLOAT else item.number
    return at if low <= number[0] <= high else NULL


cdef inline Bytes _read_as(Bytes at, Bytes end, ItemType wanted, int64_t longest, Item* item) noexcept nogil:
    at = read_item(at, end, item)
    return at if at != NULL and item.type == wanted and 0 <= item.number <= longest else NULL


cdef inline bint _is_nil(Bytes at, Bytes end) noexcept nogil:
    return at != NULL and at < end and at[0] == 0xC0


cdef inline Bytes read_event(Bytes at, Bytes end, double largest, Event* event) noexcept nogil:
    """Checks all but the inside of its row. `largest` bounds a value, a weight and a score."""
    cdef Item item
    event.time = 0
    at = _read_as(at, end, ARRAY, 7, &item)
    if at == NULL:
        return NULL
    cdef int64_t count = item.number
    at = _read_as(at, end, SIGNED, LABEL, &item)
    if at == NULL:
        return NULL
    event.type, event.value, event.weight, event.score, event.version = item.number, 1, 1, NAN, -1
    event.id.number = 0
    if event.type != LABEL:
        at = _read_as(at, end, BINARY, MAX_ID_BYTES, &event.id)
        if at == NULL or event.id.number == 0:
            return NULL
    at = _read_number(at, end, -1e15, 1e15, &event.time)
    if event.type == CLICK and count == 3:
        event.name.data, event.name.number = "click", 5
        return at
    if event.type == OUTCOME and count == 5:
        return _read_number(_read_as(at, end, TEXT, MAX_ID_BYTES, &event.name), end, -largest, largest, &event.value)
    if event.type == LABEL and 5 <= count <= 6:
        at = _read_number(_read_number(at, end, -largest, largest, &event.value), end, 0, largest, &event.weight)
    elif event.type != IMPRESSION or (count != 4 and count != 7):
        return NULL
    at = _read_as(at, end, BINARY, 1 << 30, &event.row)
    if at == NULL or read_item(<Bytes>event.row.data, at, &item) == NULL or item.type < ARRAY:
        return NULL
    if count == 6:
        return _read_as(at, end, BINARY, MAX_ID_BYTES, &event.id)
    if count == 7:
        at = _read_number(at, end, 0, largest, &event.weight)
        at = at + 1 if _is_nil(at, end) else _read_number(at, end, -largest, largest, &event.score)
        if _is_nil(at, end):
            return at + 1
        at = _read_as(at, end, SIGNED, <int64_t>1 << 62, &item)
        event.version = item.number
    return at
