"""Records of cells between separators: CSV and its kin, and the Criteo layout."""

cimport cython
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memchr, memcmp, memcpy, strncmp

from pyfmrt.data._text cimport Parser, Text, decoded, is_gap, is_label, refuse
from pyfmrt.kernels._types cimport Entry
from pyfmrt.rows._tokens cimport (
    CATEGORICAL, ID, MISSING, NOT_A_NUMBER, TIME, TOKEN, VECTOR, Field, Items, TokenStatus, from_numeric_text,
    from_text, is_digit, items_of, next_item, parse_number, small_count, status_message,
)

import re

from pyfmrt.errors import CapacityError, InputError, short_repr


cdef extern from *:
    int __builtin_ctzll(uint64_t bits) nogil


_GROUPED = re.compile(r"[-+]?\d{1,3}([.,'\s]\d{3}){1,9}([.,]\d+)?")

_QUOTING_ADVICE = "; if quotes are ordinary text in this file, give the option quoting (--quoting none)"

cdef enum:  # QUOTINGS in options.py
    ANY_QUOTING = -1
    NO_QUOTES
    DOUBLE
    BACKSLASH

cdef enum:  # what splitting a record gives, if not its number of cells
    CUT_OFF = 0
    TEXT_FOLLOWS = -1
    MERGED = -2

cdef struct Use:  # of a column as a feature
    int column
    int field


cdef Text _text_of(bytes text):
    return Text(start=<const char*>text, size=len(text))


cdef inline const char* _cell_end(const char* at, const char* end, char separator) noexcept nogil:
    """The next separator or newline, eight bytes at a time. The lowest byte that the trick marks is a true match."""
    cdef uint64_t word, a, b, found, ones = 0x0101010101010101ULL
    while at + 8 <= end:
        memcpy(&word, at, 8)
        a, b = word ^ (ones * <unsigned char>separator), word ^ (ones * 10)
        found = ((a - ones) & ~a | (b - ones) & ~b) & ones << 7
        if found:
            return at + (__builtin_ctzll(found) >> 3)
        at += 8
    while at[0] != separator and at[0] != c'\n':
        at += 1
    return at


cdef int64_t _letter_sum(Text text) noexcept nogil:
    """The same for the same letters in any order and case."""
    cdef int64_t i, total = 0
    for i in range(text.size):
        total += text.start[i] | 32
    return total


cdef Py_ssize_t _mark_in(Text text, char mark) noexcept nogil:
    """Where the mark stands, in text that is just digits on both sides of it. Otherwise 0."""
    cdef Py_ssize_t i, found = 0, first = text.size > 0 and text.start[0] == c'-'
    for i in range(first, text.size):
        if text.start[i] == mark and found == 0 and first < i < text.size - 1:
            found = i
        elif not is_digit(text.start[i]):
            return 0
    return found


cdef bint _may_be_thousands(Text text, char mark) noexcept nogil:
    cdef Py_ssize_t at = _mark_in(text, mark), first = text.start[0] == c'-'
    return at != 0 and text.size - at == 4 and at - first <= 3 and text.start[first] != c'0'


@cython.final
cdef class DelimitedParser(Parser):
    """`uses` holds (field number, column), and `layout` is a dialect.Layout.

    `constants` are the cells of further columns, which are the same in each row.
    Without a `decimal_mark`, the first number that shows one settles it.
    """

    cdef Use* _uses
    cdef Text* _cells
    cdef char* _spare  # for the cells of one record that have to be rewritten
    cdef int64_t _spare_size
    cdef int64_t _spare_used
    cdef int _use_count
    cdef int _width
    cdef int _padded_width
    cdef int _label
    cdef int _weight
    cdef int _by
    cdef char _separator  # its first byte
    cdef Text _separator_text
    cdef char _mark
    cdef bint _comma_tokens
    cdef int _quoting
    cdef bint _is_simple  # whether a bare cell ends at the next such byte
    cdef list _held, _groups
    cdef Text _header_text
    cdef int64_t _header_sum
    cdef int64_t _blank_line  # in a file of one column, the first since the last row, or 0
    cdef readonly dict notes  # what to warn of, with the first line that calls for it

    def __cinit__(
        self, layout, list constants, int quoting, list uses, int label, int weight, int by, str decimal_mark not None
    ):
        cdef int width = len(layout.names)
        self._uses = <Use*>calloc(len(uses) + 1, sizeof(Use))
        self._cells = <Text*>calloc(width + len(constants) + 1, sizeof(Text))
        if self._uses == NULL or self._cells == NULL:
            raise MemoryError
        for field, column in uses:
            self._uses[self._use_count] = Use(column=column, field=field)
            self._use_count += 1
        self._width, self._padded_width, self._label, self._weight = width, layout.padded_width, label, weight
        self._by, self._quoting, self._groups, self.notes = by, quoting, [], {}
        self._held = [layout.separator.encode(), layout.header_line, *constants]
        self._separator_text, self._header_text = _text_of(self._held[0]), _text_of(self._held[1])
        for place, constant in enumerate(constants, width):
            self._cells[place] = _text_of(constant)
        self._separator = self._separator_text.start[0]
        self._is_simple = self._separator_text.size == 1 and quoting != BACKSLASH
        self._mark = ord(decimal_mark or "\0")
        # Fixed from the start, so that a token means the same on every line.
        self._comma_tokens = decimal_mark == "," or not decimal_mark and layout.separator == ";"
        self._header_sum = _letter_sum(self._header_text)

    def __dealloc__(self):
        free(self._uses)
        free(self._cells)
        free(self._spare)

    cdef int _no_memory(self) except -1 with gil:
        raise CapacityError("out of memory while reading a line")

    cdef int _reserve_spare(self) except -1 nogil:
        """No cell is rewritten more than twice, and none grows."""
        cdef int64_t needed = 2 * (self.end - self.at)
        cdef void* grown
        if needed > self._spare_size:
            grown = realloc(self._spare, needed)
            if grown == NULL:
                self._no_memory()
            self._spare, self._spare_size = <char*>grown, needed
        return 0

    def take_groups(self) -> list:
        """The cells of the column `by`, for the rows read since the last call."""
        groups, self._groups = self._groups, []
        return groups

    cdef int _note(self, const char* note, int64_t line) except -1 with gil:
        self.notes.setdefault(note.decode(), line)
        return 0

    cdef inline bint _is_separator(self, const char* at) noexcept nogil:
        return at[0] == self._separator and (
            self._is_simple or strncmp(at, self._separator_text.start, self._separator_text.size) == 0
        )

    cdef const char* _read_quoted(self, const char* at, Text* cell, int quoting) noexcept nogil:
        """From after the opening quote to after the closing one. NULL if the chunk ends first."""
        cdef char* out = self._spare + self._spare_used
        cell.start, cell.size = out, 0
        while at < self.end:
            if at[0] == c'"':
                at += 1
                if at[0] != c'"' or quoting == BACKSLASH:
                    self._spare_used += cell.size
                    return at
            elif quoting == BACKSLASH and at[0] == c'\\':
                at += at[1] == c'"' or at[1] == c'\\' or at[1] == c'\n' or self._is_separator(at + 1)
            self.record_lines += at[0] == c'\n'
            out[cell.size] = at[0]
            cell.size += 1
            at += 1
        return NULL

    cdef const char* _read_bare(self, const char* at, Text* cell) noexcept nogil:
        """The slow way, for escapes and long separators. NULL if the chunk ends first."""
        cdef char* out = self._spare + self._spare_used
        cell.start, cell.size = out, 0
        while at < self.end and at[0] != c'\n' and not self._is_separator(at):
            if self._quoting == BACKSLASH and at[0] == c'\\':
                at += at[1] == c'"' or at[1] == c'\\' or at[1] == c'\n' or self._is_separator(at + 1)
                self.record_lines += at[0] == c'\n'
            out[cell.size] = at[0]
            cell.size += 1
            at += 1
        self._spare_used += cell.size
        return at if at < self.end else NULL

    cdef const char* _after_row(self, const char* at) noexcept nogil:
        """Where the next line starts, if this one would be a whole row without regard to quotes. Otherwise NULL."""
        cdef const char* start = at
        cdef int64_t column = 0
        while True:
            if at[0] == c'\n' or self._is_separator(at):
                if column == self._label and not is_label(Text(start=start, size=at - start)):
                    return NULL
                column += 1
                if at[0] == c'\n':
                    return at + 1 if column == self._width else NULL
                at += self._separator_text.size - 1
                start = at + 1
            at += 1

    cdef bint _may_be_merged(self) noexcept nogil:
        """Whether a record of several lines may as well be rows, of which one has a stray quote."""
        cdef const char* second = self._after_row(self.at)
        return second != NULL and self._after_row(second) != NULL

    cdef int _refuse_quote(self, int64_t fault) except -1 with gil:
        """Only the record's first line counts as bad: the quote may have swallowed good ones."""
        self.next_record, self.record_lines = <const char*>memchr(self.at, c'\n', self.end - self.at) + 1, 1
        line = short_repr(decoded(Text(start=self.at, size=min(self.next_record - 1 - self.at, 1000))))
        if fault == CUT_OFF:
            raise InputError(f"a quote is never closed, in {line}{_QUOTING_ADVICE}")
        if fault == MERGED:
            raise InputError(
                f"a quote in {line} would make one cell of lines that look like rows{_QUOTING_ADVICE}; "
                "if it is one cell, give --quoting double"
            )
        raise InputError(
            f"text follows a closing quote, in {line}{_QUOTING_ADVICE}; if \\\" stands for a quote, --quoting backslash"
        )

    cdef int _refuse_width(self, int64_t count) except -1 with gil:
        hint = "; a cell that holds the separator must be in quotes, or follow a backslash under --quoting backslash"
        cells = f"{count:,} cell{'s' * (count != 1)}"
        hint *= count > self._width and self._quoting != NO_QUOTES
        raise InputError(f"the row has {cells}, where {self._width:,} are expected{hint}")

    cdef int _refuse_other_header(self, Text line) except -1 with gil:
        separator = decoded(self._separator_text)
        before, now = [decoded(text).lower().rstrip("\n").split(separator) for text in (self._header_text, line)]
        if sorted(before) == sorted(now):
            self._skips = False  # the rows below it would be read wrongly
            raise InputError("this is a second header, in another order or case: give the files one by one")
        return 0

    cdef inline int _is_header_again(self) except -1 nogil:
        """As in files that were joined end to end."""
        cdef Text line = Text(start=self.at, size=self.next_record - self.at)
        if line.size != self._header_text.size or _letter_sum(line) != self._header_sum:
            return 0
        return memcmp(line.start, self._header_text.start, line.size) == 0 or self._refuse_other_header(line)

    cdef inline int64_t _split(self, bint* blank, int quoting) noexcept nogil:
        """Fills the cells. Returns how many there are, without padding, or why it could not."""
        cdef const char* at = self.at
        cdef const char* start
        cdef char separator = self._separator
        cdef bint is_simple = self._is_simple
        cdef Py_ssize_t step = self._separator_text.size
        # What may pad a cell. No text has a byte of 255, so that stands for the one that separates.
        cdef char space = <char>255 if separator == c' ' else c' ', tab = <char>255 if separator == c'\t' else c'\t'
        cdef int64_t column = 0, count = 0, filled = 0, width = self._width
        cdef Text* cells = self._cells
        cdef Text cell
        self.record_lines, self._spare_used = 1, 0
        while True:
            while at[0] == space or at[0] == tab:
                at += 1
            if at[0] == c'"' and quoting != NO_QUOTES:
                at = self._read_quoted(at + 1, &cell, quoting)
                if at == NULL:
                    return CUT_OFF
                while at[0] == space or at[0] == tab:
                    at += 1
                if at[0] != c'\n' and not self._is_separator(at):
                    return TEXT_FOLLOWS
                filled += width == 1  # "" is how a row of one empty cell is written
            else:
                if is_simple:
                    start, at = at, _cell_end(at, self.end, separator)
                    cell.start, cell.size = start, at - start
                else:
                    at = self._read_bare(at, &cell)
                    if at == NULL:
                        return CUT_OFF
                while cell.size and (cell.start[cell.size - 1] == space or cell.start[cell.size - 1] == tab):
                    cell.size -= 1
            if column < width:
                cells[column] = cell
            column += 1
            filled += cell.size
            if column <= width or cell.size:
                count = column
            if at[0] == c'\n':
                self.next_record, blank[0] = at + 1, filled == 0
                # An empty cell more than usual may have been pushed out by a separator inside another.
                return count if column == self._padded_width or is_gap(separator) else column
            at += step

    cdef int64_t _split_otherwise(self, bint* blank, int64_t outcome) noexcept nogil:
        """For a record that doubled quotes do not explain, or only across lines. Each record speaks for itself.

        Spark writes \\" for a quote, and Hive and its like leave the quotes in a tab-separated cell as they are.
        """
        cdef const char* at = self.at
        cdef int64_t count
        while at[0] != c'\n' and not (at[0] == c'\\' and at[1] == c'"'):
            at += 1
        if at[0] != c'\n' and self._split(blank, BACKSLASH) == self._width and self.record_lines == 1:
            return self._width
        if outcome == TEXT_FOLLOWS and <unsigned char>self._separator < c' ':
            if self._split(blank, NO_QUOTES) == self._width:
                return self._width
        count = self._split(blank, DOUBLE)
        return MERGED if count > 0 and self.record_lines > 1 and self._may_be_merged() else count

    cdef char _mark_for(self, Text text) except -1 nogil:
        cdef char mark
        cdef double unused
        if self._mark:
            return self._mark
        mark = c',' if memchr(text.start, c',', text.size) else c'.' if memchr(text.start, c'.', text.size) else 0
        if mark == 0 or parse_number(text.start, text.size, mark, &unused) != TOKEN:
            return c'.'
        if _may_be_thousands(text, mark) and (mark == c',' or self._separator == c';'):
            refuse("", text, " may hold a decimal mark or a thousands mark: give the option decimal, or drop the marks")
        self._mark = mark
        return mark

    cdef int _refuse_cell(self, int field, Text text, TokenStatus status) except -1 with gil:
        reason = status_message(status, decoded(text))
        if status == NOT_A_NUMBER and (b"." if self._mark == c',' else b",") in text.start[:text.size]:
            reason += f" with the decimal mark {chr(self._mark or c'.')!r}, which the option decimal sets"
        if status == NOT_A_NUMBER and _GROUPED.fullmatch(decoded(text)):
            reason += "; thousands marks are not read"
        return self.codec.refuse(field, reason)

    cdef inline Text _with_point(self, Text text) noexcept nogil:
        """Where the decimal mark is a comma, the token 0,5 is what a request calls 0.5."""
        cdef Py_ssize_t at = _mark_in(text, c',')
        cdef char* out = self._spare + self._spare_used
        if at == 0:
            return text
        memcpy(out, text.start, text.size)
        out[at] = c'.'
        return Text(start=out, size=text.size)

    cdef inline int _add_token(self, const Field* field, Text text) except -1 nogil:
        cdef TokenStatus status
        if text.size <= 0:
            return 0
        if self.batch.size == self.batch.capacity:
            self.batch.reserve(1)
        cdef Entry* entry = &self.batch.entries[self.batch.size]
        if field.kind == CATEGORICAL or field.kind == ID:
            if self._comma_tokens:
                text = self._with_point(text)
            status = from_text(field, text.start, text.size, entry)
        elif small_count(text.start, text.size) >= 0:
            status = from_text(field, text.start, text.size, entry)
        else:
            status = from_numeric_text(field, text.start, text.size, self._mark_for(text), entry)
        if status != TOKEN and status != MISSING:
            self._refuse_cell(field.number, text, status)
        self.batch.size += status == TOKEN
        return 0

    cdef int _add_list(self, const Field* field, Text text) except -1 nogil:
        cdef Items items = items_of(field, text.start, text.size)
        cdef char mark = c'.' if items.bracketed else self._mark or c'.'  # brackets come from a program
        if items.bracketed or field.kind == VECTOR:
            return self.codec.add_items(field, text.start, text.size, mark, self.batch)
        while text.size >= 0:  # each item may have the file's decimal mark
            text.size = next_item(&items, &text.start)
            self._add_token(field, text)
        return 0

    cdef object _value_of(self, const Field* field, Text text):
        cdef double number
        if field.splitter or field.kind == TIME:
            return decoded(text) or None
        if field.kind == CATEGORICAL or field.kind == ID:
            return decoded(self._with_point(text) if self._comma_tokens else text) or None
        return number if parse_number(text.start, text.size, self._mark_for(text), &number) == TOKEN else None

    cdef int _keep_row(self) except -1 with gil:
        cdef Use use
        row = {}
        for use in self._uses[:self._use_count]:
            if (value := self._value_of(&self.codec.fields[use.field], self._cells[use.column])) is not None:
                row[self.codec.names[use.field]] = value
        self.kept.append(row)
        return 0

    cdef int _keep_group(self) except -1 with gil:
        self._groups.append(decoded(self._cells[self._by]) or None)
        return 0

    cdef int read_record(self) except -1 nogil:
        cdef const Field* field
        cdef Text cell
        cdef bint blank = False
        cdef int i
        self._reserve_spare()
        cdef int64_t first = self.batch.size
        cdef int64_t count = self._split(&blank, DOUBLE if self._quoting == ANY_QUOTING else self._quoting)
        if self._quoting == ANY_QUOTING and (count != self._width or self.record_lines > 1):
            count = self._split_otherwise(&blank, count)
        if count == CUT_OFF and not self.last_chunk:
            return 0
        if count <= 0:
            self._refuse_quote(count)
        # Separators alone are a spreadsheet's empty row. Where rows carry no label, they are a row without values.
        if blank and (count != self._width or count == 1 or 0 <= self._label < self._width):
            self._blank_line = self.line if self._width == 1 and self._blank_line == 0 else self._blank_line
            return 1
        if self._is_header_again():
            if self._width == 1:
                self._note("this is the header again, so it is not read as a row", self.line)
            return 1
        if count != self._width:
            self._refuse_width(count)
        if blank:
            self._note("a line of separators alone is read as a row without values", self.line)
        if self._blank_line:
            self._note('a blank line is not read as a row: write "" for a row without a value', self._blank_line)
            self._blank_line = 0
        if self._label >= 0 and self.need:
            self.take_label(self._cells[self._label], self._mark_for(self._cells[self._label]))
        if self._weight >= 0:
            self.take_weight(self._cells[self._weight], self._mark_for(self._cells[self._weight]))
        for i in range(self._use_count):
            cell, field = self._cells[self._uses[i].column], &self.codec.fields[self._uses[i].field]
            if field.splitter:
                self._add_list(field, cell)
            else:
                self._add_token(field, cell)
        self.codec.end_named_row(self.batch, first)
        if self.kept is not None:
            self._keep_row()
        if self._by >= 0:
            self._keep_group()
        return 1
