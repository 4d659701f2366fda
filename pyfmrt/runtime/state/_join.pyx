"""The join's loops over events. join.py has the rest of it."""

cimport cython
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_Resize
from libc.math cimport INFINITY, NAN, floor
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport free
from libc.string cimport memcmp, memcpy

from pyfmrt.rows._hash cimport xxh64
from pyfmrt.runtime.state._ids cimport (
    CLOSED, FLAGS, HAS_GIVEN, HAS_LABEL, SHARD_BITS, WAITING, Id, Shard, claim_id, find_id, free_id, prefetch_id,
)
from pyfmrt.runtime.wire._reading cimport IMPRESSION, LABEL, Bytes, Event, read_event

import numpy as np

from pyfmrt import limits


cdef enum:
    AHEAD = 16  # events whose ids are being fetched
    CHUNK_BYTES = 1 << 20

cdef struct Slot:
    double time
    uint64_t key
    uint32_t start  # of its event, in the chunk
    uint32_t size

cdef struct Parsed:
    Event event
    uint64_t key
    Bytes start
    Bytes end

SLOT = np.dtype([("time", "<f8"), ("key", "<u8"), ("start", "<u4"), ("size", "<u4")])
cdef double LARGEST = limits.MAX_MAGNITUDE


cdef inline uint64_t _key(const char* data, Py_ssize_t size) noexcept:
    return max(xxh64(data, size, 0) & ~<uint64_t>FLAGS, <uint64_t>FLAGS + 1)


def key_of(bytes impression_id not None) -> int:
    return _key(impression_id, len(impression_id))


def checksum(const unsigned char[::1] data not None) -> int:
    return xxh64(<const char*>&data[0] if len(data) else NULL, len(data), 0)


def checksums(const unsigned char[::1] data not None, const int64_t[::1] starts, const int64_t[::1] sizes):
    """The low half of each part's."""
    cdef uint32_t[::1] out = np.empty(len(starts), np.uint32)
    cdef const char* base = <const char*>&data[0] if len(data) else NULL
    cdef Py_ssize_t i
    for i in range(len(starts)):
        out[i] = <uint32_t>xxh64(base + starts[i], sizes[i], 0)
    return np.asarray(out)


def survey(bytes events not None):
    """How many events there are, and the earliest time. None if the bytes are anything but events."""
    cdef Bytes at = <Bytes><const char*>events
    cdef Bytes end = at + len(events)
    cdef Event event
    cdef int64_t count = 0
    cdef double earliest = INFINITY
    while at != end:
        at = read_event(at, end, LARGEST, &event)
        if at == NULL:
            return None
        count, earliest = count + 1, min(earliest, event.time)
    return count, earliest


def gather(
    const Slot[::1] slots, const int64_t[::1] chunks, int64_t chunk, const unsigned char[::1] events,
    const int64_t[::1] places, unsigned char[::1] out,
):
    """Copies the event of each slot of that chunk to its place."""
    cdef Py_ssize_t i
    for i in range(len(slots)):
        if chunks[i] != chunk:
            continue
        if <int64_t>slots[i].start + slots[i].size > len(events) or not 0 <= places[i] <= len(out) - slots[i].size:
            raise ValueError("an event lies outside its chunk")
        if slots[i].size:
            memcpy(&out[places[i]], &events[slots[i].start], slots[i].size)


cdef inline int _append(bytearray buffer, const void* data, Py_ssize_t size) except -1:
    cdef Py_ssize_t used = len(buffer)
    PyByteArray_Resize(buffer, used + size)
    memcpy(PyByteArray_AS_STRING(buffer) + used, data, size)
    return 0


cdef inline bint _is_named(const Event* event, bytes name) noexcept:
    return event.name.number == len(name) and memcmp(event.name.data, <const char*>name, len(name)) == 0


@cython.auto_pickle(False)
cdef class JoinBase:
    """A subclass supplies `_seal`, which empties the open chunk, and `_shed`, which makes room."""

    cdef Shard _shards[1 << SHARD_BITS]
    cdef public double window, attribution, bucket_seconds
    cdef public double behind, present  # an impression dated before the first is taken as shown at the second
    cdef public double newest, newest_outcome, oldest_open
    cdef public double last_impression, last_outcome  # the newest times in the last call to `add`
    cdef public int64_t capacity, waiting, closed, impressions
    cdef public double forgotten  # the time of the newest impression whose id is no longer known
    cdef public bint sheds, binary, takes_once
    cdef public bytes label, given
    cdef public bytearray open_events, open_slots
    cdef public dict counts, values
    cdef public object unmatched, silence
    cdef public list late
    cdef double _bucket, _answered_bucket, _heard_bucket
    cdef int64_t _in_bucket, _answered

    def __dealloc__(self):
        cdef int i
        for i in range(1 << SHARD_BITS):
            free(self._shards[i].ids)

    def add(self, bytes events not None, double earliest=-INFINITY, double latest=INFINITY, double now=0) -> list:
        """Takes events that `survey` has passed, and returns those that are labelled rows.

        An impression dated before `earliest`, and any event after `latest`, is taken as having happened `now`.
        """
        cdef Bytes at = <Bytes><const char*>events
        cdef Bytes end = at + len(events)
        cdef Parsed[AHEAD] parsed
        cdef Parsed* one
        cdef int i, count
        labelled = []
        self.last_impression = self.last_outcome = -INFINITY
        while at != end:
            count = 0
            while at != end and count < AHEAD:
                one = &parsed[count]
                one.start, one.end = at, read_event(at, end, LARGEST, &one.event)
                if one.end == NULL:
                    raise ValueError("this is not an event")
                if one.event.type != LABEL:
                    one.key = _key(one.event.id.data, one.event.id.number)
                    prefetch_id(self._shards, one.key)
                at, count = one.end, count + 1
            for i in range(count):
                one = &parsed[i]
                if one.event.time > latest or (one.event.time < earliest and one.event.type == IMPRESSION):
                    one.event.time = now
                if one.event.type == IMPRESSION:
                    self._impression(one)
                elif one.event.type == LABEL:
                    labelled.append((<const char*>one.start)[:one.end - one.start])
                else:
                    self._outcome(one)
        self._count_shown(self._bucket)
        self._count_answered(self._answered_bucket, NAN)
        return labelled

    cdef int _count_shown(self, double next_bucket) except -1:
        if self._in_bucket:
            self.silence.note_shown(self._bucket, self._in_bucket)
        self._bucket, self._in_bucket = next_bucket, 0
        return 0

    cdef int _count_answered(self, double shown, double time) except -1:
        """Runs of outcomes with the same two buckets are passed on together."""
        cdef double heard = floor(time / self.bucket_seconds)
        if self._answered and (shown != self._answered_bucket or heard != self._heard_bucket):
            self.silence.note_outcomes(self._answered_bucket, self._heard_bucket, self._answered)
            self._answered = 0
        self._answered_bucket, self._heard_bucket = shown, heard
        self._answered += heard == heard
        return 0

    cdef int _count(self, str name) except -1:
        self.counts[name] += 1
        return 0

    cdef int _impression(self, const Parsed* one) except -1:
        cdef Slot slot = Slot(one.event.time, one.key, len(self.open_events), one.end - one.start)
        cdef Id* found = find_id(self._shards, one.key)
        self.impressions += 1
        self.last_impression = max(self.last_impression, slot.time)
        if found != NULL and found.key & (WAITING | CLOSED) or self.takes_once and slot.time <= self.forgotten:
            return self._count("repeated_impressions")
        if self.waiting >= self.capacity and not self.sheds:
            return self._count("dropped_impressions")
        if slot.time < self.behind:
            slot.time = self.present
        _append(self.open_events, one.start, slot.size)
        _append(self.open_slots, &slot, sizeof(Slot))
        cdef bint has_outcomes = found != NULL
        found = claim_id(self._shards, one.key)
        found.key, found.time = one.key | WAITING, slot.time
        self.waiting += 1
        self.newest, self.oldest_open = max(self.newest, slot.time), min(self.oldest_open, slot.time)
        if floor(slot.time / self.bucket_seconds) != self._bucket:
            self._count_shown(floor(slot.time / self.bucket_seconds))
        self._in_bucket += 1
        if has_outcomes:
            for flag, (time, value, _) in self.unmatched.pop(one.key).items():
                if self._match(found, flag, time, value):
                    self._count("early_clicks")
        if len(self.open_events) >= CHUNK_BYTES:
            self._seal()
        if self.waiting > self.capacity:
            self._shed()
        return 0

    cdef bint _match(self, Id* found, int flag, double time, double value) except -1:
        if time > found.time + self.window + self.attribution:
            self._count("late_clicks")
            return False
        found.key |= flag
        if flag == HAS_LABEL:
            if value != 1:
                self.values[found.key & ~<uint64_t>FLAGS] = value
            if time <= found.time + self.window:
                self._count_answered(floor(found.time / self.bucket_seconds), max(time, found.time))
        return True

    cdef int _outcome(self, const Parsed* one) except -1:
        cdef int flag = HAS_LABEL if _is_named(&one.event, self.label) else HAS_GIVEN
        cdef double time = one.event.time, value = 1 if self.binary else one.event.value
        if not _is_named(&one.event, self.given) if flag == HAS_GIVEN else self.binary and one.event.value == 0:
            return 0
        self._count("clicks")
        self.last_outcome, self.newest_outcome = max(self.last_outcome, time), max(self.newest_outcome, time)
        cdef Id* found = claim_id(self._shards, one.key)
        if found.key & flag and not found.key & CLOSED:
            return self._count("repeated_clicks")
        if found.key & WAITING:
            self._match(found, flag, time, value)
        elif found.key & CLOSED:
            if self.attribution and flag == HAS_LABEL:
                self.late.append((one.key, time, value, True))
            else:
                self._count("late_clicks")
        else:
            known = self.unmatched.setdefault(one.key, {})
            if flag in known:
                self._count("repeated_clicks")
                time, value = min((time, value), known[flag][:2])
            elif self.attribution and flag == HAS_LABEL:
                self.late.append((one.key, time, value, False))
            known[flag] = time, value, max(time, self.present)
            self._bound_unmatched()
        return 0

    def close_ids(self, const Slot[::1] slots, double[::1] labels, unsigned char[::1] given) -> None:
        """Gives each its label, NaN without an outcome, and whether it has the outcome that is `given`."""
        cdef Py_ssize_t i
        cdef Id* found
        for i in range(len(slots)):
            prefetch_id(self._shards, slots[min(i + AHEAD, len(slots) - 1)].key)
            found = find_id(self._shards, slots[i].key)
            if found.key & HAS_LABEL:
                labels[i] = self.values.pop(slots[i].key, 1) if self.values else 1
            given[i] = found.key & HAS_GIVEN or not self.given
            found.key = slots[i].key | CLOSED
        self.waiting -= len(slots)
        self.closed += len(slots)

    def remove_ids(self, const Slot[::1] slots) -> None:
        cdef Py_ssize_t i
        for i in range(len(slots)):
            prefetch_id(self._shards, slots[min(i + AHEAD, len(slots) - 1)].key)
            self.remove_id(slots[i].key)

    cpdef remove_id(self, uint64_t key):
        cdef Id* found = find_id(self._shards, key)
        self.waiting -= found.key & WAITING != 0
        self.closed -= found.key & CLOSED != 0
        if found.key & HAS_LABEL:
            self.values.pop(key, None)
        free_id(self._shards, found)

    def restore_ids(self, const Slot[::1] slots, int flags) -> None:
        """`flags` is 1 for those that wait, 2 for the closed, and 0 for those that have only outcomes."""
        cdef Py_ssize_t i
        cdef Id* found
        for i in range(len(slots)):
            prefetch_id(self._shards, slots[min(i + AHEAD, len(slots) - 1)].key)
            if slots[i].key & FLAGS or not slots[i].key or find_id(self._shards, slots[i].key) != NULL:
                raise ValueError("an impression is there twice")
            found = claim_id(self._shards, slots[i].key)
            found.key, found.time = slots[i].key | flags, slots[i].time
            self.waiting += flags == WAITING
            self.closed += flags == CLOSED

    def marks(self, const Slot[::1] slots) -> bytes:
        """Which outcomes each has: 1 for the label, plus 2 for `given`."""
        cdef bytearray marks = bytearray(len(slots))
        cdef Py_ssize_t i
        for i in range(len(slots)):
            prefetch_id(self._shards, slots[min(i + AHEAD, len(slots) - 1)].key)
            PyByteArray_AS_STRING(marks)[i] = (find_id(self._shards, slots[i].key).key & FLAGS) >> 2
        return bytes(marks)

    def restore_marks(self, const Slot[::1] slots, bytes marks not None) -> None:
        cdef Py_ssize_t i
        if len(marks) != len(slots):
            raise ValueError("the marks are not those of these impressions")
        for i in range(len(slots)):
            if marks[i]:
                find_id(self._shards, slots[i].key).key |= (<int>marks[i] & 3) << 2
