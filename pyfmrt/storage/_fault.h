/* An error, in code that has no Python to raise one. */
#ifndef PYFMRT_FAULT_H
#define PYFMRT_FAULT_H

#include <stdarg.h>
#include <stdio.h>

enum { FAULT_BAD_FILE = 3, FAULT_CANNOT_READ, FAULT_NO_MEMORY }; /* the C library returns these as they are */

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

#endif
