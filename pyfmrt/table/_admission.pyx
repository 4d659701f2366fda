"""Which ids get a slot: `min_count` and `max_features`.

Both decide from keys, counts and row numbers alone, never from where memory lies, so a model that
was saved and loaded decides as one that never stopped.
"""

from libc.stdint cimport int64_t, uint32_t, uint64_t

from pyfmrt.kernels._types cimport FeatureState
from pyfmrt.table._index cimport Bucket, gather_cell, mix64, prefix_of
from pyfmrt.table._table cimport Store, chunk_of, erase, feature_state_in, state_of
from pyfmrt.util._platform cimport add_ordered, prefetch


cdef enum:
    WAYS = 8
    COUNT_BITS = 12  # under a 20-bit fingerprint of the key
    SAMPLE = 16  # the fewest features that an eviction chooses from
    MAX_IN_CELL = 256
    MAX_CELLS = 64
    PROBATION = 8  # one part in this many is kept for ids that were used once
    MAX_LIFETIME = 32


cdef bint seen_enough(Store* store, uint64_t key) noexcept nogil:
    """Counts one sighting of a key that has no slot. A newcomer to a full set of counters takes one at random."""
    cdef uint64_t mixed = mix64(key)
    cdef uint32_t* ways = store.sightings + (((mixed >> 32) * (store.sighting_count // WAYS)) >> 32) * WAYS
    cdef uint32_t fingerprint = <uint32_t>mixed >> COUNT_BITS
    cdef int way, spare = mix64(mixed + store.totals.rows) >> 61
    for way in range(WAYS):
        if ways[way] == 0:
            spare = way
        elif ways[way] >> COUNT_BITS == fingerprint:
            if (ways[way] & ((1 << COUNT_BITS) - 1)) + 1 >= store.min_count:
                ways[way] = 0
                return True
            ways[way] += 1
            return False
    ways[spare] = fingerprint << COUNT_BITS | 1
    return False


cdef struct Victim:
    bint found
    double worth
    uint64_t key


cdef inline void _consider(Victim* victim, uint64_t key, double worth) noexcept nogil:
    if not victim.found or worth < victim.worth or worth == victim.worth and key < victim.key:
        victim.found, victim.worth, victim.key = True, worth, key


cdef inline uint64_t _random_lifetime(uint64_t key, uint64_t stamp) noexcept nogil:
    """1 for half of the ids, 2 for a quarter, and so on: drawn anew each time that an id comes back."""
    cdef uint64_t bits = mix64(mix64(key) + stamp) >> 32 | MAX_LIFETIME
    return bits & (~bits + 1)


cdef bint evict_for(Store* store, uint64_t key, uint64_t now, bint holds_gil) noexcept nogil:
    """Erases one of the key's neighbours in hash order. False if all that might go are in the row stamped `now`.

    While enough of them were used only once, one of those goes, so a flood of one-off ids evicts itself.
    Otherwise it is the one with the fewest uses for the rows since it was last used.

    Where newcomers have little room, some are kept for longer, by lot. If the oldest always went, ids that
    come back only after many others would never be used twice, and stale ones would keep their slots for ever.
    """
    cdef Bucket found[MAX_IN_CELL]
    cdef FeatureState* states[MAX_IN_CELL]
    cdef Victim oldest, sampled, stalest
    cdef Victim* victim = &oldest
    cdef double age
    cdef uint32_t slot
    cdef int i, count, neighbours = 0, newcomers = 0, depth = 0
    cdef int64_t step
    while (store.max_ids >> (depth + 1)) >= SAMPLE + SAMPLE // 2:
        depth += 1
    cdef uint64_t stamp, cells = <uint64_t>1 << depth, first = prefix_of(mix64(key), depth)
    oldest.found = sampled.found = stalest.found = False
    for step in range(min(<int64_t>cells, <int64_t>MAX_CELLS)):
        count = gather_cell(&store.index, (first + step) % cells, depth, found, MAX_IN_CELL)
        for i in range(count):
            slot = found[i].mark - 1
            states[i] = feature_state_in(store, state_of(store, slot), chunk_of(store, slot).columns)
            prefetch(states[i])
        for i in range(count):
            stamp = states[i].stamp
            newcomers += states[i].uses <= 1
            if stamp >= now:
                continue
            age = now - stamp
            if states[i].uses > 1:
                _consider(&stalest, found[i].key, states[i].uses / age)
            else:
                _consider(&oldest, found[i].key, -age)
                _consider(&sampled, found[i].key, _random_lifetime(found[i].key, stamp) / age)
        neighbours += count
        if newcomers * PROBATION < neighbours:
            victim = &stalest
        else:
            victim = &sampled if newcomers * 2 < neighbours else &oldest
        if neighbours >= SAMPLE and victim.found:
            break
    if victim.found and erase(store, victim.key, holds_gil):
        add_ordered(&store.totals.evictions, 1)
    return victim.found
