# Timestamps as microseconds since 1970 in UTC.

from libc.stdint cimport int64_t


cdef extern from *:
    const int64_t SECOND "INT64_C(1000000)"
    const int64_t NO_TIME "INT64_MIN"


cdef inline int _digits(const char* text, Py_ssize_t size, Py_ssize_t at, int count) noexcept nogil:
    """-1 unless that many digits stand there."""
    cdef int i, total = 0
    for i in range(count):
        if at + i >= size or <unsigned char>(text[at + i] - c'0') > 9:
            return -1
        total = total * 10 + (text[at + i] - c'0')
    return total


cdef inline int64_t _civil(int year, int month, int day, int hour, int minute, int second) noexcept nogil:
    if year < 1 or not (1 <= month <= 12 and 0 <= hour <= 23 and 0 <= minute <= 59 and 0 <= second <= 60):
        return NO_TIME
    cdef bint leap = year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)
    if not 1 <= day <= (28 + leap if month == 2 else 30 + ((month + month // 8) & 1)):
        return NO_TIME
    if month <= 2:  # years start in March here, so that a leap day comes last
        year, month = year - 1, month + 12
    cdef int64_t days = 365 * year + year // 4 - year // 100 + year // 400 + (153 * (month - 3) + 2) // 5 + day - 719469
    return (((days * 24 + hour) * 60 + minute) * 60 + second) * SECOND


cdef inline int64_t _zone_offset(const char* text, Py_ssize_t size) noexcept nogil:
    """Of nothing, Z, UTC, +01, +0100 or +01:00, perhaps after a space."""
    if size and text[0] == c' ':
        text, size = text + 1, size - 1
    if size == 0 or size == 1 and text[0] == c'Z':
        return 0
    if size == 3 and text[0] == c'U' and text[1] == c'T' and text[2] == c'C':
        return 0
    if text[0] != c'+' and text[0] != c'-' or not (size == 3 or size == 5 or size == 6 and text[3] == c':'):
        return NO_TIME
    cdef int hours = _digits(text, size, 1, 2), minutes = 0 if size == 3 else _digits(text, size, size - 2, 2)
    if not (0 <= hours <= 23 and 0 <= minutes <= 59):
        return NO_TIME
    return (hours * 60 + minutes) * 60 * SECOND * (-1 if text[0] == c'-' else 1)


cdef inline int64_t time_of_text(const char* text, Py_ssize_t size) noexcept nogil:
    """ISO 8601: a date, and perhaps a time of day and a zone. NO_TIME for any other text."""
    cdef int hour = 0, minute = 0, second = 0
    cdef int64_t fraction = 0, unit = SECOND, moment, offset = 0
    cdef Py_ssize_t at = 16
    if size < 10 or text[4] != text[7] or text[4] != c'-' and text[4] != c'/':
        return NO_TIME
    if size > 10:
        if size < 16 or text[10] != c'T' and text[10] != c' ' or text[13] != c':':
            return NO_TIME
        hour, minute = _digits(text, size, 11, 2), _digits(text, size, 14, 2)
        if size >= 19 and text[16] == c':':
            second, at = _digits(text, size, 17, 2), 19
            if size > 20 and (text[19] == c'.' or text[19] == c','):
                at = 20
                while _digits(text, size, at, 1) >= 0:
                    unit //= 10
                    fraction += unit * (text[at] - c'0')
                    at += 1
        offset = _zone_offset(text + at, size - at)
    cdef int year = _digits(text, size, 0, 4), month = _digits(text, size, 5, 2), day = _digits(text, size, 8, 2)
    moment = _civil(year, month, day, hour, minute, second)
    return NO_TIME if moment == NO_TIME or offset == NO_TIME else moment + fraction - offset


cdef inline int64_t time_of_number(double number) noexcept nogil:
    """Since 1970, in the unit that its size shows, or the digits of a date and a time, such as 20240301093000."""
    cdef int64_t digits
    if 1.9e16 <= number < 2.2e16 or 1.9e13 <= number < 2.2e13:
        digits = <int64_t>number // (1000 if number > 1e16 else 1)
        return _civil(
            <int>(digits // 10000000000LL), <int>(digits // 100000000 % 100), <int>(digits // 1000000 % 100),
            <int>(digits // 10000 % 100), <int>(digits // 100 % 100), <int>(digits % 100),
        )
    if not -1e11 < number < 1e19:
        return NO_TIME
    if number >= 1e17:
        return <int64_t>(number / 1e3)
    return <int64_t>(number * (1e6 if number < 1e11 else 1e3 if number < 1e14 else 1))


cdef inline int hour_of_week(int64_t moment) noexcept nogil:
    """From midnight before Monday. 1970 began on a Thursday."""
    cdef int64_t week = 168 * 3600 * SECOND
    return <int>((moment % week + week + 72 * 3600 * SECOND) % week // (3600 * SECOND))
