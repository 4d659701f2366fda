# A version is all that one score reads: a model, or a switch's one or two. It is built from a snapshot or a delta.

cdef enum:
    SLOTS = 1024  # calls that can be under way at once

cdef struct ThreadSpace:  # memory for one call at a time
    RowBuffers work
    Entry* entries
    int64_t capacity
    char _gap[64]

cdef struct Spaces:  # shared by successive versions of one shape
    int64_t users
    ThreadSpace of_slot[SLOTS]

cdef struct Version:
    uint64_t number
    uint32_t checksum  # of its own file, as are the next two
    int64_t modified
    bint is_snapshot
    File* snapshot
    bint is_switch
    int count
    double share  # of the first scorer in a score
    Scorer scorers[2]
    # The rest is set when it comes to serve.
    int32_t* field_of  # for each handle below `handles`, its field's number, or UNKNOWN or UNSCORED
    uint32_t handles
    Spaces* spaces
    Version* next_retired


cdef void _release_spaces(Spaces* spaces) noexcept nogil:
    cdef int i
    if spaces == NULL:
        return
    spaces.users -= 1
    if spaces.users == 0:
        for i in range(SLOTS):
            free(spaces.of_slot[i].work.area)
            free(spaces.of_slot[i].work.auction_area)
            free(spaces.of_slot[i].entries)
        free(spaces)


cdef void free_version(Version* version) noexcept nogil:
    cdef int i
    if version == NULL:
        return
    for i in range(2):
        close_scorer(&version.scorers[i])
    release_file(version.snapshot)
    _release_spaces(version.spaces)
    free(version.field_of)
    free(version)


cdef inline const char* _prefix(const Version* version, int role) noexcept nogil:
    if not version.is_switch:
        return ""
    if role == 0:
        return "old/"
    return "new/"


cdef Value _part_for(const Version* version, const File* file, int role) noexcept nogil:
    if not version.is_switch:
        return file.frame.header
    if role == 0:
        return member(member(file.frame.header, "models"), "old")
    return member(member(file.frame.header, "models"), "new")


cdef double _share_of_old(Value switch, uint64_t seed, Fault* fault) noexcept nogil:
    cdef Value hedge = member(switch, "hedge"), mode = member(switch, "mode")
    cdef bint selects = is_text(mode, "select")
    cdef int64_t horizon = 0
    if not (selects or is_text(mode, "combine")):
        wrong(fault, "mode")
    if member(switch, "horizon").type != NIL:
        horizon = whole_in(switch, "horizon", 3, 1ULL << 62, fault)
    cdef double rate = hedge_rate(selects, horizon, number_in(hedge, "rate", 0, 1e100, fault))
    cdef double weight = old_weight(rate, number_in(hedge, "lead", -1e150, 1e150, fault))
    return old_share(selects, weight, whole_in(hedge, "rounds", 0, 1ULL << 62, fault), seed)


cdef int _read_headers(Version* version, const File* file, const Tables* tables, Fault* fault) noexcept nogil:
    cdef Value header, switch = member(file.frame.header, "switch"), phase = member(switch, "phase")
    cdef Scorer* old = &version.scorers[0]
    cdef int role
    version.checksum, version.modified, version.share = file.checksum, file.modified, 1
    version.is_switch, version.count = switch.type == MAP, 1 + is_text(phase, "cut_over")
    if version.is_switch and version.count == 1 and not is_text(phase, "overlap"):
        return wrong(fault, "phase")
    for role in range(version.count):
        header = _part_for(version, file, role)
        if not version.is_snapshot:
            header = member(header, "model")
        if read_header(&version.scorers[role], header, file.frame.version, tables, fault):
            return fault.code
    if version.count == 2:
        if not (continues(old, &version.scorers[1]) and continues(&version.scorers[1], old)):
            return fail(fault, PYFMRT_BAD_FILE, "its two models differ in their fields or settings")
        version.share = _share_of_old(switch, old.seed, fault)
        read_unscored(&old.schema, typed_in(switch, "retiring", ARRAY, fault), fault)
    elif version.is_switch:
        read_unscored(&old.schema, typed_in(switch, "arriving", ARRAY, fault), fault)
    return fault.code


cdef int _fill_from_snapshot(Version* version, File* file, const Tables* tables, Fault* fault) noexcept nogil:
    cdef Value required = member(file.frame.header, "requires")
    cdef int role
    if member(file.frame.header, "delta_version").type != NOTHING:
        return fail(fault, PYFMRT_BAD_FILE, "it is a delta of a feed: open the feed's folder")
    if member(file.frame.header, "switch").type == MAP:
        if required.type != ARRAY or not is_text(first_in(required), "switch"):
            return wrong(fault, "requires")
        if required.count > 1:
            return lacks(following(first_in(required)), fault)
    version.is_snapshot, version.snapshot = True, file
    file.users += 1
    _read_headers(version, file, tables, fault)
    for role in range(version.count):
        if fault.code or read_table(&version.scorers[role], file, _prefix(version, role), fault):
            break
    return fault.code


cdef int _fill_from_delta(
    Version* version, const File* file, const Version* parent, const Tables* tables, Fault* fault
) noexcept nogil:
    cdef uint64_t lineage[2]
    cdef Value stored
    cdef Scorer* scorer
    cdef int role
    whole_in(file.frame.header, "delta_version", 1, 1, fault)
    if read_lineage(&file.frame, lineage, fault) or _read_headers(version, file, tables, fault):
        return fault.code
    if lineage[0] != version.number or lineage[1] != parent.checksum:
        return fail(fault, PYFMRT_BAD_FILE, "it does not follow from the version before it")
    if version.is_switch != parent.is_switch or version.count != parent.count:
        return fail(fault, PYFMRT_BAD_FILE, "its models are not those of its snapshot")
    version.snapshot = <File*>parent.snapshot
    version.snapshot.users += 1
    for role in range(version.count):
        scorer = &version.scorers[role]
        if not continues(scorer, &parent.scorers[role]):
            return fail(fault, PYFMRT_BAD_FILE, "its settings or fields do not fit its snapshot")
        stored = _part_for(version, file, role)
        if read_patch(scorer, &parent.scorers[role], file, _prefix(version, role), stored, fault):
            break
    return fault.code


cdef void blame(const char* path, const Fault* cause, Fault* fault) noexcept nogil:
    """A long path loses its start, so that the cause has room."""
    fail(fault, cause.code, "%s: %s", path + max(<int64_t>strlen(path) - 110, 0), cause.message)


cdef Version* read_version(
    const char* path, uint64_t number, const Version* parent, const Tables* tables, Fault* fault
) noexcept nogil:
    """From a delta if there is a parent."""
    cdef Fault cause
    cause.code = 0
    cdef File* file = read_file(path, &cause)
    cdef Version* version = NULL if file == NULL else <Version*>zeroed(0, sizeof(Version), &cause)
    if version != NULL:
        version.number = number
        if parent == NULL:
            _fill_from_snapshot(version, file, tables, &cause)
        else:
            _fill_from_delta(version, file, parent, tables, &cause)
    release_file(file)
    if cause.code == 0:
        return version
    free_version(version)
    blame(path, &cause, fault)
    return NULL
