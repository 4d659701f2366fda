# The frame of a model file or a delta: its header, checksums and arrays. See docs/reference/file-formats.md.
#
# The bytes between the arrays follow from the header, so they are made anew and compared. No length there is trusted.

cdef enum:
    FORMAT_VERSION = 2
    MAGIC_BYTES = 23
    CHECKSUM_BYTES = 5
    MAX_HEADER_BYTES = 64 << 20  # as in limits.py
    MAX_CHUNK_ROWS = 1 << 22
    CHECKSUM_PIECE = 1 << 20

cdef struct Frame:
    int (*read)(void* source, char* out, int64_t size, int64_t start, Fault* fault) noexcept nogil
    void* source
    int64_t size
    # `read_frame` sets the rest.
    char* head  # the file's first bytes, which `header` points into. The caller frees them
    int version
    Value header
    int64_t header_start
    int64_t header_stop
    int64_t data_start

cdef struct Array:
    int64_t rows
    int64_t row_bytes
    int64_t chunk_rows
    int64_t start  # of its first chunk
    int64_t chunk_step  # from one chunk's start to the next
    int64_t end

cdef struct Crc:  # zlib's CRC-32, 16 bytes at a time
    uint32_t table[16][256]


cdef void _fill_crc(Crc* crc) noexcept nogil:
    cdef uint32_t value
    cdef int i, j
    for i in range(256):
        value = i
        for j in range(8):
            value = value >> 1 ^ (<uint32_t>0xEDB88320U if value & 1 else 0)
        crc.table[0][i] = value
    for j in range(1, 16):
        for i in range(256):
            crc.table[j][i] = crc.table[j - 1][i] >> 8 ^ crc.table[0][crc.table[j - 1][i] & 255]


cdef uint32_t _crc_after(const Crc* crc, uint32_t value, const char* data, int64_t size) noexcept nogil:
    cdef const uint8_t* at = <const uint8_t*>data
    cdef uint32_t word
    cdef int64_t i, _
    value = ~value
    for _ in range(size // 16):
        memcpy(&word, at, 4)
        word, value = word ^ value, 0
        for i in range(4, 16):
            value ^= crc.table[15 - i][at[i]]
        for i in range(4):
            value ^= crc.table[15 - i][word >> 8 * i & 255]
        at += 16
    for i in range(size % 16):
        value = value >> 8 ^ crc.table[0][(value ^ at[i]) & 255]
    return ~value


cdef inline bint _is_checksum(const char* stored, uint32_t value) noexcept nogil:
    return <uint8_t>stored[0] == 0xCE and big_endian(stored + 1, 4) == value


cdef bint has_magic(const char* start, int64_t size) noexcept nogil:
    """The first byte counts the map's entries, of which a later version may have more."""
    cdef const char* magic = b"\xa6" b"format" b"\xa6" b"pyfmrt" b"\xa7" b"version"
    return size >= MAGIC_BYTES and memcmp(start + 1, magic, MAGIC_BYTES - 1) == 0


cdef bint _find_header(Frame* frame, int64_t size, Fault* fault) noexcept nogil:
    """Whether the first `size` bytes settle the matter."""
    if not has_magic(frame.head, size):
        return refuse_file(fault, "this is not a pyfmrt model; `pyfmrt convert` reads the models of other tools")
    cdef Value version = value_at(frame.head + MAGIC_BYTES, frame.head + size)
    if version.type == WHOLE and not 1 <= version.count <= FORMAT_VERSION:
        return fail(
            fault, FAULT_BAD_FILE, "its format version is %llu, and this pyfmrt reads %d: upgrade",
            <unsigned long long>version.count, <int>FORMAT_VERSION,
        )
    cdef Value key = following(version), header = following(key)
    cdef const char* end = end_of(following(header))
    cdef Crc crc
    if version.type != WHOLE or end == NULL or header.end - end < CHECKSUM_BYTES:
        return False
    _fill_crc(&crc)
    if not _is_checksum(end, _crc_after(&crc, 0, frame.head, end - frame.head)):
        return refuse_file(fault, "the header is damaged: its checksum is wrong")
    frame.version, frame.header, frame.data_start = version.count, header, end + CHECKSUM_BYTES - frame.head
    frame.header_start, frame.header_stop = end_of(key) - frame.head, end_of(header) - frame.head
    return True


cdef int read_frame(Frame* frame, Fault* fault) noexcept nogil:
    """Reads and checks the header, and little beyond it."""
    cdef int64_t size, held = 0, most = min(frame.size, <int64_t>MAX_HEADER_BYTES + CHECKSUM_BYTES)
    cdef char* grown
    while True:
        size = min(max(2 * held, 4096), most)
        grown = <char*>realloc(frame.head, size + 1)
        if grown == NULL:
            return out_of_memory(fault, size)
        frame.head = grown
        if frame.read(frame.source, grown + held, size - held, held, fault) or _find_header(frame, size, fault):
            return fault.code
        if size == most:
            return refuse_file(fault, "the header is damaged or cut short")
        held = size


cdef int verify_checksum(const Frame* frame, Fault* fault) noexcept nogil:
    cdef int64_t size, at = 0, end = frame.size - CHECKSUM_BYTES
    cdef char* piece = <char*>zeroed(min(frame.size, <int64_t>CHECKSUM_PIECE), 1, fault)
    cdef uint32_t value = 0
    cdef Crc crc
    _fill_crc(&crc)
    while at < end and not fault.code:
        size = min(end - at, <int64_t>CHECKSUM_PIECE)
        frame.read(frame.source, piece, size, at, fault)
        value, at = _crc_after(&crc, value, piece, size), at + size
    if not (fault.code or frame.read(frame.source, piece, CHECKSUM_BYTES, end, fault) or _is_checksum(piece, value)):
        refuse_file(fault, "it is damaged: its checksum is wrong")
    free(piece)
    return fault.code


cdef int _does_not_fit(Fault* fault) noexcept nogil:
    return refuse_file(fault, "its arrays do not fit its settings")


cdef int64_t _after_bytes(const Frame* compared, int64_t at, const char* wanted, int size, Fault* fault) noexcept nogil:
    """Here and below, the place after something that starts `at`. Unless `compared` is NULL, that file must hold it."""
    cdef char found[72]
    if compared != NULL and not fault.code and not compared.read(compared.source, found, size, at, fault):
        if memcmp(found, wanted, size):
            refuse_file(fault, "it is damaged between its arrays")
    return at + size


cdef int64_t _after_count(const Frame* compared, int64_t at, uint64_t count, int tag, Fault* fault) noexcept nogil:
    """The opening of a text of under 32 bytes (tag 0xA0), of an array (0x90) or of a map (0x80)."""
    cdef char packed[5]
    cdef int i, size = 0 if count < 16 or tag == 0xA0 else 2 if count < 65536 else 4
    packed[0] = <char>(tag + count if size == 0 else (0xDC if tag == 0x90 else 0xDE) + (size == 4))
    for i in range(size):
        packed[size - i] = <char>(count >> 8 * i)
    return _after_bytes(compared, at, packed, 1 + size, fault)


cdef int64_t _after_opening(const Frame* compared, int64_t at, int64_t size, Fault* fault) noexcept nogil:
    """The opening of a chunk of `size` bytes, with the padding that aligns them."""
    cdef char packed[72]
    cdef int i, padding = -(at + 8) & 63
    memset(packed, 0, sizeof(packed))
    packed[0], packed[1], packed[2], packed[3 + padding] = <char>0x92, <char>0xC4, padding, <char>0xC6
    for i in range(4):
        packed[padding + 7 - i] = <char>(size >> 8 * i)
    return _after_bytes(compared, at, packed, padding + 8, fault)


cdef Array _array_at(const Frame* compared, int64_t at, Value name, Fault* fault) noexcept nogil:
    """`name` is a key of the header's `arrays`. The bounds keep every product from overflowing."""
    cdef Value extent = following(name)
    cdef Value rows = member(extent, "rows"), width = member(extent, "row_bytes"), step = member(extent, "chunk_rows")
    cdef Array array = Array(
        rows=rows.count, row_bytes=width.count, chunk_rows=step.count, start=0, chunk_step=0, end=0
    )
    if (
        name.type != TEXT or rows.type != WHOLE or width.type != WHOLE or step.type != WHOLE or step.count == 0
        or name.count >> 5 or (rows.count | step.count) >> 36 or width.count >> 24 or at >> 61
    ):
        _does_not_fit(fault)
        return array
    cdef int64_t chunk, chunks = (array.rows + array.chunk_rows - 1) // array.chunk_rows
    at = _after_bytes(compared, _after_count(compared, at, name.count, 0xA0, fault), name.data, name.count, fault)
    at = _after_count(compared, at, chunks, 0x90, fault)
    array.start = array.end = _after_opening(NULL, at, 0, fault) if chunks else at
    array.chunk_step = (array.chunk_rows * array.row_bytes + 8 + 63) & -64
    if chunks:
        array.end += (chunks - 1) * array.chunk_step + _chunk_bytes(&array, chunks - 1)
    for chunk in range(0 if compared == NULL else chunks):
        at = _after_opening(compared, at, _chunk_bytes(&array, chunk), fault) + _chunk_bytes(&array, chunk)
    return array


cdef inline int64_t _chunk_bytes(const Array* array, int64_t chunk) noexcept nogil:
    return min(array.chunk_rows, array.rows - chunk * array.chunk_rows) * array.row_bytes


cdef int64_t _walk(const Frame* frame, bint compares, const char* wanted, Array* found, Fault* fault) noexcept nogil:
    """Goes through the arrays, and returns the size that the file should have."""
    cdef const Frame* compared = frame if compares else NULL
    cdef Value arrays = member(frame.header, "arrays"), name = first_in(arrays)
    cdef int64_t at = _after_bytes(compared, frame.data_start, b"\xa4" b"data", 5, fault)
    cdef uint64_t _
    cdef Array array
    if arrays.type != MAP:
        _does_not_fit(fault)
    at = _after_count(compared, at, arrays.count, 0x80, fault)
    for _ in range(arrays.count):
        if fault.code:
            break
        array = _array_at(compared, at, name, fault)
        if wanted != NULL and is_text(name, wanted):
            found[0] = array
        at, name = array.end, following(following(name))
    return _after_bytes(compared, at, b"\xa5" b"crc32", 6, fault) + CHECKSUM_BYTES


cdef int check_layout(const Frame* frame, Fault* fault) noexcept nogil:
    """That the file holds the arrays which its header lists, and no more. It reads none of them."""
    cdef int64_t expected = _walk(frame, False, NULL, NULL, fault)
    cdef const char* flaw = "cut short"
    cdef char room[2][32]
    if frame.size > expected:
        flaw = "too long"
    if frame.size != expected:
        return fail(
            fault, FAULT_BAD_FILE, "it is %s: %s bytes, where its header describes %s", flaw,
            with_commas(frame.size, room[0]), with_commas(expected, room[1]),
        )
    _walk(frame, True, NULL, NULL, fault)
    return fault.code


cdef Array find_array(
    const Frame* frame, const char* prefix, const char* name, int64_t rows, int64_t row_bytes, bint is_one_chunk,
    Fault* fault,
) noexcept nogil:
    """There is a fault unless the header lists it with this shape."""
    cdef Array array = Array(rows=-1, row_bytes=0, chunk_rows=1, start=0, chunk_step=0, end=0)
    cdef char wanted[64]
    snprintf(wanted, sizeof(wanted), "%s%s", prefix, name)
    _walk(frame, False, wanted, &array, fault)
    cdef int64_t step = array.chunk_rows
    if array.rows != rows or array.row_bytes != row_bytes or (
        step != rows if is_one_chunk else step & (step - 1) != 0 or step > MAX_CHUNK_ROWS
    ):
        _does_not_fit(fault)
    return array


cdef int read_rows(
    const Frame* frame, const Array* array, int64_t first, int64_t count, char* out, Fault* fault
) noexcept nogil:
    """They may span chunks."""
    cdef int64_t rows, start
    while count > 0 and not fault.code:
        rows = min(count, array.chunk_rows - first % array.chunk_rows)
        start = array.start + first // array.chunk_rows * array.chunk_step + first % array.chunk_rows * array.row_bytes
        frame.read(frame.source, out, rows * array.row_bytes, start, fault)
        first, count, out = first + rows, count - rows, out + rows * array.row_bytes
    return fault.code
