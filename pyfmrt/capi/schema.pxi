# A header's fields, compiled for the tokeniser. rows/kinds.py defines the stored kinds.

cdef enum UnknownPolicy:  # on_unknown_field
    WARN
    IGNORE
    ADD
    ERROR

cdef struct Name:
    char* text
    uint64_t key  # its hash, which is also the field's seed
    uint64_t loose  # the hash without case, spaces, underscores and hyphens

cdef struct Schema:
    int count
    Field* fields
    Listing* listings
    Name* names  # a removed field has no text
    uint8_t* live  # whether each has not been removed
    uint16_t* id_fields  # what a numbered row's positions stand for
    int id_count
    uint64_t* signatures  # of the first 0, 1, 2... fields: equal where rows are encoded alike
    bint has_lists
    bint compresses
    Name* unscored  # a switch's arriving fields in the overlap, and its retired ones after it
    int unscored_count


cdef inline char _lower(char c) noexcept nogil:
    return c + 32 if c'A' <= c <= c'Z' else c


cdef Name new_name(const char* text, int64_t size, Fault* fault) noexcept nogil:
    cdef Name name = Name(text=<char*>zeroed(size, 1, fault), key=xxh64(text, size, 0), loose=0)
    cdef int64_t i
    for i in range(0 if name.text == NULL else size):
        name.text[i] = text[i]
        if not (_is_space(text[i]) or text[i] == c'_' or text[i] == c'-'):
            name.loose = mix64(name.loose + <uint8_t>_lower(text[i]))
    return name


cdef bint _drop(Value* text, const char* start) noexcept nogil:
    """Drops these first characters, if the text has them."""
    if not starts_with(text[0], start):
        return False
    text.data, text.count = text.data + strlen(start), text.count - strlen(start)
    return True


cdef int _drop_count(Value* text) noexcept nogil:
    cdef int number = 0
    while text.count and is_digit(text.data[0]) and number < 100_000:
        number = number * 10 + (text.data[0] - c'0')
        text.data, text.count = text.data + 1, text.count - 1
    return number


cdef void _read_edges(Field* field, Value stored, Fault* fault) noexcept nogil:
    cdef Value edges = typed_in(stored, "edges", ARRAY, fault), edge = first_in(edges)
    cdef int i
    field.kind, field.edges = EDGED, <double*>zeroed(edges.count, sizeof(double), fault)
    if not 0 < edges.count <= <uint64_t>INT32_MAX // 2:
        wrong(fault, "edges")
    field.edge_count = 0 if fault.code else edges.count
    for i in range(field.edge_count):
        field.edges[i], edge = as_number(edge, -INFINITY, INFINITY, "edges", fault), following(edge)
        if not isfinite(field.edges[i]) or i and field.edges[i] <= field.edges[i - 1]:
            wrong(fault, "edges")


cdef int _length_field(Value name, Value fields) noexcept nogil:
    cdef Value other, stored = first_in(fields)
    cdef int number
    for number in range(<int>fields.count):
        other = member(stored, "name")
        if other.type == TEXT and other.count == name.count and memcmp(other.data, name.data, name.count) == 0:
            return number if is_text(member(stored, "kind"), "length") else -1
        stored = following(stored)
    return -1


cdef bint _read_kind(Field* field, Listing* listing, Value stored, Value fields, Fault* fault) noexcept nogil:
    """False for a kind that is not known."""
    cdef Value kind = member(stored, "kind")
    field.canonical = starts_with(kind, "token") or starts_with(kind, "log-bins") or starts_with(kind, "bins")
    listing.length_field = -1
    if _drop(&kind, "token") or _drop(&kind, "categorical"):
        field.kind = CATEGORICAL
    elif _drop(&kind, "log-bins") or _drop(&kind, "binned"):
        field.kind = BINNED
    elif _drop(&kind, "bins") or _drop(&kind, "edges"):
        _read_edges(field, stored, fault)
    elif _drop(&kind, "numeric"):
        field.kind = NUMERIC
    elif _drop(&kind, "id"):
        field.kind = ID
    elif _drop(&kind, "time"):
        field.kind, listing.role = TIME, CLOCK
    elif _drop(&kind, "length"):
        field.kind, listing.role = ID, LENGTH
    elif _drop(&kind, "continued"):
        field.kind, listing.role = VECTOR, CONTINUED
    elif _drop(&kind, "vector:"):
        field.kind, listing.role, listing.size = VECTOR, NUMBERS, _drop_count(&kind)
        listing.width = _drop_count(&kind) if _drop(&kind, "/") else listing.size
        return kind.count == 0 and listing.size > 0 and listing.width > 0
    elif _drop(&kind, "vector"):
        field.kind, field.canonical, field.splitter, listing.role, listing.width = VECTOR, True, c'|', NUMBERS, 1 << 30
        listing.size = _drop_count(&kind) if _drop(&kind, " of ") else 0
    elif _drop(&kind, "sum"):
        field.kind, listing.role = ID, SUM
    elif _drop(&kind, "mean"):
        field.kind, listing.role = ID, MEAN
    else:
        return False
    if (listing.role == SUM or listing.role == MEAN) and _drop(&kind, ":"):
        listing.length_field = _length_field(kind, fields)
        return listing.length_field >= 0
    if listing.role == PLAIN and field.kind != NUMERIC and _drop(&kind, " split "):
        field.splitter = kind.data[0] if kind.count == 1 else 0
        return 0 < field.splitter <= c'~'
    return kind.count == 0


cdef bint _is_same_but_for_case(Value text, const char* name) noexcept nogil:
    cdef uint64_t i
    if name == NULL or text.type != TEXT or text.count != strlen(name):
        return False
    for i in range(text.count):
        if _lower(text.data[i]) != _lower(name[i]):
            return False
    return True


cdef void _add_first_splitters(Schema* schema, Value header, Fault* fault) noexcept nogil:
    """Version 1 kept them in the metadata, by names in any case: see storage/migration.py."""
    cdef Value splitters = member(member(member(header, "metadata"), "pyfmrt.columns"), "multi")
    cdef Value mark, name = first_in(splitters)
    cdef Field* field
    cdef bint found
    cdef uint64_t _, i
    for _ in range(splitters.count if splitters.type == MAP else 0):
        mark, found = following(name), False
        for i in range(<uint64_t>schema.count):
            if _is_same_but_for_case(name, schema.names[i].text):
                field, found = &schema.fields[i], True
                if (
                    (field.kind == CATEGORICAL or field.kind == BINNED) and not field.canonical and mark.type == TEXT
                    and mark.count == 1 and c'\t' <= mark.data[0] <= c'~' and mark.data[0] != c'\n'
                ):
                    field.splitter = mark.data[0]
        for i in range(0 if found or name.type != TEXT else name.count):
            if name.data[i] & 0x80:  # only Python knows the cases of all Unicode
                fail(
                    fault, PYFMRT_BAD_FILE, "no field is spelled as its list \"%.*s\": load and save it with pyfmrt",
                    shown(name), name.data,
                )
        name = following(mark)


cdef uint64_t _signature(const Field* field, const Listing* listing, uint64_t before) noexcept nogil:
    cdef uint64_t[8] parts = [
        field.seed, <uint64_t>field.kind, <uint64_t>field.canonical, <uint64_t>field.splitter, <uint64_t>listing.role,
        <uint64_t>listing.length_field, <uint64_t>listing.size, <uint64_t>listing.width,
    ]
    return xxh64(<char*>field.edges, field.edge_count * sizeof(double), xxh64(<char*>parts, sizeof(parts), before))


cdef int read_schema(Schema* schema, Value header, int version, const uint8_t* small_bins, Fault* fault) noexcept nogil:
    """`schema` is zeroed but for `compresses`, and must be closed even if this fails."""
    cdef Value name, kind, fields = typed_in(header, "fields", ARRAY, fault), stored = first_in(fields)
    cdef Field* field
    cdef int i, other
    if fields.count > MAX_FIELDS:
        return wrong(fault, "fields")
    schema.fields = <Field*>zeroed(fields.count, sizeof(Field), fault)
    schema.listings = <Listing*>zeroed(fields.count, sizeof(Listing), fault)
    schema.names = <Name*>zeroed(fields.count, sizeof(Name), fault)
    schema.live = <uint8_t*>zeroed(fields.count, 1, fault)
    schema.id_fields = <uint16_t*>zeroed(fields.count, sizeof(uint16_t), fault)
    schema.signatures = <uint64_t*>zeroed(fields.count, sizeof(uint64_t), fault)
    if fault.code:
        return fault.code
    schema.count = fields.count
    for i in range(schema.count):
        field, name, kind = &schema.fields[i], member(stored, "name"), member(stored, "kind")
        if name.type == TEXT and name.count:
            schema.names[i] = new_name(name.data, name.count, fault)
        elif name.type != NIL:
            return wrong(fault, "name")
        field.number, field.seed, schema.live[i] = i, schema.names[i].key, name.type == TEXT
        if not _read_kind(field, &schema.listings[i], stored, fields, fault):
            return fail(fault, PYFMRT_BAD_FILE, "this library knows no kind of field \"%.*s\"", shown(kind), kind.data)
        if field.kind == BINNED:
            field.bin_keys = <uint64_t*>zeroed(SMALL_BINS, sizeof(uint64_t), fault)
        if fault.code:
            return fault.code
        if field.kind == BINNED:
            open_binned(field, small_bins, field.bin_keys)
        if is_text(kind, "id"):
            schema.id_fields[schema.id_count] = i if schema.live[i] else NO_FIELD
            schema.id_count += 1
        schema.has_lists |= schema.listings[i].role != PLAIN
        stored = following(stored)
    if version == 1:
        _add_first_splitters(schema, header, fault)
    schema.signatures[0] = schema.compresses
    for i in range(schema.count):
        schema.signatures[i + 1] = _signature(&schema.fields[i], &schema.listings[i], schema.signatures[i])
        for other in range(i + 1, i + _spanned(&schema.listings[i])):
            if other >= schema.count or schema.listings[other].role != CONTINUED:
                return fail(fault, PYFMRT_BAD_FILE, "a vector lacks the fields that continue it")
    return fault.code


cdef int read_unscored(Schema* schema, Value listed, Fault* fault) noexcept nogil:
    """From a list of names, or of fields."""
    cdef Value name, stored = first_in(listed)
    cdef int i
    if listed.count > MAX_FIELDS:
        return wrong(fault, "switch")
    schema.unscored = <Name*>zeroed(listed.count, sizeof(Name), fault)
    cdef void* grown = realloc(schema.id_fields, (schema.id_count + listed.count + 1) * sizeof(uint16_t))
    if grown == NULL:
        return out_of_memory(fault, listed.count * sizeof(uint16_t))
    schema.id_fields = <uint16_t*>grown
    schema.unscored_count = 0 if fault.code else listed.count
    for i in range(schema.unscored_count):
        name = member(stored, "name") if stored.type == MAP else stored
        if name.type != TEXT:
            return wrong(fault, "switch")
        if is_text(member(stored, "kind"), "id"):
            schema.id_fields[schema.id_count] = NO_FIELD
            schema.id_count += 1
        schema.unscored[i], stored = new_name(name.data, name.count, fault), following(stored)
    return fault.code


cdef void close_schema(Schema* schema) noexcept nogil:
    cdef int i
    for i in range(schema.count):
        free(schema.fields[i].edges)
        free(schema.fields[i].bin_keys)
        free(schema.names[i].text)
    for i in range(schema.unscored_count):
        free(schema.unscored[i].text)
    free(schema.fields)
    free(schema.listings)
    free(schema.names)
    free(schema.live)
    free(schema.id_fields)
    free(schema.signatures)
    free(schema.unscored)
