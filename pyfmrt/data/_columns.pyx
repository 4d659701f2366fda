"""Columns and sparse matrices to entries, without a Python object for each row."""

from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.stdlib cimport calloc, free

from pyfmrt.kernels._types cimport Entry
from pyfmrt.rows._batch cimport Batch
from pyfmrt.rows._codec cimport Codec
from pyfmrt.rows._tokens cimport (
    MISSING, NUMERIC, TOKEN, Field, TokenStatus, as_item, check_value, from_bool, from_float, from_integer,
    from_signed, from_text, status_message,
)

from pyfmrt.errors import InputError


cdef struct View:  # of a Column, whose arrays tables.py has checked against each other
    int field
    char form  # NumPy's letter for the values' kind, or T for text
    const char* values
    const int64_t* text_ends
    const uint8_t* missing
    const int64_t* codes
    const int64_t* list_ends


cdef char* _address(object array) except? NULL:
    return NULL if array is None else <char*><uint64_t>array.ctypes.data


cdef inline TokenStatus _from_cell(const Field* field, const View* view, int64_t at, Entry* entry) noexcept nogil:
    if view.form == c'T':
        return from_text(field, view.values + view.text_ends[at], view.text_ends[at + 1] - view.text_ends[at], entry)
    if view.form == c'f':
        return from_float(field, (<const double*>view.values)[at], entry)
    if view.form == c'i':
        return from_signed(field, (<const int64_t*>view.values)[at], entry)
    if view.form == c'u':
        return from_integer(field, (<const uint64_t*>view.values)[at], False, entry)
    return from_bool(field, view.values[at] != 0, entry)


cdef int _refuse(Codec codec, const View* view, int64_t at, TokenStatus status) except -1 with gil:
    if view.form == c'T':
        value = view.values[view.text_ends[at]:view.text_ends[at + 1]].decode(errors="replace")
    elif view.form == c'f':
        value = (<const double*>view.values)[at]
    elif view.form == c'i':
        value = (<const int64_t*>view.values)[at]
    elif view.form == c'u':
        value = (<const uint64_t*>view.values)[at]
    else:
        value = view.values[at] != 0
    return codec.refuse(view.field, status_message(status, value))


cdef int _add_object(Codec codec, const View* view, int64_t at, Batch batch) except -1 with gil:
    value = <object>(<PyObject**>view.values)[at]
    return codec.add_value(view.field, value if view.list_ends == NULL else [value], batch)


cdef inline int _add_cell(Codec codec, const View* view, int64_t at, Batch batch) except -1 nogil:
    cdef const Field* field = &codec.fields[view.field]
    cdef TokenStatus status = MISSING
    if view.codes != NULL:
        at = view.codes[at]
    if batch.size == batch.capacity:
        batch.reserve(1)
    if at >= 0 and (view.missing == NULL or not view.missing[at]):
        if view.form == c'O':
            return _add_object(codec, view, at, batch)
        if field.splitter and view.form == c'T' and view.list_ends == NULL:
            return codec.add_items(
                field, view.values + view.text_ends[at], view.text_ends[at + 1] - view.text_ends[at], c'.', batch
            )
        status = _from_cell(field, view, at, &batch.entries[batch.size])
    if view.list_ends != NULL:
        status = as_item(field, status, &batch.entries[batch.size])
    if status != TOKEN and status != MISSING:
        _refuse(codec, view, at, status)
    batch.size += status == TOKEN
    return 0


cdef int _add_rows(Codec codec, const View* views, int count, int64_t start, int64_t stop, Batch batch) except -1 nogil:
    cdef const View* view
    cdef int64_t row, at, first, before
    cdef int i
    for row in range(start, stop):
        first = batch.size
        for i in range(count):
            view, before = &views[i], batch.size
            if view.list_ends == NULL:
                _add_cell(codec, view, row, batch)
            else:
                for at in range(view.list_ends[row], view.list_ends[row + 1]):
                    _add_cell(codec, view, at, batch)
            if batch.marks_absent and batch.size == before:
                batch.mark_absent(view.field)
        codec.end_named_row(batch, first)
    return 0


def encode_columns(Codec codec not None, list columns, int64_t start, int64_t stop, Batch batch not None) -> None:
    """Appends rows start to stop. `columns` holds (field number, Column), best in the order of the fields."""
    cdef View* views = <View*>calloc(len(columns) + 1, sizeof(View))
    cdef View* view
    cdef int i, count = len(columns)
    cdef bint has_objects = False
    if views == NULL:
        raise MemoryError
    try:
        for i in range(count):
            view = &views[i]
            view.field, column = columns[i]
            view.form = c'T' if column.text_ends is not None else ord(column.values.dtype.kind)
            view.values = _address(column.values)
            view.text_ends = <const int64_t*>_address(column.text_ends)
            view.missing = <const uint8_t*>_address(column.missing)
            view.codes = <const int64_t*>_address(column.codes)
            view.list_ends = <const int64_t*>_address(column.list_ends)
            has_objects |= view.form == c'O'
            if view.list_ends != NULL and codec.fields[view.field].kind == NUMERIC:
                codec.refuse(view.field, "a numeric field cannot take a list")
        batch.has_named_rows = True
        if has_objects:  # taking the GIL back for each cell would cost more than keeping it
            _add_rows(codec, views, count, start, stop, batch)
        else:
            with nogil:
                _add_rows(codec, views, count, start, stop, batch)
    finally:
        free(views)


cdef int _refuse_value(int64_t column, double value, TokenStatus status) except -1 with gil:
    raise InputError(f"column {column}: {status_message(status, value)}")


def encode_sparse(
    Codec codec not None, const int64_t[::1] ends, const int64_t[::1] ids, const double[::1] values,
    Batch batch not None,
) -> None:
    """Appends the rows of a checked CSR matrix as (id, value) pairs."""
    cdef int64_t row, at
    cdef TokenStatus status
    codec.check_numbered(True)
    with nogil:
        for row in range(ends.shape[0] - 1):
            for at in range(ends[row], ends[row + 1]):
                status = check_value(values[at])
                if status == TOKEN:
                    codec.add_id(0, ids[at], <float>values[at], batch)
                elif status != MISSING:
                    _refuse_value(ids[at], values[at], status)
            batch.end_row()
