cimport cython

cdef long long _SMALLEST

@cython.locals(step=cython.longlong)
cpdef long long block_size(long long nbytes)

@cython.final
cdef class Pool:
    cdef object _context, _threads, _report, _by_age
    cdef dict _external, _by_size, _evicted
    cdef long long _ceiling, _most_cached, _peak, _regretted
    cdef readonly long long cached, held, freeing
    cdef public bint frozen

    @cython.locals(blocks=dict)
    cpdef take(self, kind, long long size, alignment)
    @cython.locals(blocks=dict, size=cython.longlong)
    cpdef give(self, block)
