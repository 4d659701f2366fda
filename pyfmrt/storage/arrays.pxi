# The shapes of a model's and a delta's arrays, and the checks of what they hold.

cdef enum:
    UNSEEN = NO_FIELD - 1  # no model has so many fields
    CHECKED_BYTES = 1 << 17  # at a time, so that each pass over them finds them in the cache

cdef struct RowFormat:  # what a header says of its rows
    int k
    int padded_k
    int columns
    int storage
    int fields
    const uint8_t* live  # for each field, whether it has not been removed

cdef struct Part:  # the same stretch of numbers in each of some rows
    const char* first
    int64_t rows
    int64_t stride
    int64_t numbers
    int storage

cdef struct Changes:  # one model's part of a delta
    int64_t changed
    int64_t erased
    uint64_t* keys  # the changed and then the erased. All is one allocation, which starts here
    char* weights
    uint16_t* fields
    int columns


cpdef int64_t index_buckets(int64_t features) noexcept nogil:
    return features * 3 // 2 + 1


cdef inline int64_t stride_of(const RowFormat* format) noexcept nogil:
    return weight_stride(format.columns * format.padded_k, format.storage)


cdef inline Bucket* search_flat(const Bucket* buckets, int64_t capacity, uint64_t key, uint32_t* row) noexcept nogil:
    return search(Probe(buckets=<Bucket*>buckets, at=start_of(mix64(key), 0, capacity)), capacity, key, row)


cdef double _number_in(const Part* part, int64_t row, int64_t i) noexcept nogil:
    if part.storage == FLOAT32:
        return (<const float*>(part.first + row * part.stride))[i]
    cdef int bits = (<const uint16_t*>(part.first + row * part.stride))[i], exponent = bits >> 10 & 31
    cdef double size = ldexp((bits & 1023) + (1024 if exponent else 0), max(exponent, 1) - 25)
    if exponent == 31:
        size = NAN if bits & 1023 else INFINITY
    return -size if bits >> 15 else size


cdef int check_numbers(Part part, float least, const char* name, Fault* fault) noexcept nogil:
    """That they are finite and, if they are float32, not below `least`."""
    cdef const char* at
    cdef int64_t row, i
    cdef int flaws = 0
    cdef double number, low = INFINITY, high = -INFINITY
    for row in range(part.rows):
        at = part.first + row * part.stride
        for i in range(part.numbers if part.storage == FLOAT32 else 0):
            flaws |= <int>((<const float*>at)[i] >= least) & <int>((<const float*>at)[i] <= FLT_MAX) ^ 1
        for i in range(part.numbers if part.storage == FLOAT16 else 0):
            flaws |= (<const uint16_t*>at)[i] & 0x7C00 == 0x7C00
    if not flaws:
        return fault.code
    for i in range(part.rows * part.numbers):
        number = _number_in(&part, i // part.numbers, i % part.numbers)
        low, high = number if number < low or isnan(number) else low, number if number > high or isnan(number) else high
    return fail(fault, FAULT_BAD_FILE, "it holds %s from %g to %g, which no model can have", name, low, high)


cdef int check_padding(Part vectors, const RowFormat* format, Fault* fault) noexcept nogil:
    """Learning would spread a number there to the padding of other features, and of a network."""
    cdef int64_t row, column, i, size = vector_bytes(1, vectors.storage)
    cdef uint32_t flaws = 0
    cdef const char* at
    for row in range(vectors.rows if format.k < format.padded_k else 0):
        for column in range(format.columns):
            at = vectors.first + row * vectors.stride + column * format.padded_k * size
            for i in range(format.k, format.padded_k):
                flaws |= (<const uint32_t*>at)[i] if size == 4 else (<const uint16_t*>at)[i] if size == 2 else at[i]
    if vectors.storage == FLOAT32 or vectors.storage == FLOAT16:
        flaws &= ~(<uint32_t>1 << (8 * size - 1))  # minus zero is zero
    return refuse_file(fault, "its vectors' padding is not zero") if flaws else fault.code


cdef int check_weights(const char* rows, int64_t count, const RowFormat* format, Fault* fault) noexcept nogil:
    cdef int64_t stride = stride_of(format), floats = format.columns * format.padded_k
    cdef Part vectors = Part(first=rows, rows=0, stride=stride, numbers=floats, storage=format.storage)
    cdef Part tail = Part(first=NULL, rows=0, stride=stride, numbers=1, storage=FLOAT32)
    while count > 0 and not fault.code:
        vectors.rows = tail.rows = min(count, CHECKED_BYTES // stride + 1)
        check_numbers(vectors, -FLT_MAX, "vectors", fault)
        tail.first = vectors.first + vector_bytes(floats, format.storage)
        check_numbers(tail, -FLT_MAX, "linear", fault)
        if format.storage != FLOAT32:
            tail.first += sizeof(float)
            check_numbers(tail, -FLT_MAX, "scale", fault)
        check_padding(vectors, format, fault)
        vectors.first, count = vectors.first + vectors.rows * stride, count - vectors.rows
    return fault.code


cdef inline bint _is_field(const RowFormat* format, uint32_t field) noexcept nogil:
    return field == NO_FIELD or field < <uint32_t>format.fields and format.live[field]


cdef bint _rise(const uint64_t* keys, int64_t count) noexcept nogil:
    cdef int64_t i = 1
    while i < count and keys[i - 1] < keys[i]:
        i += 1
    return i >= count


cdef int check_index(
    const Bucket* buckets, int64_t count, const RowFormat* format, uint64_t* keys, uint16_t* fields, Fault* fault
) noexcept nogil:
    """Writes the key and the field of each of the `count` rows."""
    cdef int64_t i, used = 0, capacity = index_buckets(count)
    cdef bint by_key = format.storage != INT8
    cdef uint32_t row
    for i in range(count):
        fields[i] = UNSEEN
    for i in range(capacity):
        row = buckets[min(i + 24, capacity - 1)].mark - 1
        prefetch(keys + (row if row < count else 0))
        prefetch(fields + (row if row < count else 0))
        if buckets[i].mark == 0:
            continue
        if buckets[i].mark > count:
            return refuse_file(fault, "its index points outside its weights")
        if not _is_field(format, buckets[i].field):
            return refuse_file(fault, "its index names a field that it does not have")
        if fields[buckets[i].mark - 1] != UNSEEN:
            used = -1
            break
        if search_flat(buckets, capacity, buckets[i].key, &row) != &buckets[i]:
            return refuse_file(fault, "its index has keys where a search would not find them")
        keys[row], fields[row], used = buckets[i].key, buckets[i].field, used + 1
    if by_key and not (used == count and _rise(keys, count)):
        return refuse_file(fault, "its index does not give each row one key, in rising order")
    return 0 if used == count else refuse_file(fault, "its index does not give each row one key")


cdef int _read_array(
    const Frame* frame, const char* prefix, const char* name, int64_t rows, int64_t row_bytes, void* out, Fault* fault
) noexcept nogil:
    cdef Array array = find_array(frame, prefix, name, rows, row_bytes, False, fault)
    return read_rows(frame, &array, 0, rows, <char*>out, fault)


cdef int read_lineage(const Frame* frame, uint64_t* lineage, Fault* fault) noexcept nogil:
    """A delta's version, and its predecessor's checksum."""
    return _read_array(frame, "", "lineage", 2, 8, lineage, fault)


cdef int _check_keys(const Changes* changes, Fault* fault) noexcept nogil:
    cdef const uint64_t* erased = changes.keys + changes.changed
    cdef int64_t i, at = 0
    if not (_rise(changes.keys, changes.changed) and _rise(erased, changes.erased)):
        return refuse_file(fault, "its keys are not in rising order")
    for i in range(changes.erased):
        while at < changes.changed and changes.keys[at] < erased[i]:
            at += 1
        if at < changes.changed and changes.keys[at] == erased[i]:
            return refuse_file(fault, "it both changes and erases a key")
    return fault.code


cdef int read_changes(
    const Frame* frame, const char* prefix, const RowFormat* format, Changes* changes, Fault* fault
) noexcept nogil:
    """`changes` comes with its two counts. The caller frees its `keys`, even if this fails."""
    cdef int64_t i, count = changes.changed, stride = stride_of(format)
    find_array(frame, prefix, "weights", count, stride, False, fault)  # so that no forged count claims memory
    find_array(frame, prefix, "erased", changes.erased, 8, False, fault)
    changes.keys = NULL if fault.code else <uint64_t*>zeroed(count * (stride + 10) + changes.erased * 8, 1, fault)
    if fault.code:
        return fault.code
    changes.weights, changes.columns = <char*>(changes.keys + count + changes.erased), format.columns
    changes.fields = <uint16_t*>(changes.weights + count * stride)
    _read_array(frame, prefix, "keys", count, 8, changes.keys, fault)
    _read_array(frame, prefix, "fields", count, 2, changes.fields, fault)
    _read_array(frame, prefix, "weights", count, stride, changes.weights, fault)
    _read_array(frame, prefix, "erased", changes.erased, 8, changes.keys + count, fault)
    check_weights(changes.weights, count, format, fault)
    _check_keys(changes, fault)
    for i in range(count):
        if not _is_field(format, changes.fields[i]):
            return refuse_file(fault, "it names a field that it does not have")
    return fault.code
