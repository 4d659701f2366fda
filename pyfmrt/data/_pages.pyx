"""The two loops over a Parquet page that tell how large a row can be."""

from libc.stdint cimport int64_t, uint8_t, uint64_t


def row_lengths(const uint8_t[::1] levels not None, int width, int64_t count, int64_t length) -> tuple:
    """Of `count` repetition levels, in runs or packed in `width` bits. A level of 0 starts a row.

    `length` is that of the row under way. Returns how many rows start, the longest length, and the last one.
    """
    cdef int64_t at = 0, rows = 0, longest = length, size = levels.shape[0], run, end, i, bit
    cdef uint64_t header
    cdef int shift
    cdef bint repeats
    if not 0 < width <= 8:
        raise ValueError("the lists are nested too deep")
    while count > 0 and at < size:
        header = shift = 0
        while at < size and shift < 35:
            header, shift, at = header | <uint64_t>(levels[at] & 127) << shift, shift + 7, at + 1
            if levels[at - 1] < 128:
                break
        if header & 1:
            end = min(at + <int64_t>(header >> 1) * width, size)
            run = min((end - at) * 8 // width, count)
            for i in range(run):
                repeats = False
                for bit in range(i * width, (i + 1) * width):
                    repeats |= levels[at + (bit >> 3)] >> (bit & 7) & 1
                rows, length = rows + (not repeats), length * repeats + 1
                longest = max(longest, length)
        else:
            run, end = min(<int64_t>(header >> 1), count), at + 1
            if at < size and levels[at]:
                length += run
            elif run:
                rows, length = rows + run, 1
            longest = max(longest, length)
        at, count = end, count - run
    return rows, longest, length


def longest_text(const uint8_t[::1] page not None) -> int:
    """Of texts that each follow their size, in four bytes."""
    cdef int64_t size, at = 0, longest = 0
    while at + 4 <= page.shape[0]:
        size = page[at] | page[at + 1] << 8 | page[at + 2] << 16 | <int64_t>page[at + 3] << 24
        at, longest = at + 4 + size, max(longest, size)
    return longest
