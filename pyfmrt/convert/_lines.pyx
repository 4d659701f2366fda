"""The ordinary lines of a text model, at speed. Any other line is left to text.py, which says what is wrong with it."""

from libc.math cimport fabs
from libc.stdint cimport int64_t

from pyfmrt.rows._tokens cimport TOKEN, is_digit, parse_number


cdef inline const char* _after_gaps(const char* at) noexcept nogil:
    while at[0] == c' ' or at[0] == c'\t':
        at += 1
    return at


cdef inline const char* _after_label(const char* at, const char* form, int64_t first, int64_t second) noexcept nogil:
    """NULL unless `form` stands there, with these numbers for its %d."""
    cdef const char* start
    cdef int64_t number
    while form[0]:
        if form[0] == c'%':
            start, number = at, 0
            while is_digit(at[0]) and at - start < 18:
                number = number * 10 + (at[0] - c'0')
                at += 1
            if at == start or number != first:
                return NULL
            first, form = second, form + 2
        elif at[0] == form[0]:
            at, form = at + 1, form + 1
        else:
            return NULL
    return at if <unsigned char>at[0] <= c' ' else NULL


cdef inline const char* _after_numbers(const char* at, float* out, int width) noexcept nogil:
    """The next line's start. NULL unless the rest of this one is just `width` ordinary numbers."""
    cdef const char* start
    cdef double number
    cdef int i
    for i in range(width):
        at = start = _after_gaps(at)
        while <unsigned char>at[0] > c' ':
            at += 1
        if at == start or not is_digit((at - 1)[0]):
            return NULL
        if parse_number(start, at - start, c'.', &number) != TOKEN or fabs(number) > 1e38:
            return NULL
        out[i] = <float>number
    at = _after_gaps(at)
    return at + 1 if at[0] == c'\n' else NULL


def take_lines(
    bytes text not None, int64_t offset, bytes label not None, int64_t first, int per_id, float[:, ::1] out not None
) -> tuple:
    """Fills rows of `out` from the lines at `offset`, which are a table's from number `first` on.

    Returns how many it took, and the offset after them.
    """
    if not text.endswith(b"\n") or not 0 <= offset <= len(text) or per_id < 1 or label.endswith(b"%"):
        raise ValueError("these are not whole lines")
    cdef const char* begin = text
    cdef const char* form = label
    cdef const char* end = begin + len(text)
    cdef const char* line = begin + offset
    cdef const char* at
    cdef int64_t taken = 0
    with nogil:
        while line < end and taken < out.shape[0] and out.shape[1] > 0:
            at = _after_gaps(line)
            if form[0]:
                at = _after_label(at, form, (first + taken) // per_id, (first + taken) % per_id)
            if at != NULL:
                at = _after_numbers(at, &out[taken, 0], out.shape[1])
            if at == NULL:
                break
            line, taken = at, taken + 1
    return taken, line - begin
