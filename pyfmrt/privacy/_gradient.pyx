"""The sum of many rows' clipped gradients, over every weight of a model, and the step on it once it is noised.

The sum is kept in whole numbers, so no rounding can let one row move it by more than UNITS. Its caller keeps other
threads from changing the table between `begin` and `apply`.
"""

cimport cython
from libc.math cimport copysignf, fabs, fabsf, sqrt, sqrtf
from libc.stdint cimport int32_t, int64_t, uint32_t
from libc.string cimport memset

from pyfmrt.engine._engine cimport Engine, view_of
from pyfmrt.engine._forward cimport (
    IDENTITY, ModelView, RowBuffers, Sums, Workspace, advance_row, fetch, linear_scale, linked, look_up_next,
    pair_scale, raw_score, reserve, with_terms,
)
from pyfmrt.engine._learning cimport claim, pair_scale_for
from pyfmrt.kernels._types cimport ACCUMULATE, BLOCK, Entry, FeatureState, Network, NoisedStep, Rule, Step, plain_step
from pyfmrt.rows._batch cimport Batch
from pyfmrt.table._network cimport start_fields
from pyfmrt.table._table cimport (
    CHUNK_BITS, DONE, NOT_ADMITTED, Chunk, SlotInfo, Status, Store, Table, chunk_of, feature_state_in, note_change,
    state_of, weights_of,
)
from pyfmrt.util._platform cimport prefetch
from pyfmrt.util._sync cimport Pin, pin, unpin

import numpy as np

from pyfmrt.table.layout import page_memory


cdef enum:
    FIXED_POINT_UNITS = 1 << 20  # to the clipping norm
    ROWS_IN_INT32 = 2047
    GATHERED = 256

cdef double MARGIN = 0.999  # more than float32 can lose of a norm
# Clipping cuts the rare label's gradients most, and so skews the scores. So each row is first given a weight, whatever
# its label, at which its largest error is not clipped. A regression's errors are cut to this, in units of its scale.
cdef double MAX_REGRESSION_ERROR = 0.9

UNITS = FIXED_POINT_UNITS


cdef inline bint _is_live(const SlotInfo* info) noexcept nogil:
    return info.born and not info.vacated


@cython.final
@cython.auto_pickle(False)
cdef class Gradient:
    """Its coordinates are each feature's vectors, then the linear weights, four for the bias, and the network.

    The bias has its gradient, what the rows say of its curvature, and a regression's count of large errors.
    The vectors' part of each row's gradient is multiplied by `gain` before the whole is clipped.
    """

    cdef Engine _engine
    cdef Table _table
    cdef Workspace _space
    cdef ModelView _core
    cdef readonly int64_t width  # of a feature's vectors
    cdef readonly int64_t network_fields
    cdef readonly int64_t bias_at
    cdef int64_t _count, _linear_at, _network_at, _size
    cdef double _gain, _label_scale
    cdef int _chunks
    cdef int64_t[::1] _chunk_starts
    cdef int32_t[::1] _places  # each slot's number among the features
    cdef uint32_t[::1] _slots
    cdef int32_t[::1] _recent  # the sums of the latest rows, with a gap that aligns the network's
    cdef int64_t[::1] _sums
    cdef int32_t[::1] _row_of  # by feature: 1 more than its place in one row's gradient, and 0 between rows
    cdef int32_t[::1] _features
    cdef float[::1] _vectors
    cdef double[::1] _linear

    def __cinit__(self, double gain):
        self._gain = gain
        self._space, self._sums = Workspace(), np.zeros(0, np.int64)

    def begin(self, Engine engine not None, double label_scale=1) -> None:
        """Starts a sum of zero, over the features that the model has now."""
        cdef Status status
        engine.check_writable()
        cdef Table table = engine.table
        cdef Store* store = &table.store
        self._engine, self._table, self._label_scale = None, table, label_scale
        self._core = view_of(engine, table, engine.codec.count, False)
        if store.totals.pair_scale == 0:
            store.totals.pair_scale = pair_scale_for(&self._core, max(self._core.fields, 2))
        store.totals.running.labels.reference = store.totals.running.labels.reference or 1
        with nogil:
            if store.network != NULL:
                start_fields(store.network, self._core.kernels, self._core.fields, False)
            status = self._claim_all(engine)
        table.raise_for(status)
        self._list_features()
        self.width = self._core.shape.columns * self._core.shape.k
        self._linear_at = self._count * self.width
        self.bias_at = self._linear_at + (self._count + 3) // 4 * 4
        self._network_at = self._size = self.bias_at + 4
        if store.network != NULL:
            self.network_fields = store.network.started
            self._size += store.network.fields_at + self.network_fields * store.k * store.network.layers[0].width
        if self._sums.shape[0] != self._size:
            self._recent = page_memory(4 * (self._size + BLOCK)).view(np.int32)
            self._sums = np.zeros(self._size, np.int64)
        memset(&self._sums[0], 0, self._size * sizeof(int64_t))
        self._engine = engine

    cdef Status _claim_all(self, Engine engine) noexcept nogil:
        """Copies the features that are too narrow, or that a snapshot holds."""
        cdef Store* store = self._core.store
        cdef const SlotInfo* info
        cdef Status status = DONE
        cdef Pin pinned = pin(&store.readers, False)
        cdef uint32_t position, slot
        cdef int chunk
        for chunk in range(store.chunk_count):
            if store.readers.snapshots == 0 and <int>store.chunks[chunk].columns >= self._core.shape.columns:
                continue
            for position in range(store.chunks[chunk].capacity):
                info = &store.chunks[chunk].infos[position]
                if _is_live(info) and (status == DONE or status == NOT_ADMITTED):
                    status = claim(&self._core, &engine.params, info.key, info.field, &slot)
        unpin(&store.readers, pinned)
        return status

    cdef int _list_features(self) except -1:
        cdef const Store* store = self._core.store
        cdef const Chunk* chunk
        cdef uint32_t position
        cdef int number
        self._chunks, self._count = store.chunk_count, 0
        self._chunk_starts = np.cumsum([0] + [store.chunks[number].capacity for number in range(self._chunks)])
        self._places = np.full(self._chunk_starts[self._chunks] + 1, -1, np.int32)
        self._slots, self._row_of = np.empty(store.count + 1, np.uint32), np.zeros(store.count + 1, np.int32)
        with nogil:
            for number in range(self._chunks):
                chunk = &store.chunks[number]
                for position in range(chunk.capacity if <int>chunk.columns >= self._core.shape.columns else 0):
                    if _is_live(&chunk.infos[position]) and self._count < self._slots.shape[0]:
                        self._places[self._chunk_starts[number] + position] = self._count
                        self._slots[self._count] = (<uint32_t>number << CHUNK_BITS) + position
                        self._count += 1
        return 0

    @property
    def sums(self):
        return np.asarray(self._sums)

    def add(
        self, Batch batch not None, const double[::1] labels, const double[::1] weights, const int64_t[::1] rows,
        double clip,
    ) -> None:
        """Adds these rows of a batch whose labels and weights are checked, each clipped to `clip`, which is UNITS."""
        cdef RowBuffers* work = &self._space.work
        cdef int64_t i, row, size, most = min(batch.longest, self._count) + 1
        cdef Pin pinned
        cdef Sums sums
        if self._engine is None or not batch.rows == labels.shape[0] == weights.shape[0]:
            raise ValueError("the sum has not begun, or the rows do not match their labels")
        for i in range(rows.shape[0]):
            if not 0 <= rows[i] < batch.rows:
                raise IndexError(rows[i])
        reserve(work, &self._core.shape, batch.longest)
        self._features, self._linear = np.empty(batch.longest + 1, np.int32), np.empty(most)
        self._vectors = np.empty(most * self.width + 1, np.float32)
        with nogil:
            pinned = pin(&self._core.store.readers, False)
            if rows.shape[0]:
                self._look_up_next(batch, rows[0], work)
            for i in range(rows.shape[0]):
                row = rows[min(i + 2, rows.shape[0] - 1)]
                size = (batch.starts[row + 1] - batch.starts[row]) * sizeof(Entry)
                fetch(<char*>(batch.entries + batch.starts[row]), size)
                prefetch(batch.starts + rows[min(i + 3, rows.shape[0] - 1)])
                row, sums = rows[i], advance_row(work)
                if i + 1 < rows.shape[0]:  # so that its weights arrive while this row is computed
                    self._look_up_next(batch, rows[i + 1], work)
                self._add_row(
                    batch.entries + batch.starts[row], batch.starts[row + 1] - batch.starts[row],
                    with_terms(&self._core, work, sums), labels[row], weights[row], clip, work,
                )
                if (i + 1) % ROWS_IN_INT32 == 0 or i + 1 == rows.shape[0]:
                    self._carry()
            unpin(&self._core.store.readers, pinned)

    cdef void _carry(self) noexcept nogil:
        cdef int64_t* sums = &self._sums[0]
        cdef int32_t* recent = &self._recent[0]
        cdef int64_t i, size = self._size, network_at = self._network_at, gap = -network_at & (BLOCK - 1)
        for i in range(network_at):
            sums[i], recent[i] = sums[i] + recent[i], 0
        for i in range(network_at, size):
            sums[i], recent[gap + i] = sums[i] + recent[gap + i], 0

    cdef inline const int32_t* _place_of(self, uint32_t slot) noexcept nogil:
        """Where a slot's number among the features is. The last place, which holds -1, stands for any other slot."""
        cdef int64_t chunk = min(<int>(slot >> CHUNK_BITS), self._chunks)
        cdef int64_t place = self._chunk_starts[chunk] + (slot & ((1 << CHUNK_BITS) - 1))
        return &self._places[min(place, self._places.shape[0] - 1)]

    cdef void _look_up_next(self, Batch batch, int64_t row, RowBuffers* work) noexcept nogil:
        cdef int64_t i, count = batch.starts[row + 1] - batch.starts[row]
        look_up_next(&self._core, batch.entries + batch.starts[row], count, work, False, True)
        for i in range(count):
            prefetch(self._place_of(work.next_row.slots[i]))

    cdef int64_t _merge_terms(self, const Entry* entries, int count, double scale, RowBuffers* work) noexcept nogil:
        """Gives terms of one feature one gradient, since the norm is of their sum. -1 if the table has changed."""
        cdef int32_t* features = &self._features[0]
        cdef int32_t* row_of = &self._row_of[0]
        cdef const int32_t* recent = &self._recent[0]
        cdef double* linear = &self._linear[0]
        cdef float* vectors = &self._vectors[0]
        cdef int64_t i, feature, width = self.width, terms = 0, distinct = 0
        for i in range(count):  # a loop of its own, so that the cache misses overlap
            feature = self._place_of(work.slots[i])[0]
            if feature >= 0 and entries[i].field < self._core.fields:
                features[terms] = feature
                terms += 1
                prefetch(row_of + feature)
                prefetch(recent + feature * width)
                prefetch(recent + self._linear_at + feature)
        if terms != work.term_count:
            return -1
        for i in range(terms):
            feature = features[i]
            if row_of[feature] == 0:
                features[distinct], linear[distinct] = feature, 0
                distinct += 1
                row_of[feature] = distinct
            linear[row_of[feature] - 1] += scale * work.terms[i].value
            work.terms[i].state = <char*>(vectors + (row_of[feature] - 1) * width)
        for i in range(distinct):
            row_of[features[i]] = 0
        memset(vectors, 0, distinct * width * sizeof(float))
        return distinct

    cdef void _add_row(
        self, const Entry* entries, int count, Sums sums, double label, double weight, double clip, RowBuffers* work
    ) noexcept nogil:
        """A row whose gradient is not finite adds nothing, in silence: an error would tell of it."""
        cdef const ModelView* view = &self._core
        cdef const Network* network = view.store.network
        cdef const float* vectors = &self._vectors[0]
        cdef int32_t* recent = &self._recent[0]
        cdef double score = linked(view.rules, raw_score(view, sums))
        cdef double error = (score - label) / self._label_scale
        cdef double by_pairs = pair_scale(view, sums.squares) / view.store.totals.running.labels.reference
        cdef double scale = linear_scale(view, sums.squares), gain = self._gain, squares = 1  # the bias's slope
        cdef int64_t i, width = self.width, distinct = self._merge_terms(entries, count, scale, work)
        cdef Step step = plain_step(Rule(ACCUMULATE, 1, False), 0, 0, 0)
        step.grad = by_pairs
        if distinct < 0:
            return
        if network == NULL:
            view.kernels.step_vectors(&view.shape, work.terms, work.term_count, step, &work.scratch)
        else:
            view.kernels.backpropagate(view.shape.k, network, scale, &work.scratch.network)
            step.grad = 1
            view.kernels.step_embeddings(
                view.shape.k, network, work.terms, work.term_count, by_pairs, step, &work.scratch
            )
            squares += view.kernels.network_squares(&work.scratch.network)
        for i in range((distinct * width + 4095) // 4096):  # float32 sums stay short
            squares += gain * gain * view.kernels.squares_of(vectors + 4096 * i, min(4096, distinct * width - 4096 * i))
        for i in range(distinct):
            squares += self._linear[i] * self._linear[i]
        if not squares < 1e30 or error != error:
            return
        cdef double largest = max(score, 1 - score), information = 1 - largest, outlying = 0
        if view.rules.link == IDENTITY:
            largest, information, outlying = MAX_REGRESSION_ERROR, 0.25, 0.25 * (fabs(error) > MAX_REGRESSION_ERROR)
            error = max(-largest, min(error, largest))
        cdef double extra = information * information, bound = sqrt(largest * largest * squares + extra)
        cdef double norm = sqrt(error * error * squares + extra + outlying * outlying)
        cdef double share = min(weight * min(1 / clip, MARGIN / bound), MARGIN / max(norm, 1e-100)) * FIXED_POINT_UNITS
        cdef double factor = share * error
        recent[self.bias_at + 1] += <int32_t>(share * information)
        recent[self.bias_at + 2] += <int32_t>(share * outlying)
        for i in range(distinct):
            view.kernels.add_fixed_point(recent + self._features[i] * width, vectors + i * width, width, factor * gain)
            recent[self._linear_at + self._features[i]] += <int32_t>(factor * self._linear[i])
        recent[self.bias_at] += <int32_t>factor
        if network != NULL:
            view.kernels.add_network(recent + ((self._network_at + BLOCK - 1) & -BLOCK), &work.scratch.network, factor)

    def apply(
        self, const float[::1] noised, NoisedStep vectors, NoisedStep linear, NoisedStep layers,
        float shrinkage, const float[::1] real_vectors, const float[::1] real_layers, int64_t rows,
    ) -> None:
        """Steps every weight but the bias, and stamps every feature with `rows`. The masks are 0 for padding.

        Each linear weight then moves towards zero, as far as a gradient of `shrinkage` would at a rate of 1.
        """
        cdef Store* store = self._core.store
        cdef Network* network
        if (
            self._engine is None or noised.shape[0] != self._size or real_vectors.shape[0] != self.width
            or real_layers.shape[0] != self._size - self._network_at
        ):
            raise ValueError("the sum has not begun, or these arrays are not its own")
        cdef bint moments = store.rule.has_moments
        self._engine, network = None, store.network
        with nogil:
            if self.width:
                self._step_vectors(&noised[0], &real_vectors[0], &vectors)
            self._step_linear(&noised[0], &linear, shrinkage, rows)
            if network != NULL:
                self._core.kernels.noised_step(
                    network.weights, network.state if moments else NULL,
                    network.state + network.room if moments else NULL, &noised[self._network_at], &real_layers[0],
                    real_layers.shape[0], &layers,
                )
            store.totals.rows = rows
            note_change(store)
        self._table = None

    cdef void _step_vectors(self, const float* noised, const float* real, const NoisedStep* step) noexcept nogil:
        cdef const Store* store = self._core.store
        cdef float* means = NULL
        cdef float* squares = NULL
        cdef uint32_t slot
        cdef int64_t i
        for i in range(self._count):
            slot = self._slots[i]
            if store.rule.has_moments:
                means = <float*>state_of(store, slot)
                squares = means + chunk_of(store, slot).columns * store.k
            self._core.kernels.noised_step(
                <float*>weights_of(store, slot), means, squares, noised + i * self.width, real, self.width, step
            )

    cdef void _step_linear(
        self, const float* noised, const NoisedStep* linear, float shrinkage, int64_t rows
    ) noexcept nogil:
        cdef Store* store = self._core.store
        cdef float* weights[GATHERED]
        cdef float* moments[GATHERED]
        cdef int64_t i, size, columns, first = 0
        cdef uint32_t slot
        cdef FeatureState* feature
        while first < self._count:
            size = min(<int64_t>GATHERED, self._count - first)
            for i in range(size):
                slot = self._slots[first + i]
                columns = chunk_of(store, slot).columns
                feature = feature_state_in(store, state_of(store, slot), columns)
                feature.stamp = rows
                weights[i], moments[i] = <float*>weights_of(store, slot) + columns * store.k, &feature.factor_sum
            _step_scattered(&self._core, weights, moments, noised + self._linear_at + first, size, linear)
            for i in range(size):
                _shrink(weights[i], moments[i] if store.rule.has_moments else NULL, shrinkage, linear)
            first += size


cdef inline void _shrink(float* weight, const float* moments, float amount, const NoisedStep* step) noexcept nogil:
    if moments != NULL:
        amount /= sqrtf(max(moments[1] - step.noise_square, step.min_square))
    weight[0] = copysignf(max(fabsf(weight[0]), amount) - amount, weight[0])


cdef void _step_scattered(
    const ModelView* view, float** weights, float** moments, const float* noised, int64_t size, const NoisedStep* step
) noexcept nogil:
    """Steps weights that lie apart, by copying them side by side and back."""
    cdef float copies[4][GATHERED]
    cdef bint has_moments = view.store.rule.has_moments
    cdef int64_t i
    memset(copies, 0, sizeof(copies))
    for i in range(size):
        copies[0][i], copies[1][i], copies[2][i], copies[3][i] = weights[i][0], moments[i][0], moments[i][1], 1
    view.kernels.noised_step(
        copies[0], &copies[1][0] if has_moments else NULL, copies[2], noised, copies[3], (size + 3) // 4 * 4, step
    )
    for i in range(size):
        weights[i][0], moments[i][0], moments[i][1] = copies[0][i], copies[1][i], copies[2][i]
