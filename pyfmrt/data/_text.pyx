"""What the parsers of text files share: the loop over records, labels, and what becomes of a bad row."""

from libc.math cimport NAN, fabs
from libc.stdint cimport int64_t
from libc.string cimport memchr

from pyfmrt.rows._batch cimport Batch
from pyfmrt.rows._codec cimport Codec
from pyfmrt.rows._tokens cimport MISSING, TOKEN, TokenStatus, is_word, parse_number

import numpy as np

from pyfmrt import limits
from pyfmrt.data.streams import NOT_TEXT_REASON
from pyfmrt.errors import InputError, short_repr


cdef enum:  # for one call, which bounds its memory however short the lines are
    MAX_ROWS = 1 << 16
    MAX_SKIPS = 1 << 12

cdef double MAX_MAGNITUDE = limits.MAX_MAGNITUDE


cdef str decoded(Text text):
    return text.start[:text.size].decode("utf-8", "replace")


cdef int _raise(const char* before, Text text, const char* after) except -1 with gil:
    raise InputError(f"{before.decode()}{short_repr(decoded(text))}{after.decode()}")


cdef int refuse(const char* before, Text text, const char* after) except -1 nogil:
    return _raise(before, text, after)


cdef int _raise_not_text() except -1 with gil:
    raise InputError(NOT_TEXT_REASON)


cdef inline TokenStatus _parse_label(Text text, char decimal_mark, double* label) noexcept nogil:
    if text.size == 1 and (text.start[0] == c'0' or text.start[0] == c'1'):
        label[0] = text.start[0] - c'0'
    elif is_word(text.start, text.size, "yes") or text.size == 1 and text.start[0] in b"yYtT":
        label[0] = 1
    elif is_word(text.start, text.size, "no") or text.size == 1 and text.start[0] in b"nNfF":
        label[0] = 0
    else:
        return parse_number(text.start, text.size, decimal_mark, label)
    return TOKEN


cdef bint is_label(Text text) noexcept nogil:
    cdef double unused
    return _parse_label(text, c'.', &unused) == TOKEN or _parse_label(text, c',', &unused) == TOKEN


def label_in(str text not None):
    """The number that a cell of this text would be as a label. None if it is missing, and the text if it is neither."""
    cdef bytes encoded = text.strip().encode(errors="replace")
    cdef double label
    cdef TokenStatus status = _parse_label(Text(start=<const char*>encoded, size=len(encoded)), c'.', &label)
    return label if status == TOKEN else None if status == MISSING else text


cdef class Parser:
    """Reads chunks of UTF-8 that end in a newline, which is the only line ending that it knows."""

    def start(self, Codec codec not None, int need, str where, int64_t line, bint skips) -> None:
        self.codec, self.need, self._where, self.line, self._skips = codec, need, where, line, skips

    cdef int read_record(self) except -1 nogil:
        """Reads the record at `at`, and returns 0 if the chunk ends inside it.

        It sets `next_record` and `record_lines` before it raises, so that a bad record can be skipped.
        """
        return 0

    cdef int take_label(self, Text text, char decimal_mark) except -1 nogil:
        cdef double label = NAN
        cdef TokenStatus status = _parse_label(text, decimal_mark, &label)
        if status == MISSING:
            if self.need >= REAL:
                refuse("the label is missing (", text, ")")
        elif status != TOKEN or fabs(label) > MAX_MAGNITUDE:
            refuse("the label ", text, " is not true, false, yes, no or a number of ordinary size")
        elif self.need == BINARY and not 0 <= label <= 1 and label != -1:
            refuse("the label ", text, " is not from 0 to 1, -1, true or false; others are for the task regression")
        self.labels[self.batch.rows] = label
        return 0

    cdef int take_weight(self, Text text, char decimal_mark) except -1 nogil:
        cdef double* weight = &self.weights[self.batch.rows]
        if parse_number(text.start, text.size, decimal_mark, weight) != TOKEN or not 0 <= weight[0] <= MAX_MAGNITUDE:
            refuse("the weight ", text, " is not a number from 0 up, of ordinary size")
        return 0

    cdef int _read_all(self) except -1 nogil:
        while self.at < self.end and self.batch.rows < MAX_ROWS:
            if self.at[0] == 0:  # streams.NOT_TEXT
                self.next_record, self.record_lines = <const char*>memchr(self.at, c'\n', self.end - self.at) + 1, 1
                _raise_not_text()
            if not self.read_record():
                break
            self.at = self.next_record
            self.line += self.record_lines
        return 0

    def parse(self, bytes chunk not None, bint last_chunk, list kept) -> tuple:
        """Returns the batch, labels, weights, skipped rows, and the text that is left.

        That is the start of a record that the chunk cut off or, if the batch is `full`, any number of records.
        If `kept` is a list, each row is also appended to it as Python objects.
        """
        if chunk and not chunk.endswith(b"\n"):
            raise ValueError("a chunk must end in a newline")
        self.at = chunk
        self.end = self.at + len(chunk)
        cdef double[:, ::1] numbers = np.empty((2, min(len(chunk), MAX_ROWS) + 1))
        self.labels, self.weights = &numbers[0, 0], &numbers[1, 0]
        self.batch, self.last_chunk, self.kept = Batch(), last_chunk, kept
        # Generous, because room that is not used is never touched, and growing copies.
        self.batch.reserve(min(len(chunk), 1 << 21) // 3 + 1)
        skipped = []
        while len(skipped) < MAX_SKIPS:
            try:
                with nogil:
                    self._read_all()
                break
            except InputError as error:
                reason = f"{self._where}, line {self.line}: {error}"
                if not self._skips:
                    raise InputError(reason) from None
            skipped.append((self.batch.rows, reason))
            self.batch.drop_row()
            self.at = self.next_record
            self.line += self.record_lines
        batch, self.batch = self.batch, None
        self.full = batch.rows == MAX_ROWS or len(skipped) == MAX_SKIPS
        labels, weights = np.array(numbers[:, :batch.rows])
        return batch, labels, weights, skipped, self.at[:self.end - self.at]
