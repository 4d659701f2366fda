from libc.stdint cimport int64_t, uint32_t, uint64_t

from pyfmrt.util._platform cimport load_u32, load_u64


cdef extern from *:
    """
    #define key_in(bucket) __atomic_load_n(&(bucket)->key, __ATOMIC_RELAXED) /* an empty one may be being filled */
    """
    const uint32_t NO_SLOT "UINT32_MAX"
    uint64_t key_in(const void* bucket) nogil

cdef enum:
    DEPTH_BITS = 63  # directories and segments are 64-byte aligned, and their addresses carry a depth

cdef struct Bucket:
    uint64_t key
    uint32_t mark  # 0 if empty, NO_SLOT if erased, else the slot plus one
    uint32_t field  # used in files only

cdef struct Segment:  # stands in the 64 bytes before its buckets
    Segment* next
    int64_t used
    int64_t erased  # of those used

cdef struct Slab:  # stands at the start of each area that the index maps
    Slab* next
    int64_t size

cdef struct Index:
    uint64_t directory
    uint64_t capacity  # buckets in a segment
    Slab* slabs
    char* spare
    int64_t spare_bytes
    int64_t mapped_bytes
    Segment* retired
    Segment* waiting
    Segment* free
    bint huge_pages  # for new memory; what is full always asks for them

cdef bint open_index(Index* index) noexcept nogil
cdef bint open_flat_index(Index* index, const Bucket* buckets, uint64_t capacity) noexcept nogil
cdef void close_index(Index* index) noexcept nogil
cdef bint insert(Index* index, uint64_t key, uint32_t slot) noexcept nogil
cdef void reassign(Index* index, uint64_t key, uint32_t slot) noexcept nogil
cdef void set_huge_pages(Index* index, bint wanted) noexcept nogil
cdef int gather_cell(const Index* index, uint64_t cell, int depth, Bucket* found, int most) noexcept nogil
cdef void recycle_segments(Index* index) noexcept nogil
cdef void place(
    Bucket* buckets, uint64_t capacity, int depth, uint64_t key, uint32_t slot, uint32_t field
) noexcept nogil


cdef inline uint64_t mix64(uint64_t key) noexcept nogil:
    """Raw ids are not random, so keys are mixed before they choose a bucket."""
    key *= <uint64_t>0x9E3779B97F4A7C15ULL
    return (key ^ (key >> 32)) * <uint64_t>0xD6E8FEB86659FD93ULL


cdef inline uint64_t prefix_of(uint64_t mixed, int depth) noexcept nogil:
    return (mixed >> 32) >> (32 - depth)


cdef inline uint64_t start_of(uint64_t mixed, int depth, uint64_t capacity) noexcept nogil:
    return (((mixed << depth) >> 32) * capacity) >> 32


cdef inline uint64_t link_in(uint64_t directory, uint64_t mixed) noexcept nogil:
    """The address of the key's segment, with the segment's depth."""
    return load_u64(<uint64_t*>(directory & ~<uint64_t>DEPTH_BITS) + prefix_of(mixed, directory & DEPTH_BITS))


cdef inline uint64_t link_of(const Index* index, uint64_t mixed) noexcept nogil:
    return link_in(load_u64(&index.directory), mixed)


cdef inline Bucket* buckets_of(uint64_t link) noexcept nogil:
    return <Bucket*>(link & ~<uint64_t>DEPTH_BITS)


cdef struct Probe:  # where the search for one key starts
    Bucket* buckets
    uint64_t at


cdef inline Probe probe_in(uint64_t directory, uint64_t capacity, uint64_t key) noexcept nogil:
    cdef uint64_t mixed = mix64(key), link = link_in(directory, mixed)
    cdef Probe probe
    probe.buckets = buckets_of(link)
    probe.at = start_of(mixed, link & DEPTH_BITS, capacity)
    return probe


cdef inline Probe probe_for(const Index* index, uint64_t key) noexcept nogil:
    return probe_in(load_u64(&index.directory), index.capacity, key)


cdef inline Bucket* search(Probe probe, uint64_t capacity, uint64_t key, uint32_t* slot) noexcept nogil:
    """The key's bucket and slot, or NULL and NO_SLOT. It ends even if a damaged file has no empty bucket."""
    cdef uint64_t at = probe.at
    cdef uint32_t mark
    while True:
        mark = load_u32(&probe.buckets[at].mark)
        if key_in(probe.buckets + at) == key and mark != 0 and mark != NO_SLOT:
            slot[0] = mark - 1
            return &probe.buckets[at]
        at = at + 1 if at + 1 < capacity else 0
        if mark == 0 or at == probe.at:
            slot[0] = NO_SLOT
            return NULL


cdef inline uint32_t find(const Index* index, uint64_t key) noexcept nogil:
    cdef uint32_t slot
    search(probe_for(index, key), index.capacity, key, &slot)
    return slot
