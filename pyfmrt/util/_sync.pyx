"""The lock on table structure, and the reader counts that say when memory can be reused.

Scoring takes no lock. Adding, moving or erasing a feature holds one briefly. There is one lock for
the process so that fork can hold it: a child then never inherits a half-made change. Its holder
never needs the GIL.
"""

from cpython.pystate cimport PyThreadState
from libc.stdint cimport int64_t

from pyfmrt.util._platform cimport add_ordered, load_ordered, swap_ordered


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


cdef Ticket enter(Readers* readers, bint holds_gil) noexcept nogil:
    """Until `leave`, nothing that the table holds now is reused."""
    cdef Ticket ticket
    ticket.forks = _forks
    if load_ordered(&readers.forks) != _forks:
        lock(holds_gil)
        if readers.forks != _forks:  # the parent's other threads will never leave
            readers.inside[0] = readers.inside[1] = readers.snapshots = 0
            swap_ordered(&readers.forks, _forks)
        unlock()
    while True:
        ticket.phase = load_ordered(&readers.phase)
        add_ordered(&readers.inside[ticket.phase], 1)
        if load_ordered(&readers.phase) == ticket.phase:
            return ticket
        add_ordered(&readers.inside[ticket.phase], -1)


cdef bint leave(Readers* readers, Ticket ticket) noexcept nogil:
    """False if the ticket was issued before a fork, and so is void."""
    if ticket.forks != _forks:
        return False
    add_ordered(&readers.inside[ticket.phase], -1)
    return True


cdef bint advance(Readers* readers) noexcept nogil:
    """With the lock held: true if nobody can still see what was retired before the last advance."""
    if load_ordered(&readers.inside[1 - readers.phase]):
        return False
    swap_ordered(&readers.phase, 1 - readers.phase)
    return True


cdef void _before_fork() noexcept nogil:
    lock(False)


cdef void _in_child() noexcept nogil:
    global _forks
    _forks += 1
    unlock()


if pthread_atfork(_before_fork, unlock, _in_child):
    raise MemoryError("cannot register the fork handlers")
