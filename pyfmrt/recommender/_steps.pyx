"""One event's step, by either method. The caller lets one call in at a time.

All of an event's features get their slots before any weight moves, so an event that finds no memory changes nothing.
"""

cimport cython
from libc.math cimport exp, sqrt
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memset

from pyfmrt.engine._engine cimport Engine, borrow, core_of, give_back
from pyfmrt.engine._forward cimport Core, Work, Workspace, reserve
from pyfmrt.engine._learning cimport Example, Training, claim_row, learn_row, step_linear
from pyfmrt.kernels._types cimport Entry, Step, Term
from pyfmrt.recommender._catalog cimport ITEM, USER, Catalog
from pyfmrt.recommender._item_vectors cimport Buffer
from pyfmrt.rows._batch cimport Batch
from pyfmrt.table._index cimport NO_SLOT, spread
from pyfmrt.table._table cimport DONE, Outcome, note_change
from pyfmrt.util._sync cimport Ticket, enter, leave

from pyfmrt import limits


cdef enum:
    DRAWS = 4  # for each negative; a user who has seen nearly everything gets fewer negatives

cdef int64_t MAX_TOKENS = limits.MAX_TOKENS
cdef float GRADIENT_LIMIT = 100
cdef double LARGEST_SCORE = 1e30
# Of the rates. A context or side feature takes part in far more events than an id does, and at the ids' rates its
# noise ranks worse than leaving it out.
cdef float SHARED_PACE = 0.04
cdef float USER_PACE = 8  # a user must be placed within a few events, among items that hold still meanwhile


cdef struct Contender:  # the event's item, or a negative
    int64_t place
    int64_t first  # of its terms
    int count
    double slope  # of the loss, by its score

cdef struct Vectors:  # working memory of k floats each
    float* query  # its sum of x * V
    float* pull
    float* item
    float* other


cdef double _score(const Core* core, const Term* terms, int count, const float* query, float* total) noexcept nogil:
    """What an item's terms add to the score of a query. Sets `total` to their sum of x * V."""
    cdef int64_t i, k = core.shape.k
    cdef double score = core.kernels.sum_terms(k, terms, count, total)
    for i in range(k):
        score += <double>query[i] * total[i]
    for i in range(count):
        score += <double>terms[i].value * (<const float*>terms[i].weights)[k]
    return max(-LARGEST_SCORE, min(score, LARGEST_SCORE)) if score == score else 0


cdef void _find_slopes(
    const Core* core, const Term* terms, Contender* contenders, int count, Vectors vectors
) noexcept nogil:
    """Of the sum of ln(1 + exp(a negative's score - the item's)). Sets `vectors.pull` to its gradient by the query."""
    cdef int64_t i, f, k = core.shape.k
    cdef double score, chosen
    cdef Contender* negative
    chosen = _score(core, terms + contenders[0].first, contenders[0].count, vectors.query, vectors.item)
    contenders[0].slope = 0
    memset(vectors.pull, 0, k * sizeof(float))
    for i in range(1, count):
        negative = &contenders[i]
        score = _score(core, terms + negative.first, negative.count, vectors.query, vectors.other)
        negative.slope = 1 / (1 + exp(chosen - score))
        contenders[0].slope -= negative.slope
        for f in range(k):
            vectors.pull[f] += <float>negative.slope * (vectors.other[f] - vectors.item[f])


cdef inline Step _paced(Step step, float pace) noexcept nogil:
    step.rate *= pace
    return step


cdef void _start_shared_at_zero(const Core* core, Batch row, Work* work) noexcept:
    """At their slow pace, a random start would stay in the scores as noise. The ids' starts break the symmetry."""
    cdef int64_t i
    for i in range(row.size):
        if work.slots[i] == NO_SLOT and row.entries[i].field > ITEM:
            memset(work.terms[i].weights, 0, core.shape.k * sizeof(float))


cdef void _move_item(
    const Core* core, const Term* terms, int count, Step factors, Step linear, Vectors vectors, Work* work
) noexcept nogil:
    """The first term is the item's id. `factors.slope` is that of the loss by the item's score."""
    cdef int64_t f, k = core.shape.k, stamp = core.store.totals.rows
    core.kernels.sum_terms(k, terms + 1, count - 1, vectors.item)
    for f in range(k):
        vectors.item[f] += vectors.query[f]
        vectors.other[f] = vectors.query[f] + (<const float*>terms[0].weights)[f]
    core.kernels.descend_facing(k, terms, 1, vectors.item, False, factors, &work.scratch)
    core.kernels.descend_facing(
        k, terms + 1, count - 1, vectors.other, True, _paced(factors, SHARED_PACE), &work.scratch
    )
    step_linear(core, terms, 1, linear, factors.slope, stamp)
    step_linear(core, terms + 1, count - 1, _paced(linear, SHARED_PACE), factors.slope, stamp)


@cython.final
@cython.auto_pickle(False)
cdef class Learner:
    """With no `negatives`, regresses the score on 1. New vectors start with this `deviation`."""

    cdef Engine _engine
    cdef Catalog _catalog
    cdef Training _training
    cdef int _negatives
    cdef Buffer _contenders, _sums

    def __cinit__(self, Engine engine not None, Catalog catalog not None, int negatives, double deviation):
        self._engine, self._catalog, self._negatives = engine, catalog, negatives
        self._training = engine._training
        self._training.init_reach = deviation * sqrt(3)
        self._contenders, self._sums = Buffer(), Buffer()
        self._contenders.reserve((negatives + 1) * sizeof(Contender))
        self._sums.reserve(4 * catalog.ids.k * sizeof(float))

    cdef int _draw(self, Contender* contenders, set seen, int64_t room) except -1:
        """Lists negatives of `room` tokens in all after the event's item, and returns how many contenders there are.

        The draws follow from the seed and the number of events learned, so a saved file needs no generator.
        """
        cdef uint64_t stream = spread(spread(self._training.seed + 1) + self._catalog.table.store.totals.rows)
        cdef int64_t place, size
        cdef int draw, count = 1
        for draw in range(DRAWS * self._negatives):
            place = ((spread(spread(stream + draw)) >> 32) * self._catalog.ids.count) >> 32
            size = self._catalog.entry_count(place)
            if place != contenders[0].place and size <= room and self._catalog.ids.feature(place).key not in seen:
                contenders[count].place = place
                count, room = count + 1, room - size
                if count > self._negatives:
                    break
        return count

    cdef void _contrast(self, const Core* core, Work* work, Contender* contenders, int count, int users) noexcept:
        """The terms are those of `users`, which is 0 or 1, of the context, and of each contender."""
        cdef int64_t i, k = core.shape.k, asking = contenders[0].first
        cdef float* sums = <float*>self._sums.data
        cdef Vectors vectors = Vectors(query=sums, pull=sums + k, item=sums + 2 * k, other=sums + 3 * k)
        cdef const Term* terms = work.terms
        cdef Step factors = Step(
            slope=1, rate=self._training.factor_rate, l2=self._training.factor_l2, limit=GRADIENT_LIMIT,
            share=<float>1 / self._training.k, adaptive=self._training.adaptive, per_weight=core.store.planes,
        )
        cdef Step linear = factors
        linear.rate, linear.l2 = self._training.learning_rate, self._training.l2
        core.store.totals.rows += 1
        core.kernels.sum_terms(k, terms, asking, vectors.query)
        _find_slopes(core, terms, contenders, count, vectors)
        # The query's linear weights and the pairs within it are part of every score, so they have no gradient.
        core.kernels.descend_facing(k, terms, users, vectors.pull, False, _paced(factors, USER_PACE), &work.scratch)
        core.kernels.descend_facing(
            k, terms + users, asking - users, vectors.pull, False, _paced(factors, SHARED_PACE), &work.scratch
        )
        for i in range(count):
            factors.slope = contenders[i].slope
            _move_item(core, terms + contenders[i].first, contenders[i].count, factors, linear, vectors, work)
        note_change(core.store)

    cdef Outcome _step(self, const Core* core, Batch row, Work* work, Contender* contenders, int count) noexcept:
        cdef Example example = Example(entries=row.entries, count=row.size, label=1, weight=1)
        cdef double score
        cdef Outcome outcome = claim_row(core, &self._training, example, work)
        if outcome != DONE:
            return outcome
        if not self._negatives:
            return learn_row(core, &self._training, example, work, &score)
        _start_shared_at_zero(core, row, work)
        self._contrast(core, work, contenders, count, row.entries[0].field == USER)
        return DONE

    def learn(self, Batch query not None, key, set seen not None) -> None:
        """The item is in the catalog. Those in `seen` are never drawn as negatives."""
        cdef Workspace space = borrow(self._engine)
        cdef Core core = core_of(self._engine, self._catalog.table, 1, True)
        cdef Contender* contenders = <Contender*>self._contenders.data
        cdef Batch row = space.batch
        self._engine._check_writable()
        contenders[0].place = self._catalog.ids.row_of[key]
        cdef int64_t room = MAX_TOKENS - query.size - self._catalog.entry_count(contenders[0].place)
        cdef int i, count = self._draw(contenders, seen, room)
        row.reserve(query.size + 1)
        if query.size:
            memcpy(row.entries, query.entries, query.size * sizeof(Entry))
        row.size = query.size
        for i in range(count):
            contenders[i].first = row.size
            self._catalog.append_entries(contenders[i].place, row)
            contenders[i].count = row.size - contenders[i].first
        row.end_row()
        reserve(&space.work, &core.shape, row.size)
        cdef Ticket ticket = enter(&core.store.readers, True)
        cdef Outcome outcome = self._step(&core, row, &space.work, contenders, count)
        leave(&core.store.readers, ticket)
        self._catalog.table.raise_for(outcome)
        for i in range(count):
            self._catalog.refresh(contenders[i].place)
        give_back(self._engine, space)
