/* Whether this CPU, and the system on it, can run every instruction that a build of the kernels uses. */
#ifndef PYFMRT_CPU_H
#define PYFMRT_CPU_H

#if defined(__x86_64__)

#include <cpuid.h>

/* Some compilers' __builtin_cpu_supports does not know F16C or AVX-VNNI, so those are asked for directly. */
static inline int cpu_has_avx2(void) {
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("sse4.2")
        && __builtin_cpu_supports("popcnt") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}

static inline int cpu_has_avx_vnni(void) {
    unsigned a, b, c, d;
    return cpu_has_avx2() && __get_cpuid_count(7, 0, &a, &b, &c, &d) && a >= 1
        && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & 1 << 4);
}

static inline int cpu_has_avx512(void) {
    return cpu_has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")
        && __builtin_cpu_supports("avx512vl");
}

static inline int cpu_has_avx512_vnni(void) { return cpu_has_avx512() && __builtin_cpu_supports("avx512vnni"); }

#else

#define cpu_has_avx2() 0
#define cpu_has_avx_vnni() 0
#define cpu_has_avx512() 0
#define cpu_has_avx512_vnni() 0

#endif
#endif
