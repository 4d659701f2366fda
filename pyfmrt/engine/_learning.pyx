"""One gradient step on one row. Learners take no lock on the weights, and are readers of the table."""

from libc.math cimport fabs, sqrt, sqrtf
from libc.stdint cimport int16_t, int64_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from pyfmrt.engine._forward cimport (
    IDENTITY, ModelView, RowBuffers, Sums, advance_row, bucket_key, end_look_up, fetch, fill_term, linear_scale, linked,
    look_up_next, output, pair_scale, raw_score, run_network, start_look_up, with_terms,
)
from pyfmrt.engine._loss cimport Loss, binary_loss, click_share, squared_loss
from pyfmrt.engine._scales cimport follow_values, observe, size_of
from pyfmrt.kernels._types cimport (
    INT16, NO_FIELD, RAW_ID, Entry, FeatureState, Scale, Shape, Step, Term, is_one, plain_step, tail_of, vector_bytes,
)
from pyfmrt.table._admission cimport evict_for, seen_enough
from pyfmrt.table._index cimport NO_SLOT, find, mix64
from pyfmrt.table._network cimport start_fields
from pyfmrt.table._table cimport (
    DONE, LOST_RACE, NOT_ADMITTED, TOO_MANY_IDS, Penalties, Status, Store, Totals, chunk_of, copy_state, copy_weights,
    erase, feature_state_in, info_of, mark_dirty, note_change, publish, state_of, take_slot, weights_of,
)
from pyfmrt.util._platform cimport add_ordered, prefetch
from pyfmrt.util._sync cimport Pin, pin, unpin


cdef double GRADIENT_LIMIT = 100  # on one weight's gradient, in units of the scales
# AdaGrad's sums stop here, so that a model of any age keeps following.
cdef float MAX_LINEAR_SUM = 3e4
cdef float MAX_FACTOR_SUM = 100
cdef float MAX_NETWORK_SUM = 1e4
cdef float L2_FLOOR = 0.02  # a tenth of a new vector's numbers
cdef double VALUE_WINDOW = 1e4
cdef double OUTLIER = 8  # times a feature's scale
# A step without L2 is much quicker, so L2 below this share a step is taken sixteenfold, on one row in 16.
cdef float WEAK_L2 = 1e-4
cdef double MAX_L2 = 1000  # as in optimizers.py


cdef struct Previous:  # under adaptive L2, stands in place of a Usage's two AdaGrad sums
    uint32_t row  # the low bits of the stamp of the row that last moved the feature
    float linear


cdef inline bint _is_writable(const ModelView* view, uint32_t slot) noexcept nogil:
    if slot == NO_SLOT or <int>chunk_of(view.store, slot).columns < view.shape.columns:
        return False
    return view.store.readers.snapshots == 0 or info_of(view.store, slot).born == view.store.generation


cdef void _start_feature(
    const ModelView* view, const OptimizerParams* params, uint64_t key, uint32_t slot
) noexcept nogil:
    cdef char* weights = weights_of(view.store, slot)
    cdef int columns = chunk_of(view.store, slot).columns, k = view.shape.k, storage = view.shape.storage
    cdef int64_t drawn = vector_bytes(view.shape.columns * k, storage), size = vector_bytes(columns * k, storage)
    cdef uint64_t seed = mix64(mix64(key + 1) + params.seed)
    if storage == INT16:
        (<float*>(weights + size))[1] = view.kernels.randomize_int16(
            <int16_t*>weights, view.shape.columns, params.k, k, seed, params.init_reach
        )
    else:
        view.kernels.randomize(<float*>weights, view.shape.columns, params.k, k, seed, params.init_reach)
    memset(weights + drawn, 0, size - drawn + sizeof(float))
    copy_state(view.store, NULL, 0, state_of(view.store, slot), columns)
    feature_state_in(view.store, state_of(view.store, slot), columns).scale.reference = 1


cdef inline FeatureState* _feature_state(const Store* store, uint32_t slot) noexcept nogil:
    return feature_state_in(store, state_of(store, slot), chunk_of(store, slot).columns)


cdef Status claim(
    const ModelView* view, const OptimizerParams* params, uint64_t key, uint16_t field, uint32_t* slot
) noexcept nogil:
    """A slot that may be changed: a new feature's, or a copy of one that is too narrow or in a snapshot."""
    cdef Store* store = view.store
    cdef Status status = LOST_RACE
    cdef uint64_t now = store.totals.rows + 1
    cdef uint32_t old
    cdef int had, columns
    cdef bint admitted = store.min_count <= 1
    while status == LOST_RACE or status == TOO_MANY_IDS and store.capped:
        slot[0] = old = find(&store.index, key)
        if _is_writable(view, old):
            return DONE
        if old == NO_SLOT:
            admitted = admitted or seen_enough(store, key)
            if not admitted or store.capped and store.count >= store.max_ids and not evict_for(
                store, key, now, view.holds_gil
            ):
                return NOT_ADMITTED
        had = 0 if old == NO_SLOT else chunk_of(store, old).columns
        status = take_slot(store, max(had, view.shape.columns), view.holds_gil, slot)
        if status != DONE:
            break
        if old == NO_SLOT:
            _start_feature(view, params, key, slot[0])
            _feature_state(store, slot[0]).stamp = now
        else:
            columns = chunk_of(store, slot[0]).columns
            copy_weights(store, weights_of(store, old), had, weights_of(store, slot[0]), columns)
            copy_state(store, state_of(store, old), had, state_of(store, slot[0]), columns)
        status = publish(
            store, key, field if old == NO_SLOT else info_of(store, old).field, slot[0], old, view.holds_gil
        )
    return status


cdef Status _claim(
    const ModelView* view, const OptimizerParams* params, const Entry* entry, uint32_t* slot
) noexcept nogil:
    """A bucket belongs to no field, as any may share it."""
    cdef uint64_t buckets = view.rules.buckets
    return claim(view, params, bucket_key(entry.key, buckets), <uint16_t>NO_FIELD if buckets else entry.field, slot)


cdef void _protect_from_eviction(
    const ModelView* view, const OptimizerParams* params, Example example, RowBuffers* work
) noexcept nogil:
    """Stamps the features that the row has already, so that its new ones do not evict them."""
    cdef uint32_t slot
    cdef int i
    for i in range(example.count):
        slot = work.slots[i]
        if slot == NO_SLOT or example.entries[i].field == NO_FIELD:
            continue
        if _is_writable(view, slot) or _claim(view, params, &example.entries[i], &slot) == DONE:
            _feature_state(view.store, slot).stamp = view.store.totals.rows + 1
            work.slots[i] = slot


cdef Status _claim_terms(
    const ModelView* view, const OptimizerParams* params, Example example, RowBuffers* work, double* squares
) noexcept nogil:
    """Turns the slots that scoring found into writable terms. On failure, the row's new features are erased."""
    cdef const Entry* entry
    cdef Term* term
    cdef Status status
    cdef uint32_t slot
    cdef int i, undone
    # Once a feature is copied, the slot that scoring found is stale, and would seem writable when the snapshot closes.
    cdef bint copies = view.store.readers.snapshots != 0
    if view.store.capped and view.store.count + example.count > view.store.max_ids:
        _protect_from_eviction(view, params, example, work)
    work.term_count = 0
    for i in range(example.count):
        entry, slot = &example.entries[i], work.slots[i]
        status = NOT_ADMITTED
        if entry.field != NO_FIELD:
            status = DONE if not copies and _is_writable(view, slot) else _claim(view, params, entry, &slot)
        if status == DONE or entry.flags & RAW_ID:
            squares[0] += <double>entry.value * entry.value
        if status == NOT_ADMITTED:
            continue
        if status != DONE:
            for undone in range(i):
                if work.slots[undone] == NO_SLOT:
                    erase(view.store, bucket_key(example.entries[undone].key, view.rules.buckets), view.holds_gil)
            return status
        term = &work.terms[work.term_count]
        fill_term(view, entry, slot, term)
        term.state = state_of(view.store, slot)
        work.term_count += 1
    return DONE


cdef inline bint _are_ready(const ModelView* view, Example example, const RowBuffers* work) noexcept nogil:
    """Whether scoring has left a writable term for every entry, as it does for most rows."""
    cdef const Term* terms = work.terms
    cdef bint ready = True
    cdef int64_t i
    if work.term_count != example.count or view.store.readers.snapshots or view.rules.keep_strays:
        return False
    if <int>view.store.chunks[0].columns >= view.shape.columns:  # later chunks are no narrower
        return True
    for i in range(example.count):
        ready &= terms[i].columns >= view.shape.columns
    return ready


cdef void _rescale(const Shape* shape, const Term* term, float factor) noexcept nogil:
    cdef float* tail = tail_of(shape, term)
    cdef int64_t i
    tail[0] *= factor
    if shape.storage == INT16:
        tail[1] *= factor
        return
    for i in range(term.columns * shape.k):
        (<float*>term.weights)[i] *= factor


cdef inline bint _are_plain(const Term* terms, int count, int64_t state_per_column) noexcept nogil:
    """Whether each value is 1, as all those of its feature have been. Bits are quicker to compare than floats."""
    cdef const FeatureState* feature
    cdef uint32_t differences = 0
    cdef int64_t i
    for i in range(count):
        feature = <const FeatureState*>(<const float*>terms[i].state + terms[i].columns * state_per_column)
        differences |= (<const uint32_t*>&terms[i].value)[0] ^ 0x3F800000 | (<const uint32_t*>&feature.scale.count)[0]
    return differences == 0


cdef double _follow_scales(const ModelView* view, RowBuffers* work, Step* step, bint* rescaled) noexcept nogil:
    """Sets the step's units. Returns the row's share of its weight, which is less if one feature would swamp it."""
    cdef const Term* terms = work.terms
    cdef float* units = work.units
    cdef FeatureState* feature
    cdef Scale* scale
    cdef int64_t i, repeats = 0
    cdef float factor, size
    cdef double largest = OUTLIER
    cdef bint plain = (
        _are_plain(terms, work.term_count, view.shape.k * view.store.rule.state_per_weight)
        if view.store.rule.state_per_weight else _are_plain(terms, work.term_count, 0)
    )
    step.ones = plain
    if plain and work.term_count <= view.fields:
        return 1
    for i in range(work.term_count):
        feature = feature_state_in(view.store, terms[i].state, terms[i].columns)
        scale, units[i] = &feature.scale, 1
        repeats = repeats + 1 if i and terms[i].weights == terms[i - 1].weights else 1
        largest = max(largest, 2.0 * repeats)
        if is_one(&terms[i].value) and scale.count == 0:
            continue
        if scale.count == 0 and scale.reference:  # its values so far were all 1
            scale.mean_square, scale.count = feature.uses > 0, min(feature.uses, VALUE_WINDOW)
        if scale.count:
            largest = max(largest, fabs(terms[i].value) / max(size_of(scale), 1e-15))
        size = observe(scale, terms[i].value, VALUE_WINDOW)
        units[i], factor = 1 / size, follow_values(scale, size, VALUE_WINDOW)
        if factor != 1:
            _rescale(&view.shape, &terms[i], factor)
            rescaled[0] = True
    step.terms, step.units = terms, NULL if plain else units
    return (OUTLIER / largest) ** 2


cdef inline void _step_bias(const ModelView* view, Step step) noexcept nogil:
    cdef Totals* totals = &view.store.totals
    totals.bias -= view.kernels.bias_change(
        &totals.bias_moments[0] if step.rule.has_moments else &totals.bias_sum, &totals.running.bias_drift, step
    )


cdef inline void _step_linear(const ModelView* view, RowBuffers* work, Step step, int64_t stamp) noexcept nogil:
    if not view.rules.linear_terms:
        step.rate = -1
    view.kernels.step_linear(view.shape.k, work.terms, work.term_count, step, stamp)


cdef inline double _tuned(double l2, double rate, double grad, double limit) noexcept nogil:
    """A step down the loss for an L2 strength. It stops at 1 / rate, where a weight decays to zero at once."""
    if grad == grad:  # not NaN, which an overflow in float32 can give
        l2 += rate * rate * max(-limit, min(grad, limit))
    return max(0, min(l2, MAX_L2 if rate * MAX_L2 < 1 else 1 / rate))


cdef inline Previous* _previous_of(const Term* term, int64_t k) noexcept nogil:
    return <Previous*>(<float*>term.state + k)


cdef inline void _keep_as_previous(const Term* term, int64_t k) noexcept nogil:
    memcpy(term.state, term.weights, k * sizeof(float))
    _previous_of(term, k).linear = (<float*>term.weights)[k]


cdef void _step_adapting_l2(
    const ModelView* view, const OptimizerParams* params, RowBuffers* work, Step step, Loss loss, double squares,
    int64_t stamp,
) noexcept nogil:
    """An FM's step under adaptive L2 (Kitazawa 2016): first the strengths, and then the weights by the new ones.

    The last row moved each weight by -rate * l2 * its previous value, which gives this row's loss a slope by l2.
    """
    cdef Penalties* l2 = &view.store.totals.penalties
    cdef const Term* terms = work.terms
    cdef float* by_factor = work.scratch.totals
    cdef int64_t i, k = view.shape.k, count = work.term_count
    cdef float slowed = step.rate / params.factor_rate if params.factor_rate else 1
    cdef double previous_linear = 0, linear_error = loss.centered_grad * linear_scale(view, squares)
    for i in range(count):
        if _previous_of(&terms[i], k).row != <uint32_t>(stamp - 1) or (
            <FeatureState*>_previous_of(&terms[i], k)
        ).uses == 0:
            _keep_as_previous(&terms[i], k)  # the last row did not move it
        previous_linear += <double>terms[i].value * _previous_of(&terms[i], k).linear
    view.kernels.l2_grads(k, terms, count, by_factor, &work.scratch)
    for i in range(params.k):
        l2.factors[i] = _tuned(l2.factors[i], step.rate, step.grad * by_factor[i], step.limit)
        by_factor[i] = <float>(step.rate * l2.factors[i])
    for i in range(params.k, k):
        by_factor[i] = 0
    for i in range(count):
        _keep_as_previous(&terms[i], k)
        _previous_of(&terms[i], k).row = <uint32_t>stamp
    step.l2 = 0
    view.kernels.step_by_factor(k, terms, count, step, by_factor, &work.scratch)
    step.rate = params.learning_rate * slowed
    if view.rules.linear_terms:
        l2.bias = _tuned(l2.bias, step.rate, loss.grad * l2.previous_bias / loss.scale, step.limit)
        l2.linear = _tuned(l2.linear, step.rate, linear_error * previous_linear / loss.scale, step.limit)
        l2.previous_bias, step.grad = view.store.totals.bias, loss.grad + l2.bias * view.store.totals.bias / loss.scale
        _step_bias(view, step)
    step.l2, step.grad = <float>l2.linear, linear_error
    _step_linear(view, work, step, stamp)


cdef double pair_scale_for(const ModelView* view, int tokens) noexcept nogil:
    """An FM's one vector takes the gradients that an FFM spreads over many, and overfits at the same scale."""
    return (1.0 if view.field_aware else 0.3) / tokens


cdef inline double _damping(const ModelView* view, int tokens) noexcept nogil:
    """A row far longer than the scale was set for learns as under a scale of its own. Imported models have 1."""
    cdef const Totals* totals = &view.store.totals
    cdef double scale = totals.pair_scale / (
        totals.running.labels.reference or 1
    ), most = 2 * pair_scale_for(view, max(tokens, 1))
    return most / scale if most < scale < 1 and not view.rules.pair_norm_power else 1


cdef void _step_deep(
    const ModelView* view, RowBuffers* work, Step step, float network_rate, double pair_grad, double squares,
    bint has_run,
) noexcept nogil:
    """Steps the vectors and the network. `has_run` if the score went through it with the terms as they are now."""
    if not has_run or view.store.network.started < view.fields:
        start_fields(view.store.network, view.kernels, view.fields, view.holds_gil)
        run_network(view, work, squares)
    view.kernels.backpropagate(view.shape.k, view.store.network, linear_scale(view, squares), &work.scratch.network)
    view.kernels.step_embeddings(
        view.shape.k, view.store.network, work.terms, work.term_count, min(pair_grad, 1e30), step, &work.scratch
    )
    step.rate, step.max_sum = network_rate, max(step.max_sum, MAX_NETWORK_SUM)
    view.kernels.step_network(view.store.network, &work.scratch.network, step)


cdef inline Loss _loss_of(
    const ModelView* view, const OptimizerParams* params, Example example, double raw, uint64_t draw
) noexcept nogil:
    cdef Totals* totals = &view.store.totals
    cdef double score = linked(view.rules, raw), grad
    cdef bint steps_bias = view.rules.linear_terms and params.learning_rate > 0
    cdef Loss loss
    if params.textbook:
        grad = example.weight * max(-1e100, min(score - example.label, 1e100))
        loss.grad, loss.centered_grad, loss.deviation, loss.curvature, loss.scale = grad, grad, fabs(grad), 0, 1
        return loss
    if view.rules.link == IDENTITY:
        return squared_loss(totals, score, example.label, example.weight, steps_bias, view.store.rule.has_moments, draw)
    return binary_loss(totals, score, example.label, example.weight, steps_bias, view.store.rule.has_moments, draw)


cdef void _step_row(
    const ModelView* view, const OptimizerParams* params, Example example, RowBuffers* work, double raw, double squares,
    double damping, bint has_run,
) noexcept nogil:
    """Steps every weight of the writable terms in `work`."""
    cdef Totals* totals = &view.store.totals
    cdef int64_t stamp = add_ordered(&totals.rows, 1)
    cdef uint64_t draw = mix64(mix64(stamp))
    cdef Step step = plain_step(view.store.rule, params.factor_rate, params.factor_l2, GRADIENT_LIMIT)
    cdef bint rescaled = False
    step.draw, step.storage = mix64(draw + params.seed), view.shape.storage
    if not params.textbook:
        example.weight *= _follow_scales(view, work, &step, &rescaled)
        step.max_sum, step.l2_floor, step.dither = MAX_FACTOR_SUM, L2_FLOOR, draw & 0x1FFFFFFF
    cdef Loss loss = _loss_of(view, params, example, raw, draw)
    cdef double by_linear = linear_scale(view, squares), by_pairs = pair_scale(view, squares) * damping
    cdef double by_score = (1 if view.shape.units else by_pairs) / loss.scale
    # Rows tell less at a low click rate, and L2 must not outweigh them there.
    cdef float l2_scale = 1 if params.textbook or view.rules.link == IDENTITY else sqrt(click_share(&totals.running))
    cdef float rate_scale = view.kernels.rate_scale(
        step.rule, stamp, loss.curvature * params.learning_rate * (1 + work.term_count * by_linear * by_linear)
    )
    step.grad, step.deviation, step.output_scale = loss.centered_grad * by_score, loss.deviation * by_score, loss.scale
    step.share = <float>1 / max(view.shape.columns * params.k, 1)
    if not step.rule.state_per_weight and step.rate * step.l2 < WEAK_L2:
        step.l2 *= 16 if mix64(stamp) >> 60 == 0 else 0
    step.rate, step.l2 = step.rate * rate_scale, step.l2 * l2_scale
    if params.adaptive_l2:
        _step_adapting_l2(view, params, work, step, loss, squares, stamp)
        return
    if view.shape.units:
        _step_deep(view, work, step, params.network_rate * rate_scale, by_pairs, squares, has_run and not rescaled)
    elif view.shape.storage == INT16:
        view.kernels.step_int16(&view.shape, work.terms, work.term_count, step, &work.scratch)
    else:
        view.kernels.step_vectors(&view.shape, work.terms, work.term_count, step, &work.scratch)
    step.rate, step.l2 = params.learning_rate * rate_scale, params.l2 * l2_scale
    step.max_sum = max(step.max_sum, MAX_LINEAR_SUM)
    step.grad, step.deviation = loss.grad, loss.deviation
    if view.rules.linear_terms:
        _step_bias(view, step)
    step.grad, step.deviation = loss.centered_grad * by_linear, loss.deviation * by_linear
    _step_linear(view, work, step, stamp)


cdef Status _learn_looked_up(
    const ModelView* view, const OptimizerParams* params, Example example, const Example* upcoming, RowBuffers* work,
    double* raw,
) noexcept nogil:
    """Gathers `upcoming`, if there is one, once this row has added, moved and evicted what it needs to."""
    cdef Store* store = view.store
    cdef Status status
    cdef OptimizerParams damped
    cdef double damping = _damping(view, example.count)
    cdef Sums sums = advance_row(work)
    if upcoming != NULL:
        start_look_up(view, upcoming.entries, upcoming.count, work.probes)
    sums = with_terms(view, work, sums)
    raw[0] = raw_score(view, sums)
    cdef bint ready = _are_ready(view, example, work)
    if example.weight != 0 and not ready:
        sums.squares, damped = 0, params[0]
        damped.init_reach *= sqrtf(<float>damping)
        status = _claim_terms(view, &damped, example, work, &sums.squares)
        if status != DONE:
            return status
        if upcoming != NULL:  # the index may have grown
            start_look_up(view, upcoming.entries, upcoming.count, work.probes)
    if upcoming != NULL:
        end_look_up(view, upcoming.entries, upcoming.count, work, True, True)
    if example.weight == 0:
        return DONE
    if store.totals.pair_scale == 0 and work.term_count:
        store.totals.pair_scale = pair_scale_for(view, max(view.fields, example.count, 2))
    _step_row(view, params, example, work, raw[0], sums.squares, damping, ready)
    note_change(store)
    return DONE


cdef Status claim_row(
    const ModelView* view, const OptimizerParams* params, Example example, RowBuffers* work
) noexcept nogil:
    """Leaves the row's writable terms in `work`, adding its new features, and takes no step."""
    cdef double squares = 0
    look_up_next(view, example.entries, example.count, work, True, False)
    advance_row(work)
    return DONE if _are_ready(view, example, work) else _claim_terms(view, params, example, work, &squares)


cdef Status learn_row(
    const ModelView* view, const OptimizerParams* params, Example example, RowBuffers* work, double* raw
) noexcept nogil:
    """Sets `raw` to the row's score from before the step, which is also what the error is taken from."""
    look_up_next(view, example.entries, example.count, work, True, False)
    cdef Status status = _learn_looked_up(view, params, example, NULL, work, raw)
    mark_dirty(view.store, work.slots, example.count)
    return status


cdef inline int64_t _row_at(const LabelledBatch* labelled, int64_t i) noexcept nogil:
    return i if labelled.order == NULL else labelled.order[i]


cdef inline Example _example_at(const LabelledBatch* labelled, int64_t i) noexcept nogil:
    cdef int64_t row = _row_at(labelled, i)
    return Example(
        entries=labelled.entries + labelled.starts[row], count=labelled.starts[row + 1] - labelled.starts[row],
        label=labelled.labels[row], weight=1 if labelled.weights == NULL else labelled.weights[row],
    )


cdef int fields_used(const LabelledBatch* labelled, int64_t start, int64_t stop) noexcept nogil:
    cdef Example example
    cdef int64_t i, j
    cdef int fields = 0
    for i in range(start, stop):
        example = _example_at(labelled, i)
        for j in range(example.count):
            if example.entries[j].field != NO_FIELD:
                fields = max(fields, example.entries[j].field + 1)
    return fields


cdef Status learn_rows(
    const ModelView* view, const OptimizerParams* params, const LabelledBatch* labelled, int64_t start, int64_t stop,
    double* out, RowBuffers* work,
) noexcept nogil:
    """Enters the table itself, row by row, so that vacated slots are reused as it goes. `work` fits every row."""
    cdef Example example, upcoming = _example_at(labelled, start)
    cdef Status status = DONE
    cdef Pin older, pinned = pin(&view.store.readers, False)
    cdef double raw
    cdef bint early
    cdef int64_t i
    look_up_next(view, upcoming.entries, upcoming.count, work, True, False)
    for i in range(start, stop):
        if i + 3 < stop:
            prefetch(labelled.starts + _row_at(labelled, i + 3))
            prefetch(labelled.labels + _row_at(labelled, i + 3))
            prefetch(out + _row_at(labelled, i + 3))
            example = _example_at(labelled, i + 2)
            fetch(<const char*>example.entries, example.count * sizeof(Entry))
        example, upcoming = upcoming, _example_at(labelled, min(i + 1, stop - 1))
        # A row's slots are found a turn early, so its ticket is taken then.
        older, pinned = pinned, pin(&view.store.readers, False)
        early = i + 1 < stop and not view.rules.keep_strays  # gathering reads a stray's weight, which may yet step
        status = _learn_looked_up(view, params, example, &upcoming if early else NULL, work, &raw)
        mark_dirty(view.store, work.slots, example.count)
        unpin(&view.store.readers, older)
        if status != DONE:
            break
        out[_row_at(labelled, i)] = output(view.rules, raw, False)
        if i + 1 < stop and not early:
            look_up_next(view, upcoming.entries, upcoming.count, work, True, False)
    unpin(&view.store.readers, pinned)
    return status
