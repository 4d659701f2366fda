# The plain structs that the compiled modules share. A row travels value, Entry, Term, kernel.

from libc.stdint cimport int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from pyfmrt.util._platform cimport prefetch_far


cdef enum:
    NO_FIELD = 0xFFFF
    BLOCK = 16  # floats in a cache line
    MAX_LAYERS = 8  # limits.MAX_LAYERS
    MAX_INPUTS = 1024  # fields of a network: limits.MAX_WEIGHTED_FIELDS
    FIELD_BLOCKS = 2 * MAX_LAYERS  # the number of the first field's block of weights

cdef enum:
    ACCUMULATE = -1  # in place of an update rule: no step is taken, and the gradient is added to the state

cdef enum:  # Entry.flags
    RAW_ID = 1  # counts in the norm even if the model does not hold it
    ABSENT = 2  # no feature: records that a candidate names this field, hiding the context's value

cdef enum:  # how a row of weights is stored: the numbers of STORAGE_TYPES in table/layout.py
    FLOAT32 = 0
    FLOAT16 = 1
    INT8 = 2
    INT16 = 3

cdef struct Entry:  # one token of a row
    uint64_t key
    float value
    uint16_t field
    uint16_t flags

cdef struct Term:  # an entry, joined to its feature's weights
    char* weights  # `columns` vectors of k, the linear weight, and a scale unless FLOAT32
    char* state  # set only for learning; starts with AdaGrad's sum, or its sums laid out like the vectors
    float value
    uint16_t column  # the column that other features keep for this one's field; its field in a DeepFM; else 0
    uint16_t columns  # a row made before a field was added is narrower than the model

cdef struct Scale:  # of a feature's values, or of a regression's labels: see engine/_scales.pxd
    float mean_square
    float reference  # the size of value that the weights suit; 0 if they came from elsewhere, and it is not known
    float count  # of the values in the mean, up to a window

cdef struct FeatureState:  # ends each state row, after what the optimiser keeps for each weight of the vectors
    float factor_sum  # under a rule with moments, these two are the linear weight's
    float linear_sum
    uint64_t uses
    uint64_t stamp  # how many rows the model had learned when this feature last changed
    Scale scale
    float drift  # the sum of the linear weight's recent gradients

cdef struct Rule:  # UpdateRule in optimizers.py
    int number
    int state_per_weight
    bint has_moments

cdef struct Shape:
    int32_t k  # padded with zeros to a multiple of 4
    int32_t columns  # an FM is an FFM with one column
    int32_t storage
    int32_t inputs  # the fields of a network
    int32_t units  # of all its layers, with padding; 0 if there is no network

cdef struct Layer:
    int64_t at  # of its biases, which its matrix follows unless it is the first
    int32_t unit  # the units of the layers before it
    int32_t units
    int32_t width  # with padding
    float leak

cdef struct Network:  # network.py gives the layout
    float* weights
    float* state  # an AdaGrad sum for each block, or two planes of `room` moments
    int64_t room
    int64_t started  # the fields that have weights
    int64_t output_at
    int64_t fields_at
    uint64_t seed
    int32_t k
    int32_t padded_k
    int32_t depth
    int32_t units
    Layer layers[MAX_LAYERS]
    bint pooled
    uint8_t unpaired[MAX_INPUTS]

cdef struct WeightBlock:  # of a network's weights. The output's gradient by weight (i, j) is inputs[i] * grads[j]
    int64_t at
    const float* inputs
    const float* grads
    int32_t rows
    int32_t width
    int32_t number

cdef struct NetworkBuffers:  # one row's way through a network and back
    int32_t* places  # by field; all 0 between calls
    int32_t* place_of  # each term's field, among those present
    int32_t present
    int32_t block_count
    WeightBlock* blocks  # the present fields' first
    float* sums
    float* field_grads
    float* projection
    float* activations
    float* gates
    float* grads
    float* scaled_grads

cdef struct PresentField:  # a field that is present, for later fields to meet
    const float* row
    int64_t at  # where other rows keep their vector for it

cdef struct Update:  # of one feature's vectors: w -= scale * partner + decay * w
    float scale
    float decay

cdef struct PrefetchQueue:  # the next row's terms in a batch, whose weights are fetched while this row is computed
    const Term* terms
    int64_t count
    int64_t row_bytes

cdef struct Scratch:  # working memory; `_lay_out` in _forward.pyx gives the sizes
    const float* zeros
    float* totals
    float* partners
    float* peers
    const float** rows
    int32_t* present
    PresentField* earlier
    Update* updates
    PrefetchQueue upcoming
    NetworkBuffers network

cdef struct Step:  # one gradient step
    double grad  # of the loss, by the sum of the pair terms, or in a DeepFM by the raw score; kernels only
    double deviation  # stands for `grad` in an optimiser's squares
    const Term* terms
    const float* units  # for each of `terms`, 1 over the scale of its values; NULL if all are 1
    bint ones  # every value and every unit is known to be 1
    float output_scale  # that of the labels, which multiplies the steps of weights that are added to the score
    float max_sum  # of AdaGrad
    float l2_floor  # L2 leaves smaller weights alone
    uint32_t dither  # 29 random bits, for stochastic rounding
    uint64_t draw  # seeds that of int16 vectors
    int32_t storage
    float rate
    float l2
    float limit  # on a gradient, or on the root mean square of a feature's gradients
    float share  # 1 over the number of weights in a feature's vectors
    Rule rule

cdef struct Offers:  # what an auction's context offers to the candidates' features
    const float* partners  # a row for each field that candidates use
    const int32_t* row_of  # by field; NULL for an FM, which has one row
    int32_t first  # the context has no column outside first to end
    int32_t end

cdef struct FeatureSums:  # what one feature adds to any candidate that has it, for a value of 1
    float linear
    float cross
    float square

cdef struct NoisedStep:  # of a private optimiser
    float unit  # turns a noised sum into a mean gradient
    float rate
    float decay
    float noise_square  # what the noise has put into Adam's squares, if that is to be taken out
    float min_square

cdef struct FeatureRows:  # FM features side by side, for ranking
    const float* vectors  # k floats each
    const float* linear

cdef struct Part:  # of a sum of such features
    int32_t row
    float value

cdef struct Kernels:  # documented where they are defined, in _kernels.pyx
    float (*pair_sum)(const Shape*, const Term*, int, Scratch*, double*) noexcept nogil
    void (*step_vectors)(const Shape*, const Term*, int, Step, Scratch*) noexcept nogil
    void (*step_int16)(const Shape*, const Term*, int, Step, Scratch*) noexcept nogil
    void (*step_linear)(int64_t, const Term*, int, Step, int64_t) noexcept nogil
    double (*bias_change)(float*, float*, Step) noexcept nogil
    float (*rate_scale)(Rule, int64_t, double) noexcept nogil
    void (*context_partners)(const Shape*, const Term*, int, const int32_t*, int, Scratch*) noexcept nogil
    void (*cross_terms)(const Shape*, const Term*, int64_t, const Offers*, FeatureSums*) noexcept nogil
    void (*randomize)(float*, int, int, int, uint64_t, float) noexcept nogil
    float (*randomize_int16)(int16_t*, int, int, int, uint64_t, float) noexcept nogil
    void (*l2_grads)(int64_t, const Term*, int, float*, Scratch*) noexcept nogil
    void (*step_by_factor)(int64_t, const Term*, int, Step, const float*, Scratch*) noexcept nogil
    float (*sum_terms)(int64_t, const Term*, int, float*) noexcept nogil
    void (*step_against)(int64_t, const Term*, int, const float*, bint, Step, Scratch*) noexcept nogil
    float (*join_parts)(int64_t, FeatureRows, const Part*, int64_t, const float*, float*) noexcept nogil
    void (*scan)(int64_t, FeatureRows, const int32_t*, int64_t, FeatureRows, const int32_t*, float*) noexcept nogil
    void (*project)(const Shape*, const Network*, const Term*, int, NetworkBuffers*) noexcept nogil
    float (*pair_fields)(int64_t, const Network*, const NetworkBuffers*, float*) noexcept nogil
    float (*run_layers)(const Network*, float, NetworkBuffers*) noexcept nogil
    void (*backpropagate)(int64_t, const Network*, float, NetworkBuffers*) noexcept nogil
    void (*step_embeddings)(int64_t, const Network*, const Term*, int, float, Step, Scratch*) noexcept nogil
    void (*step_network)(const Network*, const NetworkBuffers*, Step) noexcept nogil
    double (*squares_of)(const float*, int64_t) noexcept nogil
    double (*network_squares)(const NetworkBuffers*) noexcept nogil
    void (*add_fixed_point)(int32_t*, const float*, int64_t, float) noexcept nogil
    void (*add_network)(int32_t*, const NetworkBuffers*, float) noexcept nogil
    void (*noised_step)(float*, float*, float*, const float*, const float*, int64_t, const NoisedStep*) noexcept nogil


cdef inline Shape plain_shape(int k, int columns, int storage) noexcept nogil:
    return Shape(k=k, columns=columns, storage=storage, inputs=0, units=0)


cdef inline Step plain_step(Rule rule, float rate, float l2, float limit) noexcept nogil:
    """With no scales and no bounds. The caller sets `grad` and `deviation`."""
    cdef Step step
    step.rule, step.rate, step.l2, step.limit = rule, rate, l2, limit
    step.terms, step.units, step.output_scale, step.max_sum, step.l2_floor, step.dither = NULL, NULL, 1, 1e30, 0, 0
    step.grad = step.deviation = step.share = 1
    step.draw, step.storage, step.ones = 0, FLOAT32, False
    return step


cdef inline bint is_one(const float* value) noexcept nogil:
    """By its bits, which takes one branch where comparing floats takes two."""
    return (<const uint32_t*>value)[0] == 0x3F800000


cdef inline int64_t vector_bytes(int64_t floats, int storage) noexcept nogil:
    return floats * (4 if storage == FLOAT32 else 1 if storage == INT8 else 2)


cdef inline int64_t tail_bytes(int storage) noexcept nogil:
    """Of what follows a row's vectors: the linear weight, and a scale unless the vectors are float32."""
    return 4 if storage == FLOAT32 else 8


cdef inline int64_t partner_stride(const Shape* shape) noexcept nogil:
    """Floats from one row of scratch memory to the next."""
    return (<int64_t>shape.columns * shape.k + BLOCK - 1) & -BLOCK


cdef inline void prefetch_next(PrefetchQueue* upcoming, int64_t most) noexcept nogil:
    cdef int64_t t, at, count = min(most, upcoming.count)
    cdef const char* row
    for t in range(count):
        row, at = upcoming.terms[t].weights, 0
        while at + 320 <= upcoming.row_bytes:
            prefetch_far(row + at)
            prefetch_far(row + at + 64)
            prefetch_far(row + at + 128)
            prefetch_far(row + at + 192)
            prefetch_far(row + at + 256)
            at += 320
        while at < upcoming.row_bytes:
            prefetch_far(row + at)
            at += 64
    upcoming.terms += count
    upcoming.count -= count


cdef inline float* tail_of(const Shape* shape, const Term* term) noexcept nogil:
    """The term's linear weight, followed by its scale."""
    return <float*>(term.weights + vector_bytes(term.columns * shape.k, shape.storage))


cdef inline double with_linear_terms(const Shape* shape, const Term* terms, int count, double total) noexcept nogil:
    cdef int64_t i, column_bytes = vector_bytes(shape.k, shape.storage)
    for i in range(count):
        total += <double>terms[i].value * (<const float*>(terms[i].weights + terms[i].columns * column_bytes))[0]
    return total
