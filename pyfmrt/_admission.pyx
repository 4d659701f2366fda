"""Which ids get a slot: `min_count` and `max_features`.

Both decide from keys, counts and row numbers alone, never from where memory lies, so a model that
was saved and loaded decides as one that never stopped.
"""

from libc.stdint cimport int64_t, uint32_t, uint64_t

from pyfmrt._index cimport Bucket, gather_cell, prefix_of, spread
from pyfmrt._platform cimport add_ordered, prefetch
from pyfmrt._table cimport Store, Usage, chunk_of, erase, state_of, usage_in


cdef enum:
    WAYS = 8
    COUNT_BITS = 12  # under a 20-bit fingerprint of the key
    SAMPLE = 16  # the fewest features that an eviction chooses from
    MOST_IN_CELL = 256
    MOST_CELLS = 64
    PROBATION = 8  # one part in this many is kept for ids that were used once


cdef bint seen_enough(Store* store, uint64_t key) noexcept nogil:
    """Counts one sighting of a key that has no slot. A newcomer to a full set of counters takes one at random."""
    cdef uint64_t mixed = spread(key)
    cdef uint32_t* ways = store.sightings + (((mixed >> 32) * (store.sighting_count // WAYS)) >> 32) * WAYS
    cdef uint32_t fingerprint = <uint32_t>mixed >> COUNT_BITS
    cdef int way, spare = spread(mixed + store.totals.rows) >> 61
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


cdef struct Weakest:
    int count
    double rate
    uint64_t key


cdef inline void _consider(Weakest* weakest, uint64_t key, double rate) noexcept nogil:
    if weakest.count == 0 or rate < weakest.rate or rate == weakest.rate and key < weakest.key:
        weakest.rate, weakest.key = rate, key
    weakest.count += 1


cdef bint evict_for(Store* store, uint64_t key, uint64_t now, bint holds_gil) noexcept nogil:
    """Erases one of the key's neighbours in hash order. False if they are all in use by the row stamped `now`.

    While enough of them were used only once, the oldest of those goes, so a flood of one-off ids evicts
    itself. Otherwise it is the one with the fewest uses for the rows since it was last used.
    """
    cdef Bucket found[MOST_IN_CELL]
    cdef Usage* usages[MOST_IN_CELL]
    cdef Weakest tiers[2]
    cdef uint32_t slot
    cdef int i, count, depth = 0
    cdef int64_t step
    while (store.most_ids >> (depth + 1)) >= SAMPLE + SAMPLE // 2:
        depth += 1
    cdef uint64_t cells = <uint64_t>1 << depth, first = prefix_of(spread(key), depth)
    tiers[0].count = tiers[1].count = 0
    for step in range(min(<int64_t>cells, <int64_t>MOST_CELLS)):
        count = gather_cell(&store.index, (first + step) % cells, depth, found, MOST_IN_CELL)
        for i in range(count):
            slot = found[i].mark - 1
            usages[i] = usage_in(store, state_of(store, slot), chunk_of(store, slot).columns)
            prefetch(usages[i])
        for i in range(count):
            if usages[i].stamp < now:
                _consider(&tiers[usages[i].uses > 1], found[i].key, usages[i].uses / <double>(now - usages[i].stamp))
        if tiers[0].count + tiers[1].count >= SAMPLE:
            break
    if tiers[0].count + tiers[1].count == 0:
        return False
    if erase(store, tiers[tiers[0].count * PROBATION < tiers[0].count + tiers[1].count].key, holds_gil):
        add_ordered(&store.totals.evictions, 1)
    return True
