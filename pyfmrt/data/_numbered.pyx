"""Lines of libffm and libsvm files: a label, then field:id:value or id:value."""

cimport cython
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memchr, memcmp

from pyfmrt.data._text cimport REAL, Parser, Text, decoded, is_gap, refuse
from pyfmrt.rows._tokens cimport (
    MISSING, TOKEN, TokenStatus, check_value, is_digit, parse_id, parse_number, status_message,
)

from pyfmrt.errors import InputError, short_repr


cdef struct Item:
    uint64_t field
    uint64_t key
    double value


cdef inline bint _ends_word(char c) noexcept nogil:
    return c == c' ' or c == c'\n' or c == c'\t' or c == c'#'


cdef inline Text _word_at(const char* at) noexcept nogil:
    cdef Text word = Text(start=at, size=0)
    while not _ends_word(at[word.size]):
        word.size += 1
    return word


cdef inline const char* _after_id(const char* at, uint64_t* number) noexcept nogil:
    """Reads an id and its colon. NULL if that is not what stands there."""
    cdef const char* start = at
    cdef uint64_t total = 0
    while is_digit(at[0]):
        total = total * 10 + <uint64_t>(at[0] - c'0')
        at += 1
    number[0] = total
    if at[0] != c':' or at == start or at - start > 19 and parse_id(start, at - start, number) != TOKEN:
        return NULL
    return at + 1


cdef int _refuse_value(Text word, Text value, TokenStatus status) except -1 with gil:
    raise InputError(f"in {short_repr(decoded(word))}, {status_message(status, decoded(value))}")


cdef uint8_t _any_field_above(const uint8_t* text, int64_t size, uint8_t highest) noexcept nogil:
    """Without branches, so that the compiler makes it a vector loop."""
    cdef uint8_t first, second, above, found = 0
    cdef int64_t i
    for i in range(size - 3):
        first, second = text[i + 1] - c'0', text[i + 2] - c'0'
        above = (second == c':' - c'0') & (first > highest)
        above |= (second < 10) & ((<uint8_t>(first * 10 + second) > highest) | (<uint8_t>(text[i + 3] - c'0') < 10))
        found |= (text[i] <= c' ') & (first < 10) & above
    return found


def may_have_field_above(bytes lines not None, int64_t highest) -> bool:
    """False only if no field number in these libffm lines is higher. It is many times as fast as parsing them."""
    cdef bytes start = b"\n" + lines[:3]
    return (
        not 0 <= highest < 100 or _any_field_above(start, len(start), highest)
        or _any_field_above(lines, len(lines), highest)
    )


@cython.final
cdef class NumberedParser(Parser):
    cdef bint _has_fields
    cdef bint _weighted
    cdef readonly bint has_weights  # so far
    cdef list _row

    def __init__(self, bint has_fields, bint weighted):
        """With `weighted`, a first word with one colon is label:weight."""
        self._has_fields, self._weighted = has_fields, weighted

    cdef int _keep(self, const Item* item) except -1 with gil:
        """NULL starts a row."""
        if item == NULL:
            self._row = []
        elif self._has_fields:
            self._row.append((item.field, item.key, item.value))
        else:
            self._row.append((item.key, item.value))
        return 0

    cdef int _keep_row(self) except -1 with gil:
        self.kept.append(self._row)
        return 0

    cdef inline const char* _read_item(self, const char* start) except NULL nogil:
        cdef Item item = Item(field=0, key=0, value=1)
        cdef const char* at = _after_id(start, &item.field) if self._has_fields else start
        cdef TokenStatus status = TOKEN
        cdef Text value
        if at != NULL:
            at = _after_id(at, &item.key)
        if at == NULL or item.field >> 63 or _ends_word(at[0]):
            value = _word_at(start)
            if value.size > 4 and memcmp(start, "qid:", 4) == 0:
                return start + value.size
            if self._has_fields:
                refuse("", value, " is not field:id:value, with whole numbers from 0 up as the field and the id")
            refuse("", value, " is not id:value, with a whole number from 0 up as the id")
        if at[0] == c'1' and _ends_word(at[1]):
            at += 1
        else:
            value = _word_at(at)
            at += value.size
            status = parse_number(value.start, value.size, c'.', &item.value)
            if status == TOKEN and item.value != 0:
                status = check_value(item.value)
        if status == TOKEN:
            self.codec.add_id(item.field, item.key, <float>item.value, self.batch)
            if self.kept is not None:
                self._keep(&item)
        elif status != MISSING:
            _refuse_value(_word_at(start), value, status)
        return at

    cdef int read_record(self) except -1 nogil:
        cdef const char* at = self.at
        self.next_record, self.record_lines = <const char*>memchr(at, c'\n', self.end - at) + 1, 1
        while is_gap(at[0]):
            at += 1
        cdef Text label = _word_at(at)
        if label.size == 0:
            return 1
        cdef const char* colon = <const char*>memchr(at, c':', label.size)
        cdef const char* stop = at + label.size
        self.weights[self.batch.rows] = 1
        if colon != NULL and self._weighted and at[0] != c'q' and memchr(colon + 1, c':', stop - colon - 1) == NULL:
            label.size, self.has_weights = colon - at, True
            self.take_weight(Text(start=colon + 1, size=stop - colon - 1), c'.')
        elif colon != NULL:
            if self.need >= REAL and not self._has_fields:
                refuse("the label is missing; if ", label, " is label:weight, give the option weight (--weight weight)")
            label.size, stop = 0, at
        if label.size > 1 and memchr(at, c',', label.size) != NULL:
            refuse("", label, " is several labels, and a model learns one")
        self.take_label(label, c'.')
        at = stop
        if self.kept is not None:
            self._keep(NULL)
        while True:
            while is_gap(at[0]):
                at += 1
            if _ends_word(at[0]):
                break
            at = self._read_item(at)
        self.batch.end_row()
        if self.kept is not None:
            self._keep_row()
        return 1
