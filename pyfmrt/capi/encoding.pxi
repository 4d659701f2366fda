# A caller's values to entries. rows/_codec.pyx walks a dict, and this an array, with the same steps for each value.

cdef enum RowRole:
    WHOLE_ROW
    CONTEXT
    CANDIDATE  # a field without a value leaves an ABSENT entry, which hides the context's

cdef struct Encoder:
    Model* model
    const Version* version
    ThreadSpace* space
    Fault* fault
    int64_t size  # of the row in space.entries
    bint is_numbered


cdef int reserve_entries(ThreadSpace* space, int64_t count, Fault* fault) noexcept nogil:
    if count <= space.capacity:
        return 0
    cdef int64_t capacity = max(count, 2 * space.capacity)
    cdef void* entries = realloc(space.entries, capacity * sizeof(Entry))
    if entries == NULL:
        return out_of_memory(fault, capacity * sizeof(Entry))
    space.entries, space.capacity = <Entry*>entries, capacity
    return 0


cdef inline const Schema* schema_of(const Version* version) noexcept nogil:
    return &version.scorers[0].schema


cdef inline int32_t _number_for(const Version* version, int32_t handle) noexcept nogil:
    return version.field_of[handle] if <uint32_t>handle < version.handles else UNKNOWN


cdef int _refuse(const Encoder* encoder, int number, const char* reason) noexcept nogil:
    if encoder.is_numbered:
        return fail(encoder.fault, PYFMRT_BAD_VALUE, "field number %d: %s", number, reason)
    cdef const char* name = schema_of(encoder.version).names[number].text
    if name == NULL:
        name = ""
    return fail(encoder.fault, PYFMRT_BAD_VALUE, "field \"%.60s\": %s", name, reason)


cdef int _refuse_value(
    const Encoder* encoder, int number, TokenStatus status, const char* text, int64_t size, double given
) noexcept nogil:
    cdef char reason[160]
    cdef const char* cause = "is not a number"
    if status == OUT_OF_MEMORY:
        return out_of_memory(encoder.fault, size)
    if status == INFINITE:
        cause = "is infinite"
    elif status == TOO_LARGE:
        cause = "is beyond 1e+15 in size"
    elif status == LOST_DIGITS:
        cause = "is above 2^53 and has lost digits: give it as text"
    elif status == NOT_AN_ID:
        cause = "is not an id, which is a whole number from 0 to 2^64 - 1"
    elif status == NOT_A_TIME:
        cause = "is not a time, such as 2024-03-01 09:30:00 or the seconds since 1970"
    if text == NULL:
        snprintf(reason, sizeof(reason), "%g %s", given, cause)
    else:
        snprintf(reason, sizeof(reason), "\"%.*s\" %s", <int>min(size, 60), text, cause)
    return _refuse(encoder, number, reason)


cdef int _too_many_tokens(Fault* fault) noexcept nogil:
    return fail(fault, PYFMRT_BAD_VALUE, "the row has more than 1,000,000 tokens")


cdef int _add_items(Encoder* encoder, const Field* field, const pyfmrt_value* value, int64_t spare) noexcept nogil:
    cdef Split split = split_of(field, value.text, value.size)
    cdef int64_t first = encoder.size
    cdef int added = 0
    while added >= 0:
        encoder.size += added
        if encoder.size > MAX_TOKENS:
            return _too_many_tokens(encoder.fault)
        if reserve_entries(encoder.space, encoder.size + 1 + spare, encoder.fault):
            return encoder.fault.code
        added = next_entry(&split, field, c'.', &encoder.space.entries[encoder.size])
    if split.size >= 0:
        return _refuse_value(encoder, field.number, split.status, split.text, split.size, 0)
    encoder.size = encoder.size if split.any_given else first
    return 0


cdef int _weigh(Encoder* encoder, const Field* field, int64_t first, float weight) noexcept nogil:
    """Multiplies the entries from `first` on."""
    cdef TokenStatus status = check_value(weight)
    cdef double product = weight
    cdef int64_t i
    if status == TOKEN and schema_of(encoder.version).listings[field.number].role != PLAIN:
        return _refuse(encoder, field.number, "its values take no weights")
    for i in range(first, encoder.size if status == TOKEN else first):
        product = <double>encoder.space.entries[i].value * weight
        status = check_value(product)
        encoder.space.entries[i].value = <float>product if status == TOKEN else 0
    if status == MISSING:
        encoder.size = first
    elif status != TOKEN:
        return _refuse_value(encoder, field.number, status, NULL, 0, product)
    return 0


cdef int _add_value(
    Encoder* encoder, const Field* field, const pyfmrt_value* value, bint marks_absent, int64_t spare
) noexcept nogil:
    """Leaves room for `spare` entries."""
    cdef int64_t first = encoder.size
    cdef Entry* entry = &encoder.space.entries[first]
    cdef TokenStatus status
    if value.text != NULL and value.size >> 31:
        return fail(encoder.fault, PYFMRT_BAD_ARGUMENT, "a value's size is %zu bytes", value.size)
    if value.text != NULL and field.splitter:
        _add_items(encoder, field, value, spare)
    else:
        if value.text == NULL:
            status = from_float(field, value.number, entry)
        else:
            status = from_text(field, value.text, value.size, entry)
        if status != TOKEN and status != MISSING:
            return _refuse_value(encoder, field.number, status, value.text, value.size, value.number)
        encoder.size += status == TOKEN
    if value.weight != 1 and not encoder.fault.code:
        _weigh(encoder, field, first, value.weight)
    if encoder.size == first and (marks_absent or field.kind == VECTOR):
        emit(field, 0, 0, ABSENT, &encoder.space.entries[first])
        encoder.size += 1
    return encoder.fault.code


cdef int _group_by_field(Encoder* encoder) noexcept nogil:
    """A radix sort, which keeps the order within a field: there it gives the items their places."""
    cdef int64_t starts[257]
    cdef int64_t i, half, size = encoder.size
    cdef bint is_grouped = True
    for i in range(1, size):
        is_grouped &= encoder.space.entries[i - 1].field <= encoder.space.entries[i].field
    if is_grouped or reserve_entries(encoder.space, 2 * size, encoder.fault):
        return encoder.fault.code
    cdef Entry* source = encoder.space.entries
    cdef Entry* target = source + size
    for half in range(2):
        memset(starts, 0, sizeof(starts))
        for i in range(size):
            starts[(source[i].field >> 8 * half & 255) + 1] += 1
        for i in range(256):
            starts[i + 1] += starts[i]
        for i in range(size):
            target[starts[source[i].field >> 8 * half & 255]] = source[i]
            starts[source[i].field >> 8 * half & 255] += 1
        source, target = target, source
    return 0


cdef void _settle_absent(Encoder* encoder, bint marks_absent) noexcept nogil:
    """A field is absent only if all its values are missing. Among the numbers of a vector, one keeps its place."""
    cdef Entry* entries = encoder.space.entries
    cdef const Field* field
    cdef int64_t i, start, stop = 0, kept = 0
    cdef bint any_given, keeps
    while stop < encoder.size:
        start, field, any_given = stop, &schema_of(encoder.version).fields[entries[stop].field], False
        while stop < encoder.size and entries[stop].field == field.number:
            any_given |= entries[stop].flags != ABSENT
            stop += 1
        for i in range(start, stop):
            keeps = entries[i].flags != ABSENT
            if not keeps:
                keeps = as_item(field, MISSING, &entries[i]) == TOKEN if any_given else marks_absent and i == start
            entries[kept] = entries[i]
            kept += keeps
    encoder.size = kept


cdef int _rewrite_lists(Encoder* encoder, bint marks_absent) noexcept nogil:
    cdef const Schema* schema = schema_of(encoder.version)
    cdef char reason[64]
    cdef ListedRow row
    row.fields, row.listings, row.field_count = schema.fields, schema.listings, schema.count
    row.marks_absent, row.entries, row.size = marks_absent, encoder.space.entries, encoder.size
    if reserve_entries(encoder.space, row.size + added_entries(&row), encoder.fault):
        return encoder.fault.code
    row.entries = encoder.space.entries
    cdef ListStatus status = rewrite_items(&row)
    encoder.size = row.size
    if status == WRONG_COUNT:
        snprintf(
            reason, sizeof(reason), "it takes %d numbers, not %d", row.listings[row.refused_field].size,
            <int>row.refused_count,
        )
        return _refuse(encoder, row.refused_field, reason)
    if status == LENGTH_APART:
        return _refuse(encoder, row.refused_field, "the list and its one length must be given together")
    if status == CONTINUATION_GIVEN:
        return _refuse(encoder, row.refused_field, "it continues the vector before it, and takes no value")
    return 0


cdef bint _names_field(const Version* version, const pyfmrt_value* values, int64_t count, int number) noexcept nogil:
    cdef int64_t i
    for i in range(count):
        if _number_for(version, values[i].field) == number:
            return True
    return False


cdef int refuse_mixed(Fault* fault) noexcept nogil:
    return fail(fault, PYFMRT_BAD_ARGUMENT, "give every field from pyfmrt_field, or every one by PYFMRT_NUMBERED")


cdef int _encode_numbered(Encoder* encoder, const pyfmrt_value* values, int64_t count) noexcept nogil:
    cdef const Schema* schema = schema_of(encoder.version)
    cdef const pyfmrt_value* value
    cdef TokenStatus status, weighed
    cdef Entry id
    cdef Field ids
    cdef int64_t i
    cdef int position
    if schema.count and not schema.id_count and encoder.version.scorers[0].policy != ADD:
        return fail(encoder.fault, PYFMRT_BAD_VALUE, "numbered rows address id fields, and this model has none")
    memset(&ids, 0, sizeof(Field))
    ids.kind, encoder.size = ID, 0
    for i in range(count):
        value = &values[i]
        if value.field > PYFMRT_NUMBERED(0):
            return refuse_mixed(encoder.fault)
        if value.text != NULL and value.size >> 31:
            return fail(encoder.fault, PYFMRT_BAD_ARGUMENT, "a value's size is %zu bytes", value.size)
        position, weighed = PYFMRT_NUMBERED(0) - value.field, check_value(value.weight)
        status = from_text(&ids, value.text, value.size, &id) if value.text else from_float(&ids, value.number, &id)
        if status != TOKEN:
            status = NOT_AN_ID if status == MISSING else status
            return _refuse_value(encoder, position, status, value.text, value.size, value.number)
        if weighed != TOKEN and weighed != MISSING:
            return _refuse_value(encoder, position, weighed, NULL, 0, value.weight)
        encoder.size += weighed == TOKEN and numbered_entry(
            schema.id_fields, schema.id_count, position, id.key, value.weight, schema.compresses,
            &encoder.space.entries[encoder.size],
        )
    return 0


cdef int _check_unknown(Encoder* encoder, const pyfmrt_value* values, int64_t count, bint is_whole) noexcept nogil:
    """Applies `on_unknown_field`, and like engine/requests.py refuses names that show a mistake."""
    cdef const Version* version = encoder.version
    cdef const Schema* schema = schema_of(version)
    cdef UnknownPolicy policy = version.scorers[0].policy
    cdef const Name* name = NULL
    cdef bint any_known = False
    cdef int64_t i
    cdef int32_t number, checked = -1
    for i in range(count):
        any_known |= _number_for(version, values[i].field) != UNKNOWN
    for i in range(count):
        if _number_for(version, values[i].field) != UNKNOWN or values[i].field == checked >= 0:
            continue
        if values[i].field <= PYFMRT_NUMBERED(0):
            return refuse_mixed(encoder.fault)
        if <uint32_t>values[i].field >= load_u32(&encoder.model.name_count):
            return fail(encoder.fault, PYFMRT_BAD_ARGUMENT, "pyfmrt_field has given no field %d", values[i].field)
        name, checked = &encoder.model.names[values[i].field], values[i].field
        if policy == ERROR:
            return fail(encoder.fault, PYFMRT_BAD_VALUE, "the model has no field \"%.60s\"", name.text)
        for number in range(schema.count if policy == WARN or policy == ADD and not any_known else 0):
            if (
                schema.names[number].loose == name.loose and schema.names[number].text != NULL
                and not _names_field(version, values, count, number)
            ):
                return fail(
                    encoder.fault, PYFMRT_BAD_VALUE, "the model has no field \"%.60s\": it is spelled \"%.60s\"",
                    name.text, schema.names[number].text,
                )
    if policy == WARN and is_whole and schema.count and not any_known and name != NULL:
        fail(encoder.fault, PYFMRT_BAD_VALUE, "the model has no field \"%.60s\", nor any of the others", name.text)
    return encoder.fault.code


cdef int encode(Encoder* encoder, const pyfmrt_value* values, size_t count, RowRole role) noexcept nogil:
    """Leaves the row's entries in the encoder's space."""
    cdef const Version* version = encoder.version
    cdef const Schema* schema = schema_of(version)
    cdef const pyfmrt_value* value
    cdef const Field* field
    cdef TokenStatus status
    cdef bint any_unknown = False, marks_absent = role == CANDIDATE, tidy = marks_absent or schema.has_lists
    cdef int64_t i, size = 0
    cdef int32_t number
    if count > MAX_TOKENS:
        return _too_many_tokens(encoder.fault)
    if reserve_entries(encoder.space, count + 1, encoder.fault):
        return encoder.fault.code
    encoder.is_numbered = count and values[0].field <= PYFMRT_NUMBERED(0)
    if encoder.is_numbered:
        return _encode_numbered(encoder, values, count)
    cdef Entry* entries = encoder.space.entries
    for i in range(<int64_t>count):
        value = &values[i]
        number = _number_for(version, value.field)
        if not likely(number >= 0):
            any_unknown |= number == UNKNOWN
            continue
        field = &schema.fields[number]
        if likely(value.text != NULL and is_one(&value.weight) and not (field.splitter | value.size >> 31)):
            status = from_text(field, value.text, value.size, entries + size)
            if likely((status == TOKEN) | (status == MISSING) & (not tidy)):
                size += status == TOKEN
                continue
        encoder.size = size
        if _add_value(encoder, field, value, marks_absent, count - i):
            return encoder.fault.code
        entries, size = encoder.space.entries, encoder.size
    encoder.size = size
    if any_unknown and _check_unknown(encoder, values, count, role == WHOLE_ROW):
        return encoder.fault.code
    if tidy:
        if _group_by_field(encoder):
            return encoder.fault.code
        _settle_absent(encoder, marks_absent)
        if schema.has_lists and _rewrite_lists(encoder, marks_absent):
            return encoder.fault.code
    for i in range(encoder.size if schema.compresses else 0):
        encoder.space.entries[i].value = compressed(encoder.space.entries[i].value)
    sort_entries(encoder.space.entries, encoder.size)
    return _too_many_tokens(encoder.fault) if encoder.size > MAX_TOKENS else 0
