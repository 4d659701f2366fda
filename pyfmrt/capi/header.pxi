# What scoring needs of a model's header. storage/header.py writes it.

cdef struct Scorer:  # one model at one version. `view` points into it, so it never moves
    ModelView view
    Rules rules
    Schema schema
    UnknownPolicy policy
    int k  # without padding
    uint64_t seed
    int64_t features
    Store store
    Network network

cdef struct Tables:  # what initialisation would have set up, in the package
    Kernels kernels
    uint8_t small_bins[SMALL_COUNTS]


cdef int _storage_named(Value name) noexcept nogil:
    if is_text(name, "float32") or is_text(name, "float16"):
        return FLOAT32 if is_text(name, "float32") else FLOAT16
    return INT8 if is_text(name, "int8") else INT16 if is_text(name, "int16") else -1


cdef bint _is_model_kind(Value name) noexcept nogil:
    return is_text(name, "fm") or is_text(name, "ffm") or is_text(name, "deepfm")


cdef int lacks(Value name, Fault* fault) noexcept nogil:
    if is_text(name, "recommender"):
        return fail(fault, PYFMRT_BAD_FILE, "it holds a Recommender, and a click model is needed")
    return fail(fault, PYFMRT_BAD_FILE, "it needs \"%.*s\", which this library lacks: upgrade", shown(name), name.data)


cdef void _check_requirements(Value header, Fault* fault) noexcept nogil:
    cdef Value required = typed_in(header, "requires", ARRAY, fault), name = first_in(required)
    cdef uint64_t _
    for _ in range(required.count):
        if not (_is_model_kind(name) or _storage_named(name) >= 0 or is_text(name, "buckets")):
            lacks(name, fault)
        name = following(name)


cdef bint _flag(Value value, const char* what, Fault* fault) noexcept nogil:
    if value.type != BOOLEAN:
        wrong(fault, what)
    return value.count == 1


cdef void _read_rules(Scorer* scorer, Value stored, int version, Fault* fault) noexcept nogil:
    """A rule that is not known would change the scores. In version 1 any could be left out, and was then off."""
    cdef Value value, name = first_in(stored)
    cdef Rules* rules = &scorer.rules
    cdef uint64_t _
    rules.low, rules.high = -INFINITY, INFINITY
    for _ in range(stored.count):
        value = following(name)
        if is_text(name, "link"):
            rules.link = PROBIT if is_text(value, "probit") else IDENTITY if is_text(value, "identity") else LOGISTIC
            if rules.link == LOGISTIC and not is_text(value, "logistic"):
                wrong(fault, "link")
        elif is_text(name, "normalize_linear"):
            rules.normalize_linear = _flag(value, "normalize_linear", fault)
        elif is_text(name, "pair_norm_power"):
            rules.pair_norm_power = as_whole(value, 0, 2, "pair_norm_power", fault)
        elif is_text(name, "linear_terms"):
            _flag(value, "linear_terms", fault)
        elif is_text(name, "keep_strays"):
            rules.keep_strays = _flag(value, "keep_strays", fault)
        elif is_text(name, "compress_values"):
            scorer.schema.compresses = _flag(value, "compress_values", fault)
        elif not is_text(name, "clip"):
            lacks(name, fault)
        elif value.type == ARRAY and value.count == 2:
            rules.low = as_number(first_in(value), -MAX_MAGNITUDE, MAX_MAGNITUDE, "clip", fault)
            rules.high = as_number(following(first_in(value)), rules.low, MAX_MAGNITUDE, "clip", fault)
        elif value.type != NIL:
            wrong(fault, "clip")
        name = following(value)
    if version > 1 and stored.count < 7:
        wrong(fault, "rules")


cdef inline bint _is_given(Value parent, const char* name, int version) noexcept nogil:
    """Version 1 could leave a setting out. Later ones must have it, so reading it then makes the fault."""
    return version > 1 or member(parent, name).type != NOTHING


cdef void _plan_network(Network* network, Value stored, int version, Fault* fault) noexcept nogil:
    """As Plan does in table/network.py."""
    cdef Value hidden = typed_in(stored, "hidden", ARRAY, fault), units = first_in(hidden)
    cdef Value leaks = member(stored, "leaks"), leak = first_in(leaks)
    cdef Value unpaired = member(stored, "unpaired"), field = first_in(unpaired)
    cdef Layer* layer
    cdef int64_t _, at = 0, inputs = 0
    if not 1 <= hidden.count <= MAX_LAYERS:
        wrong(fault, "hidden")
    if _is_given(stored, "leaks", version) and (leaks.type != ARRAY or 0 < leaks.count != hidden.count):
        wrong(fault, "leaks")
    if _is_given(stored, "unpaired", version) and unpaired.type != ARRAY:
        wrong(fault, "unpaired")
    if fault.code:
        return
    for _ in range(<int64_t>hidden.count):
        layer = &network.layers[network.depth]
        layer.at, layer.unit, layer.units = at, network.units, as_whole(units, 1, MAX_UNITS, "hidden", fault)
        layer.width = (layer.units + BLOCK - 1) & -BLOCK
        layer.leak = <float>as_number(leak, -1000, 1000, "leaks", fault) if leaks.count else 0
        at, inputs = at + (1 + inputs) * layer.width, layer.width
        network.depth, network.units = network.depth + 1, network.units + layer.width
        units, leak = following(units), following(leak)
    network.output_at, network.fields_at = at, at + inputs
    network.pooled = _is_given(stored, "pooled", version) and _flag(member(stored, "pooled"), "pooled", fault)
    for _ in range(<int64_t>unpaired.count):
        network.unpaired[as_whole(field, 0, MAX_INPUTS - 1, "unpaired", fault)], field = True, following(field)


cdef int _read_network(Scorer* scorer, Value plan, Value stored, int version, Fault* fault) noexcept nogil:
    cdef Network* network = &scorer.network
    cdef Value weights = typed_in(stored, "weights", BINARY, fault)
    _plan_network(network, plan, version, fault)
    network.k, network.padded_k = scorer.k, scorer.store.k
    network.started = whole_in(stored, "fields", 0, scorer.schema.count, fault)
    network.room = network.fields_at + network.started * network.padded_k * network.layers[0].width
    if fault.code or weights.count != network.room * sizeof(float):
        return fail(fault, PYFMRT_BAD_FILE, "its network's weights are not of the size that its settings call for")
    network.weights = <float*>zeroed_pages(weights.count, fault)
    if network.weights == NULL:
        return fault.code
    memcpy(network.weights, weights.data, weights.count)
    cdef Part numbers = Part(first=<char*>network.weights, rows=1, stride=0, numbers=network.room, storage=FLOAT32)
    if check_numbers(numbers, -FLT_MAX, "network weights", fault):
        return fault.code
    scorer.store.network = network
    scorer.view.shape.units, scorer.view.shape.inputs = network.units, scorer.schema.count
    return 0


cdef UnknownPolicy _policy_named(Value name, Fault* fault) noexcept nogil:
    if is_text(name, "ignore") or is_text(name, "add"):
        return ADD if is_text(name, "add") else IGNORE
    if not (is_text(name, "warn") or is_text(name, "error")):
        wrong(fault, "on_unknown_field")
    return ERROR if is_text(name, "error") else WARN


cdef int read_header(Scorer* scorer, Value header, int version, const Tables* tables, Fault* fault) noexcept nogil:
    """`scorer` is zeroed, and must be closed even if this fails."""
    _check_requirements(header, fault)
    cdef Value settings = typed_in(header, "settings", MAP, fault), totals = typed_in(header, "totals", MAP, fault)
    cdef Value kind = member(settings, "kind"), plan = member(settings, "network")
    cdef bint is_deep = is_text(kind, "deepfm")
    cdef ModelView* view = &scorer.view
    cdef Store* store = &scorer.store
    if not _is_model_kind(kind) or is_deep != (plan.type == MAP):
        wrong(fault, "kind")
    scorer.k = whole_in(settings, "k", is_deep, MAX_FACTORS, fault)
    scorer.features = whole_in(header, "features", 0, MAX_IDS, fault)
    _read_rules(scorer, typed_in(settings, "rules", MAP, fault), version, fault)
    if _is_given(settings, "negative_rate", version):
        scorer.rules.offset = log(number_in(settings, "negative_rate", 1e-12, 1, fault))
    if _is_given(settings, "buckets", version) and member(settings, "buckets").type != NIL:
        scorer.rules.buckets = whole_in(settings, "buckets", 1, MAX_IDS, fault)
    if _is_given(settings, "seed", version):
        scorer.seed = whole_in(settings, "seed", 0, UINT64_MAX, fault)
    if _is_given(settings, "on_unknown_field", version):
        scorer.policy = _policy_named(member(settings, "on_unknown_field"), fault)
    store.k, store.storage = (scorer.k + 3) & -4, _storage_named(member(header, "dtype"))
    store.chunks = <Chunk*>zeroed(MAX_CHUNKS, sizeof(Chunk), fault)  # the spare one is for bad slots
    store.serial = next_serial()
    store.totals.bias = number_in(totals, "bias", -3.4028234663852886e38, 3.4028234663852886e38, fault)
    store.totals.pair_scale = number_in(totals, "pair_scale", 0, 1e30, fault)
    if store.storage < 0:
        wrong(fault, "dtype")
    if fault.code or read_schema(&scorer.schema, header, version, tables.small_bins, fault):
        return fault.code
    view.store, view.kernels, view.rules, view.fields = store, &tables.kernels, &scorer.rules, scorer.schema.count
    view.field_aware = is_text(kind, "ffm") and scorer.k > 0
    view.shape.k, view.shape.storage = store.k, store.storage
    view.shape.columns = max(view.fields, 1) if view.field_aware else 1
    if (view.field_aware or is_deep) and view.fields > MAX_INPUTS or view.shape.columns * store.k > MAX_ROW_FLOATS:
        return wrong(fault, "fields")
    return _read_network(scorer, plan, member(totals, "network"), version, fault) if is_deep else 0


cdef bint continues(const Scorer* later, const Scorer* earlier) noexcept nogil:
    """Whether both give the same meaning to a row of weights. The later one may have more fields."""
    return (
        later.k == earlier.k and later.store.storage == earlier.store.storage
        and later.view.field_aware == earlier.view.field_aware and later.view.shape.units == earlier.view.shape.units
        and memcmp(&later.rules, &earlier.rules, sizeof(Rules)) == 0 and later.schema.count >= earlier.schema.count
        and later.schema.signatures[earlier.schema.count] == earlier.schema.signatures[earlier.schema.count]
    )
