cimport cython
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from pyfmrt.kernels._types cimport FeatureState, Network, Rule, Scale
from pyfmrt.table._index cimport NO_SLOT, Bucket, Index, find
from pyfmrt.table._network cimport NetworkMemory
from pyfmrt.util._platform cimport add_ordered, unmap_pages
from pyfmrt.util._sync cimport Readers


cdef enum:
    MAX_CHUNKS = 8192
    CHUNK_BITS = 19  # a slot is its chunk's number, then this many bits of position
    MAX_FACTORS = 1024  # limits.MAX_K
    GROUP_BITS = 5  # slots share a dirty mark in groups, so that the marks stay in the cache
    DIRTY_MARKS = 1 << 21  # distant groups share one too
    ERASED = 1 << 30  # flags a row of a patch

cdef enum Status:
    DONE
    LOST_RACE  # another thread added, moved or erased the key first
    NOT_ADMITTED  # not admitted, or its field was removed
    NO_MEMORY
    TOO_MANY_IDS

cdef struct SlotInfo:
    uint64_t key
    uint32_t born  # the generation, which each snapshot ends; 0 if the slot has never been used
    uint32_t vacated  # 0 while the slot is in use
    uint32_t next  # on the list of vacated slots
    uint16_t field

cdef struct Chunk:  # rows of one width, which never move
    char* weights
    int64_t weight_stride
    uint32_t capacity
    uint32_t columns
    char* state
    int64_t state_stride
    SlotInfo* infos
    int64_t size

cdef struct Patch:  # starts the mapping that it describes. See storage/flat_tables.pxi
    int64_t users
    int64_t size
    int64_t capacity
    int64_t used
    Bucket* buckets
    uint32_t* superseded
    char* weights
    int64_t stride
    int columns

cdef struct SlotList:
    uint32_t first
    uint32_t last

cdef struct Penalties:  # the L2 strengths of SGD(adaptive_l2=True); doubles, as their steps are tiny beside them
    bint in_use
    float previous_bias
    double bias
    double linear
    double factors[MAX_FACTORS]

cdef struct KeyEvent:
    uint64_t key
    uint64_t added  # or else erased

cdef struct Running:  # what engine/_loss.pxd keeps of the rows so far
    double information  # about the bias: roughly the clicks, or a regression's rows
    double carried_error  # the sum of the gradients that the features have yet to give back
    double dispersion
    double variance  # the mean of p (1 - p), or of a regression's squared errors over the labels' scale
    Scale labels
    float bias_drift

cdef struct Totals:
    Penalties penalties
    Running running
    double bias
    float bias_sum
    float bias_moments[2]  # Adam's mean and square
    double pair_scale  # 0 until the first row is learned
    int64_t rows
    int64_t evictions

cdef struct Store:
    # The padding keeps what every learner writes off the cache lines that every scorer reads.
    Index index
    int64_t serial  # no two tables of a process share one
    Chunk* chunks
    int chunk_bits
    int k
    int storage
    Rule rule
    Network* network  # or NULL
    bint read_only
    uint8_t* removed  # a flag for each field
    bint patched  # a read-only table may have a second index, which is looked in first
    Index patch
    uint32_t first_patch_slot
    uint32_t patch_rows  # later versions share the patch, and append their rows to it
    const uint32_t* superseded  # for each row of the patch, what its key pointed to before
    uint32_t* dirty  # NULL, or for each group of slots the generation that last changed it
    bint capped  # whether reaching `max_ids` evicts
    uint32_t min_count
    uint32_t* sightings
    int64_t sighting_count
    char _gap1[64]
    Readers readers
    uint32_t generation
    char _gap2[64]
    Totals totals
    int64_t changes  # counted once each is complete
    char _gap3[64]
    int64_t count
    int64_t max_ids
    int64_t row_bytes  # of the slots in use
    int64_t refused_bytes  # of the last allocation that failed
    int chunk_count
    uint32_t newest_used
    uint32_t* abandoned  # for each chunk, its slots that are too narrow to be used again
    KeyEvent* events  # NULL, or a ring of the latest keys to be added or erased
    int64_t event_capacity
    int64_t event_count
    SlotList retired
    SlotList waiting
    SlotList free
    Patch* patch_memory  # or NULL
    int64_t patched_ids  # that the patch has changed, added or erased


@cython.final
cdef class Table:
    cdef Store store
    cdef list _buffers
    cdef readonly object sightings
    cdef NetworkMemory _network
    cdef object _dirty, _events
    cdef public object ledger
    cdef public tuple pending_fields  # hashes of names that one row has had: see passes/new_fields.py

    cdef dict totals_with(self, Totals* own)
    cdef int raise_for(self, Status status) except -1


cpdef int64_t weight_stride(int64_t floats, int storage) noexcept nogil
cpdef int64_t state_stride(int64_t floats, int state_per_weight) noexcept nogil
cdef Status take_slot(Store* store, int columns, bint holds_gil, uint32_t* slot) noexcept nogil
cdef Status publish(
    Store* store, uint64_t key, uint16_t field, uint32_t slot, uint32_t replaced, bint holds_gil
) noexcept nogil
cdef bint erase(Store* store, uint64_t key, bint holds_gil) noexcept nogil
cdef void recycle(Store* store) noexcept nogil
cdef void copy_weights(const Store* store, const char* source, int had, char* target, int columns) noexcept nogil
cdef void copy_state(const Store* store, const char* source, int had, char* target, int columns) noexcept nogil


cdef inline void note_change(Store* store) noexcept nogil:
    """Whatever changes a feature's vectors calls this afterwards, as prepared candidates keep sums of them."""
    add_ordered(&store.changes, 1)


cdef inline Chunk* chunk_of(const Store* store, uint32_t slot) noexcept nogil:
    return &store.chunks[slot >> store.chunk_bits]


cdef inline int64_t position_of(const Store* store, uint32_t slot) noexcept nogil:
    return slot & ((<uint32_t>1 << store.chunk_bits) - 1)


cdef inline bint is_slot(const Store* store, uint32_t slot) noexcept nogil:
    """False for NO_SLOT, and for whatever a damaged file's index holds."""
    return (slot >> store.chunk_bits) < MAX_CHUNKS and position_of(store, slot) < chunk_of(store, slot).capacity


cdef inline void release_patch(Patch* patch) noexcept nogil:
    if patch != NULL and add_ordered(&patch.users, -1) == 0:
        unmap_pages(patch, patch.size)


cdef inline uint32_t visible_row(const Store* store, uint32_t row) noexcept nogil:
    """Goes back from a key's latest row in the patch to the one that this version has, or to NO_SLOT."""
    while row != NO_SLOT and row & (ERASED - 1) >= store.patch_rows:
        row = store.superseded[row & (ERASED - 1)]
    return row


cdef inline uint32_t patched_slot(const Store* store, uint64_t key, uint32_t slot) noexcept nogil:
    """The key's slot, given the one in the first index."""
    cdef uint32_t row = visible_row(store, find(&store.patch, key)) if store.patched else NO_SLOT
    return slot if row == NO_SLOT else NO_SLOT if row & ERASED else store.first_patch_slot + row


cdef inline void mark_dirty(Store* store, const uint32_t* slots, int64_t count) noexcept nogil:
    """Learning calls this for the slots that it changes in place, so that a delta need not search the table."""
    cdef uint32_t* dirty = store.dirty
    cdef uint32_t generation = store.generation
    cdef int64_t i
    for i in range(0 if dirty == NULL else count):
        dirty[(slots[i] >> GROUP_BITS) & (DIRTY_MARKS - 1)] = generation


cdef inline char* weights_of(const Store* store, uint32_t slot) noexcept nogil:
    return chunk_of(store, slot).weights + position_of(store, slot) * chunk_of(store, slot).weight_stride


cdef inline char* state_of(const Store* store, uint32_t slot) noexcept nogil:
    return chunk_of(store, slot).state + position_of(store, slot) * chunk_of(store, slot).state_stride


cdef inline SlotInfo* info_of(const Store* store, uint32_t slot) noexcept nogil:
    return chunk_of(store, slot).infos + position_of(store, slot)


cdef inline FeatureState* feature_state_in(const Store* store, const char* state, int columns) noexcept nogil:
    return <FeatureState*>(<float*>state + columns * store.k * store.rule.state_per_weight)
