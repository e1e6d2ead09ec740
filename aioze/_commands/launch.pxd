cimport cython

from .._programs.arguments cimport Binder, Bound
from .._programs.entry cimport Entry
from .command cimport Command
from .feeder cimport Feeder
from .lanes cimport Lane
from .scheduler cimport Scheduler

cdef object _append_launch

cdef class Launch(Command):
    cdef readonly object _layout, _grid, _values
    cdef readonly bint _prints

    cdef prepare(self, keep, grid, Binder binder, Bound bound, Lane lane)
    cpdef append(self, ring, staging)
    @cython.locals(entry=Entry)
    cpdef bint offer(self, Feeder feeder)

@cython.locals(binder=Binder, bound=Bound, entry=Entry, launch=Launch, grids=dict)
cpdef Launch plan_launch(Scheduler scheduler, kernel, size, group, tuple args)

@cython.locals(binder=Binder, bound=Bound, launch=Launch)
cpdef Launch plan_special_launch(
    Scheduler scheduler, kernel, size, group, tuple args, offset, constants, tuple reaches,
    cooperative, cache
)
