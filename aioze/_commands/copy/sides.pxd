cimport cython

from ..._memory.allocator cimport Allocator
from ..._memory.host cimport as_array, region_of
from ..._memory.region cimport Region, BufferBase
from ..runtime cimport Runtime

cdef int _MAY_BLOCK

@cython.locals(allocator=Allocator, region=Region, view=BufferBase)
cpdef tuple side(Runtime runtime, value, str role)
cpdef bint is_own(Runtime runtime, Region region)
cpdef bint on_host(Runtime runtime, Region region)
cpdef route_for(Runtime runtime, Region dst, Region src)
cpdef int blocking_flag(Region region)
