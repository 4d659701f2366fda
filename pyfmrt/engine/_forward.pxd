cimport cython
from libc.math cimport erfc, exp, sqrt
from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t

from pyfmrt.kernels._types cimport Entry, Kernels, Scratch, Shape, Term
from pyfmrt.rows._batch cimport Batch
from pyfmrt.table._index cimport Bucket, mix64
from pyfmrt.table._table cimport Store, chunk_of, weights_of
from pyfmrt.util._platform cimport prefetch


cdef enum:  # Rules.link
    LOGISTIC
    PROBIT
    IDENTITY

cdef struct Rules:  # see settings.py
    int link
    bint normalize_linear
    int pair_norm_power
    bint linear_terms
    bint keep_strays
    double offset
    double low
    double high
    uint64_t buckets  # or 0

cdef struct ModelView:  # everything that scoring reads, fixed for the length of one call
    Store* store
    const Kernels* kernels
    const Rules* rules
    Shape shape
    int fields
    bint field_aware
    bint holds_gil

cdef struct Sums:
    double linear
    double pairs
    double squares
    double network

cdef struct FirstBucket:  # a Probe, in the form that is quickest for a key that lies there
    const Bucket* bucket
    uint64_t at

cdef struct NextRow:  # a row that has been looked up before its turn
    uint32_t* slots
    Term* terms
    int term_count
    Sums sums

cdef struct RowBuffers:  # one thread's memory for one row
    FirstBucket* probes
    uint32_t* slots
    Term* terms
    float* units  # for a step
    Scratch scratch
    int term_count
    NextRow next_row
    int64_t capacity
    Shape shape
    void* area
    char* auction_area  # it outlasts an auction, so that the next allocates nothing
    int64_t auction_bytes


@cython.final
cdef class Workspace:
    cdef RowBuffers work
    cdef Batch batch


cdef int64_t make_room(RowBuffers* work, const Shape* shape, int64_t count) noexcept nogil
cdef int reserve(RowBuffers* work, const Shape* shape, int64_t count) except -1 nogil
cdef void look_up(const ModelView* view, const Entry* entries, int count, RowBuffers* work) noexcept nogil
cdef Sums sums_of(const ModelView* view, const Entry* entries, int count, RowBuffers* work) noexcept nogil
cdef void look_up_next(
    const ModelView* view, const Entry* entries, int count, RowBuffers* work, bint learning, bint early
) noexcept nogil
cdef void start_look_up(const ModelView* view, const Entry* entries, int count, FirstBucket* probes) noexcept nogil
cdef void end_look_up(
    const ModelView* view, const Entry* entries, int count, RowBuffers* work, bint learning, bint early
) noexcept nogil
cdef Sums advance_row(RowBuffers* work) noexcept nogil
cdef Sums with_terms(const ModelView* view, RowBuffers* work, Sums sums) noexcept nogil
cdef double run_network(const ModelView* view, RowBuffers* work, double squares) noexcept nogil
cdef int score_rows(
    const ModelView* view, Batch batch, int64_t start, int64_t stop, bint raw, double* out, RowBuffers* work
) except -1 nogil


cdef inline uint64_t bucket_key(uint64_t key, uint64_t buckets) noexcept nogil:
    """The key that the table knows a token by."""
    return ((mix64(key) >> 32) * buckets) >> 32 if buckets else key


cdef inline uint16_t column_mask(const ModelView* view) noexcept nogil:
    return 0xFFFF if view.field_aware or view.shape.units else 0


cdef inline void fetch(const char* row, int64_t size) noexcept nogil:
    cdef const char* last = row + size - 1
    if size == 0:
        return
    while row + 256 <= last:
        prefetch(row)
        prefetch(row + 64)
        prefetch(row + 128)
        prefetch(row + 192)
        prefetch(row + 256)
        row += 320
    while row <= last:
        prefetch(row)
        row += 64
    prefetch(last)


cdef inline void fill_term(const ModelView* view, const Entry* entry, uint32_t slot, Term* term) noexcept nogil:
    term.weights = weights_of(view.store, slot)
    term.value = entry.value
    term.column = entry.field & column_mask(view)
    term.columns = chunk_of(view.store, slot).columns


cdef inline double linear_scale(const ModelView* view, double squares) noexcept nogil:
    return 1 / sqrt(squares) if view.rules.normalize_linear and squares > 0 else 1


cdef inline double pair_scale(const ModelView* view, double squares) noexcept nogil:
    cdef double scale = view.store.totals.pair_scale
    if view.rules.pair_norm_power == 0 or squares == 0:
        return scale
    return scale / squares if view.rules.pair_norm_power == 1 else scale / (squares * squares)


cdef inline double raw_score(const ModelView* view, Sums sums) noexcept nogil:
    """Before the correction for `negative_rate`. Finite even if float32 overflowed, or a file is damaged."""
    cdef double raw = (
        view.store.totals.bias + linear_scale(view, sums.squares) * sums.linear
        + pair_scale(view, sums.squares) * sums.pairs + sums.network
    )
    if -1e300 <= raw <= 1e300:
        return raw
    return 1e300 if raw > 0 else -1e300 if raw < 0 else view.store.totals.bias


cdef inline double linked(const Rules* rules, double raw) noexcept nogil:
    if rules.link == LOGISTIC:
        return 1 / (1 + exp(-raw))
    if rules.link == PROBIT:
        return erfc(-raw * 0.7071067811865476) / 2
    return min(max(raw, rules.low), rules.high)


cdef inline double output(const Rules* rules, double raw, bint want_raw) noexcept nogil:
    return raw + rules.offset if want_raw else linked(rules, raw + rules.offset)
