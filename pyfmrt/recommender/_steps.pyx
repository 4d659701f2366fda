"""One event's step, by either method. The caller lets one thread in at a time.

All of an event's features get their slots before any weight moves, so an event that finds no memory changes nothing.
"""

cimport cython
from libc.math cimport exp, sqrt
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memset

from pyfmrt._batch cimport Batch
from pyfmrt._engine cimport Engine, borrow, core_of, give_back
from pyfmrt._forward cimport Core, Work, Workspace, reserve
from pyfmrt._index cimport spread
from pyfmrt._learning cimport Example, Training, claim_row, learn_row, step_linear
from pyfmrt._table cimport note_change
from pyfmrt._types cimport Entry, Step, Term
from pyfmrt.recommender._catalog cimport Catalog
from pyfmrt.recommender._mirror cimport Buffer


cdef enum:
    DRAWS = 4  # for each negative; a user who has seen nearly everything gets fewer negatives

cdef float GRADIENT_LIMIT = 100
cdef double LARGEST_SCORE = 1e30
TUNE = {"softmax": 1, "skip": 1, "mean": 1}


cdef struct Contender:  # the event's item, or a negative
    int64_t place
    int64_t first  # of its terms
    int count
    double score  # without the query's own, which all share
    double slope  # of the loss, by that score


cdef double _score(const Core* core, const Term* terms, int count, const float* query, float* total) noexcept nogil:
    """What an item's terms add to the score of a query. Sets `total` to their sum of x * V."""
    cdef int64_t i, k = core.shape.k
    cdef double score = core.kernels.sum_terms(k, terms, count, total)
    for i in range(k):
        score += <double>query[i] * total[i]
    for i in range(count):
        score += <double>terms[i].value * (<const float*>terms[i].weights)[k]
    return max(-LARGEST_SCORE, min(score, LARGEST_SCORE)) if score == score else 0


cdef void _find_slopes(Contender* contenders, int count) noexcept:
    cdef double total = 0, highest = contenders[0].score
    cdef int i
    if not TUNE["softmax"]:
        contenders[0].slope = 0
        for i in range(1, count):
            contenders[i].slope = 1 / (1 + exp(contenders[0].score - contenders[i].score)) / (count - 1 if TUNE["mean"] else 1)
            contenders[0].slope -= contenders[i].slope
        return
    for i in range(count):
        highest = max(highest, contenders[i].score)
    for i in range(count):
        contenders[i].slope = exp(contenders[i].score - highest)
        total += contenders[i].slope
    for i in range(count):
        contenders[i].slope /= total
    contenders[0].slope -= 1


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
        self._sums.reserve(3 * catalog.ids.k * sizeof(float))

    cdef int _draw(self, Contender* contenders, set seen) except -1:
        """Lists negatives after the event's item, and returns how many contenders there are then.

        The draws follow from the seed and the number of events learned, so a saved file needs no generator.
        """
        cdef uint64_t stream = spread(spread(self._training.seed + 1) + self._catalog.table.store.totals.rows)
        cdef int64_t place
        cdef int draw, count = 1
        for draw in range(DRAWS * self._negatives):
            place = ((spread(spread(stream + draw)) >> 32) * self._catalog.ids.count) >> 32
            if place != contenders[0].place and not (TUNE["skip"] and self._catalog.ids.feature(place).key in seen):
                contenders[count].place = place
                count += 1
                if count > self._negatives:
                    break
        return count

    cdef void _contrast(self, const Core* core, Work* work, Contender* contenders, int count) noexcept:
        """Moves the query, whose terms come first, and each contender. All slopes are taken before anything moves."""
        cdef int64_t i, f, k = core.shape.k, stamp = core.store.totals.rows + 1
        cdef float* query = <float*>self._sums.data
        cdef float* item = query + k
        cdef float* pull = item + k  # the loss's gradient by the query's sum
        cdef Term* terms = work.terms
        cdef Contender* one
        core.store.totals.rows = stamp
        core.kernels.sum_terms(k, terms, contenders[0].first, query)
        for i in range(count):
            one = &contenders[i]
            one.score = _score(core, terms + one.first, one.count, query, item)
        _find_slopes(contenders, count)
        memset(pull, 0, k * sizeof(float))
        for i in range(count):
            one = &contenders[i]
            core.kernels.sum_terms(k, terms + one.first, one.count, item)
            for f in range(k):
                pull[f] += <float>one.slope * item[f]
        cdef Step vectors = Step(
            slope=1, rate=self._training.factor_rate, l2=self._training.factor_l2, limit=GRADIENT_LIMIT,
            share=<float>1 / self._training.k, adaptive=self._training.adaptive, per_weight=core.store.has_sums,
        )
        cdef Step linear = vectors
        linear.rate, linear.l2 = self._training.learning_rate, self._training.l2
        # The slopes sum to zero, so the query's linear weights and the pairs within it have no gradient.
        core.kernels.descend_facing(k, terms, contenders[0].first, pull, False, vectors, &work.scratch)
        for i in range(count):
            one = &contenders[i]
            vectors.slope = one.slope
            core.kernels.descend_facing(k, terms + one.first, one.count, query, True, vectors, &work.scratch)
            step_linear(core, terms + one.first, one.count, linear, one.slope, stamp)
        note_change(core.store)

    def learn(self, Batch query not None, key, set seen not None) -> None:
        """The item is in the catalog. Those in `seen` are never drawn as negatives."""
        cdef Workspace space = borrow(self._engine)
        cdef Core core = core_of(self._engine, self._catalog.table, 1, True)
        cdef Contender* contenders = <Contender*>self._contenders.data
        cdef Batch row = space.batch
        cdef double score
        self._engine._check_writable()
        contenders[0].place = self._catalog.ids.row_of[key]
        cdef int i, count = self._draw(contenders, seen)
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
        cdef Example example = Example(entries=row.entries, count=row.size, label=1, weight=1)
        self._catalog.table.raise_for(claim_row(&core, &self._training, example, &space.work))
        if self._negatives:
            self._contrast(&core, &space.work, contenders, count)
        else:
            self._catalog.table.raise_for(learn_row(&core, &self._training, example, &space.work, &score))
        for i in range(count):
            self._catalog.refresh(contenders[i].place)
        give_back(self._engine, space)
