/* What Cython cannot say portably: atomics, prefetch and page-level memory. */
#ifndef PYFMRT_PLATFORM_H
#define PYFMRT_PLATFORM_H

#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__ || UINTPTR_MAX != UINT64_MAX
#error "pyfmrt needs a 64-bit little-endian machine: model files are scored in place"
#endif

#define load_acquire(p) __atomic_load_n(p, __ATOMIC_ACQUIRE)
#define store_release(p, value) __atomic_store_n(p, value, __ATOMIC_RELEASE)
#define load_ordered(p) __atomic_load_n(p, __ATOMIC_SEQ_CST)
#define swap_ordered(p, value) __atomic_exchange_n(p, value, __ATOMIC_SEQ_CST)
#define add_ordered(p, value) __atomic_add_fetch(p, value, __ATOMIC_SEQ_CST)
#define prefetch(p) __builtin_prefetch(p)
#define prefetch_far(p) __builtin_prefetch(p, 0, 2) /* not into the nearest cache, which is in use */

#define HUGE_PAGE ((size_t)2 << 20)
#define MAX_PAGE ((size_t)64 << 10)

static inline size_t whole_pages(size_t bytes) {
    size_t page = bytes >= HUGE_PAGE ? HUGE_PAGE : MAX_PAGE;
    return (bytes + page - 1) & ~(page - 1);
}

/* Weights are read all over their memory, so huge pages pay. But faulting one in can stall for milliseconds. */
static inline void use_huge_pages(void *area, size_t bytes, int wanted) {
#ifdef MADV_HUGEPAGE
    if (bytes >= HUGE_PAGE) madvise(area, whole_pages(bytes), wanted ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
}

/* The same for a large block from malloc. Its pages are advised whole, or realloc could no longer remap them. */
static inline void use_huge_pages_in(void *block, size_t bytes) {
#ifdef MADV_HUGEPAGE
    size_t lead = (uintptr_t)block & 4095;
    if (bytes >= 2 * HUGE_PAGE) madvise((char *)block - lead, bytes + lead, MADV_HUGEPAGE);
#endif
}

/* Zeroed memory, or NULL. */
static inline void *map_pages(size_t bytes) {
    size_t size = whole_pages(bytes), slack = size >= HUGE_PAGE ? HUGE_PAGE : 0;
    char *area = mmap(NULL, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (area == MAP_FAILED) return NULL;
    if (slack) {
        size_t lead = -(uintptr_t)area & (HUGE_PAGE - 1);
        if (lead) munmap(area, lead);
        area += lead;
        munmap(area + size, slack - lead);
    }
    return area;
}

static inline void unmap_pages(void *area, size_t bytes) { munmap(area, whole_pages(bytes)); }

/* Hands the memory back to the system. The addresses stay readable. */
static inline void discard_pages(void *area, size_t bytes) { madvise(area, whole_pages(bytes), MADV_DONTNEED); }

#endif
