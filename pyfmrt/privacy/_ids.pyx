"""Gives a private model its features, and copies rows into a waiting batch. Its steps never add a feature."""

from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from pyfmrt.engine._engine cimport Engine, borrow, give_back, view_of
from pyfmrt.engine._forward cimport ModelView, Workspace, reserve
from pyfmrt.engine._learning cimport Example, claim, claim_row
from pyfmrt.kernels._types cimport NO_FIELD, Entry, FeatureState
from pyfmrt.rows._batch cimport Batch
from pyfmrt.table._index cimport mix64
from pyfmrt.table._table cimport DONE, Status, Table, feature_state_in, note_change
from pyfmrt.util._sync cimport Pin, pin, unpin

import numpy as np


def fill_buckets(Engine engine not None) -> None:
    cdef Table table = engine.table
    cdef ModelView view = view_of(engine, table, engine.codec.count, False)
    cdef Status status = DONE
    cdef Pin pinned
    cdef uint64_t key = 0
    cdef uint32_t slot
    engine.check_writable()
    with nogil:
        while key < view.rules.buckets and status == DONE:
            pinned = pin(&view.store.readers, False)
            status = claim(&view, &engine.params, key, NO_FIELD, &slot)
            unpin(&view.store.readers, pinned)
            key += 1
        note_change(view.store)
    table.raise_for(status)


def admit(Engine engine not None, Batch batch not None, const double[::1] weights, bint counted) -> None:
    """Adds the ids of public rows, as learning would. If `counted`, so are the rows and their uses of each id."""
    cdef Workspace space = borrow(engine)
    cdef Table table = engine.table
    cdef ModelView view = view_of(engine, table, engine.codec.count, False)
    cdef Status status = DONE
    cdef Example example
    cdef Pin pinned
    cdef FeatureState* feature
    cdef int64_t row, t
    engine.check_writable()
    if weights.shape[0] != batch.rows:
        raise IndexError(batch.rows)
    reserve(&space.work, &view.shape, batch.longest)
    with nogil:
        for row in range(batch.rows):
            example.entries = batch.entries + batch.starts[row]
            example.count = batch.starts[row + 1] - batch.starts[row] if weights[row] else 0
            pinned = pin(&view.store.readers, False)
            status = claim_row(&view, &engine.params, example, &space.work)
            view.store.totals.rows += counted
            for t in range(space.work.term_count if counted and status == DONE else 0):
                feature = feature_state_in(view.store, space.work.terms[t].state, space.work.terms[t].columns)
                feature.uses += 1
                feature.stamp = view.store.totals.rows
            unpin(&view.store.readers, pinned)
            if status != DONE:
                break
        note_change(view.store)
    table.raise_for(status)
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


def row_hashes(Batch batch not None):
    """A hash of each row's entries."""
    cdef uint64_t[::1] hashes = np.zeros(batch.rows, np.uint64)
    cdef int64_t row, i
    for row in range(batch.rows):
        for i in range(batch.starts[row], batch.starts[row + 1]):
            hashes[row] += mix64(mix64(batch.entries[i].key + 1) + (<uint32_t*>&batch.entries[i].value)[0])
    return np.asarray(hashes)
