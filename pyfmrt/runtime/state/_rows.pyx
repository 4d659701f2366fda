"""A batch of stored events, on its way to the model."""

cimport cython
from libc.math cimport NAN
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcmp

from pyfmrt.rows._batch cimport Batch
from pyfmrt.rows._codec cimport Codec
from pyfmrt.rows._tokens cimport MISSING, NUMERIC, TOKEN, VECTOR, Field, from_bool, from_float, from_signed, from_text
from pyfmrt.runtime.wire._reading cimport (
    ARRAY, BINARY, BOOLEAN, FLOAT, MAP, NIL, SIGNED, TEXT, Bytes, Event, Item, read_event, read_item,
)

import itertools

import numpy as np

from pyfmrt import limits


cdef enum:
    MAX_NAMES = 512
    MAX_ENTRIES = 4096
    IGNORED = -1  # in place of a field's number
    NOT_PLAIN = -2

cdef struct Name:
    const char* data
    int64_t size
    int number

cdef double LARGEST = limits.MAX_MAGNITUDE


cdef inline bint _add_token(const Field* field, const Item* item, Batch batch) noexcept:
    cdef int status
    if item.type == TEXT or item.type == BINARY:
        status = from_text(field, item.data, item.number, batch.entries + batch.size)
    elif item.type == SIGNED:
        status = from_signed(field, item.number, batch.entries + batch.size)
    elif item.type == FLOAT:
        status = from_float(field, item.real, batch.entries + batch.size)
    elif item.type == BOOLEAN:
        status = from_bool(field, item.number, batch.entries + batch.size)
    else:
        return item.type == NIL
    batch.size += status == TOKEN
    return status == TOKEN or status == MISSING


cdef inline bint _is_same(const Name* name, const Item* item) noexcept:
    cdef int64_t i
    cdef char differs = 0
    if name.size != item.number:
        return False
    if name.size > 8:
        return memcmp(name.data, item.data, name.size) == 0
    for i in range(name.size):
        differs |= name.data[i] ^ item.data[i]
    return differs == 0


@cython.final
@cython.auto_pickle(False)
cdef class Rows:
    """Impressions or labelled rows, end to end. `places` has where each starts, and then the end."""

    cdef const unsigned char[::1] _events
    cdef const int64_t[::1] _places
    cdef readonly object events, places, weights, scores, times, values

    def __init__(self, events, places):
        cdef Py_ssize_t i, count = len(places) - 1
        cdef Event event
        self._events, self._places, self.events, self.places = events, places, events, places
        numbers = np.empty((4, count))
        cdef double[:, ::1] out = numbers
        self.weights, self.scores, self.times, self.values = numbers[0], numbers[1], numbers[2], numbers[3]
        for i in range(count):
            out[0, i] = out[1, i] = out[2, i] = out[3, i] = NAN
            if self._read(i, &event):
                out[0, i], out[1, i], out[2, i], out[3, i] = event.weight, event.score, event.time, event.value

    @staticmethod
    def of(list events not None) -> Rows:
        return Rows(b"".join(events), np.array([0, *itertools.accumulate(map(len, events))]))

    def __len__(self):
        return len(self._places) - 1

    def event(self, Py_ssize_t i) -> bytes:
        return bytes(self.events[self.places[i]:self.places[i + 1]])

    cdef inline bint _read(self, Py_ssize_t i, Event* event) noexcept:
        if self._places[i] == self._places[i + 1]:
            return False
        cdef Bytes base = &self._events[0]
        event.row.data = NULL
        cdef Bytes end = read_event(base + self._places[i], base + self._places[i + 1], LARGEST, event)
        return end != NULL and event.row.data != NULL

    def encode(
        self, Py_ssize_t start, Codec codec not None, number_of, const unsigned char[::1] sieve, dict erased,
        Batch batch not None,
    ) -> int:
        """Appends the rows from `start` on, and returns the first that only the codec can read, if there is one.

        `number_of` takes a name's bytes, and gives its field's number, -1 to ignore it, or -2. A row with a key of
        `erased` is not taken either. `sieve` has a bit set for each of those keys, or is None.
        """
        cdef Name[MAX_NAMES] names
        cdef Py_ssize_t i, j
        cdef Event event
        cdef uint64_t key
        for i in range(MAX_NAMES):
            names[i].size = -1
        for i in range(start, len(self._places) - 1):
            if not (self._read(i, &event) and self._encode_row(&event, codec, number_of, names, batch)):
                batch.drop_row()
                return i
            if sieve is not None:
                for j in range(batch.starts[batch.rows], batch.size):
                    key = batch.entries[j].key
                    if sieve[(key >> 3) & (len(sieve) - 1)] >> (key & 7) & 1 and key in erased:
                        batch.drop_row()
                        return i
            batch.has_named_rows = True
            codec.end_named_row(batch, batch.starts[batch.rows])
        return len(self._places) - 1

    cdef int _encode_row(self, const Event* event, Codec codec, number_of, Name* names, Batch batch) except -1:
        cdef Item row, item
        cdef Bytes end = <Bytes>event.row.data + event.row.number
        cdef Bytes at = read_item(<Bytes>event.row.data, end, &row)
        cdef int64_t i, ignored = 0
        cdef Name* name
        if row.type != MAP or row.number > MAX_NAMES:
            return False
        if batch.size + row.number > batch.capacity:
            batch.reserve(row.number)
        for i in range(row.number):
            at, name = read_item(at, end, &item), &names[i]
            if at == NULL or item.type != TEXT:
                return False
            if not _is_same(name, &item):
                name[0] = Name(item.data, item.number, number_of(item.data[:item.number]))
            at = read_item(at, end, &item)
            if at == NULL or name.number == NOT_PLAIN or name.number >= codec.count:
                return False
            if name.number != IGNORED and codec.fields[name.number].splitter and item.type != NIL:
                return False
            if name.number == IGNORED:
                if item.type >= ARRAY:
                    return False
                ignored += 1
            elif item.type == ARRAY:
                at = self._encode_list(at, end, item.number, &codec.fields[name.number], row.number, batch)
                if at == NULL:
                    return False
            elif not _add_token(&codec.fields[name.number], &item, batch):
                return False
        if at != end or (ignored and ignored == row.number) or batch.size - batch.starts[batch.rows] > MAX_ENTRIES:
            return False
        batch.unknown_count += ignored
        return True

    cdef Bytes _encode_list(
        self, Bytes at, Bytes end, int64_t count, const Field* field, int64_t spare, Batch batch
    ) except? NULL:
        cdef Item item
        if field.kind == NUMERIC or field.kind == VECTOR or batch.size + count - batch.starts[batch.rows] > MAX_ENTRIES:
            return NULL
        batch.reserve(count + spare)
        for _ in range(count):
            at = read_item(at, end, &item)
            if at == NULL or not _add_token(field, &item, batch):
                return NULL
        return at
