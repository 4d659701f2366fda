"""One gradient step on one row. Learners take no lock on the weights, and are readers of the table."""

from libc.math cimport fabs, pow, sqrt, sqrtf
from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from pyfmrt.engine._forward cimport (
    IDENTITY, Core, Sums, Work, bucket_key, fetch, fill_term, gather, linear_scale, linked, output, pair_scale,
    raw_score, run_network, take_turn, with_terms,
)
from pyfmrt.kernels._types cimport LEAST_SQUARE, MEAN_RATE, MOMENTS, NO_FIELD, RAW_ID, SQUARE_RATE, Entry, Step, Term
from pyfmrt.table._admission cimport evict_for, seen_enough
from pyfmrt.table._index cimport NO_SLOT, find, spread
from pyfmrt.table._network cimport start_fields
from pyfmrt.table._table cimport (
    DONE, LEFT_OUT, OVERTAKEN, TOO_MANY_IDS, Outcome, Penalties, Store, Usage, chunk_of, copy_state, copy_weights,
    erase, note_change, owner_of, publish, state_of, take_slot, usage_in, weights_of,
)
from pyfmrt.util._platform cimport add_ordered, prefetch
from pyfmrt.util._sync cimport Ticket, enter, leave


cdef double GRADIENT_LIMIT = 100  # times the row's weight and label, where those are above 1
cdef double LARGEST_GRADIENT = 1e12  # AdaGrad's sums of squares then stay finite for ever
# The bias must find the click rate before the features absorb it, or rows of unseen tokens would score too high.
cdef float BIAS_HEAD_START = 30
# A step without L2 is much quicker, so L2 below this share a step is taken sixteenfold, on one row in 16.
cdef float WEAK_L2 = 1e-4
cdef double LARGEST_L2 = 1000  # as in optimizers.py


cdef struct Previous:  # under adaptive L2, stands in place of a Usage's two AdaGrad sums
    uint32_t row  # the low bits of the stamp of the row that last moved the feature
    float linear


cdef inline bint _is_writable(const Core* core, uint32_t slot) noexcept nogil:
    if slot == NO_SLOT or <int>chunk_of(core.store, slot).columns < core.shape.columns:
        return False
    return core.store.readers.snapshots == 0 or owner_of(core.store, slot).born == core.store.epoch


cdef void _start_feature(const Core* core, const Training* training, uint64_t key, uint32_t slot) noexcept nogil:
    cdef float* weights = <float*>weights_of(core.store, slot)
    cdef int columns = chunk_of(core.store, slot).columns, k = core.shape.k, drawn = core.shape.columns * k
    core.kernels.randomize(
        weights, core.shape.columns, training.k, k, spread(spread(key + 1) + training.seed), training.init_reach
    )
    memset(weights + drawn, 0, (columns * k + 1 - drawn) * sizeof(float))
    copy_state(core.store, NULL, 0, state_of(core.store, slot), columns)


cdef inline Usage* _usage_of(const Store* store, uint32_t slot) noexcept nogil:
    return usage_in(store, state_of(store, slot), chunk_of(store, slot).columns)


cdef Outcome claim(
    const Core* core, const Training* training, uint64_t key, uint16_t field, uint32_t* slot
) noexcept nogil:
    """A slot that may be changed: a new feature's, or a copy of one that is too narrow or in a snapshot."""
    cdef Store* store = core.store
    cdef Outcome outcome = OVERTAKEN
    cdef uint64_t now = store.totals.rows + 1
    cdef uint32_t old
    cdef int had, columns
    cdef bint admitted = store.min_count <= 1
    while outcome == OVERTAKEN or outcome == TOO_MANY_IDS and store.capped:
        slot[0] = old = find(&store.index, key)
        if _is_writable(core, old):
            return DONE
        if old == NO_SLOT:
            admitted = admitted or seen_enough(store, key)
            if not admitted or store.capped and store.count >= store.most_ids and not evict_for(
                store, key, now, core.holds_gil
            ):
                return LEFT_OUT
        had = 0 if old == NO_SLOT else chunk_of(store, old).columns
        outcome = take_slot(store, max(had, core.shape.columns), core.holds_gil, slot)
        if outcome != DONE:
            break
        if old == NO_SLOT:
            _start_feature(core, training, key, slot[0])
            _usage_of(store, slot[0]).stamp = now
        else:
            columns = chunk_of(store, slot[0]).columns
            copy_weights(store, weights_of(store, old), had, weights_of(store, slot[0]), columns)
            copy_state(store, state_of(store, old), had, state_of(store, slot[0]), columns)
        outcome = publish(
            store, key, field if old == NO_SLOT else owner_of(store, old).field, slot[0], old, core.holds_gil
        )
    return outcome


cdef Outcome _claim(const Core* core, const Training* training, const Entry* entry, uint32_t* slot) noexcept nogil:
    """A bucket belongs to no field, as any may share it."""
    cdef uint64_t buckets = core.rules.buckets
    return claim(core, training, bucket_key(entry.key, buckets), <uint16_t>NO_FIELD if buckets else entry.field, slot)


cdef void _shield(const Core* core, const Training* training, Example example, Work* work) noexcept nogil:
    """Stamps the features that the row has already, so that its new ones do not evict them."""
    cdef uint32_t slot
    cdef int i
    for i in range(example.count):
        slot = work.slots[i]
        if slot == NO_SLOT or example.entries[i].field == NO_FIELD:
            continue
        if _is_writable(core, slot) or _claim(core, training, &example.entries[i], &slot) == DONE:
            _usage_of(core.store, slot).stamp = core.store.totals.rows + 1


cdef Outcome _claim_terms(
    const Core* core, const Training* training, Example example, Work* work, double* squares
) noexcept nogil:
    """Turns the slots that scoring found into writable terms. On failure, the row's new features are erased."""
    cdef const Entry* entry
    cdef Term* term
    cdef Outcome outcome
    cdef uint32_t slot
    cdef int i, undone
    if core.store.capped and core.store.count + example.count > core.store.most_ids:
        _shield(core, training, example, work)
    work.term_count = 0
    for i in range(example.count):
        entry, slot = &example.entries[i], work.slots[i]
        outcome = LEFT_OUT
        if entry.field != NO_FIELD:
            outcome = DONE if _is_writable(core, slot) else _claim(core, training, entry, &slot)
        if outcome == DONE or entry.flags & RAW_ID:
            squares[0] += <double>entry.value * entry.value
        if outcome == LEFT_OUT:
            continue
        if outcome != DONE:
            for undone in range(i):
                if work.slots[undone] == NO_SLOT:
                    erase(core.store, bucket_key(example.entries[undone].key, core.rules.buckets), core.holds_gil)
            return outcome
        term = &work.terms[work.term_count]
        fill_term(core, entry, slot, term)
        term.state = state_of(core.store, slot)
        work.term_count += 1
    return DONE


cdef inline bint _are_ready(const Core* core, Example example, const Work* work) noexcept nogil:
    """Whether scoring has left a writable term for every entry, as it does for most rows."""
    cdef const Term* terms = work.terms
    cdef bint ready = True
    cdef int64_t i
    if work.term_count != example.count or core.store.readers.snapshots or core.rules.keep_strays:
        return False
    for i in range(example.count):
        ready &= terms[i].columns >= core.shape.columns
    return ready


cdef inline void _step_weight(float* weight, float* total, double slope, const Step* step) noexcept nogil:
    cdef float gradient = <float>max(-step.limit, min(slope + step.l2 * weight[0], step.limit))
    if step.adaptive:
        total[0] += gradient * gradient
        gradient /= sqrtf(total[0])
    weight[0] -= step.rate * gradient


cdef inline void _step_by_moments(float* weight, float* moments, double slope, const Step* step) noexcept nogil:
    cdef float gradient = <float>max(-step.limit, min(slope + step.l2 * weight[0], step.limit))
    moments[0] += MEAN_RATE * (gradient - moments[0])
    moments[1] += SQUARE_RATE * (gradient * gradient - moments[1])
    weight[0] -= step.rate * moments[0] / sqrtf(moments[1] + LEAST_SQUARE)


cdef inline float _unbiasing(int64_t steps) noexcept nogil:
    """Adam's correction for moments that started at zero. Past 20,000 steps it rounds to 1."""
    return 1 if steps > 20_000 else sqrt(1 - pow(1.0 - SQUARE_RATE, steps)) / (1 - pow(1.0 - MEAN_RATE, steps))


cdef inline void _step_linear(
    const Core* core, const Term* terms, int count, Step step, double error, int64_t stamp
) noexcept nogil:
    """Also counts the use. The loop works on local copies: its stores could otherwise be to any of them."""
    cdef int64_t i, k = core.shape.k, sums = k * step.per_weight
    cdef bint learned = core.rules.linear_terms
    cdef Usage* usage
    cdef Term term
    for i in range(count):
        term = terms[i]
        usage = <Usage*>(<float*>term.state + term.columns * sums)
        usage.uses += 1
        usage.stamp = stamp
        if learned and step.per_weight == MOMENTS:
            _step_by_moments(<float*>term.weights + term.columns * k, &usage.factor_sum, error * term.value, &step)
        elif learned:
            _step_weight(<float*>term.weights + term.columns * k, &usage.linear_sum, error * term.value, &step)


cdef void step_linear(
    const Core* core, const Term* terms, int count, Step step, double error, int64_t stamp
) noexcept nogil:
    """For callers with a loss of their own. A row of this module's gets the inlined copy."""
    _step_linear(core, terms, count, step, error, stamp)


cdef inline double _tuned(double l2, double rate, double slope, double limit) noexcept nogil:
    """A step down the loss for an L2 strength. It stops at 1 / rate, where a weight decays to zero at once."""
    if slope == slope:  # not NaN, which an overflow in float32 can give
        l2 += rate * rate * max(-limit, min(slope, limit))
    return max(0, min(l2, LARGEST_L2 if rate * LARGEST_L2 < 1 else 1 / rate))


cdef inline Previous* _previous_of(const Term* term, int64_t k) noexcept nogil:
    return <Previous*>(<float*>term.state + k)


cdef inline void _keep_as_previous(const Term* term, int64_t k) noexcept nogil:
    memcpy(term.state, term.weights, k * sizeof(float))
    _previous_of(term, k).linear = (<float*>term.weights)[k]


cdef void _step_adapting_l2(
    const Core* core, const Training* training, Work* work, Step step, double error, double squares, int64_t stamp
) noexcept nogil:
    """An FM's step under adaptive L2 (Kitazawa 2016): first the strengths, and then the weights by the new ones.

    The last row moved each weight by -rate * l2 * its previous value, which gives this row's loss a slope by l2.
    """
    cdef Penalties* l2 = &core.store.totals.penalties
    cdef const Term* terms = work.terms
    cdef float* by_factor = work.scratch.totals
    cdef int64_t i, k = core.shape.k, count = work.term_count
    cdef double previous_linear = 0, linear_error = error * linear_scale(core, squares)
    for i in range(count):
        if _previous_of(&terms[i], k).row != <uint32_t>(stamp - 1) or (<Usage*>_previous_of(&terms[i], k)).uses == 0:
            _keep_as_previous(&terms[i], k)  # the last row did not move it
        previous_linear += <double>terms[i].value * _previous_of(&terms[i], k).linear
    core.kernels.l2_slopes(k, terms, count, by_factor, &work.scratch)
    for i in range(training.k):
        l2.factors[i] = _tuned(l2.factors[i], step.rate, step.slope * by_factor[i], step.limit)
        by_factor[i] = <float>(step.rate * l2.factors[i])
    for i in range(training.k, k):
        by_factor[i] = 0
    for i in range(count):
        _keep_as_previous(&terms[i], k)
        _previous_of(&terms[i], k).row = <uint32_t>stamp
    step.l2 = 0
    core.kernels.descend_by_factor(k, terms, count, step, by_factor, &work.scratch)
    step.rate = training.learning_rate
    if core.rules.linear_terms:
        l2.bias = _tuned(l2.bias, step.rate, error * l2.previous_bias, step.limit)
        l2.linear = _tuned(l2.linear, step.rate, linear_error * previous_linear, step.limit)
        l2.previous_bias, step.l2 = core.store.totals.bias, <float>l2.bias
        _step_weight(&core.store.totals.bias, &core.store.totals.bias_sum, error, &step)
    step.l2 = <float>l2.linear
    step_linear(core, terms, count, step, linear_error, stamp)


cdef double pair_scale_for(const Core* core, int tokens) noexcept nogil:
    """An FM's one vector takes the gradients that an FFM spreads over many, and overfits at the same scale."""
    return (1.0 if core.field_aware else 0.3) / tokens


cdef inline double _damping(const Core* core, int tokens) noexcept nogil:
    """A row far longer than the scale was set for learns as under a scale of its own. Imported models have 1."""
    cdef double scale = core.store.totals.pair_scale, most = 2 * pair_scale_for(core, max(tokens, 1))
    return most / scale if most < scale < 1 and not core.rules.pair_norm_power else 1


cdef void _descend_deep(
    const Core* core, Work* work, Step step, float network_rate, double pair_slope, double squares, bint has_run
) noexcept nogil:
    """Steps the vectors and the network. `has_run` if the score went through it with the terms as they are now."""
    if not has_run or core.store.network.started < core.fields:
        start_fields(core.store.network, core.kernels, core.fields, core.holds_gil)
        run_network(core, work, squares)
    core.kernels.backpropagate(core.shape.k, core.store.network, linear_scale(core, squares), &work.scratch.run)
    core.kernels.descend_embeddings(
        core.shape.k, core.store.network, work.terms, work.term_count, min(pair_slope, 1e30), step, &work.scratch
    )
    step.rate = network_rate
    core.kernels.descend_network(core.store.network, &work.scratch.run, step)


cdef Outcome _learn_gathered(
    const Core* core, const Training* training, Example example, const Example* following, Work* work, double* raw
) noexcept nogil:
    """Gathers `following`, if there is one, once this row has added, moved and evicted what it needs to."""
    cdef Store* store = core.store
    cdef Outcome outcome
    cdef Training damped
    cdef double damping = _damping(core, example.count)
    cdef Sums sums = with_terms(core, work, take_turn(work))
    raw[0] = raw_score(core, sums)
    cdef bint ready = _are_ready(core, example, work)
    if example.weight != 0 and not ready:
        sums.squares, damped = 0, training[0]
        damped.init_reach *= sqrtf(<float>damping)
        outcome = _claim_terms(core, &damped, example, work, &sums.squares)
        if outcome != DONE:
            return outcome
    if following != NULL:
        gather(core, following.entries, following.count, work, True, True)
    if example.weight == 0:
        return DONE
    if store.totals.pair_scale == 0 and work.term_count:
        store.totals.pair_scale = pair_scale_for(core, max(core.fields, example.count, 2))
    cdef int64_t stamp = add_ordered(&store.totals.rows, 1)
    cdef double error = example.weight * max(-1e100, min(linked(core.rules, raw[0]) - example.label, 1e100))
    cdef Step step = Step(
        slope=error * pair_scale(core, sums.squares) * damping,
        rate=training.factor_rate,
        l2=training.factor_l2,
        limit=<float>min(GRADIENT_LIMIT * max(example.weight, 1) * max(fabs(example.label), 1), LARGEST_GRADIENT),
        share=<float>1 / max(core.shape.columns * training.k, 1),
        adaptive=training.adaptive,
        per_weight=store.planes,
    )
    if training.adaptive_l2:
        _step_adapting_l2(core, training, work, step, error, sums.squares, stamp)
        note_change(store)
        return DONE
    if not step.per_weight and step.rate * step.l2 < WEAK_L2:
        step.l2 *= 16 if spread(stamp) >> 60 == 0 else 0
    cdef float pace = _unbiasing(stamp) if step.per_weight == MOMENTS else <float>1
    step.rate *= pace
    if core.shape.units:
        step.slope = error
        _descend_deep(
            core, work, step, training.network_rate * pace, pair_scale(core, sums.squares) * damping, sums.squares,
            ready,
        )
    else:
        core.kernels.descend(&core.shape, work.terms, work.term_count, step, &work.scratch)
    step.rate, step.l2 = training.learning_rate * pace, 0
    if core.rules.linear_terms and step.per_weight == MOMENTS:
        _step_by_moments(&store.totals.bias, store.totals.bias_moments, error, &step)
    elif core.rules.linear_terms:
        if step.adaptive and core.rules.link != IDENTITY:
            step.rate *= 1 + BIAS_HEAD_START / sqrtf(max(store.totals.bias_sum, <float>1))
        _step_weight(&store.totals.bias, &store.totals.bias_sum, error, &step)
    step.rate, step.l2 = training.learning_rate * pace, training.l2
    error *= linear_scale(core, sums.squares)
    _step_linear(core, work.terms, work.term_count, step, error, stamp)
    note_change(store)
    return DONE


cdef Outcome claim_row(const Core* core, const Training* training, Example example, Work* work) noexcept nogil:
    """Leaves the row's writable terms in `work`, adding its new features, and takes no step."""
    cdef double squares = 0
    gather(core, example.entries, example.count, work, True, False)
    take_turn(work)
    return DONE if _are_ready(core, example, work) else _claim_terms(core, training, example, work, &squares)


cdef Outcome learn_row(
    const Core* core, const Training* training, Example example, Work* work, double* raw
) noexcept nogil:
    """Sets `raw` to the row's score from before the step, which is also what the error is taken from."""
    gather(core, example.entries, example.count, work, True, False)
    return _learn_gathered(core, training, example, NULL, work, raw)


cdef inline int64_t _row_at(const Lessons* lessons, int64_t i) noexcept nogil:
    return i if lessons.order == NULL else lessons.order[i]


cdef inline Example _example_at(const Lessons* lessons, int64_t i) noexcept nogil:
    cdef int64_t row = _row_at(lessons, i)
    return Example(
        entries=lessons.entries + lessons.starts[row], count=lessons.starts[row + 1] - lessons.starts[row],
        label=lessons.labels[row], weight=1 if lessons.weights == NULL else lessons.weights[row],
    )


cdef int fields_used(const Lessons* lessons, int64_t start, int64_t stop) noexcept nogil:
    cdef Example example
    cdef int64_t i, j
    cdef int fields = 0
    for i in range(start, stop):
        example = _example_at(lessons, i)
        for j in range(example.count):
            if example.entries[j].field != NO_FIELD:
                fields = max(fields, example.entries[j].field + 1)
    return fields


cdef Outcome learn_rows(
    const Core* core, const Training* training, const Lessons* lessons, int64_t start, int64_t stop, double* out,
    Work* work,
) noexcept nogil:
    """Enters the table itself, row by row, so that vacated slots are reused as it goes. `work` fits every row."""
    cdef Example example, following = _example_at(lessons, start)
    cdef Outcome outcome = DONE
    cdef Ticket older, ticket = enter(&core.store.readers, False)
    cdef double raw
    cdef bint early
    cdef int64_t i
    gather(core, following.entries, following.count, work, True, False)
    for i in range(start, stop):
        if lessons.order != NULL and i + 3 < stop:
            prefetch(lessons.starts + lessons.order[i + 3])
            prefetch(lessons.labels + lessons.order[i + 3])
            example = _example_at(lessons, i + 2)
            fetch(<const char*>example.entries, example.count * sizeof(Entry))
        example, following = following, _example_at(lessons, min(i + 1, stop - 1))
        # A row's slots are found a turn early, so its ticket is taken then.
        older, ticket = ticket, enter(&core.store.readers, False)
        early = i + 1 < stop and not core.rules.keep_strays  # gathering reads a stray's weight, which may yet step
        outcome = _learn_gathered(core, training, example, &following if early else NULL, work, &raw)
        leave(&core.store.readers, older)
        if outcome != DONE:
            break
        out[_row_at(lessons, i)] = output(core.rules, raw, False)
        if i + 1 < stop and not early:
            gather(core, following.entries, following.count, work, True, False)
    leave(&core.store.readers, ticket)
    return outcome
