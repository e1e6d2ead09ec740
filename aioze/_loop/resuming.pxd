cimport cython

cdef class Sleep

@cython.final
cdef class Resumer:
    cdef object loop, _context, _runnable, _woken
    cdef bint _running, _scheduled

    cdef wake(self, Sleep sleep)
    cdef _schedule(self)
    @cython.locals(sleep=Sleep, waits=bint)
    cpdef run(self, step)

@cython.final
cdef class Sleep:
    cdef public bint _asyncio_future_blocking
    cdef Resumer _resumer
    cdef object callback, context, _cancellation
    cdef bint _done
