"""Python rows to entries. No bytecode runs for a field whose value is of a built-in type."""

cimport cython
from cpython.dict cimport PyDict_CheckExact, PyDict_GetItemWithError
from cpython.float cimport PyFloat_AS_DOUBLE, PyFloat_Check, PyFloat_CheckExact
from cpython.list cimport PyList_CheckExact
from cpython.long cimport PyLong_AsLongLongAndOverflow, PyLong_Check, PyLong_CheckExact
from cpython.object cimport PyObject
from cpython.ref cimport Py_XDECREF, Py_XINCREF
from cpython.sequence cimport PySequence_Fast_GET_SIZE, PySequence_Fast_ITEMS
from cpython.tuple cimport PyTuple_CheckExact
from cpython.unicode cimport PyUnicode_AsUTF8AndSize, PyUnicode_Check, PyUnicode_CheckExact
from libc.math cimport copysign, fabs, log
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from pyfmrt.kernels._types cimport NO_FIELD, RAW_ID, Entry
from pyfmrt.rows._batch cimport Batch
from pyfmrt.rows._hash cimport xxh64
from pyfmrt.rows._lists cimport PLAIN, Lists
from pyfmrt.rows._tokens cimport (
    BINNED, CATEGORICAL, ID, MISSING, NOT_AN_ID, NUMERIC, SMALL_BINS, SMALL_COUNTS, TOKEN, TOO_LARGE, Field, Items,
    TokenKind, TokenStatus, as_item, check_value, count_in, fill_small_bins, from_bool, from_float, from_integer,
    from_numeric_text, from_signed, from_small_count, from_text, items_of, next_item, open_binned, status_message,
)
from pyfmrt.util._platform cimport likely, prefetch, unlikely

from collections.abc import Mapping, Sequence
from numbers import Number

import numpy as np

from pyfmrt import limits
from pyfmrt.errors import InputError, short_repr
from pyfmrt.rows.values import as_text, could_be_weights, is_nested


cdef extern from "Python.h":
    """
    #define is_ascii_str(value) (PyUnicode_CheckExact(value) && PyUnicode_IS_COMPACT_ASCII(value))
    #define ascii_data(text) ((const char*)((PyASCIIObject*)(text) + 1))
    #define known_hash(text) (((PyASCIIObject*)(text))->hash)
    """
    bint is_ascii_str(PyObject* value)
    const char* ascii_data(PyObject* text)
    Py_hash_t known_hash(PyObject* text)  # -1 if it has not been computed
    Py_ssize_t PyUnicode_GET_LENGTH(PyObject* text)
    long long exact_int_value "PyLong_AsLongLongAndOverflow"(PyObject* number, int* overflow)

cdef extern from "rows/_dicts.h":
    ctypedef struct DictItem:
        PyObject* name
        PyObject* value
    const DictItem* borrow_items(dict row, DictItem* room)

cdef enum:
    BORROWED = 512
    UNUSABLE = 100  # beyond the statuses: the value's type means nothing to the field

KINDS = ("categorical", "numeric", "binned", "edges", "id", "vector", "time")  # in the order of TokenKind

cdef Field _ID_FIELD
_ID_FIELD.kind = ID
cdef uint8_t _SMALL_BINS[SMALL_COUNTS]
fill_small_bins(_SMALL_BINS)


cdef int _from_str(const Field* field, object text, Entry* entry) except -1:
    cdef Py_ssize_t size
    cdef const char* data
    try:
        data = PyUnicode_AsUTF8AndSize(text, &size)
    except UnicodeEncodeError:
        return UNUSABLE
    return from_text(field, data, size, entry)


cdef int _from_int(const Field* field, object number, Entry* entry) except -1:
    cdef int overflow
    cdef int64_t small = PyLong_AsLongLongAndOverflow(number, &overflow)
    if not overflow:
        return from_signed(field, small, entry)
    bits = int.bit_length(number)
    if overflow > 0 and bits <= 64:
        return from_integer(field, number, False, entry)
    if field.kind == ID:
        return NOT_AN_ID
    if bits > 1023:
        return TOO_LARGE
    if field.kind == CATEGORICAL:
        return _from_str(field, int.__repr__(number), entry)
    return from_float(field, float(number), entry)


cdef int _from_scalar(const Field* field, object value, Entry* entry) except -1:
    """A TokenStatus, or UNUSABLE."""
    if PyUnicode_Check(value):
        return _from_str(field, value, entry)
    if value is None:
        return MISSING
    if value is True or value is False:
        return from_bool(field, value is True, entry)
    if PyLong_Check(value):
        return _from_int(field, value, entry)
    if PyFloat_Check(value):
        return from_float(field, PyFloat_AS_DOUBLE(value), entry)
    if isinstance(value, bytes):
        return from_text(field, <bytes>value, len(<bytes>value), entry)
    if isinstance(value, (list, tuple, set, frozenset, dict)):
        return UNUSABLE
    if isinstance(value, np.floating):
        return from_float(field, float(value), entry)
    if isinstance(value, np.bool_):
        return from_bool(field, bool(value), entry)
    if isinstance(value, np.integer) and not isinstance(value, np.timedelta64):
        return _from_int(field, int(value), entry)
    if isinstance(value, (bytearray, memoryview)):
        return _from_scalar(field, bytes(value), entry)
    text = as_text(value)
    return UNUSABLE if text is None else _from_str(field, text, entry)


cdef inline int _from_ascii(const Field* field, const char* text, Py_ssize_t size, Entry* entry) noexcept:
    """For the text of a str, which follows its header, so that a short count can be read as one word."""
    cdef uint32_t word
    cdef int count
    if field.kind == BINNED and likely(size <= 4):
        memcpy(&word, text + size - 4, 4)
        count = count_in(word, size)
        if likely(count >= 0):
            return from_small_count(field, count, entry) + (MISSING - TOKEN) * (size == 0)  # a branch would be missed
    return from_text(field, text, size, entry)


cdef inline int _from_plain(const Field* field, PyObject* value, Entry* entry) noexcept:
    """The types that can be read without running or allocating anything; UNUSABLE for the rest."""
    cdef int overflow
    cdef int64_t number
    if likely(is_ascii_str(value)):
        return _from_ascii(field, ascii_data(value), PyUnicode_GET_LENGTH(value), entry)
    if value == <PyObject*>None:
        return MISSING
    if PyFloat_CheckExact(<object>value):
        return from_float(field, PyFloat_AS_DOUBLE(<object>value), entry)
    if not PyLong_CheckExact(<object>value):
        return UNUSABLE
    number = exact_int_value(value, &overflow)
    return UNUSABLE if overflow else from_signed(field, number, entry)


cdef inline bint _is_simple(PyObject* value) noexcept:
    return PyUnicode_CheckExact(<object>value) or PyLong_CheckExact(<object>value) or PyFloat_CheckExact(<object>value)


cdef inline bint _add_plain_list(const Field* field, PyObject* value, int64_t spare, Batch batch) except -1:
    """False, with nothing added, unless it is a list or tuple of plain tokens. Leaves room for `spare` entries."""
    if field.kind == NUMERIC or not (PyList_CheckExact(<object>value) or PyTuple_CheckExact(<object>value)):
        return False
    cdef PyObject** tokens = PySequence_Fast_ITEMS(<object>value)
    cdef int64_t i, size = batch.size, count = PySequence_Fast_GET_SIZE(<object>value)
    cdef int status
    if count > BORROWED:
        return False
    batch.reserve(count + spare)
    for i in range(count):
        prefetch(tokens[i])
    for i in range(count):
        status = _from_plain(field, tokens[i], batch.entries + size)
        if status != TOKEN and (status != MISSING or field.splitter):
            return False
        size += status == TOKEN
    batch.size = size
    return True


cdef list _owned(const DictItem* borrowed, Py_ssize_t count):
    """Names and values in turn. They are held first, as making the list may start the garbage collector."""
    cdef DictItem held[BORROWED]
    cdef Py_ssize_t i
    cdef list items
    for i in range(count):
        held[i] = borrowed[i]
        Py_XINCREF(held[i].name)
        Py_XINCREF(held[i].value)
    try:
        items = []
        for i in range(count):
            items.append(<object>held[i].name)
            items.append(<object>held[i].value)
        return items
    finally:
        for i in range(count):
            Py_XDECREF(held[i].name)
            Py_XDECREF(held[i].value)


cdef inline Name* _place_for(Name* names, size_t mask, Py_hash_t code) noexcept:
    """A name is known by its 64-bit hash, as a token is."""
    cdef size_t at = code & mask
    while unlikely(names[at].hash != code) and names[at].field != NULL:
        at = (at + 1) & mask
    return &names[at]


cdef double real_number(object value, str what) except? -1:
    """A label, a weight or a token's multiplier, which must be a number and not text."""
    if PyFloat_Check(value):
        return PyFloat_AS_DOUBLE(value)
    if PyLong_Check(value) or (
        isinstance(value, (Number, np.bool_)) and not isinstance(value, (complex, np.complexfloating))
    ):
        try:
            return float(value)
        except (OverflowError, TypeError, ValueError):
            pass
    raise InputError(f"{what} must be a number, not {short_repr(value)}")


cdef float _multiplier(object value) except? -1:
    """0 if the token is to be left out."""
    if value is None:
        return 0
    cdef double number = real_number(value, "a token's value")
    cdef TokenStatus status = check_value(number)
    if status != TOKEN and status != MISSING:
        raise InputError(status_message(status, value))
    return <float>number if status == TOKEN else 0


include "value_steps.pxi"


cdef bint _is_sequence(object value) except -1:
    return isinstance(value, (list, tuple)) or (
        isinstance(value, Sequence) and not isinstance(value, (str, bytes, bytearray, memoryview))
    )


cdef int _refuse_item(Codec codec, int number, bytes text, TokenStatus status) except -1:
    return codec.refuse(number, status_message(status, text.decode(errors="replace")))


cdef dict _records_with(dict records, tuple names):
    """A copy, if any of the names is dotted."""
    cdef dict changed = {}
    for name in names:
        parts = (name or "").split(".", limits.MAX_NESTING)
        for depth in range(1, len(parts)):
            start = ".".join(parts[:depth])
            if start not in changed:
                changed[start] = dict(records.get(start, ()))
            changed[start][parts[depth]] = name if depth == len(parts) - 1 else f"{start}.{parts[depth]}"
    return {**records, **changed} if changed else records


cdef inline bint _is_plain(Codec codec, int number) noexcept:
    return codec._lists is None or codec._lists.listings[number].role == PLAIN


@cython.final
@cython.auto_pickle(False)
cdef class Codec:
    """A schema, compiled. It has the fields of `base`, if any, and then `fields`.

    Those are (name, kinds.Parts), with a name of None for a removed field. `listings` is for `Lists`, for all the
    fields, and is empty if none needs that. With `grows`, a row's unknown names are about to become fields.
    `compresses` is the rule `compress_values`.
    """

    def __cinit__(
        self, list fields not None, listings, bint takes_numbered, bint takes_pairs, bint grows, bint compresses,
        Codec base=None,
    ):
        cdef Field* field
        cdef bytes encoded
        cdef bytearray table
        cdef int total = len(fields) + (0 if base is None else base.count)
        self._takes_numbered, self._takes_pairs, self._grows = takes_numbered, takes_pairs, grows
        self._compresses = compresses
        self.fields = <Field*>calloc(total + 1, sizeof(Field))
        self._id_fields = <uint16_t*>calloc(total + 1, sizeof(uint16_t))
        if self.fields == NULL or self._id_fields == NULL:
            raise MemoryError
        self.names, self.numbers, self.records, tables = (), {}, {}, []
        if base is not None:
            self.count, self._id_count = base.count, base._id_count
            memcpy(self.fields, base.fields, base.count * sizeof(Field))
            memcpy(self._id_fields, base._id_fields, base._id_count * sizeof(uint16_t))
            self.names, self.numbers, self.records = base.names, base.numbers.copy(), base.records
            tables += base._tables
        added = tuple([name for name, _ in fields])
        self.names, self.records = self.names + added, _records_with(self.records, added)
        self._lists = Lists(self.names, list(listings)) if listings else None
        for name, parts in fields:
            if name is not None and self.numbers.setdefault(name, self.count) != self.count:
                raise InputError(f"there is already a field {short_repr(name)}")
            field = &self.fields[self.count]
            field.number = self.count
            self.count += 1
            encoded = (name or "").encode()
            field.seed, field.kind = xxh64(encoded, len(encoded), 0), <TokenKind><int>KINDS.index(parts.tokens)
            field.canonical, field.splitter = parts.canonical, ord(parts.splitter or "\0")
            if field.kind == BINNED:
                tables.append(table := bytearray(SMALL_BINS * sizeof(uint64_t)))
                open_binned(field, _SMALL_BINS, <uint64_t*><char*>table)
            elif parts.edges:
                tables.append(table := bytearray(np.array(parts.edges, np.float64).tobytes()))
                field.edges, field.edge_count = <double*><char*>table, len(parts.edges)
            if field.kind == ID and _is_plain(self, field.number):
                self._id_fields[self._id_count] = NO_FIELD if name is None else field.number
                self._id_count += 1
        self._tables = tuple(tables)
        self._index_names()

    cdef int _index_names(self) except -1:
        cdef Py_hash_t code
        self._hash_mask = (4 << int.bit_length(self.count)) - 1
        self._by_hash = <Name*>calloc(self._hash_mask + 1, sizeof(Name))
        if self._by_hash == NULL:
            raise MemoryError
        for name, number in self.numbers.items():
            code = hash(name)
            _place_for(self._by_hash, self._hash_mask, code)[0] = Name(hash=code, field=&self.fields[<int>number])
        return 0

    def __dealloc__(self):
        free(self._by_hash)
        free(self.fields)
        free(self._id_fields)

    cdef int refuse(self, int number, str reason) except -1:
        raise InputError(f"field {short_repr(self.names[number])}: {reason}")

    cdef int _number_of(self, object name) except -2:
        """-1 if there is no such field."""
        if not PyUnicode_Check(name):
            raise InputError(f"the keys of a row are field names, which are text, not {short_repr(name)}")
        cdef PyObject* found = PyDict_GetItemWithError(self.numbers, name)
        return -1 if found == NULL else <int><object>found

    cdef int _add_other(self, int number, object value, Batch batch) except -1:
        """Several tokens in one field, or a value that is refused."""
        cdef const Field* field = &self.fields[number]
        cdef int status
        cdef float multiplier = 1
        if isinstance(value, np.ndarray):
            value = list(value) if value.dtype.kind in "mM" and value.ndim else value.tolist()
            if not isinstance(value, list):
                return self.add_value(number, value, batch)
        cdef bint several = isinstance(value, (list, tuple, set, frozenset))
        cdef bint weighted = not several and isinstance(value, (dict, Mapping))
        if isinstance(value, str):
            self.refuse(number, f"{short_repr(value)} cannot be written as UTF-8")
        if not _is_plain(self, number) and not isinstance(value, (list, tuple)):
            self.refuse(number, f"it takes its values in a list, not the {type(value).__name__} {short_repr(value)}")
        if field.kind == NUMERIC or not (several or weighted):
            kind = KINDS[<int>field.kind]
            self.refuse(number, f"a {kind} field cannot take the {type(value).__name__} {short_repr(value)}")
        for token in value:
            if weighted:
                try:
                    multiplier = _multiplier(value[token])
                except InputError as error:
                    self.refuse(number, str(error))
            batch.reserve(1)
            status = _from_scalar(field, token, &batch.entries[batch.size])
            if status == UNUSABLE:
                self.refuse(number, f"{short_repr(token)} cannot be a token")
            status = as_item(field, <TokenStatus>status, &batch.entries[batch.size])
            if status != TOKEN and status != MISSING:
                self.refuse(number, status_message(<TokenStatus>status, token))
            if weighted:
                batch.entries[batch.size].value = multiplier
            batch.size += status == TOKEN and multiplier != 0
        return 0

    cdef int add_items(
        self, const Field* field, const char* text, Py_ssize_t size, char mark, Batch batch
    ) except -1 nogil:
        """Text for a field with a splitter. `mark` is the decimal mark."""
        cdef Split split = split_of(field, text, size)
        cdef int64_t first = batch.size
        cdef int added = 0
        while added >= 0:
            batch.size += added
            batch.reserve(1)
            added = next_entry(&split, field, mark, &batch.entries[batch.size])
        if split.size >= 0:
            with gil:
                _refuse_item(self, field.number, split.text[:split.size], split.status)
        batch.size = batch.size if split.any_given else first
        return 0

    cdef int add_value(self, int number, object value, Batch batch) except -1:
        cdef int status
        cdef bytes text
        if self.fields[number].splitter and isinstance(value, (str, bytes)):
            try:
                text = str.encode(value) if isinstance(value, str) else bytes(value)
            except UnicodeEncodeError:
                return self._add_other(number, value, batch)
            return self.add_items(&self.fields[number], text, len(text), c'.', batch)
        if batch.size == batch.capacity:
            batch.reserve(1)
        status = _from_scalar(&self.fields[number], value, &batch.entries[batch.size])
        if status == TOKEN:
            batch.size += 1
        elif status == UNUSABLE:
            self._add_other(number, value, batch)
        elif status != MISSING:
            self.refuse(number, status_message(<TokenStatus>status, value))
        return 0

    cdef int _add_record(self, object name, object value, Batch batch, int depth) except -1:
        """A value whose name is no field. An object's members are the fields with dotted names."""
        cdef dict members = self.records.get(name)
        cdef bint nested = type(value) is dict or not isinstance(value, (str, int, float)) and is_nested(value)
        if members is None:
            if not (nested and self._grows):
                return batch.note_unknown(name)
            if could_be_weights(value) and not any([str(seen).startswith(f"{name}.") for seen in batch.unknown]):
                return batch.note_unknown(name)
            members = {}
        elif not nested:
            if not (value is None or isinstance(value, (list, tuple)) and not value):
                return batch.note_unknown(name)
            value = {}
        if depth == limits.MAX_NESTING:
            raise InputError(f"the row is nested more than {limits.MAX_NESTING} deep")
        given = set() if batch.marks_absent else None
        for record in (value,) if type(value) is dict or isinstance(value, Mapping) else value:
            if type(record) is not dict and not isinstance(record, Mapping):
                raise InputError(f"{short_repr(name)} is a list of objects, and holds {short_repr(record)}")
            for key, item in list(record.items()):
                self._add_named(members.get(key) or f"{name}.{key}", item, batch, depth + 1)
            if given is not None:
                given.update(record)
        if given is not None:  # a candidate's object takes the place of the context's, whole
            for key in members.keys() - given:
                self._add_named(members[key], None, batch, depth + 1)
        return 0

    cdef int _add_named(self, object name, object value, Batch batch, int depth) except -1:
        cdef int64_t before = batch.size
        cdef int number = self._number_of(name)
        if number < 0:
            return self._add_record(name, value, batch, depth)
        self.add_value(number, value, batch)
        if batch.marks_absent and batch.size == before:
            batch.mark_absent(number)
        return 0

    cpdef int check_numbered(self, bint pairs) except -1:
        if not self._takes_numbered:
            raise InputError('numbered rows address fields of the kind "id", and this model has none: give named rows')
        if pairs and not self._takes_pairs:
            raise InputError("this model needs each id's field, as in (field, id, value): use an FM for (id, value)")
        return 0

    cdef int add_id(self, int64_t position, uint64_t key, float value, Batch batch) except -1 nogil:
        """One entry of a numbered row, in the id field at this position."""
        if position >= self._id_count:
            batch.note_stray(position)
        if batch.size == batch.capacity:
            batch.reserve(1)
        batch.size += numbered_entry(
            self._id_fields, self._id_count, position, key, value, self._compresses, &batch.entries[batch.size]
        )
        return 0

    cdef int _add_numbered_item(self, object item, Batch batch) except -1:
        cdef Entry position, entry
        if isinstance(item, (np.ndarray, np.void)):
            item = item.tolist()
        if not _is_sequence(item) or not 2 <= len(item) <= 3:
            raise InputError(f"a numbered row holds (field, id, value) or (id, value), not {short_repr(item)}")
        cdef tuple parts = tuple(item)
        self.check_numbered(len(parts) == 2)
        position.key = 0
        if len(parts) == 3 and (_from_scalar(&_ID_FIELD, parts[0], &position) != TOKEN or position.key >> 63):
            raise InputError(f"{short_repr(parts[0])} is not a field number, which is a whole number from 0 up")
        key = parts[len(parts) - 2]
        if _from_scalar(&_ID_FIELD, key, &entry) != TOKEN:
            raise InputError(status_message(NOT_AN_ID, key))
        return self.add_id(position.key, entry.key, _multiplier(parts[len(parts) - 1]), batch)

    cdef inline int _add_dict(self, dict row, Batch batch) except -1:
        """The items are borrowed for as long as no Python code can run, which might change the dict."""
        cdef DictItem room[BORROWED]
        cdef Py_ssize_t i, count = len(row)
        if count > BORROWED or batch.marks_absent:
            for name, value in row.copy().items():
                self._add_named(name, value, batch, 0)
            return 0
        cdef const DictItem* item = borrow_items(row, room)
        cdef const DictItem* end = item + count
        for i in range(count):
            prefetch(item[i].value)  # a request's values lie all over the heap
            prefetch(<char*>item[i].value + 56)
        if batch.size + count > batch.capacity:
            batch.reserve(count)
        cdef Entry* entry = batch.entries + batch.size
        cdef Name* names = self._by_hash
        cdef size_t mask = self._hash_mask
        cdef const Field* field
        cdef int status
        cdef bint added
        while item < end and likely(PyUnicode_CheckExact(<object>item.name)):
            field = _place_for(names, mask, known_hash(item.name)).field
            if unlikely(field == NULL):
                if known_hash(item.name) == -1 or not _is_simple(item.value) and (self._grows or self.records):
                    break
                batch.note_unknown(<object>item.name)
                item += 1
                continue
            status = UNUSABLE if unlikely(field.splitter) else _from_plain(field, item.value, entry)
            if unlikely(status != TOKEN and status != MISSING):
                batch.size = entry - batch.entries
                added = _add_plain_list(field, item.value, end - item, batch)
                entry = batch.entries + batch.size
                if not added:
                    break
            entry += status == TOKEN
            item += 1
        batch.size = entry - batch.entries
        if item < end:
            rest = _owned(item, end - item)
            for i in range(0, len(rest), 2):
                self._add_named(rest[i], rest[i + 1], batch, 0)
        return 0

    cdef int add_row(self, object row, Batch batch) except -1:
        cdef int64_t first = batch.size
        if PyDict_CheckExact(row):
            self._add_dict(<dict>row, batch)
        elif not isinstance(row, (list, tuple)) and isinstance(row, Mapping):
            for name, value in row.items():
                self._add_named(name, value, batch, 0)
        else:
            if isinstance(row, np.ndarray):
                row = row.tolist()
            if not _is_sequence(row):
                raise InputError(
                    f"a row is a mapping of field name to value, or a sequence of "
                    f"(field, id, value), not {short_repr(row)}"
                )
            for item in row:
                self._add_numbered_item(item, batch)
            return batch.end_row()
        batch.has_named_rows = True
        return self.end_named_row(batch, first)

    cdef inline int end_named_row(self, Batch batch, int64_t first) except -1 nogil:
        cdef int64_t i
        if self._lists is not None:
            self._lists.resolve(self.fields, batch, first)
        if self._compresses:
            for i in range(first, batch.size):
                batch.entries[i].value = compressed(batch.entries[i].value)
        batch.sort_row(first)
        return batch.end_row()

    def encode(self, rows, Batch batch not None) -> None:
        """Appends the rows. After an error the batch holds those before the bad one, and `batch.rows` says which."""
        try:
            for row in rows:
                self.add_row(row, batch)
        finally:
            batch.drop_row()
