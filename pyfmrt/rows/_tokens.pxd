from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from pyfmrt.kernels._types cimport Entry
from pyfmrt.rows._hash cimport xxh64


cdef enum TokenKind:
    CATEGORICAL
    NUMERIC
    BINNED
    EDGED  # Binned(edges)
    ID
    VECTOR  # numbers that keep their places, so a zero is kept too

cdef enum TokenStatus:  # on one value
    OUT_OF_MEMORY  # first, so that a function that gives up with 0 has accepted nothing
    TOKEN
    MISSING
    NOT_A_NUMBER
    INFINITE
    TOO_LARGE
    LOST_DIGITS
    NOT_AN_ID

cdef enum:
    SMALL_COUNTS = 10_000

cdef struct Field:
    uint64_t seed  # the hash of the name
    TokenKind kind
    uint16_t number
    int edge_count
    double* edges
    uint64_t* bin_keys  # of a BINNED field: the keys of the bins of whole counts below SMALL_COUNTS
    const uint8_t* small_bins  # each such count's place in bin_keys

cdef bint open_field(Field* field) noexcept nogil
cdef uint64_t integer_key(const Field* field, uint64_t token) noexcept nogil
cdef bint is_word(const char* text, Py_ssize_t size, const char* word) noexcept nogil
cdef TokenStatus parse_number(const char* text, Py_ssize_t size, char decimal_mark, double* number) noexcept nogil
cdef TokenStatus parse_id(const char* text, Py_ssize_t size, uint64_t* key) noexcept nogil
cdef TokenStatus check_value(double number) noexcept nogil
cdef TokenStatus from_float(const Field* field, double number, Entry* entry) noexcept nogil
cdef TokenStatus from_integer(const Field* field, uint64_t magnitude, bint negative, Entry* entry) noexcept nogil
cdef TokenStatus from_bool(const Field* field, bint value, Entry* entry) noexcept nogil
cdef TokenStatus from_numeric_text(
    const Field* field, const char* text, Py_ssize_t size, char mark, Entry* entry
) noexcept nogil
cdef str status_message(TokenStatus status, object value)


cdef inline bint is_digit(char c) noexcept nogil:
    return <unsigned char>(c - c'0') < 10


cdef inline Py_ssize_t without_zero_fraction(const char* text, Py_ssize_t size) noexcept nogil:
    """The size of text like 14.0 or -3.00 up to its point, and of any other text as it is."""
    cdef Py_ssize_t i, point = size - 1
    # One branch rules most tokens out.
    if size < 3 or ((text[point] != c'0') | ((text[point - 1] != c'0') & (text[point - 1] != c'.'))):
        return size
    while point > 0 and text[point] == c'0':
        point -= 1
    if text[point] != c'.' or point == size - 1 or point == (text[0] == c'-'):
        return size
    for i in range(text[0] == c'-', point):
        if not is_digit(text[i]):
            return size
    return point


cdef inline TokenStatus emit(
    const Field* field, uint64_t key, float value, uint16_t flags, Entry* entry
) noexcept nogil:
    entry.key, entry.value, entry.field, entry.flags = key, value, field.number, flags
    return TOKEN


cdef inline int small_count(const char* text, Py_ssize_t size) noexcept nogil:
    """The value of one to four digits, or -1. There is no loop, as the size is hard to predict."""
    cdef uint32_t digits
    if size > 4:
        return -1
    digits = (  # the last four bytes, with the first standing in for those that are not there
        <uint32_t><uint8_t>text[0] | <uint32_t><uint8_t>text[max(size - 3, 0)] << 8
        | <uint32_t><uint8_t>text[max(size - 2, 0)] << 16 | <uint32_t><uint8_t>text[size - 1] << 24
    )
    digits = (digits ^ <uint32_t>0x30303030U) & (<uint32_t>0xFFFFFFFFU << (32 - 8 * size))
    if (digits | (digits + <uint32_t>0x76767676U)) & <uint32_t>0x80808080U:
        return -1
    digits = digits * 10 + (digits >> 8)
    return (digits & 255) * 100 + ((digits >> 16) & 255)


cdef inline TokenStatus from_text(const Field* field, const char* text, Py_ssize_t size, Entry* entry) noexcept nogil:
    cdef int count
    if size == 0:
        return MISSING
    if field.kind != CATEGORICAL:
        count = small_count(text, size) if field.kind == BINNED else -1
        if count >= 0:
            return emit(field, field.bin_keys[field.small_bins[count]], 1, 0, entry)
        return from_numeric_text(field, text, size, c'.', entry)
    return emit(field, xxh64(text, without_zero_fraction(text, size), field.seed), 1, 0, entry)


cdef inline TokenStatus from_signed(const Field* field, int64_t number, Entry* entry) noexcept nogil:
    return from_integer(field, -<uint64_t>number if number < 0 else <uint64_t>number, number < 0, entry)
