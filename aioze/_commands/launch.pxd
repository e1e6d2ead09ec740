cimport cython

from .._programs.arguments cimport Binder, Bound
from .command cimport Command
from .engines cimport Lane
from .scheduler cimport Scheduler

cdef object _append_launch

cdef class Launch(Command):
    cdef object _layout, _grid, _values

    cdef prepare(self, kernel, grid, Bound bound, Lane lane)
    cpdef append(self, ring, staging)

@cython.locals(binder=Binder, launch=Launch, grids=dict)
cpdef Launch plan_launch(Scheduler scheduler, kernel, size, group, tuple args)
