# Times that are not in ISO 8601's usual form, for the kind "time". No order of day and month is guessed.

cdef struct Spelled:
    int[3] numbers  # of the date, in the order written
    int[3] digits  # how many each has
    int count
    int month  # if it was named
    char mark  # after the first number
    int64_t clock  # microseconds since midnight, or -1


cdef inline bint _is_letter(char c) noexcept nogil:
    return c'a' <= c | 32 <= c'z'


cdef int _place_of(const char* word, Py_ssize_t size, const char* names) noexcept nogil:
    """From 1, among names that each end in a space, or 0. Three letters of a name are enough."""
    cdef Py_ssize_t same
    cdef int place = 0
    while size >= 3 and names[0]:
        same, place = 0, place + 1
        while same < size and word[same] | 32 == names[same]:
            same += 1
        if same == size:
            return place
        names = strchr(names, c' ') + 1
    return 0


cdef Py_ssize_t _read_clock(const char* text, Py_ssize_t size, Py_ssize_t at, int hour, Spelled* time) noexcept nogil:
    """From the colon after the hour. Returns where it ends, or -1."""
    cdef int minute = _digits(text, size, at + 1, 2), second = 0
    cdef int64_t fraction = 0, unit = SECOND
    at += 3
    if at < size and text[at] == c':':
        second, at = _digits(text, size, at + 1, 2), at + 3
        if at < size and (text[at] == c'.' or text[at] == c',') and _digits(text, size, at + 1, 1) >= 0:
            at += 1
            while _digits(text, size, at, 1) >= 0:
                unit //= 10
                fraction, at = fraction + unit * (text[at] - c'0'), at + 1
    cdef Py_ssize_t word = at + (at < size and text[at] == c' ')
    if word + 2 <= size and (is_word(text + word, 2, "am") or is_word(text + word, 2, "pm")):
        hour, at = hour % 12 + 12 * (text[word] | 32 == c'p') if 1 <= hour <= 12 else -1, word + 2
    time.clock = _civil(1970, 1, 1, hour, minute, second)
    if time.clock == NO_TIME:
        return -1
    time.clock += fraction
    return at


cdef int64_t _spelled_day(Spelled* time) noexcept nogil:
    cdef int* numbers = time.numbers
    cdef int* digits = time.digits
    if time.month:
        if time.count != 2 or max(digits[0], digits[1]) != 4:
            return NO_TIME
        return _civil(numbers[digits[1] == 4], time.month, numbers[digits[1] != 4], 0, 0, 0)
    if time.count != 3:
        return NO_TIME
    # 2024.1.3 is a version.
    if digits[0] == 4 and (time.mark != c'.' or time.clock >= 0 or digits[1] == digits[2] == 2):
        return _civil(numbers[0], numbers[1], numbers[2], 0, 0, 0)
    return _civil(numbers[2], numbers[1], numbers[0], 0, 0, 0) if digits[2] == 4 and time.mark == c'.' else NO_TIME


cdef int64_t _spelled_time(const char* text, Py_ssize_t size) noexcept nogil:
    """Such as 01/Mar/2024:09:30:00 +0100, Fri, 1 March 2024 9:30 PM GMT, 1.3.2024 or 20240301T093000Z."""
    cdef Spelled time
    cdef Py_ssize_t start, at = 0
    cdef int64_t day, offset = 0
    cdef int month
    if size >= 15 and text[8] == c'T' and 19_000_000 <= _digits(text, size, 0, 8) < 22_000_000:
        if _digits(text, size, 9, 6) < 0:
            return NO_TIME
        day = time_of_number(_digits(text, size, 0, 8) * 1e6 + _digits(text, size, 9, 6))
        offset = _zone_offset(text + 15, size - 15)
        return NO_TIME if day == NO_TIME or offset == NO_TIME else day - offset
    time.count, time.month, time.mark, time.clock = 0, 0, 0, -1
    while 0 <= at < size:
        start = at
        if time.clock >= 0 and time.count + (time.month > 0) == 3:
            at += text[at] == c' '
            at += 3 * (size - at >= 3 and is_word(text + at, 3, "gmt"))
            offset, at = _zone_offset(text + at, size - at), size
        elif is_digit(text[at]):
            while at < size and is_digit(text[at]):
                at += 1
            if at - start <= 2 and at < size and text[at] == c':' and time.clock < 0:
                at = _read_clock(text, size, at, _digits(text, size, start, at - start), &time)
            elif at - start > 4 or time.count == 3:
                return NO_TIME
            else:
                time.numbers[time.count], time.digits[time.count] = _digits(text, size, start, at - start), at - start
                time.mark = text[at] if time.count == 0 and at < size else time.mark
                time.count += 1
        elif _is_letter(text[at]):
            while at < size and _is_letter(text[at]):
                at += 1
            month = _place_of(
                text + start, at - start,
                "january february march april may june july august september october november december ",
            )
            if month and not time.month:
                time.month = month
            elif not (
                is_word(text + start, at - start, "t") or is_word(text + start, at - start, "utc")
                or _place_of(text + start, at - start, "monday tuesday wednesday thursday friday saturday sunday ")
            ):
                return NO_TIME
        elif text[at] in b" ,-./:":
            at += 1
        else:
            return NO_TIME
    day = NO_TIME if at < 0 else _spelled_day(&time)
    return NO_TIME if day == NO_TIME or offset == NO_TIME else day + max(time.clock, 0) - offset
