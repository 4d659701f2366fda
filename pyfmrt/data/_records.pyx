"""Dicts, such as a file's records, to entries with their labels and weights."""

cimport cython
from cpython.dict cimport PyDict_GetItemWithError
from cpython.object cimport PyObject
from libc.math cimport NAN, isnan
from libc.stdint cimport int64_t

from pyfmrt.data._text cimport BINARY, REAL
from pyfmrt.rows._batch cimport Batch
from pyfmrt.rows._codec cimport Codec

import numpy as np

from pyfmrt import limits
from pyfmrt.data._text import label_in
from pyfmrt.engine._engine import checked_label, checked_weight
from pyfmrt.errors import InputError


cdef list _listed(object value):
    return value if type(value) is list else [value]


@cython.final
@cython.trashcan(True)  # each may hold the next, by the thousand
cdef class Use:
    """What becomes of one key's value. With `is_record`, an object's members each have a use of their own."""

    def __init__(
        self, str name, int field=-1, *, bint is_label=False, bint is_weight=False,
        bint is_group=False, bint is_unknown=False, bint is_record=False,
    ):
        self.name, self.field = name, field
        self.is_label, self.is_weight, self.is_group, self.is_unknown = is_label, is_weight, is_group, is_unknown
        self.members = {} if is_record else None
        self.is_plain = field >= 0 and not is_group


cdef class RecordParser:
    """`use_of` gives the Use of a dotted name, and is asked once for each."""

    def __init__(self, Codec codec not None, use_of, int need, bint has_label, bint has_weight):
        self.codec, self._use_of, self.root, self.room = codec, use_of, Use("", is_record=True), 2 * limits.MAX_FIELDS
        self._need, self._has_label, self._has_weight = need, has_label, has_weight

    cdef Use use_in(self, Use parent, object key):
        cdef PyObject* found = PyDict_GetItemWithError(parent.members, key)
        if found != NULL:
            return <Use>found
        cdef Use use = self._use_of(str(key) if parent is self.root else f"{parent.name}.{key}")
        if self.room:
            parent.members[key] = use
            self.room -= 1
        return use

    cdef int add_value(self, Use use, object value) except -1:
        if use.is_group:
            self._group = value
        if use.is_label:
            self._label = value
        elif use.is_weight:
            self._weight = value
        elif use.field >= 0:
            self.codec.add_value(use.field, value, self.batch)
            if self.row is not None:  # a name comes again in a list of objects
                self.row[use.name] = _listed(self.row[use.name]) + _listed(value) if use.name in self.row else value
        elif use.members is not None and all([type(item) is dict for item in _listed(value)]):
            for item in _listed(value):
                self.add_members(use, item)
        elif use.is_unknown and not (value is None or type(value) in (dict, list) and not value):
            self.batch.note_unknown(use.name)
        return 0

    cdef int add_members(self, Use parent, dict record) except -1:
        for key, value in record.items():
            self.add_value(self.use_in(parent, key), value)
        return 0

    cdef int add_record(self, object record) except -1:
        if type(record) is not dict:
            raise record
        return self.add_members(self.root, record)

    cdef double _checked_label(self) except? -2:
        label = label_in(self._label) if isinstance(self._label, str) else self._label
        if type(label) is int and (label == 0 or label == 1):
            return label
        if label is None or isinstance(label, float) and isnan(label):
            if self._need >= REAL:
                raise InputError("the label is missing")
            return NAN
        checked_label(label, self._need == BINARY)
        return float(label)

    def parse(self, list records not None, dict constants not None, bint skips, list groups, list kept) -> tuple:
        """Returns the batch, labels, weights, and each bad record's row, place in the list and fault.

        A record may be the InputError that reading it gave. Unless it `skips`, it stops at the first bad one.
        """
        cdef Batch batch = Batch()
        cdef double[:, ::1] numbers = np.ones((2, len(records) + 1))
        cdef int64_t place, first
        self.batch, batch.has_named_rows, faults = batch, True, []
        for place, record in enumerate(records):
            first, self._label, self._weight, self._group = batch.size, None, None, None
            self.row = None if kept is None else {}
            try:
                self.add_record(record)
                if constants:
                    self.add_members(self.root, constants)
                if self._has_label:
                    numbers[0, batch.rows] = self._checked_label()
                if self._has_weight:
                    weight = label_in(self._weight) if isinstance(self._weight, str) else self._weight
                    numbers[1, batch.rows] = checked_weight(weight)
                self.codec.end_named_row(batch, first)
            except InputError as error:
                batch.drop_row()
                faults.append((batch.rows, place, str(error)))
                if not skips:
                    break
                continue
            if groups is not None:
                groups.append(self._group)
            if kept is not None:
                kept.append(self.row)
        self.batch = None
        labels, weights = np.array(numbers[:, :batch.rows])
        return batch, labels if self._has_label else None, weights if self._has_weight else None, faults
