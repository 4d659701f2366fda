"""Key to slot: an extendible hash table that is read without a lock.

The top bits of a mixed key choose a segment, a small linear-probing table. A full segment is copied
into two, so an insert never moves more than one segment's keys, however large the table. Writers
hold the lock of _sync.pyx. A model file's index is one segment of any size.
"""

from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memset

from pyfmrt.util._platform cimport load_u32, map_pages, store_u32, store_u64, unmap_pages, use_huge_pages


cdef enum:
    HEADER = 64
    BUCKETS = 4092
    FULL = BUCKETS * 5 // 8
    SEGMENT_BYTES = HEADER + BUCKETS * 16
    MIN_SLAB = 1 << 17
    MAX_SLAB = 1 << 23
    DEEPEST = 22  # far beyond MAX_IDS: only ids chosen to collide get here


cdef char* _take(Index* index, int64_t size) noexcept nogil:
    """Zeroed, 64-byte-aligned memory that lasts as long as the index, or NULL."""
    cdef Slab* slab
    cdef int64_t slab_size
    size = (size + HEADER - 1) // HEADER * HEADER
    if size > index.spare_bytes:
        slab_size = max(size + HEADER, min(max(index.mapped_bytes, <int64_t>MIN_SLAB), <int64_t>MAX_SLAB))
        slab = <Slab*>map_pages(slab_size)
        if slab == NULL:
            return NULL
        use_huge_pages(slab, slab_size, index.huge_pages)
        if index.slabs != NULL:
            use_huge_pages(index.slabs, index.slabs.size, True)
        slab.next, slab.size = index.slabs, slab_size
        index.slabs = slab
        index.mapped_bytes += slab_size
        index.spare, index.spare_bytes = <char*>slab + HEADER, slab_size - HEADER
    index.spare += size
    index.spare_bytes -= size
    return index.spare - size


cdef inline Segment* _segment_of(uint64_t link) noexcept nogil:
    return <Segment*>(<char*>buckets_of(link) - HEADER)


cdef uint64_t _new_segment(Index* index, int depth) noexcept nogil:
    """The link to an empty segment, or 0."""
    cdef Segment* segment = index.free
    if segment != NULL:
        index.free = segment.next
        memset(segment, 0, SEGMENT_BYTES)
    else:
        segment = <Segment*>_take(index, SEGMENT_BYTES)
    return 0 if segment == NULL else <uint64_t>segment + HEADER + depth


cdef void _retire(Index* index, uint64_t link) noexcept nogil:
    cdef Segment* segment = _segment_of(link)
    segment.next = index.retired
    index.retired = segment


cdef bint _start(Index* index, uint64_t link, uint64_t capacity) noexcept nogil:
    cdef uint64_t* directory = <uint64_t*>_take(index, sizeof(uint64_t))
    if directory == NULL or link == 0:
        return False
    directory[0] = link
    index.directory, index.capacity = <uint64_t>directory, capacity
    return True


cdef bint open_index(Index* index) noexcept nogil:
    return _start(index, _new_segment(index, 0), BUCKETS)


cdef bint open_flat_index(Index* index, const Bucket* buckets, uint64_t capacity) noexcept nogil:
    return _start(index, <uint64_t>buckets, capacity)


cdef void close_index(Index* index) noexcept nogil:
    cdef Slab* slab
    while index.slabs != NULL:
        slab = index.slabs
        index.slabs = slab.next
        unmap_pages(slab, slab.size)


cdef void place(
    Bucket* buckets, uint64_t capacity, int depth, uint64_t key, uint32_t slot, uint32_t field
) noexcept nogil:
    """Puts a new key in a segment that has room. Erased buckets are not reused: a reader may be on one."""
    cdef uint64_t at = start_of(mix64(key), depth, capacity)
    while buckets[at].mark != 0:
        at = at + 1 if at + 1 < capacity else 0
    store_u64(&buckets[at].key, key)
    buckets[at].field = field
    store_u32(&buckets[at].mark, slot + 1)


cdef inline void _add(uint64_t link, uint64_t key, uint32_t slot) noexcept nogil:
    place(buckets_of(link), BUCKETS, link & DEPTH_BITS, key, slot, 0)
    _segment_of(link).used += 1


cdef bint _deepen(Index* index) noexcept nogil:
    """Doubles the directory. The old one is small, and is left for the readers that are on it."""
    cdef int depth = index.directory & DEPTH_BITS
    cdef uint64_t* old = <uint64_t*>(index.directory - depth)
    cdef uint64_t* links = NULL if depth == DEEPEST else <uint64_t*>_take(index, sizeof(uint64_t) << (depth + 1))
    cdef int64_t i
    if links == NULL:
        return False
    for i in range(<int64_t>2 << depth):
        links[i] = old[i >> 1]
    store_u64(&index.directory, <uint64_t>links + depth + 1)
    return True


cdef bint _rebuild(Index* index, uint64_t mixed) noexcept nogil:
    """Replaces a full segment by two, or by one if erased keys have filled it."""
    cdef uint64_t link = link_of(index, mixed)
    cdef uint64_t halves[2]
    cdef Bucket* old = buckets_of(link)
    cdef int depth = link & DEPTH_BITS
    cdef int64_t i
    cdef bint split = _segment_of(link).used - _segment_of(link).erased >= FULL
    if split and depth == <int>(index.directory & DEPTH_BITS) and not _deepen(index):
        return False
    halves[0] = _new_segment(index, depth + split)
    if halves[0] == 0:
        return False
    halves[1] = _new_segment(index, depth + 1) if split else halves[0]
    if halves[1] == 0:
        _retire(index, halves[0])
        return False
    for i in range(BUCKETS):
        if old[i].mark != 0 and old[i].mark != NO_SLOT:
            _add(halves[(mix64(old[i].key) << depth) >> 63], old[i].key, old[i].mark - 1)
    cdef int directory_depth = index.directory & DEPTH_BITS
    cdef int64_t sharers = <int64_t>1 << (directory_depth - depth)
    cdef uint64_t* links = <uint64_t*>(index.directory - directory_depth) + prefix_of(mixed, depth) * sharers
    for i in range(sharers):
        store_u64(&links[i], halves[2 * i >= sharers])
    _retire(index, link)
    return True


cdef inline bint _is_full(const Segment* segment) noexcept nogil:
    """Only live keys split a segment, so evictions at `max_features` never make the index grow."""
    return segment.used >= FULL and (segment.erased >= FULL // 4 or segment.used - segment.erased >= FULL)


cdef bint insert(Index* index, uint64_t key, uint32_t slot) noexcept nogil:
    """Adds a key that is not there. False if there is no room for it."""
    cdef uint64_t mixed = mix64(key)
    while _is_full(_segment_of(link_of(index, mixed))):
        if not _rebuild(index, mixed):
            return False
    _add(link_of(index, mixed), key, slot)
    return True


cdef void reassign(Index* index, uint64_t key, uint32_t slot) noexcept nogil:
    """Points a key that is there at another slot, or erases it if that is NO_SLOT."""
    cdef uint32_t old
    cdef Bucket* bucket = search(probe_for(index, key), index.capacity, key, &old)
    store_u32(&bucket.mark, NO_SLOT if slot == NO_SLOT else slot + 1)
    if slot == NO_SLOT:
        _segment_of(link_of(index, mix64(key))).erased += 1


cdef void set_huge_pages(Index* index, bint wanted) noexcept nogil:
    index.huge_pages = wanted
    use_huge_pages(index.slabs, index.slabs.size, wanted)


cdef int gather_cell(const Index* index, uint64_t cell, int depth, Bucket* found, int most) noexcept nogil:
    """The keys whose mixed form starts with these `depth` bits. They lie side by side, whatever the segments are."""
    cdef uint64_t low = (cell << 32) << (32 - depth), last = low | (~<uint64_t>0 >> depth)
    cdef uint64_t link, high, first, span, step
    cdef Bucket bucket
    cdef Bucket* stored
    cdef int count = 0, segment_depth
    while True:
        link = link_of(index, low)
        segment_depth = link & DEPTH_BITS
        high = min(last, low | (~<uint64_t>0 >> segment_depth))
        first = start_of(low, segment_depth, BUCKETS)
        span = start_of(high, segment_depth, BUCKETS) - first
        for step in range(<uint64_t>BUCKETS):
            stored = buckets_of(link) + (first + step) % BUCKETS
            bucket.mark = load_u32(&stored.mark)
            bucket.key = stored.key
            if bucket.mark == 0 and step >= span:
                break
            if bucket.mark != 0 and bucket.mark != NO_SLOT and low <= mix64(bucket.key) <= high and count < most:
                found[count] = bucket
                count += 1
        if high == last:
            return count
        low = high + 1


cdef void recycle_segments(Index* index) noexcept nogil:
    """Called after each successful `advance` of the table's readers."""
    cdef Segment* segment
    while index.waiting != NULL:
        segment = index.waiting
        index.waiting = segment.next
        segment.next = index.free
        index.free = segment
    index.waiting, index.retired = index.retired, NULL
