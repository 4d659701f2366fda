# The plain structs that the compiled modules share. A row travels value, Entry, Term, kernel.

from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from pyfmrt.util._platform cimport prefetch_far


cdef enum:
    NO_FIELD = 0xFFFF
    BLOCK = 16  # floats in a cache line
    MOST_LAYERS = 8  # limits.MAX_LAYERS
    MOST_INPUTS = 1024  # fields of a network: limits.MAX_WEIGHTED_FIELDS
    FIELD_BLOCKS = 2 * MOST_LAYERS  # the number of the first field's block of weights

cdef extern from *:
    const float MEAN_RATE "0.1f"  # 1 - beta1 and 1 - beta2 of Adam
    const float SQUARE_RATE "0.001f"
    const float LEAST_SQUARE "1e-16f"

cdef enum:  # Step.per_weight is a table's planes of state: 0, 1 for AdaGrad's sums, or 2. Or else it is GRADIENTS
    MOMENTS = 2  # Adam's means, and then its squares
    GRADIENTS = 3  # no step is taken: the gradient is added to the state

cdef enum:  # Entry.flags
    RAW_ID = 1  # counts in the norm even if the model does not hold it
    ABSENT = 2  # no feature: records that a candidate names this field, hiding the context's value

cdef enum:  # how a row of weights is stored
    FLOAT32 = 0
    FLOAT16 = 1
    INT8 = 2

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
    Layer layers[MOST_LAYERS]
    bint pooled
    uint8_t unpaired[MOST_INPUTS]

cdef struct Block:  # of a network's weights. The output's slope by weight (i, j) is inputs[i] * slopes[j]
    int64_t at
    const float* inputs
    const float* slopes
    int32_t rows
    int32_t width
    int32_t number

cdef struct Pass:  # one row's way through a network and back
    int32_t* places  # by field; all 0 between calls
    int32_t* place_of  # each term's field, among those present
    int32_t present
    int32_t block_count
    Block* blocks  # the present fields' first
    float* sums
    float* field_slopes
    float* projection
    float* activations
    float* gates
    float* slopes
    float* scaled_slopes

cdef struct Earlier:  # a field that is present, for later fields to meet
    const float* row
    int64_t at  # where other rows keep their vector for it

cdef struct Move:  # of one feature's vectors: w -= pull * partner + decay * w
    float pull
    float decay

cdef struct Coming:  # the next row's terms in a batch, whose weights are fetched while this row is computed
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
    Earlier* earlier
    Move* moves
    Coming coming
    Pass run

cdef struct Step:  # one gradient step
    double slope  # of the loss, by the sum of the pair terms, or in a DeepFM by the raw score; kernels only
    float rate
    float l2
    float limit  # on a gradient, or on the root mean square of a feature's gradients
    float share  # 1 over the number of weights in a feature's vectors
    bint adaptive  # AdaGrad rather than SGD
    int per_weight

cdef struct NoisedStep:  # of a private optimiser
    float unit  # turns a noised sum into a mean gradient
    float rate
    float decay
    float noise_square  # what the noise has put into Adam's squares, if that is to be taken out
    float least_square

cdef struct Rows:  # FM features side by side, for ranking
    const float* vectors  # k floats each
    const float* linear

cdef struct Part:  # of a sum of such features
    int32_t row
    float value

cdef struct Kernels:  # documented where they are defined, in _kernels.pyx
    float (*pair_sum)(const Shape*, const Term*, int, Scratch*) noexcept nogil
    float (*across_fields)(const Shape*, Scratch*) noexcept nogil
    void (*descend)(const Shape*, const Term*, int, Step, Scratch*) noexcept nogil
    void (*face)(const Shape*, const Term*, int, const int32_t*, int, Scratch*) noexcept nogil
    float (*cross)(const Shape*, const Term*, const float*, const int32_t*, int, float*) noexcept nogil
    void (*randomize)(float*, int, int, int, uint64_t, float) noexcept nogil
    void (*l2_slopes)(int64_t, const Term*, int, float*, Scratch*) noexcept nogil
    void (*descend_by_factor)(int64_t, const Term*, int, Step, const float*, Scratch*) noexcept nogil
    float (*sum_terms)(int64_t, const Term*, int, float*) noexcept nogil
    void (*descend_facing)(int64_t, const Term*, int, const float*, bint, Step, Scratch*) noexcept nogil
    float (*join_parts)(int64_t, Rows, const Part*, int64_t, const float*, float*) noexcept nogil
    void (*scan)(int64_t, Rows, const int32_t*, int64_t, Rows, const int32_t*, float*) noexcept nogil
    void (*project)(const Shape*, const Network*, const Term*, int, Pass*) noexcept nogil
    float (*pair_fields)(int64_t, const Network*, const Pass*, float*) noexcept nogil
    float (*run_layers)(const Network*, float, Pass*) noexcept nogil
    void (*backpropagate)(int64_t, const Network*, float, Pass*) noexcept nogil
    void (*descend_embeddings)(int64_t, const Network*, const Term*, int, float, Step, Scratch*) noexcept nogil
    void (*descend_network)(const Network*, const Pass*, Step) noexcept nogil
    double (*squares_of)(const float*, int64_t) noexcept nogil
    double (*network_squares)(const Pass*) noexcept nogil
    void (*add_whole)(int32_t*, const float*, int64_t, float) noexcept nogil
    void (*add_network)(int32_t*, const Pass*, float) noexcept nogil
    void (*follow_noised)(float*, float*, float*, const float*, const float*, int64_t, const NoisedStep*) noexcept nogil


cdef inline Shape plain_shape(int k, int columns, int storage) noexcept nogil:
    return Shape(k=k, columns=columns, storage=storage, inputs=0, units=0)


cdef inline bint is_one(const float* value) noexcept nogil:
    """By its bits, which takes one branch where comparing floats takes two."""
    return (<const uint32_t*>value)[0] == 0x3F800000


cdef inline int64_t vector_bytes(int64_t floats, int storage) noexcept nogil:
    return (floats * 4) >> storage


cdef inline int64_t partner_stride(const Shape* shape) noexcept nogil:
    """Floats from one row of scratch memory to the next."""
    return (<int64_t>shape.columns * shape.k + BLOCK - 1) & -BLOCK


cdef inline void fetch_coming(Coming* coming, int64_t most) noexcept nogil:
    cdef int64_t t, at, count = min(most, coming.count)
    cdef const char* row
    for t in range(count):
        row, at = coming.terms[t].weights, 0
        while at + 320 <= coming.row_bytes:
            prefetch_far(row + at)
            prefetch_far(row + at + 64)
            prefetch_far(row + at + 128)
            prefetch_far(row + at + 192)
            prefetch_far(row + at + 256)
            at += 320
        while at < coming.row_bytes:
            prefetch_far(row + at)
            at += 64
    coming.terms += count
    coming.count -= count


cdef inline float* tail_of(const Shape* shape, const Term* term) noexcept nogil:
    """The term's linear weight, followed by its scale."""
    return <float*>(term.weights + vector_bytes(term.columns * shape.k, shape.storage))
