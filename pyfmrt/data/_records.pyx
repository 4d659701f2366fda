"""Dicts, as a JSON parser gives them, to entries with their labels and weights."""

cimport cython
from cpython.dict cimport PyDict_GetItemWithError, PyDict_Next
from cpython.object cimport PyObject
from libc.math cimport NAN, fabs, isnan
from libc.stdint cimport int64_t

from pyfmrt.data._text cimport BINARY, REAL
from pyfmrt.rows._batch cimport Batch
from pyfmrt.rows._codec cimport Codec

import numpy as np

from pyfmrt import limits
from pyfmrt.data._text import label_in
from pyfmrt.engine._engine import checked_label, checked_weight
from pyfmrt.errors import InputError


cdef int MAX_NESTING = limits.MAX_NESTING
cdef int64_t UNSOUND = 1LL << 40  # more keys than any text has


@cython.final
cdef class Use:
    """What becomes of one key's value. With `is_record`, an object's members each have a use of their own."""

    cdef str name
    cdef int field
    cdef str splitter
    cdef bint is_label, is_weight, is_group, is_unknown, is_plain
    cdef dict members

    def __init__(
        self, str name, int field=-1, str splitter=None, *, bint is_label=False, bint is_weight=False,
        bint is_group=False, bint is_unknown=False, bint is_record=False,
    ):
        self.name, self.field, self.splitter = name, field, splitter
        self.is_label, self.is_weight, self.is_group, self.is_unknown = is_label, is_weight, is_group, is_unknown
        self.members = {} if is_record else None
        self.is_plain = field >= 0 and splitter is None and not is_group


@cython.final
cdef class RecordParser:
    """`use_of` gives the Use of a dotted name, and is asked once for each."""

    cdef Codec _codec
    cdef Batch _batch
    cdef object _use_of, _label, _weight, _group
    cdef dict _uses, _row
    cdef int _need, _use_count
    cdef bint _has_label, _has_weight

    def __init__(self, Codec codec not None, use_of, int need, bint has_label, bint has_weight):
        self._codec, self._use_of, self._uses = codec, use_of, {}
        self._need, self._has_label, self._has_weight = need, has_label, has_weight

    cdef int _keep(self, Use use, object value) except -1:
        if use.name in self._row:  # from a list of objects
            value = [*_listed(self._row[use.name]), *_listed(value)]
        self._row[use.name] = value
        return 0

    cdef int _add_special(self, Use use, object value) except -1:
        if use.is_group:
            self._group = value
        if use.is_label:
            self._label = value
        elif use.is_weight:
            self._weight = value
        elif use.field >= 0:
            if use.splitter is not None and isinstance(value, str) and not value.startswith("["):
                value = [token.strip(" ") for token in value.split(use.splitter, limits.MAX_TOKENS)]
            self._codec.add_value(use.field, value, self._batch)
            if self._row is not None:
                self._keep(use, value)
        elif use.members is not None and type(value) is dict:
            self._add_members(value, use.members, f"{use.name}.")
        elif use.members is not None and type(value) is list and all([type(item) is dict for item in value]):
            for item in value:
                self._add_members(item, use.members, f"{use.name}.")
        elif use.is_unknown and not (value is None or type(value) in (dict, list) and not value):
            self._batch.note_unknown(use.name)
        return 0

    cdef int _add_members(self, dict record, dict uses, str start) except -1:
        cdef Py_ssize_t place = 0
        cdef PyObject* key
        cdef PyObject* value
        cdef PyObject* found
        cdef Use use
        while PyDict_Next(record, &place, &key, &value):  # the reader made the record, so nobody else can change it
            found = PyDict_GetItemWithError(uses, <object>key)
            if found != NULL:
                use = <Use>found
            else:
                use = self._use_of(f"{start}{<object>key}")
                if self._use_count < 2 * limits.MAX_FIELDS:
                    uses[<object>key] = use
                    self._use_count += 1
            if use.is_plain and self._row is None:
                self._codec.add_value(use.field, <object>value, self._batch)
            else:
                self._add_special(use, <object>value)
        return 0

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
        self._batch, batch.has_named_rows, faults = batch, True, []
        for place, record in enumerate(records):
            first, self._label, self._weight, self._group = batch.size, None, None, None
            self._row = None if kept is None else {}
            try:
                if type(record) is not dict:
                    raise record
                self._add_members({**constants, **record} if constants else record, self._uses, "")
                if self._has_label:
                    numbers[0, batch.rows] = self._checked_label()
                if self._has_weight:
                    weight = label_in(self._weight) if isinstance(self._weight, str) else self._weight
                    numbers[1, batch.rows] = checked_weight(weight)
                self._codec.end_named_row(batch, first)
            except InputError as error:
                batch.drop_row()
                faults.append((batch.rows, place, str(error)))
                if not skips:
                    break
                continue
            if groups is not None:
                groups.append(self._group)
            if kept is not None:
                kept.append(self._row)
        self._batch = None
        labels, weights = np.array(numbers[:, :batch.rows])
        return batch, labels if self._has_label else None, weights if self._has_weight else None, faults


cdef list _listed(object value):
    return value if type(value) is list else [value]


cdef inline int64_t _keys_in(object value, int depth) except -1:
    if type(value) is dict or type(value) is list:
        return _count_keys(value, depth + 1)
    return UNSOUND if type(value) is float and fabs(<double>value) >= 2.0 ** 63 else 0


cdef int64_t _count_keys(object value, int depth) except -1:
    cdef int64_t count = 0
    if depth > MAX_NESTING:
        return UNSOUND
    if type(value) is dict:
        count = len(<dict>value)
        for item in (<dict>value).values():
            count += _keys_in(item, depth)
    else:
        for item in <list>value:
            count += _keys_in(item, depth)
    return min(count, UNSOUND)


def are_sound(list records not None, bytes text not None) -> bool:
    """Whether all that a parser made of these lines are objects, within the limit of nesting, and lost nothing.

    It would lose a key that is given twice, and the digits of an integer beyond 64 bits. Text that only looks like a
    key gives False too.
    """
    cdef const unsigned char* at = text
    cdef int64_t i, keys = 0
    for i in range(len(text) - 1):
        keys += (at[i + 1] == c':') & ((at[i] == c'"') | (at[i] <= c' '))
    for record in records:
        if type(record) is not dict:
            return False
    return _count_keys(records, 0) == keys
