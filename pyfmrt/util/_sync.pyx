"""The lock on table structure, epoch-based reclamation of a table's memory, and the count of forks.

Scoring takes no lock: it pins the table. Adding, moving or erasing a feature holds the lock briefly. There is one for
the process so that fork can hold it: a child then never inherits a half-made change. Its holder never needs the GIL.

Forks are counted through pthread_atfork, since Python's own handlers do not run when C code forks, as in uWSGI.
"""

cimport cython
from cpython.pystate cimport PyThreadState
from cpython.pythread cimport (
    NOWAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_free_lock, PyThread_release_lock,
    PyThread_type_lock,
)
from libc.stdint cimport int64_t
from libc.stdlib cimport realloc
from libc.string cimport memset
from posix.unistd cimport close, usleep

from pyfmrt.util._platform cimport add_ordered, load_ordered, swap_ordered

import os
import threading


cdef extern from "Python.h" nogil:
    PyThreadState* PyEval_SaveThread()
    void PyEval_RestoreThread(PyThreadState* state)
    int PyGILState_Check()
    int PyThread_acquire_lock_timed(PyThread_type_lock lock, long long microseconds, int interruptible)

cdef extern from "<pthread.h>" nogil:
    ctypedef void (*Handler)() noexcept nogil
    int pthread_atfork(Handler prepare, Handler parent, Handler child)

cdef extern from *:
    """
    static _Thread_local int is_sleeper, python_is_forking;
    """
    int is_sleeper, python_is_forking

cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef enum:
    SPINS = 2000  # a microsecond or two: most holders are done by then
    FORK_MILLISECONDS = 5000  # for which a fork waits for the sleepers

cdef int64_t _locked = 0
cdef int64_t _forks = 0
cdef int64_t _awake = 0  # sleepers
cdef int64_t _forking = 0  # threads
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


@cython.final
@cython.auto_pickle(False)
cdef class Sleeper:
    """For a background thread. A fork made by C code waits until the thread sleeps.

    Such a fork does not renew the GIL, so a child whose parent's thread held it, or was asking for it, would hang.
    """

    cdef PyThread_type_lock _alarm
    cdef bint _stopped

    def __cinit__(self):
        self._alarm = PyThread_allocate_lock()
        if self._alarm == NULL:
            raise MemoryError
        PyThread_acquire_lock(self._alarm, NOWAIT_LOCK)

    def __dealloc__(self):
        if self._alarm != NULL:
            PyThread_free_lock(self._alarm)

    def stop(self) -> None:
        if not self._stopped:
            self._stopped = True
            PyThread_release_lock(self._alarm)

    def __enter__(self):
        global is_sleeper
        is_sleeper = True
        add_ordered(&_awake, 1)
        return self

    def __exit__(self, *_):
        global is_sleeper
        is_sleeper = False
        add_ordered(&_awake, -1)

    def sleep(self, double seconds) -> bool:
        """False, and at once, when it has been stopped."""
        with nogil:
            while True:
                add_ordered(&_awake, -1)
                PyThread_acquire_lock_timed(self._alarm, <long long>(seconds * 1e6), False)
                add_ordered(&_awake, 1)
                if not load_ordered(&_forking):
                    break
                seconds = 1e-3
        return not self._stopped


def _note_python_fork():
    global python_is_forking
    python_is_forking = True


cdef void _before_fork() noexcept nogil:
    global python_is_forking
    cdef PyThreadState* state = NULL
    cdef int waited = 0
    add_ordered(&_forking, 1)
    if not python_is_forking and load_ordered(&_awake) > is_sleeper:
        if PyGILState_Check():
            state = PyEval_SaveThread()
        while load_ordered(&_awake) > is_sleeper and waited < FORK_MILLISECONDS:
            usleep(1000)
            waited += 1
        if state != NULL:
            PyEval_RestoreThread(state)
    python_is_forking = False
    lock(False)


cdef void _in_parent() noexcept nogil:
    add_ordered(&_forking, -1)
    unlock()


cdef void _in_child() noexcept nogil:
    global _forks, _forking, _awake
    cdef int descriptor
    _forks += 1
    _forking, _awake = 0, is_sleeper
    for descriptor in range(_descriptors):
        if _closed_in_child[descriptor]:
            _closed_in_child[descriptor] = False
            close(descriptor)
    unlock()


os.register_at_fork(before=_note_python_fork)
if pthread_atfork(_before_fork, _in_parent, _in_child):
    raise MemoryError("cannot register the fork handlers")
