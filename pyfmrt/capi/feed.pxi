# Finds the newest version that a feed's files can build, by the rules of runtime/feed/follower.py.

cdef enum:
    PATH_BYTES = 4096
    NAME_BYTES = 40

cdef struct FeedFile:
    uint64_t number
    bint is_snapshot
    int64_t modified

cdef struct Feed:
    const char* folder
    const Tables* tables
    FeedFile* files  # oldest first
    int64_t count
    char path[PATH_BYTES + NAME_BYTES]


cdef const char* _path_of(Feed* feed, uint64_t number, bint is_snapshot) noexcept nogil:
    if is_snapshot:
        snprintf(feed.path, sizeof(feed.path), "%s/snapshot-%012llu.fmrt", feed.folder, <unsigned long long>number)
    else:
        snprintf(feed.path, sizeof(feed.path), "%s/delta-%012llu.delta", feed.folder, <unsigned long long>number)
    return feed.path


cdef bint _is_feed_file(Feed* feed, const char* name, FeedFile* file) noexcept nogil:
    cdef struct_stat status
    cdef const char* dash = <const char*>memchr(name, c'-', strlen(name))
    file.is_snapshot = name[0] == c's'
    if dash == NULL or strlen(dash) < 13 or parse_id(dash + 1, 12, &file.number) != TOKEN or file.number == 0:
        return False
    cdef const char* path = _path_of(feed, file.number, file.is_snapshot)
    if strcmp(path + strlen(feed.folder) + 1, name) or stat(path, &status) or not S_ISREG(status.st_mode):
        return False
    file.modified = modified_at(&status)
    return True


cdef int _by_number(const void* a, const void* b) noexcept nogil:
    cdef uint64_t first = (<const FeedFile*>a).number, second = (<const FeedFile*>b).number
    return -1 if first < second else first > second


cdef int _list_files(Feed* feed, Fault* fault) noexcept nogil:
    cdef DIR* folder = opendir(feed.folder)
    cdef dirent* found
    cdef FeedFile file
    cdef void* grown
    if folder == NULL:
        return system_fault(fault)
    found = readdir(folder)
    while found != NULL:
        if _is_feed_file(feed, found.d_name, &file):
            if feed.count % 256 == 0:
                grown = realloc(feed.files, (feed.count + 256) * sizeof(FeedFile))
                if grown == NULL:
                    out_of_memory(fault, (feed.count + 256) * sizeof(FeedFile))
                    break
                feed.files = <FeedFile*>grown
            feed.files[feed.count] = file
            feed.count += 1
        found = readdir(folder)
    closedir(folder)
    if feed.count:
        qsort(feed.files, feed.count, sizeof(FeedFile), _by_number)
    return fault.code


cdef Version* _extended(Feed* feed, Version* version, Fault* fault) noexcept nogil:
    """Applies the deltas that follow. Versions on the way are freed, unless they serve."""
    cdef Version* child
    cdef const FeedFile* file
    cdef int64_t i
    for i in range(feed.count):
        file = &feed.files[i]
        if file.is_snapshot or file.number != version.number + 1:
            continue
        child = read_version(_path_of(feed, file.number, False), file.number, version, feed.tables, fault)
        if child == NULL:
            break
        if version.spaces == NULL:
            free_version(version)
        version = child
    return version


cdef Version* _built(Feed* feed, uint64_t above, Fault* fault) noexcept nogil:
    """From the newest sound snapshot with a number above this one, or NULL."""
    cdef Version* version
    cdef const FeedFile* file
    cdef int64_t i
    for i in range(feed.count - 1, -1, -1):
        file = &feed.files[i]
        if file.is_snapshot and file.number > above:
            version = read_version(_path_of(feed, file.number, True), file.number, NULL, feed.tables, fault)
            if version != NULL:
                return _extended(feed, version, fault)
    return NULL


cdef inline bint _supersedes(uint64_t number, int64_t modified, const Version* current, bint is_gone) noexcept nogil:
    """A lower number in a later file, with the current one gone, means that the feed was begun afresh."""
    return number >= current.number or is_gone and modified > current.modified


cdef Version* _newest(Feed* feed, Version* current, Fault* fault) noexcept nogil:
    """Step for step, this is `Follower.newest`."""
    cdef Version* found
    if current == NULL:
        return _built(feed, 0, fault)
    cdef int64_t i, checksum = checksum_at(_path_of(feed, current.number, current.is_snapshot))
    if checksum == current.checksum:
        found = _built(feed, current.number, fault)
        return _extended(feed, current, fault) if found == NULL else found
    cdef bint is_superseded = False
    for i in range(feed.count):
        is_superseded |= _supersedes(feed.files[i].number, feed.files[i].modified, current, checksum < 0)
    if not is_superseded:
        return current
    found = _built(feed, 0, fault)
    if found != NULL and found.snapshot.checksum == current.snapshot.checksum:  # copying it again makes it no newer
        found.snapshot.modified = current.snapshot.modified
        found.modified = found.snapshot.modified if found.is_snapshot else found.modified
    if found != NULL and found.number > current.number:
        return found
    cdef Version* extended = _extended(feed, current, fault)
    if extended == current and found != NULL and found.checksum != current.checksum:
        if _supersedes(found.number, found.modified, current, checksum < 0):
            return found
    free_version(found)
    return extended


cdef Version* newest_in(const char* folder, Version* current, const Tables* tables, Fault* fault) noexcept nogil:
    """It may be `current`, which may be NULL. There is a fault if the feed has a later one, which cannot be built."""
    cdef Feed feed
    cdef Fault cause
    cdef Version* found
    feed.folder, feed.tables, feed.files, feed.count, cause.code = folder, tables, NULL, 0, 0
    if _list_files(&feed, &cause):
        free(feed.files)
        blame(folder, &cause, fault)
        return current
    found = _newest(&feed, current, &cause)
    cdef unsigned long long wanted = 0 if found == NULL else found.number + 1
    cdef bint is_behind = found == NULL or feed.count and wanted <= feed.files[feed.count - 1].number
    free(feed.files)
    if cause.code and (is_behind or found == current):
        fault[0] = cause
    elif is_behind:
        if found == NULL:
            fail(&cause, PYFMRT_CANNOT_READ, "the feed has no snapshot yet")
        fail(&cause, PYFMRT_CANNOT_READ, "version %llu is missing from the feed", wanted)
        blame(folder, &cause, fault)
    return found
