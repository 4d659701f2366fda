"""One value to one entry, by its field's kind. Requests, tables and files all tokenise here."""

from cpython.exc cimport PyErr_Clear
from cpython.mem cimport PyMem_Free
from libc.math cimport fabs, floor, isinf, isnan, log
from libc.stdint cimport UINT64_MAX, int64_t, uint8_t, uint64_t
from libc.stdlib cimport malloc, strtod
from libc.string cimport memcmp, memcpy, strlen

from pyfmrt.kernels._types cimport RAW_ID, Entry
from pyfmrt.rows._hash cimport xxh64

from pyfmrt import limits
from pyfmrt.errors import short_repr


cdef extern from "Python.h":
    char* float_text "PyOS_double_to_string"(double number, char format, int precision, int flags, int* kind)

cdef enum:
    MAX_DIGITS = 40  # further ones cannot change a float32, and hardly ever a double
    SMALL_BINS = 88

cdef double MAX_MAGNITUDE = limits.MAX_MAGNITUDE
cdef double EXACT_INTEGERS = 2.0 ** 53
cdef double POWERS_OF_TEN[23]
POWERS_OF_TEN[:] = [float(f"1e{power}") for power in range(23)]


cdef char* _digits_before(char* end, uint64_t magnitude, bint negative) noexcept nogil:
    while True:
        end -= 1
        end[0] = c'0' + magnitude % 10
        magnitude //= 10
        if magnitude == 0:
            break
    if negative:
        end -= 1
        end[0] = c'-'
    return end


cdef uint64_t _integer_key(const Field* field, char prefix, uint64_t magnitude, bint negative) noexcept nogil:
    cdef char text[24]
    cdef char* start = _digits_before(text + 24, magnitude, negative)
    if prefix:
        start -= 1
        start[0] = prefix
    return xxh64(start, text + 24 - start, field.seed)


cdef uint64_t integer_key(const Field* field, uint64_t token) noexcept nogil:
    return _integer_key(field, 0, token, False)


cdef inline uint64_t _log_bin(double count) noexcept nogil:
    cdef double ln = log(count)
    return <uint64_t>(ln * ln)


# For whole counts, the logarithm and the hash are looked up: 0, 1 and 2, then 3 plus the bin.
cdef uint8_t _small_bins[SMALL_COUNTS]
cdef int _count
for _count in range(SMALL_COUNTS):
    _small_bins[_count] = _count if _count <= 2 else 3 + _log_bin(_count)


cdef bint open_field(Field* field) noexcept nogil:
    cdef int i
    if field.kind != BINNED:
        return True
    field.small_bins = _small_bins
    field.bin_keys = <uint64_t*>malloc(SMALL_BINS * sizeof(uint64_t))
    if field.bin_keys == NULL:
        return False
    for i in range(SMALL_BINS):
        field.bin_keys[i] = _integer_key(field, 0, i, False) if i <= 2 else _integer_key(field, c'b', i - 3, False)
    return True


cdef bint is_word(const char* text, Py_ssize_t size, const char* word) noexcept nogil:
    cdef char lowered[16]
    cdef Py_ssize_t i
    if size != <Py_ssize_t>strlen(word):
        return False
    for i in range(size):
        lowered[i] = text[i] + 32 if c'A' <= text[i] <= c'Z' else text[i]
    return memcmp(lowered, word, size) == 0


cdef TokenStatus _parse_word(const char* text, Py_ssize_t size, double* number) noexcept nogil:
    if size == 0 or (
        is_word(text, size, "na") or is_word(text, size, "n/a") or is_word(text, size, "#n/a")
        or is_word(text, size, "<na>") or is_word(text, size, "nan") or is_word(text, size, "null")
        or is_word(text, size, "none") or is_word(text, size, "\\n")
    ):
        return MISSING
    if is_word(text, size, "true") or is_word(text, size, "false"):
        number[0] = size == 4
        return TOKEN
    if text[0] == c'-' or text[0] == c'+':
        text, size = text + 1, size - 1
    return INFINITE if is_word(text, size, "inf") or is_word(text, size, "infinity") else NOT_A_NUMBER


cdef inline Py_ssize_t _trim(const char** text, Py_ssize_t size) noexcept nogil:
    while size and (text[0][0] == c' ' or text[0][0] == c'\t'):
        text[0], size = text[0] + 1, size - 1
    while size and (text[0][size - 1] == c' ' or text[0][size - 1] == c'\t'):
        size -= 1
    return size


cdef TokenStatus parse_number(const char* text, Py_ssize_t size, char decimal_mark, double* number) noexcept nogil:
    """Decimal text, true or false to a double, whatever the locale. NA, NULL and their like are MISSING."""
    cdef char digits[MAX_DIGITS + 32]
    cdef char exponent_text[24]
    cdef char* start
    cdef uint64_t whole = 0
    cdef int64_t exponent = 0, written = 0
    cdef int count = 0
    cdef bint any_digit = False, in_fraction = False, negative_exponent
    size = _trim(&text, size)
    cdef Py_ssize_t at = size > 0 and (text[0] == c'-' or text[0] == c'+')
    while at < size:
        if is_digit(text[at]):
            any_digit = True
            if count == MAX_DIGITS:
                exponent += not in_fraction
            else:
                digits[count] = text[at]
                count += count > 0 or text[at] != c'0'
                whole = whole * 10 + <uint64_t>(text[at] - c'0')
                exponent -= in_fraction
        elif text[at] == decimal_mark and not in_fraction:
            in_fraction = True
        else:
            break
        at += 1
    if not any_digit:
        return _parse_word(text, size, number)
    if at + 1 < size and (text[at] == c'e' or text[at] == c'E'):
        negative_exponent = text[at + 1] == c'-'
        at += 2 if negative_exponent or text[at + 1] == c'+' else 1
        if at == size:
            return NOT_A_NUMBER
        while at < size and is_digit(text[at]):
            written = min(written * 10 + (text[at] - c'0'), 1_000_000_000)
            at += 1
        exponent += -written if negative_exponent else written
    if at < size:
        return NOT_A_NUMBER
    if count == 0 or exponent == 0 and count <= 15:
        number[0] = whole
    elif count <= 15 and -22 <= exponent <= 22:  # both factors are exact, so the result is rounded once
        number[0] = whole * POWERS_OF_TEN[exponent] if exponent > 0 else whole / POWERS_OF_TEN[-exponent]
    else:  # without a decimal mark, strtod has no use for the locale
        exponent_text[23] = 0
        start = _digits_before(exponent_text + 23, -exponent if exponent < 0 else exponent, exponent < 0)
        digits[count] = c'e'
        memcpy(digits + count + 1, start, exponent_text + 24 - start)
        number[0] = strtod(digits, NULL)
    if text[0] == c'-':
        number[0] = -number[0]
    return INFINITE if isinf(number[0]) else TOKEN


cdef TokenStatus parse_id(const char* text, Py_ssize_t size, uint64_t* key) noexcept nogil:
    cdef uint64_t digit, total = 0
    cdef double unused
    cdef Py_ssize_t i
    size = _trim(&text, size)
    if size == 0 or not is_digit(text[0]):
        return MISSING if _parse_word(text, size, &unused) == MISSING else NOT_AN_ID
    for i in range(without_zero_fraction(text, size)):
        digit = text[i] - c'0'
        if not is_digit(text[i]) or total > (UINT64_MAX - digit) // 10:
            return NOT_AN_ID
        total = total * 10 + digit
    key[0] = total
    return TOKEN


cdef TokenStatus check_value(double number) noexcept nogil:
    """For a number that multiplies a feature. Zero contributes nothing, so it is as good as missing."""
    if isnan(number) or <float>number == 0:
        return MISSING
    if isinf(number):
        return INFINITE
    return TOO_LARGE if fabs(number) > MAX_MAGNITUDE else TOKEN


cdef TokenStatus _from_count(const Field* field, double count, Entry* entry) noexcept nogil:
    cdef uint64_t key
    if 0 <= count < SMALL_COUNTS and count == <int>count:
        key = field.bin_keys[_small_bins[<int>count]]
    elif count > 2:
        key = _integer_key(field, c'b', _log_bin(count), False)
    elif count >= -MAX_MAGNITUDE:
        key = _integer_key(field, 0, <uint64_t>fabs(floor(count)), count < 0)
    else:
        return TOO_LARGE
    return emit(field, key, 1, 0, entry)


cdef TokenStatus _from_edges(const Field* field, double number, Entry* entry) noexcept nogil:
    cdef int middle, low = 0, high = field.edge_count
    while low < high:
        middle = (low + high) // 2
        if field.edges[middle] <= number:
            low = middle + 1
        else:
            high = middle
    return emit(field, _integer_key(field, c'e', low, False), 1, 0, entry)


cdef TokenStatus _from_fraction(const Field* field, double number, Entry* entry) noexcept with gil:
    """Not through `repr`, which runs signal handlers: callers hold borrowed pointers, and cannot raise."""
    cdef char* text = float_text(number, c'r', 0, 0, NULL)
    if text == NULL:
        PyErr_Clear()
        return OUT_OF_MEMORY
    cdef TokenStatus status = from_text(field, text, strlen(text), entry)
    PyMem_Free(text)
    return status


cdef TokenStatus from_float(const Field* field, double number, Entry* entry) noexcept nogil:
    cdef TokenStatus status
    if isnan(number):
        return MISSING
    if isinf(number):
        return INFINITE
    if field.kind == BINNED:
        return _from_count(field, number, entry)
    if field.kind == EDGED:
        return _from_edges(field, number, entry)
    if field.kind == NUMERIC:
        status = check_value(number)
        return emit(field, xxh64("", 0, field.seed), <float>number, 0, entry) if status == TOKEN else status
    if field.kind == VECTOR:
        return TOO_LARGE if fabs(number) > MAX_MAGNITUDE else emit(field, 0, <float>number, 0, entry)
    if fabs(number) > EXACT_INTEGERS:
        return LOST_DIGITS
    if number == floor(number):
        return from_signed(field, <int64_t>number, entry)
    return NOT_AN_ID if field.kind == ID else _from_fraction(field, number, entry)


cdef TokenStatus from_integer(const Field* field, uint64_t magnitude, bint negative, Entry* entry) noexcept nogil:
    if field.kind == CATEGORICAL:
        return emit(field, _integer_key(field, 0, magnitude, negative), 1, 0, entry)
    if field.kind == ID:
        return NOT_AN_ID if negative else emit(field, magnitude, 1, RAW_ID, entry)
    return from_float(field, -<double>magnitude if negative else <double>magnitude, entry)


cdef TokenStatus from_bool(const Field* field, bint value, Entry* entry) noexcept nogil:
    if field.kind == CATEGORICAL:
        return from_text(field, "True", 4, entry) if value else from_text(field, "False", 5, entry)
    return NOT_AN_ID if field.kind == ID else from_integer(field, value, False, entry)


cdef TokenStatus from_numeric_text(
    const Field* field, const char* text, Py_ssize_t size, char mark, Entry* entry
) noexcept nogil:
    cdef TokenStatus status
    cdef uint64_t key
    cdef double number
    if field.kind == ID:
        status = parse_id(text, size, &key)
        return emit(field, key, 1, RAW_ID, entry) if status == TOKEN else status
    status = parse_number(text, size, mark, &number)
    return from_float(field, number, entry) if status == TOKEN else status


cdef str status_message(TokenStatus status, object value):
    if status == OUT_OF_MEMORY:
        return "out of memory"
    if status == INFINITE:
        return f"{short_repr(value)} is infinite"
    if status == TOO_LARGE:
        return f"{short_repr(value)} is beyond {MAX_MAGNITUDE:g} in size: scale it down, or make the field binned"
    if status == LOST_DIGITS:
        return f"the float {short_repr(value)} is above 2^53 and has lost digits: give it as an integer or as text"
    if status == NOT_AN_ID:
        return f"{short_repr(value)} is not an id, which is a whole number from 0 to 2^64 - 1"
    return f"{short_repr(value)} is not a number"
