/* What Cython cannot say: messages with printf's formats, and atomics on pointers. */
#ifndef PYFMRT_SYSTEM_H
#define PYFMRT_SYSTEM_H

#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>

typedef struct {
    int code;
    char message[256];
} Fault;

/* Returns the fault's code. The first fault stands, so a run of checks needs one test at its end. */
__attribute__((cold, format(printf, 3, 4))) static int fail(Fault *fault, int code, const char *format, ...) {
    if (fault->code) return fault->code;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fault->message, sizeof fault->message, format, arguments);
    va_end(arguments);
    for (char *at = fault->message; *at; at++)
        if ((unsigned char)*at < ' ') *at = '?'; /* it quotes requests, and is going into a log */
    return fault->code = code;
}

static inline int replace_pointer(void **place, void *expected, void *value) {
    return __atomic_compare_exchange_n(place, &expected, value, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}

static inline int64_t next_serial(void) {
    static int64_t last;
    return __atomic_add_fetch(&last, 1, __ATOMIC_RELAXED);
}

#define modified_at(status) ((int64_t)((uint64_t)(status)->st_mtim.tv_sec * 1000000000 + (status)->st_mtim.tv_nsec))

#endif
