"""Lines of JSON straight to entries, without a dict for each.

This reads only what is ordinary and right. Any other line is read again by the json module, which has the last word.
"""

cimport cython
from libc.stdint cimport int64_t
from libc.string cimport strncmp

from pyfmrt.data._records cimport RecordParser, Use
from pyfmrt.kernels._types cimport Entry
from pyfmrt.rows._tokens cimport (
    MISSING, NUMERIC, TOKEN, Field, TokenStatus, as_item, from_bool, from_float, from_signed, from_text, is_digit,
    parse_number,
)

from pyfmrt import limits
from pyfmrt.data.jsonline import json_record, json_value

include "json_values.pxi"


cdef Py_ssize_t MAX_TOKENS = limits.MAX_TOKENS


cdef object _as_object(Value value):
    if value.form == WHOLE:
        return value.whole
    if value.form == BOOLEAN or value.form == NOTHING:
        return value.whole != 0 if value.form == BOOLEAN else None
    text = value.start[:value.end - value.start].decode()
    return text[1:len(text) - 1] if value.form == TEXT else float(text) if value.form == FRACTION else json_value(text)


cdef inline TokenStatus _from_scalar(const Field* field, Value value, Entry* entry) noexcept:
    cdef double number
    cdef TokenStatus status
    if value.form == TEXT:
        return from_text(field, value.start + 1, value.end - value.start - 2, entry)
    if value.form == WHOLE:
        return from_signed(field, value.whole, entry)
    if value.form == FRACTION:
        status = parse_number(value.start, value.end - value.start, c'.', &number)
        return from_float(field, number, entry) if status == TOKEN else status
    return from_bool(field, value.whole != 0, entry) if value.form == BOOLEAN else MISSING


@cython.final
cdef class JsonParser(RecordParser):
    """Its records are lines, as bytes. A method that gives a pointer gives where its part ends, or NULL to give up."""

    cdef int64_t _objects

    cdef inline bint _add_scalar(self, const Field* field, Value value, bint is_item) except -1:
        if self.batch.size == self.batch.capacity:
            self.batch.reserve(1)
        cdef Entry* entry = &self.batch.entries[self.batch.size]
        cdef TokenStatus status = _from_scalar(field, value, entry)
        status = as_item(field, status, entry) if is_item else status
        self.batch.size += status == TOKEN
        return status == TOKEN or status == MISSING

    cdef const char* _add_items(self, Use use, const char* at, int depth) except? NULL:
        """A field's scalars, or a record's objects."""
        cdef Value value
        while True:
            at = _after_spaces(at + 1)
            if use.members is not None:
                at = self._add_object(use, at, depth + 1) if at[0] == c'{' else NULL
            else:
                value = _value_at(at, depth + 1)
                at = value.end if value.form != OTHER else NULL
                if at != NULL and not self._add_scalar(&self.codec.fields[use.field], value, True):
                    return NULL
            if at == NULL:
                return NULL
            at = _after_spaces(at)
            if at[0] != c',':
                return at + 1 if at[0] == c']' else NULL

    cdef inline const char* _add_member(self, Use use, const char* at, int depth) except? NULL:
        cdef const Field* field = &self.codec.fields[use.field] if use.is_plain else NULL
        cdef const char* end
        cdef int64_t before = self.batch.size
        cdef bint is_record = use.members is not None and not use.is_group
        if at[0] == c'{' and is_record:
            return self._add_object(use, at, depth)
        if at[0] == c'[' and depth < MAX_NESTING and (is_record or field != NULL and field.kind != NUMERIC):
            end = self._add_items(use, at, depth)
            if end != NULL:
                return end
            self.batch.size = before
        cdef Value value = _value_at(at, depth)
        if value.end == NULL:
            return NULL
        if field != NULL and value.form != OTHER and not (field.splitter and value.form == TEXT):
            return value.end if self._add_scalar(field, value, False) else NULL
        if use.field >= 0 or use.is_label or use.is_weight or use.is_group or is_record and value.form == OTHER:
            self.add_value(use, _as_object(value))
        elif use.is_unknown and value.form != NOTHING and not (value.form == OTHER and value.end - at == 2):
            self.batch.note_unknown(use.name)
        return value.end

    cdef const char* _add_object(self, Use parent, const char* at, int depth) except? NULL:
        """Lines tend to have the same keys in the same order, so each key is first compared with the one expected."""
        cdef Use use = parent.leader, previous = None
        cdef Value key
        cdef int64_t serial = self._objects + 1
        self._objects, at = serial, _after_spaces(at + 1)
        if at[0] == c'}' or depth >= MAX_NESTING:
            return at + 1 if depth < MAX_NESTING else NULL
        while True:
            if use is not None and strncmp(at, use.key, len(use.key)) == 0:
                at += len(use.key)
            else:
                key = _value_at(at, depth)
                if at[0] != c'"' or key.end == NULL or self.room == 0:
                    return NULL
                use = self.use_in(parent, _as_object(key))
                use.key, at = at[:key.end - at], key.end
                if previous is None:
                    parent.leader = use
                else:
                    previous.follower = use
            at = _after_spaces(at)
            if at[0] != c':' or use.seen_in == serial:
                return NULL
            use.seen_in = serial
            at = self._add_member(use, _after_spaces(at + 1), depth + 1)
            if at == NULL:
                return NULL
            at = _after_spaces(at)
            if at[0] != c',':
                return at + 1 if at[0] == c'}' else NULL
            previous, use, at = use, use.follower, _after_spaces(at + 1)

    cdef int add_record(self, object record) except -1:
        cdef bytes line = record
        cdef const char* start = line
        cdef const char* at = _after_spaces(start)
        if at[0] == c'{' and self.row is None and len(line) <= MAX_TOKENS:
            try:
                at = self._add_object(self.root, at, 0)
            except ValueError:  # InputError and JSONDecodeError are both that
                at = NULL
            if at != NULL and _after_spaces(at) == start + len(line):
                return 0
            self.batch.drop_row()
        return RecordParser.add_record(self, json_record(line.decode()))
