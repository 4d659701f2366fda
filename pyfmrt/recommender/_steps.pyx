"""One event's step, by either method. The caller lets one call in at a time.

All of an event's features get their slots before any weight moves, so an event that finds no memory changes nothing.
"""

cimport cython
from libc.math cimport exp, fabs, sqrt
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memset

from pyfmrt.engine._engine cimport Engine, borrow, give_back, view_of
from pyfmrt.engine._forward cimport ModelView, RowBuffers, Workspace, reserve
from pyfmrt.engine._learning cimport Example, OptimizerParams, claim_row, learn_row
from pyfmrt.kernels._types cimport Entry, Step, Term, plain_step
from pyfmrt.recommender._catalog cimport ITEM, USER, Catalog
from pyfmrt.recommender._item_vectors cimport Buffer
from pyfmrt.rows._batch cimport Batch
from pyfmrt.table._index cimport NO_SLOT, mix64
from pyfmrt.table._table cimport DONE, Status, note_change
from pyfmrt.util._sync cimport Pin, pin, unpin

from pyfmrt import limits


cdef enum:
    DRAWS = 4  # for each negative; a user who has seen nearly everything gets fewer negatives

cdef int64_t MAX_TOKENS = limits.MAX_TOKENS
cdef float GRADIENT_LIMIT = 100
cdef double MAX_SCORE = 1e30
# Of the rates. A context or side feature takes part in far more events than an id does, and at the ids' rates its
# noise ranks worse than leaving it out.
cdef float SHARED_RATE_SCALE = 0.04
cdef float USER_RATE_SCALE = 8  # a user must be placed within a few events, among items that hold still meanwhile


cdef struct RankedItem:  # the event's item, or a negative
    int64_t place
    int64_t first  # of its terms
    int count
    double grad  # of the loss, by its score

cdef struct Vectors:  # working memory of k floats each
    float* query  # its sum of x * V
    float* query_grad
    float* item
    float* other


cdef double _score(
    const ModelView* view, const Term* terms, int count, const float* query, float* total
) noexcept nogil:
    """What an item's terms add to the score of a query. Sets `total` to their sum of x * V."""
    cdef int64_t i, k = view.shape.k
    cdef double score = view.kernels.sum_terms(k, terms, count, total)
    for i in range(k):
        score += <double>query[i] * total[i]
    for i in range(count):
        score += <double>terms[i].value * (<const float*>terms[i].weights)[k]
    return max(-MAX_SCORE, min(score, MAX_SCORE)) if score == score else 0


cdef void _find_grads(
    const ModelView* view, const Term* terms, RankedItem* items, int count, Vectors vectors
) noexcept nogil:
    """Of the sum of ln(1 + exp(a negative's score - the item's)). Also sets `vectors.query_grad`."""
    cdef int64_t i, f, k = view.shape.k
    cdef double score, chosen
    cdef RankedItem* negative
    chosen = _score(view, terms + items[0].first, items[0].count, vectors.query, vectors.item)
    items[0].grad = 0
    memset(vectors.query_grad, 0, k * sizeof(float))
    for i in range(1, count):
        negative = &items[i]
        score = _score(view, terms + negative.first, negative.count, vectors.query, vectors.other)
        negative.grad = 1 / (1 + exp(chosen - score))
        items[0].grad -= negative.grad
        for f in range(k):
            vectors.query_grad[f] += <float>negative.grad * (vectors.other[f] - vectors.item[f])


cdef inline Step _with_rate(Step step, float rate_scale) noexcept nogil:
    step.rate *= rate_scale
    return step


cdef void _start_shared_at_zero(const ModelView* view, Batch row, RowBuffers* work) noexcept:
    """At their low rate, a random start would stay in the scores as noise. The ids' starts break the symmetry."""
    cdef int64_t i
    for i in range(row.size):
        if work.slots[i] == NO_SLOT and row.entries[i].field > ITEM:
            memset(work.terms[i].weights, 0, view.shape.k * sizeof(float))


cdef void _move_item(
    const ModelView* view, const Term* terms, int count, Step factors, Step linear, Vectors vectors, RowBuffers* work
) noexcept nogil:
    """The first term is the item's id. `factors.grad` is that of the loss by the item's score."""
    cdef int64_t f, k = view.shape.k, stamp = view.store.totals.rows
    view.kernels.sum_terms(k, terms + 1, count - 1, vectors.item)
    for f in range(k):
        vectors.item[f] += vectors.query[f]
        vectors.other[f] = vectors.query[f] + (<const float*>terms[0].weights)[f]
    view.kernels.step_against(k, terms, 1, vectors.item, False, factors, &work.scratch)
    view.kernels.step_against(
        k, terms + 1, count - 1, vectors.other, True, _with_rate(factors, SHARED_RATE_SCALE), &work.scratch
    )
    linear.grad, linear.deviation = factors.grad, factors.deviation
    view.kernels.step_linear(k, terms, 1, linear, stamp)
    view.kernels.step_linear(k, terms + 1, count - 1, _with_rate(linear, SHARED_RATE_SCALE), stamp)


@cython.final
@cython.auto_pickle(False)
cdef class EventStepper:
    """With no `negatives`, regresses the score on 1. New vectors start with this `deviation`."""

    cdef Engine _engine
    cdef Catalog _catalog
    cdef OptimizerParams _params
    cdef int _negatives
    cdef Buffer _items, _sums

    def __cinit__(self, Engine engine not None, Catalog catalog not None, int negatives, double deviation):
        self._engine, self._catalog, self._negatives = engine, catalog, negatives
        self._params = engine.params
        self._params.init_reach, self._params.textbook = deviation * sqrt(3), True
        self._items, self._sums = Buffer(), Buffer()
        self._items.reserve((negatives + 1) * sizeof(RankedItem))
        self._sums.reserve(4 * catalog.ids.k * sizeof(float))

    cdef int _draw(self, RankedItem* items, set seen, int64_t room) except -1:
        """Lists negatives of `room` tokens in all after the event's item, and returns how many contenders there are.

        The draws follow from the seed and the number of events learned, so a saved file needs no generator.
        """
        cdef uint64_t stream = mix64(mix64(self._params.seed + 1) + self._catalog.table.store.totals.rows)
        cdef int64_t place, size
        cdef int draw, count = 1
        for draw in range(DRAWS * self._negatives):
            place = ((mix64(mix64(stream + draw)) >> 32) * self._catalog.ids.count) >> 32
            size = self._catalog.entry_count(place)
            if place != items[0].place and size <= room and self._catalog.ids.feature(place).key not in seen:
                items[count].place = place
                count, room = count + 1, room - size
                if count > self._negatives:
                    break
        return count

    cdef void _contrast(
        self, const ModelView* view, RowBuffers* work, RankedItem* items, int count, int users
    ) noexcept:
        """The terms are those of `users`, which is 0 or 1, of the context, and of each contender."""
        cdef int64_t i, k = view.shape.k, asking = items[0].first
        cdef float* sums = <float*>self._sums.data
        cdef Vectors vectors = Vectors(query=sums, query_grad=sums + k, item=sums + 2 * k, other=sums + 3 * k)
        cdef const Term* terms = work.terms
        cdef Step factors = plain_step(
            view.store.rule, self._params.factor_rate, self._params.factor_l2, GRADIENT_LIMIT
        )
        factors.share = <float>1 / self._params.k
        cdef Step linear = factors
        linear.rate, linear.l2 = self._params.learning_rate, self._params.l2
        view.store.totals.rows += 1
        view.kernels.sum_terms(k, terms, asking, vectors.query)
        _find_grads(view, terms, items, count, vectors)
        # The query's linear weights and the pairs within it are part of every score, so they have no gradient.
        view.kernels.step_against(
            k, terms, users, vectors.query_grad, False, _with_rate(factors, USER_RATE_SCALE), &work.scratch
        )
        view.kernels.step_against(
            k, terms + users, asking - users, vectors.query_grad, False, _with_rate(
                factors, SHARED_RATE_SCALE
            ), &work.scratch
        )
        for i in range(count):
            factors.grad, factors.deviation = items[i].grad, fabs(items[i].grad)
            _move_item(view, terms + items[i].first, items[i].count, factors, linear, vectors, work)
        note_change(view.store)

    cdef Status _step(self, const ModelView* view, Batch row, RowBuffers* work, RankedItem* items, int count) noexcept:
        cdef Example example = Example(entries=row.entries, count=row.size, label=1, weight=1)
        cdef double score
        cdef Status status = claim_row(view, &self._params, example, work)
        if status != DONE:
            return status
        if not self._negatives:
            return learn_row(view, &self._params, example, work, &score)
        _start_shared_at_zero(view, row, work)
        self._contrast(view, work, items, count, row.entries[0].field == USER)
        return DONE

    def learn(self, Batch query not None, key, set seen not None) -> None:
        """The item is in the catalog. Those in `seen` are never drawn as negatives."""
        cdef Workspace space = borrow(self._engine)
        cdef ModelView view = view_of(self._engine, self._catalog.table, 1, True)
        cdef RankedItem* items = <RankedItem*>self._items.data
        cdef Batch row = space.batch
        self._engine.check_writable()
        items[0].place = self._catalog.ids.row_of[key]
        cdef int64_t room = MAX_TOKENS - query.size - self._catalog.entry_count(items[0].place)
        cdef int i, count = self._draw(items, seen, room)
        row.reserve(query.size + 1)
        if query.size:
            memcpy(row.entries, query.entries, query.size * sizeof(Entry))
        row.size = query.size
        for i in range(count):
            items[i].first = row.size
            self._catalog.append_entries(items[i].place, row)
            items[i].count = row.size - items[i].first
        row.end_row()
        reserve(&space.work, &view.shape, row.size)
        cdef Pin pinned = pin(&view.store.readers, True)
        cdef Status status = self._step(&view, row, &space.work, items, count)
        unpin(&view.store.readers, pinned)
        self._catalog.table.raise_for(status)
        for i in range(count):
            self._catalog.refresh(items[i].place)
        give_back(self._engine, space)
