# The frame of a model file or a delta, as docs/format.md describes it.
#
# A file is copied into memory of our own. Scoring from a mapping would crash the host if the file were cut short.

cdef enum:
    FORMAT_VERSION = 2  # VERSION in storage/migration.py
    OPENING_BYTES = 24  # up to and with the version

cdef struct File:
    char* data
    int64_t size
    int64_t users
    int64_t modified
    uint32_t checksum
    int version
    Value header
    Value arrays

cdef struct Rows:  # what is left of an array
    Value chunk  # the next one
    const char* at
    int64_t left  # bytes of this chunk
    int64_t row_bytes
    int64_t chunk_rows


cdef uint32_t crc32(const char* data, int64_t size) noexcept nogil:
    """zlib's, eight bytes at a time."""
    cdef uint32_t table[8][256]
    cdef uint32_t crc
    cdef uint64_t word
    cdef int64_t i, j, at = 0
    for i in range(256):
        crc = i
        for j in range(8):
            crc = crc >> 1 ^ (<uint32_t>0xEDB88320U if crc & 1 else 0)
        table[0][i] = crc
    for j in range(1, 8):
        for i in range(256):
            table[j][i] = table[j - 1][i] >> 8 ^ table[0][table[j - 1][i] & 255]
    crc = ~<uint32_t>0
    while at + 8 <= size:
        memcpy(&word, data + at, 8)
        word, crc, at = word ^ crc, 0, at + 8
        for j in range(8):
            crc ^= table[7 - j][word >> 8 * j & 255]
    for i in range(at, size):
        crc = crc >> 8 ^ table[0][(crc ^ <uint8_t>data[i]) & 255]
    return ~crc


cdef int system_fault(Fault* fault) noexcept nogil:
    return fail(fault, PYFMRT_NO_MEMORY if errno == ENOMEM else PYFMRT_CANNOT_READ, "%s", strerror(errno))


cdef int _read_exactly(int descriptor, char* out, int64_t size, int64_t start, Fault* fault) noexcept nogil:
    cdef int64_t got, done = 0
    while done < size:
        got = pread(descriptor, out + done, size - done, start + done)
        if got == 0:
            return fail(fault, PYFMRT_BAD_FILE, "it is cut short")
        if got < 0 and errno != EINTR:
            return system_fault(fault)
        done += max(got, 0)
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
    _read_exactly(descriptor, last, 4, max(status.st_size - 4, 0), &fault)
    close(descriptor)
    return -1 if fault.code else <int64_t>big_endian(last, 4)


cdef int _fill_file(File* file, int descriptor, Fault* fault) noexcept nogil:
    cdef char opening[OPENING_BYTES]
    if _read_exactly(descriptor, opening, OPENING_BYTES, 0, fault):
        return fault.code
    if memcmp(opening + 1, b"\xa6" b"format" b"\xa6" b"pyfmrt" b"\xa7" b"version", OPENING_BYTES - 2):
        return fail(fault, PYFMRT_BAD_FILE, "this is not a pyfmrt model")
    file.version = <uint8_t>opening[OPENING_BYTES - 1]
    if not 1 <= file.version <= FORMAT_VERSION:
        return fail(
            fault, PYFMRT_BAD_FILE, "its format version is %d, and this library reads %d: upgrade", file.version,
            <int>FORMAT_VERSION,
        )
    if file.size < OPENING_BYTES:
        return fail(fault, PYFMRT_BAD_FILE, "it is still being written")
    file.data = <char*>zeroed_pages(file.size, fault)
    if file.data == NULL or _read_exactly(descriptor, file.data, file.size, 0, fault):
        return fault.code
    cdef Value whole = value_at(file.data, file.data + file.size)
    if end_of(whole) != whole.end:
        return fail(fault, PYFMRT_BAD_FILE, "it is damaged or cut short")
    file.checksum = big_endian(whole.end - 4, 4)
    if (whole.end - 5)[0] != <char>0xCE or crc32(file.data, file.size - 5) != file.checksum:
        return fail(fault, PYFMRT_BAD_FILE, "it is damaged: its checksum is wrong")
    file.header, file.arrays = typed_in(whole, "header", MAP, fault), typed_in(whole, "data", MAP, fault)
    return fault.code


cdef void release_file(File* file) noexcept nogil:
    if file == NULL:
        return
    file.users -= 1
    if file.users == 0:
        if file.data != NULL:
            unmap_pages(file.data, file.size)
        free(file)


cdef File* read_file(const char* path, Fault* fault) noexcept nogil:
    """With its checksum verified, or NULL."""
    cdef struct_stat status
    cdef int descriptor = _open_regular(path, &status, fault)
    if descriptor < 0:
        return NULL
    cdef File* file = <File*>zeroed(0, sizeof(File), fault)
    if file != NULL:
        file.users, file.size, file.modified = 1, status.st_size, modified_at(&status)
        if _fill_file(file, descriptor, fault):
            release_file(file)
            file = NULL
    close(descriptor)
    return file


cdef void next_chunk(Rows* rows) noexcept nogil:
    cdef Value content = following(first_in(rows.chunk))
    rows.at, rows.left, rows.chunk = content.data, content.count if content.type == BINARY else 0, following(rows.chunk)


cdef inline const char* next_row(Rows* rows) noexcept nogil:
    if rows.left == 0:
        next_chunk(rows)
    rows.at, rows.left = rows.at + rows.row_bytes, rows.left - rows.row_bytes
    return rows.at - rows.row_bytes


cdef Rows rows_of(
    const File* file, const char* prefix, const char* array, int64_t count, int64_t row_bytes, int64_t padding,
    Fault* fault,
) noexcept nogil:
    """Unless there is a fault, the array has `count` rows of `row_bytes` and at most `padding` more, and is aligned."""
    cdef char name[32]
    snprintf(name, sizeof(name), "%s%s", prefix, array)
    cdef Value extent = member(member(file.header, "arrays"), name), chunks = typed_in(file.arrays, name, ARRAY, fault)
    cdef Rows rows = Rows(
        chunk=first_in(chunks), at=NULL, left=0,
        row_bytes=whole_in(extent, "row_bytes", row_bytes, row_bytes + padding, fault),
        chunk_rows=whole_in(extent, "chunk_rows", 1, INT32_MAX, fault),
    )
    cdef Rows checked = rows
    cdef int64_t chunk, needed = (count + rows.chunk_rows - 1) // rows.chunk_rows
    cdef bint fits = <int64_t>chunks.count == needed and (rows.row_bytes - row_bytes) % 4 == 0
    for chunk in range(needed if fits else 0):
        next_chunk(&checked)
        fits &= checked.left == min(rows.chunk_rows, count - chunk * rows.chunk_rows) * rows.row_bytes
        fits &= <uint64_t>checked.at % 64 == 0
    if not fits:
        fail(fault, PYFMRT_BAD_FILE, "its array \"%s\" does not fit its settings", name)
    return rows
