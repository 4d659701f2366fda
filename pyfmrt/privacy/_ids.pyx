"""Gives a private model its features, and copies rows into a waiting batch. Its steps never add a feature."""

from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from pyfmrt.engine._engine cimport Engine, borrow, core_of, give_back
from pyfmrt.engine._forward cimport Core, Workspace, reserve
from pyfmrt.engine._learning cimport Example, claim, claim_row
from pyfmrt.kernels._types cimport NO_FIELD, Entry
from pyfmrt.rows._batch cimport Batch
from pyfmrt.table._table cimport DONE, Outcome, Table, Usage, note_change, usage_in
from pyfmrt.util._sync cimport Ticket, enter, leave


def fill_buckets(Engine engine not None) -> None:
    cdef Table table = engine._table
    cdef Core core = core_of(engine, table, engine._codec.count, False)
    cdef Outcome outcome = DONE
    cdef Ticket ticket
    cdef uint64_t key = 0
    cdef uint32_t slot
    engine._check_writable()
    with nogil:
        while key < core.rules.buckets and outcome == DONE:
            ticket = enter(&core.store.readers, False)
            outcome = claim(&core, &engine._training, key, NO_FIELD, &slot)
            leave(&core.store.readers, ticket)
            key += 1
        note_change(core.store)
    table.raise_for(outcome)


def admit(Engine engine not None, Batch batch not None, const double[::1] weights, bint counted) -> None:
    """Adds the ids of public rows, as learning would. If `counted`, so are the rows and their uses of each id."""
    cdef Workspace space = borrow(engine)
    cdef Table table = engine._table
    cdef Core core = core_of(engine, table, engine._codec.count, False)
    cdef Outcome outcome = DONE
    cdef Example example
    cdef Ticket ticket
    cdef Usage* usage
    cdef int64_t row, t
    engine._check_writable()
    if weights.shape[0] != batch.rows:
        raise IndexError(batch.rows)
    reserve(&space.work, &core.shape, batch.longest)
    with nogil:
        for row in range(batch.rows):
            example.entries = batch.entries + batch.starts[row]
            example.count = batch.starts[row + 1] - batch.starts[row] if weights[row] else 0
            ticket = enter(&core.store.readers, False)
            outcome = claim_row(&core, &engine._training, example, &space.work)
            core.store.totals.rows += counted
            for t in range(space.work.term_count if counted and outcome == DONE else 0):
                usage = usage_in(core.store, space.work.terms[t].state, space.work.terms[t].columns)
                usage.uses += 1
                usage.stamp = core.store.totals.rows
            leave(&core.store.readers, ticket)
            if outcome != DONE:
                break
        note_change(core.store)
    table.raise_for(outcome)
    give_back(engine, space)


def copy_rows(Batch source not None, int64_t start, int64_t stop, Batch target not None) -> None:
    cdef int64_t row, size
    if not 0 <= start <= stop <= source.rows or source is target:
        raise IndexError(stop)
    target.reserve(source.starts[stop] - source.starts[start] + 1)
    for row in range(start, stop):
        size = source.starts[row + 1] - source.starts[row]
        if size:
            memcpy(target.entries + target.size, source.entries + source.starts[row], size * sizeof(Entry))
        target.size += size
        target.end_row()
