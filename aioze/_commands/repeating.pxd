cimport cython

from .._memory.allocation cimport Allocation
from .._memory.allocator cimport Allocator
from .._memory.region cimport Region, BufferBase
from .._order.command cimport Command

cdef tuple _NUMBERS

@cython.final
cdef class Repeats:
    cdef Allocator _allocator
    cdef object _plan_anew, _plan_again
    cdef dict _known

    @cython.locals(command=Command, facts=list, known=tuple, reads=tuple, writes=tuple)
    cpdef Command plan(self, traces, tuple inputs, tuple outs)
    @cython.locals(allocation=Allocation, region=Region, regions=tuple, view=BufferBase)
    cdef tuple _regions(self, tuple values, list facts)
