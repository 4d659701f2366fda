"""Many candidates against one context.

A merged row's pairs lie within the context, within the candidate, or across the two. The first are
summed once. The third are one dot product for each feature, computed once however many candidates
share that feature; its few columns that the second kind needs are copied out on the way. The
second kind is kept from one auction of all the candidates to the next, until the model changes.
"""

cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy, memset

from pyfmrt.engine._deep_auction cimport score_with_network
from pyfmrt.engine._forward cimport (
    ModelView, RowBuffers, Sums, fetch, fill_term, look_up, output, raw_score, reserve, sums_of,
)
from pyfmrt.kernels._types cimport (
    ABSENT, FLOAT32, NO_FIELD, RAW_ID, Entry, Shape, Term, partner_stride, plain_shape, tail_of,
)
from pyfmrt.rows._batch cimport Batch, no_memory
from pyfmrt.table._table cimport chunk_of, is_slot, weights_of
from pyfmrt.util._platform cimport load_ordered, prefetch, swap_ordered


cdef enum:
    ROUND_ENTRIES = 8192  # candidates are taken in rounds that keep the memo in cache
    ROUND_FLOATS = 1 << 20
    AHEAD = 6


cdef int _open_memo(Memo* memo, int64_t capacity, int64_t kept_floats, int64_t partner_floats) except -1 nogil:
    memo.capacity, memo.bits, memo.count = capacity, 4, 0
    while (<int64_t>1 << memo.bits) < 2 * capacity:
        memo.bits += 1
    cdef int64_t size = (
        capacity * (sizeof(Entry) + sizeof(FeatureTerms) + 4 * kept_floats + 4)
        + 4 * partner_floats + (<int64_t>4 << memo.bits)
    )
    memo.features = <Entry*>malloc(size + 64)
    if memo.features == NULL:
        no_memory("these candidates", size)
    memo.terms = <FeatureTerms*>(memo.features + capacity)
    memo.partners = <float*>((<uint64_t>(memo.terms + capacity) + 63) & ~<uint64_t>63)
    memo.kept = memo.partners + partner_floats
    memo.feature_of = <int32_t*>(memo.kept + capacity * kept_floats)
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


cdef void _fill_terms(
    const ModelView* view, Memo* memo, const int32_t* column_of, const int32_t* columns, int column_count,
    RowBuffers* work,
) noexcept nogil:
    cdef const Entry* feature
    cdef FeatureTerms* terms
    cdef Term term
    cdef uint32_t slot
    cdef int64_t i, width = partner_stride(&view.shape)
    cdef bint held
    look_up(view, memo.features, memo.count, work)
    for i in range(memo.count):
        if i + AHEAD < memo.count and is_slot(view.store, work.slots[i + AHEAD]):
            slot = work.slots[i + AHEAD]
            fetch(weights_of(view.store, slot), chunk_of(view.store, slot).weight_stride)
        feature, terms, slot = &memo.features[i], &memo.terms[i], work.slots[i]
        held = is_slot(view.store, slot) and not feature.flags & ABSENT
        terms[0] = FeatureTerms(linear=0, cross=0, column=-1, in_norm=held or (feature.flags & RAW_ID) != 0)
        if not held or feature.field == NO_FIELD and not view.rules.keep_strays:
            continue
        fill_term(view, feature, slot, &term)
        terms.linear = tail_of(&view.shape, &term)[0]
        if feature.field != NO_FIELD or not view.field_aware:
            terms.column = column_of[feature.field] if view.field_aware else 0
            terms.cross = view.kernels.cross_term(
                &view.shape, &term, memo.partners + terms.column * width, columns, column_count,
                memo.kept + i * column_count * view.shape.k,
            )


cdef inline Sums _add_terms(
    const Memo* memo, const Entry* entries, const int32_t* features, int count, bint plain, Sums sums
) noexcept nogil:
    cdef const FeatureTerms* terms
    cdef float linear = 0, cross = 0
    cdef double value
    cdef int64_t i, in_norm = 0
    if plain:
        for i in range(count):
            terms = &memo.terms[features[i]]
            linear, cross, in_norm = linear + terms.linear, cross + terms.cross, in_norm + terms.in_norm
        return Sums(linear=sums.linear + linear, pairs=sums.pairs + cross, squares=sums.squares + in_norm, network=0)
    for i in range(count):
        terms, value = &memo.terms[features[i]], entries[i].value
        sums.linear += value * terms.linear
        sums.pairs += value * terms.cross
        sums.squares += value * value * terms.in_norm
    return sums


cdef inline float _own_pairs(
    const ModelView* view, const Shape* shape, const Memo* memo, const Entry* entries, const int32_t* features,
    int count, bint plain, RowBuffers* work,
) noexcept nogil:
    cdef const float** rows = work.scratch.rows
    cdef Term* term = work.terms
    cdef int64_t i, column, width = shape.columns * shape.k
    if plain and view.field_aware:  # its kept columns are its fields' sums as they stand
        for i in range(shape.columns):
            rows[i] = work.scratch.zeros
        for i in range(count):
            column = memo.terms[features[i]].column
            if column >= 0:
                rows[column] = memo.kept + features[i] * width
        return view.kernels.across_fields(shape, &work.scratch)
    for i in range(count):
        column = memo.terms[features[i]].column
        term.weights, term.value = <char*>(memo.kept + features[i] * width), entries[i].value
        term.column, term.columns = column, shape.columns
        term += column >= 0
    return view.kernels.pair_sum(shape, work.terms, term - work.terms, &work.scratch)


@cython.final
@cython.auto_pickle(False)
cdef class Candidates:
    """Candidates encoded for one schema. They hold keys and not slots, so learning cannot outdate them."""

    def __cinit__(self, Batch batch not None, object schema):
        cdef int fields = len(schema)
        cdef int64_t row, i
        cdef int field, previous
        cdef bint plain
        self.batch, self.schema = batch, schema
        self._field_counts = <int32_t*>calloc(3 * (fields + 1), sizeof(int32_t))
        self._plain = <uint8_t*>malloc(batch.rows + 1)
        self._own = <float*>malloc((batch.rows + 1) * sizeof(float))
        if self._field_counts == NULL or self._plain == NULL or self._own == NULL:
            no_memory("these candidates", 5 * batch.rows)
        self._column_of, self._columns = self._field_counts + fields + 1, self._field_counts + 2 * (fields + 1)
        for row in range(batch.rows):
            previous, plain = -1, True
            for i in range(batch.starts[row], batch.starts[row + 1]):
                field = batch.entries[i].field
                if field < fields and field != previous:
                    self._field_counts[field] += 1
                plain &= field > previous and (batch.entries[i].value == 1 or batch.entries[i].flags == ABSENT)
                previous = field
            self._plain[row] = plain
        for field in range(fields):
            if self._field_counts[field]:
                self._column_of[field], self._columns[self._column_count] = self._column_count, field
                self._column_count += 1
        if 0 < batch.size <= ROUND_ENTRIES:
            _open_memo(&self._all, batch.size, 0, 0)
            memset(self._all.table, 0, sizeof(int32_t) << self._all.bits)
            for i in range(batch.size):
                self._all.feature_of[i] = _remember(&self._all, &batch.entries[i])

    def __dealloc__(self):
        free(self._field_counts)
        free(self._plain)
        free(self._own)
        free(self._all.features)

    cdef Candidates resolve_overrides(self, Batch context, const int64_t* select, int64_t count):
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
            if self._field_counts[context.entries[i].field] == 0:
                context.entries[kept] = context.entries[i]
                kept += 1
            elif self._field_counts[context.entries[i].field] < self.batch.rows:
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

    cdef int64_t _remember_round(self, Memo* memo, const int64_t* select, int64_t first, int64_t count) noexcept nogil:
        """Lists the features of as many candidates as fit, from `first` on, and returns where it stopped."""
        cdef const Entry* entries = self.batch.entries
        cdef const int64_t* starts = self.batch.starts
        cdef int64_t i, j, row, used = 0
        memo.count = 0
        memset(memo.table, 0, sizeof(int32_t) << memo.bits)
        for i in range(first, count):
            if select != NULL and i + 2 * AHEAD < count:
                prefetch(starts + select[i + 2 * AHEAD])
                row = select[i + AHEAD]
                fetch(<const char*>(entries + starts[row]), (starts[row + 1] - starts[row]) * sizeof(Entry))
            row = i if select == NULL else select[i]
            if used + starts[row + 1] - starts[row] > memo.capacity:
                return i
            for j in range(starts[row], starts[row + 1]):
                memo.feature_of[used] = _remember(memo, &entries[j])
                used += 1
        return count

    cdef int score(
        self, const ModelView* view, Batch context, const int64_t* select, int64_t count, double* out, RowBuffers* work
    ) except -1 nogil:
        if view.shape.units:
            return score_with_network(view, context, self.batch, self._field_counts, select, count, out, work)
        cdef const int64_t* starts = self.batch.starts
        cdef int32_t only_column = 0
        cdef const int32_t* columns = self._columns if view.field_aware else &only_column
        cdef Shape own = plain_shape(view.shape.k, max(self._column_count, 1) if view.field_aware else 1, FLOAT32)
        cdef int64_t kept_floats = own.columns * own.k, partner_floats = own.columns * partner_stride(&view.shape)
        cdef int64_t longest = self.batch.longest, fitting = min(ROUND_ENTRIES, ROUND_FLOATS // (kept_floats + 1))
        cdef bint listed = select == NULL and 0 < self._all.count <= fitting
        cdef int64_t capacity = self._all.count if listed else max(min(count * longest, fitting), longest, 1)
        cdef int64_t i, size, row, first, stop = 0
        cdef const int32_t* features
        cdef Memo memory, memo
        cdef const Entry* entries
        cdef Sums sums
        cdef float pairs
        cdef bint plain
        reserve(work, &view.shape, max(capacity, longest, context.size, own.columns))
        _open_memo(&memory, capacity, kept_floats, partner_floats)
        memo = memory
        cdef Sums shared = sums_of(view, context.entries, context.size, work)
        view.kernels.context_partners(&view.shape, work.terms, work.term_count, columns, own.columns, &work.scratch)
        memcpy(memo.partners, work.scratch.partners, partner_floats * sizeof(float))
        # Another thread that is using the kept sums is not waited for.
        cdef bint keeps = select == NULL and not swap_ordered(&self._own_in_use, 1)
        cdef int64_t changes = load_ordered(&view.store.changes)
        cdef bint known = keeps and self._own_table == view.store.serial and self._own_changes == changes
        while stop < count:
            first = stop
            if listed:
                memo.features, memo.count, memo.feature_of = self._all.features, self._all.count, self._all.feature_of
            stop = count if listed else self._remember_round(&memo, select, first, count)
            _fill_terms(view, &memo, self._column_of, columns, 0 if known else own.columns, work)
            features = memo.feature_of
            for i in range(first, stop):
                row = i if select == NULL else select[i]
                entries, size, plain = self.batch.entries + starts[row], starts[row + 1] - starts[row], self._plain[row]
                pairs = self._own[row] if known else _own_pairs(view, &own, &memo, entries, features, size, plain, work)
                if keeps:
                    self._own[row] = pairs
                sums = _add_terms(&memo, entries, features, size, plain, shared)
                sums.pairs += pairs
                out[i] = raw_score(view, sums)
                features += size
        if keeps:
            self._own_table, self._own_changes = view.store.serial, changes
            swap_ordered(&self._own_in_use, 0)
        for i in range(count):
            out[i] = output(view.rules, out[i], False)
        free(memory.features)
        return 0


cdef bint _names(const Entry* entries, int64_t count, int field) noexcept:
    cdef int64_t i
    for i in range(count):
        if entries[i].field == field:
            return True
    return False
