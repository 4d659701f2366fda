# The model that threads share: the handles of its fields, and the version that serves.
#
# A call claims a slot by writing the version's address there, which is a hazard pointer: a version is freed only when
# no slot holds it. The slot's number also gives the call its working memory, so scoring locks and allocates nothing.

cdef enum:
    SLOT_STEP = 16  # pointers, so that each slot has cache lines of its own
    ORDINARY_ROW = 256  # tokens, for which working memory is made ahead
    MAX_HANDLES = 1 << 17
    CALLERS_HANDLES = 1 << 16  # the rest is kept for the fields of later versions
    UNKNOWN = -1
    UNSCORED = -2
    DRAIN_WAITS = 200

cdef struct Model:
    void* current  # the Version
    int64_t serial
    uint32_t homes  # the slots where searches start: two for each CPU
    Tables tables
    char* path
    bint is_feed
    struct_stat status  # of a file, when it was read
    pthread_mutex_t refreshing
    Version* retired
    pthread_mutex_t naming
    uint32_t name_count
    Name* names  # by handle
    Bucket* handles  # by a name's key
    void* slots[(SLOTS + 1) * SLOT_STEP]


cdef inline void** _slot(Model* model, uint32_t number) noexcept nogil:
    return &model.slots[(number + 1) * SLOT_STEP]


cdef inline Version* enter(Model* model, uint32_t* slot) noexcept nogil:
    """The version that serves, which lasts until `leave`."""
    cdef uint32_t number = 2 * <uint32_t>sched_getcpu()
    cdef void* version
    if number >= model.homes:
        number %= model.homes
    while True:
        version = load_pointer(&model.current)
        if not replace_pointer(_slot(model, number), NULL, version):
            number = (number + 1) % SLOTS
            if number == 0:
                sched_yield()
        elif load_pointer(&model.current) == version:
            slot[0] = number
            return <Version*>version
        else:
            leave(model, number)


cdef inline bint claim(Model* model, const Version* version, uint32_t slot) noexcept nogil:
    """A further slot, if it is free, for a caller who has entered this version."""
    return replace_pointer(_slot(model, slot), NULL, <void*>version)


cdef inline void leave(Model* model, uint32_t slot) noexcept nogil:
    store_pointer(_slot(model, slot), NULL)


cdef bint _is_in_use(Model* model, const Version* version) noexcept nogil:
    cdef uint32_t number
    for number in range(SLOTS):
        if load_pointer(_slot(model, number)) == <void*>version:
            return True
    return False


cdef void _free_retired(Model* model) noexcept nogil:
    """Leaves those that a call still uses to a later refresh."""
    cdef Version** link = &model.retired
    cdef Version* version
    while link[0] != NULL:
        version = link[0]
        if _is_in_use(model, version):
            link = &version.next_retired
        else:
            link[0] = version.next_retired
            free_version(version)


cdef int32_t _handle_of(Model* model, const char* text, uint64_t key, uint32_t most, Fault* fault) noexcept nogil:
    """With `naming` held. -1 after a fault."""
    cdef uint32_t handle
    if search_flat(model.handles, 2 * MAX_HANDLES, key, &handle) != NULL:
        return handle
    handle = model.name_count
    if handle >= most:
        fail(fault, PYFMRT_NO_MEMORY, "the model has met %u names of fields, which is the most: open it again", most)
        return -1
    model.names[handle] = new_name(text, strlen(text), fault)
    if model.names[handle].text == NULL:
        return -1
    place(model.handles, 2 * MAX_HANDLES, 0, key, handle, 0)
    store_u32(&model.name_count, handle + 1)
    return handle


cdef int _bind(Model* model, Version* version, Fault* fault) noexcept nogil:
    """With `naming` held. Every field gets its handle now, so any later handle is unknown to this version."""
    cdef const Schema* schema = &version.scorers[0].schema
    cdef const Name* name
    cdef int32_t i, handle, count = schema.count + schema.unscored_count
    version.field_of = <int32_t*>zeroed(model.name_count + count, sizeof(int32_t), fault)
    if version.field_of == NULL:
        return fault.code
    for i in range(<int32_t>model.name_count + count):
        version.field_of[i] = UNKNOWN
    for i in range(count):
        name = &schema.names[i] if i < schema.count else &schema.unscored[i - schema.count]
        if name.text == NULL:
            continue
        handle = _handle_of(model, name.text, name.key, MAX_HANDLES, fault)
        if handle < 0:
            return fault.code
        if version.field_of[handle] != UNKNOWN:
            return fail(fault, PYFMRT_BAD_FILE, "the model has the field \"%.60s\" twice", name.text)
        version.field_of[handle] = i if i < schema.count else UNSCORED
    version.handles = model.name_count
    return 0


cdef int _give_spaces(Model* model, Version* version, Fault* fault) noexcept nogil:
    """A slot has one call at a time, whatever its version. So memory that calls have grown can serve on."""
    cdef const Version* old = <Version*>load_pointer(&model.current)
    cdef const Shape* shape = &version.scorers[0].view.shape
    cdef uint32_t slot
    cdef int64_t refused
    if old != NULL and memcmp(shape, &old.scorers[0].view.shape, sizeof(Shape)) == 0:
        version.spaces = <Spaces*>old.spaces
        version.spaces.users += 1
        return 0
    version.spaces = <Spaces*>zeroed(0, sizeof(Spaces), fault)
    if version.spaces == NULL:
        return fault.code
    version.spaces.users = 1
    for slot in range(model.homes):
        refused = make_room(&version.spaces.of_slot[slot].work, shape, ORDINARY_ROW)
        if refused:
            return out_of_memory(fault, refused)
        if reserve_entries(&version.spaces.of_slot[slot], 2 * ORDINARY_ROW, fault):
            break
    return fault.code


cdef int _serve(Model* model, Version* version, Fault* fault) noexcept nogil:
    """Takes the version over, and frees it on failure."""
    cdef uint32_t _
    if not _give_spaces(model, version, fault):
        pthread_mutex_lock(&model.naming)
        _bind(model, version, fault)
        pthread_mutex_unlock(&model.naming)
    if fault.code:
        free_version(version)
        return fault.code
    cdef Version* old = <Version*>swap_pointer(&model.current, version)
    if old != NULL:
        old.next_retired, model.retired = model.retired, old
        for _ in range(DRAIN_WAITS):  # not for ever: after a fork, a slot's thread may be gone
            if not _is_in_use(model, old):
                break
            usleep(100)
    return 0


cdef bint _is_same_file(const struct_stat* a, const struct_stat* b) noexcept nogil:
    return a.st_ino == b.st_ino and a.st_size == b.st_size and modified_at(a) == modified_at(b)


cdef int _refresh(Model* model, Fault* fault) noexcept nogil:
    cdef Version* current = <Version*>load_pointer(&model.current)
    cdef Version* found = current
    cdef struct_stat status = model.status
    cdef Fault refusal
    refusal.code = 0
    if model.is_feed:
        found = newest_in(model.path, current, &model.tables, fault)
    elif (
        stat(model.path, &status) or current == NULL or not _is_same_file(&status, &model.status)
        or checksum_at(model.path) != current.checksum
    ):
        found = read_version(model.path, 0, NULL, &model.tables, fault)
    if found != NULL and found != current:
        if _serve(model, found, &refusal):
            fault[0] = refusal
        else:
            model.status = status
    _free_retired(model)
    return fault.code


cdef int _choose_kernels(Kernels* kernels, Fault* fault) noexcept nogil:
    """As kernels/_dispatch.pyx does."""
    cdef const char* wanted = getenv("PYFMRT_SIMD")
    cdef bint is_free = wanted == NULL or wanted[0] == 0
    if cpu_has_avx512() and (is_free or strcmp(wanted, "avx512") == 0):
        list_avx512(kernels, cpu_has_avx512_vnni())
    elif cpu_has_avx2() and (is_free or strcmp(wanted, "avx2") == 0):
        list_avx2(kernels, cpu_has_avx_vnni())
    elif is_free or strcmp(wanted, "baseline") == 0:
        list_baseline(kernels, False)
    else:
        return fail(fault, PYFMRT_BAD_ARGUMENT, "PYFMRT_SIMD is \"%.60s\", which this CPU does not run", wanted)
    return 0


cdef int _set_up(Model* model, const char* path, Fault* fault) noexcept nogil:
    cdef char folder[PATH_BYTES]
    cdef struct_stat status
    pthread_mutex_init(&model.refreshing, NULL)
    pthread_mutex_init(&model.naming, NULL)
    model.serial, model.homes = next_serial(), 2 * min(max(sysconf(_SC_NPROCESSORS_CONF), 4), SLOTS // 4)
    model.path = <char*>zeroed(PATH_BYTES, 1, fault)
    model.names = <Name*>zeroed(MAX_HANDLES, sizeof(Name), fault)
    model.handles = <Bucket*>zeroed(2 * MAX_HANDLES, sizeof(Bucket), fault)
    if fault.code or _choose_kernels(&model.tables.kernels, fault):
        return fault.code
    fill_small_bins(model.tables.small_bins)
    folder[0] = 0  # the host may change its folder later. Links are not resolved, as a deployment may move them
    if path[0] != c'/' and getcwd(folder, PATH_BYTES) == NULL:
        return system_fault(fault)
    if snprintf(model.path, PATH_BYTES, "%s/%s", folder, path + (path[0] == c'/')) >= PATH_BYTES:
        return fail(fault, PYFMRT_BAD_ARGUMENT, "the path is too long")
    model.is_feed = stat(model.path, &status) == 0 and S_ISDIR(status.st_mode)
    return _refresh(model, fault)


cdef public int open_model "pyfmrt_open"(const char* path, pyfmrt_model** opened, pyfmrt_error* error) noexcept nogil:
    cdef Fault fault
    fault.code = 0
    if opened != NULL:
        opened[0] = NULL
    if path == NULL or path[0] == 0 or opened == NULL:
        fail(&fault, PYFMRT_BAD_ARGUMENT, "pyfmrt_open needs a path, and a place for the model")
        return report(&fault, error)
    cdef Model* model = <Model*>zeroed(0, sizeof(Model), &fault)
    if model != NULL:
        _set_up(model, path, &fault)
    if model == NULL or model.current == NULL or fault.code == PYFMRT_NO_MEMORY:
        close_model(<pyfmrt_model*>model)
        return report(&fault, error)
    opened[0] = <pyfmrt_model*>model
    return 0


cdef public int refresh_model "pyfmrt_refresh"(
    pyfmrt_model* opened, uint64_t* version, pyfmrt_error* error
) noexcept nogil:
    cdef Model* model = <Model*>opened
    cdef Fault fault
    fault.code = 0
    if model == NULL:
        fail(&fault, PYFMRT_BAD_ARGUMENT, "pyfmrt_refresh needs a model")
        return report(&fault, error)
    pthread_mutex_lock(&model.refreshing)
    _refresh(model, &fault)
    if version != NULL:
        version[0] = (<Version*>load_pointer(&model.current)).number
    pthread_mutex_unlock(&model.refreshing)
    return report(&fault, error)


cdef public int32_t field_handle "pyfmrt_field"(pyfmrt_model* opened, const char* name) noexcept nogil:
    cdef Model* model = <Model*>opened
    cdef Fault fault
    fault.code = 0
    if model == NULL or name == NULL or name[0] == 0:
        return -1
    pthread_mutex_lock(&model.naming)
    cdef int32_t handle = _handle_of(model, name, xxh64(name, strlen(name), 0), CALLERS_HANDLES, &fault)
    pthread_mutex_unlock(&model.naming)
    return handle


cdef public void close_model "pyfmrt_close"(pyfmrt_model* opened) noexcept nogil:
    cdef Model* model = <Model*>opened
    cdef Version* version
    cdef uint32_t i
    if model == NULL:
        return
    while model.retired != NULL:
        version, model.retired = model.retired, model.retired.next_retired
        free_version(version)
    free_version(<Version*>model.current)
    for i in range(model.name_count):
        free(model.names[i].text)
    pthread_mutex_destroy(&model.refreshing)
    pthread_mutex_destroy(&model.naming)
    free(model.names)
    free(model.handles)
    free(model.path)
    free(model)
