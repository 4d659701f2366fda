from libc.stdint cimport int64_t, uint32_t, uint64_t


cdef extern from * nogil:  # Cython defines them
    bint likely(bint condition)
    bint unlikely(bint condition)

cdef extern from "util/_platform.h" nogil:
    # The atomics are macros over any type, declared here once for each type that needs them.
    uint32_t load_u32 "load_acquire"(const uint32_t* p)
    void store_u32 "store_release"(uint32_t* p, uint32_t value)
    uint64_t load_u64 "load_acquire"(const uint64_t* p)
    void store_u64 "store_release"(uint64_t* p, uint64_t value)
    int64_t load_ordered(const int64_t* p)
    int64_t swap_ordered(int64_t* p, int64_t value)
    int64_t add_ordered(int64_t* p, int64_t value)

    void prefetch(const void* p)
    void prefetch_far(const void* p)

    void* map_pages(size_t size)
    void use_huge_pages(void* area, size_t size, bint wanted)
    void use_huge_pages_in(void* block, size_t size)
    void unmap_pages(void* area, size_t size)
    void discard_pages(void* area, size_t size)
