cimport cython

from .._order.command cimport Command
from .._programs.arguments cimport Binder, Bound
from .._programs.entry cimport EntryPoint
from .runtime cimport Runtime

cdef object _LAUNCH
cdef int _FIRST_LANE, _MAY_BLOCK

cdef class Launch(Command):
    cdef readonly int flags
    cdef readonly bint prints
    cdef readonly object route

    cdef prepare(self, keep_alive, EntryPoint entry, Bound bound, route)

@cython.locals(binder=Binder, bound=Bound, entry=EntryPoint, launch=Launch, grids=dict)
cpdef Command plan_launch(Runtime runtime, kernel, size, group, tuple args)

@cython.locals(binder=Binder, bound=Bound, entry=EntryPoint, launch=Launch)
cpdef Command plan_special_launch(
    Runtime runtime, kernel, size, group, tuple args, offset, constants, tuple reaches,
    cluster, cooperative, cache
)
