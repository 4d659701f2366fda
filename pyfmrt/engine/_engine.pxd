from libc.stdint cimport int64_t

from pyfmrt.engine._forward cimport Core, Rules, Workspace
from pyfmrt.engine._learning cimport Training
from pyfmrt.kernels._types cimport Kernels
from pyfmrt.rows._codec cimport Codec
from pyfmrt.table._table cimport Table


cdef enum:
    LONG_AUCTION = 64  # candidates; below it, handing over the GIL costs more than it gives
    KEPT_ENTRIES = 1 << 16  # a workspace that one huge row has blown up is not kept


cpdef double checked_label(object label, bint binary) except? -1
cpdef double checked_weight(object weight) except? -1


cdef class Engine:
    cdef readonly object _schema
    cdef readonly Table _table
    cdef public int64_t _unknown_count
    cdef public set _warned
    cdef Codec _codec
    cdef Workspace _spare
    cdef const Kernels* _kernels
    cdef Rules _rules_struct
    cdef Training _training
    cdef bint _field_aware
    cdef bint _taken
    cdef str _policy

    cdef Workspace _new_workspace(self)
    cpdef int _meet_unknown(self, dict unknown, int64_t count, bint learning) except -1
    cpdef int _check_writable(self) except -1


cdef inline Core core_of(Engine engine, Table table, int fields, bint holds_gil) noexcept:
    cdef Core core
    core.store, core.kernels, core.rules = &table.store, engine._kernels, &engine._rules_struct
    core.fields, core.field_aware, core.holds_gil = fields, engine._field_aware, holds_gil
    core.shape.k, core.shape.storage = table.store.k, table.store.storage
    core.shape.columns = max(fields, 1) if engine._field_aware else 1
    core.shape.units = 0 if table.store.network == NULL else table.store.network.units
    core.shape.inputs = fields if core.shape.units else 0
    return core


cdef inline Workspace borrow(Engine engine):
    """A call that starts inside another, or beside one, finds no spare and makes its own."""
    cdef Workspace space = engine._spare
    if space is None:
        return engine._new_workspace()
    engine._spare = None
    space.batch.clear()
    return space


cdef inline void give_back(Engine engine, Workspace space) noexcept:
    if space.work.capacity <= KEPT_ENTRIES:
        engine._spare = space
