/* What Cython cannot say: atomics on pointers, and a file's time. */
#ifndef PYFMRT_SYSTEM_H
#define PYFMRT_SYSTEM_H

#include <stdint.h>

#include "capi/pyfmrt.h"
#include "storage/_fault.h"

_Static_assert((int)FAULT_BAD_FILE == PYFMRT_BAD_FILE && (int)FAULT_CANNOT_READ == PYFMRT_CANNOT_READ &&
                   (int)FAULT_NO_MEMORY == PYFMRT_NO_MEMORY,
               "the reader's codes are the library's");

static inline int replace_pointer(void **place, void *expected, void *value) {
    return __atomic_compare_exchange_n(place, &expected, value, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}

static inline int64_t next_serial(void) {
    static int64_t last;
    return __atomic_add_fetch(&last, 1, __ATOMIC_RELAXED);
}

#define modified_at(status) ((int64_t)((uint64_t)(status)->st_mtim.tv_sec * 1000000000 + (status)->st_mtim.tv_nsec))

#endif
