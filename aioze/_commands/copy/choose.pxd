cimport cython

from ..._memory.allocation cimport Allocation
from ..._memory.host cimport address_of, region_of
from ..._memory.region cimport Region, BufferBase
from ..._order.command cimport Command
from ..runtime cimport Runtime
from .sides cimport blocking_flag, is_own, on_host, route_for, side

cdef object _empty, _run_ahead, _SMALL_UPLOAD, _SMALL_DOWNLOAD

cdef class Copy(Command):
    pass

cdef class EngineCopy(Copy):
    pass

cdef class SmallUpload(Copy):
    cpdef bint may_follow(self, Command earlier)

cdef class Arrival(SmallUpload):
    cdef Runtime runtime

    cpdef finish(self, error)

cdef class SmallDownload(Copy):
    pass

cdef class SmallHostCopy(Command):
    cdef object _title, _plan, _src

@cython.locals(dst=Region, src=Region)
cpdef Command plan_memcpy(Runtime runtime, destination, source)
@cython.locals(dst=Region, src=Region, command=Command)
cpdef Command plan_to_host(Runtime runtime, buffer)
@cython.locals(dst=Region, src=Region, arrival=Arrival)
cpdef Command plan_from_host(Runtime runtime, BufferBase buffer, array)
@cython.locals(host_dst=bint, host_src=bint, plain=bint)
cpdef Command choose(Runtime runtime, Region dst, Region src, tuple parts, tuple owners)
@cython.locals(allocation=Allocation)
cdef bint _is_foreign(Runtime runtime, Region region)
cdef bint _is_small(Region dst, Region src, bint plain)
@cython.locals(command=Command)
cdef Command _new_copy(kind, Region dst, Region src, bytes program, owners)
cdef Command _one_append(Runtime runtime, Region dst, Region src, tuple owners)
@cython.locals(command=Command, flags=int)
cdef Command _through_strip(Runtime runtime, bint up, Region dst, Region src, tuple parts, owners)
@cython.locals(command=Command)
cdef Command _through_staging(Runtime runtime, Region dst, Region src, bint up, owners)
