from libc.stdint cimport int64_t

from pyfmrt.engine._forward cimport ModelView, Rules, Workspace
from pyfmrt.engine._learning cimport OptimizerParams
from pyfmrt.kernels._types cimport Kernels
from pyfmrt.rows._codec cimport Codec
from pyfmrt.table._table cimport Table


cdef enum:
    LONG_AUCTION = 64  # candidates; below it, handing over the GIL costs more than it gives
    KEPT_ENTRIES = 1 << 16  # a workspace that one huge row has blown up is not kept


cpdef double checked_label(object label, bint binary) except? -1
cpdef double checked_weight(object weight) except? -1


cdef class Engine:
    cdef readonly object settings
    cdef readonly object schema
    cdef public object batcher  # where a private model that learns keeps the rows of its next step; else None
    cdef public object owner_lock  # of the Runtime that alone may change it; else None
    cdef readonly Table table
    cdef public int64_t unknown_count
    cdef public set warned
    cdef Codec codec
    cdef Workspace spare
    cdef const Kernels* kernels
    cdef Rules rules
    cdef OptimizerParams params
    cdef bint field_aware
    cdef bint _taken
    cdef str policy

    cpdef int apply_unknown_policy(self, dict unknown, int64_t count, bint learning) except -1
    cpdef int check_owner(self) except -1
    cpdef int check_learnable(self) except -1
    cpdef int check_writable(self) except -1


cdef inline ModelView view_of(Engine engine, Table table, int fields, bint holds_gil) noexcept:
    cdef ModelView view
    view.store, view.kernels, view.rules = &table.store, engine.kernels, &engine.rules
    view.fields, view.field_aware, view.holds_gil = fields, engine.field_aware, holds_gil
    view.shape.k, view.shape.storage = table.store.k, table.store.storage
    view.shape.columns = max(fields, 1) if engine.field_aware else 1
    view.shape.units = 0 if table.store.network == NULL else table.store.network.units
    view.shape.inputs = fields if view.shape.units else 0
    return view


cdef inline Workspace borrow(Engine engine):
    """A call that starts inside another, or beside one, finds no spare and makes its own."""
    cdef Workspace space = engine.spare
    if space is None:
        return Workspace()
    engine.spare = None
    space.batch.clear()
    return space


cdef inline void give_back(Engine engine, Workspace space) noexcept:
    if space.work.capacity <= KEPT_ENTRIES:
        engine.spare = space
