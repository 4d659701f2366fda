# Opens a model file or a delta for storage/frame.pxi.
#
# A file is copied into memory of our own. Scoring from a mapping would crash the host if the file were cut short.

cdef struct File:
    Frame frame
    char* data
    int64_t users
    int64_t modified
    uint32_t checksum


cdef int system_fault(Fault* fault) noexcept nogil:
    return fail(fault, PYFMRT_NO_MEMORY if errno == ENOMEM else PYFMRT_CANNOT_READ, "%s", strerror(errno))


cdef int _read_disk(void* descriptor, char* out, int64_t size, int64_t start, Fault* fault) noexcept nogil:
    cdef int64_t got, done = 0
    while done < size:
        got = pread((<int*>descriptor)[0], out + done, size - done, start + done)
        if got == 0:
            return refuse_file(fault, "it was cut short while being read")
        if got < 0 and errno != EINTR:
            return system_fault(fault)
        done += max(got, 0)
    return 0


cdef int _read_copy(void* data, char* out, int64_t size, int64_t start, Fault* fault) noexcept nogil:
    memcpy(out, <char*>data + start, size)
    return 0


cdef int _open_regular(const char* path, struct_stat* status, Fault* fault) noexcept nogil:
    """A descriptor, or -1. It does not wait for a pipe's writer."""
    cdef int descriptor = open_descriptor(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)
    if descriptor < 0 or fstat(descriptor, status):
        system_fault(fault)
    elif not S_ISREG(status.st_mode):
        fail(fault, PYFMRT_CANNOT_READ, "it is not a regular file")
    else:
        return descriptor
    if descriptor >= 0:
        close(descriptor)
    return -1


cdef int64_t checksum_at(const char* path) noexcept nogil:
    """A file's last four bytes, or -1."""
    cdef struct_stat status
    cdef char last[4]
    cdef Fault fault
    fault.code = 0
    cdef int descriptor = _open_regular(path, &status, &fault)
    if descriptor < 0:
        return -1
    _read_disk(&descriptor, last, 4, max(status.st_size - 4, 0), &fault)
    close(descriptor)
    return -1 if fault.code else <int64_t>big_endian(last, 4)


cdef int _fill_file(File* file, int descriptor, Fault* fault) noexcept nogil:
    cdef Frame* frame = &file.frame
    frame.read, frame.source = _read_disk, &descriptor
    if read_frame(frame, fault) or check_layout(frame, fault):  # a file that is still arriving is not worth copying
        return fault.code
    file.data = <char*>zeroed_pages(frame.size, fault)
    if file.data == NULL or _read_disk(&descriptor, file.data, frame.size, 0, fault):
        return fault.code
    if memcmp(frame.head, file.data, frame.data_start):
        return refuse_file(fault, "it was overwritten while it was being read")
    frame.read, frame.source, file.checksum = _read_copy, file.data, big_endian(file.data + frame.size - 4, 4)
    return verify_checksum(frame, fault)


cdef void release_file(File* file) noexcept nogil:
    if file == NULL:
        return
    file.users -= 1
    if file.users == 0:
        if file.data != NULL:
            unmap_pages(file.data, file.frame.size)
        free(file.frame.head)
        free(file)


cdef File* read_file(const char* path, Fault* fault) noexcept nogil:
    """With its checksum verified, or NULL."""
    cdef struct_stat status
    cdef int descriptor = _open_regular(path, &status, fault)
    if descriptor < 0:
        return NULL
    cdef File* file = <File*>zeroed(0, sizeof(File), fault)
    if file != NULL:
        file.users, file.frame.size, file.modified = 1, status.st_size, modified_at(&status)
        if _fill_file(file, descriptor, fault):
            release_file(file)
            file = NULL
    close(descriptor)
    return file
