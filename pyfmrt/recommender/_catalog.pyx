"""The items that can be recommended. The caller lets one call in at a time.

Items with the same side features share a profile, whose part of the score is computed once for all of them.
"""

cimport cython
from libc.stdint cimport int32_t, int64_t, uint64_t

from pyfmrt.kernels._types cimport Entry, Part
from pyfmrt.recommender._item_vectors cimport Buffer, VectorCache
from pyfmrt.rows._batch cimport Batch
from pyfmrt.rows._codec cimport Codec
from pyfmrt.table._table cimport Store, Table

import numpy as np

from pyfmrt.errors import InputError, short_repr


cdef enum:
    SPARE_PROFILES = 256

cdef tuple _TOKEN_TYPES = (str, int, bytes, float, np.generic)


def keys_of(Codec codec not None, int field, tokens) -> list:
    """The key of each user or item, and None for a missing one."""
    cdef Batch batch = Batch()
    cdef list keys = []
    if not 0 <= field < codec.count:
        raise IndexError(field)
    for token in tokens:
        if token is not None and not isinstance(token, _TOKEN_TYPES):
            raise InputError(f"each {codec.names[field]} is named by one text or number, not {short_repr(token)}")
        batch.drop_row()
        codec.add_value(field, token, batch)
        keys.append(<object>batch.entries[0].key if batch.size else None)
    return keys


@cython.final
@cython.auto_pickle(False)
cdef class Profiles:
    """The distinct sets of side features. It only grows."""

    def __cinit__(self, int64_t k):
        self.features, self._numbers, self._starts, self._parts = VectorCache(k), {}, Buffer(), Buffer()
        self._holders = Buffer()
        self._starts.reserve(sizeof(int64_t))
        self._parts.reserve(sizeof(Part))
        (<int64_t*>self._starts.data)[0] = 0

    cdef const Part* parts(self, int64_t number) noexcept nogil:
        return <const Part*>self._parts.data + (<int64_t*>self._starts.data)[number]

    cdef int64_t size(self, int64_t number) noexcept nogil:
        return self.parts(number + 1) - self.parts(number)

    cdef int32_t admit(self, const Store* store, const Entry* entries, int64_t count) except -1:
        """The number of the profile with these entries, which is added if need be."""
        cdef bytes identity = (<const char*>entries)[:count * sizeof(Entry)] if count else b""
        known = self._numbers.get(identity)
        if known is not None:
            return known
        cdef int64_t i, row, start = (<int64_t*>self._starts.data)[self.count]
        self._starts.reserve((self.count + 2) * sizeof(int64_t))
        self._holders.reserve((self.count + 1) * sizeof(int64_t))
        (<int64_t*>self._holders.data)[self.count] = 0
        self._parts.reserve((start + count) * sizeof(Part))
        for i in range(count):
            row = self.features.admit(store, entries[i])
            (<Part*>self._parts.data)[start + i] = Part(row=<int32_t>row, value=entries[i].value)
        self._numbers[identity] = self.count
        self.count += 1
        (<int64_t*>self._starts.data)[self.count] = start + count
        return <int32_t>(self.count - 1)

    cdef void count_holders(self, int64_t number, int change) noexcept:
        cdef int64_t* holders = <int64_t*>self._holders.data + number
        self.in_use += (holders[0] + change > 0) - (holders[0] > 0)
        holders[0] += change

    cdef int append_entries(self, int64_t number, Batch batch) except -1:
        cdef const Part* parts = self.parts(number)
        cdef int64_t i, count = self.size(number)
        batch.reserve(count)
        for i in range(count):
            batch.entries[batch.size] = self.features.feature(parts[i].row)[0]
            batch.entries[batch.size].value = parts[i].value
            batch.size += 1
        return 0


@cython.final
@cython.auto_pickle(False)
cdef class Catalog:
    """Items have the places 0 to len - 1. `table` holds float32 rows of one column."""

    def __cinit__(self, Table table not None):
        self.table, self.names, self._profile_of = table, [], Buffer()
        self.ids, self.profiles = VectorCache(table.store.k), Profiles(table.store.k)

    def __len__(self):
        return self.ids.count

    def __contains__(self, key):
        return key in self.ids.row_of

    cdef int32_t* profile_of(self) noexcept nogil:
        return <int32_t*>self._profile_of.data

    cdef int _put(self, uint64_t key, object name, const Entry* entries, int64_t count) except -1:
        self.changes += 1
        self._drop_unused_profiles()
        cdef int32_t profile = self.profiles.admit(&self.table.store, entries, count)
        cdef int64_t place, earlier = self.ids.count
        self._profile_of.reserve((self.ids.count + 1) * sizeof(int32_t))
        self.names.append(name)
        try:
            place = self.ids.admit(&self.table.store, Entry(key=key, value=1, field=ITEM, flags=0))
            if place < earlier:
                self.profiles.count_holders(self.profile_of()[place], -1)
            self.profiles.count_holders(profile, 1)
            self.profile_of()[place] = profile
        finally:
            del self.names[self.ids.count:]
        return 0

    def put(self, uint64_t key, name, Batch features not None) -> None:
        """Adds an item, or replaces its side features."""
        self._put(key, name, features.entries, features.size)

    def put_all(self, list keys, list names, const int64_t[::1] lengths, const unsigned char[::1] entries) -> None:
        """The reverse of `side_features`."""
        cdef int64_t i, at = 0, total = entries.shape[0] // sizeof(Entry)
        cdef const Entry* first = <const Entry*>&entries[0] if total else NULL
        if not len(keys) == len(names) == lengths.shape[0]:
            raise ValueError("each item needs a key, a name and a length")
        for i in range(lengths.shape[0]):
            if not 0 <= lengths[i] <= total - at:
                raise ValueError("the lengths do not fit the entries")
            self._put(keys[i], names[i], first + at, lengths[i])
            at += lengths[i]

    def remove(self, key) -> bool:
        """The last item takes its place. False if there is no such item."""
        if key not in self.ids.row_of:
            return False
        cdef int64_t place = self.ids.row_of[key]
        self.changes += 1
        self.ids.drop(place)
        self.profiles.count_holders(self.profile_of()[place], -1)
        self.profile_of()[place] = self.profile_of()[self.ids.count]
        self.names[place] = self.names[self.ids.count]
        self.names.pop()
        return True

    cdef int _drop_unused_profiles(self) except -1:
        """Once there are many, so that memory and time follow the items held and not all that there have been."""
        if self.profiles.count < 2 * self.profiles.in_use + self.ids.count // 16 + SPARE_PROFILES:
            return 0
        cdef Profiles used = Profiles(self.ids.k)
        cdef Buffer numbers = Buffer()
        cdef Batch batch = Batch()
        cdef int64_t place
        numbers.reserve(self.ids.count * sizeof(int32_t))
        for place in range(self.ids.count):
            batch.drop_row()
            self.profiles.append_entries(self.profile_of()[place], batch)
            (<int32_t*>numbers.data)[place] = used.admit(&self.table.store, batch.entries, batch.size)
            used.count_holders((<int32_t*>numbers.data)[place], 1)
        self.profiles, self._profile_of = used, numbers
        return 0

    cdef int64_t entry_count(self, int64_t place) noexcept:
        return 1 + self.profiles.size(self.profile_of()[place])

    cdef int append_entries(self, int64_t place, Batch batch) except -1:
        """The item's id and side features."""
        batch.reserve(1)
        batch.entries[batch.size] = self.ids.feature(place)[0]
        batch.size += 1
        return self.profiles.append_entries(self.profile_of()[place], batch)

    cdef void refresh(self, int64_t place) noexcept:
        """After the item's weights have changed."""
        cdef int64_t i, profile = self.profile_of()[place]
        self.changes += 1
        self.ids.refresh(&self.table.store, place)
        for i in range(self.profiles.size(profile)):
            self.profiles.features.refresh(&self.table.store, self.profiles.parts(profile)[i].row)

    def side_features(self) -> tuple:
        """How many each item has, and all their entries as bytes."""
        cdef int64_t[::1] lengths = np.zeros(self.ids.count, np.int64)
        cdef Batch batch = Batch()
        cdef int64_t place
        pieces = bytearray()
        for place in range(lengths.shape[0]):
            batch.drop_row()
            self.profiles.append_entries(self.profile_of()[place], batch)
            lengths[place] = batch.size
            if batch.size:
                pieces += (<const char*>batch.entries)[:batch.size * sizeof(Entry)]
        return np.asarray(lengths), np.frombuffer(pieces, np.uint8)
