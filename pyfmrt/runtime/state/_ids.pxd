# What the join knows of each impression id: 16 bytes in a hash table with linear probing.
# It has many shards, so that growing one neither stalls the process nor doubles its memory.

from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc, free

from pyfmrt.util._platform cimport prefetch


cdef enum:
    SHARD_BITS = 8
    # An id's flags stand in the low bits of its 60-bit hash. With neither of the first two, it has only outcomes.
    WAITING = 1
    CLOSED = 2
    HAS_LABEL = 4
    HAS_GIVEN = 8
    FLAGS = 15

cdef struct Id:
    uint64_t key  # 0 for a free place
    double time  # of the impression

cdef struct Shard:
    Id* ids
    uint64_t mask
    uint64_t count


cdef inline Shard* shard_of(Shard* shards, uint64_t key) noexcept nogil:
    return &shards[key >> (64 - SHARD_BITS)]


cdef inline void prefetch_id(Shard* shards, uint64_t key) noexcept nogil:
    cdef Shard* shard = shard_of(shards, key)
    if shard.ids != NULL:
        prefetch(&shard.ids[(key >> 4) & shard.mask])


cdef inline Id* _place_of(Shard* shard, uint64_t key) noexcept nogil:
    cdef uint64_t at = (key >> 4) & shard.mask
    while shard.ids[at].key and (shard.ids[at].key ^ key) > FLAGS:
        at = (at + 1) & shard.mask
    return &shard.ids[at]


cdef inline Id* find_id(Shard* shards, uint64_t key) noexcept nogil:
    cdef Shard* shard = shard_of(shards, key)
    cdef Id* found = NULL if shard.ids == NULL else _place_of(shard, key)
    return found if found != NULL and found.key else NULL


cdef inline Id* claim_id(Shard* shards, uint64_t key) except NULL:
    """The id, which has no flags if it is new."""
    cdef Shard* shard = shard_of(shards, key)
    cdef Shard grown
    cdef uint64_t i
    if 5 * shard.count >= 4 * shard.mask:
        grown.mask, grown.count = 2 * shard.mask + 1 if shard.mask else 7, shard.count
        grown.ids = <Id*>calloc(grown.mask + 1, sizeof(Id))
        if grown.ids == NULL:
            raise MemoryError("out of memory for the waiting impressions")
        for i in range(shard.mask + 1 if shard.mask else 0):
            if shard.ids[i].key:
                _place_of(&grown, shard.ids[i].key)[0] = shard.ids[i]
        free(shard.ids)
        shard[0] = grown
    cdef Id* found = _place_of(shard, key)
    if not found.key:
        found.key = key
        shard.count += 1
    return found


cdef inline void free_id(Shard* shards, Id* found) noexcept nogil:
    """Moves later ids back into the gap, so that no tombstone is needed."""
    cdef Shard* shard = shard_of(shards, found.key)
    cdef uint64_t gap = found - shard.ids, at = (gap + 1) & shard.mask
    while shard.ids[at].key:
        if ((at - (shard.ids[at].key >> 4)) & shard.mask) >= ((at - gap) & shard.mask):
            shard.ids[gap] = shard.ids[at]
            gap = at
        at = (at + 1) & shard.mask
    shard.ids[gap].key = 0
    shard.count -= 1
