"""One value to one entry, by its field's kind. Requests, tables and files all tokenise here."""

from libc.math cimport fabs, floor, frexp, isinf, isnan, log, rint
from libc.stdint cimport UINT64_MAX, int64_t, uint8_t, uint64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport atoi, free, malloc, strtod
from libc.string cimport memchr, memcmp, memcpy, memmove, strchr, strlen

from pyfmrt.kernels._types cimport RAW_ID, Entry
from pyfmrt.rows._hash cimport xxh64
from pyfmrt.rows._times cimport (
    NO_TIME, SECOND, _civil, _digits, _zone_offset, hour_of_week, time_of_number, time_of_text,
)

from pyfmrt.errors import short_repr
from pyfmrt.rows.values import AMBIGUOUS_DATE, is_ambiguous_date


cdef enum:
    MAX_DIGITS = 40  # further ones cannot change a float32, and hardly ever a double
    DOUBLE_DIGITS = 17

# Constants of C's, as module-level variables would stay unset in a library without Python.
cdef extern from *:
    """
    static const double POWERS_OF_TEN[23] = {
        1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19,
        1e20, 1e21, 1e22};
    """
    const double POWERS_OF_TEN[23]
    const double MAX_MAGNITUDE "1e15"  # as in limits.py
    const double EXACT_INTEGERS "0x1p53"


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


cdef void fill_small_bins(uint8_t* small_bins) noexcept nogil:
    """For whole counts, the logarithm and the hash are looked up: 0, 1 and 2, then 3 plus the bin."""
    cdef int count
    for count in range(SMALL_COUNTS):
        small_bins[count] = count if count <= 2 else 3 + _log_bin(count)


cdef void open_binned(Field* field, const uint8_t* small_bins, uint64_t* bin_keys) noexcept nogil:
    """`small_bins` is filled, and may be shared. `bin_keys` has room for SMALL_BINS."""
    cdef int i
    field.small_bins, field.bin_keys = small_bins, bin_keys
    for i in range(SMALL_BINS):
        bin_keys[i] = _integer_key(field, 0, i, False) if i <= 2 else _integer_key(field, c'b', i - 3, False)


cdef void split_time(const Field* field, Entry* hour, Entry* weekday) noexcept nogil:
    """Makes the two features of the entry that a time gave, which is at `hour`."""
    emit(field, _integer_key(field, c'd', hour.key // 24, False), 1, 0, weekday)
    hour.key = _integer_key(field, c'h', hour.key % 24, False)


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


cdef inline bint _is_space(char c) noexcept nogil:
    return c == c' ' or c == c'\t' or c == c'\n' or c == c'\r'


cdef bint _is_numbers(const char* at, const char* end) noexcept nogil:
    while at < end and (is_digit(at[0]) or _is_space(at[0]) or at[0] in b"+-.e"):
        at += 1
    return at == end


cdef Items items_of(const Field* field, const char* text, Py_ssize_t size) noexcept nogil:
    """Text like a|b, with the field's splitter, or like ["a", "b"] and [0.1 0.2], as JSON, Python and NumPy write."""
    cdef Items items
    size = _trim(&text, size)
    items.bracketed = size >= 2 and text[0] == c'[' and text[size - 1] == c']'
    items.at, items.end = text + items.bracketed, text + size - items.bracketed
    items.splitter = c',' if items.bracketed else field.splitter
    if field.kind == VECTOR and memchr(text, items.splitter, size) == NULL:
        items.splitter = c',' if memchr(text, c',', size) else c';' if memchr(text, c';', size) else c' '
    elif items.bracketed and _is_numbers(items.at, items.end):
        items.splitter = c' '
    return items


cdef Py_ssize_t next_item(Items* items, const char** item) noexcept nogil:
    """The item's size, or -1 at the end."""
    cdef const char* at = items.at
    cdef const char* stop = NULL
    while at < items.end and _is_space(at[0]) and (at[0] != items.splitter or at[0] == c' '):
        at += 1
    if at >= items.end:
        return -1
    if items.bracketed and (at[0] == c'"' or at[0] == c"'"):
        stop = <const char*>memchr(at + 1, at[0], items.end - at - 1)
    if stop != NULL:
        item[0], at = at + 1, stop + 1
        while at < items.end and _is_space(at[0]):
            at += 1
        items.at = at + (at < items.end and at[0] == c',')
        return stop - item[0]
    stop = <const char*>memchr(at, items.splitter, items.end - at)
    items.at = items.end if stop == NULL else stop + 1
    stop = items.end if stop == NULL else stop
    while stop > at and _is_space((stop - 1)[0]):
        stop -= 1
    item[0] = at
    if items.bracketed and (is_word(at, stop - at, "none") or is_word(at, stop - at, "null")):
        return 0
    return stop - at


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


cdef uint64_t _log_bin_key(const Field* field, double number) noexcept nogil:
    """Below 1, a bin is half an octave. A negative number has the token of its size, after a minus."""
    cdef char text[24]
    cdef double size = fabs(number)
    cdef int exponent
    cdef bint is_low = frexp(size, &exponent) < 0.7071067811865476
    cdef char* start = _digits_before(
        text + 24, _log_bin(size) if size > 2 else <uint64_t>size if size >= 1 else is_low - 2 * exponent, False
    )
    if not 1 <= size <= 2:
        start -= 1
        start[0] = c'b' if size > 2 else c'f'
    if number < 0:
        start -= 1
        start[0] = c'-'
    return xxh64(start, text + 24 - start, field.seed)


cdef double _as_written(double number) noexcept nogil:
    """A float32 stands for the shortest decimal that rounds to it, which is what a file of its table holds."""
    cdef double written
    cdef int places
    if number != floor(number) and <double><float>number == number:
        for places in range(1, 23):
            written = rint(number * POWERS_OF_TEN[places]) / POWERS_OF_TEN[places]
            if <float>written == <float>number:
                return written
    return number


include "spelled_times.pxi"


cdef inline TokenStatus _from_time(const Field* field, int64_t moment, Entry* entry) noexcept nogil:
    return NOT_A_TIME if moment == NO_TIME else emit(field, hour_of_week(moment), 1, 0, entry)


cdef TokenStatus _from_count(const Field* field, double count, Entry* entry) noexcept nogil:
    cdef uint64_t key
    if 0 <= count < SMALL_COUNTS and count == <int>count:
        key = field.bin_keys[field.small_bins[<int>count]]
    elif field.canonical:
        key = _log_bin_key(field, count)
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


cdef uint64_t _shortest_digits(double size, int* exponent) noexcept nogil:
    """The fewest digits that, times ten to the exponent, read back as this positive number. Of those, the nearest."""
    cdef char text[48]
    cdef uint64_t digits = 0, tried
    cdef int at, count
    for count in range(1 if size < 1e-307 else 15, DOUBLE_DIGITS + 1):  # a normal double keeps any 15 digits
        snprintf(text, sizeof(text), "%.*e", count - 1, size)
        digits = at = 0
        while text[at] != c'e':
            if is_digit(text[at]):  # the decimal mark is the locale's
                digits = digits * 10 + (text[at] - c'0')
            at += 1
        exponent[0] = atoi(text + at + 1) - count + 1
        for tried in range(digits, digits + 2):  # doubles lie further apart above a power of two than below it
            snprintf(text, sizeof(text), "%llue%d", <unsigned long long>tried, exponent[0])
            if strtod(text, NULL) == size:
                return tried
    return digits


cdef TokenStatus _from_fraction(const Field* field, double number, Entry* entry) noexcept nogil:
    """The token is what Python's `repr` writes for the number, which is not whole."""
    cdef char text[48]
    cdef int exponent, size
    cdef uint64_t digits = _shortest_digits(fabs(number), &exponent)
    while digits % 10 == 0:
        digits, exponent = digits // 10, exponent + 1
    cdef char* end = text + 32
    cdef char* start = _digits_before(end, digits, False)
    cdef int power = <int>(end - start) + exponent - 1  # of the first digit
    if power < -4:
        size = snprintf(end, 16, "e-%02d", -power)
        end, power = end + size, 0
    while power < 0:
        start, power = start - 1, power + 1
        start[0] = c'0'
    if start + power + 1 < text + 32:
        memmove(start - 1, start, power + 1)
        start[power] = c'.'
        start -= 1
    if number < 0:
        start -= 1
        start[0] = c'-'
    return emit(field, xxh64(start, end - start, field.seed), 1, 0, entry)


cdef TokenStatus from_float(const Field* field, double number, Entry* entry) noexcept nogil:
    cdef TokenStatus status
    cdef uint64_t bits
    if isnan(number):
        return MISSING
    if isinf(number):
        return INFINITE
    if field.kind == BINNED:
        return _from_count(field, number, entry)
    if field.kind == EDGED:
        return _from_edges(field, _as_written(number) if field.canonical else number, entry)
    if field.kind == NUMERIC:
        status = check_value(number)
        return emit(field, xxh64("", 0, field.seed), <float>number, 0, entry) if status == TOKEN else status
    if field.kind == VECTOR:
        return TOO_LARGE if fabs(number) > MAX_MAGNITUDE else emit(field, 0, <float>number, 0, entry)
    if field.kind == TIME:
        return _from_time(field, time_of_number(number), entry)
    if fabs(number) > EXACT_INTEGERS:
        return LOST_DIGITS
    if number == floor(number):
        return from_signed(field, <int64_t>number, entry)
    if not field.canonical:
        return NOT_AN_ID if field.kind == ID else _from_fraction(field, number, entry)
    number = _as_written(number)
    memcpy(&bits, &number, 8)
    return emit(field, _integer_key(field, c'#', bits, False), 1, 0, entry)


cdef bint _is_decimal(const char* text, Py_ssize_t size) noexcept nogil:
    """Like 0.50 or 1e-05, with no more digits than a double has. Codes such as 01.5 and 61e10608 are not."""
    cdef Py_ssize_t at = text[0] == c'-', point = 0, digits = 0, significant = 0
    if at + 1 >= size or not is_digit(text[at]) or text[at] == c'0' and is_digit(text[at + 1]):
        return False
    while at < size and (is_digit(text[at]) or text[at] == c'.' and point == 0):
        if text[at] == c'.':
            point = at
        else:
            digits += digits > 0 or text[at] != c'0'
            significant = significant if text[at] == c'0' else digits
        at += 1
    if significant > DOUBLE_DIGITS or point == size - 1:
        return False
    if at == size:
        return point > 0
    return text[at] | 32 == c'e' and at + 1 < size and (point > 0 or not is_digit(text[at + 1]))


cdef TokenStatus _from_rewritten(
    const Field* field, const char* text, Py_ssize_t size, bint is_interval, Entry* entry
) noexcept nogil:
    """CRLF and CR count as LF, as in reading a file. pandas writes (0, 30] as (0.0, 30.0] once a value is missing."""
    cdef char* out = <char*>malloc(size)
    cdef Py_ssize_t i, count = 0
    if out == NULL:
        return OUT_OF_MEMORY
    for i in range(size):
        if is_interval and i >= 3 and (text[i] == c',' or i == size - 1) and memcmp(text + i - 2, ".0", 2) == 0:
            count -= 2
        out[count] = c'\n' if text[i] == c'\r' else text[i]
        count += not (text[i] == c'\r' and i + 1 < size and text[i + 1] == c'\n')
    emit(field, xxh64(out, count, field.seed), 1, 0, entry)
    free(out)
    return TOKEN


cdef Py_ssize_t _without_zero_time(const char* text, Py_ssize_t size) noexcept nogil:
    """How much of a duration or a time of day is written depends on the rest of its column: 2 days 00:00:00.000."""
    cdef Py_ssize_t point = size - 1
    if not is_digit(text[0]) and text[0] != c'-':
        return size
    while point > 0 and is_digit(text[point]):
        point -= 1
    if 8 <= point < size - 1 and text[point] == c'.' and text[point - 3] == c':' and text[point - 6] == c':':
        while text[size - 1] == c'0':
            size -= 1
        size -= size - 1 == point
    if size > 14 and memcmp(text + size - 14, " days 00:00:00", 14) == 0:
        return size - 9
    return size - 10 if size > 15 and memcmp(text + size - 15, " days +00:00:00", 15) == 0 else size


cdef TokenStatus from_spelling(const Field* field, const char* text, Py_ssize_t size, Entry* entry) noexcept nogil:
    """A categorical token, by the value that it spells. docs/reference/file-formats.md has these rules, in order."""
    cdef double number
    cdef int64_t moment
    size = _trim(&text, size)
    if size == 0 or size == 2 and text[0] == c'\\' and text[1] == c'N':
        return MISSING
    if is_word(text, size, "true") or is_word(text, size, "false"):
        return from_bool(field, size == 4, entry)
    if _is_decimal(text, size) and parse_number(text, size, c'.', &number) == TOKEN and fabs(number) < EXACT_INTEGERS:
        return from_float(field, number, entry)
    moment = time_of_text(text, size)
    if moment != NO_TIME:
        return emit(field, _integer_key(field, c'@', -moment if moment < 0 else moment, moment < 0), 1, 0, entry)
    cdef bint is_interval = text[0] in b"([" and text[size - 1] in b")]"
    if is_interval or memchr(text, c'\r', size) != NULL:
        return _from_rewritten(field, text, size, is_interval, entry)
    size = _without_zero_time(text, without_zero_fraction(text, size))
    return emit(field, xxh64(text, size, field.seed), 1, 0, entry)


cdef TokenStatus from_integer(const Field* field, uint64_t magnitude, bint negative, Entry* entry) noexcept nogil:
    if field.kind == CATEGORICAL:
        return emit(field, _integer_key(field, 0, magnitude, negative), 1, 0, entry)
    if field.kind == ID:
        return NOT_AN_ID if negative else emit(field, magnitude, 1, RAW_ID, entry)
    return from_float(field, -<double>magnitude if negative else <double>magnitude, entry)


cdef TokenStatus from_bool(const Field* field, bint value, Entry* entry) noexcept nogil:
    if field.kind == CATEGORICAL:
        return emit(field, xxh64("True", 4, field.seed) if value else xxh64("False", 5, field.seed), 1, 0, entry)
    return NOT_AN_ID if field.kind == ID else from_integer(field, value, False, entry)


cdef TokenStatus from_numeric_text(
    const Field* field, const char* text, Py_ssize_t size, char mark, Entry* entry
) noexcept nogil:
    cdef TokenStatus status
    cdef uint64_t key
    cdef int64_t moment
    cdef double number
    if field.kind == ID:
        status = parse_id(text, size, &key)
        return emit(field, key, 1, RAW_ID, entry) if status == TOKEN else status
    status = parse_number(text, size, mark, &number)
    if status == NOT_A_NUMBER and field.kind == TIME:
        size = _trim(&text, size)
        if is_word(text, size, "nat"):
            return MISSING
        moment = time_of_text(text, size)
        return _from_time(field, _spelled_time(text, size) if moment == NO_TIME else moment, entry)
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
    if status == NOT_A_TIME and isinstance(value, str) and is_ambiguous_date(value):
        return f"{short_repr(value)} is not a time that is read: {AMBIGUOUS_DATE}"
    if status == NOT_A_TIME:
        return f"{short_repr(value)} is not a time, such as 2024-03-01 09:30:00 or the seconds since 1970"
    return f"{short_repr(value)} is not a number"
