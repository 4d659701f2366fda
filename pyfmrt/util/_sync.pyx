"""The lock on table structure, epoch-based reclamation of a table's memory, and the count of forks.

Scoring takes no lock: it pins the table. Adding, moving or erasing a feature holds the lock briefly. There is one for
the process so that fork can hold it: a child then never inherits a half-made change. Its holder never needs the GIL.

Forks are counted through pthread_atfork, since Python's own handlers do not run when C code forks, as in uWSGI.
"""

cimport cython
from cpython.pystate cimport PyThreadState
from libc.stdint cimport int64_t
from libc.stdlib cimport realloc
from libc.string cimport memset
from posix.unistd cimport close

from pyfmrt.util._platform cimport add_ordered, load_ordered, swap_ordered

import threading


cdef extern from "Python.h" nogil:
    PyThreadState* PyEval_SaveThread()
    void PyEval_RestoreThread(PyThreadState* state)

cdef extern from "<pthread.h>" nogil:
    ctypedef void (*Handler)() noexcept nogil
    int pthread_atfork(Handler prepare, Handler parent, Handler child)

cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef enum:
    SPINS = 2000  # a microsecond or two: most holders are done by then

cdef int64_t _locked = 0
cdef int64_t _forks = 0
cdef char* _closed_in_child = NULL  # a flag for each file descriptor
cdef int _descriptors = 0
cdef dict _renewal_locks = {}  # by fork count, as a child may inherit any earlier one held


cdef void lock(bint holds_gil) noexcept nogil:
    cdef PyThreadState* state = NULL
    cdef int spins
    while swap_ordered(&_locked, 1):
        spins = 0
        while spins < SPINS and load_ordered(&_locked):
            spins += 1
        if spins < SPINS:
            continue
        if holds_gil:
            state = PyEval_SaveThread()
        while load_ordered(&_locked):
            sched_yield()
        if holds_gil:
            PyEval_RestoreThread(state)


cdef void unlock() noexcept nogil:
    swap_ordered(&_locked, 0)


cdef Pin pin(Readers* readers, bint holds_gil) noexcept nogil:
    """Until `unpin`, nothing that the table holds now is reused."""
    cdef Pin pinned
    pinned.forks = _forks
    if load_ordered(&readers.forks) != _forks:
        lock(holds_gil)
        if readers.forks != _forks:  # the parent's other threads will never leave
            readers.inside[0] = readers.inside[1] = readers.snapshots = 0
            swap_ordered(&readers.forks, _forks)
        unlock()
    while True:
        pinned.phase = load_ordered(&readers.phase)
        add_ordered(&readers.inside[pinned.phase], 1)
        if load_ordered(&readers.phase) == pinned.phase:
            return pinned
        add_ordered(&readers.inside[pinned.phase], -1)


cdef bint unpin(Readers* readers, Pin pinned) noexcept nogil:
    """False if the pin was made before a fork, and so is void."""
    if pinned.forks != _forks:
        return False
    add_ordered(&readers.inside[pinned.phase], -1)
    return True


cdef bint advance(Readers* readers) noexcept nogil:
    """With the lock held: true if nobody can still see what was retired before the last advance."""
    if load_ordered(&readers.inside[1 - readers.phase]):
        return False
    swap_ordered(&readers.phase, 1 - readers.phase)
    return True


cpdef int64_t fork_count() noexcept nogil:
    """How many forks lie between this process and the one that imported pyfmrt."""
    return _forks


def close_in_children(int descriptor, bint wanted) -> None:
    """A child that kept a descriptor would hold its flock beyond the parent's death."""
    global _closed_in_child, _descriptors
    lock(True)
    cdef char* grown = <char*>realloc(_closed_in_child, 2 * descriptor + 2) if descriptor >= _descriptors else NULL
    if grown != NULL:
        memset(grown + _descriptors, 0, 2 * descriptor + 2 - _descriptors)
        _closed_in_child, _descriptors = grown, 2 * descriptor + 2
    cdef bint fits = 0 <= descriptor < _descriptors
    if fits:
        _closed_in_child[descriptor] = wanted
    unlock()
    if wanted and not fits:
        raise MemoryError("cannot keep track of a file")


@cython.auto_pickle(False)
cdef class ForkAware:
    """For whatever has a thread, a lock or a file. Its calls begin with `_check_fork`."""

    def __cinit__(self):
        self._forks = _forks

    cpdef int _check_fork(self) except -1:
        """Calls the subclass's `_after_fork` once in each child."""
        if self._forks != _forks:
            with _renewal_locks.setdefault(_forks, threading.RLock()):
                if self._forks != _forks:
                    self._after_fork()
                    self._forks = _forks
        return 0


cdef void _before_fork() noexcept nogil:
    lock(False)


cdef void _in_child() noexcept nogil:
    global _forks
    cdef int descriptor
    _forks += 1
    for descriptor in range(_descriptors):
        if _closed_in_child[descriptor]:
            _closed_in_child[descriptor] = False
            close(descriptor)
    unlock()


if pthread_atfork(_before_fork, unlock, _in_child):
    raise MemoryError("cannot register the fork handlers")
