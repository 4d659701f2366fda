from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

from pyfmrt.kernels._types cimport Entry
from pyfmrt.rows._hash cimport xxh64
from pyfmrt.util._platform cimport likely, unlikely


cdef enum TokenKind:
    CATEGORICAL
    NUMERIC
    BINNED
    EDGED  # Binned(edges)
    ID
    VECTOR  # numbers that keep their places, so a zero is kept too
    TIME  # its key is the hour of the week, until `split_time`

cdef enum TokenStatus:  # on one value
    OUT_OF_MEMORY  # first, so that a function that gives up with 0 has accepted nothing
    TOKEN
    MISSING
    NOT_A_NUMBER
    INFINITE
    TOO_LARGE
    LOST_DIGITS
    NOT_AN_ID
    NOT_A_TIME

cdef enum:
    SMALL_COUNTS = 10_000
    SMALL_BINS = 88

cdef struct Field:
    uint64_t seed  # the hash of the name
    TokenKind kind
    uint16_t number
    bint canonical  # whether all spellings of a value give one token, as they do not in the first release's kinds
    char splitter  # between the items of a list that is written as text, or 0
    int edge_count
    double* edges
    uint64_t* bin_keys  # of a BINNED field: the keys of the bins of whole counts below SMALL_COUNTS
    const uint8_t* small_bins  # each such count's place in bin_keys

cdef struct Items:  # what is left of a list that is written as text
    const char* at
    const char* end
    char splitter
    bint bracketed

cdef void fill_small_bins(uint8_t* small_bins) noexcept nogil
cdef void open_binned(Field* field, const uint8_t* small_bins, uint64_t* bin_keys) noexcept nogil
cdef Items items_of(const Field* field, const char* text, Py_ssize_t size) noexcept nogil
cdef Py_ssize_t next_item(Items* items, const char** item) noexcept nogil
cdef void split_time(const Field* field, Entry* hour, Entry* weekday) noexcept nogil
cdef TokenStatus from_spelling(const Field* field, const char* text, Py_ssize_t size, Entry* entry) noexcept nogil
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


cdef inline int count_in(uint32_t word, Py_ssize_t size) noexcept nogil:
    """The value of the word's last `size` bytes, or -1 unless they are digits. A loop would be mispredicted."""
    cdef uint32_t digits = (word ^ <uint32_t>0x30303030U) & <uint32_t>(<uint64_t>0xFFFFFFFF00000000ULL >> (8 * size))
    if (digits | (digits + <uint32_t>0x76767676U)) & <uint32_t>0x80808080U:
        return -1
    digits = digits * 10 + (digits >> 8)
    return (digits & 255) * 100 + ((digits >> 16) & 255)


cdef inline int small_count(const char* text, Py_ssize_t size) noexcept nogil:
    """The value of one to four digits, or -1."""
    if size > 4:
        return -1
    return count_in(  # the last four bytes, with the first standing in for those that are not there
        <uint32_t><uint8_t>text[0] | <uint32_t><uint8_t>text[max(size - 3, 0)] << 8
        | <uint32_t><uint8_t>text[max(size - 2, 0)] << 16 | <uint32_t><uint8_t>text[size - 1] << 24, size
    )


cdef inline TokenStatus from_small_count(const Field* field, int count, Entry* entry) noexcept nogil:
    return emit(field, field.bin_keys[field.small_bins[count]], 1, 0, entry)


cdef inline bint has_other_spellings(const char* text, Py_ssize_t size) noexcept nogil:
    """False for most tokens, which are then hashed as they are. It branches only on the size, as the hash does."""
    cdef uint64_t word, ones = 0x0101010101010101ULL, alphanumeric = ~0ULL, printable = ~0ULL
    cdef uint32_t head, tail
    cdef Py_ssize_t at = 0
    cdef bint is_word = False
    if size >= 8:
        while at < size - 8:
            memcpy(&word, text + at, 8)
            alphanumeric &= word | word >> 2
            printable &= word | word >> 1 | word >> 2
            at += 8
        memcpy(&word, text + size - 8, 8)
    else:
        if size >= 4:
            memcpy(&head, text, 4)
            memcpy(&tail, text + size - 4, 4)
            is_word = ((tail | 0x20202020U) == 0x65757274U) | ((tail | 0x20202020U) == 0x65736C61U)  # true, alse
        else:
            head = <uint8_t>text[0] * 0x01010101U
            tail = <uint8_t>text[size - 1] * 0x01010100U | <uint8_t>text[size >> 1]
            is_word = text[0] == c'\\'
        word = head | <uint64_t>tail << 32
    alphanumeric &= word | word >> 2  # bit 4 of a byte stays set unless it is a space, a sign or a point
    printable &= word | word >> 1 | word >> 2  # bit 5 does unless it is a control character
    return (
        is_word | (text[size - 1] == c' ') | (text[0] == c'[') | (~printable & ones << 5 != 0)
        | ((<uint8_t>text[0] <= c'9') & (~alphanumeric & ones << 4 != 0))
    )


cdef inline bint is_usual_id(const char* text, Py_ssize_t size) noexcept nogil:
    """A quicker way to rule other spellings out, for 8 to 16 characters from "0" up in ASCII."""
    cdef uint64_t head, tail, gap = 0x5050505050505050ULL, highs = 0x8080808080808080ULL
    if not 8 <= size <= 16:
        return False
    memcpy(&head, text, 8)
    memcpy(&tail, text + size - 8, 8)
    return ((head | tail | ~((head + gap) & (tail + gap))) & highs) == 0 and text[0] != c'['


cdef inline TokenStatus as_item(const Field* field, TokenStatus status, Entry* entry) noexcept nogil:
    """For an item of a list. In a vector, a missing number keeps its place."""
    return emit(field, 0, 0, 0, entry) if status == MISSING and field.kind == VECTOR and field.canonical else status


cdef inline TokenStatus from_text(const Field* field, const char* text, Py_ssize_t size, Entry* entry) noexcept nogil:
    cdef int count
    if size == 0:
        return MISSING
    if field.kind != CATEGORICAL:
        count = small_count(text, size) if field.kind == BINNED else -1
        if count >= 0:
            return from_small_count(field, count, entry)
        return from_numeric_text(field, text, size, c'.', entry)
    if likely(is_usual_id(text, size)):
        return emit(field, xxh64(text, size, field.seed), 1, 0, entry)
    if not field.canonical:
        size = without_zero_fraction(text, size)
    elif unlikely(has_other_spellings(text, size)):
        return from_spelling(field, text, size, entry)
    return emit(field, xxh64(text, size, field.seed), 1, 0, entry)


cdef inline TokenStatus from_signed(const Field* field, int64_t number, Entry* entry) noexcept nogil:
    return from_integer(field, -<uint64_t>number if number < 0 else <uint64_t>number, number < 0, entry)
