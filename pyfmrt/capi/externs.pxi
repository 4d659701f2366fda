# What the library takes from C.

cdef extern from "capi/pyfmrt.h" nogil:
    ctypedef struct pyfmrt_model:
        pass
    ctypedef struct pyfmrt_candidates:
        pass
    ctypedef struct pyfmrt_error:
        char message[256]
    ctypedef struct pyfmrt_value:
        int32_t field
        float weight
        const char* text
        size_t size
        double number
    enum:
        PYFMRT_BAD_ARGUMENT
        PYFMRT_BAD_VALUE
        PYFMRT_BAD_FILE
        PYFMRT_CANNOT_READ
        PYFMRT_NO_MEMORY
    int32_t PYFMRT_NUMBERED(int32_t field)

cdef extern from "capi/_system.h" nogil:
    bint replace_pointer(void** place, void* expected, void* value)
    int64_t next_serial()
    int64_t modified_at(const struct_stat* status)

cdef extern from "util/_platform.h" nogil:
    void* load_pointer "load_ordered"(void** place)
    void* swap_pointer "swap_ordered"(void** place, void* value)
    void store_pointer "store_release"(void** place, void* value)

cdef extern from "kernels/_cpu.h" nogil:
    """
    void list_baseline(void *, int), list_avx2(void *, int), list_avx512(void *, int);
    #ifndef __x86_64__
    #define list_avx2 list_baseline
    #define list_avx512 list_baseline
    #endif
    """
    bint cpu_has_avx2()
    bint cpu_has_avx_vnni()
    bint cpu_has_avx512()
    bint cpu_has_avx512_vnni()
    void list_baseline(void* kernels, bint vnni)
    void list_avx2(void* kernels, bint vnni)
    void list_avx512(void* kernels, bint vnni)

cdef extern from "<dirent.h>" nogil:
    ctypedef struct DIR:
        pass
    struct dirent:
        char d_name[256]
    DIR* opendir(const char* path)
    dirent* readdir(DIR* folder)
    int closedir(DIR* folder)

cdef extern from "<fcntl.h>" nogil:
    enum:
        O_CLOEXEC
        O_NONBLOCK
    int open_descriptor "open"(const char* path, int flags)

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutex_t:
        pass
    int pthread_mutex_init(pthread_mutex_t* mutex, const void* attributes)
    int pthread_mutex_destroy(pthread_mutex_t* mutex)
    int pthread_mutex_lock(pthread_mutex_t* mutex)
    int pthread_mutex_unlock(pthread_mutex_t* mutex)

cdef extern from "<sched.h>" nogil:
    int sched_getcpu()
    int sched_yield()

cdef extern from "<unistd.h>" nogil:
    enum: _SC_NPROCESSORS_CONF

cdef enum:  # as in limits.py
    MAX_FIELDS = 32_768
    MAX_ROW_FLOATS = 65_536
    MAX_TOKENS = 1_000_000
    MAX_IDS = 150_000_000
    MAX_UNITS = 4_096


cdef inline int report(const Fault* fault, pyfmrt_error* error) noexcept nogil:
    if fault.code and error != NULL:
        memcpy(error.message, fault.message, strlen(fault.message) + 1)
    return fault.code
