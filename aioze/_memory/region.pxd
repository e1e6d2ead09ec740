cimport cython

from .allocation cimport Allocation, Lease

@cython.final
cdef class Region:
    cdef readonly object address, low, high, nbytes, shape, strides, dtype
    cdef readonly Allocation allocation
    cdef readonly bint contiguous, exclusive, slow

    cpdef bint overlaps(self, Region other)
    @cython.locals(whole=Region)
    cpdef Region touched_by_host(self)

cdef class BufferBase:
    cdef public Lease _lease
    cdef readonly Allocation _allocation
    cdef readonly Region _region
    cdef readonly bint _readonly, _root
    cdef tuple _region_tuple

    cpdef tuple _region_alone(self)
