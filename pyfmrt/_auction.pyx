"""Many candidates against one context.

A merged row's pairs lie within the context, within the candidate, or across the two. The first are
summed once. The third are one dot product for each feature, computed once however many candidates
share that feature; its few columns that the second kind needs are copied out on the way.
"""

cimport cython
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy, memset

from pyfmrt._batch cimport Batch
from pyfmrt._forward cimport Core, Sums, Work, fetch, fill_term, look_up, output, raw_score, reserve, sums_of
from pyfmrt._platform cimport prefetch
from pyfmrt._table cimport chunk_of, is_slot, weights_of
from pyfmrt._types cimport ABSENT, FLOAT32, NO_FIELD, RAW_ID, Entry, Shape, Term, partner_stride, tail_of

from pyfmrt.errors import CapacityError


cdef enum:
    ROUND_ENTRIES = 8192  # candidates are taken in rounds that keep the memo in cache
    ROUND_FLOATS = 1 << 20
    AHEAD = 6

cdef struct Share:  # what one feature adds to any candidate that has it, for a value of 1
    float linear
    float cross
    int32_t seat  # -1 if it takes part in no pair
    bint in_norm

cdef struct Memo:
    Entry* features  # the round's distinct ones
    Share* shares
    float* kept
    float* partners
    int32_t* feature_of  # for each of the round's entries
    int32_t* table
    int bits
    int32_t count
    int64_t capacity


cdef int _no_memory(int64_t size) except -1 with gil:
    raise CapacityError(f"out of memory: these candidates need {size:,} bytes to work in")


cdef int _open_memo(Memo* memo, int64_t capacity, int64_t kept_floats, int64_t partner_floats) except -1 nogil:
    memo.capacity, memo.bits = capacity, 4
    while (<int64_t>1 << memo.bits) < 2 * capacity:
        memo.bits += 1
    cdef int64_t size = (
        capacity * (sizeof(Entry) + sizeof(Share) + 4 * kept_floats + 4) + 4 * partner_floats + (<int64_t>4 << memo.bits)
    )
    memo.features = <Entry*>malloc(size)
    if memo.features == NULL:
        _no_memory(size)
    memo.shares = <Share*>(memo.features + capacity)
    memo.kept = <float*>(memo.shares + capacity)
    memo.partners = memo.kept + capacity * kept_floats
    memo.feature_of = <int32_t*>(memo.partners + partner_floats)
    memo.table = memo.feature_of + capacity
    return 0


cdef inline int32_t _remember(Memo* memo, const Entry* entry) noexcept nogil:
    cdef uint64_t at = ((entry.key + entry.field) * <uint64_t>0x9E3779B97F4A7C15ULL) >> (64 - memo.bits)
    cdef int32_t known
    while memo.table[at]:
        known = memo.table[at] - 1
        if memo.features[known].key == entry.key and (
            memo.features[known].field == entry.field and memo.features[known].flags == entry.flags
        ):
            return known
        at = (at + 1) & ((<uint64_t>1 << memo.bits) - 1)
    memo.features[memo.count] = entry[0]
    memo.count += 1
    memo.table[at] = memo.count
    return memo.count - 1


cdef void _fill_shares(
    const Core* core, Memo* memo, const int32_t* seats, const int32_t* columns, int column_count, Work* work
) noexcept nogil:
    cdef const Entry* feature
    cdef Share* share
    cdef Term term
    cdef uint32_t slot
    cdef int64_t i, width = partner_stride(&core.shape)
    cdef bint held
    look_up(core, memo.features, memo.count, work)
    for i in range(memo.count):
        if i + AHEAD < memo.count and is_slot(core.store, work.slots[i + AHEAD]):
            slot = work.slots[i + AHEAD]
            fetch(weights_of(core.store, slot), chunk_of(core.store, slot).weight_stride)
        feature, share, slot = &memo.features[i], &memo.shares[i], work.slots[i]
        held = is_slot(core.store, slot) and not feature.flags & ABSENT
        share[0] = Share(linear=0, cross=0, seat=-1, in_norm=held or feature.flags & RAW_ID)
        if not held or feature.field == NO_FIELD and not core.rules.keep_strays:
            continue
        fill_term(core, feature, slot, &term)
        share.linear = tail_of(&core.shape, &term)[0]
        if feature.field != NO_FIELD or not core.field_aware:
            share.seat = seats[feature.field] if core.field_aware else 0
            share.cross = core.kernels.cross(
                &core.shape, &term, memo.partners + share.seat * width, columns, column_count,
                memo.kept + i * column_count * core.shape.k,
            )


cdef inline Sums _add_candidate(
    const Core* core, const Shape* shape, const Memo* memo, const Entry* entries, const int32_t* features, int count,
    Sums sums, Work* work,
) noexcept nogil:
    cdef const Share* share
    cdef Term* term = work.terms
    cdef double value
    cdef int i
    for i in range(count):
        share, value = &memo.shares[features[i]], entries[i].value
        sums.linear += value * share.linear
        sums.pairs += value * share.cross
        sums.squares += value * value * share.in_norm
        term.weights = <char*>(memo.kept + <int64_t>features[i] * shape.columns * shape.k)
        term.value, term.column, term.columns = entries[i].value, share.seat, shape.columns
        term += share.seat >= 0
    sums.pairs += core.kernels.pair_sum(shape, work.terms, term - work.terms, &work.scratch)
    return sums


@cython.final
@cython.auto_pickle(False)
cdef class Candidates:
    """Candidates encoded for one schema. They hold keys and not slots, so learning cannot outdate them."""

    def __cinit__(self, Batch batch not None, object schema):
        cdef int fields = len(schema)
        cdef int64_t row, i
        cdef int field, previous
        self.batch, self.schema = batch, schema
        self._namers = <int32_t*>calloc(3 * (fields + 1), sizeof(int32_t))
        if self._namers == NULL:
            raise MemoryError
        self._seats, self._columns = self._namers + fields + 1, self._namers + 2 * (fields + 1)
        for row in range(batch.rows):
            self._longest = max(self._longest, batch.starts[row + 1] - batch.starts[row])
            previous = NO_FIELD
            for i in range(batch.starts[row], batch.starts[row + 1]):
                field = batch.entries[i].field
                if field < fields and field != previous:
                    self._namers[field] += 1
                previous = field
        for field in range(fields):
            if self._namers[field]:
                self._seats[field], self._columns[self._column_count] = self._column_count, field
                self._column_count += 1

    def __dealloc__(self):
        free(self._namers)

    cdef Candidates settle(self, Batch context, const int64_t* select, int64_t count):
        """Gives `{**context, **candidate}` its meaning where both name a field.

        The field leaves the context. Unless every candidate names it, the selected candidates are
        returned anew, with the context's value in those that do not. Otherwise returns None.
        """
        cdef Batch lent = None, merged
        cdef const Entry* own
        cdef int64_t i, j, row, size, kept = 0
        if not (context.has_named_rows and self.batch.has_named_rows):
            return None
        for i in range(context.size):
            if self._namers[context.entries[i].field] == 0:
                context.entries[kept] = context.entries[i]
                kept += 1
            elif self._namers[context.entries[i].field] < self.batch.rows:
                lent = lent or Batch()
                lent.reserve(1)
                lent.entries[lent.size] = context.entries[i]
                lent.size += 1
        context.size = context.starts[1] = kept
        if lent is None:
            return None
        merged = Batch()
        for i in range(count):
            row = i if select == NULL else select[i]
            own, size = self.batch.entries + self.batch.starts[row], self.batch.starts[row + 1] - self.batch.starts[row]
            merged.reserve(size + lent.size)
            memcpy(merged.entries + merged.size, own, size * sizeof(Entry))
            merged.size += size
            for j in range(lent.size):
                if not _names(own, size, lent.entries[j].field):
                    merged.entries[merged.size] = lent.entries[j]
                    merged.size += 1
            merged.end_row()
        return Candidates(merged, self.schema)

    cdef int score(
        self, const Core* core, Batch context, const int64_t* select, int64_t count, double* out, Work* work
    ) except -1 nogil:
        cdef const Entry* entries = self.batch.entries
        cdef const int64_t* starts = self.batch.starts
        cdef int32_t only_column = 0
        cdef const int32_t* columns = self._columns if core.field_aware else &only_column
        cdef Shape own = Shape(k=core.shape.k, columns=max(self._column_count, 1) if core.field_aware else 1, storage=FLOAT32)
        cdef int64_t kept_floats = own.columns * own.k, partner_floats = own.columns * partner_stride(&core.shape)
        cdef int64_t capacity = max(min(count * self._longest, ROUND_ENTRIES, ROUND_FLOATS // (kept_floats + 1)), self._longest, 1)
        cdef int64_t i, j, row, used, first, stop = 0
        cdef Memo memo
        reserve(work, &core.shape, max(capacity, context.size, own.columns))
        _open_memo(&memo, capacity, kept_floats, partner_floats)
        cdef Sums shared = sums_of(core, context.entries, context.size, work)
        core.kernels.face(&core.shape, work.terms, work.term_count, columns, own.columns, &work.scratch)
        memcpy(memo.partners, work.scratch.partners, partner_floats * sizeof(float))
        while stop < count:
            first, used, memo.count = stop, 0, 0
            memset(memo.table, 0, sizeof(int32_t) << memo.bits)
            while stop < count:
                if select != NULL and stop + 2 * AHEAD < count:
                    prefetch(starts + select[stop + 2 * AHEAD])
                    row = select[stop + AHEAD]
                    fetch(<const char*>(entries + starts[row]), (starts[row + 1] - starts[row]) * sizeof(Entry))
                row = stop if select == NULL else select[stop]
                if used + starts[row + 1] - starts[row] > capacity:
                    break
                for j in range(starts[row], starts[row + 1]):
                    memo.feature_of[used] = _remember(&memo, &entries[j])
                    used += 1
                stop += 1
            _fill_shares(core, &memo, self._seats, columns, own.columns, work)
            used = 0
            for i in range(first, stop):
                row = i if select == NULL else select[i]
                j = starts[row + 1] - starts[row]
                out[i] = output(core.rules, raw_score(core, _add_candidate(
                    core, &own, &memo, entries + starts[row], memo.feature_of + used, j, shared, work
                )), False)
                used += j
        free(memo.features)
        return 0


cdef bint _names(const Entry* entries, int64_t count, int field) noexcept:
    cdef int64_t i
    for i in range(count):
        if entries[i].field == field:
            return True
    return False
