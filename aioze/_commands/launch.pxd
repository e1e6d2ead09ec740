cimport cython

from .._programs.arguments cimport Binder, Bound
from .command cimport Command
from .engines cimport Lane
from .order cimport QueueState
from .scheduler cimport Scheduler

cdef object _append_launch

cdef class Launch(Command):
    cdef object _layout, _grid, _values

    cdef prepare(self, kernel, grid, Bound bound, Lane lane)
    cpdef append(self, ring, staging)

@cython.locals(binder=Binder, launch=Launch, grids=dict)
cpdef Launch plan_launch(Scheduler scheduler, Lane lane, kernel, size, group, tuple args)
cpdef submit_launch(Scheduler scheduler, QueueState queue, kernel, size, group, tuple args, after, frame)
